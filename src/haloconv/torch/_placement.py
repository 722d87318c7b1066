"""Where each fused convolution writes: in which memory order, and whether over its residual."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node, map_arg

from haloconv._autodiff.operators import suggested_order
from haloconv._core.strides import channels_last_order, dense_strides, memory_order
from haloconv.torch._effects import Effects, tensors_of
from haloconv.torch._formulas import FUNCTIONS
from haloconv.torch._fusion import Fusion
from haloconv.torch._joins import CAT_NAMES
from haloconv.torch._nodes import example, hint, is_array, is_image, name_of, records_gradient, shape_of
from haloconv.torch._operators import result_order
from haloconv.torch._passes import Pass

CHANNELS_LAST_DEVICES = {"cuda"}  # where the fast prologues, upsampling and moments need that order

# These take any strides, give the same values whatever the strides, and are about as fast in either order.
_INDIFFERENT = {
    *(getattr(target, "__name__", target) for target in FUNCTIONS),
    *(f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3)),
    *("batch_norm", "interpolate", "pad", *CAT_NAMES),
    *("chunk", "split", "narrow", "getitem", "clone", "type_as", "float", "half", "bfloat16"),
}
_REORDERING = {"permute", "transpose", "squeeze", "unsqueeze", "linear"}
_CHANNELS_LAST = {channels_last_order(4): torch.channels_last, channels_last_order(5): torch.channels_last_3d}
_RESHAPING = {"reshape", "flatten", "to"}


def _order_of(tensor: Any) -> tuple[int, ...]:
    shape, strides = tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride()))
    if strides == dense_strides(shape, channels_first := tuple(range(len(shape)))):
        return channels_first
    return memory_order(shape, strides, channels_last_order(len(shape)))


@torch.no_grad()  # type: ignore[untyped-decorator]
def _corrected_examples(graph: Graph, fusions: list[Fusion]) -> dict[Node, Any]:
    """Those to which Dynamo gives other strides than eager PyTorch does, and all that follow from them.

    On the CPU a GroupNorm keeps its input's order. PyTorch 2.9 also errs on pads there, and on one channel in 1D.
    """
    corrected: dict[Node, Any] = {}
    convolutions = {fusion.node: fusion.convolution for fusion in fusions}

    def actual(node: Node) -> Any:
        return corrected.get(node, example(node))

    for node in graph.nodes:
        value, sources = example(node), node.all_input_nodes
        follows, step = not corrected.keys().isdisjoint(sources), convolutions.get(node)
        pads = name_of(node) == "pad" and any(
            mode in (*node.args, *node.kwargs.values()) for mode in ("reflect", "replicate")
        )
        if (pads or name_of(node) == "group_norm") and is_image(node) and value.is_cpu and value.dim() > 3:
            order = suggested_order(actual(sources[0]))
        elif step and (follows or value.dim() == 3):
            order = result_order(actual(step.input), actual(step.weight))
        elif not follows or not all(all(map(hint, x.shape)) for x in tensors_of(node)):
            continue
        else:
            if name_of(node) and tensors_of(node):
                args, kwargs = map_arg((node.args, node.kwargs), actual)
                with contextlib.suppress(RuntimeError):  # dtypes that only autocast reconciles; the example then stands
                    call = node.target if callable(node.target) else getattr(torch.Tensor, node.target)
                    with tensors_of(node)[0].fake_mode:
                        corrected[node] = call(*args, **kwargs)
            continue
        if order != _order_of(value):
            with value.fake_mode:
                corrected[node] = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)
    return corrected


def unobserved_nodes(graph: Graph, chains: Sequence[Fusion | Pass], effects: Effects) -> set[Node]:
    """Those that may have any strides, gaps included, and be views: nothing but speed can show it."""
    fused, unobserved = {node for chain in chains for node in chain.nodes}, set[Node]()

    def passes_on(user: Node) -> bool:
        if name_of(user) in _RESHAPING or _is_free_view(user):  # only a write can tell which it was
            return effects.stays(user)
        return _is_indifferent(user) or name_of(user) in _REORDERING

    def is_dense(node: Node) -> bool:
        return effects.is_fresh(node) and node not in fused and name_of(node) not in CAT_NAMES

    for node in reversed(graph.nodes):
        if all(
            user in fused
            or _hides_order(user)
            or (is_dense(node) and _flattens_pixel(node, user))
            or (user in unobserved and passes_on(user))
            for user in node.users
        ):
            unobserved.add(node)
    return unobserved


def result_orders(
    graph: Graph, fusions: list[Fusion], passes: list[Pass], unobserved: set[Node]
) -> dict[Node, tuple[int, ...]]:
    """Channels-last where that cannot show, and elsewhere the order that eager PyTorch gives."""
    corrected = _corrected_examples(graph, fusions)
    channels = {fusion.result: 1 for fusion in fusions} | {each.result: each.axis for each in passes}
    return {
        node: (*(axis for axis in range(example(node).dim()) if axis != last), last)
        if node in unobserved and example(node).device.type in CHANNELS_LAST_DEVICES
        else _order_of(corrected.get(node, example(node)))
        for node, last in channels.items()
    }


def hide_orders(graph: Graph, unobserved: set[Node]) -> None:
    """Respells the nodes that `unobserved_nodes` has counted on, so that they take any strides."""
    for node in graph.nodes:
        if node in unobserved and _is_free_view(node):
            node.target = "reshape"
        elif (memory_format := _format_of_clone(node)) and node not in unobserved and node.args[0] in unobserved:
            node.kwargs = {"memory_format": memory_format}


def _is_free_view(node: Node) -> bool:
    """A `view` of an image that would be one in channels-last memory too, and so may as well be a `reshape`."""
    if node.op != "call_method" or node.target != "view" or not is_image(source := node.args[0]) or not is_array(node):
        return False
    if node.kwargs or any(isinstance(argument, torch.dtype) for argument in node.args):
        return False
    shape, strides = shape_of(source), dense_strides(shape_of(source), channels_last_order(example(source).dim()))
    with contextlib.suppress(RuntimeError), unset_fake_temporarily():
        torch.empty_strided(shape, strides, device="meta").view(shape_of(node))
        return True
    return False


def _is_plain_clone(node: Node) -> bool:
    return name_of(node) == "clone" and len(node.args) == 1 and not node.kwargs and is_image(node)


def _format_of_clone(node: Node) -> Any:
    """That in which eager PyTorch leaves a plain `clone` of an image, if it has a name."""
    if not _is_plain_clone(node):
        return None
    value, shape = example(node), shape_of(node)
    formats = {tuple(range(len(shape))): torch.contiguous_format, **_CHANNELS_LAST}
    is_dense = tuple(map(hint, value.stride())) == dense_strides(shape, order := _order_of(value))
    return formats.get(order) if is_dense and value.device.type in CHANNELS_LAST_DEVICES else None


def kept_parts(graph: Graph, effects: Effects) -> list[Node]:
    """The returned clones of a slice, such as the frames that a video decoder caches.

    Inductor would return the slice itself, which keeps the whole image in memory.
    """

    def is_part(node: Node) -> bool:
        is_slice = name_of(node) in ("getitem", "narrow") and is_image(node.args[0]) and not effects.is_fresh(node)
        return is_slice and None not in effects.memory[node] and shape_of(node) != shape_of(node.args[0])

    clones = filter(_is_plain_clone, graph.output_node().all_input_nodes)
    return [node for node in clones if is_part(node.args[0]) and not records_gradient(node)]


def expected_orders(graph: Graph, results: dict[Node, tuple[int, ...]]) -> dict[Node, tuple[int, ...]]:
    """Those of the results, and of the images that inherit an order from them."""
    orders = dict(results)
    for node in graph.nodes:
        sources = [source for source in node.all_input_nodes if is_image(source)]
        if node not in orders and _is_indifferent(node) and is_image(node) and sources and sources[0] in orders:
            orders[node] = (
                orders[sources[0]] if example(node).dim() == example(sources[0]).dim() else _order_of(example(node))
            )
    return orders


def _hides_order(user: Node) -> bool:
    return name_of(user) in ("size", "numel", "dim") or _format_of_clone(user) is not None


def _flattens_pixel(node: Node, user: Node) -> bool:
    """As after a classifier's global pooling. Of a dense image, both orders give the same."""
    return name_of(user) == "flatten" and is_image(node) and set(shape_of(node)[2:]) == {1} and example(user).dim() <= 2


def _is_indifferent(node: Node) -> bool:
    return name_of(node).removesuffix("_") in _INDIFFERENT


def dying_residuals(fusions: list[Fusion], passes: list[Pass], kept: set[Node], effects: Effects) -> set[Node]:
    """The results that may overwrite their residuals, as the graph owns that memory and never reads it again.

    The nodes of `kept` take no part, on either side.
    """
    chains: list[Fusion | Pass] = [*fusions, *passes]
    runs_at = {node: chain.result for chain in chains for node in chain.nodes}
    results = set(runs_at.values())

    def dies(residual: Node, fusion: Fusion) -> bool:
        if residual not in results and not effects.is_fresh(residual):
            return False
        if {residual, fusion.result} & kept or shape_of(residual) != shape_of(fusion.result):
            return False
        if [fusion.input, fusion.convolution.weight, *fusion.operands.values()].count(residual) > 1:
            return False
        if any(map(records_gradient, (residual, *residual.users))):  # the backward pass may read it
            return False
        for user in residual.users:
            if effects.position[runs_at.get(user, user)] > effects.position[fusion.result]:
                return False
            makes_a_view = bool(tensors_of(user)) and not effects.is_fresh(user)
            if user not in runs_at and (makes_a_view or example(user) is None):
                return False
        return True

    return {fusion.result for fusion in fusions if fusion.residual and dies(fusion.residual, fusion)}
