"""The arguments of the 1D, 3D and transposed functions, and how a transposed convolution is split into phases."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import FIRST, Case
from libraries import assert_equal, each_backend, integers
from runners import Cpu, Emulator

import haloconv
from haloconv._backends import Folding
from haloconv._core.problem import TransposedAxis
from haloconv._planning import planner, transposed_runs, transposed_split
from haloconv._runtime import gradient_calls


def by_pytorch(name, *arrays, **options):
    return getattr(F, name)(*(torch.from_numpy(array).double() for array in arrays), **options).numpy()


@each_backend
@pytest.mark.parametrize("rank", [1, 3])
def test_one_sided_padding_is_causal(library, rank):
    x, w = integers(2, 4, *(9, 5, 6)[:rank]), integers(6, 4, *[3] * rank)
    padding = ((2, 0), *[(1, 1)] * (rank - 1))
    result = getattr(haloconv, f"conv{rank}d")(library.put(x), library.put(w), padding=padding)
    assert_equal(result, by_pytorch(f"conv{rank}d", np.pad(x, ((0, 0), (0, 0), *padding)), w))


@each_backend
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_first_eight_arguments_are_pytorchs(library, rank):
    name, arrays = (
        f"conv_transpose{rank}d",
        (integers(2, 4, *(5, 3, 2)[:rank]), integers(4, 3, *[3] * rank), integers(6)),
    )
    result = getattr(haloconv, name)(*map(library.put, arrays), 2, 1, 2, 2, 3)
    assert_equal(result, by_pytorch(name, *arrays, stride=2, padding=1, output_padding=2, groups=2, dilation=3))


@pytest.mark.parametrize("filter_layout", ["IOHW", "IHWO", "HWOI", "HWIO"])
def test_a_transposed_filters_layouts(filter_layout):
    x, w = integers(4, 5, 3), integers(4, 6, 3, 2)
    weight = np.einsum(f"IOHW->{filter_layout}", w).copy()
    result = haloconv.conv_transpose2d(
        x.transpose(1, 2, 0), weight, stride=2, layout="NHWC", filter_layout=filter_layout
    )
    assert_equal(result.transpose(2, 0, 1), by_pytorch("conv_transpose2d", x, w, stride=2))


@each_backend
def test_a_transposed_plan_packs_and_tunes(library, tmp_path, monkeypatch):
    monkeypatch.setenv("HALOCONV_CACHE_DIR", str(tmp_path))
    x, w = integers(1, 16, 6).astype(np.float16), integers(16, 8, 4).astype(np.float16)
    input, weight, expected = library.put(x), library.put(w), by_pytorch("conv_transpose1d", x, w, stride=2)
    plan = haloconv.plan(input, weight, stride=2, transposed=True)
    assert "parts: " in plan.explain()
    assert_equal(plan(input, plan.pack(weight)), expected)
    assert_equal(haloconv.tune(input, weight, stride=2, transposed=True, kernel="plain")(input, weight), expected)


def test_tuning_one_family_keeps_the_overall_winner(tmp_path, monkeypatch):
    monkeypatch.setenv("HALOCONV_CACHE_DIR", str(tmp_path))
    x, w = integers(1, 32, 200), integers(32, 32, 3)
    best = haloconv.tune(x, w).explain()
    assert "plain" in haloconv.tune(x, w, kernel="plain").explain()
    assert haloconv.plan(x, w).explain() == best


def test_an_empty_batch():
    assert haloconv.conv_transpose1d(integers(0, 4, 5), integers(4, 2, 3), stride=2).shape == (0, 2, 11)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_padding": 2, "stride": 2}, "output_padding=2 must be less than stride=2"),
        ({"output_padding": -1}, "output_padding=-1 must be at least 0"),
        ({"padding": "same"}, "padding='same'"),
        ({"padding": 4}, r"input has \(5, 5\) pixels.*padding=4"),
        ({"groups": 3}, "groups=3 does not divide the 4 input channels"),
        ({"filter_layout": "OIHW"}, "filter_layout='OIHW' is not one of 'IOHW'"),
        ({"prologue": haloconv.Prologue(upsample=2)}, "prologue.upsample=2"),
        ({"bias": integers(4)}, r"bias has shape \(4,\), but weight has 2 output channels"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        haloconv.conv_transpose2d(integers(1, 4, 5, 5), integers(4, 2, 3, 3), **options)


def test_only_a_transposed_plan_takes_output_padding():
    assert haloconv.plan(integers(1, 4, 5), integers(2, 4, 3), output_padding=(0,)).explain()
    with pytest.raises(ValueError, match="output_padding=1 is for transposed"):
        haloconv.plan(integers(1, 4, 5), integers(2, 4, 3), output_padding=1)


def test_every_small_geometry_along_one_axis():
    for size, taps, stride, dilation, padding in itertools.product(
        (1, 2, 5), (1, 2, 3), (1, 2, 4), (1, 2, 3), (0, 1, 4)
    ):
        x, w, geometry = integers(2, 2, size), integers(2, 2, taps), (stride, padding, dilation)
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        if (size - 1) * stride + (taps - 1) * dilation >= 2 * padding:
            more = options | {"output_padding": max(stride, dilation) - 1}
            assert_equal(haloconv.conv_transpose1d(x, w, **more), by_pytorch("conv_transpose1d", x, w, **more))
        if size + 2 * padding > (taps - 1) * dilation:
            gradient = integers(*by_pytorch("conv1d", x, w, **options).shape)
            expected = torch.nn.grad.conv1d_weight(
                torch.from_numpy(x).double(), w.shape, torch.from_numpy(gradient).double(), *geometry
            )
            assert_equal(gradient_calls.filter_gradient(x, gradient, np.empty_like(w), *geometry), expected.numpy())


@pytest.mark.parametrize(("taps", "stride"), [(2, 2), (3, 2), (4, 2), (1, 2), (5, 3)])
def test_no_product_goes_to_an_inserted_zero(taps, stride):
    problem = Case(sizes=(50, 50), taps=(taps, taps), stride=stride, padding=taps - 1, operation="transposed").problem

    def flops(part):
        return part.flops * math.prod(1 - Fraction(d.short, d.base * part.axes[d.axis].taps) for d in part.digits)

    for folding in Folding:
        assert (
            sum(flops(part) for part, _ in transposed_split.parts(problem, folding) if part.multiplies) <= problem.flops
        )


@pytest.mark.parametrize("residual", [None, FIRST])
@pytest.mark.parametrize("stride", [4, 64, 1000])
def test_launches_do_not_grow_with_the_stride(stride, residual):
    for runner, most in (Emulator(), 2), (Cpu(), 4):
        for taps, padding in (2 * stride, 1), (2 * stride + 1, 3), (stride - 1, 1):
            case = Case(1, 2, 3, (3,), (taps,), stride, padding, residual=residual, operation="transposed")
            choice = planner.choose(runner.backend, case.problem, runner.target)
            assert len(choice.parts) <= most
            if isinstance(runner, Cpu):
                runner.check(case, choice, ["integers"])


def test_every_run_of_phases_writes_its_own_outputs_with_its_own_taps():
    for size, taps, stride, before, after in itertools.product(
        (1, 2, 4), range(1, 9), range(1, 6), range(5), (-1, 0, 3)
    ):
        if (axis := TransposedAxis(size, taps, stride, 1, before, after)).out_size < 1:
            continue
        products = [(i * stride + t - before, i, t) for i in range(size) for t in range(taps)]
        for folding in Folding:
            written, found = [], []
            for run in (*transposed_runs.reached(axis, folding), *transposed_runs.idle(axis, folding)):
                places = list(itertools.product(range(len(run.outputs)), range(run.phases)))
                for q, phase in places[run.skips[0] : len(places) - run.skips[1]]:
                    written.append(run.outputs[q] + phase)
                    reads = [(q + j - run.axis.pad_before, tap) for j, tap in enumerate(run.taps)]
                    del reads[: phase >= run.phases - run.short]
                    found += [(written[-1], run.inputs[i], t + phase) for i, t in reads if 0 <= i < len(run.inputs)]
            assert sorted(written) == [*range(axis.out_size)]
            assert sorted(found) == sorted(each for each in products if 0 <= each[0] < axis.out_size)
