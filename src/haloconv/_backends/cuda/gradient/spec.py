"""What the two ways to a filter's gradient have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from haloconv._backends.cuda.common.launch import Launch
from haloconv._backends.cuda.common.spec import CudaChoice, CudaSpec, Spec, Tile
from haloconv._backends.cuda.gradient import slices
from haloconv._backends.cuda.gradient.parts import Parts
from haloconv._core.problem import FilterGradient, Problem


@dataclass(frozen=True)
class GradientSpec(CudaSpec[Tile]):
    @abstractmethod
    def choices_at_once(self, problem: Problem) -> Iterable[CudaChoice[Any]]:
        """One for each number of parts worth trying. It trusts the alignment."""

    def copy_bytes(self, problem: Problem) -> int:
        return 0

    def choices(self, problem: Problem) -> Iterator[CudaChoice[Any]]:
        yield from self.choices_at_once(problem)
        yield from slices.choices(problem, self.copy_bytes(problem), self.choices_at_once)

    def bind(self, problem: Problem) -> CudaChoice[Any] | None:
        assert isinstance(problem, FilterGradient)
        return super().bind(problem.forward)

    def _bind(self, problem: Problem) -> CudaChoice[Any] | None:
        return min(self.choices(problem), key=lambda choice: choice.seconds, default=None)


@dataclass(frozen=True)
class GradientChoice(CudaChoice[Spec]):
    parts: Parts

    @property
    def workspace_bytes(self) -> int:
        return self.parts.workspace_bytes

    @property
    def join_launch(self) -> Launch | None:
        return self.parts.join_launch(self.spec.target)

    @property
    def settings(self) -> dict[str, Any]:
        return self.spec.settings | {"parts": self.parts.count}

    def explain(self) -> dict[str, str]:
        (filters, _, columns, depth), count = self.tile, self.parts.count
        return super().explain() | {
            "tile": f"{filters} filters x {columns} channels and taps, {depth} pixels deep",
            "split": f"the pixels, into {count} parts" if count > 1 else "none",
        }
