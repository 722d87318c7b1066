"""Chooses how to run a problem, by the back end's cost model or a stored measurement. Nothing here touches a device."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from haloconv import _winners
from haloconv._backends import Backend, Choice
from haloconv._errors import ArgumentError
from haloconv._options import one_of
from haloconv._problem import MAX_ALIGNMENT, Operand, Problem
from haloconv._strides import channels_last_order, dense_strides


def _one_sample(problem: Problem, aligned: bool) -> Problem:
    """The problem without all that can change with the batch, or from one call of a plan to the next."""
    problem = problem.with_batch(1)
    input, shape = problem.input, problem.output.shape
    order = channels_last_order(len(shape)) if input.strides[1] == 1 else range(len(shape))
    strides = tuple(stride * (size > 1) for stride, size in zip(dense_strides(shape, order), shape, strict=True))
    alignment = MAX_ALIGNMENT if aligned else input.item_bytes
    return Problem(
        problem.axes,
        replace(input, strides=(0, *input.strides[1:]), alignment=alignment),
        replace(problem.weight, alignment=MAX_ALIGNMENT if aligned else problem.weight.item_bytes),
        Operand(input.dtype, shape, strides, alignment),
        groups=problem.groups,
        precision=problem.precision,
        batch_invariant=True,
    )


def _family_for_any_batch(backend: Backend, problem: Problem, target: Any, families: list[str]) -> str:
    """Each family keeps its own order of summation fixed, but two families differ."""
    best_case, worst_case = _one_sample(problem, aligned=True), _one_sample(problem, aligned=False)
    able = [name for name in families if not any(backend.why_not(name, p, target) for p in (best_case, worst_case))]
    return min(able, key=lambda name: min(choice.seconds for choice in backend.candidates(name, best_case, target)))


def ranked(backend: Backend, problem: Problem, target: Any, kernel: str | None = None) -> list[Choice]:
    """Every candidate, the cheapest first. `kernel` keeps to one family."""
    if kernel is None:
        families = [name for name in backend.KERNELS if name != "plain" and not backend.why_not(name, problem, target)]
        if problem.batch_invariant:
            families = [_family_for_any_batch(backend, problem, target, families)]
    elif reason := backend.why_not(one_of("kernel", kernel, backend.KERNELS), problem, target):
        raise ArgumentError(f"kernel={kernel!r} cannot run this problem: {reason}")
    else:
        families = [kernel]
    choices = [choice for name in families for choice in backend.candidates(name, problem, target)]
    return sorted(choices, key=lambda choice: choice.seconds)


def choose(
    backend: Backend, problem: Problem, target: Any, kernel: str | None = None, packing: Hashable | None = None
) -> Choice:
    """The tuned choice, or else the cheapest. `packing` is the format of a filter that the caller has packed."""
    choices = [c for c in ranked(backend, problem, target, kernel) if packing is None or c.packing == packing]
    if not choices:
        raise ArgumentError(
            f"weight was packed as {packing}, which no kernel for this call reads; pack it with its plan"
        )
    return _winners.find(problem, target, choices) or choices[0]
