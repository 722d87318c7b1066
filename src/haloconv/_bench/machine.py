"""Where a run takes place: a device, and the array library that reaches it."""

import importlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import haloconv
from haloconv import _backends
from haloconv._arrays import Device
from haloconv._bench import engines
from haloconv._core.errors import ArgumentError, BackendError


@dataclass(frozen=True)
class Machine:
    device: Device
    torch: Any = None  # the module; without it, arrays are NumPy's
    adapter: int | None = None  # then haloconv runs on Vulkan, and `device` has the peers and the float64 check

    @property
    def is_cuda(self) -> bool:
        return self.device.kind == "cuda"

    @property
    def processor(self) -> Device:
        """Where haloconv runs."""
        return self.device if self.adapter is None else Device("vulkan", self.adapter)

    @property
    def name(self) -> str:
        if self.adapter is not None:
            return f"{haloconv.vulkan.adapters()[self.adapter]} through Vulkan"
        if self.is_cuda:
            return str(self.torch.cuda.get_device_name(self.device.ordinal))
        name = _system_field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
        return f"{name} ({_backends.load('cpu').target(0)})"

    def versions(self) -> dict[str, str]:
        found = {"haloconv": haloconv.__version__, "Python": platform.python_version(), "NumPy": np.__version__}
        if self.torch:
            found["PyTorch"] = str(self.torch.__version__)
        if self.processor.kind == "cpu":
            found |= {engine.name: installed(family) for family, engine in engines.installed().items()}
        if self.is_cuda:
            found |= {"cuDNN": str(self.torch.backends.cudnn.version()), **cuda_backend().versions()}
        return found if self.adapter is None else found | vulkan_adapters().versions()

    def synchronize(self) -> None:
        """Waits for what CUDA has been given."""
        if self.is_cuda:
            self.torch.cuda.synchronize()

    def available_bytes(self) -> float:
        """The memory that new arrays could take; infinite where the system does not say."""
        if self.is_cuda:
            cuda = self.torch.cuda
            return float(cuda.mem_get_info()[0] + cuda.memory_reserved() - cuda.memory_allocated())
        if kib := _system_field("/proc/meminfo", "MemAvailable"):
            return float(kib.split()[0]) * 1024
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")

    def dtype(self, name: str) -> Any:
        if self.torch:
            return getattr(self.torch, name)
        if name == "bfloat16" and not optional_module("ml_dtypes"):
            raise BackendError("NumPy has no bfloat16 of its own: pip install ml_dtypes, or torch")
        return np.dtype(name)

    def empty(self, size: int, dtype: str) -> Any:
        return (self.torch or np).empty(size, dtype=self.dtype(dtype), device=str(self.device))

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Any:
        return (self.torch or np).zeros(shape, dtype=self.dtype(dtype), device=str(self.device))

    def normal(self, size: int, dtype: str, deviation: float = 1.0, seed: int = 0) -> Any:
        if self.torch:
            generator = self.torch.Generator(str(self.device)).manual_seed(seed)
            return self.empty(size, dtype).normal_(0, deviation, generator=generator)
        values = np.random.default_rng(seed).standard_normal(size, np.float32) * np.float32(deviation)
        return values.astype(self.dtype(dtype), copy=False)

    def float64(self, array: Any) -> Any:
        """A dense copy, in the order of its axes."""
        if self.torch:
            return array.to(dtype=self.torch.float64, memory_format=self.torch.contiguous_format)
        return array.astype(np.float64, order="C")

    def for_haloconv(self, array: Any) -> Any:
        if self.adapter is None:
            return array
        return haloconv.vulkan.array(array.cpu() if self.torch else array, self.adapter)

    def from_haloconv(self, array: Any) -> Any:
        if self.adapter is None:
            return array
        host = array.numpy()
        if not self.torch:
            return host
        return self.torch.from_numpy(host.view(f"i{host.itemsize}")).view(self.dtype(array.dtype)).to(str(self.device))


def vulkan_adapters() -> Any:
    return importlib.import_module("haloconv._backends.vulkan.adapter")


def cuda_backend() -> Any:
    """With `device_count` and `versions`, which are no part of the back ends' common protocol."""
    return _backends.load("cuda")


def optional_module(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def find_device(name: str | None) -> Device:
    """Parses "cpu", "cuda", "cuda:1", "vulkan" or "vulkan:ADAPTER". The default is the first CUDA GPU, or the CPU."""
    if name is None:
        return Device("cuda" if cuda_backend().device_count() else "cpu")
    if name == "cpu":
        return Device("cpu")
    if match := re.fullmatch("vulkan(?::(.*))?", name):
        return Device("vulkan", vulkan_adapters().find(match[1], f"--device {name}"))
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise ArgumentError(f"--device {name} is not cpu, cuda, cuda:NUMBER, vulkan or vulkan:ADAPTER")
    device, count = Device("cuda", int(match[1] or 0)), cuda_backend().device_count()
    if not count:
        raise BackendError(f"--device {name}: {cuda_backend().why_no_device()}")
    if device.ordinal >= count:
        raise BackendError(f"--device {name}, but {count} CUDA devices were found; `haloconv info` shows what is here")
    return device


def open_machine(name: str | None = None, warn: Callable[[str], None] = print) -> Machine:
    """Makes the named device the current one, or else the best that can be used."""
    device, torch = find_device(name), optional_module("torch")
    if device.kind == "vulkan":
        return _beside_vulkan(device.ordinal, torch)
    if device.kind == "cuda" and not (torch and torch.cuda.is_available()):
        lack = "timing and checking on CUDA need a CUDA build of PyTorch (pip install torch)"
        if name is not None:
            raise BackendError(lack)
        warn(f"using the CPU, as {lack}")
        device = Device("cpu")
    if device.kind == "cuda":
        torch.cuda.set_device(device.ordinal)
    return Machine(device, torch)


def _beside_vulkan(adapter: int, torch: Any) -> Machine:
    """With CUDA if that reaches a GPU of the same name, and else with the CPU."""
    name = _backends.load("vulkan").target(adapter).name
    for ordinal in range(torch.cuda.device_count() if torch and cuda_backend().device_count() else 0):
        if torch.cuda.get_device_name(ordinal) == name:
            torch.cuda.set_device(ordinal)
            return Machine(Device("cuda", ordinal), torch, adapter)
    return Machine(Device("cpu"), torch, adapter)


def other_programs_seconds() -> float:
    """A clock of the time that other programs spend on our cores. It stands still where the system does not say."""
    try:
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    except OSError:
        return 0.0
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    ticks = sum(int(count) for row in rows if row and row[0] in cores for count in row[1:4])  # user, nice and system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def _system_field(path: str, field: str) -> str | None:
    try:
        match = re.search(rf"^{field}\s*:\s*(.+)$", Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None
