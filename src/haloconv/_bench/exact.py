"""A workload's result in float64, a slab at a time, on the device that holds its arrays.

Every operation is one matrix product for each tap, between the pixels that the tap pairs up. No padding is written out,
so no array here is larger than a slab. The code uses only what NumPy and PyTorch spell alike.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from haloconv._bench.workload import Workload
from haloconv._core.problem import Axis, FilterGradient, Problem, Transposed, ceil_div

# The most elements in a slab: 256 MiB of float64 on a GPU, and 16 MiB on the host. About ten are alive at once.
SLAB_ELEMENTS = {"cuda": 2**25, "cpu": 2**21}

Box = Sequence[range]  # of the samples, and of each spatial axis


class Slab(NamedTuple):
    at: tuple[slice, ...]  # its place in the result
    sums: Any
    squares: Any  # the sums of the products' squares


def slabs(workload: Workload, problem: Problem) -> Iterator[Slab]:
    """Together they cover the result once."""
    outputs_per_input = problem.axes[-1].stride if workload.case.op == "transposed" else 1  # at least, at one tap
    channels = max(ceil_div(workload.case.c, outputs_per_input), workload.case.k)
    most_pixels = max(1, SLAB_ELEMENTS[workload.machine.device.kind] // channels)
    if isinstance(problem, FilterGradient):
        boxes = list(_boxes(problem.weight.shape, most_pixels))
        return (_tap_of_filter(workload, problem, tap, boxes) for tap in _taps(problem))
    return (_box_of_image(workload, problem, box) for box in _boxes(problem.output.shape, most_pixels))


def _box_of_image(workload: Workload, problem: Problem, box: Box) -> Slab:
    machine, whole, channels = workload.machine, _whole(problem.input.shape), problem.output.shape[1]
    sums, squares = (machine.zeros((channels, *map(len, box)), "float64") for _ in range(2))
    for tap in _taps(problem):
        filters = machine.float64(workload.weight[(..., *tap)]).reshape(problem.groups, -1, problem.weight.shape[1])
        if isinstance(problem, Transposed):
            (inputs, outputs), filters = _paired(problem.axes, tap, [box[0], *whole[1:]], box), filters.swapaxes(1, 2)
        else:
            outputs, inputs = _paired(problem.axes, tap, box, whole)
        if all(outputs):
            pixels, shape = _pixels(workload, workload.input, inputs), (channels, *map(len, outputs))
            place = (slice(None), *(_slice(part, of.start) for part, of in zip(outputs, box, strict=True)))
            for total, left, right in (sums, filters, pixels), (squares, filters**2, pixels**2):
                part = total[place]
                part += _product(left, right).reshape(shape)
    return Slab(_index(box), sums.swapaxes(0, 1), squares.swapaxes(0, 1))


def _tap_of_filter(workload: Workload, problem: Problem, tap: Sequence[int], boxes: Sequence[Box]) -> Slab:
    shape = (*problem.output.shape[:2], *[1] * len(tap))
    sums, squares = (workload.machine.zeros(shape, "float64") for _ in range(2))
    for box in boxes:
        outputs, inputs = _paired(problem.axes, tap, box, _whole(problem.input.shape))
        if all(outputs):
            gradients = _pixels(workload, workload.weight, outputs)
            pixels = _pixels(workload, workload.input, inputs).swapaxes(1, 2)
            sums += _product(gradients, pixels).reshape(shape)
            squares += _product(gradients**2, pixels**2).reshape(shape)
    return Slab((slice(None), slice(None), *(slice(t, t + 1) for t in tap)), sums, squares)


def _taps(problem: Problem) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(axis.taps) for axis in problem.axes))


def _whole(shape: Sequence[int]) -> Box:
    return [range(size) for size in (shape[0], *shape[2:])]


def _boxes(shape: Sequence[int], most_pixels: int) -> Iterator[Box]:
    """Of an image of this shape. The inner axes stay whole as far as they fit."""
    parts: list[list[range]] = []
    for axis in reversed(_whole(shape)):
        length = min(len(axis), most_pixels)
        parts.insert(0, [axis[start : start + length] for start in axis[::length]])
        most_pixels //= length
    return itertools.product(*parts)


def _paired(axes: Sequence[Axis], tap: Sequence[int], near: Box, far: Box) -> tuple[Box, Box]:
    """The parts of the boxes that a tap joins: pixel `i` of `near` with `i * stride + t * dilation - pad` of `far`."""
    nears, fars = [near[0]], [near[0]]
    for axis, t, mine, theirs in zip(axes, tap, near[1:], far[1:], strict=True):
        offset = t * axis.dilation - axis.pad_before
        start = max(mine.start, ceil_div(theirs.start - offset, axis.stride))
        stop = min(mine.stop, ceil_div(theirs.stop - offset, axis.stride))
        nears.append(range(start, stop))
        fars.append(range(start * axis.stride + offset, stop * axis.stride + offset, axis.stride))
    return nears, fars


def _slice(part: range, origin: int = 0) -> slice:
    return slice(part[0] - origin, part[-1] - origin + 1, part.step)


def _index(box: Box) -> tuple[slice, ...]:
    return _slice(box[0]), slice(None), *map(_slice, box[1:])


def _pixels(workload: Workload, image: Any, box: Box) -> Any:
    """As [groups, channels of one, pixels]."""
    groups = workload.case.groups
    return workload.machine.float64(image[_index(box)].swapaxes(0, 1)).reshape(groups, image.shape[1] // groups, -1)


def _product(left: Any, right: Any) -> Any:
    """Libraries are slow at a depthwise layer's many products of one term."""
    return left * right if left.shape[-1] == 1 else left @ right
