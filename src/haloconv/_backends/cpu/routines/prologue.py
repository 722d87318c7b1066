"""Scale, shift and activation, in place on a piece of the halo that the copy has just brought."""

from llvmlite import ir

from haloconv._backends.cpu.records import FLOAT_BYTES, Geometry, Schedule
from haloconv._backends.cpu.routines.code import F32, I32, Code, Int, vector
from haloconv._backends.cpu.routines.common import read_job
from haloconv._backends.cpu.routines.numerics import Floats, activate, broadcast, load, scaled_and_shifted


def prologue(code: Code, along_filters: bool, has_scale: bool, has_shift: bool, activation: str | None) -> None:
    """routine(job, halo, pixels, sample, first_channel, channels)

    A row's last vector overhangs into other scratch, such as padding, and those lanes keep their values.
    """
    job_address, halo, pixels, sample, first_channel, channels = code.arguments(6)
    job = read_job(job_address)
    geometry: Geometry[Int] = code.read(Geometry, job.geometry)
    schedule: Schedule[Int] = code.read(Schedule, job.schedule)
    builder, lanes = code.builder, code.machine.lanes
    lane_numbers = ir.Constant(vector(I32, lanes), list(range(lanes)))

    def by_channel(array: Int, sample_step: Int, step: Int, channel: Int) -> Floats:
        first = array + sample * sample_step + first_channel * step
        if not along_filters:
            return broadcast(first, lanes, channel * step)
        gathered = Floats.zeros(code, lanes).value
        for lane in range(lanes):
            value = first.load(F32, (channel + lane).min(channels - 1) * step)
            gathered = builder.insert_element(gathered, value, I32(lane))
        return Floats(code, gathered)

    with code.loop(0, channels, lanes if along_filters else 1) as channel:
        scale = shift = None
        if has_scale:
            scale = by_channel(job.scale, geometry.scale_sample_step, geometry.scale_channel_step, channel)
        if has_shift:
            shift = by_channel(job.shift, geometry.shift_sample_step, geometry.shift_channel_step, channel)
        with code.loop(0, pixels, 1 if along_filters else lanes) as pixel:
            if along_filters:
                offset, left = pixel * schedule.halo_pixel_step + channel * FLOAT_BYTES, channels - channel
            else:
                offset, left = channel * schedule.halo_channel_step + pixel * FLOAT_BYTES, pixels - pixel
            before = load(halo, "float32", lanes, offset)
            after = activate(scaled_and_shifted(before, scale, shift), activation, geometry.input_slope_bits)
            wanted = builder.icmp_signed("<", lane_numbers, code.splat(builder.trunc(left.value, I32), lanes))
            halo.store(builder.select(wanted, after.value, before.value), offset)
