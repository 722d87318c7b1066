"""Measures a call's most promising candidates on the caller's arrays, and stores the fastest."""

import functools
from collections import Counter
from dataclasses import dataclass

from haloconv._backends import Addresses, Choice, Program, workspace_offset
from haloconv._core import forks
from haloconv._core.problem import MAX_ALIGNMENT, round_up
from haloconv._planning import planner, tuning_file
from haloconv._runtime.call import Call

_MOST_OF_A_FAMILY = 8  # the model errs most between families, so several get their turn
_SLACK = 2  # it is not wrong by more than this factor
_NOISE = 1.02  # the model's own choice stands unless another is faster by more


@dataclass(frozen=True)
class Outcome:
    winner: Choice
    seconds: float
    untuned_seconds: float
    candidates: int


def _promising(ranked: list[Choice]) -> list[Choice]:
    seen: Counter[str] = Counter()
    turns = []
    for choice in ranked:
        seen[choice.kernel] += 1
        if seen[choice.kernel] <= _MOST_OF_A_FAMILY and choice.seconds <= _SLACK * ranked[0].seconds:
            turns.append((seen[choice.kernel] > 2, choice))
    return [choice for _, choice in sorted(turns, key=lambda turn: turn[0])][: planner.MOST_TUNED]


def measure(call: Call, addresses: Addresses, choices: list[Choice]) -> list[float]:
    """Each choice's seconds. Results go to memory of its own, so none of the caller's arrays is written."""
    from concurrent.futures import ThreadPoolExecutor  # here, to keep `import haloconv` quick

    problem, ordinal = call.problem, call.device.ordinal
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda choice: planner.build(call.backend, choice, ordinal), choices))

    first, last = problem.output.extent
    _result, output = call.bytes_allocator(last - first + 2 * MAX_ALIGNMENT)()
    output = round_up(output - first, MAX_ALIGNMENT) + problem.output.alignment % MAX_ALIGNMENT
    packed_bytes = max(workspace_offset(choice) for choice in choices)
    _scratch, packed = call.bytes_allocator(packed_bytes + max(choice.workspace_bytes for choice in choices) + 1)()
    own = addresses | {"output": output, "workspace": packed + packed_bytes}

    def run(choice: Choice, program: Program, stream: int) -> None:
        if choice.packing:
            program.pack_and_run(dict(own), packed, stream)
        else:
            program.run(own, stream)

    runs = [functools.partial(run, *pair) for pair in zip(choices, programs, strict=True)]
    return call.backend.measure(runs, choices[0].seconds, ordinal, call.stream())


@forks.held_off()
def tune(call: Call, addresses: Addresses) -> Outcome:
    # A file that could not be extended fails now, not after the work.
    tuning_file.read(tuning_file.path_for(call.target))
    arguments = call.backend, call.problem, call.target, call.options.kernel
    untuned = planner.choose(*arguments, tuned=False)
    others = (c for c in planner.ranked(*arguments) if (c.kernel, c.settings) != (untuned.kernel, untuned.settings))
    choices = _promising([untuned, *others])
    seconds = measure(call, addresses, choices)
    best = min(range(len(choices)), key=lambda i: seconds[i] * (_NOISE if i else 1))
    tuning_file.record(call.problem, call.target, choices[best], seconds[best], call.options.kernel)
    return Outcome(choices[best], seconds[best], seconds[0], len(choices))
