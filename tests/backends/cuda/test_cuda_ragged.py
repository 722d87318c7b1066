"""Transposed convolutions whose phases differ in their taps, as one launch."""

from dataclasses import replace

import pytest
from cases import FIRST, LAST, Case
from runners import Emulator, Gpu

from haloconv._backends.cuda.runtime import compiler
from haloconv._planning import planner

UP = Case(2, 40, 72, (6, 9), stride=2, padding=1, output_padding=1, mode="fp16", operation="transposed")
CASES = {
    "3x3": UP,
    "channels_last_fused": replace(UP, mode="bf16", input=LAST, weight=LAST, bias=FIRST, residual="output"),
    "5x5_tf32": replace(UP, mode="tf32", taps=(5, 5), padding=2, output_padding=0, channels=12, filters=24),
    "split_float32": replace(UP, mode="fp32", channels=16, filters=9, residual=FIRST),
    "groups": replace(UP, groups=3, channels=16, filters=16, input=LAST),
    "3d": replace(UP, sizes=(3, 4, 5), taps=(3, 3, 3), channels=80, filters=16),
    "depth_alone": replace(UP, sizes=(3, 4, 8), taps=(3, 1, 1), stride=(2, 1, 1), padding=0, output_padding=0),
    "rows_alone": replace(UP, taps=(3, 4), padding=0, input=LAST, filters=32),
    "one_axis_of_8": replace(UP, sizes=(70,), taps=(19,), stride=8, padding=3, filters=8),
    "beside_a_dilation": replace(UP, dilation=(1, 3), filters=16, channels=16),
}


def ragged(runner, case, kernel):
    choices = [choice for choice in runner.choices(case, kernel) if choice.longest.problem.is_ragged]
    assert choices
    return choices


@pytest.mark.parametrize(("card", "kernel"), [("h100", "wgmma"), ("rtx4090", "mma")])
@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name, card, kernel):
    runner, case = Emulator(card, sms=4), CASES[name]
    runner.check(case, ragged(runner, case, kernel)[0], ["integers", "specials"])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, kernel):
    runner, case = Gpu(sms=4), CASES[name]
    if reason := runner.why_not(case, kernel):
        pytest.skip(reason)
    for choice in ragged(runner, case, kernel)[::5]:
        runner.check(case, choice, ["integers", "floats", "specials"])


def test_it_compiles():
    (choice, *_) = ragged(Emulator(), CASES["3d"], "wgmma")
    assert len(choice.parts) == 1
    for launch in choice.longest.launches:
        assert compiler.compile_stub(launch.stub, "sm_90a")[0].startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("card", "kernel", "changes"),
    [("rtx2080ti", None, {"mode": "bf16"}), ("h100", "fma", {}), ("h100", None, {"batch_invariant": True})],
)
def test_phases_run_apart_without_the_halo_kernel_or_with_a_fixed_order(card, kernel, changes):
    runner = Emulator(card)
    assert len(planner.choose(runner.backend, replace(UP, **changes).problem, runner.target, kernel).parts) == 4
