"""A filter's gradient is few, long sums. Blocks share them out in parts, which a second launch adds up."""

from dataclasses import dataclass

from haloconv._backends import MOST_WORKSPACE, SCRATCH_ALIGNMENT
from haloconv._backends.cuda.common import cost, geometry, params
from haloconv._backends.cuda.common.launch import Launch
from haloconv._backends.cuda.common.source import Setting, stub
from haloconv._backends.cuda.common.target import Target
from haloconv._core.problem import Problem, ceil_div, round_up
from haloconv._core.strides import widest_run

_THREADS = 256
_RUN = 4  # channels of a thread
_BATCH = 8  # loads that a thread has in flight

# The cost model's constants: see `common/cost.py`.
JOIN_CYCLES = 967.0
JOIN_BYTES = 12.2  # a cycle, to one SM
GATHER_FACTOR = 1.14  # where taps are adjacent in the gradient, and so threads read other lines


def _part_bytes(problem: Problem) -> int:
    return 4 * problem.weight.shape[0] * problem.taps * round_up(problem.in_channels, _RUN)


def counts(problem: Problem, tiles: int, slots: int, most: int, taken_bytes: int = 0) -> list[int]:
    """One part, and as many as make the tiles fill a GPU's slots for blocks half, once, twice or three times."""
    most = min(most, (MOST_WORKSPACE - taken_bytes - SCRATCH_ALIGNMENT) // _part_bytes(problem))
    return sorted({1, *(min(max(halves * slots // (2 * tiles), 2), max(most, 1)) for halves in (1, 2, 4, 6))})


def constants(layer: Problem) -> dict[str, Setting]:
    """For `parts.cuh`."""
    return {
        "FILTER_RANK": len(layer.axes),
        "FILTER_TAPS": layer.weight.shape[2:],
        "GRADIENT_RUN": widest_run(layer.weight, 1, _RUN),
    }


@dataclass(frozen=True)
class Parts:
    """The other side of `gradient/parts.cuh`."""

    problem: Problem
    count: int
    follows: bool = False  # another slice of the batch
    precedes: bool = False

    @property
    def is_joined(self) -> bool:
        return self.count > 1 or self.follows or self.precedes

    @property
    def workspace_bytes(self) -> int:
        return (self.follows + self.count) * _part_bytes(self.problem) * self.is_joined

    @property
    def is_large(self) -> bool:
        return params.is_large(self.problem, _part_bytes(self.problem), self.problem.pixels * 2)

    def values(self, large: bool) -> tuple[int, ...]:
        weight = self.problem.weight
        own = weight.shape[0], self.count, self.follows, self.is_joined
        return *params.divisor(self.problem.in_channels, large), *own, *weight.strides

    @property
    def taps_fastest(self) -> bool:
        return self.problem.taps > 1 and not geometry.is_channels_last(self.problem.weight)

    def join_seconds(self, target: Target) -> float:
        if not self.is_joined:
            return 0.0
        nbytes = self.workspace_bytes * (GATHER_FACTOR if self.taps_fastest and not self.precedes else 1)
        return cost.seconds(JOIN_CYCLES + nbytes / target.sms / JOIN_BYTES, target)

    def join_launch(self, target: Target) -> Launch | None:
        if not self.is_joined:
            return None
        problem, runs = self.problem, ceil_div(self.problem.in_channels, _RUN)
        tasks = problem.weight.shape[0] * problem.taps * runs
        roomy = [n for n in (32, 8, 2) if 2 * n <= self.count and tasks * n <= 2048 * target.sms]
        lanes = max(roomy, default=1)
        settings = constants(problem) | {
            "Input": problem.weight.dtype,
            "Index": "int64" if self.is_large else "int32",
            "THREADS": _THREADS,
            "LANES": lanes,
            "RUN": _RUN,
            "BATCH": _BATCH,
            "TAPS_FASTEST": self.taps_fastest and not self.precedes,
            "KEEPS_SUM": self.precedes,
        }
        values = (
            *Parts(problem, self.follows + self.count).values(self.is_large),
            *params.divisor(runs, self.is_large),
        )
        blocks, shared_bytes = ceil_div(tasks * lanes, _THREADS), 4 * _RUN * _THREADS * (lanes > 1)
        return Launch(
            "haloconv_join_parts",
            stub("gradient/join_parts.cu", settings),
            blocks,
            _THREADS,
            shared_bytes,
            ("output", "workspace"),
            values,
        )
