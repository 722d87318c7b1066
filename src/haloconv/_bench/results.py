"""What a run found, and its summary."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from haloconv._bench.cases import Case, Mode
from haloconv._bench.roofline import Roofline

Role = Literal["ours", "peer", "baseline"]  # only peers count in a speed-up


@dataclass(frozen=True)
class Entry:
    """One contender on one layer. The measured fields are those of `timing.Timing`."""

    name: str
    role: Role
    seconds: float
    calls: int
    host_seconds: float | None
    extra_bytes: int | None
    fault: str | None  # the first wrong element


@dataclass(frozen=True)
class Result:
    case: Case
    mode: Mode
    kernel: str  # our family
    floor_seconds: float
    entries: tuple[Entry, ...]  # ours is the first
    notes: tuple[str, ...] = ()

    @property
    def ours(self) -> Entry:
        return self.entries[0]

    @property
    def best_peer(self) -> Entry | None:
        peers = (entry for entry in self.entries if entry.role == "peer")
        return min(peers, key=lambda entry: entry.seconds, default=None)

    @property
    def speedup(self) -> float | None:
        return self.best_peer.seconds / self.ours.seconds if self.best_peer else None

    @property
    def is_wrong(self) -> bool:
        """Whether a kernel of ours gave a wrong element."""
        return any(entry.fault for entry in self.entries if entry.role != "peer")

    def tflops(self, entry: Entry) -> float:
        return self.case.flops / entry.seconds / 1e12

    def roofline_share(self, entry: Entry) -> float:
        return self.floor_seconds / entry.seconds


@dataclass(frozen=True)
class Summary:
    """One operation of one suite in one mode. Speed-ups cover the layers that had a peer."""

    suite: str
    mode: str
    op: str
    layers: int
    compared: int
    losses: int
    wrong: int
    speedup: float | None  # the geometric mean
    worst_speedup: float | None
    worst_layer: str | None


@dataclass(frozen=True)
class Run:
    device: str
    versions: dict[str, str]
    roofline: Roofline
    results: tuple[Result, ...] = ()


def summarise(results: Iterable[Result]) -> list[Summary]:
    groups: dict[tuple[str, str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.case.suite, result.mode.name, result.case.op), []).append(result)
    summaries = []
    for key, group in groups.items():
        compared = [(result.speedup, result.case.label) for result in group if result.speedup is not None]
        speedups = [speedup for speedup, _ in compared]
        losses, wrong = sum(speedup < 1 for speedup in speedups), sum(result.is_wrong for result in group)
        mean = statistics.geometric_mean(speedups) if speedups else None
        worst_speedup, worst_layer = min(compared) if compared else (None, None)
        summaries.append(Summary(*key, len(group), len(compared), losses, wrong, mean, worst_speedup, worst_layer))
    return summaries
