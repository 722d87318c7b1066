"""A filter's gradient whose pieces overlap: stages go back one piece late, and each array may have an asking warp."""

import pytest
from cases import LAST, Case
from runners import Emulator, Gpu, cheapest_of_each, hopper

from haloconv._backends.cuda.runtime import compiler

LAYER = {"operation": "filter_gradient", "batch": 2, "mode": "bf16"}
POINTWISE = LAYER | {"channels": 200, "filters": 136, "taps": (1, 1)}
CASES = {
    "channels_last": Case(**POINTWISE, sizes=(17, 27), input=LAST, output=LAST, weight=LAST),
    "channels_first": Case(**POINTWISE, sizes=(16, 28)),
    "3x3": Case(**LAYER, channels=24, filters=72, sizes=(30, 22), padding=1, input=LAST, output=LAST, weight=LAST),
    "by_threads": Case(**LAYER, channels=22, filters=18, sizes=(29, 21), padding=1, input=LAST, output=LAST),
}


def overlapping(runner, name):
    """One of each tile and number of asking warps, whose one part goes round the ring."""
    choices = runner.choices(CASES[name], "wgmma")
    lapping = [c for c in choices if c.spec.stages.overlap and c.parts.count == 1 and c.pieces > c.spec.config.stages]
    return cheapest_of_each(lapping, lambda choice: (*choice.spec.config[2:5], choice.spec.stages.asking_warps))


def test_the_cases_have_each_way_to_ask_and_lone_warpgroups():
    stages = [choice.spec.stages for name in CASES for choice in overlapping(Emulator(sms=3), name)]
    assert {each.asking_warps for each in stages} == {0, 1, 2}
    assert {(1, 1, 2), (1, 1, 4), (3, 1, 2)} <= {each.config[2:5] for each in stages}


@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name):
    runner = Emulator(sms=3)
    for choice in cheapest_of_each(overlapping(runner, name), lambda choice: choice.spec.stages.warpgroups > 1):
        runner.check(CASES[name], choice, ["integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name):
    runner = hopper(Gpu())
    for choice in overlapping(runner, name):
        runner.check(CASES[name], choice)


@pytest.mark.parametrize("name", CASES)
def test_no_product_waits_for_the_one_before(name):
    _, report = compiler.compile_stub(overlapping(Emulator(sms=3), name)[0].launch.stub, "sm_90a")
    assert "registers" in report
    assert "serialized" not in report
