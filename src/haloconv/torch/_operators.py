"""The operator `haloconv::conv2d`, which is what tracers and autograd see. Eager inference never goes through it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

import haloconv
from haloconv._options import hashable
from haloconv._strides import suggests_channels_last

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
Pairs = tuple[tuple[int, int], tuple[int, int]]  # ((top, bottom), (left, right))


def why_not(tensor: Any) -> str | None:
    if tensor.dtype not in DTYPES:
        return f"haloconv has no kernels for {tensor.dtype}"
    if tensor.device.type not in ("cpu", "cuda") or (tensor.is_cuda and torch.version.hip):
        return f"haloconv has no back end for the device {tensor.device}"
    return None


def autocast(input: Any, weight: Any, bias: Any) -> tuple[Any, ...]:
    """The three as PyTorch's own convolution would receive them."""
    kind = input.device.type
    if kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
        return input, weight, bias
    dtype, tensors = torch.get_autocast_dtype(kind), (input, weight, bias)
    return tuple(x if x is None or x.dtype == dtype or x.dtype not in DTYPES else x.to(dtype) for x in tensors)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Pairs,
    dilation: Sequence[int],
    groups: int,
    padding_mode: str = "zeros",
) -> Any:
    """A traceable and differentiable convolution. It pads a copy where PyTorch's backward needs one."""
    (top, bottom), (left, right) = padding
    if padding_mode != "zeros" or top != bottom or left != right:
        input = F.pad(input, (left, right, top, bottom), "constant" if padding_mode == "zeros" else padding_mode)
        top = left = 0
    input, weight, bias = autocast(input, weight, bias)
    image = input.unsqueeze(0) if input.dim() == 3 else input
    result = torch.ops.haloconv.conv2d.default(image, weight, bias, stride, (top, left), dilation, groups)
    return result.squeeze(0) if input.dim() == 3 else result


def _fake(input: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    shape = F.conv2d(input, weight, bias, *geometry).shape
    last = any(suggests_channels_last(x.shape, x.stride()) for x in (input, weight))
    memory_format = torch.channels_last if last else torch.contiguous_format
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=memory_format)


def _run(input: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    with torch.no_grad():  # the gradient is this operator's business, not the function's
        return haloconv.conv2d(input, weight, bias, *hashable(geometry))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = inputs[3:]


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    input, weight = ctx.saved_tensors
    stride, padding, dilation, groups = ctx.geometry
    needed = list(ctx.needs_input_grad[:3])
    found = torch.ops.aten.convolution_backward(
        gradient, input, weight, weight.shape[:1], stride, padding, dilation, False, [0, 0], groups, needed
    )
    return *(x if need else None for x, need in zip(found, needed, strict=True)), None, None, None, None


torch.library.define(
    "haloconv::conv2d",
    "(Tensor input, Tensor weight, Tensor? bias, int[2] stride, int[2] padding, int[2] dilation, int groups) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),  # the result's strides follow the arguments'
)
torch.library.impl("haloconv::conv2d", ("cpu", "cuda"), _run)
torch.library.register_fake("haloconv::conv2d", _fake)
torch.library.register_autograd("haloconv::conv2d", _backward, setup_context=_save)
