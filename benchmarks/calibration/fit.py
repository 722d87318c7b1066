"""Refits the CUDA cost models to the files of timings, and rewrites their constants in the source. It needs no GPU.

    python benchmarks/calibration/fit.py [MODEL ...] [--check]

For each model it prints the error of its estimates, and the regret: how much slower the choice with the lowest estimate
is than the fastest one timed. It also names the constants that the timings hardly need.
"""

import argparse
import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import timings
from scipy.optimize import least_squares

from haloconv._backends.cuda import direct, fma, image_copy, warp
from haloconv._backends.cuda.gradient import parts, planar, sliding, staged
from haloconv._backends.cuda.halo import cost as halo_cost
from haloconv._backends.cuda.halo.spec import HaloSpec

MODELS = {  # the kind of spec, and the modules that have its constants
    "halo": (HaloSpec, [halo_cost, image_copy]),
    "warp": (warp.WarpSpec, [warp.cost]),
    "direct": (direct.DirectSpec, [direct.cost]),
    "fma": (fma.FmaSpec, [fma]),
    "gradient": (staged.StagedSpec, [staged, parts]),  # these two last, as they build on others
    "planar": (planar.PlanarSpec, [planar]),
    "sliding": (sliding.SlidingSpec, [sliding]),
}
LEVEL = 0.6  # the share of a problem's common error that is forgiven, as it does not change the order
TOO_LOW = 1.5  # such an estimate gets its candidate chosen, so it counts most
STIFFNESS = 0.3  # with which a constant keeps its value where the timings say little
LEAST_WORTH = 0.005  # of the squared error, which a constant should save


class Timings:
    """All families' together, as they compete. Times are logarithms."""

    def __init__(self, records: Sequence[timings.Record]) -> None:
        rows = [(i, choice, time) for i, record in enumerate(records) for choice, time in record.timings if time]
        numbers, self.choices, microseconds = zip(*rows, strict=True)
        self.problems, self.measured = np.unique(numbers, return_inverse=True)[1], np.log(microseconds) + np.log(1e-6)
        self.estimates = np.log([choice.estimate() for choice in self.choices])
        self.fastest = np.full(self.problems.max() + 1, np.inf)
        np.minimum.at(self.fastest, self.problems, self.measured)
        self.weights = np.exp(self.fastest[self.problems] - self.measured)  # the fast ones matter most

    def errors(self) -> np.ndarray:
        error, problems, weights = self.estimates - self.measured, self.problems, self.weights
        error -= LEVEL * (np.bincount(problems, error * weights) / np.bincount(problems, weights))[problems]
        return np.where(error < 0, TOO_LOW, weights) * error

    def regret(self) -> float:
        order = np.lexsort((self.estimates, self.problems))
        chosen = order[np.unique(self.problems[order], return_index=True)[1]]
        return float(np.expm1((self.measured[chosen] - self.fastest).mean()))


class Model:
    """One family's constants, as logarithms."""

    def __init__(self, kind: type, modules: Sequence[ModuleType], data: Timings) -> None:
        self.data, self.rows = data, [i for i, choice in enumerate(data.choices) if isinstance(choice.spec, kind)]
        self.names = [
            (m, name) for m in modules for name, value in vars(m).items() if name.isupper() and type(value) is float
        ]
        self.start = np.log([getattr(module, name) for module, name in self.names])

    def errors(self, constants: np.ndarray) -> np.ndarray:
        """It leaves these constants in force."""
        for (module, name), value in zip(self.names, np.exp(constants).tolist(), strict=True):
            setattr(module, name, value)
        choices = [self.data.choices[i] for i in self.rows]
        for choice in choices:
            vars(choice.spec).pop("rates", None)
        self.data.estimates[self.rows] = np.log([choice.estimate() for choice in choices])
        return np.concatenate([self.data.errors()[self.rows], STIFFNESS * (constants - self.start)])

    def report(self, constants: np.ndarray) -> str:
        self.errors(constants)
        error = (self.data.estimates - self.data.measured)[self.rows]
        return f"error {error.mean():+.1%} +- {error.std():.1%}, regret {self.data.regret():.2%}"

    def hardly_needed(self, fitted: Any) -> Iterator[str]:
        """Constants that could be 0 or 1, one after another, as the others would make up for them."""
        changes = {}
        for (i, (_, name)), value in itertools.product(enumerate(self.names), (0, 1)):
            constants = np.where(np.arange(len(self.names)) == i, 0 if value else -np.inf, fitted.x)
            with contextlib.suppress(ArithmeticError):
                change = self.errors(constants) - fitted.fun
                changes[i, f"{name}={value}"] = np.where(np.arange(len(change)) < len(self.rows), change, 0)
        errors, free = fitted.fun, list(range(len(self.names)))

        def remaining(errors: np.ndarray, without: int | None) -> float:
            columns = fitted.jac[:, [i for i in free if i != without]]
            along = columns.T @ errors
            return float(errors @ errors - along @ np.linalg.solve(columns.T @ columns, along))

        while options := [
            (remaining(errors + change, i), i, text) for (i, text), change in changes.items() if i in free
        ]:
            squares, i, text = min(options)
            if squares > remaining(errors, None) * (1 + LEAST_WORTH):
                return
            errors = errors + changes[i, text]
            free.remove(i)
            yield text

    def fit(self) -> Any:
        most = [1e-9 if name.endswith("_SHARE") else np.inf for _, name in self.names]
        least = [-1e-9 if name.endswith(("SHARPNESS", "ISSUE_CYCLES")) else -np.inf for _, name in self.names]
        return least_squares(self.errors, self.start, bounds=(least, most), ftol=2e-3)

    def write(self, constants: np.ndarray) -> None:
        for (module, name), value in zip(self.names, np.exp(constants), strict=True):
            source = Path(str(module.__file__))
            source.write_text(re.sub(rf"(?m)^{name} = \S+", f"{name} = {float(f'{value:.3g}')}", source.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("--check", action="store_true", help="only say how well today's constants fit")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"there is no model {min(unknown)!r}")
    data = Timings([record for gpu in timings.FILES for record in timings.read(gpu)[1]])
    for name in arguments.models or MODELS:
        model = Model(*MODELS[name], data)
        print(
            f"{name}: {len(model.rows)} timings, {len(model.names)} constants, {model.report(model.start)}", flush=True
        )
        if not arguments.check:
            fitted = model.fit()
            print(f"  hardly needed: {', '.join(model.hardly_needed(fitted)) or 'none'}")
            print(f"  refitted: {model.report(fitted.x)}")
            model.write(fitted.x)


if __name__ == "__main__":
    main()
