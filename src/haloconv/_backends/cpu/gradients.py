"""A filter's gradient as an ordinary convolution on the same memory. Pure arithmetic.

Its sums run over samples and pixels, so one of the two images serves as the filter, and the results are the taps.
"""

import math
from dataclasses import replace

from haloconv._core.problem import Axis, FilterGradient, Operand, Problem, ceil_div, round_up
from haloconv._core.strides import telling_strides

_TRANSPOSING_SHARE = 0.1  # of the time, where a vector's lanes are no neighbours in the output


class InputAsFilter(Problem):
    """Its input is the call's weight, and the reverse. Its output is the call's, with the taps reversed."""

    @property
    def output_start(self) -> int:
        """In bytes from the call's address."""
        pairs = zip(self.output.shape[2:], self.output.strides[2:], strict=True)
        return -sum((size - 1) * stride for size, stride in pairs) * self.output.item_bytes


def _view(array: Operand, shape: tuple[int, ...], strides: tuple[int, ...]) -> Operand:
    return replace(array, shape=shape, strides=telling_strides(shape, strides))


def _exchanged(array: Operand) -> Operand:
    """With its first two axes in each other's place."""
    (first, second, *sizes), (outer, inner, *strides) = array.shape, array.strides
    return _view(array, (second, first, *sizes), (inner, outer, *strides))


def _across(axis: Axis) -> Axis:
    """Its taps are the outputs of `axis`, and the reverse."""
    span = (axis.out_size - 1) * axis.stride + axis.window - axis.pad_before
    return Axis(axis.size, axis.out_size, axis.dilation, axis.stride, axis.pad_before, span - axis.size)


def _gradient_as_filter(problem: FilterGradient) -> Problem:
    """The samples are channels, and the channels samples."""
    channels, input = problem.output.shape[1], _exchanged(problem.input)
    return Problem(
        tuple(map(_across, problem.axes)),
        _view(input, (channels, problem.groups * problem.batch, *input.shape[2:]), input.strides),
        _exchanged(problem.weight),
        _exchanged(problem.output),
        groups=problem.groups,
        input_gap=(channels * input.strides[0] - problem.batch * input.strides[1]) * (problem.groups > 1),
    )


def _depthwise(problem: FilterGradient) -> Problem:
    """The samples are one more axis, so that the layer stays depthwise."""

    def with_samples_inside(array: Operand) -> Operand:
        exchanged = _exchanged(array)
        return _view(array, (1, *exchanged.shape), (0, *exchanged.strides))

    output = problem.output
    return Problem(
        (Axis(problem.batch, problem.batch), *map(_across, problem.axes)),
        with_samples_inside(problem.input),
        _exchanged(with_samples_inside(problem.weight)),
        _view(output, (1, *output.shape), (0, *output.strides)),
        groups=problem.groups,
    )


def _input_as_filter(problem: FilterGradient) -> Problem | None:
    """It slides over the output's gradient. With a stride, that takes a single tap."""
    axes, input, output = [], _exchanged(problem.input), problem.output
    for axis in problem.axes:
        pixels, before = ceil_div(axis.size, axis.stride), axis.window - 1 - axis.pad_before
        after = axis.window - 1 + pixels - axis.out_size - before
        if problem.groups > 1 or min(before, after) < 0 or min(axis.stride, axis.taps) > 1:
            return None
        axes.append(Axis(axis.out_size, pixels, axis.dilation, 1, before, after))
    pitches = (axis.stride * stride for axis, stride in zip(problem.axes, input.strides[2:], strict=True))
    return InputAsFilter(
        tuple(axes),
        _exchanged(problem.weight),
        _view(input, (*input.shape[:2], *(axis.taps for axis in axes)), (*input.strides[:2], *pitches)),
        replace(output, strides=(*output.strides[:2], *(-stride for stride in output.strides[2:]))),
    )


def as_convolution(problem: FilterGradient, lanes: int) -> Problem:
    """Vectors run along its filters, so those should fill them, and lie side by side in the output."""
    if problem.groups > 1 and math.prod(problem.output.shape[:2]) == problem.groups:
        return _depthwise(problem)

    def work(way: Problem) -> float:
        products = way.pixels * way.terms * round_up(way.out_channels, lanes)
        return products * (1 + _TRANSPOSING_SHARE * (way.output.strides[1] != 1))

    return min(filter(None, (_gradient_as_filter(problem), _input_as_filter(problem))), key=work)
