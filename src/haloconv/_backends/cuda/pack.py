"""The packed filter: channels-last, padded to a product's 32 bytes, and in the tensor cores' type."""

import math
from dataclasses import dataclass

from haloconv._backends.cuda import geometry, params
from haloconv._backends.cuda.launch import Launch
from haloconv._backends.cuda.source import Setting, stub
from haloconv._problem import Axis, Operand, Problem, ceil_div

_THREADS = 128
_MOST_THREAD_TAPS = 25  # a thread holds a unit of each in its registers


@dataclass(frozen=True)
class Packing:
    """[plane][filter][tap][channel]. With three planes, float32 is split into bfloat16 parts."""

    operand: str
    planes: int
    filters: int
    taps: int
    channels: int
    subpixel: bool = False  # a 3x3 filter after upsampling, as four 2x2 filters; `filters` and `taps` count those

    @property
    def unit_channels(self) -> int:
        return 4 if self.operand == "tf32" else 8

    @property
    def tap_bytes(self) -> int:
        return 32 * ceil_div(self.channels, 2 * self.unit_channels)

    @property
    def plane_bytes(self) -> int:
        return self.filters * self.taps * self.tap_bytes

    @property
    def nbytes(self) -> int:
        return self.planes * self.plane_bytes

    def __str__(self) -> str:
        kind = "split " * (self.planes > 1) + "subpixel " * self.subpixel + self.operand
        return f"{kind} [{self.filters}, {self.taps}, {self.channels}]"

    def launch(self, weight: Operand) -> Launch:
        # The kernel reads the filter's fields alone. A problem made of nothing else lets all layers share its code.
        axes = tuple(Axis(taps, taps) for taps in weight.shape[2:])
        output = Operand(weight.dtype, (1, weight.shape[0], *[1] * len(axes)), (0,) * len(weight.shape))
        problem = Problem(axes, weight, weight, output)
        matrix = geometry.dense_terms(weight, channels_fastest=False)
        wide = (
            matrix is not None
            and self.taps <= _MOST_THREAD_TAPS
            and self.channels % (2 * self.unit_channels) == 0
            and geometry.widest_run(matrix, 1) >= min(16 // weight.item_bytes, self.unit_channels)
        )
        thread_taps = math.prod(weight.shape[2:]) if wide or self.subpixel else 1
        tasks = weight.shape[0] * math.prod(weight.shape[2:]) // thread_taps * self.tap_bytes // 16
        large = params.is_large(problem, tasks)
        settings: dict[str, Setting] = {
            **params.problem_settings(problem, large),
            "Operand": self.operand,
            "PLANES": self.planes,
            "THREADS": _THREADS,
            "SUBPIXEL": self.subpixel,
            "WIDE_LOADS": wide,
            "THREAD_TAPS": thread_taps,
        }
        own = (*params.divisor(self.tap_bytes // 16, large), tasks, self.plane_bytes)
        values = params.problem_values(problem, large) + own
        return Launch("haloconv_pack", stub("pack.cu", settings), ceil_div(tasks, _THREADS), _THREADS, 0, values)
