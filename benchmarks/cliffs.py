"""Hunts for layers that are slow beside cuDNN: it draws plausible ones, times them, and prints the worst.

python benchmarks/cliffs.py --seed 1 --count 300
"""

import argparse
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from itertools import islice

from haloconv._bench import runner
from haloconv._bench.cases import MODES, OPERATIONS, Case
from haloconv._bench.jobs import Job, job_title
from haloconv._bench.machine import open_machine
from haloconv._bench.results import Result
from haloconv._bench.roofline import measure_roofline
from haloconv._bench.workload import compile_plans
from haloconv._core.errors import ArgumentError

DRAWN_MODES = [MODES[name] for name in ("tf32", "bf16", "bf16-nhwc")]
CHANNELS = (3, 16, 24, 32, 48, 64, 64, 96, 128, 128, 160, 192, 256, 256, 320, 384, 512, 768, 1024)
TAPS = {1: (1, 3, 3, 4, 5, 7, 7, 11, 16, 31), 2: (1, 1, 2, 3, 3, 3, 3, 4, 5, 7, 13), 3: (1, 2, 3, 3, 3, 5)}
SIDES = {1: (100, 100_000), 2: (7, 512), 3: (8, 128)}
DILATIONS = (2, 3, 4, 6, 12, 18)
# Below the least of these a launch takes the time, and above the most the hunt would take too long.
LEAST_ELEMENTS, MOST_ELEMENTS, MOST_FLOPS = 2**17, 2**26, 2e11
SHOWN = 15


def _layer(draw: random.Random) -> Case:
    rank, op = draw.choice((1, 2, 2, 2, 3)), draw.choices(OPERATIONS, (4, 1, 2, 2))[0]
    taps = draw.choice(TAPS[rank])
    stride = min(taps + 1, draw.choice((2, 2, 4) if op == "transposed" else (1, 1, 1, 2)))
    dilation = draw.choice(DILATIONS) if stride == 1 and 1 < taps < 12 and draw.random() < 0.2 else 1
    c, k = draw.choice(CHANNELS), draw.choice(CHANNELS)
    groups = draw.choice((1, 1, 1, 1, 1, c, c, 2, 8, 32))
    k = c if groups > 8 else k
    least, most = SIDES[rank]
    side = round(math.exp(draw.uniform(math.log(least), math.log(most))))
    h, d = side if rank > 1 else None, max(side // draw.choice((1, 2, 4)), 4) if rank > 2 else None
    r, t = h and taps, d and taps
    per_axis = [(value,) * rank for value in (stride, dilation * (taps - 1) // 2, dilation)]
    return Case(draw.choice((1, 1, 2, 4, 8, 16, 32, 64)), c, h, side, k, r, taps, *per_axis, groups, d=d, t=t, op=op)


def drawn(seed: int) -> Iterator[Job]:
    draw = random.Random(seed)
    while True:
        try:
            case = _layer(draw)
        except ArgumentError:  # groups that do not divide the channels, say
            continue
        elements = max(math.prod(shape) for shape in case.shapes)
        is_within_image = all(axis.window <= axis.size for axis in case.axes)
        if is_within_image and LEAST_ELEMENTS <= elements <= MOST_ELEMENTS and case.flops <= MOST_FLOPS:
            yield case, draw.choice(DRAWN_MODES)


def report(results: Sequence[Result]) -> None:
    ranked = sorted(((result.speedup, result) for result in results if result.speedup), key=lambda pair: pair[0])
    for speedup, result in ranked[:SHOWN]:
        title = job_title(result.case, result.mode)
        print(f"{speedup:5.2f} {result.ours.seconds * 1e6:9.1f} us  {result.kernel:7} {title}")
    speedups = [speedup for speedup, _ in ranked]
    print(f"{len(speedups)} layers: geometric mean {statistics.geometric_mean(speedups):.2f}")
    print("Deciles:", ", ".join(f"{each:.2f}" for each in statistics.quantiles(speedups, n=10)))
    for bound in 0.5, 0.9:
        print(f"Under {bound}: {sum(each < bound for each in speedups) / len(speedups):.1%}")
    if failures := [failure for result in results for failure in result.failures()]:
        raise SystemExit("\n".join(failures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=300)
    arguments = parser.parse_args()
    machine, jobs = open_machine("cuda"), list(islice(drawn(arguments.seed), arguments.count))
    list(compile_plans(list(runner.plans(jobs, machine))))
    roofline = measure_roofline(DRAWN_MODES, machine)
    report([runner.measure(case, mode, machine, ["cudnn"], roofline) for case, mode in jobs])


if __name__ == "__main__":
    main()
