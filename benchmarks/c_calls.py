"""The times of a suite's layers through the ggml adapter, beside Python's. docs/c.md builds the program and the bundle.

python benchmarks/c_calls.py ./ggml_layers kernels/haloconv.bundle SUITE f16|f32
"""

import re
import subprocess
import sys

from haloconv._bench import case_files
from haloconv._bench.cases import GGML_MODES, Case
from haloconv._bench.machine import open_machine
from haloconv._bench.timing import time_layers
from haloconv._bench.workload import Workload


def line_of(case: Case, type_kernel: str) -> str:
    """As examples/c/ggml_layer.h reads it."""
    sizes = case.w, case.h, case.c, case.n, case.s, case.r, case.c, case.k
    settings = (value for pair in (case.stride, case.padding, case.dilation) for value in pair[::-1])
    return f"CONV_2D {type_kernel} {'cwhn' if case.cwhn else 'whcn'} 0 {' '.join(map(str, (*sizes, *settings)))}\n"


def main(program: str, bundle: str, suite: str, type_kernel: str) -> None:
    cases, machine = case_files.suite(suite), open_machine("cuda")
    layers = "".join(line_of(case, type_kernel) for case in cases)
    report = subprocess.run([program, bundle], input=layers, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = re.findall(r": ok, error \S+, device (\S+) us, host (\S+) us", report)
    for case, (device_us, host_us) in zip(cases, rows, strict=True):
        call = Workload.random(case, GGML_MODES[type_kernel], machine).call()
        # In graphs of equal length: a very short layer takes longer, the more calls follow one another.
        timings = time_layers({"haloconv": call}, machine, expected_seconds=float(device_us) / 1e6)
        python_us = timings["haloconv"].seconds * 1e6
        print(f"{case.label}: {device_us} us, {float(device_us) / python_us:.3f} of Python's; host {host_us} us")


if __name__ == "__main__":
    main(*sys.argv[1:])
