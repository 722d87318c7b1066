"""A halo kernel's `Config`, and the values and tensor maps with which it runs a problem."""

import secrets
from dataclasses import dataclass
from typing import Any

from haloconv._backends import MOST_WORKSPACE, SCRATCH_ALIGNMENT
from haloconv._backends.cuda import image_copy
from haloconv._backends.cuda.common import geometry, params
from haloconv._backends.cuda.common.alignment import alignment_of
from haloconv._backends.cuda.common.launch import Copy, TensorMap
from haloconv._backends.cuda.common.source import Config, Setting, wgmma_macros
from haloconv._backends.cuda.common.spec import CudaChoice, CudaSpec
from haloconv._backends.cuda.halo import cost, maps, packing
from haloconv._backends.cuda.halo.access import LOADERS, REGISTERS, TRANSPOSING, access_of
from haloconv._backends.cuda.halo.grid import Grid
from haloconv._backends.cuda.halo.layout import HaloConfig, Layout
from haloconv._backends.cuda.halo.tiling import FLAT, launched, phases, planes_of
from haloconv._backends.cuda.pack import Packing, Tasks
from haloconv._core.caches import cached
from haloconv._core.layers import layer_of
from haloconv._core.problem import Problem, ceil_div, round_up

_MOST_COPY_BYTES = MOST_WORKSPACE // 2  # the rest is for stream-K
READY_TOKEN = secrets.randbits(64) | 1  # see `stream_k.cuh`


def is_large(layout: Layout, problem: Problem, grid: Grid, *counts: int) -> bool:
    positions = (grid.pixel_tiles * layout.config.shape.pixels + layout.tiling.halo[1]) * layout.access.axes[1].stride
    return params.is_large(problem, positions, *counts)


def suits_a_copy(problem: Problem) -> bool:
    """Whether its input is small enough, and would otherwise be work for threads."""
    is_ready = not problem.prologue and (geometry.is_channels_last(problem.input) or alignment_of(problem).tma_input)
    return not is_ready and image_copy.nbytes(problem.input) <= _MOST_COPY_BYTES


def loader_constants(layout: Layout, large: bool) -> dict[str, Setting]:
    """For `loaders.cuh` and all that it includes."""
    access, config, tiling = layout.access, layout.config, layout.tiling
    layer, shape, transposing = access.layer, config.shape, config.loader == TRANSPOSING
    return params.layer_constants(layer, large) | {
        "HALO_OFFSET": 0,
        "Operand": access.operand,
        "PLANES": access.planes,
        "WGMMA": access.kernel == "wgmma",
        "FLAT": shape.piece_rows == FLAT,
        "PIECES": shape.pieces,
        "PIECE_ROWS": shape.rows,
        "PIECE_PIXELS": shape.piece_pixels,
        "CHANNEL_CONSUMERS": shape.channel_consumers,
        "CONSUMER_CHANNELS": shape.consumer_channels,
        "STREAM_K": config.stream_k,
        "NARROWS": layout.narrows,
        "MOST_SPARE_PIXELS": layout.most_spare_pixels,
        "OUTER_AXES": access.outer_axes,
        "PHASES": tuple(map(phases, access.axes)),
        "PHASE_SLOTS": tiling.phase_slots,
        "HALO_ROWS": tiling.halo[0],
        "HALO_COLUMNS": tiling.halo[1],
        "ROW_BYTES": config.row_bytes,
        "STAGE_TAPS": config.stage_taps,
        "HALO_STAGES": config.halo_stages,
        "HALO_BYTES": layout.halo_bytes,
        "FILTER_ROWS": layout.filter_rows,
        "FILTER_STAGES": config.filter_stages,
        "FILTER_BYTES": layout.filter_bytes,
        "BARRIERS_OFFSET": layout.barriers_offset,
        "LOADER": LOADERS.index(config.loader),
        "LOADER_THREADS": layout.loader_threads,
        "PIXEL_MAJOR": access.pixel_major,
        "SLAB_PIXELS": access.slab_pixels(shape),
        "INPUT_ALONG_CHANNELS": access.along_channels,
        "INPUT_RUN": access.input_run if access.along_channels else layout.pixel_run,
        "LEAD": tiling.lead(16 // layer.input.item_bytes if transposing else layout.pixel_run),
        "LANE_RUNS": layout.lane_runs,
        "BATCH_TASKS": ceil_div(layout.tasks, layout.batches) if config.loader == REGISTERS else 1,
        "RAW_STAGES": config.raw_stages,
        "RAW_BYTES": layout.raw_bytes,
        "RAW_OFFSET": layout.raw_offset,
        "RAW_UNITS": layout.raw_units,
        "RAW_ROWS": tiling.raw_box[0] * transposing,
        "RAW_COLUMNS": tiling.raw_box[1] * transposing,
        "WHOLE_CHUNKS": layer.in_channels % layout.chunk_channels == 0,
        "SUBPIXEL": access.subpixel,
        "LOADED_PARTS": layout.loaded_parts,
        "ROW_STEP": layer.input.strides[-1] * access.joins_row_taps,
        "ROW_LEAD": access.given.axes[-1].pad_before * access.given.in_channels * access.joins_row_taps,
    }


def loader_values(layout: Layout, problem: Problem, grid: Grid, large: bool) -> tuple[int, ...]:
    """The fields of `Problem` after its pointers, and those of `Tiling`."""
    access, seen = layout.access, launched(problem)
    divisors = (
        *(layout.channel_tiles, grid.pixel_tiles, grid.columns, grid.rows, grid.columns * access.axes[1].stride),
        *(layout.chunks, grid.share, seen.axes[0].out_size, layout.tap_chunks),
    )
    return (
        *params.problem_values(seen, large),
        *params.divisors(divisors, large),
        *(grid.tiles, grid.shared_tiles, READY_TOKEN),
        *(*maps.filter_strides(access), maps.output_row_pixels(problem), problem.axes[-1].size * problem.in_channels),
        grid.spare_columns,
    )


class HaloSpec(CudaSpec[HaloConfig]):
    @property
    def entry(self) -> str:
        return "haloconv_halo"

    @cached
    def layout(self) -> Layout:
        return Layout(access_of(self.kernel, self.layer, self.target, self.alignment, self.config.use), self.config)

    @cached
    def rates(self) -> cost.Rates:
        return cost.rates(self.layout)

    @cached
    def pack_tasks(self) -> Tasks | None:
        """Where the kernel can pack its own filter."""
        return packing.tasks_of(self.layout)

    @property
    def file(self) -> str:
        return f"halo/{self.kernel}.cu"

    @property
    def macros(self) -> str:
        most = self.layout.access.wgmma_columns(self.config.shape)
        own = wgmma_macros(*range(most - self.layout.most_spare_pixels, most + 1, 16)) if self.kernel == "wgmma" else ""
        return f"#define ARCH {self.target.capability}\n{own}" + "#define PACKS\n" * bool(self.pack_tasks)

    @property
    def tile(self) -> tuple[int, int, int, int]:
        shape = self.config.shape
        return shape.channels, shape.rows, shape.columns * shape.pieces, self.layout.chunk_channels

    @property
    def packing(self) -> Packing | None:
        return self.layout.access.packing

    @property
    def gathers_moments(self) -> bool:
        return self.layout.access.gathers_moments(self.config.shape)

    def constants(self, large: bool) -> Config:
        config, layout = self.config, self.layout
        access, shape = layout.access, config.shape
        consumer_registers, producer_registers = layout.registers
        moves_registers = consumer_registers != producer_registers
        backwards = tuple(int(step < 0) for step in access.filter_major.strides[2:]) if access.filter_major else (0,)
        return loader_constants(layout, large) | {
            "THREADS": layout.threads,
            "RESIDENT_BLOCKS": config.resident,
            "CONSUMER_REGISTERS": consumer_registers * moves_registers,
            "PRODUCER_REGISTERS": producer_registers * moves_registers,
            "CONSUMERS": shape.consumers,
            "CONSUMER_PIXELS": shape.consumer_pixels,
            "CHANNELS_LAST_OUTPUT": access.channels_last_output,
            "TMA_STORE": access.tma_store(shape),
            "TMA_RESIDUAL": access.tma_residual(shape),
            "MOMENTS": access.gathers_moments(shape),
            "OUTPUT_RUN": access.output_run(shape),
            "FILTER_MAJOR": access.filter_major is not None,
            "FILTER_LINE": access.filter_line(shape) if access.filter_major else 64,
            "TAPS_BACKWARDS": backwards,
            "GATHERS": access.gathers,
            "PICKS": config.picks,
            "SWAPPED": access.is_swapped(shape),
            "PASS_CHANNELS": layout.pass_channels,
            "PASS_IS_ONE_PHASE": access.pass_is_one_phase(shape),
            "PASS_PIXELS": config.pass_pixels,
            "LINE_BYTES": layout.line_bytes,
            "STAGING_BUFFERS": config.staging_buffers,
            "STAGING_OFFSET": layout.staging_offset,
            **({"Packing": self.pack_tasks.constants} if self.pack_tasks else {}),
        }

    def bind(self, problem: Problem) -> CudaChoice[Any] | None:
        if not self.config.copies:
            return super().bind(problem)
        fits = suits_a_copy(problem) and layer_of(seen := image_copy.after(problem)) == self.layer
        return self._bind(problem) if fits and alignment_of(seen).allows(self.alignment) else None

    def choices(self, given: Problem) -> list["HaloChoice"]:
        """With whole tiles; and narrowed or with stream-K, where it can and that may help. It trusts the alignment."""
        layout, problem = self.layout, image_copy.after(given) if self.config.copies else given
        grids = [grid := Grid.of(layout, problem)]
        if grid.spare_slots < 0:
            return []
        if layout.narrows and (narrowed := grid.narrowed(layout, problem)):
            grids.append(narrowed)
        shared = grid.with_stream_k(layout) if self.config.stream_k else None
        if shared and shared.blocks * layout.record_bytes <= MOST_WORKSPACE - _MOST_COPY_BYTES * self.config.copies:
            grids.append(shared)
        return [HaloChoice(self, problem, grid, given) for grid in grids]

    def usual_choices(self, given: Problem) -> list["HaloChoice"]:
        """Narrowed tiles gain more than the estimates show, so they take the place of the whole ones."""
        choices = self.choices(given)
        return choices[any(choice.grid.spare_columns for choice in choices) :]

    def _bind(self, problem: Problem) -> "HaloChoice | None":
        return min(self.usual_choices(problem), key=lambda choice: choice.seconds, default=None)


@dataclass(frozen=True)
class HaloChoice(CudaChoice[HaloSpec]):
    grid: Grid
    given: Problem  # which differs from `problem` where the input is copied

    def estimate(self) -> float:
        target = self.spec.target
        copying = image_copy.cycles(self.given.input, target) / target.clock_hz if self.spec.config.copies else 0
        return copying + cost.seconds(self.spec.layout, self.spec.rates, self.problem, self.grid)

    @property
    def copies(self) -> tuple[Copy, ...]:
        return (
            (Copy("input", self._record_bytes, image_copy.launch(self.given.input, self.given)),)
            if self.spec.config.copies
            else ()
        )

    @property
    def tile(self) -> tuple[int, int, int, int]:
        channels, rows, columns, depth = self.spec.tile
        return channels, rows, columns - self.grid.spare_columns * self.spec.config.shape.pieces, depth

    @property
    def _record_bytes(self) -> int:
        return (
            round_up(self.grid.blocks * self.spec.layout.record_bytes, SCRATCH_ALIGNMENT)
            if self.grid.shared_tiles
            else 0
        )

    @property
    def workspace_bytes(self) -> int:
        return self._record_bytes + image_copy.nbytes(self.given.input) * self.spec.config.copies

    @cached
    def moment_parts(self) -> int:
        planes, parities = planes_of(self.problem, 0).images // self.problem.batch, self.spec.layout.access.layer.groups
        shape = self.spec.config.shape
        shares = shape.piece_pixels // shape.consumer_pixels
        return planes * self.grid.rows * self.grid.columns * shares * parities * self.spec.gathers_moments

    @property
    def settings(self) -> dict[str, Any]:
        return self.spec.settings | {"stream_k": self.grid.shared_tiles > 0, "narrowed": self.grid.spare_columns > 0}

    def explain(self) -> dict[str, str]:
        layout, config, grid = self.spec.layout, self.spec.config, self.grid
        source = ", from a channels-last copy" * config.copies
        return super().explain() | {
            "split": f"stream-K over {grid.shared_tiles} of {grid.tiles} tiles" if grid.shared_tiles else "none",
            "operands": "float32 as three bfloat16" if layout.access.splits else layout.access.operand,
            "input": f"by {config.loader}, in {config.halo_stages} stages of {layout.halo_bytes} bytes{source}",
            "output": "by TMA" if layout.access.tma_store(config.shape) else "by threads",
        }

    @property
    def is_large(self) -> bool:
        layout = self.spec.layout
        return is_large(layout, self.problem, self.grid, self.grid.tiles * layout.chunks, self.packed_bytes)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.grid.blocks, self.spec.layout.threads, self.spec.layout.shared_bytes

    def values(self, large: bool) -> tuple[int, ...]:
        tasks = self.spec.pack_tasks
        own = (*tasks.values(large), *self._slices(tasks).values) if tasks else ()
        return loader_values(self.spec.layout, self.problem, self.grid, large) + own

    def _slices(self, tasks: Tasks) -> packing.Slices:
        return packing.Slices.of(self.spec.layout, tasks, self.grid.blocks)

    @property
    def pointers(self) -> tuple[str, ...]:
        return ("unpacked",) * bool(self.spec.pack_tasks) + super().pointers

    @property
    def packs_itself(self) -> bool:
        tasks = self.spec.pack_tasks
        return tasks is not None and self._slices(tasks).suit(tasks, self.seconds)

    @property
    def packed_bytes(self) -> int:
        return super().packed_bytes + packing.MARK_BYTES * self.spec.layout.can_pack

    @property
    def maps(self) -> tuple[TensorMap | None, ...]:
        return maps.tensor_maps(self.spec.layout, self.problem, self.grid.spare_columns)
