"""What Inductor does when it meets one of haloconv's operators. Importing this module tells it.

Inductor lays out only the graph's outputs as eager PyTorch would. All else may be channels-last, and its kernels write
that order as cheaply as any. Here the strides become known, and so the CUDA kernels start to compile, beside its own.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from haloconv._arrays import View
from haloconv._autodiff import operators
from haloconv._core.strides import channels_last_order
from haloconv.torch import _inductor, _placement, _runtime
from haloconv.torch._precompile import Expected, precompile_aside, view_of, view_with
from haloconv.torch._runtime import Recipe


def _realized(value: Any, device_prefers_last: bool) -> Any:
    """In memory. What is there already is not copied, as the kernels read any strides."""
    value = ir.ExternKernel.realize_input(value)
    if isinstance(value.get_layout(), ir.FlexibleLayout):
        if device_prefers_last and (ndim := len(value.get_size())) > 2:
            return ir.ExternKernel.require_stride_order(value, (ndim - 1, 0, *range(ndim - 2, 0, -1)))
        ir.as_storage_and_layout(value, freeze=True)
    return value


def _hinted(argument: Any) -> Any:
    """With each symbol as its value in the first call, or as 0 if that depends on data."""
    if isinstance(argument, Sequence) and not isinstance(argument, str):
        return tuple(map(_hinted, argument))
    if isinstance(argument, ir.Expr):
        sizes = V.graph.sizevars  # whose method PyTorch has renamed
        return int((getattr(sizes, "optimization_hint", None) or sizes.size_hint)(argument, fallback=0))
    return argument


def _view(value: Any) -> View:
    return view_with(value.get_dtype(), _hinted(value.get_size()), _hinted(value.get_stride()), value.get_device())


def _result_view(node: Node, order: Sequence[int]) -> View:
    result = node.meta["val"]
    return view_of(result[0] if isinstance(result, list | tuple) else result, tuple(order))


def _is_frozen(weight: Any, is_parameter: bool) -> bool:
    """Dynamo makes constants of parameters only where `freezing` is set for the whole process."""
    name = weight.get_name()
    is_constant = name in V.graph.constants or (is_parameter and name in V.graph.graph_inputs)
    return bool(config.freezing and V.graph.is_inference and is_constant)


def _call(function: _runtime.Function, *args: Any) -> list[Any]:
    """Its results. Python code passes the dispatcher by."""
    results = ir.FallbackKernel.create(function.operator, *args) or ()
    if not V.graph.cpp_wrapper:
        kernel = next(each for each in reversed(V.graph.operations) if isinstance(each, ir.FallbackKernel))
        kernel.python_kernel_name = f"torch.ops.{function.operator.overloadpacket}.directly"
    for result in results:  # they are new memory, however the inputs lie
        V.graph.unaligned_buffers.discard(result.get_name())
    return [ir.TensorBox.create(result) for result in results]


def _convolve(recipe: Recipe, arrays: dict[str, Any], padding: Sequence[Any] = (), out: Any = None) -> list[Any]:
    every = arrays if out is None else arrays | {"output": out}
    views = {name: _view(array) for name, array in every.items()}
    numbers = (number for array in every.values() for number in (*array.get_size(), *array.get_stride()))
    if not any(getattr(number, "free_symbols", None) for number in numbers):
        recipe = recipe._replace(layouts=hashlib.sha256(repr(views).encode()).hexdigest()[:32])
    views["output"] = views.get("output") or _result_view(V.graph.current_node, recipe.order)
    affine = views.pop("norm_weight", None), views.pop("norm_bias", None)
    options = recipe.padded(_hinted(padding)).options
    precompile_aside(Expected(views, options, None, recipe.norm and (recipe.norm[0], *affine, recipe.norm[1])))
    if out is not None:
        return _call(_runtime.FUSED_CONVOLUTION_INTO, list(arrays.values()), recipe.text, [*padding], out)
    return _call(_runtime.FUSED_CONVOLUTION, list(arrays.values()), recipe.text, [*padding])


def _fused_convolution(
    tensors: Sequence[Any], recipe: Any, padding: Sequence[Any], room: Any = None
) -> list[Any] | None:
    recipe, node = _runtime.recipe_of(recipe), V.graph.current_node
    prefers_last = tensors[0].get_device().type in _placement.CHANNELS_LAST_DEVICES
    arrays = {name: _realized(tensor, prefers_last) for name, tensor in zip(recipe.names, tensors, strict=True)}
    recipe = recipe._replace(is_frozen=_is_frozen(arrays["weight"], recipe.has_parameter))
    if room is not None:
        _convolve(recipe, arrays, padding, _realized(room, False))
        return None
    is_output = any(user.op == "output" for item in node.users if item.args[1] == 0 for user in item.users)
    order = channels_last_order(len(recipe.order)) if prefers_last and not is_output else recipe.order
    return _convolve(recipe._replace(order=order), arrays, padding)


def _group_norm_affine(input: Any, groups: int, weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
    prefers_last = input.get_device().type in _placement.CHANNELS_LAST_DEVICES
    input, weight, bias = (None if x is None else _realized(x, prefers_last) for x in (input, weight, bias))
    norm = groups, weight and _view(weight), bias and _view(bias), eps
    precompile_aside(Expected({"input": _view(input)}, None, norm))
    return tuple(_call(_runtime.GROUP_NORM_AFFINE, input, groups, weight, bias, eps))


@lowering.register_lowering(_runtime.COPY_INTO.operator, type_promotion_kind=None)  # type: ignore[untyped-decorator]
def _copy_into(source: Any, room: Any) -> None:
    """In the kernel that works the source out, where there is one."""
    ir.MutationLayoutSHOULDREMOVE.realize_into(source, room.data)


def _differentiable(*args: Any) -> Any:
    """Its gradients are in the graph by now. It keeps its traced order, in which Inductor saves it for those."""
    node = V.graph.current_node
    args, _ = lowering.constrain_to_fx_strides(node, *args)
    of_filter = node.target is operators.filter_gradient
    names = ("input", "weight", "bias")[: 3 - of_filter]
    arrays = {name: _realized(x, False) for name, x in zip(names, args, strict=False) if x is not None}
    rest = _hinted(args[len(names) :])
    options = operators.options_of(rest, of_filter)._replace(kernel=None)
    has_symbols = any(getattr(leaf, "free_symbols", None) for leaf in tree_leaves(args[len(names) :]))
    is_ours = _inductor.MARKS[0] in config.unsafe_marked_cacheable_functions  # or its key would lack our version
    if has_symbols or not is_ours or not V.graph.sizevars.statically_known_gt(arrays["input"].get_size()[0], 0):
        return lowering.fallback_handler(node.target)(*args)
    return _convolve(Recipe(tuple(arrays), options, rest[-1], None, taps=rest[-2] if of_filter else ()), arrays)[0]


for _operator, _lowering in {
    _runtime.FUSED_CONVOLUTION.operator: _fused_convolution,
    _runtime.FUSED_CONVOLUTION_INTO.operator: _fused_convolution,
    _runtime.GROUP_NORM_AFFINE.operator: _group_norm_affine,
    operators.convolution: _differentiable,
    operators.filter_gradient: _differentiable,
}.items():
    lowering.add_needs_realized_inputs(_operator)
    lowering.register_lowering(_operator, type_promotion_kind=None)(_lowering)
