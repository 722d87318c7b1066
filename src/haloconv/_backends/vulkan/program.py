"""A built choice: for each piece it stages what cannot be bound, dispatches, and puts the output back."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from haloconv import _backends
from haloconv._backends import Addresses
from haloconv._backends.vulkan import memory, shader
from haloconv._backends.vulkan.adapter import Adapter, Binding, Kernel
from haloconv._backends.vulkan.choices import Choice
from haloconv._backends.vulkan.pieces import Piece, Region, Skews, Split
from haloconv._backends.vulkan.target import OFFSET_ALIGNMENT
from haloconv._core.problem import Operand


def _binding(operand: Operand, buffer: Any, start: int) -> Binding:
    """`start` is the byte of element zero."""
    first, last = operand.extent
    return Binding(buffer, start + first, last - first)


class Program(_backends.Program):
    def __init__(self, choice: Choice[Any], adapter: Adapter) -> None:
        self._choice, self._adapter = choice, adapter
        self._steps: dict[tuple[Any, ...], Split | list[tuple[Piece, Kernel]]] = {}

    def _prepare(self, on_host: bool, residual_is_output: bool, skews: Skews) -> Split | list[tuple[Piece, Kernel]]:
        """One piece is kept ready. Many would take memory that grows with the image."""
        split = Split(self._choice.problem, self._choice.target, on_host, residual_is_output, skews)
        return list(self._kernels(split)) if split.count == 1 else split

    def _kernels(self, split: Split) -> Iterable[tuple[Piece, Kernel]]:
        return ((piece, self._adapter.kernel(self._choice.dispatch(piece))) for piece in split)

    def pack(self, weight: int, packed: int, stream: int) -> None:
        raise TypeError("the Vulkan back end reads filters in place, so there is nothing to pack")

    def run(self, addresses: Addresses, stream: int) -> None:
        on_host = memory.is_on_host(addresses["input"])
        skews = () if on_host else tuple((name, address % OFFSET_ALIGNMENT) for name, address in addresses.items())
        key = on_host, addresses.get("residual") == addresses["output"], skews
        steps = self._steps.get(key) or self._steps.setdefault(key, self._prepare(*key))
        staging: dict[str, tuple[Region, Any]] = {}
        for piece, kernel in self._kernels(steps) if isinstance(steps, Split) else steps:
            bindings = {name: self._bind(piece, name, addresses, staging) for name in kernel.dispatch.arrays}
            self._adapter.run(kernel, list(bindings.values()))
            if "output" in piece.staged:
                self._move(piece.regions["output"], addresses["output"], bindings["output"].buffer, back=True)

    def _bind(self, piece: Piece, name: str, addresses: Addresses, staging: dict[str, tuple[Region, Any]]) -> Binding:
        """`staging` has each operand's buffer, and the region that it holds."""
        region = piece.regions[name]
        if name not in piece.staged:
            buffer, start = memory.locate(addresses[name])
            return _binding(region.in_place, buffer, start + region.start_bytes)
        held, buffer = staging.get(name, (None, None))
        if buffer is None or buffer.size < region.staged_bytes:
            buffer = self._adapter.buffer(region.staged_bytes)
        if held != region and name != "output":
            self._move(region, addresses[name], buffer, back=False)
        staging[name] = region, buffer
        return Binding(buffer, 0, region.staged_bytes)

    def _move(self, region: Region, address: int, staged: Any, back: bool) -> None:
        adapter, target = self._adapter, self._choice.target
        if memory.is_on_host(address):
            (memory.download if back else memory.upload)(adapter, region, address, staged)
            return
        buffer, origin = memory.locate(address)
        for part, place in region.bindable_parts(target):
            here = replace(region.staged, shape=part.shape)
            corner = (
                sum(each.start * stride for each, stride in zip(place, here.strides, strict=True)) * here.item_bytes
            )
            ends = [(part.in_place, buffer, origin + part.start_bytes), (here, staged, corner)][:: -1 if back else 1]
            dispatch = shader.copy([(operand, start) for operand, _, start in ends], target)
            adapter.run(adapter.kernel(dispatch), [_binding(*end) for end in ends])
