"""What each argument of `conv2d` means, in each of its spellings. test_conformance.py covers the kernels."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from libraries import assert_equal, each_backend, integers, to_numpy, torch_conv2d

import haloconv
from haloconv import conv2d
from haloconv._core.caches import BoundedCache
from haloconv._runtime import call_cache

X, W, B = integers(2, 4, 7, 8), integers(6, 4, 3, 2), integers(6)


@each_backend
def test_the_first_seven_arguments_are_pytorchs(library):
    arguments = X, W[:, :2], B
    result = conv2d(*map(library.put, arguments), (2, 1), (1, 3), (1, 2), 2)
    assert_equal(result, torch_conv2d(*arguments, (2, 1), (1, 3), (1, 2), 2))


@pytest.mark.parametrize("name", ["stride", "padding", "dilation"])
@pytest.mark.parametrize("two", [2, np.int64(2), (2,), [2], [2, 2], (np.int32(2), 2), np.array([2, 2])], ids=repr)
def test_spellings_of_a_size(name, two):
    assert_equal(conv2d(X, W, **{name: two}), torch_conv2d(X, W, **{name: 2}))


@pytest.mark.parametrize(
    ("padding", "dilation", "widths"),
    [
        ("valid", 1, [(0, 0), (0, 0)]),
        ("same", 1, [(1, 1), (0, 1)]),
        ("same", 3, [(3, 3), (1, 2)]),
        (((0, 2), (3, 1)), 1, [(0, 2), (3, 1)]),
        ([[0, 2], 1], 1, [(0, 2), (1, 1)]),
    ],
)
def test_spellings_of_padding(padding, dilation, widths):
    padded = np.pad(X, [(0, 0), (0, 0), *widths])
    assert_equal(conv2d(X, W, padding=padding, dilation=dilation), torch_conv2d(padded, W, dilation=dilation))


@pytest.mark.parametrize(
    ("mode", "rows", "columns"),
    [
        ("reflect", "reflect", "reflect"),
        ("replicate", "edge", "edge"),
        ("circular", "wrap", "wrap"),
        (("zeros", "circular"), "constant", "wrap"),
        (["reflect", "replicate"], "reflect", "edge"),
    ],
)
def test_padding_modes(mode, rows, columns):
    none = (0, 0)
    padded = np.pad(np.pad(X, [none, none, (2, 2), none], rows), [none, none, none, (1, 1)], columns)
    assert_equal(conv2d(X, W, padding=(2, 1), padding_mode=mode), torch_conv2d(padded, W))


@pytest.mark.parametrize("filter_layout", ["OIHW", "OHWI", "HWIO"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("batched", [True, False])
def test_layouts_name_the_axes(layout, filter_layout, batched):
    def image(array):
        return np.einsum(f"NCHW->{layout}", array).copy()[slice(None) if batched else 0]

    weight, residual = np.einsum(f"OIHW->{filter_layout}", W).copy(), integers(2, 6, 5, 7)
    result = conv2d(image(X), weight, B, layout=layout, filter_layout=filter_layout, residual=image(residual))
    assert_equal(result, image(torch_conv2d(X, W, B) + residual))
    assert result.flags.c_contiguous


@pytest.mark.parametrize(
    "activation",
    ["relu", "relu6", "silu", "gelu", "gelu_tanh", ["leaky_relu", 0.25], "sigmoid", "tanh", "hardswish", "mish"],
    ids=str,
)
def test_the_activation_comes_after_bias_and_residual(activation):
    import torch.nn.functional as functional
    from torch import from_numpy

    residual = integers(2, 6, 5, 7)
    sums = from_numpy(torch_conv2d(X, W, B) + residual)
    match activation:
        case "gelu_tanh":
            expected = functional.gelu(sums, approximate="tanh")
        case ["leaky_relu", slope]:
            expected = functional.leaky_relu(sums, slope)
        case _:
            expected = getattr(functional, activation)(sums)
    result = conv2d(X, W, B, activation=activation, residual=residual)
    np.testing.assert_allclose(result, expected.numpy(), rtol=1e-5, atol=1e-6)


@each_backend
@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_a_16_bit_filter_does_not_round_float32_input_unless_asked(library, half):
    input, weight = np.full((1, 16, 4, 8), 70001, np.float32), np.ones((8, 16, 1, 1), half)
    result = conv2d(library.put(input), library.put(weight), precision="fp32")
    assert_equal(result, np.full((1, 8, 4, 8), 16 * 70001))


@each_backend
def test_sums_of_halves_are_float32(library):
    """In float16, 2048 + 1 is 2048."""
    input, weight = library.put(np.ones((1, 500, 3, 3), np.float16)), library.put(np.ones((1, 500, 3, 3), np.float16))
    assert_equal(conv2d(input, weight), np.full((1, 1, 1, 1), 4500))


@pytest.mark.parametrize("precision", ["fp32", "tf32", "half"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_every_precision_is_accepted_with_every_dtype(precision, dtype):
    result = conv2d(X.astype(dtype), W.astype(dtype), B, precision=precision, backend="cpu")
    assert_equal(result, torch_conv2d(X, W, B))


@each_backend
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_batch_invariant_bits(library, dtype):
    random = np.random.default_rng(0)
    input = library.put(random.standard_normal((3, 128, 16, 16)).astype(dtype))
    weight = library.put(random.standard_normal((128, 128, 3, 3)).astype(dtype))
    together = conv2d(input, weight, padding=1, batch_invariant=True)
    assert_equal(conv2d(input[1:2], weight, padding=1, batch_invariant=True), to_numpy(together[1:2]))


@each_backend
def test_threads_may_share_a_call(library):
    inputs, weight = [integers(2, 4, 7, 8) for _ in range(16)], library.put(W)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda input: conv2d(library.put(input), weight, padding=3), inputs))
    for input, result in zip(inputs, results, strict=True):
        assert_equal(result, torch_conv2d(input, W, padding=3))


def test_the_cache_of_calls_is_bounded(monkeypatch):
    monkeypatch.setattr(call_cache, "_calls", BoundedCache(2**25))
    call_cache._calls.most_bytes = 3 * call_cache._LAUNCH_BYTES
    for width in range(3, 8):
        assert_equal(conv2d(X[..., :width], W), torch_conv2d(X[..., :width], W))
    assert len(call_cache._calls.entries) == 3


def test_the_public_names():
    assert {name for name in vars(haloconv) if not name.startswith("_")} - {"torch", "vulkan"} == set(haloconv.__all__)
    assert {name for name in vars(haloconv.vulkan) if not name.startswith("_")} == set(haloconv.vulkan.__all__)


def test_importing_loads_no_array_library_or_compiler():
    script = "import sys; before = set(sys.modules); import haloconv; print(*set(sys.modules) - before)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "haloconv" in modules
    assert not {"torch", "jax", "cupy", "cuda", "llvmlite", "typer", "rich", "matplotlib", "wgpu"} & set(modules)
