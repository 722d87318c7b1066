"""The benchmark's pieces. The code that runs on a GPU is device-neutral PyTorch, and runs here on the CPU too."""

import csv
import json
import runpy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from haloconv._arrays import Device
from haloconv._bench import (
    case_files,
    exact,
    ggml_logs,
    jobs,
    peers,
    plot,
    roofline,
    runner,
    timing,
    verify,
)
from haloconv._bench.cases import GGML_MODES, MODES, OPERATIONS, Case
from haloconv._bench.machine import Machine, open_machine
from haloconv._bench.results import Entry, LayerRun, Result, summarise
from haloconv._bench.workload import Workload, compile_plans
from haloconv._core import reference
from haloconv._core.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("one_thread")

TORCH, NUMPY = Machine(Device("cpu"), torch), Machine(Device("cpu"))
MACHINES = pytest.mark.parametrize("machine", [TORCH, NUMPY], ids=["torch", "numpy"])
FP32 = MODES["fp32"]
AWKWARD = Case(3, 4, 11, 9, 6, 3, 2, (2, 1), (4, 1), (1, 2), 2)  # its first outputs see nothing but padding
POINTWISE = Case(2, 8, 5, 3, 6, 1, 1)
CASES = [
    AWKWARD,
    POINTWISE,
    Case(2, 8, 1, 1, 6, 1, 1),
    Case(2, 1, 4, 5, 3, 1, 1),
    Case(2, 4, 6, 6, 4, 1, 1, stride=(2, 2)),
    Case(2, 4, 6, 5, 3, 3, 2, cwhn=True, weight_offset=3),
    Case(2, 4, 6, 5, 3, 1, 1, cwhn=True),
    Case(2, 4, None, 5, 3, None, 1),
    Case(2, 4, 3, 5, 3, 1, 1, d=2, t=1),
]
LINE = Case(2, 4, None, 12, 6, None, 3, (2,), (1,), (2,), 2)
VOLUME = Case(2, 4, 6, 7, 6, 3, 2, (1, 2, 3), (1, 1, 0), (2, 1, 1), 2, d=4, t=2)
EVERY_OPERATION = [
    replace(layer, op=op, output_padding=tuple(step - 1 for step in layer.stride) if op == "transposed" else ())
    for layer in (LINE, AWKWARD, VOLUME)
    for op in OPERATIONS
]
OPERATION_CASES = pytest.mark.parametrize("case", EVERY_OPERATION, ids=lambda case: f"{case.op}-{case.rank}d")


@dataclass(frozen=True)
class GpuPeers(Machine):
    """CPU tensors, with the peers that a GPU would get."""

    free_bytes: float = 2**30
    is_cuda = True

    def available_bytes(self):
        return self.free_bytes


def exact_result(workload):
    input, weight = (np.asarray(workload.machine.float64(array)) for array in (workload.input, workload.weight))
    result = reference.sums_of(workload.case.problem(workload.mode), input, weight).astype(np.float32)
    return torch.from_numpy(result) if workload.machine.torch else result


@MACHINES
def test_ggml_arrays_lie_as_ggml_has_them(machine):
    workload = Workload.random(Case(2, 4, 6, 5, 7, 3, 2, cwhn=True, weight_offset=3), GGML_MODES["f16"], machine)
    problem = workload.plan()._call.problem
    assert problem == workload.case.problem(workload.mode)
    assert (problem.input.dtype, problem.input.strides) == ("float32", (6 * 5 * 4, 1, 5 * 4, 4))
    assert (problem.weight.dtype, problem.weight.strides) == ("float16", (1, 7, 2 * 4 * 7, 4 * 7))
    assert (problem.weight.alignment, problem.precision) == (2, "half")


@pytest.mark.parametrize("machine", [GpuPeers(Device("cpu"), torch), TORCH, NUMPY], ids=["gpu", "torch", "numpy"])
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_every_peer_convolves(mode, machine):
    for case in CASES:
        workload = Workload.random(case, mode, machine)
        calls, notes = peers.peers(workload, peers.families(machine))
        outputs = {name: call() for name, call in calls.items()}
        assert outputs and not notes
        assert {output.dtype for output in outputs.values()} == {workload.input.dtype}
        assert verify.check_all(workload, outputs, peers=outputs) == dict.fromkeys(outputs)


@OPERATION_CASES
@pytest.mark.parametrize("mode", ["fp32", "mixed", "bf16-nhwc"])
def test_the_library_peer_does_every_operation_in_the_modes_order(case, mode):
    if (case.op, mode) == ("filter_gradient", "mixed"):
        mode = "tf32"
    workload = Workload.random(case, MODES[mode], GpuPeers(Device("cpu"), torch))
    outputs = {name: call() for name, call in peers.peers(workload, ["cudnn"])[0].items()}
    assert len(outputs) == 1 + (mode == "mixed")
    assert verify.check_all(workload, outputs, peers=outputs) == dict.fromkeys(outputs)
    if case.rank < 3 and mode == "bf16-nhwc":  # in 3D, PyTorch's own loops for the CPU are channels-first
        assert outputs["cuDNN"].stride(1) == 1


@OPERATION_CASES
def test_our_call_and_plan_do_every_operation(case):
    workload = Workload.random(case, MODES["nhwc32"], TORCH)
    plan = workload.plan()
    assert plan._call.problem == case.problem(workload.mode) and plan._call.problem.input.strides[1] == 1
    outputs = {"call": workload.call()(), "plan": workload.call_of(plan)()}
    assert outputs["call"].data_ptr() != outputs["plan"].data_ptr()
    assert verify.check_all(workload, outputs) == dict.fromkeys(outputs)


def test_numpy_has_a_peer_for_every_rank_and_a_note_for_other_operations():
    for case in EVERY_OPERATION:
        workload = Workload.random(case, FP32, NUMPY)
        calls, notes = peers.peers(workload, ["im2col"])
        if case.op == "conv":
            assert verify.check(workload, calls["NumPy im2col"]()) is None
        else:
            assert not calls and notes[0].startswith("no peer ran")


@MACHINES
@OPERATION_CASES
def test_the_check_covers_every_operation_in_small_slabs(monkeypatch, machine, case):
    monkeypatch.setitem(exact.SLAB_ELEMENTS, "cpu", 100)
    workload = Workload.random(case, FP32, machine)
    assert verify.check(workload, exact_result(workload)) is None
    assert verify.check(workload, exact_result(workload) + 1).endswith(f"; {case.outputs} of {case.outputs} are wrong")
    output, last = exact_result(workload), tuple(size - 1 for size in case.shapes[2])
    output[last] += 1e-3
    assert verify.check(workload, output).startswith(f"element {last} is ")


def test_the_gradients_cost_what_their_layer_does():
    assert {replace(VOLUME, op=op).flops for op in OPERATIONS if op != "transposed"} == {VOLUME.problem(FP32).flops}
    transposed = replace(VOLUME, op="transposed")
    assert transposed.flops == transposed.problem(FP32).flops


@pytest.mark.parametrize(("mode", "backend", "reason"), [("mixed", "cpu", "one dtype"), ("fp32", "vulkan", "Vulkan")])
def test_a_filter_gradient_that_cannot_run_is_left_out_with_a_note(mode, backend, reason):
    notes, gradient = [], replace(LINE, op="filter_gradient")
    assert jobs.list_jobs([gradient, LINE], [MODES[mode]], FP32, backend, notes.append) == [(LINE, MODES[mode])]
    assert len(notes) == 1 and "1 case was left out" in notes[0] and reason in notes[0]
    with pytest.raises(ArgumentError, match=reason):
        jobs.list_jobs([gradient], [MODES[mode]], FP32, backend, pytest.fail)


@pytest.mark.parametrize(
    ("case", "mode", "names"),
    [
        (AWKWARD, "fp16", ["cuDNN", "im2col"]),
        (AWKWARD, "nhwc", ["cuDNN"]),
        (VOLUME, "fp16", ["cuDNN"]),
        (replace(POINTWISE, op="input_gradient"), "fp16", ["cuDNN"]),
        (POINTWISE, "nhwc", ["cuDNN", "cuBLAS"]),
        (POINTWISE, "mixed", ["cuDNN TF32", "cuDNN cast", "cuBLAS TF32", "cuBLAS cast"]),
    ],
)
def test_a_gpus_peers(case, mode, names):
    machine = GpuPeers(Device("cpu"), torch)
    assert list(peers.peers(Workload.random(case, MODES[mode], machine), peers.families(machine))[0]) == names


def test_im2col_is_left_out_with_a_note_where_it_would_not_fit():
    workload = Workload.random(AWKWARD, FP32, GpuPeers(Device("cpu"), torch, free_bytes=1000))
    calls, notes = peers.peers(workload, ["cudnn", "im2col"])
    assert list(calls) == ["cuDNN"] and "would not fit" in notes[0]


@pytest.mark.parametrize(("mode", "precision"), [("fp32", "ieee"), ("tf32", "tf32"), ("mixed", "tf32")])
def test_peer_settings_are_set_and_restored(mode, precision):
    def flags():
        backends = torch.backends
        return backends.cudnn.benchmark, backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision

    before = flags()
    with peers.settings(MODES[mode], TORCH):
        assert flags() == (True, precision, precision)
    assert flags() == before


@MACHINES
@pytest.mark.parametrize("slab_elements", [40, 200, 1000, 10**6])
@pytest.mark.parametrize("error", [1e-3, np.nan, np.inf])
def test_the_check_finds_the_first_wrong_element_in_any_slab(monkeypatch, machine, slab_elements, error):
    monkeypatch.setitem(exact.SLAB_ELEMENTS, "cpu", slab_elements)
    workload = Workload.random(AWKWARD, FP32, machine)
    output = exact_result(workload)
    assert verify.check(workload, output) is None
    for at in (2, 5, 8, 8), (1, 3, 0, 0), (1, 2, 7, 4):
        output[at] += error
    fault = verify.check(workload, output)
    assert fault.startswith("element (1, 2, 7, 4) is ") and fault.endswith(f"3 of {AWKWARD.outputs} are wrong")


def test_the_check_holds_peers_to_a_looser_bound_and_everyone_to_the_shape():
    workload = Workload.random(AWKWARD, FP32, TORCH)
    near, far = exact_result(workload) + 1e-4, exact_result(workload) + 1e-1
    outputs = {"ours": near, "near": near, "far": far, "short": near[:1]}
    verdicts = verify.check_all(workload, outputs, peers=["near", "far", "short"])
    assert [name for name, fault in verdicts.items() if fault] == ["ours", "far", "short"]


def test_the_floor_is_the_slower_of_arithmetic_and_traffic():
    traffic = 4 * (2 * 8 * 15 + 6 * 8 + 2 * 6 * 15)
    assert roofline.Roofline({"fp32": 1.0}, 1e9).floor_seconds(POINTWISE, FP32, TORCH) == 2 * 2 * 6 * 15 * 8
    assert roofline.Roofline({"fp32": 1e9}, 1.0).floor_seconds(POINTWISE, FP32, TORCH) == traffic
    gpu = GpuPeers(Device("cpu"), torch)
    assert roofline.Roofline({"fp16": 2.0}, 1e9).floor_seconds(POINTWISE, MODES["mixed"], gpu) == POINTWISE.flops / 2


def test_compiling_ahead_builds_every_plan(monkeypatch):
    built = []
    monkeypatch.setattr("haloconv._backends.cpu.build", lambda choice, ordinal: built.append(choice))
    plans = list(runner.plans([(POINTWISE, FP32), (AWKWARD, FP32)], TORCH, ["plain"]))
    assert len(list(compile_plans(plans))) == 4
    assert sorted(map(id, built)) == sorted(id(plan._call.choice) for plan in plans)


@pytest.mark.parametrize(("others_seconds", "noted"), [(0, False), (1000, True)])
def test_a_busy_processor_is_noted(monkeypatch, others_seconds, noted):
    monkeypatch.setitem(timing.ROUNDS, "cpu", 1)
    monkeypatch.setattr(runner, "other_programs_seconds", iter([0, others_seconds]).__next__)
    found = runner.measure(POINTWISE, FP32, TORCH, (), roofline.Roofline({"fp32": 1e9}, 1e9))
    assert any("other programs" in note for note in found.notes) == noted


def test_only_the_longest_filters_are_timed_without_cudnns_search():
    unsearched = [case.name for case in case_files.suite("odd") if not peers.is_searched(case)]
    assert unsearched == ["istft_1024_hop256", "istft_4096_hop1024"]
    with peers.settings(MODES["tf32"], TORCH, search=False):
        assert not TORCH.torch.backends.cudnn.benchmark


def test_the_default_on_a_cpu_samples_every_suite():
    cases = jobs.default_cases(NUMPY)
    assert {case.suite for case in cases} == set(case_files.SUITES) - {"odd"}  # none of whose layers is light
    assert {case.op for case in cases} == {"conv", "input_gradient", "filter_gradient"}


def result(name, ours, peer=None, plain=None, fault=None):
    times = [("haloconv", "ours", ours), ("cuDNN", "peer", peer), ("plain", "baseline", plain)]
    entries = [Entry(who, role, seconds, 41, 9e-6, 0, None) for who, role, seconds in times if seconds]
    entries[0] = replace(entries[0], fault=fault)
    return Result(replace(POINTWISE, name=name, suite=name[:1]), FP32, "halo", 0.5, tuple(entries))


def run_of(*results):
    return LayerRun("a GPU", {"haloconv": "0"}, roofline.Roofline({"fp32": 1e12}, 1e9), results=list(results))


def test_the_summary_counts_peers_alone_and_shows_the_worst():
    results = [result("a1", 1, 8, plain=0.1), result("a2", 2, 1, fault="bad"), result("a3", 1, plain=9)]
    (summary,) = summarise(results)
    assert summary.speedup == pytest.approx(2)
    assert (summary.layers, summary.compared, summary.losses, summary.wrong) == (3, 2, 1, 1)
    assert (summary.worst_speedup, summary.worst_layer) == (0.5, "a2")


def test_each_operation_has_its_own_mean_and_its_own_panel():
    forward, other = result("a1", 1, 2), result("a1", 1, 8)
    run = run_of(forward, replace(other, case=replace(other.case, op="input_gradient")))
    assert {each.op: each.speedup for each in summarise(run.results)} == pytest.approx({"conv": 2, "input_gradient": 8})
    assert [axes.get_title("left") for axes in plot.draw(run).axes[::2]] == ["a", "a, input_gradient"]


def test_the_summary_script_keeps_operations_apart_and_names_as_text(tmp_path, capsys):
    forward, other = result(r"$\no|nsense$", 1, 2), result("$1", 1, 8)
    gradient = replace(other, case=replace(other.case, op="input_gradient"))
    run_of(forward, forward, gradient, result("$alone", 1)).save(tmp_path / "run.json")
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "summarise.py"))
    script["main"](tmp_path / "plot.png", tmp_path / "run.json")
    out, err = capsys.readouterr()
    assert out.splitlines()[2:] == [
        r"| `$` | `fp32` | 2.00 | 0 of 2 | 2.00 | `$\no\|nsense$` |",
        "| `$, input_gradient` | `fp32` | 8.00 | 0 of 1 | 8.00 | `$1` |",
    ]
    assert "$alone, fp32 had no peer" in err


def test_ggml_lines_are_as_ggml_prints_them_and_read_back():
    case = Case(16, 256, 19, 19, 4096, 4, 4)
    line = ggml_logs.ggml_line(case, MODES["mixed"], 41, 24946.49e-6)
    assert line == (
        "  CONV_2D(ne_input=[19,19,256,16],ne_kernel=[4,4,256,4096],type_kernel=f16,stride0=1,stride1=1,padding0=0,"
        "padding1=0,dilation0=1,dilation1=1,cwhn=0): 41 runs - 24946.49 us/run - 137.42 GFLOP/run - 5.51 TFLOPS"
    )
    odd = replace(AWKWARD, groups=1, cwhn=True, weight_offset=5, mode=GGML_MODES["bf16"], suite="log")
    assert case_files.parse(ggml_logs.ggml_call(odd, odd.mode), "log", pytest.fail) == [odd]


def test_names_stay_text(tmp_path):
    names = ["=1+1", "[bold]x[/red]", r"$\nonsense$", "\x1b[2Jcleared"]
    run = run_of(*(result(name, 1, 2) for name in names))
    for suffix in "csv", "json":
        run.save(tmp_path / f"run.{suffix}")
    plot.draw(run).savefig(tmp_path / "run.png")  # drawing would raise on the mathtext
    rows = list(csv.DictReader((tmp_path / "run.csv").read_text().splitlines()))
    assert [row["name"] for row in rows[::2]] == ["'=1+1", *names[1:]]
    assert [layer["name"] for layer in json.loads((tmp_path / "run.json").read_text())["layers"]] == names
    assert [found.lines().plain.split("\n")[0] for found in run.results] == [*names[:3], "?[2Jcleared"]


def test_the_plot_has_a_row_for_each_layer_and_a_point_for_each_mode():
    first = [result("a1", 1, 2), result("a1", 1, 3), result("a2", 1, 0.5, fault="bad")]
    second = [replace(found, mode=MODES["fp16"]) for found in first]
    axes = plot.draw(run_of(*first, *second)).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a1", "a1", "WRONG  a2"]
    assert [line.get_xydata().tolist() for line in axes.lines[:2]] == [[[2, 0], [3, 1], [0.5, 2]]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_every_contender_is_right_from_a_replayed_graph(mode):
    machine = open_machine("cuda")
    ceilings = roofline.Roofline(dict.fromkeys(MODES, 1e12), 1e12)
    for case in Case(2, 64, 20, 24, 64, 3, 3, padding=(1, 1)), Case(2, 64, 14, 14, 32, 1, 1):
        found = runner.measure(case, mode, machine, runner.contenders(machine), ceilings)
        assert {entry.role for entry in found.entries} == {"ours", "peer", "baseline"}
        assert [entry.fault for entry in found.entries] == [None] * len(found.entries)


@pytest.mark.gpu
@OPERATION_CASES
@pytest.mark.parametrize("mode", ["fp32", "bf16-nhwc"])
def test_every_operation_is_right_from_a_replayed_graph(case, mode):
    ceilings = roofline.Roofline(dict.fromkeys(MODES, 1e12), 1e12)
    found = runner.measure(case, MODES[mode], open_machine("cuda"), ["cudnn"], ceilings)
    assert [(entry.name, entry.fault) for entry in found.entries] == [("haloconv", None), ("cuDNN", None)]
