"""A built choice: its routines, the records that they read, and the launch."""

import collections
import ctypes
import functools
import itertools
import timeit
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from haloconv import _backends
from haloconv._backends import Addresses
from haloconv._backends.cpu import compiler, records, threads
from haloconv._backends.cpu.blocking import comes_from_afar
from haloconv._backends.cpu.choices import Choice, Plain, Tiled
from haloconv._backends.cpu.machine import Machine
from haloconv._backends.cpu.routines import winograd
from haloconv._backends.cpu.routines.copy import copy
from haloconv._backends.cpu.routines.epilogue import Finish, epilogue
from haloconv._backends.cpu.routines.multiply import multiply
from haloconv._backends.cpu.routines.peak import CHAINS, peak
from haloconv._backends.cpu.routines.plain import plain
from haloconv._backends.cpu.routines.prologue import prologue
from haloconv._backends.cpu.routines.steps import Steps
from haloconv._backends.cpu.routines.tiled import tiled
from haloconv._backends.cpu.tiling import Tiling
from haloconv._backends.cpu.winograd import Winograd
from haloconv._core.problem import Problem, round_up

_LONG_SECONDS = 0.1  # shorter work ends before anyone misses a Ctrl-C


class Program(_backends.Program):
    """It is immutable: all that a call changes is in that call's job block and workspace."""

    def __init__(self, choice: Choice, entry: int, schedule: Any, owners: Any, packer: "Program | None" = None) -> None:
        geometry = records.pack(records.geometry_of(choice.problem))
        self._packer = packer
        self._memory = (geometry, schedule, owners)  # the routines hold only their addresses
        blank, places = records.blank_job(
            choice.problem, ctypes.addressof(geometry), ctypes.addressof(schedule), choice.tasks
        )
        self._new_job = functools.partial((ctypes.c_int64 * len(blank)).from_buffer_copy, records.words(blank))
        self._places = [*places.items(), *[("workspace", records.WORKSPACE_WORD)] * bool(choice.workspace_bytes)]
        self._entry = ctypes.CFUNCTYPE(None)(entry)  # ctypes releases the GIL; declared arguments would cost time
        self._most_threads, self._core_seconds, self._tasks = choice.threads, choice.core_seconds, choice.tasks

    def pack(self, weight: int, packed: int, stream: int) -> None:
        assert self._packer is not None
        self._packer.run(collections.defaultdict(int, weight=weight, output=packed), stream)

    def run(self, addresses: Addresses, stream: int) -> None:
        job = self._new_job()
        for name, word in self._places:
            job[word] = addresses[name]
        count = min(self._most_threads, threads.thread_limit()) if self._most_threads > 1 else 1
        if count == 1 and self._core_seconds <= _LONG_SECONDS:
            self._entry(job)
        else:
            self._share(job, count)

    def _share(self, job: Any, count: int) -> None:
        job[records.SLOTS_WORD] = count
        team, seconds = threads.team() if count > 1 else None, self._core_seconds / count
        if team and self._core_seconds <= _LONG_SECONDS * self._tasks:
            # In slices of whole tasks, between which Python handles Ctrl-C.
            step = round_up(int(self._tasks * min(_LONG_SECONDS / seconds, 1)), count)
            for first in range(0, self._tasks, step):
                job[records.NEXT_TASK_WORD], job[records.NEXT_SLOT_WORD] = first, 0
                job[records.TASKS_WORD] = min(first + step, self._tasks)
                team(self._entry, job)
        else:
            stop = functools.partial(job.__setitem__, records.STOP_WORD, 1)
            threads.run(functools.partial(self._entry, job), stop, count, seconds > _LONG_SECONDS)


def peak_flops_per_second(machine: Machine, runs: int = 20) -> float:
    """Of one core, by the best of several short runs."""
    turns, vectors = 1_000_000, (ctypes.c_float * (CHAINS * machine.lanes))(*[0.3] * (CHAINS * machine.lanes))
    code = compiler.routine(machine, peak)
    routine = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address)
    return 2 * len(vectors) * turns / min(timeit.repeat(lambda: routine(vectors, turns), number=1, repeat=runs))


def build_plain(choice: Plain) -> Program:
    problem = choice.problem
    steps = (Steps.of(program, problem.operands) for program in (problem.prologue, problem.epilogue))
    entry = compiler.routine(choice.target.machine, plain, problem.input.dtype, problem.weight.dtype, *steps)
    return Program(choice, entry.address, records.words([choice.task_outputs]), entry)


class _Parts:
    """Makes the routines and tables whose addresses a schedule holds, and keeps them alive."""

    def __init__(self, machine: Machine, lanes: int) -> None:
        self._machine, self._kept = replace(machine, lanes=lanes), list[Any]()

    def routine(self, *generator_and_options: Any) -> int:
        self._kept.append(made := compiler.routine(self._machine, *generator_and_options))
        return made.address

    def table(self, values: Iterable[int]) -> int:
        self._kept.append(made := records.words(values))
        return ctypes.addressof(made)


def _finish(problem: Problem) -> Finish:
    return Finish(problem.input.dtype, Steps.of(problem.epilogue, problem.operands))


def _schedule(problem: Problem, tiling: Tiling, parts: _Parts, loop: int, direct: bool) -> records.Schedule[int]:
    """`direct` says that the output is stored with no epilogue routine."""
    micro, routine, dtype = tiling.micro, parts.routine, problem.input.dtype
    before, finish = Steps.of(problem.prologue, problem.operands), _finish(problem)
    rows, copies = tiling.halo_rows(), [routine(copy, each) for each in finish.steps.dtypes]
    offsets = tiling.term_offsets(), tiling.row_offsets(), tiling.output_offsets(), itertools.chain(*rows)
    copy_operands, term_offsets, row_offsets, output_offsets, halo_rows = map(parts.table, (copies, *offsets))
    filters_outermost = problem.weight.size > problem.input.size  # so that the larger array is swept once
    run, stack, transposes = tiling.term_run, tiling.stacked_axis, tiling.transposes_sums
    return records.Schedule(
        copy_input=routine(copy, dtype),
        copy_weight=routine(copy, problem.weight.dtype),
        copy_sums=routine(copy, "float32") if transposes else 0,
        prologue=routine(prologue, micro.along_filters, before) if problem.prologue else 0,
        multiply=loop,
        epilogue=0 if direct else routine(epilogue, micro.along_filters and not transposes, finish),
        copy_operands=copy_operands,
        term_offsets=term_offsets,
        row_offsets=row_offsets,
        output_offsets=output_offsets,
        halo_rows=halo_rows,
        halo_row_count=len(rows),
        filters=tiling.filters,
        filter_ranges=tiling.filter_ranges,
        tiles=tiling.tiles,
        band=tiling.tiles if filters_outermost else tiling.band,
        tile=tiling.tile,
        least_extent=tiling.least_extent,
        input_in_place=tiling.input_in_place,
        masks_taps=tiling.masks_taps,
        halo_stride=tiling.halo[-1].stride,
        tile_filters=tiling.tile_filters,
        block_channels=tiling.block.channels,
        block_taps=tiling.block.taps,
        block_terms=tiling.block.terms,
        filter_in_place=tiling.filter_in_place,
        keeps_zeros=tiling.keeps_zeros,
        run_axes=run.axes,
        run_step=run.step,
        run_terms_apart=run.terms_apart,
        run_piece=tiling.run_piece,
        stack_size=0 if stack is None else tiling.tile[stack],
        stacked=tuple(axis == stack for axis in range(records.AXES)),
        stack_step=0 if stack is None else tiling.halo_step[stack],
        halo_width=tiling.halo[-1].length,
        halo_pixel_step=tiling.halo_step[-1],
        halo_channel_step=tiling.halo_channel_step,
        position_step=tiling.position_step,
        by_lines=tiling.by_lines,
        line_step=tiling.line_step,
        sums_row_step=tiling.sums_row_step,
        panel_offset=tiling.panel_offset,
        panel_step=tiling.panel_bytes * tiling.keeps_panels,
        fetches_ahead=micro.slides and comes_from_afar(problem),
        operands_offset=tiling.operands_offset,
        operand_step=tiling.operand_step,
        sums_offset=tiling.sums_offset,
        transposed_offset=tiling.transposed_offset,
        epilogue_row_step=tiling.transposed_row_step if transposes else tiling.sums_row_step,
        scratch_bytes=tiling.scratch_bytes,
    )


def build_tiled(choice: Tiled) -> Program:
    tiling, direct = choice.tiling, choice.tiling.writes_directly
    parts = _Parts(choice.target.machine, tiling.micro.lanes)
    finish = _finish(choice.problem) if direct else None
    loop = parts.routine(multiply, tiling.micro, finish, tiling.masks_taps, False, tiling.stores_transposed)
    schedule = _schedule(choice.problem, tiling, parts, loop, direct)
    return Program(choice, parts.routine(tiled, tiling.micro), records.pack(schedule), parts)


def build_winograd(choice: Winograd) -> Program:
    layout, packing, micro = choice.layout, choice.packing, choice.layout.tiling.micro
    parts = _Parts(choice.target.machine, micro.lanes)
    loop, direct = parts.routine(multiply, micro, None, False, True), choice.writes_directly
    base = _schedule(choice.problem, layout.tiling, parts, loop, direct)
    shared = replace(
        base,
        term_offsets=parts.table(range(0, layout.terms_at_a_time * records.FLOAT_BYTES, records.FLOAT_BYTES)),
        row_offsets=parts.table(patch * layout.input_row_step for patch in range(layout.patches)),
        tile_filters=choice.task_filters,
        filter_ranges=choice.filter_ranges,
        band=layout.tiling.tiles,
        scratch_bytes=layout.scratch_bytes,
    )
    schedule = records.WinogradSchedule(
        **vars(shared),
        patches=layout.patches,
        patch_positions=parts.table(layout.patch_positions()),
        halo_terms=base.term_offsets,
        halo_positions=base.row_offsets,
        terms=packing.terms,
        terms_at_a_time=layout.terms_at_a_time,
        chunk_filters=layout.tiling.tile_filters,
        inputs_offset=layout.inputs_offset,
        input_row_step=layout.input_row_step,
        input_plane_step=layout.input_plane_step,
        products_offset=layout.products_offset,
        product_plane_step=layout.product_plane_step,
        zeros_offset=layout.zeros_offset,
        peaks_offset=layout.peaks_offset,
        marks_offset=layout.marks_offset,
        packed_plane_step=packing.plane_step,
        packed_strip_step=packing.strip_step,
        halo_row_step=layout.tiling.halo_step[-2],
    )
    packer = Program(choice.packer, parts.routine(winograd.pack, micro, layout.side), records.pack(schedule), parts)
    ends = choice.input_in_place, _finish(choice.problem) if direct else None
    entry = parts.routine(winograd.winograd, micro, layout.side, *ends)
    return Program(choice, entry, records.pack(schedule), parts, packer)
