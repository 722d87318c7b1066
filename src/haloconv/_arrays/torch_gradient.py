"""The gradient of a call on PyTorch tensors: PyTorch differentiates the same formula in its own operators."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from haloconv._options import filter_axes, image_axes
from haloconv._problem import Activation

if TYPE_CHECKING:
    from haloconv._call import Call


def _activate(x: Any, activation: Activation | None) -> Any:
    if activation is None:
        return x
    if activation.name == "leaky_relu":
        return F.leaky_relu(x, activation.slope)
    if activation.name == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    return getattr(F, activation.name)(x)


def _formula(call: "Call", arrays: list[Any]) -> Any:
    """What the call computes, as the caller lays it out."""
    input, weight, bias, residual, _, scale, shift, gain = arrays + [None] * (8 - len(arrays))
    problem, axes, rank = call.problem, image_axes(call.options), call.options.rank
    batched = input.dim() == rank + 2
    over_pixels = (..., *[None] * rank)

    x = (input if batched else input[None]).permute(axes)
    x = x if scale is None else x * scale[over_pixels]
    x = x if shift is None else x + shift[over_pixels]
    x = _activate(x, problem.input_activation).to(input.dtype)
    for i, axis in enumerate(problem.axes):
        if axis.upsample > 1:
            x = x.repeat_interleave(axis.upsample, 2 + i)
        if axis.pad_before or axis.pad_after:
            widths = [0, 0] * (rank - 1 - i) + [axis.pad_before, axis.pad_after] + [0, 0] * i
            x = F.pad(x, widths, "constant" if axis.mode == "zeros" else axis.mode)

    weight = weight.permute(filter_axes(call.options)).to(input.dtype)
    strides, dilations = [axis.stride for axis in problem.axes], [axis.dilation for axis in problem.axes]
    y = torch.convolution(x, weight, None, strides, [0] * rank, dilations, False, [0] * rank, problem.groups)
    y = y if gain is None else y * gain[over_pixels]
    y = y if bias is None else y + bias[over_pixels]
    y = y.permute([axes.index(i) for i in range(rank + 2)])
    y = y if batched else y[0]
    return _activate(y if residual is None else y + residual, problem.activation).to(input.dtype)


class Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """Saves only the arguments, and computes the formula again in the backward pass."""

    @staticmethod
    def forward(context: Any, call: "Call", addresses: list[int], *arrays: Any) -> Any:
        context.call = call
        context.save_for_backward(*arrays)
        return call.run(addresses, arrays)  # gradients are off in here, so this launches

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        needed, higher_order = context.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(gradient.device.type, enabled=False):
            # Views, so that a tensor which is both input and residual gets each share once.
            arrays = [None if array is None else array.view_as(array) for array in context.saved_tensors]
            sources = [array for array, need in zip(arrays, needed, strict=True) if need]
            found = iter(
                torch.autograd.grad(_formula(context.call, arrays), sources, gradient, create_graph=higher_order)
            )
        return None, None, *(next(found) if need else None for need in needed)
