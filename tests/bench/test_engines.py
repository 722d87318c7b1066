"""ONNX Runtime and ncnn as peers."""

import importlib.util

import pytest

from haloconv._bench import engines, peers, verify
from haloconv._bench.cases import MODES, Case
from haloconv._bench.machine import Machine, open_machine
from haloconv._bench.workload import Workload

TORCH = open_machine("cpu")
BOTH = ["ONNX Runtime", "ncnn"]


@pytest.mark.parametrize("machine", [TORCH, Machine(TORCH.device, None)], ids=["torch", "numpy"])
@pytest.mark.parametrize(
    ("case", "mode", "names"),
    [
        (Case(1, 16, 12, 12, 16, 3, 3, padding=(1, 1)), "fp32", BOTH),
        (Case(1, 6, 9, 11, 4, 3, 2, (2, 1), (0, 1), (1, 3), groups=2), "tf32", BOTH),
        (Case(2, 4, 5, 6, 3, 3, 3, d=4, t=2), "fp32", BOTH[:1]),
        (Case(1, 4, 5, 6, 3, 3, 3), "nhwc32", []),
        (Case(1, 4, 5, 6, 3, 3, 3, op="transposed"), "fp32", []),
    ],
)
def test_they_compute_the_layers_that_they_take(machine, case, mode, names):
    workload = Workload.random(case, MODES[mode], machine)
    calls, notes = peers.peers(workload, ["onnxruntime", "ncnn"])
    assert list(calls) == names and bool(notes) == (not names)
    assert verify.check_all(workload, {name: call() for name, call in calls.items()}, calls) == dict.fromkeys(names)


def test_one_that_is_not_installed_is_not_offered(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "onnx")
    assert list(engines.installed()) == ["ncnn"]
