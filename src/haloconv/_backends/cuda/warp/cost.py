"""The warp kernel's cost model. Its constants are as `common/cost.py` describes."""

from typing import TYPE_CHECKING, NamedTuple

from haloconv._backends.cuda.common import cost
from haloconv._backends.cuda.common.operands import operand_type, products
from haloconv._core.problem import Problem, ceil_div

if TYPE_CHECKING:
    from haloconv._backends.cuda.warp import WarpSpec

LOAD_INSTRUCTIONS = 6.15
WINDOW_INSTRUCTIONS = 1.05  # more for a load from a padded window
TERM_INSTRUCTIONS = 7.06  # to take a term's number apart
SPLIT_INSTRUCTIONS = 4.57  # to split a float32
PRODUCT_INSTRUCTIONS = 5.28  # as many as issue while the tensor cores work on one
ROW_INSTRUCTIONS = 8.64  # for a sum that changes lanes in shared memory
SETUP_INSTRUCTIONS = 169.0
LINE_CYCLES = 0.47  # for each cache line that a load touches
LOAD_LATENCY = 509.0
ALONE_CYCLES = 1.4  # for an instruction of a warp that waits on nothing but itself
JOIN_CYCLES = 17.7  # to add a fragment of another warp
GAP_FACTOR = 4.08
STORE_FACTOR = 0.396
L2_FACTOR = 0.455
SCALAR_STORE_FACTOR = 0.168  # more for stores of one element
SPREAD_CYCLES = 712.0  # more, to start and end a block on every SM
LOW_OCCUPANCY_WARPS = 1.57  # with so few resident, the cache is busy only half of the time
FIXED_CYCLES = 128.0


class Rates(NamedTuple):
    step_instructions: float  # of a warp
    step_cache: float  # cycles
    ending: float  # instructions for a tile
    storing: float  # cycles for a tile
    term_tensor: float  # cycles for a tile's term
    patch_bytes: float  # the same from the L2 cache
    filter_bytes: float
    joining: float
    resident: int  # blocks


def _step_instructions(spec: "WarpSpec") -> float:
    layer, config, (filters, patches) = spec.layer, spec.config, spec.step_loads
    unit, planes = spec.unit_terms, operand_type(layer)[1]
    count = LOAD_INSTRUCTIONS * (filters + patches)
    count += PRODUCT_INSTRUCTIONS * 2 * config.fragments * config.octets * products(planes)
    if layer.taps > 1:
        count += TERM_INSTRUCTIONS * unit / (spec.input_run if spec.matrices.input_along_terms else 1)
    if any(axis.is_padded for axis in layer.axes):
        count += WINDOW_INSTRUCTIONS * patches
    if layer.input.dtype == "float32":
        count += (2 * config.fragments + config.octets) * unit * (SPLIT_INSTRUCTIONS if planes > 1 else 1)
    return count + cost.prologue_instructions(layer) * config.octets * unit


def _step_lines(spec: "WarpSpec") -> float:
    """A load takes 8 rows of the filter; of the input, 8 pixels if channels-last and otherwise 4 channels."""
    layer, (filters, patches), item_bytes = spec.layer, spec.step_loads, spec.layer.input.item_bytes
    pixel_bytes = abs(layer.input.strides[-1]) * layer.axes[-1].stride * spec.pixel_group * item_bytes
    filter_lines = filters * min(1 + 14 * spec.config.fragments * layer.terms * item_bytes / 128, 8)
    patch_lines = patches * min(1 + 7 * pixel_bytes / 128, 8)
    if spec.input_run == 1:  # lanes then take the same lines again
        return filter_lines + patch_lines
    return filter_lines + patch_lines * (
        1 + (layer.in_channels < spec.tile[3]) if spec.matrices.input_along_terms else 4
    )


def rates(spec: "WarpSpec") -> Rates:
    layer, config, (channels, _, pixels, _), (fixed, step) = spec.layer, spec.config, spec.tile, spec.registers
    run, held, lanes = spec.output_run, (2 * config.fragments, 2 * spec.pixel_group), (8, 4)
    if spec.stores_rows:
        held, lanes = (1, 1), (1, min(pixels, 32))
    storing = min(channels, layer.out_channels) * pixels * cost.store_cycles(layer, run, held, lanes, GAP_FACTOR)
    multiplications = channels * pixels * products(operand_type(layer)[1]) * 8 / spec.unit_terms
    return Rates(
        step_instructions=_step_instructions(spec),
        step_cache=_step_lines(spec) * LINE_CYCLES,
        ending=4 * config.fragments * config.octets * (2 + 4 / run + ROW_INSTRUCTIONS * spec.stores_rows),
        storing=storing * (STORE_FACTOR + (run == 1) * SCALAR_STORE_FACTOR),
        term_tensor=multiplications / spec.target.rates.mma_rate,
        patch_bytes=pixels * layer.input.item_bytes,
        filter_bytes=min(channels, layer.out_channels) * layer.weight.item_bytes,
        joining=JOIN_CYCLES * config.fragments * spec.pixel_group * config.split * (config.split > 1),
        resident=max(65536 // (32 * config.warps * (fixed + step * spec.batch_steps)), 1),
    )


def seconds(spec: "WarpSpec", problem: Problem, channel_tiles: int, all_blocks: int) -> float:
    target, config, rate, terms = spec.target, spec.config, spec.rates, problem.terms
    steps, blocks = ceil_div(terms, spec.tile[3] * config.split), ceil_div(all_blocks, target.sms)
    rounds, warps = ceil_div(steps, spec.batch_steps), blocks * config.warps
    tiles, looping = warps / config.split, rounds * spec.batch_steps * rate.step_instructions
    issue = max((warps * (looping + SETUP_INSTRUCTIONS) + tiles * rate.ending) / 4, tiles * terms * rate.term_tensor)
    cache = warps * steps * rate.step_cache * (1 + LOW_OCCUPANCY_WARPS / (min(rate.resident, blocks) * config.warps))
    nbytes = terms * (tiles * rate.patch_bytes + min(tiles, channel_tiles * problem.groups) * rate.filter_bytes)
    latency = rounds * LOAD_LATENCY + (looping + rate.ending) * ALONE_CYCLES + rate.joining
    loading = cost.l2_cycles(nbytes, target, all_blocks) * L2_FACTOR
    busy = issue + cache + loading + tiles * rate.storing + ceil_div(blocks, rate.resident) * latency
    fixed = FIXED_CYCLES + SPREAD_CYCLES * min(all_blocks / target.sms, 1)
    busy = cost.overlapped(busy, cost.memory(problem, target)[0])
    return cost.seconds(busy + fixed, target)
