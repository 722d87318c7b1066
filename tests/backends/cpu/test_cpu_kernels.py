"""The CPU back end's generated code, at every vector width and at the edges of its tiles."""

import ctypes
import dataclasses
import mmap
import sys

import numpy as np
import pytest
from cases import DTYPES, FIRST, LAST, SHARED, Case, Layout, expected
from runners import Cpu

from haloconv._backends import Search, cpu
from haloconv._backends.cpu.blocking import comes_from_afar, micro_kernel
from haloconv._backends.cpu.compiler import compile_routine
from haloconv._backends.cpu.machine import Target, describe_machine, host_machine
from haloconv._backends.cpu.routines import winograd
from haloconv._backends.cpu.routines.copy import copy
from haloconv._backends.cpu.routines.epilogue import Finish, epilogue
from haloconv._backends.cpu.routines.multiply import multiply
from haloconv._backends.cpu.routines.prologue import prologue
from haloconv._backends.cpu.routines.steps import Steps
from haloconv._backends.cpu.search import best_with
from haloconv._core import reference
from haloconv._core.activations import ACTIVATIONS
from haloconv._planning import planner

HOST = host_machine()
IS_X86 = HOST.triple.startswith("x86_64")
X86 = "x86_64-unknown-linux-gnu"
FOREIGN = {
    "sse": describe_machine(X86, "x86-64", ""),
    "neon": describe_machine("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    "avx2": describe_machine(X86, "haswell", "+avx,+avx2,+fma,+f16c"),
    "avx512": describe_machine(X86, "skylake-avx512", "+avx,+avx2,+fma,+f16c,+avx512f"),
}
# Each one's vector width and register tile, in the host's instructions.
MACHINES = {
    name: dataclasses.replace(HOST, lanes=m.lanes, registers=m.registers, l1_bytes=48 * 1024)
    for name, m in FOREIGN.items()
}
MACHINES["avx512_small_l1"] = dataclasses.replace(MACHINES["avx512"], l1_bytes=32 * 1024)
if IS_X86:  # the real thing, which has no FMA and converts float16 with integer instructions
    MACHINES["sse"] = dataclasses.replace(FOREIGN["sse"], triple=HOST.triple)

ALL_VALUES = ("integers", "floats", "specials")
each_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
each_order = pytest.mark.parametrize("order", [FIRST, LAST], ids=["channels_first", "channels_last"])
dense_and_depthwise = pytest.mark.parametrize("depthwise", [False, True], ids=["dense", "depthwise"])


def choose(case, machine=HOST, kernel="tiled", **tiling):
    """With the vectors that suit the layout, whatever the estimates say."""
    problem, target = case.problem, Target(machine, cores=1)
    if kernel != "tiled":
        return planner.choose(cpu, problem, target, kernel)
    choice = best_with(micro_kernel(problem, machine), problem, target)
    return dataclasses.replace(choice, tiling=dataclasses.replace(choice.tiling, **tiling)) if tiling else choice


def with_filters(count, depthwise, **options):
    shape = {"groups": count, "channels": 1, "filters": 1} if depthwise else {"channels": 5, "filters": count}
    return Case(**shape, **options)


def run(choice, workspace=None, **arrays):
    arrays["workspace"] = np.empty(choice.workspace_bytes, np.uint8) if workspace is None else workspace
    cpu.build(choice, 0).run({name: array.ctypes.data for name, array in arrays.items()}, 0)


def test_the_vector_unit_comes_from_the_features():
    units = {name: (machine.lanes, machine.registers) for name, machine in FOREIGN.items()}
    assert units == {"sse": (4, 16), "neon": (4, 32), "avx2": (8, 16), "avx512": (16, 32)}


@pytest.mark.parametrize("machine", FOREIGN.values(), ids=FOREIGN)
def test_each_instruction_set_compiles_and_calls_no_library(machine):
    micro = micro_kernel(Case().problem, machine)
    grouped = micro_kernel(Case(groups=16, channels=2, filters=2, input=LAST).problem, machine)
    assert grouped.group_size == 2
    problem = Case(scale=FIRST, input_activation="mish", gain=FIRST, residual=FIRST, activation="gelu").problem
    finish = Finish("float16", Steps.of(Case(activation="tanh").problem.epilogue, {}))
    before, after = (Steps.of(program, problem.operands) for program in (problem.prologue, problem.epilogue))
    fused = (prologue, True, before), (epilogue, False, Finish("float16", after))
    wide = micro_kernel(Case(channels=16, filters=64, input=LAST).problem, machine)
    sliding = micro_kernel(with_filters(64, True, sizes=(7, 7), taps=(7, 7), padding=3).problem, machine)
    assert sliding.slides
    others = *fused, (winograd.pack, wide, 4), (winograd.winograd, wide, 4, False, finish)
    others += ((multiply, sliding, finish, False, False, True),)
    for routine in (copy, "float16"), (multiply, micro, finish, False), (multiply, grouped, finish, True), *others:
        object_file = compile_routine(machine, *routine)
        assert object_file.startswith(b"\x7fELF")
        for symbol in b"hfsf2", b"sfhf2", b"__gnu_", b"memset", b"memcpy", b"fmaf", b"expf":
            assert symbol not in object_file


@each_machine
@pytest.mark.parametrize("side", [2, 4])
def test_winograd_at_each_width(machine, side):
    case = Case(batch=2, channels=21, filters=70, groups=2, sizes=(3, 5, 9), taps=(2, 3, 3), padding=1, bias=FIRST)
    case = dataclasses.replace(case, mode="fp32" if side == 2 else "tf32")
    choices = planner.ranked(cpu, case.problem, Target(machine, cores=1), "winograd")
    Cpu().check(case, next(choice for choice in choices if choice.layout.side == side), ALL_VALUES)


@each_machine
@each_order
@dense_and_depthwise
def test_tile_edges(machine, order, depthwise):
    micro = micro_kernel(with_filters(64, depthwise, input=order, sizes=(8, 64)).problem, machine)
    assert (micro.along_filters, micro.depthwise) == (order == LAST, depthwise)
    filters, width = (micro.columns, micro.rows) if micro.along_filters else (micro.rows, micro.columns)
    for change in -1, 0, 1:
        sizes = (6 + change, 2 * width + change)
        case = with_filters(2 * filters + change, depthwise, batch=3, sizes=sizes, padding=1, input=order, bias=FIRST)
        Cpu().check(case, choose(case, machine, tile=(1, 2, 3, width), tile_filters=filters), ALL_VALUES)


@each_machine
@each_order
@dense_and_depthwise
def test_every_number_of_vectors_in_the_last_strip(machine, order, depthwise):
    micro = micro_kernel(with_filters(64, depthwise, input=order, sizes=(8, 64)).problem, machine)
    for vectors in range(1, micro.vectors + 1):
        columns = micro.columns + vectors * micro.lanes - 1
        filters, width = (columns, 5) if micro.along_filters else (5, columns)
        case = with_filters(filters, depthwise, sizes=(width + 2,), taps=(3,), input=order)
        Cpu().check(case, choose(case, machine, tile=(1, 1, 1, width)))


@each_order
@pytest.mark.parametrize("weight", [FIRST, LAST, Layout("hwio")], ids=["oihw", "ohwi", "hwio"])
@pytest.mark.parametrize("taps", [(1, 1), (3, 3)])
def test_channel_block_edges(order, weight, taps):
    block = choose(Case(channels=1024, taps=taps)).tiling.block.channels
    for channels in block - 1, block, block + 1, 2 * block + 1:
        case = Case(channels=channels, filters=19, sizes=(4, 9), taps=taps, input=order, weight=weight)
        Cpu().check(case, choose(case))


FUSED = {"scale": FIRST, "shift": SHARED, "input_activation": "relu", "gain": FIRST}
SHAPES = {
    "fused": Case(batch=2, channels=37, sizes=(5, 19), padding=1, **FUSED),
    "fused_one_pixel": Case(batch=21, channels=19, sizes=(1, 1), taps=(1, 1), **FUSED),
    "fused_pointwise": Case(batch=3, sizes=(3, 7), taps=(1, 1), scale=SHARED, shift=SHARED),
    "fused_depthwise": Case(batch=2, groups=21, channels=1, filters=1, padding=1, upsample=2, **FUSED),
    "upsampled_3d": Case(batch=2, sizes=(2, 1, 11), taps=(2, 3, 3), stride=(1, 1, 3), padding=2, upsample=2, **FUSED),
    "1d": Case(batch=2, sizes=(301,), taps=(5,), stride=3, padding=4, padding_mode="reflect"),
    "3d": Case(batch=2, sizes=(5, 6, 11), taps=(2, 3, 3), stride=(2, 1, 2), dilation=(1, 2, 1), padding=(1, 2, 1)),
    "3d_modes": Case(sizes=(4, 5, 9), taps=(3, 3, 3), padding=2, padding_mode=("circular", "replicate", "reflect")),
    "taps_in_blocks_1d": Case(channels=2, sizes=(700,), taps=(601,), padding=9),
    "taps_in_blocks_2d": Case(channels=2, sizes=(25, 27), taps=(23, 19), stride=2, padding=2, padding_mode="circular"),
    "taps_in_blocks_depthwise": Case(groups=17, channels=1, filters=1, sizes=(21, 22), taps=(19, 19), padding=1),
    "dilation_past_the_tile": Case(sizes=(3, 2100), dilation=(1, 1000), padding=(1, 3)),
    "stride_and_dilation": Case(sizes=(30, 70), taps=(4, 5), stride=(4, 6), dilation=(6, 4), padding=((0, 7), (5, 1))),
    "stride_2": Case(sizes=(9, 75), stride=2, padding=1, mode="bf16"),
    "stride_4": Case(channels=3, sizes=(8, 140), taps=(4, 4), stride=4, mode="fp16"),
    "padding_past_the_image": Case(sizes=(2, 3), padding=(6, 40)),
    "one_pixel": Case(batch=21, channels=40, sizes=(1, 1), taps=(1, 1)),
    "one_column": Case(sizes=(50, 1), padding=(1, 1)),
    "pointwise": Case(batch=3, channels=20, sizes=(7, 9), taps=(1, 1), mode="mixed", residual="output"),
    "direct": Case(batch=2, channels=150, sizes=(5, 13), taps=(1, 1), bias=FIRST, gain=FIRST, activation="relu"),
    "direct_strided": Case(batch=2, channels=3, sizes=(39, 131), stride=2, mode="mixed"),
    "direct_depthwise": Case(groups=32, channels=1, filters=1, sizes=(3, 37), taps=(1, 3), dilation=2),
    "groups_of_four": Case(groups=5, channels=4, filters=4, sizes=(7, 11), padding=1, bias=FIRST),
    "narrow_vectors": Case(groups=2, channels=3, filters=11, sizes=(7, 11), stride=2, padding=1, residual="output"),
    "transposed_sums": Case(groups=35, channels=1, filters=1, sizes=(7, 7), padding=1, residual="output", gain=FIRST),
    "transposed_sums_wide": Case(groups=16, channels=1, filters=1, sizes=(6, 40), taps=(5, 5), padding=2, mode="bf16"),
    "groups": Case(groups=3, channels=6, sizes=(9, 20), mode="fp16", bias=Layout(step=3), bias_dtype="float32"),
    "multiplier": Case(groups=9, channels=1, filters=2, sizes=(9, 20), residual=Layout("reversed", flipped=(1,))),
}


@each_machine
@each_order
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(machine, order, name):
    case = SHAPES[name]
    for filters in (17, 48) if case.filters == 8 else (case.filters,):  # whole vectors of them are written directly
        sized = dataclasses.replace(case, input=order, weight=order, filters=filters)
        Cpu().check(sized, choose(sized, machine), ALL_VALUES)


@each_machine
@each_order
@pytest.mark.parametrize("name", ["direct", "direct_strided", "direct_depthwise"])
def test_direct_stores_and_input_in_place_stay_within_their_arrays(machine, order, name):
    case = dataclasses.replace(SHAPES[name], input=order, weight=order, filters=48 if SHAPES[name].filters > 1 else 1)
    forced = {"input_is_ready": True} if (name, order) == ("direct", FIRST) else {}  # its planes are not aligned
    for tile in (1, 1, 1, 16), (1, 1, 1, 21), (1, 1, 2, 17), (1, 2, 3, 64):
        tile = tuple(map(min, tile, choose(case, machine).tiling.geometry.out_size))
        choice = choose(case, machine, tile=tile, tile_filters=32, **forced)
        assert choice.tiling.input_in_place or (order == FIRST and (name == "direct_strided" or tile[2] > 1))
        check_between_fences(case, choice)


@pytest.mark.parametrize(
    "case, in_place",
    [
        (Case(channels=32, filters=16, input=LAST), True),
        (Case(channels=512, filters=16, input=LAST), False),
        (Case(channels=512, filters=16, taps=(1, 1), input=LAST), True),
        (Case(channels=3, filters=16, sizes=(32, 32), taps=(16, 16), stride=16, input=LAST), True),
        (Case(filters=64, sizes=(28, 28), taps=(1, 1)), True),
        (Case(filters=64, sizes=(27, 27), taps=(1, 1)), False),
        (Case(filters=32, sizes=(27, 27), taps=(1, 1)), True),
    ],
    ids=["one_block", "many_blocks", "pointwise", "patches", "aligned", "unaligned", "unaligned_few_filters"],
)
def test_input_is_copied_where_it_would_crowd_the_cache(case, in_place):
    choice = choose(case, MACHINES["avx2"])
    assert choice.tiling.input_in_place == in_place
    check_between_fences(case, choice)


@each_machine
@pytest.mark.parametrize(
    "case",
    [
        Case(batch=2, channels=40, sizes=(13, 7), padding=1, bias=FIRST),
        Case(sizes=(27, 13), taps=(3, 5), stride=2, padding=(1, 2), padding_mode="reflect", mode="bf16"),
        Case(sizes=(7, 3), dilation=(1, 2), padding=(1, 3), upsample=2, **FUSED),
        Case(sizes=(25, 14), taps=(1, 1), stride=2),
    ],
    ids=["padded", "strided", "fused", "pointwise"],
)
def test_short_rows_unfold_into_one_line(machine, case):
    *_, height, width = case.problem.output.shape
    for rows in 3, 4, height:
        choice = choose(case, machine, tile=(1, 1, rows, width), unfolds=True)
        assert choice.tiling.joins_rows and choice.tiling.writes_directly
        check_between_fences(case, choice)
    for tile in (1, 1, 1, width), (1, 1, 4, width - 2), (1, case.batch, 2, width):
        check_between_fences(case, choose(case, machine, tile=tile, unfolds=True))


MASKED = {
    "3x3": Case(batch=2, sizes=(9, 17), padding=1, bias=FIRST),
    "strided": Case(sizes=(12, 31), taps=(3, 5), stride=2, dilation=(2, 1), padding=((0, 3), (2, 1))),
    "padding_past_the_image": Case(sizes=(2, 3), padding=(4, 9)),
    "taps_around_the_image": Case(sizes=(1, 2), dilation=3, padding=4),
    "pointwise": Case(batch=2, sizes=(3, 8), taps=(1, 1), padding=(1, 0)),
    "causal_1d": Case(batch=3, sizes=(45,), taps=(4,), padding=((3, 0),)),
    "3d": Case(batch=2, sizes=(4, 5, 10), taps=(3, 2, 3), padding=1, activation="relu", gain=FIRST),
    "most_taps": Case(sizes=(4, 47), taps=(2, 31), padding=(1, 3)),
}


@each_machine
@pytest.mark.parametrize("group_size", [1, 2])
@pytest.mark.parametrize("name", MASKED)
def test_padded_input_is_read_in_place_through_masks(machine, group_size, name):
    case = dataclasses.replace(MASKED[name], groups=80, channels=group_size, filters=group_size, input=LAST)
    sizes = choose(case, machine).tiling.geometry.out_size
    for tile in sizes, (1, 1, 1, 7), (1, 2, 3, 13):
        choice = choose(case, machine, tile=tuple(map(min, tile, sizes)), tile_filters=48)
        assert choice.tiling.masks_taps
        check_between_fences(case, choice)
    Cpu().check(case, choice, ALL_VALUES)


@pytest.mark.parametrize(
    "changes", [{"taps": (1, 63)}, {"padding_mode": ("zeros", "reflect")}, {"mode": "bf16"}, {"residual": LAST}, FUSED]
)
def test_what_masks_cannot_express_goes_through_the_halo(changes):
    case = Case(groups=16, channels=1, filters=1, sizes=(3, 70), padding=1, input=LAST, **changes)
    assert not choose(case).tiling.input_in_place
    Cpu().check(case, choose(case), ALL_VALUES)


LARGE = Case(groups=48, channels=1, filters=1, sizes=(5, 14), taps=(7, 7), padding=3)
SLIDING = {  # a change, and whether the main loop stores the output in channels-first and in channels-last
    "seven_rows": ({"batch": 2, "bias": FIRST, "gain": FIRST, "activation": "relu"}, True, True),
    "eight_rows": ({"sizes": (3, 24), "taps": (5, 5), "padding": 2}, True, True),
    "unpadded": ({"sizes": (8, 22), "padding": 0}, True, True),
    "overhang": ({"sizes": (3, 27)}, False, True),
    "colliding_planes": ({"groups": 16, "sizes": (32, 32)}, False, True),
    "odd_filters": ({"groups": 37}, False, False),
    "fused": ({"sizes": (3, 27), "residual": "output", **FUSED}, False, False),
    "upsampled": ({"sizes": (3, 7), "upsample": 2, "padding_mode": ("reflect", "circular")}, True, True),
    "16_bits": ({"mode": "bf16", "bias": FIRST}, True, True),
    "outer_stride": ({"sizes": (11, 7), "stride": (2, 1)}, True, True),
    "outer_dilation": ({"sizes": (25, 7), "stride": (2, 1), "dilation": (3, 1)}, True, True),
    "3d": ({"sizes": (3, 4, 16), "taps": (2, 3, 5), "padding": (1, 1, 2)}, True, True),
    "lines_in_blocks": ({"sizes": (4, 16), "taps": (19, 19), "padding": 9}, True, True),
    "line_in_blocks": ({"groups": 16, "sizes": (331,), "taps": (301,), "padding": 0}, False, True),
}


@each_machine
@each_order
@pytest.mark.parametrize("name", SLIDING)
def test_large_depthwise_filters_slide(machine, order, name):
    changes, *is_direct = SLIDING[name]
    case = dataclasses.replace(LARGE, input=order, weight=order, **changes)
    choice = choose(case, machine)
    micro, sizes = choice.tiling.micro, choice.tiling.geometry.out_size
    assert micro.slides and choice.tiling.writes_directly == is_direct[order == LAST]
    assert choice.tiling.stores_transposed == (order == FIRST and is_direct[0])
    Cpu().check(case, choice, ALL_VALUES)
    for tile in sizes, (1, 2, 2, micro.rows), (1, 1, 3, micro.rows + 2), (1, 1, 1, 1):
        check_between_fences(case, choose(case, machine, tile=tuple(map(min, tile, sizes)), tile_filters=32))


@each_machine
@pytest.mark.parametrize("rows", [7, 8])
def test_a_sliding_window_stops_after_any_tap(machine, rows):
    for taps in range(5, 2 * rows + 2):
        case = dataclasses.replace(
            LARGE, sizes=(6, 2 * rows + taps - 1), taps=(25 // taps + 1, taps), padding=0, input=LAST
        )
        choice = choose(case, machine)
        assert choice.tiling.micro.slides and choice.tiling.micro.rows == rows
        Cpu().check(case, choice, ALL_VALUES)


@pytest.mark.parametrize(
    "changes",
    [
        {"taps": (3, 7)},
        {"taps": (9, 3)},
        {"stride": (1, 2)},
        {"dilation": (1, 2)},
        {"sizes": (5, 10)},
        {"sizes": (5, 6), "taps": (5, 5)},
    ],
)
def test_where_a_window_does_not_slide(changes):
    case = dataclasses.replace(LARGE, input=LAST, **changes)
    assert not choose(case).tiling.micro.slides
    Cpu().check(case, choose(case), ALL_VALUES)


def test_seven_sums_are_too_few_for_a_long_sum():
    problem = dataclasses.replace(LARGE, taps=(13, 13), padding=6).problem
    assert micro_kernel(problem, MACHINES["avx512"]).slides and not micro_kernel(problem, MACHINES["avx2"]).slides


@each_order
@pytest.mark.parametrize("taps", [5, 7])
def test_large_images_are_fetched_ahead_or_read_in_place(order, taps):
    case = dataclasses.replace(LARGE, batch=3, groups=224, sizes=(28, 28), taps=(taps, taps), padding=taps // 2)
    case = dataclasses.replace(case, input=order)
    choice = choose(case)
    assert comes_from_afar(case.problem) and not comes_from_afar(case.problem.with_batch(1))
    assert choice.tiling.input_in_place if (order, taps) == (LAST, 5) else choice.tiling.micro.slides
    check_between_fences(case, choice)


@each_order
def test_sliding_changes_no_bit(order):
    case = dataclasses.replace(LARGE, batch=2, sizes=(9, 28), input=order, bias=FIRST, activation="silu")
    arrays = {name: placed.array for name, placed in case.arrays("floats").items()}
    target = Target(HOST, cores=1)
    fixed = dataclasses.replace(micro_kernel(case.problem, HOST), rows=6, slides=False)
    results = set()
    for problem in case.problem, case.problem.with_batch(1):
        for choice in *cpu.candidates("tiled", problem, target, Search()), best_with(fixed, problem, target):
            arrays["output"][...] = np.nan
            run(choice, **arrays)
            results.add(arrays["output"][0].tobytes())
    assert len(results) == 1


@each_machine
@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize(
    "changes",
    [
        {"groups": 24, "padding": 1},
        {"groups": 11, "padding": 1, "padding_mode": "circular", "weight": LAST, "bias": FIRST},
        {"groups": 9, "stride": 2, "mode": "fp16", "residual": "output", **FUSED},
        {"groups": 16, "taps": (6, 6), "input": FIRST, "output": LAST},
    ],
    ids=["in_place", "odd", "fused", "full_block"],
)
def test_small_groups_share_a_vector(machine, size, changes):
    case = Case(**{"batch": 2, "channels": size, "filters": size, "sizes": (8, 13), "input": LAST, **changes})
    choice = choose(case, machine)
    assert choice.tiling.micro.group_size == (size if size < machine.lanes else 1)
    Cpu().check(case, choice, ALL_VALUES)


@pytest.mark.parametrize("name", SHAPES)
def test_plain(name):
    Cpu().check(SHAPES[name], choose(SHAPES[name], kernel="plain"), ALL_VALUES)


@each_machine
@pytest.mark.parametrize("output", [FIRST, LAST, Layout(step=2, flipped=(-1,))], ids=["first", "last", "strided"])
def test_each_way_to_copy(machine, output):
    for input in FIRST, LAST, Layout(step=2), Layout(flipped=(1, -1)), Layout(expanded=(1,)), Layout("reversed"):
        for channels, width in (3, 3), (5, 6), (17, 35):
            case = Case(channels=channels, filters=18, sizes=(4, width), padding=1, input=input, weight=input)
            case = dataclasses.replace(case, output=output)
            Cpu().check(case, choose(case, machine))


@each_order
@dense_and_depthwise
def test_bits_depend_on_neither_tile_nor_batch(order, depthwise):
    case = with_filters(40, depthwise, batch=3, sizes=(13, 21), padding=1, input=order, activation="silu")
    case = case if depthwise else dataclasses.replace(case, channels=70)
    arrays = {name: placed.array for name, placed in case.arrays("floats").items()}
    results = set()
    for problem in case.problem, case.problem.with_batch(1):
        for choice in cpu.candidates("tiled", problem, Target(HOST, cores=1), Search()):
            arrays["output"][...] = np.nan
            run(choice, **arrays)
            results.add(arrays["output"][0].tobytes())
    assert len(results) == 1


def through_a_unit_filter(values, case, machine):
    """The input and output are one row each; the filter is the number one."""
    case = dataclasses.replace(case, channels=1, filters=1, sizes=values.shape, taps=(1,))
    arrays = case.arrays()
    arrays["input"].array[...], arrays["weight"].array[...] = values, 1
    return case, arrays, choose(case, machine)


@pytest.mark.parametrize("machine", [HOST, MACHINES["sse"]], ids=["host", "sse"])
@pytest.mark.parametrize("mode, dtype", [("fp16", "float16"), ("bf16", "bfloat16")])
@pytest.mark.parametrize("nudge", [0, 2.0**-25, 2.0**-11, 2.0**-8, 0.3, 16, -1e38])
def test_every_16_bit_value_converts_and_rounds_to_even(machine, mode, dtype, nudge):
    values = np.arange(1 << 16, dtype=np.uint16).view(DTYPES[dtype])
    case, arrays, choice = through_a_unit_filter(values, Case(mode=mode, bias=FIRST, bias_dtype="float32"), machine)
    arrays["bias"].array[...] = nudge
    Cpu().run(choice, arrays)
    with np.errstate(all="ignore"):
        rounded = (values.astype(np.float32) + np.float32(nudge)).astype(values.dtype).astype(np.float64)
        assert reference.first_wrong(arrays["output"].array.ravel(), rounded, 0.0) is None, case


@pytest.mark.parametrize("machine", [HOST, MACHINES["sse"]], ids=["host", "sse"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_the_whole_range(machine, name):
    magnitudes = np.concatenate([np.linspace(0, 12, 4000), np.geomspace(1e-30, 3e38, 4000), [np.inf, np.nan]])
    values = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    activation = (name, 0.1) if name == "leaky_relu" else name
    case, arrays, choice = through_a_unit_filter(values, Case(activation=activation), machine)
    result, allowed = expected(case.problem, arrays, "floats")
    Cpu().run(choice, arrays)
    assert reference.first_wrong(arrays["output"].array, result, allowed) is None


def fenced(array, at_end):
    """A copy right beside a forbidden page. At the end it leaves one byte, and so is misaligned."""
    pages = array.nbytes // mmap.PAGESIZE + 1
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in 0, pages + 1:
        fence = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes - 1 if at_end else mmap.PAGESIZE
    result = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
    result[...] = array
    return result


def check_between_fences(case, choice):
    if sys.platform == "win32":
        pytest.skip("needs mprotect")
    placed = case.arrays()
    result, allowed = expected(case.problem, placed, "integers")
    for at_end in False, True:
        arrays = {name: fenced(array.array, at_end) for name, array in placed.items()}
        run(choice, fenced(np.zeros(choice.workspace_bytes, np.uint8), at_end), **arrays)
        assert reference.first_wrong(arrays["output"], result, allowed) is None


@each_machine
@each_order
@pytest.mark.parametrize(
    "name", ["stride_2", "stride_4", "pointwise", "3d", "taps_in_blocks_depthwise", "fused_depthwise"]
)
def test_nothing_outside_an_array_is_touched_at_any_alignment(machine, order, name):
    case = dataclasses.replace(SHAPES[name], input=order, weight=order, bias=FIRST, residual=order)
    case = dataclasses.replace(case, filters=case.filters if case.filters < 8 else 17)
    check_between_fences(case, choose(case, machine))


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is reserved but not committed")
@pytest.mark.parametrize("kernel", ["tiled", "plain"])  # Winograd reads and writes arrays with tiled's routines
@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_32_bits(kernel, axis):
    case = Case(batch=2, channels=2, filters=2, sizes=(2, 2), taps=(2, 2), padding=((0, 1), (0, 1)))
    placed, problem = case.arrays(), case.problem
    result, allowed = expected(problem, placed, "integers")
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    far_elements = (1 << 32) + 64
    memory = mmap.mmap(-1, far_elements * 4 + 4096, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    strides = tuple(far_elements if i == axis else 1 << (3 - i) for i in range(4))
    arrays = {}
    for i, name in enumerate(placed):
        arrays[name] = np.ndarray((2, 2, 2, 2), np.float32, memory, 1024 * i, [4 * stride for stride in strides])
        arrays[name][...] = placed[name].array
        problem = dataclasses.replace(problem, **{name: dataclasses.replace(getattr(problem, name), strides=strides)})
    run(planner.choose(cpu, problem, Target(HOST, cores=1), kernel), **arrays)
    assert reference.first_wrong(arrays["output"], result, allowed) is None


@each_order
@pytest.mark.parametrize("channels", [5, 70], ids=["one_block", "three_blocks"])
@pytest.mark.parametrize("band", [2, 4, 6])
def test_panels_that_serve_several_tiles(order, channels, band):
    """Six tiles and three ranges of filters; the last of each is short."""
    case = Case(channels=channels, filters=40, sizes=(24, 17), weight=Layout("hwio"), input=order)
    choice = choose(case, tile=(1, 1, 4, 15), tile_filters=16, band=band)
    assert choice.tiling.panel_bytes and (choice.tiling.tiles, choice.tiling.filter_ranges) == (6, 3)
    Cpu().check(case, choice, ALL_VALUES)
