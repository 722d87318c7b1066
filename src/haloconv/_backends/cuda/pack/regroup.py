"""One launch that readies a transposed convolution's filter for all its phases, in the place of one for each."""

from dataclasses import dataclass, replace
from typing import ClassVar

from haloconv._backends.cuda.common import cost
from haloconv._backends.cuda.common.launch import Launch, Step
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.halo.cost import pack_cycles
from haloconv._backends.cuda.pack import Packing
from haloconv._core.problem import Problem

_MOST_TAPS = 64  # the kernel has their places as a chain of comparisons


@dataclass(frozen=True)
class Regroup:
    """It is built as a choice is, and its output is the filter."""

    launch: Launch
    seconds: float
    packing: ClassVar[None] = None
    packs_itself: ClassVar[bool] = False

    @property
    def steps(self) -> list[Step]:
        return [Step(self.launch, {})]

    @property
    def launches(self) -> list[Launch]:
        return [self.launch]


def candidate(problem: Problem, tap_places: tuple[int, ...], target: Target) -> Regroup | None:
    """Only for 16-bit filters, as packing rounds or splits the others."""
    weight = replace(problem.weight, alignment=problem.weight.item_bytes)
    if weight.dtype == "float32" or problem.taps > _MOST_TAPS:
        return None
    packing = Packing(weight.dtype, 1, weight.shape[0], problem.taps, problem.in_channels, tap_places=tap_places)
    seconds = cost.seconds(pack_cycles(2 * packing.nbytes, target), target)
    return Regroup(packing.launch(replace(problem, weight=weight)), seconds)
