"""What is timed or checked: an operation on a layer, and the mode that gives it dtypes and a memory order."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from haloconv._arguments.describe import describe
from haloconv._arguments.options import MAX_AXIS, Options
from haloconv._arrays import Device, View
from haloconv._arrays.base import alignment_of
from haloconv._arrays.numpy import NUMPY
from haloconv._core.errors import ArgumentError, one_of
from haloconv._core.problem import ITEM_BYTES, MAX_ALIGNMENT, Axis, DType, Precision, Problem, TransposedAxis, ceil_div
from haloconv._core.strides import channels_last_order, dense_strides
from haloconv._runtime import gradient_calls

Operation = Literal["conv", "transposed", "input_gradient", "filter_gradient"]
OPERATIONS: tuple[Operation, ...] = get_args(Operation)
Shape = tuple[int, ...]

# A case's fields that have a value for each spatial axis, and what that value is if nothing is said.
PER_AXIS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
_RSCK = (2, 3, 1, 0)


@dataclass(frozen=True)
class Mode:
    name: str
    dtype: DType  # of input and output
    weight_dtype: DType
    precision: Precision | Literal["fp8"] = "fp32"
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
        Mode("bf16-nhwc", "bfloat16", "bfloat16", channels_last=True),
        Mode("fp8", "float16", "float16", "fp8", channels_last=True),
    )
}
# By ggml's type_kernel. Its input and output are always float32.
GGML_MODES = {"f32": MODES["fp32"], "f16": MODES["mixed"], "bf16": Mode("mixed-bf16", "float32", "bfloat16", "half")}


@dataclass(frozen=True)
class Storage:
    """A dense array that starts `offset` elements into its buffer."""

    dtype: DType
    shape: Shape  # always channels first
    order: tuple[int, ...]  # the axes in memory, from the outermost to the innermost
    offset: int = 0

    @property
    def buffer_size(self) -> int:
        return self.offset + math.prod(self.shape)

    def view(self, device: Device) -> View:
        alignment = alignment_of(MAX_ALIGNMENT + self.offset * ITEM_BYTES[self.dtype])
        return View(self.dtype, self.shape, dense_strides(self.shape, self.order), device, alignment)


def _by(sizes: Shape) -> str:
    return "x".join(map(str, sizes))


@dataclass(frozen=True)
class Case:
    """A layer with input N C [[D] H] W and K filters of [[T] R] S taps, and the operation to run on it.

    `c` and `k` count the channels of all groups. A gradient's case has the sizes of the layer, not of its own call.
    The fields of PER_AXIS have the outermost axis first; one that is left empty gets its usual value on every axis.
    """

    n: int
    c: int
    h: int | None  # None in 1D, as is r
    w: int
    k: int
    r: int | None
    s: int
    stride: Shape = ()
    padding: Shape = ()
    dilation: Shape = ()
    groups: int = 1
    name: str = ""
    suite: str = ""  # or the file that it came from
    d: int | None = None  # only in 3D, as is t
    t: int | None = None
    op: Operation = "conv"
    output_padding: Shape = ()  # of a transposed layer
    # What only a line of ggml's gives:
    mode: Mode | None = None
    cwhn: bool = False  # NHWC input with RSCK filters
    weight_offset: int = 0  # elements

    def __post_init__(self) -> None:
        one_of("op", self.op, OPERATIONS)
        given = ", ".join(name for name in "dthr" if getattr(self, name) is not None)
        if given not in ("", "h, r", "d, t, h, r"):
            raise ArgumentError(f"of d, t, h and r, 3D needs all, 2D h and r, and 1D none; but this has {given}")
        for name, usual in PER_AXIS.items():
            object.__setattr__(self, name, getattr(self, name) or (usual,) * self.rank)
            if len(getattr(self, name)) != self.rank:
                raise ArgumentError(f"{name}={getattr(self, name)} must have a value for each of {self.rank} axes")
        for name in (*"ncdhwktrs", *PER_AXIS, "groups", "weight_offset"):
            value, least = getattr(self, name), 0 if name in ("padding", "output_padding", "weight_offset") else 1
            parts = value if isinstance(value, tuple) else () if value is None else (value,)
            if not all(least <= part <= MAX_AXIS for part in parts):
                raise ArgumentError(f"{name}={value} must be at least {least} and at most {MAX_AXIS}")
        if self.c % self.groups or self.k % self.groups:
            raise ArgumentError(f"groups={self.groups} must divide both c={self.c} and k={self.k}")
        if any(self.output_padding) and self.op != "transposed":
            raise ArgumentError(f"output_padding={self.output_padding} is for op transposed alone, not {self.op}")
        if min(self.out_sizes) < 1 and self.op == "transposed":
            raise ArgumentError(f"padding={self.padding} cuts off the whole output")
        if min(self.out_sizes) < 1:
            raise ArgumentError(
                f"the filter covers {_by(tuple(axis.window for axis in self.axes))} pixels, "
                f"but the padded image has only {_by(tuple(axis.padded_size for axis in self.axes))}"
            )

    @property
    def sizes(self) -> Shape:
        return tuple(size for size in (self.d, self.h, self.w) if size is not None)

    @property
    def taps(self) -> Shape:
        return tuple(count for count in (self.t, self.r, self.s) if count is not None)

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The layer's."""
        kind = TransposedAxis if self.op == "transposed" else Axis
        parts = zip(self.sizes, self.taps, self.stride, self.dilation, self.padding, self.output_padding, strict=True)
        return tuple(kind(size, taps, step, apart, pad, pad - extra) for size, taps, step, apart, pad, extra in parts)

    @property
    def out_sizes(self) -> Shape:
        return tuple(axis.out_size for axis in self.axes)

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """Of the call's input, of what it takes in the filter's place, and of its result."""
        input, output = (self.n, self.c, *self.sizes), (self.n, self.k, *self.out_sizes)
        filter = (self.k, self.c // self.groups, *self.taps)
        return {
            "conv": (input, filter, output),
            "transposed": (input, (self.c, self.k // self.groups, *self.taps), output),
            "input_gradient": (output, filter, input),
            "filter_gradient": (input, output, filter),
        }[self.op]

    @property
    def outputs(self) -> int:
        """The elements of the call's result."""
        return math.prod(self.shapes[2])

    @property
    def flops(self) -> int:
        positions = math.prod(self.sizes if self.op == "transposed" else self.out_sizes)  # that the filter takes
        return 2 * self.n * positions * self.k * self.c // self.groups * math.prod(self.taps)

    @property
    def terms(self) -> int:
        """The products in one output's sum; for a transposed convolution, their mean rounded up."""
        return ceil_div(self.flops, 2 * self.outputs)

    @property
    def patch_elements(self) -> int:
        """The size of the matrix that im2col writes out."""
        return self.n * self.c * math.prod(self.taps) * math.prod(self.out_sizes)

    @property
    def geometry(self) -> tuple[Shape, Shape, Shape, int]:
        """The arguments that follow `bias`, in our conv2d and in PyTorch's."""
        return self.stride, self.padding, self.dilation, self.groups

    @property
    def label(self) -> str:
        """The name, or else one made from the layer's sizes."""
        if self.name:
            return self.name
        parts = [f"{_by(self.taps)}_{self.c}to{self.k}_{_by(self.sizes)}_n{self.n}"]
        for letter, (name, usual) in zip("spdo", PER_AXIS.items(), strict=True):
            if set(values := getattr(self, name)) != {usual}:
                parts.append(letter + _by(values[:1] if len(set(values)) == 1 else values))
        parts += [f"g{self.groups}"] * (self.groups > 1) + ["cwhn"] * self.cwhn
        return "_".join(parts + [f"offset{self.weight_offset}"] * (self.weight_offset > 0))

    def is_channels_last(self, mode: Mode) -> bool:
        return self.cwhn or mode.channels_last

    def order(self, mode: Mode) -> tuple[int, ...]:
        return channels_last_order(self.rank + 2) if self.is_channels_last(mode) else tuple(range(self.rank + 2))

    def storage(self, mode: Mode) -> dict[str, Storage]:
        """Of the arrays that the call takes, by its names for them."""
        (input, weight, result), order = self.shapes, self.order(mode)
        arrays = {
            "input": Storage(mode.dtype, input, order),
            "weight": Storage(mode.weight_dtype, weight, _RSCK if self.cwhn else order, self.weight_offset),
        }
        return arrays | {"output": Storage(mode.dtype, result, order)} if self.op == "filter_gradient" else arrays

    def options(self, mode: Mode) -> Options:
        """The call's. An input's gradient is a transposed convolution."""
        extra = self.output_padding
        if self.op == "input_gradient":
            pads = [(pad, pad) for pad in self.padding]
            extra = gradient_calls.output_padding(self.sizes, self.taps, self.stride, pads, self.dilation)
        options = Options(self.rank, *self.geometry, precision=mode.precision)
        if self.op == "filter_gradient":
            return options._replace(operation="filter_gradient")
        return options if self.op == "conv" else options._replace(operation="transposed", output_padding=extra)

    def problem(self, mode: Mode) -> Problem:
        """What the planner is asked for, found without arrays."""
        views = {name: storage.view(Device("cpu")) for name, storage in self.storage(mode).items()}
        return describe(NUMPY, views, self.options(mode))[0]
