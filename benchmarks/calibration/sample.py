"""Adds to a file of timings what is worth measuring, and measures it. Only measuring needs the GPU and PyTorch.

    python benchmarks/calibration/sample.py list GPU CASES --mode MODES [--fused] [--kernel FAMILY]
    python benchmarks/calibration/sample.py measure GPU

It lists what the cost models would choose and their runners-up, so a round after a fit corrects what that got wrong.
"""

import argparse
import functools
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import timings
from timings import Record

from haloconv._backends import cuda
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.gradient.product import ProductChoice
from haloconv._backends.cuda.gradient.slices import Sliced
from haloconv._bench import case_files
from haloconv._bench.cases import Case
from haloconv._core.layers import layer_of
from haloconv._planning import planner
from haloconv._planning.shortlist import pool_of, probes_of, shortlist

SLACK = 1.5  # no model is wrong by more
LISTED, POOLED, SEARCHED = 3, 3, 1  # the best so many of the layer's short list, of its pool, and of a wide search
OTHER_SIZES = 2  # at which a layer's short list is timed too, which takes no further compile
LONGEST_SECONDS = 1e-3  # of one of those
UNFITTED = ProductChoice | Sliced  # their estimates are those of other choices
ORIGIN_BYTES = 2**28  # of an array in its buffer, as a transposed convolution's parts reach back


def _bound(specs: Sequence[Any], problem: Any) -> list[Any]:
    choices = sorted(filter(None, (spec.bind(problem) for spec in specs)), key=lambda choice: choice.seconds)
    return [choice for choice in choices if choice.seconds < SLACK * choices[0].seconds]


def worth_timing(
    case: Case, mode: str, fused: bool, target: Target, kernel: str | None
) -> Iterator[tuple[Case, list[Any]]]:
    given, generator = timings.problem_of(case, mode, fused), random.Random(f"{case.label} {mode}")
    problem = cuda.restated(given, target)
    layer, families = layer_of(problem), planner.families_of(cuda, given, problem, target, kernel)
    listed = shortlist(cuda, layer, target, families)[0]
    pooled = _bound(
        pool_of(cuda, (cuda.restated(each, target) for each, _ in probes_of(layer)), target, families), problem
    )
    searched = planner.ranked(cuda, given, target, kernel)[:SEARCHED]
    yield case, _bound(listed, problem)[:LISTED] + pooled[:POOLED] + [generator.choice(pooled)] + searched
    probes, weights = zip(*probes_of(layer_of(given)), strict=True)
    for probe in generator.choices(probes[:-1], weights[:-1], k=OTHER_SIZES):
        sizes = dict(zip("dhw"[-case.rank :], probe.input.shape[2:], strict=True))
        other = replace(case, n=probe.batch, **sizes)
        resized = cuda.restated(timings.problem_of(other, mode, fused), target)
        choices = _bound(listed, resized) if layer_of(resized) == layer else []
        if choices and choices[0].seconds < LONGEST_SECONDS:
            yield other, choices[:LISTED]


def add(gpu: str, cases: Sequence[str], modes: Sequence[str], fused: bool, kernel: str | None) -> None:
    target, records = timings.read(gpu)
    by_problem = {timings.problem_of(*record[:3]): record for record in records}
    for case in case_files.load(cases, print):
        for mode in modes:
            for sized, choices in worth_timing(case, mode, fused, target, kernel):
                record = by_problem.setdefault(timings.problem_of(sized, mode, fused), Record(sized, mode, fused, []))
                known = {timings.key_of(choice) for choice, _ in record.timings}
                new = {timings.key_of(choice): choice for choice in choices if not isinstance(choice, UNFITTED)}
                record.timings.extend((choice, None) for key, choice in new.items() if key not in known)
    timings.write(gpu, target, by_problem.values())


def measure(gpu: str) -> None:
    import torch

    (target, records), present = timings.read(gpu), cuda.target(0)
    if (target.capability, target.sms, target.l2_bytes) != (present.capability, present.sms, present.l2_bytes):
        raise SystemExit(f"{timings.FILES[gpu]} has timings of {target}, which do not mix with those of {present}")
    due = [(record, [i for i, (_, time) in enumerate(record.timings) if time is None]) for record in records]
    cuda.load((launch for record, rows in due for i in rows for launch in record.timings[i][0].launches), 0)

    @functools.cache
    def memory(name: str, dtype: str) -> Any:
        return torch.randn(2**30, dtype=getattr(torch, dtype), device="cuda").mul_(0.05 if name == "weight" else 1)

    def run(choice: Any, program: Any, addresses: dict[str, int], stream: int) -> None:
        if choice.packing:
            program.pack_and_run(dict(addresses), addresses["packed"], stream)
        else:
            program.run(addresses, stream)

    try:
        for record, rows in (pair for pair in due if pair[1]):
            arrays = {name: array.dtype for name, array in timings.problem_of(*record[:3]).arrays.items()}
            arrays |= dict.fromkeys(("packed", "workspace", "moments"), "float16")
            addresses = {name: memory(name, dtype).data_ptr() + ORIGIN_BYTES for name, dtype in arrays.items()}
            choices = [record.timings[i][0] for i in rows]
            runs = [functools.partial(run, choice, cuda.build(choice, 0), addresses) for choice in choices]
            for i, choice, seconds in zip(rows, choices, cuda.measure(runs, choices[0].seconds, 0, 0), strict=True):
                record.timings[i] = choice, seconds * 1e6
    finally:
        timings.write(gpu, target, records)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("list", "measure"))
    parser.add_argument("gpu", choices=timings.FILES)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--mode", default="fp16,nhwc")
    parser.add_argument("--fused", action="store_true")
    parser.add_argument("--kernel", help="keep to one family")
    arguments = parser.parse_args()
    if arguments.step == "list":
        add(arguments.gpu, arguments.cases, arguments.mode.split(","), arguments.fused, arguments.kernel)
    else:
        measure(arguments.gpu)
