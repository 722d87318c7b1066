"""What the conformance suite does not ask of the Winograd family."""

import dataclasses

import numpy as np
import pytest
import torch
from cases import FIRST, LAST, Case
from runners import Cpu

import haloconv
from haloconv._backends.cpu import compiler
from haloconv._core import reference
from haloconv._planning import planner

LARGE = Case(channels=64, filters=64, sizes=(56, 56), padding=1)


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def run(kernel, x, w):
    return haloconv.plan(x, w, padding=1, kernel=kernel)(x, w)


def with_side(side, case, runner):
    return [choice for choice in runner.choices(case, "winograd") if choice.layout.side == side]


def in_large_patches(x, w):
    plan = haloconv.plan(x, w, padding=1, precision="tf32")
    assert "patches of 4x4" in plan.explain()
    return plan(x, w)


def usual(case, cores=1):
    runner = Cpu()
    return planner.choose(runner.backend, case.problem, dataclasses.replace(runner.target, cores=cores)).kernel


@pytest.mark.parametrize(
    ("changes", "kernel"),
    [
        ({}, "winograd"),
        ({"sizes": (8, 28, 28), "taps": (3, 3, 3)}, "winograd"),
        ({"operation": "transposed"}, "winograd"),
        ({"channels": 15}, "tiled"),
        ({"filters": 15}, "tiled"),
        ({"stride": 2}, "tiled"),
        ({"channels": 512, "filters": 512, "sizes": (4, 4)}, "tiled"),
    ],
)
def test_where_it_is_the_default(changes, kernel):
    assert usual(dataclasses.replace(LARGE, **changes)) == kernel


def test_the_family_does_not_follow_the_cores():
    for side in range(3, 20):
        case = dataclasses.replace(LARGE, channels=256, filters=256, sizes=(side, side))
        assert usual(case, 1) == usual(case, 2) == usual(case, 64)


@pytest.mark.parametrize("order", [FIRST, LAST])
@pytest.mark.parametrize("side", [2, 4])
def test_every_tile_gives_the_same_bits(order, side):
    runner, results = Cpu(), set()
    runner.target = dataclasses.replace(runner.target, cores=2)
    case = Case(batch=3, channels=70, filters=136, sizes=(13, 37), padding=1, input=order, mode="tf32")
    choices = with_side(side, case, runner)
    for choice in choices:
        arrays = case.arrays("floats")
        arrays["input"].array[:, :, 5::6, ::7] *= 1000
        runner.run(choice, arrays)
        results.add(arrays["output"].array.tobytes())
    assert len(choices) > 10 and len(results) == 1


def test_new_sizes_compile_nothing():
    runner, loaded = Cpu(), set()
    for batch, sizes in (1, (9, 9)), (3, (2, 70)), (2, (40, 7)):
        case = Case(batch=batch, channels=16, filters=24, sizes=sizes, padding=1)
        runner.check(case, runner.choices(case, "winograd")[0])
        loaded.add(len(compiler._loaded.entries))
    assert len(loaded) == 1


def test_batch_invariance_keeps_to_one_family():
    x, w = normal((24, 256, 4, 4), (256, 256, 3, 3))
    assert "winograd" in haloconv.plan(x, w, padding=1).explain()
    whole, first = (haloconv.conv2d(part, w, padding=1, batch_invariant=True) for part in (x, x[:1]))
    assert np.array_equal(whole[:1], first)


@pytest.mark.parametrize("where", ["input", "filter"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_what_is_not_finite_comes_out_as_in_a_direct_sum(where, value):
    x, w = normal((2, 20, 9, 10), (24, 20, 3, 3))
    clean = run("winograd", x, w)
    (x if where == "input" else w)[1, 3, 2, 1] = value
    actual, expected = run("winograd", x, w), run("tiled", x, w)
    finite = np.isfinite(expected)
    assert not finite.all() and np.array_equal(actual[finite], clean[finite])
    assert np.array_equal(actual[~finite], expected[~finite], equal_nan=True)


def test_transforms_that_overflow():
    x, w = np.full((1, 16, 6, 6), 3e38, np.float32), np.full((16, 16, 3, 3), 2**-10, np.float32)
    np.testing.assert_allclose(run("winograd", x, w)[:, :, 1:-1, 1:-1], 3e38 * 144 / 1024, rtol=1e-5)


def test_a_packed_filter_serves_sizes_at_which_it_would_not_be_packed():
    x, small, w = normal((1, 256, 28, 28), (1, 256, 2, 2), (256, 256, 3, 3))
    packed = haloconv.plan(x, w, padding=1).pack(w)
    assert "tiled" in haloconv.plan(small, w, padding=1).explain()
    assert np.array_equal(haloconv.conv2d(small, packed, padding=1), run("winograd", small, w))


@pytest.mark.parametrize("channels", [16, 64, 128, 512])
@pytest.mark.parametrize("data", ["normal", "positive", "after_relu"])
def test_the_worst_error_is_within_twice_pytorchs(channels, data):
    x, w = map(torch.from_numpy, normal((1, channels, 28, 28), (64, channels, 3, 3)))
    x, w = {"normal": (x, w), "positive": (x.abs(), w.abs()), "after_relu": (x.relu(), w)}[data]
    exact = torch.conv2d(x.double(), w.double(), padding=1)
    ours, theirs = ((y - exact).abs().max() for y in (run("winograd", x, w), torch.conv2d(x, w, padding=1)))
    assert ours <= 2 * theirs


@pytest.mark.parametrize(
    ("changes", "side"),
    [
        ({"mode": "tf32"}, 4),
        ({"mode": "mixed"}, 4),
        ({"mode": "tf32", "batch_invariant": True}, 2),
        ({"mode": "fp32"}, 2),
        ({"mode": "fp16"}, 2),
        ({"mode": "mixed_fp32"}, 2),
    ],
)
def test_large_patches_need_leave_to_round(changes, side):
    case, runner = dataclasses.replace(LARGE, **changes), Cpu()
    assert planner.choose(runner.backend, case.problem, runner.target).layout.side == side
    assert bool(with_side(4, case, runner)) == (side == 4)


def test_the_side_does_not_follow_the_cores():
    runner, found = Cpu(), set()
    for size in range(2, 24):
        problem = dataclasses.replace(LARGE, channels=256, filters=256, sizes=(size, size), mode="tf32").problem
        targets = (dataclasses.replace(runner.target, cores=cores) for cores in (1, 2, 64))
        (side,) = {planner.choose(runner.backend, problem, target, "winograd").layout.side for target in targets}
        found.add(side)
    assert found == {2, 4}


@pytest.mark.parametrize(
    "changes",
    [
        {"sizes": (1, 1)},
        {"sizes": (7, 10), "padding": (4, 6)},
        {"sizes": (9, 6), "padding_mode": "reflect", "input": LAST, "residual": "output"},
        {"sizes": (3, 5), "upsample": 2, "scale": FIRST, "input_activation": "relu", "mode": "mixed"},
        {"sizes": (5, 6, 7), "taps": (3, 3, 3), "stride": (2, 1, 1), "dilation": (2, 1, 1), "padding": (3, 1, 0)},
        {"sizes": (8, 8), "channels": 1024},
    ],
    ids=["one_pixel", "windows_of_padding", "reflected", "fused", "3d", "long_sums"],
)
def test_large_patches(changes):
    case, runner = Case(**{"batch": 2, "channels": 19, "filters": 17, "padding": 1, "mode": "tf32", **changes}), Cpu()
    choices = with_side(4, case, runner)
    for choice in choices[0], choices[-1]:
        runner.check(case, choice, ("integers", "floats", "specials"))


@pytest.mark.parametrize("loudness", [1, 31, 1e3, 1e30, np.inf, np.nan])
def test_a_loud_pixel_does_not_drown_the_windows_beside_it(loudness):
    """The tolerance follows each output's own window, and is next to nothing where that is all zeros."""
    x, w = normal((1, 40, 45, 46), (32, 40, 3, 3))
    x[:, :, 13:22, 9:30] = 0
    x[:, 37, ::7, ::7] = loudness
    problem = Case(channels=40, filters=32, sizes=(45, 46), padding=1, mode="tf32").problem
    with np.errstate(invalid="ignore"):
        exact, allowed = reference.evaluate(problem, input=x, weight=w)
    assert reference.first_wrong(in_large_patches(x, w), exact, allowed) is None


def test_large_patches_round_less_than_tf32():
    x, w = normal((1, 64, 48, 48), (64, 64, 3, 3))
    exact = torch.conv2d(*(torch.from_numpy(a).double() for a in (x, w)), padding=1).numpy()
    rounded = (torch.from_numpy(a).half().double() for a in (x, w))  # float16 has TF32's mantissa
    theirs = abs(torch.conv2d(*rounded, padding=1).numpy() - exact).max()
    assert abs(in_large_patches(x, w) - exact).max() < theirs / 10


@pytest.mark.parametrize(
    ("changes", "in_place", "direct"),
    [
        ({}, True, True),
        ({"groups": 2, "bias": FIRST, "activation": "silu", "padding": ((0, 3), (2, 0))}, True, True),
        ({"sizes": (4, 7, 9), "taps": (1, 3, 3), "stride": (2, 1, 1)}, True, True),
        ({"operation": "transposed"}, True, True),
        ({"sizes": (4, 7, 9), "taps": (3, 3, 3)}, False, True),
        ({"padding_mode": "reflect"}, False, True),
        ({"channels": 33, "mode": "bf16"}, False, True),
        ({"filters": 81}, True, False),
        ({"residual": "output"}, True, False),
    ],
)
def test_channels_last_arrays_pass_scratch_by_where_they_can(changes, in_place, direct):
    runner = Cpu()
    case = Case(**{"batch": 2, "channels": 32, "filters": 80, "sizes": (13, 19), "padding": 1, "input": LAST} | changes)
    choices = runner.choices(case, "winograd")
    for choice in choices[0], choices[-1]:
        own = getattr(choice, "longest", choice)
        assert (own.input_in_place, own.writes_directly) == (in_place, direct)
        runner.check(case, choice, ("integers", "floats", "specials"))
