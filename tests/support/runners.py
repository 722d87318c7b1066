"""Runs a Case with a given Choice, on the CPU, on Vulkan, on the CUDA emulator or on a GPU, and checks every element.

From a script, with tests/ on PYTHONPATH:

    from cases import LAST, Case
    from runners import Emulator

    case = Case(channels=32, filters=64, sizes=(9, 40), padding=1, mode="fp16", input=LAST)
    runner = Emulator("h100", sms=2)  # or Cpu(), or Gpu()
    for choice in runner.choices(case, "wgmma"):  # the cheapest first
        runner.check(case, choice)  # raises at the first wrong element

    arrays = case.arrays("integers")  # or step by step, to look at the values
    runner.run(choice, arrays)
    print(arrays["output"].array)
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import emulator
import numpy as np
import pytest
from cases import POISON, Case, Placed, Values, expected, poisoned

from haloconv import _backends
from haloconv._backends import Choice
from haloconv._backends.cuda.common.target import CARDS
from haloconv._backends.cuda.halo.spec import READY_TOKEN
from haloconv._backends.vulkan import adapter
from haloconv._backends.vulkan.memory import Allocation
from haloconv._core import reference
from haloconv._core.layers import layer_of
from haloconv._planning import planner
from haloconv._planning.shortlist import shortlist
from haloconv._planning.transposed_choice import Phased


def assert_no_flag_is_set(scratch: np.ndarray) -> None:
    """The next launch there would take it for its own."""
    assert READY_TOKEN.to_bytes(8, "little")[2:] not in scratch.tobytes(), "a flag was left set"


class Runner(ABC):
    packs_ahead = False  # as `Plan.pack` does, in a launch of its own

    def __init__(self, backend: str, target: Any = None) -> None:
        self.backend = _backends.load(backend)
        self.target = target or self.backend.target(0)

    def why_not(self, case: Case, kernel: str) -> str | None:
        return planner.why_not(self.backend, kernel, case.problem, self.target)

    def choices(self, case: Case, kernel: str | None = None) -> list[Choice]:
        return planner.ranked(self.backend, case.problem, self.target, kernel)

    def listed(self, case: Case, kernel: str) -> list[Choice]:
        """The layer's few specs that can run the case. Most of them were found at other sizes."""
        if case.operation == "transposed" or not self.backend.MOST_SPECS:
            return [planner.choose(self.backend, case.problem, self.target, kernel)]
        problem = self.backend.restated(case.problem, self.target)
        specs, _ = shortlist(self.backend, layer_of(problem), self.target, (kernel,))
        return [*filter(None, (spec.bind(problem) for spec in specs))]

    @abstractmethod
    def run(self, choice: Any, arrays: dict[str, Placed]) -> None:
        """Packs the filter if need be, and leaves the result in `arrays["output"]`."""

    def check(self, case: Case, choice: Choice, values: Sequence[Values] = ("integers", "floats")) -> None:
        for kind in values:
            arrays = case.arrays(kind)
            result, allowed = expected(case.problem, arrays, kind, planner.rounds_to_fp8(choice))
            self.run(choice, arrays)
            context = f"on {kind}\n{case}\n{choice.kernel} {choice.explain()}\n{self.target}"
            wrong = reference.first_wrong(arrays["output"].array, result, allowed)
            assert not wrong, f"{wrong} {context}"
            stray = arrays["output"].stray_bytes()
            assert not stray, f"bytes {stray[:8]} around the output were written {context}"


class Emulator(Runner):
    def __init__(self, card: str = "h100", **changes: Any) -> None:
        super().__init__("cuda", dataclasses.replace(CARDS[card], **changes))

    def run(self, choice: Any, arrays: dict[str, Placed]) -> None:
        exact = {p: emulator.Pointer(p.allocation[p.extent], p.origin - p.extent.start) for p in arrays.values()}
        pointers = {name: exact[placed] for name, placed in arrays.items()}
        if not isinstance(choice, Phased):
            return self.run_step(choice, pointers)
        if choice.regrouping:
            packed = emulator.Pointer(poisoned(choice.packed_bytes))
            emulator.run(choice.regrouping.launch, self.target, weight=pointers["weight"], output=packed)
            pointers["weight"] = packed
        for (_, starts), part in choice.parts:
            self.run_step(part, {n: p._replace(origin=p.origin + starts.get(n, 0)) for n, p in pointers.items()})

    def run_step(self, choice: Any, pointers: dict[str, emulator.Pointer]) -> None:
        if choice.workspace_bytes:
            pointers["workspace"] = emulator.Pointer(poisoned(choice.workspace_bytes))
        if choice.packing:
            weight, pointers["weight"] = pointers["weight"], emulator.Pointer(poisoned(choice.packed_bytes))
            if choice.packs_itself and not self.packs_ahead:
                pointers["unpacked"] = weight
            else:
                emulator.run(choice.pack_launch, self.target, weight=weight, output=pointers["weight"])
        self.run_launches(choice, pointers)
        for name in {"weight", "workspace"} & set(pointers):
            assert_no_flag_is_set(pointers[name].memory)

    def run_launches(self, choice: Any, pointers: dict[str, emulator.Pointer]) -> None:
        for launch, moved in choice.steps:
            places = {name: pointers[of]._replace(origin=pointers[of].origin + at) for name, (of, at) in moved.items()}
            writable = emulator.WRITABLE + ("weight",) * ("unpacked" in pointers)
            emulator.run(launch, self.target, writable, **pointers | places)


class Device(Runner):
    """A real back end. It sees whole allocations, so stray writes are found afterwards, in the guards."""

    @abstractmethod
    def upload(self, memory: Any) -> tuple[Any, int]:
        """The bytes on the device, and their address."""

    @abstractmethod
    def download(self, memory: Any) -> Any: ...

    def run(self, choice: Any, arrays: dict[str, Placed]) -> None:
        guard = 256
        sizes = {"packed": choice.packed_bytes, "workspace": choice.workspace_bytes}
        scratch = {name: self.upload(poisoned(guard + size + guard)) for name, size in sizes.items() if size}
        copies = {placed: self.upload(placed.allocation) for placed in set(arrays.values())}
        at = {name: copies[placed][1] + placed.origin for name, placed in arrays.items()}
        at |= {name: address + guard for name, (_, address) in scratch.items()}

        program = planner.build(self.backend, choice, 0)
        if choice.packing is None:
            program.run(at, 0)
        elif self.packs_ahead:
            program.pack(at["weight"], at["packed"], 0)
            program.run(at | {"weight": at["packed"]}, 0)
        else:
            program.pack_and_run(at, at["packed"], 0)
        for name, placed in arrays.items():
            after = self.download(copies[placed][0])
            assert placed is arrays["output"] or (after == placed.allocation).all(), f"{name} was written"
            placed.allocation[:] = after
        for name, (memory, _) in scratch.items():
            after = self.download(memory)
            assert {*after[:guard], *after[-guard:]} == {POISON}, f"bytes around the {name} buffer were written"
            assert_no_flag_is_set(after)


class Cpu(Device):
    def __init__(self) -> None:
        super().__init__("cpu")

    def upload(self, memory: Any) -> tuple[Any, int]:
        copy = poisoned(memory.size)
        copy[:] = memory
        return copy, copy.ctypes.data

    def download(self, memory: Any) -> Any:
        return memory


class VulkanHost(Cpu):
    """On host arrays, with the best adapter. `changes` to its limits steer the planner, and cut problems up."""

    def __init__(self, **changes: Any) -> None:
        Device.__init__(self, "vulkan")
        self.target = dataclasses.replace(self.target, **changes)


class VulkanDevice(VulkanHost):
    """On the adapter's own memory."""

    def upload(self, host: Any) -> tuple[Any, int]:
        allocation = Allocation(adapter.adapter(0), host.size)
        adapter.adapter(0).write(allocation.buffer, 0, np.append(host, poisoned(-host.size % 4)))
        return (allocation, host.size), allocation.address

    def download(self, held: Any) -> Any:
        return np.array(adapter.adapter(0).read(held[0].buffer, 0, held[1]))


class Gpu(Device):
    """`changes` to the target, such as fewer SMs, steer the planner."""

    def __init__(self, **changes: Any) -> None:
        super().__init__("cuda")
        self.target = dataclasses.replace(self.target, **changes)

    def upload(self, memory: Any) -> tuple[Any, int]:
        import torch

        tensor = torch.from_numpy(memory).cuda()
        return tensor, tensor.data_ptr()

    def download(self, memory: Any) -> Any:
        return memory.cpu().numpy()


def cheapest_of_each(choices: Iterable[Choice], kind: Callable[[Any], Hashable]) -> list[Choice]:
    """Of choices that come the cheapest first. There must be some."""
    kinds: dict[Hashable, Choice] = {}
    for choice in choices:
        kinds.setdefault(kind(choice), choice)
    assert kinds
    return list(kinds.values())


def hopper(runner: Runner) -> Runner:
    if runner.target.capability != 90:
        pytest.skip("needs Hopper")
    return runner
