"""How a halo kernel packs its own filter, and when. `packing.cuh` is the other side."""

from typing import NamedTuple

from haloconv._backends.cuda.halo.layout import Layout
from haloconv._backends.cuda.pack import Tasks
from haloconv._core.problem import ceil_div, round_up

MARK_BYTES = 32 * 8
_MOST_SLICES = 31 * 16
_SPARE_REGISTERS = 32  # of a consumer, beside the elements of a task
_LEAST_POLLS, _PASS_POLLS = 16, 8  # each is a trip to the L2 cache, so these outlast a block that is only slow
# A pass loses to the many more threads of a launch of its own: up to 1 us, or 3 us where threads split many taps.
_SECONDS_FOR_A_PASS, _SECONDS_FOR_A_SPLITTING_PASS = 50e-6, 300e-6


def tasks_of(layout: Layout) -> Tasks | None:
    packing, registers = layout.access.packing, layout.registers[0] - _SPARE_REGISTERS
    return packing.tasks(layout.access.layer.weight, registers) if packing and layout.can_pack else None


class Slices(NamedTuple):
    number: int
    tasks: int  # of each
    passes: int  # that a block's consumers make over one

    @staticmethod
    def of(layout: Layout, tasks: Tasks, blocks: int) -> "Slices":
        each = round_up(ceil_div(tasks.count, min(blocks, _MOST_SLICES)), 32)
        return Slices(ceil_div(tasks.count, each), each, ceil_div(each, layout.consumer_threads))

    @property
    def values(self) -> tuple[int, int, int]:
        """The fields of the kernel's parameter after its `Packer`."""
        return self.number, self.tasks, _LEAST_POLLS + _PASS_POLLS * self.passes

    def suit(self, tasks: Tasks, seconds: float) -> bool:
        """Whether they cost a call of that length little."""
        splits = tasks.packing.planes > 1 and tasks.thread_taps > 1
        return self.passes <= max(1, seconds / (_SECONDS_FOR_A_SPLITTING_PASS if splits else _SECONDS_FOR_A_PASS))
