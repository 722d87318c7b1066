"""The CPU back end: LLVM vector code, generated at first use. Planning imports no compiler. See docs/cpu.md."""

import ctypes

from haloconv._backends import Program
from haloconv._backends.cpu.choices import Plain
from haloconv._backends.cpu.machine import Target, host
from haloconv._problem import Problem

KERNELS = ("tiled", "plain")


def target(ordinal: int) -> Target:
    return host()


def why_not(kernel: str, problem: Problem, target: Target) -> str | None:
    """Both families run every valid problem."""
    return None


def candidates(kernel: str, problem: Problem, target: Target) -> list[Plain]:
    return [Plain(problem, target)]


def build(choice: Plain, ordinal: int) -> Program:
    from haloconv._backends.cpu import program

    return program.build_plain(choice)


def allocate(nbytes: int, ordinal: int) -> tuple[object, int]:
    owner = ctypes.create_string_buffer(nbytes)
    return owner, ctypes.addressof(owner)


def copy(to: int, source: int, nbytes: int, ordinal: int, stream: int) -> None:
    ctypes.memmove(to, source, nbytes)


def synchronize(ordinal: int) -> None:
    """A call has finished when it returns."""
