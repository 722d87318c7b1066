"""The shared memory and threads of `gradient/filter_gradient.cu`, whose two arrays each have a halo kernel's loader."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

from haloconv._backends.cuda.common.alignment import Alignment
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.halo.access import ASYNC, REGISTERS, TMA, TRANSPOSING, Access, Use, access_of
from haloconv._backends.cuda.halo.layout import BARRIER_BYTES, MOST_TASKS, HaloConfig, Layout
from haloconv._backends.cuda.halo.tiling import Shape, phases
from haloconv._core.caches import cached
from haloconv._core.problem import Axis, Problem, ceil_div, round_up

SLAB = 64  # channels: the side of a warpgroup's slab
_ROW_BYTES = 128  # of a stage with whole slabs
_LONG_PIECE_PIXELS = 128
_LEAST_OVERLAPPING_STAGES = 4


class GradientConfig(NamedTuple):
    piece_rows: int  # 8 or 1
    piece_pixels: int
    filter_warpgroups: int
    column_warpgroups: int
    slabs: int
    input_warps: int = 0  # that load; none where the TMA does it all
    gradient_warps: int = 0
    stages: int = 2  # in pieces
    raw_stages: int = 2
    outer_axes: int = 0  # see `halo/tiling.cuh`
    slab_columns: int = SLAB  # or half of that, for `wgmma` where slabs are taps


@dataclass(frozen=True)
class ArrayLayout(Layout):
    """The halo kernel's own layout, for its loader alone."""

    loader_registers: int = 128
    may_narrow: bool = False

    @property
    def registers(self) -> tuple[int, int]:
        return self.loader_registers, self.loader_registers

    @cached
    def narrows(self) -> bool:
        return self.may_narrow

    @property
    def loaded_parts(self) -> int:
        """Channels that are absent need no zeros, as nothing that they reach is stored."""
        parts = ceil_div(self.access.layer.in_channels, 1 if self.access.pixel_major else self.access.unit_channels)
        return min(super().loaded_parts, 1 << (parts - 1).bit_length())

    @property
    def nbytes(self) -> int:
        return self.config.halo_stages * self.halo_bytes + round_up(self.config.raw_stages * self.raw_bytes, 1024)

    @property
    def barrier_bytes(self) -> int:
        return BARRIER_BYTES * (self.config.halo_stages + self.config.raw_stages)

    @property
    def fits_registers(self) -> bool:
        least = {REGISTERS: 1, TRANSPOSING: self.tasks}.get(self.config.loader, 0)
        return self.tasks <= MOST_TASKS and self.batch_tasks >= least


@functools.lru_cache(maxsize=64)
def as_input(problem: Problem) -> Problem:
    """The output's gradient is loaded as the input of a 1x1 filter would be."""
    gradient = problem.output
    weight = replace(problem.weight, shape=(gradient.shape[1], problem.out_channels, *[1] * len(problem.axes)))
    return Problem(tuple(Axis(size, 1) for size in gradient.shape[2:]), gradient, weight, gradient, problem.groups)


@functools.lru_cache(maxsize=64)
def bundled(problem: Problem) -> Problem:
    """As the loaders see it: with as many groups in one as fit a slab. Threads store runs of four channels."""
    fitting = SLAB // max(problem.in_channels, problem.out_channels) if problem.in_channels % 4 == 0 else 1
    count = max((n for n in range(2, fitting + 1) if problem.groups % n == 0), default=1)
    filters, channels, *taps = problem.weight.shape
    weight = replace(problem.weight, shape=(filters, channels * count, *taps))
    return replace(problem, weight=weight, groups=problem.groups // count)


def accesses(layer: Problem, target: Target, alignment: Alignment, config: GradientConfig) -> tuple[Access, Access]:
    """With the loaders of the GPU's own halo kernel, whichever way it multiplies."""
    of_input = Alignment(alignment.input_run, tma_input=alignment.tma_input)
    of_gradient = Alignment(alignment.output_run, tma_input=alignment.tma_output)
    kernel, use = "wgmma" if target.rates.wgmma_rate else "mma", Use(0, config.piece_rows > 1, rounds_itself=True)
    return (
        access_of(kernel, bundled(layer), target, of_input, use._replace(outer_axes=config.outer_axes)),
        access_of(kernel, as_input(bundled(layer)), target, of_gradient, use),
    )


@dataclass(frozen=True)
class Stages:
    kernel: str
    accesses: tuple[Access, Access]
    config: GradientConfig

    @cached
    def shape(self) -> Shape:
        return Shape(self.config.piece_rows, self.config.piece_pixels, 1, 1, SLAB, self.config.piece_pixels)

    @cached
    def loaders(self) -> tuple[str, ...]:
        return tuple(access.loaders(access.tiling(self.shape))[0] for access in self.accesses)

    @cached
    def narrows(self) -> bool:
        """As in `halo/tiling.cuh`, but here the spare columns are not multiplied."""
        by_boxes = set(self.loaders) == {TMA} and all(access.along_channels for access in self.accesses)
        return by_boxes and self.kernel == "wgmma"

    @property
    def slabs_are_taps(self) -> bool:
        return self.accesses[0].taps > 1

    @property
    def tile_taps(self) -> int:
        return self.config.column_warpgroups * self.config.slabs if self.slabs_are_taps else 1

    @property
    def columns(self) -> int:
        return self.config.slab_columns * self.config.column_warpgroups * self.config.slabs

    @property
    def row_bytes(self) -> tuple[int, int]:
        """Of each array's stages."""
        return _ROW_BYTES * self.config.slab_columns // SLAB, _ROW_BYTES

    @property
    def channels(self) -> tuple[int, int]:
        """Of a tile: of the input, and of the gradient."""
        return self.columns // self.tile_taps, SLAB * self.config.filter_warpgroups

    @property
    def chunks(self) -> tuple[int, ...]:
        """The stages that those take for a piece."""
        pairs = zip(self.channels, self.row_bytes, strict=True)
        return tuple(count * self.accesses[0].operand_bytes // row_bytes for count, row_bytes in pairs)

    @property
    def warpgroups(self) -> int:
        return self.config.filter_warpgroups * self.config.column_warpgroups

    @property
    def asking_warps(self) -> int:
        """Of the TMA. One alone does not keep up with short pieces."""
        if set(self.loaders) == {TMA} and self.config.piece_pixels < _LONG_PIECE_PIXELS:
            return 2
        return int(any(loader not in (ASYNC, REGISTERS) for loader in self.loaders))

    @property
    def overlap(self) -> bool:
        """Whether a piece's products start before the last one's end, which keeps one more stage from the loaders."""
        return self.kernel == "wgmma" and self.config.stages >= _LEAST_OVERLAPPING_STAGES

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups + 32 * (self.asking_warps + self.config.input_warps + self.config.gradient_warps)

    @property
    def registers(self) -> int:
        return min(512 // ceil_div(self.threads, 128) // 8 * 8, 248)

    @cached
    def arrays(self) -> tuple[ArrayLayout, ...]:
        config, layouts = self.config, []
        loading = config.input_warps, config.gradient_warps
        parts = zip(self.accesses, self.loaders, loading, self.chunks, self.row_bytes, strict=True)
        for access, loader, warps, chunks, row_bytes in parts:
            warps += 1 + (loader in (TMA, TRANSPOSING))  # the halo kernel counts its filter's warp too
            halo = HaloConfig(self.shape, loader, warps, row_bytes, 1, 0, 0)
            raw_stages = config.raw_stages * (loader == TRANSPOSING)
            halo = halo._replace(halo_stages=config.stages * chunks, filter_stages=0, raw_stages=raw_stages)
            layouts.append(ArrayLayout(access, halo, self.registers, self.narrows))
        return tuple(layouts)

    @cached
    def piece_bytes(self) -> int:
        return sum(count * array.halo_bytes for array, count in zip(self.arrays, self.chunks, strict=True))

    @property
    def shared_bytes(self) -> int:
        """[the input's stages, raw stages][the gradient's stages, raw stages][the barriers of each]"""
        return sum(array.nbytes + array.barrier_bytes for array in self.arrays)

    @cached
    def slab_apart_bytes(self) -> int | None:
        """From one of a warpgroup's slabs to the next, if one product can take them all."""
        array, (y, x) = self.arrays[0], self.accesses[0].axes
        if not self.slabs_are_taps:
            return None if array.access.pixel_major and self.config.piece_pixels > SLAB else array.halo_bytes
        slots = []
        for r, s in itertools.product(range(y.taps), range(x.taps)):
            (row, y_phase), (column, x_phase) = divmod(r * y.dilation, y.stride), divmod(s * x.dilation, x.stride)
            slots.append(
                (y_phase * phases(x) + x_phase) * array.tiling.phase_slots + column * array.tiling.halo[0] + row
            )
        starts = (min(start, len(slots) - self.tile_taps) for start in range(0, len(slots), self.tile_taps))
        slots = [slot for start in starts for slot in slots[start : start + self.tile_taps]]
        gaps = {b - a for i, (a, b) in enumerate(itertools.pairwise(slots), start=1) if i % self.config.slabs}
        return gaps.pop() * self.row_bytes[0] if len(gaps) == 1 and min(gaps) > 0 else None

    @property
    def product_slabs(self) -> int:
        return self.config.slabs if self.slab_apart_bytes else 1

    @cached
    def grid(self) -> tuple[int, int, int, int]:
        """Tiles of taps, of channels and of filters, and groups."""
        problem, (channels, filters) = self.accesses[0].layer, self.channels
        tiles = ceil_div(problem.in_channels, channels), ceil_div(problem.out_channels, filters)
        halo_taps = self.accesses[0].taps
        return problem.taps // halo_taps * ceil_div(halo_taps, self.tile_taps), *tiles, problem.groups
