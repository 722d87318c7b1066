"""A kernel launch as plain data: all that the driver needs, and nothing that needs a driver."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from haloconv._core.caches import cached

MAP_BYTES = 128


@dataclass(frozen=True)
class TensorMap:
    """A view of one array for the TMA. It has five axes, the innermost first, and that one is dense."""

    pointer: str  # the array's name
    dtype: str  # "float16", "bfloat16", "float32", or "tf32" for float32 that is rounded on its way in
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, of the four outer axes
    box: tuple[int, ...]  # what one copy moves
    swizzle_bytes: int  # 0, 32, 64 or 128
    steps: tuple[int, ...] = (1, 1, 1, 1, 1)  # a copy takes every step-th element of its box
    offset: int = 0  # bytes, from the array's element zero to the view's


@dataclass(frozen=True)
class Launch:
    """The kernel's one parameter is a struct: the tensor maps, then the pointers, then `values` as 64-bit integers."""

    name: str  # of the entry point
    stub: str  # compile-time settings, and an #include of the kernel's file
    blocks: int
    threads: int
    shared_bytes: int
    pointers: tuple[str, ...]  # the arrays' names; one that a call does not have is null
    values: tuple[int, ...]
    maps: tuple[TensorMap | None, ...] = ()  # None for one that the kernel does not use

    @property
    def pointers_offset(self) -> int:
        return MAP_BYTES * len(self.maps)

    @cached
    def blank_parameter(self) -> bytes:
        """The struct with zeros for maps and pointers, padded as a struct that holds maps is."""
        head = bytes(self.pointers_offset + 8 * len(self.pointers))
        whole = head + struct.pack(f"{len(self.values)}Q", *(value % 2**64 for value in self.values))
        return whole + bytes(-len(whole) % 64)


class Step(NamedTuple):
    """One of a call's launches."""

    launch: Launch
    moved: dict[str, tuple[str, int]]  # its pointers that are not the call's own: into which array, and how many bytes


@dataclass(frozen=True)
class Copy:
    """A launch that writes an array to the workspace, in another form. Later launches read it there."""

    pointer: str  # the array's name; the launch gets it as "input"
    offset: int  # in the workspace; the launch gets that place as "output"
    launch: Launch
