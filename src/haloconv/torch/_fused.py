"""Runs a convolution with all that a graph can fuse into it, and the norms between convolutions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from haloconv._arrays.base import Device, alignment_of
from haloconv._arrays.torch import TORCH
from haloconv._backends import Addresses, cuda
from haloconv._backends.cuda import norm as launches
from haloconv._backends.cuda.common import geometry
from haloconv._backends.cuda.norm import rows
from haloconv._core.pointwise import Pointwise
from haloconv._core.problem import Operand
from haloconv._core.strides import dense_strides, telling_strides
from haloconv._runtime.call import Arrays, Call
from haloconv._runtime.call_cache import prepare
from haloconv.torch import _frozen


class GroupNorm(NamedTuple):
    groups: int | None  # None for BatchNorm: in the place of a scale and shift, [1, C] means and variances of the batch
    weight: Any  # [C] or None, of any floating dtype that a convolution takes, as is bias
    bias: Any
    eps: float


def _operand(dtype: Any, shape: Any, strides: Any, address: int = 0) -> Operand:
    strides = telling_strides(shape, strides)
    return Operand(str(dtype).removeprefix("torch."), tuple(shape), strides, alignment_of(address))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _gatherer(ordinal: int, *image: Any) -> tuple[Any, int] | None:
    """The kernel and its parts; None if the image's pixels are not evenly spaced."""
    if (flat := geometry.with_one_row(_operand(*image))) is None:
        return None
    launch, parts = launches.gather_moments(flat, cuda.target(ordinal))
    return cuda.kernel(launch, ordinal), parts


class _Joiner:
    """Memory for the moments of an image, and the way from those to the norm's two results."""

    def __init__(self, ordinal: int, shape: Any, parts: int, groups: int | None, eps: float, *affine: Any) -> None:
        def allocator(*shape: int) -> Any:
            return TORCH.allocator("float32", shape, dense_strides(shape, range(len(shape))), Device("cuda", ordinal))

        (batch, channels), self._ordinal = shape[:2], ordinal
        weight, bias = (each and _operand(each[0], (channels,), each[1]) for each in affine)
        launch = launches.join_moments((batch, channels, math.prod(shape[2:])), parts, groups, weight, bias, eps)
        self._kernel = cuda.kernel(launch, ordinal)
        self.new_moments = allocator(batch, parts, channels, launches.MOMENT_FLOATS)
        self._new_result = allocator(batch if groups else 1, channels)

    def join(self, moments: int, norm: GroupNorm) -> tuple[Any, Any]:
        addresses = {"moments": moments}
        (scale, addresses["scale"]), (shift, addresses["shift"]) = self._new_result(), self._new_result()
        if norm.weight is not None:
            addresses["weight"] = norm.weight.data_ptr()
        if norm.bias is not None:
            addresses["bias"] = norm.bias.data_ptr()
        self._kernel(addresses, _stream(self._ordinal))
        return scale, shift


_joiners = functools.lru_cache(maxsize=256)(_Joiner)


def _joiner(ordinal: int, shape: Any, parts: int, norm: GroupNorm) -> _Joiner:
    groups, weight, bias, eps = norm
    of_weight = None if weight is None else (weight.dtype, weight.stride())
    return _joiners(
        ordinal, shape, parts, groups, eps, of_weight, None if bias is None else (bias.dtype, bias.stride())
    )


def _stream(ordinal: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(ordinal))


def _affine_on_the_host(input: Any, norm: GroupNorm) -> tuple[Any, Any]:
    if norm.groups is None:
        variance, mean = torch.var_mean(input.float(), dim=(0, *range(2, input.dim())), correction=0)
        return mean[None], variance[None]
    channels = input.shape[1]
    grouped = input.float().unflatten(1, (norm.groups, channels // norm.groups))
    variance, mean = torch.var_mean(grouped, dim=tuple(range(2, grouped.dim())), correction=0)
    scale = (variance + norm.eps).rsqrt().repeat_interleave(channels // norm.groups, 1)
    scale = scale if norm.weight is None else scale * norm.weight.float()
    shift = -mean.repeat_interleave(channels // norm.groups, 1) * scale
    return scale, shift if norm.bias is None else shift + norm.bias.float()


def group_norm_affine(input: Any, norm: GroupNorm) -> tuple[Any, Any]:
    """The float32 [N, C] scale and shift that normalise an [N, C, ...] input, from one pass over it."""
    if not input.is_cuda or not input.numel():
        return _affine_on_the_host(input, norm)
    ordinal, address = input.get_device(), input.data_ptr()
    if (found := _gatherer(ordinal, input.dtype, input.shape, input.stride(), address % 16)) is None:
        return group_norm_affine(input.contiguous(), norm)
    kernel, parts = found
    joiner = _joiner(ordinal, input.shape, parts, norm)
    _owner, moments = joiner.new_moments()
    kernel({"input": address, "moments": moments}, _stream(ordinal))
    return joiner.join(moments, norm)


@functools.lru_cache(maxsize=256)
def _row_kernel(program: Pointwise, axis: int, ordinal: int, *tensors: Any) -> Any:
    arrays = {}
    for name, (dtype, shape, strides, skew) in zip(("input", "output", *program.operands), tensors, strict=True):
        if name in program.operands:
            along = zip(shape, strides, strict=True)
            shape, strides = tensors[0][1][axis : axis + 1], (sum(stride for size, stride in along if size > 1),)
        else:
            shape, strides = ((*each[:axis], *each[axis + 1 :], each[axis]) for each in (shape, strides))
        arrays[name] = _operand(dtype, shape, strides, skew)
    return cuda.kernel(rows.launch(program, arrays, cuda.target(ordinal)), ordinal)


def run_rows(program: Pointwise, axis: int, tensors: Sequence[Any]) -> None:
    """`tensors` are the input, the output and the program's operands, which differ only along that axis."""
    addresses, ordinal = [tensor.data_ptr() for tensor in tensors], tensors[0].get_device()
    kinds = ((x.dtype, x.shape, x.stride(), address % 16) for x, address in zip(tensors, addresses, strict=True))
    kernel = _row_kernel(program, axis, ordinal, *kinds)
    kernel(dict(zip(("input", "output", *program.operands), addresses, strict=True)), _stream(ordinal))


def convolve(
    arrays: Arrays, spelt: tuple[Any, ...], norm: GroupNorm | None, is_frozen: bool = False
) -> tuple[Any, Any] | None:
    """Writes the output, and returns its `group_norm_affine` if there is a norm.

    `spelt` has the fields of `Options` but the last.
    """
    call, addresses = prepare(arrays, (*spelt, norm is not None))
    if is_frozen and call.choice.packing and not call.is_empty:
        arrays = arrays | {"weight": _frozen.packed(call, arrays["weight"])}
        call, addresses = prepare(arrays, (*spelt, norm is not None))
    _, *affine = run(call, addresses, arrays, norm)
    return (affine[0], affine[1]) if norm else None


def run(call: Call, addresses: Addresses, arrays: Arrays, norm: GroupNorm | None) -> list[Any]:
    """The output, which it allocates unless `arrays` has one; and with a norm, its scale and shift."""
    if norm and not call.is_empty and (parts := getattr(call.choice, "moment_parts", 0)):
        joiner = _joiner(call.device.ordinal, call.result.shape, parts, norm)
        _owner, moments = joiner.new_moments()
        return [call.run(addresses | {"moments": moments}, arrays), *joiner.join(moments, norm)]
    out = call.run(addresses, arrays)
    return [out, *group_norm_affine(out, norm)] if norm else [out]
