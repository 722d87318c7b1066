"""The files of an export. One is replaced only if an export wrote it, and a source only if nobody has edited it."""

import re
import zlib
from pathlib import Path

from haloconv._core.disk_cache import write_atomically
from haloconv._core.errors import ArgumentError
from haloconv._export.bundle import MAGIC

BUNDLE = "haloconv.bundle"
SOURCES = ("haloconv.h", "haloconv.c", "haloconv_ggml.h", "haloconv_ggml.c")

_FOLDER = Path(__file__).with_name("c")


def _stamp(text: bytes) -> bytes:
    return b"// Written by `haloconv export`. The CRC-32 of the lines below is %08x." % zlib.crc32(text)


def _source(name: str) -> bytes:
    """With the private headers written out, so that the runtime is one file to compile."""

    def whole(include: re.Match[str]) -> str:
        return include[0] if include[1] in (*SOURCES, "ggml.h") else (_FOLDER / include[1]).read_text("utf-8")

    text = re.sub(r'^#include "(.+)"$', whole, (_FOLDER / name).read_text("utf-8"), flags=re.MULTILINE).encode()
    return _stamp(text) + b"\n" + text


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    data = path.read_bytes()
    if path.name == BUNDLE:
        return data.startswith(MAGIC) and data[10:12] == bytes(2)  # a version follows, which no text has
    stamp, _, text = data.replace(b"\r\n", b"\n").partition(b"\n")  # git may have changed the line endings
    return stamp == _stamp(text)


def require_room(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise ArgumentError(f"--output {folder} must be a folder, but {nearest} is a file")
    for path in (folder / name for name in (BUNDLE, *SOURCES)):
        if (path.exists() or path.is_symlink()) and not _is_ours(path):
            raise ArgumentError(
                f"--output {folder} has a {path.name} that haloconv export did not write, or that was edited since; "
                "move it, or name another folder"
            )


def write(folder: Path, bundle: bytes) -> None:
    require_room(folder)
    for name in SOURCES:
        write_atomically(folder / name, _source(name))
    write_atomically(folder / BUNDLE, bundle)
