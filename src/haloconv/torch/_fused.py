"""A convolution with all that a graph can fuse into it, and GroupNorm as a scale and shift for the next one."""

from typing import Any, NamedTuple

import torch

from haloconv._functional import prepare


class GroupNorm(NamedTuple):
    groups: int
    weight: Any  # [C] or None, of any floating dtype, as is bias
    bias: Any
    eps: float


def group_norm_affine(input: Any, norm: GroupNorm) -> tuple[Any, Any]:
    """The float32 [N, C] scale and shift that normalise an [N, C, H, W] input."""
    batch, channels = input.shape[:2]
    variance, mean = torch.var_mean(input.float().reshape(batch, norm.groups, -1), dim=2, correction=0)
    scale = (variance + norm.eps).rsqrt().repeat_interleave(channels // norm.groups, 1)
    scale = scale if norm.weight is None else scale * norm.weight.float()
    shift = -mean.repeat_interleave(channels // norm.groups, 1) * scale
    return scale, shift if norm.bias is None else shift + norm.bias.float()


def convolve(arrays: tuple[Any, ...], spelt: tuple[Any, ...], norm: GroupNorm | None) -> tuple[Any, Any] | None:
    """Writes `out`, and returns its `group_norm_affine` if there is a norm.

    `arrays` has all of `_call.ARRAY_NAMES`, and `spelt` the fields of `Options` up to `upsample`.
    """
    call, addresses = prepare(arrays, spelt, spelt[8])
    call.run(addresses, arrays)
    return norm and group_norm_affine(arrays[4], norm)
