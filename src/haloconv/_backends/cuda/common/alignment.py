"""How widely kernels can reach a problem's images. Two problems of a layer differ only in this and in their sizes."""

import functools
import math
import operator
from typing import NamedTuple

from haloconv._backends.cuda.common import geometry
from haloconv._core.problem import Operand, Problem
from haloconv._core.strides import widest_run

_TMA_STRIDE = 2**37  # elements, so that twice as many floats, as with a subpixel output, are below 2^40 bytes


class Alignment(NamedTuple):
    """A problem has one, and a spec needs one. In each field, more is better, and the default is what all have.

    A run is the elements that one aligned access may take: along the channels if those are adjacent, else along a row.
    """

    input_run: int = 1
    output_run: int = 1  # of the residual too, as are the next
    plane_run: int = 1  # the same with each channels-first plane as one row; 1 if it has gaps
    skewed_run: int = 1  # of a pointwise filter's input planes, which may each start anywhere within a run
    row_multiple: int = 1  # that divides the input's width, up to 64
    tma_input: bool = False  # whether a tensor map can describe it
    tma_output: bool = False
    tma_residual: bool = False

    def allows(self, needed: "Alignment") -> bool:
        return all(map(operator.ge, self, needed))


def tma_reaches(array: Operand, inner: int, channels: int) -> bool:
    """Whether a tensor map can describe an array whose `inner` axis is dense, with groups of `channels`."""
    unit, inner = 16 // array.item_bytes, inner % len(array.shape)
    if (
        array.alignment < 16
        or array.strides[inner] != 1
        or (inner == 1 and channels < array.shape[1] and channels % unit)
    ):
        return False
    pairs = enumerate(zip(array.strides, array.shape, strict=True))
    return all(
        0 < stride < _TMA_STRIDE and stride % unit == 0 for i, (stride, size) in pairs if i != inner and size > 1
    )


def _skewed_run(problem: Problem) -> int:
    """Channels that are a run apart start alike, so each one's skew is known when the kernel is compiled."""
    input = problem.input
    is_dense = input.strides[1:] == (input.shape[-1], 1)
    if problem.prologue or problem.has_skips or not (is_dense and geometry.is_pointwise(problem)):
        return 1
    return math.gcd(8, input.alignment // input.item_bytes, input.strides[0], problem.in_channels)


@functools.lru_cache(maxsize=128)
def alignment_of(problem: Problem) -> Alignment:
    input, output, filters = problem.input, problem.output, problem.out_channels
    loaded, stored = (1 if geometry.is_channels_last(image) else -1 for image in (input, output))
    written = [output, problem.residual] if problem.residual else [output]
    runs = [widest_run(image, stored) for image in written]
    by_tma = [
        run * image.item_bytes == 16 and (stored != 1 or filters % run == 0) and tma_reaches(image, stored, filters)
        for image, run in zip(written, runs, strict=True)
    ]
    if problem.digits:  # no map describes them, and a run is stored whole or not at all
        first, by_tma = problem.digits[0], []
        together = math.gcd(first.base, *first.skips) if stored == 1 else 1
        runs = [math.gcd(run, together) for run in runs]
    if geometry.is_subpixel(problem):  # its map counts the parities in pixels
        by_tma[0] &= stored == 1 and math.gcd(*output.strides[2:]) == output.strides[-1] and output.strides[2] < 2**31
    plane_run = 1
    if stored != 1 and not problem.digits and output.shape[-1] > 1 and math.prod(output.shape[2:]) < 2**31:
        plane_run = min(widest_run(row, -1) if (row := geometry.with_one_row(image)) else 1 for image in written)
    return Alignment(
        widest_run(input, loaded),
        min(runs),
        plane_run,
        _skewed_run(problem),
        math.gcd(input.shape[-1], 64),
        tma_reaches(input, loaded, problem.in_channels),
        *by_tma,
    )
