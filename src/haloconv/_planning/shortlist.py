"""The few specs of a layer, among which every size chooses. So a new size is quick to plan, and rarely compiles.

The layer is tried at some sizes of all kinds, the probes. Each probe's best candidates are costed at all the others,
and the list is the few that together come nearest to every probe's best. It depends on the layer and the target alone.
"""

import dataclasses
import functools
import importlib
import io
import math
import operator
import pickle
import threading
import weakref
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, cast

import numpy as np

from haloconv._backends import MOST_WORKSPACE, Backend, Search, Spec
from haloconv._core import disk_cache, forks
from haloconv._core.layers import Layer, sized
from haloconv._core.problem import FilterGradient, Problem

# Networks trade pixels for channels, so that an image's side times its channels, its breadth, stays within a band.
# A probe outside its band counts less, by the square of how far it is out.
_CLASSIFIERS, _GENERATORS, _ANY = (2_000, 20_000), (20_000, 150_000), (2_000, 150_000)
_CLASSIFIED = [(side, side) for side in (7, 14, 28, 56, 112, 224)]
_ODD = [(13, 13), (19, 19), (27, 27), (55, 55), (51, 75), (135, 241)]
_IMAGES = (  # sizes, their batch, band and weight
    (_CLASSIFIED, 16, _CLASSIFIERS, 0.5),
    (_CLASSIFIED, 32, _CLASSIFIERS, 0.5),
    ([(side, side) for side in (8, 16, 32, 64, 128)], 2, _GENERATORS, 0.6),
    ([(64, 64), (104, 72), (128, 96), (256, 256), (416, 288), (512, 512), (1024, 1024)], 1, _GENERATORS, 0.6),
    (_ODD, 1, _ANY, 0.3),
    ([(19, 19)], 16, _ANY, 0.3),
    ([(38, 38)], 8, _ANY, 0.3),
    ([(45, 45)], 4, _ANY, 0.12),
    ([(4, 4)], 64, _CLASSIFIERS, 0.3),  # where generators start
    ([(14, 14), (28, 28)], 16, (50, 600), 0.3),  # small networks
)
# On one small image, a layer of one tap is so short that each microsecond counts. Only it follows global pooling.
_ONE_TAP = ((_CLASSIFIED, 1, _CLASSIFIERS, 1), ([(1, 1)], 16, (256, 4096), 0.6))
_MORE_TAPS = ((_CLASSIFIED, 1, _CLASSIFIERS, 0.5),)
_VOLUMES = (  # video at 480p and 720p, and upright; scans; and clips for classifiers
    ([(4, 30 << i, 52 << i) for i in range(5)], 1, _GENERATORS, 1),
    ([(4, 45 << i, 80 << i) for i in range(4)], 1, _GENERATORS, 0.5),
    ([(8, 26 << i, 15 << i) for i in range(5)], 1, _GENERATORS, 0.7),
    ([(side,) * 3 for side in (8, 16, 32, 64, 128)], 1, _CLASSIFIERS, 0.5),
    ([(10, 12, 12), (20, 24, 24), (9, 21, 19)], 2, _CLASSIFIERS, 0.3),  # the inner levels of a scan's U-Net
    ([(11, 22, 22)], 8, _ANY, 0.15),
    ([(13, 45, 45), (24, 50, 50)], 1, _ANY, 0.15),
    ([(8, *size) for size in _CLASSIFIED], 4, _CLASSIFIERS, 0.2),
)
# Batches of small images that fill large tiles, and are too large to copy at once.
_TRAINING_IMAGES = ([(7, 7), (14, 14)], 256, _CLASSIFIERS, 0.25)
_TRAINING_VOLUMES = ([(7, 13, 13)], 64, _CLASSIFIERS, 0.25)
_LEAST_WEIGHT = 0.1  # a probe with less is left out
_UNALIGNED_WEIGHT = 0.4
_BEST_OF_A_PROBE = 4
_LEAST_GAIN = 0.003  # of the mean time, for which one more kernel is worth compiling


def probes_of(layer: Layer) -> Iterator[tuple[Problem, float]]:
    """With their weights. The last has the worst alignment, so that a spec that runs it runs anything."""
    forward, rank = layer.forward if isinstance(layer, FilterGradient) else layer, len(layer.axes)
    channels = max(forward.input.shape[1], forward.output.shape[1] / layer.axes[-1].stride)
    channels = min(max(channels, 8), 4096)  # so that some probes are left
    # A video's layer with no padding has had it added before, so that its output has the usual size.
    margins = [(axis.window - 1) * (rank == 3 and not axis.is_padded) for axis in layer.axes]

    groups = _VOLUMES if rank == 3 else (*(_ONE_TAP if layer.taps == 1 else _MORE_TAPS), *_IMAGES)
    training = [_TRAINING_IMAGES] * (rank == 2) + [_TRAINING_VOLUMES] * (rank == 3 and forward is not layer)
    for group, batch, (least, most), full_weight in (*groups, *training):
        for sizes in group:
            breadth = math.sqrt(sizes[-2] * sizes[-1]) * channels
            if (weight := full_weight * min(breadth / least, most / breadth, 1) ** 2) >= _LEAST_WEIGHT:
                own = [math.prod(sizes)] if rank == 1 else sizes
                yield sized(layer, batch, [*map(operator.add, own, margins)]), weight
    odd = (5, 77, 333)[-rank:] if rank > 1 else (77 * 333,)
    sample_bytes = math.prod(odd) * layer.input.shape[1] * layer.input.item_bytes
    batch = 2 + MOST_WORKSPACE // max(sample_bytes, 1)  # too many samples to copy to the workspace
    yield sized(layer, batch, odd, aligned=False), _UNALIGNED_WEIGHT


def _covering(times: np.ndarray, weights: np.ndarray, count: int) -> list[int]:
    """Rows whose least time in each column has a low weighted mean: greedily, and then by swaps."""

    def best_beside(rows: list[int]) -> tuple[int, float]:
        # Rounded, so that no machine's last digits can change the list.
        means = (np.minimum(times, times[rows].min(0, initial=np.inf)) @ weights).round(6)
        return int(means.argmin()), float(means.min())

    rows: list[int] = []
    mean = math.inf
    while len(rows) < count and (found := best_beside(rows))[1] < mean - _LEAST_GAIN:
        rows.append(found[0])
        for _ in range(2 * len(rows)):
            rows.pop(0)
            row, mean = best_beside(rows)
            rows.append(row)
    return sorted(set(rows))


def pool_of(backend: Backend, probes: Iterable[Problem], target: Any, families: tuple[str, ...]) -> list[Spec]:
    pool: dict[Spec, None] = {}
    for probe in probes:
        choices = [choice for name in families for choice in backend.candidates(name, probe, target, Search(False))]
        choices.sort(key=lambda choice: choice.seconds)
        pool.update({choice.spec: None for choice in choices[:_BEST_OF_A_PROBE] if choice.spec})
    return list(pool)


def _listed(backend: Backend, layer: Layer, target: Any, families: tuple[str, ...]) -> tuple[tuple[Spec, ...], float]:
    probes, weights = zip(
        *((backend.restated(probe, target), weight) for probe, weight in probes_of(layer)), strict=True
    )
    if not (specs := pool_of(backend, probes, target, families)):
        return (), math.inf
    seconds = [[choice.seconds if (choice := spec.bind(probe)) else math.inf for probe in probes] for spec in specs]
    times, shares = np.log(seconds), np.array(weights) / sum(weights)
    regrets = np.minimum(times, 100) - np.minimum(times, 100).min(0)
    rows = _covering(regrets + regrets**2, shares, backend.MOST_SPECS)  # one cliff is worse than several slopes
    return tuple(specs[row] for row in rows), float(times[rows].min(0) @ shares)


class _FieldPickler(pickle.Pickler):
    """Leaves out what a dataclass has cached, such as a hash, which another process would work out differently."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) or not dataclasses.is_dataclass(value):
            return NotImplemented
        return type(value), tuple(getattr(value, field.name) for field in dataclasses.fields(value))


def _pickled(value: Any) -> bytes:
    _FieldPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _pickled_list(backend_module: str, *arguments: Any) -> bytes:
    return _pickled(_listed(cast(Backend, importlib.import_module(backend_module)), *arguments))


_being_made = weakref.WeakValueDictionary[str, Any]()  # a lock for each key


@functools.lru_cache(maxsize=512)
def shortlist(backend: Backend, layer: Layer, target: Any, families: tuple[str, ...]) -> tuple[tuple[Spec, ...], float]:
    """The specs, and the weighted mean of the logarithm of their seconds; infinite if they cannot run every probe.

    Making a list takes a good part of a compile's time, so it is stored as kernels are.
    """

    def make() -> bytes:
        from haloconv._planning import helpers  # here, to keep `import haloconv` quick

        if helpers.is_in_job():
            return helpers.call(_pickled_list, _pickled((cast(ModuleType, backend).__name__, layer, target, families)))
        return _pickled(_listed(backend, layer, target, families))

    key = repr((disk_cache.source_digest(), layer, target, families))
    with forks.held_off(), _being_made.setdefault(key, threading.Lock()):
        specs, mean = pickle.loads(disk_cache.cached(key, make))
    return specs, mean
