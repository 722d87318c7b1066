"""Exports bundles, builds C programs on them, and runs those on the mock driver in tests/export/programs/."""

import contextlib
import functools
import os
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from haloconv import _cli
from haloconv._backends.cuda.common.target import CARDS
from haloconv._bench.cases import PER_AXIS
from haloconv._core.problem import ITEM_BYTES

ROOT = Path(__file__).parents[2]
PROGRAMS, EXAMPLES = ROOT / "tests/export/programs", ROOT / "examples/c"
STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror")
SANITIZED = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")

_BUILT = tempfile.TemporaryDirectory(prefix="haloconv-c-")
_PRELUDE = """
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include "haloconv.h"
static void show(haloconv_status status) { printf("status %d %s\\n", status, status ? haloconv_message() : ""); }
static void must(haloconv_status status) { if (status) fputs(haloconv_message(), stderr), exit(1); }
static haloconv_bundle* bundle;
"""


class Launch(NamedTuple):
    """As the mock prints one."""

    name: str
    code: str
    grid: str
    block: str
    shared_bytes: str
    stream: str
    starts_early: str
    parameter: str


def launches_in(text):
    return [Launch(*line.split()[1:]) for line in text.splitlines() if line.startswith("launch ")]


def statuses_in(text):
    return [(int(status), message) for status, message in re.findall(r"^status (\d+) (.*)", text, re.MULTILINE)]


def c_problem(case, mode, bias=False, residual=False, activation=()):
    """The initialiser that a caller would write."""

    def listed(values):
        return "{" + ", ".join(map(str, values)) + "}"

    order = "CHANNELS_LAST" if mode.channels_last else "CHANNELS_FIRST"
    orders = ("CHANNELS_LAST", "TAPS_FIRST", "CHANNELS_FIRST") if case.cwhn else (order,) * 3
    named = {"op": case.op, "type": mode.dtype, "filter_type": mode.weight_dtype, "precision": mode.precision}
    named |= dict(zip(("input_order", "filter_order", "output_order"), orders, strict=True))
    fields = {name: f"HALOCONV_{value.upper()}" for name, value in named.items()}
    fields |= {name: getattr(case, name) for name in ("rank", "n", "c", "k", "groups")}
    fields |= {name: listed(getattr(case, name)) for name in ("taps", *PER_AXIS)} | {"size": listed(case.sizes)}
    fields |= {"filter_misalignment": case.weight_offset * ITEM_BYTES[mode.weight_dtype] % 16}
    fields |= {"bias": int(bias), "residual": int(residual), "activation": f'"{":".join(map(str, activation))}"'}
    return listed(f".{name} = {value}" for name, value in fields.items())


def export(*arguments):
    """The exit status of `haloconv export`."""
    with pytest.raises(SystemExit) as caught:
        _cli.main(["export", *map(str, arguments)])
    return caught.value.code


@contextlib.contextmanager
def without_nvrtc():
    """For tests in which the kernels' code plays no part. The mock takes the text that stands in for it as PTX."""
    with pytest.MonkeyPatch.context() as patch:
        # Longer than a kernel's parameter may be, so that the fuzzer can make one too long.
        patch.setattr("haloconv._backends.cuda.runtime.compiler.cubin", lambda stub, arch, _: arch.encode() * 1000)
        yield


def run(*command, status=0, env=None, **options):
    done = subprocess.run(
        [*map(str, command)],
        env=os.environ | (env or {}),
        capture_output=True,
        errors="replace",
        timeout=900,
        **options,
    )
    assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def cuda_include():
    packaged = Path(sysconfig.get_path("platlib"), "nvidia").glob("*/include/cuda.h")
    found = [path for path in (*packaged, Path("/usr/local/cuda/include/cuda.h")) if path.exists()]
    return found[0].parent if found else pytest.skip("needs cuda.h, from nvidia-cuda-runtime or the toolkit")


def ggml_flags():
    if not (prefix := os.environ.get("GGML_PREFIX")):
        pytest.skip("needs GGML_PREFIX, a folder with ggml's include/ and lib/")
    include, lib = (Path(prefix, name).resolve() for name in ("include", "lib"))
    return ["-isystem", include], [f"-L{lib}", f"-Wl,-rpath,{lib}", "-lggml-cpu", "-lggml-base"]


@functools.cache
def mock_driver():
    path = Path(_BUILT.name, "libcuda.so.1")
    flags = "-shared", "-fPIC", "-fno-builtin", "-Wl,-soname,libcuda.so.1", f"-I{cuda_include()}"
    run("gcc", *flags, PROGRAMS / "mock_driver.c", "-ldl", "-o", path)
    return path


def on_mock(card, sms=None, fails=""):
    """The environment in which a program finds that card."""
    from cuda.bindings.driver import CUdevice_attribute

    gpu = CARDS[card]
    values = {
        "COMPUTE_CAPABILITY_MAJOR": gpu.capability // 10,
        "COMPUTE_CAPABILITY_MINOR": gpu.capability % 10,
        "MULTIPROCESSOR_COUNT": sms or gpu.sms,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": gpu.shared_bytes,
        "CLOCK_RATE": gpu.clock_hz / 1e3,
        "GLOBAL_MEMORY_BUS_WIDTH": 8,
        "MEMORY_CLOCK_RATE": gpu.memory_bytes_per_second / 2e3,
        "L2_CACHE_SIZE": gpu.l2_bytes,
    }
    numbers = {int(getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")): int(v) for name, v in values.items()}
    attributes = "".join(f" {number}={value}" for number, value in numbers.items())
    return {"LD_LIBRARY_PATH": str(mock_driver().parent), "MOCK_ATTRIBUTES": attributes, "MOCK_FAILS": fails}


@functools.cache
def sources():
    """A folder that an export wrote. Its C files are those of every other."""
    folder = Path(_BUILT.name, "sources")
    with without_nvrtc():
        assert export("1 1 1 1 1 1 1 0 1 1 1", "--card=h100", f"--output={folder}") == 0
    return folder


@functools.cache
def compiled(name, *flags):
    path = Path(tempfile.mkdtemp(dir=_BUILT.name), "object.o")
    run("gcc", *STRICT, *flags, "-c", sources() / name, "-o", path)
    return path


def program(body, before="", flags=SANITIZED, more=()):
    """Its `main` has these statements, and they have `bundle` and `arguments`."""
    path = Path(tempfile.mkdtemp(dir=_BUILT.name), "main")
    end = "haloconv_close(bundle), bundle = NULL;"  # so that whatever that leaves counts as a leak
    text = f"{_PRELUDE}{before}\nint main(int count, char** arguments) {{\n{body}\n{end}\n}}\n"
    inputs = *more, compiled("haloconv.c", *flags), "-ldl", "-pthread"
    run("gcc", *flags, f"-I{sources()}", "-xc", "-", "-xnone", *inputs, "-o", path, input=text)
    return path


@functools.cache
def ggml_program(source, *flags):
    """It is linked to the mock's libcuda.so.1, and runs on whichever it then finds."""
    (include, libraries), path = ggml_flags(), Path(_BUILT.name, source.stem + "".join(flags))
    objects = compiled("haloconv.c", *flags), compiled("haloconv_ggml.c", *flags, *include)
    headers = f"-I{sources()}", f"-I{EXAMPLES}", "-isystem", cuda_include(), *include
    inputs = source, *objects, *libraries, mock_driver(), "-ldl"
    run("g++", "-std=c++17", "-Wall", "-Werror", *flags, *headers, *inputs, "-o", path)
    return path


@functools.cache
def first_example():
    """And the arguments of the export that its comment gives."""
    source, path = EXAMPLES / "convolve.c", Path(_BUILT.name, "convolve")
    headers = f"-I{sources()}", "-isystem", cuda_include()
    run("gcc", *STRICT, *headers, source, compiled("haloconv.c"), mock_driver(), "-ldl", "-o", path)
    return path, re.search("haloconv export (.*) --output", source.read_text())[1].split()
