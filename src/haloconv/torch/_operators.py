"""PyTorch's convolutions, spelt with the operator that tracers and autograd see."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from haloconv._arguments.options import Options
from haloconv._arrays.torch import ROCM_REFUSAL
from haloconv._autodiff.operators import convolution, suggested_order
from haloconv._backends.cuda.common.target import OLDEST_CAPABILITY
from haloconv._core.strides import suggests_channels_last

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
Pairs = tuple[tuple[int, int], ...]  # before and after each spatial axis

# Asked on every call, so bound once; the public spellings cost several times as much.
_profiler_enabled, _dispatch_modes = torch._C._autograd._profiler_enabled, torch._C._len_torch_dispatch_stack


@functools.cache
def _refusal_of_gpu(ordinal: int) -> str | None:
    if torch.version.hip:
        return ROCM_REFUSAL
    if not torch.cuda.is_available():  # the tensor is a fake one
        return None
    gpu = torch.cuda.get_device_properties(ordinal)
    is_too_old = 10 * gpu.major + gpu.minor < OLDEST_CAPABILITY
    return f"{gpu.name} is too old: haloconv needs Turing or later" if is_too_old else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _why_not_gpu(ordinal: int) -> str | None:
    return _refusal_of_gpu(ordinal)


@functools.cache
def _cpu_multiplies_bfloat16() -> bool:
    """With AVX-512 BF16, which every processor with AMX has too. haloconv's kernels widen it to float32."""
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _why_not_bfloat16_on_cpu() -> str | None:
    return "PyTorch is faster, as it uses this CPU's bfloat16 instructions" if _cpu_multiplies_bfloat16() else None


def why_not(tensor: Any) -> str | None:
    if tensor.dtype not in DTYPES:
        return f"haloconv has no kernels for {tensor.dtype}"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"haloconv has no back end for the device {tensor.device}"
    if tensor.dtype == torch.bfloat16 and not tensor.is_cuda and (refusal := _why_not_bfloat16_on_cpu()):
        return str(refusal)
    return _why_not_gpu(tensor.device.index) if tensor.is_cuda else None


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work. The operator has no rule for either."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_watched() -> bool:
    """Whether a profiler or a dispatch mode is on, which sees operators alone."""
    return bool(_profiler_enabled() or _dispatch_modes())


def autocast(input: Any, weight: Any, bias: Any) -> tuple[Any, ...]:
    """The three as PyTorch's own convolution would receive them."""
    kind = input.device.type
    if kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
        return input, weight, bias
    dtype, tensors = torch.get_autocast_dtype(kind), (input, weight, bias)
    return tuple(x.to(dtype) if x is not None and x.dtype != dtype and is_castable(x) else x for x in tensors)


def is_castable(tensor: Any) -> bool:
    """Autocast takes every floating type but float64."""
    return bool(tensor.is_floating_point() and tensor.dtype != torch.float64)


def for_each_axis(value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)  # PyTorch 2.9 traces no `|`
    return values * rank if len(values) == 1 else values


def padded(options: Options, sides: Sequence[Any]) -> Options:
    """With so much more padding before and after each axis, if any is given."""
    pairs = zip(options.padding, sides[::2], sides[1::2], strict=True)
    return options._replace(padding=tuple((a + c, b + d) for (a, b), c, d in pairs)) if sides else options


def result_order(input: Any, weight: Any) -> tuple[int, ...]:
    """PyTorch's, for a batch.

    Along one axis it makes the input contiguous, which leaves the stride of a single channel or pixel as it was. Then
    it gives both tensors a height of one.
    """
    if weight.dim() > 3:
        return suggested_order(input, weight)
    for tensor in (input, weight) if input.is_contiguous() else (weight,):
        (count, channels, length), (outer, middle, inner) = tensor.shape, tensor.stride()
        if suggests_channels_last((count, channels, 1, length), (outer, middle, length * inner, inner)):
            return 0, 2, 1
    return 0, 1, 2


def convolve(
    input: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Pairs,
    dilation: Sequence[int],
    groups: int,
    output_padding: Sequence[int] | None = None,
    padding_mode: str = "zeros",
    order: Sequence[int] | None = None,
) -> Any:
    """A traceable and differentiable convolution, transposed if it has an `output_padding`. Zeros need no copy.

    `order` is that of a batch's result in memory, if not PyTorch's.
    """
    widths, transposed = [width for pair in padding for width in pair], output_padding is not None
    if padding_mode != "zeros":
        input = F.pad(input, [width for pair in padding[::-1] for width in pair], padding_mode)
        widths = [0] * len(widths)
    input, weight, bias = autocast(input, weight, bias)
    batched = input.dim() == weight.dim()
    image, extras = input if batched else input.unsqueeze(0), output_padding if transposed else [0] * len(padding)
    order = order or result_order(image, weight)
    result = convolution(image, weight, bias, stride, widths, dilation, groups, None, transposed, extras, order)
    return result if batched else result.squeeze(0)
