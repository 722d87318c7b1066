"""Filters whose output channels are adjacent, which Hopper reads where they lie."""

from dataclasses import replace

import pytest
from cases import FIRST, LAST, Case, Layout
from runners import Emulator, Gpu, cheapest_of_each, hopper

from haloconv._backends.cuda.runtime import compiler

HWIO = Case(batch=2, channels=80, filters=128, sizes=(9, 20), padding=1, mode="fp16", input=LAST, weight=Layout("hwio"))
GRADIENT = replace(HWIO, operation="transposed", taps=(1, 1), padding=0, mode="bf16", weight=FIRST)
CASES = {
    "hwio": HWIO,
    "hwio_3d_fused": replace(HWIO, filters=64, channels=16, sizes=(3, 5, 9), taps=(2, 3, 3), bias=FIRST, residual=LAST),
    "hwio_from_float32": replace(HWIO, mode="mixed", input=FIRST, stride=2, channels=32),
    "gradient": replace(GRADIENT, channels=272, filters=384),
    "gradient_3x3": replace(GRADIENT, taps=(3, 3), padding=1, weight=LAST),
    "gradient_3d": replace(GRADIENT, channels=16, sizes=(3, 5, 9), taps=(2, 3, 3), weight=LAST),
    "rows_backwards": replace(HWIO, taps=(3, 2), weight=Layout("hwio", flipped=(2,))),
    "lines_of_32": replace(GRADIENT, filters=160, taps=(3, 3), padding=1, weight=LAST),
    "swapped_lines_of_32": replace(HWIO, filters=192, bias=FIRST),
    "few_filters": replace(GRADIENT, filters=32),
    "gradient_nchw": replace(GRADIENT, input=FIRST, sizes=(8, 24)),
}


def each_kind(runner, case):
    """The cheapest for each depth of a stage, width of a consumer and way to split."""

    def kind(choice):
        own = getattr(choice, "longest", choice)
        assert own.packing is None
        config = own.spec.config
        return config.row_bytes, config.shape.consumer_channels, config.stream_k

    return cheapest_of_each(runner.choices(case, "wgmma"), kind)


@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name):
    runner, case = Emulator(sms=3), CASES[name]
    choices = each_kind(runner, case)
    for choice in choices[0], choices[-1]:
        runner.check(case, choice, ["integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    runner, case = hopper(Gpu(sms=3)), CASES[name]
    for choice in each_kind(runner, case):
        runner.check(case, choice)


def test_it_compiles():
    image, _ = compiler.compile_stub(each_kind(Emulator(), HWIO)[0].launch.stub, "sm_90a")
    assert image.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "changes",
    [
        {"filters": 144},
        {"channels": 72},
        {"groups": 2},
        {"mode": "tf32"},
        {"mode": "fp16_fp8"},
        {"weight": Layout("hwio", offset=1)},
        {"weight": Layout("hwio", flipped=(1,))},
        {"sizes": (3, 5, 9), "taps": (2, 3, 3), "weight": Layout("hwio", flipped=(2,))},
    ],
)
def test_others_are_packed(changes):
    assert all(choice.packing for choice in Emulator().choices(replace(HWIO, **changes), "wgmma"))
