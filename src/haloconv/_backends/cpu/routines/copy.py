"""The one routine that brings the caller's data into scratch: input, filter and operands, in any layout and dtype."""

import functools
from collections.abc import Callable

from llvmlite import ir

from haloconv._backends.cpu.records import FLOAT_BYTES
from haloconv._backends.cpu.routines.code import I32, Code, Int, vector
from haloconv._backends.cpu.routines.numerics import Floats, load, stored_type, widen
from haloconv._core.problem import ITEM_BYTES, DType

_ROWS_AHEAD = 4  # rows lie too far apart for the processor to foresee
_SQUARES_AHEAD = 2  # and so do the columns of a transposing copy
_GATHERED_LANES = 4  # more need as many registers for their addresses
_WIDEST_TRANSPOSE = 8  # a square of 16 fills the registers, and few blocks of channels have room for it


def copy(code: Code, dtype: DType) -> None:
    """routine(to, to_row_step, to_column_step, source, row_step, column_step, rows, columns)

    Copies a matrix, converting it to float32; source 0 stands for zeros. It touches no byte outside either matrix:
    where whole vectors do not fit, the last one overlaps the one before it.
    """
    to, to_row_step, to_column_step, source, row_step, column_step, rows, columns = code.arguments(8)
    item_bytes = ITEM_BYTES[dtype]
    widths = [width for width in (16, 8, 4) if width <= code.machine.lanes]

    # A filter's taps may run backwards.
    last_row = (row_step < 0).choose(rows - 1, 0)
    to, source = to + last_row * to_row_step, source.differs(0).choose(source + last_row * row_step, 0)
    to_row_step, row_step = ((row_step < 0).choose(-step, step) for step in (to_row_step, row_step))

    is_one_row = to_row_step.equals(columns * to_column_step) & row_step.equals(columns * column_step)
    rows, columns = is_one_row.choose(1, rows), is_one_row.choose(rows * columns, columns)

    def sweep(width: int, read: Callable[[Int, Int, int], Floats]) -> None:
        to_step = to_column_step if width == 1 else FLOAT_BYTES
        with code.loop(0, rows) as row:
            to_row, source_row, last = to + row * to_row_step, source + row * row_step, columns - width
            with code.loop(0, last, width) as column:
                if width > 1 and read is not zeros:
                    source_row.prefetch(row_step * _ROWS_AHEAD + column * column_step)
                to_row.store(read(source_row, column, width).value, column * to_step)
            to_row.store(read(source_row, last, width).value, last * to_step)

    def zeros(row: Int, column: Int, width: int) -> Floats:
        return Floats.zeros(code, width)

    def every(step: int, row: Int, column: Int, width: int) -> Floats:
        """The last load starts early, so as to end on the last element that is wanted."""
        starts = [min(i * width, (width - 1) * step + 1 - width) for i in range(step)]
        result = Floats.zeros(code, width).value
        for start in starts:
            part = load(row, dtype, width, (column * step + start) * item_bytes).value
            lanes = [width + i * step - start if 0 <= i * step - start < width else i for i in range(width)]
            result = code.shuffle(result, part, lanes)
        return Floats(code, result)

    def single(row: Int, column: Int, width: int) -> Floats:
        return load(row, dtype, 1, column * column_step)

    def gathering(width: int) -> None:
        """The inner loop takes the source's shorter step."""
        by_rows = row_step >= column_step.max(-column_step)
        vectors, item = columns.ceil_div(width), stored_type(dtype)
        ahead = by_rows.choose(row_step * _ROWS_AHEAD, column_step * width)
        with code.loops([by_rows.choose(rows, vectors), by_rows.choose(vectors, rows)]) as (outer, inner):
            row, column = by_rows.choose(outer, inner), (by_rows.choose(inner, outer) * width).min(columns - width)
            first, items = source + row * row_step + column * column_step, ir.Constant(vector(item, width), None)
            for lane in range(width):
                first.prefetch(ahead + column_step * lane)
                items = code.builder.insert_element(items, first.load(item, column_step * lane), I32(lane))
            (to + row * to_row_step).store(widen(code, items, dtype).value, column * FLOAT_BYTES)

    def transposing(width: int) -> None:
        with code.loop(0, columns, width) as next_column, code.loop(0, rows, width) as next_row:
            row, column = next_row.min(rows - width), next_column.min(columns - width)
            corner = source + row * item_bytes + column * column_step
            for i in range(width):
                corner.prefetch(column_step * (_SQUARES_AHEAD * width + i))
            square = code.transpose([load(corner, dtype, width, column_step * i).value for i in range(width)])
            for i, values in enumerate(square):
                (to + row * to_row_step + column * FLOAT_BYTES).store(values, to_row_step * i)

    def fits(width: int) -> Int:
        return to_column_step.equals(FLOAT_BYTES) & (columns >= width)

    with code.case(source.equals(0)):
        for width in widths:
            with code.case(fits(width)):
                sweep(width, zeros)
        sweep(1, zeros)
    for step in 1, 2, 4:
        for width in widths:
            with code.case(fits(width) & column_step.equals(step * item_bytes)):
                sweep(width, functools.partial(every, step))
    for width in (width for width in widths if width <= _WIDEST_TRANSPOSE):
        with code.case(fits(width) & row_step.equals(item_bytes) & (rows >= width)):
            transposing(width)
    with code.case(fits(_GATHERED_LANES)):
        gathering(_GATHERED_LANES)
    sweep(1, single)
