"""Cases from the suites, from the command line, and from files as people save them.

A file is a table with a header, rows of eleven numbers, or a log of ggml's test-backend-ops. A line that looks like a
case and isn't one is an error. Whatever else is passed over, comments and empty rows aside, is told to `warn`.
"""

import codecs
import csv
import difflib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from haloconv._bench.cases import GGML_MODES, Case
from haloconv._errors import ArgumentError

Warn = Callable[[str], None]

SUITES = {path.stem: path for path in sorted(Path(__file__).with_name("suites").glob("*.csv"))}
ROW_FORM = "N C H W K R S PAD STRIDE P Q"

_SIZES = tuple("nchwkrs")
_PAIRS = {"stride": 1, "pad": 0, "dil": 1}  # with their defaults; each is one column, or two ending in _h and _w
_COLUMNS = (*_SIZES, *(pair + end for pair in _PAIRS for end in ("", "_h", "_w")), "groups", "p", "q", "name")
_DELIMITERS = (",", ";", "\t", "|", " ")
_GGML_CALL = re.compile(r"\bCONV_2D\(([^()]*)(\)?)")
_GGML_SCALARS = ("stride0", "stride1", "padding0", "padding1", "dilation0", "dilation1", "cwhn", "kernel_offset")
_COLOUR_CODE = re.compile(r"(?:\x1b|\^\[|\u241b)\[[0-9;?]*[A-Za-z]")
_INVISIBLE = re.compile("[\ufeff\u200b-\u200f\u2060\x1a]")
_COMMENT_MARK = r"(?:#(?!N/A|[A-Z/0]+[!?])|//)"  # but not a spreadsheet's #N/A or #REF!
_COMMENT = re.compile(rf'\s*"?{_COMMENT_MARK}#*')
_DECORATION = re.compile(r"[\s|:=+-]+|\s*```\w*\s*")  # a rule under a header, or Markdown's fence
# Spreadsheets write 3.0 and numpy.savetxt 3.000e+00. A bare 3.000 could be three thousand, and does not match.
_NUMBER = re.compile(r"[+-]?[0-9]{1,18}(?:[.,]00?|(?:[.,][0-9]+)?[eE][+-]?[0-9]{1,2})?")


def load(arguments: Sequence[str], warn: Warn) -> list[Case]:
    """Each argument is a suite, a file, "-" for standard input or a line of ggml's; or all are one row's numbers."""
    words = _words(" ".join(arguments))
    if words and all(map(_NUMBER.fullmatch, words)) and not all(map(input_path, arguments)):
        return [replace(_bare_row(words), suite="arguments")]
    cases = []
    for argument in arguments:
        if argument in SUITES:
            cases += suite(argument)
        elif argument == "-":
            cases += parse(_decode(sys.stdin.buffer.read(), "stdin", warn), "stdin", warn)
        elif path := input_path(argument):
            cases += read(path, warn)
        elif _GGML_CALL.search(argument):
            cases += parse(argument, "arguments", warn)
        else:
            raise ArgumentError(f"{argument!r} is not a file, a suite ({', '.join(SUITES)}) or one of {ROW_FORM}")
    return cases


def input_path(argument: str) -> Path | None:
    """The file that an argument stands for, if any."""
    try:
        return SUITES.get(argument) or (Path(argument) if argument and Path(argument).exists() else None)
    except OSError:  # too long for a path, say
        return None


def suite(name: str) -> list[Case]:
    return parse(SUITES[name].read_text(encoding="utf-8"), name, warn=lambda message: None)


def read(path: Path, warn: Warn) -> list[Case]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read: {error.strerror}") from None
    return parse(_decode(data, str(path), warn), str(path), warn)


def parse(text: str, source: str, warn: Warn) -> list[Case]:
    """`source` names the text in messages, and becomes the cases' suite."""
    text = _INVISIBLE.sub("", _COLOUR_CODE.sub("", text)).replace("\xa0", " ")
    reader = _LogReader() if _is_log(text) else _TableReader(lambda message: warn(f"{source}: {message}"))
    cases, passed_over = [], []
    for number, line in enumerate(re.split(r"\r*\n|\r", text), start=1):
        if _words(line) and not _DECORATION.fullmatch(line):
            with _located(f"{source}, line {number}"):
                found = reader.read(line)
            if found is None:
                passed_over.append(number)
            cases += [replace(case, suite=source) for case in found or ()]
    if not cases:
        raise ArgumentError(
            f"{source} holds no case; give a table with the columns {','.join(_SIZES)}, "
            f"rows of {ROW_FORM}, or ggml's CONV_2D(...) lines"
        )
    if passed_over:
        shown = ", ".join(map(str, passed_over[:8])) + (", ..." if len(passed_over) > 8 else "")
        count = f"{len(passed_over)} lines:" if len(passed_over) > 1 else "line"
        warn(f"{source}: no case was taken from {count} {shown}")
    return cases


@contextmanager
def _located(where: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, csv.Error) as error:
        raise ArgumentError(f"{where}: {error}") from None


def _decode(data: bytes, source: str, warn: Warn) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ArgumentError(f"{source} is a workbook or an archive; save the cases as CSV")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif data.count(0) > len(data) // 4:  # with no mark: in UTF-16, every other byte of ASCII is zero
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    else:
        encoding = "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise ArgumentError(f"{source} is not valid {encoding} at byte {error.start}; save it as UTF-8") from None
    warn(f"{source} is not UTF-8, so its names were read as Windows-1252")
    return data.decode("cp1252", errors="replace")


def _words(line: str) -> list[str]:
    return re.findall(r'[^\s,;|"]+', line)


def _count_numbers(line: str) -> int:
    return sum(bool(_NUMBER.fullmatch(word)) for word in _words(line))


def _integer(name: str, text: str) -> int:
    value = Fraction(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    if value is None or value.denominator != 1:
        raise ArgumentError(f"{name} is {text!r}, but must be a whole number in plain digits")
    return int(value)


def _case(cells: dict[str, str]) -> Case:
    """From the text under each of a row's columns."""
    numbers = {column: _integer(column, text) for column, text in cells.items() if column != "name"}
    stride, padding, dilation = (
        (numbers.get(f"{pair}_h", numbers.get(pair, usual)), numbers.get(f"{pair}_w", numbers.get(pair, usual)))
        for pair, usual in _PAIRS.items()
    )
    n, c, h, w, k, r, s = (numbers[size] for size in _SIZES)
    case = Case(n, c, h, w, k, r, s, stride, padding, dilation, numbers.get("groups", 1), cells.get("name", ""))
    p, q = numbers.get("p", case.p), numbers.get("q", case.q)
    if (p, q) != (case.p, case.q):
        raise ArgumentError(f"P and Q are {p} and {q}, but the other sizes give {case.p} and {case.q}")
    return case


def _bare_row(words: Sequence[str]) -> Case:
    columns = ROW_FORM.lower().split()
    if len(words) != len(columns):
        raise ArgumentError(f"without a header, a case is the {len(columns)} numbers {ROW_FORM}, not {len(words)}")
    return _case(dict(zip(columns, words, strict=True)))


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = line.replace("\t", " ").strip()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


@dataclass(frozen=True)
class _Header:
    delimiter: str
    columns: tuple[str, ...]

    @staticmethod
    def find(line: str) -> "_Header | None":
        """A line that names most of the sizes is a header, even if it then proves to be a faulty one."""

        def spelt(cell: str) -> str:
            return re.sub(r"[\s-]+", "_", cell.lower()).replace("padding", "pad").replace("dilation", "dil")

        # Columns that are set apart by a mixture of tabs and spaces count as set apart by spaces.
        readings = [_Header(delimiter, tuple(map(spelt, _cells(line, delimiter)))) for delimiter in _DELIMITERS]
        best = max(readings, key=lambda header: len(set(header.columns) & set(_COLUMNS)))
        return best if len(set(best.columns) & set(_SIZES)) > len(_SIZES) // 2 else None

    @property
    def unknown(self) -> list[str]:
        return [column for column in self.columns if column and column not in _COLUMNS]

    def validate(self) -> None:
        if missing := [size for size in _SIZES if size not in self.columns]:
            raise ArgumentError(f"the header lacks {', '.join(missing)}; it needs all of {', '.join(_SIZES)}")
        if repeated := [column for column in _COLUMNS if self.columns.count(column) > 1]:
            raise ArgumentError(f"the header has {repeated[0]} twice")
        absent = [column for column in _COLUMNS if column not in self.columns and column != "name"]
        for column in self.unknown:  # a misspelt column must not turn into its default
            if meant := difflib.get_close_matches(column, absent, n=1, cutoff=0.75):
                raise ArgumentError(f"the header has the unknown column {column!r}; is it {meant[0]}?")
        for pair in _PAIRS:
            given = [pair + end for end in ("", "_h", "_w") if pair + end in self.columns]
            if given not in ([], [pair], [f"{pair}_h", f"{pair}_w"]):
                raise ArgumentError(f"the header has {', '.join(given)}; give {pair}, or {pair}_h and {pair}_w")

    def row(self, line: str) -> Case:
        cells, width = _cells(line, self.delimiter), len(self.columns)
        if self.delimiter == " " and self.columns[-1] == "name":
            cells[width - 1 :] = [" ".join(cells[width - 1 :])]
        surplus = " ".join(cells[width:]).strip()
        too_few = any(column in _COLUMNS and column != "name" for column in self.columns[len(cells) :])
        if too_few or (surplus and not _COMMENT.match(surplus)):
            raise ArgumentError(f"the header has {width} columns, but this row has {len(cells)}")
        named = zip(self.columns, cells, strict=False)
        return _case({column: cell if column == "name" else _uncommented(cell) for column, cell in named
                      if column in _COLUMNS})  # fmt: skip


def _uncommented(text: str) -> str:
    return re.split(rf"\s+{_COMMENT_MARK}", text, maxsplit=1)[0]


class _TableReader:
    """Rows follow the last header above them. Titles may come before the first header or row."""

    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._header: _Header | None = None
        self._started = False

    def read(self, line: str) -> list[Case] | None:
        """None for a line that is passed over, and that the user should hear of."""
        comment = _COMMENT.match(line)
        header = _Header.find(line[comment.end() :] if comment else line)
        # numpy.savetxt writes its header as a comment. Prose that mentions the columns has other words too.
        if header and not (comment and (header.unknown or self._header)):
            header.validate()
            if header.unknown and header != self._header:
                self._warn(f"these columns are not used: {', '.join(header.unknown)}")
            self._header, self._started = header, True
            return []
        if comment:
            return None if _count_numbers(line) >= len(_SIZES) else []
        if self._header:
            return [self._header.row(line)]
        line = _uncommented(line)
        if not self._started and _count_numbers(line) <= len(_words(line)) / 2:
            return None
        self._started = True
        return [_bare_row(_words(line))]


def _is_log(text: str) -> bool:
    """A table's names and comments may quote ggml's lines, so a header decides against."""
    if not _GGML_CALL.search(text):
        return False
    lines = [line for line in text.splitlines() if not _COMMENT.match(line) and len(line) < csv.field_size_limit()]
    return any(map(_GGML_CALL.search, lines)) and not any(map(_Header.find, lines))


class _LogReader:
    def read(self, line: str) -> list[Case] | None:
        if _COMMENT.match(line):
            return None if _GGML_CALL.search(line) else []
        return [_ggml_case(*call) for call in _GGML_CALL.findall(line)] or None


def _ggml_case(parameters: str, closing: str) -> Case:
    if not closing:
        raise ArgumentError("CONV_2D( has no closing bracket; the line may have been cut or wrapped")
    fields = {"cwhn": "0", "kernel_offset": "0"}  # older logs lack them
    for field in re.split(r",(?![^\[]*\])", re.sub(r"\s", "", parameters)):
        key, _, value = field.partition("=")
        fields[key] = value
    known = ("ne_input", "ne_kernel", "type_kernel", *_GGML_SCALARS)
    if unknown := [key for key in fields if key not in known]:
        raise ArgumentError(f"CONV_2D has the unknown parameter {unknown[0]!r}; the known ones are {', '.join(known)}")
    if missing := [key for key in known if key not in fields]:
        raise ArgumentError(f"CONV_2D lacks {', '.join(missing)}")
    if fields["type_kernel"] not in GGML_MODES:
        raise ArgumentError(f"type_kernel={fields['type_kernel']} is not one of {', '.join(GGML_MODES)}")

    def sizes(key: str) -> list[int]:
        if len(parts := fields[key].strip("[]").split(",")) != 4:
            raise ArgumentError(f"{key}={fields[key]} must have four sizes")
        return [_integer(key, part) for part in parts]

    (w, h, c, n), (s, r, filter_channels, k) = sizes("ne_input"), sizes("ne_kernel")
    if filter_channels != c:
        raise ArgumentError(f"ne_input has {c} channels, but ne_kernel has {filter_channels}")
    number = {key: _integer(key, fields[key]) for key in _GGML_SCALARS}
    if number["cwhn"] not in (0, 1):
        raise ArgumentError(f"cwhn={number['cwhn']} must be 0 or 1")
    stride, padding, dilation = ((number[f"{key}1"], number[f"{key}0"]) for key in ("stride", "padding", "dilation"))
    case = Case(n, c, h, w, k, r, s, stride, padding, dilation, mode=GGML_MODES[fields["type_kernel"]])
    return replace(case, cwhn=bool(number["cwhn"]), weight_offset=number["kernel_offset"])
