"""Tensor maps: the limits that cuTensorMapEncodeTiled documents, and the encoding that copies.cpp reads."""

import struct

from haloconv._backends.cuda.common.launch import MAP_BYTES, TensorMap

_ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "tf32": 4, "e4m3": 1}


def broken_rules(map: TensorMap, address: int) -> list[str]:
    row_bytes = map.box[0] * _ITEM_BYTES[map.dtype]
    rules = {
        "it has five axes": len(map.sizes) == len(map.box) == len(map.steps) == len(map.strides) + 1 == 5,
        "its address is a multiple of 16": address % 16 == 0,
        "sizes are from 1 to 2^32": all(1 <= size <= 2**32 for size in map.sizes),
        "strides are multiples of 16 below 2^40": all(0 <= step < 2**40 and step % 16 == 0 for step in map.strides),
        "the box is from 1 to 256 each way": all(1 <= size <= 256 for size in map.box),
        "a row of the box is a multiple of 16 bytes": row_bytes % 16 == 0,
        "the swizzle is none (0 or 16), 32, 64 or 128 bytes": map.swizzle_bytes in (0, 16, 32, 64, 128),
        # The driver also takes a shorter row, but the manual does not say how that lies in shared memory.
        "a row of the box fills the swizzle's span": map.swizzle_bytes in (0, row_bytes),
        "steps are from 1 to 8": all(1 <= step <= 8 for step in map.steps),
        "the innermost step is 1": map.steps[0] == 1,
    }
    return [rule for rule, kept in rules.items() if not kept]


def encode(map: TensorMap | None) -> bytes:
    """The first field is for the array's address."""
    if map is None:
        return bytes(MAP_BYTES)
    item_bytes = _ITEM_BYTES[map.dtype]
    wide = (0, *map.sizes, item_bytes, *map.strides)
    narrow = (*map.box, *map.steps, item_bytes, map.swizzle_bytes, map.dtype == "tf32")
    return struct.pack("11q13H", *wide, *narrow).ljust(MAP_BYTES, b"\0")
