"""`haloconv explain`."""

from typing import Annotated

import typer

from haloconv import _backends
from haloconv._api.plan import explain_choice
from haloconv._arguments.options import kernel_from_environment
from haloconv._bench import case_files
from haloconv._bench.jobs import default_mode, job_title, list_jobs
from haloconv._bench.machine import find_device
from haloconv._cli.console import stdout, warn
from haloconv._cli.options import Cases, DeviceOption, ModeOption, chosen_modes
from haloconv._core.errors import ArgumentError, one_of
from haloconv._planning import planner


def explain(
    cases: Cases,
    mode: ModeOption = None,
    device: DeviceOption = None,
    card: Annotated[
        str | None,
        typer.Option("--card", metavar="CARD", help="Plan for a GPU that need not be present, such as h100."),
    ] = None,
) -> None:
    """Print the plan for each case, without running it."""
    modes, loaded = chosen_modes(mode), case_files.load(cases, warn)
    if card is None:
        kind, ordinal = find_device(device)
        target = _backends.load(kind).target(ordinal)
    elif device is None:
        from haloconv._backends.cuda.common.target import CARDS

        kind, target = "cuda", CARDS[one_of("--card", card.lower(), tuple(CARDS))]
    else:
        raise ArgumentError(f"--card {card} and --device {device} both say what to plan for; give one of them")
    kernel = kernel_from_environment()
    for index, (case, job_mode) in enumerate(list_jobs(loaded, modes, default_mode(kind), kind, warn)):
        choice = planner.choose(_backends.load(kind), case.problem(job_mode), target, kernel)
        scratch_bytes = _backends.workspace_offset(choice) + choice.workspace_bytes
        stdout.print("\n" * (index > 0) + job_title(case, job_mode), style="bold")
        in_fp8 = case.problem(job_mode) if job_mode.precision == "fp8" else None
        stdout.print(explain_choice(kind, target, choice, scratch_bytes, in_fp8))
