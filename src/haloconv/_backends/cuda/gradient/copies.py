"""Small channels-first arrays that the TMA cannot reach, such as 7x7 planes, as channels-last copies.

Threads load such arrays slowly, and many blocks would each load them again. The copies count against the workspace's
limit, so larger arrays are still read in place.
"""

import functools
from dataclasses import replace

from haloconv._backends import SCRATCH_ALIGNMENT
from haloconv._backends.cuda.common import cost, geometry, params
from haloconv._backends.cuda.common.launch import Copy, Launch
from haloconv._backends.cuda.common.source import Setting, stub
from haloconv._backends.cuda.common.target import Target
from haloconv._core.problem import Operand, Problem, ceil_div, round_up
from haloconv._core.strides import channels_last_order, dense_strides, telling_strides

_THREADS = 256
_SECTOR_CHANNELS = 16

# The cost model's constants: see `common/cost.py`.
COPY_CYCLES = 3230.0
COPY_BYTES = 6.96  # a cycle, for one SM


def _padded_shape(image: Operand) -> tuple[int, ...]:
    return image.shape[0], round_up(image.shape[1], _SECTOR_CHANNELS), *image.shape[2:]


def _copy_of(image: Operand) -> Operand:
    strides = dense_strides(_padded_shape(image), channels_last_order(len(image.shape)))
    return Operand(image.dtype, image.shape, telling_strides(image.shape, strides))


def _bytes(image: Operand) -> int:
    return round_up(replace(image, shape=_padded_shape(image)).size * image.item_bytes, SCRATCH_ALIGNMENT)


@functools.lru_cache(maxsize=64)
def nbytes(problem: Problem) -> int:
    return _bytes(problem.input) + _bytes(problem.output)


@functools.lru_cache(maxsize=64)
def on_copies(problem: Problem) -> Problem:
    return geometry.simplified(replace(problem, input=_copy_of(problem.input), output=_copy_of(problem.output)))


def seconds(problem: Problem, target: Target) -> float:
    return cost.seconds(COPY_CYCLES + nbytes(problem) / target.sms / COPY_BYTES, target)


def _launch(image: Operand, large: bool) -> Launch:
    image = geometry.with_one_row(image) or image
    batch, channels, *sizes = _padded_shape(image)
    tasks = batch * channels // 8 * (image.size // batch // image.shape[1])
    settings: dict[str, Setting] = {"Operand": image.dtype, "Index": "int64" if large else "int32", "PLANES": 1}
    text = stub("gradient/channels_last.cu", settings | {"RANK": len(sizes), "THREADS": _THREADS})
    divisors = params.divisors((*sizes, channels // _SECTOR_CHANNELS), large)
    values = (*divisors, *image.strides, image.shape[1], tasks)
    return Launch("haloconv_channels_last", text, ceil_div(tasks, _THREADS), _THREADS, 0, ("input", "output"), values)


def copies(problem: Problem, offset: int) -> tuple[Copy, ...]:
    """From that byte of the workspace on."""
    large = params.is_large(problem)
    return (
        Copy("input", offset, _launch(problem.input, large)),
        Copy("weight", offset + _bytes(problem.input), _launch(problem.output, large)),
    )
