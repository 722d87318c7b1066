"""A filter's gradient by `gradient/planar.cu`: its candidates, their cost and their launch."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from haloconv._backends import MOST_WORKSPACE, SCRATCH_ALIGNMENT
from haloconv._backends.cuda.common import cost, geometry, params
from haloconv._backends.cuda.common.alignment import Alignment
from haloconv._backends.cuda.common.launch import Copy, TensorMap
from haloconv._backends.cuda.common.operands import operand_type
from haloconv._backends.cuda.common.source import Config, wgmma_macros
from haloconv._backends.cuda.common.spec import CudaChoice
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.gradient import parts
from haloconv._backends.cuda.gradient.planar_views import Views, axes_of, step_of, views_of
from haloconv._backends.cuda.gradient.spec import GradientChoice, GradientSpec
from haloconv._backends.cuda.halo.access import TMA_BOX
from haloconv._backends.cuda.halo.layout import BARRIER_BYTES
from haloconv._core.caches import cached
from haloconv._core.layers import layer_of
from haloconv._core.problem import Axis, Operand, Problem, ceil_div, round_up

# Warpgroups and slabs, and the most filters for which their registers suffice.
_TILES = {(1, 1): 256, (2, 1): 256, (3, 1): 192, (2, 2): 128, (3, 2): 96, (3, 3): 64}

# The cost model's constants: see `common/cost.py`.
PRODUCT_FACTOR = 0.342  # over the tensor cores' nominal time
SHARED_FACTOR = 1.14  # over the time of moving 128 bytes a cycle through shared memory
STEP_CYCLES = 91.5  # the least for a step in which lanes gather
PIECE_CYCLES = 537.0  # that a warpgroup loses between two pieces
PORT_BYTES = 55.2  # a cycle, from the L2 cache to one SM
THREAD_BYTES = 3.87  # the same where threads load
LINE_CYCLES = 1.34  # that the TMA takes for a line of a box
STRADDLING_FACTOR = 1.87  # over that, as a halo's lines straddle sectors; twice if the gradient's do too
STORE_CYCLES = 0.24  # for a sum
START_CYCLES = 3370.0
MEMORY_FACTOR = 1.22
COPY_CYCLES = 2330.0
COPY_BYTES = 4.76  # a cycle, for one SM
SHARPNESS = 2.78
MEMORY_SHARPNESS = 2.84


class PlanarConfig(NamedTuple):
    warpgroups: int
    slabs: int
    filters: int
    columns: int  # of a piece: 8, 16 or 32. Its rows follow from the image.
    stages: int
    gathers: bool
    by_threads: bool = False  # which load any strides in place


class Piece(NamedTuple):
    """Its rows, the input's box, and what it costs."""

    rows: int
    box: tuple[int, ...]  # as its tensor map has it
    nbytes: int  # of both boxes
    lines: int
    conflicts: float  # wavefronts for a warp's load


def _lead(axis: Axis) -> int:
    """A box starts at a multiple of 16 bytes, so many pixels before the halo."""
    return -axis.pad_before % 4


@functools.lru_cache(maxsize=4096)
def _conflicts(axes: tuple[Axis, ...], box_rows: int, pitch: int) -> float:
    """Eight consecutive terms at four positions, on average over the first terms."""
    z, y, x = axes
    terms = itertools.product(range(32), range(z.taps), range(y.taps), range(x.taps))
    words = [
        ((c * z.window + t * z.dilation) * box_rows + r * y.dilation) * pitch + s * x.dilation
        for c, t, r, s in itertools.islice(terms, 32)
    ]
    loads = ({word + i * x.stride for word in words[at : at + 8] for i in range(4)} for at in range(0, 32, 8))
    return sum(max(Counter(word % 32 for word in load).values()) for load in loads) / 4


def _flattened(problem: Problem) -> Problem:
    """For `parts.cuh`: with the filter's terms as the channels of one tap."""
    matrix = geometry.dense_terms(problem.weight, channels_fastest=False)
    assert matrix is not None  # `applies` has seen to it
    rank = len(problem.axes)
    weight = replace(matrix, shape=(*matrix.shape, *[1] * rank), strides=(*matrix.strides, *[0] * rank))
    return replace(problem, weight=weight, axes=tuple(Axis(axis.out_size, 1) for axis in problem.axes))


@dataclass(frozen=True)
class PlanarSpec(GradientSpec[PlanarConfig]):
    @property
    def entry(self) -> str:
        return "haloconv_planar_gradient"

    @property
    def file(self) -> str:
        return "gradient/planar.cu"

    @property
    def macros(self) -> str:
        return wgmma_macros(self.config.filters)

    @property
    def terms(self) -> int:
        return 64 * self.config.warpgroups * self.config.slabs

    @property
    def tile(self) -> tuple[int, int, int, int]:
        return self.config.filters, 1, self.terms, self.config.columns

    @cached
    def grid(self) -> tuple[int, int, int]:
        """Tiles of terms and of filters, and groups."""
        layer = self.layer
        term_tiles = ceil_div(layer.in_channels * layer.taps, self.terms)
        return term_tiles, ceil_div(layer.out_channels, self.config.filters), layer.groups

    @property
    def step(self) -> int:
        return step_of(self.layer) if self.config.gathers else 1

    @cached
    def axes(self) -> tuple[Axis, ...]:
        return tuple(replace(axis, size=0) for axis in axes_of(self.layer, self.step))

    @property
    def stage_bytes(self) -> int:
        room = self.target.shared_bytes - 32 * 1024 * self.config.by_threads  # loads in flight need the L1 cache
        return (room // self.config.stages - BARRIER_BYTES) // 1024 * 1024

    def _boxed(self, rows: int, pitch: int) -> Piece | None:
        config, (z, y, _), taps = self.config, self.axes, self.layer.taps
        box, conflicts = (config.columns, self.terms, rows, 1, 1), 1.0
        if config.gathers:
            channels = min(ceil_div(self.terms + taps - math.gcd(self.terms, taps), taps), self.layer.in_channels)
            box = (pitch, (rows - 1) * y.stride + y.window, z.window, channels, 1)
            conflicts = _conflicts(self.axes, box[1], pitch)
        of_gradient, of_input = 4 * rows * config.filters * config.columns, 4 * math.prod(box)
        if max(*box, rows) > TMA_BOX or round_up(of_gradient, 1024) + of_input > self.stage_bytes:
            return None
        return Piece(rows, box, of_gradient + of_input, rows * config.filters + math.prod(box[1:]), conflicts)

    @cached
    def _least_pitch(self) -> int:
        x = self.axes[-1]
        return round_up(_lead(x) + (self.config.columns - 1) * x.stride + x.window, 4)

    @cached
    def most_rows(self) -> int:
        return next(rows for rows in itertools.count() if not self._boxed(rows + 1, self._least_pitch))

    @cached
    def _pieces(self) -> dict[int, Piece]:
        return {}

    def piece(self, rows: int) -> Piece:
        """With the pitch that spreads a warp's loads best over the banks."""
        if rows not in self._pieces:
            found = filter(None, (self._boxed(rows, self._least_pitch + more) for more in range(0, 16, 4)))
            self._pieces[rows] = min(found, key=lambda piece: self.cycles(piece, rows * self.config.columns // 8))
        return self._pieces[rows]

    def cycles(self, piece: Piece, steps: float, straddling: int = 0) -> float:
        config = self.config
        slabs = config.warpgroups * config.slabs
        tensor = max(slabs * config.filters / 2 * PRODUCT_FACTOR, config.gathers * config.slabs * STEP_CYCLES)
        shared = steps * slabs * (config.filters / 4 + 16 * piece.conflicts) + piece.nbytes / 128
        fetching = piece.nbytes / PORT_BYTES + piece.lines * LINE_CYCLES * STRADDLING_FACTOR**straddling
        if config.by_threads:  # they read and write the stage once more
            fetching, shared = piece.nbytes / THREAD_BYTES, shared + piece.nbytes / 64
        multiplying = steps * tensor + PIECE_CYCLES / config.warpgroups
        return cost.overlapped(multiplying, shared * SHARED_FACTOR, fetching, sharpness=SHARPNESS)

    def constants(self, large: bool) -> Config:
        config, axes = self.config, self.axes
        return parts.constants(_flattened(self.layer)) | {
            "Input": "float32",
            "Index": "int64" if large else "int32",
            "WARPGROUPS": config.warpgroups,
            "SLABS": config.slabs,
            "FILTERS": config.filters,
            "COLUMNS": config.columns,
            "STAGES": config.stages,
            "STAGE_BYTES": self.stage_bytes,
            "GATHERS": config.gathers,
            "BY_THREADS": config.by_threads,
            "TAPS": tuple(axis.taps for axis in axes),
            "STRIDE": tuple(axis.stride for axis in axes),
            "DILATION": tuple(axis.dilation for axis in axes),
            "BEFORE": (axes[0].pad_before, axes[1].pad_before, axes[2].pad_before + _lead(axes[2])),
            "LEAD": _lead(axes[2]),
        }

    def copy_bytes(self, problem: Problem) -> int:
        views = views_of(problem, self.config.gathers, self.step, self.config.by_threads)
        return views.nbytes if views else 0

    def choices_at_once(self, problem: Problem) -> Iterator["PlanarChoice"]:
        views = views_of(problem, self.config.gathers, self.step, self.config.by_threads)
        if not views or views.nbytes > MOST_WORKSPACE or max(*views.input.shape, *views.gradient.shape) > 2**30:
            return
        batch, _, planes, height, width = views.gradient.shape
        down = ceil_div(height, self.most_rows)
        grid = (ceil_div(width, self.config.columns), down, planes, batch)
        flat, tiles = _flattened(problem), math.prod(self.grid)
        for count in parts.counts(flat, tiles, self.target.sms, math.prod(grid), views.nbytes):
            yield PlanarChoice(self, problem, parts.Parts(flat, count), views, self.piece(ceil_div(height, down)), grid)


def _map(pointer: str, image: Operand, order: tuple[int, ...], box: tuple[int, ...], swizzle_bytes: int) -> TensorMap:
    strides = tuple(4 * image.strides[i] if image.shape[i] > 1 else 16 for i in order[1:])
    return TensorMap(pointer, "tf32", tuple(image.shape[i] for i in order), strides, box, swizzle_bytes)


@dataclass(frozen=True)
class PlanarChoice(GradientChoice[PlanarSpec]):
    views: Views
    piece: Piece
    pieces: tuple[int, int, int, int]  # across, down, planes and samples

    @property
    def pointers(self) -> tuple[str, ...]:
        return "input", "weight", "output", "workspace"

    @property
    def copies(self) -> tuple[Copy, ...]:
        return self.views.copies(self._copies_offset, self.is_large)

    @property
    def _copies_offset(self) -> int:
        return round_up(self.parts.workspace_bytes, SCRATCH_ALIGNMENT)

    @property
    def workspace_bytes(self) -> int:
        return self._copies_offset + self.views.nbytes

    @property
    def shape(self) -> tuple[int, int, int]:
        spec, config = self.spec, self.spec.config
        shared_bytes = config.stages * (spec.stage_bytes + BARRIER_BYTES)
        return math.prod(spec.grid) * self.parts.count, 128 * (config.warpgroups + 1), shared_bytes

    def estimate(self) -> float:
        spec, target, (height, width) = self.spec, self.spec.target, self.views.gradient.shape[3:]
        straddling = any(stride % 8 for stride in self.views.gradient.strides[:-1]) + spec.config.gathers
        each = spec.cycles(self.piece, height * ceil_div(width, 8) / math.prod(self.pieces[:2]), straddling)
        waves = ceil_div(self.shape[0], target.sms)
        multiplying = waves * ceil_div(math.prod(self.pieces), self.parts.count) * each
        memory = cost.memory(self.problem, target)[0] * MEMORY_FACTOR
        busy = cost.overlapped(multiplying, memory, sharpness=MEMORY_SHARPNESS)
        copying = len(self.views.copied) * COPY_CYCLES + self.views.nbytes / target.sms / COPY_BYTES
        around = waves * (START_CYCLES + spec.terms * spec.config.filters * STORE_CYCLES) + copying
        return cost.seconds(busy + around, target) + self.parts.join_seconds(target)

    def explain(self) -> dict[str, str]:
        copied = {name for name, _, _ in self.views.copied}
        if self.spec.config.by_threads:
            return super().explain() | {"input": "by cp.async", "gradient": "by cp.async"}
        input, gradient = (", from a copy with padded rows" * (name in copied) for name in ("input", "weight"))
        return super().explain() | {"input": f"by TMA{input}", "gradient": f"by TMA{gradient}"}

    @property
    def is_large(self) -> bool:
        return params.is_large(self.problem) or self.parts.is_large

    def values(self, large: bool) -> tuple[int, ...]:
        problem, piece = self.problem, self.piece
        return (
            *self.parts.values(large),
            *params.divisors((*self.spec.grid, *self.pieces[:3]), large),
            *(math.prod(self.pieces), problem.in_channels, problem.out_channels),
            *(piece.rows, piece.nbytes, piece.box[3]),
            *params.divisors(piece.box[:2], large),
            *(value for image in (self.views.input, self.views.gradient) for value in (*image.shape, *image.strides)),
        )

    @property
    def maps(self) -> tuple[TensorMap | None, ...]:
        if self.spec.config.by_threads:
            return None, None
        config, views, by_rows = self.spec.config, self.views, (4, 1, 3, 2, 0)
        order, swizzle_bytes = ((4, 3, 2, 1, 0), 0) if config.gathers else (by_rows, 4 * config.columns)
        box = (config.columns, config.filters, self.piece.rows, 1, 1)
        return (
            _map("input", views.input, order, self.piece.box, swizzle_bytes),
            _map("weight", views.gradient, by_rows, box, 4 * config.columns),
        )


def applies(problem: Problem) -> bool:
    is_channels_first = not any(
        image.shape[1] > 1 and geometry.is_channels_last(image) for image in (problem.input, problem.output)
    )
    has_dense_terms = geometry.dense_terms(problem.weight, channels_fastest=False) is not None
    return operand_type(problem)[0] == "tf32" and is_channels_first and has_dense_terms


@functools.lru_cache(maxsize=64)
def _specs(layer: Problem, target: Target) -> list[PlanarSpec]:
    terms, filters, configs = layer.in_channels * layer.taps, layer.out_channels, dict[PlanarConfig, None]()
    ways = [False] * geometry.is_pointwise(layer) + [True] * (not geometry.is_pointwise(layer) or step_of(layer) > 1)
    for ((warpgroups, slabs), most), halved, columns, stages, gathers in itertools.product(
        _TILES.items(), (1, 2), (8, 16, 32), (3, 4), ways
    ):
        own = round_up(ceil_div(filters, ceil_div(filters, most // halved)), 8)
        if (warpgroups - 1) * slabs * 64 < terms:
            configs[PlanarConfig(warpgroups, slabs, own, columns, stages, gathers)] = None
    configs |= {each._replace(by_threads=True): None for each in configs if each.stages == 3}
    specs = (PlanarSpec("wgmma", layer, target, each, Alignment()) for each in configs)
    return [spec for spec in specs if spec.most_rows]


def candidates(problem: Problem, target: Target) -> Iterator[CudaChoice[Any]]:
    return (choice for spec in _specs(layer_of(problem), target) for choice in spec.choices(problem))
