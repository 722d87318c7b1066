"""Filters' gradients whose batch goes a few samples at a time."""

from dataclasses import replace

import pytest
from cases import Case, Layout
from runners import Emulator, Gpu

from haloconv._backends import MOST_WORKSPACE
from haloconv._backends.cuda.gradient import slices
from haloconv._planning import planner

PLANES = Case(batch=11, channels=24, filters=16, sizes=(13, 13), padding=1, mode="bf16", operation="filter_gradient")
CASES = {
    "16_bits": PLANES,
    "pointwise": replace(PLANES, taps=(1, 1), padding=0, batch=14, mode="fp16"),
    "tf32": replace(PLANES, mode="tf32", batch=7),
    "tf32_one_copy": replace(PLANES, mode="tf32", sizes=(14, 16), padding=0, batch=13, groups=2, channels=8),
    "tf32_1d_backwards": replace(PLANES, mode="tf32", sizes=(301,), taps=(3,), input=Layout(flipped=(0,)), batch=5),
}


def sliced(monkeypatch, runner, case, kernel):
    monkeypatch.setattr(slices, "MOST_WORKSPACE", 150_000)
    found = {choice.count: choice for choice in runner.choices(case, kernel)[::-1] if "slices" in choice.settings}
    assert max(found) > 2
    return found.values()


@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(monkeypatch, name):
    runner = Emulator(sms=4)
    for choice in sliced(monkeypatch, runner, CASES[name], "mma" if name == "pointwise" else "wgmma"):
        runner.check(CASES[name], choice, ["integers"])


def test_the_estimate_leaves_the_price_of_workspace_to_the_whole(monkeypatch):
    for choice in sliced(monkeypatch, Emulator(sms=4), PLANES, "wgmma"):
        bare = (choice.count - 1) * choice.usual.estimate() + choice.last.estimate()
        assert choice.estimate() == bare < choice.seconds


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(monkeypatch, name):
    runner = Gpu(sms=4)
    if reason := runner.why_not(CASES[name], "wgmma"):
        pytest.skip(reason)
    for choice in sliced(monkeypatch, runner, CASES[name], "wgmma"):
        runner.check(CASES[name], choice)


@pytest.mark.parametrize("mode", ["bf16", "tf32"])
@pytest.mark.parametrize("batch", [257, 1000])
def test_a_large_batch_keeps_to_the_workspace(mode, batch):
    runner, case = Emulator(), replace(PLANES, mode=mode, batch=batch, channels=512, filters=512, sizes=(7, 7))
    choice = planner.choose(runner.backend, case.problem, runner.target)
    assert choice.settings["slices"] > 1
    assert choice.workspace_bytes <= MOST_WORKSPACE
