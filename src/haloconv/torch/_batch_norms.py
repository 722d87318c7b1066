"""A training BatchNorm after a convolution, whose epilogue then gathers the batch's mean and variance.

That is for graphs with Inductor, which is left only pointwise work in the forward pass.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from haloconv._autodiff.operators import Geometry, convolution, convolution_gradients, options_of
from haloconv._core.strides import channels_last_order
from haloconv.torch import _operators, _runtime
from haloconv.torch._effects import Effects
from haloconv.torch._fusion import Fusion
from haloconv.torch._nodes import arguments_of, example
from haloconv.torch._steps import Convolution

_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")


class _Measured(torch.autograd.Function):  # type: ignore[misc]
    """The convolution operator, with the mean and the variance of each channel of its result."""

    @staticmethod
    def forward(context: Any, input: Any, weight: Any, bias: Any, *rest: Any) -> Any:
        context.save_for_backward(input, weight)
        context.bias_dtype, context.rest = None if bias is None else bias.dtype, rest
        arrays = {"input": input, "weight": weight} | ({} if bias is None else {"bias": bias})
        recipe = _runtime.Recipe(tuple(arrays), options_of(rest)._replace(kernel=None), rest[-1], (None, 0.0))
        result, *moments = _runtime.FUSED_CONVOLUTION.operator([*arrays.values()], recipe.text, [])
        context.mark_non_differentiable(*moments)
        return result, *moments

    @staticmethod
    def backward(context: Any, gradient: Any, *_: Any) -> tuple[Any, ...]:
        (input, weight), rest = context.saved_tensors, context.rest
        found = convolution_gradients(gradient, input, weight, context.bias_dtype, rest, context.needs_input_grad)
        return *found, *[None] * len(rest)


class _Normalised(torch.autograd.Function):  # type: ignore[misc]
    """Its gradient allows for the moments being those of the input."""

    @staticmethod
    def forward(context: Any, input: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: float) -> Any:
        normaliser, over_pixels = (variance + eps).rsqrt(), (..., *[None] * (input.dim() - 2))
        context.save_for_backward(input, weight, mean, normaliser)
        context.eps = eps
        result = (input - mean[over_pixels]) * (normaliser if weight is None else normaliser * weight)[over_pixels]
        return (result if bias is None else result + bias[over_pixels]).to(input.dtype)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        (input, weight, mean, normaliser), needed = context.saved_tensors, context.needs_input_grad[:3]
        found = torch.ops.aten.native_batch_norm_backward(
            gradient, input, weight, None, None, mean, normaliser, True, context.eps, [True, *needed[1:]]
        )
        return *(each if wanted else None for each, wanted in zip(found, needed, strict=True)), None, None, None


def convolve(
    input: Any, weight: Any, bias: Any, stride: Sequence[int], padding: Any, dilation: Sequence[int], groups: int
) -> tuple[Any, ...]:
    """A channels-last result, and its channels' means and variances."""
    input, weight, bias = _operators.autocast(input, weight, bias)
    pixels = input.shape[0], *input.shape[2:]
    # Moments are gathered by sample, so a tile would end with each image. For one tap, the batch can be one row.
    as_one_row = weight.shape[2:].numel() == 1 == max(stride) and not any(map(any, padding))
    if as_one_row:
        input, weight = input.movedim(1, -1).flatten(0, -2).t()[None], weight.flatten(2)
        stride, padding, dilation = (1,), ((0, 0),), (1,)
    geometry = Geometry(stride, [width for pair in padding for width in pair], dilation, groups, None)
    order = channels_last_order(input.dim())
    result, mean, variance = _Measured.apply(input, weight, bias, *geometry, False, [0] * len(stride), order)
    return result[0].t().unflatten(0, pixels).movedim(-1, 1) if as_one_row else result, mean[0], variance[0]


def normalise(
    mean: Any,
    variance: Any,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """`F.batch_norm`, after the moments."""
    count = input.numel() // input.shape[1]
    with torch.no_grad():
        for running, now in (running_mean, mean), (running_var, variance * count / (count - 1)):
            if running is not None:
                running.copy_(running * (1 - momentum) + now * momentum)
    return _Normalised.apply(input, weight, bias, mean, variance, eps)


def find(fusions: Iterable[Fusion], orders: dict[Node, tuple[int, ...]], effects: Effects) -> dict[Node, Node]:
    """For each convolution that can gather them, the first norm that wants its moments."""
    found: dict[Node, Node] = {}
    for fusion in fusions:
        node, step = fusion.node, fusion.convolution
        is_plain = fusion.is_alone and node.target is not convolution and not (step.transposed or step.has_symbols)
        if is_plain and orders.get(node) == channels_last_order(example(node).dim()):
            for user in node.users:
                if user.target is torch.nn.functional.batch_norm:
                    given = arguments_of(user, _ARGUMENTS)
                    if given.get("training") is True and effects.unchanged([node], node, user):
                        found.setdefault(node, user)
    return found


def rewrite(graph: Graph, node: Node, step: Convolution, norm: Node) -> None:
    given = arguments_of(node, ("input", "weight", "bias"))
    tensors = given["input"], given["weight"], given.get("bias")
    with graph.inserting_before(node):
        call = graph.call_function(convolve, (*tensors, step.stride, step.padding, step.dilation, step.groups))
        result, *moments = (graph.call_function(operator.getitem, (call, i)) for i in range(3))
    result.meta.update(node.meta)
    node.replace_all_uses_with(result)
    graph.erase_node(node)
    norm.target, norm.args = normalise, (*moments, *norm.args)
