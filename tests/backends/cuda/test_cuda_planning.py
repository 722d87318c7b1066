"""What needs no GPU: every GPU's choices, the compiler's report for every architecture, and 64-bit indices."""

import random
import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
from cases import FIRST, LAST, Case
from runners import Emulator, Gpu

import haloconv
from haloconv import _backends
from haloconv._backends.cuda.common import params
from haloconv._backends.cuda.common.target import CARDS
from haloconv._backends.cuda.halo.access import REGISTERS, TRANSPOSING
from haloconv._backends.cuda.runtime import compiler
from haloconv._bench import case_files
from haloconv._bench.cases import MODES
from haloconv._planning import planner

CUDA = _backends.load("cuda")
SUITES = {name: case_files.suite(name) for name in case_files.SUITES}
# A layer that each family is meant for.
TYPICAL = {"warp": SUITES["pointwise"][12], "direct": SUITES["mobile"][1]}


def layer_for(kernel):
    return TYPICAL.get(kernel, SUITES["vae"][1])


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("kernel", CUDA.KERNELS)
def test_every_family_compiles_for_every_architecture(kernel, card):
    target, compiled = CARDS[card], 0
    for mode in ("fp16", "nhwc", "fp32") if card == "h100" else (random.Random(card).choice(["bf16", "tf32"]), "mixed"):
        problem = layer_for(kernel).problem(MODES[mode])
        if CUDA.why_not(kernel, problem, target):
            continue
        choice = planner.ranked(CUDA, problem, target, kernel)[0]
        for launch in filter(None, (choice.pack_launch, choice.launch)):
            cubin, report = compiler.compile_stub(launch.stub, target.arch)
            assert cubin.startswith(b"\x7fELF")
            assert "Performance Loss" not in report  # serialised wgmma, or an ignored setmaxnreg
            if spilt := int(re.search(r"(\d+) bytes spill stores", report)[1]):
                warnings.warn(f"{launch.name} spills {spilt} bytes in {mode} on {target.arch}", stacklevel=1)
        compiled += 1
    assert compiled or (kernel == "wgmma" and card != "h100")


@pytest.mark.parametrize("card", CARDS)
def test_every_candidate_keeps_to_the_gpu_and_to_the_scratch_promise(card):
    target, generator = CARDS[card], random.Random(card)
    for case in generator.sample([case for suite in SUITES.values() for case in suite if case.op == "conv"], 40):
        problem = case.problem(generator.choice(list(MODES.values())))
        for choice in planner.ranked(CUDA, problem, target)[:20]:
            assert choice.launch.shared_bytes <= target.shared_bytes
            assert choice.launch.threads <= 1024
            assert 0 < choice.launch.blocks < 2**31
            assert choice.workspace_bytes <= 32 * 2**20


@pytest.mark.parametrize("mode", ["fp16", "nhwc", "mixed"])
def test_large_vae_layers_run_on_wgmma_with_no_scratch_but_the_filter(mode):
    for case in SUITES["vae"]:
        if case.r == 3 and min(case.c, case.k) >= 128:
            choice = planner.choose(CUDA, case.problem(MODES[mode]), CARDS["h100"])
            assert (choice.kernel, choice.workspace_bytes) == ("wgmma", 0)
            assert choice.packed_bytes == (0 if mode == "nhwc" else 2 * case.k * case.c * 9 + 256)  # with its marks


@pytest.mark.parametrize(("card", "kernel"), [("h100", "wgmma"), ("rtx3090", "fma"), ("rtx4090", "fma")])
def test_float32_is_split_only_where_tensor_cores_are_fast_enough(card, kernel):
    assert planner.ranked(CUDA, SUITES["vae"][2].problem(MODES["fp32"]), CARDS[card])[0].kernel == kernel


@pytest.mark.parametrize("card", CARDS)
def test_every_gpu_plans_large_3x3_layers_on_the_halo_kernel(card):
    for case in SUITES["vae"][1:8]:
        if case.r == 3 and min(case.c, case.k) >= 128:
            choice = planner.choose(CUDA, case.problem(MODES["fp16" if case.c == case.k else "nhwc"]), CARDS[card])
            assert choice.kernel == ("wgmma" if card == "h100" else "mma"), case


@pytest.mark.parametrize("large", [False, True])
def test_division_by_multiplication_is_exact_up_to_the_largest_index(large):
    bits, generator = 64 if large else 32, random.Random(0)
    top = 2 ** (bits - 1) - 1
    for value in 1, 2, 3, 7, 641, 2**16, 2**16 + 1, 2**30 + 1, top, *(generator.randint(1, top) for _ in range(50)):
        _, multiplier, shift = params.divisor(value, large)
        assert multiplier < 2**bits
        for n in 0, value - 1, value, top, top // value * value, top // value * value - 1:
            assert (2 * n * multiplier >> bits) >> shift == n // value


@pytest.mark.parametrize("order", [FIRST, LAST], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("kernel", CUDA.KERNELS)
def test_64_bit_indices(kernel, order, monkeypatch):
    monkeypatch.setattr(params, "is_large", lambda *_: True)
    case = Case(batch=2, channels=16, filters=24, sizes=(9, 16), padding=1, groups=2, mode="fp16", input=order)
    runner = Emulator(sms=2)
    choice = runner.choices(case, kernel)[0]
    assert "using Index = i64" in choice.launch.stub
    runner.check(case, choice, ["integers"])


@pytest.mark.parametrize("mode", ["fp32", "fp16", "nhwc"])
def test_batch_invariance_keeps_to_one_family(mode):
    differs_without = False
    for case in SUITES["pointwise"][0], SUITES["resnet50"][16], SUITES["mobile"][48]:
        problems = [replace(case, n=batch).problem(MODES[mode]) for batch in (1, 2, 64)]
        families = {
            c.kernel for p in problems for c in planner.ranked(CUDA, replace(p, batch_invariant=True), CARDS["h100"])
        }
        assert len(families) == 1
        differs_without |= len({planner.ranked(CUDA, p, CARDS["h100"])[0].kernel for p in problems}) > 1
    assert differs_without


def test_all_loaders_round_a_tf32_tie_alike():
    case = Case(channels=32, filters=16, sizes=(16, 16), padding=1, mode="tf32", batch_invariant=True)
    runner, results = Emulator(), {}
    for each, loader in (case, TRANSPOSING), (replace(case, input=replace(FIRST, offset=1)), REGISTERS):
        arrays = each.arrays("integers")
        choice = next(choice for choice in runner.choices(each, "wgmma") if choice.spec.config.loader == loader)
        arrays["input"].array[...] = 1 + 2**-11
        runner.run(choice, arrays)
        results[choice.spec.config.loader] = arrays["output"].array
    by_tma, by_threads = results.values()
    assert (by_tma == by_threads).all()


@pytest.mark.parametrize("card", ["h100", "a100"])
def test_a_batch_invariant_plan_keeps_its_family_whatever_it_is_called_with(card):
    runner = Emulator(card)
    for channels, side, order in (3, 224, FIRST), (32, 56, LAST):
        case = Case(batch=8, channels=channels, filters=64, sizes=(side, side), padding=1, mode="fp16", input=order)
        case = replace(case, batch_invariant=True)
        others = replace(case, residual=FIRST, bias=FIRST), replace(case, output=FIRST), replace(case, output=LAST)
        assert {runner.choices(other)[0].kernel for other in others} == {runner.choices(case)[0].kernel}


def test_absurd_strides_and_filters_are_refused_or_left_to_the_general_kernel():
    far = 700_000_000
    case = Case(sizes=(2, 16), taps=(2, 1), stride=(far, 1), padding=((0, far), (0, 0)), mode="fp16")
    assert "strides are at most" in Emulator().why_not(case, "wgmma")
    assert not Emulator().why_not(case, "fma")
    huge = np.broadcast_to(np.float16(1), (1, 1, 46341, 46341))
    with pytest.raises(ValueError, match=r"weight has \(46341, 46341\) taps"):
        haloconv.plan(huge, huge)


@pytest.mark.parametrize("width", [96, 128])
def test_flat_pieces_of_a_pointwise_layer_go_by_the_tma(width):
    case = Case(batch=5, channels=72, filters=200, sizes=(1, width), taps=(1, 1), mode="fp16", residual=FIRST)
    runner = Emulator(sms=2)
    flat = {
        c.spec.config.shape: c
        for c in runner.choices(case, "wgmma")
        if (c.spec.config.shape.piece_rows, c.spec.config.loader) == (0, "TMA")
    }
    assert flat
    for choice in list(flat.values())[:2]:
        runner.check(case, choice, ["integers"])


@pytest.mark.parametrize("kernel", ["wgmma", "mma", "warp"])
@pytest.mark.parametrize("place", [Emulator, pytest.param(Gpu, marks=pytest.mark.gpu)])
def test_split_float32_keeps_every_bit_of_its_operands(place, kernel):
    case, runner = Case(channels=40, filters=40, sizes=(4, 16), taps=(1, 1), mode="fp32"), place()
    if reason := runner.why_not(case, kernel):
        pytest.skip(reason)
    arrays = case.arrays("floats")
    x, w = arrays["input"].array, arrays["weight"].array
    x *= np.exp2(np.linspace(-108, 124, 16)).astype(np.float32)
    x[0, 0, 0, 0], w[..., 0, 0] = np.finfo(np.float32).max, np.eye(40)
    runner.run(runner.choices(case, kernel)[0], arrays)
    assert (arrays["output"].array == x).all()
