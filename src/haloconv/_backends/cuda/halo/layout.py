"""A halo kernel's configuration, and the one place that lays out its shared memory, threads and registers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from haloconv._backends.cuda.halo.access import ASYNC, REGISTERS, REWRITING, TMA, TRANSPOSING, Access, Use
from haloconv._backends.cuda.halo.tiling import FLAT, Shape, Tiling, reach
from haloconv._backends.cuda.pack import lies_across
from haloconv._core.caches import cached
from haloconv._core.problem import ceil_div, round_up

BARRIER_BYTES = 16  # a stage's two
MOST_TASKS = 24  # a loading thread keeps an offset for each in a register
LEAST_BOX_PIXELS = 40  # narrowed to fewer, blocks lose more by queueing for the same filters than they save
_MOST_SPARE_PIXELS = 64  # each 16 are one more main loop to compile
_FLAG_BYTES = 128  # before each consumer's partial sums
_RAW_STAGE_BYTES = 16 * 1024
_SPARE_REGISTERS = 38  # for addresses and loop state, beside a thread's data
_PICKING_REGISTERS = 22  # three taps' rows, and the words that they come from
_WGMMA_REGISTERS = 26  # ptxas wants one wgmma's sums and this many more within the count that a block starts with


class HaloConfig(NamedTuple):
    shape: Shape
    loader: str  # one of LOADERS
    producer_warps: int  # the first one loads the filter
    row_bytes: int  # of one pixel's channels in a stage: 32, 64 or 128
    stage_taps: int
    pass_pixels: int
    staging_buffers: int
    halo_stages: int = 2
    filter_stages: int = 2
    raw_stages: int = 0  # of the transposing loader; the rewriting one has as many as halo stages, all empty
    resident: int = 1  # blocks on an SM
    flat_reach: int = 0  # see `Tiling`
    stream_k: bool = False  # whether it can
    outer_axes: int = 0  # see `tiling.cuh`
    gathers: bool = False  # see `wgmma_loop.cuh`
    copies: bool = False  # the input first; then the spec's layer and alignment are those that go with the copy
    picks: bool = False  # see `picked_rows.cuh`

    @property
    def use(self) -> Use:
        return Use(self.outer_axes, gathers=self.gathers, picks=self.picks)


@dataclass(frozen=True)
class Layout:
    """All that follows from a configuration."""

    access: Access
    config: HaloConfig

    @cached
    def tiling(self) -> Tiling:
        return self.access.tiling(self.config.shape, self.config.flat_reach)

    @cached
    def pixel_run(self) -> int:
        return self.access.pixel_run(self.config.shape, self.config.loader)

    @property
    def slots(self) -> int:
        """The blocks that the GPU holds at once."""
        return self.access.target.sms * self.config.resident

    @cached
    def channel_tiles(self) -> int:
        return self.access.channel_tiles(self.config.shape)

    @property
    def chunk_channels(self) -> int:
        return self.config.row_bytes // self.access.operand_bytes

    @property
    def depth_bytes(self) -> int:
        """Of a slot, that are multiplied; and of a filter's row."""
        return self.config.row_bytes >> self.access.is_fp8

    @cached
    def chunks(self) -> int:
        return self.tap_chunks * self.access.outer_taps

    @cached
    def tap_chunks(self) -> int:
        return ceil_div(self.access.layer.in_channels, self.chunk_channels)

    @property
    def steps(self) -> int:
        """The filter's stages for one chunk."""
        return self.depth_bytes // 32 if self.config.picks else self.access.taps // self.config.stage_taps

    @cached
    def narrows(self) -> bool:
        """See `tiling.cuh`."""
        access, shape = self.access, self.config.shape
        if shape.piece_rows == FLAT:
            return self.most_spare_pixels > 0
        loads = self.config.loader == TMA and access.along_channels and access.channels_last_output
        stores = access.tma_residual(shape) if access.layer.residual else access.tma_store(shape)
        return loads and stores and self.config.pass_pixels == shape.piece_pixels and not access.gathers_moments(shape)

    @cached
    def most_spare_pixels(self) -> int:
        """That the products may leave out. A flat piece lacks no more."""
        access, shape = self.access, self.config.shape
        is_flat = shape.piece_rows == FLAT
        is_plain = not (access.pixel_major or access.is_swapped(shape) or access.splits)
        if not (access.kernel == "wgmma" and is_plain and (is_flat or self.narrows)):
            return 0
        most = _MOST_SPARE_PIXELS
        if self.config.picks:  # its loops are long, and several wide ones spill
            most = most // 2 * (shape.piece_pixels <= (128 if shape.consumers == 1 else 96))
        elif access.taps == 1 and not is_flat:  # and these are short
            most += most // 2
        return min(max(shape.piece_pixels - (32 if is_flat else round_up(LEAST_BOX_PIXELS, 16)), 0), most)

    @cached
    def can_pack(self) -> bool:
        """Whether the kernel has `packing.cuh`. That needs the caller's own taps, and writes no scales.

        Its blocks take longer to meet than a launch takes to follow another. That is hidden only behind a slow first
        halo, and only where the filter's rows can be read along their length.
        """
        access = self.access
        is_plain = access.packing is not None and not (access.is_fp8 or access.subpixel or access.joins_row_taps)
        return is_plain and self.config.loader in (TRANSPOSING, REGISTERS) and not lies_across(access.layer.weight)

    # ---- Shared memory. Stages start at multiples of 1024 bytes, the period of the widest swizzle.

    @cached
    def halo_bytes(self) -> int:
        piece_bytes = self.access.piece_slots(self.tiling) * self.config.row_bytes
        return self.access.planes * self.config.shape.pieces * round_up(piece_bytes, 1024)

    @property
    def filter_rows(self) -> int:
        channels = self.config.shape.channels
        return min(channels, round_up(self.access.tiled_filters, 8)) if self.access.has_tma else channels

    @property
    def picked_row_bytes(self) -> int:
        return 32 * self.access.taps

    @cached
    def filter_bytes(self) -> int:
        """The last tap has room for all the rows that the tensor cores read."""
        if self.config.picks:
            return round_up(self.config.shape.channels * self.picked_row_bytes, 1024)
        rows = (self.access.planes * self.config.stage_taps - 1) * self.filter_rows + self.config.shape.channels
        return round_up(rows * self.depth_bytes, 1024)

    @property
    def warps_per_consumer(self) -> int:
        return 4 if self.access.kernel == "wgmma" else 1

    @property
    def pass_channels(self) -> int:
        return self.access.pass_channels(self.config.shape)

    @property
    def line_bytes(self) -> int:
        """The width of a staging slab: as much as divides a pass, up to the widest swizzle."""
        access, rows = self.access, self.config.shape.rows
        item_bytes = access.layer.output.item_bytes
        nbytes = (self.pass_channels if access.channels_last_output else self.config.pass_pixels // rows) * item_bytes
        if self.config.shape.piece_rows == FLAT and self.access.tma_store(self.config.shape):
            nbytes = math.gcd(nbytes, access.alignment.row_multiple * item_bytes)
        return nbytes if rows == 8 and nbytes < 128 else math.gcd(nbytes, 128)

    @property
    def staging_bytes(self) -> int:
        pass_bytes = self.pass_channels * self.config.pass_pixels * self.access.layer.output.item_bytes
        return self.config.shape.consumers * self.config.staging_buffers * pass_bytes

    @property
    def staging_offset(self) -> int:
        return self.config.halo_stages * self.halo_bytes + self.config.filter_stages * self.filter_bytes

    @property
    def raw_offset(self) -> int:
        return self.staging_offset + self.staging_bytes

    @property
    def _raw_unit_bytes(self) -> int:
        return math.prod(self.tiling.raw_box) * self.access.unit_channels * self.access.layer.input.item_bytes

    @cached
    def raw_units(self) -> int:
        """The units of channels in a raw stage: as many as keep it small and fit the registers of those who read it."""
        if self.config.loader != TRANSPOSING:
            return 1
        most = min(
            _RAW_STAGE_BYTES // self._raw_unit_bytes, self.config.row_bytes // 16, self.batch_tasks // self.tasks
        )
        return 1 << max(most, 1).bit_length() - 1

    @property
    def raw_bytes(self) -> int:
        return round_up(self.raw_units * self._raw_unit_bytes, 128) if self.config.loader == TRANSPOSING else 0

    @property
    def barriers_offset(self) -> int:
        return self.raw_offset + self.config.raw_stages * self.raw_bytes

    @cached
    def shared_bytes(self) -> int:
        config = self.config
        barriers = config.halo_stages + config.filter_stages + config.raw_stages + 2 * self.can_pack
        return self.barriers_offset + BARRIER_BYTES * (
            barriers + config.shape.consumers * self.access.tma_residual(config.shape)
        )

    # ---- Threads and registers.

    @property
    def consumer_threads(self) -> int:
        return 32 * self.warps_per_consumer * self.config.shape.consumers

    @property
    def loader_threads(self) -> int:
        return 32 * (self.config.producer_warps - 1)

    @cached
    def threads(self) -> int:
        return self.consumer_threads + 32 * self.config.producer_warps

    @cached
    def thread_accumulators(self) -> int:
        return self.config.shape.channels * self.config.shape.pixels // self.consumer_threads

    @property
    def consumer_need(self) -> int:
        gathered = self.access.gathers * self.config.shape.consumer_pixels * self.chunk_channels // 128
        picked = self.config.picks * _PICKING_REGISTERS
        return self.thread_accumulators * (1 + self.access.splits) + gathered + picked + _SPARE_REGISTERS

    @cached
    def registers(self) -> tuple[int, int]:
        """Of a consumer and a producer thread. Where they differ, the producers hand some over."""
        # Each quarter of an SM has 512 registers for each lane, and a quarter of the warps.
        warps = ceil_div(self.config.resident * self.threads, 128)
        even = min(512 // warps // 8 * 8, 248)
        if self.consumer_need <= even or self.access.kernel != "wgmma" or self.config.producer_warps % 4:
            return even, even
        if self.access.wgmma_columns(self.config.shape) // 2 + _WGMMA_REGISTERS > even:
            return even, even
        consumer = round_up(self.consumer_need, 8)
        left = even * self.threads - consumer * self.consumer_threads
        return consumer, left // (32 * self.config.producer_warps) // 8 * 8

    @property
    def is_short_of_registers(self) -> bool:
        """Whether a consumer has room for its accumulators and a plain loop, but spills anything more."""
        return self.thread_accumulators >= 96 and self.registers[0] - self.consumer_need < 8

    @property
    def lane_runs(self) -> int:
        """Neighbouring lanes that take neighbouring runs. Few suit the banks, and many a line of global memory."""
        if self.access.along_channels:
            return 1
        run, together = self.pixel_run, 128 if self.config.loader == ASYNC else 64
        return 32 if run <= 2 else together // (run * self.access.layer.input.item_bytes)

    @property
    def loaded_parts(self) -> int:
        """Of a chunk, where threads load it."""
        return self.chunk_channels if self.access.pixel_major else self.config.row_bytes // 16

    @cached
    def tasks(self) -> int:
        """A loading thread's work for a chunk; when rewriting, for one piece; when transposing, for one unit."""
        config, runs = self.config, self.tiling.runs(self.pixel_run)
        if config.loader == TMA:
            return 0
        if config.loader == TRANSPOSING:
            return ceil_div(runs, self.loader_threads - 32)
        if config.loader == REWRITING:
            return ceil_div(runs * config.row_bytes // 16, self.loader_threads - 32)
        if config.shape.piece_rows == FLAT and (reach(self.access.axes[0]) or self.narrows):  # lines take turns
            runs = self.tiling.lines * round_up(runs // self.tiling.lines, self.lane_runs)
        return ceil_div(round_up(config.shape.pieces * runs, self.lane_runs) * self.loaded_parts, self.loader_threads)

    @property
    def task_loads(self) -> int:
        return self.access.unit_channels // (self.access.input_run if self.access.along_channels else 1)

    @cached
    def batch_tasks(self) -> int:
        """How many tasks' loads a thread's registers hold."""
        run = self.access.input_run if self.access.along_channels else self.pixel_run
        task_registers = self.task_loads * ceil_div(run * self.access.layer.input.item_bytes, 4)
        addresses = self.tasks * (self.pixel_run + 1 if self.config.loader == TRANSPOSING else 2)
        if prologue := self.access.layer.prologue:  # a unit's operands, and what the steps need
            addresses += (max(len(prologue.operands), 2) + 1) * self.access.unit_channels
            task_registers += (self.config.loader == TRANSPOSING) * ceil_div(2 * self.access.unit_channels, self.tasks)
        return max(self.registers[1] - _SPARE_REGISTERS - addresses, 0) // task_registers

    @property
    def batches(self) -> int:
        return ceil_div(self.tasks, self.batch_tasks)

    @property
    def record_bytes(self) -> int:
        """Of a block, in stream-K's workspace."""
        return _FLAG_BYTES * self.config.shape.consumers + 4 * self.thread_accumulators * self.consumer_threads
