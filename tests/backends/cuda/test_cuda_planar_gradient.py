"""A filter's gradient in TF32 from channels-first arrays, on each kind of tile, piece, copy and loader."""

import random

import pytest
from cases import Case
from runners import Emulator, Gpu

LAYER = {"operation": "filter_gradient", "mode": "tf32", "batch": 2, "channels": 30, "filters": 20}
CASES = {
    "3x3": {"sizes": (19, 36), "padding": 1},
    "odd rows": {"sizes": (7, 7), "padding": 1, "filters": 140},
    "strided": {"sizes": (15, 40), "stride": 2, "padding": ((2, 0), (3, 1)), "channels": 5, "taps": (5, 4)},
    "dilated groups": {"sizes": (12, 20), "dilation": (2, 3), "padding": 2, "groups": 3, "channels": 9},
    "pointwise": {"sizes": (6, 10), "taps": (1, 1), "channels": 200, "batch": 5},
    "odd planes": {"sizes": (7, 7), "taps": (1, 1), "channels": 70, "groups": 2, "batch": 3},
    "skips pixels": {"sizes": (8, 24), "taps": (1, 1), "stride": 2, "channels": 70},
    "skips to odd rows": {"sizes": (14, 14), "taps": (1, 1), "stride": 2},
    "1D": {"sizes": (70,), "taps": (7,), "padding": 3, "batch": 5},
    "3D": {"sizes": (5, 6, 12), "taps": (3, 2, 3), "stride": (2, 1, 1), "padding": 1, "channels": 8},
}


def some(runner, name, count):
    case = Case(**LAYER | CASES[name])
    choices = list(runner.choices(case, "wgmma"))
    assert {choice.spec.file for choice in choices} == {"gradient/planar.cu"}
    random.Random(name).shuffle(choices)
    kinds = {(choice.spec.config.by_threads, choice.spec.config.gathers): choice for choice in choices}
    return [(case, choice) for choice in [*kinds.values(), *choices][:count]]


@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name):
    runner = Emulator(sms=6)
    for case, choice in some(runner, name, 2 + (name == "skips pixels") * 2):
        runner.check(case, choice)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name):
    runner = Gpu()
    if reason := runner.why_not(Case(**LAYER | CASES[name]), "wgmma"):
        pytest.skip(reason)
    for case, choice in some(runner, name, 8):
        runner.check(case, choice)
