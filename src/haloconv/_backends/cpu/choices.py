"""The ways to run a problem, and what each costs. Nothing here compiles or looks at the host."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

from haloconv._backends import MOST_WORKSPACE
from haloconv._backends.cpu.blocking import MicroKernel, micro_kernel
from haloconv._backends.cpu.machine import Target
from haloconv._backends.cpu.records import FLOAT_BYTES
from haloconv._backends.cpu.threads import start_seconds
from haloconv._backends.cpu.tiling import LINE_BYTES, STACK_BYTES, Tiling
from haloconv._core.caches import cached
from haloconv._core.problem import Problem, ceil_div

# Estimates rank tilings, and decide how many threads to wake and whether a call is long. A typical core will do.
_CLOCK_HZ = 3e9
_FMA_PER_CYCLE = 2  # vectors
_FMA_LATENCY_CYCLES = 4
_LOAD_CYCLES = 0.25  # what an operand's load adds to the multiply-adds
_L2_LOAD_CYCLES = 0.25  # and what it adds to that, for a vector that has left the L1 cache
_FULL_L2_SHARE = 0.1  # of a task's time, which is lost if its scratch leaves no room in L2 for the arrays
_COPY_CYCLES = 2.5  # for a vector that comes from beyond L2
_PROLOGUE_COPIES = 4  # a prologue with an exponential costs about as much as this many copies
_WIDEST_PITCH = 4  # elements; a copy picks those out of whole vectors
_TRANSPOSE_CYCLES = 0.35  # for one element, as are the next two
_GATHER_CYCLES = 1
_SCATTER_CYCLES = 2.5  # also for a gather across cache lines
_ROW_CYCLES = 8  # to start and end a short loop
_FAR_ROW_CYCLES, _PAGE_BYTES = 25, 4096  # further, to fetch anew a row of the filter on a page of its own
_CALL_CYCLES = 60  # to find a halo row's source and call the copy
_TASK_CYCLES = 1500  # to take a task, divide its number into coordinates, and wait for its first operands
_KEPT_CYCLES = 2  # for a line of a panel that an earlier task copied
_IN_PLACE_SHARE = 0.5  # of a copy's time, which input that is read in place costs in waits


@dataclass(frozen=True)
class Choice(ABC):
    problem: Problem
    target: Target

    kernel: ClassVar[str]
    spec: ClassVar[None] = None

    @property
    def packing(self) -> Hashable | None:
        return None

    @property
    def packed_bytes(self) -> int:
        return 0

    @property
    @abstractmethod
    def tasks(self) -> int: ...

    @property
    @abstractmethod
    def cycles(self) -> float:
        """Of all threads together."""

    @property
    def core_seconds(self) -> float:
        return self.cycles / _CLOCK_HZ

    @property
    def scratch_bytes(self) -> int:
        """Of one thread."""
        return 0

    @property
    def _thread_slots(self) -> int:
        return min(self.target.cores, self.tasks, (MOST_WORKSPACE - LINE_BYTES) // max(self.scratch_bytes, 1))

    @cached
    def _fastest(self) -> tuple[float, int]:
        """Seconds and threads."""
        tasks, alone, on_team = self.tasks, self.core_seconds, self.target.has_team
        counts = range(2, self._thread_slots + 1)
        return min([(alone, 1), *((start_seconds(n, on_team) + alone / tasks * ceil_div(tasks, n), n) for n in counts)])

    @property
    def threads(self) -> int:
        """The most that a call uses."""
        return self._fastest[1]

    @property
    def seconds(self) -> float:
        return self._fastest[0]

    @property
    def workspace_bytes(self) -> int:
        if self.scratch_bytes <= STACK_BYTES:
            return 0
        return self.threads * self.scratch_bytes + LINE_BYTES  # the caller's memory may start anywhere

    @property
    def settings(self) -> dict[str, Any]:
        return {}

    def _split(self) -> str:
        return f"{self.tasks} task{'s' * (self.tasks > 1)} on at most {self.threads} thread{'s' * (self.threads > 1)}"


@dataclass(frozen=True)
class Plain(Choice):
    kernel: ClassVar[str] = "plain"

    @property
    def task_outputs(self) -> int:
        return ceil_div(1 << 15, self.problem.terms)  # enough products to hide the taking of a task

    @property
    def tasks(self) -> int:
        return ceil_div(self.problem.output.size, self.task_outputs)

    @property
    def cycles(self) -> float:
        """Each product waits for the one before it; each tap and each output works out its addresses."""
        return self.problem.output.size * (4 * self.problem.terms + 20 * self.problem.taps + 100)

    def explain(self) -> dict[str, str]:
        return {"tile": "one output at a time", "split": self._split()}


def _term_cycles(rows: int, vectors: int) -> float:
    return max(rows * vectors / _FMA_PER_CYCLE, _FMA_LATENCY_CYCLES) + _LOAD_CYCLES * (rows + vectors)


def least_turned_cycles(problem: Problem, micro: MicroKernel) -> float:
    """With vectors across the layout: the main loop's, those of transposing each array once, and the epilogue's."""
    sums = problem.output.size * problem.terms / (micro.rows * micro.columns) * _term_cycles(micro.rows, micro.vectors)
    filters = problem.weight.size * (micro.along_filters and problem.weight.strides[0] != 1)
    transposed = problem.output.size + problem.pixels * problem.in_channels + filters
    return sums + transposed * _TRANSPOSE_CYCLES + problem.output.size * _COPY_CYCLES / micro.lanes


@dataclass(frozen=True)
class Tiled(Choice):
    tiling: Tiling

    kernel: ClassVar[str] = "tiled"

    @cached
    def tasks(self) -> int:
        return self.tiling.tiles * self.tiling.filter_ranges

    @property
    def scratch_bytes(self) -> int:
        return self.tiling.scratch_bytes

    @property
    def settings(self) -> dict[str, Any]:
        tiling = self.tiling
        is_turned = tiling.micro != micro_kernel(self.problem, self.target.machine)
        settings = {"positions": list(tiling.tile), "filters": tiling.tile_filters, "unfolds": tiling.unfolds}
        return settings | ({"turned": True} if is_turned else {})

    def _copy_cycles(self, rows: int, columns: int, row_step: int = 0, column_step: int = FLOAT_BYTES) -> float:
        """The steps are the source's, and decide among the ways of `routines/copy.py`."""
        if 0 <= column_step <= _WIDEST_PITCH * FLOAT_BYTES:
            vectors = ceil_div(columns, self.tiling.micro.lanes) * max(column_step // (2 * FLOAT_BYTES), 1)
            return rows * (_ROW_CYCLES + _COPY_CYCLES * vectors)
        transposes = abs(row_step) <= FLOAT_BYTES and min(rows, columns) >= 4
        gather = _GATHER_CYCLES if min(abs(row_step), abs(column_step)) <= LINE_BYTES else _SCATTER_CYCLES
        return rows * columns * (_TRANSPOSE_CYCLES if transposes else gather)

    def _halo_cycles(self) -> float:
        """Of one block."""
        tiling, geometry, axis = self.tiling, self.tiling.geometry, self.tiling.stacked_axis
        rows, pixels = tiling.halo_pixels // tiling.halo[-1].length, tiling.halo[-1].length
        layers, layer_step = tiling.halo_channels, geometry.input_channel_step
        if axis is not None:
            rows, layers, layer_step = rows // tiling.tile[axis] * layers, tiling.tile[axis], geometry.input_step[axis]
        pixel_step = geometry.input_step[-1] * tiling.halo[-1].stride
        matrix = pixels, layers, pixel_step, layer_step
        if tiling.halo_step[-1] == FLOAT_BYTES:
            matrix = layers, pixels, layer_step, pixel_step
        plain = self._copy_cycles(*matrix[:2])
        if tiling.input_in_place:
            return rows * (_CALL_CYCLES + plain) * _IN_PLACE_SHARE
        prologue = plain * _PROLOGUE_COPIES * bool(self.problem.prologue)
        return rows * (_CALL_CYCLES + self._copy_cycles(*matrix) + prologue)

    @cached
    def filter_cycles(self) -> float:
        """Of one block. In place too, it must come from afar."""
        tiling, run, filter_step = self.tiling, self.tiling.term_run, self.tiling.geometry.weight_filter_step
        if tiling.micro.along_filters:
            each = self._copy_cycles(run.terms, tiling.tile_filters, run.step, filter_step)
            strips = ceil_div(tiling.tile_filters, tiling.micro.columns)
            each += run.terms * strips * _FAR_ROW_CYCLES * (abs(run.step) >= _PAGE_BYTES and tiling.tiles > 1)
        elif run.terms_apart == 1:
            each = self._copy_cycles(tiling.tile_filters, run.terms, filter_step, run.step)
        else:
            each = tiling.tile_filters * run.terms * _SCATTER_CYCLES
        each *= tiling.block.terms / run.terms
        if not tiling.keeps_panels:
            return each
        fetching = _KEPT_CYCLES * tiling.panel_bytes / LINE_BYTES * (tiling.blocks > 1)
        return each * self.target.cores / tiling.band + fetching

    def _epilogue_cycles(self) -> float:
        tiling, geometry, filters = self.tiling, self.tiling.geometry, self.tiling.tile_filters
        if tiling.writes_directly:
            return 0
        lines, width = math.prod(tiling.tile[:-1]), tiling.tile[-1]
        if tiling.micro.along_filters and not tiling.transposes_sums:
            return self._copy_cycles(lines * width, filters)
        step = next(filter(None, reversed(geometry.output_step)), 0)
        stores = self._copy_cycles(filters * lines, width)
        stores += filters * lines * width * _SCATTER_CYCLES * (step != self.problem.output.item_bytes)
        return stores + filters * lines * width * _TRANSPOSE_CYCLES * tiling.transposes_sums

    @cached
    def multiply_cycles(self) -> float:
        tiling, micro = self.tiling, self.tiling.micro
        lines, positions = (math.prod(tiling.tile[:-1]), tiling.tile[-1]) if tiling.by_lines else (1, tiling.positions)
        rows, columns = (positions, tiling.columns) if micro.along_filters else (tiling.rows, positions)
        strips, last_vectors = divmod(ceil_div(columns, micro.lanes), micro.vectors)
        spills = tiling.strip_bytes > self.target.machine.l1_bytes

        def strip(vectors: int) -> float:
            term = _term_cycles(micro.rows, vectors) + _L2_LOAD_CYCLES * vectors * spills
            return tiling.block.terms * term + micro.rows * vectors + _ROW_CYCLES if vectors else 0

        return lines * ceil_div(rows, micro.rows) * (strips * strip(micro.vectors) + strip(last_vectors))

    def _filled(self) -> float:
        """The mean task's share of a full one's arithmetic. A part of a vector of positions costs a whole one."""
        tiling = self.tiling
        lanes = 1 if tiling.micro.along_filters else tiling.micro.lanes
        whole, tile = (
            math.prod(box[:-1]) * ceil_div(box[-1], lanes) for box in (tiling.geometry.out_size, tiling.tile)
        )
        return whole * tiling.groups * tiling.filters / (self.tasks * tile * tiling.tile_filters)

    @cached
    def cycles(self) -> float:
        """Copies are costed as if every task were a full one."""
        tiling = self.tiling
        block = self._halo_cycles() + self.filter_cycles + self._filled() * self.multiply_cycles
        task = _TASK_CYCLES + self.problem.terms / tiling.block.terms * block + self._epilogue_cycles()
        in_use = tiling.scratch_bytes - tiling.kept_bytes
        return self.tasks * task * (1 + _FULL_L2_SHARE * in_use / self.target.machine.l2_bytes)

    def explain(self) -> dict[str, str]:
        tiling, micro, box = self.tiling, self.tiling.micro, self.tiling.box_text
        rows, lanes = ("positions", "filters") if micro.along_filters else ("filters", "positions")
        kind = ", depthwise" * micro.depthwise + ", with a sliding window" * micro.slides
        return {
            "tile": f"{box} positions by {tiling.tile_filters} filters, {tiling.block.terms} terms at a time",
            "vectors": f"{micro.rows} {rows} by {micro.columns} {lanes} in registers{kind}",
            "split": self._split(),
        }
