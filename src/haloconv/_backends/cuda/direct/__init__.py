"""The family for depthwise layers and others with few channels in a group: a sliding window in registers."""

import math
from collections.abc import Iterator

from haloconv._backends.cuda.common import geometry
from haloconv._backends.cuda.common.alignment import Alignment
from haloconv._backends.cuda.common.operands import why_no_tensor_cores
from haloconv._backends.cuda.common.source import Config
from haloconv._backends.cuda.common.spec import CudaChoice, CudaSpec
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.direct import cost
from haloconv._backends.cuda.direct.window import (
    MOST_REGISTERS,
    THREADS,
    DirectConfig,
    Window,
    quad_windows,
    window_of,
    windows,
)
from haloconv._core.caches import cached
from haloconv._core.problem import Problem

_MOST_FILTER_BYTES = 72 * 1024  # 31x31 taps for a sector of channels
_MOST_INNER_TAPS = 121


class DirectSpec(CudaSpec[DirectConfig]):
    """Its layer has two or three axes."""

    @cached
    def window(self) -> Window:
        return window_of(self.layer, self.config, self.alignment, _MOST_INNER_TAPS)

    @property
    def macros(self) -> str:
        return f"#define QUADS\n#define ARCH {self.target.capability}\n" * self.config.quads

    @property
    def tile(self) -> tuple[int, int, int, int]:
        return self.window.block_channels, self.config.rows, self.config.columns, self.window.filter_channels

    @cached
    def _registers(self) -> int:
        config, window, y = self.config, self.window, self.window.axes[0]
        weights = min((config.rows - 1) * y.stride + 1, y.taps) * window.terms // y.taps * config.channels
        if config.quads:  # two words at each tap, for each group
            weights = weights * window.quad_groups // 2
        return window.registers + (weights if config.rows > 1 else 8)

    @property
    def resident(self) -> int:
        return min(512 // (self._registers + 8), self.target.shared_bytes // self.filter_bytes)

    @property
    def _filter_pitch(self) -> int:
        channels = self.window.block_channels
        return channels + (math.gcd(self.config.channels, 4) if channels % 16 == 0 else 0)

    @cached
    def filter_bytes(self) -> int:
        return 4 * self.layer.terms * self._filter_pitch

    @property
    def fits(self) -> bool:
        most_bytes = min(_MOST_FILTER_BYTES, self.target.shared_bytes)
        return self._registers <= MOST_REGISTERS and self.filter_bytes <= most_bytes

    @cached
    def rates(self) -> cost.Rates:
        return cost.rates(self.window, self.target, self.filter_bytes)

    def constants(self, large: bool) -> Config:
        own = {"RESIDENT_BLOCKS": min(self.resident, 8), "FILTER_PITCH": self._filter_pitch}
        return self.window.constants(large, stages_filters=True) | own

    def _bind(self, problem: Problem) -> "DirectChoice":
        return DirectChoice(self, geometry.as_2d(problem))


class DirectChoice(CudaChoice[DirectSpec]):
    def estimate(self) -> float:
        spec = self.spec
        return cost.seconds(spec.window, spec.rates, spec.target, spec.resident, self.problem)

    @property
    def shape(self) -> tuple[int, int, int]:
        channel_tiles, *_, pixel_tiles = self.spec.window.grid(self.problem)
        return channel_tiles * pixel_tiles, THREADS, self.spec.filter_bytes

    def values(self, large: bool) -> tuple[int, ...]:
        return self.spec.window.values(self.problem, large)


def specs(layer: Problem, target: Target, alignment: Alignment) -> Iterator[DirectSpec]:
    found = [*windows(layer, alignment, _MOST_INNER_TAPS, _MOST_FILTER_BYTES / (4 * layer.terms))]
    if not why_no_tensor_cores(layer, target):
        found += quad_windows(layer, alignment, _MOST_INNER_TAPS)
    for window in found:
        if (spec := DirectSpec("direct", window.layer, target, window.config, window.alignment)).fits:
            yield spec
