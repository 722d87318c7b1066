"""A halo kernel's launch: its settings, values and tensor maps."""

import functools
import secrets

from haloconv._backends.cuda import geometry, params
from haloconv._backends.cuda.choice import CudaChoice
from haloconv._backends.cuda.halo import cost
from haloconv._backends.cuda.halo.access import ENGINE, LOADERS, REGISTERS, TRANSPOSING, Access
from haloconv._backends.cuda.halo.config import HaloConfig, Layout
from haloconv._backends.cuda.halo.tiling import FLAT, phases
from haloconv._backends.cuda.launch import Launch, TensorMap
from haloconv._backends.cuda.pack import Packing
from haloconv._backends.cuda.source import Setting, stub, wgmma_macros
from haloconv._problem import Operand, ceil_div

_READY_TOKEN = secrets.randbits(64) | 1  # see `kernels/stream_k.cuh`


def _image_map(
    pointer: str,
    image: Operand,
    groups: int,
    dtype: str,
    box: tuple[int, int, int],
    line_bytes: int,
    steps: tuple[int, int] = (1, 1),
) -> TensorMap:
    """Axes are (channel, y, x, sample, group), or with x and channel swapped for NCHW. `box` is (channel, y, x)."""
    channels = image.shape[1] // groups
    order = (1, 2, 3) if geometry.is_channels_last(image) else (3, 2, 1)
    sizes = (image.shape[0], channels, *image.shape[2:], groups)
    strides = (*image.strides, channels * image.strides[1])
    axes = (*order, 0, 4)
    return TensorMap(
        pointer,
        dtype,
        tuple(sizes[i] for i in axes),
        tuple(strides[i] * image.item_bytes if sizes[i] > 1 else 16 for i in axes[1:]),
        tuple((1, *box, 1)[i] for i in axes),
        line_bytes,
        tuple((1, 1, *steps, 1)[i] for i in axes),
    )


class HaloChoice(CudaChoice[HaloConfig]):
    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(Access(self.kernel, self.problem, self.target), self.config)

    @property
    def tile(self) -> tuple[int, int, int, int]:
        shape = self.config.shape
        return shape.channels, shape.rows, shape.columns * shape.pieces, self.layout.chunk_channels

    @property
    def packing(self) -> Packing | None:
        return self.layout.access.packing

    @property
    def workspace_bytes(self) -> int:
        return self.layout.workspace_bytes

    def _estimate_seconds(self) -> float:
        return cost.seconds(self.layout)

    def explain(self) -> dict[str, str]:
        layout, config = self.layout, self.config
        access = layout.access
        return super().explain() | {
            "split": f"stream-K over {layout.shared_tiles} of {layout.tiling.tiles} tiles"
            if config.stream_k
            else "none",
            "operands": "float32 as two TF32" if access.planes == 2 else access.operand,
            "input": f"by {config.loader}, in {config.halo_stages} stages of {layout.halo_bytes} bytes",
            "output": "by copy engine" if access.engine_store(config.shape) else "by threads",
        }

    @property
    def _filter_strides(self) -> tuple[int, int, int]:
        """In bytes, between filters, taps and planes."""
        if packing := self.packing:
            return packing.taps * packing.tap_bytes, packing.tap_bytes, packing.plane_bytes
        rows = geometry.with_one_row(self.problem.weight)
        assert rows is not None  # else it would be packed
        return rows.strides[0] * rows.item_bytes, rows.strides[2] * rows.item_bytes, 0

    def _maps(self) -> tuple[TensorMap, ...]:
        problem, config, layout = self.problem, self.config, self.layout
        access, shape, (y, x) = layout.access, config.shape, problem.axes
        if not access.has_engine:
            return ()
        filter_bytes, tap_bytes, plane_bytes = self._filter_strides
        channels = tap_bytes // access.operand_bytes if self.packing else problem.in_channels
        sizes = (channels, problem.out_channels, problem.taps, problem.groups, access.planes)
        strides = (filter_bytes, tap_bytes, problem.out_channels * filter_bytes, plane_bytes)
        filter_map = input_map = output_map = TensorMap(
            "weight",
            "float32" if self.packing and access.operand == "tf32" else access.operand,
            sizes,
            tuple(stride if size > 1 else 16 for stride, size in zip(strides, sizes[1:], strict=True)),
            (layout.chunk_channels, layout.filter_rows, config.stage_taps, 1, access.planes),
            config.row_bytes,
        )
        if config.loader == ENGINE:
            rows, columns = layout.tiling.halo
            columns = access.slab_pixels(shape) if access.pixel_major else columns * x.stride
            box = (layout.chunk_channels, rows * y.stride, columns)
            line_bytes = 2 * columns if access.pixel_major else config.row_bytes
            steps = (y.stride, x.stride)
            input_map = _image_map("input", problem.input, problem.groups, access.operand, box, line_bytes, steps)
        if config.loader == TRANSPOSING:
            box = (layout.raw_units * access.unit_channels, *layout.tiling.raw_box)
            dtype = "tf32" if (access.operand, access.planes) == ("tf32", 1) else problem.input.dtype
            input_map = _image_map("input", problem.input, problem.groups, dtype, box, 0)
        if access.engine_store(shape):
            output, line = problem.output, layout.line_bytes // problem.output.item_bytes
            box = (line, shape.rows, config.pass_pixels // shape.rows)
            box = box if geometry.is_channels_last(output) else (layout.pass_channels, shape.rows, line)
            swizzle_bytes = layout.line_bytes if layout.line_bytes in (32, 64, 128) else 0
            output_map = _image_map("output", output, problem.groups, output.dtype, box, swizzle_bytes)
        return filter_map, input_map, output_map

    def _settings(self) -> dict[str, Setting]:
        problem, config, layout = self.problem, self.config, self.layout
        access, shape, tiling = layout.access, config.shape, layout.tiling
        consumer_registers, producer_registers = layout.registers
        moves_registers = consumer_registers != producer_registers
        transposing = config.loader == TRANSPOSING
        return {
            "Operand": access.operand,
            "PLANES": access.planes,
            "WGMMA": self.kernel == "wgmma",
            "THREADS": layout.threads,
            "RESIDENT_BLOCKS": config.resident,
            "CONSUMER_REGISTERS": consumer_registers * moves_registers,
            "PRODUCER_REGISTERS": producer_registers * moves_registers,
            "FLAT": shape.piece_rows == FLAT,
            "PIECES": shape.pieces,
            "PIECE_ROWS": shape.rows,
            "PIECE_PIXELS": shape.piece_pixels,
            "TEAMS": shape.teams,
            "CHANNEL_TEAMS": shape.channel_teams,
            "TEAM_CHANNELS": shape.team_channels,
            "TEAM_PIXELS": shape.team_pixels,
            "STREAM_K": config.stream_k,
            "PHASES": tuple(map(phases, problem.axes)),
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
            "STAGING_OFFSET": layout.staging_offset,
            "BARRIERS_OFFSET": layout.barriers_offset,
            "LOADER": LOADERS.index(config.loader),
            "LOADER_THREADS": layout.loader_threads,
            "PIXEL_MAJOR": access.pixel_major,
            "SLAB_PIXELS": access.slab_pixels(shape),
            "INPUT_ALONG_CHANNELS": access.along_channels,
            "INPUT_RUN": access.input_run if access.along_channels else config.pixel_run,
            "LEAD": tiling.lead(16 // problem.input.item_bytes if transposing else config.pixel_run),
            "LANE_RUNS": layout.lane_runs,
            "BATCH_TASKS": ceil_div(layout.tasks, layout.batches) if config.loader == REGISTERS else 1,
            "RAW_STAGES": config.raw_stages,
            "RAW_BYTES": layout.raw_bytes,
            "RAW_OFFSET": layout.raw_offset,
            "RAW_UNITS": layout.raw_units,
            "RAW_ROWS": tiling.raw_box[0] * transposing,
            "RAW_COLUMNS": tiling.raw_box[1] * transposing,
            "WHOLE_CHUNKS": problem.in_channels % layout.chunk_channels == 0,
            "CHANNELS_LAST_OUTPUT": geometry.is_channels_last(problem.output),
            "ENGINE_STORE": access.engine_store(shape),
            "OUTPUT_RUN": layout.output_run,
            "PASS_PIXELS": config.pass_pixels,
            "LINE_BYTES": layout.line_bytes,
            "STAGING_BUFFERS": config.staging_buffers,
        }

    def _describe_launch(self) -> Launch:
        problem, layout = self.problem, self.layout
        tiling, (rows, columns) = layout.tiling, layout.tiling.grid
        input_columns = columns * problem.axes[1].stride
        positions = (tiling.pixel_tiles * self.config.shape.pixels + tiling.halo[1]) * problem.axes[1].stride
        large = params.is_large(problem, positions, tiling.tiles * layout.chunks, self.packed_bytes)
        values = params.problem_values(problem, large)
        for value in (
            tiling.channel_tiles,
            tiling.pixel_tiles,
            columns,
            rows,
            input_columns,
            layout.chunks,
            layout.share,
        ):
            values += params.divisor(value, large)
        values += (tiling.tiles, layout.shared_tiles, _READY_TOKEN, *self._filter_strides)
        macros = f"#define ARCH {self.target.capability}\n"
        macros += wgmma_macros(self.config.shape.team_pixels) if self.kernel == "wgmma" else ""
        text = stub(f"{self.kernel}.cu", params.problem_settings(problem, large) | self._settings(), macros)
        return Launch("haloconv_halo", text, layout.blocks, layout.threads, layout.shared_bytes, values, self._maps())
