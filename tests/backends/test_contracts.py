"""The rules of what haloconv stands on: DLPack, the CUDA driver, PTX's memory model and wgpu."""

import contextlib
import ctypes
from dataclasses import replace
from unittest import mock

import emulator
import numpy as np
import pytest
from cases import FIRST, Case, poisoned
from emulator.tensor_maps import broken_rules
from libraries import Foreign, assert_equal, integers
from runners import VulkanDevice

from haloconv import _backends, conv2d
from haloconv._arrays import dlpack
from haloconv._backends.cuda.common.launch import Launch, TensorMap
from haloconv._backends.cuda.common.target import CARDS
from haloconv._core.problem import Axis, FilterGradient, Operand, Problem
from haloconv._core.strides import channels_last_order, dense_strides
from haloconv._planning import planner

CUDA, H100 = _backends.load("cuda"), CARDS["h100"]
X, W = integers(1, 2, 5, 6), integers(3, 2, 1, 1)


def convolved(input, out=None):
    out = np.zeros((1, 3, 5, 6), np.float32) if out is None else out
    conv2d(input, W, out=out)
    return out


class Edited(Foreign):
    """A producer that changes what NumPy exports."""

    def __init__(self, array, edit):
        super().__init__(array)
        self._edit = edit

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        self._edit(dlpack._VersionedTensor.from_address(dlpack._capsule_pointer(capsule, b"dltensor_versioned")))
        return capsule


def test_dlpack_takes_a_byte_offset_pinned_memory_and_a_later_minor_version():
    def edit(exported):
        exported.version[1], exported.tensor.device_type = 99, 3
        exported.tensor.data, exported.tensor.byte_offset = exported.tensor.data - 20, 20

    assert_equal(convolved(Edited(X, edit)), np.einsum("nchw,kcrs->nkhw", X, W))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("version", (ctypes.c_uint32 * 2)(2, 0), "input exports version 2"), ("flags", 2, "input exports a copy")],
)
def test_dlpack_refuses_another_major_version_and_a_copy(field, value, message):
    convolved(Foreign(X))  # so that a prepared call is there to be found
    with pytest.raises(ValueError, match=message):
        convolved(Edited(X, lambda exported: setattr(exported, field, value)))


def test_dlpack_refuses_the_copy_of_a_producer_that_has_no_flags():
    class Copying(Foreign):
        def __dlpack__(self, stream=None):
            return self._array.copy().__dlpack__()

    with pytest.raises(ValueError, match="out exports a copy"):
        convolved(X, Copying(np.zeros((1, 3, 5, 6), np.float32)))


def test_dlpack_refuses_a_capsule_that_another_has_consumed():
    capsule = X.__dlpack__()

    class Repeating(Foreign):
        def __dlpack__(self, **options):
            return capsule

    owner = np.from_dlpack(Repeating(X))
    with pytest.raises(ValueError, match="used_dltensor"):
        convolved(Repeating(owner))


def test_stream_0_reaches_the_bindings_as_the_legacy_stream(monkeypatch):
    """Launches go there, whereas the bindings can be set to take 0 for a thread's own stream."""
    from haloconv._backends.cuda.runtime import driver

    legacy, calls = int(driver.cu.CU_STREAM_LEGACY), mock.Mock(return_value=(0,))
    monkeypatch.setattr(driver, "current", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(driver.cu, "cuStreamSynchronize", calls)
    monkeypatch.setattr(driver.cu, "cuMemcpyDtoDAsync", calls)
    CUDA.synchronize(0)
    CUDA.copy(256, 512, 4, 0, 0)
    CUDA.copy(256, 512, 4, 0, 77)
    assert [call.args[-1] for call in calls.call_args_list] == [legacy, legacy, 77]


@pytest.mark.parametrize("gradient", [False, True], ids=["forward", "gradient"])
@pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("batch", "channels", "sizes", "taps"),
    [(70_000, 64, (24, 24), 3), (1, 64, (512, 512, 256), 3), (1, 2**15, (4, 4), 2)],
    ids=["batch", "volume", "filter"],
)
def test_huge_problems_keep_to_the_drivers_limits(batch, channels, sizes, taps, channels_last, gradient):
    def operand(*shape):
        strides = dense_strides(shape, channels_last_order(len(shape)) if channels_last else range(len(shape)))
        return Operand("float16", shape, tuple(s * (n > 1) for s, n in zip(strides, shape, strict=True)))

    axes = tuple(Axis(size, taps) for size in sizes)
    input, weight = operand(batch, channels, *sizes), operand(channels, channels, *[taps] * len(axes))
    output = operand(batch, channels, *(axis.out_size for axis in axes))
    problem = FilterGradient(axes, input, output, weight) if gradient else Problem(axes, input, weight, output)
    choices = planner.ranked(CUDA, problem, H100)
    assert {"wgmma", "warp", "fma"} <= {choice.kernel for choice in choices}
    for choice in choices:
        assert "using Index = i64" in choice.launch.stub
        for launch in choice.launches:
            assert 0 < launch.blocks < 2**31
            assert launch.shared_bytes <= H100.shared_bytes
            assert len(launch.blank_parameter) <= 4096
            assert not any(broken_rules(view, 0) for view in launch.maps if view)


OVERWRITE = """
#include "common/ptx.cuh"
struct alignas(64) Params {
  TensorMap map;
  const float* input;
  float* output;
  i64 fences;
};
KERNEL(1, 1) kernel(const GRID_CONSTANT Params p) {
  const u32 stage = shared_base(), barrier = stage + 16;
  wait_for_predecessor();
  barrier_init(barrier, 1);
  for (int i = 0; i < 2; i++) {
    if (p.fences) fence_async_proxy();
    barrier_arrive_expecting(barrier, 16);
    tensor_load(stage, p.map, {{4 * i}}, barrier);
    barrier_wait(barrier, i);
    store_global<16>(p.output + 4 * i, load_shared<16>(stage));
  }
}
"""


def test_the_tma_overwrites_what_threads_have_read_only_after_a_fence():
    """The emulator holds every kernel of the other tests to this."""
    view = TensorMap("input", "float32", (8, 1, 1, 1, 1), (0, 0, 0, 0), (4, 1, 1, 1, 1), 0)
    launch = Launch(
        "kernel",
        OVERWRITE,
        blocks=1,
        threads=1,
        shared_bytes=24,
        pointers=("input", "output"),
        values=(1,),
        maps=(view,),
    )
    input, output = emulator.Pointer(poisoned(32)), emulator.Pointer(poisoned(32))
    input.memory[:] = range(32)
    emulator.run(launch, H100, input=input, output=output)
    assert output.memory.tolist() == list(range(32))
    with pytest.raises(emulator.EmulatorError, match="no fence_async_proxy since the access to offset 0"):
        emulator.run(replace(launch, values=(0,)), H100, input=input, output=output)


@pytest.fixture
def vulkan():
    return VulkanDevice()


def test_all_eight_arrays_fit_one_shaders_bindings(vulkan):
    case = Case(bias=FIRST, residual=FIRST, scale=FIRST, shift=FIRST, gain=FIRST, taps=(1, 1))
    vulkan.check(case, vulkan.choices(case, "plain")[0], ["integers"])


@pytest.mark.parametrize("channels", [21_844, 70_000, 458_745])
def test_a_long_sum_is_whole_on_vulkan(vulkan, channels):
    """The first and the last are the longest that lavapipe takes in "direct" and in "tiled"."""
    case = Case(channels=channels, filters=1, sizes=(1, 1), taps=(1, 1))
    choices = vulkan.choices(case)
    vulkan.check(case, min(choices, key=lambda choice: (choice.tile[3], choice.seconds)), ["integers"])


def test_a_sum_too_long_for_lavapipe_is_refused_there_alone(vulkan):
    problem = Case(channels=600_000, filters=1, sizes=(1, 1), taps=(1, 1)).problem
    assert not vulkan.backend.why_not("direct", problem, replace(vulkan.target, name="Some GPU"))
    with pytest.raises(ValueError, match="sums 600000 products"):
        vulkan.backend.restated(problem, replace(vulkan.target, name="llvmpipe (LLVM 15.0.6, 256 bits)"))
