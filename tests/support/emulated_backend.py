"""Puts the CUDA back end, on the emulator, in the place of the CPU's, so that public calls on host arrays reach it."""

import ctypes
from types import ModuleType

import emulator
import numpy as np
from runners import Emulator

from haloconv import _backends
from haloconv._core.caches import BoundedCache
from haloconv._core.folding import digit_strides, filter_axes
from haloconv._core.problem import Operand
from haloconv._runtime import call_cache


def _pointer(address, first, last):
    return emulator.Pointer(
        np.ctypeslib.as_array((ctypes.c_uint8 * (last - first)).from_address(address + first)), -first
    )


def _extents(problem):
    arrays = dict(problem.arrays)
    radices = (*(digit.base for digit in problem.digits), problem.groups)
    for name, axis in filter_axes(problem).items() if problem.digits else ():
        shape, strides = list(arrays[name].shape), list(arrays[name].strides)
        shape[axis : axis + 1], strides[axis : axis + 1] = radices, digit_strides(problem, name)
        arrays[name] = Operand(arrays[name].dtype, shape, strides)
    return {name: array.extent for name, array in arrays.items()}


class _Program(_backends.Program):
    def __init__(self, choice):
        self._choice = choice

    def pack(self, weight, packed, stream):
        choice = self._choice
        pointers = {
            "weight": _pointer(weight, *_extents(choice.problem)["weight"]),
            "output": _pointer(packed, 0, choice.packed_bytes),
        }
        emulator.run(choice.pack_launch, choice.spec.target, **pointers)

    def run(self, addresses, stream):
        """For an ordinary convolution."""
        choice = self._choice
        extents = _extents(getattr(choice, "given", choice.problem))
        extents |= {"weight": (0, choice.packed_bytes)} if choice.packing else {}
        extents |= {"workspace": (0, choice.workspace_bytes)} if choice.workspace_bytes else {}
        pointers = {name: _pointer(addresses[name], *span) for name, span in extents.items()}
        Emulator().run_launches(choice, pointers)


def install(monkeypatch):
    runner, load = Emulator(), _backends.load
    own = {"target": lambda ordinal: runner.target, "build": lambda choice, ordinal: _Program(choice)}
    backend = ModuleType("emulated")
    vars(backend).update(vars(runner.backend) | own)
    monkeypatch.setattr(_backends, "load", lambda name: backend if name == "cpu" else load(name))
    monkeypatch.setattr(call_cache, "_calls", BoundedCache(2**25))
