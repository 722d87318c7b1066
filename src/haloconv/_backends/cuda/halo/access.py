"""How a halo kernel can reach each array of a layer, given their alignment: by TMA, or by threads and how widely."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from haloconv._backends.cuda.common import geometry
from haloconv._backends.cuda.common.alignment import Alignment, tma_reaches
from haloconv._backends.cuda.common.operands import operand_type
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.halo.tiling import FLAT, Planes, Shape, Tiling, joins_row_taps, launched, reach
from haloconv._backends.cuda.pack import Packing
from haloconv._core.caches import cached
from haloconv._core.problem import Axis, Operand, Problem, ceil_div, round_up

# In the order of the enum in `loaders.cuh`.
TMA, REWRITING, TRANSPOSING, ASYNC, REGISTERS = LOADERS = (
    "TMA",
    "TMA, rewritten",
    "TMA, transposed",
    "cp.async",
    "registers",
)
# The driver's limits on a tensor map.
TMA_BOX = 256  # the longest side of what one copy moves
_TMA_STEP = 8  # from one pixel that it takes to the next
_PICKED_TAPS = range(3, TMA_BOX // 16, 2)


class Use(NamedTuple):
    """What a kernel asks of its stages."""

    outer_axes: int = 0  # see `tiling.cuh`
    needs_slots: bool = False  # which rules out `pixel_major`
    rounds_itself: bool = False  # so that float32 arrives as it is
    gathers: bool = False  # see `wgmma_loop.cuh`; only where `can_gather`
    picks: bool = False  # see `picked_rows.cuh`; only where `can_pick`


class Access:
    """`access_of` makes one."""

    def __init__(self, kernel: str, layer: Problem, target: Target, alignment: Alignment, use: Use) -> None:
        self.kernel, self.given, self.target, self.alignment, self.use = kernel, layer, target, alignment, use
        self.layer = own = launched(layer)
        self.outer_axes, x = use.outer_axes, own.axes[-1]
        # Those that tiles are cut along, as one halo sees them.
        self.axes = tuple(replace(a, taps=1) if i < use.outer_axes else a for i, a in enumerate(own.axes[-2:]))
        # An outer tap moves a halo along its rows by a multiple of this, and a parity by one.
        keeps_aligned = math.gcd(x.dilation, x.pad_before) if use.outer_axes == 2 else int(geometry.is_subpixel(layer))
        self.taps = self.axes[0].taps * self.axes[1].taps
        self.outer_taps = own.taps // self.taps
        self.is_ragged = layer.is_ragged
        self.tiled_filters = own.digits[0].base if self.is_ragged else own.out_channels  # no tile spans two such runs
        self.subpixel = geometry.is_subpixel(layer)
        self.joins_row_taps = joins_row_taps(layer)
        self.along_channels, self.channels_last_output = map(geometry.is_channels_last, (own.input, own.output))

        self.operand, self.planes = (own.input.dtype, 1) if use.rounds_itself else operand_type(layer)
        self.is_fp8 = layer.allows_fp8
        self.operand, self.planes = ("e4m3", 1) if self.is_fp8 else (self.operand, self.planes)
        self.splits = self.planes > 1  # float32 goes in parts, for which a thread keeps a second set of accumulators
        self.operand_bytes = 4 if self.operand in ("tf32", "float32") else 2  # in a halo's slot: see `tiling.cuh`
        self.unit_channels = 16 // self.operand_bytes

        self.mends = any(axis.mode != "zeros" for axis in self.axes)  # the TMA pads with zeros alone
        self.has_tma = kernel == "wgmma"
        # A tensor map has an axis for groups or for depth, but not for both.
        maps_images = self.has_tma and (layer.groups == 1 or len(own.axes) == 2)
        self._tma_stores = maps_images and alignment.tma_output
        self._tma_loads = (
            maps_images
            and alignment.tma_input
            and not self.joins_row_taps
            and all(axis.upsample == 1 and axis.stride <= _TMA_STEP for axis in self.axes)
            and (not self.mends or (not use.outer_axes and all(map(self._can_mend, self.axes))))
            and (self.along_channels or keeps_aligned * own.input.item_bytes % 16 == 0)
        )

        if self.along_channels:
            self.input_run = math.gcd(alignment.input_run, self.unit_channels, own.in_channels)
        else:
            self.input_run = math.gcd(alignment.input_run, keeps_aligned) if geometry.keeps_runs(x) else 1
        is_planar = geometry.is_pointwise(own) and len(own.axes) == 2 and not (self.along_channels or own.prologue)
        self.can_gather, self.gathers = is_planar and self._tma_loads and self.operand == "tf32", use.gathers
        # Whether NCHW pixels can go to the tensor cores as they lie, which transpose 16-bit matrices themselves.
        self.pixel_major = use.gathers or (
            is_planar
            and own.input.dtype == self.operand
            and not use.needs_slots
            and (self.input_run >= 4 or self.operand_bytes == 4)
            and target.capability >= 80
        )

    def _can_mend(self, axis: Axis) -> bool:
        """Channels-last padding is fetched in whole units. In NCHW, what it shows must be in the same box."""
        if self.along_channels:
            return axis.stride == 1 and self.layer.in_channels % self.unit_channels == 0
        widest = {"zeros": math.inf, "replicate": reach(axis), "reflect": reach(axis) // 2}.get(axis.mode, -1)
        return axis.stride == 1 and max(axis.pad_before, axis.pad_after) <= widest

    def _is_ready(self, dtype: str, by_tma: bool) -> bool:
        """Whether the tensor cores can take it unconverted. TMA rounds to TF32 on the way."""
        return (dtype == self.operand and not self.splits) or (by_tma and (dtype, self.operand) == ("float32", "tf32"))

    @cached
    def filter_matrix(self) -> Operand | None:
        """The filter as [filter][channel][tap], if it can be."""
        return None if self.subpixel or self.layer.weight.folds else geometry.with_one_row(self.layer.weight)

    @cached
    def filter_major(self) -> Operand | None:
        """As [filter][channel][row][tap], a filter that wgmma transposes, as it can those of an input's gradient.

        Its output channels are adjacent, and a line is 32 or 64 of them. Taps may run backwards.
        """
        layer = self.layer
        fills = layer.out_channels % 32 == 0 and layer.in_channels % 16 == 0
        suits = self.has_tma and self.operand_bytes == 2 and layer.groups == 1 and fills
        if not suits or self.subpixel or layer.weight.folds or not self._is_ready(layer.weight.dtype, False):
            return None
        if (rows := geometry.with_one_plane(layer.weight)) is None:
            return None
        forwards = replace(rows, strides=(*rows.strides[:2], *map(abs, rows.strides[2:])))
        return rows if tma_reaches(forwards, 0, rows.shape[1]) else None

    def filter_line(self, shape: Shape) -> int:
        """The filters in a line of `filter_major`'s stages."""
        return math.gcd(self.layer.out_channels, shape.consumer_channels, 64)

    @cached
    def can_pick(self) -> bool:
        """Its sums go in another order than those of a packed filter."""
        layer = self.layer
        suits = self.has_tma and self.taps in _PICKED_TAPS and self.outer_taps == 1 and not layer.batch_invariant
        if not suits or self.joins_row_taps or layer.weight.folds or not self._is_ready(layer.weight.dtype, True):
            return False
        rows = geometry.dense_terms(layer.weight, channels_fastest=False)
        return rows is not None and tma_reaches(rows, 1, layer.terms)

    @cached
    def packing(self) -> Packing | None:
        layer, rows = self.layer, self.filter_matrix
        if self.filter_major or self.use.picks:
            return None
        whole_units = self.has_tma or layer.in_channels % 8 == 0
        if rows and whole_units and self._is_ready(rows.dtype, self.has_tma) and tma_reaches(rows, 1, rows.shape[1]):
            return None
        shape = layer.weight.shape[0], layer.taps, layer.in_channels
        return Packing(
            self.operand, self.planes, *shape, self.subpixel, digits=layer.digits, joins_row_taps=self.joins_row_taps
        )

    def channel_tiles(self, shape: Shape) -> int:
        return self.layer.out_channels // self.tiled_filters * ceil_div(self.tiled_filters, shape.channels)

    def is_swapped(self, shape: Shape) -> bool:
        """Whether a wgmma's rows are positions: see `wgmma_loop.cuh`."""
        return self.gathers or (self.kernel == "wgmma" and shape.consumer_channels % 64 > 0)

    def pass_channels(self, shape: Shape) -> int:
        return shape.consumer_channels if self.is_swapped(shape) else 64 if self.kernel == "wgmma" else 16

    def wgmma_columns(self, shape: Shape) -> int:
        return shape.consumer_channels if self.is_swapped(shape) else shape.consumer_pixels

    # ---- The input.

    def tiling(self, shape: Shape, flat_reach: int = 0) -> Tiling:
        return Tiling(self.axes, shape, flat_reach, self.layer.input.item_bytes)

    def _flat_run(self, run: int) -> int:
        """Flat rows are padded to whole runs, and the padding is multiplied too."""
        return min(run, 2) if reach(self.axes[1]) else run

    @cached
    def flat_multiple(self) -> int:
        """To which a flat row is padded, so that runs of pixels stay aligned."""
        loaded = 1 if self.along_channels else self.input_run
        return self._flat_run(max(loaded, 1 if self.channels_last_output else self.alignment.output_run))

    def flat_reach(self, planes: Planes) -> int:
        """That these images need."""
        y, x = self.axes
        return reach(y) * round_up(planes.flat_width, self.flat_multiple) + reach(x)

    def _slab_multiple(self, shape: Shape) -> int:
        """32 or 64, where a flat piece goes from one row to the next only between two slabs; else 1."""
        multiple = math.gcd(shape.piece_pixels, self.alignment.row_multiple)
        return multiple if self.has_tma and self.pixel_major and shape.piece_rows == FLAT and multiple >= 32 else 1

    def slab_pixels(self, shape: Shape) -> int:
        """Of a pixel-major stage."""
        is_narrow = self.has_tma and 32 in (math.gcd(shape.piece_pixels, 64), self._slab_multiple(shape))
        return 32 if is_narrow or self.operand_bytes == 4 else 64

    def piece_slots(self, tiling: Tiling) -> int:
        shape = tiling.shape
        return round_up(shape.piece_pixels, self.slab_pixels(shape)) if self.pixel_major else tiling.piece_slots

    def loaders(self, tiling: Tiling) -> list[str]:
        """Those worth trying, the best first."""
        layer, (y, x), (rows, columns), shape = self.layer, self.axes, tiling.halo, tiling.shape
        by_tma = self._tma_loads and (shape.piece_rows != FLAT or self._slab_multiple(shape) > 1)
        if self.gathers:  # only the TMA rounds on the way
            return [TMA] * by_tma
        if not (self.along_channels or self.pixel_major):
            return [TRANSPOSING] * (by_tma and max(tiling.raw_box) <= TMA_BOX) + [REGISTERS]
        whole_units = self.input_run == self.unit_channels and layer.input.dtype == self.operand and not layer.prologue
        by_threads = ASYNC if self.target.capability >= 80 and (whole_units or self.pixel_major) else REGISTERS
        fills_slots = layer.input.item_bytes == 2 if self.is_fp8 else self._is_ready(layer.input.dtype, True)
        if by_tma and fills_slots and max(rows * y.stride, columns * x.stride) <= TMA_BOX:
            if not (layer.prologue or self.mends or self.is_fp8):
                return [TMA, by_threads]
            if x.stride == y.stride == 1:
                return [REWRITING, by_threads]
        return [by_threads]

    def pixel_run(self, shape: Shape, loader: str) -> int:
        """That a loading thread takes at once."""
        item_bytes = self.layer.input.item_bytes
        if self.along_channels or loader == TMA:
            return 1
        if loader == TRANSPOSING:  # along a row, wide runs would send their lanes' stores to the same banks
            return (4 if shape.piece_rows == 1 or (item_bytes, self.axes[1].stride) == (4, 1) else 16) // item_bytes
        return self._flat_run(self.input_run) if shape.piece_rows == FLAT else self.input_run

    # ---- The output.

    def tma_store(self, shape: Shape) -> bool:
        flat_slabs = self._slab_multiple(shape) > 1 and not self.channels_last_output
        return self._tma_stores and (shape.piece_rows != FLAT or flat_slabs)

    def tma_residual(self, shape: Shape) -> bool:
        return self.alignment.tma_residual and not self.subpixel and self.tma_store(shape)

    def pass_is_one_phase(self, shape: Shape) -> bool:
        digits = self.layer.digits
        return not digits or self.is_ragged or (digits[0].axis == 0 and digits[0].base % self.pass_channels(shape) == 0)

    def output_run(self, shape: Shape) -> int:
        """Where threads move the output or the residual."""
        run = self.alignment.output_run
        if self.channels_last_output:
            return math.gcd(run, self.layer.out_channels)
        return 1 if self.subpixel else self._flat_run(run) if shape.piece_rows == FLAT else run

    def gathers_moments(self, shape: Shape) -> bool:
        suits = (
            self.given.wants_moments and self.given.groups == 1 and self.channels_last_output and not self.given.digits
        )
        return suits and shape.piece_rows != FLAT

    def needs(self, shape: Shape, loader: str) -> Alignment:
        """The least alignment that leads to the same kernel."""
        by_tma, stores, fetches = loader not in (ASYNC, REGISTERS), self.tma_store(shape), self.tma_residual(shape)
        loaded = self.input_run if self.along_channels else self.pixel_run(shape, loader)
        return Alignment(
            input_run=(4 if self.pixel_major else 1) if by_tma else loaded,
            output_run=1 if stores and (fetches or not self.layer.residual) else self.output_run(shape),
            row_multiple=self._slab_multiple(shape),
            tma_input=by_tma,
            tma_output=stores,
            tma_residual=fetches,
        )


@functools.lru_cache(maxsize=256)
def access_of(kernel: str, layer: Problem, target: Target, alignment: Alignment, use: Use) -> Access:
    return Access(kernel, layer, target, alignment, use)
