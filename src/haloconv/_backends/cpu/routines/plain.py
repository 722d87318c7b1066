"""The baseline: one output at a time, straight from the definition."""

from haloconv._backends.cpu.records import AXES, Geometry
from haloconv._backends.cpu.routines.code import Code, Int, Variable, dot, unravel
from haloconv._backends.cpu.routines.common import (
    Filter,
    each_task,
    read_job,
    return_if_stopped,
    source_index,
    take_slot,
)
from haloconv._backends.cpu.routines.numerics import Floats, load, narrow
from haloconv._backends.cpu.routines.steps import Steps, channel_operand
from haloconv._core.problem import DType


def plain(code: Code, dtype: DType, weight_dtype: DType, prologue: Steps, epilogue: Steps) -> None:
    """routine(job). A task is a run of outputs; the schedule is one word, their number."""
    (job_address,) = code.arguments(1)
    take_slot(code, job_address)
    job = read_job(job_address)
    geometry: Geometry[Int] = code.read(Geometry, job.geometry)
    task_outputs = job.schedule.word(0)
    batch, depth, height, width = geometry.out_size
    outputs = geometry.groups * geometry.filters * batch * depth * height * width
    zero = Floats.zeros(code, 1)

    def operands(steps: Steps, arguments: Int, sample: Int, channel: Filter) -> list[Floats]:
        arrays = ((channel_operand(arguments, i), kind) for i, kind in enumerate(steps.dtypes))
        return [
            load(address, kind, 1, sample * sample_step + channel.offset(step, folds))
            for (address, sample_step, step, *folds), kind in arrays
        ]

    def tap_sum(pixels: Int, weights: Int, exists: Int, sample: Int, group: Int) -> Floats:
        total = Variable(code, zero.value)
        with code.loop(0, geometry.channels * geometry.multiplies) as channel:
            pixel = Variable(code, zero.value)
            with code.when(exists):
                stored = load(pixels, dtype, 1, channel * geometry.input_channel_step)
                whole = Filter(group * geometry.channels + channel, [code.integer(0)] * AXES)
                values = operands(prologue, job.prologue, sample, whole)
                pixel.set(prologue.apply(stored, job.prologue, values).value)
            weight = load(weights, weight_dtype, 1, channel * geometry.weight_channel_step)
            total.set(weight.multiply_add(Floats(code, pixel.get()), Floats(code, total.get())).value)
        return Floats(code, total.get())

    def window_sum(filter: Filter, position: list[Int]) -> Floats:
        total, group = Variable(code, zero.value), filter.later[-1]
        with code.loops(geometry.taps) as tap:
            return_if_stopped(code, job_address)
            pixels = job.input + group * (geometry.channels * geometry.input_channel_step + geometry.input_gap)
            exists = group >= 0  # true, until an axis says otherwise
            for i in range(AXES):
                index = position[i] * geometry.stride[i] + tap[i] * geometry.dilation[i] - geometry.pad_before[i]
                source, inside = source_index(geometry, i, index)
                pixels, exists = pixels + source * geometry.input_step[i], exists & inside
            weights = job.weight + filter.offset(geometry.weight_filter_step, geometry.weight_folds)
            weights += dot(tap, geometry.weight_step)
            total.set((tap_sum(pixels, weights, exists, position[0], group) + Floats(code, total.get())).value)
        return Floats(code, total.get())

    with (
        each_task(code, job_address, job.tasks) as task,
        code.loop(task * task_outputs, outputs.min((task + 1) * task_outputs)) as index,
    ):
        group, in_group, *position = unravel(index, [geometry.groups, geometry.filters, *geometry.out_size])
        filter = Filter.of(geometry, group, in_group)
        total = window_sum(filter, position)
        residuals = job.residual + filter.offset(geometry.residual_channel_step, geometry.residual_folds)
        residual = load(residuals, dtype, 1, dot(position, geometry.residual_step)) if epilogue.reads_residual else None
        values = operands(epilogue, job.epilogue, position[0], filter)
        result = narrow(epilogue.apply(total, job.epilogue, values, residual), dtype)
        results = (
            job.output + geometry.output_start + filter.offset(geometry.output_channel_step, geometry.output_folds)
        )
        results.store(result, dot(position, geometry.output_step))
