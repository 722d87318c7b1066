"""Problems whose filters take turns along the output's axes, as a transposed convolution's phases or a pixel shuffle.

The product is an ordinary one, with more filters and as many times fewer positions. Only the addresses of
a filter differ: its number has several digits, and each array has a stride for each digit, and one for the group.

    filter   0   1   2   3                            with digits (2 channels, 2 phases)
    output   channel 0, 1 of pixel 2 q;  channel 0, 1 of pixel 2 q + 1
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from haloconv._core.problem import Digit, Problem
from haloconv._core.strides import telling_strides


def filter_axes(problem: Problem) -> dict[str, int]:
    """The arrays that have an axis of filters, and which it is."""
    vectors = problem.epilogue.channel_operands if problem.epilogue else ()
    return {"weight": 0, "output": 1, **({"residual": 1} if problem.residual else {}), **dict.fromkeys(vectors, 0)}


def digits_of(problem: Problem) -> tuple[Digit, ...]:
    return problem.digits or (Digit(problem.out_channels),)


def digit_strides(problem: Problem, name: str) -> tuple[int, ...]:
    """For each of `digits_of`, and then for the group."""
    array = problem.arrays[name]
    first = array.strides[name in problem.images]
    return first, *(array.folds or (first * problem.out_channels,))


def renumbered(problem: Problem, digits: Sequence[Digit], strides: Mapping[str, Sequence[int]]) -> Problem:
    """With these digits, at least one of which counts phases, and these `digit_strides`."""
    kept = [i for i, digit in enumerate(digits) if digit.base > 1]
    filters, arrays = problem.groups * math.prod(digit.base for digit in digits), {}
    for name, axis in filter_axes(problem).items():
        array, (first, *folds) = problem.arrays[name], (strides[name][i] for i in (*kept, -1))
        arrays[name] = replace(
            array,
            shape=(*array.shape[:axis], filters, *array.shape[axis + 1 :]),
            strides=(*array.strides[:axis], first, *array.strides[axis + 1 :]),
            folds=(*folds[:-1], folds[-1] * (problem.groups > 1)),
        )
    return problem.with_arrays(arrays, digits=tuple(digits[i] for i in kept))


def with_first_digit(problem: Problem, first: int) -> Problem:
    """The same sums, with that digit as the fastest."""
    order = [first, *(i for i in range(len(problem.digits)) if i != first)]
    strides = {name: [digit_strides(problem, name)[i] for i in (*order, -1)] for name in filter_axes(problem)}
    return renumbered(problem, [problem.digits[i] for i in order], strides) if first else problem


def shuffled(given: Problem, factor: int) -> Problem:
    """With a pixel shuffle. `given` has the shuffled output and residual, and operands from before it or after."""
    rank, channels = len(given.axes), given.output.shape[1]
    phases, in_group, axes = factor**rank, channels // given.groups, range(-1, -1 - rank, -1)
    strides, images = {}, {}
    for name, axis in filter_axes(given).items():
        array = given.arrays[name]
        step, steps = array.strides[axis], [0] * rank
        if name in given.images:
            steps, shape = [array.strides[i] for i in axes], (*array.shape[:2], *(a.out_size for a in given.axes))
            spread = (*array.strides[:2], *(factor * stride for stride in array.strides[2:]))
            images[name] = replace(array, shape=shape, strides=telling_strides(shape, spread))
        elif array.shape[0] > channels:
            step, steps = step * phases, [step * factor**i for i in range(rank)]
        strides[name] = (step, *steps, step * in_group)
    return renumbered(given.with_arrays(images), [Digit(in_group), *(Digit(factor, i) for i in axes)], strides)
