"""The general family: tiled implicit GEMM on the FMA units, for every valid problem."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from haloconv._backends.cuda.common import cost, geometry, params
from haloconv._backends.cuda.common.alignment import Alignment
from haloconv._backends.cuda.common.source import Config
from haloconv._backends.cuda.common.spec import CudaChoice, CudaSpec
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.fma import fill
from haloconv._core.caches import cached
from haloconv._core.problem import Problem, ceil_div


class FmaConfig(NamedTuple):
    channels: int
    pixels: int
    terms: int
    channel_lanes: int  # of a warp's 32
    channel_quads: int  # a thread has 4 x 4 outputs, times these
    pixel_quads: int
    resident: int  # blocks that should fit an SM, which caps the registers

    @property
    def thread_outputs(self) -> int:
        return 16 * self.channel_quads * self.pixel_quads

    @property
    def threads(self) -> int:
        return self.channels * self.pixels // self.thread_outputs

    def tile_bytes(self, rows: int) -> int:
        return 4 * (self.terms * rows + 32)  # with the skew that `fma/loader.cuh` draws


_SPAN_TERMS = 768  # the longest running sum; ending one costs as much as a few terms
_CONFIGS = (
    FmaConfig(256, 64, 8, 4, 4, 2, 2),
    FmaConfig(128, 128, 16, 4, 4, 2, 2),
    FmaConfig(128, 128, 8, 4, 2, 2, 2),
    FmaConfig(64, 128, 16, 4, 2, 2, 3),
    FmaConfig(64, 64, 16, 4, 2, 1, 4),
    FmaConfig(32, 128, 16, 4, 2, 1, 3),
    FmaConfig(32, 32, 16, 4, 1, 1, 8),
    FmaConfig(16, 128, 8, 4, 1, 1, 4),
    FmaConfig(8, 256, 4, 2, 1, 1, 4),
    FmaConfig(4, 256, 4, 1, 1, 1, 8),
)

# The cost model's constants: see `common/cost.py`.
ISSUE_CYCLES = 1.06  # for an instruction
GATHER_INSTRUCTIONS = 14.5  # for an element of a patch
SETUP_INSTRUCTIONS = 121.0
STEP_LATENCY = 235.0
ALONE_CYCLES = 0.75  # for an instruction of a warp that waits on nothing but itself
SCALAR_STORE_FACTOR = 0.454  # more, and hidden by nothing, for stores of one element
GAP_FACTOR = 2.5
STORE_FACTOR = 0.419
READ_INSTRUCTIONS = 12.4  # as many as issue while shared memory delivers a quad
L2_FACTOR = 1.14
FIXED_CYCLES = 240.0
WINDOW_FACTOR = 0.441  # more for a gather through a window
SHARPNESS = 1.41
SCATTERED_CYCLES = 0.928  # for an element that has a cache line to itself


class FmaSpec(CudaSpec[FmaConfig]):
    @property
    def tile(self) -> tuple[int, int, int, int]:
        return self.config.channels, 1, self.config.pixels, self.config.terms

    @property
    def stage_bytes(self) -> int:
        return self.config.tile_bytes(self.config.channels) + self.config.tile_bytes(self.config.pixels)

    def constants(self, large: bool) -> Config:
        layer, config = self.layer, self.config
        return {
            **params.layer_constants(layer, large),
            **params.matrices(layer, 4).constants,
            **params.register_epilogue_constants(layer, self.alignment),
            "INPUT_RUN": self.alignment.input_run,
            "THREADS": config.threads,
            "RESIDENT_BLOCKS": config.resident,
            "TILE_CHANNELS": config.channels,
            "TILE_PIXELS": config.pixels,
            "TILE_TERMS": config.terms,
            "SPAN_TERMS": _SPAN_TERMS * (layer.terms > _SPAN_TERMS),
            "CHANNEL_LANES": config.channel_lanes,
            "CHANNEL_QUADS": config.channel_quads,
            "PIXEL_QUADS": config.pixel_quads,
            "FILTER_BYTES": config.tile_bytes(config.channels),
            "STAGE_BYTES": self.stage_bytes,
        }

    @cached
    def rates(self) -> tuple[float, float, float, float]:
        """For a term, a thread's instructions and a block's cycles in the caches; then those to store, and unhidden."""
        layer, config = self.layer, self.config
        reads = READ_INSTRUCTIONS * (config.channel_quads + config.pixel_quads)
        gather = GATHER_INSTRUCTIONS * (config.pixels + config.channels / 3) / config.threads
        gather *= 1 + WINDOW_FACTOR * (layer.taps > 1)
        gather += cost.prologue_instructions(layer) * config.pixels / config.threads
        nbytes = config.channels * layer.weight.item_bytes + config.pixels * layer.input.item_bytes
        loading = L2_FACTOR * cost.l2_cycles(nbytes, self.target, self.target.sms)
        if geometry.is_channels_last(layer.input):
            loading += config.pixels / min(layer.in_channels, 16) * SCATTERED_CYCLES
        run, lanes = max(self.alignment.output_run, self.alignment.plane_run), config.channel_lanes
        storing = (
            min(config.channels, layer.out_channels)
            * config.pixels
            * cost.store_cycles(layer, run, (4, 4), (lanes, 32 // lanes), GAP_FACTOR)
        )
        return (
            config.thread_outputs + reads + gather,
            loading,
            storing * STORE_FACTOR,
            storing * (run == 1) * SCALAR_STORE_FACTOR,
        )

    def _bind(self, problem: Problem) -> "FmaChoice":
        return FmaChoice(self, problem)


class FmaChoice(CudaChoice[FmaSpec]):
    @property
    def _tiles(self) -> tuple[int, int]:
        problem, config = self.problem, self.spec.config
        return ceil_div(problem.out_channels, config.channels), ceil_div(problem.pixels, config.pixels)

    @property
    def shape(self) -> tuple[int, int, int]:
        channel_tiles, pixel_tiles = self._tiles
        return channel_tiles * pixel_tiles * self.problem.groups, self.spec.config.threads, 2 * self.spec.stage_bytes

    def estimate(self) -> float:
        problem, target, config = self.problem, self.spec.target, self.spec.config
        term, loading, storing, unhidden = self.spec.rates
        blocks, steps = ceil_div(self.shape[0], target.sms), ceil_div(problem.terms, config.terms)
        thread = steps * config.terms * term + 6 * config.thread_outputs + SETUP_INSTRUCTIONS
        issue = blocks * config.threads * thread / target.rates.fma_rate * ISSUE_CYCLES
        latency = ceil_div(blocks, config.resident) * (steps * STEP_LATENCY + thread * ALONE_CYCLES)
        cache = blocks * (steps * config.terms * loading + storing)
        busy = cost.overlapped(issue, latency, cache, cost.memory(problem, target)[0], sharpness=SHARPNESS)
        return cost.seconds(FIXED_CYCLES + busy + blocks * unhidden, target)

    def values(self, large: bool) -> tuple[int, ...]:
        return params.problem_values(self.problem, large) + params.divisors(self._tiles, large)


def specs(layer: Problem, target: Target, alignment: Alignment) -> Sequence[CudaSpec[Any]]:
    if not layer.multiplies:
        return fill.specs(layer, target, alignment)
    input_run = params.matrices(layer, 4).input_run(layer, alignment, 4, 4)
    needs = params.register_epilogue_needs(layer, alignment, 4, 4)._replace(input_run=input_run)
    return [FmaSpec("fma", layer, target, config, needs) for config in _CONFIGS]
