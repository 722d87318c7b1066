"""The torch.compile back end: its results equal eager PyTorch's, and the fusions really happen."""

import copy
import importlib.metadata
import inspect
import tomllib
from pathlib import Path

import pytest
from compiling import F, assert_close, check, compiled, maybe_patched, nn, patch, tensors, torch, with_statistics
from libraries import each_device

import haloconv

ALL_ARRAYS = {"input", "weight", "output", "scale", "shift", "gain", "bias", "residual"}

pytestmark = pytest.mark.usefixtures("compiled_inference")


class Block(nn.Module):
    def __init__(self, channels, filters, stride):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(channels, filters, 3, stride, 1, bias=False), nn.BatchNorm2d(filters))
        self.second = nn.Sequential(nn.Conv2d(filters, filters, 3, 1, 1, bias=False), nn.BatchNorm2d(filters))
        projection = nn.Sequential(nn.Conv2d(channels, filters, 1, stride, bias=False), nn.BatchNorm2d(filters))
        self.shortcut, self.relu = projection if stride > 1 else nn.Identity(), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.second(self.relu(self.first(x)))
        y += self.shortcut(x)
        return self.relu(y)


def resnet(device="cpu"):
    stem = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5), nn.ReLU(True)
    return with_statistics(nn.Sequential(*stem, Block(8, 8, 1), Block(8, 16, 2), *head)).to(device)


def autoencoder(device="cpu"):
    model = pytest.importorskip("diffusers").AutoencoderKL(
        block_out_channels=(16, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=4,
    )
    return model.eval().to(device)


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    entry = importlib.metadata.EntryPoint("haloconv", project["entry-points"]["torch_dynamo_backends"]["haloconv"], "")
    assert entry.load() is torch._dynamo.lookup_backend("haloconv")


# ---- Whole models


@each_device
@maybe_patched
def test_a_vae_decoder(device, prepare, fused):
    model, latent = autoencoder(device), torch.randn(2, 4, 8, 6, device=device)
    expected = model.decode(latent).sample
    # Values alone: after attention, the strides that tracing predicts are not always those of PyTorch's own kernels.
    assert_close(compiled(prepare(model).decode)(latent).sample.contiguous(), expected.contiguous())
    blocks = 6
    assert len(fused) == 2 * blocks + 5  # two before the blocks, a shortcut, the upsampler's and the last
    assert sum("scale" in call.has and call.before == "silu" for call in fused) == 2 * blocks + 1
    assert sum(call.gathers for call in fused) == 2 * blocks  # all but the norm that follows attention
    assert sum(call.upsample == 2 for call in fused) == 1
    assert sum("residual" in call.has for call in fused) == blocks
    assert [i for i, call in enumerate(fused[:-1]) if not call.channels_last] == [3]  # attention takes a view of it
    assert sum(call.in_place for call in fused) == blocks - 1  # all but that one, whose residual has the other order
    assert max(call.alive for call in fused) <= 3


@each_device
def test_dynamic_sizes_compile_once(device, fused):
    model = autoencoder(device).decoder
    decode = compiled(model, dynamic=True)
    for i, shape in enumerate([(2, 4, 8, 6), (3, 4, 5, 9)]):
        latent = torch.randn(shape, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_close(decode(latent), model(latent))
    assert sum(call.gathers for call in fused) == 2 * 12 and sum(call.upsample == 2 for call in fused) == 2


@each_device
@maybe_patched
def test_autocast(device, prepare, fused):
    model, latent = autoencoder(device).decoder, torch.randn(1, 4, 8, 6, device=device)
    exact = model(latent)
    with torch.autocast(device, torch.bfloat16):
        eager = model(latent)
        ours = compiled(prepare(model))(latent)
    assert ours.dtype == eager.dtype and (ours - exact).norm() < 1.5 * (eager - exact).norm()
    widens = "upscale_dtype" in inspect.getsource(type(model).forward)  # older diffusers casts to float32 midway
    assert {call.dtype for call in fused} == {torch.bfloat16} and sum(call.gathers for call in fused) == 12 - 2 * widens


@each_device
@maybe_patched
def test_a_resnet_folds_its_live_batch_norms(device, prepare, fused):
    model, x = resnet(device), torch.randn(2, 3, 14, 12, device=device)
    twin = prepare(copy.deepcopy(model))
    run = compiled(twin)
    with torch.inference_mode():
        assert_close(run(x), model(x))
        assert len(fused) == 6 and all("gain" in call.has for call in fused)
        assert sum(call.after.endswith("relu") for call in fused) == 5 and sum(call.in_place for call in fused) == 2
        assert all(call.channels_last for call in fused)
        for each in model, twin:
            each[0].weight.data += 0.1
            each[4].second[1].running_var.data *= 3
        assert_close(run(x), model(x))


def test_more_batch_norms_cost_no_more_operators():
    model = with_statistics(nn.Sequential(*(Block(4, 4, 1) for _ in range(3))))
    run, x = compiled(model), torch.randn(1, 4, 5, 5)
    run(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(x)
    names = [event.name for event in profile.events()]
    assert names.count("aten::rsqrt_") == 1 and names.count("aten::cat") == 4


@each_device
@maybe_patched
def test_gradients(device, prepare):
    model, x = resnet(device).train(), torch.randn(2, 3, 14, 12, device=device)
    twin = prepare(copy.deepcopy(model))
    with torch.enable_grad():
        for run in model, compiled(twin):
            run(x).square().sum().backward()
    assert_close([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()], 1e-3)
    assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("make", [resnet, lambda device: autoencoder(device).decoder], ids=["resnet", "vae"])
def test_a_side_stream_and_a_cuda_graph(make):
    model = make("cuda")
    x = torch.randn(2, 3 if make is resnet else 4, 14, 12, device="cuda")
    run, stream, graph = compiled(model), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert_close(run(x), model(x))
    with torch.cuda.graph(graph):
        result = run(x)
    x += 1
    graph.replay()
    assert_close(result, model(x))


# ---- Each link of the chain


@pytest.mark.parametrize(
    ("layer", "field", "value"),
    [
        (nn.ZeroPad2d((0, 1, 2, 0)), "padding", ((2, 0), (0, 1))),
        (nn.ReflectionPad2d(1), "padding_mode", "reflect"),
        (nn.CircularPad2d(1), "padding_mode", "circular"),
        (nn.ConstantPad2d(1, 2.0), "padding", ((0, 0), (0, 0))),
        (nn.ZeroPad2d(-1), "padding", ((0, 0), (0, 0))),
        (nn.Upsample(size=(12, 10)), "upsample", 2),
        (nn.Upsample(size=(12, 11)), "upsample", 1),
        (nn.Upsample(scale_factor=2, mode="bilinear"), "upsample", 1),
        (nn.ReLU6(), "before", "hardtanh"),
        (nn.Sigmoid(), "before", "sigmoid"),
        (nn.Tanh(), "before", "tanh"),
        (nn.Hardswish(), "before", "hardswish"),
        (nn.Mish(), "before", "mish"),
        (nn.GELU("tanh"), "before", "gelu"),
        (nn.LeakyReLU(0.2), "before", "leaky_relu"),
        (nn.SiLU(inplace=True), "before", ""),  # the caller sees its input change
        (nn.BatchNorm2d(4, affine=False), "has", {"input", "weight", "bias", "output", "scale", "shift"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_what_comes_before(layer, field, value, fused):
    check(with_statistics(nn.Sequential(layer, nn.Conv2d(4, 4, 3))), tensors()[0])
    assert getattr(fused[0], field) == value


@pytest.mark.parametrize("inductor", [False, True])
def test_a_pad_that_follows_a_size_is_absorbed_until_it_crops(inductor, fused):
    def function(x, cached, w):
        return F.conv2d(F.pad(torch.cat([cached, x], 2), (1, 1, 12 - cached.shape[2], 0)), w)

    run, (x, w) = compiled(function, inductor, dynamic=True), tensors()
    for i, rows in enumerate([10, 9, 12, 14][: 4 - inductor]):
        with torch.compiler.set_stance("fail_on_recompile" if i in (1, 2) else "default"):
            assert_close(run(x, cached := torch.randn(2, 4, rows, 5), w), function(x, cached, w))
    assert [call.padding[0][0] for call in fused] == [2, 3, 0, 0][: 4 - inductor] and fused[2].padding[1] == (1, 1)


def test_the_whole_chain_is_one_call(fused):
    before = nn.GroupNorm(2, 4), nn.SiLU(True), nn.Dropout(), nn.Upsample(scale_factor=2), nn.ZeroPad2d(1)
    model = with_statistics(nn.Sequential(*before, nn.Conv2d(4, 4, 2, padding="same"), nn.BatchNorm2d(4)))
    check(lambda x, r: F.gelu(r + model(x).contiguous()), tensors()[0], torch.randn(2, 4, 14, 12))
    (call,) = fused
    assert call.has == ALL_ARRAYS and not call.in_place
    assert (call.before, call.upsample, call.padding, call.after) == ("silu", 2, ((1, 2),) * 2, "add gelu")


@each_device
@maybe_patched
def test_a_causal_1d_chain_and_a_transposed_one_are_a_call_each(device, prepare, fused):
    causal = nn.Upsample(scale_factor=2), nn.ConstantPad1d((4, 0), 0), nn.Conv1d(4, 4, 3, dilation=2)
    transposed = nn.GroupNorm(2, 4), nn.SiLU(), nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, 2), nn.BatchNorm1d(6)
    model = prepare(with_statistics(nn.Sequential(*causal, *transposed)).to(device))
    check(lambda x, r: (model(x) + r.sin()).relu(), *(torch.randn(s, device=device) for s in [(2, 4, 5), (2, 6, 20)]))
    first, second = fused
    assert (first.rank, first.padding, first.upsample) == (1, ((4, 0),), 2) and first.gathers and first.channels_last
    assert second.has == ALL_ARRAYS and second.in_place
    assert (second.operation, second.before, second.after) == ("transposed", "silu", "add relu")


@each_device
def test_a_transposed_convolution_takes_no_pad_or_upsampling(device, fused):
    layers = nn.ZeroPad3d(1), nn.ConvTranspose3d(2, 2, 2), nn.Upsample(scale_factor=2), nn.ConvTranspose3d(2, 2, 2)
    check(nn.Sequential(*layers).to(device), torch.randn(1, 2, 2, 3, 2, device=device))
    assert [(call.padding, call.upsample) for call in fused] == [(((0, 0),) * 3, 1)] * 2


@each_device
@maybe_patched
def test_a_block_of_wans_video_vae(device, prepare, fused):
    wan = pytest.importorskip("diffusers.models.autoencoders.autoencoder_kl_wan")
    block, x = wan.WanResidualBlock(4, 4).eval().to(device), torch.randn(1, 4, 3, 5, 4, device=device)
    expected = block(x)
    assert_close(prepare(block)(x), expected)
    assert_close(compiled(block)(x), expected)
    before = "mul mul silu" if device == "cpu" else ""  # on CUDA, the norm's kernel does that work
    assert [(call.padding, call.before) for call in fused] == [(((2, 0), (1, 1), (1, 1)), before)] * 2
    assert "residual" in fused[1].has and len(haloconv.torch.report(block)) == (0 if prepare is patch else 2)


@each_device
def test_a_graph_with_gradients_leaves_pytorch_no_convolution(device):
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.ConvTranspose1d(4, 4, 3, 2, 0, 1)).to(device)
    run, x = compiled(model), torch.randn(2, 4, 6, device=device)
    with torch.enable_grad():
        expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
        run(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            actual = torch.autograd.grad(run(x).sum(), list(model.parameters()))
    assert_close(actual, expected)
    assert not [event.name for event in profile.events() if event.name.startswith("aten::conv")]
