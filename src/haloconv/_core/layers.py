"""A layer is a problem without its sizes: what stays the same from one image to the next.

It is a `Problem` whose batch and spatial sizes are 0. Of an image's strides it keeps three facts: whether channels are
adjacent, how far apart a row's pixels are, and whether there are gaps between the rows. It has no alignment.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NewType

from haloconv._core.problem import MAX_ALIGNMENT, Axis, FilterGradient, Operand, Problem
from haloconv._core.strides import joined, telling_strides

Layer = NewType("Layer", Problem)
_FARTHEST_PIXELS = 16  # times as far apart as in a dense image. Beyond that, the stride is likely to be another size.


def _erased(array: Operand) -> Operand:
    shape, strides, folds = array.shape, array.strides, (0,) * len(array.folds)
    if len(shape) <= 2:
        return Operand(array.dtype, (0, shape[-1])[-len(shape) :], (0,) * len(shape), folds=folds)
    is_last, rank = strides[1] == 1, len(shape) - 2
    dense = shape[1] if is_last else 1
    pixel = max(min(strides[-1], _FARTHEST_PIXELS * dense), -dense) if shape[-1] > 1 else dense
    has_gaps = rank > 1 and joined(array, range(2, len(shape))) is None
    facts = (0, int(is_last), *[int(has_gaps)] * (rank - 1), pixel)
    return Operand(array.dtype, (0, shape[1], *[0] * rank), facts, folds=folds)


@functools.lru_cache(maxsize=128)
def layer_of(problem: Problem) -> Layer:
    if isinstance(problem, FilterGradient):
        return Layer(FilterGradient.of(layer_of(problem.forward)))
    axes = [Axis(0, a.taps, a.stride, a.dilation, a.pad_before, a.pad_after, a.mode, a.upsample) for a in problem.axes]
    arrays = {name: _erased(array) for name, array in problem.arrays.items() if name != "weight"}
    return _interned(problem.with_arrays(arrays, axes=tuple(axes)))


@functools.lru_cache(maxsize=1024)
def _interned(layer: Problem) -> Layer:
    """One object for equal layers, which makes them quick to compare."""
    return Layer(layer)


def sized(layer: Problem, batch: int, sizes: Sequence[int], aligned: bool = True) -> Problem:
    """A problem of that layer. Its input has these sizes, or the least that the filter fits."""
    if isinstance(layer, FilterGradient):
        return FilterGradient.of(sized(layer.forward, batch, sizes, aligned))
    sizes = [
        max(size, axis.window - axis.pad_before - axis.pad_after) for size, axis in zip(sizes, layer.axes, strict=True)
    ]
    axes = tuple(replace(axis, size=size * axis.upsample) for size, axis in zip(sizes, layer.axes, strict=True))

    def image(erased: Operand, sizes: Sequence[int]) -> Operand:
        shape, (_, is_last, *gaps, pixel) = (batch, erased.shape[1], *sizes), erased.strides
        strides = [pixel]
        for size, gap in zip(sizes[:0:-1], gaps, strict=True):
            strides.insert(0, abs(strides[0]) * size * (1 + gap))
        plane = abs(strides[0]) * sizes[0]
        strides[:0] = (plane, 1) if is_last else (plane * shape[1], max(plane, 2))
        alignment = MAX_ALIGNMENT if aligned else erased.item_bytes
        return Operand(erased.dtype, shape, telling_strides(shape, strides), alignment, erased.folds)

    out_sizes = [axis.out_size for axis in axes]
    images = {name: image(each, sizes if name == "input" else out_sizes) for name, each in layer.images.items()}
    return layer.with_arrays(images, axes=axes)
