"""Questions about memory order and overlap."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from haloconv._core.problem import Operand


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps; `order` lists the axes from the outermost to the innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def telling_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """With 0 along axes of one element, as an Operand has them."""
    return tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True))


def memory_order(shape: Sequence[int], strides: Sequence[int], default: Sequence[int]) -> tuple[int, ...]:
    """Axes from the outermost to the innermost. Those whose stride says nothing keep their place in `default`."""
    telling = [axis for axis in default if shape[axis] > 1 and strides[axis] != 0]
    by_stride = iter(sorted(telling, key=lambda axis: -abs(strides[axis])))
    return tuple(next(by_stride) if axis in telling else axis for axis in default)


def channels_last_order(ndim: int) -> tuple[int, ...]:
    return (0, *range(2, ndim), 1)


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """PyTorch's judgement of an [N, C, ...] tensor, in which ambiguous ones count as channels-first."""
    least = strides[1]
    if least == 0 or 0 in shape:
        return False
    for axis in reversed(channels_last_order(len(shape))):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def joined(operand: Operand, axes: Sequence[int]) -> tuple[int, int] | None:
    """The size and stride of some axes, from the outermost, taken as one; None if memory does not allow that."""
    size, step = 1, 0
    for axis in reversed(axes):
        if operand.shape[axis] > 1:
            step = step if size > 1 else operand.strides[axis]
            if operand.strides[axis] != size * step:
                return None
            size *= operand.shape[axis]
    return size, step


def raw_view(operand: Operand, address: int, writable: bool = False) -> np.ndarray:
    """The elements at an address, as unsigned integers. Of a device's memory, it serves only for arithmetic."""
    interface = {
        "version": 3,
        "data": (address, not writable),
        "typestr": np.dtype(f"u{operand.item_bytes}").str,
        "shape": operand.shape,
        "strides": tuple(stride * operand.item_bytes for stride in operand.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlap(a: Operand, a_address: int, b: Operand, b_address: int) -> bool:
    """Exact, so that disjoint slices of one buffer pass. A pair too hard to decide counts as overlapping."""
    return _overlap(a, b, b_address - a_address)


@functools.lru_cache(maxsize=256)
def _overlap(a: Operand, b: Operand, distance: int) -> bool:
    origin = 1 << 60  # any address that negative strides keep positive
    try:
        return bool(np.shares_memory(raw_view(a, origin), raw_view(b, origin + distance), 100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(operand: Operand) -> bool:
    """Two indices that meet first differ along some axis: compare its first slice with the later ones."""
    for axis, size in enumerate(operand.shape):
        if size > 1:
            inner, strides = operand.shape[axis + 1 :], operand.strides[axis:]
            first, later = (Operand(operand.dtype, (count, *inner), strides) for count in (1, size - 1))
            if overlap(first, 0, later, strides[0] * operand.item_bytes):
                return True
    return False


def widest_run(operand: Operand, axis: int, most: int = 8, length: int | None = None) -> int:
    """The elements along an axis that one aligned access may take. `length` is that of a part, such as a group."""
    axis %= len(operand.shape)
    if operand.strides[axis] != 1:
        return 1
    bits = most | operand.alignment // operand.item_bytes | (length or operand.shape[axis])
    for stride in operand.strides[:axis] + operand.strides[axis + 1 :] + operand.folds:
        bits |= stride
    return bits & -bits
