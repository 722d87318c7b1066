"""Times replicate and reflect padding beside zeros, on large layers in bfloat16.

python benchmarks/padding_modes.py [CASES]
"""

import functools
import sys

import haloconv
from haloconv._bench import case_files
from haloconv._bench.cases import MODES, Case
from haloconv._bench.jobs import job_title
from haloconv._bench.machine import open_machine
from haloconv._bench.timing import time_layers
from haloconv._bench.workload import Workload

LAYERS = [
    Case(1, 128, 1024, 768, 128, 3, 3, padding=(1, 1)),
    Case(1, 512, 256, 192, 512, 3, 3, padding=(1, 1)),
    Case(1, 128, 240, 416, 128, 3, 3, padding=(1, 1, 1), d=8, t=3),
]


def main() -> None:
    machine = open_machine()
    for case in case_files.load(sys.argv[1:], print) or LAYERS:
        for mode in MODES["bf16"], MODES["bf16-nhwc"]:
            arrays, convolve = Workload.random(case, mode, machine), getattr(haloconv, f"conv{case.rank}d")
            calls = {
                name: functools.partial(convolve, arrays.input, arrays.weight, None, *case.geometry, padding_mode=name)
                for name in ("zeros", "replicate", "reflect")
            }
            seconds = {name: timing.seconds for name, timing in time_layers(calls, machine).items()}
            zeros = seconds.pop("zeros")
            others = ", ".join(f"{name} {each / zeros:.3f} times that" for name, each in seconds.items())
            print(f"{job_title(case, mode)}: zeros {zeros * 1e6:.0f} us, {others}")


if __name__ == "__main__":
    main()
