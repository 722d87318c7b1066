"""The Winograd family's entry, and its packing. `../winograd.py` has the picture."""

import functools
import itertools
from collections.abc import Sequence

from llvmlite import ir

from haloconv._backends.cpu.blocking import MicroKernel
from haloconv._backends.cpu.records import FLOAT_BYTES, WORD_BYTES, WinogradSchedule
from haloconv._backends.cpu.routines import transforms
from haloconv._backends.cpu.routines.code import I32, I64, Code, Int, Value, Variable, dot, vector
from haloconv._backends.cpu.routines.common import Filter, each_task, return_if_stopped
from haloconv._backends.cpu.routines.numerics import Floats, broadcast, load
from haloconv._backends.cpu.routines.tiled import Task, Worker
from haloconv._backends.cpu.tiling import LINE_BYTES
from haloconv._backends.cpu.winograd import TAPS, planes_of

_PACKED_CHANNELS = 16  # at a time, so that their taps are still in the cache when they are transformed
_FAINT_BITS = 5 << 23  # 2**5 in float32's exponent. So loud a neighbour's rounding errors are still under TF32's.


def _larger(code: Code, first: Value, second: Value) -> Value:
    return code.builder.select(code.builder.icmp_signed(">", first, second), first, second)


def _largest(code: Code, values: Value) -> Value:
    """Of a vector's lanes."""
    while half := values.type.count // 2:
        values = _larger(code, *(code.shuffle(values, values, range(start, start + half)) for start in (0, half)))
    return code.builder.extract_element(values, I32(0))


class _Worker(Worker):
    def __init__(self, code: Code, micro: MicroKernel, side: int, job_address: Int) -> None:
        super().__init__(code, micro, job_address)
        self.side, self.planes = side, planes_of(side)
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
            taps = strip + own.packed_plane_step * self.planes + first * self.depth * (TAPS * self.term_bytes)
            with code.when(filters < columns):
                own.copy_weight.call(taps, 0, FLOAT_BYTES, 0, 0, 0, 1, channels * self.depth * (TAPS * columns))
            self.load_panel(taps, weights + first * geometry.weight_channel_step, filters, channels, [*geometry.taps])
            stops = channels, self.depth, code.integer(self.micro.vectors)
            with code.loops(stops) as (channel, plane, part):
                column = part * (self.micro.lanes * FLOAT_BYTES)
                source = taps + (channel * self.depth + plane) * (TAPS * self.term_bytes) + column
                to = strip + (plane * geometry.channels + first + channel) * self.term_bytes + column
                square = [self.vector(source, tap * self.term_bytes) for tap in range(TAPS)]
                for i, value in enumerate(transforms.of_taps(self.side, square)):
                    to.store(value.value, own.packed_plane_step * i)

    def input_of(self, task: Task) -> tuple[Int, list[Int]]:
        """The address of its first channel, and the coordinates of its halo's corner."""
        geometry, group = self.geometry, task.filter.later[-1]
        corner = [
            at * stride - pad
            for at, stride, pad in zip(task.position, geometry.stride, geometry.pad_before, strict=True)
        ]
        return self.job.input + group * (geometry.channels * geometry.input_channel_step + geometry.input_gap), corner

    def load_inputs(self, task: Task) -> None:
        code, geometry, own, (planes, corner) = self.code, self.geometry, self.own, self.input_of(task)
        self.load_halo(planes, task.filter.later[-1] * geometry.channels, geometry.channels, corner)
        with code.loops([own.patches, self.depth]) as (patch, plane):
            pixels = self.halo + own.halo_positions.word(own.patch_positions.word(patch))
            pixels += own.halo_terms.word(plane * TAPS)
            to = self.inputs + patch * own.input_row_step + plane * geometry.channels * FLOAT_BYTES
            with code.loop(0, geometry.channels * FLOAT_BYTES, self.micro.lanes * FLOAT_BYTES) as channel:
                square = [
                    self.vector(pixels + channel + own.halo_row_step * y, own.halo_pixel_step * x)
                    for y, x in itertools.product(range(self.side + 2), repeat=2)
                ]
                for i, value in enumerate(transforms.of_pixels(self.side, square)):
                    (to + channel).store(value.value, own.input_plane_step * i)

    def find_peaks(self) -> None:
        """As bits, whose order is that of the magnitudes."""
        code, own, lanes = self.code, self.own, self.micro.lanes
        last = own.halo_pixel_step - lanes * FLOAT_BYTES
        with code.loop(0, (own.marks_offset - own.peaks_offset) // FLOAT_BYTES) as pixel:
            channels = self.halo + pixel * own.halo_pixel_step
            peak = Variable(code, abs(self.vector(channels, last)).bits().value)
            with code.loop(0, last, lanes * FLOAT_BYTES) as offset:
                peak.set(_larger(code, peak.get(), abs(self.vector(channels, offset)).bits().value))
            (self.halo + own.peaks_offset).store(_largest(code, peak.get()), pixel * FLOAT_BYTES)

    def mark_faint_windows(self, task: Task) -> None:
        """A large patch mixes its windows, so one that is far fainter than the rest would drown in their errors."""
        code, own, side, channels = self.code, self.own, self.side, self.geometry.channels
        row_step, larger = own.halo_row_step // channels, functools.partial(_larger, code)
        self.find_peaks()
        with code.loop(0, own.patches) as patch:
            position, peaks = (
                own.patch_positions.word(patch),
                [Variable(code, vector(I32, side)(None)) for _ in range(side + 2)],
            )
            with code.loop(0, self.depth) as plane:
                offset = (own.halo_positions.word(position) + own.halo_terms.word(plane * TAPS)) // channels
                for y, peak in enumerate(peaks):
                    row = self.halo + own.peaks_offset + offset + row_step * y
                    peak.set(
                        functools.reduce(
                            larger, (row.load(vector(I32, side), x * FLOAT_BYTES) for x in range(3)), peak.get()
                        )
                    )
            windows = [functools.reduce(larger, (peak.get() for peak in peaks[y : y + 3])) for y in range(side)]
            least = code.builder.sub(_largest(code, functools.reduce(larger, windows)), I32(_FAINT_BITS))
            height = task.extent[-2] - position // own.tile[-1] % own.tile[-2]  # the outputs past these are junk
            width = (task.extent[-1] - position % own.tile[-1]).max(0).min(side)
            marks = code.integer(0)
            for y, window in enumerate(windows):
                faint = code.builder.bitcast(
                    code.builder.icmp_signed("<", window, code.splat(least, side)), ir.IntType(side)
                )
                wanted = (height > y).choose((code.integer(1) << width) - 1, 0)
                marks |= (Int(code, code.builder.zext(faint, I64)) & wanted) << side * y
            (self.halo + own.marks_offset).store(marks.value, patch * WORD_BYTES)

    def fetch(self, corner: Int, sizes: Sequence[Int], steps: Sequence[Int], plane: Int) -> None:
        """A plane's share of the rows of a box of channels, rows and columns."""
        code, (channels, rows, columns), (channel_step, row_step, column_step) = self.code, sizes, steps
        apart = [(code.integer(LINE_BYTES) // step.max(1)).max(1) for step in (channel_step, column_step)]
        with code.loop(plane, rows, self.planes) as row, code.loops([channels, columns], apart) as (channel, column):
            corner.prefetch(row * row_step + channel * channel_step + column * column_step)

    def fetch_ahead(self, chunk: Task, upcoming: Task, plane: Int) -> None:
        """The chunk's output and the next task's input, whose copies would do little but wait for them."""
        geometry = self.geometry
        steps = geometry.output_channel_step, *geometry.output_step[-2:]
        self.fetch(self.output_of(chunk), (chunk.filters, *chunk.extent[-2:]), steps, plane)
        planes, corner = self.input_of(upcoming)
        sizes = geometry.channels, *(size + 2 for size in upcoming.extent[-2:])
        steps = geometry.input_channel_step, *geometry.input_step[-2:]
        with self.code.when(chunk.filter.first.equals(0)):
            self.fetch(planes + dot(corner, geometry.input_step), sizes, steps, plane)

    def multiply(self, chunk: Task, upcoming: Task, strips: Int) -> None:
        own, columns = self.own, self.micro.columns
        stops = self.code.integer(self.planes), chunk.filters, own.terms
        with self.code.loops(stops, [1, columns, own.terms_at_a_time]) as (plane, filter, term):
            with self.code.when((filter | term).equals(0)):
                self.fetch_ahead(chunk, upcoming, plane)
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
        code, own, side = self.code, self.own, self.side
        with code.loops([own.patches, chunk.filters], [1, self.micro.lanes]) as (patch, filter):
            products = self.products + patch * own.sums_row_step + filter * FLOAT_BYTES
            square = [self.vector(products, own.product_plane_step * i) for i in range(self.planes)]
            first, sums = own.patch_positions.word(patch), transforms.of_products(side, square)
            column = self.sums + filter * FLOAT_BYTES
            for (y, x), value in zip(itertools.product(range(side), repeat=2), sums, strict=True):
                column.store(value.value, (first + own.tile[-1] * y + x) * own.sums_row_step)
            marks = (self.halo + own.marks_offset).word(patch) if side > 2 else code.integer(0)
            with code.when((sum(sums[1:], sums[0]) * 0).has_nan() | marks.differs(0)), code.loop(0, side) as row:
                taps = self.in_strips(strips, chunk.group, chunk.filter.first + filter)
                positions = [first + own.tile[-1] * row + x for x in range(side)]
                for x, direct in enumerate(self.direct_sums(positions, taps + own.packed_plane_step * self.planes)):
                    place = column + positions[x] * own.sums_row_step
                    kept = (self.vector(place) * 0).where("uno", 0, direct, self.vector(place))
                    is_faint = (marks >> row * side + x & 1).differs(0)
                    place.store(code.builder.select(is_faint.value, direct.value, kept.value))


def pack(code: Code, micro: MicroKernel, side: int) -> None:
    """routine(job), whose output is the packed filter. It takes no scratch."""
    (job_address,) = code.arguments(1)
    worker = _Worker(code, micro, side, job_address)
    packed = worker.job.output
    strips = (packed + (WORD_BYTES + LINE_BYTES - 1)) & -LINE_BYTES
    with each_task(code, job_address, worker.job.tasks) as number:
        with code.when(number.equals(0)):
            packed.store((strips - packed).value)
        worker.pack_strip(strips, number)


def winograd(code: Code, micro: MicroKernel, side: int) -> None:
    """routine(job), as `tiled` is."""
    (job_address,) = code.arguments(1)
    worker = _Worker(code, micro, side, job_address)
    worker.clear_scratch()
    strips, chunk_filters = worker.job.weight + worker.job.weight.word(0), worker.own.chunk_filters
    with each_task(code, job_address, worker.job.tasks) as number:
        likely_next = (number + worker.job.slots.max(1)).min(worker.job.tasks - 1)
        task, upcoming = worker.locate(number), worker.locate(likely_next)
        worker.load_inputs(task)
        if side > 2:
            worker.mark_faint_windows(task)
        with code.loop(0, task.filters, chunk_filters) as first:
            return_if_stopped(code, job_address)
            filter = task.filter._replace(first=task.filter.first + first)
            chunk = task._replace(filter=filter, filters=(task.filters - first).min(chunk_filters))
            worker.load_operands(chunk)
            worker.multiply(chunk, upcoming, strips)
            worker.add_up(chunk, strips)
            worker.finish(chunk)
