"""The frozen description of one convolution, for one to three spatial axes. It holds no data and no pointers.

Letters follow cuDNN: input N C H W, filter K C R S, output N K P Q. Whatever layout the caller named, shapes and
strides here are in that order. `_arguments/` builds a Problem and validates it; back ends can trust one.
"""

import ctypes
import math
import sys
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from haloconv._core.caches import cached
from haloconv._core.pointwise import Pointwise

DType = Literal["float32", "float16", "bfloat16"]
Precision = Literal["fp32", "tf32", "half"]
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]

ITEM_BYTES: dict[str, int] = {"float32": 4, "float16": 2, "bfloat16": 2}
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
PRECISIONS = ("fp32", "tf32", "half", "fp8")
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
    upsample: int = 1  # `size` counts the upsampled pixels, and pixel `i` of those is `i // upsample` in memory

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
    def is_padded(self) -> bool:
        return self.pad_before + self.pad_after > 0

    @property
    def is_identity(self) -> bool:
        return self.taps == self.stride == self.upsample == 1 and self.pad_before == self.pad_after == 0


class TransposedAxis(Axis):
    """Input `i` and tap `t` add to output `i * stride + t * dilation - pad_before`.

    Its padding is cut off the output. `pad_after` is less by PyTorch's `output_padding`, and so may be negative.
    """

    @property
    def out_size(self) -> int:
        return (self.size - 1) * self.stride + self.window - self.pad_before - self.pad_after


@dataclass(frozen=True)
class Operand:
    """How an array lies in memory. Strides count elements, may be negative, and are 0 along axes of size 1."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = MAX_ALIGNMENT  # bytes, of element zero
    folds: tuple[int, ...] = ()  # where its filters are unevenly spaced, the strides of their later digits and groups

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


class Digit(NamedTuple):
    """Of a filter's number within its group. See `folding.py`."""

    base: int
    axis: int = 0  # whose phases it counts, with -1 for the last; 0 if it counts output channels
    skips: tuple[int, int] = (0, 0)  # the phases that the axis's first position lacks, and its last
    short: int = 0  # the last so many phases lack the axis's first tap, which must be neither read nor multiplied


class Operands(dict[str, Operand]):
    """A table of arrays by name, which nothing changes once it is made."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def float_bits(value: float) -> int:
    """Of the nearest float32, as kernels get a number among their integers."""
    return int.from_bytes(bytes(ctypes.c_float(value)), sys.byteorder)


@dataclass(frozen=True)
class Problem:
    """output = epilogue(convolution(x, weight)), summed in float32 and rounded once.

    x = prologue(input), upsampled and then padded. A kernel may round x to the input's dtype.

    `operands` has the arrays that the steps of those two read. They may have any dtype, and a stride of 0 broadcasts.
    The prologue's are [N, C] and the epilogue's [K]. Only the epilogue's "residual" is an image: it has the output's
    shape and dtype, and may be the output itself.
    """

    axes: tuple[Axis, ...]
    input: Operand  # [N, C, *sizes]
    weight: Operand  # [K, C / groups, *taps]; the input's dtype, or a 16-bit one with float32 input
    output: Operand  # [N, K, *out_sizes]; the input's dtype
    groups: int = 1
    precision: Precision = "fp32"  # what a kernel may round; "fp32" for 16-bit input, "half" only with a 16-bit filter
    prologue: Pointwise | None = None
    epilogue: Pointwise | None = None
    operands: Operands = field(default_factory=Operands)
    batch_invariant: bool = False
    wants_moments: bool = False  # a normalisation follows, so a kernel that can gather the output's moments should
    allows_fp8: bool = False  # a kernel may round both operands to e4m3; one that does not goes by `precision`
    # For the problems that others are restated as, by `transposed_split.py` and the CPU's `gradients.py`:
    multiplies: bool = True  # if not, every sum is zero, and input and weight only stand in
    digits: tuple[Digit, ...] = ()  # from the fastest, where some filters are phases
    input_gap: int = 0  # elements by which each group's channels start later than their stride says; for the CPU alone

    def __hash__(self) -> int:
        return self._hash

    @cached
    def _hash(self) -> int:
        """Planning looks a problem up often. These fields tell nearly all apart."""
        return hash((self.axes, self.input, self.weight, self.output, self.prologue, self.epilogue))

    @cached
    def arrays(self) -> dict[str, Operand]:
        """All of them, by the names under which a back end gets their addresses."""
        return {"input": self.input, "weight": self.weight, "output": self.output, **self.operands}

    def with_arrays(self, arrays: dict[str, Operand], **changes: Any) -> Self:
        """With others in the places of those of these names."""
        operands = Operands({name: arrays.get(name, old) for name, old in self.operands.items()})
        own: dict[str, Any] = {name: array for name, array in arrays.items() if name not in operands}
        return replace(self, operands=operands, **own, **changes)

    @property
    def residual(self) -> Operand | None:
        return self.operands.get("residual")

    @property
    def images(self) -> dict[str, Operand]:
        return {name: self.arrays[name] for name in ("input", "output", "residual") if name in self.arrays}

    @property
    def has_sample_operands(self) -> bool:
        """Whether the prologue differs from one sample to the next."""
        return any(self.operands[name].strides[0] for name in self.prologue.operands) if self.prologue else False

    @property
    def has_skips(self) -> bool:
        return any(any(digit.skips) for digit in self.digits)

    @property
    def is_ragged(self) -> bool:
        return any(digit.short for digit in self.digits)

    @property
    def upsamples(self) -> bool:
        return any(axis.upsample > 1 for axis in self.axes)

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

    @cached
    def taps(self) -> int:
        return math.prod(self.weight.shape[2:])

    @property
    def terms(self) -> int:
        """The products in one output's sum."""
        return self.in_channels * self.taps

    @cached
    def pixels(self) -> int:
        """Output positions over the whole batch."""
        return self.batch * math.prod(self.output.shape[2:])

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.terms

    @cached
    def least_bytes(self) -> int:
        """The traffic of reading or writing every array once."""
        return sum(array.size * array.item_bytes for array in self.arrays.values())

    @property
    def batched(self) -> dict[str, Operand]:
        """The arrays whose first axis is the batch."""
        return {name: array for name, array in self.arrays.items() if name != "weight" and len(array.shape) > 1}

    def with_batch(self, batch: int) -> "Problem":
        return self.with_arrays({name: replace(a, shape=(batch, *a.shape[1:])) for name, a in self.batched.items()})


class Transposed(Problem):
    """A transposed convolution. Its axes are TransposedAxis, and its weight is [C, K / groups, *taps]."""

    @property
    def in_channels(self) -> int:
        return self.weight.shape[0] // self.groups

    @property
    def out_channels(self) -> int:
        return self.weight.shape[1]

    @property
    def flops(self) -> int:
        return 2 * self.input.size * self.out_channels * self.taps


class FilterGradient(Problem):
    """Its `weight` is the gradient of a convolution's output, and its `output` becomes that of the filter.

    The axes and the input are the convolution's. It has only zero padding, no prologue and no epilogue.
    """

    @staticmethod
    def of(forward: Problem) -> "FilterGradient":
        arrays = forward.input, forward.output, forward.weight
        return FilterGradient(forward.axes, *arrays, groups=forward.groups, precision=forward.precision)

    @cached
    def forward(self) -> Problem:
        """The convolution, with the gradients in the places of its filter and its output."""
        return Problem(self.axes, self.input, self.output, self.weight, groups=self.groups, precision=self.precision)

    @property
    def terms(self) -> int:
        return self.forward.pixels

    @property
    def batched(self) -> dict[str, Operand]:
        return {"input": self.input, "weight": self.weight}
