"""The tuning file of one device: for each problem that was tuned, the kernel and settings that were fastest.

Unlike compiled kernels these cost the user time to make, so the format has a version, and older ones are migrated.
"""

import functools
import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from haloconv._backends import Choice
from haloconv._core import disk_cache
from haloconv._core.errors import BackendError
from haloconv._core.problem import FilterGradient, Operand, Problem, Transposed

FORMAT_VERSION = 2

# What format 1 called the CUDA kernels' settings and loaders.
_FORMER_NAMES = {
    "channel_teams": "channel_consumers",
    "team_channels": "consumer_channels",
    "team_pixels": "consumer_pixels",
    "filter_teams": "filter_warpgroups",
    "column_teams": "column_warpgroups",
    "copy engine": "TMA",
    "copy engine, rewritten in place": "TMA, rewritten",
    "copy engine and threads": "TMA, transposed",
    "async copies": "cp.async",
}


def path_for(target: object) -> Path:
    name = re.sub(r" SMs$", " multiprocessors", str(target))  # as the files have always been named
    return disk_cache.directory() / "tuning" / f"{re.sub(r'[^a-z0-9]+', '-', name.lower()).strip('-')}.json"


def _describe(name: str, operand: Operand) -> str:
    return f"{name}={operand.dtype}{list(operand.shape)}/{list(operand.strides)}@{operand.alignment}".replace(" ", "")


def key_for(problem: Problem, kernel: str | None = None) -> str:
    """Part of the format. It leaves out the bias and the activation, which cost every kernel the same.

    The winner within one family, `kernel`, has a key of its own, so that it does not displace the overall one.
    """
    arrays = {"input": problem.input, "weight": problem.weight, "residual": problem.residual, "output": problem.output}
    axes = (f"{a.stride}:{a.dilation}:{a.pad_before}:{a.pad_after}:{a.mode}" for a in problem.axes)
    return " ".join(
        [
            *(_describe(name, operand) for name, operand in arrays.items() if operand),
            f"axes={','.join(axes)} groups={problem.groups} precision={problem.precision}",
            *["batch_invariant"] * problem.batch_invariant,
            *["fp8"] * problem.allows_fp8,
            *["prologue"] * bool(problem.prologue),
            *["upsample"] * problem.upsamples,
            *["moments"] * problem.wants_moments,
            *["transposed"] * isinstance(problem, Transposed),
            *["filter_gradient"] * isinstance(problem, FilterGradient),
            *[f"kernel={kernel}"] * (kernel is not None),
        ]
    )


def _renamed(value: Any) -> Any:
    if isinstance(value, dict):  # a transposed convolution has settings for each phase
        return {_renamed(name): _renamed(each) for name, each in value.items()}
    return _FORMER_NAMES.get(value, value) if isinstance(value, str) else value


def read(path: Path) -> dict[str, Any]:
    """The whole document in today's format, or an empty one if there is no file."""
    try:
        document = json.loads(path.read_bytes())
        if document["format_version"] not in (1, FORMAT_VERSION):
            raise ValueError(f"its format_version is {document['format_version']!r}, not 1 or {FORMAT_VERSION}")
        for winner in document["winners"].values():
            if not isinstance(winner["kernel"], str) or not isinstance(winner["settings"], dict):
                raise ValueError(f"{winner!r} is no winner")
            if document["format_version"] == 1:
                winner["settings"] = _renamed(winner["settings"])
    except (FileNotFoundError, NotADirectoryError):
        return {"format_version": FORMAT_VERSION, "winners": {}}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise BackendError(f"cannot read the tuning file {path}: {error}; upgrade haloconv or move the file") from error
    return dict(document, format_version=FORMAT_VERSION)


@functools.lru_cache(maxsize=16)
def _winners(path: Path) -> Mapping[str, Any]:
    if not os.path.exists(path):  # or its folder is shut, of which storing a kernel warns
        return {}
    try:
        return dict(read(path)["winners"])
    except BackendError as error:
        warnings.warn(f"{error}. Until then, calls are not tuned.", RuntimeWarning, stacklevel=2)
        return {}


def record(problem: Problem, target: object, choice: Choice, seconds: float, kernel: str | None = None) -> None:
    from filelock import FileLock  # here, to keep `import haloconv` quick

    path = path_for(target)
    winner = {"kernel": choice.kernel, "settings": choice.settings, "microseconds": round(seconds * 1e6, 3)}
    try:
        with FileLock(path.with_suffix(".lock")):
            document = read(path)  # afresh, to keep what other processes have added
            document["device"] = str(target)
            document["winners"][key_for(problem, kernel)] = winner
            disk_cache.write_atomically(path, json.dumps(document, indent=1).encode() + b"\n")
    except OSError as error:
        raise BackendError(
            f"cannot write the tuning file {path} ({error}); set HALOCONV_CACHE_DIR to another folder"
        ) from error
    _winners.cache_clear()


def winner(problem: Problem, target: object, kernel: str | None = None) -> Mapping[str, Any]:
    """Its "kernel" and "settings"; empty if the problem was not tuned."""
    winners = _winners(path_for(target))
    return (winners and (winners.get(key_for(problem, kernel)) or winners.get(key_for(problem)))) or {}
