"""What is timed or checked: a layer's sizes, and the mode that gives it dtypes and a memory order."""

import math
from dataclasses import dataclass

from haloconv._arguments import describe
from haloconv._arrays import Device, View
from haloconv._arrays.base import alignment_of
from haloconv._arrays.numpy import NUMPY
from haloconv._errors import ArgumentError
from haloconv._options import MAX_AXIS, Options
from haloconv._problem import ITEM_BYTES, MAX_ALIGNMENT, Axis, DType, Precision, Problem
from haloconv._strides import dense_strides

# Shapes are always N C H W and K C R S. These are memory orders: the axes from the outermost to the innermost.
_CHANNELS_FIRST, _CHANNELS_LAST, _RSCK = (0, 1, 2, 3), (0, 2, 3, 1), (2, 3, 1, 0)


@dataclass(frozen=True)
class Mode:
    name: str
    dtype: DType  # of input and output
    weight_dtype: DType
    precision: Precision = "fp32"
    channels_last: bool = False

    @property
    def is_float32(self) -> bool:
        """Whether nothing may be rounded to fewer bits."""
        return (self.weight_dtype, self.precision) == ("float32", "fp32")


MODES = {
    mode.name: mode
    for mode in (
        Mode("fp32", "float32", "float32"),
        Mode("tf32", "float32", "float32", "tf32"),
        Mode("mixed", "float32", "float16", "half"),
        Mode("fp16", "float16", "float16"),
        Mode("nhwc", "float16", "float16", channels_last=True),
        Mode("nhwc32", "float32", "float32", channels_last=True),
        Mode("bf16", "bfloat16", "bfloat16"),
    )
}
# By ggml's type_kernel. Its input and output are always float32.
GGML_MODES = {"f32": MODES["fp32"], "f16": MODES["mixed"], "bf16": Mode("mixed-bf16", "float32", "bfloat16", "half")}


@dataclass(frozen=True)
class Storage:
    """A dense array that starts `offset` elements into its buffer."""

    dtype: DType
    shape: tuple[int, ...]
    order: tuple[int, ...]
    offset: int = 0

    @property
    def buffer_size(self) -> int:
        return self.offset + math.prod(self.shape)

    def view(self, device: Device) -> View:
        alignment = alignment_of(MAX_ALIGNMENT + self.offset * ITEM_BYTES[self.dtype])
        return View(self.dtype, self.shape, dense_strides(self.shape, self.order), device, alignment)


@dataclass(frozen=True)
class Case:
    """One layer. `c` and `k` count the channels of all groups, and pairs are (height, width)."""

    n: int
    c: int
    h: int
    w: int
    k: int
    r: int
    s: int
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    name: str = ""
    suite: str = ""  # or the file that it came from
    # What only a line of ggml's gives:
    mode: Mode | None = None
    cwhn: bool = False  # NHWC input with RSCK filters
    weight_offset: int = 0  # elements

    def __post_init__(self) -> None:
        for name in (*"nchwkrs", "stride", "padding", "dilation", "groups", "weight_offset"):
            value, least = getattr(self, name), 0 if name in ("padding", "weight_offset") else 1
            if not all(least <= part <= MAX_AXIS for part in (value if isinstance(value, tuple) else (value,))):
                raise ArgumentError(f"{name}={value} must be at least {least} and at most {MAX_AXIS}")
        if self.c % self.groups or self.k % self.groups:
            raise ArgumentError(f"groups={self.groups} must divide both c={self.c} and k={self.k}")
        rows, columns = self.axes
        if min(self.p, self.q) < 1:
            raise ArgumentError(
                f"the filter covers {rows.window}x{columns.window} pixels, "
                f"but the padded image has only {rows.padded_size}x{columns.padded_size}"
            )

    @property
    def axes(self) -> tuple[Axis, ...]:
        parts = zip((self.h, self.w), (self.r, self.s), self.stride, self.dilation, self.padding, strict=True)
        return tuple(Axis(size, taps, stride, dilation, pad, pad) for size, taps, stride, dilation, pad in parts)

    @property
    def p(self) -> int:
        return self.axes[0].out_size

    @property
    def q(self) -> int:
        return self.axes[1].out_size

    @property
    def terms(self) -> int:
        """The products in one output's sum."""
        return self.c // self.groups * self.r * self.s

    @property
    def outputs(self) -> int:
        return self.n * self.k * self.p * self.q

    @property
    def patch_elements(self) -> int:
        """The size of the matrix that im2col writes out."""
        return self.n * self.c * self.r * self.s * self.p * self.q

    @property
    def flops(self) -> int:
        return 2 * self.outputs * self.terms

    @property
    def geometry(self) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int], int]:
        """The arguments that follow `bias`, in our conv2d and in PyTorch's."""
        return self.stride, self.padding, self.dilation, self.groups

    @property
    def label(self) -> str:
        """The name, or else one made from the sizes."""
        if self.name:
            return self.name
        parts = [f"{self.r}x{self.s}_{self.c}to{self.k}_{self.h}x{self.w}_n{self.n}"]
        for letter, (y, x), usual in ("s", self.stride, 1), ("p", self.padding, 0), ("d", self.dilation, 1):
            if (y, x) != (usual, usual):
                parts.append(f"{letter}{y}" if y == x else f"{letter}{y}x{x}")
        parts += [f"g{self.groups}"] * (self.groups > 1) + ["cwhn"] * self.cwhn
        return "_".join(parts + [f"offset{self.weight_offset}"] * (self.weight_offset > 0))

    def is_channels_last(self, mode: Mode) -> bool:
        return self.cwhn or mode.channels_last

    def storage(self, mode: Mode) -> tuple[Storage, Storage]:
        """Of the input and of the filter."""
        order = _CHANNELS_LAST if self.is_channels_last(mode) else _CHANNELS_FIRST
        weight_shape = (self.k, self.c // self.groups, self.r, self.s)
        return (
            Storage(mode.dtype, (self.n, self.c, self.h, self.w), order),
            Storage(mode.weight_dtype, weight_shape, _RSCK if self.cwhn else order, self.weight_offset),
        )

    def problem(self, mode: Mode) -> Problem:
        """What the planner is asked for, found without arrays."""
        input, weight = (storage.view(Device("cpu")) for storage in self.storage(mode))
        options = Options(2, *self.geometry, precision=mode.precision)
        return describe(NUMPY, {"input": input, "weight": weight}, options)[0]
