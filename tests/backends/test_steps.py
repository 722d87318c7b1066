"""Any program of pointwise steps, on every back end and kernel family."""

import itertools
import random

import pytest
import random_cases
import random_steps
from cases import FIRST, LAST, Case
from families import FAMILIES, marked
from runners import Emulator, Gpu, hopper

from haloconv._core.pointwise import PRIMITIVES


def test_random_programs_have_every_primitive():
    assert random_steps.BUILDERS.keys() == PRIMITIVES.keys()


@pytest.mark.parametrize("family", [*map(marked, FAMILIES)], ids=str)
def test_random_programs(family, pytestconfig):
    if not family.has_a_runner:
        pytest.skip("this GPU has no such instructions")
    generator = random.Random(f"{family} {pytestconfig.getoption('seed')}")
    drawn = (random_cases.draw(generator) for _ in itertools.count())
    cases = (random_steps.with_programs(generator, case) for case in drawn if case.operation != "filter_gradient")
    for _ in range(2 if family.place in ("emulator", "vulkan") else 6):
        runner, case = family.first_accepted(cases, generator)
        runner.check(case, generator.choice(runner.choices(case, family.kernel)), ["floats"])


@pytest.mark.parametrize("runner", [Emulator, pytest.param(Gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", [FIRST, LAST], ids=["transposing", "rewriting"])
def test_padding_stays_zero_where_the_prologue_does_not_keep_one(runner, layout):
    """So do the channels past the last, in the loaders that apply steps to whole stages."""
    case = Case(2, 40, 24, (9, 16), padding=1, mode="fp16", input=layout, residual=layout)
    case, runner = random_steps.with_programs(random.Random(1), case), hopper(runner())
    choice = next(each for each in runner.choices(case, "wgmma") if "TMA" in each.settings["loader"])
    runner.check(case, choice, ["floats"])
