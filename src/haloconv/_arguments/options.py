"""The caller's options, in every spelling that they may have, turned into checked values."""

import numbers
import operator
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv._core.errors import ArgumentError, one_of
from haloconv._core.problem import PADDING_MODES, Axis, TransposedAxis

KERNEL_VARIABLE = "HALOCONV_KERNEL"
MAX_AXIS = 2**31 - 2**16  # coordinates are 32-bit in the kernels, with room for a tile's overhang

# os.environ.get() raises and catches two exceptions for an unset name, which would be a tenth of a call's host time.
_ENVIRONMENT, _KERNEL_KEY = vars(os.environ)["_data"], os.environ.encodekey(KERNEL_VARIABLE)


def kernel_from_environment() -> str | None:
    return os.environ.get(KERNEL_VARIABLE) or None if _KERNEL_KEY in _ENVIRONMENT else None


class Options(NamedTuple):
    """Everything about a call but its arrays, as the caller spelt it."""

    rank: int  # spatial axes
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    padding_mode: Any = "zeros"
    layout: Any = None  # channels first, as is filter_layout
    filter_layout: Any = None
    precision: Any = None
    activation: Any = None
    batch_invariant: Any = False
    backend: Any = None
    kernel: Any = None
    operation: str = "convolution"  # or "transposed", or "filter_gradient"
    output_padding: Any = 0
    upsample: Any = 1
    input_activation: Any = None
    shuffle: int = 1  # the factor of a pixel shuffle, which the residual and any operand of its shape follow
    wants_moments: bool = False


def hashable(value: Any) -> Any:
    """The same option with tuples for lists and arrays."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value


def are_whole(values: Sequence[Any]) -> bool:
    """Whether no float or bool hides among them. One that equals an int would find the call cached for that."""
    for value in values:
        if type(value) is not int and not (
            are_whole(value) if isinstance(value, tuple) else isinstance(value, str | np.integer)
        ):
            return False
    return True


def integer(name: str, value: Any, least: int, given: Any = None) -> int:
    """`given` is the whole argument, where `value` is a part of it."""
    shown = f"{name}={value if given is None else given!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{shown} must be whole numbers, and {value!r} is a {type(value).__name__}")
    number = operator.index(value)
    if not least <= number <= MAX_AXIS:
        raise ArgumentError(f"{shown} must be at least {least} and at most {MAX_AXIS}")
    return number


def _for_each_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, rank):
        hint = f"; for one axis's two sides, write ({value!r},)" * ((name, rank, len(values)) == ("padding", 1, 2))
        raise ArgumentError(f"{name}={value!r} must be one value, or one for each of the {rank} spatial axes{hint}")
    return values * (rank // len(values))


def _integers(name: str, value: Any, rank: int) -> list[int]:
    return [integer(name, part, 1, value) for part in _for_each_axis(name, value, rank)]


def _paddings(padding: Any, sizes: Sequence[int], windows: list[int], strides: list[int]) -> list[tuple[int, int]]:
    if isinstance(padding, str):
        if one_of("padding", padding, ("valid", "same", "VALID", "SAME")).lower() == "valid":
            return [(0, 0)] * len(windows)
        axes = zip(sizes, windows, strides, strict=True)
        totals = (max(window - 1 - (size - 1) % stride, 0) for size, window, stride in axes)
        return [(total // 2, total - total // 2) for total in totals]
    pairs = [p if isinstance(p, tuple) else (p, p) for p in _for_each_axis("padding", padding, len(windows))]
    if any(len(pair) != 2 for pair in pairs):
        raise ArgumentError(f"padding={padding!r} must give each axis a number or a pair (before, after)")
    return [(integer("padding", before, 0, padding), integer("padding", after, 0, padding)) for before, after in pairs]


def _transposed_axes(
    options: Options, sizes: Sequence[int], taps: Sequence[int], strides: list[int], dilations: list[int]
) -> tuple[Axis, ...]:
    if options.padding_mode != "zeros":
        raise ArgumentError(f"padding_mode={options.padding_mode!r}, but a transposed convolution takes only 'zeros'")
    if isinstance(options.padding, str):
        raise ArgumentError(f"padding={options.padding!r}, but a transposed convolution takes only numbers")
    paddings, given = _paddings(options.padding, sizes, list(taps), strides), options.output_padding
    extras = [integer("output_padding", part, 0, given) for part in _for_each_axis("output_padding", given, len(sizes))]
    if any(extra >= max(steps) for extra, *steps in zip(extras, strides, dilations, strict=True)):
        raise ArgumentError(
            f"output_padding={given!r} must be less than stride={options.stride!r} or dilation={options.dilation!r}"
        )
    parts = zip(sizes, taps, strides, dilations, paddings, extras, strict=True)
    axes = tuple(
        TransposedAxis(size, count, stride, dilation, before, after - extra)
        for size, count, stride, dilation, (before, after), extra in parts
    )
    if not all(1 <= axis.out_size <= MAX_AXIS - axis.window for axis in axes):
        raise ArgumentError(
            f"input has {tuple(sizes)} pixels, which stride={options.stride!r} and padding={options.padding!r} make "
            f"{tuple(axis.out_size for axis in axes)}; with the filter's reach, an axis has from 1 to {MAX_AXIS}"
        )
    return axes


def spatial_axes(options: Options, sizes: tuple[int, ...], taps: tuple[int, ...]) -> tuple[Axis, ...]:
    rank, factors = options.rank, _integers("prologue.upsample", options.upsample, options.rank)
    if max(factors) > (1 if options.operation == "transposed" else 2):
        limit = (
            ", but a transposed convolution takes only 1" if options.operation == "transposed" else " must be 1 or 2"
        )
        raise ArgumentError(f"prologue.upsample={options.upsample!r}{limit}")
    sizes = tuple(map(operator.mul, sizes, factors))
    strides, dilations = _integers("stride", options.stride, rank), _integers("dilation", options.dilation, rank)
    windows = [(count - 1) * dilation + 1 for count, dilation in zip(taps, dilations, strict=True)]
    if options.operation == "transposed":
        return _transposed_axes(options, sizes, taps, strides, dilations)
    if any(part != 0 for part in _for_each_axis("output_padding", options.output_padding, rank)):
        raise ArgumentError(f"output_padding={options.output_padding!r} is for transposed convolution alone")
    paddings = _paddings(options.padding, sizes, windows, strides)
    modes = [
        one_of("padding_mode", mode, PADDING_MODES)
        for mode in _for_each_axis("padding_mode", options.padding_mode, rank)
    ]
    axes = tuple(
        Axis(
            sizes[i],
            taps[i],
            strides[i],
            dilations[i],
            *paddings[i],
            modes[i] if any(paddings[i]) else "zeros",
            factors[i],
        )
        for i in range(rank)
    )
    padded = tuple(axis.padded_size for axis in axes)
    for axis in axes:
        most = {"reflect": axis.size - 1, "circular": axis.size}.get(axis.mode, MAX_AXIS)
        if max(axis.pad_before, axis.pad_after) > most:
            raise ArgumentError(
                f"padding={options.padding!r} is too wide for padding_mode={axis.mode!r}: "
                f"an axis of size {axis.size} takes at most {most}"
            )
        if axis.window > axis.padded_size:
            raise ArgumentError(
                f"weight covers {tuple(windows)} pixels with dilation={options.dilation!r}, "
                f"but input has only {padded} with padding={options.padding!r}"
            )
        if axis.padded_size > MAX_AXIS:
            raise ArgumentError(f"input has {padded} pixels with its padding; an axis may have at most {MAX_AXIS}")
    return axes


def _layouts(options: Options) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those that an image may have, and a filter. The first is the default, and the order of a Problem's axes."""
    spatial = "DHW"[-options.rank :]
    filters = ("IO{}", "I{}O", "{}OI", "{}IO") if options.operation == "transposed" else ("OI{}", "O{}I", "{}IO")
    return (f"NC{spatial}", f"N{spatial}C"), tuple(layout.format(spatial) for layout in filters)


def with_layouts(options: Options) -> Options:
    """With the defaults spelt out, as `image_axes` and `filter_axes` need them."""
    (image, *_), (filter, *_) = _layouts(options)
    return options._replace(
        layout=image if options.layout is None else options.layout,
        filter_layout=filter if options.filter_layout is None else options.filter_layout,
    )


def image_axes(options: Options) -> tuple[int, ...]:
    """Where N, C and each spatial axis are in the caller's input and output."""
    allowed = _layouts(options)[0]
    return tuple(map(one_of("layout", options.layout, allowed).index, allowed[0]))


def filter_axes(options: Options) -> tuple[int, ...]:
    """Where each axis of a Problem's weight is in the caller's filter."""
    allowed = _layouts(options)[1]
    return tuple(map(one_of("filter_layout", options.filter_layout, allowed).index, allowed[0]))
