"""Attention with one wide head, as in the middle of a VAE, restated as two matrix products and a softmax.

PyTorch's fast attention kernels end at 256 channels a head. The scores stay in float32, for some rows at a time.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from haloconv._core.problem import ceil_div, round_up
from haloconv.torch._effects import transformed_nodes
from haloconv.torch._nodes import (
    Unreadable,
    constant,
    equals,
    example,
    is_array,
    is_fixed,
    pin_settings,
    records_gradient,
    shape_of,
)
from haloconv.torch._runtime import define

DEVICES = {"cuda"}
_WIDEST_FAST_HEAD = 256
_LEAST_KEYS = 1024  # with fewer, the further launches would cost more than they save
_SCORE_BYTES, _ROW_MULTIPLE = 128 * 2**20, 128
_MOST_TRACED_PARTS = 32  # Inductor joins each part's softmax and cast, but takes time to compile each
_WEIGHT_SCALE = 2.0**14  # keeps weights clear of float16's subnormals, however many keys share them


def _new_products(left: Any, right: Any, *_: Any) -> Any:
    return left.new_empty((*left.shape[:2], right.shape[2]), dtype=torch.float32)


def _products(left: Any, right: Any, factor: float) -> Any:
    """Of two batches of 16-bit matrices, in float32. PyTorch has that for CUDA alone."""
    if not left.is_cuda:
        return (left.double() @ right.double() * factor).float()
    out = _new_products(left, right)
    return torch.baddbmm(out, left, right, torch.float32, beta=0, alpha=factor, out=out)


_PRODUCTS = define("products", "(Tensor left, Tensor right, float factor) -> Tensor", _products, _new_products)


def _parts(batch: int, rows: int, keys: int) -> Iterator[tuple[slice, slice]]:
    """Samples and rows, in the result's order."""
    most_rows = max(_SCORE_BYTES // (4 * keys * _ROW_MULTIPLE), 1) * _ROW_MULTIPLE
    samples, step = max(most_rows // rows, 1), round_up(ceil_div(rows, ceil_div(rows, most_rows)), _ROW_MULTIPLE)
    for sample in range(0, batch, samples):
        for row in range(0, rows, step):
            yield slice(sample, sample + samples), slice(row, row + step)


def attend(query: Any, key: Any, value: Any, scale: float | None) -> Any:
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
    queries, keys, values = (x.flatten(0, -3) for x in (query, key, value))
    results = []
    for samples, rows in _parts(queries.shape[0], queries.shape[1], keys.shape[1]):
        weights = _PRODUCTS.operator(queries[samples, rows], keys[samples].mT, scale).softmax(-1)
        weights = torch.mul(weights, _WEIGHT_SCALE, out=torch.empty_like(weights, dtype=value.dtype))
        results.append(_PRODUCTS.operator(weights, values[samples], 1 / _WEIGHT_SCALE).flatten(0, 1).to(value.dtype))
    return torch.cat(results).view(*query.shape[:-1], value.shape[-1])


_ATTENTION = define(
    "attention",
    "(Tensor query, Tensor key, Tensor value, float? scale) -> Tensor",
    attend,
    lambda query, _, value, __: query.new_empty((*query.shape[:-1], value.shape[-1])),
)


def _arguments(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> tuple[Node, Node, Node, float | None]:
    """It has the parameters of `scaled_dot_product_attention`."""
    if attn_mask is not None or not equals(dropout_p, 0) or is_causal is not False:
        raise Unreadable
    if not all(is_array(x) and example(x).dim() > 2 for x in (query, key, value)):
        raise Unreadable
    (*batch, _, width), (*key_batch, keys, _), (*value_batch, _, _) = map(shape_of, (query, key, value))
    has_one_head = batch == key_batch == value_batch and batch[1:] == [1]
    if not has_one_head or width <= _WIDEST_FAST_HEAD or keys < _LEAST_KEYS:
        raise Unreadable
    return query, key, value, None if scale is None else float(constant(scale))


def _suits(node: Node) -> bool:
    result = example(node)
    if not is_array(node) or records_gradient(node) or result.device.type not in DEVICES:
        return False
    if result.dtype == torch.bfloat16:  # before Ampere, PyTorch refuses its products in float32
        return not result.is_cuda or bool(torch.cuda.get_device_capability(result.device) >= (8, 0))
    return bool(result.dtype == torch.float16)


def restate(graph: Graph, for_inductor: bool) -> None:
    nodes = [*filter(_suits, graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention))]
    transformed = transformed_nodes(graph) if nodes else set()
    for node in nodes:
        if node in transformed:
            continue
        try:
            *tensors, scale = _arguments(*node.args, **node.kwargs)
        except Unreadable:
            continue
        pin_settings(node)
        (batch, _, rows, _), (_, _, keys, _), _ = map(shape_of, tensors)
        is_static = all(is_fixed(size) for tensor in tensors for size in example(tensor).shape)
        is_traced = for_inductor and is_static and len([*_parts(batch, rows, keys)]) <= _MOST_TRACED_PARTS
        with graph.inserting_before(node):  # as autocast did
            tensors = [graph.call_method("to", (tensor, example(node).dtype)) for tensor in tensors]
        node.target, node.args, node.kwargs = attend if is_traced else _ATTENTION.operator, (*tensors, scale), {}
