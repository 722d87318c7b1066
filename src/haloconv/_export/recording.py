"""Runs a choice's own program on made-up addresses, with kernels that only note what they are given."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from haloconv import _backends
from haloconv._backends import Addresses, Backend, Choice
from haloconv._backends.cuda.common.launch import Launch
from haloconv._backends.cuda.common.program import CudaProgram, Ready
from haloconv._backends.cuda.common.spec import CudaChoice
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.halo.spec import HaloChoice
from haloconv._core.problem import ITEM_BYTES
from haloconv._export.requests import Request
from haloconv._planning import planner

ARRAYS = ("input", "weight", "bias", "residual", "output", "workspace", "packed")  # as c/bundle.h numbers them
_SPACING = 2**64  # of the made-up addresses: further than any offset reaches, so that each tells its array


class Place(NamedTuple):
    array: str
    offset: int  # bytes


class Step(NamedTuple):
    launch: Launch
    places: tuple[Place | None, ...]  # of the launch's pointers; None for a null one


@dataclass(frozen=True)
class Recording:
    key: bytes
    least_sms: int  # that hold all its blocks at once, if they wait for each other; else 0
    array_bytes: tuple[int, ...]  # of the input, the filter, the bias and the output
    packed_bytes: int
    workspace_offset: int  # past a filter that is packed for one call
    workspace_bytes: int
    pack: tuple[Step, ...]
    run: tuple[Step, ...]


def _in_whole_tiles(choice: CudaChoice[Any]) -> CudaChoice[Any]:
    """The same kernel and packing without stream-K, so that no block waits for another."""
    return choice.spec.choices(choice.given)[0] if isinstance(choice, HaloChoice) else choice


def _record(
    request: Request, choice: Choice, least_sms: int, adapt: Callable[[CudaChoice[Any]], CudaChoice[Any]]
) -> Recording:
    starts = {name: (1 + i) * _SPACING for i, name in enumerate(ARRAYS)}
    starts["weight"] += request.filter_misalignment
    steps: list[Step] = []

    def place(address: int) -> Place:
        array = ARRAYS[round(address / _SPACING) - 1]
        return Place(array, address - starts[array])

    def ready(launch: Launch) -> Ready:
        def note(named: Addresses, stream: int) -> None:
            steps.append(Step(launch, tuple(place(named[name]) if name in named else None for name in launch.pointers)))

        return note

    def noted(method: Callable[..., None], *arguments: Any) -> tuple[Step, ...]:
        steps.clear()
        method(*arguments, 0)
        return tuple(steps)

    recorder = SimpleNamespace(build=lambda part, ordinal: CudaProgram(adapt(part), ready))
    program, storage = planner.build(cast(Backend, recorder), choice, 0), request.storage
    addresses = {name: starts[name] for name in (*storage, "workspace")}
    if choice.packing is not None:  # the C runtime launches the packer itself, unless the run needs none
        pack = noted(program.pack, starts["weight"], starts["packed"])
        run = tuple(step for step in noted(program.pack_and_run, addresses, starts["packed"]) if step not in pack)
    else:
        pack, run = (), noted(program.run, addresses)
    sizes = {name: math.prod(array.shape) * ITEM_BYTES[array.dtype] for name, array in storage.items()}
    return Recording(
        request.key,
        least_sms,
        tuple(sizes.get(name, 0) for name in ("input", "weight", "bias", "output")),
        choice.packed_bytes,
        _backends.workspace_offset(choice),
        choice.workspace_bytes,
        pack,
        run,
    )


def record(request: Request, target: Target, kernel: str | None) -> list[Recording]:
    """The planner's choice; and after it, if that has stream-K, the one for a GPU with fewer SMs."""
    choice = planner.choose(_backends.load("cuda"), request.problem(), target, kernel)
    planned = _record(request, choice, target.sms, lambda part: part)
    anywhere = _record(request, choice, 0, _in_whole_tiles)
    return [anywhere] if planned.run == anywhere.run else [planned, anywhere]
