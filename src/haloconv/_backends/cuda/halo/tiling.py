"""How a halo kernel cuts up a problem. `tiling.cuh` has the pictures."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from haloconv._backends.cuda.common import geometry
from haloconv._core.caches import cached
from haloconv._core.problem import Axis, Operand, Problem, ceil_div, round_up

FLAT = 0  # as a number of piece rows
MOST_STRIDE = 128  # so that the coordinates of a halo stay within 32 bits


def reach(axis: Axis) -> int:
    """How far a halo extends past its outputs, within one phase."""
    return (axis.window - 1) // axis.stride


def phases(axis: Axis) -> int:
    return min(axis.stride, axis.window)


def flat_pitch(axis: Axis) -> int:
    """Positions from one row, or image, to the next. The zeros before one also serve as those after the other."""
    holds_input = ceil_div(axis.pad_before + axis.size, axis.stride)
    return max(axis.out_size, holds_input, axis.out_size + reach(axis) - axis.pad_before // axis.stride)


class Shape(NamedTuple):
    """A block's tile, and how its consumers share it."""

    piece_rows: int  # 8, 1 or FLAT
    piece_pixels: int
    pieces: int
    channel_consumers: int
    consumer_channels: int
    consumer_pixels: int

    @property
    def channels(self) -> int:
        return self.channel_consumers * self.consumer_channels

    @property
    def pixels(self) -> int:
        return self.pieces * self.piece_pixels

    @property
    def consumers(self) -> int:
        return self.channel_consumers * self.pixels // self.consumer_pixels

    @property
    def rows(self) -> int:
        return max(self.piece_rows, 1)

    @property
    def columns(self) -> int:
        return self.piece_pixels // self.rows


class Planes(NamedTuple):
    """All that tiling needs of a problem's sizes. With a third axis, each plane of the output is an image."""

    images: int
    height: int  # of the output, as is the width
    width: int
    flat_height: int  # see `flat_pitch`
    flat_width: int

    def grid(self, shape: Shape, flat_multiple: int) -> tuple[int, int, int]:
        """An image's rows and columns, of pieces for boxes and of positions if flat; and the tiles of all pixels."""
        count, height, width, rows, columns = self
        if shape.piece_rows != FLAT:
            rows, columns = ceil_div(height, shape.piece_rows), ceil_div(width * shape.piece_rows, shape.piece_pixels)
            return rows, columns, ceil_div(count * rows * columns, shape.pieces)
        columns = round_up(columns, flat_multiple)
        return rows, columns, ceil_div(self.flat_positions(columns), shape.pixels)

    def flat_positions(self, columns: int) -> int:
        return ((self.images - 1) * self.flat_height + self.height - 1) * columns + self.width


@functools.lru_cache(maxsize=128)
def planes_of(problem: Problem, outer_axes: int) -> Planes:
    *depth, y, x = launched(problem).axes
    count = problem.batch * (depth[0].out_size if depth else 1)
    pitches = (axis.out_size if i < outer_axes else flat_pitch(axis) for i, axis in enumerate((y, x)))
    return Planes(count, y.out_size, x.out_size, *pitches)


def outer_axes_to_try(layer: Problem) -> list[int]:
    """Of the last two, whose taps each get a halo of their own. With few channels, those would be too small to load."""
    y, x = launched(layer).axes[-2:]
    sparse = (
        y.taps > 1 and (y.dilation >= 4 or y.stride >= 3 or y.window > 16),
        x.taps > 1 and (x.dilation >= (8 if y.taps > 1 else 32) or x.stride >= 3),
    )
    counts = [0, *(i + 1 for i in range(2) if sparse[i] and layer.in_channels >= 16 and not layer.is_ragged)]
    return counts[-1:] if layer.batch_invariant else counts  # it sets the order of the sum


def joins_row_taps(problem: Problem) -> bool:
    """Whether a window's row counts as one pixel of more channels, as it lies so in both the input and the filter.

    That is for pixels of less than a unit, such as RGB's, which would leave most of each product empty.
    """
    x, input, channels = problem.axes[-1], problem.input, problem.in_channels
    if not (1 < channels < 16 // input.item_bytes and x.taps > 1 and x.dilation == 1 and geometry.keeps_runs(x)):
        return False
    is_dense = input.strides[1] == 1 and (input.strides[-1] == channels or input.shape[-1] == 1)
    has_rows = (problem.weight.strides[1], problem.weight.strides[-1]) == (1, channels)
    return is_dense and has_rows and problem.groups == 1 and not (problem.prologue or problem.digits)


def _with_row_taps_joined(problem: Problem) -> Problem:
    """The pixels overlap, and those in the padding reach past the row: see `Tasks`."""
    x, input = problem.axes[-1], problem.input
    weight, width = geometry.with_rows_as_channels(problem.weight), x.size and x.out_size
    shape = (input.shape[0], weight.shape[1], *input.shape[2:-1], width)
    input = replace(input, shape=shape, strides=(*input.strides[:-1], x.stride * problem.in_channels))
    return replace(problem, axes=(*problem.axes[:-1], Axis(width, 1)), input=input, weight=weight)


def launched(problem: Problem) -> Problem:
    """What the kernel sees of a problem or a layer. If subpixel, its images are those of one parity, in four groups."""
    if joins_row_taps(problem):
        return _with_row_taps_joined(geometry.as_2d(problem))
    if not geometry.is_subpixel(problem):
        return geometry.as_2d(problem)

    def one_parity(image: Operand) -> Operand:
        strides = (*image.strides[:2], *(2 * stride for stride in image.strides[2:]))
        return replace(image, shape=(*image.shape[:2], *problem.input.shape[2:]), strides=strides)

    return problem.with_arrays(
        {name: one_parity(image) for name, image in problem.images.items() if name != "input"},
        axes=tuple(Axis(axis.size // 2, 2, pad_before=1) for axis in problem.axes),
        weight=replace(problem.weight, shape=(4 * problem.out_channels, problem.in_channels, 2, 2)),
        groups=4,
    )


@dataclass(frozen=True)
class Tiling:
    """The halo of a piece."""

    axes: tuple[Axis, ...]  # the last two
    shape: Shape
    flat_reach: int  # the slots that a flat piece has beyond its positions, which limits the image's width
    item_bytes: int  # of the input

    @cached
    def halo(self) -> tuple[int, int]:
        """The rows and columns of one phase."""
        y, x = self.axes
        if self.shape.piece_rows == FLAT:
            return 1, self.shape.piece_pixels + self.flat_reach
        return self.shape.rows + reach(y), self.shape.columns + reach(x)

    @property
    def phase_slots(self) -> int:
        return round_up(self.halo[0] * self.halo[1], 8)

    @cached
    def piece_slots(self) -> int:
        y, x = self.axes
        return phases(y) * phases(x) * self.phase_slots

    def lead(self, run: int) -> int:
        """The pixels from the start of an aligned run to the halo's first."""
        return -self.axes[1].pad_before % run

    @cached
    def input_span(self) -> tuple[int, ...]:
        """The rows and columns of input from a halo's first pixel to its last."""
        return tuple((size - 1) * a.stride + phases(a) for size, a in zip(self.halo, self.axes, strict=True))

    @property
    def lines(self) -> int:
        return self.halo[0] * phases(self.axes[0])

    def runs(self, run: int) -> int:
        """The aligned runs of pixels that cover a piece's halo."""
        return self.lines * ceil_div(self.lead(run) + self.input_span[1], run)

    @cached
    def raw_box(self) -> tuple[int, int]:
        """The rows and columns of a plane in a raw stage. An odd number of units spreads over the banks."""
        unit, (rows, columns) = 16 // self.item_bytes, self.input_span
        return rows, unit * (ceil_div(self.lead(unit) + columns, unit) | (rows > 1))
