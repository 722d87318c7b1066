"""Groups too small for a tile: quads share an `mma` among them, and a filter's gradient bundles them."""

from dataclasses import replace

import numpy as np
import pytest
from cases import FIRST, LAST, Case, Layout
from runners import Emulator, Gpu, cheapest_of_each

from haloconv._backends.cuda.runtime import compiler

EIGHTS = Case(batch=2, groups=5, sizes=(7, 11), padding=1, mode="fp16", input=LAST, weight=LAST)
FOURS = replace(EIGHTS, channels=4, filters=4, groups=7, mode="bf16")
QUADS = {
    "eights": EIGHTS,
    "fours": FOURS,
    "strided": replace(EIGHTS, stride=2, weight=FIRST),
    "fused": replace(FOURS, bias=FIRST, residual=LAST, activation="relu", scale=FIRST, shift=FIRST),
    "reflected": replace(EIGHTS, dilation=2, padding=2, padding_mode="reflect"),
    "3d": replace(EIGHTS, sizes=(3, 5, 6), taps=(3, 3, 3)),
    "long": replace(EIGHTS, sizes=(90,), taps=(45,), padding=22),
    "input_gradient": replace(EIGHTS, operation="transposed"),
}
GRADIENT = replace(EIGHTS, operation="filter_gradient", groups=16, output=LAST)
BUNDLES = {
    "eights": GRADIENT,
    "fours_strided": replace(GRADIENT, channels=4, filters=4, groups=12, stride=2),
    "uneven": replace(GRADIENT, channels=12, filters=20, groups=6, mode="bf16", weight=FIRST),
    "pointwise": replace(GRADIENT, channels=32, filters=16, groups=4, taps=(1, 1), padding=0),
    "nchw_tf32": replace(GRADIENT, groups=4, mode="tf32", input=FIRST, output=FIRST, weight=FIRST),
    "3d": replace(GRADIENT, groups=4, sizes=(3, 5, 6), taps=(2, 3, 3), weight=Layout("hwio")),
}


def quads(runner, case):
    found = [each for each in runner.choices(case, "direct") if getattr(each, "longest", each).spec.config.quads]
    assert found
    return found


def bundles(runner, case, kernel):
    """The cheapest for each width of a slab, with parts and without."""
    choices = runner.choices(case, kernel)
    assert all(choice.spec.stages.grid[-1] < case.groups for choice in choices)
    return cheapest_of_each(choices, lambda choice: (choice.spec.config.slab_columns, choice.parts.count > 1))


def kernels_of(case):
    return ["mma", "wgmma"][: 1 + (case.mode != "tf32")]


@pytest.mark.parametrize("name", QUADS)
def test_quads_on_the_emulator(name):
    runner = Emulator("rtx2080ti" if name == "strided" else "h100")
    runner.check(QUADS[name], quads(runner, QUADS[name])[0], ["floats" if name == "fused" else "integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUADS)
def test_quads_on_a_gpu(name):
    runner = Gpu()
    if reason := runner.why_not(QUADS[name], "mma"):
        pytest.skip(reason)
    for choice in quads(runner, QUADS[name])[::2]:
        runner.check(QUADS[name], choice)


@pytest.mark.parametrize("case", [EIGHTS, FOURS])
@pytest.mark.parametrize("array", ["input", "weight"])
def test_a_nan_stays_in_its_group(case, array):
    runner, arrays = Emulator(), case.arrays("integers")
    reached = np.zeros(arrays["output"].array.shape, bool)
    if array == "input":
        arrays["input"].array[1, case.channels, 3, 4] = np.nan
        reached[1, case.filters : 2 * case.filters, 2:5, 3:6] = True
    else:
        arrays["weight"].array[case.filters + 3, 1, 1, 1] = np.nan
        reached[:, case.filters + 3] = True
    runner.run(quads(runner, case)[0], arrays)
    assert (np.isnan(arrays["output"].array.astype(np.float32)) == reached).all()


@pytest.mark.parametrize("changes", [{"batch_invariant": True}, {"mode": "mixed"}, {"filters": 4}, {"input": FIRST}])
def test_others_have_no_quads(changes):
    assert not any(choice.spec.config.quads for choice in Emulator().choices(replace(EIGHTS, **changes), "direct"))


@pytest.mark.parametrize("card", ["rtx2080ti", "rtx5090"])
def test_quads_compile(card):
    runner = Emulator(card)
    image, _ = compiler.compile_stub(quads(runner, EIGHTS)[0].launch.stub, runner.target.arch)
    assert image.startswith(b"\x7fELF")


@pytest.mark.parametrize("name", BUNDLES)
def test_bundles_on_the_emulator(name):
    runner, case = Emulator(sms=3), BUNDLES[name]
    choices = [choice for kernel in kernels_of(case) for choice in bundles(runner, case, kernel)]
    for choice in choices if name == "eights" else choices[-1:]:
        runner.check(case, choice, ["integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", BUNDLES)
def test_bundles_on_a_gpu(name):
    runner, case = Gpu(), BUNDLES[name]
    for kernel in kernels_of(case):
        for choice in () if runner.why_not(case, kernel) else bundles(runner, case, kernel):
            runner.check(case, choice)
