"""precision="fp8" on each loader and main loop, against float64 on operands that are rounded here."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from cases import FIRST, LAST, SHARED, Case
from runners import Cpu, Emulator, Gpu

import haloconv
from haloconv._backends.cuda.runtime import compiler
from haloconv._core import reference
from haloconv._planning import planner

LAYER = {"batch": 2, "channels": 72, "filters": 40, "sizes": (9, 16), "padding": 1, "mode": "fp16_fp8"}
NORM = {"scale": FIRST, "shift": SHARED, "input_activation": "silu"}
CASES = {
    "rounded in place": {"input": LAST, "weight": LAST, "bias": FIRST, "filters": 136},
    "after a norm": {"input": LAST, "mode": "bf16_fp8", "channels": 64, "residual": LAST, **NORM},
    "mended": {"input": LAST, "padding_mode": "reflect", "channels": 32, "filters": 96},
    "transposed on the way": {"channels": 96, "activation": "relu"},
    "float32": {"mode": "fp32_fp8", "channels": 33, "groups": 2, "sizes": (7, 9), **NORM},
    "mixed and strided": {"mode": "mixed_fp8", "input": LAST, "stride": 2},
    "3D": {"input": LAST, "sizes": (3, 8, 8), "taps": (3, 3, 3), "channels": 48, "batch": 1},
    "one tap": {"taps": (1, 1), "padding": 0, "channels": 160},
}
FAMILIES = {"wgmma": "h100", "mma": "rtx4090"}
each_case = pytest.mark.parametrize(("name", "kernel"), list(itertools.product(CASES, FAMILIES)))


def each_kind(runner, case, kernel):
    choices = runner.choices(case, kernel)[::-1]
    assert all(map(planner.rounds_to_fp8, choices))
    return [*{(choice.spec.config.loader, choice.spec.config.row_bytes): choice for choice in choices}.values()]


@each_case
def test_on_the_emulator(name, kernel):
    runner, case = Emulator(FAMILIES[kernel], sms=3), Case(**LAYER | CASES[name])
    runner.check(case, runner.choices(case, kernel)[0])
    assert planner.rounds_to_fp8(runner.choices(case, kernel)[0])


@pytest.mark.gpu
@each_case
def test_on_the_gpu(name, kernel):
    runner, case = Gpu(), Case(**LAYER | CASES[name])
    if runner.target.capability < 89 or runner.why_not(case, kernel):
        pytest.skip("this GPU has no such kernel")
    for choice in each_kind(runner, case, kernel):
        runner.check(case, choice)


@pytest.mark.parametrize(("kernel", "card"), [*FAMILIES.items(), ("mma", "rtx5090")])
def test_it_compiles(kernel, card):
    pytest.importorskip("cuda.bindings")
    runner = Emulator(card)
    for launch in runner.choices(Case(**LAYER | CASES["after a norm"]), kernel)[0].launches:
        assert compiler.compile_stub(launch.stub, runner.target.arch)[0]


def test_the_references_rounding_is_that_of_ml_dtypes():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float64)
    theirs = np.clip(values, -448, 448).astype(np.float32).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)
    np.testing.assert_array_equal(reference.to_e4m3(values), theirs)


@pytest.mark.parametrize("make", [Emulator, pytest.param(Gpu, marks=pytest.mark.gpu)])
def test_saturation_nans_and_each_filters_scale(make):
    runner, case = make(), Case(channels=32, filters=8, sizes=(1, 8), taps=(1, 1), mode="fp32_fp8")
    if runner.target.capability < 89:
        pytest.skip("this GPU has no FP8")
    arrays = case.arrays()
    x, w = arrays["input"].array[0, :, 0], arrays["weight"].array[:, :, 0, 0]
    x[...], w[...] = 0, 0
    x[0] = 1, 17, 500, -1e30, np.inf, np.nan, 2**-9, 2**-11
    w[:, 0] = 1, 3e30, 1e-30, 448, 449, 0, 1, 1
    w[6:, 1] = np.inf, np.nan
    runner.run(runner.choices(case, "mma")[0], arrays)
    filters = [1, 1.125 * 2.0**101, 1.25 * 2.0**-100, 448, 448, 0, np.nan, np.nan]
    inputs = [1, 16, 448, -448, 448, np.nan, 2**-9, 0]
    np.testing.assert_array_equal(arrays["output"].array[0, :, 0], np.outer(filters, inputs).astype(np.float32))


@pytest.mark.parametrize(
    ("runner", "changes"),
    [
        (Emulator("a100"), {}),
        (Emulator(), {"channels": 24}),
        (Emulator(), {"upsample": 2}),
        (Emulator(), {"operation": "transposed"}),
        (Cpu(), {}),
    ],
)
def test_others_compute_as_without_it(runner, changes):
    with_it, without = (runner.choices(Case(**LAYER | changes | {"mode": mode}))[0] for mode in ("fp16_fp8", "fp16"))
    assert not planner.rounds_to_fp8(with_it) and with_it.explain() == without.explain()


def test_explain_says_that_it_is_not_used():
    x, w = np.ones((1, 32, 8, 8), np.float32), np.full((4, 32, 3, 3), 1.01, np.float32)
    assert "fp8:      not used: the cpu back end has none" in haloconv.plan(x, w, precision="fp8").explain()
    assert "fp8" not in haloconv.plan(x, w).explain()
    np.testing.assert_array_equal(haloconv.conv2d(x, w, precision="fp8"), haloconv.conv2d(x, w))
