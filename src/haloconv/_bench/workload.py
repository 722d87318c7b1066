"""A case's arrays in one mode on one machine, and our ways to convolve them."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import haloconv
from haloconv._bench.cases import Case, Mode, Storage
from haloconv._bench.machine import Machine


@dataclass(frozen=True)
class Workload:
    """Shapes are N C H W and K C R S, whatever the order in memory."""

    case: Case
    mode: Mode
    machine: Machine
    input: Any
    weight: Any

    @staticmethod
    def random(case: Case, mode: Mode, machine: Machine) -> "Workload":
        """The same data on every run, scaled so that outputs have a variance near 1."""
        input, weight = case.storage(mode)
        pixels = machine.normal(input.buffer_size, input.dtype, seed=1)
        filters = machine.normal(weight.buffer_size, weight.dtype, case.terms**-0.5, seed=2)
        return Workload(case, mode, machine, _arrange(pixels, input), _arrange(filters, weight))

    @staticmethod
    def uninitialised(case: Case, mode: Mode, machine: Machine) -> "Workload":
        """Enough to plan with."""
        input, weight = (_arrange(machine.empty(part.buffer_size, part.dtype), part) for part in case.storage(mode))
        return Workload(case, mode, machine, input, weight)

    @functools.cached_property
    def ours(self) -> tuple[Any, Any]:
        """The input and the filter, where haloconv runs."""
        return self.machine.for_haloconv(self.input), self.machine.for_haloconv(self.weight)

    def conv2d(self) -> Callable[[], Any]:
        """The public function on the unpacked filter."""
        arguments = (*self.ours, None, *self.case.geometry)
        return functools.partial(haloconv.conv2d, *arguments, precision=self.mode.precision)

    def plan(self, kernel: str | None = None) -> haloconv.Plan:
        arguments = (*self.ours, None, *self.case.geometry)
        return haloconv.plan(*arguments, precision=self.mode.precision, kernel=kernel)


def _arrange(buffer: Any, storage: Storage) -> Any:
    stored = buffer[storage.offset :].reshape([storage.shape[axis] for axis in storage.order])
    axes = [storage.order.index(axis) for axis in range(len(storage.shape))]
    return stored.permute(axes) if hasattr(stored, "permute") else stored.transpose(axes)


def compile_plans(plans: Iterable[haloconv.Plan]) -> Iterator[None]:
    """Builds the plans' kernels on all cores, as NVRTC releases the GIL. Yields once for each plan."""

    def build(plan: haloconv.Plan) -> None:
        # What `call.program` does, without the lock that Python 3.11 holds around every cached property.
        call = plan._call
        call.backend.build(call.choice, call.device.ordinal)

    queue = list(plans)
    random.Random(0).shuffle(queue)  # neighbouring layers share kernels, so in order the threads would all build one
    with ThreadPoolExecutor() as pool:
        yield from pool.map(build, queue)
