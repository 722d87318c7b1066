"""The compile back end beside Inductor. Each graph here takes seconds to compile, so they are few."""

import warnings

import pytest
from compiling import F, assert_close, compiled, conv, nn, tensors, torch, with_statistics
from libraries import each_device
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from haloconv._core import disk_cache
from haloconv._runtime.call import Call
from haloconv.torch import _fusion, _inductor, _lowering
from haloconv.torch._precompile import problem_of

pytestmark = pytest.mark.usefixtures("compiled_inference")


def operators_of(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return [event.name for event in profile.events()]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
        self.block = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1))
        self.head = nn.Sequential(nn.Mish(), nn.ConvTranspose2d(8, 4, 2, 2))

    def forward(self, x):
        x = self.stem(x)
        x = self.block(x) + x
        return self.head(x.view(len(x), 8, -1).erf().view_as(x))


@each_device
def test_it_fuses_and_inductor_does_the_rest(device, fused, launches, monkeypatch):
    expected = []
    monkeypatch.setattr(_lowering, "precompile_aside", expected.append)
    model, x = with_statistics(Network()).to(device), torch.randn(2, 3, 6, 5, device=device)
    run = compiled(model, inductor=True, options={"fx_graph_cache": False})
    assert_close(run(x), model(x))
    stem, block, head = fused
    assert "gain" in stem.has and stem.gathers and {"scale", "residual"} <= block.has
    assert [call.channels_last for call in fused] == [True, True, False]  # although the second is viewed
    assert not head.before  # Inductor has a kernel there anyway
    assert [problem_of(each) for each in expected] == launches
    run(x), fused.clear()
    for other in torch.randn_like(x), torch.randn(181, device=device)[1:].view_as(x):
        assert_close(run(other), model(other))
    assert len(fused) <= 1  # a repeated call takes a shorter way, unless an alignment is new
    names = operators_of(lambda: run(x))
    assert names.count("haloconv::fused_convolution") == 3 and not {"aten::erf", "aten::mish"} & set(names)


@each_device
def test_training_with_a_frozen_backbone_and_a_checkpoint(device, fused):
    model, x = with_statistics(Network()).to(device), torch.randn(2, 3, 6, 5, device=device)
    model.stem.requires_grad_(False)

    def loss(model):
        return model.head[1](checkpoint(model.block[2], model.stem(x), use_reentrant=False)).sum()

    def gradients(function):
        return torch.autograd.grad(function(model), [*model.block[2].parameters(), *model.head.parameters()])

    with torch.enable_grad():
        run = compiled(loss, inductor=True)
        assert_close(gradients(run), gradients(loss))
        assert "gain" in fused[0].has and fused[0].after == "relu"
        assert_close(gradients(run), gradients(loss))
        names = operators_of(lambda: gradients(run))
    assert "filter_gradient" in {call.operation for call in fused} and not [
        name for name in names if name.startswith("aten::conv")
    ]


def test_the_cpus_own_orders_under_autocast(monkeypatch):
    monkeypatch.setattr("haloconv.torch._placement.CHANNELS_LAST_DEVICES", set())
    layer, x = nn.Conv2d(4, 4, 3).half(), tensors()[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(lambda x: layer(x.cos()), inductor=True)(x), layer(x.cos()), 2e-2)


def test_the_disk_cache_serves_only_this_version(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (x, w), hits = tensors(), []
    for version in "this", "this", "another":
        monkeypatch.setattr(disk_cache, "source_digest", lambda version=version: version)
        torch.compiler.reset()
        counters.clear()
        assert_close(compiled(lambda x, w: (conv(x, w).relu(), conv(x[0], w)), True)(x, w)[0], conv(x, w).relu())
        hits.append((counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]))
    assert hits == [(0, 0), (1, 1), (0, 0)]


@each_device
@pytest.mark.parametrize("how", ["option", "process", "not"])
def test_freezing_packs_a_filter_once(device, how, monkeypatch, fused):
    taps = 3 if device == "cpu" else 4  # each reads the other in place
    packings, run_call = [], Call.run
    monkeypatch.setattr(Call, "run", lambda call, *args: packings.append(call._packs) or run_call(call, *args))
    model = with_statistics(nn.Sequential(nn.Conv2d(64, 64, taps), nn.BatchNorm2d(64))).to(device, torch.float16)
    x = torch.randn(8, 64, 32, 32, device=device).half()
    with torch._inductor.config.patch(freezing=how == "process"):
        run = compiled(model, inductor=True, options={"freezing": True} if how == "option" else None)
        for _ in range(2):
            assert_close(run(x).contiguous(), model(x), 2e-2)
    assert {call.is_frozen for call in fused} == {how != "not"}
    assert packings == [how == "not"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{"mode": "reduce-overhead"}, {"options": {"freezing": True, "triton.cudagraphs": True}}]
)
def test_cuda_graphs(settings):
    model = with_statistics(Network()).cuda()
    run = compiled(model, inductor=True, **settings)
    counters.clear()
    for _ in range(4):
        x = torch.randn(2, 3, 32, 40, device="cuda")
        assert_close(run(x), model(x))
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"max_autotun": True}}, "options has 'max_autotun'"),
        ({"options": {"haloconv.inductr": False}}, "options has 'haloconv.inductr'"),
        ({"options": {"haloconv.inductor": "no"}}, "'no', which must be True or False"),
        ({"options": {"haloconv.inductor": False, "freezing": True}}, "options has 'freezing'"),
        ({"mode": "fast"}, "mode='fast' is not one of"),
    ],
)
def test_unknown_settings_are_refused_by_name(settings, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(conv, inductor=True, **settings)(*tensors())


def test_a_mode_reaches_inductor(monkeypatch):
    seen = {}
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx",
        lambda module, _, config_patches, **__: seen.update(config_patches) or module,
    )
    compiled(conv, inductor=True, mode="max-autotune")(*tensors())
    assert seen["max_autotune"] and seen["triton.cudagraphs"]


def test_without_a_compiler_it_warns_once_and_runs(monkeypatch, fused):
    monkeypatch.setattr(_inductor, "_runs_on", _inductor.functools.cache(_inductor._runs_on.__wrapped__))
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        for function in (lambda x, w: conv(x, w).cos()), (lambda x, w: F.relu(conv(x, w)).sin()):
            inputs = tensors()
            assert_close(compiled(function, inductor=True)(*inputs), function(*inputs))
    assert ["no C++ compiler" in str(each.message) for each in caught if "Inductor" in str(each.message)] == [True]
    assert len(fused) == 2


@each_device
def test_a_norm_that_no_convolution_absorbs_still_gets_its_statistics_from_one(device, fused):
    layers = nn.Conv3d(2, 4, 3), nn.InstanceNorm3d(4, affine=True), nn.LeakyReLU(inplace=True), nn.Conv3d(4, 2, 3)
    model, x = nn.Sequential(*layers).to(device), torch.randn(2, 2, 6, 7, 8, device=device)
    model[1].weight.uniform_(), model[1].bias.uniform_()
    assert_close(compiled(model, inductor=True)(x), model(x))
    assert fused[0].gathers and not fused[1].before


def test_the_disk_cache_takes_a_graph_with_a_join_and_a_lone_norm():
    def function(x, w):
        y = F.instance_norm(conv(x, w))
        return conv(torch.cat([y, conv(y, w)], 2), w)

    counters.clear()
    assert_close(compiled(function, inductor=True)(*(inputs := tensors())), function(*inputs))
    assert counters["aot_autograd"]["total"] == 1 and not counters["aot_autograd"]["autograd_cache_bypass"]


@pytest.mark.parametrize(("side", "upsample"), [(2, 1), (8, 2)])
def test_a_large_filter_absorbs_no_upsampling_of_a_small_image(side, upsample, fused, monkeypatch):
    monkeypatch.setattr(_fusion, "_LARGE_FILTER", 1000)
    model, x = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(16, 16, 3)), torch.randn(1, 16, side, side)
    assert_close(compiled(model, inductor=True)(x), model(x))
    assert [call.upsample for call in fused] == [upsample]
