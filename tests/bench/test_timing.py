"""The benchmark's timers. Those for CUDA run here on a model of a GPU too."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from haloconv._arrays import Device
from haloconv._bench import timing
from haloconv._bench.machine import Machine, open_machine

NUMPY = Machine(Device("cpu"))


class ModelGpu:
    """As much of torch.cuda as the graph timer uses, on a clock that only kernels advance."""

    def __init__(self):
        self.now, self.capturing, self.replayed = 0.0, None, []

    def kernel(self, name, seconds):
        def call():
            output = torch.zeros(1)
            if self.capturing is None:
                self.now += seconds
            else:
                self.capturing.append((name, seconds, output))
            return output

        return call

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "at", self.now)
        event.elapsed_time = lambda end: (end.at - event.at) * 1e3
        return event

    def CUDAGraph(self):
        kernels = []

        def replay():
            self.replayed.append(kernels[0][0])
            for _, seconds, output in kernels:
                self.now += seconds
                output.fill_(len(self.replayed))

        begin, end = (lambda to=to: setattr(self, "capturing", to) for to in (kernels, None))
        return SimpleNamespace(capture_begin=begin, capture_end=end, replay=replay)

    synchronize = empty_cache = reset_peak_memory_stats = Stream = staticmethod(lambda *_: None)
    stream = staticmethod(contextlib.nullcontext)
    max_memory_allocated, memory_allocated = staticmethod(lambda: 5000), staticmethod(lambda: 2000)


def test_graphs_are_sized_rotated_and_spared_slow_contenders(monkeypatch):
    monkeypatch.setattr(timing.time, "perf_counter", lambda: 0.0)
    gpu = ModelGpu()
    machine = Machine(Device("cuda"), type("torch", (), {"cuda": gpu}))
    seconds = {"tiny": 2e-6, "small": 150e-6, "slow": 0.2}
    timings = timing.time_layers({name: gpu.kernel(name, s) for name, s in seconds.items()}, machine, rounds=3)
    assert {name: found.seconds for name, found in timings.items()} == pytest.approx(seconds)
    assert [found.calls for found in timings.values()] == [3 * 100, 3 * 10, 1]
    warm_up, *rounds = ["tiny", "small"], ["tiny", "small"], ["small", "tiny"], ["slow", "tiny", "small"]
    assert gpu.replayed == [name for names in (warm_up, *rounds) for name in names]
    assert [found.output.item() for found in timings.values()] == [8, 9, 7]  # each is its last replay's
    assert timings["tiny"].extra_bytes == 3000


@pytest.mark.parametrize("graphs", [False, True])
def test_models_take_turns_in_loops_by_the_wall_clock(monkeypatch, graphs):
    gpu = ModelGpu()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: gpu.now)
    monkeypatch.setitem(timing.ROUNDS, "cuda", 2)
    machine = Machine(Device("cuda"), type("torch", (), {"cuda": gpu}))
    seconds = {"fast": 0.025, "slow": 1.0}
    timings = timing.time_models({name: gpu.kernel(name, s) for name, s in seconds.items()}, machine, graphs)
    assert {name: found.seconds for name, found in timings.items()} == pytest.approx(seconds)
    assert [found.calls for found in timings.values()] == [2 * 2, 2 * 1]  # however slow, it is in every round
    sizing, rounds = ["fast", "fast", "slow", "slow"], ["fast", "fast", "slow", "slow", "fast", "fast"]
    assert gpu.replayed == (sizing + rounds if graphs else [])
    assert [found.output.item() for found in timings.values()] == ([10, 8] if graphs else [0, 0])


def test_memory_on_cuda_is_counted_with_and_without_the_result():
    gpu = ModelGpu()
    gpu.memory_allocated = iter([1000, 1500]).__next__
    assert timing.memory_of(object, Machine(Device("cuda"), type("torch", (), {"cuda": gpu}))) == (4000, 3500)


def test_the_hosts_time_is_a_median(monkeypatch):
    monkeypatch.setattr(timing, "_wall_seconds", lambda call: call())
    assert timing._host_seconds(iter([9, 1, 3]).__next__, timing._HOST_BUDGET_SECONDS / 3) == 3


def test_numpy_scratch_is_measured():
    found = timing.time_layers({"sum": lambda: np.ones(2**18).reshape(2, -1).sum(0)}, NUMPY, rounds=1)["sum"]
    assert found.extra_bytes == pytest.approx(2**21, rel=0.1)


@pytest.mark.gpu
def test_a_graph_reuses_its_buffers_and_scratch_is_measured():
    machine = open_machine("cuda")
    source, addresses = machine.normal(2**16, "float32"), set()

    def call():
        result = (source + 1) * 2
        if torch.cuda.is_current_stream_capturing():
            addresses.add(result.data_ptr())
        return result

    found = timing.time_layers({"call": call}, machine)["call"]
    assert torch.equal(found.output, (source + 1) * 2)
    assert (found.extra_bytes, len(addresses)) == (source.nbytes, 1)
