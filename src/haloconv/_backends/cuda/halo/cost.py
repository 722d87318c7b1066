"""The halo kernel's cost model. Its constants are as `common/cost.py` describes."""

import math
from typing import NamedTuple

from haloconv._backends.cuda.common import cost, operands
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.halo.access import ASYNC, REGISTERS, REWRITING, TMA, TRANSPOSING, Access
from haloconv._backends.cuda.halo.grid import Grid
from haloconv._backends.cuda.halo.layout import Layout
from haloconv._backends.cuda.halo.tiling import FLAT, Shape, Tiling
from haloconv._core.folding import digits_of
from haloconv._core.problem import Problem, ceil_div, round_up

_LEAST_CACHE_BYTES = 28 * 1024

# The main loop.
WGMMA_FACTOR = 1.29  # over the tensor cores' nominal time, as the GPU slows its clock to stay within its power
IDLE_SHARE = 0.242  # of the time of SMs without a tile, which the others gain in power and bandwidth
MMA_FACTOR = 1.12
MMA_SHARED_FACTOR = 2.09  # over the time of moving 128 bytes a cycle through shared memory
FEW_WARPS_FACTOR = 0.0543  # more, with only one warp to each scheduler
MMA_STEP_CYCLES = 309.0  # that a consumer loses between two steps, which another consumer can use
MMA_DRAIN_CYCLES = 53.0  # of a step, which no other consumer uses
GATHER_CYCLES = 203.0  # that a consumer loses in a step, where it gathers its pixels into registers
WGMMA_STEP_CYCLES = 305.0  # the least for a step, however short its products
PICK_CYCLES = 101.0  # the least for a tap, where it picks its rows
SPLIT_CYCLES = 33.1  # of a step, for each accumulator of a thread, where float32 is split
BUSY_LOADERS_FACTOR = 0.0854  # more beside six transposing warps
PRODUCT_LATENCY = 48.6  # from one wgmma to the next on the same accumulators
PRODUCT_CYCLES = 39.5  # the same on other accumulators
# Loading.
LOAD_LATENCY = 332.0
RING_MISS_FACTOR = 1.08  # more where loads miss the L2 cache
REQUEST_CYCLES = 9.57  # for a stage, whatever its size
INPUT_ROW_CYCLES = 1.42  # for a request to the L2 cache, while all SMs are loading
FILTER_ROW_CYCLES = 0.783
PICKED_ROW_FACTOR = 3.25  # for 128 bytes of an OIHW filter, whose rows start anywhere in a line
ZERO_ROW_CYCLES = 2.66  # of the TMA, for a row that lies outside its array
CUT_ROW_CYCLES = 11.7  # the same where the channels end within it
RAW_STAGE_CYCLES = 195.0
RAW_AHEAD_FACTOR = 0.57  # of the raw ring, which is in flight
TRANSPOSE_CYCLES = 6.02  # for a load or store of a transposing thread
PROLOGUE_CYCLES = 34.3
ROUNDING_CYCLES = 9.16  # to FP8, where there is no prologue
BATCH_LATENCY = 303.0  # of loads to registers
RUN_LATENCY = 311.0  # more where they take runs of pixels
MEMORY_LATENCY = 558.0  # more where they miss the L2 cache
TASK_CYCLES = 8.74  # more for each load of a thread that is in flight with them
MANY_TASKS_FACTOR = 0.199  # more for each task, as they crowd the registers
SPLIT_LOAD_CYCLES = 15.6  # to split a float32
LINE_CYCLES = 0.712  # for each cache line that threads' loads touch
CACHE_ROOM_FACTOR = 0.902  # over the room that those lines take in the L1 cache
ASYNC_CYCLES = 64.0  # for a copy of a thread
SPARE_SHARE = 0.528  # of a task's time, if it has nothing to load
# The epilogue.
TILE_CYCLES = 176.0
PASS_CYCLES = 91.5
STAGING_CYCLES = 2.59  # for an accumulator of a thread
MOMENT_CYCLES = 10.1  # the same, to gather its moments
CRAMPED_CYCLES = 15.4  # the same, where stream-K makes a consumer spill registers
THREAD_STORE_CYCLES = 25.7  # for a store of a thread
SPILL_CYCLES = 3.16  # for a pixel, where the addresses of those stores do not fit the registers
STORE_BYTE_CYCLES = 0.0358
STORE_LINE_CYCLES = 2.75
CUT_LINE_CYCLES = 1.37  # more where the channels end within it
SHARED_SECTOR_CYCLES = 12.0  # for a pixel of a pass, where threads store channels that end within sectors
PART_SECTOR_CYCLES = 1.79
# The launch.
START_CYCLES = 960.0
MAP_CYCLES = 341.0  # more until the TMA has its first input
BLOCK_CYCLES = 3.11  # to start one
FILL_SHARE = 0.51  # of a chunk's loading, before the first products
SERIAL_SHARE = 0.24  # of memory's time for a block's first tile, which nothing overlaps
STREAM_K_CYCLES = 2520.0  # for a kernel that has it, whether or not it shares tiles
HAND_ON_CYCLES = 747.0
COLLECT_BYTE_CYCLES = 0.0337
PACK_CYCLES = 3280.0
PACK_FACTOR = 1.47  # over the time of reading and writing the filter in device memory
LOAD_SHARPNESS = 1.12
TILE_SHARPNESS = 2.44
MEMORY_SHARPNESS = 3.77


def _product_cycles(access: Access, shape: Shape, kept: float = 1) -> tuple[float, float]:
    """For one tap and 32 bytes of channels: the time of the tensor cores, and that of feeding them."""
    products, rates = operands.products(access.planes), access.target.rates
    multiplications = products * shape.channels * shape.pixels * kept * 16
    if access.kernel == "wgmma":
        reads = shape.channels * shape.pixels / 64 * (32 * kept + 2048 / access.wgmma_columns(shape))
        return multiplications / rates.wgmma_rate * WGMMA_FACTOR, products * reads / 128
    reads = shape.consumers * 32 * (shape.consumer_channels + shape.consumer_pixels)
    tensor = multiplications / rates.mma_rate * (MMA_FACTOR + FEW_WARPS_FACTOR * (shape.consumers < 8))
    return tensor, products * reads / 128 * MMA_SHARED_FACTOR


def _input_bytes(access: Access, tiling: Tiling) -> float:
    """What a tile loads of each channel."""
    return tiling.shape.pieces * access.piece_slots(tiling) * tiling.item_bytes


# ---- Enough to short-list shapes, before their pipelines are laid out. The numbers here are those that most often put
# the best shape of `seconds` near the top.


def rough_tile_cycles(access: Access, tiling: Tiling) -> float:
    layer, shape = access.layer, tiling.shape
    depth = ceil_div(layer.in_channels * access.operand_bytes, 32) * access.outer_taps
    halo = _input_bytes(access, tiling) * 32 / access.operand_bytes
    filter = access.taps * min(shape.channels, access.tiled_filters) * (32 >> access.is_fp8) * access.planes
    by_threads = {TRANSPOSING: 0.028, ASYNC: 0.005, REGISTERS: 0.026}.get(access.loaders(tiling)[0], 0)
    loading = (halo + filter) / 63 + halo * (by_threads + 0.08 * bool(layer.prologue))
    storing = layer.output.item_bytes / 220 + (not access.tma_store(shape)) / (7.4 * access.output_run(shape))
    multiplying = access.taps * max(_product_cycles(access, shape)) / (1 + access.is_fp8)
    return depth * math.hypot(multiplying, loading) + 110 + shape.channels * shape.pixels * storing


def rough_cycles(shape: Shape, tile_cycles: float, tiles: int, target: Target) -> float:
    stream_k = max(tiles / target.sms, 0.25) * tile_cycles + 1800 + 0.7 * shape.channels * shape.pixels
    return min(ceil_div(tiles, target.sms) * tile_cycles, stream_k)


# ---- What follows from a spec alone.


class Rates(NamedTuple):
    """Cycles of one block for one chunk, but for the last five."""

    input_requests: float  # to the L2 cache, beside all other blocks'
    filter_requests: float
    stages: float  # to ask for them
    tma: float  # to fill in zeros
    overhang: float  # more, times the share of a box that lies outside the image
    threads: float
    missed: float  # more where their loads miss the L2 cache
    waiting: float  # for loads that the rings are too short to hide
    busy: float  # of the consumers, which takes a share of the SM
    alone: float  # that one consumer needs if it has the SM alone
    epilogue: float  # for a tile
    storing: float
    record: float  # to hand on or collect a tile's accumulators
    start: float
    packing: float


def _zero_fill_cycles(layout: Layout) -> tuple[float, float]:
    """What the TMA spends on rows of one chunk that are absent or cut short; and the overhang."""
    access, config, tiling = layout.access, layout.config, layout.tiling
    layer, shape, overhang = access.layer, config.shape, 0.0
    rows = access.planes * access.taps * layout.filter_rows * access.has_tma
    zero_rows = rows * (1 - layer.out_channels / (layout.channel_tiles * layout.filter_rows))
    cut_share = bool(layer.in_channels % layout.chunk_channels) / layout.tap_chunks
    cut_rows = rows * cut_share * (not access.packing and not config.picks)
    if config.loader in (TMA, REWRITING, TRANSPOSING):
        absent = shape.pieces * (layout.chunk_channels - layer.in_channels / layout.tap_chunks)
        if access.along_channels:
            halo_rows = shape.pieces * tiling.piece_slots
            overhang, starts_in_sectors = halo_rows * ZERO_ROW_CYCLES, layer.input.strides[-1] * tiling.item_bytes % 32
            cut_rows += halo_rows * (cut_share + bool(starts_in_sectors))
        elif access.pixel_major:
            zero_rows += absent * ceil_div(shape.piece_pixels, access.slab_pixels(shape))
        else:
            zero_rows += absent * math.prod(tiling.raw_box) * tiling.item_bytes / 16
    return zero_rows * ZERO_ROW_CYCLES + cut_rows * CUT_ROW_CYCLES, overhang


def _prologue_cycles(layout: Layout) -> float:
    """For one element of each loading thread."""
    if prologue := layout.access.layer.prologue:
        each = PROLOGUE_CYCLES * (prologue.instructions + 2) / 8
    else:
        each = ROUNDING_CYCLES * layout.access.is_fp8
    return each if layout.config.loader == REGISTERS else each * ceil_div(layout.config.producer_warps - 2, 4)


def _lines(layout: Layout) -> float:
    """Of the cache, that threads' loads of one chunk touch."""
    access, tiling, pieces = layout.access, layout.tiling, layout.config.shape.pieces
    if access.along_channels:
        return pieces * tiling.piece_slots / (4 if access.joins_row_taps else 1)
    row_bytes = tiling.input_span[1] * abs(access.layer.input.strides[-1]) * tiling.item_bytes
    return pieces * min(layout.chunk_channels, access.layer.in_channels) * tiling.lines * (row_bytes / 128 + 1)


def _round_trips(layout: Layout) -> float:
    """For one chunk. Loads in flight need registers, and room in the L1 cache, which is what shared memory leaves."""
    resident = layout.config.resident
    room = _LEAST_CACHE_BYTES + max(layout.access.target.shared_bytes - resident * layout.shared_bytes, 0)
    return cost.overlapped(layout.batches, CACHE_ROOM_FACTOR * resident * _lines(layout) * 128 / room, sharpness=2)


def thread_cycles(layout: Layout) -> float:
    """What the loading threads spend on one chunk's halo, if it is in the L2 cache."""
    access, config, run = layout.access, layout.config, layout.pixel_run
    if config.loader == TMA:
        return 0
    transforming = access.unit_channels * run * _prologue_cycles(layout)
    if config.loader == REWRITING:
        return (
            config.shape.pieces * round_up(layout.tasks, ceil_div(layout.tasks, 4)) * transforming
            + RAW_STAGE_CYCLES
            + LOAD_LATENCY * access.mends
        )
    splitting = SPLIT_LOAD_CYCLES * access.splits * run * access.unit_channels + transforming
    if config.loader == TRANSPOSING:
        units = config.shape.pieces * config.row_bytes // 16
        bank_conflicts = (1 + (run == 8) * (1 + (config.row_bytes == 32))) * (1 + (access.axes[1].stride > 1))
        accesses = (layout.task_loads + run * access.planes) * bank_conflicts
        return units * (RAW_STAGE_CYCLES / layout.raw_units + layout.tasks * (accesses * TRANSPOSE_CYCLES + splitting))
    lines = _lines(layout)
    if config.loader == ASYNC:
        return layout.tasks * ASYNC_CYCLES + lines * LINE_CYCLES
    working = layout.tasks * splitting * (1 + config.producer_warps / 4)
    latency = _round_trips(layout) * (BATCH_LATENCY + RUN_LATENCY * (run > 1))
    latency += TASK_CYCLES * layout.task_loads * layout.tasks * (1 + MANY_TASKS_FACTOR * layout.tasks)
    return latency + working + lines * LINE_CYCLES


def _row_alignment(layout: Layout, by_tma: bool, run: int) -> int:
    """The bytes to which a channels-first row is typically aligned."""
    return 64 if by_tma else run * layout.tiling.item_bytes * (4 if run * layout.tiling.item_bytes == 16 else 1)


def _input_row_bytes(layout: Layout) -> float:
    """What one request for input brings, on average. Requests end where the cache's lines do."""
    access, config, input = layout.access, layout.config, layout.access.layer.input
    if access.along_channels:
        nbytes, alignment = config.row_bytes, input.strides[-1] * input.item_bytes
    else:
        nbytes = (
            access.operand_bytes * access.slab_pixels(config.shape)
            if access.pixel_major
            else layout.tiling.input_span[1] * input.item_bytes
        )
        alignment = _row_alignment(layout, access.alignment.tma_input, layout.pixel_run)
    return nbytes / (1 + max(nbytes - math.gcd(alignment, nbytes, 128), 0) / 128)


def _is_cramped(layout: Layout) -> bool:
    return (
        layout.config.stream_k and layout.thread_accumulators > 72 and layout.registers[0] - layout.consumer_need < 16
    )


def _least_cycles(layout: Layout) -> float:
    """Of a consumer for one chunk, however narrow its products."""
    access = layout.access
    each = PICK_CYCLES if layout.config.picks else PRODUCT_LATENCY * operands.products(access.planes)
    if access.kernel == "wgmma":
        each = max(each, PRODUCT_CYCLES * 2 * layout.thread_accumulators / access.wgmma_columns(layout.config.shape))
    return max(access.taps * layout.depth_bytes // 32 * each, layout.steps * WGMMA_STEP_CYCLES * access.has_tma)


def _consumer_cycles(layout: Layout, kept: float = 1) -> tuple[float, float]:
    """For one chunk, of whose positions that share is multiplied: what takes a share of the SM, and what one consumer
    needs if it has it alone."""
    access, config, shape = layout.access, layout.config, layout.config.shape
    depth, steps = access.taps * layout.depth_bytes // 32, layout.steps
    tensor, feeding = _product_cycles(access, shape, kept)
    feeding += 16 * shape.consumers * config.picks  # for the banks that two lanes want
    written = (
        layout.halo_bytes
        * kept
        * {TRANSPOSING: 4, REWRITING: 3 if access.layer.prologue or access.is_fp8 else 1}.get(config.loader, 1)
        + steps * layout.filter_bytes
    )
    busy = cost.overlapped(depth * tensor, depth * feeding + written / 128, sharpness=8)
    busy *= 1 + BUSY_LOADERS_FACTOR * (config.producer_warps == 8 and config.loader == TRANSPOSING)
    if access.kernel == "mma" and layout.consumer_threads > 128:  # its warps wait for a stage together
        busy += steps * MMA_DRAIN_CYCLES
    alone = max(depth * tensor / max(layout.consumer_threads // 128, 1), _least_cycles(layout))
    step = MMA_STEP_CYCLES * (access.kernel == "mma") + GATHER_CYCLES * access.gathers
    return busy, alone + steps * (step + SPLIT_CYCLES * layout.thread_accumulators * access.splits)


def _epilogue_cycles(layout: Layout) -> float:
    access, config, shape, item_bytes = layout.access, layout.config, layout.config.shape, layout.tiling.item_bytes
    passes = shape.consumer_channels // layout.pass_channels * shape.consumer_pixels // config.pass_pixels
    cycles = TILE_CYCLES + passes * PASS_CYCLES + layout.thread_accumulators * STAGING_CYCLES * item_bytes / 2
    round_channels = 64 if access.kernel == "wgmma" else 16
    moment_rounds = ceil_div(shape.consumer_channels, round_channels) * access.gathers_moments(shape)
    cycles += moment_rounds * shape.consumer_pixels / 2 * MOMENT_CYCLES
    cycles += layout.thread_accumulators * CRAMPED_CYCLES * _is_cramped(layout)
    if access.layer.residual:
        waits = passes - config.staging_buffers if access.tma_residual(shape) else 2 * passes
        cycles += max(waits, 0) * LOAD_LATENCY
    if access.tma_store(shape):
        return cycles
    locating = 2 if shape.piece_rows == FLAT and access.channels_last_output else 1
    cycles += SPILL_CYCLES * config.pass_pixels * passes * (passes > 1 and layout.is_short_of_registers)
    stores = layout.thread_accumulators / access.output_run(shape) * (1 if access.pass_is_one_phase(shape) else 2)
    return cycles + stores * THREAD_STORE_CYCLES * locating


def _store_cycles(layout: Layout) -> float:
    """What a tile's output takes of the way to the L2 cache. Parts of a sector cost much more than whole ones."""
    access, shape, output, line = layout.access, layout.config.shape, layout.access.layer.output, layout.line_bytes
    nbytes, cut_lines = min(shape.channels, access.tiled_filters) * shape.pixels * output.item_bytes, 0.0
    if access.channels_last_output:
        alignment = output.strides[-1] * output.item_bytes
        cut_lines = (access.layer.out_channels * output.item_bytes % line > 0) * shape.pixels / layout.channel_tiles
    else:
        alignment = _row_alignment(layout, access.tma_store(shape), access.output_run(shape))
    first_digit = digits_of(access.layer)[0].base
    shares = access.channels_last_output and not access.tma_store(shape) and first_digit * output.item_bytes % 32 > 0
    shared = (
        shares
        * shape.pixels
        * ceil_div(min(shape.channels, access.tiled_filters), min(layout.pass_channels, first_digit))
    )
    line_cycles = STORE_LINE_CYCLES + PART_SECTOR_CYCLES * (math.gcd(line, alignment) < 32)
    return (
        shared * SHARED_SECTOR_CYCLES
        + cut_lines * CUT_LINE_CYCLES
        + nbytes * STORE_BYTE_CYCLES
        + nbytes / line * line_cycles
    )


def _waiting_cycles(layout: Layout) -> float:
    config = layout.config
    ahead = min((config.filter_stages - 1) / layout.steps, config.halo_stages - 1 + (config.loader == TRANSPOSING))
    if config.loader == TRANSPOSING:
        raw_chunks = config.raw_stages * layout.raw_units * 16 / config.row_bytes / config.shape.pieces
        ahead = min(ahead, RAW_AHEAD_FACTOR * raw_chunks)
    return LOAD_LATENCY / ahead


def pack_cycles(moved_bytes: int, target: Target) -> float:
    return PACK_CYCLES + PACK_FACTOR * moved_bytes / target.memory_bytes_per_second * target.clock_hz


def rates(layout: Layout) -> Rates:
    access, config, weight, packing = layout.access, layout.config, layout.access.given.weight, layout.access.packing
    input_bytes = _input_bytes(access, layout.tiling) * min(layout.chunk_channels, access.layer.in_channels)
    filter_rows: float = layout.filter_rows
    if access.filter_major:
        filter_rows = filter_rows * layout.chunk_channels // access.filter_line(config.shape)
    if config.picks:
        filter_rows = filter_rows * config.row_bytes / 128 * PICKED_ROW_FACTOR
    return Rates(
        input_bytes / _input_row_bytes(layout) * INPUT_ROW_CYCLES,
        access.planes * access.taps * filter_rows * FILTER_ROW_CYCLES,
        layout.steps * REQUEST_CYCLES,
        *_zero_fill_cycles(layout),
        thread_cycles(layout),
        _round_trips(layout) * MEMORY_LATENCY if config.loader == REGISTERS else 0,
        _waiting_cycles(layout),
        *_consumer_cycles(layout),
        _epilogue_cycles(layout),
        _store_cycles(layout),
        record=4 * config.shape.channels * config.shape.pixels * COLLECT_BYTE_CYCLES,
        start=START_CYCLES + MAP_CYCLES * access.alignment.tma_input + STREAM_K_CYCLES * config.stream_k,
        packing=pack_cycles(packing.nbytes + weight.size * weight.item_bytes, access.target) if packing else 0,
    )


# ---- And from a size.


def _present_share(layer: Problem, axes: tuple[int, ...], waves: int) -> float:
    """Of the taps along these axes, that the busiest block's ragged phases have."""
    digits = (digit for digit in layer.digits if digit.axis in axes)
    mean = math.prod(1 - digit.short / digit.base / layer.axes[digit.axis].taps for digit in digits)
    return mean + (1 - mean) / waves


def _segment_cycles(rate: Rates, chunks: float, loading: float, storing: float, sharing: int) -> float:
    """For some chunks of a tile and its epilogue, where so many blocks share an SM."""
    epilogue = rate.epilogue
    consuming = cost.overlapped(
        chunks * rate.busy * sharing + epilogue / sharing, chunks * rate.alone + epilogue, sharpness=8
    )
    moving = chunks * loading + storing * sharing + epilogue
    return cost.overlapped(consuming, moving, sharpness=TILE_SHARPNESS)


def seconds(layout: Layout, rate: Rates, problem: Problem, grid: Grid) -> float:
    target, config, waves = layout.access.target, layout.config, ceil_div(grid.tiles - grid.shared_tiles, grid.blocks)
    chunks: float = layout.chunks
    if spare := min(config.shape.rows * grid.spare_columns // 16 * 16, layout.most_spare_pixels):
        busy, alone = _consumer_cycles(layout, 1 - spare / config.shape.piece_pixels)
        unstaged = spare / 2 * STAGING_CYCLES * (config.shape.piece_rows != FLAT and layout.tiling.item_bytes == 2)
        rate = rate._replace(busy=busy, alone=alone, epilogue=rate.epilogue - unstaged)
    if layout.access.is_ragged:
        chunks *= _present_share(problem, (-3,), waves)
        share = _present_share(problem, (-2, -1), waves)
        by_taps = "filter_requests", "stages", "waiting", "busy", "alone"
        rate = rate._replace(**{name: getattr(rate, name) * share for name in by_taps})
    memory, cached = cost.memory(problem, target)
    sharing = ceil_div(grid.blocks, target.sms)
    filled = 1 - grid.spare_slots / layout.tiling.phase_slots - grid.spare_columns / layout.tiling.halo[1]
    pixels = config.shape.pixels - grid.spare_columns * config.shape.rows * config.shape.pieces
    requests = (rate.input_requests * filled + rate.filter_requests) * min(grid.blocks / target.sms, 1)
    steps = ceil_div(grid.tiles * layout.chunks, grid.blocks) * layout.steps
    outside = 1 - problem.pixels / (grid.pixel_tiles * pixels * (4 if layout.access.subpixel else 1))
    loading = cost.overlapped(
        (requests + rate.stages) * sharing,
        (rate.tma + rate.overhang * filled * outside) * sharing,
        (rate.threads + rate.missed * (1 - cached)) * (filled + (1 - filled) * SPARE_SHARE),
        rate.waiting * (steps > config.filter_stages) * (1 + RING_MISS_FACTOR * (1 - cached)),
        sharpness=LOAD_SHARPNESS,
    )
    cycles = waves * _segment_cycles(rate, chunks, loading, rate.storing * pixels / config.shape.pixels, sharing)
    if grid.shared_tiles:
        cycles += _segment_cycles(rate, grid.share, loading, rate.storing, sharing) + HAND_ON_CYCLES + rate.record
        cycles += chunks / grid.share * rate.record
    elif waves > 1:
        cycles *= 1 - IDLE_SHARE * (1 - grid.tiles / (waves * grid.blocks))
    cycles += SERIAL_SHARE * memory / ceil_div(grid.tiles, layout.slots)
    start = rate.start + FILL_SHARE * loading + BLOCK_CYCLES * grid.blocks
    cycles = cost.overlapped(cycles, memory, sharpness=MEMORY_SHARPNESS)
    return cost.seconds(start + cycles + rate.packing, target)
