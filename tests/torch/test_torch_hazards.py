"""What the torch.compile back end must leave as it is, and still give eager PyTorch's results."""

import copy

import numpy as np
import pytest
from compiling import F, assert_close, check, compiled, conv, maybe_patched, nn, patch, tensors, torch, with_statistics

pytestmark = pytest.mark.usefixtures("compiled_inference")


# ---- What stays with PyTorch


def test_unbatched_and_float64_convolutions_run_unfused(fused):
    check(lambda x, w: (conv(x[0], w).relu(), conv(x.double(), w.double()).relu()), *tensors())
    assert not fused


LEFT_TO_PYTORCH = {
    "numpy_padding": lambda x, w: F.conv2d(x, w, padding=np.int64(2)),
    "numpy_size": lambda x, w: conv(F.interpolate(x, size=(np.int64(12), np.int64(12))), w),
    "tensor_slope": lambda x, w: F.leaky_relu(conv(x, w), torch.tensor(0.2)),
    "old_spelling": lambda x, w: torch.add(conv(x, w), 2, x),
    "no_tensor": lambda x, w: conv(x, w) * torch.div(x.shape[2], 2),
    "no_channels": lambda x, w: conv(x[:, :0], w[:, :0]),
    "lazily_negated": lambda x, w: conv(torch.complex(x, x).conj().imag, w),
    "vmap": lambda x, w: conv(torch.vmap(torch.sin)(x), w),
}


@pytest.mark.filterwarnings("ignore:This overload of add")
@pytest.mark.parametrize("name", LEFT_TO_PYTORCH)
def test_what_cannot_be_read_runs_as_in_eager_mode(name):
    if name == "numpy_padding" and torch.__version__ < "2.10":
        pytest.skip("Dynamo itself fails on it, with any back end")
    function, inputs = LEFT_TO_PYTORCH[name], tensors()
    assert_close(compiled(function, fullgraph=False)(*inputs), function(*inputs))


def tangent(function, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(function(torch.autograd.forward_ad.make_dual(x, x))).tangent


@maybe_patched
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_forward_mode_derivatives(kind, prepare):
    layer, x = kind(4, 4, 3), tensors()[0]
    expected, model = tangent(layer, x), prepare(copy.deepcopy(layer))
    assert_close(compiled(lambda x: torch.func.jvp(model, (x,), (x,))[1])(x), expected)
    assert_close(compiled(lambda x: tangent(model, x))(x), expected)
    compiled_before = compiled(lambda x: model(x), fullgraph=False)
    compiled_before(x)
    assert_close(tangent(compiled_before, x), expected)


def test_a_traced_operator_refuses_a_tangent_and_does_not_drop_it():
    x = tensors()[0]
    traced = torch.fx.experimental.proxy_tensor.make_fx(patch(nn.Conv2d(4, 4, 3)))(x)
    with pytest.raises(ValueError, match="no forward-mode derivative"):
        tangent(traced, x)


# ---- What must not be fused, reordered or overwritten


def input_changes_before_the_sum(x, w):
    y = conv(x, w)
    x.mul_(2)
    return y + x


def input_changes_through_a_view(x, w):
    y = F.silu(x)
    x[:, 0] = 1
    return conv(y, w)


def norm_input_changes_after_it_is_written(x, w):
    y = conv(x, w)
    y[:, 0].add_(3)
    return conv(F.group_norm(y, 2), w)


def residual_is_the_input(x, w):
    y = conv(x, w)
    return conv(y, w) + y


def residual_lives_in_a_view(x, w):
    y = conv(x, w)
    view = y[0]
    return conv(x, w) + y, view


def residual_is_read_by_a_later_chain(x, w):
    y = x.sin()
    early = conv(y, w)
    late = conv(x, w) + y
    return early + late, late


def sum_goes_into_the_input(x, w):
    x += conv(x, w)
    return x.relu()


def sum_broadcasts(x, w):
    return conv(x, w) + x[:1, :, :1]


def sum_of_itself(x, w):
    y = conv(x, w)
    return y + y


def result_is_viewed_after_pooling(x, w):
    return F.max_pool2d(conv(x, w), 2).view(2, -1), conv(x, w).as_strided((4, 4), (7, 1))


def shape_changes_in_place(x, w):
    return conv(x, w).transpose_(2, 3).relu()


def autocast_ends_inside_the_chain(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        y = conv(x.round(), (6 * w).round())
    return conv(y.relu().float(), w)


@pytest.mark.parametrize(
    "function",
    [
        input_changes_before_the_sum,
        input_changes_through_a_view,
        norm_input_changes_after_it_is_written,
        residual_is_the_input,
        residual_lives_in_a_view,
        residual_is_read_by_a_later_chain,
        sum_goes_into_the_input,
        sum_broadcasts,
        sum_of_itself,
        result_is_viewed_after_pooling,
        shape_changes_in_place,
        autocast_ends_inside_the_chain,
    ],
)
def test_hazards(function, fused):
    check(function, *tensors())
    assert not any(call.in_place for call in fused)


def test_gradients_are_switched_off_inside_the_graph(fused):
    model = with_statistics(nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)))

    def frozen(x):
        with torch.no_grad():
            y = model(x)
        return y.relu()

    with torch.enable_grad():
        check(frozen, tensors()[0])
    assert "gain" in fused[0].has and not fused[0].after


def test_a_residual_that_the_backward_pass_reads_is_not_overwritten(fused):
    x, w = tensors()
    scale = torch.ones(4, 1, 1, requires_grad=True)

    def function(x):
        y = conv(x, w)
        return (y * scale).sum() + (conv(x, w) + y).sum()

    with torch.enable_grad():
        assert_close(*(torch.autograd.grad(run(x), scale) for run in (compiled(function), function)))
    assert [("residual" in call.has, call.in_place) for call in fused] == [(False, False), (True, False)]


def test_convolutions_beside_a_vmap_are_fused(fused):
    check(lambda x, w: conv(torch.vmap(lambda each: conv(each, w))(x), w).relu(), *tensors())
    assert [call.after for call in fused] == ["relu"]


# ---- What varies from call to call compiles once


def same_padding(x, w):
    rows, columns = (max(((size + 3) // 4 - 1) * 4 + 5 - size, 0) for size in x.shape[2:])
    return F.conv2d(F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)), w, stride=4)


VARYING = {
    "factor": lambda x, w, number: conv(x, w) * number,
    "slope": lambda x, w, number: F.leaky_relu(conv(x, w), number),
    "fill": lambda x, w, number: F.conv2d(F.pad(x, (1, 1, 1, 1), value=number), w),
    "pad": lambda x, w, _: same_padding(x, w),
    "padding": lambda x, w, _: F.conv2d(x, w, padding=(x.shape[2] // 8, 1)),
    "size": lambda x, w, _: conv(F.interpolate(x, size=(x.shape[3], 2 * x.shape[3])), w),
}


@pytest.mark.parametrize("name", VARYING)
def test_it_compiles_as_often_as_dynamo_alone(name, launches):
    function, w, compiles = VARYING[name], tensors()[1], []
    for run in torch.compile(function, backend="eager", dynamic=True), compiled(function, dynamic=True):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        for number, size in (1.0, (17, 34)), (0.0, (18, 23)), (2.5, (23, 19)), (0.3, (36, 21)):
            x = torch.randn(2, 4, *size)
            assert_close(run(x, w, number), function(x, w, number))
        compiles.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert compiles[1] == compiles[0] and len(launches) == 4


class Settings(nn.Module):
    def __init__(self, number, absorbed):
        super().__init__()
        self.number, self.absorbed = number, absorbed

    def forward(self, x, w):
        y = conv(x, w) if self.absorbed else x
        return F.normalize(F.elu(y * self.number, self.number), eps=self.number)


@pytest.mark.parametrize("absorbed", [False, True])
def test_a_modules_setting_is_pinned_only_where_it_is_absorbed(absorbed):
    run, inputs = compiled(lambda model, *inputs: model(*inputs), dynamic=True), tensors()
    for number in 1.0, 0.5, 2.5:
        with torch.compiler.set_stance("default" if absorbed or number == 1 else "fail_on_recompile"):
            assert_close(run(model := Settings(number, absorbed), *inputs), model(*inputs))


# ---- Eager PyTorch's types and strides


@pytest.mark.parametrize(
    "prepare", [patch, compiled, lambda layer: compiled(patch(layer))], ids=["patch", "compile", "both"]
)
def test_autocast_takes_float8_weights(prepare, launches):
    layer, x = nn.Conv2d(4, 4, 3).to(torch.float8_e4m3fn), tensors()[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(prepare(copy.deepcopy(layer))(x), layer(x), 2e-2)
    assert len(launches) == 1


@pytest.mark.parametrize("prepare", [patch, compiled])
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize("channels", [1, 3])
def test_the_order_along_one_axis(prepare, kind, channels):
    layer = kind(channels, 8, 3)
    for x in torch.randn(2, 20, channels).transpose(1, 2), torch.randn(2, channels, 20):
        assert_close(prepare(copy.deepcopy(layer))(x), layer(x))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("before", [lambda x: F.group_norm(x, 2), lambda x: F.group_norm(x, 2).cos()])
def test_a_group_norm_keeps_channels_last_on_the_cpu(before, dynamic):
    x, w = tensors()
    x = x.contiguous(memory_format=torch.channels_last)
    assert_close(compiled(lambda x: conv(before(x), w), dynamic=dynamic)(x), conv(before(x), w))
