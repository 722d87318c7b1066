"""Gradients on PyTorch tensors. Only the modules within import PyTorch."""

from typing import Any

from haloconv._call import Arrays, Call, PackedFilter
from haloconv._errors import ArgumentError


def run(call: Call, addresses: list[int], arrays: Arrays) -> Any:
    """As `call.run`, and tells autograd if an array requires a gradient."""
    if not call.library.needs_gradient(arrays):
        return call.run(addresses, arrays)
    if arrays[4] is not None:
        raise ArgumentError("out= has no gradient, but an argument requires one; omit it, or use torch.no_grad()")
    if isinstance(arrays[1], PackedFilter):
        raise ArgumentError("weight is packed, but an argument requires a gradient; pass the filter itself")
    from haloconv._autograd.calls import Differentiable

    return Differentiable.apply(call, addresses, *arrays)
