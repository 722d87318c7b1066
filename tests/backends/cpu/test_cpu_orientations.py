"""Which array serves as the filter in a filter's gradient, and which axis the vectors run along."""

import dataclasses

import numpy as np
import pytest
from cases import FIRST, LAST, Case, Layout
from runners import Cpu

from haloconv._backends.cpu.gradients import InputAsFilter
from haloconv._planning import planner

each_order = pytest.mark.parametrize("order", [FIRST, LAST], ids=["channels_first", "channels_last"])


def gradient(**options):
    return Case(**{"batch": 2, "channels": 32, "filters": 32, "operation": "filter_gradient", **options})


def usual(case):
    runner = Cpu()
    return planner.choose(runner.backend, case.problem, runner.target)


def bits(case, choice):
    arrays = case.arrays("floats")
    Cpu().run(choice, arrays)
    return arrays["output"].array.tobytes()


def retiled(choice, tile):
    tile = tuple(map(min, tile, choice.tiling.geometry.out_size))
    return dataclasses.replace(choice, tiling=dataclasses.replace(choice.tiling, tile=tile))


# Each with whether the input serves as the filter.
GRADIENTS = {
    "3x3": (gradient(sizes=(19, 21), padding=1), False),
    "3x3_filter_last": (gradient(sizes=(19, 21), padding=1, weight=LAST), True),
    "pointwise": (gradient(sizes=(7, 7), taps=(1, 1), filters=37), True),
    "pointwise_strided": (gradient(sizes=(13, 14), taps=(1, 1), stride=(2, 3), dilation=2), True),
    "pointwise_padded": (gradient(sizes=(13, 14), taps=(1, 1), stride=2, padding=1), False),
    "strided": (gradient(sizes=(15, 15), stride=2, padding=1, channels=21, weight=LAST, mode="bf16"), False),
    "few_filters": (gradient(sizes=(20, 23), filters=1, dilation=(2, 1), padding=((0, 3), (2, 1))), True),
    "flipped": (gradient(sizes=(20, 23), filters=1, padding=1, weight=Layout(flipped=(1, -1)), mode="fp16"), True),
    "1d": (gradient(sizes=(601,), taps=(4,), padding=((3, 0),), weight=LAST), True),
    "3d": (gradient(sizes=(5, 6, 7), taps=(2, 3, 1), padding=((1, 0), (1, 1), (0, 0)), filters=1), True),
    "groups": (gradient(sizes=(9, 9), groups=3, channels=9, filters=5, padding=1), False),
}


@each_order
@pytest.mark.parametrize("name", GRADIENTS)
def test_filter_gradients(order, name):
    case, exchanges = GRADIENTS[name]
    case = dataclasses.replace(case, input=order)
    first = usual(case)
    assert isinstance(first.problem, InputAsFilter) == exchanges
    choices = [first, *(retiled(first, tile) for tile in [(7, 7, 7, 7), (5, 5, 2, 2), (1, 1, 1, 1)])]
    Cpu().check(case, first)
    Cpu().check(case, Cpu().choices(case, "plain")[0], ["integers"])
    assert len({bits(case, choice) for choice in choices}) == 1


@each_order
def test_a_gradients_halo_is_copied_for_many_channels_at_once(order):
    tiling = usual(gradient(sizes=(19, 21), padding=1, input=order)).tiling
    assert tiling.stacked_axis == 1 and len(tiling.halo_rows()) == tiling.halo[-2].length


@each_order
@pytest.mark.parametrize(
    "changes",
    [
        {"sizes": (19, 21), "padding": 1},
        {"sizes": (5, 5), "padding": 1, "batch": 2, "groups": 32, "weight": Layout("hwio")},
        {"sizes": (12, 13), "taps": (7, 7), "stride": 2, "padding": 3, "batch": 1, "mode": "bf16"},
        {"sizes": (4, 5, 6), "taps": (3, 3, 3), "padding": 1, "groups": 3},
    ],
)
def test_a_depthwise_layers_gradient_stays_depthwise(order, changes):
    case = gradient(**{"groups": 35, "channels": 1, "filters": 1, "input": order, **changes})
    assert usual(case).tiling.micro.depthwise
    Cpu().check(case, usual(case))


@pytest.mark.parametrize("name", ["3x3", "3x3_filter_last"])
def test_a_nan_stays_in_its_channel_of_a_gradient(name):
    case = GRADIENTS[name][0]
    arrays = case.arrays()
    arrays["input"].array[1, 5, 0, 0] = np.nan
    Cpu().run(usual(case), arrays)
    result = arrays["output"].array
    assert np.isnan(result[:, 5, :2, :2]).all() and np.isfinite(np.delete(result, 5, axis=1)).all()


@pytest.mark.parametrize(
    "case",
    [
        Case(channels=40, filters=35, sizes=(7, 7), padding=1, bias=FIRST, residual="output"),
        Case(channels=3, filters=32, sizes=(32, 144), taps=(16, 16), stride=16, batch=2, mode="fp16"),
        Case(channels=40, filters=4, sizes=(5, 37), padding=1, input=LAST, weight=LAST, scale=FIRST),
    ],
    ids=["short_rows", "patches", "few_filters"],
)
def test_vectors_along_either_axis_give_the_same_bits(case):
    every = Cpu().choices(case, "tiled")
    assert len({str(choice.settings) for choice in every}) == len(every)
    choices = {choice.tiling.micro.along_filters: choice for choice in every[::-1]}
    for along_filters in False, True:
        Cpu().check(case, choices[along_filters], ("integers", "floats", "specials"))
    assert bits(case, choices[False]) == bits(case, choices[True])


@pytest.mark.parametrize(("size", "along_filters"), [(4, True), (96, False)])
def test_channels_first_rows_that_fill_no_vectors_turn(size, along_filters):
    case = Case(channels=256, filters=64, sizes=(size, size - 1), taps=(1, 1), operation="transposed")
    assert usual(case).longest.tiling.micro.along_filters == along_filters


@pytest.mark.parametrize("mode", ["fp32", "fp16"])
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (4, 2), (5, 2), (6, 3)])
def test_taps_that_run_backwards_or_skip(mode, taps, stride):
    case = Case(channels=70, filters=19, sizes=(3, 18), taps=(taps, taps), stride=stride, padding=1, mode=mode)
    for order in FIRST, LAST:
        transposed = dataclasses.replace(case, operation="transposed", input=order, bias=FIRST)
        Cpu().check(transposed, Cpu().choices(transposed, "tiled")[0])
