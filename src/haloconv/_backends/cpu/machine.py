"""What the planner and the compiler know about a processor. It is plain data, so any width can be tested anywhere."""

import functools
from dataclasses import dataclass, field, replace
from pathlib import Path

from haloconv._backends.cpu.threads import team, usable_cores
from haloconv._core.errors import BackendError

# Float32 lanes and vector registers, by the LLVM feature that brings them; the widest first.
_VECTOR_UNITS = {"avx512f": (16, 32), "avx": (8, 16), "neon": (4, 32)}
_USUAL_L1_BYTES, _USUAL_L2_BYTES = 32 * 1024, 512 * 1024
_SSE = (4, 16)  # also a fair guess at any other architecture, where LLVM lowers the vectors as it can


@dataclass(frozen=True)
class Machine:
    """All that generated code depends on. LLVM splits or widens vectors, so any `lanes` runs on any `cpu`."""

    triple: str
    cpu: str
    features: str  # in LLVM's spelling: "+avx2,-avx512f"
    lanes: int  # float32 values in a vector: 4, 8 or 16
    registers: int  # vector registers: 16 or 32
    l1_bytes: int = field(default=_USUAL_L1_BYTES, compare=False, repr=False)  # of one core; no routine reads it
    l2_bytes: int = field(default=_USUAL_L2_BYTES, compare=False, repr=False)

    @property
    def converts_float16(self) -> bool:
        """Whether the processor has instructions for it. Elsewhere LLVM would call a library that may be absent."""
        return "+f16c" in self.features.split(",") or _is_arm64(self.triple)


@dataclass(frozen=True)
class Target:
    machine: Machine
    cores: int  # the most threads that a call will use
    has_team: bool = False  # whether they are PyTorch's, which start at once

    def __str__(self) -> str:
        return f"{self.machine.cpu}, {self.machine.lanes} lanes, {self.cores} core{'s' * (self.cores > 1)}"


def _is_arm64(triple: str) -> bool:
    return triple.startswith(("aarch64", "arm64"))


def describe_machine(triple: str, cpu: str, features: str) -> Machine:
    present = features.split(",") + ["+neon"] * _is_arm64(triple)  # macOS lists no features
    lanes, registers = next((unit for name, unit in _VECTOR_UNITS.items() if f"+{name}" in present), _SSE)
    return Machine(triple, cpu, features, lanes, registers)


def _cache_bytes(index: int, usual: int) -> int:
    """Where Linux tells. Four times the usual L2 is the promise of 2 MiB of a tiling's scratch."""
    try:
        kib = int(Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        return usual
    return min(max(1024 * kib, usual // 2), 4 * usual)


@functools.cache
def host_machine() -> Machine:
    try:
        import llvmlite.binding as llvm
    except (ImportError, OSError) as error:
        raise BackendError(f"the CPU back end needs llvmlite ({error}); run: pip install llvmlite") from error
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on this system, so the processor's name alone decides
        features = ""
    machine = describe_machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    return replace(machine, l1_bytes=_cache_bytes(0, _USUAL_L1_BYTES), l2_bytes=_cache_bytes(2, _USUAL_L2_BYTES))


def host() -> Target:
    return Target(host_machine(), usable_cores(), team() is not None)
