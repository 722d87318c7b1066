"""The choice and the program of a transposed convolution, which are those of its parts, one after another."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from haloconv._backends import Addresses, Backend, Choice, Folding, Program, workspace_offset
from haloconv._core.errors import ArgumentError
from haloconv._core.problem import Problem, Transposed
from haloconv._planning.transposed_runs import folds
from haloconv._planning.transposed_split import Part, on_regrouped_filter, parts, regrouped_tap_bytes, whole_filter

_MOST_PARTS = 2**16  # each is planned and launched by itself, and so many plan in seconds
_MOST_KINDS = 1024  # of part. Each is a layer of its own to plan, and only a dilation makes more than a few dozen.
_MOST_FILTERS = 2**30  # of a folded problem, as kernels count them in 32 bits
_LEAST_RAGGED_FILTERS = 8  # of a phase, as no tile spans two
_FEW_PARTS = 64  # with more, one for each phase never wins
_MOST_REGROUPED_TAPS = 1024  # listing their places takes time for each, and no back end regroups so many

Way = tuple[list[Part], Choice | None]


def _lone_phases(problem: Transposed, folding: Folding) -> int:
    """Those that no tap reaches share one launch, unless there is a residual."""
    axes = (axis for axis in problem.axes if not folds(axis, folding))
    return math.prod(min(axis.stride, max(axis.taps, axis.out_size * bool(problem.residual))) for axis in axes)


def _split(problem: Transposed, folding: Folding) -> list[Part]:
    strides, dilations = zip(*((axis.stride, axis.dilation) for axis in problem.axes), strict=True)
    given = f"stride={strides} and dilation={dilations}"
    if (phases := _lone_phases(problem, folding)) > _MOST_PARTS:
        cause = "a residual" if problem.residual else f"{problem.weight.shape[2:]} taps"
        raise ArgumentError(
            f"{given} with {cause} make {phases} phases that run one by one, "
            f"but a transposed convolution may have at most {_MOST_PARTS}"
        )
    split = list(parts(problem, folding))
    if (kinds := len({part.problem for part in split})) > _MOST_KINDS:
        raise ArgumentError(
            f"{given} make {kinds} phases that differ in shape, "
            f"but a transposed convolution may have at most {_MOST_KINDS}"
        )
    return split


def ways(backend: Backend, problem: Transposed, target: Any, every: bool) -> list[Way]:
    """From the fewest parts. One may be on a regrouped filter, with the choice that writes that.

    Unless `every` way is wanted, phases run one by one only where that costs no launch, or keeps a layer depthwise.
    """
    filters = problem.output.shape[1] * math.prod(min(axis.stride, axis.out_size) for axis in problem.axes)
    most = backend.FOLDING if filters <= _MOST_FILTERS else Folding.NONE
    if problem.batch_invariant or problem.out_channels < _LEAST_RAGGED_FILTERS:
        most = min(most, Folding.WITH_SKIPS)
    splits: list[list[Part]] = []
    for folding in map(Folding, range(most, -1, -1)):
        is_likely = (every or problem.groups > 1) and _lone_phases(problem, folding) <= _FEW_PARTS
        if (folding or is_likely or not splits) and (split := _split(problem, folding)) not in splits:
            splits.append(split)
    found: list[Way] = [(split, None) for split in splits]
    # Another filter may mean another family, so with `batch_invariant` the estimates must have no say.
    several = sum(part.problem.multiplies for part in splits[-1]) > 1 and not problem.batch_invariant
    may_regroup = several and problem.taps <= _MOST_REGROUPED_TAPS and not any(p.problem.digits for p in splits[-1])
    if may_regroup and (regrouping := backend.regrouping(*whole_filter(problem), target)):
        found.append((list(on_regrouped_filter(problem, splits[-1])), regrouping))
    return found


@dataclass(frozen=True)
class _Regrouped:
    tap_places: tuple[int, ...]

    def __str__(self) -> str:
        return "channels-last, phase by phase"


@dataclass(frozen=True)
class Phased:
    """A choice for each part. They take turns in the workspace, with any filters that they pack for themselves."""

    problem: Problem
    parts: tuple[tuple[Part, Choice], ...]
    regrouping: Choice | None = None  # what packs the filter for all parts
    spec: ClassVar[None] = None

    @property
    def packing(self) -> Hashable | None:
        return _Regrouped(whole_filter(self.problem)[1]) if self.regrouping else None

    @property
    def packed_bytes(self) -> int:
        problem = self.problem
        return problem.output.shape[1] * problem.taps * regrouped_tap_bytes(problem) if self.regrouping else 0

    @property
    def longest(self) -> Choice:
        return max(self.parts, key=lambda pair: (pair[0].problem.multiplies, pair[1].seconds))[1]

    @property
    def kernel(self) -> str:
        return self.longest.kernel

    @property
    def seconds(self) -> float:
        return sum(choice.seconds for _, choice in self.parts) + (self.regrouping.seconds if self.regrouping else 0)

    @property
    def workspace_bytes(self) -> int:
        return max(workspace_offset(choice) + choice.workspace_bytes for _, choice in self.parts)

    @property
    def settings(self) -> dict[str, Any]:
        each = {f"phase{i}": {"kernel": choice.kernel, **choice.settings} for i, (_, choice) in enumerate(self.parts)}
        return {"regrouped": self.regrouping is not None, **each}

    def explain(self) -> dict[str, str]:
        lines = self.longest.explain() | {"parts": f"{len(self.parts)}; the lines above are the longest's"}
        packs = any(choice.packing for _, choice in self.parts)
        return lines | ({"filter": "packed by each part, on every call"} if packs else {})


class PhasedProgram(Program):
    def __init__(self, phased: Phased, programs: Sequence[Program], regrouping: Program | None) -> None:
        self._regrouping = regrouping
        self._parts = [
            (part.starts, workspace_offset(choice), program)
            for (part, choice), program in zip(phased.parts, programs, strict=True)
        ]

    def pack(self, weight: int, packed: int, stream: int) -> None:
        assert self._regrouping is not None
        self._regrouping.run({"weight": weight, "output": packed}, stream)

    def run(self, addresses: Addresses, stream: int) -> None:
        for starts, packed_bytes, program in self._parts:
            own = addresses | {name: addresses[name] + start for name, start in starts.items()}
            if packed_bytes:
                own["workspace"] += packed_bytes
                program.pack_and_run(own, addresses["workspace"], stream)
            else:
                program.run(own, stream)
