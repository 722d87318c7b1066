"""Lists the halo configurations worth costing: a short list of shapes, each with the pipelines that fit."""

import functools
import itertools
import math
from collections.abc import Iterator

from haloconv._backends import Search
from haloconv._backends.cuda import image_copy
from haloconv._backends.cuda.common.alignment import alignment_of
from haloconv._backends.cuda.common.operands import operand_type, why_no_tensor_cores
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.halo import cost
from haloconv._backends.cuda.halo.access import ASYNC, REGISTERS, REWRITING, TMA, TRANSPOSING, Access, Use, access_of
from haloconv._backends.cuda.halo.layout import BARRIER_BYTES, MOST_TASKS, HaloConfig, Layout
from haloconv._backends.cuda.halo.spec import HaloChoice, HaloSpec, suits_a_copy
from haloconv._backends.cuda.halo.tiling import FLAT, MOST_STRIDE, Shape, Tiling, outer_axes_to_try, planes_of, reach
from haloconv._core.layers import layer_of
from haloconv._core.problem import Problem, ceil_div, round_up

_SHAPES_TRIED = {True: 12, False: 3}  # in a wide search, and in a narrow one
_MOST_LIKELY_REACH = 256  # of a flat piece: wider images do better in boxes, unless they are pointwise
_MOST_STAGES = 8
_LEAST_COPIED_PRODUCTS = 256  # that an element of the input takes part in
_MOST_SPLIT_STEP_BYTES = 128  # each 32 may cost the sum of a step its last place
_FILTER_STAGE_BYTES = 24 * 1024  # larger stages leave too few of them
_MOST_SWAPPED_CHANNELS, _MOST_SWAPPED_OUTPUTS = 160, 160 * 128  # of a consumer, for its registers
_CONSUMERS = (
    (1, 2, 64),
    (2, 1, 64),
    (1, 1, 64),
    (1, 3, 64),
    (2, 1, 128),
    (1, 2, 128),
)  # pieces, consumers across, channels


def _wgmma_shapes(access: Access, rows: int) -> Iterator[Shape]:
    if access.gathers:
        yield from _gathering_shapes(access, rows)
        return
    # In NCHW a box starts at a multiple of 16 bytes.
    in_units = rows == 8 and not (access.along_channels and access.channels_last_output)
    step = 8 * 16 // access.layer.input.item_bytes if in_units else 16
    for pixels in range(256, 31, -step):
        for pieces, channel_consumers, consumer_channels in _CONSUMERS:
            fits = consumer_channels * pixels << access.splits <= 64 * 256
            if fits and (consumer_channels == 64 or not (access.splits or access.use.picks)):
                yield Shape(rows, pixels, pieces, channel_consumers, consumer_channels, pixels)
    if not (access.splits or access.use.picks):
        yield from _swapped_shapes(access, rows)


def _swapped_shapes(access: Access, rows: int) -> Iterator[Shape]:
    """Where they leave fewer channels empty than tiles of 128 do."""
    filters = access.tiled_filters
    channels = round_up(ceil_div(filters, ceil_div(filters, _MOST_SWAPPED_CHANNELS)), 32 if access.filter_major else 16)
    if channels % 64 == 0 or round_up(filters, channels) >= round_up(filters, 128 if filters > 64 else 64):
        return
    for pixels, pieces in itertools.product((256, 192, 128, 64), (2, 1)):
        shape = Shape(rows, pixels, pieces, 1, channels, pixels)
        by_tma = access.tma_residual(shape) if access.layer.residual else access.tma_store(shape)
        if channels * pixels <= _MOST_SWAPPED_OUTPUTS and (by_tma or channels <= 32):  # threads move powers of two
            yield shape


def _gathering_shapes(access: Access, rows: int) -> Iterator[Shape]:
    filters = access.layer.out_channels
    widths = {min(round_up(ceil_div(filters, ceil_div(filters, most)), 16), 128) for most in (64, 128)}
    for channels, pixels, (pieces, across) in itertools.product(sorted(widths), (128, 64), ((2, 1), (1, 2), (1, 1))):
        shape = Shape(rows, pixels, pieces, across, channels, pixels)
        by_tma = access.tma_residual(shape) if access.layer.residual else access.tma_store(shape)
        if by_tma and shape.channels < filters + channels and access.loaders(access.tiling(shape)):
            yield shape


def _mma_shapes(access: Access, rows: int) -> Iterator[Shape]:
    for channel_consumers, consumer_channels in (2, 64), (4, 32), (2, 32), (4, 16), (1, 32), (2, 16), (1, 16):
        for consumer_pixels in 128, 64, 32:
            for consumers in 8, 4:
                pixels = consumers // channel_consumers * consumer_pixels
                # Eight warps with 64 x 64 outputs each have no registers left to load their fragments ahead.
                crowded = (consumers, consumer_channels, consumer_pixels) == (8, 64, 64)
                if (
                    64 <= pixels <= 256
                    and consumer_channels * consumer_pixels << access.splits <= 64 * 64
                    and not crowded
                ):
                    yield Shape(rows, pixels, 1, channel_consumers, consumer_channels, consumer_pixels)


@functools.lru_cache(maxsize=64)
def _shapes(access: Access, rows: int, flat_reach: int) -> list[tuple[Shape, float]]:
    """Those whose halo may fit, each with the rough cycles of a tile."""
    shapes = (_wgmma_shapes if access.kernel == "wgmma" else _mma_shapes)(access, rows)
    tilings = (access.tiling(shape, flat_reach) for shape in shapes)
    fitting = (each for each in tilings if 64 * each.piece_slots * each.shape.pieces <= access.target.shared_bytes)
    return [(tiling.shape, cost.rough_tile_cycles(access, tiling)) for tiling in fitting]


def _staging(access: Access, shape: Shape, budget: int) -> tuple[int, int] | None:
    """Pixels of a pass, and buffers, within `budget` bytes for each consumer."""
    output, channels = access.layer.output, access.pass_channels(shape)
    pixel_bytes = channels * output.item_bytes
    planar = not access.channels_last_output
    least = 64 if access.is_swapped(shape) else 8 * 16 // output.item_bytes if planar and shape.piece_rows == 8 else 16
    # A second buffer lets a pass start while the last is still leaving. In NCHW a wide line is worth more, though.
    options = [
        (
            min(pixels // shape.rows * output.item_bytes, 128)
            if shape.rows == 8
            else math.gcd(pixels * output.item_bytes, 128),
            buffers,
            pixels,
        )
        for pixels in range(least, shape.consumer_pixels + 1, least)
        for buffers in (1, 2)[: 1 + access.tma_store(shape)]
        if shape.consumer_pixels % pixels == 0 and buffers * pixels * pixel_bytes <= budget
    ]
    best = max(options, key=lambda o: (o[0] * planar, o[1] * o[2], o[2] > 32, o[1]), default=None)
    return best and (best[2], best[1])


def _with_stages(layout: Layout, tiles: int) -> Layout | None:
    """Deepens whichever ring looks least far ahead, while shared memory and the work of so many tiles last."""
    config, access = layout.config, layout.access
    steps = layout.steps
    chunks = ceil_div(tiles, config.resident) * layout.chunks
    # Each block also takes 1 KiB for the system, which the limit for one block leaves out.
    limit = access.target.shared_bytes + 1024
    room = limit // config.resident - 1024 - layout.shared_bytes
    if room < 0:
        return None
    if config.loader == REGISTERS and access.target.capability >= 90:
        # Loads in flight need room in the L1 cache, which gets what shared memory leaves, in steps of 32 KiB.
        spare = [given // config.resident for given in (64 * 1024, 32 * 1024, 0)]
        room -= next((nbytes for nbytes in spare if room - nbytes >= layout.filter_bytes), 0)
    per_chunk = [1, steps, config.shape.pieces * config.row_bytes // 16 // layout.raw_units]
    stages = [config.halo_stages, config.filter_stages, config.raw_stages]
    sizes = [nbytes + BARRIER_BYTES for nbytes in (layout.halo_bytes, layout.filter_bytes, layout.raw_bytes)]
    most = [min(chunks * count, _MOST_STAGES) for count in per_chunk]
    most[2] *= config.loader == TRANSPOSING
    sizes[0] += BARRIER_BYTES * (config.loader == REWRITING)
    if steps > 1 or config.loader in (REGISTERS, TRANSPOSING):  # a chunk lasts long, or its latency is spent elsewhere
        most[0] = min(most[0], 3)
    in_use = [0.5 if config.loader in (REGISTERS, TRANSPOSING) else 1.5, 1.5, 1]
    while open_rings := [i for i in range(3) if stages[i] < most[i] and sizes[i] <= room]:
        i = min(open_rings, key=lambda i: (stages[i] - in_use[i]) / per_chunk[i])
        stages[i], room = stages[i] + 1, room - sizes[i]
    if config.loader == REWRITING:
        stages[2] = stages[0]
    # A stage goes back once the next step's products are issued, and for a whole filter that takes most of their time.
    if config.loader == TMA and steps == 1 < access.taps and stages[0] < min(most[0], 3):
        return None
    return Layout(access, config._replace(halo_stages=stages[0], filter_stages=stages[1], raw_stages=stages[2]))


def _fits_registers(layout: Layout) -> bool:
    consumer, producer = layout.registers
    if layout.config.loader == REWRITING:  # its tasks are the bits of one mask
        needed = 88 if layout.access.layer.prologue else 64 if layout.access.is_fp8 else 56
        return layout.consumer_need <= consumer and layout.tasks <= 64 and producer >= needed
    if layout.consumer_need > consumer or layout.tasks > min(MOST_TASKS, producer - 32):
        return False
    least = {REGISTERS: 1, TRANSPOSING: layout.tasks}.get(layout.config.loader, 0)
    return layout.batch_tasks >= least


def _row_sizes(access: Access) -> list[int]:
    channel_bytes = access.layer.in_channels * access.operand_bytes
    least = 32 << access.is_fp8
    if access.layer.batch_invariant:  # it sets the order of the sum, and this one fits wherever any does
        return [least]
    return [size for size in (128, 64, 32) if size == least or (size > least and channel_bytes > size // 2)]


def _stage_taps(access: Access, shape: Shape, row_bytes: int, resident: int) -> int:
    taps = access.taps
    if access.use.picks:
        return taps
    if access.layer.batch_invariant and access.splits:  # a stage's sum is rounded on its own
        return 1
    if access.is_ragged:  # whole stages are left out
        return 1
    room = _FILTER_STAGE_BYTES * access.target.shared_bytes // (resident * 220 * 1024)
    longest = _MOST_SPLIT_STEP_BYTES // row_bytes if access.splits else 16
    most = min(max(room // (shape.channels * row_bytes >> access.is_fp8), 1), longest)
    return max(count for count in range(1, most + 1) if taps % count == 0)


def _layout(access: Access, tiling: Tiling, loader: str, row_bytes: int, resident: int, tiles: int) -> Layout | None:
    """The first that fits, from the most generous."""
    shape, taps = tiling.shape, _stage_taps(access, tiling.shape, row_bytes, resident)
    consumer_bytes = access.target.shared_bytes * 3 // 10 // shape.consumers // resident
    stagings = [*filter(None, (_staging(access, shape, budget) for budget in (consumer_bytes, consumer_bytes // 2)))]
    fixed = {
        "raw_stages": 2 * (loader in (REWRITING, TRANSPOSING)),
        "resident": resident,
        "flat_reach": tiling.flat_reach,
        "outer_axes": access.outer_axes,
        "gathers": access.gathers,
        "picks": access.use.picks,
    }
    if access.use.picks and (loader, row_bytes) == (TRANSPOSING, 32):  # its loading threads would spill
        return None
    by_threads = (8,) if access.use.picks and loader == REGISTERS else (8, 4)  # as would four warps here
    # Only a whole warpgroup can hand its registers over, which only swapped tiles and picking have a use for.
    for warps in {TMA: (2, 4)[: 1 + (access.is_swapped(shape) or access.use.picks)], ASYNC: (4, 8)}.get(
        loader, by_threads
    ):
        for staging in stagings:
            least = Layout(access, HaloConfig(shape, loader, warps, row_bytes, taps, *staging, **fixed))  # type: ignore[arg-type]
            if not _fits_registers(least):
                break
            if layout := _with_stages(least, tiles):
                return layout
    return None


def _may_stream_k(layout: Layout) -> bool:
    spills = layout.is_short_of_registers and (layout.config.shape.pieces > 1 or layout.access.kernel == "mma")
    return layout.chunks >= 4 and not (spills or layout.access.layer.batch_invariant or layout.access.is_ragged)


@functools.lru_cache(maxsize=256)
def _specs(access: Access, shape: Shape, flat_reach: int, tiles: int, copies: bool) -> list[HaloSpec]:
    """`tiles` is how many an SM gets, as far as that limits the stages."""
    layer, specs = access.layer, list[HaloSpec]()
    for loader in access.loaders(tiling := access.tiling(shape, flat_reach)):
        # Threads can beat TMA only where it would fill in zeros or need mending, or the arithmetic leaves them time.
        if specs and not (access.splits or access.mends) and layer.in_channels % (2 * access.unit_channels) == 0:
            break
        least = access_of(access.kernel, access.given, access.target, access.needs(shape, loader), access.use)
        tried = (_layout(least, tiling, loader, size, n, tiles) for size in _row_sizes(access) for n in (1, 2))
        for layout in filter(None, tried):
            config = layout.config._replace(copies=copies)
            configs = [config, *[config._replace(stream_k=True)] * _may_stream_k(layout)]
            specs += [HaloSpec(access.kernel, access.given, access.target, each, least.alignment) for each in configs]
    return specs


def why_not(kernel: str, problem: Problem, target: Target) -> str | None:
    if kernel == "wgmma" and not target.rates.wgmma_rate:
        return f"wgmma needs a Hopper GPU, not {target.arch}"
    if max(axis.stride for axis in problem.axes) > MOST_STRIDE:
        return f"its strides are at most {MOST_STRIDE}"
    return why_no_tensor_cores(problem, target)


def _may_copy(problem: Problem) -> bool:
    """Where that leaves the loaders nothing to do, and they would have done it several times."""
    is_ready = operand_type(problem)[0] in (problem.input.dtype, "tf32") and not problem.allows_fp8
    repeats = problem.out_channels * problem.taps >= _LEAST_COPIED_PRODUCTS and problem.in_channels >= 16
    return is_ready and repeats and suits_a_copy(problem) and not problem.batch_invariant


def candidates(kernel: str, given: Problem, target: Target, search: Search) -> Iterator[HaloChoice]:
    for problem in (given, image_copy.after(given)) if _may_copy(given) else (given,):
        layer, alignment = layer_of(problem), alignment_of(problem)
        for count in outer_axes_to_try(layer):
            access = access_of(kernel, layer, target, alignment, Use(count))
            yield from _candidates(access, problem, given, search)
            for use in [Use(gathers=True)] * access.can_gather + [Use(picks=True)] * access.can_pick:
                yield from _candidates(access_of(kernel, layer, target, alignment, use), problem, given, search)


def _candidates(access: Access, problem: Problem, given: Problem, search: Search) -> Iterator[HaloChoice]:
    target, planes = access.target, planes_of(problem, access.outer_axes)
    y, flat_reach = access.axes[0], round_up(access.flat_reach(planes), 16)  # so that a kernel serves several widths
    kinds = [(8, 0)] * ((planes.height > 1 or reach(y) > 0) and not access.pixel_major) + [(1, 0)] * (reach(y) == 0)
    can_be_flat = all(axis.mode == "zeros" for axis in access.axes) and not access.subpixel
    if can_be_flat and planes.images * planes.height > 1 and (search.wide or flat_reach <= _MOST_LIKELY_REACH):
        kinds.append((FLAT, flat_reach))
    ranking, wanted = [], tuple(map(search.like.get, Shape._fields))
    for rows, extra in kinds:
        for shape, tile_cycles in _shapes(access, rows, extra):
            tiles = access.layer.groups * access.channel_tiles(shape) * planes.grid(shape, access.flat_multiple)[2]
            ranking.append((shape != wanted, cost.rough_cycles(shape, tile_cycles, tiles, target), shape, extra, tiles))
    most_tiles = ceil_div(2 * _MOST_STAGES * 128, access.layer.in_channels * access.operand_bytes * access.outer_taps)
    most_tiles = min(most_tiles, 2 * _MOST_STAGES)
    each = (
        _specs(access, shape, extra, min(ceil_div(tiles, target.sms), most_tiles), problem is not given)
        for *_, shape, extra, tiles in sorted(ranking)
    )
    for specs in itertools.islice(filter(None, each), _SHAPES_TRIED[search.wide]):
        for spec in specs:
            own = spec.choices(given) if search.wide else spec.usual_choices(given)
            yield from (choice for choice in own if spec.config.stream_k == (choice.grid.shared_tiles > 0))
