"""The public convolutions. Each spells out its options, as the first fields of `Options`, and runs a cached call."""

from collections.abc import Sequence
from typing import Any, TypeVar

from haloconv import _autodiff
from haloconv._api.parameters import ActivationName, Ints, Padding, arrays_of, with_prologue
from haloconv._arguments.fusion import Prologue
from haloconv._arguments.options import kernel_from_environment
from haloconv._core.errors import TracerError
from haloconv._runtime.call import Arrays
from haloconv._runtime.call_cache import prepare

Array = TypeVar("Array")


def _run(arrays: Arrays, spelt: tuple[Any, ...], prologue: Prologue | None) -> Any:
    spelt = spelt if prologue is None else with_prologue(spelt, prologue)
    try:
        call, addresses = prepare(arrays, spelt)
    except TracerError:
        pass  # and go on outside, so that it is not shown as the cause of other errors
    else:
        return _autodiff.run(call, addresses, arrays)
    return _autodiff.traced()(arrays, spelt)


def conv2d(
    input: Array,
    weight: Any,
    bias: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = "NCHW",
    filter_layout: str = "OIHW",
    precision: str | None = None,
    prologue: Prologue | None = None,
    activation: ActivationName = None,
    residual: Any = None,
    out: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Array:
    """Returns `activation(convolution(input, weight) + bias + residual)`, summed in float32.

    The first seven arguments are those of `torch.nn.functional.conv2d`. Arrays are NumPy, PyTorch, CuPy or JAX arrays
    with any strides, and the result has the input's library, device, dtype and memory order.

    Args:
        padding: Also `((top, bottom), (left, right))`.
        padding_mode: "zeros", "reflect", "replicate" or "circular"; one, or one for each axis.
        layout: What the axes of input, residual and result mean: "NCHW" or "NHWC".
        filter_layout: What the axes of weight mean: "OIHW", "OHWI" or "HWIO".
        precision: For float32 input. "fp32" keeps float32 accuracy, "tf32" may round operands to TF32, and "half" may
            round the input to a 16-bit filter's type. The default is "fp32", but PyTorch tensors follow PyTorch's flag.
            For any dtype, "fp8" may round both operands to e4m3, and otherwise means "tf32".
        prologue: A scale, shift, activation and upsampling to apply to the input on load.
        activation: A name in `torch.nn.functional`, such as "relu" or "silu"; "gelu_tanh"; or `("leaky_relu", slope)`.
        residual: An array of the result's shape and dtype.
        out: Where to write the result. It may be `residual`, and may overlap nothing else.
        batch_invariant: Makes a sample's bits independent of the batch's size.
        backend: "cuda", "cpu" or "vulkan"; or "vulkan:" and an adapter's number or name. The default is where the
            arrays are. Only Vulkan reaches elsewhere: it also takes host arrays.
    """
    spelt = (2, stride, padding, dilation, groups, padding_mode, layout, filter_layout, precision, activation,
             batch_invariant, backend, kernel_from_environment())  # fmt: skip
    return _run(arrays_of(input, weight, bias, residual, out, prologue), spelt, prologue)  # type: ignore[no-any-return]


def conv1d(
    input: Array,
    weight: Any,
    bias: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = "NCW",
    filter_layout: str = "OIW",
    precision: str | None = None,
    prologue: Prologue | None = None,
    activation: ActivationName = None,
    residual: Any = None,
    out: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Array:
    """As `conv2d`, along one axis. `padding=((taps - 1, 0),)` makes it causal, with no padded copy."""
    spelt = (1, stride, padding, dilation, groups, padding_mode, layout, filter_layout, precision, activation,
             batch_invariant, backend, kernel_from_environment())  # fmt: skip
    return _run(arrays_of(input, weight, bias, residual, out, prologue), spelt, prologue)  # type: ignore[no-any-return]


def conv3d(
    input: Array,
    weight: Any,
    bias: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = "NCDHW",
    filter_layout: str = "OIDHW",
    precision: str | None = None,
    prologue: Prologue | None = None,
    activation: ActivationName = None,
    residual: Any = None,
    out: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Array:
    """As `conv2d`, along three axes. `padding=((taps - 1, 0), 1, 1)` makes it causal in time, with no padded copy."""
    spelt = (3, stride, padding, dilation, groups, padding_mode, layout, filter_layout, precision, activation,
             batch_invariant, backend, kernel_from_environment())  # fmt: skip
    return _run(arrays_of(input, weight, bias, residual, out, prologue), spelt, prologue)  # type: ignore[no-any-return]


def conv_transpose2d(
    input: Array,
    weight: Any,
    bias: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    layout: str = "NCHW",
    filter_layout: str = "IOHW",
    precision: str | None = None,
    prologue: Prologue | None = None,
    activation: ActivationName = None,
    residual: Any = None,
    out: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Array:
    """Returns `activation(transposed_convolution(input, weight) + bias + residual)`, summed in float32.

    The first eight arguments are those of `torch.nn.functional.conv_transpose2d`, and the others as for `conv2d`.

    Args:
        padding: What is cut off the result; also `((top, bottom), (left, right))`.
        filter_layout: "IOHW", "IHWO", "HWOI" or "HWIO". I counts all input channels, and O one group's outputs.
        prologue: It may not upsample.
    """
    spelt = (2, stride, padding, dilation, groups, "zeros", layout, filter_layout, precision, activation,
             batch_invariant, backend, kernel_from_environment(), "transposed", output_padding)  # fmt: skip
    return _run(arrays_of(input, weight, bias, residual, out, prologue), spelt, prologue)  # type: ignore[no-any-return]


def conv_transpose1d(
    input: Array,
    weight: Any,
    bias: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    layout: str = "NCW",
    filter_layout: str = "IOW",
    precision: str | None = None,
    prologue: Prologue | None = None,
    activation: ActivationName = None,
    residual: Any = None,
    out: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Array:
    """As `conv_transpose2d`, along one axis."""
    spelt = (1, stride, padding, dilation, groups, "zeros", layout, filter_layout, precision, activation,
             batch_invariant, backend, kernel_from_environment(), "transposed", output_padding)  # fmt: skip
    return _run(arrays_of(input, weight, bias, residual, out, prologue), spelt, prologue)  # type: ignore[no-any-return]


def conv_transpose3d(
    input: Array,
    weight: Any,
    bias: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    layout: str = "NCDHW",
    filter_layout: str = "IODHW",
    precision: str | None = None,
    prologue: Prologue | None = None,
    activation: ActivationName = None,
    residual: Any = None,
    out: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Array:
    """As `conv_transpose2d`, along three axes."""
    spelt = (3, stride, padding, dilation, groups, "zeros", layout, filter_layout, precision, activation,
             batch_invariant, backend, kernel_from_environment(), "transposed", output_padding)  # fmt: skip
    return _run(arrays_of(input, weight, bias, residual, out, prologue), spelt, prologue)  # type: ignore[no-any-return]
