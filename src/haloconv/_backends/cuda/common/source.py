"""CUDA source as text: a stub that declares the kernel's `Config`, and the kernel files that it includes."""

import functools
import re
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

_INCLUDE = re.compile(r'^#include "([\w./]+)"$', re.MULTILINE)
_NAMESPACE = re.compile(r"^(?=namespace )|(?<=^\}  // namespace\n)", re.MULTILINE)
_TYPES = {
    "float32": "float",
    "float16": "Half",
    "bfloat16": "BFloat",
    "tf32": "TF32",
    "e4m3": "E4M3",
    "int32": "int",
    "int64": "i64",
}


class Struct(NamedTuple):
    settings: Mapping[str, "Setting"]
    functions: str = ""


Setting = int | bool | str | tuple[int, ...] | Struct
Config = Mapping[str, Setting]


@functools.cache
def kernel_file(name: str) -> str:
    return resources.files("haloconv._backends.cuda").joinpath(name).read_text(encoding="utf-8")


def _member(name: str, value: Setting) -> str:
    """A dtype's name becomes a type, a tuple a function of the axis, and a number a constant."""
    if isinstance(value, Struct):
        members = "".join(f"{_member(*each)}\n" for each in value.settings.items())
        return f"struct {name} {{\n{members}{value.functions}}};"
    if isinstance(value, str):
        return f"using {name} = {_TYPES[value]};"
    if isinstance(value, tuple):  # device code cannot index a constexpr array
        cases = "".join(f"i == {i} ? {part} : " for i, part in enumerate(value[:-1]))
        return f"static constexpr int {name}(int i) {{ return {cases}{value[-1]}; }}"
    return f"static constexpr {type(value).__name__} {name} = {str(value).lower()};"


def namespace(name: str, file: str, config: Config) -> str:
    """A copy of a file, and of all that it includes, with a `Config` of its own."""
    return f'namespace {name} {{\n{_member("Config", Struct(config))}\n#include "{file}"\n}}  // namespace\n'


def stub(file: str, config: Config, macros: str = "", preamble: str = "") -> str:
    """`macros` are for what only the preprocessor can do: inline assembly, and leaving declarations out."""
    return f'{macros}#include "common/ptx.cuh"\n{_member("Config", Struct(config))}\n{preamble}#include "{file}"\n'


def wgmma_macros(*widths: int) -> str:
    """For `ptx.cuh`."""
    text, shapes = "", ""
    for columns in widths:
        names = [f"%{3 + i}" for i in range(columns // 2 + 4)]
        operands = ", ".join(f'"+f"(d[{i}])' for i in range(columns // 2))
        text += f'#define WGMMA_SUMS_{columns} "{", ".join(names[:-4])}"\n'
        text += f'#define WGMMA_ROWS_{columns} "{", ".join(names[-4:])}"\n'
        text += f"#define WGMMA_OPERANDS_{columns} {operands}\n"
        shapes += f" X({columns}, __VA_ARGS__)"
    return f"{text}#define WGMMA_SHAPES(X, ...){shapes}\n"


def inline_includes(text: str, files: Mapping[str, str] | None = None) -> str:
    """One self-contained translation unit, with each file once, and once more in each of the stub's namespaces.

    `files` stand in for those of the same name.
    """
    seen: set[str] = set()

    def expand(name: str, body: str) -> str:
        def include(match: re.Match[str]) -> str:
            if (inner := match[1]) in seen:
                return ""
            seen.add(inner)
            resume = body.count("\n", 0, match.end()) + 2
            return f'{expand(inner, (files or {}).get(inner) or kernel_file(inner))}\n#line {resume} "{name}"'

        return f'#line 1 "{name}"\n{_INCLUDE.sub(include, body)}'

    parts = []
    for part in _NAMESPACE.split(text):
        outside = set(seen)
        parts.append(expand("stub.cu", part))
        if part.startswith("namespace "):
            seen.intersection_update(outside)
    return "".join(parts)
