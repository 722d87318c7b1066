"""The CUDA paths that fused graphs rely on: fast prologues, subpixel filters and the statistics of GroupNorm."""

from dataclasses import replace

import emulator
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import FIRST, LAST, SHARED, Case, Layout, Placed, poisoned
from runners import Emulator, Gpu, hopper

from haloconv._arguments.options import Options
from haloconv._backends.cuda import norm
from haloconv._backends.cuda.common import geometry
from haloconv._backends.cuda.halo.access import REGISTERS, REWRITING, TMA, TRANSPOSING
from haloconv._core.problem import Operand
from haloconv._core.strides import dense_strides
from haloconv._planning import planner
from haloconv.torch import _fused

LAYER = Case(batch=2, channels=72, filters=136, sizes=(19, 40), padding=1, mode="fp16", input=LAST, weight=LAST)
NORMED = replace(LAYER, scale=FIRST, shift=SHARED, input_activation="silu")
VIDEO = replace(LAYER, channels=24, filters=40, sizes=(3, 9, 40), taps=(3, 3, 3), padding=((2, 0), 1, 1))
PATHS = {
    "rewritten": (replace(NORMED, residual=LAST, bias=FIRST), REWRITING),
    "rewritten_tf32": (replace(NORMED, mode="tf32", residual="output"), REWRITING),
    "rewritten_pointwise": (replace(NORMED, taps=(1, 1), padding=0, gain=FIRST), REWRITING),
    "transposed": (replace(NORMED, input=FIRST, residual=FIRST, sizes=(15, 64)), TRANSPOSING),
    "transposed_mixed": (replace(NORMED, input=FIRST, mode="mixed"), TRANSPOSING),
    "mended": (replace(LAYER, padding_mode=("replicate", "circular"), padding=((2, 1), (3, 4))), REWRITING),
    "mended_3d_tf32": (replace(VIDEO, mode="tf32", padding_mode=("zeros", "reflect", "replicate")), REWRITING),
    "mended_rewritten": (replace(NORMED, groups=2, filters=24, padding_mode=("reflect", "zeros")), REWRITING),
    "mended_transposed": (replace(VIDEO, input=FIRST, padding_mode="replicate"), TRANSPOSING),
    "mended_transposed_normed": (
        replace(NORMED, input=FIRST, dilation=2, padding=2, padding_mode=("zeros", "reflect")),
        TRANSPOSING,
    ),
    "subpixel": (replace(LAYER, sizes=(9, 20), upsample=2, bias=FIRST), TMA),
    "subpixel_rewritten": (replace(NORMED, sizes=(9, 20), upsample=2, residual=LAST), REWRITING),
    "subpixel_nchw": (replace(LAYER, sizes=(9, 20), upsample=2, input=FIRST, weight=FIRST, mode="fp32"), REGISTERS),
}


@pytest.fixture(params=[Emulator, pytest.param(Gpu, marks=pytest.mark.gpu)])
def runner(request):
    return hopper(request.param(sms=3))


@pytest.mark.parametrize("name", PATHS)
def test_fast_paths(runner, name):
    case, loader = PATHS[name]
    choices = [choice for choice in runner.choices(case, "wgmma") if choice.spec.config.loader == loader]
    for choice in choices[0], choices[len(choices) // 2]:
        assert (choice.packing is not None and choice.packing.subpixel) == (case.upsample == 2)
        runner.check(case, choice, ["floats"])


def pointer(placed):
    return emulator.Pointer(placed.allocation[placed.extent], placed.origin - placed.extent.start)


def joined(image, moments, parts, groups, target):
    """The emulated scale and shift, against float64's for a weight of 2 and a bias of 3; and the batch's moments."""
    batch, channels = image.shape[:2]
    affine = {name: Placed("float16", (channels,), FIRST) for name in ("weight", "bias")}
    affine["weight"].array[...], affine["bias"].array[...] = 2, 3
    results = {name: Placed("float32", (batch, channels), FIRST) for name in ("scale", "shift")}
    vector = Operand("float16", (channels,), (1,))
    launch = norm.join_moments((batch, channels, image[0, 0].size), parts, groups, vector, vector, 1e-6)
    pointers = {name: pointer(placed) for name, placed in (affine | results).items()}
    emulator.run(launch, target, ("scale", "shift"), moments=moments, **pointers)
    grouped = image.astype(np.float64).reshape(batch, groups, -1)
    mean, deviation = (each.repeat(channels // groups, 1) for each in (grouped.mean(2), np.sqrt(grouped.var(2) + 1e-6)))
    np.testing.assert_allclose(results["scale"].array, 2 / deviation, rtol=1e-4)
    np.testing.assert_allclose(results["shift"].array, 3 - 2 * mean / deviation, rtol=1e-4, atol=1e-5)

    results = {name: Placed("float32", (channels,), FIRST) for name in ("scale", "shift")}
    launch = norm.join_moments((batch, channels, image[0, 0].size), parts, None, None, None, 0)
    emulator.run(launch, target, ("scale", "shift"), moments=moments, **{k: pointer(v) for k, v in results.items()})
    by_channel = image.astype(np.float64).swapaxes(0, 1).reshape(channels, -1)
    np.testing.assert_allclose(results["scale"].array, by_channel.mean(1), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(results["shift"].array, by_channel.var(1), rtol=1e-3)


def new_moments(batch, parts, channels):
    return emulator.Pointer(poisoned(4 * norm.MOMENT_FLOATS * batch * parts * channels))


@pytest.mark.parametrize(
    ("dtype", "layout", "shape"),
    [
        ("float32", FIRST, (2, 12, 20, 60)),
        ("float16", LAST, (2, 48, 30, 50)),
        ("bfloat16", Layout(offset=1), (1, 6, 33, 35)),
        ("float32", Layout("channels_last", offset=1), (1, 39, 9, 23)),
    ],
)
def test_one_pass_where_the_mean_dwarfs_the_spread(dtype, layout, shape):
    image, target = Placed(dtype, shape, layout), Emulator().target
    image.array[...] = np.random.default_rng(0).normal(1e4 if dtype == "float32" else 100, 1, shape)
    operand = Operand(dtype, shape, layout.strides(shape), image.array.itemsize if layout.offset else 16)
    launch, parts = norm.gather_moments(geometry.with_one_row(operand), target)
    moments = new_moments(shape[0], parts, shape[1])
    emulator.run(launch, target, input=pointer(image), moments=moments)
    assert parts > 1
    joined(image.array, moments, parts, 3, target)


@pytest.mark.parametrize(
    "case",
    [
        replace(NORMED, residual=LAST, sizes=(15, 31)),
        replace(LAYER, mode="tf32", taps=(1, 1), padding=0, batch=3),
        replace(LAYER, sizes=(9, 20), upsample=2, output=Layout("channels_last", offset=2)),
        replace(
            LAYER,
            channels=16,
            sizes=(3, 15, 64),
            taps=(3, 3, 3),
            stride=(2, 1, 1),
            residual=Layout("channels_last", expanded=(2, 3, 4)),
        ),
        replace(LAYER, sizes=(300,), taps=(3,), residual=Layout("channels_last", expanded=(2,))),
        replace(LAYER, channels=16, filters=96, residual=LAST, sizes=(15, 45)),
    ],
    ids=["rewritten", "pointwise", "subpixel", "3d", "1d", "swapped"],
)
@pytest.mark.parametrize(("card", "kernel"), [("h100", "wgmma"), ("rtx4090", "mma")])
def test_moments_from_the_epilogue(case, card, kernel):
    runner, case = Emulator(card, sms=3), replace(case, bias=FIRST)
    ranked = planner.ranked(runner.backend, replace(case.problem, wants_moments=True), runner.target, kernel)
    gathering = [choice for choice in ranked if choice.moment_parts]
    widest = max(gathering, key=lambda choice: choice.moment_parts)  # in which consumers share a piece, if any do
    for choice in (gathering[0], gathering[-1]) if kernel == "wgmma" else [widest]:
        arrays = case.arrays("floats")
        arrays["bias"].array[...] = 1e4 if case.mode == "tf32" else 100
        pointers = {name: pointer(placed) for name, placed in arrays.items()}
        moments = new_moments(case.batch, choice.moment_parts, case.filters)
        runner.run_step(choice, pointers | {"moments": moments})
        joined(arrays["output"].array, moments, choice.moment_parts, 4, runner.target)


@pytest.mark.gpu
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2)], ids=["nchw", "nhwc", "transposed"])
@pytest.mark.parametrize(("dtype", "mean"), [(torch.float16, 100), (torch.float32, 1e4)])
def test_statistics_on_a_gpu(order, dtype, mean):
    shape, bias = (2, 128, 100, 136), torch.full((128,), mean, device="cuda", dtype=dtype)
    x, out = (torch.empty_strided(shape, dense_strides(shape, order), device="cuda", dtype=dtype) for _ in range(2))
    w, gamma = torch.randn(128, 128, 3, 3, device="cuda").to(dtype) / 34, torch.rand(128, device="cuda").to(dtype)
    group_norm = _fused.GroupNorm(32, gamma, None, 1e-6)
    spelt = Options(2, padding=1)[:-1]
    arrays = {"input": x.normal_(), "weight": w, "bias": bias, "output": out}
    fused = _fused.convolve(arrays, spelt, group_norm)
    expected = F.group_norm(out.double(), 32, gamma.double(), eps=1e-6)
    for scale, shift in fused, _fused.group_norm_affine(out, group_norm):
        actual = out.double() * scale[..., None, None] + shift[..., None, None]
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 + mean * 3e-7)
    assert all(map(torch.equal, fused, _fused.convolve(arrays, spelt, group_norm)))
