"""OIHW filters, which Hopper reads where they lie."""

from dataclasses import replace

import pytest
from cases import FIRST, LAST, Case, Layout
from runners import Emulator, Gpu, cheapest_of_each, hopper

from haloconv._backends.cuda.runtime import compiler

OIHW = Case(batch=2, channels=80, filters=136, sizes=(9, 24), padding=1, mode="fp16")
CASES = {
    "oihw": OIHW,
    "tf32": replace(OIHW, mode="tf32", channels=36, filters=40),
    "from_float32_strided": replace(OIHW, mode="mixed", stride=2, channels=24),
    "channels_last_fused": replace(OIHW, mode="bf16", input=LAST, bias=FIRST, residual=LAST, dilation=2),
    "groups": replace(OIHW, channels=48, filters=72, groups=3, sizes=(7, 7)),
    "one_filter": replace(OIHW, channels=16, filters=1),
    "3_taps": replace(OIHW, sizes=(200,), taps=(3,)),
    "5_taps_tf32": replace(OIHW, sizes=(200,), taps=(5,), mode="tf32", channels=20),
    "7_taps": replace(OIHW, taps=(7, 1), channels=40),
    "15_taps": replace(OIHW, taps=(3, 5), channels=32, filters=64),
    "flat_in_depth": replace(OIHW, sizes=(3, 5, 9), taps=(1, 3, 3), channels=32),
}


def each_kind(runner, case):
    """The cheapest for each depth of a stage, number of consumers and way to split."""

    def kind(choice):
        assert choice.packing is None
        config = choice.spec.config
        return config.row_bytes, config.shape.consumers, config.stream_k

    return cheapest_of_each((choice for choice in runner.choices(case, "wgmma") if choice.settings["picks"]), kind)


@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name):
    runner, case = Emulator(sms=3), CASES[name]
    choices = each_kind(runner, case)
    for choice in choices[0], choices[-1]:
        runner.check(case, choice, ["floats" if case.mode == "tf32" else "integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    runner, case = hopper(Gpu(sms=3)), CASES[name]
    for choice in each_kind(runner, case):
        runner.check(case, choice)


@pytest.mark.parametrize("name", ["oihw", "5_taps_tf32", "7_taps"])
def test_its_products_overlap(name):
    _, report = compiler.compile_stub(each_kind(Emulator(), CASES[name])[0].launch.stub, "sm_90a")
    assert "registers" in report
    assert "serialized" not in report


@pytest.mark.parametrize(
    "changes",
    [
        {"channels": 12},
        {"taps": (2, 2)},
        {"taps": (5, 5)},
        {"sizes": (3, 5, 9), "taps": (3, 3, 3)},
        {"mode": "fp32"},
        {"mode": "fp16_fp8"},
        {"weight": Layout(offset=1)},
        {"weight": Layout(flipped=(3,))},
        {"batch_invariant": True},
    ],
)
def test_others_are_packed(changes):
    assert all(choice.packing for choice in Emulator().choices(replace(OIHW, **changes), "wgmma"))
