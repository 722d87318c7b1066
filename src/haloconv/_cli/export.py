"""`haloconv export`."""

import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from haloconv._arguments.options import MAX_AXIS, kernel_from_environment
from haloconv._bench.machine import cuda_backend
from haloconv._bench.report import printable
from haloconv._cli.console import progress, stdout, warn
from haloconv._cli.options import Cases, ModeOption, chosen_modes, chosen_names
from haloconv._core.errors import ArgumentError, BackendError
from haloconv._export import sources
from haloconv._export.requests import Epilogue

if TYPE_CHECKING:
    from haloconv._backends.cuda.common.target import Target
    from haloconv._export.bundle import Source


def _listed(values: Sequence[str] | None) -> list[str]:
    return [part.strip().lower() for value in values or () for part in value.split(",")]


def _epilogue(text: str) -> Epilogue:
    steps = [] if text == "none" else text.split("+")
    bias, residual = (bool(steps) and steps[0] == name and bool(steps.pop(0)) for name in ("bias", "residual"))
    if len(steps) > 1 or steps == [""]:
        raise ArgumentError(f"--epilogue {text!r} must be none, or some of bias+residual+ACTIVATION in that order")
    epilogue = Epilogue(bias, residual, "".join(steps))
    epilogue.activation_option("--epilogue")
    return epilogue


def _resolution(text: str) -> tuple[int, int]:
    match = re.fullmatch("([1-9][0-9]{0,9})x([1-9][0-9]{0,9})", text)
    if not match or max(map(int, match.groups())) > MAX_AXIS:
        raise ArgumentError(f"--sizes {text!r} must be WIDTHxHEIGHT, each from 1 to {MAX_AXIS}")
    return int(match[1]), int(match[2])


def _targets(cards: Sequence[str] | None) -> list["Target"]:
    from haloconv._backends.cuda.common.target import CARDS

    if cards:
        return [CARDS[name] for name in chosen_names("--card", cards, tuple(CARDS))]
    if not (cuda := cuda_backend()).device_count():
        raise BackendError(f"give --card, one of {', '.join(CARDS)}; or to plan for a GPU here: {cuda.why_no_device()}")
    return [cuda.target(0)]


def _compiled(wanted: Mapping["Target", Sequence["Source"]]) -> dict["Target", dict["Source", bytes]]:
    """On all cores, and through the cache that the Python path uses."""
    from cuda import bindings

    from haloconv._backends.cuda.runtime import compiler

    jobs = [(target, source) for target, listed in wanted.items() for source in listed]
    images: dict[Target, dict[Source, bytes]] = {target: {} for target in wanted}
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress("Compiling", len(jobs)) as advance:
        results = pool.map(lambda job: compiler.cubin(job[1][1], job[0].arch, bindings.__version__), jobs)
        for (target, source), image in zip(jobs, results, strict=True):
            images[target][source] = image
            advance()
    return images


def export(
    cases: Cases,
    output: Annotated[Path, typer.Option("--output", metavar="FOLDER", help="For the bundle and the C sources.")],
    card: Annotated[
        list[str] | None,
        typer.Option("--card", metavar="CARD,...", help="GPUs to plan for, such as h100. Default: the first one here."),
    ] = None,
    mode: ModeOption = None,
    epilogue: Annotated[
        list[str] | None,
        typer.Option("--epilogue", metavar="STEPS,...", help="Such as bias or bias+residual+silu. Default: none."),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option("--sizes", metavar="WIDTHxHEIGHT,...", help="Scale all images, so that the largest has these."),
    ] = None,
) -> None:
    """Write the cases' CUDA kernels and plans, and the C runtime that launches them. It needs no GPU."""
    from haloconv._backends.cuda.runtime import compiler  # here, as the other commands may need none of CUDA
    from haloconv._export import bundle, folder, recording

    epilogues, resolutions = [*map(_epilogue, _listed(epilogue or ["none"]))], [*map(_resolution, _listed(sizes))]
    requests = sources.load(cases, chosen_modes(mode), epilogues, warn)
    requests = sources.resized(requests, resolutions) if resolutions else requests
    distinct = {each.key: each for request in requests for each in (request, request.in_plainest_orders())}
    targets, kernel = _targets(card), kernel_from_environment()
    folder.require_room(output)
    compiler.version()  # if NVRTC is missing, this says so before the planning

    recordings: dict[Target, list[recording.Recording]] = {target: [] for target in targets}
    with progress("Planning", len(targets) * len(distinct)) as advance:
        for target, plans in recordings.items():
            for request in distinct.values():
                plans += recording.record(request, target, kernel)
                advance()
    images = _compiled({target: bundle.sources_of(plans) for target, plans in recordings.items()})
    data = bundle.encode(recordings, images)
    folder.write(output, data)
    for target in targets:
        stdout.print(f"{target}: problems {len({each.key for each in requests})}, kernels {len(images[target])}")
    stdout.print(printable(f"Wrote {output / folder.BUNDLE} ({len(data) / 2**20:.1f} MiB) and the C sources beside it"))
