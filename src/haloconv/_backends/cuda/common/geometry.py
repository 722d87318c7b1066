"""Rewrites a problem into an equal one with fewer axes, and tells what kind it is."""

import functools
from dataclasses import replace

from haloconv._core.folding import digit_strides, with_first_digit
from haloconv._core.problem import Axis, Operand, Problem
from haloconv._core.strides import joined

_LONGEST_AXIS = 2**30


def _spliced(operand: Operand, at: int, count: int, *axes: tuple[int, int]) -> Operand:
    """Puts axes, as (size, stride), in the place of `count` others."""
    shape, strides = list(operand.shape), list(operand.strides)
    shape[at : at + count] = [size for size, _ in axes]
    strides[at : at + count] = [stride if size > 1 else 0 for size, stride in axes]
    return Operand(operand.dtype, tuple(shape), tuple(strides), operand.alignment, operand.folds)


def _joined(operand: Operand, outer: int, inner: int) -> tuple[int, int] | None:
    axis = joined(operand, (outer, inner))
    return axis if axis and axis[0] <= max(_LONGEST_AXIS, operand.shape[outer], operand.shape[inner]) else None


def _subsampled(problem: Problem, i: int) -> Problem:
    """One tap with a stride is one tap without, on a view that skips pixels."""
    axis = problem.axes[i]
    if axis.taps > 1 or axis.is_padded or axis.is_identity or axis.upsample > 1:
        return problem
    input = _spliced(problem.input, 2 + i, 1, (axis.out_size, problem.input.strides[2 + i] * axis.stride))
    return replace(problem, input=input, axes=(*problem.axes[:i], Axis(axis.out_size, 1), *problem.axes[i + 1 :]))


def _merged(problem: Problem, i: int) -> Problem:
    """Spatial axes i - 1 and i as one, where the filter does not tell them apart."""
    outer, inner = problem.axes[i - 1 : i + 1]
    if not outer.is_identity or not (inner.is_identity or outer.size == 1):
        return problem
    operands = problem.images | {"weight": problem.weight}
    changes = {}
    for name, operand in operands.items():
        if (axis := _joined(operand, 1 + i, 2 + i)) is None:
            return problem
        changes[name] = _spliced(operand, 1 + i, 2, axis)
    axes = (*problem.axes[: i - 1], replace(inner, size=outer.size * inner.size), *problem.axes[i + 1 :])
    return problem.with_arrays(changes, axes=axes)


def _without_batch(problem: Problem) -> Problem:
    """A pointwise filter on NHWC sees the whole batch as one row."""
    by_sample = problem.wants_moments or problem.has_sample_operands
    if not is_pointwise(problem) or len(problem.axes) > 1 or problem.batch == 1 or by_sample:
        return problem
    changes = {}
    for name, image in problem.images.items():
        if (axis := _joined(image, 0, 2)) is None:
            return problem
        changes[name] = _spliced(_spliced(image, 2, 1, axis), 0, 1, (1, 0))
    return problem.with_arrays(changes, axes=(Axis(problem.pixels, 1),))


def _with_adjacent_filters(problem: Problem) -> Problem:
    """In a channels-first output the phases of a row are adjacent. Enough of them make a wide store."""
    if is_channels_last(problem.output):
        return problem
    for i, (digit, stride) in enumerate(zip(problem.digits, digit_strides(problem, "output"), strict=False)):
        if stride == 1 and digit.base * problem.output.item_bytes >= 16:
            return with_first_digit(problem, i)
    return problem


def simplified(problem: Problem) -> Problem:
    """The same sums on the same memory. Longer rows mean wider loads, fuller tiles and fewer divisions."""
    if problem.is_ragged:  # its tiles are cut along the first digit
        return problem
    problem = _with_adjacent_filters(problem)
    if problem.has_skips:  # which need a position along each axis
        return problem
    for i in range(len(problem.axes)):
        problem = _subsampled(problem, i)
    for i in range(len(problem.axes) - 1, 0, -1):
        problem = _merged(problem, i)
    return _without_batch(problem)


@functools.lru_cache(maxsize=128)
def as_2d(problem: Problem) -> Problem:
    """Gives a problem of one spatial axis a height of one."""
    if len(problem.axes) != 1:
        return problem
    changes = {name: _spliced(a, 2, 0, (1, 0)) for name, a in (problem.images | {"weight": problem.weight}).items()}
    return problem.with_arrays(changes, axes=(Axis(1, 1), *problem.axes))


def is_pointwise(problem: Problem) -> bool:
    return all(axis.is_identity for axis in problem.axes)


def keeps_runs(axis: Axis) -> bool:
    """Whether an aligned run of pixels is either all padding or adjacent in memory."""
    return axis.mode == "zeros" and axis.upsample == 1


def is_channels_last(operand: Operand) -> bool:
    return operand.strides[1] == 1


def is_subpixel(problem: Problem) -> bool:
    """Whether it is a 3x3 filter on an upsampled image, which can be four 2x2 filters on the small one."""
    suits = problem.upsamples and problem.groups == 1 and len(problem.axes) == 2 and not problem.digits
    return suits and all(axis == Axis(axis.size, 3, 1, 1, 1, 1, upsample=2) for axis in problem.axes)


def _as_one_axis(operand: Operand, order: list[int]) -> Operand | None:
    """The operand with the axes in `order`, from the outermost, joined into a last one, if memory allows."""
    axis = joined(operand, order)
    return axis and _spliced(operand, min(order), len(order), axis)


def with_one_row(operand: Operand) -> Operand | None:
    """An image as [N, C, pixels], or a filter as [K, C, taps]."""
    return _as_one_axis(operand, list(range(2, len(operand.shape))))


def with_one_plane(operand: Operand) -> Operand | None:
    """The same with the last axis kept apart."""
    return _as_one_axis(operand, list(range(2, len(operand.shape) - 1)))


def with_rows_as_channels(weight: Operand) -> Operand:
    """A channels-last filter, as one whose rows have a single tap."""
    filters, channels, *outer, taps = weight.shape
    return replace(weight, shape=(filters, channels * taps, *outer, 1), strides=(*weight.strides[:-1], 0))


def dense_terms(weight: Operand, channels_fastest: bool) -> Operand | None:
    """The filter as [K, terms], if each row is contiguous in that order of terms."""
    taps = list(range(2, len(weight.shape)))
    matrix = _as_one_axis(weight, [*taps, 1] if channels_fastest else [1, *taps])
    return matrix if matrix and (matrix.strides[1] == 1 or matrix.shape[1] == 1) else None
