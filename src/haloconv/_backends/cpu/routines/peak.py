"""Multiply-adds on registers alone, which no convolution can outrun. The benchmark's roofline times them."""

from haloconv._backends.cpu.records import FLOAT_BYTES
from haloconv._backends.cpu.routines.code import Code, Variable
from haloconv._backends.cpu.routines.numerics import Floats, load

CHAINS = 12  # enough to hide the latency, and few enough for any processor's registers


def peak(code: Code) -> None:
    """routine(vectors, turns). It reads and writes CHAINS vectors."""
    vectors, turns = code.arguments(2)
    lanes = code.machine.lanes
    starts = [load(vectors, "float32", lanes, FLOAT_BYTES * lanes * i) for i in range(CHAINS)]
    sums = [Variable(code, start.value) for start in starts]
    with code.loop(0, turns):
        for total in sums:
            total.set(Floats(code, total.get()).multiply_add(starts[0], starts[1]).value)
    for i, total in enumerate(sums):
        vectors.store(total.get(), FLOAT_BYTES * lanes * i)
