"""Requests from the command's arguments: cases as the other commands read them, and the C runtime's log lines."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from haloconv._bench import case_files
from haloconv._bench.case_text import COMMENT, NUMBER, Warn, integer, words
from haloconv._bench.cases import PER_AXIS, Case, Mode
from haloconv._bench.jobs import default_mode, list_jobs
from haloconv._core.errors import ArgumentError, one_of
from haloconv._core.problem import ITEM_BYTES, MAX_ALIGNMENT, PRECISIONS, ceil_div
from haloconv._export.requests import DTYPES, ORDERS, Epilogue, Request

_ROW = re.compile(r"HALOCONV\(([^()]*)(\)?)")  # as c/problem.h writes it
_COUNTS = ("n", "c", "k", "groups")
_ORDER_FIELDS = ("input_order", "filter_order", "output_order")
_FIELDS = (
    *("op", *_COUNTS, "size", "taps", *PER_AXIS, "type", "filter_type", "precision", *_ORDER_FIELDS),
    *("filter_misalignment", "bias", "residual", "activation"),
)


def _row(text: str, closing: str) -> Request:
    if not closing:
        raise ArgumentError("HALOCONV( has no closing bracket; the line may have been cut or wrapped")
    pairs = [field.strip().partition("=")[::2] for field in text.split(",")]
    if (names := tuple(name for name, _ in pairs)) != _FIELDS:
        raise ArgumentError(f"HALOCONV has the fields {names}, but needs {', '.join(_FIELDS)}")
    fields: dict[str, Any] = dict(pairs)

    def per_axis(name: str) -> tuple[int, ...]:
        return tuple(integer(name, part) for part in fields[name].split("x"))

    sizes, taps = per_axis("size"), per_axis("taps")
    if not len(sizes) == len(taps) <= 3:
        raise ArgumentError(f"size={fields['size']} and taps={fields['taps']} must have the same one to three axes")
    absent = (None,) * (3 - len(sizes))
    given: dict[str, Any] = dict(zip("dhwtrs", (*absent, *sizes, *absent, *taps), strict=True))
    given |= {name: integer(name, fields[name]) for name in _COUNTS} | {name: per_axis(name) for name in PER_AXIS}
    for name, allowed in ("type", DTYPES), ("filter_type", DTYPES), ("precision", PRECISIONS):
        one_of(name, fields[name], allowed)
    offsets = tuple(map(str, range(0, MAX_ALIGNMENT, ITEM_BYTES[fields["filter_type"]])))
    bias, residual = (one_of(name, fields[name], ("0", "1")) == "1" for name in ("bias", "residual"))
    return Request(
        Case(op=fields["op"], **given),
        *(fields["type"], fields["filter_type"], fields["precision"]),
        tuple(one_of(name, fields[name], ORDERS if name == "filter_order" else ORDERS[:2]) for name in _ORDER_FIELDS),
        int(one_of("filter_misalignment", fields["filter_misalignment"], offsets)),
        Epilogue(bias, residual, fields["activation"]),
    )


def read_log(text: str, source: str, warn: Warn) -> list[Request]:
    """The rows may stand anywhere in a program's output."""
    requests: dict[tuple[str, str], Request] = {}  # a program may miss the same problem at every step
    others = 0
    for number, line in enumerate(text.splitlines(), start=1):
        rows = [] if COMMENT.match(line) else _ROW.findall(line)
        others += bool(line.strip() and not rows)
        try:
            requests |= {row: _row(*row) for row in rows if row not in requests}
        except ArgumentError as error:
            raise ArgumentError(f"{source}, line {number}: {error}") from None
    if not requests:
        raise ArgumentError(f"{source} holds no case, as all its HALOCONV(...) rows are commented out")
    if others:
        warn(f"{source}: only its HALOCONV(...) rows were read, and not {others} other line{'s' * (others > 1)}")
    return list(requests.values())


def _text_of(argument: str, warn: Warn) -> tuple[str, str] | None:
    """And its name, unless the argument is no text that could hold a row."""
    if argument == "-":
        return case_files._decode(sys.stdin.buffer.read(), "stdin", warn), "stdin"
    if argument not in case_files.SUITES and (path := case_files.input_path(argument)):
        try:
            return case_files._decode(path.read_bytes(), argument, warn), argument
        except OSError as error:
            raise ArgumentError(f"{path} cannot be read: {error.strerror}") from None
    return (argument, "arguments") if _ROW.search(argument) else None


def load(arguments: Sequence[str], modes: Sequence[Mode], epilogues: Sequence[Epilogue], warn: Warn) -> list[Request]:
    """Each case in each mode with each epilogue. A log's row has its own of both."""
    cases: list[Case] = []
    logged: list[Request] = []
    are_numbers = all(map(NUMBER.fullmatch, words(" ".join(arguments))))
    for argument in [" ".join(arguments)] if are_numbers else arguments:
        if (found := _text_of(argument, warn)) is None:
            cases += case_files.load([argument], warn)
        elif _ROW.search(found[0]):
            logged += read_log(*found, warn)
        else:
            cases += case_files.parse(*found, warn)
    jobs = list_jobs(cases, modes, default_mode("cuda"), "cuda", warn) if cases else []
    return logged + [Request.of(case, mode, epilogue) for case, mode in jobs for epilogue in epilogues]


def resized(requests: Sequence[Request], resolutions: Sequence[tuple[int, int]]) -> list[Request]:
    """At each width and height, which the largest input takes. The others keep their share of it, rounded up."""
    if flat := [request.case for request in requests if request.case.rank == 1]:
        raise ArgumentError(f"--sizes scales images, but {flat[0].label} is 1D; export it without --sizes")
    rows, columns = max((request.case.sizes[-2:] for request in requests), key=lambda size: size[0] * size[1])

    def scaled(case: Case, width: int, height: int) -> Case:
        try:
            return replace(case, h=ceil_div(case.sizes[-2] * height, rows), w=ceil_div(case.w * width, columns))
        except ArgumentError as error:
            raise ArgumentError(f"--sizes {width}x{height} does not suit {case.label}: {error}") from None

    return [replace(request, case=scaled(request.case, *size)) for size in resolutions for request in requests]
