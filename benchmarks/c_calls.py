"""The times of a suite's layers through the ggml adapter, beside Python's. docs/c.md builds the program and the bundle.

python benchmarks/c_calls.py ./ggml_layers kernels/haloconv.bundle SUITE f16|f32
"""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import torch

from haloconv._bench import case_files
from haloconv._bench.cases import GGML_MODES, Case
from haloconv._bench.machine import open_machine
from haloconv._bench.workload import Workload

ROUNDS = 3  # in turns, as one sample of a layer of 2 us can be 4% out
REST_SECONDS = 0.5  # before each turn, as a rested GPU is up to a tenth faster


def line_of(case: Case, type_kernel: str) -> str:
    """As examples/c/ggml_layer.h reads it."""
    sizes = case.w, case.h, case.c, case.n, case.s, case.r, case.c, case.k
    settings = (value for pair in (case.stride, case.padding, case.dilation) for value in pair[::-1])
    return f"CONV_2D {type_kernel} {'cwhn' if case.cwhn else 'whcn'} 0 {' '.join(map(str, (*sizes, *settings)))}\n"


def in_c(program: subprocess.Popen[str], line: str) -> tuple[float, float]:
    """Microseconds of the device and of the host."""
    time.sleep(REST_SECONDS)
    print(line, end="", file=program.stdin, flush=True)
    report = program.stdout.readline()
    if not (times := re.search(r": ok, error \S+, device (\S+) us, host (\S+) us", report)):
        sys.exit(report or "the program stopped")
    return float(times[1]), float(times[2])


def replayed_us(call: Callable[[], object], calls: int) -> float:
    """As the program's `device_us`."""
    graph, ends = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    graph.capture_begin()  # torch.cuda.graph would collect garbage first, and so rest the GPU
    for _ in range(calls):
        call()
    graph.capture_end()
    for end in ends:
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return median(1e3 * start.elapsed_time(end) / calls for start, end in pairwise(ends))


def in_python(workload: Workload) -> float:
    """By the program's own steps. A time depends on the graph's length, and on how long the GPU has been busy."""
    call = workload.call()
    with torch.cuda.stream(torch.cuda.Stream()):
        call()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        time.sleep(REST_SECONDS)
        return replayed_us(call, min(max(int(1500 / replayed_us(call, 1)), 1), 100))


def main(path: str, bundle: str, suite: str, type_kernel: str) -> None:
    cases, machine = case_files.suite(suite), open_machine("cuda")
    with subprocess.Popen([path, bundle], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        for case in cases:
            workload, samples = Workload.random(case, GGML_MODES[type_kernel], machine), []
            for _ in range(ROUNDS):
                device_us, host_us = in_c(program, line_of(case, type_kernel))
                samples.append((device_us, in_python(workload), host_us))
            device_us, python_us, host_us = map(median, zip(*samples, strict=True))
            print(
                f"{case.label}: {device_us} us, {device_us / python_us:.3f} of Python's; "
                f"host {host_us} us, and {max(host for *_, host in samples)} in the slowest round"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
