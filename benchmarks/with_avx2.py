"""The `haloconv` command, with haloconv and PyTorch both held to AVX2 on a processor that has AVX-512.

python benchmarks/with_avx2.py bench benchmarks/winograd.csv --device cpu --against onednn
"""

import os
from dataclasses import replace

from haloconv import _cli
from haloconv._backends.cpu import machine


def hold_to_avx2() -> None:
    """Before PyTorch is imported."""
    os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", ATEN_CPU_CAPABILITY="avx2", MKL_ENABLE_INSTRUCTIONS="AVX2")
    host = machine.host_machine()
    features = host.features.replace("+avx512", "-avx512").replace("+avx10", "-avx10")
    held = machine.describe_machine(host.triple, host.cpu, features)
    machine.host_machine = lambda: replace(held, l1_bytes=host.l1_bytes, l2_bytes=host.l2_bytes)


if __name__ == "__main__":
    hold_to_avx2()
    _cli.main()
