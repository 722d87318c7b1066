"""The Winograd family's entry, and its packing. `../winograd.py` has the picture."""

import itertools
from collections.abc import Callable, Sequence

from haloconv._backends.cpu.blocking import MicroKernel
from haloconv._backends.cpu.records import FLOAT_BYTES, WORD_BYTES, WinogradSchedule
from haloconv._backends.cpu.routines.code import Code, Int, Variable
from haloconv._backends.cpu.routines.common import Filter, each_task, return_if_stopped
from haloconv._backends.cpu.routines.numerics import Floats, broadcast, load
from haloconv._backends.cpu.routines.tiled import Task, Worker
from haloconv._backends.cpu.tiling import LINE_BYTES
from haloconv._backends.cpu.winograd import PLANES, TAPS

_PACKED_CHANNELS = 16  # at a time, so that their taps are still in the cache when they are transformed


def _of_pixels(a: Floats, b: Floats, c: Floats, d: Floats) -> list[Floats]:
    return [a - c, b + c, c - b, b - d]


def _of_taps(a: Floats, b: Floats, c: Floats) -> list[Floats]:
    ends = a + c
    return [a, (ends + b) * 0.5, (ends - b) * 0.5, c]


def _of_products(a: Floats, b: Floats, c: Floats, d: Floats) -> list[Floats]:
    return [a + (b + c), (b - c) - d]


def _both_ways(transform: Callable[..., list[Floats]], side: int, square: Sequence[Floats]) -> list[Floats]:
    """Down the columns and then along the rows. Both squares are in the order of rows."""
    columns = [transform(*square[i::side]) for i in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


class _Worker(Worker):
    def __init__(self, code: Code, micro: MicroKernel, job_address: Int) -> None:
        super().__init__(code, micro, job_address)
        self.own: WinogradSchedule[Int] = code.read(WinogradSchedule, self.job.schedule)
        self.inputs, self.products = self.halo + self.own.inputs_offset, self.halo + self.own.products_offset
        self.depth = self.own.terms // self.geometry.channels
        self.term_bytes = micro.columns * FLOAT_BYTES

    def vector(self, address: Int, offset: Int | int = 0) -> Floats:
        return load(address, "float32", self.micro.lanes, offset)

    def in_strips(self, strips: Int, group: Int, filter: Int) -> Int:
        """The address of a filter's first term in the first plane."""
        columns = self.micro.columns
        strip = group * self.geometry.filters.ceil_div(columns) + filter // columns
        return strips + strip * self.own.packed_strip_step + filter % columns * FLOAT_BYTES

    def pack_strip(self, strips: Int, number: Int) -> None:
        code, geometry, own, columns = self.code, self.geometry, self.own, self.micro.columns
        in_group = geometry.filters.ceil_div(columns)
        filter = Filter.of(geometry, number // in_group, number % in_group * columns)
        filters, strip = (geometry.filters - filter.first).min(columns), strips + number * own.packed_strip_step
        weights = self.job.weight + filter.offset(geometry.weight_filter_step, geometry.weight_folds)
        with code.loop(0, geometry.channels, _PACKED_CHANNELS) as first:
            channels = (geometry.channels - first).min(_PACKED_CHANNELS)
            taps = strip + own.packed_plane_step * PLANES + first * self.depth * (TAPS * self.term_bytes)
            with code.when(filters < columns):
                own.copy_weight.call(taps, 0, FLOAT_BYTES, 0, 0, 0, 1, channels * self.depth * (TAPS * columns))
            self.load_panel(taps, weights + first * geometry.weight_channel_step, filters, channels, [*geometry.taps])
            stops = channels, self.depth, code.integer(self.micro.vectors)
            with code.loops(stops) as (channel, plane, vector):
                column = vector * (self.micro.lanes * FLOAT_BYTES)
                source = taps + (channel * self.depth + plane) * (TAPS * self.term_bytes) + column
                to = strip + (plane * geometry.channels + first + channel) * self.term_bytes + column
                square = [self.vector(source, tap * self.term_bytes) for tap in range(TAPS)]
                for i, value in enumerate(_both_ways(_of_taps, 3, square)):
                    to.store(value.value, own.packed_plane_step * i)

    def load_inputs(self, task: Task) -> None:
        code, geometry, own, group = self.code, self.geometry, self.own, task.filter.later[-1]
        first = group * geometry.channels
        corner = [
            at * stride - pad
            for at, stride, pad in zip(task.position, geometry.stride, geometry.pad_before, strict=True)
        ]
        planes = self.job.input + first * geometry.input_channel_step + group * geometry.input_gap
        self.load_halo(planes, first, geometry.channels, corner)
        with code.loops([own.patches, self.depth]) as (patch, plane):
            pixels = self.halo + own.halo_positions.word(own.patch_positions.word(patch))
            pixels += own.halo_terms.word(plane * TAPS)
            to = self.inputs + patch * own.input_row_step + plane * geometry.channels * FLOAT_BYTES
            with code.loop(0, geometry.channels * FLOAT_BYTES, self.micro.lanes * FLOAT_BYTES) as channel:
                square = [
                    self.vector(pixels + channel + own.halo_row_step * y, own.halo_pixel_step * x)
                    for y, x in itertools.product(range(4), repeat=2)
                ]
                for i, value in enumerate(_both_ways(_of_pixels, 4, square)):
                    (to + channel).store(value.value, own.input_plane_step * i)

    def multiply(self, chunk: Task, strips: Int) -> None:
        own, columns = self.own, self.micro.columns
        stops = self.code.integer(PLANES), chunk.filters, own.terms
        with self.code.loops(stops, [1, columns, own.terms_at_a_time]) as (plane, filter, term):
            panel = self.in_strips(strips, chunk.group, chunk.filter.first + filter) + plane * own.packed_plane_step
            own.multiply.call(
                *(self.job_address, self.inputs + plane * own.input_plane_step + term * FLOAT_BYTES),
                *(
                    panel + term * self.term_bytes,
                    self.products + plane * own.product_plane_step + filter * FLOAT_BYTES,
                ),
                *(0, 0, own.patches, (chunk.filters - filter).min(columns)),
                *((own.terms - term).min(own.terms_at_a_time), term),
            )

    def direct_sums(self, positions: Sequence[Int], taps: Int) -> list[Floats]:
        own, lanes = self.own, self.micro.lanes
        pixels = [self.halo + own.halo_positions.word(position) for position in positions]
        totals = [Variable(self.code, Floats.zeros(self.code, lanes).value) for _ in positions]
        with self.code.loop(0, own.terms * TAPS) as term:
            weights, offset = self.vector(taps, term * self.term_bytes), own.halo_terms.word(term)
            for total, pixel in zip(totals, pixels, strict=True):
                total.set(weights.multiply_add(broadcast(pixel, lanes, offset), Floats(self.code, total.get())).value)
        return [Floats(self.code, total.get()) for total in totals]

    def add_up(self, chunk: Task, strips: Int) -> None:
        """The transforms turn an infinity into NaN, and may overflow, so a sum that is not finite is made directly."""
        code, own = self.code, self.own
        with code.loops([own.patches, chunk.filters], [1, self.micro.lanes]) as (patch, filter):
            products = self.products + patch * own.sums_row_step + filter * FLOAT_BYTES
            square = [self.vector(products, own.product_plane_step * i) for i in range(PLANES)]
            first, sums = own.patch_positions.word(patch), _both_ways(_of_products, 4, square)
            positions = [first + own.position_step[-2] * y + x for y, x in itertools.product(range(2), repeat=2)]
            places = [self.sums + position * own.sums_row_step + filter * FLOAT_BYTES for position in positions]
            for place, value in zip(places, sums, strict=True):
                place.store(value.value)
            with code.when((((sums[0] + sums[1]) + (sums[2] + sums[3])) * 0).has_nan()):
                taps = self.in_strips(strips, chunk.group, chunk.filter.first + filter) + own.packed_plane_step * PLANES
                for place, value, direct in zip(places, sums, self.direct_sums(positions, taps), strict=True):
                    place.store((value * 0).where("uno", 0, direct, value).value)


def pack(code: Code, micro: MicroKernel) -> None:
    """routine(job), whose output is the packed filter. It takes no scratch."""
    (job_address,) = code.arguments(1)
    worker = _Worker(code, micro, job_address)
    packed = worker.job.output
    strips = (packed + (WORD_BYTES + LINE_BYTES - 1)) & -LINE_BYTES
    with each_task(code, job_address, worker.job.tasks) as number:
        with code.when(number.equals(0)):
            packed.store((strips - packed).value)
        worker.pack_strip(strips, number)


def winograd(code: Code, micro: MicroKernel) -> None:
    """routine(job), as `tiled` is."""
    (job_address,) = code.arguments(1)
    worker = _Worker(code, micro, job_address)
    worker.clear_scratch()
    strips, chunk_filters = worker.job.weight + worker.job.weight.word(0), worker.own.chunk_filters
    with each_task(code, job_address, worker.job.tasks) as number:
        task = worker.locate(number)
        worker.load_inputs(task)
        with code.loop(0, task.filters, chunk_filters) as first:
            return_if_stopped(code, job_address)
            filter = task.filter._replace(first=task.filter.first + first)
            chunk = task._replace(filter=filter, filters=(task.filters - first).min(chunk_filters))
            worker.load_operands(chunk)
            worker.multiply(chunk, strips)
            worker.add_up(chunk, strips)
            worker.finish(chunk)
