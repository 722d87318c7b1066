"""`haloconv export`: its arguments, its inputs and its folder."""

import io
import os
import sys
from pathlib import Path

import c_programs
import pytest

from haloconv._backends.cuda.common.target import CARDS
from haloconv._bench import case_files
from haloconv._bench.cases import MODES
from haloconv._bench.machine import cuda_backend
from haloconv._export import recording, sources
from haloconv._export.requests import Epilogue

ROW = "1 4 6 7 8 3 3 1 1 6 7"
LOGGED = (
    "HALOCONV(op=conv,n=1,c=4,k=8,groups=1,size=6x7,taps=3x3,stride=1x1,padding=1x1,dilation=1x1,output_padding=0x0,"
    "type=float16,filter_type=float16,precision=fp32,input_order=channels_first,filter_order=channels_first,"
    "output_order=channels_first,filter_misalignment=0,bias=0,residual=0,activation=)"
)
FILES = ["haloconv.bundle", "haloconv.c", "haloconv.h", "haloconv_ggml.c", "haloconv_ggml.h"]


@pytest.fixture
def export(capsys, monkeypatch, tmp_path):
    """Runs it in an empty folder, and gives its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def export(arguments, output="out"):
        with c_programs.without_nvrtc():
            status = c_programs.export(*arguments.split(), "--card=rtx3090", f"--output={output}")
        return status, "".join(capsys.readouterr())

    return export


def bundle_in(folder):
    return Path(folder, "haloconv.bundle").read_bytes()


def test_each_case_in_each_mode_with_each_epilogue_at_each_size(export):
    status, out = export(
        f"{ROW} --mode fp32,fp16 --epilogue none,bias --epilogue residual+relu --sizes 8x8,9x8 --card a100"
    )
    assert status == 0 and sorted(os.listdir("out")) == FILES
    assert "A100 SXM, sm_80, 108 SMs: problems 12," in out and "RTX 3090, sm_86, 82 SMs: problems 12," in out


def test_the_default_is_the_gpu_present_with_its_tuning_file(export, monkeypatch):
    gpu = CARDS["rtx4090"]
    monkeypatch.setattr(cuda_backend(), "device_count", lambda: 1)
    monkeypatch.setattr(cuda_backend(), "target", lambda ordinal: gpu)
    (request,) = sources.load([ROW], [], [Epilogue()], print)
    asked = []
    winner = {"kernel": "fma", "settings": {}}
    assert recording.record(request, gpu, None)[0].run[0].launch.name != "haloconv_fma"
    monkeypatch.setattr("haloconv._planning.tuning_file.winner", lambda *arguments: asked.append(arguments) or winner)
    with c_programs.without_nvrtc():
        assert c_programs.export(ROW, "--output=out") == 0
    assert asked == [(request.problem(), gpu, None)] and b"haloconv_fma\0" in bundle_in("out")


def test_with_no_gpu_it_asks_for_a_card(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(cuda_backend(), "device_count", lambda: 0)
    assert c_programs.export(ROW, f"--output={tmp_path}") == 2
    assert "give --card, one of rtx2080ti" in capsys.readouterr().err and not os.listdir(tmp_path)


def test_sizes_scale_every_image_as_the_largest():
    requests = sources.resized(sources.load(["vae"], [MODES["mixed"]], [Epilogue()], print), [(512, 256), (100, 8)])
    sizes = [request.case.sizes for request in requests]
    count = len(case_files.suite("vae"))
    assert sizes[:4] == [(32, 64), (64, 128), (128, 256), (256, 512)]
    assert sizes[count : count + 4] == [(1, 13), (2, 25), (4, 50), (8, 100)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_gives_what_its_cases_do(export, monkeypatch, encoding):
    data = f"loading\r\n[warn] no plan for {LOGGED}\r\n\x1b[33m{LOGGED}\x1b[0m\r\n".encode(encoding)
    Path("log.txt").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    status, out = export("log.txt")
    assert status == 0 and "not 1 other line" in out and "problems 1," in out
    assert export("-", "piped")[0] == export(ROW, "row")[0] == export(LOGGED, "quoted")[0] == 0
    assert bundle_in("out") == bundle_in("piped") == bundle_in("row") == bundle_in("quoted")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("activation=)", "activ", "has no closing bracket"),
        ("groups=1,", "", "but needs op, n, c, k, groups"),
        ("n=1", "n=one", "n is 'one'"),
        ("groups=1", "groups=3", "groups=3 must divide"),
        ("size=6x7", "size=6", "size=6 and taps=3x3"),
        ("filter_type=float16", "filter_type=float32", "weight has dtype float32"),
        ("input_order=channels_first", "input_order=taps_first", "input_order='taps_first' is not one of"),
        ("misalignment=0", "misalignment=3", "filter_misalignment='3' is not one of"),
        ("activation=", "activation=swish", "activation='swish' is not"),
        ("activation=", 'activation=relu";}', "must be like silu"),
    ],
)
def test_a_bad_row_is_told_with_its_line(export, old, new, message):
    Path("log.txt").write_text(f"{LOGGED}\n{LOGGED.replace(old, new, 1)}\n")
    status, out = export("log.txt")
    assert status == 2 and "log.txt, line 2: " in out and message in out and not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{ROW} --card h1000", "--card='h1000' is not one of"),
        (f"{ROW} --sizes 512", "--sizes '512' must be WIDTHxHEIGHT"),
        (f"{ROW} --sizes 0x5", "--sizes '0x5'"),
        ("1 4 6 7 8 3 3 0 1 4 5 --sizes 2x2", "--sizes 2x2 does not suit 3x3_4to8_6x7_n1"),
        ("odd --sizes 64x64", "is 1D"),
        (f"{ROW} --epilogue relu+bias", "--epilogue 'relu+bias' must be"),
        (f"{ROW} --epilogue bias+", "--epilogue 'bias+' must be"),
        (f"{ROW} --epilogue leaky_relu", "--epilogue='leaky_relu' is not"),
        ("backward --epilogue bias", "is a filter gradient, which takes one dtype and no epilogue"),
        ("nothing.csv", "'nothing.csv' is not a file"),
        (".", ". cannot be read: Is a directory"),
    ],
)
def test_bad_arguments_write_nothing(export, arguments, message):
    status, out = export(arguments)
    assert status == 2 and message in out and "Traceback" not in out and not os.listdir()


def test_it_replaces_its_own_files_and_leaves_others(export):
    assert export(ROW)[0] == 0
    before = bundle_in("out")
    Path("out/notes.txt").write_text("mine")
    assert export(f"{ROW} --mode fp32")[0] == 0
    assert bundle_in("out") != before and sorted(os.listdir("out")) == [*FILES, "notes.txt"]


@pytest.mark.parametrize("name", FILES)
def test_it_overwrites_nothing_that_it_did_not_write(export, name):
    assert export(ROW)[0] == 0
    path = Path("out", name)
    path.write_bytes(b"HALOCONV notes" if name == FILES[0] else path.read_bytes() + b"// an edit\n")
    before = [file.read_bytes() for file in sorted(Path("out").iterdir())]
    status, out = export(f"{ROW} --mode fp32")
    assert status == 2 and f"has a {name} that haloconv export did not write" in out
    assert [file.read_bytes() for file in sorted(Path("out").iterdir())] == before


def test_an_output_that_is_a_file_or_holds_a_link(export):
    Path("file").write_text("mine")
    assert export(ROW, "file/below") == (
        2,
        f"error: --output file/below must be a folder, but {Path.cwd()}/file is a file\n",
    )
    Path("out").mkdir()
    Path("out/haloconv.h").symlink_to("absent")
    assert export(ROW)[0] == 2 and os.listdir("out") == ["haloconv.h"]


def test_an_export_repeats_exactly_in_another_process(export):
    """Each process has a stream-K token of its own."""
    arguments = "1 512 40 40 512 3 3 1 1 40 40 --mode mixed"
    script = "import c_programs, sys\nwith c_programs.without_nvrtc(): c_programs.export(*sys.argv[1:])"
    c_programs.run(sys.executable, "-c", script, *arguments.split(), "--card=rtx3090", "--output=other")
    assert export(arguments)[0] == 0 and bundle_in("out") == bundle_in("other")
