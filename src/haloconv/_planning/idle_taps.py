"""Leaves out the taps that see nothing but zero padding, as two of a causal filter's three do on a single frame."""

import math
from dataclasses import replace
from typing import Any

from haloconv._core.caches import cached
from haloconv._core.problem import Axis, Problem, ceil_div
from haloconv._planning.transposed_choice import Phased
from haloconv._planning.transposed_split import Part, view_of

_LEAST_FLOPS = 2**22  # saved for each sample. The rest is another layer, with kernels of its own to compile.


def _needed(axis: Axis) -> tuple[Axis, range, range]:
    """The axis without them, and the taps and the stored pixels that it reads."""
    travel = (axis.out_size - 1) * axis.stride  # of a tap, from the first output to the last
    first = max(ceil_div(axis.pad_before - travel, axis.dilation), 0)
    taps = range(first, min(ceil_div(axis.pad_before + axis.size, axis.dilation), axis.taps))
    if len(taps) in (0, axis.taps) or axis.mode != "zeros" or axis.upsample > 1:
        return axis, range(axis.taps), range(axis.size // axis.upsample)
    start, last = (tap * axis.dilation - axis.pad_before for tap in (taps[0], taps[-1]))
    pixels = range(max(start, 0), min(last + travel + 1, axis.size))
    padding = pixels.start - start, last + travel + 1 - pixels.stop
    return Axis(len(pixels), len(taps), axis.stride, axis.dilation if len(taps) > 1 else 1, *padding), taps, pixels


def without_idle_taps(problem: Problem) -> Part | None:
    """The same sums on views of the filter and the input. None if that would save little."""
    if type(problem) is not Problem:
        return None
    axes, taps, pixels = zip(*map(_needed, problem.axes), strict=True)
    idle, outputs = problem.taps - math.prod(map(len, taps)), math.prod(problem.output.shape[1:])
    if 2 * idle * problem.in_channels * outputs < _LEAST_FLOPS:
        return None
    (input, input_start), (weight, weight_start) = view_of(problem.input, pixels), view_of(problem.weight, taps)
    return Part(replace(problem, axes=axes, input=input, weight=weight), {"input": input_start, "weight": weight_start})


class Trimmed(Phased):
    """Its one part packs for itself. So a filter that a caller packs is whole, and serves other sizes too."""

    @property
    def settings(self) -> dict[str, Any]:
        return self.longest.settings

    @cached
    def moment_parts(self) -> int:
        return getattr(self.longest, "moment_parts", 0)

    def explain(self) -> dict[str, str]:
        ((part, choice),) = self.parts
        lines = choice.explain() | {"taps": f"{part.problem.taps} of {self.problem.taps}; the others see only padding"}
        return lines | ({"filter": f"packed as {choice.packing}, on every call"} if choice.packing else {})
