"""From a task's sums to the output: gain, bias, residual, activation and the one rounding."""

from typing import NamedTuple

from haloconv._backends.cpu.records import AXES, FLOAT_BYTES, Geometry, Schedule
from haloconv._backends.cpu.routines.code import Code, Int, Value, dot, vector
from haloconv._backends.cpu.routines.common import read_job
from haloconv._backends.cpu.routines.numerics import (
    Floats,
    activate,
    broadcast,
    load,
    narrow,
    scaled_and_shifted,
    stored_type,
)
from haloconv._problem import ITEM_BYTES, DType


class _Dimension(NamedTuple):
    extent: Int
    sums_step: Int
    bias_step: Int
    residual_step: Int
    output_step: Int


def epilogue(
    code: Code, along_filters: bool, dtype: DType, has_residual: bool, activation: str | None, has_gain: bool
) -> None:
    """routine(job, sums, bias, residual, output, filters, *extent), with each array's address at the task's corner."""
    job_address, sums, bias, residual, output, filters, *extent = code.arguments(6 + AXES)
    job = read_job(job_address)
    geometry: Geometry[Int] = code.read(Geometry, job.geometry)
    schedule: Schedule[Int] = code.read(Schedule, job.schedule)
    lanes, item_bytes, item = code.machine.lanes, ITEM_BYTES[dtype], stored_type(dtype)

    one_float, no_step = code.integer(FLOAT_BYTES), code.integer(0)
    filter_bytes = one_float if along_filters else schedule.sums_row_step
    position_bytes = schedule.sums_row_step if along_filters else one_float
    channels = _Dimension(
        filters, filter_bytes, one_float, geometry.residual_channel_step, geometry.output_channel_step
    )
    sums_steps = [step * position_bytes for step in schedule.position_step]
    axes = list(map(_Dimension, extent, sums_steps, [no_step] * AXES, geometry.residual_step, geometry.output_step))
    *outer, row = [*axes, channels] if along_filters else [channels, *axes]

    # Whole vectors serve where the arrays are contiguous along a row. The last may overlap the one before it, unless
    # there is a residual: that may be the output itself, and then an element must not be done twice.
    contiguous = row.output_step.equals(item_bytes) & (row.extent >= lanes)
    if has_residual:
        whole = (contiguous & row.residual_step.equals(item_bytes)).choose(row.extent - row.extent % lanes, 0)
    else:
        whole = contiguous.choose(row.extent, 0)
    buffer = code.stack(vector(item, lanes))  # for the rest, which is gathered and scattered lane by lane
    buffer.store(narrow(Floats.zeros(code, lanes), dtype))

    extents, *steps = zip(*outer, strict=True)
    with code.loops(extents) as indices:
        sums_row, bias_row, residual_row, output_row = (
            corner + dot(indices, step) for corner, step in zip((sums, bias, residual, output), steps, strict=True)
        )

        def by_filter(values: Int, column: Int) -> Floats:
            return load(values, "float32", lanes, column * FLOAT_BYTES) if along_filters else broadcast(values, lanes)

        def results(column: Int, residuals: Int) -> Value:
            total = load(sums_row, "float32", lanes, column * FLOAT_BYTES)
            gain = by_filter(bias_row + schedule.gain_offset - schedule.bias_offset, column) if has_gain else None
            total = scaled_and_shifted(total, gain, by_filter(bias_row, column))
            if has_residual:
                total += load(residuals, dtype, lanes)
            return narrow(activate(total, activation, geometry.slope_bits), dtype)

        with code.loop(0, whole, lanes) as next_column:
            column = next_column.min(whole - lanes)
            output_row.store(results(column, residual_row + column * item_bytes), column * item_bytes)
        with code.loop(whole, row.extent, lanes) as column:
            count = (row.extent - column).min(lanes)
            if has_residual:
                with code.loop(0, count) as lane:
                    buffer.store(residual_row.load(item, (column + lane) * row.residual_step), lane * item_bytes)
            buffer.store(results(column, buffer))
            with code.loop(0, count) as lane:
                output_row.store(buffer.load(item, lane * item_bytes), (column + lane) * row.output_step)
