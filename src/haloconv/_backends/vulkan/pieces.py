"""Cuts a problem into boxes of output whose operands each fit a binding. Pure arithmetic.

A box has the axes (sample, group, filter, *spatial). The part of an operand that it touches is a region. A region is
bound where it lies if it can be; otherwise it is staged, which is a dense copy in a buffer of its own.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from haloconv._backends.vulkan.target import OFFSET_ALIGNMENT, Target
from haloconv._core.caches import cached
from haloconv._core.folding import digit_strides
from haloconv._core.problem import MAX_ALIGNMENT, Axis, Operand, Problem, ceil_div, round_up
from haloconv._core.strides import dense_strides, memory_order, telling_strides

_MOST_PIXELS = 2**30  # with a tile's overhang, their numbers fit 32 bits
_SPLIT_MULTIPLE = 4  # keeps vectors aligned

Box = tuple[range, ...]
Skews = tuple[tuple[str, int], ...]  # by name, where arrays start in their buffers, modulo OFFSET_ALIGNMENT


def _input_range(axis: Axis, outputs: range) -> range:
    """The pixels in memory that these outputs read. With circular padding it may run past the end, to go on from 0."""
    first = outputs[0] * axis.stride - axis.pad_before
    last = outputs[-1] * axis.stride - axis.pad_before + axis.window - 1
    if axis.mode == "circular":
        first, last, size = first // axis.upsample, last // axis.upsample, axis.size // axis.upsample
        return range(size) if last - first >= size - 1 else range(first % size, first % size + last - first + 1)
    if axis.mode == "reflect":  # the images of both ends, and an edge if it lies between them
        ends = [abs(end) if end < axis.size else 2 * axis.size - 2 - end for end in (first, last)]
        ends += [edge for edge in (0, axis.size - 1) if first <= edge <= last]
        first, last = min(ends), max(ends)
    first, last = (min(max(end, 0), axis.size - 1) // axis.upsample for end in (first, last))
    return range(first, last + 1)


def _longest_range(axis: Axis, outputs: int) -> range:
    """As long as `_input_range` is for so many outputs anywhere."""
    span = (outputs - 1) * axis.stride + axis.window
    return range(min(span // axis.upsample + axis.upsample - 1, axis.size // axis.upsample))


def _by_groups(problem: Problem) -> Operand:
    """The filter as [groups, K / groups, C / groups, *taps]."""
    weight = problem.weight
    strides = (digit_strides(problem, "weight")[-1], *weight.strides)
    return replace(weight, shape=(problem.groups, problem.out_channels, *weight.shape[1:]), strides=strides)


@dataclass(frozen=True)
class Region:
    whole: Operand
    ranges: tuple[range, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def start_bytes(self) -> int:
        """From the operand's element zero to the region's."""
        steps = zip(self.ranges, self.whole.strides, strict=True)
        return sum(each.start * stride for each, stride in steps) * self.whole.item_bytes

    @property
    def wraps(self) -> bool:
        return any(each.stop > size for each, size in zip(self.ranges, self.whole.shape, strict=True))

    @cached
    def in_place(self) -> Operand:
        bits = self.whole.alignment | self.start_bytes
        strides = telling_strides(self.shape, self.whole.strides)
        return Operand(self.whole.dtype, self.shape, strides, bits & -bits)

    @cached
    def _order(self) -> tuple[int, ...]:
        return memory_order(self.whole.shape, self.whole.strides, range(len(self.shape)))

    @property
    def dense_strides(self) -> tuple[int, ...]:
        return dense_strides(self.shape, self._order)

    @cached
    def staged(self) -> Operand:
        return Operand(self.whole.dtype, self.shape, telling_strides(self.shape, self.dense_strides))

    @property
    def staged_bytes(self) -> int:
        return round_up(self.staged.size * self.whole.item_bytes, MAX_ALIGNMENT)

    def can_be_bound(self, target: Target) -> bool:
        first, last = self.in_place.extent
        return not self.wraps and last - first + OFFSET_ALIGNMENT + MAX_ALIGNMENT <= target.binding_bytes

    def _cut(self, axis: int, part: slice) -> "Region":
        return replace(self, ranges=(*self.ranges[:axis], self.ranges[axis][part], *self.ranges[axis + 1 :]))

    def slabs(self, most_bytes: int, start: int = 0) -> Iterator[tuple[int, "Region"]]:
        """Consecutive parts of its staged form, each with its first byte there, which is a multiple of 16."""
        if self.staged_bytes <= most_bytes:
            yield start, self
            return
        axis = next(axis for axis in self._order if self.shape[axis] > 1)
        step_bytes = self.staged.strides[axis] * self.whole.item_bytes
        count = round_up(max(most_bytes // step_bytes, 1), MAX_ALIGNMENT // math.gcd(step_bytes, MAX_ALIGNMENT))
        for first in range(0, self.shape[axis], count):
            slab, at = self._cut(axis, slice(first, first + count)), start + first * step_bytes
            yield from slab.slabs(most_bytes, at) if count == 1 else [(at, slab)]

    def unwrapped(self) -> Iterator[tuple["Region", tuple[slice, ...]]]:
        """Its parts that do not wrap, each with its place in the region."""
        by_axis = []
        for each, size in zip(self.ranges, self.whole.shape, strict=True):
            near = range(each.start, min(each.stop, size))
            parts = [(near, slice(0, len(near))), (range(len(each) - len(near)), slice(len(near), len(each)))]
            by_axis.append([part for part in parts if part[0]])
        for chosen in itertools.product(*by_axis):
            yield Region(self.whole, tuple(each for each, _ in chosen)), tuple(place for _, place in chosen)

    def bindable_parts(self, target: Target) -> Iterator[tuple["Region", tuple[slice, ...]]]:
        """As `unwrapped`, but cut until each part can be bound where it lies."""
        pending = list(self.unwrapped())
        while pending:
            part, place = pending.pop()
            if part.can_be_bound(target):
                yield part, place
                continue
            axis = max(range(len(place)), key=lambda i: (part.shape[i] - 1) * abs(part.whole.strides[i]))
            half, first = part.shape[axis] // 2, place[axis].start
            for cut in slice(0, half), slice(half, part.shape[axis]):
                within = (*place[:axis], slice(first + cut.start, first + cut.stop), *place[axis + 1 :])
                pending.append((part._cut(axis, cut), within))


@dataclass(frozen=True)
class Piece:
    problem: Problem
    target: Target
    box: Box
    on_host: bool  # then every region is staged
    residual_is_output: bool = False
    skews: Skews = ()

    @cached
    def regions(self) -> Mapping[str, Region]:
        problem, (samples, groups, filters, *outputs) = self.problem, self.box
        channels = range(groups.start * problem.in_channels, groups.stop * problem.in_channels)
        rows = range(groups[0] * problem.out_channels + filters.start, groups[-1] * problem.out_channels + filters.stop)
        ranges = {
            "input": (samples, channels, *map(_input_range, problem.axes, outputs)),
            "weight": (groups, filters, *map(range, problem.weight.shape[1:])),
            **dict.fromkeys(("residual", "output"), (samples, rows, *outputs)),
        }
        by_rank = {2: (samples, channels), 1: (rows,)}  # the prologue's operands, and the epilogue's others
        arrays = problem.arrays | {"weight": _by_groups(problem)}
        return {name: Region(array, ranges.get(name) or by_rank[len(array.shape)]) for name, array in arrays.items()}

    @cached
    def staged(self) -> frozenset[str]:
        return frozenset(n for n, r in self.regions.items() if self.on_host or not r.can_be_bound(self.target))

    def operand(self, name: str) -> Operand:
        """As the shader sees it."""
        return self.regions[name].staged if name in self.staged else self.regions[name].in_place

    def start_bytes(self, name: str) -> int:
        """Of a region's element zero in the buffer that the shader sees, but for a multiple of OFFSET_ALIGNMENT."""
        return 0 if name in self.staged else dict(self.skews).get(name, 0) + self.regions[name].start_bytes

    @property
    def pixels(self) -> int:
        return len(self.box[0]) * math.prod(map(len, self.box[3:]))


@dataclass(frozen=True)
class Split:
    problem: Problem
    target: Target
    on_host: bool
    residual_is_output: bool = False
    skews: Skews = ()

    @property
    def _sizes(self) -> tuple[int, ...]:
        problem = self.problem
        return problem.batch, problem.groups, problem.out_channels, *problem.output.shape[2:]

    def _bytes(self, sides: tuple[int, ...]) -> tuple[int, int]:
        """The most that any box of these sides stages, and what the operands of one have in all."""
        problem, piece = self.problem, Piece(self.problem, self.target, tuple(map(range, sides)), self.on_host)
        regions, input = dict(piece.regions), piece.regions["input"]
        regions["input"] = replace(input, ranges=(*input.ranges[:2], *map(_longest_range, problem.axes, sides[3:])))
        staged = {name for name, region in regions.items() if self.on_host or not region.can_be_bound(self.target)}
        if input.wraps or (sides[3:] != self._sizes[3:] and any(axis.mode == "circular" for axis in problem.axes)):
            staged.add("input")
        return sum(regions[n].staged_bytes for n in staged), sum(r.staged_bytes for r in regions.values())

    def _smaller(self, sides: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for i, side in enumerate(sides):
            if side > 1 and (i != 2 or sides[1] == 1):  # a box's filters are adjacent
                half = ceil_div(side, 2)
                yield (*sides[:i], round_up(half, _SPLIT_MULTIPLE) if half > _SPLIT_MULTIPLE else half, *sides[i + 1 :])

    @cached
    def sides(self) -> tuple[int, ...]:
        """Halves, again and again, the axis that leaves the least data. Of equals it takes the outermost."""
        sides, room = self._sizes, min(self.target.staging_bytes, self.target.binding_bytes)
        while self._bytes(sides)[0] > room or sides[0] * math.prod(sides[3:]) > _MOST_PIXELS:
            if not (options := list(self._smaller(sides))):
                break
            sides = min(options, key=lambda option: round(math.log(self._bytes(option)[1], 1.05)))
        return sides

    @property
    def staged_bytes(self) -> int:
        return self._bytes(self.sides)[0]

    @property
    def count(self) -> int:
        return math.prod(map(ceil_div, self._sizes, self.sides))

    def __iter__(self) -> Iterator[Piece]:
        by_axis = [
            [range(start, min(start + side, size)) for start in range(0, size, side)]
            for size, side in zip(self._sizes, self.sides, strict=True)
        ]
        for box in itertools.product(*by_axis):
            yield Piece(self.problem, self.target, box, self.on_host, self.residual_is_output, self.skews)
