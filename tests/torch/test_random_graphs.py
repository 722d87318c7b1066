"""Random small graphs give eager PyTorch's values, strides, changed inputs and gradients, compiled in both ways."""

import random

import pytest
from compiling import F, compiled, torch
from libraries import each_device

pytestmark = pytest.mark.usefixtures("compiled_inference")
CHANNELS = 4

# Of two earlier values, `a` and `b`, which all have one shape. Those that write to `a` return it.
CONVOLUTIONS = [
    "F.conv2d({a}, w, bias, padding=1)",
    "F.conv2d(F.pad({a}, (2, 0, 1, 1)), w)",
    "F.conv2d(F.pad({a}, (1, 1, 1, 1), 'reflect'), frozen)",
    "F.conv2d({a}, frozen, padding='same')",
    "F.conv2d(F.interpolate({a}, scale_factor=2), frozen, stride=2, padding=1)",
    "F.conv2d(F.interpolate({a}, scale_factor=(1, 2)), frozen, stride=(1, 2), padding=1)",
    "F.pixel_shuffle(F.conv2d({a}, frozen.repeat(16, 1, 1, 1), padding=1), 2).relu()[:, 5:9, 1::2, ::2]",
    "F.conv_transpose2d({a}, w, padding=1)",
    "F.conv2d(torch.cat([{a}, {b}], 1), frozen.repeat(1, 2, 1, 1), padding=1)",
    "F.conv2d(torch.cat([{b}, x, {a}], 1).chunk(3, 1)[2], frozen, padding=1)",
    "F.conv2d(torch.cat([{b}[:, :, -2:], {a}], 2), frozen, padding=(0, 1))",
    "F.conv2d({a}, frozen, padding=(0, 1))[:, :, :1] + F.conv2d({b}[:, :, :1], w, padding=1) + {a}",
]
OTHERS = [
    *("F.silu({a})", "{a}.relu()", "F.leaky_relu({a}, 0.2)", "F.group_norm({a}, 2)", "{a} + {b}", "{a} * {b}.tanh()"),
    *("F.batch_norm({a}, mean, variance)", "{a} * 1", "{a}.clone()", "{a}.contiguous()", "{a}.flip(1)"),
    *("{a}.contiguous(memory_format=torch.channels_last)", "{a}[:]", "{a}.flatten(2).view_as({a})"),
    *("{a} * {a}.sigmoid()", "{a} * 0.2 + {b}", "F.prelu({a}, variance)", "F.instance_norm({a})", "{a}.sin().pow(2)"),
    *("({a} - mean[:, None, None]) / variance[:, None, None]", "{a} + {b}.mean((2, 3), True)", "{a} * {b}[:, :1]"),
    *("{a}.permute(0, 2, 3, 1).clone().permute(0, 3, 1, 2)", "{a}.reshape(-1, 2, 2).reshape({b}.shape)"),
]
WRITES = ["{a}.relu_()", "{a}.add_({b}.cos())", "{a}.mul_(0.5)", "({a}[:, 1].add_(1), {a})[1]"]


def draw(generator, trains):
    """Its source. Most values are read by the next line, as in a chain."""
    names, lines = ["x", "y"], []
    for i in range(generator.randint(5, 10)):
        kind = generator.choices([CONVOLUTIONS, OTHERS, WRITES], [3, 5, 2])[0] if i else CONVOLUTIONS
        a = names[-1] if generator.random() < 0.75 else generator.choice(names)
        a = f"{a}.clone()" if trains and kind is WRITES else a  # autograd may have saved it
        lines.append(f"v{i} = {generator.choice(kind).format(a=a, b=generator.choice(names))}")
        names.append(f"v{i}")
    results = ", ".join([names[-1], *generator.sample(names[2:-1], generator.randint(0, 2))])
    return "\n    ".join(["def function(x, y, w, frozen, bias, mean, variance):", *lines, f"return {results},"])


def run(function, seed, size, order, trains, device):
    torch.manual_seed(seed)
    x, y = (torch.randn(size[0], CHANNELS, *size[1:]).contiguous(memory_format=each) for each in order)
    w, frozen = (torch.randn(CHANNELS, CHANNELS, 3, 3) / 6 for _ in range(2))
    bias, mean, variance = torch.randn(CHANNELS), torch.randn(CHANNELS), torch.rand(CHANNELS) + 0.5
    x, y, w, frozen, bias, mean, variance = (each.to(device) for each in (x, y, w, frozen, bias, mean, variance))
    leaves = [tensor.requires_grad_(trains) for tensor in (y, w, bias)]
    with torch.set_grad_enabled(trains):
        results = function(x, y, w, frozen, bias, mean, variance)
        loss = sum(result.sin().sum() for result in results)
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True) if loss.requires_grad else ()
    return results, (x, y), [gradient.contiguous() for gradient in gradients]


def check(seed, inductor, device):
    generator = random.Random(seed)
    trains, dynamic = generator.random() < 0.35, generator.random() < 0.3
    order = generator.choices([torch.contiguous_format, torch.channels_last], k=2)
    exec(source := draw(generator, trains), scope := {"F": F, "torch": torch})
    function = scope["function"]
    ours = compiled(function, inductor, dynamic=dynamic)
    for size in [(2, 5, 7), (3, 8, 6)][: 1 + dynamic]:
        actual, expected = (run(each, seed, size, order, trains, device) for each in (ours, function))
        message = f"\n{source}\n{order=} {trains=} {dynamic=}"
        torch.testing.assert_close(
            actual, expected, rtol=1e-3, atol=1e-3, check_stride=True, msg=lambda text, message=message: text + message
        )


@each_device
@pytest.mark.parametrize("number", [*range(20), *(pytest.param(i, marks=pytest.mark.slow) for i in range(20, 200))])
def test_without_inductor(device, number, pytestconfig):
    check(1000 * int(pytestconfig.getoption("seed")) + number, inductor=False, device=device)


@each_device
@pytest.mark.parametrize("number", [*range(3), *(pytest.param(i, marks=pytest.mark.slow) for i in range(3, 40))])
def test_with_inductor(device, number, pytestconfig):
    check(1000 * int(pytestconfig.getoption("seed")) + number, inductor=True, device=device)
