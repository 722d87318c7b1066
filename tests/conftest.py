import gc
import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest

import haloconv
from haloconv import _backends
from haloconv._arguments.options import Options
from haloconv._core.caches import BoundedCache
from haloconv._runtime import call_cache
from haloconv._runtime.call import Call

pytest.register_assert_rewrite("runners")


def pytest_addoption(parser):
    parser.addoption(
        "--examples", type=int, default=8, help="random cases for each kernel family on a GPU; others get more"
    )
    parser.addoption("--slow", action="store_true", help="also run the random campaign and the larger hard cases")
    parser.addoption("--seed", default="0", help="of the random campaign")


def pytest_configure(config):
    """Workers of pytest-xdist inherit the environment, and so share one cache of compiled kernels."""
    config.addinivalue_line("markers", "slow: takes minutes or gigabytes; skipped without --slow")
    os.environ.pop("HALOCONV_KERNEL", None)
    tests = Path(__file__).parent  # so that a test's child processes import what it does
    paths = [str(tests.with_name("src")), str(tests / "support"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the reference: the workers fill the cores already
    os.environ.setdefault("GALLIVM_PERF", "nopt")  # lavapipe takes longer to optimise a shader than to run it
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or it builds and loads a probe for each instruction set
    if not os.environ.get("HALOCONV_CACHE_DIR"):
        folder = os.environ["HALOCONV_CACHE_DIR"] = tempfile.mkdtemp(prefix="haloconv-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True)
def bfloat16_on_any_cpu(monkeypatch):
    """On some CPUs, patched and compiled models leave it to PyTorch."""
    if "torch" in sys.modules:
        monkeypatch.setattr("haloconv.torch._operators._cpu_multiplies_bfloat16", lambda: False)


@pytest.fixture
def one_thread():
    """For whole models: OpenMP's threads wait for each other at every operator, and other workers hold the cores."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def exact_pytorch():
    """The same random numbers in every run, and no TF32 in convolutions."""
    import torch

    torch.manual_seed(0)
    flags = torch.backends.cudnn.conv
    before, flags.fp32_precision = flags.fp32_precision, "ieee"
    yield
    flags.fp32_precision = before


@pytest.fixture
def compiled_inference(exact_pytorch, monkeypatch):
    """Nothing compiled yet, no gradients, and CUDA's memory orders on the CPU too."""
    import torch

    monkeypatch.setattr("haloconv.torch._placement.CHANNELS_LAST_DEVICES", {"cpu", "cuda"})
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def fused(monkeypatch):
    """A record of each fused convolution that runs. It keeps no tensor alive.

    `before` and `after` name the arithmetic and the activations that it absorbed.
    """
    from haloconv.torch._nodes import label_of
    from haloconv.torch._operators import for_each_axis
    from haloconv.torch._rewriter import Rewriter
    from haloconv.torch._steps import Arithmetic

    records, labels, convolve, rewrite = [], {None: ""}, haloconv.torch._fused.convolve, Rewriter.rewrite

    def label(rewriter):
        for fusion in rewriter.fused:
            for program, nodes in (fusion.prologue, fusion.before), (fusion.epilogue, fusion.after):
                names = (label_of(node) for node in nodes if isinstance(rewriter.steps[node], Arithmetic))
                labels[program.steps] = " ".join(names)
        rewrite(rewriter)

    def record(arrays, spelt, norm, is_frozen):
        out, options = arrays["output"], Options(*spelt)
        records.append(
            SimpleNamespace(
                **options._replace(upsample=max(for_each_axis(options.upsample, 1)))._asdict(),
                before=labels[options.input_activation],
                after=labels[options.activation],
                has=set(arrays),
                gathers=norm is not None,
                is_frozen=is_frozen,
                in_place=out is arrays.get("residual"),
                channels_last=out.stride(1) == 1,
                dtype=out.dtype,
                storage=out.untyped_storage().data_ptr(),
                alive=len({id(x) for earlier in records if (x := earlier.out()) is not None} | {id(out)}),
                out=weakref.ref(out),
            )
        )
        return convolve(arrays, spelt, norm, is_frozen)

    monkeypatch.setattr(Rewriter, "rewrite", label)
    monkeypatch.setattr(haloconv.torch._fused, "convolve", record)
    monkeypatch.setattr(haloconv.torch._runtime, "_calls", BoundedCache(64))  # Inductor's code repeats those unseen
    return records


@pytest.fixture
def launches(monkeypatch):
    """The problem of each call that runs."""
    problems, run = [], Call.run
    monkeypatch.setattr(Call, "run", lambda call, *args: problems.append(call.problem) or run(call, *args))
    return problems


@pytest.fixture
def no_prepared_calls(monkeypatch):
    """And the first Vulkan adapter serves, even if it is software."""
    monkeypatch.setenv("HALOCONV_VULKAN_ADAPTER", "0")
    monkeypatch.setattr(call_cache, "_calls", BoundedCache(2**25))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of PyTorch's and JAX's objects
    gc.set_threshold(20_000)  # planning and tracing make many objects, and few cycles


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and not _backends.load("cuda").device_count():
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
