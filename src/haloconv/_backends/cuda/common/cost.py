"""The parts of the cost models that all families share.

A model counts what a kernel does: instructions, cache lines, bytes, and latencies that follow one another. Its
constants, in cycles unless named otherwise, were fitted to timings on an H200; docs/architecture.md has the method.
All that follows from a spec alone is worked out once, as its `rates`; a size only multiplies those.
"""

import functools

from haloconv._backends.cuda.common import geometry
from haloconv._backends.cuda.common.target import Target
from haloconv._core.problem import Problem

LAUNCH_SECONDS = 0.6e-6  # from one kernel's end to the next one's start, in a graph
MEMORY_SHARE = 0.9  # of its rated speed, which device memory reaches
CACHED_SHARE = 1.6  # the same for arrays that stay in the L2 cache
L2_SHARE = 0.65  # of the cache, which they may fill
L2_BYTES_ALONE = 60.0  # a cycle, to one SM
L2_BYTES_EACH = 30.0  # the same while all of them are loading
SECTOR_CYCLES = 2.0  # of an SM, for each 32-byte sector that a store touches


def overlapped(*times: float, sharpness: float = 4) -> float:
    """For work that goes on side by side: the longest time, and more where another comes close."""
    total = 0.0
    for time in times:
        total += time**sharpness
    return total ** (1 / sharpness)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=128)
def memory(problem: Problem, target: Target) -> tuple[float, float]:
    """The cycles of one pass over the arrays, and the share of them that stays in the L2 cache between layers."""
    nbytes, output = problem.least_bytes, problem.output
    if not (problem.digits or geometry.is_channels_last(output)) and (apart := abs(output.strides[-1])) > 1:
        nbytes += output.size * (2 * min(apart * output.item_bytes, 32) - output.item_bytes)  # its sectors are read too
    cached = 1 / (1 + (nbytes / (L2_SHARE * target.l2_bytes)) ** 6)
    slowness = cached / CACHED_SHARE + (1 - cached) / MEMORY_SHARE
    return nbytes * slowness / target.memory_bytes_per_second * target.clock_hz, cached


def l2_cycles(nbytes: float, target: Target, blocks: int) -> float:
    """To bring so many bytes to each SM that has a block."""
    busy = min(blocks / target.sms, 1)
    return nbytes * max(1 / L2_BYTES_ALONE, busy / L2_BYTES_EACH)


def store_cycles(problem: Problem, run: int, held: tuple[int, int], lanes: tuple[int, int], gap_factor: float) -> float:
    """For one output of a register epilogue. A thread holds (channels, pixels), and so many lanes continue each.

    A store that leaves gaps in its sectors takes `gap_factor` times as long.
    """
    along = 0 if geometry.is_channels_last(problem.output) else 1
    item_bytes = problem.output.item_bytes
    spacing = min(held[along] * item_bytes, 32)
    sectors_a_store = max(spacing * lanes[along] / 32, 1) / lanes[along]
    return sectors_a_store / run * SECTOR_CYCLES * (gap_factor if run * item_bytes < spacing else 1)


def prologue_instructions(problem: Problem) -> int:
    """For one input, where a thread also has to load its operands."""
    return 2 + 4 * len(problem.prologue.operands) + problem.prologue.instructions if problem.prologue else 0


def moments_seconds(problem: Problem, target: Target) -> float:
    """For a pass of its own over the output."""
    return 3 * LAUNCH_SECONDS + problem.output.size * problem.output.item_bytes / (
        MEMORY_SHARE * target.memory_bytes_per_second
    )


def seconds(cycles: float, target: Target) -> float:
    return LAUNCH_SECONDS + cycles / target.clock_hz
