"""The tilings of a problem that are worth costing."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from haloconv._backends.cpu.blocking import Block, MicroKernel, even_part, micro_kernels, reduction_block, term_run
from haloconv._backends.cpu.choices import Tiled, least_turned_cycles
from haloconv._backends.cpu.machine import Machine, Target
from haloconv._backends.cpu.records import FLOAT_BYTES, Geometry, geometry_of
from haloconv._backends.cpu.tiling import LINE_BYTES, Tiling, copy_changes_input
from haloconv._core.problem import Problem, round_up

_HALO_WIDTH = 128  # wider tiles are too flat: most of their halo is border
_MOST_IN_PLACE_FILTERS = 64  # more of them repay an aligned copy of channels-first input
_MOST_UNALIGNED_PASSES = 8  # of register tiles over such input, if its planes start in the middle of a vector
_MOST_MASKED_TAPS = 62  # bits of a signed word, less one for a carry
_TILE_POSITIONS = (1024, 512, 256, 128, 64, 16, 4, 1)  # the smallest are for halos that fit no other way
_IN_PLACE_POSITIONS = 4096
_TILE_FILTERS = (512, 256, 128, 64, 32, 16)
_USUAL_FILTERS = 128
_MOST_SLIDING_FILTERS = 64  # with more, a window's pixels lie so far apart that they crowd a few of the L1 cache's sets
_TASKS_A_CORE = 2  # with fewer, smaller tiles may keep the threads busier
_TURNING_SHARE, _TURNING_SECONDS = 0.09, 1e-3  # the other axis of vectors must save either, to be worth its compiles
_SLOW_COPY_SHARE = 0.04  # of the main loop's time
_THREAD_BYTES, _ALL_THREADS_BYTES = 2**21, 2**24  # of scratch with kept panels
_BAND_BYTES = 2**23  # of input and output, which the next range of filters should find in the L3 cache
_LEAST_REUSE = 3  # tasks that a thread's panels serve
_LEAST_KEEPING_POSITIONS = 128  # a larger tile saves the same copies, and needs no more room
_seconds = operator.attrgetter("seconds")
_LARGEST_TILES = 4  # that fit; past those, overheads only grow


def _tile(geometry: Geometry[int], micro: MicroKernel, positions: int, most_width: int) -> tuple[int, ...]:
    """A box of about so many positions, filled from the innermost axis."""
    *outer_sizes, out_width = geometry.out_size
    if math.prod(geometry.taps[:-1]) > 1:
        whole_windows = min(positions, micro.rows) if micro.slides else 1
        width = min(out_width, even_part(out_width, min(positions, most_width), whole_windows))
    else:
        whole_strips = micro.rows if micro.along_filters else micro.columns
        width = min(out_width, even_part(out_width, positions, min(positions, whole_strips)))
    tile = [width]
    for size in reversed(outer_sizes):
        tile.insert(0, even_part(size, positions // math.prod(tile)))
    return tuple(tile)


def _copy_pays(geometry: Geometry[int], micro: MicroKernel, block: Block) -> bool:
    """Whether the main loop would wait longer for input that it read in place than a copy of it takes."""
    has_taps = math.prod(block.taps) > 1
    if micro.along_filters:
        # Each tap comes back to a short run of every pixel's channels, and such runs crowd a few of the cache's sets.
        is_sliced = geometry.channels > max(block.channels, LINE_BYTES // FLOAT_BYTES)
        return has_taps and is_sliced and geometry.input_channel_step == FLOAT_BYTES
    copy_aligns = not (has_taps or micro.depthwise) and geometry.input_channel_step % (micro.lanes * FLOAT_BYTES) != 0
    most = _MOST_UNALIGNED_PASSES * micro.rows if copy_aligns else _MOST_IN_PLACE_FILTERS
    return micro.filters_of(geometry) > most


def _input_is_ready(problem: Problem, micro: MicroKernel) -> bool:
    if copy_changes_input(problem):
        return False
    if all(axis.pad_before == 0 >= axis.pad_after for axis in problem.axes):
        return True
    pads_with_zeros = all(axis.mode == "zeros" for axis in problem.axes)
    return pads_with_zeros and micro.reads_pixels and problem.taps <= _MOST_MASKED_TAPS


class _Space(NamedTuple):
    make: Callable[..., Tiling]
    filters: list[int]  # from the most, as are the tiles
    tiles: list[tuple[int, ...]]
    may_unfold: bool
    budget_bytes: int

    def fitting(self, filters: int, unfolds: bool) -> Iterator[Tiling]:
        """The largest few. There is always one, since a single position's scratch is small."""
        tilings = (self.make(tile, filters, unfolds) for tile in self.tiles)
        fit = (each for each in tilings if each.scratch_bytes <= self.budget_bytes or each.tile == self.tiles[-1])
        return itertools.islice(fit, _LARGEST_TILES)


def _space(problem: Problem, machine: Machine, micro: MicroKernel) -> _Space:
    geometry = geometry_of(problem)
    block = reduction_block(geometry)
    run = term_run(geometry, block)
    is_dense = (run.terms, run.step) == (block.terms, FLOAT_BYTES)
    in_place = is_dense and not micro.along_filters and problem.weight.dtype == "float32"
    filters = micro.filters_of(geometry)
    multiple = (micro.lanes if micro.depthwise else micro.columns) if micro.along_filters else micro.rows
    most = round_up(filters, micro.lanes if micro.along_filters else 1)
    # Depthwise arrays stream through the same L2. A large filter's border needs more room, or it is most of the halo.
    budget = machine.l2_bytes * (4 if micro.slides else 2 if micro.depthwise else 6) // 8
    is_ready = _input_is_ready(problem, micro) and not _copy_pays(geometry, micro, block)
    may_stack = not (problem.prologue or problem.upsamples) and problem.input.strides[1] != 1
    ways = in_place, is_ready, None if problem.residual else problem.output.item_bytes, may_stack
    may_unfold = not (micro.along_filters or micro.depthwise) and block.taps[-1] > 1
    may_unfold &= geometry.out_size[-1] <= _HALO_WIDTH
    # Ready input needs no halo; and threads that share rows would fight over cache lines.
    takes_whole_rows = is_ready and micro.along_filters and not micro.depthwise
    limits = [(positions, positions if takes_whole_rows else _HALO_WIDTH) for positions in _TILE_POSITIONS]
    if is_ready and not micro.along_filters:
        limits.insert(0, (_IN_PLACE_POSITIONS, _IN_PLACE_POSITIONS))
    tiles = dict.fromkeys(_tile(geometry, micro, *limit) for limit in limits)
    ranges = (limit for limit in _TILE_FILTERS if limit <= _MOST_SLIDING_FILTERS or not micro.slides)
    counts = dict.fromkeys(min(most, even_part(filters, limit, multiple)) for limit in ranges)
    return _Space(functools.partial(Tiling, geometry, micro, block, *ways), [*counts], [*tiles], may_unfold, budget)


def _choice(problem: Problem, target: Target, tiling: Tiling) -> Tiled:
    """Threads keep their panels from task to task where copying them takes long, and they have room."""
    choice = Tiled(problem, target, tiling)
    if tiling.filter_in_place or problem.groups > 1 or tiling.positions < _LEAST_KEEPING_POSITIONS:
        return choice
    pixel_bytes = FLOAT_BYTES * (problem.input.size + problem.output.size) * (tiling.filter_ranges > 1)
    band = even_part(tiling.tiles, _BAND_BYTES * tiling.tiles // max(pixel_bytes, 1))
    is_quick = tiling.blocks == 1 and choice.filter_cycles < _SLOW_COPY_SHARE * choice.multiply_cycles
    if is_quick or band < _LEAST_REUSE * target.cores:
        return choice
    kept = Tiled(problem, target, replace(tiling, band=band))
    return kept if kept.scratch_bytes < min(_THREAD_BYTES, _ALL_THREADS_BYTES // target.cores) else choice


def every_candidate(problem: Problem, target: Target) -> Iterator[Tiled]:
    for micro in micro_kernels(problem, target.machine):
        space = _space(problem, target.machine, micro)
        for filters, unfolds in itertools.product(space.filters, (False, True)[: 1 + space.may_unfold]):
            yield from (_choice(problem, target, tiling) for tiling in space.fitting(filters, unfolds))


def _descend(first: Tiled, others: Iterable[Tiled]) -> Tiled:
    """The last before the estimate stops falling."""
    for other in others:
        if other.seconds >= first.seconds:
            break
        first = other
    return first


def best_with(micro: MicroKernel, problem: Problem, target: Target) -> Tiled:
    """It settles the filters of a task, then unfolding, and then the tile, in a handful of estimates."""
    space = _space(problem, target.machine, micro)

    def choices(filters: int, unfolds: bool = False) -> Iterator[Tiled]:
        return (_choice(problem, target, tiling) for tiling in space.fitting(filters, unfolds))

    def with_tasks_enough(filters: int, unfolds: bool = False) -> Tiled:
        each = choices(filters, unfolds)
        first = next(each)
        return (
            first
            if first.tasks >= _TASKS_A_CORE * (target.cores - 1)
            else min([first, *itertools.islice(each, 2)], key=_seconds)
        )

    usual = min(sum(count > _USUAL_FILTERS for count in space.filters), len(space.filters) - 1)
    start = with_tasks_enough(space.filters[usual])
    ways = space.filters[:usual][::-1], space.filters[usual + 1 :]
    best = min((_descend(start, map(with_tasks_enough, way)) for way in ways), key=_seconds)
    if space.may_unfold:
        best = _descend(best, [with_tasks_enough(best.tiling.tile_filters, unfolds=True)])
    tiles = space.tiles[space.tiles.index(best.tiling.tile) + 1 :]
    return _descend(
        best,
        (_choice(problem, target, space.make(tile, best.tiling.tile_filters, best.tiling.unfolds)) for tile in tiles),
    )


def likely_best(problem: Problem, target: Target) -> Tiled:
    first, *turned = micro_kernels(problem, target.machine)
    usual = best_with(first, problem, target)
    share = 1 - min(_TURNING_SHARE, _TURNING_SECONDS / usual.seconds)
    hopeful = (micro for micro in turned if least_turned_cycles(problem, micro) < share * usual.cycles)
    others = (best_with(micro, problem, target) for micro in hopeful)
    return next((other for other in others if other.seconds < share * usual.seconds), usual)
