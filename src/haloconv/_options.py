"""The caller's options, in every spelling that they may have, turned into checked values."""

import math
import numbers
import operator
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv._errors import ArgumentError
from haloconv._problem import ACTIVATIONS, PADDING_MODES, Activation, Axis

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
    layout: Any = "NCHW"
    filter_layout: Any = "OIHW"
    precision: Any = None
    activation: Any = None
    batch_invariant: Any = False
    backend: Any = None
    kernel: Any = None
    input_activation: Any = None
    upsample: Any = 1
    wants_moments: bool = False


def hashable(value: Any) -> Any:
    """The same option with tuples for lists and arrays."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value


def one_of(name: str, value: Any, allowed: Sequence[str]) -> Any:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{name}={value!r} is not one of {', '.join(map(repr, allowed))}")
    return value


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
        raise ArgumentError(f"{name}={value!r} must be one value, or one for each of the {rank} spatial axes")
    return values * (rank // len(values))


def _integers(name: str, value: Any, rank: int) -> list[int]:
    return [integer(name, part, 1, value) for part in _for_each_axis(name, value, rank)]


def _paddings(padding: Any, windows: list[int], strides: list[int]) -> list[tuple[int, int]]:
    if isinstance(padding, str):
        if one_of("padding", padding, ("valid", "same")) == "valid":
            return [(0, 0)] * len(windows)
        if set(strides) != {1}:
            raise ArgumentError(f"padding='same' needs stride 1, not stride={tuple(strides)}; give the padding in full")
        return [((window - 1) // 2, window // 2) for window in windows]
    pairs = [p if isinstance(p, tuple) else (p, p) for p in _for_each_axis("padding", padding, len(windows))]
    if any(len(pair) != 2 for pair in pairs):
        raise ArgumentError(f"padding={padding!r} must give each axis a number or a pair (before, after)")
    return [(integer("padding", before, 0, padding), integer("padding", after, 0, padding)) for before, after in pairs]


def spatial_axes(options: Options, sizes: tuple[int, ...], taps: tuple[int, ...]) -> tuple[Axis, ...]:
    rank, upsample = options.rank, integer("prologue.upsample", options.upsample, 1)
    if upsample > 2:
        raise ArgumentError(f"prologue.upsample={upsample} must be 1 or 2")
    sizes = tuple(size * upsample for size in sizes)
    strides, dilations = _integers("stride", options.stride, rank), _integers("dilation", options.dilation, rank)
    windows = [(count - 1) * dilation + 1 for count, dilation in zip(taps, dilations, strict=True)]
    paddings = _paddings(options.padding, windows, strides)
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
            upsample,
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


def activation(value: Any, name: str = "activation") -> Activation | None:
    match value:
        case None:
            return None
        case str() if value in ACTIVATIONS and value != "leaky_relu":
            return Activation(value)
        case ("leaky_relu", numbers.Real() as slope) if math.isfinite(slope):
            return Activation("leaky_relu", float(slope))
    names = ", ".join(repr(known) for known in ACTIVATIONS if known != "leaky_relu")
    raise ArgumentError(f"{name}={value!r} is not None, {names} or ('leaky_relu', slope)")


def image_axes(options: Options) -> tuple[int, ...]:
    """Where N, C and each spatial axis are in the caller's input and output."""
    spatial = "DHW"[-options.rank :]
    layout = one_of("layout", options.layout, (f"NC{spatial}", f"N{spatial}C"))
    return tuple(map(layout.index, f"NC{spatial}"))


def filter_axes(options: Options) -> tuple[int, ...]:
    """Where K, C and each spatial axis are in the caller's filter."""
    spatial = "DHW"[-options.rank :]
    layout = one_of("filter_layout", options.filter_layout, (f"OI{spatial}", f"O{spatial}I", f"{spatial}IO"))
    return tuple(map(layout.index, f"OI{spatial}"))
