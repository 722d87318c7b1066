"""How the tiled family cuts a problem up, and where the pieces lie in a thread's scratch. Pure arithmetic.

A task is a tile of output positions times a range of filters. It goes through the reduction in blocks of terms (a term
is one channel at one tap). For each block it copies the input that the tile reads, the halo, to scratch as float32.
There every term is a constant offset from a position, so the main loop is a plain matrix product.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from haloconv._backends.cpu.blocking import Block, MicroKernel, TermRun, term_run
from haloconv._backends.cpu.records import AXES, FLOAT_BYTES, WORD_BYTES, Geometry
from haloconv._core.caches import cached
from haloconv._core.problem import Problem, ceil_div, round_up

LINE_BYTES = 64
STACK_BYTES = 2048  # so little scratch lies on the thread's stack, which saves a small call an allocation
_L1_WAY_BYTES = 4096  # lines so far apart share a set, and evict each other before they are written whole
_SHORT_PIECE_TERMS = 4  # with a line for each of 64 filters, they fill half of an L1 cache


def odd_lines(nbytes: int) -> int:
    """Rows that lie an odd number of cache lines apart spread over all of a cache's sets."""
    return (ceil_div(nbytes, LINE_BYTES) | 1) * LINE_BYTES


def copy_changes_input(problem: Problem) -> bool:
    """Whether the halo's pixels, padding aside, differ from the caller's, which then cannot be read in place."""
    return problem.input.dtype != "float32" or bool(problem.prologue) or problem.upsamples


def _dense_steps(sizes: Sequence[int], innermost: int) -> tuple[int, ...]:
    return tuple(itertools.accumulate(sizes[:0:-1], operator.mul, initial=innermost))[::-1]


def _offset(indices: Sequence[int], steps: Sequence[int]) -> int:
    return sum(map(operator.mul, indices, steps))


class HaloAxis(NamedTuple):
    """The halo along one axis: `phases` runs of `length` pixels, each of which steps through the input by the stride.

    With stride 2, 3 taps and 4 outputs, input 0 1 2 3 4 5 6 7 8 becomes

        phase 0:  0 2 4 6 8     tap 0 starts at its first pixel, tap 2 at its second
        phase 1:  1 3 5 7 .     tap 1

    so consecutive outputs read consecutive pixels. Phase `p` starts `p * dilation` into the window.
    """

    phases: int
    length: int
    shift: int  # how much further on than tap `t` the tap `t + phases` starts
    stride: int  # from one of its pixels to the next, in the input

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def of(cls, outputs: int, taps: int, stride: int, dilation: int, any_pitch: bool) -> "HaloAxis":
        """With `any_pitch`, outputs need not read consecutive pixels, so the halo may keep the input's order."""
        if any_pitch and outputs == 1:
            return cls(1, taps, 1, dilation)
        common = math.gcd(stride, dilation)
        phases, shift = min(taps, stride // common), dilation // common
        length = outputs + (taps - 1) // phases * shift
        span = (outputs - 1) * stride + (taps - 1) * dilation + 1
        if any_pitch and span <= min(phases * length, taps * outputs):
            return cls(1, span, dilation, 1)
        return cls(phases, length, shift, stride) if phases * length < taps * outputs else cls(taps, outputs, 0, stride)


@dataclass(frozen=True)
class Tiling:
    """Scratch is `halo | panel | operands | sums`, all float32. The panel is one block of the task's filters.

                  vectors along positions            vectors along filters
        halo      [channel][phases][pixel]           [phases][pixel][channel]
        panel     [filter][term], or in place        [strip of filters][term][filter]
        sums      [filter][position]                 [position][filter]

    Along positions, sums have the halo's pitch, so that a vector may run on from one row into the next. The positions
    between the rows are junk, which is computed and never stored. Where rows are wide enough, the main loop takes them
    one by one instead, and so can write the output itself. Where they are short, a copy of them for each tap leaves
    no junk (`unfolds`), and the tile is one long line. A halo with a `stacked_axis` has the left column's order.

    A sliding window takes rows one by one too. Its last register tile may overhang them, so the halo and the sums have
    room for that junk.
    """

    geometry: Geometry[int]
    micro: MicroKernel
    block: Block
    filter_in_place: bool  # the main loop reads the caller's filter, with no panel
    input_is_ready: bool  # a copy would change no value, and would not pay
    direct_item_bytes: int | None  # the output's, if writing an element twice is harmless
    may_stack: bool  # the input's channels are no neighbours, and nothing changes its pixels; see `stacked_axis`
    tile: tuple[int, ...]
    tile_filters: int
    unfolds: bool = False  # each tap of the last axis is a phase of its own
    band: int = 1  # tiles that a range of filters takes in a row. With several, every block's panel stays in scratch.

    @property
    def groups(self) -> int:
        return 1 if self.micro.depthwise else self.geometry.groups

    @property
    def filters(self) -> int:
        return self.micro.filters_of(self.geometry)

    @property
    def tiles(self) -> int:
        return math.prod(map(ceil_div, self.geometry.out_size, self.tile))

    @property
    def box_text(self) -> str:
        return "x".join(map(str, itertools.dropwhile(lambda size: size == 1, self.tile))) or "1"

    @property
    def filter_ranges(self) -> int:
        return self.groups * ceil_div(self.filters, self.tile_filters)

    @property
    def _computed(self) -> tuple[int, ...]:
        """The tile, and the junk after each line where a sliding window overhangs it."""
        return (*self.tile[:-1], round_up(self.tile[-1], self.micro.rows)) if self.micro.slides else self.tile

    @cached
    def halo(self) -> tuple[HaloAxis, ...]:
        geometry, any_pitch = self.geometry, itertools.repeat(self.micro.along_filters)
        *outer, last = map(HaloAxis.of, self._computed, self.block.taps, geometry.stride, geometry.dilation, any_pitch)
        return *outer, HaloAxis(self.block.taps[-1], self.tile[-1], 0, last.stride) if self.unfolds else last

    @cached
    def joins_rows(self) -> bool:
        """Whether several rows of positions follow one another without a gap, both in the halo and in the output."""
        (*outer, rows, width), (*_, row_step, step) = self.tile, self.geometry.output_step
        is_whole = width == self.halo[-1].length == self.geometry.out_size[-1] and row_step == width * step
        return is_whole and not self.micro.along_filters and math.prod(outer) == 1 < rows

    @property
    def stores_transposed(self) -> bool:
        """Whether the main loop transposes a sliding window's sums in its registers, for channels-first output."""
        geometry, micro = self.geometry, self.micro
        is_whole = self.filters % micro.lanes == geometry.out_size[-1] % micro.rows == self.tile[-1] % micro.rows == 0
        planes_collide = geometry.output_channel_step % _L1_WAY_BYTES == 0
        return micro.slides and is_whole and not planes_collide and geometry.output_step[-1] == self.direct_item_bytes

    @cached
    def writes_directly(self) -> bool:
        """Whether the main loop stores whole vectors to the output, with no junk among its positions."""
        geometry, lanes = self.geometry, self.micro.lanes
        if self.micro.along_filters:
            has_vectors = geometry.output_channel_step == self.direct_item_bytes and self.filters % lanes == 0
            return has_vectors or self.stores_transposed
        width = math.prod(self.tile) if self.joins_rows else self.tile[-1]
        # Each line then ends on a whole vector, and must have enough of them to hide the FMA's latency.
        suits_lines = (
            round_up(width, lanes) <= self.halo[-1].length + width // 16 and width * self.micro.rows >= 7 * lanes
        )
        suits = width >= lanes and (math.prod(self.tile) == width or suits_lines)
        return suits and geometry.output_step[-1] == self.direct_item_bytes

    @property
    def keeps_zeros(self) -> bool:
        """Whether zero padding has the same place in every task's halo, which starts out as zeros."""
        parts = zip(self.geometry.padding, self.tile, self.geometry.out_size, strict=True)
        return self.block.taps == self.geometry.taps and all(tile == size for padded, tile, size in parts if padded)

    @property
    def by_lines(self) -> bool:
        """Whether the main loop takes one line of the tile at a time."""
        return self.micro.slides or (self.writes_directly and not (self.micro.along_filters or self.joins_rows))

    @property
    def line_step(self) -> tuple[int, ...]:
        """Along each axis, from one position's input to the next one's."""
        if self.input_in_place:
            return self._input_steps
        parts = zip(self.geometry.stride, self.halo, self.halo_step, strict=True)
        return tuple(stride // axis.stride * step for stride, axis, step in parts)

    @property
    def _input_steps(self) -> tuple[int, ...]:
        return tuple(map(operator.mul, self.geometry.stride, self.geometry.input_step))

    @property
    def least_extent(self) -> tuple[int, ...]:
        """Of a last tile, which starts early if need be, and so does some outputs again."""
        if self.micro.slides or not self.writes_directly:
            return (1,) * AXES
        if self.joins_rows:
            return (*[1] * (AXES - 2), ceil_div(self.micro.lanes, self.tile[-1]), 1)
        if not self.micro.along_filters:
            return (*[1] * (AXES - 1), self.micro.lanes)
        return tuple(size if math.prod(self.tile[:i]) > 1 else 1 for i, size in enumerate(self.tile))

    @cached
    def input_in_place(self) -> bool:
        """Whether the main loop reads the caller's input, with no halo."""
        geometry = self.geometry
        if self.micro.slides or not (self.input_is_ready and self.writes_directly):
            return False
        if self.micro.along_filters:
            return not self.micro.depthwise or geometry.input_channel_step == FLOAT_BYTES
        return self.by_lines and self._input_steps[-1] == FLOAT_BYTES

    @property
    def masks_taps(self) -> bool:
        """Whether each position has a word with a bit for each tap, which says if it reads the input or zeros."""
        return self.input_in_place and self.micro.reads_pixels and any(self.geometry.padding)

    @cached
    def term_run(self) -> TermRun:
        return term_run(self.geometry, self.block)

    @property
    def run_piece(self) -> int:
        """The terms of one copy. Where runs share cache lines, they take turns while those are in the L1 cache."""
        run = self.term_run
        takes_turns = self.micro.along_filters and abs(run.step) > abs(self.geometry.weight_filter_step) > FLOAT_BYTES
        return _SHORT_PIECE_TERMS if takes_turns and run.terms < self.block.terms else run.terms

    @cached
    def stacked_axis(self) -> int | None:
        """One whose halo rows are copied together in the channels' place, where a block has few of those."""
        geometry = self.geometry
        if not self.micro.along_filters or self.micro.depthwise or not self.may_stack:
            return None
        axis = max(range(AXES - 1), key=self.tile.__getitem__)
        is_plain = geometry.taps[axis] == geometry.stride[axis] == 1 and geometry.size[axis] == geometry.out_size[axis]
        return axis if is_plain and not geometry.padding[axis] and self.tile[axis] > self.block.channels else None

    @property
    def is_planar(self) -> bool:
        """Whether the halo has a plane for each channel."""
        return not self.micro.along_filters or self.stacked_axis is not None

    @property
    def halo_channels(self) -> int:
        return self.tile_filters if self.micro.depthwise else self.block.channels

    @cached
    def halo_pixels(self) -> int:
        return math.prod(axis.phases * axis.length for axis in self.halo)

    @cached
    def halo_channel_step(self) -> int:
        if self.input_in_place:
            return self.geometry.input_channel_step
        if not self.is_planar:
            return FLOAT_BYTES
        return odd_lines((self.halo_pixels + self.micro.lanes) * FLOAT_BYTES)  # the last vector overhangs

    @cached
    def halo_step(self) -> tuple[int, ...]:
        pixel_bytes = FLOAT_BYTES * (1 if self.is_planar else self.halo_channels)
        return _dense_steps([axis.length for axis in self.halo], pixel_bytes)

    @cached
    def phase_step(self) -> tuple[int, ...]:
        return _dense_steps([axis.phases for axis in self.halo], self.halo[0].length * self.halo_step[0])

    @cached
    def position_step(self) -> tuple[int, ...]:
        """In positions, junk included."""
        if self.micro.along_filters:
            return _dense_steps(self._computed, 1)
        if self.by_lines:
            return _dense_steps([*self.tile[:-1], round_up(self.tile[-1], self.micro.lanes)], 1)
        return _dense_steps([axis.length for axis in self.halo], 1)

    @cached
    def positions(self) -> int:
        return _offset([size - 1 for size in self.tile], self.position_step) + 1

    @property
    def rows(self) -> int:
        return self.positions if self.micro.along_filters else self.tile_filters

    @property
    def columns(self) -> int:
        return self.tile_filters if self.micro.along_filters else self.positions

    @property
    def strip_bytes(self) -> int:
        """The cache that a block's shared vectors take. Neighbouring taps of one phase read nearly the same lines."""
        width = self.micro.columns * FLOAT_BYTES
        if self.micro.along_filters:
            return self.block.terms * width
        return self.block.terms // self.block.taps[-1] * self.halo[-1].phases * (width + LINE_BYTES)

    @property
    def sums_row_step(self) -> int:
        return odd_lines((self.columns + self.micro.lanes) * FLOAT_BYTES)

    @property
    def panel_offset(self) -> int:
        if self.masks_taps:
            return round_up(self.micro.masks_offset + self.positions * WORD_BYTES, LINE_BYTES)
        if self.input_in_place:
            return 0
        if not self.is_planar:
            return round_up(self.halo_pixels * self.halo_step[-1], LINE_BYTES)
        return self.halo_channels * self.halo_channel_step

    @property
    def panel_bytes(self) -> int:
        filters = round_up(self.tile_filters, self.micro.columns) if self.micro.along_filters else self.tile_filters
        return 0 if self.filter_in_place else round_up(filters * self.block.terms * FLOAT_BYTES, LINE_BYTES)

    @cached
    def blocks(self) -> int:
        geometry, block = self.geometry, self.block
        return math.prod(map(ceil_div, (geometry.channels, *geometry.taps), (block.channels, *block.taps)))

    @property
    def keeps_panels(self) -> bool:
        return self.band > 1

    @property
    def kept_bytes(self) -> int:
        """Of the panels that are not in use, and need no place in the L2 cache."""
        return (self.blocks - 1) * self.panel_bytes if self.keeps_panels else 0

    @property
    def operands_offset(self) -> int:
        return self.panel_offset + self.panel_bytes + self.kept_bytes

    @property
    def operand_step(self) -> int:
        """From one of the epilogue's operands to the next. Each has a value for each of the task's filters."""
        return round_up(self.tile_filters * FLOAT_BYTES, LINE_BYTES)

    @property
    def sums_offset(self) -> int:
        return self.operands_offset + max(self.geometry.operands, 1) * self.operand_step  # scratch is never empty

    @cached
    def transposes_sums(self) -> bool:
        """Whether the epilogue needs them as [filter][position], in a second area, to store whole vectors."""
        geometry = self.geometry
        step = next(filter(None, reversed(geometry.output_step)), 0)
        is_across = self.micro.along_filters and abs(geometry.output_channel_step) > abs(step) > 0
        return is_across and not self.stores_transposed

    @property
    def transposed_row_step(self) -> int:
        return odd_lines((self.positions + self.micro.lanes) * FLOAT_BYTES)

    @cached
    def scratch_bytes(self) -> int:
        """Of one thread."""
        return self.transposed_offset + self.transposes_sums * self.tile_filters * self.transposed_row_step

    @cached
    def transposed_offset(self) -> int:
        keeps_sums = not self.writes_directly or self.blocks > 1
        return self.sums_offset + keeps_sums * round_up(self.rows, self.micro.rows) * self.sums_row_step

    def term_offsets(self) -> list[int]:
        """For each term of a block, where in the halo the tile's first position reads it."""
        by_axis = [
            [tap % axis.phases * phase_step + tap // axis.phases * axis.shift * step for tap in range(taps)]
            for axis, taps, phase_step, step in zip(
                self.halo, self.block.taps, self.phase_step, self.halo_step, strict=True
            )
        ]
        if self.input_in_place:
            parts = zip(self.block.taps, self.geometry.dilation, self.geometry.input_step, strict=True)
            by_axis = [[tap * dilation * step for tap in range(taps)] for taps, dilation, step in parts]
        channels = [channel * self.halo_channel_step for channel in range(self.block.channels)]
        return [sum(parts) for parts in itertools.product(channels, *by_axis)]

    def _position_offsets(self, steps: Sequence[int]) -> list[int]:
        return [_offset(position, steps) for position in itertools.product(*map(range, self.tile))]

    def output_offsets(self) -> list[int]:
        """For each row, where its results start."""
        if self.micro.along_filters:
            return self._position_offsets(self.geometry.output_step)
        return [filter * self.geometry.output_channel_step for filter in range(self.tile_filters)]

    def row_offsets(self) -> list[int]:
        """For each row, where its operand starts: a position's in the halo, or a filter's in the panel."""
        if self.micro.along_filters:
            return self._position_offsets(self.line_step)
        step = self.geometry.weight_filter_step if self.filter_in_place else self.block.terms * FLOAT_BYTES
        return [filter * step for filter in range(self.tile_filters)]

    def halo_rows(self) -> list[tuple[int, ...]]:
        """For each row of the halo, its offset there, then its first pixel's coordinates from the window's corner."""
        geometry, by_axis = self.geometry, []
        for i, axis in enumerate(self.halo):
            pixels = range(axis.length if i not in (AXES - 1, self.stacked_axis) else 1)
            by_axis.append([
                (phase * self.phase_step[i] + pixel * self.halo_step[i],
                 phase * geometry.dilation[i] + pixel * axis.stride)
                for pixel in pixels for phase in range(axis.phases)
            ])  # fmt: skip
        return [(sum(offset for offset, _ in row), *(at for _, at in row)) for row in itertools.product(*by_axis)]
