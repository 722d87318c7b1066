"""Convolution by implicit GEMM, from any layout, with no scratch that grows with the image."""

import importlib as _importlib
import types as _types

from haloconv._functional import conv2d, plan, tune
from haloconv._plan import PackedFilter, Plan
from haloconv._prologue import Prologue

__version__ = "0.1.0"
__all__ = ["PackedFilter", "Plan", "Prologue", "conv2d", "plan", "tune"]


def __getattr__(name: str) -> _types.ModuleType:
    if name in ("torch", "vulkan"):  # on first use
        return _importlib.import_module(f"haloconv.{name}")
    raise AttributeError(f"module 'haloconv' has no attribute {name!r}")
