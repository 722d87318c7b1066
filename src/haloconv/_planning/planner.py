"""Chooses how to run a problem, by the back end's cost model or a stored measurement. Choosing touches no device."""

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from haloconv._backends import Backend, Choice, Program, Search, WithoutSpecs
from haloconv._core.errors import ArgumentError, one_of
from haloconv._core.layers import Layer, layer_of
from haloconv._core.problem import MAX_ALIGNMENT, Operand, Problem, Transposed
from haloconv._core.strides import dense_strides
from haloconv._planning import transposed_choice, transposed_split, tuning_file
from haloconv._planning.idle_taps import Trimmed, without_idle_taps
from haloconv._planning.shortlist import shortlist
from haloconv._planning.transposed_choice import Phased, PhasedProgram, Way

MOST_TUNED = 16  # candidates that the tuner measures
_LEAST_PART_SECONDS = 2e-6  # which even a part with little work takes
_NO_TILE = "none of its tiles fits the device's shared memory and registers"
_seconds = operator.attrgetter("seconds")


def _bare(problem: Problem) -> Layer:
    """The layer without all that can change from one call of a plan to the next."""
    layer = layer_of(problem)
    input, shape = layer.input, layer.output.shape
    output = Operand(
        input.dtype, shape, (0, input.strides[1], *[0] * (len(shape) - 3), shape[1] if input.strides[1] else 1)
    )
    weight = replace(layer.weight, alignment=MAX_ALIGNMENT)
    if layer.digits:  # their order follows the output's layout
        weight = Operand(weight.dtype, weight.shape, dense_strides(weight.shape, range(len(weight.shape))))
    bare = Problem(layer.axes, input, weight, output, layer.groups, layer.precision, batch_invariant=True)
    return Layer(replace(bare, allows_fp8=layer.allows_fp8))


def families_of(backend: Backend, given: Problem, problem: Problem, target: Any, kernel: str | None) -> tuple[str, ...]:
    if kernel is not None:
        if reason := backend.why_not(one_of("kernel", kernel, backend.KERNELS), problem, target):
            raise ArgumentError(f"kernel={kernel!r} cannot run this problem: {reason}")
        return (kernel,)
    families = tuple(name for name in backend.KERNELS if name != "plain" and not backend.why_not(name, problem, target))
    if not (problem.batch_invariant and len(families) > 1):
        return families
    # Each family keeps its own order of summation fixed, but two families differ. So a layer keeps to one.
    single = backend.restated(given.with_batch(1), target)
    if not backend.MOST_SPECS:
        return (cast(WithoutSpecs, backend).usual_family(single, target),)
    bare = _bare(single)
    return (min(families, key=lambda name: shortlist(backend, bare, target, (name,))[1]),)


def _searched(backend: Backend, problem: Problem, target: Any, families: Iterable[str], search: Search) -> list[Choice]:
    choices = (choice for name in families for choice in backend.candidates(name, problem, target, search))
    return sorted(choices, key=_seconds)


def _why_not_parts(backend: Backend, kernel: str, parts: Iterable[Problem], target: Any) -> str | None:
    for part in (backend.restated(part, target) for part in dict.fromkeys(parts) if part.multiplies):
        if reason := backend.why_not(kernel, part, target):
            return reason
        if not any(backend.candidates(kernel, part, target, Search(wide=False))):
            return _NO_TILE
    return None


def _has_a_list(backend: Backend, part: Problem, target: Any) -> bool:
    """Whether some specs run it at every size."""
    problem = backend.restated(part, target)
    families = families_of(backend, part, problem, target, None)
    return math.isfinite(shortlist(backend, layer_of(problem), target, families)[1])


def _ways(backend: Backend, problem: Transposed, target: Any, kernel: str | None, every: bool) -> list[Way]:
    """Those that the family can run; or if none, all."""
    ways = transposed_choice.ways(backend, problem, target, every or kernel is not None)
    ragged = [part.problem for part in ways[0][0] if part.problem.is_ragged]
    usual = ways[bool(ragged) :]  # which some family is sure to run
    if kernel and kernel in backend.KERNELS:
        suit = [way for way in ways if not _why_not_parts(backend, kernel, (part for part, _ in way[0]), target)]
        ways = suit or usual
    elif not all(_has_a_list(backend, part, target) for part in ragged):
        ways = usual
    if problem.batch_invariant:  # two ways may differ in their family, so the estimates must have no say
        return ways[-1:] if problem.in_channels == problem.out_channels == 1 < problem.groups else ways[:1]
    return ways


def why_not(backend: Backend, kernel: str, problem: Problem, target: Any) -> str | None:
    if not isinstance(problem, Transposed):
        return _why_not_parts(backend, kernel, [problem], target)
    parts, _ = _ways(backend, problem, target, kernel, True)[0]
    return _why_not_parts(backend, kernel, (part.problem for part in parts), target)


def _trimmed(backend: Backend, problem: Problem, target: Any, kernel: str | None) -> transposed_split.Part | None:
    part = without_idle_taps(problem)
    if part and kernel and (kernel not in backend.KERNELS or why_not(backend, kernel, part.problem, target)):
        return None
    return part


def ranked(backend: Backend, problem: Problem, target: Any, kernel: str | None = None) -> list[Choice]:
    """Every candidate of a wide search, the cheapest first. `kernel` keeps to one family."""
    if isinstance(problem, Transposed):
        # Candidate i takes each part's i-th best.
        rank = functools.cache(lambda part: _ranked_whole(backend, part, target, kernel if part.multiplies else None))
        choices: list[Choice] = []
        for parts, regrouping in _ways(backend, problem, target, kernel, True):
            for i in range(min(max(len(rank(part.problem)) for part in parts), MOST_TUNED)):
                choices.append(Phased(problem, tuple((p, rank(p.problem)[: i + 1][-1]) for p in parts), regrouping))
        return sorted(choices, key=_seconds)
    if part := _trimmed(backend, problem, target, kernel):
        return [Trimmed(problem, ((part, choice),)) for choice in _ranked_whole(backend, part.problem, target, kernel)]
    return _ranked_whole(backend, problem, target, kernel)


def _ranked_whole(backend: Backend, problem: Problem, target: Any, kernel: str | None) -> list[Choice]:
    restated = backend.restated(problem, target)
    families = families_of(backend, problem, restated, target, kernel)
    if not (choices := _searched(backend, restated, target, families, Search())):
        raise ArgumentError(f"kernel={kernel!r} cannot run this problem: {_NO_TILE}")
    return choices


def _likeness(settings: Mapping[str, Any], stored: Mapping[str, Any]) -> tuple[int, int]:
    """Another release's settings may fit no candidate exactly. Those that it did not know of were off."""
    same = sum(stored.get(name) == value for name, value in settings.items())
    return same, -sum(bool(value) for name, value in settings.items() if name not in stored)


def _best(
    backend: Backend,
    given: Problem,
    target: Any,
    kernel: str | None,
    packing: Hashable | None,
    winner: Mapping[str, Any],
) -> Choice | None:
    """Of a problem that is not transposed. `winner` has a stored kernel and settings, or nothing."""

    def suitable(choices: Iterable[Choice | None]) -> list[Choice]:
        return [choice for choice in choices if choice and (packing is None or choice.packing == packing)]

    problem = backend.restated(given, target)
    families = families_of(backend, given, problem, target, kernel)
    if backend.MOST_SPECS:
        specs, _ = shortlist(backend, layer_of(problem), target, families)
        choices = suitable(spec.bind(problem) for spec in specs)
    else:
        family = families[0] if len(families) == 1 else cast(WithoutSpecs, backend).usual_family(problem, target)
        choices = suitable(backend.candidates(family, problem, target, Search(False)))
    if winner.get("kernel") in families:
        found = suitable(_searched(backend, problem, target, [winner["kernel"]], Search(like=winner["settings"])))
        found = [choice for choice in choices if choice.kernel == winner["kernel"]] + found
        if found:
            return max(found, key=lambda choice: _likeness(choice.settings, winner["settings"]))
    # A filter that was packed for other arrays, or a named family, may suit none of the list.
    return min(choices or suitable(_ranked_whole(backend, given, target, kernel)), key=_seconds, default=None)


def _best_phased(
    backend: Backend,
    problem: Transposed,
    target: Any,
    kernel: str | None,
    packing: Hashable | None,
    winner: Mapping[str, Any],
) -> Choice | None:
    stored = winner.get("settings", {})
    best = functools.cache(lambda part: _best(backend, part, target, kernel if part.multiplies else None, None, {}))

    def is_stored(parts: list[transposed_split.Part]) -> bool:
        return len(parts) == sum(isinstance(each, dict) for each in stored.values())

    def choice_for(parts: list[transposed_split.Part], i: int) -> Any:
        own, part = stored.get(f"phase{i}"), parts[i].problem
        if not (isinstance(own, dict) and is_stored(parts)):
            return best(part)
        tuned = {"kernel": own.get("kernel"), "settings": own}
        return _best(backend, part, target, kernel if part.multiplies else None, None, tuned)

    def rank(way: Way) -> tuple[bool, float]:
        """The largest part stands for all, so that only the best way's others are planned."""
        parts, regrouping = way
        work = [part.problem.flops * part.problem.multiplies + 1 for part in parts]
        largest = choice_for(parts, work.index(max(work))).seconds
        fixed = max(largest / 2, min(largest, _LEAST_PART_SECONDS))
        seconds = fixed * len(parts) + (largest - fixed) * sum(work) / max(work)
        was_fastest = is_stored(parts) and stored.get("regrouped", False) == bool(regrouping)
        return not was_fastest, seconds + (regrouping.seconds if regrouping else 0)

    ways = _ways(backend, problem, target, kernel, bool(stored) or packing is not None)
    if not (ways := [way for way in ways if packing is None or Phased(problem, (), way[1]).packing == packing]):
        return None
    parts, regrouping = min(ways, key=rank) if len(ways) > 1 else ways[0]
    return Phased(problem, tuple((part, choice_for(parts, i)) for i, part in enumerate(parts)), regrouping)


def choose(
    backend: Backend,
    problem: Problem,
    target: Any,
    kernel: str | None = None,
    packing: Hashable | None = None,
    tuned: bool = True,
) -> Choice:
    """The tuned choice, or else the cheapest of the layer's few. `packing` is that of the caller's packed filter."""
    arguments = target, kernel, packing, tuning_file.winner(problem, target, kernel) if tuned else {}
    if isinstance(problem, Transposed):
        choice = _best_phased(backend, problem, *arguments)
    elif packing is None and (part := _trimmed(backend, problem, target, kernel)):
        choice = _best(backend, part.problem, *arguments)
        choice = choice and Trimmed(problem, ((part, choice),))
    else:
        choice = _best(backend, problem, *arguments)
    if choice is None:
        raise ArgumentError(
            f"weight was packed as {packing}, which no kernel for this call reads; pack it with its plan"
        )
    return choice


def rounds_to_fp8(choice: Choice) -> bool:
    return bool(getattr((choice.longest if isinstance(choice, Phased) else choice).packing, "is_fp8", False))


def why_no_fp8(backend_name: str, problem: Problem, target: Any, choice: Choice) -> str | None:
    """Where it was asked for."""
    if rounds_to_fp8(choice):
        return None
    if backend_name != "cuda":
        return f"the {backend_name} back end has none"
    from haloconv._backends.cuda.common import operands  # here, to keep `import haloconv` quick

    if not problem.allows_fp8:
        return "transposed convolutions and gradients have none"
    return operands.why_no_fp8(problem, target) or f"the {choice.kernel} kernel, which suits this problem, has none"


def build(backend: Backend, choice: Choice, ordinal: int) -> Program:
    """The one function here that touches a device."""
    if isinstance(choice, Phased):
        regrouping = backend.build(choice.regrouping, ordinal) if choice.regrouping else None
        return PhasedProgram(choice, [backend.build(part, ordinal) for _, part in choice.parts], regrouping)
    return backend.build(choice, ordinal)
