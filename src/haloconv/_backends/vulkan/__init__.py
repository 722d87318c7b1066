"""The Vulkan back end: WGSL through wgpu. Planning is pure, and imports neither that nor Jinja. See docs/vulkan.md."""

import ctypes
import functools
import math
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any

from haloconv._backends import Folding, Program, Search, allocate_on_host
from haloconv._backends.vulkan import adapter, memory, program
from haloconv._backends.vulkan.choices import TILES, Choice, DirectConfig, Spec
from haloconv._backends.vulkan.pieces import Split
from haloconv._backends.vulkan.target import Target
from haloconv._core.errors import ArgumentError
from haloconv._core.problem import FilterGradient, Problem

KERNELS = ("tiled", "direct", "plain")
MOST_SPECS = 3  # each is a shader for aligned arrays, and one for others
FOLDING = Folding.NONE
_TERMS_PER_TURN = 7  # of the tiled shader's loops: the shortest step has 8, and leaving a loop takes a turn too


def target(ordinal: int) -> Target:
    return adapter.targets()[ordinal]


def restated(problem: Problem, target: Target) -> Problem:
    """What "tiled" cannot run, no family can."""
    if isinstance(problem, FilterGradient):
        raise ArgumentError("backend='vulkan' has no kernels for a filter's gradient; use cpu or cuda")
    window = problem.in_channels * math.prod(axis.window + 1 for axis in problem.axes)
    is_long = 16 * window + 4096 > target.binding_bytes  # else one output's arrays surely fit, which is quicker to see
    if is_long and (nbytes := Split(problem, target, on_host=True).staged_bytes) > target.binding_bytes:
        raise ArgumentError(
            f"weight has shape {problem.weight.shape}, so that one output reads {nbytes} bytes, "
            f"but {target} binds at most {target.binding_bytes}"
        )
    if problem.terms > (most_terms := _TERMS_PER_TURN * target.most_loop_turns):
        raise ArgumentError(
            f"weight has shape {problem.weight.shape}, so that one output sums {problem.terms} products, "
            f"but {target} takes at most {most_terms}; use backend='cpu'"
        )
    return problem


def why_not(kernel: str, problem: Problem, target: Target) -> str | None:
    if kernel != "tiled" and problem.in_channels * (problem.taps + 2) >= target.most_loop_turns:
        return f"{target} would cut its loops over {problem.terms} products short"
    return None


def candidates(kernel: str, problem: Problem, target: Target, search: Search) -> Sequence[Choice[Any]]:
    if kernel == "tiled":
        return [Spec(kernel, target, config).bind(problem) for config in TILES if config.fits(target)]
    blocks = [(1, 1)] if kernel == "plain" else [(1, 1), (1, 4), (4, 1), (4, 2), (4, 4), (8, 1), (8, 4)]
    return [Spec(kernel, target, DirectConfig(*block)).bind(problem) for block in blocks]


def regrouping(problem: Problem, tap_places: tuple[int, ...], target: Target) -> None:
    """The kernels read any filter in place."""


def build(choice: Choice[Any], ordinal: int) -> Program:
    return program.Program(choice, adapter.adapter(ordinal))


def measure(runs: Sequence[Callable[[int], None]], expected_seconds: float, ordinal: int, after: int) -> list[float]:
    """By the host's clock, from a round's first call to the end of its last, as that also serves for host arrays."""
    calls = max(1, min(100, int(5e-3 / expected_seconds)))

    def sample(run: Callable[[int], None]) -> None:
        for _ in range(calls):
            run(0)
        synchronize(ordinal)

    timers = [timeit.Timer(functools.partial(sample, run)) for run in runs]
    _warm_up, *rounds = ([timer.timeit(1) / calls for timer in timers] for _ in range(6))
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def allocate(nbytes: int, ordinal: int) -> tuple[object, int]:
    """On the host, where the arrays of a library that lends no allocator are."""
    return allocate_on_host(nbytes)


def copy(to: int, source: int, nbytes: int, ordinal: int, stream: int) -> None:
    if memory.is_on_host(to):
        ctypes.memmove(to, source, nbytes)
    else:
        adapter.adapter(ordinal).copy(memory.locate(to)[0], memory.locate(source)[0], nbytes)


def synchronize(ordinal: int) -> None:
    opened = adapter.adapter(ordinal)
    opened.read(opened.buffer(4), 0, 4)
