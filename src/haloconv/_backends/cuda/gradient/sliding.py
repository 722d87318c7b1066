"""A filter's gradient by `gradient/sliding.cu`, for depthwise layers and small groups."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from haloconv._backends.cuda.common import cost, geometry, params
from haloconv._backends.cuda.common.alignment import Alignment, alignment_of
from haloconv._backends.cuda.common.source import Config
from haloconv._backends.cuda.common.spec import CudaChoice
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.direct import cost as direct_cost
from haloconv._backends.cuda.direct.window import MOST_REGISTERS, THREADS, DirectConfig, Window, window_of, windows
from haloconv._backends.cuda.gradient import parts
from haloconv._backends.cuda.gradient.spec import GradientChoice, GradientSpec
from haloconv._core.caches import cached
from haloconv._core.layers import layer_of
from haloconv._core.problem import Problem, ceil_div

_MOST_SUMS = 98  # of a thread: 7x7 taps for two channels

# The cost model's constants: see `common/cost.py`. The factors are over the direct kernel's estimates.
ISSUE_FACTOR = 0.94
LATENCY_FACTOR = 0.6
CACHE_FACTOR = 0.471
GRADIENT_FACTOR = 0.73  # for loading the output's gradient, over storing it
TURN_CYCLES = 315.0  # of latency
ADDING_CYCLES = 10.0  # for each of a thread's sums, at the end
FIXED_CYCLES = 2150.0
MEMORY_FACTOR = 1.02
SHARPNESS = 2.69


def _most_inner_taps(layer: Problem) -> int:
    """Where a group has several channels, a thread has several sums for each tap."""
    return _MOST_SUMS // 2 if layer.in_channels == layer.out_channels == 1 else 24


@dataclass(frozen=True)
class SlidingSpec(GradientSpec[DirectConfig]):
    """Its layer has two or three axes."""

    @cached
    def window(self) -> Window:
        return window_of(self.layer, self.config, self.alignment, _most_inner_taps(self.layer))

    @property
    def entry(self) -> str:
        return "haloconv_sliding_gradient"

    @property
    def file(self) -> str:
        return "gradient/sliding.cu"

    @property
    def tile(self) -> tuple[int, int, int, int]:
        return self.window.block_channels, 1, self.window.terms, self.config.rows * self.config.columns

    @property
    def sums(self) -> int:
        return self.config.channels * self.window.terms

    @property
    def shared_bytes(self) -> int:
        return 4 * self.window.terms * (THREADS + self.config.channel_threads)

    @property
    def fits(self) -> bool:
        return (
            self.window.registers + self.sums <= MOST_REGISTERS + 24 and self.shared_bytes <= self.target.shared_bytes
        )

    @cached
    def resident(self) -> int:
        return min(512 // (self.window.registers + self.sums + 8), self.target.shared_bytes // self.shared_bytes, 8)

    @property
    def steps(self) -> int:
        """Blocks for the same filters and outputs."""
        return self.layer.in_channels // self.window.filter_channels * self.window.tap_blocks

    @cached
    def rates(self) -> direct_cost.Rates:
        return direct_cost.rates(self.window, self.target, 0)

    def constants(self, large: bool) -> Config:
        own = {"RESIDENT_BLOCKS": self.resident}
        return self.window.constants(large) | parts.constants(self.layer) | own

    def choices_at_once(self, problem: Problem) -> Iterator["SlidingChoice"]:
        channel_tiles, *_, turns = self.window.grid(problem := geometry.as_2d(problem))
        slots = self.target.sms * self.resident
        counts = parts.counts(problem, channel_tiles * self.steps, slots, turns)
        for count in sorted({ceil_div(turns, ceil_div(turns, count)) for count in counts}):  # none is left empty
            yield SlidingChoice(self, problem, parts.Parts(problem, count))


class SlidingChoice(GradientChoice[SlidingSpec]):
    @cached
    def _grid(self) -> tuple[int, int, int]:
        """Blocks, the turns of each, and the threads across an image."""
        channel_tiles, columns, _, turns = self.spec.window.grid(self.problem)
        return channel_tiles * self.spec.steps * self.parts.count, ceil_div(turns, self.parts.count), columns

    @property
    def shape(self) -> tuple[int, int, int]:
        return self._grid[0], THREADS, self.spec.shared_bytes

    @property
    def is_large(self) -> bool:
        return self.parts.is_large

    def values(self, large: bool) -> tuple[int, ...]:
        window = self.spec.window
        runs = params.divisor(self.problem.in_channels // window.filter_channels, large)
        return *window.values(self.problem, large), *self.parts.values(large), *runs, self._grid[1]

    def estimate(self) -> float:
        spec, target, rate, (all_blocks, turns, columns) = self.spec, self.spec.target, self.spec.rates, self._grid
        blocks = ceil_div(all_blocks, target.sms)
        waves, share = ceil_div(blocks, spec.resident), turns / spec.steps
        gradient = GRADIENT_FACTOR * rate.storing * THREADS * spec.window.outputs * turns
        nbytes = self.problem.least_bytes * spec.steps / target.sms
        busy = cost.overlapped(
            blocks * share * rate.issue * ISSUE_FACTOR,
            waves * (share * rate.latency * LATENCY_FACTOR + turns * TURN_CYCLES),
            blocks * (share * (rate.cache + rate.row_ends / columns) * CACHE_FACTOR + gradient),
            cost.l2_cycles(nbytes, target, all_blocks),
            cost.memory(self.problem, target)[0] * MEMORY_FACTOR,
            sharpness=SHARPNESS,
        )
        adding = blocks * spec.sums * ADDING_CYCLES
        return cost.seconds(FIXED_CYCLES + busy + adding, target) + self.parts.join_seconds(target)


@functools.lru_cache(maxsize=32)
def _specs(layer: Problem, target: Target, alignment: Alignment) -> list[SlidingSpec]:
    # Narrower loads leave a thread of a group with fewer sums.
    runs = {alignment.input_run, min(alignment.input_run, 2 if layer.in_channels > 1 else 8)}
    found = (
        w for run in sorted(runs) for w in windows(layer, alignment._replace(input_run=run), _most_inner_taps(layer))
    )
    specs = (SlidingSpec("direct", window.layer, target, window.config, window.alignment) for window in found)
    return [spec for spec in dict.fromkeys(specs) if spec.sums <= _MOST_SUMS and spec.fits]


def candidates(problem: Problem, target: Target) -> Iterator[CudaChoice[Any]]:
    for spec in _specs(layer_of(problem), target, alignment_of(problem)):
        yield from spec.choices(problem)
