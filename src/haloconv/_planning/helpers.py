"""Plans ahead on other cores. Planning is pure Python, so a thread hands its long searches to a further process.

The helpers live only while jobs are waiting. If a job fails, the call that needed it plans for itself.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from haloconv._core import forks

_MOST_HELPERS = 8
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"


class _Pool:
    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_HELPERS))
        self.lock, self.local = threading.Lock(), threading.local()
        self.idle: list[subprocess.Popen[bytes]] = []
        self.jobs = 0


_pool = _Pool()
forks.in_child(lambda: _Pool.__init__(_pool))


def _serve() -> None:
    while True:  # until it is killed, or its input ends with its parent
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(function(*pickle.loads(arguments)), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _stop(helper: subprocess.Popen[bytes]) -> None:
    with helper:
        helper.kill()


@forks.held_off()
def _run(job: Callable[[], None]) -> None:
    _pool.local.is_ours = True
    try:
        job()
    finally:
        with _pool.lock:
            _pool.jobs -= 1
            while _pool.idle and not _pool.jobs:
                _stop(_pool.idle.pop())


def submit(job: Callable[[], None]) -> Future[None]:
    with _pool.lock:
        _pool.jobs += 1
    return _pool.threads.submit(_run, job)


def is_in_job() -> bool:
    return hasattr(_pool.local, "is_ours")


def call(function: Callable[..., bytes], pickled_arguments: bytes) -> bytes:
    """In a helper. Only a job may ask."""
    with _pool.lock:
        helper = _pool.idle.pop() if _pool.idle else None
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    helper = helper or subprocess.Popen([sys.executable, "-c", _PROGRAM, *map(str, sys.path)], **pipes)
    assert helper.stdin and helper.stdout
    try:
        pickle.dump((function, pickled_arguments), helper.stdin)
        helper.stdin.flush()
        result: bytes = pickle.load(helper.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        warnings.warn(f"haloconv plans on one core, as {sys.executable} failed", RuntimeWarning, stacklevel=1)
        with contextlib.suppress(OSError):
            _stop(helper)
        raise
    _pool.idle.append(helper)
    return result
