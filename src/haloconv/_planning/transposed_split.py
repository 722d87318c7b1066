"""A transposed convolution as a few ordinary ones, so that no work goes to inserted zeros.

Each is a box of runs of phases (`transposed_runs.py`), whose phases are further filters (`_core/folding.py`). It reads
a view of the filter, and writes a view of the output. Nothing here is particular to a back end.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

from haloconv._backends import Folding
from haloconv._core.folding import digit_strides, filter_axes, renumbered
from haloconv._core.problem import MAX_ALIGNMENT, Axis, Digit, Operand, Operands, Problem, Transposed, round_up
from haloconv._core.strides import dense_strides, telling_strides
from haloconv._planning.transposed_runs import Run, idle, reached


class Part(NamedTuple):
    problem: Problem
    starts: dict[str, int]  # in bytes, of its images and its weight within the whole's


def view_of(operand: Operand, ranges: Sequence[range]) -> tuple[Operand, int]:
    """Of the spatial axes; and its first byte."""
    pairs = list(zip(ranges, operand.strides[2:], strict=True))
    start = sum(each.start * stride for each, stride in pairs) * operand.item_bytes
    strides = (*operand.strides[:2], *(each.step * stride * (len(each) > 1) for each, stride in pairs))
    bits = operand.alignment | start | MAX_ALIGNMENT
    return Operand(operand.dtype, (*operand.shape[:2], *map(len, ranges)), strides, bits & -bits, operand.folds), start


def _with_phases(whole: Problem, first: Problem, runs: Sequence[Run]) -> Problem:
    """`first` has the first phase of each run."""
    if all(run.phases == 1 for run in runs):
        return first
    axes, strides = range(-1, -1 - len(runs), -1), {}
    for name in filter_axes(first):
        moves = name in first.images or (name == "weight" and first.multiplies)
        channel, group = digit_strides(first, name)
        strides[name] = (channel, *(whole.arrays[name].strides[i] if moves else 0 for i in axes), group)
    digits = Digit(first.out_channels), *(Digit(runs[i].phases, i, runs[i].skips, runs[i].short) for i in axes)
    return renumbered(first, digits, strides)


def _part(whole: Problem, runs: Sequence[Run], starts: dict[str, int], **changes: Any) -> Part:
    changes["wants_moments"], outputs = False, [run.outputs for run in runs]
    given = {field.name: getattr(whole, field.name) for field in fields(whole)} | changes
    read = [name for program in (given["prologue"], whole.epilogue) if program for name in program.operands]
    given["operands"] = operands = Operands({name: whole.operands[name] for name in read})
    given["output"], starts["output"] = view_of(whole.output, outputs)
    if whole.residual:
        operands["residual"], starts["residual"] = view_of(whole.residual, outputs)
    return Part(_with_phases(whole, Problem(**given), runs), starts)


def _products(whole: Problem, runs: Sequence[Run]) -> Part:
    *_, axes, inputs, taps = zip(*runs, strict=True)
    (input, input_start), (weight, weight_start) = view_of(whole.input, inputs), view_of(whole.weight, taps)
    channel_stride, filter_stride = weight.strides[:2]
    group_stride = whole.in_channels * channel_stride
    if whole.out_channels == 1:
        filter_stride = group_stride * (whole.groups > 1)
    weight = replace(
        weight,
        shape=(whole.output.shape[1], whole.in_channels, *weight.shape[2:]),
        strides=(filter_stride, channel_stride * (whole.in_channels > 1), *weight.strides[2:]),
        folds=(group_stride,) if whole.groups > 1 and group_stride != whole.out_channels * filter_stride else (),
    )
    return _part(whole, runs, {"input": input_start, "weight": weight_start}, axes=axes, input=input, weight=weight)


def _no_products(whole: Transposed, runs: Sequence[Run]) -> Part:
    """The epilogue alone, on sums of zero."""
    sizes, still = tuple(len(run.outputs) for run in runs), (0,) * len(whole.input.shape)
    return _part(
        *(whole, runs, {}),
        axes=tuple(Axis(size, 1) for size in sizes),
        input=replace(whole.input, shape=(whole.batch, 1, *sizes), strides=still),
        weight=replace(whole.weight, shape=(whole.output.shape[1], 1, *[1] * len(sizes)), strides=still),
        groups=1,
        prologue=None,
        multiplies=False,
    )


def whole_filter(whole: Problem) -> tuple[Problem, tuple[int, ...]]:
    """A problem that has all the filter's taps, and their places if each phase's are to lie together, in its order."""
    counts = whole.weight.shape[2:]
    by_phase = itertools.product(*([run.taps for run in reached(axis, Folding.NONE)] for axis in whole.axes))
    used = [tap for taps in by_phase for tap in itertools.product(*taps)]
    every = list(itertools.product(*map(range, counts)))
    places = {tap: place for place, tap in enumerate(dict.fromkeys(used + every))}
    runs = [Run(range(1), axis=Axis(count, count), inputs=range(1), taps=range(count)) for count in counts]
    return _products(whole, runs).problem, tuple(places[tap] for tap in every)


def _regrouped_pitch(whole: Problem) -> int:
    return round_up(whole.in_channels, 16)  # as `Backend.regrouping` promises


def regrouped_tap_bytes(whole: Problem) -> int:
    return _regrouped_pitch(whole) * whole.weight.item_bytes


def on_regrouped_filter(whole: Transposed, parts: Sequence[Part]) -> Iterator[Part]:
    """The same parts, of one phase each, for the filter that `Backend.regrouping` writes."""
    pitch, first_tap = _regrouped_pitch(whole), 0
    for problem, starts in parts:
        weight, start = (
            replace(problem.weight, alignment=MAX_ALIGNMENT, folds=()),
            first_tap * regrouped_tap_bytes(whole),
        )
        if problem.multiplies:
            taps = dense_strides(weight.shape[2:], range(len(problem.axes)))
            strides = (whole.taps * pitch, 1, *(stride * pitch for stride in taps))
            weight = replace(weight, strides=telling_strides(weight.shape, strides))
            first_tap += problem.taps
        yield Part(replace(problem, weight=weight), starts | {"weight": start})


def parts(whole: Transposed, folding: Folding) -> Iterator[Part]:
    """In the order in which they must run."""
    runs = [reached(axis, folding) for axis in whole.axes]
    everything = [Run(range(axis.out_size)) for axis in whole.axes]
    if whole.residual:  # it may be the output itself, so nothing may be written twice
        for i, axis in enumerate(whole.axes):
            for box in itertools.product(*runs[:i], idle(axis, folding)):
                yield _no_products(whole, [*box, *everything[i + 1 :]])
    elif any(any(idle(axis, folding)) for axis in whole.axes):
        yield _no_products(whole, everything)
    for box in itertools.product(*runs):
        yield _products(whole, box)
