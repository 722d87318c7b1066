"""Runs the real CUDA source on the host, with ptx.cuh swapped for the version in this folder.

It finds faults of indexing, layout, alignment and synchronisation; machine.h describes the schedule. Races that depend
on the GPU's memory model still need a GPU. To add an instruction, give it its name in ptx.cuh; if it has state or
involves other threads, declare it in runtime.h and define it in the file of its kind.
"""

import os
import struct
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from emulator import build, tensor_maps
from emulator.build import EmulatorError
from haloconv._backends.cuda.common.launch import MAP_BYTES, Launch
from haloconv._backends.cuda.common.target import Target

__all__ = ["WRITABLE", "EmulatorError", "Pointer", "run"]

WRITABLE = ("output", "workspace", "moments")
_SANITIZER_OPTIONS = "detect_leaks=0:detect_stack_use_after_return=0:handle_sigill=1:print_legend=0"
_ENDLESS_SECONDS = 300


class Pointer(NamedTuple):
    """The kernel sees a copy of `memory` that is aligned as it is, and may touch nothing around it."""

    memory: np.ndarray  # of bytes; pointers that alias share one object
    origin: int = 0  # the byte pointed at


def _numbers(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def _check_limits(launch: Launch, target: Target, pointers: Mapping[str, Pointer]) -> None:
    limits = {
        "blocks": (launch.blocks, 1, 2**31 - 1),
        "threads": (launch.threads, 1, 1024),
        "bytes of shared memory": (launch.shared_bytes, 0, target.shared_bytes),
        "bytes of parameter": (len(launch.blank_parameter), 0, 4096),
    }
    for what, (value, least, most) in limits.items():
        if not least <= value <= most:
            raise EmulatorError(f"{launch.name} has {value} {what}, but {target.name} takes {least} to {most}")
    for map in filter(None, launch.maps):
        memory, origin = pointers[map.pointer]
        if broken := tensor_maps.broken_rules(map, memory.ctypes.data + origin + map.offset):
            raise EmulatorError(f"{map} breaks the rule that {'; '.join(broken)}")


def run(launch: Launch, target: Target, writable: tuple[str, ...] = WRITABLE, **pointers: Pointer) -> None:
    """Runs one launch, and updates the `writable` memory. The keywords are the launch's pointers, and others."""
    pointers = {name: pointers[name] for name in launch.pointers if name in pointers}
    _check_limits(launch, target, pointers)
    # A buffer that has two names goes by the later one, so a residual that is the output can be written.
    buffers = {id(pointers[name].memory): (name, pointers[name].memory) for name in pointers}
    parameter = b"".join(map(tensor_maps.encode, launch.maps)) + launch.blank_parameter[launch.pointers_offset :]
    fields = {MAP_BYTES * i: (map.pointer, map.offset) for i, map in enumerate(launch.maps) if map}
    fields |= {launch.pointers_offset + 8 * launch.pointers.index(name): (name, 0) for name in pointers}

    job = [_numbers(target.capability, launch.blocks, launch.threads, launch.shared_bytes, len(parameter)), parameter]
    job.append(_numbers(len(buffers)))
    for name, memory in buffers.values():
        job += _numbers(len(name)), name.encode()
        job += _numbers(name in writable, memory.size, memory.ctypes.data % 256), memory.tobytes()
    job.append(_numbers(len(fields)))
    for field, (name, offset) in fields.items():
        job.append(_numbers(field, list(buffers).index(id(pointers[name].memory)), pointers[name].origin + offset))

    done = subprocess.run(
        [build.runtime(), build.kernel(launch, target.capability)],
        input=b"".join(job),
        capture_output=True,
        env={**os.environ, "ASAN_OPTIONS": _SANITIZER_OPTIONS},
        timeout=_ENDLESS_SECONDS,
    )
    if done.returncode:
        raise EmulatorError(f"{launch.name}: {done.stderr.decode(errors='replace')[:6000]}")
    results = np.frombuffer(done.stdout, np.uint8)
    for name, memory in buffers.values():
        if name in writable:
            memory[:], results = results[: memory.size], results[memory.size :]
