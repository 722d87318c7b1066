"""Compares results with float64, element by element, on the device that holds them and a slab at a time."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from haloconv._bench import exact
from haloconv._bench.cases import Mode
from haloconv._bench.workload import Workload
from haloconv._core import reference
from haloconv._planning import planner

OURS = "haloconv"  # the contender that runs the workload's own plan


def check(workload: Workload, output: Any) -> str | None:
    """Describes the first wrong element, by its channels-first index; None if there is none."""
    return check_all(workload, {OURS: output})[OURS]


def check_all(workload: Workload, outputs: Mapping[str, Any], peers: Collection[str] = ()) -> dict[str, str | None]:
    """As `check`, for several results of one workload. Those named in `peers` get a looser bound."""
    is_fp8 = workload.mode.precision == "fp8" and planner.rounds_to_fp8(workload.plan()._call.choice)
    rounded = {name: output for name, output in outputs.items() if is_fp8 and name == OURS}
    others = {name: output for name, output in outputs.items() if name not in rounded}
    verdicts = _compare(_in_e4m3(workload), rounded, (), True) if rounded else {}
    return verdicts | (_compare(workload, others, peers, False) if others else {})


def _in_e4m3(workload: Workload) -> Workload:
    """As `reference.to_e4m3` and `reference.filters_in_e4m3`, on the GPU."""
    e4m3, input, weight = workload.machine.torch.float8_e4m3fn, workload.input, workload.weight.double()
    scale = (weight.abs().amax(tuple(range(1, weight.dim())), keepdim=True) / 448).log2().ceil().clamp(-126).exp2()
    weight = (weight / scale).to(e4m3).double() * scale
    return dataclasses.replace(workload, input=input.clamp(-448, 448).to(e4m3).to(input.dtype), weight=weight)


def _compare(
    workload: Workload, outputs: Mapping[str, Any], peers: Collection[str], is_fp8: bool
) -> dict[str, str | None]:
    problem = workload.case.problem(workload.mode)
    shape = problem.output.shape
    verdicts: dict[str, str | None] = {
        name: None if tuple(output.shape) == shape else f"the result has shape {tuple(output.shape)}, not {shape}"
        for name, output in outputs.items()
    }
    faults: dict[str, list[tuple[tuple[int, ...], int, str]]] = {name: [] for name in outputs if not verdicts[name]}
    for place, expected, squares in exact.slabs(workload, problem):
        magnitude = squares**0.5 + abs(expected)
        strict = reference.tolerance(problem, expected, reference.sum_error(problem, magnitude, is_fp8))
        loose = _peer_error(workload.mode) * (1 + magnitude) if peers else None
        for name, found in faults.items():
            actual = workload.machine.float64(outputs[name][place])
            allowed: Any = loose if name in peers else strict
            wrong = ~(abs(actual - expected) <= allowed)  # so that a NaN is wrong
            if wrong.any():
                at = tuple(map(int, np.unravel_index(int((wrong.reshape(-1) * 1).argmax()), tuple(wrong.shape))))
                text = f"is {float(actual[at]):.9g}, expected {float(expected[at]):.9g} within {float(allowed[at]):.3g}"
                index = tuple(i + (part.start or 0) for i, part in zip(at, place, strict=True))
                found.append((index, int(wrong.sum()), text))
    for name, found in faults.items():
        if found:
            (first, _, text), total = min(found), sum(count for _, count, _ in found)
            verdicts[name] = f"element {first} {text}; {total} of {problem.output.size} are wrong"
    return verdicts


def _peer_error(mode: Mode) -> float:
    """Peers may use Winograd's transforms or FFTs, or add in 16 bits. This bound only shows that they did the job."""
    if mode.weight_dtype == "bfloat16":
        return 1e-1
    return 1e-3 if mode.is_float32 else 2e-2
