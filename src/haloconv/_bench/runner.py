"""Takes one layer from its arrays to its result."""

import time
from collections.abc import Collection, Iterator, Sequence

import haloconv
from haloconv import _backends
from haloconv._bench import peers
from haloconv._bench.cases import Case, Mode
from haloconv._bench.jobs import Job
from haloconv._bench.machine import Machine, other_programs_seconds
from haloconv._bench.results import Entry, Result, Role
from haloconv._bench.roofline import Roofline
from haloconv._bench.timing import time_layers
from haloconv._bench.verify import OURS, check_all
from haloconv._bench.workload import Workload
from haloconv._planning import planner

PLAIN = "plain"
_PLAIN_MOST_FLOPS = {"cuda": 2e12, "cpu": 1e9}  # about half a second for one call
_BUSY_SHARE, _BUSY_LEAST_SECONDS = 0.25, 0.05  # of one core; the system counts in steps of 10 ms


def contenders(machine: Machine) -> tuple[str, ...]:
    """All that can run beside us."""
    return (*peers.families(machine), PLAIN)


def _why_not_plain(case: Case, mode: Mode, machine: Machine) -> str | None:
    if case.flops > _PLAIN_MOST_FLOPS[machine.device.kind]:
        return f"{case.flops / 1e9:.1f} GFLOP would take it too long"
    backend = _backends.load(machine.processor.kind)
    return planner.why_not(backend, PLAIN, case.problem(mode), backend.target(machine.processor.ordinal))


def plans(jobs: Sequence[Job], machine: Machine, against: Collection[str] = ()) -> Iterator[haloconv.Plan]:
    """Every plan that the jobs will use, to compile ahead."""
    for case, mode in jobs:
        workload = Workload.uninitialised(case, mode, machine)
        yield workload.plan()
        if PLAIN in against and not _why_not_plain(case, mode, machine):
            yield workload.plan(PLAIN)


def measure(case: Case, mode: Mode, machine: Machine, against: Collection[str], roofline: Roofline) -> Result:
    workload = Workload.random(case, mode, machine)
    peer_calls, notes = peers.peers(workload, against)
    calls, our_plans = {OURS: workload.call(), **peer_calls}, {OURS: workload.plan()}
    if PLAIN in against and (reason := _why_not_plain(case, mode, machine)):
        notes.append(f"plain was left out: {reason}")
    elif PLAIN in against:
        our_plans[PLAIN] = workload.plan(PLAIN)
        calls[PLAIN] = workload.call_of(our_plans[PLAIN])

    started_at, others_before = time.perf_counter(), other_programs_seconds()
    with peers.settings(mode, machine, peers.is_searched(case)):
        timings = time_layers(calls, machine, ours=our_plans)
    disturbed_seconds = max(_BUSY_SHARE * (time.perf_counter() - started_at), _BUSY_LEAST_SECONDS)
    if machine.processor.kind == "cpu" and other_programs_seconds() - others_before > disturbed_seconds:
        notes.append("unreliable: other programs were running, which slows OpenMP peers most")
    outputs = {name: machine.from_haloconv(timings[name].output) for name in our_plans}
    faults = check_all(workload, outputs | {name: timings[name].output for name in peer_calls}, peer_calls)

    entries = []
    for name, timing in timings.items():
        role: Role = "peer" if name in peer_calls else "ours" if name == OURS else "baseline"
        planned = name in our_plans and machine.processor.kind != "cuda"  # where no allocator sees all our scratch
        extra_bytes = our_plans[name].scratch_bytes if planned else timing.extra_bytes
        entries.append(Entry(name, role, timing.seconds, timing.calls, timing.host_seconds, extra_bytes, faults[name]))
    kernel = our_plans[OURS]._call.choice.kernel
    return Result(case, mode, kernel, roofline.floor_seconds(case, mode, machine), tuple(entries), tuple(notes))
