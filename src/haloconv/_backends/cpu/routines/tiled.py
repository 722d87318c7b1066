"""The tiled family's entry: takes tasks, and for each calls the copy, prologue, main loop and epilogue."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from haloconv._backends.cpu.blocking import MicroKernel
from haloconv._backends.cpu.records import AXES, FLOAT_BYTES, WORD_BYTES, Geometry, Schedule
from haloconv._backends.cpu.routines.code import I8, I64, Code, Int, Variable, dot, unravel
from haloconv._backends.cpu.routines.common import (
    Filter,
    each_task,
    read_job,
    return_if_stopped,
    source_index,
    take_slot,
)
from haloconv._backends.cpu.routines.steps import channel_operand
from haloconv._backends.cpu.tiling import LINE_BYTES, STACK_BYTES
from haloconv._core.problem import PADDING_MODES


def _product(factors: Sequence[Int]) -> Int:
    return functools.reduce(operator.mul, factors)


class Task(NamedTuple):
    filter_range: Int
    group: Int  # as the geometry counts them
    filter: Filter  # the first
    filters: Int
    position: list[Int]
    extent: list[Int]


class _Span(NamedTuple):
    """One dimension of a copy."""

    to_step: Int
    source_step: Int
    length: Int


class Worker:
    """Emits the steps of one thread's work."""

    def __init__(self, code: Code, micro: MicroKernel, job_address: Int) -> None:
        self.code, self.micro, self.job_address = code, micro, job_address
        self.job = read_job(job_address)
        self.geometry: Geometry[Int] = code.read(Geometry, self.job.geometry)
        self.schedule: Schedule[Int] = code.read(Schedule, self.job.schedule)
        in_workspace = self.job.workspace + take_slot(code, job_address) * self.schedule.scratch_bytes
        on_stack = code.stack(ir.ArrayType(I8, STACK_BYTES + LINE_BYTES))
        scratch = (self.schedule.scratch_bytes <= STACK_BYTES).choose(on_stack, in_workspace)
        self.halo = (scratch + (LINE_BYTES - 1)) & -LINE_BYTES
        self.panel = self.halo + self.schedule.panel_offset
        self.operands = self.halo + self.schedule.operands_offset
        self.sums = self.halo + self.schedule.sums_offset

    def clear_scratch(self) -> None:
        """Junk lanes are zeros: stale bytes could be subnormal, which slows some processors."""
        floats = self.schedule.sums_offset // FLOAT_BYTES
        self.schedule.copy_input.call(self.halo, 0, FLOAT_BYTES, 0, 0, 0, 1, floats)

    def load_halo_row(self, to: Int, at: list[Int], planes: Int, first_channel: Int, layers: _Span) -> None:
        """Copies one row of every channel, or of a whole stack, from the padded coordinates `at` on."""
        geometry, schedule = self.geometry, self.schedule
        sources, insides = zip(*(source_index(geometry, axis, at[axis]) for axis in range(AXES - 1)), strict=True)
        row = planes + dot(sources, geometry.input_step[:-1])
        row_exists: Int = functools.reduce(operator.and_, insides)
        width, stride, step = geometry.size[-1], schedule.halo_stride, geometry.input_step[-1]

        def length_at(pixel: Int) -> Int:
            """A row is padding, image, padding. Padding that is not zeros goes a pixel at a time."""
            index = at[-1] + pixel * stride
            to_next_edge = (index < 0).choose(-index, width - index).ceil_div(stride)
            length = (index < width).choose(to_next_edge, schedule.halo_width)
            is_mapped = geometry.mode[-1].differs(PADDING_MODES.index("zeros")) & ((index < 0) | (index >= width))
            return row_exists.choose(is_mapped.choose(1, length), schedule.halo_width)

        with self.code.spans(schedule.halo_width, length_at) as (pixel, pixels):
            start, index = to + pixel * schedule.halo_pixel_step, at[-1] + pixel * stride
            exists = row_exists & source_index(geometry, AXES - 1, index)[1]
            # With upsampling, the even pixels are evenly spaced in memory, and so are the odd ones: a copy for each.
            halving = geometry.upsample_log2[-1]
            copies = (exists | schedule.keeps_zeros.equals(0)).choose(pixels.min(halving + 1), 0)
            with self.code.loop(0, copies) as parity:
                source = row + source_index(geometry, AXES - 1, index + parity * stride)[0] * step
                count = (pixels - parity + halving) >> halving
                pixel_span = _Span(schedule.halo_pixel_step * (halving + 1), step * stride, count)
                is_planar = schedule.halo_pixel_step.equals(FLOAT_BYTES)
                to_steps, source_steps, shape = (
                    (is_planar.choose(a, b), is_planar.choose(b, a)) for a, b in zip(layers, pixel_span, strict=True)
                )
                first = start + parity * schedule.halo_pixel_step
                schedule.copy_input.call(first, *to_steps, exists.choose(source, 0), *source_steps, *shape)
            with self.code.when(exists & schedule.prologue.differs(0)):
                schedule.prologue.call(self.job_address, start, pixels, sources[0], first_channel, layers.length)

    def load_halo(self, planes: Int, first_channel: Int, channels: Int, corner: list[Int]) -> None:
        geometry, schedule = self.geometry, self.schedule
        stacks = schedule.stack_size.differs(0)
        left = dot(schedule.stacked, geometry.size) - dot(schedule.stacked, corner)
        stack = schedule.stack_step, dot(schedule.stacked, geometry.input_step), left.min(schedule.stack_size)
        by_channel = schedule.halo_channel_step, geometry.input_channel_step, channels
        layers = _Span(*map(stacks.choose, stack, by_channel))
        with self.code.loops([stacks.choose(channels, 1), schedule.halo_row_count]) as (channel, row):
            entry = schedule.halo_rows + row * ((1 + AXES) * WORD_BYTES)
            at = [corner[i] + entry.word(1 + i) for i in range(AXES)]
            to = self.halo + entry.word(0) + channel * schedule.halo_channel_step
            self.load_halo_row(to, at, planes + channel * geometry.input_channel_step, first_channel, layers)

    def mask_taps(self, corner: list[Int], extent: list[Int]) -> None:
        """For each position, a word with a bit for each tap that lies within the image."""
        code, geometry = self.code, self.geometry
        masks = self.halo + self.micro.masks_offset

        def along(axis: int, outer_mask: Int, address: Int) -> None:
            """Bits that lie `apart` are neighbours on this axis; `outer_mask` has those of the axis's first tap."""
            apart = _product([code.integer(1), *geometry.taps[axis + 1 :]])
            taps, dilation, size = geometry.taps[axis], geometry.dilation[axis], geometry.size[axis]

            def mask_from(first: Int, inside: Callable[[Int], Int]) -> Int:
                mask = Variable(code, I64(0))
                with code.loop(0, taps) as tap:
                    bits = inside(first + tap * dilation).choose(outer_mask << tap * apart, 0)
                    mask.set((Int(code, mask.get()) | bits).value)
                return Int(code, mask.get())

            whole = mask_from(code.integer(0), lambda index: index >= 0)
            with code.loop(0, extent[axis]) as position:
                first, mask = corner[axis] + position * geometry.stride[axis], Variable(code, whole.value)
                with code.when((first < 0) | (first + (taps - 1) * dilation >= size)):
                    mask.set(mask_from(first, lambda index: (index >= 0) & (index < size)).value)
                to = address + position * self.schedule.position_step[axis] * WORD_BYTES
                if axis < AXES - 1:
                    along(axis + 1, Int(code, mask.get()), to)
                else:
                    to.store(mask.get())

        along(0, code.integer(1), masks)

    def load_panel(self, panel: Int, weights: Int, filters: Int, channels: Int, taps: list[Int]) -> None:
        """Each copy brings a piece of one run of terms."""
        code, geometry, schedule = self.code, self.geometry, self.schedule
        sizes, steps = [channels, *taps], (geometry.weight_channel_step, *geometry.weight_step)
        in_run = [(schedule.run_axes >> axis & 1).differs(0) for axis in range(len(sizes))]
        length = _product([inside.choose(size, 1) for inside, size in zip(in_run, sizes, strict=True)])
        others = [inside.choose(1, size) for inside, size in zip(in_run, sizes, strict=True)]
        terms_apart, step = schedule.run_terms_apart, schedule.run_step
        filter_step, filter_bytes = geometry.weight_filter_step, schedule.block_terms * FLOAT_BYTES
        at_a_time = self.micro.columns if self.micro.along_filters else filters
        with code.loops([filters, length], [at_a_time, schedule.run_piece]) as (first, start), code.loops(others) as at:
            source = weights + first * filter_step + start * step + dot(at, steps)
            count, term = (length - start).min(schedule.run_piece), code.integer(0)
            for index, size in zip(at, sizes, strict=True):
                term = term * size + index
            term += start * terms_apart
            if self.micro.along_filters:
                term_bytes = self.micro.columns * FLOAT_BYTES
                to = (panel + first * filter_bytes + term * term_bytes, terms_apart * term_bytes, FLOAT_BYTES)
                schedule.copy_weight.call(*to, source, step, filter_step, count, (filters - first).min(at_a_time))
            else:
                to_rows = (panel + term * FLOAT_BYTES, filter_bytes, terms_apart * FLOAT_BYTES)
                schedule.copy_weight.call(*to_rows, source, filter_step, step, filters, count)

    def fetch_line(self, task: Task, line: list[Int]) -> None:
        """Asks for a depthwise task's input and output at one line of its tile, but for the input's border."""
        geometry = self.geometry
        at = [*map(operator.add, task.position[:-1], line), task.position[-1]]
        pixel = [(at[i] * geometry.stride[i]) >> geometry.upsample_log2[i] for i in range(AXES)]
        input = self.job.input + task.filter.first * geometry.input_channel_step + dot(pixel, geometry.input_step)
        output = self.output_of(task) + dot(line, geometry.output_step[:-1])
        for start, channel_step, pixel_step in (
            (input, geometry.input_channel_step, geometry.input_step[-1]),
            (output, geometry.output_channel_step, geometry.output_step[-1]),
        ):
            by_pixels, spans = pixel_step > channel_step, [(pixel_step, task.extent[-1]), (channel_step, task.filters)]
            (run_step, runs), (step, count) = (map(by_pixels.choose, *pair) for pair in (spans, spans[::-1]))
            with self.code.loops([runs, step.min(LINE_BYTES) * count], [1, LINE_BYTES]) as (run, offset):
                start.prefetch(run * run_step + offset, level=2)

    def reduce(self, task: Task, needs_panels: Int, upcoming: Task) -> None:
        """Fills the sums block by block, or with the last block the output. `upcoming` is the likely next task."""
        code, geometry, schedule = self.code, self.geometry, self.schedule
        (_, _, filter, filters, position, extent), output = task, self.output_of(task)
        by_lines = schedule.by_lines.differs(0)
        positions = by_lines.choose(extent[-1], dot([size - 1 for size in extent], schedule.position_step) + 1)
        shape = (positions, filters) if self.micro.along_filters else (filters, positions)
        sizes, block = (geometry.channels, *geometry.taps), (schedule.block_channels, *schedule.block_taps)
        in_place = schedule.filter_in_place.differs(0)
        group, first_weight = filter.later[-1], filter.offset(geometry.weight_filter_step, geometry.weight_folds)
        blocks_done = Variable(code, I64(0))
        with code.loops(sizes, block) as first:
            return_if_stopped(code, self.job_address)
            channel, *tap = first
            channels, *taps = ((size - start).min(most) for size, start, most in zip(sizes, first, block, strict=True))
            inputs = (
                (filter.first, filters) if self.micro.depthwise else (group * geometry.channels + channel, channels)
            )
            corner = [
                position[i] * geometry.stride[i] + tap[i] * geometry.dilation[i] - geometry.pad_before[i]
                for i in range(AXES)
            ]
            planes = self.job.input + inputs[0] * geometry.input_channel_step + group * geometry.input_gap
            with code.when(schedule.input_in_place.equals(0)):
                self.load_halo(planes, *inputs, corner)
            if self.micro.reads_pixels:
                with code.when(schedule.masks_taps.differs(0)):
                    self.mask_taps(corner, extent)
            in_input = planes + dot(corner, geometry.input_step)
            weights = self.job.weight + first_weight + dot(first, (geometry.weight_channel_step, *geometry.weight_step))
            block_index = Int(code, blocks_done.get())
            own_panel = self.panel + block_index * schedule.panel_step
            with code.when(schedule.filter_in_place.equals(0) & needs_panels):
                self.load_panel(own_panel, weights, filters, channels, taps)
            is_last = functools.reduce(operator.and_, map(operator.ge, map(operator.add, first, block), sizes))
            halo, panel = (
                schedule.input_in_place.differs(0).choose(in_input, self.halo),
                in_place.choose(weights, own_panel),
            )
            position_bytes = schedule.sums_row_step if self.micro.slides else FLOAT_BYTES
            with code.loops([by_lines.choose(size, 1) for size in extent[:-1]]) as line:
                if self.micro.slides:
                    with code.when(schedule.fetches_ahead.differs(0) & block_index.equals(0)):
                        self.fetch_line(upcoming, line)
                schedule.multiply.call(
                    *(self.job_address, halo + dot(line, schedule.line_step[:-1]), panel),
                    *(self.sums + dot(line, schedule.position_step[:-1]) * position_bytes, self.operands),
                    is_last.choose(output + dot(line, geometry.output_step[:-1]), 0),
                    *(*shape, channels * _product(taps) * geometry.multiplies, block_index),
                )
            blocks_done.set((block_index + 1).value)

    def load_operands(self, task: Task) -> None:
        """The epilogue's, for the task's filters."""
        with self.code.loop(0, self.geometry.operands) as i:
            address, _, step, *folds = channel_operand(self.job.epilogue, i)
            to, copy = self.operands + i * self.schedule.operand_step, self.schedule.copy_operands.word(i)
            copy.call(to, 0, FLOAT_BYTES, address + task.filter.offset(step, folds), 0, step, 1, task.filters)

    def locate(self, task: Int) -> Task:
        geometry, schedule = self.geometry, self.schedule
        first_tile = task // (schedule.band * schedule.filter_ranges) * schedule.band
        in_band, band = task - first_tile * schedule.filter_ranges, schedule.band.min(schedule.tiles - first_tile)
        filter_range = in_band // band
        ranges_in_group = schedule.filters.ceil_div(schedule.tile_filters)
        group, in_group = filter_range // ranges_in_group, filter_range % ranges_in_group * schedule.tile_filters
        filter, filters = Filter.of(geometry, group, in_group), (schedule.filters - in_group).min(schedule.tile_filters)

        tile = unravel(first_tile + in_band % band, list(map(Int.ceil_div, geometry.out_size, schedule.tile)))
        position = [
            (tile[i] * schedule.tile[i]).min(geometry.out_size[i] - schedule.least_extent[i]) for i in range(AXES)
        ]
        extent = [(geometry.out_size[i] - position[i]).min(schedule.tile[i]) for i in range(AXES)]
        return Task(filter_range, group, filter, filters, position, extent)

    def output_of(self, task: Task) -> Int:
        geometry = self.geometry
        first = task.filter.offset(geometry.output_channel_step, geometry.output_folds)
        return self.job.output + geometry.output_start + first + dot(task.position, geometry.output_step)

    def finish(self, task: Task) -> None:
        """From the sums to the output, unless the main loop has written that."""
        geometry, schedule, filters, extent = self.geometry, self.schedule, task.filters, task.extent
        residual = self.job.residual + task.filter.offset(geometry.residual_channel_step, geometry.residual_folds)
        residual, output = residual + dot(task.position, geometry.residual_step), self.output_of(task)
        transposes = schedule.copy_sums.differs(0)
        sums = transposes.choose(self.halo + schedule.transposed_offset, self.sums)
        with self.code.when(transposes):
            positions = dot([size - 1 for size in extent], schedule.position_step) + 1
            to = (sums, schedule.epilogue_row_step, FLOAT_BYTES)
            schedule.copy_sums.call(*to, self.sums, FLOAT_BYTES, schedule.sums_row_step, filters, positions)
        with self.code.when(schedule.epilogue.differs(0)):
            schedule.epilogue.call(self.job_address, sums, self.operands, residual, output, filters, *extent)


def tiled(code: Code, micro: MicroKernel) -> None:
    """routine(job). Each thread that calls it takes the next free slot of the workspace."""
    (job_address,) = code.arguments(1)
    worker = Worker(code, micro, job_address)
    worker.clear_scratch()
    last_range, drops_panels = Variable(code, I64(-1)), worker.schedule.panel_step.equals(0)
    with each_task(code, job_address, worker.job.tasks) as number:
        task = worker.locate(number)
        upcoming = worker.locate((number + worker.job.slots.max(1)).min(worker.job.tasks - 1))
        worker.load_operands(task)
        worker.reduce(task, drops_panels | task.filter_range.differs(Int(code, last_range.get())), upcoming)
        last_range.set(task.filter_range.value)
        worker.finish(task)
