"""Halo kernels that pack their own filter.

The emulator runs one block after another, so there the first block packs every slice. Only a GPU makes them wait.
"""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from cases import FIRST, LAST, Case, Layout
from runners import Emulator, Gpu, cheapest_of_each, hopper

import haloconv
from haloconv._backends.cuda.common.program import CudaProgram
from haloconv._backends.cuda.halo.packing import Slices
from haloconv._backends.cuda.halo.spec import HaloChoice
from haloconv._bench import case_files
from haloconv._bench.cases import GGML_MODES
from haloconv._planning import planner

KERNELS = "wgmma", "mma"
OIHW = Case(batch=2, channels=32, filters=40, sizes=(17, 40), padding=1, mode="fp16")
CASES = {
    "oihw": OIHW,
    "split": replace(OIHW, mode="fp32", channels=16, filters=24, bias=FIRST, residual=FIRST),
    "padded_channels": replace(OIHW, mode="tf32", channels=5),
    "misaligned": replace(OIHW, mode="mixed", channels=16, filters=8, weight=Layout(offset=1, flipped=(3,))),
    "groups": replace(OIHW, channels=16, filters=16, groups=3, stride=2),
    "1d": replace(OIHW, mode="bf16", sizes=(600,), taps=(4,)),
    "3d": replace(OIHW, sizes=(3, 9, 24), taps=(2, 2, 2), channels=16),
    "one_slice": replace(OIHW, channels=16, filters=1),
}


def own_packers(runner, case, kernel):
    choices = [choice for choice in runner.choices(case, kernel) if choice.packs_itself]
    return cheapest_of_each(choices, lambda choice: (choice.spec.config.loader, choice.grid.shared_tiles > 0))


def slices_of(choice):
    return Slices.of(choice.spec.layout, choice.spec.pack_tasks, choice.grid.blocks)


@pytest.fixture
def at_any_cost(monkeypatch):
    monkeypatch.setattr(Slices, "suit", lambda slices, tasks, seconds: True)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name, kernel, at_any_cost):
    runner, case = Emulator(sms=3), CASES[name]
    choice = own_packers(runner, case, kernel)[0]
    for runner.packs_ahead in False, True:
        runner.check(case, choice, ["integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("sms", [3, 64])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, kernel, sms, at_any_cost):
    runner, case = hopper(Gpu(sms=sms)) if kernel == "wgmma" else Gpu(sms=sms), CASES[name]
    for choice in own_packers(runner, case, kernel):
        for runner.packs_ahead in False, True:
            runner.check(case, choice)


@pytest.mark.parametrize("slices", [15, 16, 17, 33])
def test_slices_around_a_whole_word_of_marks(slices):
    runner, case = (
        Emulator(sms=slices),
        replace(OIHW, batch=40, channels=8, filters=2 * slices, sizes=(4, 8), taps=(2, 4)),
    )
    choice = next(c for c in runner.choices(case, "wgmma") if c.packs_itself and slices_of(c).number == slices)
    runner.check(case, choice, ["integers"])


def test_with_64_bit_indices_and_several_passes(monkeypatch, at_any_cost):
    monkeypatch.setattr(HaloChoice, "is_large", True)
    runner, case = Emulator(sms=2), replace(OIHW, channels=24)
    choice = own_packers(runner, case, "wgmma")[0]
    assert slices_of(choice).passes > 1 and "Index = i64" in choice.launch.stub
    runner.check(case, choice, ["integers"])


def launches_of_a_call(problem):
    runner, names = Emulator(), []
    choice = planner.choose(runner.backend, problem, runner.target, None)
    program = CudaProgram(choice, lambda launch: lambda addresses, stream: names.append(launch.name))
    addresses = dict.fromkeys((*problem.arrays, "workspace"), 0)
    program.pack_and_run(addresses, 0, 0) if choice.packing else program.run(addresses, 0)
    return [name.removeprefix("haloconv_") for name in names]


@pytest.mark.parametrize("mode", GGML_MODES.values(), ids=GGML_MODES)
def test_a_vaes_layers_take_one_launch_each(mode):
    assert {len(launches_of_a_call(case.problem(mode))) for case in case_files.suite("vae")} == {1}


@pytest.mark.parametrize(
    "changes",
    [
        {"channels": 1280, "filters": 1280, "sizes": (8, 8), "mode": "fp32"},
        {"batch": 2, "channels": 640, "filters": 640, "sizes": (64, 64), "stride": 2, "mode": "fp32"},
        {"input": LAST, "taps": (4, 4)},
        {"weight": Layout("hwio"), "mode": "fp32"},
        {"mode": "fp16_fp8"},
        {"upsample": 2},
    ],
)
def test_others_are_packed_by_a_launch_of_their_own(changes):
    case = replace(Case(channels=128, filters=128, sizes=(256, 256), padding=1, mode="fp16"), **changes)
    assert launches_of_a_call(case.problem) == ["pack", "halo"]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS)
def test_with_more_blocks_than_the_gpu_holds(kernel):
    """So the first ones wait in vain, and then share out the others' slices."""
    sms = 5 * Gpu().target.sms
    runner = hopper(Gpu(sms=sms)) if kernel == "wgmma" else Gpu(sms=sms)
    case = replace(OIHW, batch=8, channels=72, filters=256, sizes=(64, 96))
    choice = next(c for c in runner.choices(case, kernel) if c.packs_itself and not c.grid.shared_tiles)
    assert slices_of(choice).number > Gpu().target.sms * choice.spec.config.resident
    runner.check(case, choice, ["integers"])


def layer_on_the_gpu(filters):
    x = torch.randint(-2, 3, (2, 128, 96, 128), device="cuda").half()
    weights = torch.randint(-2, 3, (filters, 128, 128, 4, 4), device="cuda").half()
    plan = haloconv.plan(x, weights[0])
    assert plan._call.choice.packs_itself
    return plan, x, weights, [F.conv2d(x.double(), w.double()).half() for w in weights]


@pytest.mark.gpu
def test_a_graph_sees_each_new_filter():
    """Its replays have one token and one scratch, where the last filter still lies."""
    plan, x, weights, expected = layer_on_the_gpu(3)
    graph, w = torch.cuda.CUDAGraph(), weights[0].clone()
    plan(x, w)
    with torch.cuda.graph(graph):
        y = plan(x, w)
    wrong = 0
    for i in range(600):
        w.copy_(weights[i % 3])
        graph.replay()
        wrong += (y != expected[i % 3]).sum()
    assert not wrong


@pytest.mark.gpu
def test_streams_that_compete_for_the_sms():
    plan, x, weights, expected = layer_on_the_gpu(3)
    streams, wrong = [torch.cuda.Stream(priority=-i) for i in range(4)], torch.zeros(4, device="cuda")
    plan(x, weights[0])
    graphs = [torch.cuda.CUDAGraph() for _ in streams]
    for number, (graph, stream) in enumerate(zip(graphs, streams, strict=True)):
        with torch.cuda.graph(graph, stream=stream):
            for i in range(number, number + 30):
                wrong[number] += (plan(x, weights[i % 3]) != expected[i % 3]).sum()
    for graph, stream in list(zip(graphs, streams, strict=True)) * 20:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert not wrong.any()
