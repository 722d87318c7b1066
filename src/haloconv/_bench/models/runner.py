"""Takes one model from its weights to its results. Times are by the wall clock, so they include the host's share."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

import haloconv.torch
from haloconv._bench.cases import Mode
from haloconv._bench.machine import Machine
from haloconv._bench.models.cases import Case, Contender
from haloconv._bench.models.results import Entry, Error, Result, first_call_line
from haloconv._bench.peers import overridden
from haloconv._bench.timing import ROUNDS

Call = Callable[[], Any]

_SAMPLE_SECONDS = 0.05  # long beside the waits for the device at a sample's two ends


def prepare(case: Case, device: str, dtype: Any) -> tuple[Any, Any]:
    """The module and its input. They are the same in every run."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module, input = case.model.build().eval(), torch.randn(case.input_shape)
    return _converted(module, device, dtype), input.to(device, dtype)


def _converted(module: Any, *args: Any, **kwargs: Any) -> Any:
    """A copy. The `to` of diffusers' own models warns of any dtype."""
    return torch.nn.Module.to(copy.deepcopy(module), *args, **kwargs)


def _call(contender: Contender, case: Case, module: Any, input: Any) -> Call:
    layout = torch.channels_last if contender.channels_last else torch.contiguous_format
    module, forward = _converted(module, memory_format=layout), case.model.forward
    if contender.method == "patch":
        haloconv.torch.patch(module)
    elif contender.method != "eager":
        # With fullgraph, a graph break or a full cache is an error, and never eager mode under another name.
        forward = torch.compile(forward, backend=contender.method, fullgraph=True, dynamic=False)
    return functools.partial(forward, module, input.contiguous(memory_format=layout))


@contextmanager
def _settings(tf32: bool, search: bool) -> Iterator[None]:
    """cuDNN's choices are cached by `deterministic` but not by `benchmark`; this keeps unsearched ones from a peer."""
    with (
        torch.no_grad(),
        overridden(torch.backends.cudnn, "benchmark", search),
        overridden(torch.backends.cudnn, "deterministic", not search),
        overridden(torch.backends.cudnn.conv, "fp32_precision", "tf32" if tf32 else "ieee"),
    ):
        yield


def _error(output: Any, reference: Any) -> Error:
    difference = output.double() - reference
    return Error(float(difference.norm() / reference.norm()), float(difference.abs().max()))


def _timed(call: Call, machine: Machine, count: int = 1) -> tuple[float, Any]:
    """The seconds for one call, and the last one's result."""
    wait = torch.cuda.synchronize if machine.is_cuda else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    output = call()
    wait()
    return (time.perf_counter() - start) / count, output


def _peak_bytes(call: Call) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return int(torch.cuda.max_memory_allocated() - before)


def _captured(call: Call, stream: Any) -> Call:
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()  # cuBLAS sets up a workspace for each stream
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output = call()
    output.fill_(float("nan"))  # so that only a replay can pass the check

    def replay() -> Any:
        graph.replay()
        return output

    return replay


def _interleaved(
    entries: Sequence[Entry], calls: Mapping[Contender, Call], machine: Machine, reference: Any
) -> tuple[Entry, ...]:
    """The entries with their median times, and the errors of their last timed calls."""
    order = list(calls)
    counts = {}
    for contender, call in calls.items():
        call()
        counts[contender] = max(1, round(_SAMPLE_SECONDS / _timed(call, machine)[0]))
    samples: dict[Contender, list[float]] = {contender: [] for contender in order}
    outputs = {}
    for _ in range(ROUNDS[machine.device.kind]):
        for contender in order:
            seconds, outputs[contender] = _timed(calls[contender], machine, counts[contender])
            samples[contender].append(seconds)
        order.append(order.pop(0))
    return tuple(
        replace(
            entry,
            seconds=statistics.median(samples[entry.contender]),
            error=_error(outputs[entry.contender], reference),
        )
        for entry in entries
    )


def measure(
    case: Case, mode: Mode, machine: Machine, contenders: Sequence[Contender], tell: Callable[[str], None]
) -> Iterator[Result]:
    """The result of plain calls, and then of CUDA graphs where they matter. `tell` hears of each first call."""
    torch.compiler.reset()  # the compiled copies share one function's cache, which has room for one case's four
    module, input = prepare(case, str(machine.device), machine.dtype(mode.dtype))
    tf32 = mode.name != "fp32"
    with _settings(tf32=False, search=False):
        reference = case.model.forward(_converted(module, torch.float32), input.float()).double()
    with _settings(tf32, search=False):
        result = Result(case, mode.name, False, _error(case.model.forward(module, input), reference))

    calls, entries = {}, []
    with _settings(tf32, search=True):
        for contender in contenders:
            call = calls[contender] = _call(contender, case, module, input)
            first_seconds, output = _timed(call, machine)
            peak_bytes = _peak_bytes(call) if machine.is_cuda else None
            entries.append(Entry(contender, _error(output, reference), None, first_seconds, peak_bytes))
            tell(first_call_line(result, entries[-1]))
        result = replace(result, entries=_interleaved(entries, calls, machine, reference))
    yield result

    if machine.is_cuda and case.model.short_kernels:
        stream, entries = torch.cuda.Stream(), [Entry(entry.contender, entry.error) for entry in entries]
        with _settings(tf32, search=True):
            replays = {contender: _captured(call, stream) for contender, call in calls.items()}
            result = replace(result, graphs=True, entries=_interleaved(entries, replays, machine, reference))
        yield result
