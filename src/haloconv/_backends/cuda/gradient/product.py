"""A filter's gradient in the kernel of a general family, with the rows of `rows.cuh`.

The family plans and costs a 1x1 convolution that stands in: it has the product's sizes, and allows as wide loads.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from haloconv._backends import Search
from haloconv._backends.cuda import fma, plain, warp
from haloconv._backends.cuda.common import geometry, params
from haloconv._backends.cuda.common.alignment import Alignment, alignment_of
from haloconv._backends.cuda.common.source import Config
from haloconv._backends.cuda.common.spec import CudaChoice, CudaSpec
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.gradient import parts
from haloconv._backends.cuda.gradient.spec import GradientChoice, GradientSpec
from haloconv._core.layers import layer_of
from haloconv._core.problem import Axis, Operand, Problem, ceil_div, round_up

FAMILIES = {"warp": warp, "fma": fma, "plain": plain}
_PART_MULTIPLE = 64  # of pixels, which keeps loads aligned
_TYPICAL_TILE = 64  # filters, and columns
_BLOCKS_EACH = 4  # that an SM holds
_SCALAR_FACTOR = 1.5  # for finding each term's pixel, where loads are single elements
_TYPICAL_TERMS = 4096  # of a part, which a spec is compiled for


@functools.lru_cache(maxsize=64)
def _stand_in(layer: Problem, groups: int, terms: int, filter_run: int) -> Problem:
    columns, dtype, filters = layer.in_channels * layer.taps, layer.input.dtype, groups * layer.out_channels
    strides = (0, 0, 1) if geometry.is_channels_last(layer.input) else (0, 1, _PART_MULTIPLE)
    return Problem(
        (Axis(columns, 1),),
        Operand(dtype, (1, groups * terms, columns), strides),
        Operand(dtype, (filters, terms, 1), (0, 1, 0), filter_run * layer.input.item_bytes),
        Operand(dtype, (1, filters, columns), (0, 0, 1)),
        groups=groups,
        precision=layer.precision,
    )


@dataclass(frozen=True)
class ProductSpec(GradientSpec[Any]):
    """Its alignment has the runs of the input and of the output's gradient that its loads take."""

    inner: CudaSpec[Any]  # for the stand-in

    @property
    def macros(self) -> str:
        return f"#define FILTER_GRADIENT\n{self.inner.macros}"

    @property
    def tile(self) -> tuple[int, int, int, int]:
        return self.inner.tile

    @property
    def settings(self) -> dict[str, Any]:
        return self.inner.settings

    def constants(self, large: bool) -> Config:
        axes = self.layer.axes
        return {
            **self.inner.constants(large),
            **parts.constants(self.layer),
            "FILTER_STRIDE": tuple(axis.stride for axis in axes),
            "FILTER_DILATION": tuple(axis.dilation for axis in axes),
            "FILTER_PADDING": tuple(int(axis.is_padded) for axis in axes),
        }

    def choices_at_once(self, problem: Problem) -> Iterator["ProductChoice"]:
        sides = problem.out_channels, problem.in_channels * problem.taps
        tiles = problem.groups * ceil_div(sides[0], _TYPICAL_TILE) * ceil_div(sides[1], _TYPICAL_TILE)
        slots, most = _BLOCKS_EACH * self.target.sms, problem.pixels // (2 * _PART_MULTIPLE)
        for count in parts.counts(problem, tiles, slots, most):
            terms = round_up(ceil_div(problem.pixels, count), _PART_MULTIPLE)
            stand_in = _stand_in(self.layer, problem.groups * count, terms, self.alignment.output_run)
            if inner := self.inner._bind(stand_in):
                yield ProductChoice(self, problem, parts.Parts(problem, count), inner)


@dataclass(frozen=True)
class ProductChoice(GradientChoice[ProductSpec]):
    inner: CudaChoice[Any]

    def estimate(self) -> float:
        factor = _SCALAR_FACTOR if self.spec.alignment.input_run == 1 else 1
        return self.inner.seconds * factor + self.parts.join_seconds(self.spec.target)

    @property
    def is_large(self) -> bool:
        return self.parts.is_large or self.inner.is_large

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.inner.shape

    def values(self, large: bool) -> tuple[int, ...]:
        problem, axes, inner = self.problem, self.problem.axes, self.inner.values(large)
        own = (
            *self.parts.values(large),
            *params.divisors((problem.groups, *problem.output.shape[2:]), large),
            *(problem.pixels, *(axis.size for axis in axes), *(axis.pad_before for axis in axes)),
            *(*problem.input.strides, *problem.output.strides),
        )
        end = len(params.problem_values(self.inner.problem, large))
        return inner[:end] + own + inner[end:]


@functools.lru_cache(maxsize=32)
def _specs(kernel: str, layer: Problem, target: Target, runs: Alignment) -> list[ProductSpec]:
    stand_in = _stand_in(layer, 1, _TYPICAL_TERMS, runs.output_run)
    inners = FAMILIES[kernel].specs(stand_in, target, Alignment(runs.input_run))
    return [ProductSpec(kernel, layer, target, inner.config, runs, inner) for inner in inners]


def candidates(kernel: str, problem: Problem, target: Target, search: Search) -> Iterator[CudaChoice[Any]]:
    given = alignment_of(problem)
    if geometry.is_channels_last(problem.input):
        input_run = math.gcd(given.input_run, problem.in_channels)
    else:
        input_run = given.input_run if problem.axes[-1].is_identity else 1
    runs = Alignment(input_run, 1 if geometry.is_channels_last(problem.output) else given.output_run)
    for spec in _specs(kernel, layer_of(problem), target, runs):
        yield from spec.choices(problem)
