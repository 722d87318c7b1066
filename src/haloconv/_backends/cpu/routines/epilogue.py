"""From a task's sums to the output: the epilogue's steps, and the one rounding."""

import functools
import operator
from typing import NamedTuple

from haloconv._backends.cpu.records import AXES, FLOAT_BYTES, Geometry, Job, Schedule
from haloconv._backends.cpu.routines.code import I32, Code, Int, Value, dot, vector
from haloconv._backends.cpu.routines.common import read_job
from haloconv._backends.cpu.routines.numerics import Floats, broadcast, load, narrow, stored_type
from haloconv._backends.cpu.routines.steps import Steps
from haloconv._core.problem import ITEM_BYTES, DType

_FILTERS_AHEAD = 2  # their rows lie too far apart for the processor to foresee


class _Dimension(NamedTuple):
    extent: Int
    sums_step: Int
    operands_step: Int
    residual_step: Int
    output_step: Int


def _joined(axes: list[_Dimension]) -> list[_Dimension]:
    """The last takes in each other one that continues it in all arrays, or that has its sums side by side."""
    *outer, row = axes
    for i, axis in reversed(list(enumerate(outer))):
        continues = functools.reduce(
            operator.and_, (a.equals(b * row.extent) for a, b in zip(axis[1:], row[1:], strict=True))
        )
        replaces = row.extent.equals(1) & axis.sums_step.equals(FLOAT_BYTES)
        rows = (continues | replaces).choose(axis.extent, 1)
        outer[i] = axis._replace(extent=axis.extent // rows)
        row = _Dimension(row.extent * rows, *map(replaces.choose, axis[1:], row[1:]))
    return [*outer, row]


class Finish(NamedTuple):
    """What becomes of a vector of sums."""

    dtype: DType
    steps: Steps

    def __call__(
        self,
        sums: Floats,
        along_filters: bool,
        operands: Int,
        job: Job[Int],
        schedule: Schedule[Int],
        residual: Floats | None = None,
    ) -> Value:
        """`operands` is the address in scratch of the first lane's first."""
        places = [operands + schedule.operand_step * i for i in range(len(self.steps.dtypes))]
        values = [load(at, "float32", sums.lanes) if along_filters else broadcast(at, sums.lanes) for at in places]
        return narrow(self.steps.apply(sums, job.epilogue, values, residual), self.dtype)


def epilogue(code: Code, along_filters: bool, finish: Finish) -> None:
    """routine(job, sums, operands, residual, output, filters, *extent), with each address at the task's corner."""
    job_address, sums, operands, residual, output, filters, *extent = code.arguments(6 + AXES)
    job = read_job(job_address)
    geometry: Geometry[Int] = code.read(Geometry, job.geometry)
    schedule: Schedule[Int] = code.read(Schedule, job.schedule)
    dtype, item_bytes, item = finish.dtype, ITEM_BYTES[finish.dtype], stored_type(finish.dtype)

    has_residual = finish.steps.reads_residual
    one_float, no_step = code.integer(FLOAT_BYTES), code.integer(0)
    filter_bytes = one_float if along_filters else schedule.epilogue_row_step
    position_bytes = schedule.epilogue_row_step if along_filters else one_float
    channels = _Dimension(
        filters, filter_bytes, one_float, geometry.residual_channel_step, geometry.output_channel_step
    )
    sums_steps = [step * position_bytes for step in schedule.position_step]
    axes = list(map(_Dimension, extent, sums_steps, [no_step] * AXES, geometry.residual_step, geometry.output_step))
    *outer, row = [*axes, channels] if along_filters else [channels, *_joined(axes)]
    contiguous = row.output_step.equals(item_bytes)

    def store_rows(lanes: int) -> None:
        # Whole vectors serve where the arrays are contiguous along a row. The last may overlap the one before it,
        # unless there is a residual: that may be the output itself, and then an element must not be done twice.
        if has_residual:
            whole = (contiguous & row.residual_step.equals(item_bytes)).choose(row.extent - row.extent % lanes, 0)
        else:
            whole = (contiguous & (row.extent >= lanes)).choose(row.extent, 0)
        scattered = whole if has_residual else whole.max(row.extent - row.extent % lanes)
        buffer = code.stack(vector(item, lanes))  # for the rest, which is gathered and scattered lane by lane
        buffer.store(narrow(Floats.zeros(code, lanes), dtype))

        extents, *steps = zip(*outer, strict=True)
        with code.loops(extents) as indices:
            sums_row, operands_row, residual_row, output_row = (
                corner + dot(indices, step)
                for corner, step in zip((sums, operands, residual, output), steps, strict=True)
            )

            def results(column: Int, residuals: Int) -> Value:
                total = load(sums_row, "float32", lanes, column * FLOAT_BYTES)
                added = load(residuals, dtype, lanes) if has_residual else None
                first = operands_row + column * FLOAT_BYTES if along_filters else operands_row
                return finish(total, along_filters, first, job, schedule, added)

            with code.loop(0, whole, lanes) as next_column:
                column = next_column.min(whole - lanes)
                output_row.store(results(column, residual_row + column * item_bytes), column * item_bytes)
            with code.loop(whole, scattered, lanes) as column:
                first, values = output_row + column * row.output_step, results(column, buffer)
                for lane in range(0, lanes, 8):  # a cache line apart, at a stride of 2
                    first.prefetch(outer[0].output_step * _FILTERS_AHEAD + row.output_step * lane)
                for lane in range(lanes):
                    first.store(code.builder.extract_element(values, I32(lane)), row.output_step * lane)
            with code.loop(scattered, row.extent, lanes) as column:
                count = (row.extent - column).min(lanes)
                if has_residual:
                    with code.loop(0, count) as i:
                        buffer.store(residual_row.load(item, (column + i) * row.residual_step), i * item_bytes)
                buffer.store(results(column, buffer))
                with code.loop(0, count) as i:
                    output_row.store(buffer.load(item, i * item_bytes), (column + i) * row.output_step)

    if code.machine.lanes > 4:
        with code.case(row.extent < code.machine.lanes):
            store_rows(4)
    store_rows(code.machine.lanes)
