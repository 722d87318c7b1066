"""Times callables against each other: in one process, interleaved, by the median.

For layers, a sample on CUDA is one replay of a graph that holds many calls, so the host's time is no part of it, and is
measured apart. On Vulkan it is one pass of many calls between two timestamps, and on the CPU a loop of calls.
For whole models it is such a loop everywhere, by the wall clock, so the host's time counts.
"""

import functools
import statistics
import time
import tracemalloc
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import haloconv
from haloconv._bench.heap import grow_heap, retained_heap
from haloconv._bench.machine import Machine, vulkan_adapters

Call = Callable[[], Any]  # returns its result

ROUNDS = {"cuda": 9, "cpu": 5}
_REPLAY_SECONDS = 1.5e-3  # long beside the few microseconds between two graphs
_MOST_GRAPH_CALLS = 100
_HOST_CALLS, _HOST_BUDGET_SECONDS = 41, 20e-3  # the device still has to run what the host's timing launches
_LOOP_SECONDS = 20e-3
_MODEL_LOOP_SECONDS = 50e-3  # long beside the waits for the GPU at a loop's two ends
_SETTLE_SECONDS = 20e-3  # until the previous contender's OpenMP or BLAS threads have stopped spinning
_SLOW_FACTOR, _SLOW_SECONDS = 10, 10e-3  # so far behind the fastest, and so long, that one sample says enough
_LONG_SECONDS, _LONG_ROUNDS = 0.5, 3


class Memory(NamedTuple):
    """The most that a call takes; None where the allocator does not tell."""

    peak_bytes: int | None = None
    extra_bytes: int | None = None  # without its result


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median for one call
    calls: int  # that were timed, in all samples
    host_seconds: float | None  # to issue one call outside a graph; None for a loop
    extra_bytes: int | None
    output: Any  # what the last timed call wrote


class _Timer(ABC):
    """Making one runs the callable, so that compiling and tuning are over, and estimates its time."""

    rough_seconds: float
    calls_per_sample: int
    host_seconds: float | None = None
    extra_bytes: int | None = None
    output: Any = None

    @abstractmethod
    def prepare(self, warm_up: bool) -> None: ...

    @abstractmethod
    def sample(self) -> Callable[[], float]:
        """Starts a sample. The function that it returns waits for it, and gives the seconds for one call."""


def time_layers(
    calls: Mapping[str, Call],
    machine: Machine,
    rounds: int | None = None,
    ours: Collection[str] = (),
) -> dict[str, Timing]:
    """Those named in `ours` run on the machine's Vulkan adapter, if it has one."""
    rounds = rounds or ROUNDS[machine.device.kind]
    with _capture_stream(machine) if machine.is_cuda else retained_heap():
        timers: dict[str, _Timer] = {}
        for name, call in calls.items():
            if name in ours and machine.adapter is not None:
                timers[name] = _PassTimer(call, machine)
            elif machine.is_cuda:
                timers[name] = _GraphTimer(call, machine)
            else:
                grow_heap(call)
                timers[name] = _LoopTimer(call, machine, _LOOP_SECONDS)
        fastest = min(timer.rough_seconds for timer in timers.values())
        wanted = {name: _samples_wanted(timer.rough_seconds, fastest, rounds) for name, timer in timers.items()}
        if machine.is_cuda:
            machine.torch.cuda.empty_cache()  # earlier graphs' pools; during a capture the allocator cannot free them
        for name, timer in timers.items():
            timer.prepare(warm_up=wanted[name] > 1)
        return _take_turns(timers, wanted, rounds)


def time_models(calls: Mapping[str, Call], machine: Machine, graphs: bool) -> dict[str, Timing]:
    """With `graphs`, a loop's calls are replays of a CUDA graph that holds one."""
    if graphs:
        replays = {}
        for name, call in calls.items():
            with _capture_stream(machine):
                call()  # cuBLAS sets up a workspace for each stream
                machine.synchronize()
                machine.torch.cuda.empty_cache()
                replays[name] = _captured(call, machine, count=1, warm_up=False)
        calls = replays
    timers = {name: _LoopTimer(call, machine, _MODEL_LOOP_SECONDS) for name, call in calls.items()}
    rounds = ROUNDS[machine.device.kind]
    return _take_turns(timers, dict.fromkeys(timers, rounds), rounds)


def _take_turns(timers: Mapping[str, _Timer], wanted: Mapping[str, int], rounds: int) -> dict[str, Timing]:
    """The order rotates from round to round, so that none is always first. Each joins for its `wanted` last rounds."""
    names = list(timers)
    samples: dict[str, list[Callable[[], float]]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            if turn >= rounds - wanted[name]:
                samples[name].append(timers[name].sample())
    # Samples are read only when all are queued, so a GPU never waits for the host between its two events.
    return {
        name: Timing(
            statistics.median(read() for read in samples[name]),
            len(samples[name]) * timer.calls_per_sample,
            timer.host_seconds,
            timer.extra_bytes,
            timer.output,
        )
        for name, timer in timers.items()
    }


def _samples_wanted(seconds: float, fastest_seconds: float, rounds: int) -> int:
    if seconds > max(_SLOW_FACTOR * fastest_seconds, _SLOW_SECONDS):
        return 1
    return min(rounds, _LONG_ROUNDS) if seconds > _LONG_SECONDS else rounds


def _calls_within(budget_seconds: float, seconds: float, most: int) -> int:
    return max(1, min(most, round(budget_seconds / max(seconds, 1e-9))))


def _repeat(call: Call, count: int) -> Any:
    """The last result. The others are freed at once, so that the next call gets the same memory."""
    for _ in range(count - 1):
        call()
    return call()


def time_loop(call: Call, machine: Machine, count: int = 1) -> tuple[float, Any]:
    """The seconds for one call by the wall clock, and the last result."""
    machine.synchronize()
    start = time.perf_counter()
    output = _repeat(call, count)
    machine.synchronize()
    return (time.perf_counter() - start) / count, output


def _wall_seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _host_seconds(call: Call, device_seconds: float) -> float:
    """The median time to issue a call that does not wait for the device."""
    count = _calls_within(_HOST_BUDGET_SECONDS, device_seconds, _HOST_CALLS)
    return statistics.median_low(_wall_seconds(call) for _ in range(count))


def memory_of(call: Call, machine: Machine) -> Memory:
    """Makes the call, if that tells anything. NumPy reports its arrays to tracemalloc; PyTorch on the CPU does not."""
    if machine.is_cuda:
        cuda = machine.torch.cuda
        before = cuda.memory_allocated()
        cuda.reset_peak_memory_stats()
        _result = call()
        held, peak = cuda.memory_allocated(), cuda.max_memory_allocated()
        return Memory(peak - before, peak - held)
    if machine.torch or tracemalloc.is_tracing():  # someone else's trace is not ours to reset
        return Memory()
    tracemalloc.start()
    try:
        _result = call()
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return Memory(peak, peak - held)


def _captured(call: Call, machine: Machine, count: int, warm_up: bool) -> Call:
    """Gives the replay of a graph of `count` calls. It captures the current stream, which cannot be the default one."""
    graph = machine.torch.cuda.CUDAGraph()
    graph.capture_begin()  # torch.cuda.graph would also empty the allocator's cache each time
    try:
        output = _repeat(call, count)
    finally:
        graph.capture_end()
    if warm_up:
        graph.replay()  # the first replay also uploads the graph
    output.fill_(float("nan"))  # so that only a later replay can pass the check

    def replay() -> Any:
        graph.replay()
        return output

    return replay


class _GraphTimer(_Timer):
    def __init__(self, call: Call, machine: Machine) -> None:
        self._call, self._machine = call, machine
        call()
        machine.synchronize()
        start, end = self._events()
        issue_seconds = 0.0

        def timed_call() -> Any:
            nonlocal issue_seconds
            start.record()
            issued_at = time.perf_counter()
            result = call()
            issue_seconds = time.perf_counter() - issued_at
            end.record()
            return result

        self.extra_bytes = memory_of(timed_call, machine).extra_bytes
        end.synchronize()
        # The GPU was idle until the host had launched, which is most of a small call's time.
        self.rough_seconds = max(start.elapsed_time(end) / 1e3 - issue_seconds, 1e-6)
        self.calls_per_sample = _calls_within(_REPLAY_SECONDS, self.rough_seconds, _MOST_GRAPH_CALLS)
        self.host_seconds = _host_seconds(call, self.rough_seconds)
        machine.synchronize()

    def _events(self) -> list[Any]:
        return [self._machine.torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def prepare(self, warm_up: bool) -> None:
        self._replay = _captured(self._call, self._machine, self.calls_per_sample, warm_up)

    def sample(self) -> Callable[[], float]:
        start, end = self._events()
        start.record()
        self.output = self._replay()
        end.record()

        def read() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3 / self.calls_per_sample

        return read


class _PassTimer(_Timer):
    """All calls write one array, so that each waits for the one before, as in a network."""

    def __init__(self, call: Callable[..., Any], machine: Machine) -> None:
        self._machine, self._adapter = machine, vulkan_adapters().adapter(machine.adapter)
        self.output = call()
        self._call = functools.partial(call, out=self.output)
        self._call()
        self.rough_seconds = max(self._adapter.seconds(self._call), 1e-6)
        self.calls_per_sample = _calls_within(_REPLAY_SECONDS, self.rough_seconds, _MOST_GRAPH_CALLS)
        self.host_seconds = _host_seconds(self._call, self.rough_seconds)

    def prepare(self, warm_up: bool) -> None:
        blank = self.output.numpy()
        blank[...] = float("nan")  # so that only a timed pass can pass the check
        self.output = haloconv.vulkan.array(blank, self._machine.adapter)
        self._call = functools.partial(self._call, out=self.output)

    def sample(self) -> Callable[[], float]:
        self._machine.synchronize()  # CUDA's peers are on the same GPU
        calls = self.calls_per_sample
        seconds = float(self._adapter.seconds(lambda: _repeat(self._call, calls))) / calls
        return lambda: seconds


class _LoopTimer(_Timer):
    def __init__(self, call: Call, machine: Machine, loop_seconds: float) -> None:
        self._call, self._machine, self._settling_calls = call, machine, 0
        call()
        self.rough_seconds = time_loop(call, machine)[0]
        self.calls_per_sample = _calls_within(loop_seconds, self.rough_seconds, 10_000)

    def prepare(self, warm_up: bool) -> None:
        self.extra_bytes = memory_of(self._call, self._machine).extra_bytes
        self._settling_calls = int(_SETTLE_SECONDS / self.rough_seconds) if warm_up else 0

    def sample(self) -> Callable[[], float]:
        self.output = None
        for _ in range(self._settling_calls):
            self._call()
        seconds, self.output = time_loop(self._call, self._machine, self.calls_per_sample)
        return lambda: seconds


@functools.cache
def _side_stream(machine: Machine) -> Any:
    """Always the same one, as PyTorch keeps cached memory and a cuBLAS workspace for each stream."""
    return machine.torch.cuda.Stream(machine.device.ordinal)


@contextmanager
def _capture_stream(machine: Machine) -> Iterator[None]:
    machine.synchronize()
    with machine.torch.cuda.stream(_side_stream(machine)):
        yield
    machine.synchronize()
