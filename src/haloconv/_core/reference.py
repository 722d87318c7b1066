"""The float64 oracle, and the bound within which each element must agree with it. Arrays are in N C ... order."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv._core.pointwise import Pointwise
from haloconv._core.problem import Axis, FilterGradient, Problem, Transposed

NUMPY_PADDING: dict[str, Any] = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_ROUNDOFF = {"float32": 2.0**-24, "tf32": 2.0**-11, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_SMALLEST = {"float32": 2.0**-149, "float16": 2.0**-24, "bfloat16": 2.0**-133}


def _padded(input: np.ndarray, axes: tuple[Axis, ...]) -> np.ndarray:
    padded = np.asarray(input, np.float64)
    for i, axis in enumerate(axes, start=2):
        padded = padded.repeat(axis.upsample, i)
        widths = [(axis.pad_before, axis.pad_after) if j == i else (0, 0) for j in range(padded.ndim)]
        padded = np.pad(padded, widths, NUMPY_PADDING[axis.mode])
    return padded


def _windows(axes: tuple[Axis, ...], counts: Sequence[int]) -> Iterator[tuple[Any, Any]]:
    """Each tap's index in a filter, and that of the pixels under it as the filter takes so many strides."""
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        parts = zip(tap, axes, counts, strict=True)
        yield (
            (..., *tap),
            (..., *(slice(t * a.dilation, t * a.dilation + (n - 1) * a.stride + 1, a.stride) for t, a, n in parts)),
        )


def convolve(input: np.ndarray, weight: np.ndarray, axes: tuple[Axis, ...], groups: int = 1) -> np.ndarray:
    """The bare sums: one matrix product for each tap."""
    padded, sizes = _padded(input, axes), [axis.out_size for axis in axes]
    batch, (filters, channels) = len(padded), weight.shape[:2]
    sums = np.zeros((batch, groups, filters // groups, math.prod(sizes)))
    for tap, window in _windows(axes, sizes):
        pixels = padded[window].reshape(batch, groups, channels, sums.shape[-1])
        with np.errstate(invalid="ignore"):
            sums += np.asarray(weight[tap], np.float64).reshape(groups, -1, channels) @ pixels
    return sums.reshape(batch, filters, *sizes)


def convolve_transposed(input: np.ndarray, weight: np.ndarray, axes: tuple[Axis, ...], groups: int = 1) -> np.ndarray:
    """Each tap adds the whole input to its place in the output. What no input reaches stays zero."""
    batch, filters = len(input), groups * weight.shape[1]
    sums = np.zeros((batch, filters, *(a.pad_before + a.out_size + max(a.pad_after, 0) for a in axes)))
    pixels = np.asarray(input, np.float64).reshape(batch, groups, len(weight) // groups, math.prod(input.shape[2:]))
    for tap, window in _windows(axes, input.shape[2:]):
        matrices = np.asarray(weight[tap], np.float64).reshape(groups, -1, weight.shape[1]).swapaxes(1, 2)
        with np.errstate(invalid="ignore"):
            sums[window] += (matrices @ pixels).reshape(batch, filters, *input.shape[2:])
    kept: Any = [slice(axis.pad_before, axis.pad_before + axis.out_size) for axis in axes]
    return sums[(..., *kept)]


def filter_gradient(input: np.ndarray, gradient: np.ndarray, axes: tuple[Axis, ...], groups: int = 1) -> np.ndarray:
    def by_group(image: np.ndarray) -> np.ndarray:
        return np.asarray(image, np.float64).swapaxes(0, 1).reshape(groups, image.shape[1] // groups, -1)

    padded, rows = _padded(input, axes), by_group(gradient)
    sums = np.empty((gradient.shape[1], input.shape[1] // groups, *(axis.taps for axis in axes)))
    for tap, window in _windows(axes, gradient.shape[2:]):
        with np.errstate(invalid="ignore"):
            sums[tap] = (rows @ by_group(padded[window]).swapaxes(1, 2)).reshape(sums.shape[:2])
    return sums


def sums_of(problem: Problem, input: np.ndarray, weight: np.ndarray) -> np.ndarray:
    operations = {Problem: convolve, Transposed: convolve_transposed, FilterGradient: filter_gradient}
    return operations[type(problem)](input, weight, problem.axes, problem.groups)


# Each primitive in float64, and by how many of float32's roundings a kernel's may differ from it.
_PRIMITIVES: dict[str, tuple[Callable[..., Any], int]] = {
    "add": (np.add, 1),
    "multiply": (np.multiply, 1),
    "multiply_add": (lambda a, b, c: a * b + c, 1),
    "divide": (np.divide, 5),  # WGSL's
    "absolute": (np.abs, 0),
    "round": (np.rint, 0),
    "sqrt": (np.sqrt, 9),  # WGSL's
    "minimum": (np.minimum, 0),
    "maximum": (np.maximum, 0),
    "if_negative": (lambda x, then, otherwise: np.where(x < 0, then, otherwise), 0),
    "exp": (np.exp, 8),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 8),
    "tanh": (np.tanh, 8),
    "normal_cdf": (lambda x: np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2, 8),
}
_EXPONENTIALS = ("exp", "sigmoid", "tanh", "normal_cdf")  # they scale their argument first, and flush subnormals


class Inexact(NamedTuple):
    value: Any  # in float64
    error: Any = 0.0  # by which a kernel's may differ


def _apply(op: str, *arguments: Inexact) -> Inexact:
    """Each primitive is monotonic in each argument, or as good as that, so its errors are worst at their ends."""
    (function, roundings), unit, floor = _PRIMITIVES[op], _ROUNDOFF["float32"], _SMALLEST["float32"]
    if op in _EXPONENTIALS:
        arguments = tuple(Inexact(x, error + 4 * unit * abs(x)) for x, error in arguments)
        floor = 2 * unit if op == "normal_cdf" else 2.0**-125  # 1 + erf(x) cancels
    value = function(*(x for x, _ in arguments))
    ends = ((x - error, x + error) if np.any(error) else (x,) for x, error in arguments)
    error = functools.reduce(np.fmax, (abs(function(*corner) - value) for corner in itertools.product(*ends)), 0.0)
    if op == "multiply_add":  # not every processor fuses it
        error = error + unit * abs(arguments[0].value * arguments[1].value)
    return Inexact(value, error + roundings * (unit * (abs(value) + error) + floor))


def run_steps(program: Pointwise | None, element: Inexact, operands: Mapping[str, Any]) -> Inexact:
    def rounded(value: float) -> Inexact:
        return Inexact(np.float64(value), abs(float(np.float32(value)) - value))

    if program is None:
        return element
    table: dict[str, Callable[..., Inexact]] = {
        "element": lambda _: element,
        "operand": lambda name: Inexact(operands[name]),
        "constant": rounded,
        "number": lambda i: rounded(program.numbers[i]),
    }
    with np.errstate(all="ignore"):
        return program.run(table | {op: functools.partial(_apply, op) for op in _PRIMITIVES})


def sum_error(problem: Problem, magnitude: Any, is_fp8: bool = False) -> Any:
    """The error allowed in a sum. Like `tolerance` it uses operators alone, so any array library can evaluate it.

    `magnitude` is `sqrt(convolve(input**2, weight**2)) + abs(sums)`. Rounding errors are independent, so they add like
    the root of the squares; the worst case would be wide enough to hide a lost term.

    With `is_fp8` the operands are the rounded ones. Tensor cores cut each 32 terms, and the sum so far, 13 bits
    below the largest. The sum's cuts all go one way. The terms' follow their signs, which this takes to be mixed.
    """
    if is_fp8:
        return (problem.taps * math.ceil(problem.in_channels / 32) + 4 * math.sqrt(problem.terms)) * 2**-13 * magnitude
    operands = {"fp32": None, "tf32": "tf32", "half": problem.weight.dtype}[problem.precision]
    additions = 8 + 2 * math.sqrt(problem.terms)
    if problem.prologue or problem.upsamples:  # a transformed input, or the sum of taps that see one pixel
        operands, additions = operands or problem.input.dtype, additions + 8
    if problem.precision != "fp32" or problem.input.dtype != "float32":
        additions += problem.terms / 4  # tensor cores truncate their sums, which is a bias
    relative = additions * _ROUNDOFF["float32"] + (6 * _ROUNDOFF[operands] if operands else 0)
    return relative * magnitude + (
        _SMALLEST[problem.weight.dtype] * problem.terms if problem.precision == "half" else 0
    )


def tolerance(problem: Problem, expected: Any, error: Any) -> Any:
    """The error allowed in an element of the output, which had `error` before it was rounded."""
    dtype = problem.output.dtype
    return (1 + _ROUNDOFF[dtype]) * error + _ROUNDOFF[dtype] * abs(expected) + _SMALLEST[dtype]


def to_e4m3(values: np.ndarray) -> np.ndarray:
    """To the nearest, ties to even, and at most 448. Its least normal number is 2^-6, and it has 3 bits of fraction."""
    values = np.clip(values, -448, 448)
    spacing = 2.0 ** (np.maximum(np.frexp(values)[1] - 1, -6) - 3)
    return np.asarray(np.rint(values / spacing) * spacing)


def filters_in_e4m3(weight: np.ndarray) -> np.ndarray:
    """Each is scaled by the least power of two that brings it within 448, rounded, and scaled back."""
    largest = abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True)
    scale = np.where(np.isfinite(largest), 2 ** np.ceil(np.log2(np.maximum(largest / 448, 2.0**-126))), np.nan)
    return np.asarray(to_e4m3(weight / scale) * scale)


def evaluate(problem: Problem, is_fp8: bool = False, /, **arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The exact result and each element's tolerance, from the input, the weight and the operands by their names.

    `is_fp8` is for a kernel that rounds to it: the result is then that of the rounded operands.
    """
    over_pixels = (..., *[None] * len(problem.axes))
    given = {name: np.asarray(array, np.float64) for name, array in arrays.items()}
    given = {name: array[over_pixels] if array.ndim <= 2 else array for name, array in given.items()}
    input, input_error = run_steps(problem.prologue, Inexact(given["input"]), given)
    # Where the prologue cancels its errors stay, and count as the roundings of a larger input would.
    size = np.fmax(abs(input), input_error / (8 * _ROUNDOFF["float32"]))
    weight = given["weight"]
    undecided: Any = 0.0
    if is_fp8:  # a prologue's result near a tie may be rounded either way
        either_way = np.nan_to_num(to_e4m3(input + input_error) - to_e4m3(input - input_error))
        input, size, weight = to_e4m3(input), to_e4m3(size), filters_in_e4m3(weight)
        undecided = sums_of(problem, either_way, abs(weight)) if either_way.any() else 0.0
    sums = sums_of(problem, input, weight)
    magnitude = np.sqrt(sums_of(problem, size**2, weight**2)) + abs(sums)
    sums_error = sum_error(problem, magnitude, is_fp8) + undecided
    expected, error = run_steps(problem.epilogue, Inexact(sums, sums_error), given)
    return expected, tolerance(problem, expected, error)


def first_wrong(actual: np.ndarray, expected: np.ndarray, allowed: np.ndarray | float) -> str | None:
    """Describes the first element that is out of bounds. Infinities and NaNs must match in kind."""
    actual = np.asarray(actual, np.float64)
    with np.errstate(invalid="ignore"):
        close = np.isfinite(actual) & np.isfinite(expected) & (abs(actual - expected) <= allowed)
    wrong = ~(close | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))
    if not wrong.any():
        return None
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return (
        f"element {at} is {actual[at]:.9g}, expected {expected[at]:.9g} within "
        f"{np.broadcast_to(allowed, wrong.shape)[at]:.3g}; {wrong.sum()} of {wrong.size} are wrong"
    )
