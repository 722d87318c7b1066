"""What a run of layers found, as it is printed and saved."""

import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

from rich import box
from rich.table import Table
from rich.text import Text

from haloconv._bench.case_tables import columns_of
from haloconv._bench.cases import Case, Mode
from haloconv._bench.harness import Fields, Run, rounded
from haloconv._bench.jobs import job_title
from haloconv._bench.report import Columns, figure, formatted, printable, speedup_text, titled
from haloconv._bench.roofline import Roofline

COLUMNS = Columns(
    19, {"time us": 10, "TFLOP/s": 8, "roofline": 9, "extra MiB": 10, "host us": 8, "speed-up": 9, "check": 6}
)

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

    def failures(self) -> list[str]:
        wrong = (entry for entry in self.entries if entry.fault and entry.role != "peer")
        return [f"{entry.name} on {job_title(self.case, self.mode)}: {entry.fault}" for entry in wrong]

    def tflops(self, entry: Entry) -> float:
        return self.case.flops / entry.seconds / 1e12

    def roofline_share(self, entry: Entry) -> float:
        return self.floor_seconds / entry.seconds

    def lines(self) -> Text:
        """The layer's name, a line for each contender, and what went wrong or was left out."""
        lines = [Text(printable(self.case.label), "cyan"), *map(self._row, self.entries)]
        lines += [Text(f"  {entry.name}: {entry.fault}", "red") for entry in self.entries if entry.fault]
        return Text("\n").join(lines + [Text(f"  {note}", "yellow") for note in self.notes])

    def _row(self, entry: Entry) -> Text:
        is_ours = entry.role == "ours"
        standing = "best peer" if entry is self.best_peer else "baseline" if entry.role == "baseline" else ""
        cells = (
            figure(entry.seconds, 1e6),
            figure(self.tflops(entry)),
            f"{self.roofline_share(entry):.0%}",
            formatted(entry.extra_bytes, ".1f", 2**-20),
            formatted(entry.host_seconds, ".1f", 1e6),
            speedup_text(self.speedup) if is_ours else standing,
            Text("WRONG", "red") if entry.fault else "ok",
        )
        return COLUMNS.row(f"{entry.name} {self.kernel}" if is_ours else entry.name, is_ours, cells)

    def fields(self) -> Fields:
        case = self.case
        return {
            "suite": case.suite,
            "name": case.label,
            "mode": self.mode.name,
            **columns_of(case),
            "cwhn": int(case.cwhn),
            "kernel_offset": case.weight_offset,
            "kernel": self.kernel,
            "floor_us": rounded(self.floor_seconds, 1e6),
            "best_peer": self.best_peer and self.best_peer.name,
            "speedup": rounded(self.speedup),
            "notes": "; ".join(self.notes),
            "contenders": list(map(self._entry_fields, self.entries)),
        }

    def _entry_fields(self, entry: Entry) -> Fields:
        return {
            "contender": entry.name,
            "role": entry.role,
            "time_us": rounded(entry.seconds, 1e6),
            "tflops": rounded(self.tflops(entry)),
            "roofline_share": rounded(self.roofline_share(entry)),
            "extra_bytes": entry.extra_bytes,
            "host_us": rounded(entry.host_seconds, 1e6),
            "calls": entry.calls,
            "check": "wrong" if entry.fault else "ok",
            "fault": entry.fault,
        }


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


def summarise(results: Iterable[Result]) -> list[Summary]:
    groups: dict[tuple[str, str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.case.suite, result.mode.name, result.case.op), []).append(result)
    summaries = []
    for key, group in groups.items():
        compared = [(result.speedup, result.case.label) for result in group if result.speedup is not None]
        speedups = [speedup for speedup, _ in compared]
        losses, wrong = sum(speedup < 1 for speedup in speedups), sum(bool(result.failures()) for result in group)
        mean = statistics.geometric_mean(speedups) if speedups else None
        worst_speedup, worst_layer = min(compared) if compared else (None, None)
        summaries.append(Summary(*key, len(group), len(compared), losses, wrong, mean, worst_speedup, worst_layer))
    return summaries


@dataclass
class LayerRun(Run[Result]):
    kind = "layers"
    format_version = 1

    roofline: Roofline

    def preamble(self) -> Text:
        products = ", ".join(f"{name} {figure(speed, 1e-12)}" for name, speed in self.roofline.flops_per_second.items())
        memory = figure(self.roofline.bytes_per_second, 1e-9)
        return super().preamble().append(f"\nRoofline: {products} TFLOP/s; memory {memory} GB/s")

    def overall_fields(self) -> Fields:
        summary = list(map(asdict, summarise(self.results)))
        return super().overall_fields() | {"roofline": asdict(self.roofline), "summary": summary}

    def summary_table(self) -> Table:
        peers = [*dict.fromkeys(e.name for result in self.results for e in result.entries if e.role == "peer")]
        against = f"the fastest of {', '.join(peers)}" if len(peers) > 1 else peers[0] if peers else "no peer"
        title = Text(f"Speed-up over {against} on {self.device}", "bold")
        table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)
        table.add_column("suite", overflow="fold", max_width=20)
        table.add_column("mode", no_wrap=True)
        for name in "geomean", "losses", "wrong", "worst":
            table.add_column(name, justify="right", no_wrap=True)
        table.add_column("worst layer", overflow="fold")
        for summary in summarise(self.results):
            table.add_row(
                Text(titled(summary.suite, summary.op)),
                summary.mode,
                speedup_text(summary.speedup),
                f"{summary.losses}/{summary.compared}",
                Text(f"{summary.wrong}/{summary.layers}", "red" if summary.wrong else ""),
                speedup_text(summary.worst_speedup),
                Text(printable(summary.worst_layer or "-")),
            )
        return table
