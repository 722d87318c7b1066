"""CuPy arrays, on CuPy's current stream and memory pool."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import cupy

from haloconv._arrays.base import Device, Library, View, alignment_of, element_strides


class CuPy(Library):
    name = "CuPy"

    def identify(self, array: Any) -> tuple[int, Hashable]:
        data = array.data
        return data.ptr, (array.shape, array.strides, array.dtype, data.device_id, data.ptr & 15)

    def view(self, name: str, array: Any) -> View:
        strides = element_strides(name, array.strides, array.shape, array.itemsize)
        device = Device("cuda", array.data.device_id)
        return View(array.dtype.name, array.shape, strides, device, alignment_of(array.data.ptr))

    def allocator(
        self, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], device: Device
    ) -> Callable[[], tuple[Any, int]]:
        kind = cupy.dtype(dtype)
        byte_strides, nbytes = tuple(stride * kind.itemsize for stride in strides), math.prod(shape) * kind.itemsize

        def allocate() -> tuple[Any, int]:
            with cupy.cuda.Device(device.ordinal):
                memory = cupy.cuda.alloc(nbytes)
                return cupy.ndarray(shape, kind, memory, byte_strides), memory.ptr

        return allocate

    def stream_getter(self, device: Device) -> Callable[[], int]:
        return lambda: int(cupy.cuda.get_current_stream(device.ordinal).ptr)


CUPY = CuPy()
