"""Upsampling before a convolution and a pixel shuffle after it are absorbed."""

import emulated_backend
import pytest
from compiling import F, assert_close, compiled, torch
from libraries import each_device

from haloconv.torch import _fusion

pytestmark = pytest.mark.usefixtures("compiled_inference")
LAST = torch.channels_last


def random(device, *shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device) for shape in shapes]


@each_device
@pytest.mark.parametrize(
    "options",
    [{"scale_factor": (1, 2, 2)}, {"scale_factor": (2.0, 1.0, 1.0), "mode": "nearest-exact"}, {"size": (3, 4, 10)}],
)
def test_upsampling_of_some_axes(device, options, fused):
    def function(x, w):
        return F.conv3d(F.interpolate(F.silu(x), **options), w, padding=1)

    arrays = random(device, (2, 4, 3, 4, 5), (6, 4, 3, 3, 3))
    assert_close(compiled(function)(*arrays), function(*arrays))
    assert (fused[0].before, fused[0].upsample) == ("silu", 2)


def upscale(x, w, bias, slopes, skip, factor, groups):
    y = F.pixel_shuffle(F.conv2d(x, w, bias, padding=1, groups=groups).tanh(), factor)
    return F.prelu(y, slopes) + skip


def check_shuffle(device, channels, factor, groups, order, inductor=False):
    filters = channels * factor**2
    shapes = (2, 8, 5, 6), (filters, 8 // groups, 3, 3), filters, channels, (2, channels, 5 * factor, 6 * factor)
    x, *others, skip = random(device, *shapes)
    arguments = x.contiguous(memory_format=order), *others, skip.contiguous(memory_format=order), factor, groups
    actual, expected = compiled(upscale, inductor)(*arguments), upscale(*arguments)
    assert_close(actual, expected)
    assert actual.stride() == expected.stride()


@each_device
@pytest.mark.parametrize("order", [torch.contiguous_format, LAST], ids=["first", "last"])
@pytest.mark.parametrize(("channels", "factor", "groups"), [(16, 2, 1), (32, 3, 2)])
def test_a_pixel_shuffle_with_work_on_both_sides(device, channels, factor, groups, order, fused):
    check_shuffle(device, channels, factor, groups, order)
    assert (fused[0].after, fused[0].shuffle) == ("tanh prelu add", factor)


@each_device
def test_a_pixel_shuffle_under_inductor(device, fused):
    check_shuffle(device, 16, 2, 1, LAST, inductor=True)
    assert fused[0].shuffle == 2


@pytest.mark.parametrize(("channels", "factor", "order"), [(3, 4, torch.contiguous_format), (8, 2, LAST)])
def test_a_pixel_shuffle_on_the_emulator(channels, factor, order, monkeypatch, fused):
    emulated_backend.install(monkeypatch)
    monkeypatch.setattr(_fusion, "_FEWEST_SHUFFLED", 1)
    check_shuffle("cpu", channels, factor, 1, order)
    assert fused[0].shuffle == factor


@pytest.mark.parametrize(
    "function",
    [
        lambda y, z: F.pixel_shuffle(y + z, 2),
        lambda y, z: F.pixel_shuffle(y, 2).sum() + y,
        lambda y, z: F.pixel_shuffle(y, 4),
    ],
    ids=["after_a_residual", "beside_another_reader", "few_channels"],
)
def test_a_pixel_shuffle_that_ends_the_chain(function, fused):
    def whole(x, w, z):
        return function(F.conv2d(x, w), z)

    arrays = random("cpu", (1, 4, 3, 3), (64, 4, 1, 1), (1, 64, 3, 3))
    assert_close(compiled(whole)(*arrays), whole(*arrays))
    assert fused[0].shuffle == 1
