"""A halo kernel that packs its own filter, beside the same after `plan.pack`: python benchmarks/own_packing.py SUITE...

It needs a GPU. Times are the device's, under a CUDA graph.
"""

import statistics
import sys

from haloconv._bench import case_files
from haloconv._bench.cases import MODES
from haloconv._bench.machine import open_machine
from haloconv._bench.timing import time_layers
from haloconv._bench.workload import Workload


def one_and_two_launches(workload: Workload) -> tuple[float, float] | None:
    """Microseconds, where a call is the one."""
    plan, x, w = workload.plan(), workload.arrays["input"], workload.arrays["weight"]
    if not getattr(plan._call.choice, "packs_itself", False):
        return None
    timings = time_layers({"one": lambda: plan(x, w), "two": lambda: plan(x, plan.pack(w))}, workload.machine)
    return timings["one"].seconds * 1e6, timings["two"].seconds * 1e6


def main(*suites: str) -> None:
    machine, ratios = open_machine("cuda"), []
    for mode in "fp16", "mixed", "tf32", "fp32":
        for case in (case for suite in suites for case in case_files.suite(suite)):
            if times := one_and_two_launches(Workload.random(case, MODES[mode], machine)):
                ratios.append(times[0] / times[1])
                print(f"{case.label}, {mode}: {times[0]:.1f} us, {times[1]:.1f} us in two launches, {ratios[-1]:.3f}")
    mean = statistics.geometric_mean(ratios)
    print(f"{len(ratios)} layers: {min(ratios):.3f} to {max(ratios):.3f}, with a geometric mean of {mean:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
