"""The main loop: a matrix product on a register tile. It knows nothing of layouts, padding or filter sizes."""

import contextlib

from haloconv._backends.cpu.records import FLOAT_BYTES, Geometry, Schedule
from haloconv._backends.cpu.routines.code import Code, Int, Variable
from haloconv._backends.cpu.routines.epilogue import Finish
from haloconv._backends.cpu.routines.numerics import Floats, broadcast, load
from haloconv._backends.cpu.tiling import MicroKernel
from haloconv._problem import ITEM_BYTES

_UNROLL = 4  # terms for each turn of the loop: its counting would otherwise take issue slots from the FMAs


def multiply(code: Code, micro: MicroKernel, finish: Finish | None) -> None:
    """routine(geometry, schedule, halo, panel, sums, bias, output, rows, columns, terms, block_index)

    Sums one block of terms from zero, then adds that to the earlier blocks' sums, which keeps rounding errors small.
    Rows and columns are rounded up to the register tile's rows and to whole vectors; scratch has room for that.

    With `finish`, and an `output` that is not 0, results go there from the registers. Then the last vector of positions
    overlaps the one before it, rather than overhang.
    """
    geometry_address, schedule_address, halo, panel, sums, bias, output, *sizes = code.arguments(11)
    rows, columns, terms, block_index = sizes
    geometry: Geometry[Int] = code.read(Geometry, geometry_address)
    schedule: Schedule[Int] = code.read(Schedule, schedule_address)
    lanes = micro.lanes

    def register_tile(row: Int, column: Int, vectors: int) -> None:
        """Every row multiplies the same `shared` vectors by an operand of its own."""
        each_row = [(row + m).min(rows - 1) for m in range(micro.rows)]
        starts = [column + v * lanes for v in range(vectors)]
        if finish and not micro.along_filters:
            starts[-1] = starts[-1].min(columns - lanes)
        if micro.along_filters:
            shared_bases = [panel + (column * schedule.block_terms + v * lanes) * FLOAT_BYTES for v in range(vectors)]
            own_base = halo + (column * FLOAT_BYTES if micro.depthwise else 0)
        else:
            plane = halo + (row * schedule.halo_channel_step if micro.depthwise else 0)
            shared_bases, own_base = [plane + start * FLOAT_BYTES for start in starts], panel
        own_bases = [own_base + schedule.row_offsets.word(m) for m in each_row]
        totals = [[Variable(code, Floats.zeros(code, lanes).value) for _ in starts] for _ in each_row]

        def add_term(term: Int) -> None:
            in_halo = schedule.term_offsets.word(term)
            in_panel = term * FLOAT_BYTES * (micro.columns if micro.along_filters else 1)
            shared_offset, own_offset = (in_panel, in_halo) if micro.along_filters else (in_halo, in_panel)
            shared = [load(base, "float32", lanes, shared_offset) for base in shared_bases]
            for base, row_totals in zip(own_bases, totals, strict=True):
                if micro.along_filters and micro.depthwise:
                    own = [load(base + v * lanes * FLOAT_BYTES, "float32", lanes, own_offset) for v in range(vectors)]
                else:
                    own = [broadcast(base, lanes, own_offset)] * vectors
                for total, left, right in zip(row_totals, own, shared, strict=True):
                    total.set(left.multiply_add(right, Floats(code, total.get())).value)

        whole_turns = terms - terms % _UNROLL
        with code.loop(0, whole_turns, _UNROLL) as term:
            for i in range(_UNROLL):
                add_term(term + i)
        with code.loop(whole_turns, terms) as term:
            add_term(term)

        corner = sums + row * schedule.sums_row_step + column * FLOAT_BYTES
        cells = [
            (total, corner + schedule.sums_row_step * m, v * lanes * FLOAT_BYTES)
            for m, row_totals in enumerate(totals)
            for v, total in enumerate(row_totals)
        ]
        with code.when(block_index > 0):
            for total, address, offset in cells:
                total.set((Floats(code, total.get()) + load(address, "float32", lanes, offset)).value)
        with code.when(output.equals(0)) if finish else contextlib.nullcontext():
            for total, address, offset in cells:
                address.store(total.get(), offset)
        if finish:
            with code.when(output.differs(0)):
                for m, row_totals in zip(each_row, totals, strict=True):
                    to = output + schedule.output_offsets.word(m)
                    for start, total in zip(starts, row_totals, strict=True):
                        filter = bias + (start if micro.along_filters else m) * FLOAT_BYTES
                        results = finish(Floats(code, total.get()), micro.along_filters, filter, geometry, schedule)
                        to.store(results, start * ITEM_BYTES[finish.dtype])

    def strip_columns(column: Int) -> Int:
        """A strip of one vector would wait on its own sums, so the last two share evenly, unless a panel fixes them."""
        is_one_over = (columns - column).ceil_div(lanes).equals(micro.vectors + 1)
        return (
            is_one_over.choose(micro.vectors if micro.along_filters else micro.vectors // 2 + 1, micro.vectors) * lanes
        )

    # A strip's shared vectors stay in L1 while all the rows pass over them.
    with code.spans(columns, strip_columns) as (column, count):
        for vectors in range(1, micro.vectors + 1):
            with code.when(count.ceil_div(lanes).equals(vectors)), code.loop(0, rows, micro.rows) as row:
                register_tile(row, column, vectors)
