"""Chooses what a run covers, and takes one layer from its arrays to its result."""

import functools
import time
from collections.abc import Collection, Iterator, Sequence

import haloconv
from haloconv._bench import case_files, peers
from haloconv._bench.cases import Case, Mode
from haloconv._bench.machine import Machine, other_programs_seconds
from haloconv._bench.results import Entry, Result, Role
from haloconv._bench.roofline import Roofline
from haloconv._bench.timing import time_interleaved
from haloconv._bench.verify import check_all
from haloconv._bench.workload import Workload
from haloconv._errors import ArgumentError
from haloconv._problem import ceil_div

Job = tuple[Case, Mode]

OURS, PLAIN = "haloconv", "plain"
_PLAIN_MOST_FLOPS = {"cuda": 2e12, "cpu": 1e9}  # about half a second for one call
# With these limits two cores finish within a minute. The patch matrix's size bounds the time of im2col and the check.
_SAMPLE_LAYERS, _SAMPLE_MOST_FLOPS, _SAMPLE_MOST_PATCH_ELEMENTS = 3, 8e9, 2**25
_BUSY_SHARE, _BUSY_LEAST_SECONDS = 0.25, 0.05  # of one core; the system counts in steps of 10 ms


def contenders(machine: Machine) -> tuple[str, ...]:
    """All that can run beside us."""
    return (*peers.families(machine), PLAIN)


def default_cases(machine: Machine) -> list[Case]:
    """About a minute's work: two whole suites on a card, and some of every suite's lighter layers on a CPU."""
    if machine.is_cuda:
        return case_files.suite("vae") + case_files.suite("ggml")
    cases = []
    for name in case_files.SUITES:
        light = [
            case
            for case in case_files.suite(name)
            if case.flops <= _SAMPLE_MOST_FLOPS and case.patch_elements <= _SAMPLE_MOST_PATCH_ELEMENTS
        ]
        cases += light[:: max(1, ceil_div(len(light), _SAMPLE_LAYERS))]
    return cases


def list_jobs(cases: Sequence[Case], modes: Sequence[Mode], default: Mode) -> list[Job]:
    """Every case in every mode, or else in its own, grouped by suite and then by mode."""
    groups: dict[str, dict[Mode, list[Job]]] = {}
    for case in cases:
        for mode in modes or [case.mode or default]:
            groups.setdefault(case.suite, {}).setdefault(mode, []).append((case, mode))
    return [job for by_mode in groups.values() for group in by_mode.values() for job in group]


def require_room(jobs: Sequence[Job], machine: Machine) -> None:
    """Refuses, before anything runs, a job whose arrays cannot be made."""
    available_bytes = machine.available_bytes()
    for case, mode in jobs:
        machine.dtype(mode.weight_dtype)
        if (needed_bytes := case.problem(mode).least_bytes) > available_bytes:
            raise ArgumentError(
                f"{case.label} in {case.suite} needs {needed_bytes / 2**30:.1f} GiB in {mode.name}, "
                f"but {machine.device} has {available_bytes / 2**30:.1f} GiB free"
            )


def _runs_plain(case: Case, machine: Machine, against: Collection[str]) -> bool:
    return PLAIN in against and case.flops <= _PLAIN_MOST_FLOPS[machine.device.kind]


def plans(jobs: Sequence[Job], machine: Machine, against: Collection[str] = ()) -> Iterator[haloconv.Plan]:
    """Every plan that the jobs will use, to compile ahead."""
    for case, mode in jobs:
        workload = Workload.uninitialised(case, mode, machine)
        yield workload.plan()
        if _runs_plain(case, machine, against):
            yield workload.plan(PLAIN)


def measure(case: Case, mode: Mode, machine: Machine, against: Collection[str], roofline: Roofline) -> Result:
    workload = Workload.random(case, mode, machine)
    peer_calls, notes = peers.peers(workload, against)
    calls, our_plans = {OURS: workload.conv2d(), **peer_calls}, {OURS: workload.plan()}
    if _runs_plain(case, machine, against):
        our_plans[PLAIN] = workload.plan(PLAIN)
        calls[PLAIN] = functools.partial(our_plans[PLAIN], *workload.ours)
    elif PLAIN in against:
        notes.append(f"plain was left out: {case.flops / 1e9:.1f} GFLOP would take it too long")

    started_at, others_before = time.perf_counter(), other_programs_seconds()
    with peers.settings(mode, machine):
        timings = time_interleaved(calls, machine, ours=our_plans)
    disturbed_seconds = max(_BUSY_SHARE * (time.perf_counter() - started_at), _BUSY_LEAST_SECONDS)
    if machine.processor.kind == "cpu" and other_programs_seconds() - others_before > disturbed_seconds:
        notes.append("unreliable: other programs were running, which slows OpenMP peers most")
    faults = check_all(workload, {name: timing.output for name, timing in timings.items()}, peer_calls)

    entries = []
    for name, timing in timings.items():
        role: Role = "peer" if name in peer_calls else "ours" if name == OURS else "baseline"
        planned = (
            name in our_plans and machine.processor.kind != "cuda"
        )  # elsewhere no allocator sees all of our scratch
        extra_bytes = our_plans[name].scratch_bytes if planned else timing.extra_bytes
        entries.append(Entry(name, role, timing.seconds, timing.calls, timing.host_seconds, extra_bytes, faults[name]))
    kernel = our_plans[OURS]._call.choice.kernel
    return Result(case, mode, kernel, roofline.floor_seconds(case, mode, machine), tuple(entries), tuple(notes))
