"""How the tiled family cuts a problem up, and where the pieces lie in a thread's scratch. Pure arithmetic.

A task is a tile of output positions times a range of filters. It goes through the reduction in blocks of terms (a term
is one channel at one tap). For each block it copies the input that the tile reads, the halo, to scratch as float32.
There every term is a constant offset from a position, so the main loop is a plain matrix product.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from haloconv._backends.cpu.machine import Machine
from haloconv._backends.cpu.records import AXES, FLOAT_BYTES, Geometry, geometry_of
from haloconv._problem import Problem, ceil_div, round_up

LINE_BYTES = 64
_BLOCK_TERMS = 288  # what a strip of vectors reads in so many terms, 18 KiB with AVX2, stays in a 32 KiB L1
_BLOCK_CHANNELS = 128  # the same for 1x1 filters, whose terms share no cache lines
_HALO_WIDTH = 128  # wider tiles are too flat: most of their halo is border
_MOST_IN_PLACE_FILTERS = 64  # more of them repay an aligned copy of channels-first input
_DEPTHWISE_SCRATCH_BYTES = 128 * 1024  # with so little arithmetic, the arrays stream through the same L2
_TILE_POSITIONS = (1024, 512, 256, 128, 64, 16, 4, 1)  # the smallest are for halos that fit no other way
_TILE_FILTERS = (512, 256, 128, 64, 32, 16)


def _even(total: int, limit: int, multiple: int = 1) -> int:
    """A size near `limit` that cuts `total` into nearly equal pieces."""
    return round_up(ceil_div(total, ceil_div(total, max(limit, 1))), multiple)


def _odd_lines(nbytes: int) -> int:
    """Rows that lie an odd number of cache lines apart spread over all of a cache's sets."""
    return (ceil_div(nbytes, LINE_BYTES) | 1) * LINE_BYTES


def _dense_steps(sizes: Sequence[int], innermost: int) -> tuple[int, ...]:
    return tuple(innermost * math.prod(sizes[i + 1 :]) for i in range(len(sizes)))


def _offset(indices: Sequence[int], steps: Sequence[int]) -> int:
    return sum(index * step for index, step in zip(indices, steps, strict=True))


@dataclass(frozen=True)
class MicroKernel:
    """The register tile: `rows` by `vectors` vectors of sums. It never depends on the image's size."""

    along_filters: bool  # a vector's lanes are filters and a row is a position; otherwise the reverse
    depthwise: bool  # each filter reads one channel of its own, so the groups are treated as one group's filters
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def _is_channels_last(problem: Problem) -> bool:
    """By the output, whose stores should be whole vectors; by the input, where the output is a single pixel."""
    for operand in problem.output, problem.input:
        if any(operand.strides[2:]):
            return operand.strides[1] == 1
    return False


def micro_kernel(problem: Problem, machine: Machine) -> MicroKernel:
    """Each tile leaves just enough registers for one term's operands, and has sums enough to hide the FMA's latency."""
    depthwise = problem.in_channels == problem.out_channels == 1
    filters = problem.groups if depthwise else problem.out_channels
    along_filters = _is_channels_last(problem) and filters >= machine.lanes
    if depthwise and not along_filters:
        rows, vectors = 1, 8  # filters share no input
    elif machine.registers == 32:
        rows, vectors = (6, 4) if along_filters else (8, 3)
    elif machine.lanes == 4:
        rows, vectors = 4, 2  # SSE has no FMA, so products need registers too
    else:
        rows, vectors = (6, 2) if along_filters else (4, 3)
    return MicroKernel(along_filters, depthwise, rows, vectors, machine.lanes)


@dataclass(frozen=True)
class Block:
    """A run of consecutive terms, in the order channel, then taps. A last, shorter block is a prefix of a full one.

    Blocks fix the order of the additions. They depend on the filter's shape alone, and so do a result's bits.
    """

    channels: int
    taps: tuple[int, ...]

    @property
    def terms(self) -> int:
        return self.channels * math.prod(self.taps)


def reduction_block(geometry: Geometry[int]) -> Block:
    room, taps = _BLOCK_TERMS, [1] * AXES
    for axis in reversed(range(AXES)):
        taps[axis] = _even(geometry.taps[axis], room)
        room = room // taps[axis] if taps[axis] == geometry.taps[axis] else 1
    room = min(room, _BLOCK_CHANNELS)
    multiple = 16 if room >= 16 else 1  # whole vectors of channels, at any width
    return Block(min(geometry.channels, _even(geometry.channels, room - room % multiple, multiple)), tuple(taps))


@dataclass(frozen=True)
class HaloAxis:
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
    def of(cls, outputs: int, taps: int, stride: int, dilation: int, any_pitch: bool) -> "HaloAxis":
        """With `any_pitch`, outputs need not read consecutive pixels, so the halo may keep the input's order."""
        common = math.gcd(stride, dilation)
        phases, shift = min(taps, stride // common), dilation // common
        length = outputs + (taps - 1) // phases * shift
        span = (outputs - 1) * stride + (taps - 1) * dilation + 1
        if any_pitch and span <= min(phases * length, taps * outputs):
            return cls(1, span, dilation, 1)
        return cls(phases, length, shift, stride) if phases * length < taps * outputs else cls(taps, outputs, 0, stride)


@dataclass(frozen=True)
class Tiling:
    """Scratch is `halo | panel | bias | gain | sums`, all float32. The panel is one block of the task's filters.

                  vectors along positions            vectors along filters
        halo      [channel][phases][pixel]           [phases][pixel][channel]
        panel     [filter][term], or in place        [strip of filters][term][filter]
        sums      [filter][position]                 [position][filter]

    Along positions, sums have the halo's pitch, so that a vector may run on from one row into the next. The positions
    between the rows are junk, which is computed and never stored. Where rows are wide enough, the main loop takes them
    one by one instead, and so can write the output itself.
    """

    geometry: Geometry[int]
    micro: MicroKernel
    block: Block
    filter_in_place: bool  # the main loop reads the caller's filter, with no panel
    input_is_ready: bool  # float32, with no prologue and no padding, and a copy would not pay
    direct_item_bytes: int | None  # the output's, if writing an element twice is harmless
    tile: tuple[int, ...]
    tile_filters: int

    @property
    def groups(self) -> int:
        return 1 if self.micro.depthwise else self.geometry.groups

    @property
    def filters(self) -> int:
        return self.geometry.groups if self.micro.depthwise else self.geometry.filters

    @property
    def tiles(self) -> int:
        return math.prod(map(ceil_div, self.geometry.out_size, self.tile))

    @property
    def filter_ranges(self) -> int:
        return self.groups * ceil_div(self.filters, self.tile_filters)

    @cached_property
    def halo(self) -> tuple[HaloAxis, ...]:
        parts = zip(self.tile, self.block.taps, self.geometry.stride, self.geometry.dilation, strict=True)
        return tuple(HaloAxis.of(*each, self.micro.along_filters) for each in parts)

    @cached_property
    def writes_directly(self) -> bool:
        """Whether the main loop stores whole vectors to the output, with no junk among its positions."""
        geometry, lanes = self.geometry, self.micro.lanes
        if self.micro.along_filters:
            return geometry.output_channel_step == self.direct_item_bytes and self.filters % lanes == 0
        width = self.tile[-1]
        # Each line then ends on a whole vector, and must have enough of them to hide the FMA's latency.
        suits_lines = (
            round_up(width, lanes) <= self.halo[-1].length + width // 16 and width * self.micro.rows >= 7 * lanes
        )
        suits = width >= lanes and (math.prod(self.tile) == width or suits_lines)
        return suits and geometry.output_step[-1] == self.direct_item_bytes

    @property
    def by_lines(self) -> bool:
        """Whether the main loop takes one line of the tile at a time."""
        return self.writes_directly and not self.micro.along_filters

    @property
    def line_step(self) -> tuple[int, ...]:
        """From one line's input to the next one's."""
        return self._input_steps if self.input_in_place else self.halo_step

    @property
    def _input_steps(self) -> tuple[int, ...]:
        return tuple(map(operator.mul, self.geometry.stride, self.geometry.input_step))

    @property
    def least_extent(self) -> tuple[int, ...]:
        """Of a last tile, which starts early if need be, and so does some outputs again."""
        if not self.writes_directly:
            return (1,) * AXES
        if not self.micro.along_filters:
            return (*[1] * (AXES - 1), self.micro.lanes)
        return tuple(size if math.prod(self.tile[:i]) > 1 else 1 for i, size in enumerate(self.tile))

    @cached_property
    def input_in_place(self) -> bool:
        """Whether the main loop reads the caller's input, with no halo."""
        geometry = self.geometry
        if not (self.input_is_ready and self.writes_directly):
            return False
        if self.micro.along_filters:
            return not self.micro.depthwise or geometry.input_channel_step == FLOAT_BYTES
        return self._input_steps[-1] == FLOAT_BYTES

    @property
    def halo_channels(self) -> int:
        return self.tile_filters if self.micro.depthwise else self.block.channels

    @property
    def halo_pixels(self) -> int:
        return math.prod(axis.phases * axis.length for axis in self.halo)

    @cached_property
    def halo_channel_step(self) -> int:
        if self.input_in_place:
            return self.geometry.input_channel_step
        if self.micro.along_filters:
            return FLOAT_BYTES
        return _odd_lines((self.halo_pixels + self.micro.lanes) * FLOAT_BYTES)  # the last vector overhangs

    @cached_property
    def halo_step(self) -> tuple[int, ...]:
        pixel_bytes = FLOAT_BYTES * (self.halo_channels if self.micro.along_filters else 1)
        return _dense_steps([axis.length for axis in self.halo], pixel_bytes)

    @cached_property
    def phase_step(self) -> tuple[int, ...]:
        return _dense_steps([axis.phases for axis in self.halo], self.halo[0].length * self.halo_step[0])

    @cached_property
    def position_step(self) -> tuple[int, ...]:
        """In positions, junk included."""
        if self.by_lines:
            return _dense_steps([*self.tile[:-1], round_up(self.tile[-1], self.micro.lanes)], 1)
        return _dense_steps(self.tile if self.micro.along_filters else [axis.length for axis in self.halo], 1)

    @cached_property
    def positions(self) -> int:
        return _offset([size - 1 for size in self.tile], self.position_step) + 1

    @property
    def rows(self) -> int:
        return self.positions if self.micro.along_filters else self.tile_filters

    @property
    def columns(self) -> int:
        return self.tile_filters if self.micro.along_filters else self.positions

    @property
    def sums_row_step(self) -> int:
        return _odd_lines((self.columns + self.micro.lanes) * FLOAT_BYTES)

    @property
    def panel_offset(self) -> int:
        if self.input_in_place:
            return 0
        if self.micro.along_filters:
            return round_up(self.halo_pixels * self.halo_step[-1], LINE_BYTES)
        return self.halo_channels * self.halo_channel_step

    @property
    def bias_offset(self) -> int:
        filters = round_up(self.tile_filters, self.micro.columns) if self.micro.along_filters else self.tile_filters
        panel_bytes = 0 if self.filter_in_place else filters * self.block.terms * FLOAT_BYTES
        return self.panel_offset + round_up(panel_bytes, LINE_BYTES)

    @property
    def gain_offset(self) -> int:
        return self.bias_offset + round_up(self.tile_filters * FLOAT_BYTES, LINE_BYTES)

    @property
    def sums_offset(self) -> int:
        return self.gain_offset + round_up(self.tile_filters * FLOAT_BYTES, LINE_BYTES)

    @cached_property
    def scratch_bytes(self) -> int:
        """Of one thread."""
        keeps_sums = not self.writes_directly or self.block.terms < self.geometry.channels * math.prod(
            self.geometry.taps
        )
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
            if self.input_in_place:
                return self._position_offsets(self._input_steps)
            parts = zip(self.geometry.stride, self.halo, self.halo_step, strict=True)
            return self._position_offsets([stride // axis.stride * step for stride, axis, step in parts])
        step = self.geometry.weight_filter_step if self.filter_in_place else self.block.terms * FLOAT_BYTES
        return [filter * step for filter in range(self.tile_filters)]

    def halo_rows(self) -> list[tuple[int, ...]]:
        """For each row of the halo, its offset there, then its first pixel's coordinates from the window's corner."""
        geometry, by_axis = self.geometry, []
        for i, axis in enumerate(self.halo):
            pixels = range(axis.length if i < AXES - 1 else 1)
            by_axis.append([
                (phase * self.phase_step[i] + pixel * self.halo_step[i],
                 phase * geometry.dilation[i] + pixel * axis.stride)
                for pixel in pixels for phase in range(axis.phases)
            ])  # fmt: skip
        return [(sum(offset for offset, _ in row), *(at for _, at in row)) for row in itertools.product(*by_axis)]


def term_step(geometry: Geometry[int]) -> int | None:
    """The bytes between a filter's consecutive terms, if they are evenly spaced, as in OIHW."""
    sizes = (geometry.channels, *geometry.taps)
    steps = (geometry.weight_channel_step, *geometry.weight_step)
    spans = [(size, step) for size, step in zip(sizes, steps, strict=True) if size > 1]
    if all(outer == size * step for (_, outer), (size, step) in itertools.pairwise(spans)):
        return spans[-1][1] if spans else FLOAT_BYTES
    return None


def _tile(geometry: Geometry[int], micro: MicroKernel, positions: int) -> tuple[int, ...]:
    """A box of about so many positions, filled from the innermost axis."""
    *outer_sizes, out_width = geometry.out_size
    if math.prod(geometry.taps[:-1]) > 1:
        width = _even(out_width, min(positions, _HALO_WIDTH))
    else:
        whole_strips = micro.rows if micro.along_filters else micro.columns
        width = min(out_width, _even(out_width, positions, min(positions, whole_strips)))
    tile = [width]
    for size in reversed(outer_sizes):
        tile.insert(0, _even(size, positions // math.prod(tile)))
    return tuple(tile)


def tilings(problem: Problem, machine: Machine) -> Iterator[Tiling]:
    """Those worth costing. There is always one, since a single position's scratch is small."""
    geometry, micro = geometry_of(problem), micro_kernel(problem, machine)
    block = reduction_block(geometry)
    in_place = not micro.along_filters and problem.weight.dtype == "float32" and term_step(geometry) == FLOAT_BYTES
    filters = geometry.groups if micro.depthwise else geometry.filters
    multiple = micro.columns if micro.along_filters else micro.rows
    most = round_up(filters, micro.lanes if micro.along_filters else 1)
    budget = _DEPTHWISE_SCRATCH_BYTES if micro.depthwise else machine.l2_bytes * 7 // 8
    ready = problem.input.dtype == "float32" and not (problem.transforms_input or problem.upsamples)
    ready &= all(axis.padded_size == axis.size for axis in problem.axes)
    ready &= micro.along_filters or filters <= _MOST_IN_PLACE_FILTERS
    ways = in_place, ready, None if problem.residual else problem.output.item_bytes
    tiles = dict.fromkeys(_tile(geometry, micro, positions) for positions in _TILE_POSITIONS)
    for tile_filters in dict.fromkeys(min(most, _even(filters, limit, multiple)) for limit in _TILE_FILTERS):
        options = (Tiling(geometry, micro, block, *ways, tile, tile_filters) for tile in tiles)
        fitting = (tiling for tiling in options if tiling.scratch_bytes <= budget or math.prod(tiling.tile) == 1)
        yield from itertools.islice(fitting, 4)  # past the largest few, overheads only grow
