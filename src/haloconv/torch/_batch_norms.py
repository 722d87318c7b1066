"""A training BatchNorm after a convolution, whose epilogue then gathers the batch's mean and variance.

That is for graphs with Inductor, which is left only pointwise work in the forward pass.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from haloconv._autodiff.operators import Geometry, convolution, convolution_gradients, options_of
from haloconv._core.strides import channels_last_order
from haloconv.torch import _operators, _runtime
from haloconv.torch._effects import Effects
from haloconv.torch._fusion import Fusion
from haloconv.torch._nodes import arguments_of, example

_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
_DEFAULTS = {"weight": None, "bias": None, "momentum": 0.1, "eps": 1e-5}


class _Measured(torch.autograd.Function):  # type: ignore[misc]
    """The convolution operator, with the mean and the variance of each channel of its result."""

    @staticmethod
    def forward(context: Any, input: Any, weight: Any, bias: Any, *rest: Any) -> Any:
        context.save_for_backward(input, weight)
        context.bias_dtype, context.rest = None if bias is None else bias.dtype, rest
        # Moments are gathered by sample, so a tile would end with each image. For one tap, the batch can be one row.
        # These views are in here because Inductor would make transposing copies of their gradients.
        pixels, (stride, padding, _, groups, *_) = (input.shape[0], *input.shape[2:]), rest
        if as_one_row := weight.shape[2:].numel() == 1 == max(stride) and not any(padding):
            input, weight = input.movedim(1, -1).flatten(0, -2).t()[None], weight.flatten(2)
            rest = _settings((1,), (0, 0), (1,), groups)
        arrays = {"input": input, "weight": weight} | ({} if bias is None else {"bias": bias})
        recipe = _runtime.Recipe(tuple(arrays), options_of(rest)._replace(kernel=None), rest[-1], (None, 0.0))
        result, mean, variance = _runtime.FUSED_CONVOLUTION.operator([*arrays.values()], recipe.text, [])
        if as_one_row:  # detached, or autograd would forbid changing it in place
            result = result[0].t().unflatten(0, pixels).movedim(-1, 1).detach()
        context.mark_non_differentiable(*(moments := (mean[0], variance[0])))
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
        context.save_for_backward(input, weight, mean, variance)
        context.eps = eps
        result = (input - mean[over_pixels]) * (normaliser if weight is None else normaliser * weight)[over_pixels]
        return (result if bias is None else result + bias[over_pixels]).to(input.dtype)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        (input, weight, mean, variance), needed = context.saved_tensors, context.needs_input_grad[:3]
        normaliser = (variance + context.eps).rsqrt()
        found = torch.ops.aten.native_batch_norm_backward(
            gradient, input, weight, None, None, mean, normaliser, True, context.eps, [True, *needed[1:]]
        )
        return *(each if wanted else None for each, wanted in zip(found, needed, strict=True)), None, None, None


def _settings(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int) -> tuple[Any, ...]:
    """What the convolution operator takes after its tensors, for a channels-last result."""
    geometry = Geometry(stride, padding, dilation, groups, None)
    return *geometry, False, [0] * len(stride), channels_last_order(len(stride) + 2)


def convolve(
    input: Any, weight: Any, bias: Any, stride: Sequence[int], padding: Any, dilation: Sequence[int], groups: int
) -> Any:
    """A channels-last result, and its channels' means and variances."""
    settings = _settings(stride, [width for pair in padding for width in pair], dilation, groups)
    return _Measured.apply(*_operators.autocast(input, weight, bias), *settings)


def normalise(input: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: float) -> Any:
    return _Normalised.apply(input, weight, bias, mean, variance, eps)


def _follow(
    means: list[Any],
    variances: list[Any],
    batch_means: Sequence[Any],
    batch_variances: Sequence[Any],
    counts: Sequence[int],
    momenta: Sequence[float],
) -> None:
    """Updates many norms' running statistics. Inductor would launch two kernels for each."""
    unbiased = torch._foreach_mul(batch_variances, [count / (count - 1) for count in counts])
    now = [new.to(old.dtype) for old, new in zip(means + variances, (*batch_means, *unbiased), strict=True)]
    torch._foreach_lerp_(means + variances, now, [*momenta, *momenta])


_FOLLOW = _runtime.define(
    "follow_batches",
    "(Tensor(a!)[] means, Tensor(b!)[] variances, Tensor[] batch_means, Tensor[] batch_variances, SymInt[] counts,"
    " float[] momenta) -> ()",
    _follow,
    lambda *_: None,
)


def follow(*norms: tuple[Any, ...]) -> None:
    means, variances, batch_means, batch_variances, images, momenta = map(list, zip(*norms, strict=True))
    counts = [image.numel() // image.shape[1] for image in images]
    _FOLLOW.operator(means, variances, batch_means, batch_variances, counts, momenta)


def _can_wait(running: Node | None) -> bool:
    """Whether its update may come at the graph's end."""
    return running is None or (running.op in ("placeholder", "get_attr") and len(running.users) == 1)


def find(fusions: Iterable[Fusion], orders: dict[Node, tuple[int, ...]], effects: Effects) -> dict[Node, Node]:
    """For each convolution that can gather them, the first norm that wants its moments."""
    found: dict[Node, Node] = {}
    for fusion in fusions:
        node, step = fusion.node, fusion.convolution
        is_plain = fusion.is_alone and node.target is not convolution and not (step.transposed or step.has_symbols)
        if is_plain and orders.get(node) == channels_last_order(example(node).dim()):
            for user in (user for user in node.users if user.target is torch.nn.functional.batch_norm):
                given = arguments_of(user, _ARGUMENTS)
                can_wait = _can_wait(given["running_mean"]) and _can_wait(given["running_var"])
                if given.get("training") is True and can_wait and effects.unchanged([node], node, user):
                    found.setdefault(node, user)
    return found


def rewrite(graph: Graph, found: Mapping[Node, Node], steps: Mapping[Node, Any]) -> None:
    followed = []
    for node, norm in found.items():
        given, step = arguments_of(node, ("input", "weight", "bias")), steps[node]
        tensors = given["input"], given["weight"], given.get("bias")
        with graph.inserting_before(node):
            call = graph.call_function(convolve, (*tensors, step.stride, step.padding, step.dilation, step.groups))
            result, *moments = (graph.call_function(operator.getitem, (call, i)) for i in range(3))
        result.meta.update(node.meta)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
        given = _DEFAULTS | arguments_of(norm, _ARGUMENTS)
        norm.target, norm.kwargs = normalise, {}
        norm.args = result, given["weight"], given["bias"], *moments, given["eps"]
        if given["running_mean"] is not None:
            followed.append((given["running_mean"], given["running_var"], *moments, result, given["momentum"]))
    if followed:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(follow, tuple(followed))
