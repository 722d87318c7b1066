"""Pieces that are narrower than their kernel's, so that a size spreads over more blocks."""

from dataclasses import replace

import pytest
from cases import FIRST, LAST, Case
from runners import Emulator, Gpu, cheapest_of_each, hopper

from haloconv._backends.cuda.runtime import compiler

BOXES = Case(batch=2, channels=80, filters=72, sizes=(11, 13), padding=1, mode="fp16", input=LAST, weight=LAST)
ROWS = replace(BOXES, taps=(1, 1), padding=0, mode="bf16")
CASES = {
    "boxes": BOXES,
    "rows": ROWS,
    "strided_with_residual": replace(BOXES, stride=2, sizes=(19, 25), bias=FIRST, residual=LAST),
    "in_place": replace(ROWS, filters=96, residual="output", activation="relu"),
    "tf32_1d": replace(BOXES, mode="tf32", sizes=(150,), taps=(5,), dilation=3),
    "grouped": replace(BOXES, channels=32, filters=32, groups=3),
    "3d": replace(BOXES, batch=1, channels=16, sizes=(3, 5, 13), taps=(2, 3, 3)),
    "upsampled": replace(BOXES, channels=32, sizes=(5, 9), upsample=2),
}
PLANES = replace(BOXES, batch=3, input=FIRST, weight=LAST)
FLAT = {
    "planes": PLANES,
    "picked_rows": replace(PLANES, weight=FIRST, channels=256, filters=64, sizes=(7, 9)),
    "pointwise_tf32": replace(PLANES, mode="tf32", taps=(1, 1), padding=0, bias=FIRST, residual=FIRST),
    "strided_channels_last": replace(BOXES, stride=2, sizes=(19, 25), residual="output"),
    "3d": replace(PLANES, channels=16, sizes=(3, 5, 7), taps=(2, 3, 3), input_activation="relu"),
}


def flat(runner, case):
    """The cheapest for each number of pieces and of spare positions."""
    choices = [choice for choice in runner.choices(case, "wgmma") if not choice.spec.config.shape.piece_rows]
    kinds = {(choice.spec.config.shape.pieces, choice.grid.spare_columns): choice for choice in choices[::-1]}
    assert any(spare for _, spare in kinds)
    return [choice for (_, spare), choice in sorted(kinds.items()) if spare]


@pytest.mark.parametrize("name", FLAT)
def test_flat_pieces_on_the_emulator(name):
    runner = Emulator(sms=7)
    runner.check(FLAT[name], flat(runner, FLAT[name])[-1], ["integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", FLAT)
def test_flat_pieces_on_a_gpu(name):
    runner = hopper(Gpu(sms=7))
    for choice in flat(runner, FLAT[name]):
        runner.check(FLAT[name], choice)


def narrowed(runner, case):
    """The cheapest for each number of pieces, height of a box and way round."""

    def kind(choice):
        shape = choice.spec.config.shape
        return shape.pieces, shape.rows, choice.spec.layout.access.is_swapped(shape)

    boxes = (choice for choice in runner.choices(case, "wgmma") if choice.spec.config.shape.piece_rows)
    return cheapest_of_each((choice for choice in boxes if choice.grid.spare_columns), kind)


@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name):
    runner = Emulator(sms=7)
    runner.check(CASES[name], narrowed(runner, CASES[name])[-1], ["integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    runner = hopper(Gpu(sms=7))
    for choice in narrowed(runner, CASES[name]):
        runner.check(CASES[name], choice)


ONE_TAP = {
    "rows": replace(ROWS, batch=1, filters=64, bias=FIRST, activation="relu"),
    "residual": replace(ROWS, batch=1, filters=128, mode="fp16", residual=LAST),
    "tf32": replace(ROWS, batch=1, filters=64, mode="tf32"),
}


def check_each_width(runner, case, widths, *data):
    """One kernel of 176 positions, on images that leave each of the blocks so many."""
    widest = replace(case, sizes=(runner.target.sms, 176))
    spec = next(
        choice.spec
        for choice in runner.choices(widest, "wgmma")
        if (choice.spec.config.shape.pixels, choice.spec.config.shape.channels) == (176, case.filters)
        and choice.spec.layout.most_spare_pixels == 96
        and choice.spec.config.resident == 1
    )
    for width in widths:
        sized = replace(case, sizes=(runner.target.sms, width))
        choice = spec.bind(runner.choices(sized, "wgmma")[0].given)
        assert choice.grid.spare_columns == 176 - width
        runner.check(sized, choice, *data)


@pytest.mark.parametrize("name", ONE_TAP)
def test_narrowed_products_of_boxes_on_the_emulator(name):
    check_each_width(Emulator(sms=2), ONE_TAP[name], (41, 81, 160, 161), ["integers"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ONE_TAP)
def test_narrowed_products_of_boxes_on_a_gpu(name):
    check_each_width(
        hopper(Gpu(sms=2)), ONE_TAP[name], (41, 80, 81, 96, 97, 112, 113, 128, 129, 144, 145, 160, 161, 176)
    )


@pytest.mark.parametrize("stream_k", [False, True])
def test_the_products_of_several_widths_overlap(stream_k):
    case = replace(BOXES, channels=1920, filters=1280, sizes=(32, 32))
    specs = (choice.spec for choice in Emulator().choices(case, "wgmma") if choice.spec.config.loader == "TMA")
    spec = next(spec for spec in specs if spec.layout.most_spare_pixels and spec.config.stream_k == stream_k)
    _, report = compiler.compile_stub(spec.source(large=False), "sm_90a")
    assert "registers" in report
    assert "serialized" not in report


@pytest.mark.parametrize("sms", [5, 31, 132])
def test_they_cover_the_image_in_no_more_waves(sms):
    for choice in narrowed(Emulator(sms=sms), ROWS):
        whole, *_ = choice.spec.choices(choice.given)
        slots, (_, _, columns, _) = sms * choice.spec.config.resident, choice.tile
        assert 0 <= choice.grid.pixel_tiles * columns - choice.problem.pixels < columns
        assert -(-choice.grid.tiles // slots) == -(-whole.grid.tiles // slots)
