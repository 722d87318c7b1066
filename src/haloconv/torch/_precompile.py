"""Compiles a graph's CUDA kernels side by side before its first call, which would compile them one after another.

It plans each convolution for the arrays that it expects. A wrong guess costs a compile in that call, and nothing else.
"""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from haloconv import _backends
from haloconv._arguments.describe import describe
from haloconv._arguments.options import Options, kernel_from_environment
from haloconv._arrays import Device, View
from haloconv._arrays.torch import TORCH, allows_tf32
from haloconv._backends import cuda
from haloconv._backends.cuda import norm as norm_launches
from haloconv._backends.cuda.common import geometry
from haloconv._backends.cuda.common.launch import Launch
from haloconv._core import forks
from haloconv._core.errors import ArgumentError
from haloconv._core.problem import MAX_ALIGNMENT, Operand, Problem
from haloconv._core.strides import dense_strides, telling_strides
from haloconv._planning import helpers, planner
from haloconv._planning.transposed_choice import Phased
from haloconv.torch._nodes import example, hint

Norm = tuple[int | None, View | None, View | None, float]  # a GroupNorm's groups, weight, bias and eps


class Expected(NamedTuple):
    """A convolution that the graph will run; or without options, only the norm before one."""

    views: Mapping[str, View]
    options: Options | None
    norm_before: Norm | None = None  # whose statistics no earlier convolution gathers
    norm_after: Norm | None = None


def view_with(dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], device: Any) -> View:
    return View(
        str(dtype).removeprefix("torch."), shape, strides, Device(device.type, device.index or 0), MAX_ALIGNMENT
    )


def view_of(node: Any, order: tuple[int, ...] | None = None, dtype: Any = None) -> View:
    """As a node's example is, or a fake tensor, but for what is given."""
    tensor = example(node)
    shape = tuple(hint(size) or 0 for size in tensor.shape)
    strides = dense_strides(shape, order) if order else tuple(map(hint, tensor.stride()))
    return view_with(dtype or tensor.dtype, shape, strides, tensor.device)


def float32_view(shape: tuple[int, ...], beside: View) -> View:
    return replace(beside, dtype="float32", shape=shape, strides=dense_strides(shape, range(len(shape))))


def problem_of(expected: Expected) -> Problem:
    """It raises what the call itself would."""
    assert expected.options is not None
    input = expected.views["input"]
    default = "tf32" if (input.dtype, input.device.kind) == ("float32", "cuda") and allows_tf32() else "fp32"
    precision, wants_moments = expected.options.precision or default, expected.norm_after is not None
    return describe(TORCH, expected.views, expected.options._replace(precision=precision, wants_moments=wants_moments))[
        0
    ]


def _norm_launches(norm: Norm, image: View, gathered: bool, target: Any) -> Iterator[Launch]:
    groups, *affine, eps = norm
    operand = Operand(image.dtype, image.shape, telling_strides(image.shape, image.strides))  # type: ignore[arg-type]
    if not gathered and (rows := geometry.with_one_row(operand)):
        yield norm_launches.gather_moments(rows, target)[0]
    weight, bias = (Operand(view.dtype, (1,), (1,)) if view else None for view in affine)  # type: ignore[arg-type]
    yield norm_launches.join_moments((1, groups or 1, 1), 1, groups, weight, bias, eps)


def _launches(expected: Expected, problem: Problem | None, target: Any) -> Iterator[Launch]:
    if expected.norm_before:
        yield from _norm_launches(expected.norm_before, expected.views["input"], False, target)
    if problem is None:
        return
    choice: Any = planner.choose(_backends.load("cuda"), problem, target, kernel_from_environment())
    parts: list[Any] = (
        [choice.regrouping, *(part for _, part in choice.parts)] if isinstance(choice, Phased) else [choice]
    )
    yield from (launch for part in parts if part for launch in part.launches)
    if expected.norm_after:
        gathered = bool(getattr(choice, "moment_parts", 0))
        yield from _norm_launches(expected.norm_after, expected.views["output"], gathered, target)


@forks.held_off()
def _start(expected: Expected, run: Callable[[Callable[[], None]], object]) -> None:
    """PyTorch's settings are read on this thread, wherever `run` does the rest."""
    device = expected.views["input"].device
    if device.kind != "cuda" or not all(all(view.shape) for view in expected.views.values()):
        return

    def job() -> None:
        with contextlib.suppress(ArgumentError):
            cuda.start_compiling(launches, device.ordinal)

    with contextlib.suppress(ArgumentError):  # the call itself will raise it
        launches = _launches(expected, expected.options and problem_of(expected), cuda.target(device.ordinal))
        run(job)


def precompile(convolutions: Iterable[Expected]) -> None:
    """It does not wait for the compiler; a call that needs a kernel does."""
    for each in convolutions:
        _start(each, operator.call)


def precompile_aside(convolution: Expected) -> None:
    """Nor does this wait for the planner. It is for Inductor, which also counts on starting further Pythons."""
    _start(convolution, helpers.submit)
