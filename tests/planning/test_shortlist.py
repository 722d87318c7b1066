"""A layer has a few kernels, which serve all its sizes and alignments."""

import os
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from cases import FIRST, LAST, Case, Layout
from runners import Emulator, Gpu

from haloconv import _backends
from haloconv._backends.cuda.common.target import CARDS
from haloconv._backends.vulkan.pieces import Split
from haloconv._backends.vulkan.target import Target
from haloconv._core.layers import layer_of, sized
from haloconv._planning import planner
from haloconv._planning.shortlist import shortlist

CUDA, VULKAN = _backends.load("cuda"), _backends.load("vulkan")
NHWC = {"input": LAST, "weight": LAST}
LAYERS = {
    "3x3": Case(channels=256, filters=256, padding=1, mode="fp16"),
    "3x3_nhwc_fused": Case(channels=256, filters=128, padding=1, mode="bf16", scale=FIRST, residual=LAST, **NHWC),
    "1x1": Case(channels=192, filters=64, taps=(1, 1), mode="fp16"),
    "1x1_strided_tf32": Case(channels=64, filters=128, taps=(1, 1), stride=2, mode="tf32"),
    "depthwise": Case(channels=1, filters=1, groups=96, padding=1, mode="fp16"),
    "stem_fp32": Case(channels=3, filters=64, taps=(7, 7), stride=2, padding=3),
    "1d": Case(channels=128, filters=128, sizes=(8,), taps=(7,), dilation=3, padding=9, mode="fp16"),
    "3d": Case(channels=96, filters=96, sizes=(4, 4, 4), taps=(3, 3, 3), padding=1, mode="bf16"),
    "gradient": Case(channels=64, filters=64, padding=1, mode="bf16", operation="filter_gradient"),
}


def problems(case, count):
    """Of all sizes and alignments. They have no memory, so they can be large."""
    layer, generator = layer_of(case.problem), random.Random(0)
    for _ in range(count):
        longest = 8.5 if len(case.sizes) > 1 else 14
        sizes = [round(2 ** generator.uniform(1.6, longest)) for _ in case.sizes]
        sizes = [size + -size % generator.choice([1, 2, 8, 64]) for size in sizes]
        yield sized(layer, generator.choice([1, 1, 2, 32]), sizes, aligned=generator.random() < 0.8)


@pytest.mark.parametrize("card", ["h100", "rtx4090"])
@pytest.mark.parametrize("case", LAYERS.values(), ids=LAYERS)
def test_a_layer_needs_at_most_six_cuda_kernels(case, card):
    launches = [planner.choose(CUDA, problem, CARDS[card]).launch for problem in problems(case, 80)]
    stubs = {launch.stub.replace("Index = i64", "Index = int") for launch in launches}
    assert 1 < len(stubs) <= 6


@pytest.mark.parametrize("name", ["3x3", "1x1", "depthwise"])
def test_a_layer_needs_at_most_six_shaders(name):
    target, sources = Target("GPU", "discrete", 2**30, 49152, 1024, 65535, staging_bytes=2**30), set()
    for problem in problems(LAYERS[name], 80):
        piece = next(iter(Split(problem, target, on_host=False)))
        sources.add(planner.choose(VULKAN, problem, target).dispatch(piece).source)
    assert 1 < len(sources) <= 6


def test_a_choice_does_not_depend_on_what_came_before(tmp_path, monkeypatch):
    cases = list(problems(LAYERS["3x3"], 20))
    forwards = [planner.choose(CUDA, problem, CARDS["h100"]).launch for problem in cases]
    shortlist.cache_clear()
    monkeypatch.setenv("HALOCONV_CACHE_DIR", str(tmp_path))
    assert [planner.choose(CUDA, problem, CARDS["h100"]).launch for problem in cases[::-1]] == forwards[::-1]


def test_another_process_reads_the_list_and_finds_it_equal_to_its_own(tmp_path):
    script = """if 1:
        import sys
        from cases import Case
        from haloconv._backends import cuda
        from haloconv._backends.cuda.common.target import CARDS
        from haloconv._core.layers import layer_of
        from haloconv._planning import planner
        if sys.argv[1] == "second":
            del cuda.candidates
        choice = planner.choose(cuda, Case(channels=64, filters=64, mode="fp16").problem, CARDS["h100"])
        assert choice.spec.layer in {layer_of(choice.problem)}
        print(choice.launch.stub)
    """
    environment = os.environ | {"HALOCONV_CACHE_DIR": str(tmp_path)}
    first, second = (
        subprocess.check_output([sys.executable, "-c", script, run], env=environment | {"PYTHONHASHSEED": str(seed)})
        for seed, run in enumerate(("first", "second"))
    )
    assert first == second


def test_a_new_size_searches_no_candidates(monkeypatch):
    first, *others = problems(LAYERS["1x1"], 30)
    planner.choose(CUDA, first, CARDS["h100"])
    monkeypatch.delattr(CUDA, "candidates")
    assert all(planner.choose(CUDA, problem, CARDS["h100"]).kernel for problem in others)


@pytest.mark.parametrize(
    "layout", [FIRST, LAST, Layout(margin=3), Layout(step=2), Layout("channels_last", margin=8)], ids=repr
)
def test_a_probe_is_of_its_layer(layout):
    layer = layer_of(Case(2, sizes=(9, 10), stride=2, input=layout, output=layout, scale=FIRST, upsample=2).problem)
    probe = sized(layer, 3, (12, 5))
    assert layer_of(probe) == layer and probe.input.shape == (3, 8, 12, 5)


@pytest.mark.parametrize("runner", [Emulator, pytest.param(Gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("taps", [(3, 3), (1, 1)])
def test_a_spec_runs_every_size_that_it_binds(taps, runner):
    case, runner = (
        Case(channels=136, filters=72, taps=taps, padding=taps[0] // 2, mode="fp16", residual=FIRST),
        runner(sms=5),
    )
    for batch, sizes in (1, (3, 64)), (3, (7, 7)), (2, (5, 28)), (1, (2, 2)):
        resized = replace(case, batch=batch, sizes=sizes)
        choices = runner.listed(resized, "mma" if runner.why_not(case, "wgmma") else "wgmma")
        assert choices
        for choice in choices:
            runner.check(resized, choice, ["integers"])


def test_the_cost_models_choose_well_among_their_timings():
    """It also shows that the stored timings still name today's specs."""
    script = Path(__file__).parents[2] / "benchmarks" / "calibration" / "fit.py"
    report = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True, check=True).stdout
    rows = re.findall(r"(\d+) timings.* regret ([\d.]+)%", report)
    assert len(rows) == 7
    assert all(int(count) > 500 and float(regret) < 3 for count, regret in rows)
