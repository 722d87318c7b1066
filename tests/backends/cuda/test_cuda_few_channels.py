"""Pixels of less than a unit: a window's row counts as channels, and a filter's gradient loads no absent ones."""

from dataclasses import replace

import pytest
from cases import FIRST, LAST, Case, Layout
from runners import Emulator, Gpu

from haloconv._backends.cuda.halo.tiling import joins_row_taps

STEM = Case(2, 3, 64, (19, 37), (7, 7), stride=2, padding=3, mode="bf16", input=LAST, weight=LAST)
GRADIENT = replace(STEM, operation="filter_gradient")
JOINED = {
    "stem": replace(STEM, bias=FIRST, residual=LAST, activation="relu"),
    "read_in_place": replace(STEM, channels=4, filters=24, taps=(4, 4), stride=4, padding=0),
    "several_chunks": replace(STEM, channels=6, sizes=(90,), taps=(27,), stride=3, padding=((20, 1),), mode="fp16"),
    "narrower_than_a_window": replace(STEM, sizes=(9, 1), mode="tf32"),
    "3d": replace(STEM, channels=2, sizes=(4, 6, 11), taps=(2, 3, 3), stride=1, padding=1, mode="fp32"),
    "rows_reflected": replace(STEM, padding_mode=("reflect", "zeros"), dilation=(2, 1), mode="mixed"),
    "gradient": GRADIENT,
    "gradient_of_long_rows": replace(GRADIENT, channels=6, sizes=(90,), taps=(27,), stride=1),
}
CASES = JOINED | {
    "gradient_of_few_filters": replace(GRADIENT, channels=72, filters=3, taps=(3, 3), stride=1, padding=1),
    "gradient_nchw": replace(GRADIENT, channels=12, filters=5, taps=(1, 1), stride=1, padding=0, input=FIRST),
}


def values(case):
    """A filter's gradient may spread a NaN further."""
    return ["floats"] if case.operation == "filter_gradient" else ["floats", "specials"]


@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name, kernel):
    runner, case = Emulator(sms=3), CASES[name]
    runner.check(case, runner.choices(case, kernel)[0], values(case)[-1:])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, kernel):
    runner, case = Gpu(sms=3), CASES[name]
    if reason := runner.why_not(case, kernel):
        pytest.skip(reason)
    choices = runner.choices(case, kernel)
    for choice in choices[0], choices[-1]:
        runner.check(case, choice, values(case))


@pytest.mark.parametrize("name", JOINED)
def test_these_rows_are_joined(name):
    problem = JOINED[name].problem
    assert joins_row_taps(getattr(problem, "forward", problem))


@pytest.mark.parametrize(
    "changes",
    [
        {"channels": 8},
        {"groups": 2},
        {"dilation": 2},
        {"padding_mode": "replicate"},
        {"upsample": 2},
        {"scale": FIRST},
        {"weight": FIRST},
        {"input": Layout("channels_last", margin=1)},
    ],
)
def test_others_are_not(changes):
    assert not joins_row_taps(replace(STEM, **changes).problem)
