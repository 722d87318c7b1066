"""What all CUDA kernel families have in common: a spec, which knows no size, and its binding to a problem."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from haloconv._backends import MOST_WORKSPACE
from haloconv._backends.cuda.common import cost, params
from haloconv._backends.cuda.common.alignment import Alignment, alignment_of
from haloconv._backends.cuda.common.launch import Copy, Launch, Step
from haloconv._backends.cuda.common.source import Config, stub
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.pack import Packing
from haloconv._core.caches import cached
from haloconv._core.problem import Problem

_WORKSPACE_PRICE = 0.04  # the share of its time that a choice must save to be worth all the workspace

Tile = TypeVar("Tile")
Spec = TypeVar("Spec", bound="CudaSpec[Any]")


@dataclass(frozen=True)
class CudaSpec(ABC, Generic[Tile]):
    """One kernel; or two, as arrays past 2^31 elements take it with 64-bit indices."""

    kernel: str
    layer: Problem
    target: Target
    config: Tile  # a named tuple of the family's
    alignment: Alignment  # the least that it needs

    @property
    def entry(self) -> str:
        return f"haloconv_{self.kernel}"

    @property
    def file(self) -> str:
        return f"{self.kernel}/{self.kernel}.cu"

    @property
    def macros(self) -> str:
        return ""

    @property
    @abstractmethod
    def tile(self) -> tuple[int, int, int, int]:
        """Output channels, rows and columns of a block's work, and the input channels or terms of one step."""

    @abstractmethod
    def constants(self, large: bool) -> Config:
        """The members of the kernel's `Config`."""

    def preamble(self, large: bool) -> str:
        """What stands between that and the kernel's file."""
        return ""

    @abstractmethod
    def _bind(self, problem: Problem) -> "CudaChoice[Any] | None": ...

    def bind(self, problem: Problem) -> "CudaChoice[Any] | None":
        return self._bind(problem) if alignment_of(problem).allows(self.alignment) else None

    def source(self, large: bool) -> str:
        return self._write(large) if large else self._usual_source

    @cached
    def _usual_source(self) -> str:
        return self._write(large=False)

    def _write(self, large: bool) -> str:
        return stub(self.file, self.constants(large), self.macros, self.preamble(large))

    @property
    def packing(self) -> Packing | None:
        return None

    @property
    def gathers_moments(self) -> bool:
        return False

    @property
    def settings(self) -> dict[str, Any]:
        fields = self.config._asdict() if self.config else {}  # type: ignore[attr-defined]
        return (fields.pop("shape")._asdict() if "shape" in fields else {}) | fields


@dataclass(frozen=True)
class CudaChoice(ABC, Generic[Spec]):
    spec: Spec
    problem: Problem  # restated

    @abstractmethod
    def estimate(self) -> float:
        """The seconds of all its launches, by the family's cost model."""

    @abstractmethod
    def values(self, large: bool) -> tuple[int, ...]:
        """The fields of the kernel's parameter, after its pointers."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """Blocks, threads, and bytes of shared memory."""

    @property
    def kernel(self) -> str:
        return self.spec.kernel

    @property
    def tile(self) -> tuple[int, int, int, int]:
        return self.spec.tile

    @cached
    def seconds(self) -> float:
        seconds = self.estimate() * (1 + _WORKSPACE_PRICE * self.workspace_bytes / MOST_WORKSPACE)
        if self.problem.wants_moments and not self.spec.gathers_moments:
            return seconds + cost.moments_seconds(self.problem, self.spec.target)
        return seconds

    @property
    def is_large(self) -> bool:
        return params.is_large(self.problem)

    @property
    def maps(self) -> tuple[Any, ...]:
        return ()

    @property
    def pointers(self) -> tuple[str, ...]:
        return params.problem_pointers(self.problem)

    @cached
    def launch(self) -> Launch:
        spec, large = self.spec, self.is_large
        return Launch(spec.entry, spec.source(large), *self.shape, self.pointers, self.values(large), self.maps)

    @property
    def packing(self) -> Packing | None:
        return self.spec.packing

    @property
    def packs_itself(self) -> bool:
        """Whether `launch`, given the filter as "unpacked", does the work of `pack_launch` for one call."""
        return False

    @property
    def pack_launch(self) -> Launch | None:
        return self.packing.launch(self.spec.layer) if self.packing else None

    @property
    def copies(self) -> tuple[Copy, ...]:
        """What comes before `launch`."""
        return ()

    @property
    def join_launch(self) -> Launch | None:
        """What follows `launch`, with the same pointers."""
        return None

    @property
    def steps(self) -> list[Step]:
        """All that follows the packing."""
        places = {copy.pointer: ("workspace", copy.offset) for copy in self.copies}
        steps = [Step(c.launch, {"input": (c.pointer, 0), "output": places[c.pointer]}) for c in self.copies]
        return steps + [Step(launch, places) for launch in (self.launch, self.join_launch) if launch]

    @property
    def launches(self) -> list[Launch]:
        return [launch for launch in (self.pack_launch, *(step.launch for step in self.steps)) if launch]

    @property
    def packed_bytes(self) -> int:
        return self.packing.nbytes if self.packing else 0

    @property
    def workspace_bytes(self) -> int:
        return 0

    @property
    def moment_parts(self) -> int:
        """Into how many parts of a sample it gathers the output's moments; 0 if it does not."""
        return 0

    @property
    def settings(self) -> dict[str, Any]:
        return self.spec.settings

    def explain(self) -> dict[str, str]:
        (channels, rows, columns, depth), (blocks, threads, shared_bytes) = self.tile, self.shape
        return {
            "tile": f"{channels} channels x {f'{rows} x ' * (rows > 1)}{columns} pixels, {depth} deep",
            "split": "none",
            "launch": f"{blocks} blocks of {threads} threads, {shared_bytes} bytes shared",
        }
