"""The commands, as a user runs them."""

import csv
import io
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import haloconv
from haloconv import _cli
from haloconv._bench import case_files, roofline, runner, timing
from haloconv._bench.cases import MODES, Case
from haloconv._bench.machine import cuda_backend, open_machine
from haloconv._bench.workload import Workload

ROW = "1 4 6 7 8 3 3 1 1 6 7"
TABLE = "n,c,h,w,k,r,s,pad,name\n1,4,6,7,8,3,3,1,[red]first\n1,4,6,7,8,1,1,0,second\n"
OPERATIONS = """\
op,n,c,d,h,w,k,t,r,s,stride,pad
filter_gradient,2,4,,6,7,8,,3,3,2,1
conv,1,4,,,9,8,,,3,1,1
input_gradient,2,4,,6,7,8,,3,3,2,1
conv,1,4,3,6,7,8,3,3,3,1,1
transposed,1,4,,6,7,8,,2,2,2,0
"""


@pytest.fixture
def run(capsys, monkeypatch, tmp_path, one_thread):
    """Runs a command in an empty folder but for layers.csv, with the least of timing."""
    monkeypatch.chdir(tmp_path)
    for console in _cli.console.stdout, _cli.console.stderr:  # they read COLUMNS at import
        monkeypatch.setattr(console, "_width", 80)
    monkeypatch.setitem(roofline.COPY_BYTES, "cpu", 4096)
    monkeypatch.setattr(roofline.cpu, "peak_flops_per_second", lambda: 1e11)  # the run without PyTorch measures it
    monkeypatch.setattr(timing, "_LOOP_SECONDS", 0)
    monkeypatch.setattr(timing, "_SETTLE_SECONDS", 0)
    Path("layers.csv").write_text(TABLE)

    def run(command):
        with pytest.raises(SystemExit) as caught:
            _cli.main(command.split())
        return caught.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def wrong_corner(monkeypatch):
    real = haloconv.conv2d

    def conv2d(*arguments, **options):
        result = real(*arguments, **options)
        result[0, 7, 5, 6] += 0.5
        return result

    monkeypatch.setattr(haloconv, "conv2d", conv2d)


def test_bench_prints_and_saves(run):
    status, out, err = run("bench layers.csv --device cpu --output r.csv --output r.json --output r.svg")
    assert (status, err) == (0, "")
    assert max(map(len, out.splitlines())) <= 80
    assert "[red]first" in out and out.count("best peer") == 2 and out.count(" ok\n") == 12

    document = json.loads(Path("r.json").read_text())
    rows = list(csv.DictReader(Path("r.csv").read_text().splitlines()))
    assert document["format_version"] == 1 and {row["format_version"] for row in rows} == {"1"}
    assert [row["contender"] for row in rows[:6]] == ["haloconv", "oneDNN", "im2col", "ONNX Runtime", "ncnn", "plain"]
    assert "over the fastest of oneDNN, im2col, ONNX Runtime, ncnn, GEMM on" in " ".join(out.split())
    ours, *peers, _ = (contender["time_us"] for contender in document["layers"][0]["contenders"])
    assert document["layers"][0]["speedup"] == pytest.approx(min(peers) / ours, rel=1e-4)
    assert f"{document['summary'][0]['speedup']:.2f}x" in out.splitlines()[-1] + out.splitlines()[-2]
    assert "<svg" in Path("r.svg").read_text()


def test_bench_runs_the_chosen_contenders_and_modes(run):
    assert run(f"bench {ROW} --device cpu --against onednn --mode tf32,fp32 --output r.csv")[0] == 0
    rows = csv.DictReader(Path("r.csv").read_text().splitlines())
    assert [(row["mode"], row["contender"]) for row in rows] == [
        (mode, contender) for mode in ("tf32", "fp32") for contender in ("haloconv", "oneDNN")
    ]


def test_bench_runs_every_operation_and_saves_a_case_file(run):
    Path("all.csv").write_text(OPERATIONS)
    status, out, err = run("bench all.csv --device cpu --against onednn --output r.csv --output r.json")
    assert (status, err) == (0, "") and out.count(" ok\n") == 10 and "\nall.csv, filter_gradient, fp32\n" in out
    assert max(map(len, out.splitlines())) <= 80
    layers = {each["op"]: each["layers"] for each in json.loads(Path("r.json").read_text())["summary"]}
    assert layers == {"conv": 2, "transposed": 1, "input_gradient": 1, "filter_gradient": 1}
    given, saved = (case_files.load([name], lambda note: None) for name in ("all.csv", "r.csv"))
    assert {replace(case, name="", suite="all.csv") for case in saved} == set(given)


@pytest.mark.parametrize("command", ["check", "tune", "explain"])
def test_the_other_commands_take_every_operation(run, monkeypatch, command):
    monkeypatch.setattr("haloconv._planning.planner.MOST_TUNED", 1)
    monkeypatch.setattr("haloconv._planning.tuning_file.record", lambda *outcome: None)
    Path("all.csv").write_text(OPERATIONS)
    status, out, err = run(f"{command} all.csv --device cpu")
    assert not status and not err and out.count(", fp32") == 5
    assert "3x3_4to8_6x7_n2_s2_p1, filter_gradient, fp32" in out and "3x3x3_4to8_3x6x7_n1_p1, fp32" in out


def test_a_mixed_mode_leaves_out_filter_gradients_with_a_note(run):
    Path("all.csv").write_text(OPERATIONS)
    status, out, err = run("explain all.csv --device cpu --mode mixed")
    assert not status and out.count(", mixed") == 4 and err.startswith("note: all.csv in mixed: 1 case was left out")


def test_ggml_format_prints_nothing_else_and_is_a_case_file(run):
    status, out, _ = run("bench layers.csv --device cpu --format ggml --mode mixed")
    pattern = r"  CONV_2D\(.*type_kernel=f16.*\): \d+ runs - [\d.]+ us/run - [\d.]+ kFLOP/run - [\d.]+ [kMG]FLOPS\n"
    assert status == 0 and re.fullmatch(f"({pattern}){{2}}", out)
    Path("log.txt").write_text(out)
    assert run("check log.txt --device cpu")[1].startswith("3x3_4to8_6x7_n1_p1, mixed, cpu: Passed\n")


def test_a_run_that_is_cut_short_keeps_its_results(run, monkeypatch):
    real = runner.measure

    def measure(case, *rest):
        if case.name == "second":
            raise MemoryError("no room")
        return real(case, *rest)

    monkeypatch.setattr(runner, "measure", measure)
    status, _, err = run("bench layers.csv --device cpu --against none --output r.json")
    assert (status, err) == (2, "error: no room\n")
    assert len(json.loads(Path("r.json").read_text())["layers"]) == 1


def test_check_passes(run):
    assert run(f"check {ROW} --device cpu") == (0, "3x3_4to8_6x7_n1_p1, fp32, cpu: Passed\n", "")
    status, out, _ = run(f"check {ROW} --device cpu --mode all")
    assert status == 0 and out.endswith(f"Passed all {len(MODES)}\n")


@pytest.mark.parametrize("command", ["check", "bench", "bench --format ggml"])
def test_a_wrong_element_is_named_and_fails_the_command(run, wrong_corner, command):
    status, out, err = run(f"{command} {ROW} --device cpu")
    assert status == 1 and "element (0, 7, 5, 6) is " in out + err and "Passed" not in out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench vea", "'vea' is not a file, a suite (ggml,"),
        ("bench .", ". cannot be read"),
        ("bench layers.csv --mode fp4", "--mode='fp4' is not one of 'fp32',"),
        ("bench layers.csv --format xml", "--format='xml' is not one of 'table', 'ggml'"),
        ("bench layers.csv --device tpu", "--device tpu is not cpu, cuda, "),
        ("bench layers.csv --device cuda:99", "--device cuda:99"),
        ("bench layers.csv --device cpu --against cudnn", "on cpu, --against='cudnn' is not one of 'onednn',"),
        ("bench layers.csv --output ./layers.csv", "would overwrite an input"),
        ("bench layers.csv --output new.csv --output r.txt", "must end in one of .csv,"),
        ("bench layers.csv --output absent/r.csv", "cannot be written"),
        ("bench layers.csv --device cpu --format ggml --mode fp16", "--format ggml needs float32 input"),
        ("bench mobile --device cpu --format ggml", "CONV_2D has no groups"),
        ("bench video --device cpu --format ggml", "it is 3D conv"),
        ("check 1 2 3", "the 11 numbers N C H W K R S PAD STRIDE P Q, not 3"),
        ("check 1 4 6 7 8 3 3 1 1 6 6", "P and Q are 6 and 6, but the other sizes give 6 and 7"),
        ("check 9999 9999 9999 9999 1 1 1 0 1 9999 9999 --device cpu", "GiB free"),
        ("explain vae --card h1000", "--card='h1000' is not one of"),
        ("explain vae --card h100 --device cpu", "give one of them"),
    ],
)
def test_bad_arguments_get_one_line_before_anything_runs(run, command, message):
    status, out, err = run(command)
    assert (status, out) == (2, "")
    assert err.startswith("error: ") and message in err and err.count("\n") == 1
    assert os.listdir() == ["layers.csv"] and Path("layers.csv").read_text() == TABLE


@pytest.mark.parametrize("mode", ["fp32", "nhwc"])
def test_explain_prints_the_plan_that_real_arrays_get(run, mode):
    workload = Workload.uninitialised(Case(1, 4, 6, 7, 8, 3, 3, padding=(1, 1)), MODES[mode], open_machine("cpu"))
    expected = f"3x3_4to8_6x7_n1_p1, {mode}\n{workload.plan().explain()}\n"
    assert run(f"explain {ROW} --device cpu --mode {mode}") == (0, expected, "")


def test_a_name_that_the_output_cannot_encode_is_escaped(run, monkeypatch):
    Path("names.csv").write_text(TABLE.replace("second", "卷积"), encoding="utf-8")
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert not run("explain names.csv --device cpu")[0]
    assert rb"\u5377\u79ef, fp32" in stdout.buffer.getvalue()


def test_explain_plans_for_an_absent_gpu(run):
    status, out, _ = run("explain layers.csv --card H100")
    assert status == 0 and out.count("cuda (H100 SXM, sm_90a") == 2 and "second, fp16" in out


def test_info(run, monkeypatch, tmp_path):
    monkeypatch.setenv("HALOCONV_CACHE_DIR", str(tmp_path))
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "abc").write_bytes(bytes(2**19))
    status, out, _ = run("info")
    assert status == 0 and haloconv.__version__ in out and str(tmp_path) in out and "1, in 0.5 MiB" in out
    if os.name == "posix":  # on Windows a link takes a privilege
        (tmp_path / "kernels" / "gone").symlink_to("nowhere")
    status, out, _ = run("info")
    assert status == 0 and "cannot be read" in out


@pytest.mark.parametrize("is_a_bug", [False, True])
def test_only_a_wrong_result_exits_with_1(run, monkeypatch, is_a_bug):
    import torch

    monkeypatch.setattr(case_files, "load", lambda *_: 1 / 0 if is_a_bug else torch.empty(2**60, dtype=torch.uint8))
    status, _, err = run("explain vae")
    assert status == 2 and ("Traceback" in err) == is_a_bug


def test_a_closed_pipe_is_no_wrong_result():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "haloconv", "explain", *ROW.split(), "--card", "h100"]
    with open(writer, "wb") as pipe:
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (2, b"")


def test_a_gpu_without_pytorch_is_an_error_if_asked_for_and_a_note_if_not(run, monkeypatch):
    monkeypatch.setattr(cuda_backend(), "device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    status, _, err = run(f"check {ROW} --device cuda")
    assert status == 2 and "pip install torch" in err
    status, out, err = run(f"check {ROW}")
    assert status == 0 and "cpu: Passed" in out and err.startswith("note: using the CPU")


def test_the_module_benches_without_pytorch():
    script = """
import runpy, sys
sys.modules["torch"] = sys.modules["onnxruntime"] = sys.modules["ncnn"] = None
from haloconv._bench import roofline, timing
roofline.COPY_BYTES["cpu"], timing.ROUNDS["cpu"] = 4096, 1
runpy.run_module("haloconv", run_name="__main__")
"""
    command = [sys.executable, "-c", script, "bench", *ROW.split(), "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Speed-up over NumPy im2col on" in done.stdout
    assert re.search(r"NumPy im2col .* best peer +ok", done.stdout) and "PyTorch" not in done.stdout


@pytest.mark.gpu
def test_bench_on_the_gpu(run):
    status, out, err = run("bench layers.csv --device cuda --mode fp16,mixed --output r.json")
    assert status == 0, err
    document = json.loads(Path("r.json").read_text())
    assert document["device"] == open_machine("cuda").name and "cuBLAS" in out and "WRONG" not in out
    assert all(contender["host_us"] for layer in document["layers"] for contender in layer["contenders"])
