"""Times callables against each other: in one process, interleaved, by the median.

On CUDA a sample is one replay of a graph that holds many calls, so the host's time is no part of it, and is measured
apart. On Vulkan it is one pass of many calls between two timestamps. On the CPU a sample is a loop of calls.
"""

import ctypes
import functools
import platform
import statistics
import time
import tracemalloc
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import haloconv
from haloconv._bench.machine import Machine, vulkan_adapters

ROUNDS = {"cuda": 9, "cpu": 5}
_REPLAY_SECONDS = 1.5e-3  # long beside the few microseconds between two graphs
_MOST_GRAPH_CALLS = 100
_HOST_CALLS, _HOST_BUDGET_SECONDS = 41, 20e-3  # the device still has to run what the host's timing launches
_LOOP_SECONDS = 20e-3
_SETTLE_SECONDS = 20e-3  # until the previous contender's OpenMP or BLAS threads have stopped spinning
_SLOW_FACTOR, _SLOW_SECONDS = 10, 10e-3  # so far behind the fastest, and so long, that one sample says enough
_LONG_SECONDS, _LONG_ROUNDS = 0.5, 3


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median for one call
    calls: int  # that were timed, in all samples
    host_seconds: float | None  # to issue one call outside a graph; None on the CPU
    extra_bytes: int | None  # the peak during a call, less its result; None where the allocator does not tell
    output: Any  # what the last timed call wrote


class _Timer(Protocol):
    """Making one runs the callable, so that compiling and tuning are over, and estimates its time."""

    rough_seconds: float
    calls_per_sample: int
    host_seconds: float | None
    extra_bytes: int | None

    @property
    def output(self) -> Any: ...

    def prepare(self, warm_up: bool) -> None: ...

    def sample(self) -> Callable[[], float]:
        """Starts a sample. The function that it returns waits for it, and gives the seconds for one call."""


def time_interleaved(
    calls: Mapping[str, Callable[[], Any]], machine: Machine, rounds: int | None = None, ours: Collection[str] = ()
) -> dict[str, Timing]:
    """Each callable returns its result. The order rotates from round to round, so that none is always first."""
    rounds = rounds or ROUNDS[machine.device.kind]
    with _capture_stream(machine) if machine.is_cuda else retained_heap():
        timer_type = _GraphTimer if machine.is_cuda else _LoopTimer
        timers: dict[str, _Timer] = {
            name: (_PassTimer if name in ours and machine.adapter is not None else timer_type)(call, machine)
            for name, call in calls.items()
        }
        fastest = min(timer.rough_seconds for timer in timers.values())
        wanted = {name: _samples_wanted(timer.rough_seconds, fastest, rounds) for name, timer in timers.items()}
        if machine.is_cuda:
            machine.torch.cuda.empty_cache()  # earlier graphs' pools; during a capture the allocator cannot free them
        for name, timer in timers.items():
            timer.prepare(warm_up=wanted[name] > 1)

        # Samples are read only when all are queued, so a card never waits for the host between its two events.
        names = list(timers)
        samples: dict[str, list[Callable[[], float]]] = {name: [] for name in names}
        for turn in range(rounds):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                if turn >= rounds - wanted[name]:
                    samples[name].append(timers[name].sample())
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


def _wall_seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _host_seconds(call: Callable[[], Any], device_seconds: float) -> float:
    """The median time to issue a call that does not wait for the device."""
    count = _calls_within(_HOST_BUDGET_SECONDS, device_seconds, _HOST_CALLS)
    return statistics.median_low(_wall_seconds(call) for _ in range(count))


class _GraphTimer:
    """It works on the current stream, which cannot be the default one."""

    def __init__(self, call: Callable[[], Any], machine: Machine) -> None:
        self._call, self._cuda = call, machine.torch.cuda
        cuda = self._cuda
        call()
        cuda.synchronize()

        cuda.reset_peak_memory_stats()
        start, end = self._event(), self._event()
        start.record()
        issued_at = time.perf_counter()
        result = call()
        issue_seconds = time.perf_counter() - issued_at
        end.record()
        end.synchronize()
        self.extra_bytes: int | None = cuda.max_memory_allocated() - cuda.memory_allocated()
        del result
        # The card was idle until the host had launched, which is most of a small call's time.
        self.rough_seconds: float = max(start.elapsed_time(end) / 1e3 - issue_seconds, 1e-6)
        self.calls_per_sample = _calls_within(_REPLAY_SECONDS, self.rough_seconds, _MOST_GRAPH_CALLS)

        self.host_seconds: float | None = _host_seconds(call, self.rough_seconds)
        cuda.synchronize()
        self._graph = cuda.CUDAGraph()
        self.output: Any = None

    def _event(self) -> Any:
        return self._cuda.Event(enable_timing=True)

    def prepare(self, warm_up: bool) -> None:
        self._graph.capture_begin()  # torch.cuda.graph would also empty the allocator's cache each time
        try:
            for _ in range(self.calls_per_sample - 1):
                self._call()  # its result is freed at once, so that the next call gets the same memory
            self.output = self._call()
        finally:
            self._graph.capture_end()
        if warm_up:
            self._graph.replay()  # the first replay also uploads the graph
        self.output.fill_(float("nan"))  # so that only a timed replay can pass the check

    def sample(self) -> Callable[[], float]:
        start, end, calls = self._event(), self._event(), self.calls_per_sample
        start.record()
        self._graph.replay()
        end.record()

        def read() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3 / calls

        return read


class _PassTimer:
    """All calls write one array, so that each waits for the one before, as in a network."""

    def __init__(self, call: Callable[..., Any], machine: Machine) -> None:
        self._machine, self._adapter = machine, vulkan_adapters().adapter(machine.adapter)
        self._result = call()
        self._call = functools.partial(call, out=self._result)
        self._call()
        self.rough_seconds: float = max(self._adapter.seconds(self._call), 1e-6)
        self.calls_per_sample = _calls_within(_REPLAY_SECONDS, self.rough_seconds, _MOST_GRAPH_CALLS)
        self.host_seconds: float | None = _host_seconds(self._call, self.rough_seconds)
        self.extra_bytes: int | None = None

    @property
    def output(self) -> Any:
        return self._machine.from_haloconv(self._result)

    def prepare(self, warm_up: bool) -> None:
        blank = self._result.numpy()
        blank[...] = float("nan")  # so that only a timed pass can pass the check
        self._result = haloconv.vulkan.array(blank, self._machine.adapter)
        self._call = functools.partial(self._call, out=self._result)

    def sample(self) -> Callable[[], float]:
        if self._machine.is_cuda:
            self._machine.torch.cuda.synchronize()  # the peers are on the same card
        calls = self.calls_per_sample
        seconds = float(self._adapter.seconds(lambda: [self._call() for _ in range(calls)])) / calls
        return lambda: seconds


class _LoopTimer:
    def __init__(self, call: Callable[[], Any], machine: Machine) -> None:
        self._call = call
        self.host_seconds: float | None = None
        self.output: Any = None
        call()
        self.rough_seconds = _wall_seconds(call)
        self.calls_per_sample = _calls_within(_LOOP_SECONDS, self.rough_seconds, 10_000)
        self.extra_bytes = None if machine.torch else _traced_extra_bytes(call)

    def prepare(self, warm_up: bool) -> None:
        self._settling_calls = int(_SETTLE_SECONDS / self.rough_seconds) if warm_up else 0

    def sample(self) -> Callable[[], float]:
        call, self.output = self._call, None
        for _ in range(self._settling_calls):
            call()
        start = time.perf_counter()
        for _ in range(self.calls_per_sample - 1):
            call()
        self.output = call()
        seconds = (time.perf_counter() - start) / self.calls_per_sample
        return lambda: seconds


def _traced_extra_bytes(call: Callable[[], Any]) -> int | None:
    """NumPy reports its arrays to tracemalloc. PyTorch's CPU allocator does not."""
    if tracemalloc.is_tracing():  # someone else's trace, which is not ours to reset
        return None
    tracemalloc.start()
    try:
        _result = call()
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak - held


@functools.cache
def _side_stream(machine: Machine) -> Any:
    """Always the same one, as PyTorch keeps cached memory and a cuBLAS workspace for each stream."""
    return machine.torch.cuda.Stream(machine.device.ordinal)


@contextmanager
def _capture_stream(machine: Machine) -> Iterator[None]:
    cuda = machine.torch.cuda
    cuda.synchronize()
    with cuda.stream(_side_stream(machine)):
        yield
    cuda.synchronize()


@contextmanager
def retained_heap() -> Iterator[None]:
    """Stops glibc from unmapping freed arrays. Page faults on each call would slow most those who use most scratch."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4  # the numbers of malloc.h
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_max, 0)
    try:
        yield
    finally:
        mallopt(trim_threshold, 128 * 1024)  # glibc's defaults; it has no way to read the settings
        mallopt(mmap_max, 65536)
