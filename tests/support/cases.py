"""A convolution to test: its description, and arrays for it with poison all around them. runners.py runs one."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from haloconv._arguments import fusion
from haloconv._arguments.describe import describe
from haloconv._arguments.options import Options, spatial_axes
from haloconv._arrays.numpy import NUMPY
from haloconv._core import reference
from haloconv._core.pointwise import Pointwise
from haloconv._core.problem import Operand, Operands, Problem
from haloconv._core.strides import dense_strides, telling_strides

DTYPES = {"float32": np.dtype(np.float32), "float16": np.dtype(np.float16), "bfloat16": np.dtype(ml_dtypes.bfloat16)}
# The dtypes of input and filter, and the precision.
MODES = {
    "fp32": ("float32", "float32", "fp32"),
    "tf32": ("float32", "float32", "tf32"),
    "fp16": ("float16", "float16", "fp32"),
    "bf16": ("bfloat16", "bfloat16", "fp32"),
    "mixed": ("float32", "float16", "half"),
    "mixed_bf16": ("float32", "bfloat16", "half"),
    "mixed_tf32": ("float32", "float16", "tf32"),
    "mixed_fp32": ("float32", "float16", "fp32"),
}
FP8_MODES = {f"{name}_fp8": (*MODES[name][:2], "fp8") for name in ("fp16", "bf16", "fp32", "mixed")}
POISON = 0xFF  # a NaN in every dtype
GUARD_BYTES = 1024
INEXACT_STEPS = {"divide", "exp", "sigmoid", "tanh", "normal_cdf", "number"}  # on small integers

# "integers" are small, so every sum is exact. "specials" are those with a few NaNs and infinities in the input.
Values = Literal["integers", "floats", "specials"]


def poisoned(nbytes: int) -> np.ndarray:
    """Bytes that start at a multiple of 256, as a GPU's allocations do."""
    memory = np.full(nbytes + 256, POISON, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:nbytes]


def _without_defaults(self: Any) -> str:
    changed = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
    return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


@dataclass(frozen=True)
class Layout:
    """How an array of shape [N or K, C, *spatial] lies in memory. Axes are numbered as Python does, so -1 is W."""

    order: Literal["channels_first", "channels_last", "hwio", "reversed"] = "channels_first"
    offset: int = 0  # elements past an aligned address
    step: int = 1  # between elements of the innermost axis
    margin: int = 0  # unused elements at the end of the innermost axis
    flipped: tuple[int, ...] = ()  # axes with negative strides
    expanded: tuple[int, ...] = ()  # axes with stride 0

    __repr__ = _without_defaults

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        axes = range(len(shape))
        order = {
            "channels_first": [*axes],
            "channels_last": [0, *axes[2:], *axes[1:2]],
            "hwio": [*axes[2:], *axes[1:2], 0],
            "reversed": [*axes[::-1]],
        }[self.order]
        stored = list(shape)
        for axis in self.expanded:
            stored[axis] = 1
        stored[order[-1]] += self.margin
        strides = [stride * self.step for stride in dense_strides(stored, order)]
        for axis in self.flipped:
            strides[axis] *= -1
        for axis in self.expanded:
            strides[axis] = 0
        return tuple(strides)


FIRST, LAST = Layout(), Layout("channels_last")
SHARED = Layout(expanded=(0,))


class Placed:
    """An array inside an allocation of its own, whose guards and gaps are poison. So is the array, at first."""

    def __init__(self, dtype: str, shape: tuple[int, ...], layout: Layout) -> None:
        kind, strides = DTYPES[dtype], layout.strides(shape)
        first, last = Operand(dtype, shape, strides).extent
        start = GUARD_BYTES + layout.offset * kind.itemsize
        self.allocation = poisoned(start + last - first + GUARD_BYTES)
        self.origin = start - first  # of element zero, in the allocation
        self.extent = slice(start, start + last - first)
        self.array = np.ndarray(shape, kind, self.allocation, self.origin, [s * kind.itemsize for s in strides])

    def stray_bytes(self) -> list[int]:
        """Where the poison outside the array is gone, in bytes from element zero."""
        copy = self.allocation.copy()
        bits = np.ndarray(self.array.shape, f"u{self.array.itemsize}", copy, self.origin, self.array.strides)
        bits[...] = np.iinfo(bits.dtype).max
        return (np.flatnonzero(copy != POISON) - self.origin).tolist()


@dataclass(frozen=True)
class Case:
    """Options are spelt as for `conv2d`. Channels and filters are per group, and sizes are before upsampling."""

    batch: int = 1
    channels: int = 8
    filters: int = 8
    sizes: tuple[int, ...] = (8, 8)
    taps: tuple[int, ...] = (3, 3)
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    padding_mode: Any = "zeros"
    activation: Any = None
    batch_invariant: bool = False
    mode: str = "fp32"  # one of MODES or FP8_MODES
    input: Layout = FIRST
    weight: Layout = FIRST
    output: Layout | None = None  # None is dense, in the input's order
    bias: Layout | None = None
    bias_dtype: str | None = None  # None is the input's
    residual: Layout | Literal["output"] | None = None  # "output" adds to the output in place
    scale: Layout | None = None  # of [N, C]; SHARED is one [C] for all samples
    shift: Layout | None = None
    input_activation: Any = None
    upsample: Any = 1
    gain: Layout | None = None
    operation: str = "convolution"  # for "filter_gradient", `weight` and `output` lay out their gradients
    output_padding: Any = 0
    # Any steps, in the place of those that the public arguments stand for; and each channel operand that they read.
    prologue: Pointwise | None = None
    epilogue: Pointwise | None = None
    operands: tuple[tuple[str, str, Layout], ...] = ()  # name, dtype and layout

    __repr__ = _without_defaults

    @property
    def options(self) -> Options:
        rank, activation = len(self.sizes), self.activation
        if self.gain:  # as the compile back end spells a BatchNorm
            terms = tuple(name for name in ("bias", "residual") if getattr(self, name))
            activation = fusion._program("gain", terms, fusion.activation_of(activation))
        return Options(
            *(rank, self.stride, self.padding, self.dilation, self.groups, self.padding_mode),
            *(None, None, (MODES | FP8_MODES)[self.mode][2], activation, self.batch_invariant),
            input_activation=self.input_activation,
            upsample=self.upsample,
            operation=self.operation,
            output_padding=self.output_padding,
        )

    @property
    def problem(self) -> Problem:
        return self._describe(self._place())

    def _place(self) -> dict[str, Placed]:
        dtype, weight_dtype, _ = (MODES | FP8_MODES)[self.mode]
        filters = self.groups * self.filters
        shape = (self.batch, filters, *(axis.out_size for axis in spatial_axes(self.options, self.sizes, self.taps)))
        transposed = self.operation == "transposed"
        matrix = (self.groups * self.channels, self.filters) if transposed else (filters, self.channels)
        arrays = {
            "input": Placed(dtype, (self.batch, self.groups * self.channels, *self.sizes), self.input),
            "weight": Placed(weight_dtype, (*matrix, *self.taps), self.weight),
            "output": Placed(dtype, shape, self.output or Layout(self.input.order)),
        }
        if self.operation == "filter_gradient":
            return arrays | {"weight": arrays["output"], "output": arrays["weight"]}
        if self.bias:
            arrays["bias"] = Placed(self.bias_dtype or dtype, (filters,), self.bias)
        if self.residual:
            arrays["residual"] = arrays["output"] if self.residual == "output" else Placed(dtype, shape, self.residual)
        for name, layout in ("scale", self.scale), ("shift", self.shift):
            if layout:
                arrays[name] = Placed("float32", (self.batch, self.groups * self.channels), layout)
        if self.gain:
            arrays["gain"] = Placed("float32", (filters,), self.gain)
        for name, kind, layout in self.operands:
            of_input = self.prologue and name in self.prologue.operands
            arrays[name] = Placed(kind, (self.batch, self.groups * self.channels) if of_input else (filters,), layout)
        return arrays

    def _describe(self, arrays: dict[str, Placed]) -> Problem:
        views = {name: NUMPY.view(name, placed.array) for name, placed in arrays.items()}
        further = {name: views.pop(name) for name, _, _ in self.operands}
        problem = describe(NUMPY, views, self.options)[0]
        if not (self.prologue or self.epilogue):
            return problem
        table = {n: Operand(v.dtype, v.shape, telling_strides(v.shape, v.strides)) for n, v in further.items()}
        operands = Operands(problem.operands | table)
        return replace(problem, prologue=self.prologue, epilogue=self.epilogue, operands=operands)

    def arrays(self, values: Values = "integers", seed: int = 0) -> dict[str, Placed]:
        """By the names of a kernel's pointers, filled but for the output."""
        arrays, random = self._place(), np.random.default_rng(seed)
        for name in sorted(arrays.keys() - {"output"}):
            array = arrays[name].array
            if values == "floats":
                scale = (
                    math.prod(array.shape[1:]) ** -0.5 if name == "weight" else 1
                )  # sums stay where activations bend
                array[...] = random.standard_normal(array.shape) * scale
            else:
                array[...] = random.integers(-3, 4, array.shape)
        if values == "specials":
            input = arrays["input"].array
            input.flat[[0, -1]] = np.nan
            # Upsampling may add up the taps that see one pixel, and infinity * (2 - 1) is not the reference's NaN.
            specials = [np.nan, np.inf, -np.inf] if self.upsample == 1 else [np.nan] * 3
            input.flat[random.integers(0, input.size, 3)] = np.array(specials, input.dtype)
        return arrays


def expected(
    problem: Problem, arrays: dict[str, Placed], values: Values, is_fp8: bool = False
) -> tuple[np.ndarray, np.ndarray | float]:
    """The result, and the error allowed in each element. Call it before the output is written."""
    given = {name: placed.array for name, placed in arrays.items() if name != "output"}
    with np.errstate(invalid="ignore"):
        result, allowed = reference.evaluate(problem, is_fp8, **given)
    steps = [step for program in (problem.prologue, problem.epilogue) if program for step in program.steps]
    if values == "floats" or any(op in INEXACT_STEPS or (op == "constant" and leaf % 1) for op, _, leaf in steps):
        return result, allowed
    return result.astype(DTYPES[problem.output.dtype]).astype(np.float64), 0.0
