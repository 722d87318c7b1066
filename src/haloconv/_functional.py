"""The public functions, over a bounded cache of prepared calls."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from haloconv._arrays import Library, library_of
from haloconv._call import Arrays, Call, PackedFilter, find, identify, inspect, prologue_parts
from haloconv._errors import ArgumentError
from haloconv._options import Options, hashable, kernel_from_environment
from haloconv._plan import Plan
from haloconv._prologue import Prologue

Array = TypeVar("Array")
Ints = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
ActivationName = str | tuple[str, float] | None

_MAX_CALLS = 1024  # several large networks' layers; planning one again takes milliseconds and no compile
_calls: dict[Hashable, Call] = {}
_calls_lock = threading.Lock()
generation = 0  # a prepared call that someone keeps is out of date once this changes


def _options(library: Library, input: Any, spelt: tuple[Any, ...]) -> Options:
    options = Options(*hashable(spelt))
    return options._replace(precision=library.default_precision(input)) if options.precision is None else options


def prepare(arrays: Arrays, spelt: tuple[Any, ...], precision: str | None) -> tuple[Call, list[int]]:
    """The cached call and its arrays' addresses. `spelt` has the first fields of Options, `precision` among them."""
    input = arrays[0]
    library = library_of(input.__class__)
    if precision is None and library:
        precision = library.default_precision(input)  # PyTorch's flag can change between calls
    call, addresses = find(_calls, arrays, (spelt, precision), library)
    if call is None:
        spelt = hashable(spelt)  # lists, as PyTorch's own code passes them
        call, addresses = find(_calls, arrays, (spelt, precision))
    if call is None:
        library = inspect(arrays)[0]
        # Where one array is foreign, all go through DLPack, which the input's type did not tell.
        call, addresses = find(_calls, arrays, (spelt, precision), library)
        call = call or Call(arrays, _options(library, input, spelt))
        addresses, key = identify(call.library, arrays)
        with _calls_lock:
            _calls[key, (spelt, precision)] = call
            if len(_calls) > _MAX_CALLS:
                del _calls[next(iter(_calls))]
    return call, addresses


def _with_prologue(arrays: Arrays, spelt: tuple[Any, ...], prologue: Prologue) -> tuple[Arrays, tuple[Any, ...]]:
    more_arrays, more_options = prologue_parts(prologue)
    return arrays + more_arrays, spelt + more_options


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
        prologue: A scale, shift, activation and upsampling to apply to the input on load.
        activation: "relu", "relu6", "silu", "gelu", "gelu_tanh" or `("leaky_relu", slope)`.
        residual: An array of the result's shape and dtype.
        out: Where to write the result. It may be `residual`, and may overlap nothing else.
        batch_invariant: Makes a sample's bits independent of the batch's size.
        backend: "cuda", "cpu" or "vulkan"; or "vulkan:" and an adapter's number or name. The default is where the
            arrays are. Only Vulkan reaches elsewhere: it also takes host arrays.
    """
    kernel = kernel_from_environment()
    spelt: tuple[Any, ...] = (2, stride, padding, dilation, groups, padding_mode, layout, filter_layout, precision,
                              activation, batch_invariant, backend, kernel)  # fmt: skip
    arrays: Arrays = (input, weight, bias, residual, out)
    if prologue is not None:
        arrays, spelt = _with_prologue(arrays, spelt, prologue)
    call, addresses = prepare(arrays, spelt, precision)
    return call.run(addresses, arrays)  # type: ignore[no-any-return]


def plan(
    input: Any,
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
    kernel: str | None = None,
) -> Plan:
    """Plans `conv2d` for arrays like these, without reading or writing them.

    Args:
        kernel: Keeps to one kernel family, such as the baseline "plain". The default is the environment variable
            HALOCONV_KERNEL, and without it the cost model's choice.
    """
    kernel = kernel_from_environment() if kernel is None else kernel
    spelt: tuple[Any, ...] = (2, stride, padding, dilation, groups, padding_mode, layout, filter_layout, precision,
                              activation, batch_invariant, backend, kernel)  # fmt: skip
    arrays: Arrays = (input, weight, bias, residual, out)
    if prologue is not None:
        arrays, spelt = _with_prologue(arrays, spelt, prologue)
    return Plan(arrays, _options(inspect(arrays)[0], input, spelt))


def tune(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Plan:
    """As `plan`, with the same arguments, but measures the best few kernels and stores the winner for this device.

    From then on `conv2d` and `plan` use it for such a call, in this process and in later ones. It reads the arrays and
    writes none of them. It takes a few seconds, mostly to compile, and waits for the device.
    """
    global generation
    from haloconv import _tuner

    if isinstance(weight, PackedFilter):
        raise ArgumentError(f"weight={weight!r} suits only some kernels; tune with the filter itself, then pack it")
    call = plan(input, weight, *args, **kwargs)._call
    arrays: Arrays = (input, weight, args[0] if args else kwargs.get("bias"), kwargs.get("residual"), kwargs.get("out"))
    if (prologue := kwargs.get("prologue")) is not None:
        arrays += prologue_parts(prologue)[0]
    if not call.is_empty:
        _tuner.tune(call, identify(call.library, arrays)[0])
        with _calls_lock:
            _calls.clear()
            generation += 1
    return Plan(arrays, call.options)
