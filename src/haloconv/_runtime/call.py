"""One call, prepared: validated and planned once, then allocated and launched as often as it recurs."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from haloconv import _backends
from haloconv._arguments.describe import argument_of, describe, operand_of
from haloconv._arguments.options import KERNEL_VARIABLE, Options, kernel_from_environment, with_layouts
from haloconv._arrays import Device, Library, View, common_library, library_of
from haloconv._backends import Addresses
from haloconv._core import forks
from haloconv._core.caches import cached
from haloconv._core.errors import ArgumentError, one_of
from haloconv._core.problem import MAX_ALIGNMENT, Operand
from haloconv._core.strides import overlap
from haloconv._planning import planner

Arrays = dict[str, Any]  # those that a call was given, by their names in `Problem.arrays`
Allocate = Callable[[], tuple[Any, int]]


@dataclass(frozen=True, eq=False, repr=False)
class PackedFilter:
    """A snapshot of a filter in the format that a plan reads fastest. Only `Plan.pack` makes one."""

    _view: View  # of the filter that the memory stands for
    _format: tuple[Hashable | None, str, int]  # the packing, and the filter_layout and groups that it was made under
    _owner: object
    _address: int

    def __repr__(self) -> str:
        return f"<haloconv.PackedFilter of {self._view.dtype} {self._view.shape} on {self._view.device}>"

    def __reduce__(self) -> Any:
        raise TypeError("a PackedFilter cannot be copied or pickled; keep the filter, and pack it again")


def identify(library: Library, arrays: Arrays) -> tuple[Addresses, tuple[Hashable, ...]]:
    """The arrays' addresses, and a key that is equal wherever one Call serves."""
    addresses: Addresses = {}
    keys: list[Hashable] = [library, *arrays]
    key: Hashable
    for name, array in arrays.items():
        if type(array) is PackedFilter:
            addresses[name], key = array._address, (array._view, array._format)
        else:
            addresses[name], key = library.identify(array)
        keys.append(key)
    return addresses, tuple(keys)


def inspect(arrays: Arrays) -> tuple[Library, dict[str, View]]:
    """Checks that each array can be used, and describes it."""
    packed = {"weight": weight._view} if isinstance(weight := arrays["weight"], PackedFilter) else {}
    others = {name: array for name, array in arrays.items() if name not in packed}
    library = common_library({argument_of(name): array for name, array in others.items()})
    return library, {name: packed.get(name) or library.view(argument_of(name), a) for name, a in arrays.items()}


def find(
    calls: dict[Hashable, "Call"], arrays: Arrays, extra: Hashable, library: Library | None = None
) -> tuple["Call | None", Addresses]:
    """The look-up that a repeated call makes. Anything amiss is a miss, for the slow path to put into words."""
    try:
        addresses, key = identify(library or library_of(arrays["input"].__class__), arrays)  # type: ignore[arg-type]
        return calls.get((key, extra)), addresses
    except Exception:
        return None, {}


def _processor(requested: Any, input: View) -> Device:
    """Where the call runs. That is where its arrays are, but Vulkan also takes them from the host."""
    if input.device.kind not in _backends.NAMES:
        raise ArgumentError(f"input is on {input.device}, but haloconv runs on {', '.join(_backends.NAMES)}")
    if requested is None:
        return input.device
    name, _, wanted = requested.partition(":") if str(requested).startswith("vulkan:") else (requested, "", None)
    processor = input.device._replace(kind=one_of("backend", name, _backends.NAMES))
    if name == "vulkan" and (input.device.kind == "cpu" or wanted is not None):
        from haloconv._backends.vulkan.adapter import find

        processor = Device(name, find(wanted, f"backend={requested!r}"))
    if processor != input.device and (name, input.device.kind) != ("vulkan", "cpu"):
        raise ArgumentError(f"backend={requested!r} cannot reach input, which is on {input.device}; move the arrays")
    return processor


class Call:
    @forks.held_off()
    def __init__(self, arrays: Arrays, options: Options) -> None:
        self.library, self.views = inspect(arrays)
        self.options = with_layouts(options)
        self.problem, self.result = describe(self.library, self.views, options)
        self.device = _processor(options.backend, self.views["input"])
        self.backend = _backends.load(self.device.kind)
        self.target = self.backend.target(self.device.ordinal)

        packing = self._packing_of(arrays["weight"])
        self.is_empty = self.problem.batch == 0
        self.choice = self._choose(packing)
        self._packs = self.choice.packing is not None and packing is None
        self._packed_bytes = _backends.workspace_offset(self.choice) if self._packs else 0
        self.scratch_bytes = 0 if self.is_empty else self._packed_bytes + self.choice.workspace_bytes

        self._new_result = self.library.allocator(
            self.result.dtype, self.result.shape, self.result.strides, self.result.device
        )
        if self._new_result is None and "output" not in self.views:
            raise ArgumentError("out=None, but haloconv cannot allocate for a DLPack array's library; pass out=")
        self._new_scratch = self.bytes_allocator(self.scratch_bytes) if self.scratch_bytes else None
        self.stream = self.library.stream_getter(self.result.device)

    def _packing_of(self, weight: Any) -> Hashable | None:
        if not isinstance(weight, PackedFilter):
            return None
        packing, filter_layout, groups = weight._format
        if (filter_layout, groups) != (self.options.filter_layout, self.problem.groups):
            raise ArgumentError(
                f"weight was packed with filter_layout={filter_layout!r} and groups={groups}, "
                f"not {self.options.filter_layout!r} and {self.problem.groups}"
            )
        return packing

    def _choose(self, packing: Hashable | None) -> _backends.Choice:
        problem, kernel = self.problem.with_batch(1) if self.is_empty else self.problem, self.options.kernel
        try:
            return planner.choose(self.backend, problem, self.target, kernel, packing)
        except ArgumentError as error:
            if kernel is not None and kernel == kernel_from_environment():
                raise ArgumentError(f"{error} (the environment variable {KERNEL_VARIABLE} sets the kernel)") from None
            raise

    @cached
    @forks.held_off()
    def program(self) -> _backends.Program:
        return planner.build(self.backend, self.choice, self.device.ordinal)

    def bytes_allocator(self, nbytes: int) -> Allocate:
        allocate = self.library.allocator("uint8", (nbytes,), (1,), self.result.device)
        return allocate or functools.partial(self.backend.allocate, nbytes, self.device.ordinal)

    def snapshot(self, view: View, source: int, allocator: Callable[[int], Allocate]) -> PackedFilter:
        """Of the filter at that address, in the format that this call reads."""
        if self.choice.packing is None:
            first, last = self._arrays["weight"].extent
            owner, address = allocator(last - first + MAX_ALIGNMENT)()
            address += -first + (source + first - address) % MAX_ALIGNMENT  # the same alignment, so the same kernel
            self.backend.copy(address + first, source + first, last - first, self.device.ordinal, self.stream())
        else:
            owner, address = allocator(self.choice.packed_bytes)()
            self.program.pack(source, address, self.stream())
            view = self.views["weight"]  # at the planned alignment, which is the one that wants this packing
        self.wait_if_unordered()
        made_under = (self.choice.packing, self.options.filter_layout, self.problem.groups)
        return PackedFilter(view, made_under, owner, address)

    def wait_if_unordered(self) -> None:
        if not self.library.has_streams:
            self.backend.synchronize(self.device.ordinal)

    @cached
    def _arrays(self) -> dict[str, Operand]:
        """As the caller has them, which a problem with a pixel shuffle does not."""
        return {name: operand_of(self.views.get(name, self.result)) for name in self.problem.arrays}

    @cached
    def _extents(self) -> dict[str, tuple[int, int]]:
        return {name: array.extent for name, array in self._arrays.items()}

    def _check_out(self, addresses: Addresses, arrays: Arrays) -> None:
        out, (first, last) = addresses["output"], self._extents["output"]
        for name, (start, end) in self._extents.items():
            address = addresses[name]
            if name == "output" or address + end <= out + first or out + last <= address + start:
                continue
            array, output = self._arrays[name], self._arrays["output"]
            in_place = name == "residual" and address == out and array.strides == output.strides
            if not in_place and type(arrays[name]) is not PackedFilter and overlap(array, address, output, out):
                raise ArgumentError(f"out overlaps {argument_of(name)}; it may share memory only by being the residual")

    def run(self, addresses: Addresses, arrays: Arrays) -> Any:
        """It changes `addresses`, and records no gradient: `_autodiff.run` does."""
        result = given = arrays.get("output")
        if given is None:
            result, addresses["output"] = self._new_result()  # type: ignore[misc]
        elif not self.is_empty:
            self._check_out(addresses, arrays)
        if not self.is_empty:
            program, stream = self.program, self.stream()
            if self._new_scratch:
                _owner, scratch = self._new_scratch()  # freed on return, which its allocator orders after the kernels
                addresses["workspace"] = scratch + self._packed_bytes
            if self._packs:
                program.pack_and_run(addresses, scratch, stream)
            else:
                program.run(addresses, stream)
            self.wait_if_unordered()
        if given is not None:
            self.library.mark_written(given)
        return result
