"""What both kernel families do: share out tasks, and map padded coordinates."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from haloconv._backends.cpu.records import NEXT_SLOT_WORD, NEXT_TASK_WORD, STOP_WORD, WORD_BYTES, Geometry, Job
from haloconv._backends.cpu.routines.code import I64, Code, Int, dot, unravel
from haloconv._core.problem import PADDING_MODES


def read_job(address: Int) -> Job[Int]:
    """With the addresses of the steps' arguments."""
    job = Job(*(address.word(i) for i in range(len(Job._fields))))
    return job._replace(prologue=address + job.prologue, epilogue=address + job.epilogue)


def take_ticket(job_address: Int, word: int) -> Int:
    """Adds one to a counter of the job, and returns what it held."""
    counter = job_address.pointer(I64, word * WORD_BYTES)
    return Int(job_address.code, job_address.code.builder.atomic_rmw("add", counter, I64(1), "monotonic"))


def take_slot(code: Code, job_address: Int) -> Int:
    """This thread's number. It returns from the routine if the job has threads enough."""
    slot = take_ticket(job_address, NEXT_SLOT_WORD)
    code.return_if(slot >= read_job(job_address).slots)
    return slot


def return_if_stopped(code: Code, job_address: Int) -> None:
    flag = code.builder.load_atomic(job_address.pointer(I64, STOP_WORD * WORD_BYTES), "monotonic", WORD_BYTES)
    code.return_if(Int(code, flag).differs(0))


@contextmanager
def each_task(code: Code, job_address: Int, tasks: Int) -> Iterator[Int]:
    """Takes tasks until none is left, and then returns from the routine."""
    with code.loop(0, 1, step=0):
        task = take_ticket(job_address, NEXT_TASK_WORD)
        code.return_if(task >= tasks)
        yield task


class Filter(NamedTuple):
    """A filter's number, taken apart."""

    first: Int
    later: list[Int]  # digits; the last is the problem's group

    @staticmethod
    def of(geometry: Geometry[Int], group: Int, in_group: Int) -> "Filter":
        return Filter(in_group, unravel(group, geometry.digits[::-1])[::-1])

    def offset(self, step: Int, folds: Sequence[Int]) -> Int:
        return self.first * step + dot(self.later, folds)


def source_index(geometry: Geometry[Int], axis: int, index: Int) -> tuple[Int, Int]:
    """The index in memory that a padded one reads, and whether there is one; if not, the value is zero."""
    size, mode = geometry.size[axis], geometry.mode[axis]
    before = index < 0
    images = {
        "reflect": before.choose(-index, size * 2 - 2 - index),
        "replicate": before.choose(0, size - 1),
        "circular": before.choose(index + size, index - size),
    }
    outside, source = before | (index >= size), index
    for name, image in images.items():
        source = (outside & mode.equals(PADDING_MODES.index(name))).choose(image, source)
    return source >> geometry.upsample_log2[axis], (source >= 0) & (source < size)
