"""What a node of a Dynamo graph does, whichever way the model spelt it."""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from haloconv._autodiff.operators import Geometry, convolution
from haloconv.torch import _operators
from haloconv.torch._formulas import FUNCTIONS, Formula
from haloconv.torch._nodes import Unreadable, constant, equals, example, hint, is_image, pinned, pinned_for_axes, widths
from haloconv.torch._operators import Pairs


@dataclass(frozen=True, eq=False)
class Step:
    input: Node


@dataclass(frozen=True, eq=False)
class Copy(Step):
    """The same values, perhaps in another dtype or memory order."""


@dataclass(frozen=True, eq=False)
class Convolution(Step):
    weight: Node
    bias: Node | None
    stride: tuple[int, ...]
    padding: Pairs
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...] | None = None  # only a transposed one has any

    @property
    def transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def has_symbols(self) -> bool:
        """Its padding may follow the image's size, and then has nodes in the place of numbers."""
        return any(isinstance(width, Node) for width in (*sum(self.padding, ()), *(self.output_padding or ())))


@dataclass(frozen=True, eq=False)
class GroupNorm(Step):
    groups: int
    weight: Node | None
    bias: Node | None
    eps: float


@dataclass(frozen=True, eq=False)
class BatchNorm(Step):
    """With running statistics."""

    mean: Node
    variance: Node
    weight: Node | None
    bias: Node | None
    eps: float


@dataclass(frozen=True, eq=False)
class Upsample(Step):
    """To the nearest pixel."""

    factors: tuple[int, ...]  # 1 or 2 for each axis


@dataclass(frozen=True, eq=False)
class Shuffle(Step):
    """Of channels into pixels."""

    factor: int


@dataclass(frozen=True, eq=False)
class Pad(Step):
    padding: Pairs  # with a node for each width that varies
    mode: str


@dataclass(frozen=True, eq=False)
class Arithmetic(Step):
    """Pointwise, on `input` and any other tensors, which broadcast."""

    formula: Formula


@dataclass(frozen=True, eq=False)
class Reduction(Step):
    """Its formula has a sum over one axis, as a norm over channels has."""

    formula: Formula
    axis: int


# Each reader has the parameters of the function that it reads.


def _conv(
    input: Node, weight: Node, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Convolution:
    rank = example(weight).dim() - 2
    if padding == "same":
        axes = zip(pinned_for_axes(example(weight).shape[2:], rank), pinned_for_axes(dilation, rank), strict=True)
        reaches = [(taps - 1) * apart for taps, apart in axes]
        pairs = tuple((reach // 2, reach - reach // 2) for reach in reaches)
    else:
        pairs = tuple((width, width) for width in widths(0 if padding == "valid" else padding, rank))
    return Convolution(
        input, weight, bias, pinned_for_axes(stride, rank), pairs, pinned_for_axes(dilation, rank), pinned(groups)
    )


def _conv_transpose(
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Step:
    step = _conv(input, weight, bias, stride, padding, dilation, groups)
    return replace(step, output_padding=widths(output_padding, len(step.stride)))


def _operator(input: Node, weight: Node, bias: Any, *rest: Any) -> Step | None:
    stride, padding, *others, transposed, output_padding, _ = rest
    geometry = Geometry(pinned(stride), widths(padding, len(padding)), *pinned(others))
    if geometry.precision is not None:  # a fused convolution follows PyTorch's flag
        return None
    stride, dilation, extras = (
        tuple(geometry.stride),
        tuple(geometry.dilation),
        widths(output_padding, len(stride)) if transposed else None,
    )
    return Convolution(input, weight, bias, stride, geometry.pairs, dilation, geometry.groups, extras)


def _group_norm(
    input: Node, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn_enabled: Any = True
) -> Step:
    return GroupNorm(input, pinned(num_groups), weight, bias, constant(eps))


def _batch_norm(
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Step | None:
    return None if training else BatchNorm(input, running_mean, running_var, weight, bias, constant(eps))


def _instance_norm(
    input: Node,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Step | None:
    if not use_input_stats:
        return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    return None if running_mean or running_var else _group_norm(input, example(input).shape[1], weight, bias, eps)


def _interpolate(
    input: Node, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *_: Any, **__: Any
) -> Step | None:
    if mode not in ("nearest", "nearest-exact") or not is_image(input):
        return None
    rank = example(input).dim() - 2
    if size is None:
        found = [[n for n in (2, 1) if equals(factor, n)] for factor in _operators.for_each_axis(scale_factor, rank)]
    else:
        sizes = size if isinstance(size := example(size), tuple | list) else (size,) * rank
        if not all(isinstance(hint(example(new)), int) for new in sizes):
            return None
        pairs = zip(sizes, example(input).shape[2:], strict=True)
        found = [[n for n in (2, 1) if statically_known_true(example(new) == n * old)] for new, old in pairs]
    return Upsample(input, tuple(each[0] for each in found)) if all(found) and [2] in found else None


def _pixel_shuffle(input: Node, upscale_factor: Any) -> Step | None:
    return Shuffle(input, pinned(upscale_factor)) if is_image(input) and example(input).dim() == 4 else None


def _pad(input: Node, pad: Any, mode: str = "constant", value: Any = None) -> Step | None:
    if not is_image(input):
        return None
    rank = example(input).dim() - 2
    sides = [*(constant(pad) if isinstance(pad, Node) else widths(pad, 1)), *[0, 0] * rank]
    if any(sides[2 * rank :]) or not (value is None or equals(value, 0)):
        return None
    if any(hint(example(side)) is None or hint(example(side)) < 0 for side in sides):
        return None
    pairs = tuple((sides[2 * i], sides[2 * i + 1]) for i in reversed(range(rank)))
    return Pad(input, pairs, "zeros" if mode == "constant" else mode)


def _dropout(input: Node, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Step | None:
    return Copy(input) if not training or equals(p, 0) else None


def _copy(input: Node, *_: Any, **__: Any) -> Step:
    return Copy(input)


_SPELLINGS: list[tuple[Callable[..., Step | None], tuple[Any, ...]]] = [
    (_conv, (torch.conv1d, torch.conv2d, torch.conv3d)),
    (_conv_transpose, (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)),
    (_operator, (convolution,)),
    (_group_norm, (F.group_norm, torch.group_norm)),
    (_batch_norm, (F.batch_norm,)),
    (_instance_norm, (F.instance_norm,)),
    (_interpolate, (F.interpolate,)),
    (_pixel_shuffle, (torch.pixel_shuffle,)),
    (_pad, (F.pad, torch._C._nn.pad)),
    (_dropout, (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)),
    (_copy, (torch.clone, "clone", "contiguous", "to", "type_as", "float", "half", "bfloat16")),
]
_READERS = {target: reader for reader, targets in _SPELLINGS for target in targets}
_signature = functools.cache(inspect.signature)


def _step(node: Node) -> Step | None:
    if node.target in ("view", "reshape", torch.reshape) and node.args and is_image(node) and is_image(node.args[0]):
        old, new = example(source := node.args[0]), example(node)
        same = old.dim() == new.dim() and all(map(statically_known_true, map(operator.eq, old.shape, new.shape)))
        return Copy(source) if same and old.dtype == new.dtype else None
    if (function := _READERS.get(node.target) or FUNCTIONS.get(node.target)) is None:
        return None
    try:
        _signature(function).bind(*node.args, **node.kwargs)
    except TypeError:  # an old spelling, such as torch.add(x, alpha, y)
        return None
    if node.target in _READERS:
        return _READERS[node.target](*node.args, **node.kwargs)
    formula = Formula.of(node)
    if axes := formula.axes:
        suits = len(axes) == 1 and isinstance(axes[0], int) and is_image(input := formula.tensors[0])
        return Reduction(input, formula, axes[0] % example(input).dim()) if suits else None
    return Copy(formula.tensors[0]) if formula.is_identity else Arithmetic(formula.tensors[0], formula)


def read(node: Node) -> Step | None:
    """None for all that cannot be a part of a fused convolution."""
    result, is_call = example(node), node.op in ("call_function", "call_method")
    if not is_call or "out" in node.kwargs or type(result) is not torch._subclasses.FakeTensor:
        return None
    try:
        step = _step(node)
    except Unreadable:
        return None
    if isinstance(step, Convolution) and 0 in map(hint, example(step.weight).shape):
        return None
    source = example(step.input) if step else None
    if not isinstance(source, torch.Tensor) or source.device != result.device:
        return None
    casts = isinstance(step, Convolution) and source.dtype != result.dtype  # under autocast
    return None if (_operators.why_not(source) and not casts) or _operators.why_not(result) else step


def is_convolution(node: Node) -> bool:
    """Whether or not `read` takes it."""
    return node.op == "call_function" and _READERS.get(node.target) in (_conv, _conv_transpose, _operator)
