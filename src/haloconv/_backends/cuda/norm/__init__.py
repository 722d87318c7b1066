"""The launches that turn an image into GroupNorm's scale and shift. `norm/moments.cuh` has what passes between."""

from haloconv._backends.cuda.common import geometry
from haloconv._backends.cuda.common.launch import Launch
from haloconv._backends.cuda.common.params import divisor
from haloconv._backends.cuda.common.source import Setting, stub
from haloconv._backends.cuda.common.target import Target
from haloconv._core.problem import Operand, ceil_div, float_bits, round_up
from haloconv._core.strides import widest_run

MOMENT_FLOATS = 4
_THREADS = 256
_JOIN_THREADS = 1024
_BLOCKS_EACH = 8  # of an SM, to keep memory busy
_THREAD_VALUES = 16, 1024  # in one sum: enough to be worth a block, and few enough for float32


def gather_moments(image: Operand, target: Target) -> tuple[Launch, int]:
    """From "input", of shape [N, C, pixels], to "moments". Also returns the parts of a sample."""
    batch, channels, pixels = image.shape
    channels_last = geometry.is_channels_last(image)
    run = widest_run(image, 1 if channels_last else 2, 16 // image.item_bytes)
    my_channels = run if channels_last else 1
    channel_threads = min(1 << (ceil_div(channels, my_channels) - 1).bit_length(), 32 if channels_last else 8)
    channel_tiles, pixel_threads = ceil_div(channels, channel_threads * my_channels), _THREADS // channel_threads

    # The parts set the order of the sum, so they do not depend on the batch.
    least, most = (values * pixel_threads for values in _THREAD_VALUES)
    even = ceil_div(pixels * channel_tiles, _BLOCKS_EACH * target.sms)
    part_pixels = round_up(min(max(even, least), most), run * pixel_threads // my_channels)
    parts = ceil_div(pixels, part_pixels)
    settings: dict[str, Setting] = {
        "Input": image.dtype,
        "Index": "int64",
        "THREADS": _THREADS,
        "CHANNEL_THREADS": channel_threads,
        "CHANNELS_LAST": channels_last,
        "RUN": run,
    }
    values = (channels, pixels, part_pixels, *image.strides, *divisor(channel_tiles, True), *divisor(parts, True))
    text, blocks = stub("norm/gather_moments.cu", settings), batch * parts * channel_tiles
    return Launch(
        "haloconv_gather_moments", text, blocks, _THREADS, 8 * _THREADS * my_channels, ("input", "moments"), values
    ), parts


def join_moments(
    shape: tuple[int, ...], parts: int, groups: int | None, weight: Operand | None, bias: Operand | None, epsilon: float
) -> Launch:
    """From "moments", "weight" and "bias" to "scale" and "shift". `shape` is the image's [N, C, pixels].

    Without `groups`, those two get each channel's mean and variance over the whole batch.
    """
    batch, channels, pixels = shape
    is_affine = groups is not None
    threads = _JOIN_THREADS if groups and parts * channels // groups > 2 * _JOIN_THREADS else _THREADS
    if groups is None:
        batch, parts, pixels, groups = 1, batch * parts, batch * pixels, channels
    settings: dict[str, Setting] = {
        "Weight": weight.dtype if weight else "float32",
        "Bias": bias.dtype if bias else "float32",
        "Index": "int64",
        "THREADS": threads,
        "IS_AFFINE": is_affine,
        "HAS_WEIGHT": weight is not None,
        "HAS_BIAS": bias is not None,
    }
    strides = (operand.strides[0] if operand else 0 for operand in (weight, bias))
    values: tuple[int, ...] = (channels, parts, pixels, *strides, float_bits(epsilon))
    values += (*divisor(groups, True), *divisor(channels // groups, True))
    return Launch(
        "haloconv_join_moments",
        stub("norm/join_moments.cu", settings),
        batch * groups,
        threads,
        128,
        ("weight", "bias", "scale", "shift", "moments"),
        values,
    )
