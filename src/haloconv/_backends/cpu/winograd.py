"""Winograd's F(2x2, 3x3) and F(4x4, 3x3): how they cut a problem up, and what that costs. Pure arithmetic.

A patch is 2x2 outputs, which take 16 multiplications for each channel and filter in place of 36; or 4x4, which take
36 in place of 144. Its pixels and the filter's taps are each transformed into so many numbers, one for each plane. A
plane is a matrix product of its own:

    halo --> inputs [plane][patch][term]  x  packed [plane][term][filter]  =  products [plane][patch][filter] --> sums

A term is a channel at one tap in depth. A task transforms its tile's input once, and then takes its filters in chunks.
The halo and the sums are those of a `Tiling` with one block and one chunk, and so are the routines around them.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from haloconv._backends.cpu.blocking import Block, MicroKernel, along_filters_tile, even_part
from haloconv._backends.cpu.choices import Choice
from haloconv._backends.cpu.gradients import InputAsFilter
from haloconv._backends.cpu.machine import Machine, Target
from haloconv._backends.cpu.records import FLOAT_BYTES, WORD_BYTES, Geometry, geometry_of
from haloconv._backends.cpu.tiling import LINE_BYTES, Tiling, copy_changes_input, odd_lines
from haloconv._core.caches import cached
from haloconv._core.folding import digits_of
from haloconv._core.problem import Problem, ceil_div, round_up

TAPS = 9
_FEWEST_CHANNELS = 16
_MOST_TERMS = 4096  # so that the smallest tile's scratch is under the limit
_MOST_SCRATCH_BYTES = 4 * 2**20  # a tile of many channels needs that to repay its reading of the filter
_CHUNK_FILTERS = 64
_MOST_TERMS_AT_A_TIME = 64  # longer sums round worse
_TILE_PATCHES = (144, 96, 72, 48, 36, 24, 12, 4, 1)
_WIDEST_TILES = (8, 16, 32)  # in patches

# As in `choices.py`, a typical core will do. All but the first two are for one vector.
_TASK_CYCLES = 1500
_ROW_CYCLES = 100  # of the halo, or of the output
_FMA_CYCLES = 0.65
_DIRECT_FMA_CYCLES = 0.8  # of the tiled family
_FILTER_CYCLES = 6  # the wait for the packed filter, which each tile reads anew
_COPY_CYCLES = 8
_TRANSFORM_CYCLES = 2.5  # for each plane, as is the next
_PACK_CYCLES = 25
_SPILL_SHARE = 0.1  # of a task's time, which is lost for each L2 cache that its scratch fills


def planes_of(side: int) -> int:
    return (side + 2) ** 2


class Packing(NamedTuple):
    """[group][strip of filters], each the planes and then the filter as it is, for sums that are not finite."""

    groups: int
    filters: int
    channels: int
    terms: int
    columns: int
    planes: int

    @property
    def strips(self) -> int:
        return self.groups * ceil_div(self.filters, self.columns)

    @property
    def plane_step(self) -> int:
        return odd_lines(self.terms * self.columns * FLOAT_BYTES)

    @property
    def strip_step(self) -> int:
        return (self.planes + TAPS) * self.plane_step

    @property
    def nbytes(self) -> int:
        """The first word says where the strips start, which was a whole line when they were written."""
        return 2 * LINE_BYTES + self.strips * self.strip_step


def _terms(geometry: Geometry[int]) -> int:
    return geometry.channels * math.prod(geometry.taps) // TAPS


@dataclass(frozen=True)
class Layout:
    """Scratch is `the tiling's | inputs | products | zeros | peaks | marks`. The last two serve patches of 4x4."""

    tiling: Tiling
    side: int  # of a patch

    @property
    def planes(self) -> int:
        return planes_of(self.side)

    @cached
    def patches(self) -> int:
        return math.prod(self.tiling.tile) // self.side**2

    @property
    def terms_at_a_time(self) -> int:
        return even_part(_terms(self.tiling.geometry), _MOST_TERMS_AT_A_TIME)

    @property
    def inputs_offset(self) -> int:
        return round_up(self.tiling.scratch_bytes, LINE_BYTES)

    @property
    def input_row_step(self) -> int:
        """The last vector of channels overhangs."""
        geometry = self.tiling.geometry
        return odd_lines((_terms(geometry) + -geometry.channels % self.tiling.micro.lanes) * FLOAT_BYTES)

    @property
    def input_plane_step(self) -> int:
        return odd_lines(self.patches * self.input_row_step)

    @property
    def products_offset(self) -> int:
        return self.inputs_offset + self.planes * self.input_plane_step

    @property
    def product_plane_step(self) -> int:
        return odd_lines(round_up(self.patches, self.tiling.micro.rows) * self.tiling.sums_row_step)

    @property
    def zeros_offset(self) -> int:
        return self.products_offset + self.planes * self.product_plane_step

    @property
    def peaks_offset(self) -> int:
        """The largest magnitude among the channels of each of the halo's pixels."""
        return self.zeros_offset + self.tiling.geometry.channels * FLOAT_BYTES

    @property
    def marks_offset(self) -> int:
        """A word for each patch, with a bit for each output that is to be summed directly."""
        return self.peaks_offset + self.tiling.halo_pixels * FLOAT_BYTES

    @cached
    def scratch_bytes(self) -> int:
        return round_up(self.marks_offset + self.patches * WORD_BYTES, LINE_BYTES)

    def patch_positions(self) -> Iterator[int]:
        *images, height, width = self.tiling.tile
        corners = itertools.product(range(0, math.prod(images) * height, self.side), range(0, width, self.side))
        return (row * width + column for row, column in corners)


@dataclass(frozen=True)
class Packer(Choice):
    """The work of packing, a strip for each task."""

    format: Packing

    @property
    def tasks(self) -> int:
        return self.format.strips

    @property
    def cycles(self) -> float:
        vectors = self.tasks * self.format.terms * self.format.columns / self.target.machine.lanes
        return vectors * self.format.planes * _PACK_CYCLES


@dataclass(frozen=True)
class Winograd(Choice):
    layout: Layout
    task_filters: int

    kernel: ClassVar[str] = "winograd"

    @cached
    def packing(self) -> Packing:
        geometry, columns = self.layout.tiling.geometry, self.layout.tiling.micro.columns
        return Packing(
            geometry.groups, geometry.filters, geometry.channels, _terms(geometry), columns, self.layout.planes
        )

    @property
    def packed_bytes(self) -> int:
        return self.packing.nbytes

    @property
    def input_in_place(self) -> bool:
        """Whether the transform reads the caller's pixels. Large patches need the halo, to find faint windows."""
        problem, tiling, geometry = self.problem, self.layout.tiling, self.layout.tiling.geometry
        has_vectors = geometry.input_channel_step == FLOAT_BYTES and geometry.channels % tiling.micro.lanes == 0
        is_plain = problem.taps == TAPS and all(axis.mode == "zeros" for axis in problem.axes)
        return has_vectors and is_plain and self.layout.side == 2 and not copy_changes_input(problem)

    @property
    def writes_directly(self) -> bool:
        """Whether the products' transform stores whole vectors to the output."""
        problem, tiling = self.problem, self.layout.tiling
        is_channels_last = tiling.geometry.output_channel_step == problem.output.item_bytes
        return is_channels_last and tiling.filters % tiling.micro.lanes == 0 and not problem.residual

    @cached
    def packer(self) -> Packer:
        return Packer(self.problem, self.target, self.packing)

    @property
    def filter_ranges(self) -> int:
        return self.packing.groups * ceil_div(self.packing.filters, self.task_filters)

    @cached
    def tasks(self) -> int:
        return self.layout.tiling.tiles * self.filter_ranges

    @property
    def scratch_bytes(self) -> int:
        return self.layout.scratch_bytes

    @cached
    def cycles(self) -> float:
        layout, tiling, terms = self.layout, self.layout.tiling, self.packing.terms
        lanes, rows = tiling.micro.lanes, round_up(layout.patches, tiling.micro.rows)
        vectors = ceil_div(min(self.task_filters, tiling.filters), lanes)
        lines = (tiling.halo_pixels + tiling.positions * vectors / 4) / tiling.tile[-1]
        copied = tiling.halo_pixels * ceil_div(tiling.halo_channels, lanes) + tiling.positions * vectors
        transformed = layout.planes * layout.patches * (ceil_div(terms, lanes) + vectors)
        task = layout.planes * terms * vectors * (rows * _FMA_CYCLES + _FILTER_CYCLES)
        task += _TASK_CYCLES + lines * _ROW_CYCLES + copied * _COPY_CYCLES + transformed * _TRANSFORM_CYCLES
        return self.tasks * task * (1 + _SPILL_SHARE * layout.scratch_bytes / self.target.machine.l2_bytes)

    @property
    def seconds(self) -> float:
        return super().seconds + self.packer.seconds

    @property
    def settings(self) -> dict[str, Any]:
        return {"positions": list(self.layout.tiling.tile), "filters": self.task_filters, "patch": self.layout.side}

    def explain(self) -> dict[str, str]:
        micro, box, side = self.layout.tiling.micro, self.layout.tiling.box_text, self.layout.side
        return {
            "tile": f"{box} positions by {self.task_filters} filters, in patches of {side}x{side}",
            "vectors": f"{micro.rows} patches by {micro.columns} filters in registers",
            "split": self._split(),
            "filter": f"packed as Winograd's {self.layout.planes} planes, and as it is",
        }


def why_not(problem: Problem) -> str | None:
    if [(axis.taps, axis.stride, axis.dilation) for axis in problem.axes[-2:]] != [(3, 1, 1)] * 2:
        return "its last two axes have 3 taps, with no stride or dilation"
    if isinstance(problem, InputAsFilter):
        return "it packs a call's weight, and here the input serves as the filter"
    if min(problem.in_channels, digits_of(problem)[0].base) < _FEWEST_CHANNELS or not problem.multiplies:
        return f"it is for groups with at least {_FEWEST_CHANNELS} input and output channels"
    if problem.terms > _MOST_TERMS * TAPS:
        return f"it takes at most {_MOST_TERMS} input channels, counting each tap in depth"
    return None


@functools.lru_cache(maxsize=2)  # `pays` and then the planner ask for the same problem
def _layouts(problem: Problem, machine: Machine, side: int) -> list[Layout]:
    geometry, (rows, vectors) = geometry_of(problem), along_filters_tile(machine)
    micro = MicroKernel(True, False, rows, min(vectors, ceil_div(geometry.filters, machine.lanes)), machine.lanes, 1)
    chunk = min(_CHUNK_FILTERS // micro.columns * micro.columns, round_up(geometry.filters, micro.columns))
    *outer, height, width = geometry.out_size
    tiles: dict[tuple[int, ...], None] = {}
    for patches, widest in itertools.product(_TILE_PATCHES, _WIDEST_TILES):
        tile = [even_part(ceil_div(width, side), min(patches, widest))]
        for size in ceil_div(height, side), *reversed(outer):
            tile.insert(0, even_part(size, patches // math.prod(tile)))
        tiles[*tile[:-2], side * tile[-2], side * tile[-1]] = None
    block = Block(geometry.channels, geometry.taps)
    layouts = (Layout(Tiling(geometry, micro, block, True, False, None, False, tile, chunk), side) for tile in tiles)
    return [layout for layout in layouts if layout.scratch_bytes <= _MOST_SCRATCH_BYTES]


def _with_side(side: int, problem: Problem, target: Target) -> list[Winograd]:
    """Filters are shared out only where tiles are too few for the threads."""
    found = []
    for layout in _layouts(problem, target.machine, side):
        tiling = layout.tiling
        ranges = {1, ceil_div(target.cores, tiling.tiles * tiling.groups), min(2, target.cores)}
        counts = {round_up(ceil_div(tiling.filters, count), tiling.tile_filters) for count in ranges}
        found += [Winograd(problem, target, layout, count) for count in sorted(counts)]
    return found


def _sides(problem: Problem) -> tuple[int, ...]:
    """Larger patches round more than float32 does. The better side follows the batch, and changes the bits."""
    return (2,) if problem.precision == "fp32" or problem.batch_invariant else (2, 4)


def _cycles_alone(side: int, problem: Problem, machine: Machine) -> float:
    """On one thread, with the packing."""
    best = min(_with_side(side, problem, Target(machine, 1)), key=lambda choice: choice.cycles)
    return best.cycles + best.packer.cycles


def candidates(problem: Problem, target: Target, wide: bool) -> list[Winograd]:
    """The count of threads has no say in the usual side."""
    sides = _sides(problem)
    if len(sides) > 1 and not wide:
        sides = (min(sides, key=lambda side: _cycles_alone(side, problem, target.machine)),)
    return [choice for side in sides for choice in _with_side(side, problem, target)]


def pays(problem: Problem, machine: Machine) -> bool:
    direct = problem.output.size * problem.terms / machine.lanes * _DIRECT_FMA_CYCLES
    return any(_cycles_alone(side, problem, machine) < direct for side in _sides(problem))
