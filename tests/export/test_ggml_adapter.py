"""The adapter on real ggml tensors. GGML_PREFIX names a folder with ggml's include/ and lib/."""

import functools
import runpy

import c_programs
import numpy as np
import pytest
from c_programs import EXAMPLES, PROGRAMS, export, ggml_program, launches_in, on_mock, run

import haloconv
from haloconv._bench import case_files
from haloconv._bench.cases import GGML_MODES, Case
from haloconv._bench.ggml_logs import ggml_call
from haloconv._export import sources

line_of = runpy.run_path(str(EXAMPLES.parents[1] / "benchmarks" / "c_calls.py"))["line_of"]

# As examples/c/ggml_layer.h reads them. No two axes have the same settings, so a swap would show.
LAYERS = """\
CONV_2D f32 whcn 0  11 9 5 2  3 2 5 4  2 1 0 1 1 3
CONV_2D f16 whcn 3  11 9 5 2  3 2 5 4  1 2 2 0 2 1
CONV_2D f16 cwhn 0  11 9 5 2  3 2 5 4  2 1 0 1 1 3
CONV_2D f32 cwhn 0  11 9 1 2  1 1 1 4  1 1 0 0 1 1
CONV_2D_DW f32 whcn 0  11 9 5 2  3 2 1 5  2 1 0 1 1 3
CONV_2D_DW f16 cwhn 0  11 9 5 2  3 2 1 5  1 2 2 0 2 1
CONV_3D f16 whcn 0  11 9 8 6  3 2 4 15  1 2 3 2 0 1 3 2 1  3 2 5
CONV_TRANSPOSE_1D f32 whcn 0  11 5 1 1  4 3 5 1  2 0 1
CONV_TRANSPOSE_2D f16 whcn 0  11 9 5 1  3 2 4 5  2
"""
OPTIMISED = "-O2", "-Wno-error"  # for the GPU's machine, whose compiler may know more warnings


def describe(bundle, layers, folder):
    program = ggml_program(PROGRAMS / "describe_nodes.cpp")
    return run(program, bundle, input=layers, cwd=folder, env=on_mock("h100")).stdout


def saved_array(path, storage):
    stored = np.fromfile(path, storage.dtype).reshape([storage.shape[axis] for axis in storage.order])
    return stored.transpose(np.argsort(storage.order))


def test_the_problems_that_it_describes_give_ggmls_results(tmp_path):
    """On the same bytes, read as each row says."""
    requests = sources.read_log(describe(c_programs.sources() / "haloconv.bundle", LAYERS, tmp_path), "log", print)
    assert [request.filter_misalignment for request in requests] == [0, 6] + [0] * 7
    assert [request.precision == "half" for request in requests] == [" f16 " in line for line in LAYERS.splitlines()]
    for number, request in enumerate(requests):
        case, storage = request.case, request.storage
        input, weight, expected = (saved_array(tmp_path / f"{number}.{name}", storage[name]) for name in storage)
        function = getattr(haloconv, f"conv{'_transpose' * (case.op == 'transposed')}{case.rank}d")
        settings = {name: getattr(case, name) for name in ("stride", "padding", "dilation", "groups")}
        assert expected.std() > 0.1
        np.testing.assert_allclose(function(input, weight.astype("float32"), **settings), expected, atol=1e-5)


def test_an_export_of_ggmls_own_lines_covers_their_nodes(tmp_path):
    """Also where axes of one element make two orders the same."""
    form = (
        "CONV_2D(ne_input=[11,9,{0},2],ne_kernel=[{1},{1},{0},4],type_kernel=f16,"
        "stride0=2,stride1=1,padding0=0,padding1=1,dilation0=1,dilation1=1,cwhn={2})"
    )
    cases = case_files.load([form.format(*each) for each in ((5, 3, 0), (5, 3, 1), (1, 3, 1), (1, 1, 1))], print)
    with c_programs.without_nvrtc():
        assert export(*(ggml_call(case, case.mode) for case in cases), "--card=h100", f"--output={tmp_path}") == 0
    layers = "".join(line_of(case, "f16") for case in cases)
    assert describe(tmp_path / "haloconv.bundle", layers, tmp_path) == "supported\n" * len(cases)


def run_with_ggml(body, bundle):
    """C statements that have a ggml context `c`."""
    include, libraries = c_programs.ggml_flags()
    adapter = c_programs.compiled("haloconv_ggml.c", *c_programs.SANITIZED, *include)
    before = """#include "ggml.h"
        #include "haloconv_ggml.h"
        #define W(type) ggml_new_tensor_4d(c, GGML_TYPE_##type, 3, 3, 4, 4)
        #define CONV(filter, input) ggml_conv_2d_direct(c, filter, input, 1, 1, 0, 0, 1, 1)"""
    start = """must(haloconv_open_file(arguments[1], 0, &bundle));
        struct ggml_context* c = ggml_init((struct ggml_init_params){1 << 20, NULL, true});"""
    program = c_programs.program(f"{start}{body}ggml_free(c);", before, more=(*include, adapter, *libraries))
    return run(program, bundle, env=on_mock("h100")).stdout


def test_compute_launches_as_the_runtime_does_on_the_nodes_arrays(tmp_path):
    assert export("2 4 9 8 4 3 3 0 1 7 6", "--mode=mixed", "--card=h100", f"--output={tmp_path}") == 0
    problem = c_programs.c_problem(Case(2, 4, 9, 8, 4, 3, 3), GGML_MODES["f16"])
    body = """
        struct ggml_tensor *w = W(F16), *x = ggml_new_tensor_4d(c, GGML_TYPE_F32, 8, 9, 4, 2), *y = CONV(w, x);
        x->data = (void*)0x100000, w->data = (void*)0x200000, y->data = (void*)0x300000;
        haloconv_arrays arrays = {.input = x->data, .filter = w->data, .output = y->data, .workspace = (void*)0x400000};
        const haloconv_plan* plan;
        if (!haloconv_ggml_supports(bundle, y, &arrays.workspace_bytes)) return 1;
        must(haloconv_ggml_compute(bundle, y, arrays.workspace, arrays.workspace_bytes, (void*)9));
        must(haloconv_find(bundle, &(haloconv_problem)PROBLEM, &plan));
        must(haloconv_run(plan, &arrays, (void*)9));"""
    adapted, direct = launches_in(run_with_ggml(body.replace("PROBLEM", problem), tmp_path / "haloconv.bundle"))
    assert adapted == direct and len(direct.parameter) > 64


def test_nodes_that_no_export_would_help_get_a_reason():
    body = """
        struct ggml_tensor *x = ggml_new_tensor_4d(c, GGML_TYPE_F32, 9, 9, 4, 2), *changed = CONV(W(F32), x);
        changed->op_params[0] = 2;
        const struct ggml_tensor* nodes[] = {ggml_relu(c, x), CONV(W(I32), x), CONV(W(F32), ggml_transpose(c, x)),
            CONV(W(F32), ggml_reshape_4d(c, ggml_view_1d(c, x, 324, 4), 9, 9, 4, 1)), changed, NULL};
        for (int i = 0; i < 6; i++) {
          size_t bytes = 1;
          if (haloconv_ggml_supports(bundle, nodes[i], &bytes) || bytes) return 1;
          show(haloconv_ggml_compute(bundle, nodes[i], NULL, 0, NULL));
        }"""
    out = run_with_ggml(body, c_programs.sources() / "haloconv.bundle")
    assert c_programs.statuses_in(out) == [
        (1, "the node is UNARY, which is no convolution"),
        (1, "no kernel has the types input=f32, filter=i32 and result=f32"),
        *[(1, "the input is not dense, or not aligned to 16 bytes")] * 2,
        (1, "the sizes of this CONV_2D are empty, too large, or at odds with its op_params"),
        (2, "node is NULL"),
    ]


def export_for(example, folder, *options):
    """As a user does: run once on a bundle that lacks the layers, and export the output."""
    assert export("1 1 1 1 1 1 1 0 1 1 1", *options, f"--output={folder}") == 0
    (folder / "log.txt").write_text(example(status=3).stdout)
    assert export(folder / "log.txt", *options, f"--output={folder}") == 0


def test_the_example_launches_every_layer_and_sees_that_the_mock_computes_nothing(tmp_path):
    program = ggml_program(EXAMPLES / "ggml_layers.cpp")
    example = functools.partial(run, program, tmp_path / "haloconv.bundle", input=LAYERS, env=on_mock("rtx4090"))
    with c_programs.without_nvrtc():
        export_for(example, tmp_path, "--card=rtx4090")
    *layers, _ = example(status=1).stdout.split(": WRONG, error inf")
    assert len(layers) == len(LAYERS.splitlines()) and all(map(launches_in, layers))


@pytest.mark.gpu
def test_the_first_example_on_a_gpu(tmp_path):
    program, arguments = c_programs.first_example()
    assert export(*arguments, f"--output={tmp_path}") == 0
    assert run(program, tmp_path / "haloconv.bundle").stdout == "The corner is 257, and should be 257.\n"


@pytest.mark.gpu
def test_every_kind_of_node_matches_ggml_on_a_gpu(tmp_path):
    program = ggml_program(EXAMPLES / "ggml_layers.cpp", *OPTIMISED)
    example = functools.partial(run, program, tmp_path / "haloconv.bundle", input=LAYERS)
    export_for(example, tmp_path)
    assert example().stdout.count(": ok,") == len(LAYERS.splitlines())


@pytest.mark.gpu
@pytest.mark.parametrize("type_kernel", ["f16", "f32"])
@pytest.mark.parametrize("suite", ["ggml", "vae"])
def test_suites_match_ggml_on_a_gpu(suite, type_kernel, tmp_path):
    program = ggml_program(EXAMPLES / "ggml_layers.cpp", *OPTIMISED)
    layers = [line_of(case, type_kernel) for case in case_files.suite(suite)]
    assert export(suite, f"--mode={GGML_MODES[type_kernel].name}", f"--output={tmp_path}") == 0
    assert run(program, tmp_path / "haloconv.bundle", input="".join(layers)).stdout.count(": ok,") == len(layers)
