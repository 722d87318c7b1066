"""Tiles of a filter's gradient that repeat some taps, as they do not divide them, or have narrow slabs or pieces."""

from dataclasses import replace

import pytest
from cases import LAST, Case
from runners import Emulator, Gpu, hopper

LAYER = {"operation": "filter_gradient", "batch": 2, "channels": 24, "filters": 72}
CASES = {
    "7": ("wgmma", Case(**LAYER, sizes=(70,), taps=(7,), padding=3, mode="bf16", input=LAST, output=LAST)),
    "5x5": ("mma", Case(**LAYER, sizes=(9, 12), taps=(5, 5), padding=2, mode="tf32")),
    "2x5x1": ("wgmma", Case(**LAYER, sizes=(3, 12, 8), taps=(2, 5, 1), mode="fp16")),
}


def ragged(runner, name):
    kernel, case = CASES[name]
    pairs = ((choice.spec.stages, choice) for choice in runner.choices(case, kernel))
    found = {stages.columns: choice for stages, choice in pairs if stages.accesses[0].taps % stages.tile_taps}
    assert found
    return [(case, choice) for choice in found.values()]


@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name):
    runner = Emulator(sms=3)
    runner.check(*ragged(runner, name)[0], ["integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name):
    runner = Gpu()
    if reason := runner.why_not(*CASES[name][::-1]):
        pytest.skip(reason)
    for case, choice in ragged(runner, name):
        runner.check(case, choice)


NARROW = {
    "3x3": Case(**LAYER | {"channels": 40}, sizes=(9, 12), padding=1, mode="bf16", input=LAST, weight=LAST),
    "strided_nchw": Case(**LAYER, sizes=(16, 24), stride=2, padding=1, mode="fp16"),
    "rgb": Case(**LAYER | {"channels": 3}, sizes=(9, 12), taps=(5, 5), mode="fp16", input=LAST, weight=LAST),
}


def narrow(runner, case):
    found = {c.parts.count > 1: c for c in runner.choices(case, "wgmma")[::-1] if c.spec.config.slab_columns == 32}
    assert found
    return found.values()


@pytest.mark.parametrize("name", NARROW)
def test_narrow_slabs_on_the_emulator(name):
    runner = Emulator(sms=3)
    for choice in narrow(runner, NARROW[name]):
        runner.check(NARROW[name], choice, ["integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", NARROW)
def test_narrow_slabs_on_the_gpu(name):
    runner = hopper(Gpu())
    for choice in narrow(runner, NARROW[name]):
        runner.check(NARROW[name], choice)


def short_pieces(runner, width):
    case = Case(**LAYER, sizes=(11, width), padding=1, mode="fp16", input=LAST, weight=LAST)
    spec = max(
        (choice.spec for choice in runner.choices(replace(case, sizes=(11, 32)), "wgmma")), key=lambda s: s.tile[3]
    )
    choice = spec.bind(case.problem)
    assert choice.tile[3] == 256 and choice.spare_columns == 32 - width - width % 2
    return case, choice


@pytest.mark.parametrize("width", [2, 13, 21, 30])
def test_pieces_narrow_to_the_image_on_the_emulator(width):
    runner = Emulator(sms=3)
    runner.check(*short_pieces(runner, width), ["integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [2, 13, 21, 30])
def test_pieces_narrow_to_the_image_on_the_gpu(width):
    runner = hopper(Gpu())
    runner.check(*short_pieces(runner, width))
