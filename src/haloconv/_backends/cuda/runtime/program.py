"""Loads kernels and launches them. A repeated launch only writes a few addresses into a ready parameter."""

import ctypes
import functools
import itertools
import struct
import threading
from dataclasses import replace
from typing import Any

from haloconv._backends import Addresses
from haloconv._backends.cuda.common.launch import MAP_BYTES, Launch, TensorMap
from haloconv._backends.cuda.common.spec import CudaChoice
from haloconv._backends.cuda.runtime import driver, modules
from haloconv._backends.cuda.runtime.driver import checked, cu

_NULLS = itertools.repeat(0)
_MOST_HEADS = 32  # ready tensor maps and pointers that a kernel keeps
_MAP_TYPES = {"float16": "FLOAT16", "bfloat16": "BFLOAT16", "float32": "FLOAT32", "tf32": "TFLOAT32", "e4m3": "UINT8"}
_PROMOTION = cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}


# The calls that every launch makes go through ctypes with ready arguments, at a third of the bindings' cost.
_LAUNCH = driver.entry_point("cuLaunchKernelEx", blocks=True)
_GET_CONTEXT = driver.entry_point("cuCtxGetCurrent")
_REPLACE_ADDRESS = driver.entry_point("cuTensorMapReplaceAddress")


def _encode(view: TensorMap, address: int) -> bytes:
    encoded = checked(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_MAP_TYPES[view.dtype]}"),
            len(view.sizes),
            address,
            [cu.cuuint64_t(size) for size in view.sizes],
            [cu.cuuint64_t(stride) for stride in view.strides],
            [cu.cuuint32_t(size) for size in view.box],
            [cu.cuuint32_t(step) for step in view.steps],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[view.swizzle_bytes]}"),
            _PROMOTION,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)


class Kernel:
    """One launch, ready on one GPU. Call it with the arrays' addresses and a stream."""

    def __init__(self, launch: Launch, ordinal: int) -> None:
        self._launch, self._ordinal = launch, ordinal
        self._function = modules.function(launch.name, launch.stub, ordinal)
        self._context = int(driver.context(ordinal))
        self._current = ctypes.c_void_p()
        self._current_reference = ctypes.byref(self._current)
        self._lock = threading.Lock()  # the driver copies the parameter during the launch, so one buffer serves

        blank = launch.blank_parameter
        self._buffer = ctypes.create_string_buffer(len(blank) + 64)
        self._start = -ctypes.addressof(self._buffer) % 64  # tensor maps must be aligned
        self._parameter = ctypes.addressof(self._buffer) + self._start
        ctypes.memmove(self._parameter, blank, len(blank))
        self._parameter_list = ctypes.c_void_p(self._parameter)
        self._head = memoryview(self._buffer).cast("B")[self._start :][
            : launch.pointers_offset + 8 * len(launch.pointers)
        ]
        self._heads: dict[tuple[int, ...], bytes] = {}  # layers of one shape take turns, each on its own memory
        self._addresses: tuple[int, ...] = ()
        self._stream: int | None = None

        self._maps = [
            (launch.pointers.index(view.pointer), view, ctypes.c_void_p(self._parameter + MAP_BYTES * i))
            for i, view in enumerate(launch.maps)
            if view
        ]
        self._config = config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes = launch.shared_bytes
        if driver.target(ordinal).capability >= 90:  # safe, as every kernel calls wait_for_predecessor()
            early = cu.CUlaunchAttribute()
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        handles = (ctypes.c_void_p(config.getPtr()), ctypes.c_void_p(int(self._function)))
        self._launch_now = functools.partial(_LAUNCH, *handles, ctypes.byref(self._parameter_list), None)

    def _point_at(self, addresses: tuple[int, ...]) -> None:
        """Rewrites the parameter's head: its tensor maps and pointers. After an error, all maps are made anew."""
        before, self._addresses = self._addresses, ()
        if head := self._heads.get(addresses):
            self._head[:], self._addresses = head, addresses
            return
        for i, view, encoded in self._maps:
            if not before:
                ctypes.memmove(encoded, _encode(view, addresses[i]), MAP_BYTES)
            elif addresses[i] != before[i] and (status := _REPLACE_ADDRESS(encoded, ctypes.c_void_p(addresses[i]))):
                checked((cu.CUresult(status),))
        struct.pack_into(f"{len(addresses)}Q", self._head, self._launch.pointers_offset, *addresses)
        if len(self._heads) == _MOST_HEADS:
            self._heads.clear()
        self._heads[addresses], self._addresses = self._head.tobytes(), addresses

    def _launch_here(self, addresses: tuple[int, ...], stream: int) -> None:
        if addresses != self._addresses:
            self._point_at(addresses)
        if stream != self._stream:
            self._config.hStream, self._stream = cu.CUstream(stream), stream
        if status := self._launch_now():
            checked((cu.CUresult(status),))

    def __call__(self, named: Addresses, stream: int) -> None:
        addresses = tuple(map(named.get, self._launch.pointers, _NULLS))
        with self._lock:
            _GET_CONTEXT(self._current_reference)
            if self._current.value == self._context:
                self._launch_here(addresses, stream)
            else:
                with driver.current(self._ordinal):
                    self._launch_here(addresses, stream)


class CudaProgram:
    def __init__(self, choice: CudaChoice[Any], ordinal: int) -> None:
        self._choice, self._ordinal = choice, ordinal
        self._main = Kernel(choice.launch, ordinal)
        self._copies = [(copy.pointer, copy.offset, Kernel(copy.launch, ordinal)) for copy in choice.copies]
        self._join = Kernel(join, ordinal) if (join := choice.join_launch) else None
        self._packers: dict[int, Kernel] = {}
        if choice.packing:
            self._packer(choice.spec.layer.weight.alignment % 16)

    def _packer(self, misalignment: int) -> Kernel:
        packing, problem = self._choice.packing, self._choice.spec.layer
        assert packing is not None
        launch = packing.launch(
            replace(problem, weight=replace(problem.weight, alignment=misalignment & -misalignment or 16))
        )
        return self._packers.setdefault(misalignment, Kernel(launch, self._ordinal))

    def pack(self, weight: int, packed: int, stream: int) -> None:
        (self._packers.get(weight % 16) or self._packer(weight % 16))({"weight": weight, "output": packed}, stream)

    def run(self, addresses: Addresses, stream: int) -> None:
        for name, offset, copy in self._copies:
            place = addresses["workspace"] + offset
            copy({"input": addresses[name], "output": place}, stream)
            addresses = addresses | {name: place}
        self._main(addresses, stream)
        if self._join:
            self._join(addresses, stream)
