"""The CPU back end: LLVM vector code, generated at first use. Planning imports no compiler. See docs/cpu.md."""

import ctypes
import functools
import statistics
import timeit
from collections.abc import Callable, Sequence

from haloconv._backends import Folding, Program, Search, allocate_on_host
from haloconv._backends.cpu import gradients, winograd
from haloconv._backends.cpu.choices import Choice, Plain, Tiled
from haloconv._backends.cpu.machine import Target, host
from haloconv._backends.cpu.search import every_candidate, likely_best
from haloconv._backends.cpu.threads import thread_limit
from haloconv._core.folding import with_first_digit
from haloconv._core.problem import FilterGradient, Problem

KERNELS = ("tiled", "winograd", "plain")
MOST_SPECS = 0  # its routines take their tiles at run time
FOLDING = Folding.WHOLE
_MANY_FILTERS = 32  # among which a task shares the copy of its input


def target(ordinal: int) -> Target:
    return host()


def restated(problem: Problem, target: Target) -> Problem:
    """A task's filters differ only in their first digit."""
    if isinstance(problem, FilterGradient):
        return gradients.as_convolution(problem, target.machine.lanes)
    counts = [min(digit.base, _MANY_FILTERS) for digit in problem.digits]
    return with_first_digit(problem, counts.index(max(counts))) if counts else problem


def why_not(kernel: str, problem: Problem, target: Target) -> str | None:
    return winograd.why_not(problem) if kernel == "winograd" else None


def usual_family(problem: Problem, target: Target) -> str:
    """The families round differently, so the count of threads has no say."""
    return "winograd" if not winograd.why_not(problem) and winograd.pays(problem, target.machine) else "tiled"


def candidates(kernel: str, problem: Problem, target: Target, search: Search) -> Sequence[Choice]:
    if kernel == "plain":
        return [Plain(problem, target)]
    if kernel == "winograd":
        return winograd.candidates(problem, target, search.wide)
    return list(every_candidate(problem, target)) if search.wide else [likely_best(problem, target)]


def regrouping(problem: Problem, tap_places: tuple[int, ...], target: Target) -> None:
    """No kernel gains from it."""


def build(choice: Plain | Tiled | winograd.Winograd, ordinal: int) -> Program:
    from haloconv._backends.cpu import program

    if isinstance(choice, winograd.Winograd):
        return program.build_winograd(choice)
    return program.build_plain(choice) if isinstance(choice, Plain) else program.build_tiled(choice)


def measure(runs: Sequence[Callable[[int], None]], expected_seconds: float, ordinal: int, after: int) -> list[float]:
    calls = max(1, min(100, int(5e-3 / expected_seconds)))
    timers = [timeit.Timer(functools.partial(run, 0)) for run in runs]
    rounds = [[timer.timeit(calls) / calls for timer in timers] for _ in range(5)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def peak_flops_per_second() -> float:
    """The multiply-adds of as many cores as a call may use."""
    from haloconv._backends.cpu import program

    return program.peak_flops_per_second(host().machine) * thread_limit()


def allocate(nbytes: int, ordinal: int) -> tuple[object, int]:
    return allocate_on_host(nbytes)


def copy(to: int, source: int, nbytes: int, ordinal: int, stream: int) -> None:
    ctypes.memmove(to, source, nbytes)


def synchronize(ordinal: int) -> None:
    """A call has finished when it returns."""
