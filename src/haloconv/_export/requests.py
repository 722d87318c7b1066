"""What a C caller asks for: `haloconv_problem` in c/haloconv.h, as Python has it."""

import re
import struct
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from haloconv._arguments.describe import describe
from haloconv._arguments.fusion import activation_of
from haloconv._arrays import Device
from haloconv._arrays.numpy import NUMPY
from haloconv._bench.cases import OPERATIONS, PER_AXIS, Case, Mode, Storage
from haloconv._core.errors import ArgumentError
from haloconv._core.problem import ITEM_BYTES, MAX_ALIGNMENT, PRECISIONS, DType, Problem
from haloconv._core.strides import channels_last_order, dense_strides, telling_strides

# A key has places in these and in OPERATIONS and PRECISIONS, which are the values of the header's enumerations.
DTYPES = ("float32", "float16", "bfloat16")
ORDERS = ("channels_first", "channels_last", "taps_first")
KEY = struct.Struct("<33i36s")  # `Key` in c/problem.h

_ACTIVATION = re.compile(r"([a-z0-9_]+)(?::(-?[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?))?")
_MOST_ACTIVATION_LETTERS = 35


class Epilogue(NamedTuple):
    bias: bool = False
    residual: bool = False
    activation: str = ""  # as the C caller spells it: "silu", or "leaky_relu:0.2"

    def activation_option(self, argument: str = "activation") -> Any:
        if not self.activation:
            return None
        match = _ACTIVATION.fullmatch(self.activation)
        if not match or len(self.activation) > _MOST_ACTIVATION_LETTERS:
            raise ArgumentError(
                f"{argument}={self.activation!r} must be like silu or leaky_relu:0.2, "
                f"in at most {_MOST_ACTIVATION_LETTERS} characters"
            )
        return activation_of((match[1], float(match[2])) if match[2] else match[1], argument)


def _axes(order: str, ndim: int) -> tuple[int, ...]:
    return (tuple(range(ndim)), channels_last_order(ndim), (*range(2, ndim), 1, 0))[ORDERS.index(order)]


@dataclass(frozen=True)
class Request:
    case: Case  # for its operation and its sizes
    dtype: DType
    filter_dtype: DType
    precision: str
    orders: tuple[str, ...]  # of the input, the filter and the output
    filter_misalignment: int = 0  # bytes
    epilogue: Epilogue = Epilogue()  # noqa: RUF009 - a tuple

    def __post_init__(self) -> None:
        self.problem()  # what the library refuses is told before any planning, and with a log's line

    @staticmethod
    def of(case: Case, mode: Mode, epilogue: Epilogue) -> "Request":
        # ggml's CONV_2D writes channels-first whatever it reads.
        orders = (ORDERS[1], ORDERS[2], ORDERS[0]) if case.cwhn else (ORDERS[mode.channels_last],) * 3
        misalignment = case.weight_offset * ITEM_BYTES[mode.weight_dtype] % MAX_ALIGNMENT
        return Request(case, mode.dtype, mode.weight_dtype, mode.precision, orders, misalignment, epilogue)

    @property
    def storage(self) -> dict[str, Storage]:
        """By the names of `Problem.arrays`."""
        shapes = self.case.shapes
        input, weight, output = (_axes(order, self.case.rank + 2) for order in self.orders)
        offset = self.filter_misalignment // ITEM_BYTES[self.filter_dtype]
        arrays = {
            "input": Storage(self.dtype, shapes[0], input),
            "weight": Storage(self.filter_dtype, shapes[1], weight, offset),
            "output": Storage(self.dtype, shapes[2], output),
        }
        if self.epilogue.bias:
            arrays["bias"] = Storage(self.dtype, shapes[2][1:2], (0,))
        if self.epilogue.residual:
            arrays["residual"] = arrays["output"]
        return arrays

    def problem(self) -> Problem:
        if self.case.op == "filter_gradient" and (any(self.epilogue) or self.dtype != self.filter_dtype):
            raise ArgumentError(f"{self.case.label} is a filter gradient, which takes one dtype and no epilogue")
        options = self.case.options(Mode("", self.dtype, self.filter_dtype))
        options = options._replace(precision=self.precision, activation=self.epilogue.activation_option())
        views = {name: storage.view(Device("cpu")) for name, storage in self.storage.items()}
        return describe(NUMPY, views, options)[0]

    def in_plainest_orders(self) -> "Request":
        """Axes of one element can make two orders the same. The ggml adapter, which sees strides, names the first."""

        def first(shape: tuple[int, ...], given: str) -> str:
            strides = [telling_strides(shape, dense_strides(shape, _axes(order, len(shape)))) for order in ORDERS]
            return ORDERS[strides.index(strides[ORDERS.index(given)])]

        return replace(self, orders=tuple(map(first, self.case.shapes, self.orders)))

    @property
    def key(self) -> bytes:
        case, unused = self.case, (0,) * (3 - self.case.rank)
        per_axis = case.sizes, case.taps, *(getattr(case, name) for name in PER_AXIS)
        return KEY.pack(
            *(OPERATIONS.index(case.op), case.rank, case.n, case.c, case.k, case.groups),
            *(value for values in per_axis for value in values + unused),
            *(DTYPES.index(self.dtype), DTYPES.index(self.filter_dtype), PRECISIONS.index(self.precision)),
            *map(ORDERS.index, self.orders),
            *(self.filter_misalignment, self.epilogue.bias, self.epilogue.residual),
            self.epilogue.activation.encode(),
        )
