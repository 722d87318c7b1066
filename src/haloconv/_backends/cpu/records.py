"""What Python tells generated code at run time, as blocks of 64-bit integers.

A record is a dataclass whose fields are numbers, or tuples with one number for each of the AXES axes. Python fills one
with `int`s and packs it; a routine reads the same class back, filled with IR values (`Code.read`). Steps are in bytes.
"""

import ctypes
import dataclasses
import typing
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from haloconv._backends.cpu.gradients import InputAsFilter
from haloconv._core.folding import digit_strides, digits_of, filter_axes
from haloconv._core.problem import PADDING_MODES, Axis, Operand, Problem, float_bits

T = TypeVar("T")
AXES = 4  # the batch is one more axis, with one tap; absent axes have size 1 and come first
WORD_BYTES = 8
FLOAT_BYTES = 4


def is_per_axis(field: "dataclasses.Field[Any]") -> bool:
    return typing.get_origin(field.type) is tuple


def words(values: Iterable[int]) -> "ctypes.Array[ctypes.c_int64]":
    listed = list(values)
    return (ctypes.c_int64 * len(listed))(*listed)


def pack(record: Any) -> "ctypes.Array[ctypes.c_int64]":
    values = (getattr(record, field.name) for field in dataclasses.fields(record))
    return words(word for value in values for word in (value if isinstance(value, tuple) else (value,)))


class Job(NamedTuple, Generic[T]):
    """The head of the block that one call's threads share. The counters below follow it, starting at zero.

    Then come the prologue's arguments and the epilogue's: each `ChannelOperand`, and a word for each number.
    """

    input: T
    weight: T
    residual: T
    output: T
    workspace: T
    geometry: T
    schedule: T  # the kernel family's own record
    prologue: T  # where its arguments start in the block, in bytes
    epilogue: T
    tasks: T
    slots: T  # the threads that may work; others return at once


WORKSPACE_WORD, TASKS_WORD, SLOTS_WORD = map(Job._fields.index, ("workspace", "tasks", "slots"))
NEXT_TASK_WORD, NEXT_SLOT_WORD, STOP_WORD, JOB_WORDS = range(len(Job._fields), len(Job._fields) + 4)


class ChannelOperand(NamedTuple, Generic[T]):
    address: T
    sample_step: T  # where one is not 0, the first axis is the batch
    channel_step: T
    fold_0: T  # as the `Geometry` has them for its arrays
    fold_1: T
    fold_2: T
    fold_3: T


def _folds(problem: Problem, name: str) -> tuple[int, ...]:
    """The steps of the digits after the first, and last that of the group."""
    if name not in filter_axes(problem):
        return (0,) * AXES
    _, *later, group = (stride * problem.arrays[name].item_bytes for stride in digit_strides(problem, name))
    return *later, *[0] * (AXES - 1 - len(later)), group


def blank_job(problem: Problem, geometry: int, schedule: int, tasks: int) -> tuple[list[int], dict[str, int]]:
    """A job's words but for the arrays' addresses, and the word for each of those."""
    places = {name: Job._fields.index(name) for name in ("weight", *problem.images)}
    if isinstance(problem, InputAsFilter):
        places["input"], places["weight"] = places["weight"], places["input"]
    arguments: list[int] = []
    starts = []
    for program in problem.prologue, problem.epilogue:
        starts.append((JOB_WORDS + len(arguments)) * WORD_BYTES)
        for name in program.channel_operands if program else ():
            operand, places[name] = problem.operands[name], JOB_WORDS + len(arguments)
            steps = _step(operand, 0) * (len(operand.shape) > 1), _step(operand, -1)
            arguments += ChannelOperand(0, *steps, *_folds(problem, name))
        arguments += map(float_bits, program.numbers if program else ())
    head = Job(0, 0, 0, 0, 0, geometry, schedule, starts[0], starts[1], tasks, slots=1)
    return [*head, *[0] * (JOB_WORDS - len(head)), *arguments], places


@dataclass(frozen=True)
class Geometry(Generic[T]):
    """A Problem's sizes and strides. Where it has digits, each value of the later ones counts as a group here."""

    groups: T
    channels: T  # per group
    filters: T  # per group
    digits: tuple[T, ...]  # the counts of the later digits, and last that of the problem's own groups
    size: tuple[T, ...]  # after upsampling
    upsample_log2: tuple[T, ...]
    out_size: tuple[T, ...]
    taps: tuple[T, ...]
    stride: tuple[T, ...]
    dilation: tuple[T, ...]
    pad_before: tuple[T, ...]
    padding: tuple[T, ...]  # on both sides together
    mode: tuple[T, ...]  # an index into PADDING_MODES
    input_step: tuple[T, ...]
    weight_step: tuple[T, ...]
    residual_step: tuple[T, ...]
    output_step: tuple[T, ...]
    input_channel_step: T
    weight_filter_step: T
    weight_channel_step: T
    input_gap: T
    output_start: T
    weight_folds: tuple[T, ...]
    residual_folds: tuple[T, ...]
    output_folds: tuple[T, ...]
    multiplies: T
    operands: T  # how many the epilogue has for each filter
    residual_channel_step: T
    output_channel_step: T


@dataclass(frozen=True)
class Schedule(Generic[T]):
    """A Tiling, for the tiled family's routines; `tiling.py` explains its words."""

    copy_input: T  # the addresses of routines
    copy_weight: T
    copy_sums: T  # 0 unless they are transposed for the epilogue
    prologue: T  # 0 where the input is only copied
    multiply: T
    epilogue: T  # 0 where the main loop writes the output
    copy_operands: T  # the addresses of tables; this has a routine for each of the epilogue's channel operands
    term_offsets: T
    row_offsets: T
    output_offsets: T
    halo_rows: T
    halo_row_count: T
    filters: T
    filter_ranges: T
    tiles: T
    band: T  # tiles that one range of filters passes over before the next range does
    tile: tuple[T, ...]
    least_extent: tuple[T, ...]
    tile_filters: T
    block_channels: T
    block_taps: tuple[T, ...]
    block_terms: T
    input_in_place: T
    masks_taps: T
    filter_in_place: T
    keeps_zeros: T
    run_axes: T  # the fields of a `TermRun`
    run_step: T
    run_terms_apart: T
    run_piece: T
    stack_size: T  # 0 without a stacked axis
    stacked: tuple[T, ...]  # 1 for that axis
    stack_step: T
    halo_width: T
    halo_stride: T
    halo_pixel_step: T
    halo_channel_step: T
    position_step: tuple[T, ...]
    by_lines: T
    line_step: tuple[T, ...]
    sums_row_step: T
    panel_offset: T
    panel_step: T  # from one block to the next; 0 unless a thread keeps its panels from task to task
    fetches_ahead: T  # whether a sliding window's task asks for the next one's input and output
    operands_offset: T
    operand_step: T
    sums_offset: T
    transposed_offset: T
    epilogue_row_step: T
    scratch_bytes: T


@dataclass(frozen=True)
class WinogradSchedule(Schedule[T]):
    """`winograd.py` explains its words. The main loop's tables in the first part are those of the transformed input."""

    patches: T
    patch_positions: T  # the addresses of tables: each patch's first position; and the tiling's own two, for the halo
    halo_terms: T
    halo_positions: T
    terms: T
    terms_at_a_time: T
    chunk_filters: T
    inputs_offset: T
    input_row_step: T
    input_plane_step: T
    products_offset: T
    product_plane_step: T
    zeros_offset: T
    peaks_offset: T
    marks_offset: T
    packed_plane_step: T
    packed_strip_step: T
    halo_row_step: T


class _Walk(NamedTuple):
    """An axis, and each array's step along it."""

    axis: Axis
    input: int = 0
    weight: int = 0
    residual: int = 0
    output: int = 0


def _step(operand: Operand | None, dimension: int) -> int:
    return operand.strides[dimension] * operand.item_bytes if operand else 0


def _continues(outer: _Walk, inner: _Walk) -> bool:
    """Whether two axes are one long row in every array, as in most 1x1 layers."""
    pairs = zip(outer[1:], inner[1:], strict=True)
    return outer.axis.is_identity and inner.axis.is_identity and all(a == b * inner.axis.size for a, b in pairs)


def _walks(problem: Problem) -> list[_Walk]:
    input, weight, residual, output = problem.input, problem.weight, problem.residual, problem.output
    given = [_Walk(Axis(problem.batch, 1), _step(input, 0), 0, _step(residual, 0), _step(output, 0))]
    for dimension, axis in enumerate(problem.axes, start=2):
        given.append(_Walk(axis, *(_step(operand, dimension) for operand in (input, weight, residual, output))))
    first = [given.pop(0)] if problem.has_sample_operands else []  # a halo row has one sample
    walks: list[_Walk] = []
    for walk in given:
        if walks and _continues(walks[-1], walk):
            walks[-1] = walk._replace(axis=replace(walk.axis, size=walks[-1].axis.size * walk.axis.size))
        elif walk.axis.padded_size > 1 or walk.axis.pad_before:
            walks.append(walk)
    return first + [_Walk(Axis(1, 1))] * (AXES - len(first) - len(walks)) + walks


def geometry_of(problem: Problem) -> Geometry[int]:
    axes, input_step, weight_step, residual_step, output_step = zip(*_walks(problem), strict=True)
    filters, *later = (digit.base for digit in digits_of(problem))
    return Geometry(
        groups=problem.weight.shape[0] // filters,
        channels=problem.in_channels,
        filters=filters,
        digits=(*later, *[1] * (AXES - 1 - len(later)), problem.groups),
        size=tuple(axis.size for axis in axes),
        upsample_log2=tuple(axis.upsample.bit_length() - 1 for axis in axes),
        out_size=tuple(axis.out_size for axis in axes),
        taps=tuple(axis.taps for axis in axes),
        stride=tuple(axis.stride for axis in axes),
        dilation=tuple(axis.dilation for axis in axes),
        pad_before=tuple(axis.pad_before for axis in axes),
        padding=tuple(axis.pad_before + abs(axis.pad_after) for axis in axes),
        mode=tuple(PADDING_MODES.index(axis.mode) for axis in axes),
        input_step=input_step,
        weight_step=weight_step,
        residual_step=residual_step,
        output_step=output_step,
        input_channel_step=_step(problem.input, 1),
        weight_filter_step=_step(problem.weight, 0),
        weight_channel_step=_step(problem.weight, 1),
        input_gap=problem.input_gap * problem.input.item_bytes,
        output_start=problem.output_start if isinstance(problem, InputAsFilter) else 0,
        weight_folds=_folds(problem, "weight"),
        residual_folds=_folds(problem, "residual"),
        output_folds=_folds(problem, "output"),
        multiplies=problem.multiplies,
        operands=len(problem.epilogue.channel_operands) if problem.epilogue else 0,
        residual_channel_step=_step(problem.residual, 1),
        output_channel_step=_step(problem.output, 1),
    )
