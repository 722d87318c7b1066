"""`cat`, `chunk` and their like cost no copy, and keep memory channels-last."""

import pytest
from compiling import F, assert_close, check, compiled, conv, nn, tensors, torch
from libraries import each_device
from torch._inductor.utils import run_and_get_code

from haloconv.torch import _backend
from haloconv.torch._precompile import problem_of

pytestmark = pytest.mark.usefixtures("compiled_inference")


class Dense(nn.Module):
    def __init__(self, nested):
        super().__init__()
        self.nested, self.convs = nested, nn.ModuleList(nn.Conv2d(4 * i, 4, 3, padding=1) for i in (1, 2, 3))

    def forward(self, x):
        seen = [joined := x]
        for layer in self.convs[:2]:
            seen.append(F.leaky_relu(layer(joined), 0.2, inplace=True))
            joined = torch.cat([joined, seen[-1]] if self.nested else seen, dim=1)
        return self.convs[2](joined) * 0.2 + x


def copies_of(function, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*inputs)
    return [event.name for event in profile.events() if event.name in ("aten::cat", "aten::copy_")]


@each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_dense_blocks_copy_only_their_first_input(device, dynamic):
    model = nn.Sequential(Dense(False), Dense(True)).to(device)
    run = compiled(model, dynamic=dynamic)
    for i, size in enumerate([(2, 4, 6, 5), (3, 4, 7, 9)][: 1 + dynamic]):
        x = torch.randn(size, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_close(run(x), model(x))
    assert copies_of(run, x) == ["aten::copy_"]


@each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_writes_each_buffer_in_place(device, dynamic):
    model, x = nn.Sequential(Dense(False), Dense(True)).to(device), torch.randn(2, 4, 6, 5, device=device)
    run = compiled(model, inductor=True, dynamic=dynamic, options={"fx_graph_cache": False})
    result, (code,) = run_and_get_code(run, x)
    assert_close((result, run(-x)), (model(x), model(-x)))
    calls = code[code.index("def call(") :]
    assert calls.count("fused_convolution_into.directly(") == 5
    assert calls.count("    cpp_fused") + calls.count(".run(") == 1  # the first input's copy


@each_device
def test_inductor_copies_a_piece_of_its_own_and_not_the_buffer(device):
    def function(x, w):
        skip = x.erf()
        return conv(torch.cat([conv(conv(skip, w), w), skip], 1), torch.cat([w, w], 1))

    x, w = (each.to(device) for each in tensors())
    result, (code,) = run_and_get_code(compiled(function, inductor=True, options={"fx_graph_cache": False}), x, w)
    assert_close(result, function(x, w))
    assert "copy_into" in code and "scatter" not in code and "not aligned" not in code


@each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_returned_clone_of_a_slice_keeps_no_more_memory(device, dynamic):
    def function(x, w):
        return conv(y := conv(x, w).erf(), w), y[:, :, -2:].clone()

    x, w = (each.to(device) for each in tensors())
    x = x[:1].contiguous(memory_format=torch.channels_last)
    results = compiled(function, inductor=True, dynamic=dynamic)(x, w)
    assert_close([each[0] for each in results], [each[0] for each in function(x, w)])
    assert results[1].untyped_storage().nbytes() == results[1].nbytes


@pytest.mark.parametrize("inductor", [False, True])
def test_pieces_whose_lengths_vary(inductor, fused):
    def function(x, earlier, w):
        y = F.conv2d(F.interpolate(x, scale_factor=2.0), w, stride=3)
        return conv(torch.cat([y, earlier, F.conv2d(y, w, padding=(0, 1))], 2), w)

    run, w = compiled(function, inductor, dynamic=True), tensors()[1]
    for i, (rows, more, columns) in enumerate([(9, 5, 15), (14, 7, 12)]):
        inputs = torch.randn(2, 4, rows, columns), torch.randn(2, 4, more, 2 * columns // 3), w
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_close(run(*inputs), function(*inputs))
    assert len({call.storage for call in fused[-3:-1]}) == 1


@pytest.mark.parametrize(
    "resize", [lambda x: F.interpolate(x, scale_factor=1.5), lambda x: x[:, :, : int(x.shape[2] / 1.3)]]
)
def test_sizes_that_went_through_a_float(resize):
    def function(x, w):
        return last(torch.cat([conv(y := resize(x), w), y], 1))

    assert_close(compiled(function, dynamic=True)(*(inputs := tensors())), function(*inputs))


def test_it_expects_the_strides_that_then_come(launches, monkeypatch):
    monkeypatch.setattr(_backend, "precompile", (expected := []).extend)
    compiled(nn.Sequential(Dense(False), Dense(True)))(torch.randn(2, 4, 6, 5))
    assert [problem_of(each) for each in expected] == launches


WIDE = torch.randn(8, 12, 3, 3, generator=torch.Generator().manual_seed(0)) / 8


def last(x, filters=4):
    """A convolution of any channels."""
    return conv(x, WIDE[:filters, : x.shape[1]])


def a_skip(x, w):
    skip = conv(x, w).relu()
    return last(torch.cat([F.conv_transpose2d(conv(skip, w), w, padding=1), skip], 1))


def one_piece_twice(x, w):
    return last(torch.cat([y := conv(x, w), x, y], -3))


def one_piece_in_two_orders(x, w):
    a, b = conv(x, w), conv(x, -w).relu()
    return last(torch.cat([a, b], 1)), last(torch.cat([b, a], 1))


def earlier_frames(x, w):
    y = conv(x, w)
    return conv(torch.cat([x[:, :, -2:], y], 2), w), conv(y[:, :, -2:], w)


def halves(x, w):
    a, b = last(torch.cat([conv(x, w), conv(x, -w)], 1), 8).chunk(2, 1)
    return last(torch.cat([a, b, conv(b, w)], 1))


def a_piece_is_the_dying_residual(x, w):
    joined = torch.cat([y := conv(x, w), x], 1)
    return last(joined) + conv(conv(x, w) + y, w), last(joined, 8)


@pytest.mark.parametrize(
    ("function", "copies"),
    [
        (a_skip, []),
        (one_piece_twice, ["aten::copy_"] * 2),
        (one_piece_in_two_orders, ["aten::cat"]),
        (earlier_frames, ["aten::copy_"]),
        (halves, ["aten::copy_"] * 2),
        (a_piece_is_the_dying_residual, ["aten::copy_"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_is_still_copied(function, copies, fused):
    x, w = tensors()
    assert_close((run := compiled(function))(x, w), function(x, w))
    assert fused[0].channels_last
    assert copies_of(run, x, w) == copies


def the_cat_changes(x, w):
    joined = torch.cat([y := conv(x, w), x], 1)
    joined.mul_(2)
    return last(joined), conv(y, w)


def a_piece_changes(x, w):
    joined = torch.cat([y := conv(x, w), x], 1)
    y.mul_(2)
    return last(joined), conv(y, w)


def a_copied_piece_changes_between_two(x, w):
    first = last(torch.cat([x, y := conv(x, w)], 1))
    x.mul_(2)
    return last(torch.cat([x, y, first], 1))


def a_piece_is_returned(x, w):
    return last(torch.cat([y := conv(x, w), x], 1)), y


def the_cat_is_viewed(x, w):
    return torch.cat([conv(x, w), x], 1).view(2, -1)


def a_reshaped_result_changes(x, w):
    y = conv(x, w)
    y.reshape(2, -1).mul_(2)
    return conv(y, w)


def a_piece_is_copied_after_its_last_reader(x, w):
    inner = torch.cat([pooled := F.max_pool2d(x, 3, 1, 1), x], 1)
    y = conv(x, w) + pooled
    return last(torch.cat([inner, conv(y, w)], 1)) + last(torch.cat([inner, conv(x, w)], 1))


def single_pixels_are_flattened(x, w):
    a, b = (F.conv2d(x[..., :3, :3], each) for each in (w, -w))
    return a.flatten(1), torch.cat([a, b], 1).flatten(1), conv(x, w)[..., :1, :1].flatten(1)


def other_spellings_of_view(x, w):
    return conv(conv(x, w).view(size=(2, 2, 2, 6, 5))[:, 0], w[:, :2]), conv(conv(x, w).view(torch.float32)[:1], w)


@pytest.mark.parametrize(
    "function",
    [
        *(a_piece_is_copied_after_its_last_reader, single_pixels_are_flattened, other_spellings_of_view),
        *(the_cat_changes, a_piece_changes, a_copied_piece_changes_between_two),
        *(a_piece_is_returned, the_cat_is_viewed, a_reshaped_result_changes),
    ],
)
def test_hazards(function):
    check(function, *tensors())


def test_a_saved_piece_is_not_spoilt_by_a_later_one():
    x, w = tensors()
    trained = w.clone().requires_grad_()

    def function(x):
        early = conv(y := conv(x, w), trained)
        return (early + last(torch.cat([y, conv(x, -w)], 1))).sum()

    with torch.enable_grad():
        assert_close(*(torch.autograd.grad(run(x), trained) for run in (compiled(function), function)), 1e-3)


def test_folding_time_into_the_batch_keeps_channels_last(fused):
    def function(x, w):
        frames = F.conv3d(x, w[:, :, None]).permute(0, 2, 1, 3, 4).reshape(3, 4, 4, 3)
        return conv(F.interpolate(frames.float(), scale_factor=(2.0, 2.0), mode="nearest-exact").type_as(frames), w)

    x, w = torch.randn(1, 4, 3, 6, 5), tensors()[1]
    assert_close(compiled(function)(x, w), function(x, w))
    assert fused[0].channels_last and fused[1].upsample == 2
