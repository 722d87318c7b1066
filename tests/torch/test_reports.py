"""What tells users where their convolutions run: `explain`, `report`, profilers and exporters."""

import copy

import pytest
from compiling import F, assert_close, compiled, nn, patch, torch, with_statistics
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import haloconv

pytestmark = pytest.mark.usefixtures("compiled_inference")
report = haloconv.torch.report


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.kept, self.wide = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1).double()

    def forward(self, x, scale):
        x = checkpoint(self.kept, self.stem(x).erf(), use_reentrant=False)
        torch._dynamo.graph_break()
        return self.wide(x.double()) * scale


def test_explain_has_a_row_for_each_convolution():
    model = with_statistics(Mixed())
    for _ in range(2):
        head, *rows = str(haloconv.torch.explain(model, torch.randn(1, 3, 8, 8), scale=2)).splitlines()
        assert head.split()[:3] == ["Convolution", "Kernel", "Absorbed"]
        assert [" ".join(row.split()) for row in rows] == [
            "stem.0 tiled batch_norm, relu after: erf cannot be absorbed no: it has fewer than 64 channels or filters",
            "kept haloconv it is in a subgraph, such as a checkpoint's",
            "wide PyTorch haloconv has no kernels for torch.float64",
        ]
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(Mixed.forward)


def test_explain_tells_of_gradients():
    with torch.enable_grad():
        table = haloconv.torch.explain(nn.Sequential(nn.Conv1d(2, 2, 3), nn.ReLU()), torch.randn(1, 2, 8))
    assert "it records a gradient" in str(table)


def test_a_pipeline_is_patched_by_its_components():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (32,)}
    pipeline = diffusers.DDPMPipeline(diffusers.UNet2DModel(8, **blocks), diffusers.DDPMScheduler())
    assert report(pipeline)["unet.conv_in"] == "it is not patched"
    assert patch(pipeline) is pipeline and report(pipeline) == {}
    assert "unet.conv_out" in report(haloconv.torch.unpatch(pipeline))


class Borrower(nn.Module):
    def __init__(self):
        super().__init__()
        self.lent, self.called = nn.Conv1d(2, 2, 3), nn.Conv1d(2, 2, 3)

    def mix(self, x):
        return F.conv1d(x, self.lent.weight)

    @torch.no_grad()
    def forward(self, x):
        return self.called(self.mix(x).to(self.called.weight.dtype))


def test_report_lists_a_layer_whose_parent_only_takes_its_weight():
    model = patch(Borrower())
    assert report(model) == {"lent": "Borrower uses its weight, and has not called it"}
    model.lent(torch.randn(1, 2, 8))
    assert report(model) == {}


class Casting(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight.to(x.dtype), None)


def test_report_omits_what_ran_on_haloconv(launches):
    layer = patch(Casting(2, 2, 3, bias=False).to(torch.float8_e4m3fn))
    layer(torch.randn(1, 2, 4, 4))
    assert len(launches) == 1 and report(layer) == {}

    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3).double())
    assert list(report(compiled(model))) == ["_orig_mod.1"]
    assert len(report(torch.compile(model, backend="eager"))) == 2
    model.compile(backend="haloconv")
    assert list(report(model)) == ["1"]


LAYERS = nn.Conv2d(4, 6, 3, groups=2), nn.ReLU(), nn.ConvTranspose2d(6, 4, 3, 2)


@pytest.mark.parametrize(("prepare", "name"), [(patch, "convolution"), (compiled, "fused_convolution")])
def test_the_profiler_names_the_operator(prepare, name):
    model, x = prepare(copy.deepcopy(nn.Sequential(*LAYERS))), torch.randn(2, 4, 7, 7)
    model(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    assert [event.name for event in profile.events()].count(f"haloconv::{name}") == 2


def test_flops_are_counted_as_pytorchs_are():
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(2, 4, 7, 7))
        return counter.get_total_flops()

    model = nn.Sequential(*LAYERS)
    assert flops(patch(copy.deepcopy(model))) == flops(model) > 0
    layer, x = patch(nn.Conv2d(4, 6, 3, bias=False)), torch.randn(2, 4, 7, 7, requires_grad=True)
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * (2 * 6 * 5 * 5) * (4 * 3 * 3)


def test_onnx_gets_ordinary_nodes():
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # the default, which torch.export expects; a fixture restores it
    model, x = patch(copy.deepcopy(nn.Sequential(*LAYERS))).eval(), torch.randn(2, 4, 7, 7)
    graph = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto.graph
    assert [node.op_type for node in graph.node] == ["Conv", "Relu", "ConvTranspose"]
    assert_close(model(x), nn.Sequential(*LAYERS)(x))


def test_a_mamba_block(fused):
    mamba = pytest.importorskip("transformers.models.mamba.modeling_mamba")
    model = mamba.MambaModel(mamba.MambaConfig(vocab_size=8, hidden_size=16, state_size=4, num_hidden_layers=1))
    block, x = model.layers[0].eval(), torch.randn(2, 5, 16)
    assert_close(compiled(block)(x), block(x))
    assert len(fused) == 1 and list(haloconv.torch.report(haloconv.torch.patch(block))) == ["mixer.conv1d"]
