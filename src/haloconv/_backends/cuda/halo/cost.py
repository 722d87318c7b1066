"""The halo kernel's cycle model."""

from haloconv._backends.cuda.choice import LAUNCH_SECONDS, memory_seconds
from haloconv._backends.cuda.halo.access import ASYNC, ENGINE, REGISTERS, TRANSPOSING, Access
from haloconv._backends.cuda.halo.config import Layout
from haloconv._backends.cuda.halo.tiling import Tiling
from haloconv._problem import ceil_div

_L2_BYTES_PER_CYCLE = 28  # for one multiprocessor, while all are loading
_LOAD_LATENCY = 900


def product_cycles(access: Access, tiling: Tiling) -> float:
    """For one tap and 32 bytes of channels: the tensor cores, or shared memory if it cannot feed them."""
    shape = tiling.shape
    tensor = shape.channels * shape.pixels * 16 / access.target.tensor_fma_per_cycle
    if access.kernel == "wgmma":
        reads = shape.channels * shape.pixels / 64 * (32 + 2048 / shape.team_pixels)
    else:
        reads = shape.teams * 32 * (shape.team_channels + shape.team_pixels)
    return max(tensor + 0.1 * reads / 128, 1.15 * reads / 128) * (3 if access.planes == 2 else 1)


def rough_cycles(access: Access, tiling: Tiling) -> float:
    """Enough to short-list shapes, before their pipelines are laid out."""
    problem, shape = access.problem, tiling.shape
    depth = ceil_div(problem.in_channels * access.operand_bytes, 32)
    halo = shape.pieces * tiling.piece_slots * 32 * problem.input.item_bytes / access.operand_bytes
    traffic = (halo + problem.taps * shape.channels * 32 * access.planes) / _L2_BYTES_PER_CYCLE
    if access.loaders(tiling)[0] == REGISTERS:
        traffic += halo / 12
    tile = (
        depth * ((problem.taps * product_cycles(access, tiling)) ** 4 + traffic**4) ** 0.25
        + shape.channels * shape.pixels / 32
        + 300
    )
    waves = tiling.tiles / access.target.multiprocessors
    shared = max(waves, 0.25) * tile + 4000 + shape.channels * shape.pixels / 4
    return min(ceil_div(tiling.tiles, access.target.multiprocessors) * tile, shared)


def seconds(layout: Layout) -> float:
    access, config, tiling = layout.access, layout.config, layout.tiling
    problem, target, shape = access.problem, access.target, config.shape
    steps = problem.taps // config.stage_taps
    products = problem.taps * config.row_bytes // 32 * product_cycles(access, tiling) + 20 * steps
    halo = layout.halo_bytes / access.planes * problem.input.item_bytes / access.operand_bytes
    traffic = (halo + steps * layout.filter_bytes) / _L2_BYTES_PER_CYCLE * (1 + 8 / config.row_bytes)
    latency = _LOAD_LATENCY * max(1 / (config.halo_stages - 1), steps / (config.filter_stages - 1))
    loading = 0.0
    if config.loader == REGISTERS:
        issue = layout.tasks * (4 * layout.task_loads + 12 * config.pixel_run) * config.producer_warps / 4
        loading = layout.batches * _LOAD_LATENCY + issue + halo / 12
    parts = (products * config.resident, traffic * config.resident, latency, loading)
    chunk = sum(part**4 for part in parts) ** 0.25
    outputs = shape.channels * shape.pixels
    epilogue = 300 + outputs * problem.output.item_bytes / 64
    if not access.engine_store(shape):
        epilogue += outputs / layout.output_run / 12
    waves = ceil_div(tiling.tiles - layout.shared_tiles, layout.slots)
    cycles = waves * (layout.chunks * chunk + epilogue) + max(loading, _LOAD_LATENCY) + 600
    if config.stream_k:
        cycles += layout.share * chunk + epilogue + 2000 + ceil_div(layout.chunks, layout.share) * outputs / 8
    busy = max(cycles / (0.85 * target.clock_hz), memory_seconds(problem, target) + 0.1 * cycles / target.clock_hz)
    packing = 1.6e-6 + 2 * access.packing.nbytes / target.memory_bytes_per_second if access.packing else 0
    return LAUNCH_SECONDS + packing + busy
