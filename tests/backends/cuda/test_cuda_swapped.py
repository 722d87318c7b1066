"""Hopper's tiles in which positions are a wgmma's rows: for filter counts such as 96, and for NCHW in TF32."""

from dataclasses import replace

import pytest
from cases import FIRST, LAST, SHARED, Case, Layout
from runners import Emulator, Gpu, cheapest_of_each, hopper

from haloconv._planning import planner

LAYER = Case(batch=2, channels=40, filters=96, sizes=(11, 40), padding=1, mode="fp16", input=LAST, weight=LAST)
FUSED = replace(LAYER, bias=FIRST, gain=FIRST, residual=LAST, activation="relu")
CASES = {
    "96": FUSED,
    "two_tiles_cut_short": replace(FUSED, filters=312, sizes=(16, 96), mode="bf16", residual="output"),
    "rewritten": replace(FUSED, filters=40, scale=FIRST, shift=SHARED, input_activation="silu"),
    "3d_by_threads": replace(FUSED, filters=3, sizes=(3, 9, 20), taps=(3, 3, 3), channels=64),
    "tf32_groups": replace(FUSED, filters=32, groups=2, mode="tf32", stride=2),
    "nchw": replace(FUSED, input=FIRST, residual=FIRST, sizes=(15, 64)),
    "nchw_1d": replace(FUSED, filters=24, input=FIRST, residual=Layout(offset=1), sizes=(301,), taps=(5,)),
    "nchw_1x1": replace(FUSED, taps=(1, 1), padding=0, input=FIRST, residual=FIRST, sizes=(12, 28), mode="bf16"),
    "nchw_1x1_short_planes": replace(LAYER, taps=(1, 1), padding=0, input=FIRST, batch=5, sizes=(8, 12), filters=24),
    "nchw_1x1_by_threads": replace(LAYER, taps=(1, 1), padding=0, input=FIRST, batch=3, sizes=(14, 14), filters=32),
    "subpixel": replace(LAYER, sizes=(9, 20), upsample=2, bias=FIRST),
}
PLANAR = replace(FUSED, taps=(1, 1), padding=0, mode="tf32", input=FIRST, weight=FIRST, residual=FIRST)
GATHERED = {
    "fused": replace(PLANAR, filters=200, sizes=(7, 28)),
    "short_planes": replace(PLANAR, batch=5, channels=72, filters=64, sizes=(4, 8), residual=None),
    "groups_to_channels_last": replace(PLANAR, channels=8, filters=24, groups=2, output=LAST, residual=LAST),
}


def is_swapped(choice):
    return choice.spec.layout.access.is_swapped(choice.spec.config.shape)


@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name):
    runner, case = Emulator(sms=3), CASES[name]
    runner.check(case, next(filter(is_swapped, runner.choices(case, "wgmma"))), ["floats"])


def test_with_stream_k():
    runner, case = Emulator(sms=5), replace(FUSED, channels=256, filters=32, sizes=(9, 9))
    shared = (choice for choice in runner.choices(case, "wgmma") if choice.grid.shared_tiles)
    runner.check(case, next(filter(is_swapped, shared)), ["integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    runner, case = hopper(Gpu(sms=3)), CASES[name]
    swapped = [*filter(is_swapped, runner.choices(case, "wgmma"))]
    for choice in swapped[0], swapped[len(swapped) // 2], swapped[-1]:
        runner.check(case, choice, ["floats"])


@pytest.mark.parametrize("runner", [Emulator, pytest.param(Gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", GATHERED)
def test_rows_that_lanes_gather(runner, name):
    runner, case = hopper(runner(sms=3)), GATHERED[name]
    gathering = (choice for choice in runner.choices(case, "wgmma") if choice.spec.config.gathers)
    kinds = cheapest_of_each(gathering, lambda each: (each.settings["piece_rows"], each.settings["consumer_pixels"]))
    assert len(kinds) > 1
    for choice in kinds:
        runner.check(case, choice, ["floats"])


@pytest.mark.parametrize("filters", [32, 96, 192])
def test_large_layers_fill_their_tiles(filters):
    runner, case = Emulator(), replace(LAYER, batch=1, channels=192, filters=filters, sizes=(512, 512))
    assert filters % planner.choose(runner.backend, case.problem, runner.target).tile[0] == 0
