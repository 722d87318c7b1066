"""Compares results with float64, element by element, on the device that holds them and a slab at a time."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from haloconv import _reference
from haloconv._bench.cases import Case, Mode
from haloconv._bench.peers import overridden
from haloconv._bench.workload import Workload

# The most elements in a slab's patch matrix or result: 512 MiB of float64 on a card, and 32 MiB on the host.
SLAB_ELEMENTS = {"cuda": 2**26, "cpu": 2**22}


def check(workload: Workload, output: Any) -> str | None:
    """Describes the first wrong element, by its N K P Q index; None if there is none."""
    return check_all(workload, {"": output})[""]


def check_all(workload: Workload, outputs: Mapping[str, Any], peers: Collection[str] = ()) -> dict[str, str | None]:
    """As `check`, for several results of one workload. Those named in `peers` get a looser bound."""
    case, machine = workload.case, workload.machine
    problem, shape = case.problem(workload.mode), (case.n, case.k, case.p, case.q)
    verdicts: dict[str, str | None] = {
        name: None if tuple(output.shape) == shape else f"the result has shape {tuple(output.shape)}, not {shape}"
        for name, output in outputs.items()
    }
    faults: dict[str, list[tuple[tuple[int, ...], int, str]]] = {name: [] for name in outputs if not verdicts[name]}
    weight = machine.float64(workload.weight)
    weight_squared = weight**2
    for samples, rows in _slabs(case, SLAB_ELEMENTS[machine.device.kind]):
        input = _padded_input(workload, samples, rows)
        expected = _convolve(workload, input, weight)
        magnitude = _convolve(workload, input**2, weight_squared) ** 0.5 + abs(expected)
        strict = _reference.tolerance(problem, expected, magnitude)
        loose = _peer_error(workload.mode) * (1 + magnitude) if peers else None
        for name, found in faults.items():
            actual = machine.float64(outputs[name][samples, :, rows])
            allowed: Any = loose if name in peers else strict
            wrong = ~(abs(actual - expected) <= allowed)  # so that a NaN is wrong
            if wrong.any():
                n, k, p, q = at = tuple(map(int, np.unravel_index(int((wrong * 1).argmax()), tuple(wrong.shape))))
                text = f"is {float(actual[at]):.9g}, expected {float(expected[at]):.9g} within {float(allowed[at]):.3g}"
                found.append(((samples.start + n, k, rows.start + p, q), int(wrong.sum()), text))
    for name, found in faults.items():
        if found:
            (first, _, text), total = min(found), sum(count for _, count, _ in found)
            verdicts[name] = f"element {first} {text}; {total} of {case.outputs} are wrong"
    return verdicts


def _peer_error(mode: Mode) -> float:
    """Peers may use Winograd's transforms or FFTs, or add in 16 bits. This bound only shows that they did the job."""
    if mode.weight_dtype == "bfloat16":
        return 1e-1
    return 1e-3 if mode.is_float32 else 2e-2


def _slabs(case: Case, most_elements: int) -> Iterator[tuple[slice, slice]]:
    """Samples and output rows: whole samples where they fit, and otherwise a band of one."""
    row_elements = max(case.q * max(case.c * case.r * case.s, case.k), case.c * case.stride[0] * case.w)
    rows = max(1, most_elements // row_elements)
    samples = max(1, rows // case.p)
    for sample in range(0, case.n, samples):
        for row in range(0, case.p, rows):
            yield slice(sample, min(sample + samples, case.n)), slice(row, min(row + rows, case.p))


def _padded_input(workload: Workload, samples: slice, rows: slice) -> Any:
    """The float64 input that these outputs read, with its padding written out."""
    case, (vertical, horizontal) = workload.case, workload.case.axes
    top = rows.start * vertical.stride - vertical.pad_before
    bottom = (rows.stop - 1) * vertical.stride - vertical.pad_before + vertical.window
    shape = (samples.stop - samples.start, case.c, bottom - top, horizontal.padded_size)
    padded = workload.machine.zeros(shape, "float64")
    first, last, left = max(top, 0), min(bottom, case.h), horizontal.pad_before
    if first < last:
        padded[:, :, first - top : last - top, left : left + case.w] = workload.input[samples, :, first:last]
    return padded


def _convolve(workload: Workload, padded: Any, weight: Any) -> Any:
    case, torch = workload.case, workload.machine.torch
    if not torch:
        sized = zip(case.axes, padded.shape[2:], strict=True)
        axes = tuple(replace(axis, size=size, pad_before=0, pad_after=0) for axis, size in sized)
        return _reference.convolve(padded, weight, axes, case.groups)
    with overridden(torch.backends.cudnn, "enabled", False):  # plain sums of products, and no search for an algorithm
        return torch.nn.functional.conv2d(padded, weight, None, case.stride, 0, case.dilation, case.groups)
