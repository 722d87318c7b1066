import platform

import pytest

from haloconv._bench import heap


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is kept")
@pytest.mark.parametrize(("faulting", "made"), [(0, 1), (3, 4), (99, 10)])
def test_a_call_is_repeated_until_it_touches_no_new_pages(faulting, made, monkeypatch):
    calls = []
    monkeypatch.setattr(heap, "_page_faults", lambda: 1000 * min(len(calls), faulting))
    heap.grow_heap(lambda: calls.append(None))
    assert len(calls) == made
