"""The phases of one axis of a transposed convolution, in runs that can be one product.

With stride 3 and five taps a b c d e, input pixel i adds to outputs 3 i to 3 i + 4. So

    outputs 3 q      are the input convolved with  d a    \\  a run of two phases
    outputs 3 q + 1  are the input convolved with  e b    /
    outputs 3 q + 2  are the input convolved with  c

No filter is padded with zeros, which would waste products and spread an infinity. But a ragged run has all three
phases, and says that the last is short of a tap. Padding cuts phases off the first and last q. Either the run says so,
or it is cut in two where they end.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from haloconv._backends import Folding
from haloconv._core.problem import Axis, ceil_div


class Run(NamedTuple):
    """The ranges are its first phase's. Each further one has the next outputs and the next taps."""

    outputs: range  # it may start below 0, where `skips` says so
    phases: int = 1
    skips: tuple[int, int] = (0, 0)  # see `Digit` for these two
    short: int = 0
    axis: Axis | None = None  # of an ordinary convolution; None if no tap reaches these outputs
    inputs: range = range(0)
    taps: range = range(0)


def folds(axis: Axis, folding: Folding) -> bool:
    """With a dilation, the taps of neighbouring phases are not evenly spaced."""
    return folding > Folding.NONE and axis.dilation == 1


def _run(axis: Axis, first_tap: int, phases: int) -> Run:
    common = math.gcd(axis.stride, axis.dilation)
    taps, dilation = range(first_tap, axis.taps, axis.stride // common)[::-1], axis.dilation // common
    origin = first_tap * axis.dilation - axis.pad_before  # the output to which that tap takes the first input
    first, end = ceil_div(1 - phases - origin, axis.stride), ceil_div(axis.out_size - origin, axis.stride)
    outputs = range(origin + first * axis.stride, origin + end * axis.stride, axis.stride)
    skips = max(-outputs.start, 0), max(outputs.stop - axis.stride + phases - axis.out_size, 0)
    window = range(first - (len(taps) - 1) * dilation, end)
    inputs = range(max(window.start, 0), min(window.stop, axis.size))
    if not (taps and inputs and outputs):
        return Run(outputs, phases, skips)
    ordinary = Axis(len(inputs), len(taps), 1, dilation, inputs.start - window.start, window.stop - inputs.stop)
    return Run(outputs, phases, skips, max(taps[0] + phases - axis.taps, 0), ordinary, inputs, taps)


def _contiguous_runs(axis: Axis, folding: Folding) -> list[Run]:
    edges = axis.pad_before, axis.pad_before + axis.out_size
    skips = folding >= Folding.WITH_SKIPS and axis.out_size >= axis.stride
    is_ragged = folding is Folding.RAGGED and skips and axis.taps > axis.stride
    ends = () if is_ragged else (axis.taps,) if skips else (axis.taps, *edges)
    cuts = sorted({0, axis.stride, *(end % axis.stride for end in ends)})
    runs = (_run(axis, first, end - first) for first, end in itertools.pairwise(cuts))
    return [run for run in runs if run.outputs]


def reached(axis: Axis, folding: Folding) -> list[Run]:
    if folds(axis, folding):
        runs = _contiguous_runs(axis, folding)
    else:
        runs = [
            _run(axis, tap, 1) for tap in range(min(axis.stride // math.gcd(axis.stride, axis.dilation), axis.taps))
        ]
    return [run for run in runs if run.axis]


def idle(axis: Axis, folding: Folding) -> Iterator[Run]:
    """The other outputs, which get no product."""
    if folds(axis, folding):
        return (run for run in _contiguous_runs(axis, folding) if not run.axis)
    taken, every = {run.outputs.start for run in reached(axis, folding)}, range(axis.out_size)
    return (Run(every[first :: axis.stride]) for first in every[: axis.stride] if first not in taken)
