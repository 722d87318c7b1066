"""A filter's gradient by `gradient/filter_gradient.cu`: its candidates, their cost and their launch."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from haloconv._backends import MOST_WORKSPACE, SCRATCH_ALIGNMENT, Search
from haloconv._backends.cuda import image_copy
from haloconv._backends.cuda.common import cost, geometry, params
from haloconv._backends.cuda.common.alignment import Alignment, alignment_of
from haloconv._backends.cuda.common.launch import Copy, TensorMap
from haloconv._backends.cuda.common.operands import operand_type, why_no_tensor_cores
from haloconv._backends.cuda.common.source import Config, namespace, wgmma_macros
from haloconv._backends.cuda.common.spec import CudaChoice
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.gradient import parts
from haloconv._backends.cuda.gradient.spec import GradientChoice, GradientSpec
from haloconv._backends.cuda.gradient.stages import SLAB, GradientConfig, Stages, accesses, as_input, bundled
from haloconv._backends.cuda.halo import spec as halo
from haloconv._backends.cuda.halo.access import ASYNC, REGISTERS, TMA, TRANSPOSING
from haloconv._backends.cuda.halo.cost import thread_cycles
from haloconv._backends.cuda.halo.grid import Grid
from haloconv._backends.cuda.halo.maps import input_map
from haloconv._backends.cuda.halo.tiling import MOST_STRIDE, launched, outer_axes_to_try, planes_of, reach
from haloconv._core.caches import cached
from haloconv._core.layers import layer_of
from haloconv._core.problem import Problem, ceil_div, round_up

# Filter warpgroups, column warpgroups and slabs.
_POINTWISE_WARPGROUPS = ((2, 1, 4), (2, 1, 3), (2, 1, 2), (2, 1, 1), (1, 2, 2), (1, 2, 1), (1, 1, 1))
_WGMMA_POINTWISE_WARPGROUPS = ((3, 1, 2), (1, 1, 4), (1, 1, 3), (1, 1, 2))  # wide products read less shared memory
_SPARE_REGISTERS = 32  # beside a consumer's sums
_PIECE_SIZES_TRIED = {True: 3, False: 1}  # in a wide search, and in a narrow one

# The cost model's constants: see `common/cost.py`.
PRODUCT_FACTOR = 1.18  # over the tensor cores' nominal time
SHARED_FACTOR = 0.823  # over the time of moving 128 bytes a cycle through shared memory
MMA_FACTOR = 1.29  # the same two for `mma.sync`
MMA_SHARED_FACTOR = 0.617
FEW_WARPS_FACTOR = 0.171  # more, with only one warp to each scheduler
DRAIN_CYCLES = 335.0  # that a lone warpgroup loses between two pieces, unless they overlap
NARROWING_SHARE = 0.742  # of a piece's time, that shrinks with its width
PORT_BYTES = 106.0  # a cycle, from the L2 cache to one SM
TRANSPOSING_FACTOR = 3.25  # over the halo kernel's estimate for that loader, as are the next two
ASYNC_FACTOR = 1.86
REGISTERS_FACTOR = 2.42
SEEK_CYCLES = 150.0  # to locate a piece
REQUEST_CYCLES = 175.0  # for a stage, whatever its size
LOAD_LATENCY = 356.0
STORE_CYCLES = 0.0978  # for a sum in float32
SCATTERED_CYCLES = 4.45  # the same where it goes to the gradient itself, whose taps are adjacent
START_CYCLES = 1760.0
FILL_SHARE = 0.598  # of a piece's time, before the first products
L2_FACTOR = 0.526
MEMORY_FACTOR = 1.17
SHARPNESS = 1.81
MEMORY_SHARPNESS = 3.49


def _piece_cycles(stages: Stages) -> float:
    config, pairs = stages.config, list(zip(stages.arrays, stages.chunks, strict=True))
    slabs = stages.warpgroups * config.slabs * config.piece_pixels // 16
    stored = sum(chunks * a.halo_bytes * (1 if a.config.loader == TMA else 3) for a, chunks in pairs)
    width = config.slab_columns / SLAB
    reading = slabs * 16 * (width + 1 / stages.product_slabs) + stored / 128
    multiplying = max(slabs * 32 * width * PRODUCT_FACTOR, reading * SHARED_FACTOR)
    multiplying += DRAIN_CYCLES * (stages.warpgroups == 1 and not stages.overlap)
    if stages.kernel == "mma":
        steps = slabs * stages.accesses[0].operand_bytes / 2
        tensor = steps * SLAB * SLAB * 16 / stages.accesses[0].target.rates.mma_rate
        tensor *= MMA_FACTOR + FEW_WARPS_FACTOR / stages.warpgroups
        multiplying = cost.overlapped(tensor, MMA_SHARED_FACTOR * (steps * 32 * (1 + 1 / config.slabs) + stored / 128))
    requests = max(stages.chunks) if stages.asking_warps == 2 else sum(stages.chunks)
    fetching = cost.overlapped(stages.piece_bytes / PORT_BYTES, SEEK_CYCLES + requests * REQUEST_CYCLES)
    factors = {TRANSPOSING: TRANSPOSING_FACTOR, ASYNC: ASYNC_FACTOR, REGISTERS: REGISTERS_FACTOR, TMA: 0}
    working = max(chunks * thread_cycles(array) * factors[array.config.loader] for array, chunks in pairs)
    waiting = LOAD_LATENCY / (config.stages - 1 - stages.overlap)
    return cost.overlapped(multiplying, fetching, working, waiting, sharpness=SHARPNESS)


def _copy_bytes(problem: Problem) -> int:
    return image_copy.nbytes(problem.input) + image_copy.nbytes(problem.output)


@functools.lru_cache(maxsize=64)
def on_copies(problem: Problem) -> Problem:
    return geometry.simplified(
        replace(problem, input=image_copy.of(problem.input), output=image_copy.of(problem.output))
    )


@dataclass(frozen=True)
class StagedSpec(GradientSpec[GradientConfig]):
    copies: bool  # then its layer and alignment are those of the copies

    @cached
    def stages(self) -> Stages:
        return Stages(self.kernel, accesses(self.layer, self.target, self.alignment, self.config), self.config)

    @cached
    def rates(self) -> float:
        return _piece_cycles(self.stages)

    @property
    def entry(self) -> str:
        return "haloconv_filter_gradient"

    @property
    def file(self) -> str:
        return "gradient/filter_gradient.cu"

    @property
    def macros(self) -> str:
        own = wgmma_macros(self.config.slab_columns * self.stages.product_slabs) if self.kernel == "wgmma" else ""
        return f"#define TWO_HALOS\n#define ARCH {self.target.capability}\n{own}"

    @property
    def tile(self) -> tuple[int, int, int, int]:
        config = self.config
        return SLAB * config.filter_warpgroups, 1, self.stages.columns, config.piece_pixels

    @property
    def settings(self) -> dict[str, Any]:
        settings = super().settings
        return {"half_slabs": settings.pop("slab_columns") < SLAB, "copies": self.copies} | settings

    def preamble(self, large: bool) -> str:
        stages, text = self.stages, '#include "common/numbers.cuh"\n'  # both share it
        offset, barriers = 0, sum(array.nbytes for array in stages.arrays)
        for name, array, channels in zip(("input", "gradient"), stages.arrays, stages.channels, strict=True):
            config = halo.loader_constants(array, large) | {
                "HALO_OFFSET": offset,
                "RAW_OFFSET": offset + array.config.halo_stages * array.halo_bytes,
                "BARRIERS_OFFSET": barriers,
                "WHOLE_CHUNKS": array.access.layer.in_channels % channels == 0,
            }
            text += namespace(name, "halo/loaders.cuh", config)
            offset, barriers = offset + array.nbytes, barriers + array.barrier_bytes
        return text

    def constants(self, large: bool) -> Config:
        stages, config, layer = self.stages, self.config, self.layer
        is_bundled = bundled(layer).groups < layer.groups
        return parts.constants(launched(self.layer)) | {
            "Input": self.layer.input.dtype,
            "Index": "int64" if large else "int32",
            "THREADS": stages.threads,
            "FILTER_WARPGROUPS": config.filter_warpgroups,
            "COLUMN_WARPGROUPS": config.column_warpgroups,
            "SLABS": config.slabs,
            "SLAB_COLUMNS": config.slab_columns,
            "BUNDLED": is_bundled,
            "GROUP_CHANNELS": layer.in_channels if is_bundled else 1,
            "GROUP_FILTERS": layer.out_channels if is_bundled else 1,
            "SLABS_ARE_TAPS": stages.slabs_are_taps,
            "PRODUCT_SLABS": stages.product_slabs,
            "SLAB_APART_BYTES": stages.slab_apart_bytes or 16,
            "OVERLAP": stages.overlap,
            "ASKING_WARPS": stages.asking_warps,
            "INPUT_WARPS": config.input_warps,
            "GRADIENT_WARPS": config.gradient_warps,
        }

    def bind(self, problem: Problem) -> Any:
        return self._bind(problem.forward) if self.copies else super().bind(problem)  # type: ignore[attr-defined]

    def copy_bytes(self, problem: Problem) -> int:
        return _copy_bytes(problem) if self.copies else 0

    def choices_at_once(self, problem: Problem) -> Iterator["StagedChoice"]:
        given, taken_bytes = (problem, _copy_bytes(problem)) if self.copies else (None, 0)
        if given and (taken_bytes > MOST_WORKSPACE or layer_of(problem := on_copies(given)) != self.layer):
            return
        planes, shape, problem = planes_of(problem, 0), self.stages.shape, geometry.as_2d(problem)
        _, across, pieces = planes.grid(shape, 1)
        spare = shape.columns - round_up(ceil_div(planes.width, across), 16 // shape.rows) if self.stages.narrows else 0
        for count in parts.counts(
            seen := launched(problem), math.prod(self.stages.grid), self.target.sms, pieces, taken_bytes
        ):
            yield StagedChoice(self, problem, parts.Parts(seen, count), pieces, spare, given)


@dataclass(frozen=True)
class StagedChoice(GradientChoice[StagedSpec]):
    pieces: int
    spare_columns: int  # of a piece
    copied: Problem | None  # the problem as it was given, if `problem` is that of its copies

    @property
    def copies(self) -> tuple[Copy, ...]:
        if not (given := self.copied):
            return ()
        first = Copy("input", self._copies_offset, image_copy.launch(given.input))
        return first, Copy("weight", first.offset + image_copy.nbytes(given.input), image_copy.launch(given.output))

    @property
    def _copies_offset(self) -> int:
        return round_up(self.parts.workspace_bytes, SCRATCH_ALIGNMENT)

    @property
    def workspace_bytes(self) -> int:
        return self._copies_offset + _copy_bytes(self.copied) if self.copied else self.parts.workspace_bytes

    @property
    def shape(self) -> tuple[int, int, int]:
        stages = self.spec.stages
        return math.prod(stages.grid) * self.parts.count, stages.threads, stages.shared_bytes

    def estimate(self) -> float:
        split, target = self.parts, self.spec.target
        whole = SCATTERED_CYCLES if split.taps_fastest else STORE_CYCLES * self.problem.weight.item_bytes / 4
        stored = math.prod(self.tile[:3]) * bundled(self.problem).groups / self.problem.groups
        storing = stored * (STORE_CYCLES if split.is_joined else whole)
        waves = ceil_div(math.prod(self.spec.stages.grid) * split.count, target.sms)
        kept = 1 - NARROWING_SHARE * self.spare_columns / self.spec.stages.shape.columns
        stages, pieces = self.spec.stages, waves * ceil_div(self.pieces, split.count)
        multiplying = pieces * self.spec.rates * kept
        fetching = L2_FACTOR * cost.l2_cycles(pieces * stages.piece_bytes * kept, target, self.shape[0])
        busy = cost.overlapped(
            multiplying, fetching, cost.memory(self.problem, target)[0] * MEMORY_FACTOR, sharpness=MEMORY_SHARPNESS
        )
        copying = sum(image_copy.cycles(image, target) for image in self.copied.images.values()) if self.copied else 0
        around = waves * (START_CYCLES + FILL_SHARE * self.spec.rates * kept + storing)
        return cost.seconds(copying + busy + around, target) + split.join_seconds(target)

    def explain(self) -> dict[str, str]:
        input, gradient = self.spec.stages.loaders
        source = ", from a channels-last copy" * bool(self.copied)
        return super().explain() | {"input": f"by {input}{source}", "gradient": f"by {gradient}{source}"}

    @property
    def _loads(self) -> list[tuple[Any, Problem, Grid]]:
        """The layout, problem and grid of each array's loader."""
        seen = bundled(self.problem)
        pairs = zip(self.spec.stages.arrays, (seen, as_input(seen)), strict=True)
        return [(*pair, Grid.of(*pair)._replace(spare_columns=self.spare_columns)) for pair in pairs]

    @property
    def is_large(self) -> bool:
        return self.parts.is_large or halo.is_large(*self._loads[0])

    def values(self, large: bool) -> tuple[int, ...]:
        input, gradient = (halo.loader_values(*load, large) for load in self._loads)
        return (
            *(*input, *[0] * len(params.problem_pointers(self.problem)), *gradient),
            *self.parts.values(large),
            *params.divisors(self.spec.stages.grid, large),
            self.pieces,
        )

    @property
    def maps(self) -> tuple[TensorMap | None, ...]:
        input, gradient = self._loads
        return input_map(*input[:2], "input", self.spare_columns), input_map(
            *gradient[:2], "weight", self.spare_columns
        )


def _warpgroups(kernel: str, problem: Problem, taps: int) -> list[tuple[int, int, int]]:
    filters, channels = ceil_div(problem.out_channels, SLAB), ceil_div(problem.in_channels, SLAB)

    def fitting(tiles: Iterable[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
        return [t for t in tiles if t[0] <= filters and t[1] * t[2] < 2 * channels][:4]

    if taps == 1:
        return fitting(_POINTWISE_WARPGROUPS) + fitting(_WGMMA_POINTWISE_WARPGROUPS * (kernel == "wgmma"))
    warpgroups = [
        (f, j, slabs)
        for f, j, slabs in itertools.product((1, 2, 3), (1, 2, 3), (1, 2, 3, 4))
        if f <= filters and f * j * slabs <= 9 and f * j <= 3 and j * slabs <= taps
    ]

    def worth(tile: tuple[int, int, int]) -> float:
        """A larger tile loads less for each product, but taps that the last one repeats are wasted."""
        return math.prod(tile) * (taps / round_up(taps, tile[1] * tile[2])) ** 3

    return sorted(warpgroups, key=lambda t: (-worth(t), t[0], t[1]))[:2]


def _pieces(problem: Problem, tried: int) -> Iterator[GradientConfig]:
    """Those that multiply the fewest zeros, and the least, which fits if any does."""
    (y, x), line = geometry.as_2d(problem).axes[-2:], 128 // problem.input.item_bytes
    step = 16 if all(map(geometry.is_channels_last, (problem.input, problem.output))) else line
    for outer in outer_axes_to_try(layer_of(problem)):
        is_flat = outer > 0 or reach(y) == 0
        for rows in [8] * (y.out_size > 1 or not is_flat) + [1] * is_flat:
            sizes = range(step, 4 * line + 1, step)
            best = sorted(sizes, key=lambda size: ceil_div(x.out_size * rows, size) * (size + line // 2))[:tried]
            for size in dict.fromkeys([*best, 2 * line, line]):
                yield GradientConfig(rows, size, 1, 1, 1, outer_axes=outer)


def _staffed(bare: Stages) -> Stages | None:
    """With the loading warps shared out best, and as many stages as fit."""
    options, most_bytes = [], bare.accesses[0].target.shared_bytes
    for spare in {count - bare.asking_warps for count in (4, 8, 12)}:
        counts = ([0] if loader == TMA else range(1, spare + 1) for loader in bare.loaders)
        for first, second in itertools.product(*counts):
            if first + second in (0, spare):
                options.append(replace(bare, config=bare.config._replace(input_warps=first, gradient_warps=second)))
    able = [
        each
        for each in options
        if each.registers >= max(bare.config.slab_columns // 2 * bare.config.slabs + _SPARE_REGISTERS, 96)
        and all(array.fits_registers for array in each.arrays)
        and each.shared_bytes <= most_bytes
    ]
    if not (best := min(able, key=_piece_cycles, default=None)):
        return None
    room = most_bytes - 64 * 1024 * (REGISTERS in bare.loaders)  # loads in flight need the L1 cache
    for name, count in ("raw_stages", 3), ("raw_stages", 4), *(("stages", count) for count in range(3, 7)):
        deeper = replace(best, config=best.config._replace(**{name: count}))
        best = deeper if best.shared_bytes < deeper.shared_bytes <= room else best
    return best


@functools.lru_cache(maxsize=128)
def _specs(
    kernel: str, layer: Problem, target: Target, given: Alignment, piece: GradientConfig, copying: bool
) -> list[StagedSpec]:
    specs, bare = [], Stages(kernel, accesses(layer, target, given, piece), piece)
    input, gradient = (
        access.needs(bare.shape, loader) for access, loader in zip(bare.accesses, bare.loaders, strict=True)
    )
    needs = Alignment(input.input_run, gradient.input_run, tma_input=input.tma_input, tma_output=gradient.tma_input)
    tiles = _warpgroups(kernel, bare.accesses[0].layer, bare.accesses[0].taps)
    widths = (SLAB, SLAB // 2)[: 1 + (kernel == "wgmma" and bare.slabs_are_taps)]
    for (filters, columns, slabs), width in itertools.product(tiles, widths):
        config = piece._replace(filter_warpgroups=filters, column_warpgroups=columns, slabs=slabs, slab_columns=width)
        if stages := _staffed(Stages(kernel, accesses(layer, target, needs, config), config)):
            specs.append(StagedSpec(kernel, layer, target, stages.config, needs, copying))
    return specs


def why_not(kernel: str, problem: Problem, target: Target) -> str | None:
    if kernel == "wgmma" and not target.rates.wgmma_rate:
        return f"wgmma needs a Hopper GPU, not {target.arch}"
    if kernel == "wgmma" and problem.input.dtype == "float32":
        return "wgmma transposes only 16-bit matrices, so it takes float32 only as TF32 and channels-first"
    if operand_type(problem)[1] > 1:
        return "it multiplies float32 only as TF32"
    if max(axis.stride for axis in problem.axes) > MOST_STRIDE:
        return f"its strides are at most {MOST_STRIDE}"
    return why_no_tensor_cores(problem, target)


def candidates(kernel: str, problem: Problem, target: Target, search: Search) -> Iterator[CudaChoice[Any]]:
    def specs(seen: Problem, copying: bool) -> list[StagedSpec]:
        pieces = _pieces(seen, _PIECE_SIZES_TRIED[search.wide])
        layer, alignment = layer_of(seen), alignment_of(seen)
        return [spec for piece in pieces for spec in _specs(kernel, layer, target, alignment, piece, copying)]

    found = specs(problem, copying=False)
    is_awkward = all(set(spec.stages.loaders) != {TMA} for spec in found)
    if (
        is_awkward
        and problem.input.item_bytes == 2
        and not geometry.is_channels_last(problem.input)
        and _copy_bytes(problem.with_batch(1)) <= MOST_WORKSPACE
    ):
        found += specs(on_copies(problem), copying=True)
    return (choice for spec in found for choice in spec.choices(problem))
