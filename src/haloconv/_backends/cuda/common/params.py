"""The constants and run-time values that every kernel shares. `common/problem.cuh` is the other side."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from haloconv._backends.cuda.common import geometry, steps
from haloconv._backends.cuda.common.alignment import Alignment
from haloconv._backends.cuda.common.source import Setting
from haloconv._core.folding import digit_strides, digits_of, filter_axes
from haloconv._core.problem import PADDING_MODES, Digit, Problem
from haloconv._core.strides import widest_run

_OVERHANG = 2**16  # a tile's positions, channels and terms may run this far past the end


def is_large(problem: Problem, *counts: int) -> bool:
    """Whether an offset, one of the problem's counts or one of `counts` could overflow 32-bit indices."""
    padded = (*problem.input.shape[:2], *(axis.padded_size for axis in problem.axes))
    reaches = {
        name: sum(
            abs(stride) * size for stride, size in zip(a.strides, padded if name == "input" else a.shape, strict=True)
        )
        for name, a in problem.arrays.items()
    }
    for name, axis in filter_axes(problem).items():
        if (array := problem.arrays[name]).folds:
            radices = (*(digit.base for digit in digits_of(problem)), problem.groups)
            digits = zip(digit_strides(problem, name), radices, strict=True)
            reaches[name] += (
                sum(abs(step) * count for step, count in digits) - abs(array.strides[axis]) * array.shape[axis]
            )
    return max(*reaches.values(), problem.output.size, problem.weight.size, *counts) >= 2**31 - _OVERHANG


def divisor(value: int, large: bool) -> tuple[int, int, int]:
    """n // value == high word of (2 n * multiplier) >> shift, for every n that fits a signed index."""
    shift = (value - 1).bit_length()
    return value, -(-(1 << ((63 if large else 31) + shift)) // value), shift


def divisors(values: Iterable[int], large: bool) -> tuple[int, ...]:
    return tuple(part for value in values for part in divisor(value, large))


def _digit_constants(problem: Problem) -> dict[str, Setting]:
    """An unfolded kernel serves any number of filters."""
    digits = digits_of(problem) if problem.weight.folds else (Digit(1),)
    return {
        "FOLDED_WEIGHT": bool(problem.weight.folds),
        "FOLDED_OUTPUT": bool(problem.digits),
        "DIGITS": len(digits),
        "DIGIT_COUNT": tuple(digit.base for digit in digits),
        "DIGIT_AXIS": tuple(digit.axis % len(problem.axes) for digit in digits),
        "SKIPS_FIRST": tuple(digit.skips[0] for digit in digits),
        "SKIPS_LAST": tuple(digit.skips[1] for digit in digits),
        "RAGGED": problem.is_ragged,
        "SHORT_PHASES": tuple(digit.short for digit in digits),
    }


def _folds(problem: Problem) -> Iterator[int]:
    vectors = problem.epilogue.channel_operands if problem.epilogue else ()
    for array in (
        problem.weight,
        problem.output,
        problem.residual or problem.output,
        *map(problem.operands.get, vectors),
    ):
        yield from array.folds if array and array.folds else (0,) * max(len(problem.digits), 1)


def layer_constants(problem: Problem, large: bool) -> dict[str, Setting]:
    axes = problem.axes
    return {
        "Input": problem.input.dtype,
        "Weight": problem.weight.dtype,
        "Index": "int64" if large else "int32",
        "RANK": len(axes),
        "TAPS": tuple(axis.taps for axis in axes),
        "STRIDE": tuple(axis.stride for axis in axes),
        "DILATION": tuple(axis.dilation for axis in axes),
        "PADDING": tuple(1 + PADDING_MODES.index(a.mode) if a.is_padded else 0 for a in axes),
        "UPSAMPLE": tuple(axis.upsample for axis in axes),
        **_digit_constants(problem),
        **steps.settings(problem),
    }


def problem_pointers(problem: Problem) -> tuple[str, ...]:
    return "input", "weight", "residual", "output", "workspace", "moments", *steps.channel_operands(problem), "spare"


def problem_values(problem: Problem, large: bool) -> tuple[int, ...]:
    """The fields of `struct Problem` after its pointers."""
    axes = problem.axes
    return (
        *divisor(problem.in_channels, large),
        *(problem.out_channels, problem.terms * problem.multiplies, problem.groups, problem.batch, problem.pixels),
        *(axis.size for axis in axes),
        *(axis.pad_before for axis in axes),
        *divisors((axis.out_size for axis in axes), large),
        *divisor(math.prod(problem.output.shape[2:]), large),
        *problem.input.strides,
        *problem.weight.strides,
        *(problem.residual or problem.output).strides,
        *problem.output.strides,
        *steps.values(problem),
        *_folds(problem),
    )


def register_epilogue_needs(layer: Problem, given: Alignment, channels: int, pixels: int) -> Alignment:
    """What `register_epilogue.cuh` can use of an alignment, where a thread holds `channels` x `pixels` outputs."""
    if geometry.is_channels_last(layer.output):
        return Alignment(output_run=math.gcd(given.output_run, channels, layer.out_channels))
    return Alignment(plane_run=math.gcd(given.plane_run, pixels))


def register_epilogue_constants(layer: Problem, needs: Alignment) -> dict[str, Setting]:
    return {
        "CHANNELS_LAST_OUTPUT": geometry.is_channels_last(layer.output),
        "DENSE_PLANES": needs.plane_run > 1,
        "OUTPUT_RUN": max(needs.output_run, needs.plane_run),
    }


class Matrices(NamedTuple):
    """For `matrices.cuh`: the order of terms, and the direction and width of loads."""

    channels_fastest: bool
    dense_terms: bool
    input_along_terms: bool
    filter_run: int

    def input_run(self, layer: Problem, given: Alignment, term_run: int, pixel_run: int) -> int:
        if self.input_along_terms:
            return math.gcd(given.input_run, term_run, layer.in_channels)
        along_pixels = layer.axes[-1].is_identity and not geometry.is_channels_last(layer.input)
        return math.gcd(given.input_run, pixel_run) if along_pixels else 1

    @property
    def constants(self) -> dict[str, Setting]:
        return {name.upper(): value for name, value in self._asdict().items()}


@functools.lru_cache(maxsize=64)
def matrices(layer: Problem, term_run: int) -> Matrices:
    weight, along_terms = layer.weight, geometry.is_channels_last(layer.input) and layer.in_channels > 1
    # The order of terms is the order of the sum, so it may not depend on alignment or on the batch.
    channels_fastest = along_terms or geometry.is_channels_last(weight)
    if matrix := geometry.dense_terms(weight, channels_fastest):
        filter_run = widest_run(matrix, 1, term_run)
    else:
        filter_run = widest_run(weight, 1, term_run) if channels_fastest else 1
    return Matrices(channels_fastest, matrix is not None, along_terms, filter_run)
