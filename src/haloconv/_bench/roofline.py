"""The ceilings of a machine as this run finds them: the speed of its arithmetic, and of a large copy."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from haloconv._backends import cpu
from haloconv._bench import peers
from haloconv._bench.cases import MODES, Case, Mode
from haloconv._bench.machine import Machine
from haloconv._bench.timing import time_layers

MATRIX_SIZE = 8192  # large enough to reach the peak, and still a matter of milliseconds
COPY_BYTES = {"cuda": 2**29, "cpu": 2**27}  # several times the last cache


@dataclass(frozen=True)
class Roofline:
    flops_per_second: dict[str, float]  # by the name of the mode in which the product ran
    bytes_per_second: float  # read and written

    def floor_seconds(self, case: Case, mode: Mode, machine: Machine) -> float:
        arithmetic = case.flops / self.flops_per_second[_product_mode(mode, machine).name]
        return max(arithmetic, case.problem(mode).least_bytes / self.bytes_per_second)


def _product_mode(mode: Mode, machine: Machine) -> Mode:
    """The arithmetic that a mode may use. A CPU widens everything to float32."""
    if not machine.is_cuda:
        return MODES["fp32"]
    if mode.precision == "fp8" and machine.torch.cuda.get_device_capability(machine.device.ordinal) >= (8, 9):
        return mode
    return MODES[{"float16": "fp16", "bfloat16": "bf16", "float32": mode.precision}[mode.weight_dtype]]


def measure_roofline(modes: Iterable[Mode], machine: Machine) -> Roofline:
    products = dict.fromkeys(_product_mode(mode, machine) for mode in modes)
    return Roofline({mode.name: _product_speed(mode, machine) for mode in products}, _copy_speed(machine))


def _product_speed(mode: Mode, machine: Machine) -> float:
    """On a GPU, a large matrix product's. A CPU's libraries may be far from its peak."""
    if not machine.is_cuda:
        return cpu.peak_flops_per_second()
    size = MATRIX_SIZE
    a, b = (machine.normal(size * size, mode.dtype, seed=seed).reshape(size, size) for seed in (1, 2))
    product = functools.partial(operator.matmul, a, b.T)  # TF32 is fastest with b transposed
    if mode.precision == "fp8":
        torch, one = machine.torch, a.new_ones(()).float()
        pair = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T
        product = functools.partial(torch._scaled_mm, *pair, one, one, out_dtype=a.dtype, use_fast_accum=True)
    with peers.settings(mode, machine):
        timings = time_layers({"product": product}, machine, rounds=5)
    return 2 * size**3 / timings["product"].seconds


def _copy_speed(machine: Machine) -> float:
    nbytes = COPY_BYTES[machine.device.kind]
    source = machine.normal(nbytes // 4, "float32")

    def copy() -> Any:
        return -source  # a kernel: in a graph, a plain copy may go to the GPU's slower copy engine

    return 2 * nbytes / time_layers({"copy": copy}, machine, rounds=5)["copy"].seconds
