"""A thread's sliding window: its size, its loads, and those worth trying. `window.cuh` is the other side."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from haloconv._backends.cuda.common import geometry, params
from haloconv._backends.cuda.common.alignment import Alignment
from haloconv._backends.cuda.common.source import Setting
from haloconv._core.caches import cached
from haloconv._core.problem import Axis, Problem, ceil_div

THREADS = 128
MOST_UNROLLED = 1600  # products in a thread's loop; more compile slowly and spill from the instruction cache
MOST_REGISTERS = 200
# A thread's rows and columns. With one column, a warp's stores are adjacent even where they cannot be wide.
_PIXEL_BLOCKS = ((1, 1), (4, 1), (8, 1), (1, 2), (2, 2), (4, 2), (1, 4), (2, 4), (4, 4), (1, 8), (2, 8), (4, 8))
_MOST_STRIDE = 16
_MOST_ROWS, _MOST_COLUMNS = 16, 40  # that the taps of one block reach across
_PREFETCH_REGISTERS = 32
_QUAD_CHANNELS = 16


class DirectConfig(NamedTuple):
    channels: int  # of one thread, as are rows and columns
    rows: int
    columns: int
    channel_threads: int
    quads: bool = False  # see `quads.cuh`


def is_depthwise(layer: Problem) -> bool:
    return layer.in_channels == layer.out_channels == 1


def _inner_axes(layer: Problem, most_taps: int) -> tuple[Axis, Axis]:
    """With the taps of one block. They set the order of the sum, so they follow from the layer alone."""
    y, x = layer.axes[-2:]
    if x.window > _MOST_COLUMNS or x.taps * min(layer.in_channels, 4) > max(most_taps, _MOST_COLUMNS):
        taps = min(32 // x.dilation, most_taps // min(layer.in_channels, 4), x.taps)
        return replace(y, taps=1), replace(x, taps=1 << max(taps, 1).bit_length() - 1)
    return y if y.window <= _MOST_ROWS and y.taps * x.taps <= most_taps else replace(y, taps=1), x


def _runs_read(axis: Axis, outputs: int, lead: int = 0, run: int = 1) -> int:
    places = (lead + i * axis.stride + tap * axis.dilation for i in range(outputs) for tap in range(axis.taps))
    return len({place // run for place in places})


@dataclass(frozen=True)
class Window:
    layer: Problem  # of two or three axes
    config: DirectConfig
    alignment: Alignment
    axes: tuple[Axis, Axis]  # the last two, with the taps of one block

    @cached
    def along_channels(self) -> bool:
        return geometry.is_channels_last(self.layer.input)

    @cached
    def filter_channels(self) -> int:
        return self.alignment.input_run if self.along_channels and not self.has_own_inputs else 1

    @property
    def has_own_inputs(self) -> bool:
        return is_depthwise(self.layer) or self.config.quads

    @property
    def quad_groups(self) -> int:
        return _QUAD_CHANNELS // self.layer.in_channels * self.config.quads

    @property
    def steps(self) -> int:
        """The windows that a thread takes, one after another."""
        return (1 if self.has_own_inputs else self.layer.in_channels // self.filter_channels) * self.tap_blocks

    @property
    def block_channels(self) -> int:
        return self.config.channels * self.config.channel_threads

    @cached
    def terms(self) -> int:
        """That one window covers."""
        return self.axes[0].taps * self.axes[1].taps * self.filter_channels

    @cached
    def tap_blocks(self) -> int:
        return math.prod(map(ceil_div, self.layer.weight.shape[2:], self._inner_taps))

    @property
    def _inner_taps(self) -> tuple[int, ...]:
        return (1, *(axis.taps for axis in self.axes))[-len(self.layer.axes) :]

    @property
    def _lead(self) -> int:
        return 0 if self.along_channels else -self.axes[1].pad_before % self.alignment.input_run

    @cached
    def inputs(self) -> tuple[int, int, int]:
        """That it reads: rows, columns, and the loads of one row."""
        config, (y, x), run = self.config, self.axes, 1 if self.along_channels else self.alignment.input_run
        return _runs_read(y, config.rows), _runs_read(x, config.columns), _runs_read(x, config.columns, self._lead, run)

    @property
    def outputs(self) -> int:
        return self.config.channels * self.config.rows * self.config.columns

    @cached
    def products(self) -> int:
        """The instructions of one window, that multiply."""
        config = self.config
        return (config.rows * config.columns // 2 * self.quad_groups or self.outputs) * self.terms

    @property
    def _row_registers(self) -> int:
        return self.inputs[2] * ceil_div(self.alignment.input_run * self.layer.input.item_bytes, 4)

    @cached
    def rows_ahead(self) -> int:
        """The rows that are on their way while one is multiplied."""
        most = _PREFETCH_REGISTERS if self.products < 1000 else _PREFETCH_REGISTERS // 2
        return min(most // self._row_registers, self.inputs[0] - 1)

    @cached
    def registers(self) -> int:
        """Beside those of the filter."""
        rows, columns, loads = self.inputs
        pixels = columns * (self.alignment.input_run if self.along_channels else 1)
        sums = self.outputs * self.quad_groups // 2 or self.outputs
        return 24 + sums + pixels + rows + loads + self.rows_ahead * self._row_registers

    def constants(self, large: bool, stages_filters: bool = False) -> dict[str, Setting]:
        layer, config, y = self.layer, self.config, self.axes[0]
        span = (config.rows - 1) * y.stride + y.window
        ahead = min(self.rows_ahead * span // self.inputs[0], span - 1)  # with the holes between them
        # Until the filters are there, the registers of the sums can hold more rows.
        more = (1 + self.outputs // self._row_registers) * (stages_filters and self.has_own_inputs and self.steps == 1)
        return {
            **params.layer_constants(layer, large),
            **params.register_epilogue_constants(layer, self.alignment),
            "THREADS": THREADS,
            "CHANNEL_THREADS": config.channel_threads,
            "CHANNELS": config.channels,
            "ROWS": config.rows,
            "COLUMNS": config.columns,
            "INNER_TAPS": self._inner_taps,
            "DEPTHWISE": is_depthwise(layer),
            "QUAD_GROUP_CHANNELS": layer.in_channels * config.quads,
            "INPUT_ALONG_CHANNELS": self.along_channels,
            "INPUT_RUN": self.alignment.input_run,
            "DENSE_ROWS": layer.input.strides[-1] == 1,
            "ROWS_AHEAD": ahead,
            "FIRST_ROWS": min(ahead + more, span),
            "LEAD": self._lead,
        }

    def grid(self, problem: Problem) -> tuple[int, int, int, int]:
        """Tiles of channels; threads across an image's columns and rows; and a block's worths of those, in all."""
        config, (batch, filters, *depth, height, width) = self.config, problem.output.shape
        columns, rows = ceil_div(width, config.columns), ceil_div(height, config.rows)
        pixel_tiles = ceil_div(batch * math.prod(depth) * rows * columns, THREADS // config.channel_threads)
        return ceil_div(filters, self.block_channels), columns, rows, pixel_tiles

    def values(self, problem: Problem, large: bool) -> tuple[int, ...]:
        """The fields of `Problem` after its pointers, and those of `Threads`."""
        own = params.divisors((*self.grid(problem)[:3], problem.out_channels), large)
        return params.problem_values(replace(problem, groups=1), large) + own


def window_of(layer: Problem, config: DirectConfig, alignment: Alignment, most_taps: int) -> Window:
    return Window(layer, config, alignment, _inner_axes(layer, most_taps))


def _thread_channels(layer: Problem, given: Alignment) -> list[int]:
    if is_depthwise(layer):
        most = given.input_run if geometry.is_channels_last(layer.input) else 1
        return [count for count in (2, 4, 8) if count <= most] or [1]
    filters = layer.out_channels
    counts = [count for count in (1, 2, 3, 4, 8) if filters % count == 0 or (layer.groups == 1 and count in (4, 8))]
    return [count for count in counts if count < 2 * filters][-2:]


def _needs(layer: Problem, given: Alignment, x: Axis, channels: int, columns: int) -> Alignment:
    if not geometry.is_channels_last(layer.input):
        between_blocks = x.taps * x.dilation * (x.taps < layer.axes[-1].taps)
        input_run = math.gcd(given.input_run, columns * x.stride, between_blocks) if geometry.keeps_runs(x) else 1
    elif is_depthwise(layer):
        input_run = channels
    else:  # the run sets the order of the sum
        input_run = 1 if layer.batch_invariant else math.gcd(given.input_run, 4, layer.in_channels)
    along = channels if geometry.is_channels_last(layer.output) else columns
    return Alignment(input_run, math.gcd(given.output_run, along))


def windows(layer: Problem, alignment: Alignment, most_taps: int, most_channels: float = math.inf) -> Iterator[Window]:
    """`most_channels` are those of a block."""
    layer = geometry.as_2d(layer)
    axes = _inner_axes(layer, most_taps)
    # Across channels, a warp's accesses should be whole sectors; in NCHW, threads of a block share their input.
    across = (1, 2, 4, 8, 16, 32) if geometry.is_channels_last(layer.output) else (1, 4)
    for channels in _thread_channels(layer, alignment):
        most = min(2 * ceil_div(layer.weight.shape[0], channels) - 1, most_channels / channels)
        for rows, columns in _PIXEL_BLOCKS:
            needs = _needs(layer, alignment, axes[1], channels, columns)
            for threads in [count for count in across if count <= most][-3:]:
                window = Window(layer, DirectConfig(channels, rows, columns, threads), needs, axes)
                # A 1D layer has gained a height of one.
                if (rows == 1 or layer.axes[-2].size != 1) and window.products <= MOST_UNROLLED:
                    yield window


def quad_windows(layer: Problem, alignment: Alignment, most_taps: int) -> Iterator[Window]:
    layer = geometry.as_2d(layer)
    is_last = all(map(geometry.is_channels_last, (layer.input, layer.output))) and alignment.input_run >= 4
    suits = layer.in_channels == layer.out_channels in (4, 8) and layer.input.item_bytes == 2
    # They add in another order than the other windows.
    if is_last and suits and layer.weight.dtype == layer.input.dtype and not layer.batch_invariant:
        needs = Alignment(4, math.gcd(alignment.output_run, 4))
        for rows, columns in _PIXEL_BLOCKS:
            if columns > 1 and (rows == 1 or layer.axes[-2].size != 1):
                yield window_of(layer, DirectConfig(4, rows, columns, 4, quads=True), needs, most_taps)


def why_not(problem: Problem) -> str | None:
    if max(axis.stride for axis in problem.axes[-2:]) > _MOST_STRIDE:
        return f"its strides are at most {_MOST_STRIDE}"
    if min(problem.in_channels, problem.out_channels) > 16:
        return "it is for groups with at most 16 input or output channels"
    return None
