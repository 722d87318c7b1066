"""The two arrays as `gradient/planar.cu` sees them: five axes, in place or in a copy that the TMA can reach."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from haloconv._backends import SCRATCH_ALIGNMENT
from haloconv._backends.cuda.common import geometry, params
from haloconv._backends.cuda.common.alignment import tma_reaches
from haloconv._backends.cuda.common.launch import Copy, Launch
from haloconv._backends.cuda.common.source import Setting, stub
from haloconv._core.problem import Axis, Operand, Problem, ceil_div, round_up
from haloconv._core.strides import dense_strides, telling_strides

_THREADS = 256
_BATCH = 2  # runs of four floats that a copying thread has in flight
_WIDEST_STEP = 4  # between a row's pixels, up to which they are read in place with what lies between them


class Views(NamedTuple):
    axes: tuple[Axis, ...]  # three
    input: Operand
    gradient: Operand
    copied: tuple[tuple[str, Operand, int], ...]  # a pointer's name, its array as given, and the axes of one line

    @property
    def nbytes(self) -> int:
        return sum(_copy_bytes(image, line_axes) for _, image, line_axes in self.copied)

    def copies(self, offset: int, large: bool) -> tuple[Copy, ...]:
        """From that byte of the workspace on."""
        found = []
        for name, image, line_axes in self.copied:
            found.append(Copy(name, offset, _launch(image, line_axes, large)))
            offset += _copy_bytes(image, line_axes)
        return tuple(found)


def _lines(image: Operand, line_axes: int) -> tuple[tuple[int, ...], int]:
    return image.shape[:-line_axes], math.prod(image.shape[-line_axes:])


def _copy_bytes(image: Operand, line_axes: int) -> int:
    outer, length = _lines(image, line_axes)
    return round_up(4 * math.prod(outer) * round_up(length, 4), SCRATCH_ALIGNMENT)


def _copy_of(image: Operand, line_axes: int) -> Operand:
    outer, length = _lines(image, line_axes)
    strides = dense_strides((*outer, round_up(length, 4)), range(len(outer) + 1))
    return Operand(image.dtype, (*outer, length), (*telling_strides(outer, strides[:-1]), 1))


def _launch(image: Operand, line_axes: int, large: bool) -> Launch:
    outer, length = _lines(image, line_axes)
    runs = ceil_div(length, 4)
    tasks = math.prod(outer) * runs
    settings: dict[str, Setting] = {"Index": "int64" if large else "int32", "THREADS": _THREADS, "BATCH": _BATCH}
    text = stub("gradient/padded_lines.cu", settings | {"RANK": len(image.shape), "LINE_AXES": line_axes})
    values = (*params.divisors((*image.shape, runs), large), *image.strides, length, tasks)
    blocks = ceil_div(tasks, _THREADS * _BATCH)
    return Launch("haloconv_padded_lines", text, blocks, _THREADS, 0, ("input", "output"), values)


def _with_five_axes(image: Operand) -> Operand:
    """Along one axis, the samples are the rows of one image."""
    (batch, channels, *pixels) = zip(image.shape, image.strides, strict=True)
    axes = ((1, 0), channels, (1, 0), batch, *pixels) if len(pixels) == 1 else (batch, channels, *pixels)
    shape, strides = zip(*axes[:2], *[(1, 0)] * (5 - len(axes)), *axes[2:], strict=True)
    return replace(image, shape=shape, strides=strides)


def step_of(layer: Problem) -> int:
    """Between the pixels of a row, in the input as a gathering kernel sees it."""
    step = layer.input.strides[-1]
    return step if 1 < step <= _WIDEST_STEP and geometry.is_pointwise(layer) else 1


def axes_of(problem: Problem, step: int = 1) -> tuple[Axis, ...]:
    *outer, x = problem.axes
    x = Axis((x.size - 1) * step + 1, 1, step) if step > 1 else x
    return *[Axis(1, 1)] * (2 - max(len(outer), 1)), *(outer or [Axis(problem.batch, 1)]), x


@functools.lru_cache(maxsize=64)
def views_of(problem: Problem, gathers: bool, step: int, by_threads: bool) -> Views | None:
    """Unless the kernel gathers, it has one tap, and each plane is one line."""
    line_axes = 1 if gathers else len(problem.axes)
    axes = axes_of(problem, step)
    images, copied = [], []
    for name, image in ("input", problem.input), ("weight", problem.output):
        seen = image if gathers else geometry.with_one_row(image)
        if name == "input" and step > 1:
            seen = replace(image, shape=(*image.shape[:-1], axes[-1].size), strides=(*image.strides[:-1], 1))
            if image.strides[-1] != step or not tma_reaches(seen, -1, image.shape[1]):
                return None
        if by_threads and not seen:
            return None
        if not (seen and (by_threads or tma_reaches(seen, -1, image.shape[1]))):
            seen = _copy_of(image, line_axes)
            copied.append((name, image, line_axes))
        images.append(_with_five_axes(seen))
    axes = axes if gathers else tuple(Axis(size, 1) for size in images[1].shape[2:])
    return Views(axes, images[0], images[1], tuple(copied))
