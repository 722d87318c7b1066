"""Small images as channels-last copies in the workspace, with the prologue applied.

A kernel's own loaders repeat their work for each tile of filters, and threads load slowly what the TMA cannot reach,
such as 7x7 planes. The copies count against the workspace's limit, so larger images are still read in place.
"""

import functools
import math
from dataclasses import replace

from haloconv._backends import SCRATCH_ALIGNMENT
from haloconv._backends.cuda.common import geometry, params
from haloconv._backends.cuda.common.launch import Launch
from haloconv._backends.cuda.common.source import Setting, stub
from haloconv._backends.cuda.common.target import Target
from haloconv._core.problem import Axis, Operand, Operands, Problem, ceil_div, round_up
from haloconv._core.strides import channels_last_order, dense_strides, telling_strides, widest_run

_THREADS = 128
_SECTOR_BYTES = 32

# The cost model's constants: see `common/cost.py`.
COPY_CYCLES = 1770.0
STRAIGHT_BYTES = 12.0  # of the copy, a cycle, for one SM
TRANSPOSED_BYTES = 4.61


def _padded_shape(image: Operand) -> tuple[int, ...]:
    return image.shape[0], round_up(image.shape[1], _SECTOR_BYTES // image.item_bytes), *image.shape[2:]


def of(image: Operand) -> Operand:
    strides = dense_strides(_padded_shape(image), channels_last_order(len(image.shape)))
    return Operand(image.dtype, image.shape, telling_strides(image.shape, strides))


def nbytes(image: Operand) -> int:
    return round_up(math.prod(_padded_shape(image)) * image.item_bytes, SCRATCH_ALIGNMENT)


def cycles(image: Operand, target: Target) -> float:
    rate = STRAIGHT_BYTES if geometry.is_channels_last(image) else TRANSPOSED_BYTES
    return COPY_CYCLES + nbytes(image) / target.sms / rate


@functools.lru_cache(maxsize=64)
def after(problem: Problem) -> Problem:
    """What remains to do on a copy of the input."""
    kept = {name: problem.operands[name] for name in problem.epilogue.operands} if problem.epilogue else {}
    return geometry.simplified(replace(problem, input=of(problem.input), prologue=None, operands=Operands(kept)))


def launch(image: Operand, problem: Problem | None = None) -> Launch:
    """With the prologue of that problem."""
    image = geometry.with_one_row(image) or image
    (batch, channels, *sizes), unit, is_last = image.shape, 16 // image.item_bytes, geometry.is_channels_last(image)
    weight = Operand(image.dtype, (channels, channels, *[1] * len(sizes)), (0,) * len(image.shape))  # stands in
    own = Problem(tuple(Axis(size, 1) for size in sizes), image, weight, of(image))
    if problem and problem.prologue:
        operands = Operands({name: problem.operands[name] for name in problem.prologue.operands})
        own = replace(own, prologue=problem.prologue, operands=operands)
    lane_units, half = 8 if is_last else 2, ceil_div(math.prod(sizes), 2)
    spans = ceil_div(channels, lane_units * unit)
    tasks = batch * spans * half * lane_units
    large = params.is_large(own, tasks)
    settings: dict[str, Setting] = {
        "Operand": image.dtype,
        "PLANES": 1,
        "THREADS": _THREADS,
        "LANE_UNITS": lane_units,
        "INPUT_RUN": widest_run(image, 1, unit) if is_last else 1,
    }
    text = stub("image_copy/channels_last.cu", params.layer_constants(own, large) | settings)
    values = params.problem_values(own, large) + params.divisors((half, spans), large)
    blocks = ceil_div(tasks, _THREADS)
    return Launch("haloconv_channels_last", text, blocks, _THREADS, 0, params.problem_pointers(own), values)
