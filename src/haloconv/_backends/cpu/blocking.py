"""What the main loop holds at a time: a tile of sums in its registers, and a block of terms."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from haloconv._backends.cpu.machine import Machine
from haloconv._backends.cpu.records import AXES, FLOAT_BYTES, Geometry
from haloconv._core.caches import cached
from haloconv._core.folding import digits_of
from haloconv._core.problem import Problem, ceil_div, round_up

_FEWEST_LANES = 4
_MANY_TAPS = 25
_SLOW_COPY_TAPS = 49  # with so many, sliding repays even a slow copy
_NEAR_BYTES = 2**22  # smaller images stay in the caches, and to fetch them ahead only takes time
_SLIDING_TAPS = 5  # along a line; with fewer, filling the window takes most of the loads that it saves
_SLIDING_ROWS = (8, 7)  # more, with their window, overflow the registers; fewer would wait on their own sums
_BUSY_SUMS, _MOST_WAITING_TAPS = 8, 64  # fewer sums leave the FMA units idle at times, which long sums never make up
_MOST_OVERHANG = 0.04  # of a line; more junk can take longer than sliding saves
_TURNING_TERMS = 128  # shorter sums never repay the transposing of both images
_MOST_BLOCK_TERMS = 288  # longer sums round worse; shorter ones would fit the L1 cache, but lose more at their ends
_BLOCK_CHANNELS = 256
_ROOMY_L1_BYTES = 48 * 1024  # holds a block's halo strip of 3 vectors and 8 filters; with less, a wider strip is faster


def even_part(total: int, limit: int, multiple: int = 1) -> int:
    """A size near `limit` that cuts `total` into nearly equal pieces."""
    return round_up(ceil_div(total, ceil_div(total, max(limit, 1))), multiple)


@dataclass(frozen=True)
class MicroKernel:
    """The register tile: `rows` by `vectors` vectors of sums."""

    along_filters: bool  # a vector's lanes are filters and a row is a position; otherwise the reverse
    depthwise: bool  # each filter reads the channel of its own number, so the groups are treated as one group's filters
    rows: int
    vectors: int
    lanes: int
    group_size: int  # 1, but for small groups that count as depthwise, as a vector holds several of them
    slides: bool = False  # rows are neighbours on a line, and a pixel stays in a register for all its taps along that

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def reads_pixels(self) -> bool:
        """Whether a row's operand is whole vectors of one pixel, rather than one number."""
        return self.depthwise and self.along_filters

    @property
    def masks_offset(self) -> int:
        """Where taps are masked, scratch has no halo. It starts with a strip of zeros, and the masks follow."""
        return self.columns * FLOAT_BYTES

    def filters_of(self, geometry: Geometry[int]) -> int:
        """Of one group, as the main loop sees them."""
        return geometry.filters * (geometry.groups if self.depthwise else 1)


def _is_channels_last(problem: Problem) -> bool:
    """By the output, whose stores should be whole vectors; by the input, where the output is a single pixel."""
    for operand in problem.output, problem.input:
        if any(operand.strides[2:]):
            return operand.strides[1] == 1
    return False


def _groups_fill_vectors(problem: Problem, lanes: int) -> bool:
    """Whether a vector of channels has just the input for a vector of filters, and one block all their terms."""
    channels = problem.in_channels
    fits = 1 < channels == problem.out_channels < lanes <= problem.groups * channels and lanes % channels == 0
    return fits and problem.terms <= _MOST_BLOCK_TERMS and not (problem.input_gap or problem.weight.folds)


def _filter_is_image(problem: Problem) -> bool:
    """As in a filter's gradient. Most positions of a halo would be junk."""
    return problem.taps > _MANY_TAPS and problem.axes[-1].taps > 2 * problem.axes[-1].out_size


def comes_from_afar(problem: Problem) -> bool:
    """Whether the images are so large that a depthwise task would wait for memory."""
    return sum(image.size * image.item_bytes for image in (problem.input, problem.output)) > _NEAR_BYTES


def _sliding_rows(problem: Problem, vectors: int) -> int | None:
    """Of a depthwise layer's register tile, if sliding along the last axis pays, and hides the copy that it needs."""
    axis = problem.axes[-1]
    rows = min(_SLIDING_ROWS, key=lambda rows: round_up(axis.out_size, rows))
    # Channels-last input could be read in place. Its copy costs most if that waits for memory, or has short lines.
    is_slow_to_copy = _is_channels_last(problem) and (comes_from_afar(problem) or axis.out_size <= rows)
    is_large = problem.taps >= (_SLOW_COPY_TAPS if is_slow_to_copy else _MANY_TAPS) and axis.taps >= _SLIDING_TAPS
    fits = round_up(axis.out_size, rows) <= axis.out_size * (1 + _MOST_OVERHANG)
    waits = rows * vectors < _BUSY_SUMS and problem.taps > _MOST_WAITING_TAPS
    return rows if is_large and fits and not waits and axis.stride == axis.dilation == 1 else None


def along_filters_tile(machine: Machine) -> tuple[int, int]:
    """Rows and vectors. SSE has no FMA, so products need registers too."""
    return (6, 4) if machine.registers == 32 else (4, 2) if machine.lanes == 4 else (6, 2)


def micro_kernels(problem: Problem, machine: Machine) -> list[MicroKernel]:
    """The one that suits the layout; and then one with the other axis in its lanes, which may fill them better."""
    usual = micro_kernel(problem, machine)
    may_turn = problem.terms >= _TURNING_TERMS and not (usual.depthwise or _filter_is_image(problem))
    if may_turn and usual.along_filters == (digits_of(problem)[0].base < machine.lanes):
        return [usual, micro_kernel(problem, machine, turned=True)]
    return [usual]


def micro_kernel(problem: Problem, machine: Machine, turned: bool = False) -> MicroKernel:
    """Each tile leaves just enough registers for one term's operands, and has sums enough to hide the FMA's latency."""
    shares_vectors = _is_channels_last(problem) and _groups_fill_vectors(problem, machine.lanes)
    depthwise = shares_vectors or (problem.in_channels == problem.out_channels == 1 and not problem.input_gap)
    filters = digits_of(problem)[0].base * (problem.groups if depthwise else 1)
    along_filters, lanes = _is_channels_last(problem) and filters >= _FEWEST_LANES, machine.lanes
    along_filters |= _filter_is_image(problem)
    if depthwise and filters >= lanes:  # transposing twice costs less than short rows, or many unaligned loads
        along_filters |= problem.axes[-1].out_size < 2 * lanes or problem.taps >= _MANY_TAPS
    along_filters ^= turned
    while along_filters and lanes > max(filters, _FEWEST_LANES):
        lanes //= 2
    vectors = machine.registers // (2 * max(_SLIDING_ROWS))  # each has its sums and its window
    if depthwise and along_filters and not shares_vectors and (rows := _sliding_rows(problem, vectors)):
        return MicroKernel(True, True, rows, vectors, lanes, 1, slides=True)
    if depthwise and not along_filters:
        rows, vectors = 1, 8  # filters share no input
    elif along_filters and filters <= lanes:
        rows, vectors = 8, 1
    elif along_filters:
        rows, vectors = along_filters_tile(machine)
        vectors = 2 if shares_vectors else vectors  # shuffles need registers too
    elif machine.registers == 32:
        is_wide = filters <= 4 or (problem.taps > 1 and machine.l1_bytes < _ROOMY_L1_BYTES)
        rows, vectors = (4, 6) if is_wide else (8, 3)
    else:
        rows, vectors = 4, 2 if machine.lanes == 4 else 3
    return MicroKernel(along_filters, depthwise, rows, vectors, lanes, problem.in_channels if shares_vectors else 1)


@dataclass(frozen=True)
class Block:
    """A run of consecutive terms, in the order channel, then taps. A last, shorter block is a prefix of a full one.

    Blocks fix the order of the additions. They, and so a result's bits, depend only on the filter's shape.
    """

    channels: int
    taps: tuple[int, ...]

    @cached
    def terms(self) -> int:
        return self.channels * math.prod(self.taps)


def reduction_block(geometry: Geometry[int]) -> Block:
    room, taps = _MOST_BLOCK_TERMS, [1] * AXES
    for axis in reversed(range(AXES)):
        taps[axis] = even_part(geometry.taps[axis], room)
        room = room // taps[axis] if taps[axis] == geometry.taps[axis] else 1
    room = min(room, _BLOCK_CHANNELS)
    multiple = 16 if room >= 16 else 1  # whole vectors of channels, at any width
    return Block(min(geometry.channels, even_part(geometry.channels, room - room % multiple, multiple)), tuple(taps))


class TermRun(NamedTuple):
    """Terms of a block that are evenly spaced in the caller's filter, so that one copy brings them to the panel."""

    axes: int  # a bit for the channels, and then one for each axis of taps
    step: int  # in the filter
    terms_apart: int  # in the block
    terms: int


def term_run(geometry: Geometry[int], block: Block) -> TermRun:
    """The one whose terms are neighbours, if they are enough to transpose; otherwise the longest."""
    sizes, steps = (block.channels, *block.taps), (geometry.weight_channel_step, *geometry.weight_step)
    runs: list[TermRun] = []
    for axis in (axis for axis in reversed(range(len(sizes))) if sizes[axis] > 1):
        if runs and steps[axis] == (inner := runs[-1]).step * inner.terms:
            runs[-1] = inner._replace(axes=inner.axes | 1 << axis, terms=inner.terms * sizes[axis])
        else:
            runs.append(TermRun(1 << axis, steps[axis], math.prod(sizes[axis + 1 :]), sizes[axis]))
    return max(
        runs or [TermRun(0, FLOAT_BYTES, 1, 1)],
        key=lambda run: (0 < abs(run.step) <= FLOAT_BYTES and run.terms >= _FEWEST_LANES, run.terms),
    )
