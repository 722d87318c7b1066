"""The times of a suite's layers through the ggml adapter, beside Python's. docs/c.md builds the program and the bundle.

python benchmarks/c_calls.py ./ggml_layers kernels/haloconv.bundle SUITE f16|f32
"""

import re
import subprocess
import sys
import time
from itertools import pairwise
from statistics import median

import torch

from haloconv._bench import case_files
from haloconv._bench.cases import GGML_MODES, Case
from haloconv._bench.machine import open_machine
from haloconv._bench.workload import Workload

ROUNDS = 5  # in turns, as one sample of a short layer can be 5% out
REST_SECONDS = 0.25  # as the program rests the GPU


def line_of(case: Case, type_kernel: str) -> str:
    """As examples/c/ggml_layer.h reads it."""
    sizes = case.w, case.h, case.c, case.n, case.s, case.r, case.c, case.k
    settings = (value for pair in (case.stride, case.padding, case.dilation) for value in pair[::-1])
    return f"CONV_2D {type_kernel} {'cwhn' if case.cwhn else 'whcn'} 0 {' '.join(map(str, (*sizes, *settings)))}\n"


def in_c(program: subprocess.Popen[str], line: str) -> tuple[float, int, float]:
    """The device's microseconds, the calls in a graph, and the host's microseconds."""
    print(line, end="", file=program.stdin, flush=True)
    report = program.stdout.readline()
    if not (found := re.search(r": ok, error \S+, device (\S+) us in graphs of (\d+), host (\S+) us", report)):
        sys.exit(report or "the program stopped")
    return float(found[1]), int(found[2]), float(found[3])


def in_python(workload: Workload, calls: int) -> float:
    """As the program's `device_us`. A time depends on the graph's length, and on how long the GPU has been busy."""
    call = workload.call()
    graph, ends = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    call()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    time.sleep(REST_SECONDS)
    for end in ends:
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return median(1e3 * start.elapsed_time(end) / calls for start, end in pairwise(ends))


def main(path: str, bundle: str, suite: str, type_kernel: str) -> None:
    cases, machine = case_files.suite(suite), open_machine("cuda")
    with subprocess.Popen([path, bundle], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        for case in cases:
            workload, samples = Workload.random(case, GGML_MODES[type_kernel], machine), []
            for _ in range(ROUNDS):
                device_us, calls, host_us = in_c(program, line_of(case, type_kernel))
                samples.append((device_us, in_python(workload, calls), host_us))
            device_us, python_us, host_us = map(median, zip(*samples, strict=True))
            print(
                f"{case.label}: {device_us} us, {device_us / python_us:.3f} of Python's; "
                f"host {host_us} us, and {max(host for *_, host in samples)} in the slowest round"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
