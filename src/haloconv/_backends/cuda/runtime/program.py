"""Loads kernels and launches them. A repeated launch only writes a few addresses into a ready parameter."""

import ctypes
import functools
import itertools
import struct
import threading

from haloconv._backends import Addresses
from haloconv._backends.cuda.common.launch import MAP_BYTES, Launch
from haloconv._backends.cuda.runtime import driver, modules, tensor_maps
from haloconv._backends.cuda.runtime.driver import checked, cu

_NULLS = itertools.repeat(0)
_MOST_HEADS = 32  # ready tensor maps and pointers that a kernel keeps

# The calls that every launch makes go through ctypes with ready arguments, at a third of the bindings' cost.
_LAUNCH = driver.entry_point("cuLaunchKernelEx", blocks=True)
_GET_CONTEXT = driver.entry_point("cuCtxGetCurrent")
_REPLACE_ADDRESS = driver.entry_point("cuTensorMapReplaceAddress")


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
        if driver.target(ordinal).starts_early:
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
            start = addresses[i] + view.offset
            if not before:
                ctypes.memmove(encoded, tensor_maps.encode(view, start), MAP_BYTES)
            elif addresses[i] != before[i] and (status := _REPLACE_ADDRESS(encoded, ctypes.c_void_p(start))):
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
