"""The main loop: a matrix product on a register tile. It knows nothing of layouts or filter sizes."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from haloconv._backends.cpu.blocking import MicroKernel
from haloconv._backends.cpu.records import FLOAT_BYTES, WORD_BYTES, Geometry, Schedule
from haloconv._backends.cpu.routines.code import I64, Code, Int, Value, Variable
from haloconv._backends.cpu.routines.common import read_job
from haloconv._backends.cpu.routines.epilogue import Finish
from haloconv._backends.cpu.routines.numerics import Floats, broadcast, load
from haloconv._backends.cpu.tiling import LINE_BYTES
from haloconv._core.problem import ITEM_BYTES

_UNROLL = 4  # terms for each turn of the loop: its counting would otherwise take issue slots from the FMAs
_SQUARE = 4  # of a transposing store; shuffles within 128 bits are cheap everywhere


class _Rows(NamedTuple):
    """A register tile's rows. Those from `end` on repeat the one before."""

    first: Int
    size: int
    end: Int

    def number(self, row: Int | int) -> Int:
        return (self.first + row).min(self.end - 1)

    def part_of(self, table: Int) -> Int:
        """The address of their words, of a table with one for each row. Only a last tile pays for the repeating."""
        code = table.code
        part = Variable(code, (table + self.first * WORD_BYTES).value)
        with code.when(self.first + self.size > self.end):
            repeated = code.stack(ir.ArrayType(I64, self.size))
            with code.loop(0, self.size) as row:
                repeated.store(table.word(self.number(row)).value, row * WORD_BYTES)
            part.set(repeated.value)
        return Int(code, part.get())


class _Products:
    """Emits a register tile's sums. Every row multiplies the same shared vectors by an operand of its own."""

    def __init__(
        self, micro: MicroKernel, schedule: Schedule[Int], halo: Int, panel: Int, rows: _Rows, starts: list[Int]
    ) -> None:
        self.code, self.micro, self.schedule, self.rows = halo.code, micro, schedule, rows
        self.offsets = [v * micro.lanes * FLOAT_BYTES for v in range(len(starts))]
        if micro.along_filters:
            strip = panel + starts[0] * schedule.block_terms * FLOAT_BYTES
            self.shared_bases = [strip + offset for offset in self.offsets]
            own_base = halo + (starts[0] * FLOAT_BYTES if micro.depthwise else 0)
        else:
            plane = halo + (rows.first * schedule.halo_channel_step if micro.depthwise else 0)
            self.shared_bases, own_base = [plane + start * FLOAT_BYTES for start in starts], panel
        row_offsets = rows.part_of(schedule.row_offsets)
        self.own_bases = [own_base + row_offsets.word(m) for m in range(rows.size)]
        self.zeros = panel - schedule.panel_offset  # the start of scratch
        zero = Floats.zeros(self.code, micro.lanes).value
        self.totals = [[Variable(self.code, zero) for _ in starts] for _ in range(rows.size)]

    def _own_vectors(self, pixel: Int, channel: int) -> list[Floats]:
        """Each lane takes that channel of its group."""
        lanes, size = self.micro.lanes, self.micro.group_size
        vectors = [load(pixel, "float32", lanes, offset).value for offset in self.offsets]
        sources = [lane - lane % size + channel for lane in range(lanes)]
        return [Floats(self.code, self.code.shuffle(vector, vector, sources)) for vector in vectors]

    def _add_term(self, term: Int, first_term: Int, channel: int, masks: list[Int] | None = None) -> None:
        micro = self.micro
        in_halo = self.schedule.term_offsets.word(term)
        in_panel = (first_term + term) * FLOAT_BYTES * (micro.columns if micro.along_filters else 1)
        shared_offset, own_offset = (in_panel, in_halo) if micro.along_filters else (in_halo, in_panel)
        shared = [load(base, "float32", micro.lanes, shared_offset) for base in self.shared_bases]
        for m, (base, row_totals) in enumerate(zip(self.own_bases, self.totals, strict=True)):
            if masks:
                is_inside = (masks[m] >> term & 1).differs(0)
                own = self._own_vectors(is_inside.choose(base + own_offset, self.zeros), channel)
            elif micro.reads_pixels:
                own = self._own_vectors(base + own_offset, channel)
            else:
                own = [broadcast(base, micro.lanes, own_offset)] * len(shared)
            for total, left, right in zip(row_totals, own, shared, strict=True):
                total.set(left.multiply_add(right, Floats(self.code, total.get())).value)

    def slide(self, terms: Int) -> None:
        """Takes a line of taps at a time. Each tap loads one pixel, in place of the one that no row needs again.

            tap 0:  rows 0 1 2 read registers a b c
            tap 1:                            b c a     after a load of a
            tap 2:                            c a b     after a load of b

        So the loop is unrolled once for each row, and leaves after any tap. Each sum has its terms in `add`'s order.
        """
        code, schedule, size, lanes = self.code, self.schedule, self.rows.size, self.micro.lanes
        taps, term_bytes = schedule.block_taps[-1].min(terms), self.micro.columns * FLOAT_BYTES
        window = [[Variable(code, Floats.zeros(code, lanes).value) for _ in self.offsets] for _ in range(size)]
        next_pixel = Variable(code, I64(0))

        def load_pixel(registers: list[Variable]) -> None:
            pixel = Int(code, next_pixel.get())
            for register, offset in zip(registers, self.offsets, strict=True):
                register.set(load(pixel, "float32", lanes, offset).value)
            next_pixel.set((pixel + schedule.halo_pixel_step).value)

        def add_tap(term: Int, turned: list[list[Variable]]) -> None:
            shared = [load(base, "float32", lanes, term * term_bytes) for base in self.shared_bases]
            load_pixel(turned[-1])
            for row_totals, registers in zip(self.totals, turned, strict=True):
                for total, pixel, weights in zip(row_totals, registers, shared, strict=True):
                    total.set(Floats(code, pixel.get()).multiply_add(weights, Floats(code, total.get())).value)

        with code.loop(0, terms, taps) as first_term, code.section() as leave_if:
            next_pixel.set((self.own_bases[0] + schedule.term_offsets.word(first_term)).value)
            for registers in window[:-1]:
                load_pixel(registers)
            with code.loop(0, taps, size) as tap:
                for i in range(size):
                    add_tap(first_term + tap + i, window[i:] + window[:i])
                    leave_if(taps - tap <= i + 1)

    def add(self, terms: Int, masks_taps: bool, ahead: Int | None) -> None:
        """Small groups go through their taps once for each channel. A quarter of a panel is fetched from `ahead`."""
        code, size = self.code, self.micro.group_size
        unmasked = count = terms // size
        if masks_taps:
            masks = list(map(self.rows.part_of(self.zeros + self.micro.masks_offset).word, range(self.rows.size)))
            is_inside = ((functools.reduce(operator.and_, masks) + 1) >> count).differs(0)
            unmasked = is_inside.choose(count, 0)
        unrolled = unmasked - unmasked % _UNROLL if size == 1 else 0
        for channel in range(size):
            if masks_taps:
                with code.loop(unmasked, count) as term:
                    self._add_term(term, count * channel, channel, masks)
            if size == 1:
                with code.loop(0, unrolled, _UNROLL) as term:
                    if ahead is not None:
                        for line in range(0, _UNROLL * self.micro.columns, LINE_BYTES):
                            ahead.prefetch(term * self.micro.columns + line)
                    for i in range(_UNROLL):
                        self._add_term(term + i, count * channel, channel)
            with code.loop(unrolled, unmasked) as term:
                self._add_term(term, count * channel, channel)


def _store_transposed(to: Int, filter_step: Int, item_bytes: int, positions: list[Value]) -> None:
    """Each position has a vector of filters. The last square overlaps the one before it, rather than overhang."""
    code, lanes = to.code, positions[0].type.count
    starts = [min(start, len(positions) - _SQUARE) for start in range(0, len(positions), _SQUARE)]
    squares = [code.transpose(positions[start : start + _SQUARE]) for start in starts]
    for filter in range(lanes):
        first_lane = filter - filter % _SQUARE
        for start, square in zip(starts, squares, strict=True):
            pieces = square[filter % _SQUARE]
            piece = code.shuffle(pieces, pieces, range(first_lane, first_lane + _SQUARE))
            (to + filter_step * filter).store(piece, start * item_bytes)


def multiply(
    code: Code,
    micro: MicroKernel,
    finish: Finish | None,
    masks_taps: bool,
    streams: bool = False,
    transposes: bool = False,
) -> None:
    """routine(job, halo, panel, sums, operands, output, rows, columns, terms, block_index)

    Sums one block of terms from zero, then adds that to the earlier blocks' sums, which keeps rounding errors small.
    Rows and columns are rounded up to the register tile's rows and to whole vectors; scratch has room for that.

    With `finish`, and an `output` that is not 0, results go there from the registers. Then the last vector of positions
    overlaps the one before it, rather than overhang. With `masks_taps`, a row reads zeros for the terms whose bits
    its mask lacks. With `streams`, a later call's panel follows this one in memory, and is fetched meanwhile. With
    `transposes`, the output has a register tile's rows side by side, and not its lanes.
    """
    job_address, halo, panel, sums, operands, output, *sizes = code.arguments(10)
    rows, columns, terms, block_index = sizes
    job = read_job(job_address)
    schedule: Schedule[Int] = code.read(Schedule, job.schedule)
    lanes, filter_step = micro.lanes, code.read(Geometry, job.geometry).output_channel_step

    def store(finish: Finish, products: _Products, output_offsets: Int, starts: list[Int]) -> None:
        item_bytes = ITEM_BYTES[finish.dtype]

        def results(m: int, v: int) -> Value:
            filter = operands + (starts[v] if micro.along_filters else products.rows.number(m)) * FLOAT_BYTES
            return finish(Floats(code, products.totals[m][v].get()), micro.along_filters, filter, job, schedule)

        if transposes:
            for v, start in enumerate(starts):
                to = output + output_offsets.word(0) + start * filter_step
                _store_transposed(to, filter_step, item_bytes, [results(m, v) for m in range(micro.rows)])
            return
        with code.section() as leave_if:
            for m in range(micro.rows):
                if micro.slides:  # its rows from the end on are junk, and no repeats
                    leave_if(products.rows.first + m >= rows)
                to = output + output_offsets.word(m)
                for v, start in enumerate(starts):
                    to.store(results(m, v), start * item_bytes)

    def register_tile(row: Int, column: Int, vectors: int) -> None:
        each_row = _Rows(row, micro.rows, rows)
        output_offsets = each_row.part_of(schedule.output_offsets)
        starts = [column + v * lanes for v in range(vectors)]
        if finish and not micro.along_filters:
            starts[-1] = starts[-1].min(columns - lanes)
        products = _Products(micro, schedule, halo, panel, each_row, starts)

        def cells() -> Iterator[tuple[Variable, Int, int]]:
            """Each branch works out the addresses anew, so that a layer of one block never does."""
            corner = sums + row * schedule.sums_row_step + column * FLOAT_BYTES
            for m, row_totals in enumerate(products.totals):
                for v, total in enumerate(row_totals):
                    yield total, corner + schedule.sums_row_step * m, v * lanes * FLOAT_BYTES

        if not micro.depthwise:  # what the tile ends with arrives while it multiplies
            with code.when(block_index > 0):
                for _, address, offset in cells():
                    address.prefetch(offset)
            if finish:
                with code.when(output.differs(0)):
                    for m, start in itertools.product(range(micro.rows), starts):
                        output.prefetch(output_offsets.word(m) + start * ITEM_BYTES[finish.dtype])

        ahead = panel + terms * (micro.columns * FLOAT_BYTES) + row // micro.rows * terms * micro.columns
        if micro.slides:
            products.slide(terms)
        else:
            products.add(terms, masks_taps, ahead if streams else None)

        with code.when(block_index > 0):
            for total, address, offset in cells():
                total.set((Floats(code, total.get()) + load(address, "float32", lanes, offset)).value)
        with code.when(output.equals(0)) if finish else contextlib.nullcontext():
            for total, address, offset in cells():
                address.store(total.get(), offset)
        if finish:
            with code.when(output.differs(0)):
                store(finish, products, output_offsets, starts)

    def strip_columns(column: Int) -> Int:
        """A narrow strip would wait on its own sums, so the last two share evenly, unless a panel fixes them."""
        if micro.along_filters:
            return code.integer(micro.columns)
        left = (columns - column).ceil_div(lanes)
        return ((left > micro.vectors) & (left < 2 * micro.vectors)).choose(left.ceil_div(2), micro.vectors) * lanes

    def each_strip(first_row: Int | int, end_row: Int) -> None:
        with code.spans(columns, strip_columns) as (column, count):
            for vectors in range(1, micro.vectors + 1):
                with code.when(count.ceil_div(lanes).equals(vectors)), code.loop(first_row, end_row, micro.rows) as row:
                    register_tile(row, column, vectors)

    if micro.depthwise:  # rows share little, so the input is read in the order of memory
        with code.loop(0, rows, micro.rows) as row:
            each_strip(row, row + 1)
    else:  # a strip's shared vectors stay in the cache while all the rows pass over them
        each_strip(0, rows)
