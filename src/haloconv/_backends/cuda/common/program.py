"""The order of a choice's launches, and the addresses that each gets. A GPU runs them, or an export notes them down."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from haloconv._backends import Addresses, Program
from haloconv._backends.cuda.common.launch import Launch
from haloconv._backends.cuda.common.spec import CudaChoice

Ready = Callable[[Addresses, int], None]  # one launch, to call with the arrays' addresses and a stream


class CudaProgram(Program):
    def __init__(self, choice: CudaChoice[Any], ready: Callable[[Launch], Ready]) -> None:
        self._choice, self._ready = choice, ready
        self._steps = [(ready(launch), tuple(moved.items())) for launch, moved in choice.steps]
        self._packers: dict[int, Ready] = {}
        self._packs_itself = choice.packs_itself
        if choice.packing and not self._packs_itself:
            self._packer(choice.spec.layer.weight.alignment % 16)

    def _packer(self, misalignment: int) -> Ready:
        packing, problem = self._choice.packing, self._choice.spec.layer
        assert packing is not None
        launch = packing.launch(
            replace(problem, weight=replace(problem.weight, alignment=misalignment & -misalignment or 16))
        )
        return self._packers.setdefault(misalignment, self._ready(launch))

    def pack(self, weight: int, packed: int, stream: int) -> None:
        (self._packers.get(weight % 16) or self._packer(weight % 16))({"weight": weight, "output": packed}, stream)

    def run(self, addresses: Addresses, stream: int) -> None:
        for launch, moved in self._steps:
            launch(addresses | {name: addresses[of] + at for name, (of, at) in moved} if moved else addresses, stream)

    def pack_and_run(self, addresses: Addresses, packed: int, stream: int) -> None:
        if not self._packs_itself:
            return super().pack_and_run(addresses, packed, stream)
        addresses["unpacked"], addresses["weight"] = addresses["weight"], packed
        self.run(addresses, stream)
