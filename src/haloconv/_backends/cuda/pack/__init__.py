"""The packed filter: channels-last, padded to a product's 32 bytes, and in the tensor cores' type."""

import functools
import math
from dataclasses import dataclass

from haloconv._backends.cuda.common import geometry, params
from haloconv._backends.cuda.common.launch import Launch
from haloconv._backends.cuda.common.source import Setting, Struct, stub
from haloconv._core.problem import Axis, Digit, Operand, Problem, ceil_div, round_up
from haloconv._core.strides import widest_run

_THREADS = 128
_MOST_THREAD_TAPS = 27  # a thread holds a unit of each in its registers


def lies_across(weight: Operand) -> bool:
    """Whether its filters are closer together than its channels, as those of a transposed convolution are."""
    return 0 < abs(weight.strides[0]) < abs(weight.strides[1])


@dataclass(frozen=True)
class Packing:
    """[plane][filter][tap][channel]. With three planes, float32 is split into bfloat16 parts.

    In e4m3, a float32 scale for each filter follows.
    """

    operand: str
    planes: int
    filters: int
    taps: int
    channels: int
    subpixel: bool = False  # a 3x3 filter after upsampling, as four 2x2 filters; `filters` and `taps` count those
    tap_places: tuple[int, ...] = ()  # where each tap goes, if not in order
    digits: tuple[Digit, ...] = ()  # in whose order the filters are
    joins_row_taps: bool = False  # so that `taps` counts rows, and `channels` all of one

    @property
    def unit_channels(self) -> int:
        return 4 if self.operand == "tf32" else 8

    @property
    def tap_bytes(self) -> int:
        return 32 * ceil_div(self.channels, self._step_channels)

    @property
    def is_fp8(self) -> bool:
        return self.operand == "e4m3"

    @property
    def _step_channels(self) -> int:
        return 2 * self.unit_channels << self.is_fp8

    @property
    def plane_bytes(self) -> int:
        return self.filters * self.taps * self.tap_bytes

    @property
    def nbytes(self) -> int:
        return self.planes * self.plane_bytes + 4 * self.filters * self.is_fp8

    def __str__(self) -> str:
        kind = "split " * (self.planes > 1) + "subpixel " * self.subpixel + "phased " * bool(self.tap_places)
        kind += self.operand
        return f"{kind} [{self.filters}, {self.taps}, {self.channels}]"

    def launch(self, layer: Problem) -> Launch:
        weight = geometry.with_rows_as_channels(layer.weight) if self.joins_row_taps else layer.weight
        return self._launch(weight, layer.groups)

    @functools.lru_cache(maxsize=256)  # noqa: B019 - a packing is a small value
    def _launch(self, weight: Operand, groups: int) -> Launch:
        # The kernel reads the filter's fields alone. A problem made of nothing else lets all layers share its code.
        axes = tuple(Axis(taps, taps) for taps in weight.shape[2:])
        output = Operand(weight.dtype, (1, weight.shape[0], *[1] * len(axes)), (0,) * len(weight.shape))
        digits = tuple(Digit(d.base, d.axis * bool(d.short), short=d.short) for d in self.digits)
        problem = Problem(axes, weight, weight, output, groups=groups, digits=digits)
        tasks = self.tasks(weight)
        large = params.is_large(problem, tasks.count)
        settings: dict[str, Setting] = {
            **params.layer_constants(problem, large),
            "Operand": self.operand,
            "PLANES": self.planes,
            "THREADS": _THREADS,
            "SUBPIXEL": self.subpixel,
            "Packing": tasks.constants,
        }
        return Launch(
            "haloconv_pack",
            stub("pack/pack.cu", settings),
            self.filters if self.is_fp8 else ceil_div(tasks.count, _THREADS),
            _THREADS,
            _THREADS // 8 * self.is_fp8,
            params.problem_pointers(problem),
            params.problem_values(problem, large) + tasks.values(large),
        )

    def tasks(self, weight: Operand, registers: float = math.inf) -> "Tasks":
        """For threads that may fill so many registers with the filter's elements."""
        matrix = geometry.dense_terms(weight, channels_fastest=False)
        wide = (
            matrix is not None
            and not (weight.folds or self.tap_places)
            and self.taps <= _MOST_THREAD_TAPS
            and self.taps * self.unit_channels * max(weight.item_bytes, 3) <= 4 * registers  # some halves get unpacked
            and self.channels % self._step_channels == 0
            and widest_run(matrix, 1) >= min(16 // weight.item_bytes, self.unit_channels)
        )
        return Tasks(self, weight, round_up(self.channels, self._step_channels) // self.unit_channels, wide)


@dataclass(frozen=True)
class Tasks:
    """How `tasks.cuh` cuts up the packing of a filter."""

    packing: Packing
    weight: Operand
    units: int  # of a tap
    has_wide_loads: bool

    @property
    def thread_taps(self) -> int:
        return math.prod(self.weight.shape[2:]) if self.has_wide_loads or self.packing.subpixel else 1

    @property
    def count(self) -> int:
        return self.weight.shape[0] * math.prod(self.weight.shape[2:]) // self.thread_taps * self.units

    @property
    def constants(self) -> Struct:
        return Struct(
            {
                "WIDE_LOADS": self.has_wide_loads,
                "THREAD_TAPS": self.thread_taps,
                "ACROSS_FILTERS": lies_across(self.weight),
                "FILTERS_FASTEST": abs(self.weight.strides[0]) == 1,
                "REORDERS_TAPS": bool(self.packing.tap_places),
                "TAP_PLACE": self.packing.tap_places or (0,),
            }
        )

    def values(self, large: bool) -> tuple[int, ...]:
        """The fields of `Packer`."""
        return *params.divisors((self.units, self.weight.shape[0]), large), self.count, self.packing.plane_bytes
