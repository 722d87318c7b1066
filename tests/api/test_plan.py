"""`plan`, packed filters, and the choice of a kernel family."""

import copy
import gc

import numpy as np
import pytest
import torch
from libraries import assert_equal, each_backend, each_library, each_library_with_views, integers, torch_conv2d

from haloconv import PackedFilter, conv2d, plan

# In float16 and with this many channels, the CUDA back end packs the filter.
X, W, B = (integers(*shape, dtype=np.float16) for shape in [(2, 32, 7, 8), (64, 32, 3, 3), (64,)])


def shifted(library, array):
    """The same values, one element past an aligned address."""
    return library.put(np.concatenate([array.ravel()[:1], array.ravel()]))[1:].reshape(array.shape)


@each_library
def test_a_plan_runs_on_other_arrays_of_the_same_kind(library):
    planned = plan(library.put(0 * X), library.put(0 * W), library.put(0 * B), padding=1, activation="relu")
    assert_equal(planned(*map(library.put, (X, W, B))), torch_conv2d(X, W, B, padding=1).clip(0))


@each_backend
def test_the_optional_arrays_need_not_be_those_planned(library):
    input, weight, residual = library.put(X), library.put(W), integers(2, 64, 5, 6, dtype=np.float16)
    planned, out = plan(input, weight, library.put(B)), library.put(residual)
    assert_equal(planned(input, weight), torch_conv2d(X, W))
    assert planned(input, weight, library.put(B), residual=out, out=out) is out
    assert_equal(out, torch_conv2d(X, W, B) + residual)


def test_planning_writes_nothing():
    out = np.zeros((2, 64, 5, 6), np.float16)
    plan(X, W, out=out)
    assert not out.any()


@pytest.mark.parametrize(
    ("input", "weight", "message"),
    [
        (X[:1], W, r"input has shape \(1, 32, 7, 8\), but the plan was made for \(2, 32, 7, 8\)"),
        (np.asfortranarray(X), W, "input has strides"),
        (X.astype(np.float32), W, "input has dtype float32, but the plan was made for float16"),
        (X, W[:8], r"weight has shape \(8, 32, 3, 3\)"),
        (X, W[::-1], "weight has strides"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_a_plan_refuses_other_arrays(input, weight, message):
    with pytest.raises(ValueError, match=message):
        plan(X, W)(input, weight)


@each_backend
def test_a_plan_explains_itself_and_cannot_be_changed(library):
    planned = plan(library.put(X), library.put(W))
    lines = dict(map(str.strip, line.split(":", 1)) for line in planned.explain().splitlines())
    assert lines.keys() >= {"backend", "kernel", "tile", "split"}
    assert lines["scratch"] == f"{planned.scratch_bytes} bytes"
    assert lines["kernel"] in repr(planned)
    for name in "scratch_bytes", "stride":
        with pytest.raises(AttributeError):
            setattr(planned, name, 2)


@each_backend
def test_scratch_does_not_grow_with_the_image(library):
    pixel, weight = library.put(X[:1, :, :1, :1]), library.put(W)
    for size in 64, 30_000:
        shape = (4, 32, size, size)
        input = pixel.expand(shape) if library.on_gpu else np.broadcast_to(pixel, shape)
        assert plan(input, weight, padding=1).scratch_bytes <= 4 * W.nbytes + (32 << 20)


@each_library
def test_a_packed_filter_stands_for_the_filter(library):
    input = library.put(X)
    planned = plan(input, library.put(W), padding=1)
    packed = planned.pack(library.put(W))
    gc.collect()
    assert isinstance(packed, PackedFilter)
    assert_equal(planned(input, packed), torch_conv2d(X, W, padding=1))
    assert_equal(conv2d(input, packed, padding=1), torch_conv2d(X, W, padding=1))
    assert plan(input, packed, padding=1).scratch_bytes <= planned.scratch_bytes


@each_library_with_views
def test_a_packed_filter_is_a_snapshot(library):
    input, weight = library.put(X), library.put(W)
    planned = plan(input, weight, padding=1)
    packed = planned.pack(weight)
    weight += 1
    assert_equal(planned(input, packed), torch_conv2d(X, W, padding=1))


@each_backend
def test_a_plan_and_its_packed_filter_serve_misaligned_arrays(library):
    planned, expected = plan(library.put(X), library.put(W), padding=1), torch_conv2d(X, W, padding=1)
    input, weight = shifted(library, X), shifted(library, W)
    assert_equal(planned(input, weight), expected)
    assert_equal(planned(input, planned.pack(weight)), expected)


def test_packing_a_filter_with_gaps_and_negative_strides():
    weight = W[::-2, :, ::-1]
    planned = plan(X, weight)
    assert_equal(planned(X, planned.pack(weight)), torch_conv2d(X, weight))


def test_a_packed_filter_is_refused_where_it_does_not_fit():
    square = W[:3, :3].copy()
    packed = plan(X[:, :3], square).pack(square)
    with pytest.raises(ValueError, match=r"weight has shape \(3, 3, 3, 3\), but the plan was made for \(64, 32"):
        plan(X, W)(X, packed)
    with pytest.raises(ValueError, match="packed with filter_layout='OIHW' and groups=1, not 'HWIO' and 1"):
        conv2d(X[:, :3], packed, filter_layout="HWIO")
    with pytest.raises(ValueError, match="groups=1, not 'OIHW' and 3"):
        conv2d(X[:, :9], packed, groups=3)
    with pytest.raises(TypeError, match=r"bias must be .* not PackedFilter"):
        conv2d(X, W, packed)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(packed)


def test_pack_refuses_what_is_not_the_planned_filter():
    planned = plan(X, W)
    with pytest.raises(ValueError, match=r"weight has shape \(8, 32, 3, 3\)"):
        planned.pack(W[:8])
    with pytest.raises(ValueError, match="packed already"):
        planned.pack(planned.pack(W))
    with pytest.raises(TypeError, match=r"^weight must be .* not list"):
        planned.pack([1.0])


@each_backend
def test_the_plain_kernel_runs_only_when_asked_for(library, monkeypatch):
    input, weight = library.put(X), library.put(W)
    assert "plain" not in repr(plan(input, weight))
    plain = plan(input, weight, kernel="plain")
    assert "plain" in repr(plain)
    assert_equal(plain(input, weight), torch_conv2d(X, W))
    monkeypatch.setenv("HALOCONV_KERNEL", "plain")
    assert "plain" in repr(plan(input, weight))


def test_an_unknown_kernel_is_refused_and_its_source_named(monkeypatch):
    conv2d(X, W)
    with pytest.raises(ValueError, match=r"^kernel='fft' is not one of .*'plain'$"):
        plan(X, W, kernel="fft")
    monkeypatch.setenv("HALOCONV_KERNEL", "fft")
    with pytest.raises(ValueError, match=r"'fft' is not one of .*HALOCONV_KERNEL"):
        conv2d(X, W)
    assert "plain" in repr(plan(X, W, kernel="plain"))


@pytest.mark.gpu
def test_a_plan_takes_its_packing_of_a_better_aligned_filter():
    x = torch.randn(8, 128, 56, 56, device="cuda").half().contiguous(memory_format=torch.channels_last)
    misaligned = torch.randn(1 + 128 * 9 * 128, device="cuda").half()[1:].view(128, 3, 3, 128).permute(0, 3, 1, 2)
    planned = plan(x, misaligned, padding=1)
    assert torch.equal(planned(x, planned.pack(misaligned.clone())), planned(x, misaligned))
