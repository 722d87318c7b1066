"""Tensor maps in the driver's terms."""

import ctypes
from typing import Any

from haloconv._backends.cuda.common.launch import MAP_BYTES, TensorMap
from haloconv._backends.cuda.runtime.driver import checked, cu

_TYPES = {"float16": "FLOAT16", "bfloat16": "BFLOAT16", "float32": "FLOAT32", "tf32": "TFLOAT32", "e4m3": "UINT8"}
_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}


def settings(view: TensorMap) -> tuple[Any, ...]:
    """The enumerators among the arguments of `cuTensorMapEncodeTiled`, in their order. It needs no GPU."""
    return (
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TYPES[view.dtype]}"),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[view.swizzle_bytes]}"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def encode(view: TensorMap, address: int) -> bytes:
    dtype, *others = settings(view)
    encoded = checked(
        cu.cuTensorMapEncodeTiled(
            dtype,
            len(view.sizes),
            address,
            [cu.cuuint64_t(size) for size in view.sizes],
            [cu.cuuint64_t(stride) for stride in view.strides],
            [cu.cuuint32_t(size) for size in view.box],
            [cu.cuuint32_t(step) for step in view.steps],
            *others,
        )
    )
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)
