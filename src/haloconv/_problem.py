"""The frozen description of one convolution, for one to three spatial axes. It holds no data and no pointers.

Letters follow cuDNN: input N C H W, filter K C R S, output N K P Q. Whatever layout the caller named, shapes and
strides here are in that order. `_arguments.py` builds a Problem and validates it; back ends can trust one.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

DType = Literal["float32", "float16", "bfloat16"]
Precision = Literal["fp32", "tf32", "half"]
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]

ITEM_BYTES: dict[str, int] = {"float32": 4, "float16": 2, "bfloat16": 2}
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
ACTIVATIONS = ("relu", "relu6", "silu", "gelu", "gelu_tanh", "leaky_relu")
PRECISIONS = ("fp32", "tf32", "half")
MAX_ALIGNMENT = 16  # the widest load of any back end; coarser alignment changes no choice


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


@dataclass(frozen=True)
class Axis:
    """One spatial axis. Output `o` and tap `t` read input `o * stride + t * dilation - pad_before`."""

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0
    pad_after: int = 0
    mode: PaddingMode = "zeros"  # always "zeros" where there is no padding; never reaches past one image width

    @property
    def window(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded_size(self) -> int:
        return self.pad_before + self.size + self.pad_after

    @property
    def out_size(self) -> int:
        return (self.padded_size - self.window) // self.stride + 1

    @property
    def is_identity(self) -> bool:
        return self.taps == self.stride == 1 and self.padded_size == self.size


@dataclass(frozen=True)
class Operand:
    """How an array lies in memory. Strides count elements, may be negative, and are 0 along axes of size 1."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = MAX_ALIGNMENT  # bytes, of element zero

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """The bytes that the array spans, as a half-open range around element zero."""
        reaches = [(size - 1) * stride * self.item_bytes for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.item_bytes


@dataclass(frozen=True)
class Activation:
    name: str  # one of ACTIVATIONS
    slope: float = 0.0  # of leaky_relu


@dataclass(frozen=True)
class Problem:
    """output = activation(convolution(input, weight) + bias + residual), summed in float32 and rounded once."""

    axes: tuple[Axis, ...]
    input: Operand  # [N, C, *sizes]
    weight: Operand  # [K, C / groups, *taps]; the input's dtype, or a 16-bit one with float32 input
    output: Operand  # [N, K, *out_sizes]; the input's dtype
    bias: Operand | None = None  # [K]; any dtype
    residual: Operand | None = None  # the output's shape and dtype; it may be the output itself
    groups: int = 1
    precision: Precision = "fp32"  # what a kernel may round; "fp32" for 16-bit input, "half" only with a 16-bit filter
    activation: Activation | None = None
    batch_invariant: bool = False

    @property
    def batch(self) -> int:
        return self.input.shape[0]

    @property
    def in_channels(self) -> int:
        """Per group."""
        return self.weight.shape[1]

    @property
    def out_channels(self) -> int:
        """Per group."""
        return self.weight.shape[0] // self.groups

    @property
    def taps(self) -> int:
        return math.prod(self.weight.shape[2:])

    @property
    def terms(self) -> int:
        """The products in one output's sum."""
        return self.in_channels * self.taps

    @property
    def pixels(self) -> int:
        """Output positions over the whole batch."""
        return self.batch * math.prod(self.output.shape[2:])

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.terms

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        """In the order in which a back end gets their addresses."""
        return self.input, self.weight, self.bias, self.residual, self.output

    @property
    def least_bytes(self) -> int:
        """The traffic of reading or writing every operand once."""
        return sum(operand.size * operand.item_bytes for operand in self.operands if operand)

    def with_batch(self, batch: int) -> "Problem":
        def resized(operand: Operand) -> Operand:
            return replace(operand, shape=(batch, *operand.shape[1:]))

        residual = self.residual and resized(self.residual)
        return replace(self, input=resized(self.input), output=resized(self.output), residual=residual)
