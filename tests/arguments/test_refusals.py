"""Bad outputs and absurd sizes, in each place. test_arguments.py has the refusals of `conv2d`'s arguments."""

import numpy as np
import pytest
from libraries import assert_equal, each_torch_device, integers
from numpy.lib.stride_tricks import as_strided
from places import (
    CUPY_CARD,
    HOST,
    TORCH_CARD,
    TORCH_HOST,
    VULKAN,
    VULKAN_HOST,
    W,
    X,
    at,
    convolve,
    each_operation,
    expected,
)

import haloconv
from haloconv import _backends
from haloconv._arguments.options import MAX_AXIS
from haloconv._backends.cuda.common.target import CARDS
from haloconv._backends.vulkan.target import Target as VulkanTarget
from haloconv._planning import planner

pytestmark = pytest.mark.usefixtures("no_prepared_calls")


@at(HOST, VULKAN_HOST, TORCH_CARD, CUPY_CARD)
@each_operation
def test_a_bad_out_is_refused_before_anything_is_written(place, transposed):
    shape, before = expected(transposed).shape, integers(8192, dtype=X.dtype)
    memory, wide, size = place.put(before), place.put(before.astype(np.float32)), int(np.prod(shape))
    input, weight, good = memory[: X.size].reshape(X.shape), place.put(W), memory[-size:].reshape(shape)
    convolve(place, transposed, input, weight, out=place.put(np.zeros(shape, X.dtype)))  # for the cached path
    if place is TORCH_CARD:
        repeating = good[:, :1].expand(shape)
    elif place is CUPY_CARD:
        repeating = pytest.importorskip("cupy").broadcast_to(good[:, :1], shape)
    else:
        repeating = as_strided(good, shape, (0, 0, *good.strides[2:]))
    refusals = {
        "out overlaps input": memory[X.size - 8 :][:size].reshape(shape),
        "out overlaps itself": repeating,
        "out has dtype float32": wide[:size].reshape(shape),
    }
    if isinstance(good, np.ndarray):
        refusals["out is a read-only"] = as_strided(good, writeable=False)
    for message, out in refusals.items():
        with pytest.raises(ValueError, match=message):
            convolve(place, transposed, input, weight, out=out)
    assert_equal(memory, before)
    assert_equal(wide, before)


@each_torch_device
@each_operation
@pytest.mark.parametrize("name", ["weight", "bias", "residual", "out"])
def test_an_array_on_another_device_is_refused(library, transposed, name):
    before = np.ones(expected(transposed).shape, X.dtype)
    arrays = {"input": X, "weight": W, "bias": W[:, 0, 0, 0], "residual": before, "out": before}
    arrays = {key: library.put(array) for key, array in arrays.items()}
    stray = {name: arrays[name].to("cpu" if library.on_gpu else "meta")}
    with pytest.raises(ValueError, match=f"^{name} is on .*, but input is on"):
        convolve(TORCH_CARD if library.on_gpu else TORCH_HOST, transposed, **arrays | stray)
    assert_equal(arrays["out"], before)


@each_operation
def test_a_vulkan_call_refuses_an_out_on_the_host_or_of_another_dtype(transposed):
    before = np.ones(expected(transposed).shape, X.dtype)
    for message, out in {"NumPy array": before.copy(), "dtype float32": VULKAN.put(before.astype(np.float32))}.items():
        with pytest.raises(ValueError, match=f"^out .*{message}"):
            convolve(VULKAN, transposed, VULKAN.put(X), VULKAN.put(W), out=out)
        assert_equal(out, before)


def hollow(*shape):
    return np.broadcast_to(np.float16(1), shape)


@pytest.mark.parametrize(
    ("input", "weight", "options", "message"),
    [
        ((1, 1, MAX_AXIS + 1), (1, 1, 1), {"transposed": False}, "an axis may have at most"),
        ((MAX_AXIS + 1, 1, 1), (1, 1, 1), {}, "an axis may have at most"),
        ((1, 1, 3), (1, 1, 1), {"stride": 2**30}, "an axis has from 1 to"),
        ((1, 1, 1), (1, 1, 3), {"dilation": 2**30}, "an axis has from 1 to"),
        ((1, 1, 1, 1), (1, 1, 46341, 46341), {}, "a filter may have at most"),
        ((1, 1, 2), (1, 1, 10**8), {"stride": 10**8, "dilation": 3}, "taps make 100000000 phases.* at most 65536"),
        ((1, 1, 2, 2), (1, 1, 257, 256), {"stride": 301, "dilation": 2}, "taps make 65792 phases"),
        (
            (1, 1, 2),
            (1, 1, 2),
            {"stride": 10**9, "dilation": 2, "residual": hollow(1, 1, 10**9 + 3)},
            "a residual make",
        ),
        ((1, 1, 50, 50), (1, 1, 40, 40), {"stride": 40, "dilation": 39}, "phases that differ in shape.* at most 1024"),
    ],
)
def test_sizes_past_a_limit_are_refused(input, weight, options, message):
    with pytest.raises(ValueError, match=message):
        haloconv.plan(hollow(*input), hollow(*weight), **{"transposed": True} | options)


@pytest.mark.parametrize("backend", _backends.NAMES)
@pytest.mark.parametrize(("taps", "stride", "steps"), [(2, 10**9, 3), (10**8, 2, 2)], ids=["stride", "filter"])
def test_planning_lists_neither_idle_phases_nor_taps(backend, taps, stride, steps):
    """Either would take minutes and gigabytes."""
    problem = haloconv.plan(hollow(1, 1, 2), hollow(1, 1, taps), stride=stride, transposed=True)._call.problem
    targets = {"cuda": CARDS["h100"], "vulkan": VulkanTarget("GPU", "discrete", 2**30, 32768, 256, 65535)}
    backend, target = _backends.load(backend), targets.get(backend)
    assert len(planner.choose(backend, problem, target or backend.target(0)).parts) <= steps


@pytest.mark.parametrize("padding", [10**9, 2**29, 2**27])
def test_a_result_that_no_machine_could_hold_names_its_causes(padding):
    with pytest.raises(ValueError, match=rf"padding={padding}.* gives a result of shape"):
        haloconv.conv2d(X, W, padding=padding)


@pytest.mark.parametrize(
    ("name", "whole", "alike"),
    [
        ("stride", 2, 2.0),
        ("stride", (1, 2), [1, np.float32(2)]),
        ("padding", ((1, 0), 1), ((1, False), 1)),
        ("dilation", 1, True),
        ("groups", 1, 1.0),
        ("output_padding", 0, 0.0),
    ],
)
def test_a_number_that_is_no_integer_is_refused_whatever_came_before(name, whole, alike):
    haloconv.conv_transpose2d(X, W, **{name: whole})
    with pytest.raises(ValueError, match=f"{name}=.* must be whole numbers"):
        haloconv.conv_transpose2d(X, W, **{name: alike})


def test_so_is_an_upsampling():
    whole, alike = haloconv.Prologue(upsample=2), haloconv.Prologue(upsample=2.0)
    for call in haloconv.conv2d, haloconv.plan(X, W, prologue=whole):
        call(X, W, prologue=whole)
        with pytest.raises(ValueError, match="upsample"):
            call(X, W, prologue=alike)
