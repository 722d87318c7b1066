"""Chooses how to run a problem, by the back end's cost model. Nothing here touches a device."""

from collections.abc import Hashable
from typing import Any

from haloconv._backends import Backend, Choice
from haloconv._errors import ArgumentError
from haloconv._options import one_of
from haloconv._problem import Problem


def ranked(backend: Backend, problem: Problem, target: Any, kernel: str | None = None) -> list[Choice]:
    """Every candidate, the cheapest first. `kernel` keeps to one family."""
    if kernel is None:
        families = [name for name in backend.KERNELS if name != "plain" and not backend.why_not(name, problem, target)]
    elif reason := backend.why_not(one_of("kernel", kernel, backend.KERNELS), problem, target):
        raise ArgumentError(f"kernel={kernel!r} cannot run this problem: {reason}")
    else:
        families = [kernel]
    choices = [choice for name in families for choice in backend.candidates(name, problem, target)]
    return sorted(choices, key=lambda choice: choice.seconds)


def choose(
    backend: Backend, problem: Problem, target: Any, kernel: str | None = None, packing: Hashable | None = None
) -> Choice:
    """`packing` is the format of a filter that the caller has packed already."""
    for choice in ranked(backend, problem, target, kernel):
        if packing is None or choice.packing == packing:
            return choice
    raise ArgumentError(f"weight was packed as {packing}, which no kernel for this call reads; pack it with its plan")
