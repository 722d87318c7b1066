"""The CPU back end around its kernels: planning, the cache of compiled code, threads, fork and Ctrl-C."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from cases import FIRST, LAST, Case
from runners import Cpu

import haloconv
from haloconv._backends import Search, cpu
from haloconv._backends.cpu import compiler, threads
from haloconv._backends.cpu.machine import Target, describe_machine, host_machine
from haloconv._backends.cpu.routines.copy import copy
from haloconv._backends.cpu.tiling import STACK_BYTES
from haloconv._core import disk_cache, reference
from haloconv._core.caches import BoundedCache
from haloconv._core.problem import Axis, Operand, Problem
from haloconv._core.strides import channels_last_order, dense_strides
from haloconv._planning import planner

SERVER = Target(describe_machine("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), cores=256)
LAYER = Case(batch=2, channels=48, filters=64, sizes=(60, 70), padding=1)  # enough work for several threads
needs_posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")


def python(script, **environment):
    """Runs a script in a fresh interpreter, and returns what it printed."""
    environment = os.environ | environment
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def unallocated(channels, filters, axis, groups=1, channels_last=False):
    def operand(*shape):
        return Operand("float32", shape, dense_strides(shape, channels_last_order(4) if channels_last else range(4)))

    input, output = operand(4, channels, axis.size, axis.size), operand(4, filters, axis.out_size, axis.out_size)
    weight = operand(filters, channels // groups, axis.taps, axis.taps)
    return Problem((axis, axis), input, weight, output, groups=groups)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("channels, filters, groups", [(3, 64, 1), (4096, 4096, 1), (4096, 4096, 4096)])
@pytest.mark.parametrize("taps, stride, dilation", [(1, 1, 1), (3, 1, 1), (7, 2, 1), (3, 1, 5000), (999, 50, 3)])
def test_scratch_is_bounded(channels, filters, groups, channels_last, taps, stride, dilation):
    for size in 20_000, 2_000_000:
        problem = unallocated(channels, filters, Axis(size, taps, stride, dilation), groups, channels_last)
        choices = cpu.candidates("tiled", problem, SERVER, Search())
        assert choices
        for choice in choices:
            assert choice.tiling.scratch_bytes < 2 << 20
            off_the_stack = choice.tiling.scratch_bytes * (choice.tiling.scratch_bytes > STACK_BYTES)
            assert choice.threads * off_the_stack <= choice.workspace_bytes <= 32 << 20
            assert choice.packing is None


def test_only_work_that_repays_it_is_spread_over_threads():
    assert planner.choose(cpu, unallocated(4, 4, Axis(8, 3)), SERVER).threads == 1
    assert planner.choose(cpu, unallocated(256, 256, Axis(256, 3)), SERVER).threads >= 32


def test_planning_imports_no_compiler():
    script = """
        import sys
        from cases import Case
        from haloconv._backends import cpu
        from haloconv._backends.cpu.machine import Target, describe_machine
        from haloconv._planning import planner
        target = Target(describe_machine("aarch64-unknown-linux-gnu", "generic", ""), cores=8)
        print(planner.choose(cpu, Case().problem, target).kernel, {"llvmlite", "torch"} & set(sys.modules))
    """
    assert python(script) == "tiled set()"


@pytest.mark.parametrize("kernel", ["tiled", "plain"])
@pytest.mark.parametrize("order", [FIRST, LAST])
def test_new_sizes_compile_nothing(kernel, order):
    """Once there is code for short rows and for long ones. With a small L1 cache, a 1x1 filter has its own."""
    runner, loaded = Cpu(), []
    first = ((9, 9), (3, 3), 1), ((2, 99), (1, 1), 1), ((3, 99), (3, 3), 1)
    for sizes, taps, batch in *first, ((3, 3), (3, 3), 2), ((1, 300), (1, 1), 3), ((40, 7), (5, 2), 1):
        case = Case(batch=batch, channels=3, filters=16, sizes=sizes, taps=taps, input=order)
        runner.check(case, runner.choices(case, kernel)[0])
        loaded.append(len(compiler._loaded.entries))
    assert len(set(loaded[len(first) - 1 :])) == 1


def test_a_second_process_loads_what_the_first_compiled(tmp_path):
    script = """
        import numpy as np, haloconv
        from haloconv._backends.cpu import compiler
        compiled, compile_routine = [], compiler.compile_routine
        compiler.compile_routine = lambda *arguments: compiled.append(arguments) or compile_routine(*arguments)
        result = haloconv.conv2d(np.ones((1, 2, 5, 5), np.float32), np.ones((3, 2, 3, 3), np.float32))
        print(bool(compiled), set(result.ravel().tolist()))
    """
    assert python(script, HALOCONV_CACHE_DIR=str(tmp_path)) == "True {18.0}"
    assert python(script, HALOCONV_CACHE_DIR=str(tmp_path)) == "False {18.0}"


def test_a_changed_generator_does_not_load_stale_code(tmp_path, monkeypatch):
    monkeypatch.setenv("HALOCONV_CACHE_DIR", str(tmp_path))
    stored = []
    for digest in "one", "one", "another":
        monkeypatch.setattr(compiler, "_loaded", BoundedCache(2**20))
        monkeypatch.setattr(disk_cache, "source_digest", lambda digest=digest: digest)
        compiler.routine(host_machine(), copy, "float32")
        stored.append(len(list((tmp_path / "kernels").iterdir())))
    assert stored == [1, 1, 2]


@pytest.mark.parametrize(
    "variable, torch_threads, limit",
    [("", None, 8), ("3", None, 3), ("4,2", None, 4), ("99", None, 8), ("0", None, 8), ("x", 5, 5), ("2", 5, 2)],
)
def test_thread_limit(monkeypatch, variable, torch_threads, limit):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setitem(sys.modules, "torch", torch_threads and SimpleNamespace(get_num_threads=lambda: torch_threads))
    assert threads.thread_limit() == limit


@pytest.mark.parametrize("variable, cores", [("", 8), ("1", 1), ("3", 3)])
def test_plans_are_made_for_the_threads_that_the_environment_allows(monkeypatch, variable, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert cpu.target(0).cores == cores


@pytest.mark.parametrize("is_long", [False, True])
def test_work_runs_on_as_many_threads_as_asked(is_long):
    together, workers = threading.Barrier(3, timeout=60), set()

    def work():
        workers.add(threading.get_ident())
        together.wait()

    threads.run(work, together.abort, 3, is_long)
    assert len(workers) == 3
    stands_by = is_long and threading.current_thread() is threading.main_thread()
    assert (threading.get_ident() in workers) != stands_by


@pytest.mark.parametrize("kernel", cpu.KERNELS)
def test_bits_do_not_depend_on_the_thread_count(monkeypatch, kernel):
    case = Case(channels=16, filters=16, sizes=(40, 40)) if kernel == "plain" else LAYER
    choice = planner.choose(cpu, case.problem, Target(host_machine(), cores=5), kernel)
    assert choice.threads > 2
    results = set()
    for count in 1, 2, 5:
        monkeypatch.setattr(threads, "thread_limit", lambda count=count: count)
        arrays = case.arrays("floats")
        Cpu().run(choice, arrays)
        results.add(arrays["output"].array.tobytes())
    assert len(results) == 1
    Cpu().check(case, choice)


def test_calls_from_several_threads(monkeypatch):
    monkeypatch.setattr(threads, "thread_limit", lambda: 2)
    arrays = LAYER.arrays()
    input, weight = arrays["input"].array, arrays["weight"].array
    sums = reference.convolve(input, weight, LAYER.problem.axes)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda scale: haloconv.conv2d(input * scale, weight, padding=1), range(12))
        for scale, result in enumerate(results):
            np.testing.assert_array_equal(result, sums * scale)


@needs_posix
def test_a_forked_child_starts_helpers_of_its_own():
    script = """
        import os, signal, threading, numpy as np, haloconv
        from haloconv._backends.cpu import machine, threads
        machine.usable_cores = threads.thread_limit = lambda: 2
        input, weight = np.ones((2, 64, 60, 60), np.float32), np.ones((64, 64, 3, 3), np.float32)
        haloconv.conv2d(input, weight)
        if os.fork() == 0:
            signal.alarm(60)
            result = haloconv.conv2d(input, weight, activation="relu")  # compiles, too
            print(np.unique(result), threading.active_count(), flush=True)
            os._exit(0)
        print(os.wait()[1], np.unique(haloconv.conv2d(input, weight)))
    """
    assert python(script).splitlines() == ["[576.] 2", "0 [576.]"]


@pytest.mark.skipif(sys.platform != "linux", reason="only there are PyTorch's threads used")
def test_pytorchs_threads_serve_but_not_in_a_forked_child():
    script = """
        import os, signal, threading, torch
        torch.set_num_threads(3)
        input, weight = torch.ones(2, 64, 60, 60), torch.ones(64, 64, 3, 3)
        input.exp()  # starts OpenMP's threads

        def convolve():
            import haloconv
            from haloconv._backends.cpu import machine
            from haloconv._backends.cpu import program
            from haloconv._backends.cpu import threads
            machine.usable_cores = threads.thread_limit = lambda: 2
            program._LONG_SECONDS = haloconv.plan(input, weight)._call.choice.seconds / 1.5  # several slices
            values = set(haloconv.conv2d(input, weight).numpy().ravel().tolist())
            print(values, threading.active_count() > 1, flush=True)

        for imported in False, True:
            if os.fork() == 0:
                signal.alarm(60)
                convolve()
                os._exit(0)
            os.wait()
            convolve()
    """
    assert python(script).splitlines() == ["{576.0} True", "{576.0} False"] * 2


@needs_posix
@pytest.mark.parametrize("kernel, count", [("tiled", 1), ("tiled", 2), ("plain", 2)])
def test_ctrl_c_stops_a_call_that_would_take_hours(kernel, count):
    """The interrupt comes from a Python thread, which shows that the call has released the GIL."""
    script = f"""
        import os, signal, sys, threading, time, numpy as np, haloconv
        from haloconv._backends.cpu import machine, threads
        signal.signal(signal.SIGINT, signal.default_int_handler)
        machine.usable_cores = threads.thread_limit = lambda: {count}
        one = np.float32(1)
        input, weight = np.broadcast_to(one, (1, 1 << 26, 64, 64)), np.broadcast_to(one, (256, 1 << 26, 3, 3))

        def helpers_at_work():
            return sum(frame.f_code.co_name == "perform" for frame in sys._current_frames().values())

        def interrupt():
            while helpers_at_work() < {count}:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt, daemon=True).start()
        try:
            haloconv.conv2d(input, weight)
        except KeyboardInterrupt:
            print(haloconv.conv2d(input[:, :2, :3, :3], weight[:1, :2]).item())
    """
    assert python(script, HALOCONV_KERNEL=kernel) == "18.0"


def test_no_helper_is_at_work_after_an_interrupt():
    started, stopped, events = threading.Event(), threading.Event(), []
    caller = threading.current_thread()

    def work():
        if threading.current_thread() is caller:
            started.wait(60)
            raise KeyboardInterrupt
        started.set()
        events.append(f"helper was stopped: {stopped.wait(60)}")

    with pytest.raises(KeyboardInterrupt):
        threads.run(work, stopped.set, 2, is_long=False)
    assert events == ["helper was stopped: True"]
