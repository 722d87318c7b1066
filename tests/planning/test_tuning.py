import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import numpy as np
import pytest
import torch

import haloconv
from haloconv import _backends, _cli
from haloconv._planning import planner, tuning_file
from haloconv._runtime import call_cache

X = np.random.default_rng(0).integers(-3, 4, (1, 24, 20, 20)).astype(np.float32)
W = np.random.default_rng(1).integers(-3, 4, (40, 24, 3, 3)).astype(np.float32)
KEY = (
    "input=float32[1,24,20,20]/[0,400,20,1]@16 weight=float32[40,24,3,3]/[216,9,3,1]@16 "
    "output=float32[1,40,20,20]/[0,400,20,1]@16 axes=1:1:1:1:zeros,1:1:1:1:zeros groups=1 precision=fp32"
)


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The CPU's tuning file. It moves, while compiled kernels stay in the tests' shared cache."""
    real = tuning_file.path_for
    monkeypatch.setattr(tuning_file, "path_for", lambda target: tmp_path / real(target).name)
    yield tuning_file.path_for(_backends.load("cpu").target(0))
    call_cache._calls.clear()


@pytest.fixture
def last_wins(monkeypatch):
    """Runs every candidate, and reports the model's last as the fastest."""

    def measure(runs, *_):
        for run in runs:
            run(0)
        return [float(len(runs) - i) for i in range(len(runs))]

    monkeypatch.setattr(_backends.load("cpu"), "measure", measure)


def chosen(plan=None):
    return (plan or haloconv.plan(X, W, padding=1))._call.choice


def test_the_winner_is_stored_and_used_by_later_calls(path, last_wins):
    untuned, expected = chosen(), haloconv.conv2d(X, W, padding=1)
    tuned = chosen(haloconv.tune(X, W, padding=1))
    assert tuned != untuned
    assert chosen() == tuned
    assert (haloconv.conv2d(X, W, padding=1) == expected).all()
    assert [call.choice for call in call_cache._calls.entries.values()] == [tuned]
    assert json.loads(path.read_text())["winners"][KEY]["settings"] == tuned.settings


def test_the_untuned_choice_is_timed_first_and_stands_unless_beaten(path, monkeypatch):
    untuned = chosen()
    monkeypatch.setattr(planner, "ranked", lambda *a, ranked=planner.ranked: [c for c in ranked(*a) if c != untuned])
    monkeypatch.setattr(_backends.load("cpu"), "measure", lambda runs, *_: [1.0] + [0.99] * (len(runs) - 1))
    assert chosen(haloconv.tune(X, W, padding=1)) == untuned


def test_tuning_writes_no_array_and_keeps_earlier_winners(path):
    haloconv.tune(X, W, padding=1)
    out = np.full((1, 40, 18, 36), 7, np.float32)[..., ::-2]
    haloconv.tune(X, W, np.ones(40, np.float32), residual=out, out=out)
    assert (out.base == 7).all()
    assert len(json.loads(path.read_text())["winners"]) == 2


def test_tuners_that_finish_together_keep_each_others_winners(path):
    call = haloconv.plan(X, W, padding=1)._call
    families = [f"family{i}" for i in range(32)]
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda family: tuning_file.record(call.problem, call.target, call.choice, 1e-6, family), families)
        )
    assert set(json.loads(path.read_text())["winners"]) == {f"{KEY} kernel={family}" for family in families}


def test_a_file_of_format_1_opens_even_with_settings_of_another_release(path):
    settings = {"positions": [1, 1, 20, 20], "filters": 16, "since_removed": True}
    winner = {"kernel": "tiled", "settings": settings, "microseconds": 1.0}
    path.write_text(json.dumps({"format_version": 1, "device": "any", "winners": {KEY: winner}}))
    call = haloconv.plan(X, W, padding=1)._call
    assert call.choice.settings == {"positions": [1, 1, 20, 20], "filters": 16, "unfolds": ANY}  # the model decides it
    assert call.choice != planner.ranked(call.backend, call.problem, call.target)[0]


def test_every_candidate_is_found_again_by_its_settings(path):
    call = haloconv.plan(X, W, padding=1)._call
    choices = planner.ranked(call.backend, call.problem, call.target)
    assert {choice.settings.get("unfolds") for choice in choices} == {False, True, None}  # None is Winograd's
    for choice in choices:
        tuning_file.record(call.problem, call.target, choice, 1e-6)
        assert chosen() == choice


def test_a_named_kernel_outranks_the_stored_winner(path):
    haloconv.tune(X, W, padding=1)
    assert chosen(haloconv.plan(X, W, padding=1, kernel="plain")).kernel == "plain"


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format_version": 3, "winners": {}}', '{"format_version": 1, "winners": {"a": 1}}']
)
def test_an_unreadable_file_warns_once_and_is_never_overwritten(path, text):
    path.write_text(text)
    with pytest.warns(RuntimeWarning, match="cannot read the tuning file"):
        call = haloconv.plan(X, W, padding=1)._call
    assert call.choice == planner.choose(call.backend, call.problem, call.target, tuned=False)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeError, match=path.name):
        haloconv.tune(X, W, padding=1)
    assert path.read_text() == text


def test_a_packed_filter_is_refused(path):
    with pytest.raises(ValueError, match="tune with the filter itself"):
        haloconv.tune(X, haloconv.plan(X, W).pack(W))
    assert not path.exists()


def test_the_command_stores_a_winner_for_each_case(path, capsys):
    with pytest.raises(SystemExit) as exit:
        _cli.main(["tune", *["1", "24", "20", "20", "40", "3", "3", "1", "1", "20", "20"], "--device", "cpu"])
    assert exit.value.code == 0
    assert str(path) in capsys.readouterr().out
    assert list(json.loads(path.read_text())["winners"]) == [KEY]


@pytest.mark.gpu
def test_tuning_on_a_gpu(path):
    x, w = torch.from_numpy(X).cuda().half(), torch.from_numpy(W).cuda().half()
    plan = haloconv.tune(x, w, padding=1)
    (winner,) = json.loads(tuning_file.path_for(plan._call.target).read_text())["winners"].values()
    assert (winner["kernel"], winner["settings"]) == (chosen(plan).kernel, chosen(plan).settings)
    assert (plan(x, w).cpu().numpy() == haloconv.conv2d(X, W, padding=1)).all()
