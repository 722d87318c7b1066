"""The Winograd family's entry, and its packing. `../winograd.py` has the picture."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from haloconv._backends.cpu.blocking import MicroKernel
from haloconv._backends.cpu.records import AXES, FLOAT_BYTES, WORD_BYTES, WinogradSchedule
from haloconv._backends.cpu.routines import transforms
from haloconv._backends.cpu.routines.code import I32, I64, Code, Int, Value, Variable, dot, vector
from haloconv._backends.cpu.routines.common import Filter, each_task, return_if_stopped
from haloconv._backends.cpu.routines.epilogue import Finish
from haloconv._backends.cpu.routines.numerics import Floats, broadcast, load
from haloconv._backends.cpu.routines.tiled import Task, Worker
from haloconv._backends.cpu.tiling import LINE_BYTES
from haloconv._backends.cpu.winograd import TAPS, planes_of
from haloconv._core.problem import ITEM_BYTES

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
    def __init__(self, code: Code, micro: MicroKernel, side: int, job_address: Int, in_place: bool = False) -> None:
        super().__init__(code, micro, job_address)
        self.side, self.planes = side, planes_of(side)
        self.own: WinogradSchedule[Int] = code.read(WinogradSchedule, self.job.schedule)
        self.inputs, self.products = self.halo + self.own.inputs_offset, self.halo + self.own.products_offset
        self.in_place, self.zeros, self.has_halo = in_place, self.halo + self.own.zeros_offset, Variable(code, I64(0))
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

    @contextmanager
    def each_patch(self, extent: Sequence[Int]) -> Iterator[tuple[Int, list[Int]]]:
        """Its number and its coordinates in the tile, for those that start within `extent`."""
        sides = [1] * (AXES - 2) + [self.side] * 2
        with self.code.loops(extent, sides) as at:
            number = self.code.integer(0)
            for index, size, side in zip(at, self.own.tile, sides, strict=True):
                number = number * (size // side) + index // side
            yield number, at

    def load_whole_halo(self, task: Task) -> None:
        channels, (planes, corner) = self.geometry.channels, self.input_of(task)
        self.load_halo(planes, task.filter.later[-1] * channels, channels, corner)

    def transform(self, pixels: Sequence[Int], to: Int) -> None:
        with self.code.loop(0, self.geometry.channels * FLOAT_BYTES, self.micro.lanes * FLOAT_BYTES) as channel:
            for i, value in enumerate(transforms.of_pixels(self.side, [self.vector(at, channel) for at in pixels])):
                (to + channel).store(value.value, self.own.input_plane_step * i)

    def load_inputs(self, task: Task) -> None:
        own, window = self.own, list(itertools.product(range(self.side + 2), repeat=2))
        self.load_whole_halo(task)
        with self.code.loops([own.patches, self.depth]) as (patch, plane):
            first = self.halo + own.halo_positions.word(own.patch_positions.word(patch))
            first += own.halo_terms.word(plane * TAPS)
            to = self.inputs + patch * own.input_row_step + plane * self.geometry.channels * FLOAT_BYTES
            self.transform([first + own.halo_row_step * y + own.halo_pixel_step * x for y, x in window], to)

    def read_inputs(self, task: Task) -> None:
        """With no halo. The padding's pixels are all one row of zeros."""
        geometry, (planes, corner), span = self.geometry, self.input_of(task), range(self.side + 2)
        *_, row_step, pixel_step = geometry.input_step

        def exists(axis: int, index: Int) -> Int:
            return (index >= 0) & (index < geometry.size[axis])

        with self.each_patch(self.own.tile) as (patch, at):
            *outer, top, left = place = list(map(operator.add, corner, map(operator.mul, at, geometry.stride)))
            first = planes + dot(place, geometry.input_step)
            rows = [functools.reduce(operator.and_, map(exists, range(AXES), outer), exists(-2, top + y)) for y in span]
            pixels = [
                (rows[y] & exists(-1, left + x)).choose(first + row_step * y + pixel_step * x, self.zeros)
                for y, x in itertools.product(span, span)
            ]
            self.transform(pixels, self.inputs + patch * self.own.input_row_step)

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

    def mend(self, chunk: Task, taps: Int, first: Int, column: Int, marks: Int) -> None:
        """Replaces those of a patch's sums that are marked, or not finite, with direct ones."""
        code, own, side = self.code, self.own, self.side
        if self.in_place:
            with code.when(Int(code, self.has_halo.get()).equals(0)):
                self.load_whole_halo(chunk)
                self.has_halo.set(I64(1))
        with code.loop(0, side) as row:
            positions = [first + own.tile[-1] * row + x for x in range(side)]
            for x, direct in enumerate(self.direct_sums(positions, taps + own.packed_plane_step * self.planes)):
                place = column + positions[x] * own.sums_row_step
                kept = (self.vector(place) * 0).where("uno", 0, direct, self.vector(place))
                is_faint = (marks >> row * side + x & 1).differs(0)
                place.store(code.builder.select(is_faint.value, direct.value, kept.value))

    def add_up(self, chunk: Task, strips: Int, finish: Finish | None) -> None:
        """To the sums, or with `finish` to the output. The transforms turn an infinity into NaN, and may overflow."""
        code, own, side, steps = self.code, self.own, self.side, self.geometry.output_step
        square, output = list(itertools.product(range(side), repeat=2)), self.output_of(chunk)
        with self.each_patch(chunk.extent) as (patch, at), code.loop(0, chunk.filters, self.micro.lanes) as filter:
            products = self.products + patch * own.sums_row_step + filter * FLOAT_BYTES
            planes = [self.vector(products, own.product_plane_step * i) for i in range(self.planes)]
            first, sums = own.patch_positions.word(patch), transforms.of_products(side, planes)
            column, results = self.sums + filter * FLOAT_BYTES, [Variable(code, each.value) for each in sums]
            places = [column + (first + own.tile[-1] * y + x) * own.sums_row_step for y, x in square]
            marks = (self.halo + own.marks_offset).word(patch) if side > 2 else code.integer(0)
            with code.when((sum(sums[1:], sums[0]) * 0).has_nan() | marks.differs(0)):
                for place, each in zip(places, sums, strict=True):
                    place.store(each.value)
                self.mend(chunk, self.in_strips(strips, chunk.group, chunk.filter.first + filter), first, column, marks)
                for place, result in zip(places, results, strict=True):
                    result.set(self.vector(place).value)
            for (y, x), place, result in zip(square, places, results, strict=True):
                if not finish:
                    place.store(result.get())
                    continue
                with code.when((at[-2] + y < chunk.extent[-2]) & (at[-1] + x < chunk.extent[-1])):
                    value = finish(
                        Floats(code, result.get()), True, self.operands + filter * FLOAT_BYTES, self.job, own
                    )
                    to = output + dot(at, steps) + filter * ITEM_BYTES[finish.dtype]
                    to.store(value, steps[-2] * y + steps[-1] * x)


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


def winograd(code: Code, micro: MicroKernel, side: int, in_place: bool, finish: Finish | None) -> None:
    """routine(job), as `tiled` is. With `in_place`, only direct sums need a halo; with `finish`, it has no epilogue."""
    (job_address,) = code.arguments(1)
    worker = _Worker(code, micro, side, job_address, in_place)
    worker.clear_scratch()
    if in_place:
        worker.own.copy_input.call(worker.zeros, 0, FLOAT_BYTES, 0, 0, 0, 1, worker.geometry.channels)
    strips, chunk_filters = worker.job.weight + worker.job.weight.word(0), worker.own.chunk_filters
    with each_task(code, job_address, worker.job.tasks) as number:
        likely_next = (number + worker.job.slots.max(1)).min(worker.job.tasks - 1)
        task, upcoming = worker.locate(number), worker.locate(likely_next)
        worker.has_halo.set(I64(0))
        (worker.read_inputs if in_place else worker.load_inputs)(task)
        if side > 2:
            worker.mark_faint_windows(task)
        with code.loop(0, task.filters, chunk_filters) as first:
            return_if_stopped(code, job_address)
            filter = task.filter._replace(first=task.filter.first + first)
            chunk = task._replace(filter=filter, filters=(task.filters - first).min(chunk_filters))
            worker.load_operands(chunk)
            worker.multiply(chunk, upcoming, strips)
            worker.add_up(chunk, strips, finish)
            worker.finish(chunk)
