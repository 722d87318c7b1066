"""What users wrote and stored with a release goes on working. Never renew the files read here; a release adds to them.

0d3c81ed wrote the pickled model and tuning/, of format 1. f43a287 wrote tuning_2/, which has the same winners.
"""

import json
import shutil
from pathlib import Path

import pytest
import surface
import torch
from tuned_cases import CASES, CPU

import haloconv
from haloconv import _backends
from haloconv._backends.cuda.common.target import CARDS
from haloconv._planning import planner, tuning_file

HERE = Path(__file__).parent
SURFACE = json.loads((HERE / "surface.json").read_text())

# Each stored winner's kernel, and what `explain` says of it.
WINNERS = {
    "tma": ("wgmma", "64 channels x 8 x 10 pixels, 64 deep", "by TMA, in"),
    "rewriting": ("wgmma", "64 channels x 8 x 10 pixels, 64 deep", "by TMA, rewritten"),
    "transposing": ("wgmma", "64 channels x 8 x 16 pixels, 64 deep", "by TMA, transposed"),
    "async": ("wgmma", "64 channels x 8 x 10 pixels, 64 deep", "by cp.async"),
    "registers": ("wgmma", "64 channels x 64 pixels, 64 deep", "by registers", "stream-K"),
    "warp": ("warp", "16 channels x 32 pixels, 32 deep"),
    "direct": ("direct", "16 channels x 4 x 1 pixels, 1 deep"),
    "fma": ("fma", "16 channels x 128 pixels, 8 deep"),
    "transposed": ("wgmma", "64 channels x 8 x 10 pixels, 64 deep"),
    "gradient": ("wgmma", "128 filters x 192 channels and taps, 64 pixels deep", "22 parts"),
    "gradient_product": ("warp", "32 filters x 32 channels and taps, 16 pixels deep", "56 parts"),
    "mma": ("mma", "16 channels x 256 pixels, 16 deep"),
    "cpu": ("tiled", "4x56 positions by 64 filters"),
    "cpu_unfolded": ("tiled", "20x20 positions by 20 filters"),
}


def planned(name):
    place, case = CASES[name]
    backend, target = ("cpu", CPU) if place == "cpu" else ("cuda", CARDS[place])
    return case.problem, target, planner.choose(_backends.load(backend), case.problem, target)


def is_the_winner(name):
    (kernel, *phrases), choice = WINNERS[name], planned(name)[2]
    return choice.kernel == kernel and all(phrase in " ".join(choice.explain().values()) for phrase in phrases)


@pytest.fixture(params=["tuning", "tuning_2"])
def install_tuning(request, tmp_path, monkeypatch):
    """And the planner prefers its slowest candidates, so that no refit can make it find a winner by itself."""
    monkeypatch.setattr(planner, "_seconds", lambda choice: -choice.seconds)
    monkeypatch.setenv("HALOCONV_CACHE_DIR", str(tmp_path / "empty"))

    def install():
        shutil.copytree(HERE / request.param, tmp_path / "tuned" / "tuning")
        monkeypatch.setenv("HALOCONV_CACHE_DIR", str(tmp_path / "tuned"))

    return install


@pytest.mark.parametrize("name", CASES)
def test_a_stored_winner_steers_the_plan(name, install_tuning):
    assert not is_the_winner(name)
    install_tuning()
    assert is_the_winner(name)


def test_stored_winners_outlast_further_tuning(install_tuning):
    install_tuning()
    problem, target, choice = planned("fma")
    tuning_file.record(problem.with_batch(7), target, choice, 1e-6)
    assert len(json.loads(tuning_file.path_for(target).read_text())["winners"]) == 12
    assert all(map(is_the_winner, CASES))


def test_a_pickled_patched_model_runs_on_haloconv(launches, exact_pytorch):
    model, input = torch.load(HERE / "patched_model.pt", weights_only=False), torch.randn(2, 2, 5, 4)
    with torch.no_grad():
        result = model(input)
        assert len(launches) == 3 and haloconv.torch.report(model) == {}
        torch.testing.assert_close(result, haloconv.torch.unpatch(model)(input))
    assert len(launches) == 3


def test_public_signatures_only_grow():
    """A function may gain keywords, at its end."""
    present = surface.signatures()
    for name, released in SURFACE["signatures"].items():
        assert name in present
        assert present[name] == released or present[name].startswith(released[:-1] + ", "), name


def test_flags_only_grow():
    present = surface.flags()
    for command, released in SURFACE["flags"].items():
        assert set(released.split()) <= set(present[command].split()), command


def test_saved_columns_only_grow(tmp_path, one_thread):
    present = surface.saved_columns(tmp_path)
    for file, released in SURFACE["columns"].items():
        assert (
            present[file].startswith(released)
            if file.endswith(".csv")
            else set(released.split()) <= set(present[file].split())
        ), file
