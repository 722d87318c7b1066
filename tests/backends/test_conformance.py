"""One suite for every back end and kernel family: on the CPU, Vulkan, the CUDA emulator and, marked `gpu`, on a GPU.

Nearly every case is a compile, so the suite is no full product. Each case fixes what it is about and takes the rest
(mode, memory order, GPU, candidate) from a generator seeded with its name. test_campaign.py searches further.
"""

import itertools
import random
import re
from collections import defaultdict
from dataclasses import replace

import hypothesis
import numpy as np
import pytest
import random_cases
from cases import FIRST, LAST, MODES, Case, Layout
from families import FAMILIES, marked
from features import FEATURES, FILTER_GRADIENTS, bundles, together
from hypothesis import strategies as st
from runners import Emulator

from haloconv._backends.cuda.common.target import CARDS


@pytest.fixture(params=[marked(family) for family in FAMILIES], ids=str)
def family(request):
    return request.param


# A family gets the first of these that it accepts, so a general one has ragged channels, and a narrow one is not idle.
SHAPES = [
    Case(batch=2, channels=40, filters=24, sizes=(9, 16), padding=1),
    Case(batch=2, channels=64, filters=64, sizes=(9, 16), padding=1),
    Case(batch=2, channels=3, filters=24, sizes=(9, 16), padding=1),
    Case(batch=2, channels=1, filters=1, groups=24, sizes=(9, 16), padding=1),
    Case(batch=2, channels=40, filters=24, sizes=(9, 16), taps=(1, 1)),
]


def variations(family, changes, generator):
    """The shapes with `changes`, in every mode and memory order that those leave open."""
    for shape in SHAPES[2:] if family.kernel == "plain" else SHAPES:  # it has no tile to fill
        others = list(itertools.product([*MODES, "fp16", "fp16", "bf16"], (FIRST, LAST)))  # half of them 16-bit
        for mode, order in generator.sample(others, len(others)):
            yield replace(shape, **{"mode": mode, "input": order, "weight": order, **changes})


def pick(family, name, changes):
    generator = random.Random(f"{family} {name}")
    found = family.first_accepted(variations(family, changes, generator), generator)
    if not found:
        pytest.skip(f"{family.kernel} takes no such problem")
    return *found, generator


def each_feature(features, families):
    """Alone where that is quick, and in bundles where a compile takes long."""
    for family in families:
        for names in bundles(features) if family.place in ("emulator", "vulkan") else ([name] for name in features):
            yield pytest.param(family, names, id=f"{family}-{'+'.join(names)}", marks=marked(family).marks)


def accepted(family, features, names, **more):
    """One case with all those features; or, if the family takes none, a case for each that it does take."""
    generator = random.Random(f"{family} {names} {more}")
    cases = variations(family, together(features, names) | more, generator)
    if more:  # a filter's gradient has one type throughout
        cases = (case for case in cases if len(set(MODES[case.mode][:2])) == 1)
    if found := family.first_accepted(cases, generator):
        return [(*found, generator)]
    return [each for name in names if len(names) > 1 for each in accepted(family, features, [name], **more)]


@pytest.mark.parametrize(("family", "names"), [*each_feature(FEATURES, FAMILIES)])
def test_feature(family, names):
    """With specials, a NaN or an infinity must reach the outputs whose window holds it, and no others."""
    if not (found := accepted(family, FEATURES, names)):
        pytest.skip(f"{family.kernel} takes no such problem")
    for runner, case, generator in found:
        # A software renderer takes seconds to compile a large tile, and `test_edges_of_a_tile` has those.
        drawn = generator.choices(runner.choices(case, family.kernel), k=4 if family.place == "vulkan" else 1)
        choice = min(drawn, key=lambda choice: np.prod(tile_of(getattr(choice, "longest", choice))))
        runner.check(case, choice, ("integers", "floats", "specials"))


@pytest.mark.parametrize("name", ["transposed_half", "transposed_idle_in_place", "transposed_3d"])
@pytest.mark.parametrize("family", [marked(f) for f in FAMILIES if f.kernel in ("wgmma", "warp")], ids=str)
def test_phases_share_one_packed_filter(family, name):
    runner, case, _ = pick(family, name, FEATURES[name] | {"mode": "bf16", "dilation": 1})
    runner.check(case, next(choice for choice in runner.choices(case, family.kernel) if choice.packing), ["integers"])


@pytest.mark.parametrize(
    ("family", "names"), [*each_feature(FILTER_GRADIENTS, [family for family in FAMILIES if family.place != "vulkan"])]
)
def test_filter_gradient(family, names):
    if not (found := accepted(family, FILTER_GRADIENTS, names, operation="filter_gradient")):
        pytest.skip(f"{family.kernel} takes no such problem")
    for runner, case, generator in found:
        choices = runner.choices(case, family.kernel)
        kinds = {bool(getattr(choice, "copies", ())): choice for choice in generator.sample(choices, len(choices))}
        for choice in kinds.values():  # one that reads the arrays in place, and one that copies them
            runner.check(case, choice)


def test_no_family_escapes_by_refusing(family):
    least = len(FEATURES) if family.kernel == "plain" else len(FEATURES) // 3
    taken = list(itertools.islice((name for name in FEATURES if accepted(family, FEATURES, [name])), least))
    assert len(taken) == least or (family.place == "gpu" and not taken)  # the GPU may be of another architecture


def tile_of(choice):
    """Filters, rows, columns and channels. A kernel that has no tile gets the edges of a vector."""
    if tiling := getattr(choice, "tiling", None):
        return tiling.tile_filters, *tiling.tile[-2:], tiling.block.channels
    if choice.kernel == "winograd":
        return choice.layout.tiling.tile_filters, *choice.layout.tiling.tile[-2:], choice.layout.terms_at_a_time
    return getattr(choice, "tile", (8, 1, 16, 8))


def around(case, tile, excess, repeats):
    filters, rows, columns, channels = (max(1, size * repeats + excess) for size in tile)
    sizes = (rows if tile[1] > 1 else 1, columns)
    if case.groups > 1:
        return replace(case, batch=1, sizes=sizes, groups=filters)
    return replace(case, batch=1, sizes=sizes, filters=filters, channels=channels if case.channels > 3 else 3)


@pytest.mark.parametrize("excess", [-1, 0, 1], ids=["under", "equal", "over"])
@pytest.mark.parametrize("which", [0, -1, 1, -2])
def test_edges_of_a_tile(family, which, excess):
    """`which` counts the family's tiles from the smallest, or from the largest."""
    order = LAST if which % 2 else FIRST
    runner, case, _ = pick(family, f"tile {which}", {"input": order, "weight": order, "bias": FIRST})
    roomy = around(case, (256, 32, 256, 64), 0, 1)
    roomy = case if runner.why_not(roomy, family.kernel) else roomy
    tiles = sorted({tile_of(choice) for choice in runner.choices(roomy, family.kernel)}, key=lambda t: (np.prod(t), t))
    if not -len(tiles) <= which < len(tiles):
        pytest.skip(f"{family.kernel} has too few tiles")
    # A planner fits its tiles to the problem, so it may not offer this one at its own edge. Then take the most alike.
    edges = [around(case, tiles[which], excess, repeats) for repeats in (1, 2)]
    offers = [
        (sum(a == b for a, b in zip(tile_of(choice), tiles[which], strict=True)), edge, choice)
        for edge in edges
        if not runner.why_not(edge, family.kernel)
        for choice in runner.choices(edge, family.kernel)
    ]
    _, edge, choice = max(offers, key=lambda offer: offer[0])
    runner.check(edge, choice)


# Small versions of real layers. They are aligned and dense, as the fastest paths demand.
LAYERS = [
    Case(channels=64, filters=128, sizes=(8, 64), padding=1, bias=FIRST),
    Case(channels=256, filters=56, sizes=(14, 16), padding=1, residual=FIRST, activation="relu"),
    Case(batch=2, channels=256, filters=136, sizes=(8, 32), taps=(1, 1)),
    Case(channels=32, filters=64, sizes=(30, 64), stride=2, padding=1),
    Case(channels=3, filters=32, sizes=(16, 64), padding=1),
    Case(channels=1, filters=1, groups=32, sizes=(16, 32), padding=1),
]


def switches(choices):
    """For each CUDA choice, its compile-time settings that take few values, and so select code rather than size it."""
    settings = [set(re.findall(r"(\w+) = (\w+);", choice.launch.stub)) for choice in choices]
    values = defaultdict(set)
    for name, value in set().union(*settings):
        values[name].add(value)
    return [sorted((name, value) for name, value in each if 1 < len(values[name]) <= 3) for each in settings]


@pytest.mark.parametrize("mode", ["fp32", "tf32", "fp16", "bf16", "mixed"])
@pytest.mark.parametrize(
    "family", [marked(family) for family in FAMILIES if family.place in ("emulator", "gpu")], ids=str
)
def test_code_paths_of_real_layers(family, mode):
    """Of all candidates, it takes again and again the one with the most switches, then pairs of them, not yet run."""
    generator, offers = random.Random(f"{family} {mode}"), []
    # The first layers take long without tensor cores, and have no path of their own there.
    for layer, order in itertools.product(LAYERS[{"plain": 4, "fma": 2}.get(family.kernel, 0) :], (FIRST, LAST)):
        case = replace(layer, mode=mode, input=order, weight=order, residual=layer.residual and order)
        if found := family.first_accepted([case], generator):
            offers += [(*found, choice) for choice in found[0].choices(case, family.kernel)]
    if not offers:
        pytest.skip(f"{family.kernel} takes no such problem")
    traits = [(set(each), set(itertools.combinations(each, 2))) for each in switches(offer[2] for offer in offers)]
    for turn in range(2 if family.kernel == "plain" else 6):
        best = max(range(len(offers)), key=lambda i: tuple(map(len, traits[i])))
        runner, case, choice = offers[best]
        runner.check(case, choice, ["floats" if turn % 2 else "integers"])
        traits = [(singles - traits[best][0], pairs - traits[best][1]) for singles, pairs in traits]


@pytest.mark.parametrize(
    "family", [marked(family) for family in FAMILIES if family.kernel in ("fma", "tiled")], ids=str
)
def test_a_long_float32_sum_keeps_what_a_large_running_sum_would_drop(family):
    case = Case(channels=3 * 768, filters=5, sizes=(1, 9), taps=(1, 1))
    runner, arrays = family.runners(random.Random(0))[0], case.arrays()
    arrays["weight"].array[...], x = 1, arrays["input"].array
    x[:, :768], x[:, 768:] = 2**15, 1  # a one is half of the last place of the first part's sum
    runner.run(runner.choices(case, family.kernel)[0], arrays)
    assert (arrays["output"].array == 768 * 2**15 + 2 * 768).all()


def test_a_samples_bits_do_not_depend_on_the_batch(family):
    changes = {"batch_invariant": True, "batch": 7, "channels": 136, "groups": 1, "sizes": (5, 8)}
    runner, many, _ = pick(family, "batch_invariant", changes)
    one = replace(many, batch=1)
    together, alone = many.arrays("floats"), one.arrays("floats")
    alone["input"].array[...], alone["weight"].array[...] = together["input"].array[4], together["weight"].array
    runner.run(runner.choices(many, family.kernel)[0], together)
    runner.run(runner.choices(one, family.kernel)[0], alone)
    assert (alone["output"].array[0] == together["output"].array[4]).all()


@pytest.mark.parametrize("card", CARDS)
def test_a_plans_packed_filter_fits_whatever_the_plan_may_be_called_with(card):
    runner = Emulator(card)
    for shape, mode, order in itertools.product(SHAPES[:2], ("fp32", "tf32", "fp16", "mixed"), (FIRST, LAST)):
        case = replace(shape, mode=mode, input=order, weight=order)
        packing = runner.choices(case)[0].packing
        other = replace(case, input=replace(order, offset=1), output=Layout(step=2), residual=LAST, bias=FIRST)
        assert packing is None or packing in {choice.packing for choice in runner.choices(other)}, case


def test_random_cases(family, request):
    @hypothesis.seed(str(family))
    @hypothesis.settings(
        max_examples=request.config.getoption("examples")
        * {"cpu": 8, "vulkan": 1, "emulator": 1, "gpu": 1}[family.place],
        phases=[hypothesis.Phase.generate],  # each step of shrinking would be a compile
        suppress_health_check=list(hypothesis.HealthCheck),
        deadline=None,
        database=None,
    )
    @hypothesis.given(st.randoms(use_true_random=True), st.data())
    def check(generator, data):
        found = family.first_accepted([random_cases.draw(generator)], generator)
        hypothesis.assume(found)
        runner, case = found
        choices = (generator.random() < 0.6 and runner.listed(case, family.kernel)) or runner.choices(
            case, family.kernel
        )
        runner.check(case, data.draw(st.sampled_from(choices), label="choice"))

    pick(family, "any", {})
    check()
