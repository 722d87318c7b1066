"""The public arguments that are fused into a convolution, and the pointwise programs that they stand for.

The compile back end gives a whole program in the place of an activation.
"""

import functools
import inspect
import math
import numbers
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from haloconv._core.activations import ACTIVATIONS
from haloconv._core.errors import ArgumentError
from haloconv._core.pointwise import Pointwise, Value, multiply_add, number, operand, trace

Activation = tuple[Any, ...]  # a name and its numbers, or nothing
_PARAMETERS = {name: [*inspect.signature(function).parameters][1:] for name, function in ACTIVATIONS.items()}


@dataclass(frozen=True, eq=False, slots=True)
class Prologue:
    """`upsample(activation(input * scale + shift))`, applied on load and before padding, so padding stays zero.

    Attributes:
        scale: A float32 array of shape `[C]` or `[N, C]`, of the input's library and on its device.
        shift: The same.
        activation: As for `conv2d`.
        upsample: 1, or 2 to repeat each pixel; or one of those for each spatial axis. No upsampled array is made.
    """

    scale: Any = None
    shift: Any = None
    activation: str | tuple[str, float] | None = None
    upsample: int | tuple[int, ...] = 1


def activation_of(value: Any, argument: str = "activation") -> Activation:
    match (value,) if isinstance(value, str) else value:
        case None:
            return ()
        case (str() as name, *given) if name in ACTIVATIONS and len(given) == len(_PARAMETERS[name]):
            if all(isinstance(each, numbers.Real) and math.isfinite(each) for each in given):
                return name, *map(float, given)
    forms = [f"({name!r}, {', '.join(more)})" if more else repr(name) for name, more in _PARAMETERS.items()]
    raise ArgumentError(f"{argument}={value!r} is not None or one of {', '.join(forms)}")


@functools.lru_cache(maxsize=256)
def _program(factor: str | None, terms: tuple[str, ...], activation: Activation) -> Pointwise | None:
    def function(x: Value) -> Value:
        addends = [*map(operand, terms)]
        if factor:
            x = multiply_add(x, operand(factor), addends.pop(0)) if addends else x * operand(factor)
        x = sum(addends, x)
        return ACTIVATIONS[activation[0]](x, *map(number, activation[1:])) if activation else x

    return trace(function) if factor or terms or activation else None


def prologue(given: Container[str], activation: Any) -> Pointwise | None:
    """activation(x * scale + shift), with those of the arrays that are given."""
    if isinstance(activation, Pointwise):
        return activation
    terms = ("shift",) * ("shift" in given)
    return _program("scale" if "scale" in given else None, terms, activation_of(activation, "prologue.activation"))


def epilogue(given: Container[str], activation: Any) -> Pointwise | None:
    """activation(x + bias + residual)."""
    if isinstance(activation, Pointwise):
        return activation
    terms = tuple(name for name in ("bias", "residual") if name in given)
    return _program(None, terms, activation_of(activation))
