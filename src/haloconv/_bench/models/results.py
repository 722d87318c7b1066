"""What a run of whole models found, as lines of 80 columns and as files."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rich.text import Text

from haloconv._bench.models.cases import Case, Contender, Method
from haloconv._bench.report import figure, speedup_text
from haloconv._bench.save import csv_text, rounded

FORMAT_VERSION = 1  # goes up when a field is removed or changes its meaning, and not when one is added
# Rounding in another order changes an error by tens of percent. The floor is for float32, where eager's is about zero.
_WRONG_FACTOR, _WRONG_FLOOR = 3, 1e-4
_NAME_WIDTH = 15
_WIDTHS = {"time ms": 9, "vs eager": 9, "vs Inductor": 12, "peak MiB": 9, "first s": 8, "error": 9, "x eager": 8}


class Error(NamedTuple):
    """The differences from a float32 eager run."""

    relative: float  # their root mean square, over that run's
    largest: float


@dataclass(frozen=True)
class Entry:
    contender: Contender
    error: Error
    seconds: float | None = None  # None until it is timed
    first_seconds: float | None = None  # None under a CUDA graph, as is the peak
    peak_bytes: int | None = None  # None on the CPU too


@dataclass(frozen=True)
class Result:
    case: Case
    mode: str
    graphs: bool
    eager_error: Error
    entries: tuple[Entry, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.case.label}, {self.mode}{', under CUDA graphs' * self.graphs}"

    def speedup(self, entry: Entry, over: Method) -> float | None:
        """Over the faster of that method's layouts."""
        times = [other.seconds for other in self.entries if other.contender.method == over and other.seconds]
        return min(times) / entry.seconds if times and entry.seconds else None

    def error_ratio(self, entry: Entry) -> float | None:
        return entry.error.relative / self.eager_error.relative if self.eager_error.relative else None

    def is_wrong(self, entry: Entry) -> bool:
        """A NaN is wrong."""
        return not entry.error.relative <= _WRONG_FACTOR * self.eager_error.relative + _WRONG_FLOOR


def first_call_line(result: Result, entry: Entry) -> str:
    peak = "" if entry.peak_bytes is None else f", peak {entry.peak_bytes / 2**20:.0f} MiB"
    first = f"first call {figure(entry.first_seconds)} s{peak}, error {entry.error.relative:.2e}"
    return f"{result.label}: {entry.contender.name}: {first}"


def table(result: Result) -> Text:
    columns = " " * _NAME_WIDTH + "".join(name.rjust(width) for name, width in _WIDTHS.items())
    lines = [Text(f"\n{result.label}", "bold"), Text(columns, "underline")]
    for entry in result.entries:
        ratio = result.error_ratio(entry)
        cells = (
            Text(figure(entry.seconds, 1e3)),
            speedup_text(result.speedup(entry, "eager")),
            speedup_text(result.speedup(entry, "inductor")),
            Text("-" if entry.peak_bytes is None else f"{entry.peak_bytes / 2**20:.0f}"),
            Text("-" if entry.first_seconds is None else f"{entry.first_seconds:.1f}"),
            Text(f"{entry.error.relative:.2e}"),
            Text("WRONG", "red") if result.is_wrong(entry) else Text("-" if ratio is None else f"{ratio:.2f}"),
        )
        lines.append(Text(f"  {entry.contender.name}".ljust(_NAME_WIDTH), "bold" if entry.contender.is_ours else ""))
        for cell, width in zip(cells, _WIDTHS.values(), strict=True):
            lines[-1].append(" " * max(1, width - len(cell))).append(cell)
    return Text("\n").join(lines)


def _finite(value: float | None) -> float | None:
    """JSON has no NaN."""
    return rounded(value) if value is not None and math.isfinite(value) else None


def _model_fields(result: Result) -> dict[str, Any]:
    return {
        "model": result.case.name,
        **result.case.size._asdict(),
        "mode": result.mode,
        "cuda_graphs": int(result.graphs),
        "eager_error": _finite(result.eager_error.relative),
        "eager_largest_error": _finite(result.eager_error.largest),
    }


def _entry_fields(result: Result, entry: Entry) -> dict[str, Any]:
    return {
        "contender": entry.contender.name,
        "role": "ours" if entry.contender.is_ours else "peer",
        "time_ms": rounded(entry.seconds, 1e3),
        "speedup_over_eager": rounded(result.speedup(entry, "eager")),
        "speedup_over_inductor": rounded(result.speedup(entry, "inductor")),
        "peak_bytes": entry.peak_bytes,
        "first_call_s": rounded(entry.first_seconds),
        "error": _finite(entry.error.relative),
        "largest_error": _finite(entry.error.largest),
        "check": "wrong" if result.is_wrong(entry) else "ok",
    }


def save(results: Sequence[Result], device: str, versions: dict[str, str], path: Path) -> None:
    head = {"format_version": FORMAT_VERSION, "device": device}
    models = [(_model_fields(each), [_entry_fields(each, entry) for entry in each.entries]) for each in results]
    if path.suffix.lower() == ".csv":
        text = csv_text([head | model | entry for model, entries in models for entry in entries])
    else:
        nested = [model | {"contenders": entries} for model, entries in models]
        text = json.dumps(head | {"versions": versions, "models": nested}, indent=1) + "\n"
    path.write_text(text, encoding="utf-8", newline="")
