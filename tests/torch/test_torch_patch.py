"""`haloconv.torch.patch`, and the gradient of `conv2d`'s options."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref

import pytest
from libraries import each_device

import haloconv

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
patch, unpatch, report = haloconv.torch.patch, haloconv.torch.unpatch, haloconv.torch.report

pytestmark = pytest.mark.usefixtures("exact_pytorch")


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def pair(device="cpu"):
    """A model, its patched twin, and an input."""
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3, padding=1), nn.ReLU(True), nn.Conv2d(8, 4, 2, padding="same", padding_mode="reflect")
    ).to(device)
    return model, patch(copy.deepcopy(model)), torch.randn(2, 4, 7, 6, device=device)


def gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


@each_device
@pytest.mark.parametrize("padding_mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last], ids=["oihw", "ohwi"])
def test_padding_modes_give_pytorchs_memory_format(device, padding_mode, weight_format):
    layer = nn.Conv2d(4, 8, 3, padding=1, padding_mode=padding_mode).to(device, memory_format=weight_format)
    x = torch.randn(2, 4, 7, 6, device=device).to(memory_format=torch.channels_last)
    with torch.no_grad():
        assert patch(copy.deepcopy(layer))(x).stride() == layer(x).stride()


def test_pytorch_is_imported_on_first_use():
    code = "import sys, haloconv; assert 'torch' not in sys.modules; print(haloconv.torch.__all__)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "['explain', 'patch', 'report', 'unpatch']"


@each_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_results_and_memory_formats_are_pytorchs(device, mode, launches):
    model, patched, x = pair(device)
    with mode():
        for input in x, x.to(memory_format=torch.channels_last), x[0], x[:0]:
            actual, expected = patched(input), model(input)
            assert_close(actual, expected)
            assert actual.stride() == expected.stride()
    assert len(launches) == 8 and report(patched) == {}


def test_the_model_stays_the_same_and_unpatch_undoes_it(launches):
    model, _, x = pair()
    parameters, keys, attributes = list(model.parameters()), list(model.state_dict()), set(vars(model[0]))
    assert patch(patch(model)) is model and type(model[0]) is nn.Conv2d and list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert unpatch(model) is model and set(vars(model[0])) == attributes
    model(x)
    assert not launches and report(model) == {"0": "it is not patched", "2": "it is not patched"}


def test_a_lora_merge_and_a_new_padding_mode_show_in_the_next_call():
    model, patched, x = pair()
    change = torch.randn_like(model[0].weight)
    with torch.inference_mode():
        patched(x)
        for each in model, patched:
            each[0].weight.data += change
            each[0].padding_mode = "circular"
        assert_close(patched(x), model(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(duplicate, launches):
    model, patched, x = pair()
    twin, original = duplicate(patched), weakref.ref(patched[0])
    gc.disable()
    try:
        del patched
        assert original() is None, "a patched module is freed without the collector"
    finally:
        gc.enable()
    assert_close(twin(x), model(x))
    assert len(launches) == 2


def test_a_shallow_copy_is_reported_until_it_is_patched_again():
    original, x = patch(nn.ConvTranspose2d(4, 4, 3, bias=False)), torch.ones(1, 4, 3, 3)
    twin = copy.copy(original)
    twin.stride = (2, 2)
    assert "shallow copy" in report(twin)[""]
    assert_close(patch(twin)(x), F.conv_transpose2d(x, twin.weight, stride=2))
    assert report(twin) == report(original) == {}


def test_a_report_leaves_a_spectral_norm_as_it_was():
    layer = patch(nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 3)))
    before = copy.deepcopy(layer.state_dict())
    assert report(layer) == {}
    assert_close(layer.state_dict(), before, 0)


def test_exceptions_are_pytorchs():
    model, patched, x = pair()
    for bad in x[:, :3], x[0, 0], x.half(), x.double(), x[:, :, :1], x.long(), x.numpy():
        with pytest.raises((RuntimeError, TypeError)) as expected:
            model(bad)
        with pytest.raises(expected.type) as actual:
            patched(bad)
        assert str(actual.value) == str(expected.value)


def test_the_report_names_what_stays_with_pytorch(launches):
    class Own(nn.Conv2d):
        def _conv_forward(self, input, weight, bias):
            return -super()._conv_forward(input, weight, bias)

    class Direct(nn.Conv2d):
        def forward(self, input):
            return F.conv2d(input, self.weight)

    class Casting(nn.Conv2d):
        def forward(self, input):
            return self._conv_forward(input, self.weight.to(input.dtype), None)

    wrapped = nn.ConvTranspose2d(4, 4, 1)
    wrapped.forward = torch.no_grad()(wrapped.forward)
    layers = {
        "float64": nn.Conv2d(4, 4, 1, dtype=torch.float64),
        "complex64": nn.Conv2d(4, 4, 1, dtype=torch.complex64),
        "complex128": nn.ConvTranspose1d(4, 4, 1, dtype=torch.complex128),
        "ConvTranspose2d": wrapped,
        "Own": Own(4, 4, 1),
        "Direct": Direct(4, 4, 1),
    }
    model, x = patch(nn.ModuleDict({**layers, "casting": Casting(4, 4, 1)})), torch.randn(1, 4, 3, 3)
    assert list(report(model)) == list(layers) and all(name in reason for name, reason in report(model).items())
    assert_close(model.float64(x.double()), F.conv2d(x.double(), model.float64.weight, model.float64.bias))
    model.casting(x.double())
    assert not launches and "float64" in report(model)["casting"]
    model.casting(x)
    assert len(launches) == 1 and "casting" not in report(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_transforms_that_cannot_see_a_kernel_get_pytorchs():
    model, patched, x = pair()
    with torch.no_grad():
        assert_close(torch.jit.trace(patched, x, check_trace=False)(x + 1), model(x + 1))
        assert_close(torch.vmap(patched)(x), model(x))
    assert "torch.func" in report(patched)["0"]


@each_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_autocast(device, mode, launches):
    model, patched, x = pair(device)
    with mode(), torch.autocast(device, torch.bfloat16):
        assert_close(patched(x), model(x), 2e-2)
    assert [problem.input.dtype for problem in launches] == ["bfloat16"] * 2


@each_device
def test_gradients(device):
    model, patched, x = pair(device)
    assert_close(gradients(patched, x), gradients(model, x))


@each_device
def test_another_back_end_compiles_it_whole(device, launches):
    model, patched, x = pair(device)
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(gradients(compiled, x), gradients(model, x))
    assert len(launches) == 2 + 1 + 4  # results, an input's gradient, and the parameters'


class Trimmed(nn.ConvTranspose1d):
    def forward(self, input, trim=1):
        return super().forward(input)[..., :-trim]


class Functional(nn.ConvTranspose1d):
    def forward(self, input):
        return F.conv_transpose1d(input, weight=-self.weight, stride=self.stride)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.sized = nn.Conv1d(4, 4, 3), nn.ConvTranspose1d(4, 4, 3, 2)
        self.trimmed, self.functional = Trimmed(4, 4, 3, 2), Functional(4, 4, 3, 2)

    def forward(self, x):
        y = self.sized(self.conv(x), output_size=[2 * x.shape[-1] - 2])
        return self.functional(self.trimmed(y, trim=2))


@each_device
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_transposed_modules_keep_output_size_their_own_forward_and_copies(device, duplicate, launches):
    model, x = Decoder().to(device), torch.randn(2, 6, 4, device=device).transpose(1, 2)
    patched = patch(copy.deepcopy(model))
    twin = duplicate(patched)
    with torch.no_grad():
        patched.sized.weight.zero_()
        assert_close(twin(x), model(x))
        assert twin.sized(x).stride() == model.sized(x).stride() and twin.conv(x).stride() == model.conv(x).stride()
        assert len(launches) == 6 and report(twin) == {}
        assert_close(unpatch(twin)(x), model(x))
    assert len(launches) == 6 and set(vars(twin.sized)) == set(vars(model.sized))


@each_device
def test_another_back_end_compiles_transposed_modules_whole(device, launches):
    model = Decoder().to(device)
    model.functional.bias = None
    torch.compiler.reset()
    compiled = torch.compile(patch(copy.deepcopy(model)), backend="aot_eager", fullgraph=True, dynamic=True)
    for i, length in enumerate([6, 9]):
        x = torch.randn(2, 4, length, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_close(gradients(compiled, x), gradients(model, x))
    assert len(launches) == 2 * (4 + 3 + 4 + 3)  # results, and the gradients of inputs, filters and biases


def test_a_transposed_modules_exceptions_and_refusals():
    model, x = nn.ConvTranspose1d(4, 4, 3, 2), torch.randn(2, 4, 4)
    patched = patch(copy.deepcopy(model))
    for bad in (x[:, :3],), (x[0, 0],), (x.half(),), (x.numpy(),), (x, [99]):
        with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
            model(*bad)
        with pytest.raises(expected.type) as actual:
            patched(*bad)
        assert str(actual.value) == str(expected.value)
    assert report(patched) == {}
    assert_close(torch.vmap(patched)(x), model(x))
    assert "torch.func" in report(patched)[""]


DISTRIBUTED = """
import copy, sys, torch, haloconv
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
model, x = torch.nn.Conv2d(4, 8, 3, padding=1), torch.randn(2, 2, 4, 7, 6)
parallel = torch.nn.parallel.DistributedDataParallel(haloconv.torch.patch(copy.deepcopy(model)))
result = parallel(x[rank])
assert "Haloconv" in result.grad_fn.name()
result.square().mean().backward()
model(x.flatten(0, 1)).square().mean().backward()
torch.testing.assert_close([p.grad for p in parallel.parameters()], [p.grad for p in model.parameters()])
torch.distributed.destroy_process_group()
"""


def test_two_processes_average_their_gradients(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, "-c", DISTRIBUTED, str(rank), str(tmp_path / "store")] for rank in range(2)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.gpu
def test_a_side_stream_and_a_cuda_graph():
    model, patched, x = pair("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            assert_close(patched(x), model(x))
        with torch.cuda.graph(graph):
            result = patched(x)
        x += 1
        graph.replay()
        assert_close(result, model(x))


# ---- The gradient of haloconv.conv2d


@each_device
def test_the_gradient_of_every_option(device):
    shapes = (2, 4, 5, 4), (3, 3, 2, 6), (6,), (2, 4, 10, 6), (2, 4), (4,)
    x, weight, bias, residual, scale, shift = leaves = [torch.randn(s, device=device).requires_grad_() for s in shapes]
    actual = haloconv.conv2d(
        *(x, weight, bias, (2, 1), ((1, 0), (2, 2)), (1, 2), 2),
        padding_mode=("reflect", "zeros"),
        layout="NHWC",
        filter_layout="HWIO",
        prologue=haloconv.Prologue(scale, shift, "silu", 2),
        activation=("leaky_relu", 0.1),
        residual=residual,
    )
    image = F.interpolate(F.silu(x * scale[:, None, None] + shift).permute(0, 3, 1, 2), scale_factor=2)
    image = F.pad(image, (0, 0, 1, 0), "reflect")
    sums = F.conv2d(image, weight.permute(3, 2, 0, 1), bias, (2, 1), (0, 2), (1, 2), 2)
    expected = F.leaky_relu(sums.permute(0, 2, 3, 1) + residual, 0.1)
    seed = torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, leaves, seed), torch.autograd.grad(expected, leaves, seed))


def test_second_derivatives_of_an_unbatched_input_that_is_its_own_residual():
    x, weight = torch.randn(4, 5, 5, requires_grad=True), torch.randn(4, 4, 3, 3).div(6).requires_grad_()

    def derivatives(y):
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), (x, weight))

    actual = haloconv.conv2d(x, weight, padding=1, residual=x, activation="gelu_tanh")
    assert_close(derivatives(actual), derivatives(F.gelu(F.conv2d(x, weight, padding=1) + x, approximate="tanh")))


def test_what_has_no_gradient_is_refused_before_any_write():
    x, weight, out = torch.randn(1, 4, 3, 3, requires_grad=True), torch.randn(4, 4, 1, 1), torch.zeros(1, 4, 3, 3)
    with pytest.raises(ValueError, match=r"^out= has no gradient"):
        haloconv.conv2d(x, weight, out=out)
    assert not out.any()
    plan = haloconv.plan(x, weight)
    with pytest.raises(ValueError, match=r"^weight is packed"):
        plan(x, plan.pack(weight))
    with torch.no_grad():
        assert_close(haloconv.conv2d(x, weight, out=out), F.conv2d(x, weight))


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "hardswish", "mish"])
def test_gradients_through_activations_on_both_sides(name):
    sources = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 5, 4), (4, 3, 3, 3), (4,))]
    (x, weight, bias), activate = sources, getattr(F, name)
    actual = haloconv.conv2d(x, weight, bias, padding=1, prologue=haloconv.Prologue(activation=name), activation=name)
    expected = activate(F.conv2d(activate(x), weight, bias, padding=1))
    assert_close(*((y, *torch.autograd.grad(y.square().sum(), sources)) for y in (actual, expected)))


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_stays_with_pytorch_on_a_cpu_that_multiplies_it(layer, autocast, launches, monkeypatch):
    monkeypatch.setattr("haloconv.torch._operators._cpu_multiplies_bfloat16", lambda: True)
    dtype = torch.float32 if autocast else torch.bfloat16
    model, x = nn.Sequential(layer(4, 4, 3, dtype=dtype), nn.ReLU()), torch.randn(1, 4, 5, 5, dtype=dtype)
    with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
        expected = model(x)
        assert "bfloat16 instructions" in str(haloconv.torch.explain(model, x))
        assert_close(torch.compile(model, backend="haloconv", options={"haloconv.inductor": False})(x), expected)
        assert_close(patch(model)(x), expected)
        assert not launches and "bfloat16 instructions" in report(model)["0"]
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
    assert not launches
    model.half()(x.half())
    assert launches and not report(model)
