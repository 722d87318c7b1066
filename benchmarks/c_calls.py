"""The times of a suite's layers through the ggml adapter, beside Python's. docs/c.md builds the program and the bundle.

python benchmarks/c_calls.py ./ggml_layers kernels/haloconv.bundle SUITE f16|f32
"""

import itertools
import re
import statistics
import subprocess
import sys

from haloconv._bench import case_files
from haloconv._bench.cases import GGML_MODES, Case
from haloconv._bench.machine import Machine, open_machine
from haloconv._bench.timing import time_layers
from haloconv._bench.workload import Workload

SHORT_FLOPS, SHORT_REPEATS = 1e8, 9  # one graph of so short a layer may be a quarter faster than the next


def line_of(case: Case, type_kernel: str) -> str:
    """As examples/c/ggml_layer.h reads it."""
    sizes = case.w, case.h, case.c, case.n, case.s, case.r, case.c, case.k
    settings = (value for pair in (case.stride, case.padding, case.dilation) for value in pair[::-1])
    return f"CONV_2D {type_kernel} {'cwhn' if case.cwhn else 'whcn'} 0 {' '.join(map(str, (*sizes, *settings)))}\n"


def python_us(case: Case, type_kernel: str, machine: Machine) -> float:
    call = Workload.random(case, GGML_MODES[type_kernel], machine).call()
    return time_layers({"haloconv": call}, machine)["haloconv"].seconds * 1e6


def main(program: str, bundle: str, suite: str, type_kernel: str) -> None:
    machine, mode = open_machine("cuda"), GGML_MODES[type_kernel]
    repeats = {case: SHORT_REPEATS if case.problem(mode).flops < SHORT_FLOPS else 1 for case in case_files.suite(suite)}
    layers = "".join(line_of(case, type_kernel) * count for case, count in repeats.items())
    report = subprocess.run([program, bundle], input=layers, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = iter(re.findall(r": ok, error \S+, device (\S+) us, host (\S+) us", report))
    for case, count in repeats.items():
        columns = zip(*itertools.islice(rows, count), strict=True)
        device_us, host_us = (statistics.median(map(float, column)) for column in columns)
        ratio = device_us / statistics.median(python_us(case, type_kernel, machine) for _ in range(count))
        print(f"{case.label}: {device_us} us, {ratio:.3f} of Python's; host {host_us} us")


if __name__ == "__main__":
    main(*sys.argv[1:])
