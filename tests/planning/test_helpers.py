"""Planning ahead in further processes."""

import sys

import pytest
from cases import Case

from haloconv import _backends
from haloconv._backends.cuda.common.target import CARDS
from haloconv._core.layers import layer_of
from haloconv._planning import helpers, shortlist

CUDA = _backends.load("cuda")
ARGUMENTS = CUDA, layer_of(Case(channels=24, filters=40, padding=1, mode="fp16").problem), CARDS["h100"], ("wgmma",)


@pytest.fixture
def searches(monkeypatch, tmp_path):
    """Those made in this process, with nothing cached."""
    made, listed = [], shortlist._listed
    monkeypatch.setattr(shortlist, "_listed", lambda *arguments: made.append(arguments) or listed(*arguments))
    monkeypatch.setenv("HALOCONV_CACHE_DIR", str(tmp_path))
    shortlist.shortlist.cache_clear()
    return made


def test_a_helper_makes_the_same_list_once_and_then_ends(searches, monkeypatch):
    started, start = [], helpers.subprocess.Popen
    monkeypatch.setattr(helpers.subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    for job in [helpers.submit(lambda: shortlist.shortlist(*ARGUMENTS)) for _ in range(3)]:
        job.result()
    found = shortlist.shortlist(*ARGUMENTS)
    assert not searches and len(started) == 1 and started[0].returncode is not None
    assert found[0] and found == shortlist._listed(*ARGUMENTS)


def test_a_helper_that_fails_leaves_the_work_to_the_call(searches, monkeypatch):
    monkeypatch.setattr(helpers, "_PROGRAM", "raise SystemExit(1)")
    with pytest.warns(RuntimeWarning, match="plans on one core") as caught:
        assert helpers.submit(lambda: shortlist.shortlist(*ARGUMENTS)).exception()
    assert sys.executable in str(caught[0].message)
    assert shortlist.shortlist(*ARGUMENTS)[0] and len(searches) == 1
