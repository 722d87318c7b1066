"""The halo kernel on a channels-last copy of a small input, which has been through the prologue."""

from dataclasses import replace

import pytest
from cases import FIRST, LAST, Case, Layout
from runners import Emulator, Gpu

from haloconv._backends import MOST_WORKSPACE
from haloconv._planning import planner

PLANES = Case(batch=3, channels=40, filters=40, sizes=(7, 7), padding=1, mode="fp16")
NORMED = replace(PLANES, input=LAST, scale=FIRST, shift=FIRST, input_activation="silu", channels=88)
CASES = {
    "planes": PLANES,
    "tf32_strided_groups": replace(PLANES, mode="tf32", channels=19, groups=2, sizes=(9, 13), stride=2),
    "normed": replace(NORMED, bias=FIRST, residual=LAST),
    "normed_planes": replace(NORMED, input=FIRST, mode="bf16", padding_mode="reflect", channels=21),
    "normed_misaligned": replace(NORMED, input=replace(LAST, offset=2), upsample=2),
    "normed_pointwise": replace(NORMED, taps=(1, 1), padding=0, filters=256),
    "1d": replace(PLANES, sizes=(37,), taps=(7,), dilation=2),
    "3d_with_gaps": replace(PLANES, sizes=(3, 5, 7), taps=(2, 3, 3), input=Layout(flipped=(3,))),
}


def copying(runner, case, kernel):
    """The cheapest with stream-K, and without."""
    found = {choice.settings["stream_k"]: choice for choice in runner.choices(case, kernel)[::-1] if choice.copies}
    assert found
    return found.values()


@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name):
    card, kernel = ("rtx3090", "mma") if name in ("normed_planes", "1d") else ("h100", "wgmma")
    runner = Emulator(card, sms=5)
    for choice in copying(runner, CASES[name], kernel):
        runner.check(CASES[name], choice, ["floats"])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, kernel):
    runner = Gpu()
    if reason := runner.why_not(CASES[name], kernel):
        pytest.skip(reason)
    for choice in copying(runner, CASES[name], kernel):
        runner.check(CASES[name], choice)


@pytest.mark.parametrize("changes", [{"batch_invariant": True}, {"mode": "fp16_fp8"}, {"mode": "mixed"}])
def test_others_are_read_in_place(changes):
    assert not any(choice.copies for choice in Emulator().choices(replace(NORMED, **changes), "wgmma"))


@pytest.mark.parametrize("batch", [2, 64, 255, 257, 4096])
def test_the_workspace_keeps_its_limit(batch):
    runner, case = Emulator(), replace(NORMED, batch=batch, channels=512, filters=512, sizes=(8, 8))
    choice = planner.choose(runner.backend, case.problem, runner.target)
    assert choice.workspace_bytes <= MOST_WORKSPACE
    assert choice.spec in {each.spec for each in runner.listed(case, "wgmma")}
