"""The functions that a rewritten graph calls. Each is an operator too, for Inductor, profilers and modes."""

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import conv_flop_count, register_flop_formula

from haloconv._arguments.options import Options, hashable, kernel_from_environment
from haloconv._arrays.torch import TORCH
from haloconv._autodiff.operators import result_shape
from haloconv._core.caches import BoundedCache
from haloconv._core.pointwise import Pointwise, Step
from haloconv._core.problem import MAX_ALIGNMENT
from haloconv._core.strides import dense_strides
from haloconv._runtime import call_cache
from haloconv._runtime.call import Arrays, Call
from haloconv.torch import _fused
from haloconv.torch._operators import for_each_axis, is_watched, padded

_KERNEL = Options._fields.index("kernel")


class Function(NamedTuple):
    operator: Any
    directly: Callable[..., Any]  # as the dispatcher costs a third of a call's host time


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    unwatched: Callable[..., Any] | None = None,
) -> Function:
    torch.library.define(f"haloconv::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(f"haloconv::{name}", ("cpu", "cuda"), run)
    torch.library.impl(f"haloconv::{name}", "Autograd", torch.library.fallthrough_kernel)  # no result has a gradient
    torch.library.register_fake(f"haloconv::{name}", fake)
    defined, plain = getattr(torch.ops.haloconv, name).default, unwatched or run

    def directly(*args: Any) -> Any:
        return (defined if is_watched() else plain)(*args)

    getattr(torch.ops.haloconv, name).directly = directly  # a name by which Inductor's code can find it
    return Function(defined, directly)


def as_text(value: Any) -> str:
    """JSON in single quotes, as Inductor's C++ wrapper does not escape double ones."""
    text = json.dumps(value, separators=(",", ":"), default=lambda program: (program.steps, program.numbers))
    return text.replace('"', "'")


def _from_text(text: str) -> Any:
    return hashable(json.loads(text.replace("'", '"')))


def _program(fields: Any) -> Any:
    return fields and Pointwise(tuple(map(Step._make, fields[0])), fields[1])


# ---- A convolution with its chain


class Recipe(NamedTuple):
    """All of a fused convolution but its tensors and any padding that varies. The operator takes it as text."""

    names: tuple[str, ...]  # of the tensors
    options: Options
    order: tuple[int, ...]  # of the result's axes in memory
    norm: tuple[int | None, float] | None  # the groups and eps of a `_fused.GroupNorm`, which has two further results
    over_residual: bool = False
    has_parameter: bool = False  # for its filter
    is_frozen: bool = False  # so that its filter is packed once
    layouts: str = ""  # a digest of its tensors' devices, dtypes, shapes and strides, if those never change
    taps: tuple[int, ...] = ()  # of a filter's gradient

    @property
    def text(self) -> str:
        return as_text(self)

    def padded(self, sides: Sequence[Any]) -> "Recipe":
        return self._replace(options=padded(self.options, sides))

    def shape(self, image: Sequence[Any], filter: Sequence[Any]) -> tuple[Any, ...]:
        options = self.options
        if options.operation == "filter_gradient":  # `filter` is the output's gradient
            return filter[1], image[1] // options.groups, *self.taps
        upsampled = (*image[:2], *map(operator.mul, image[2:], for_each_axis(options.upsample, options.rank)))
        extras = options.output_padding if options.operation == "transposed" else None
        geometry = options.stride, options.padding, options.dilation, options.groups, extras
        batch, filters, *sizes = result_shape(upsampled, filter, *geometry)
        return batch, filters // options.shuffle**options.rank, *(size * options.shuffle for size in sizes)


@functools.lru_cache(maxsize=4096)
def recipe_of(text: str) -> Recipe:
    names, options, *rest = _from_text(text)
    options = Options(*options)
    before, after = map(_program, (options.input_activation, options.activation))
    return Recipe(names, options._replace(input_activation=before, activation=after), *rest)


@functools.lru_cache(maxsize=4096)
def _prepared(
    text: str, padding: Any, image: Any, filter: Any, kernel: str | None
) -> tuple[Recipe, Any, Any, tuple[Any, ...]]:
    recipe = recipe_of(text).padded(padding)
    shape, options = recipe.shape(image, filter), recipe.options
    return recipe, shape, dense_strides(shape, recipe.order), (*options[:_KERNEL], kernel, *options[_KERNEL + 1 : -1])


def _norm_of(recipe: Recipe, arrays: Arrays) -> _fused.GroupNorm | None:
    """It takes the norm's tensors out of `arrays`."""
    if recipe.norm is None:
        return None
    groups, eps = recipe.norm
    return _fused.GroupNorm(groups, arrays.pop("norm_weight", None), arrays.pop("norm_bias", None), eps)


def _convolve(
    tensors: Sequence[Any], text: str, padding: Sequence[int], out: Any = None, may_overwrite: bool = False
) -> list[Any]:
    shapes = tensors[0].shape, tensors[1].shape
    recipe, shape, strides, spelt = _prepared(text, tuple(padding), *shapes, kernel_from_environment())
    norm = _norm_of(recipe, arrays := dict(zip(recipe.names, tensors, strict=True)))
    if out is None:
        in_place = may_overwrite and recipe.over_residual and arrays["residual"].stride() == strides
        out = arrays["residual"] if in_place else arrays["input"].new_empty_strided(shape, strides)
    arrays["output"] = out
    return [out, *(_fused.convolve(arrays, spelt, norm, recipe.is_frozen) or ())]


_calls = BoundedCache[Call](2048)  # each counts as one byte


def _convolve_directly(tensors: Sequence[Any], text: str, padding: Sequence[int], out: Any = None) -> list[Any]:
    """Where the recipe vouches for the layouts, a repeated call looks at nothing but the addresses."""
    if padding or not (recipe := recipe_of(text)).layouts:
        return _convolve(tensors, text, padding, out, may_overwrite=True)
    norm = _norm_of(recipe, arrays := dict(zip(recipe.names, tensors, strict=True)))
    if out is not None:
        arrays["output"] = out
    addresses, kernel = {name: array.data_ptr() for name, array in arrays.items()}, kernel_from_environment()
    skews = [address % MAX_ALIGNMENT for address in addresses.values()]
    key = text, kernel, call_cache.generation, TORCH.default_precision(tensors[0]), *skews
    if call := _calls.entries.get(key):
        return _fused.run(call, addresses, arrays, norm)
    results, spelt = (
        _convolve(tensors, text, (), out),
        _prepared(text, (), tensors[0].shape, tensors[1].shape, kernel)[-1],
    )
    call, _ = call_cache.prepare(arrays | {"output": results[0]}, (*spelt, norm is not None))
    if not (recipe.is_frozen and call.choice.packing):
        _calls.put(key, call, 1)
    return results


def _new_affine(image: Any, *_: Any) -> tuple[Any, ...]:
    return tuple(image.new_empty(image.shape[:2], dtype=torch.float32) for _ in range(2))


def _new_results(tensors: Sequence[Any], text: str, padding: Sequence[Any]) -> list[Any]:
    recipe, (input, weight, *_) = recipe_of(text).padded(padding), tensors
    out = torch.empty_permuted(
        recipe.shape(input.shape, weight.shape), recipe.order, dtype=input.dtype, device=input.device
    )
    return [out, *(_new_affine(out if recipe.norm[0] else out[:1]) if recipe.norm else ())]


FUSED_CONVOLUTION = define(
    "fused_convolution",
    "(Tensor[] tensors, str recipe, SymInt[] padding) -> Tensor[]",
    _convolve,
    _new_results,
    _convolve_directly,
)


def _convolve_into(*args: Any) -> None:
    _convolve(*args)


FUSED_CONVOLUTION_INTO = define(
    "fused_convolution_into",
    "(Tensor[] tensors, str recipe, SymInt[] padding, Tensor(a!) room) -> ()",
    _convolve_into,
    lambda *_: None,
    _convolve_directly,
)


@register_flop_formula([torch.ops.haloconv.fused_convolution, torch.ops.haloconv.fused_convolution_into])  # type: ignore[untyped-decorator]
def _flops(shapes: Sequence[Any], text: str, padding: Sequence[int], *_: Any, **__: Any) -> Any:
    recipe, (image, filter) = recipe_of(text).padded(padding), shapes[:2]
    shape = recipe._replace(options=recipe.options._replace(shuffle=1)).shape(image, filter)
    return conv_flop_count(image, filter, shape, recipe.options.operation == "transposed")


# ---- A copy that Inductor makes as it stands: it would drop a `clone`, and widen a `copy_` to the view's whole buffer


def _copy_into(source: Any, room: Any) -> None:
    room.copy_(source)


COPY_INTO = define("copy_into", "(Tensor source, Tensor(a!) room) -> ()", _copy_into, lambda *_: None)


# ---- A norm over one axis, with the pointwise work around it


@functools.lru_cache(maxsize=256)
def _program_of(text: str) -> Any:
    return _program(_from_text(text))


NORM_PASS = define(
    "norm_pass",
    "(Tensor input, Tensor(a!) room, Tensor[] operands, str program, int axis) -> ()",
    lambda input, room, operands, text, axis: _fused.run_rows(_program_of(text), axis, (input, room, *operands)),
    lambda *_: None,
)


# ---- Norms as a factor and a term for each channel

GROUP_NORM_AFFINE = define(
    "group_norm_affine",
    "(Tensor input, int groups, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor)",
    lambda input, *norm: _fused.group_norm_affine(input, _fused.GroupNorm(*norm)),
    _new_affine,
)


def _fold_batch_norms(
    means: Sequence[Any],
    variances: Sequence[Any],
    weights: Sequence[Any],
    biases: Sequence[Any],
    earlier_biases: Sequence[Any],
    eps: float,
) -> tuple[Any, Any]:
    """Many BatchNorms as float32 gains and biases, end to end, in a number of kernels that does not depend on how many.

    `earlier_biases` are those that were added just before each norm. It and the two lists before it may be empty.
    """
    with torch.no_grad():
        gain = torch.cat(variances).float().add_(eps).rsqrt_()
        if weights:
            gain.mul_(torch.cat(weights))
        mean = torch.cat(means)
        if earlier_biases:
            mean = mean.float().sub_(torch.cat(earlier_biases))
        bias = torch.cat(biases).float() if biases else torch.zeros_like(gain)
        return gain, bias.addcmul_(mean, gain, value=-1)


FOLD_BATCH_NORMS = define(
    "fold_batch_norms",
    "(Tensor[] means, Tensor[] variances, Tensor[] weights, Tensor[] biases, Tensor[] earlier_biases, float eps)"
    " -> (Tensor, Tensor)",
    _fold_batch_norms,
    lambda means, *_: tuple(
        means[0].new_empty(sum(len(mean) for mean in means), dtype=torch.float32) for _ in range(2)
    ),
)
