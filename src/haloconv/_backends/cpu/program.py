"""A built choice: its routines, the records that they read, and the launch."""

import ctypes
import functools
from typing import Any

from haloconv._backends.cpu import records, threads
from haloconv._backends.cpu.choices import Choice, Plain
from haloconv._backends.cpu.compiler import routine_address
from haloconv._backends.cpu.routines.plain import plain

_LONG_SECONDS = 0.03  # shorter calls end before anyone misses a Ctrl-C; longer ones hide the hand-over to a helper
_JobBlock = ctypes.c_int64 * records.JOB_WORDS


class Program:
    """It is immutable: all that a call changes is in that call's job block and workspace."""

    def __init__(self, choice: Choice, entry: int, schedule: Any, tables: tuple[Any, ...] = ()) -> None:
        geometry = records.pack(records.geometry_of(choice.problem))
        self._memory = (geometry, schedule, tables)  # the routines hold only their addresses
        self._job_tail = (ctypes.addressof(geometry), ctypes.addressof(schedule), choice.tasks)
        self._entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry)  # ctypes releases the GIL around it
        self._most_threads, self._core_seconds = choice.threads, choice.core_seconds

    def pack(self, weight: int, packed: int, stream: int) -> None:
        raise TypeError("the CPU back end reads filters in place, so there is nothing to pack")

    def run(self, input: int, weight: int, bias: int, residual: int, output: int, workspace: int, stream: int) -> None:
        job = _JobBlock(input, weight, bias, residual, output, workspace, *self._job_tail)
        count = min(self._most_threads, threads.thread_limit()) if self._most_threads > 1 else 1
        is_long = self._core_seconds > _LONG_SECONDS * count
        if count == 1 and not is_long:
            self._entry(job)
        else:
            stop = functools.partial(job.__setitem__, records.STOP_WORD, 1)
            threads.run(functools.partial(self._entry, job), stop, count, is_long)


def build_plain(choice: Plain) -> Program:
    problem = choice.problem
    entry = routine_address(
        choice.target.machine,
        plain,
        problem.input.dtype,
        problem.weight.dtype,
        problem.bias and problem.bias.dtype,
        problem.residual is not None,
        problem.activation and problem.activation.name,
    )
    return Program(choice, entry, records.words([choice.task_outputs]))
