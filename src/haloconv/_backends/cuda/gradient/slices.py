"""A filter's gradient a few samples at a time, where the copies of a whole batch would not fit the workspace."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from haloconv._backends import MOST_WORKSPACE
from haloconv._backends.cuda.common.launch import Launch, Step
from haloconv._backends.cuda.common.spec import CudaChoice
from haloconv._core.caches import cached
from haloconv._core.problem import Problem, ceil_div

_MOST_SLICES = 64  # each takes four launches


@dataclass(frozen=True)
class Sliced(CudaChoice[Any]):
    """Each slice's join adds its parts to the sum of those before."""

    samples: int  # of a slice
    usual: Any  # the choice for each slice but the last, which may be smaller
    last: Any

    @property
    def count(self) -> int:
        return ceil_div(self.problem.batch, self.samples)

    def estimate(self) -> float:
        return float((self.count - 1) * self.usual.estimate() + self.last.estimate())

    @cached
    def steps(self) -> list[Step]:
        first = replace(self.usual, parts=replace(self.usual.parts, follows=False))
        images, steps = {"input": self.problem.input, "weight": self.problem.output}, []
        for i, choice in enumerate([first, *[self.usual] * (self.count - 2), self.last]):
            starts = {name: i * self.samples * image.strides[0] * image.item_bytes for name, image in images.items()}
            for launch, moved in choice.steps:
                places = {name: (name, 0) for name in images} | moved
                steps.append(Step(launch, {name: (of, at + starts.get(of, 0)) for name, (of, at) in places.items()}))
        return steps

    @property
    def workspace_bytes(self) -> int:
        return int(max(self.usual.workspace_bytes, self.last.workspace_bytes))

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.usual.settings, "slices": self.count}

    def explain(self) -> dict[str, str]:
        return {**self.usual.explain(), "slices": f"{self.count} of the batch, one after another"}

    @property
    def launch(self) -> Launch:
        return self.usual.launch  # type: ignore[no-any-return]

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.usual.shape  # type: ignore[no-any-return]

    def values(self, large: bool) -> tuple[int, ...]:
        return self.usual.values(large)  # type: ignore[no-any-return]


def _slice(problem: Problem, samples: int) -> Problem:
    """With the alignment that all of them have."""
    images = {
        name: replace(image, alignment=math.gcd(image.alignment, image.strides[0] * image.item_bytes))
        for name, image in problem.images.items()
    }
    return problem.with_arrays(images).with_batch(samples)


def choices(problem: Problem, copy_bytes: int, choices_of: Callable[[Problem], Iterable[Any]]) -> Iterator[Sliced]:
    """With a third or two thirds of the workspace for the copies, and the rest for the parts."""
    if copy_bytes <= MOST_WORKSPACE * 2 // 3:
        return

    def best(samples: int, precedes: bool) -> Any:
        found = choices_of(_slice(problem, samples))
        turns = (replace(each, parts=replace(each.parts, follows=True, precedes=precedes)) for each in found)
        fitting = (each for each in turns if each.workspace_bytes <= MOST_WORKSPACE)
        return min(fitting, key=lambda each: each.seconds, default=None)

    for room in MOST_WORKSPACE // 3, MOST_WORKSPACE * 2 // 3:
        most = room * problem.batch // copy_bytes
        if 0 < most < problem.batch <= most * _MOST_SLICES:
            samples = ceil_div(problem.batch, ceil_div(problem.batch, most))
            if (usual := best(samples, True)) and (last := best(problem.batch % samples or samples, False)):
                yield Sliced(usual.spec, problem, samples, usual, last)
