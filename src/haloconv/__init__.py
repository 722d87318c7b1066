"""Convolution by implicit GEMM, from any layout, with no scratch that grows with the image."""

import importlib as _importlib
import types as _types

from haloconv._call import PackedFilter
from haloconv._convolutions import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from haloconv._functional import plan, tune
from haloconv._plan import Plan
from haloconv._prologue import Prologue

__version__ = "0.1.0"
__all__ = [
    "PackedFilter",
    "Plan",
    "Prologue",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "plan",
    "tune",
]


def __getattr__(name: str) -> _types.ModuleType:
    if name in ("torch", "vulkan"):  # on first use
        return _importlib.import_module(f"haloconv.{name}")
    raise AttributeError(f"module 'haloconv' has no attribute {name!r}")
