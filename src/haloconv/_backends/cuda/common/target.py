"""What the planner knows about a GPU. It is plain data, so any GPU's choices can be made and tested anywhere."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from haloconv._core.caches import cached


class Architecture(NamedTuple):
    """Of one SM. Rates are multiply-adds a cycle; those of tensor cores are dense, from 16 bits into float32."""

    shared_kib: int  # the most for one block
    fma_rate: int  # of float32
    mma_rate: float
    wgmma_rate: float = 0


# By compute capability. Shared memory and FMA rates are from the CUDA C++ Programming Guide's tables. Tensor rates are
# the TFLOP/s of NVIDIA's data sheet for the GPU named, over its SMs and boost clock. GeForce GPUs, which most users
# have, add into float32 at half the rate of the workstation GPUs on the same chips.
ARCHITECTURES = {
    75: Architecture(64, 64, 256),  # RTX 2080 Ti, 53.8
    80: Architecture(163, 64, 1024),  # A100, 312
    86: Architecture(99, 128, 256),  # RTX 3090, 71
    89: Architecture(99, 128, 256),  # RTX 4090, 165.2
    # H100, 989 by wgmma. No data sheet has a figure for mma.sync: this is what the `mma` family reaches on an H200.
    90: Architecture(227, 128, 800, 2048),
    100: Architecture(227, 128, 800),  # its own tensor instructions are not used, and mma.sync is taken to be Hopper's
    120: Architecture(99, 128, 256),  # RTX 5090, 209.5
}
OLDEST_CAPABILITY = min(ARCHITECTURES)

# Turing's TU116 and TU117 chips have no tensor cores, which only their names tell. They do run `mma.sync`, slowly, so
# it gets a rate at which it is never chosen unless it is asked for.
_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|MX[45]\d0|\bT(\d00|550|1[02]00|2000)\b|CMP 30HX")
_TOKEN_MMA_RATE = 1e-3


@dataclass(frozen=True)
class Target:
    name: str
    capability: int  # 90 for 9.0
    sms: int
    shared_bytes: int  # the most for one block
    clock_hz: float
    memory_bytes_per_second: float
    l2_bytes: int

    @property
    def arch(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def starts_early(self) -> bool:
        """Whether launches may overlap the one before. That is safe, as every kernel calls wait_for_predecessor()."""
        return self.capability >= 90

    @cached
    def rates(self) -> Architecture:
        """A GPU that is not in the table counts as the nearest one before it."""
        rates = ARCHITECTURES[max(known for known in ARCHITECTURES if known <= self.capability)]
        has_none = self.capability == 75 and _WITHOUT_TENSOR_CORES.search(self.name)
        return rates._replace(mma_rate=_TOKEN_MMA_RATE) if has_none else rates

    def __str__(self) -> str:
        return f"{self.name}, {self.arch}, {self.sms} SMs"


def _card(name: str, capability: int, sms: int, mhz: int, gb_per_second: int, l2_mib: float) -> Target:
    shared_bytes = ARCHITECTURES[capability].shared_kib * 1024
    return Target(name, capability, sms, shared_bytes, mhz * 1e6, gb_per_second * 1e9, int(l2_mib * 2**20))


# One GPU of each architecture, from the data sheets, to plan for without having it.
CARDS = {
    "rtx2080ti": _card("RTX 2080 Ti", 75, 68, 1545, 616, 5.5),
    "a100": _card("A100 SXM", 80, 108, 1410, 2039, 40),
    "rtx3090": _card("RTX 3090", 86, 82, 1695, 936, 6),
    "rtx4090": _card("RTX 4090", 89, 128, 2520, 1008, 72),
    "h100": _card("H100 SXM", 90, 132, 1980, 3352, 50),
    "b200": _card("B200", 100, 148, 1965, 8000, 126),
    "rtx5090": _card("RTX 5090", 120, 170, 2407, 1792, 96),
}
