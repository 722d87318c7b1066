"""The main loop: a matrix product on a register tile. It knows nothing of layouts, dtypes, padding or filter sizes."""

from haloconv._backends.cpu.records import FLOAT_BYTES, Schedule
from haloconv._backends.cpu.routines.code import Code, Int, Variable
from haloconv._backends.cpu.routines.numerics import Floats, broadcast, load
from haloconv._backends.cpu.tiling import MicroKernel

_UNROLL = 4  # terms for each turn of the loop: its counting would otherwise take issue slots from the FMAs


def multiply(code: Code, micro: MicroKernel) -> None:
    """routine(schedule, halo, panel, sums, rows, columns, terms, block_index)

    Sums one block of terms from zero, then adds that to the earlier blocks' sums, which keeps rounding errors small.
    Rows and columns are rounded up to the register tile's rows and to whole vectors; scratch has room for that.
    """
    schedule_address, halo, panel, sums, rows, columns, terms, block_index = code.arguments(8)
    schedule: Schedule[Int] = code.read(Schedule, schedule_address)
    lanes, vector_bytes = micro.lanes, micro.lanes * FLOAT_BYTES

    def load_vectors(address: Int, vectors: int, offset: Int) -> list[Floats]:
        return [load(address, "float32", lanes, offset + v * vector_bytes) for v in range(vectors)]

    def register_tile(row: Int, column: Int, vectors: int) -> None:
        """Every row multiplies the same `shared` vectors by an operand of its own."""
        offsets = [schedule.row_offsets.word((row + m).min(rows - 1)) for m in range(micro.rows)]
        if micro.along_filters:
            shared_base = panel + column * schedule.block_terms * FLOAT_BYTES
            own_bases = [halo + offset + (column * FLOAT_BYTES if micro.depthwise else 0) for offset in offsets]
        else:
            shared_base = halo + column * FLOAT_BYTES + (row * schedule.halo_channel_step if micro.depthwise else 0)
            own_bases = [panel + offset for offset in offsets]
        totals = [[Variable(code, Floats.zeros(code, lanes).value) for _ in range(vectors)] for _ in offsets]

        def add_term(term: Int) -> None:
            in_halo = schedule.term_offsets.word(term)
            in_panel = term * FLOAT_BYTES * (micro.columns if micro.along_filters else 1)
            shared_offset, own_offset = (in_panel, in_halo) if micro.along_filters else (in_halo, in_panel)
            shared = load_vectors(shared_base, vectors, shared_offset)
            for own_base, row_totals in zip(own_bases, totals, strict=True):
                if micro.along_filters and micro.depthwise:
                    own = load_vectors(own_base, vectors, own_offset)
                else:
                    own = [broadcast(own_base, lanes, own_offset)] * vectors
                for total, left, right in zip(row_totals, own, shared, strict=True):
                    total.set(left.multiply_add(right, Floats(code, total.get())).value)

        unroll = _UNROLL if vectors == micro.vectors else 1
        whole_turns = terms - terms % unroll
        with code.loop(0, whole_turns, unroll) as term:
            for i in range(unroll):
                add_term(term + i)
        if unroll > 1:
            with code.loop(whole_turns, terms) as term:
                add_term(term)

        corner = sums + row * schedule.sums_row_step + column * FLOAT_BYTES
        cells = [
            (total, corner + schedule.sums_row_step * m, v * vector_bytes)
            for m, row_totals in enumerate(totals)
            for v, total in enumerate(row_totals)
        ]
        with code.when(block_index > 0):
            for total, address, offset in cells:
                total.set((Floats(code, total.get()) + load(address, "float32", lanes, offset)).value)
        for total, address, offset in cells:
            address.store(total.get(), offset)

    # A strip's shared vectors stay in L1 while all the rows pass over them.
    with code.loop(0, columns, micro.columns) as column:
        strip_vectors = (columns - column).ceil_div(lanes).min(micro.vectors)
        for vectors in range(1, micro.vectors + 1):
            with code.when(strip_vectors.equals(vectors)), code.loop(0, rows, micro.rows) as row:
                register_tile(row, column, vectors)
