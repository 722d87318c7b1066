"""The direct kernel's cost model. Its constants are as `common/cost.py` describes."""

from typing import NamedTuple

from haloconv._backends.cuda.common import cost, geometry
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.direct.window import THREADS, Window
from haloconv._core.problem import Problem, ceil_div

ISSUE_CYCLES = 1.51  # for an instruction
LOAD_INSTRUCTIONS = 6.88
SETUP_INSTRUCTIONS = 11.8
STAGING_INSTRUCTIONS = 66.3  # to bring two bytes of the filter to shared memory
LINE_CYCLES = 0.892  # for each cache line that a load touches
STRIDED_FACTOR = 0.313  # more with a stride, where fewer lines are still in the L1 cache
OVERLAP_FACTOR = 1.58  # for the rows that two blocks both read
STEP_LATENCY = 470.0
ALONE_CYCLES = 2.11  # for an instruction of a warp that waits on nothing but itself
BLOCK_CYCLES = 2.9  # to start one, which the GPU does one after another
FIXED_CYCLES = 1230.0
SHARPNESS = 3.39
GAP_FACTOR = 2.63
STORE_FACTOR = 1.68


class Rates(NamedTuple):
    """Cycles for one block, but for the last two."""

    issue: float
    latency: float
    cache: float
    row_ends: float  # more of those, over the threads across an image
    storing: float  # for one output
    passes: float  # over the input


def rates(window: Window, target: Target, filter_bytes: int) -> Rates:
    layer, config, (rows, columns, loads), threads = window.layer, window.config, window.inputs, THREADS
    steps, item_bytes, along_channels = window.steps, layer.input.item_bytes, window.along_channels
    input_run, output_run = window.alignment.input_run, window.alignment.output_run
    converted = rows * columns * (input_run if along_channels else 1) * (item_bytes == 2)
    if config.quads:  # in place of that, each factor's words are chosen for each group
        converted = 2 * window.quad_groups * (rows * config.columns * window.axes[1].taps + 2 * window.terms)
    step = (
        window.products + converted + (LOAD_INSTRUCTIONS + cost.prologue_instructions(layer) * input_run) * rows * loads
    )
    step += window.terms * ceil_div(config.channels, 4)
    staged = filter_bytes / 4 / threads * layer.weight.item_bytes / 2
    thread = steps * step + window.outputs * (1 + 4 / output_run) + SETUP_INSTRUCTIONS + STAGING_INSTRUCTIONS * staged
    waits = STEP_LATENCY * steps * rows / (window.rows_ahead + 1)
    # How a warp lies in memory: lanes across the channels, and the bytes from one lane's pixels to the next one's.
    across = config.channel_threads if geometry.is_channels_last(layer.output) else 1
    apart = config.columns * layer.axes[-1].stride * abs(layer.input.strides[-1]) * item_bytes
    used = (
        max(window.block_channels / layer.out_channels, 1) * layer.in_channels * item_bytes if along_channels else apart
    )
    line = threads / 32 * steps * rows * loads * LINE_CYCLES * (1 + STRIDED_FACTOR * (layer.axes[-1].stride > 1))
    tensor = threads / 32 * steps * window.products * 16 * 8 * 16 / target.rates.mma_rate * config.quads
    return Rates(
        issue=cost.overlapped(threads * thread / target.rates.fma_rate * ISSUE_CYCLES, tensor),
        latency=waits + thread * ALONE_CYCLES,
        cache=line * max(32 / across * min(apart / 128, max(used / 128, 1)), 1),
        row_ends=line * 16 * (not along_channels),
        storing=STORE_FACTOR
        * cost.store_cycles(layer, output_run, (config.channels, config.columns), (across, 32 // across), GAP_FACTOR),
        # Each tile of channels reads all of its groups' input, in whole sectors.
        passes=max(layer.out_channels / window.block_channels, 32 / used if along_channels and used < apart else 1, 1),
    )


def seconds(window: Window, rate: Rates, target: Target, resident: int, problem: Problem) -> float:
    (channel_tiles, columns, _, pixel_tiles), y = window.grid(problem), problem.axes[-2]
    all_blocks = channel_tiles * pixel_tiles
    blocks = ceil_div(all_blocks, target.sms)
    block_rows = window.config.rows * y.stride * max(THREADS / window.config.channel_threads / columns, 1)
    passes = rate.passes * (1 + OVERLAP_FACTOR * min(max(y.window - y.stride, 0) / block_rows, y.taps))
    passes *= problem.axes[0].taps if len(problem.axes) == 3 else 1
    nbytes = passes * problem.input.size * problem.input.item_bytes / target.sms
    busy = cost.overlapped(
        blocks * rate.issue,
        ceil_div(blocks, resident) * rate.latency,
        blocks * (rate.cache + rate.row_ends / columns)
        + rate.storing * problem.output.size / min(all_blocks, target.sms),
        cost.l2_cycles(nbytes, target, all_blocks),
        cost.memory(problem, target)[0],
        sharpness=SHARPNESS,
    )
    return cost.seconds(FIXED_CYCLES + max(busy, all_blocks * BLOCK_CYCLES), target)
