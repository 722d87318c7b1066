"""Keeps page faults out of the CPU's timings, where the C library is glibc."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MOST_CALLS = 10
_FEW_PAGES = 256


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


def _page_faults() -> int:
    import resource  # Windows has none

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def grow_heap(call: Callable[[], object]) -> None:
    """Repeats the call until it touches no new pages. An aligned array often misses the gap that its twin just left."""
    for _ in range(_MOST_CALLS if platform.libc_ver()[0] == "glibc" else 0):
        before = _page_faults()
        call()
        if _page_faults() - before < _FEW_PAGES:
            return
