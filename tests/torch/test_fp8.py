"""Which convolutions `options={"haloconv.precision": "fp8"}` lets round."""

import pytest
from compiling import F, assert_close, nn, torch

import haloconv.torch
from haloconv._core.errors import ArgumentError
from haloconv._runtime.call import Call

pytestmark = pytest.mark.usefixtures("compiled_inference")
FP8 = {"haloconv.precision": "fp8", "haloconv.inductor": False}


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.pointwise = nn.Conv2d(4, 64, 3, padding=1), nn.Conv2d(64, 64, 1)
        self.a, self.b, self.stream, self.last = (nn.Conv2d(64, 64, 3, padding=1) for _ in range(4))

    def forward(self, x):
        x = self.first(x)
        x = self.b(F.silu(F.group_norm(self.a(F.silu(F.group_norm(x, 8))), 8))) + x
        x = self.stream(F.group_norm(x, 8) + x)
        return self.last(F.group_norm(self.pointwise(F.group_norm(x, 8)), 8))


@pytest.fixture
def allowed(monkeypatch):
    found, run = [], Call.run
    monkeypatch.setattr(Call, "run", lambda call, *args: found.append(call.problem.allows_fp8) or run(call, *args))
    return found


@pytest.mark.parametrize("inductor", [False, True])
def test_only_the_layers_inside_a_residual_block(allowed, inductor):
    model, x = Decoder(), torch.randn(1, 4, 6, 6)
    result = torch.compile(model, backend="haloconv", options=FP8 | {"haloconv.inductor": inductor})(x)
    assert allowed == [False, True, True, False, False, False]
    assert_close(result, model(x))  # the CPU has no FP8


@pytest.mark.parametrize(
    ("norm", "expected"),
    [
        (lambda x: F.normalize(x, dim=1) * 8, True),
        (lambda x: x * torch.rsqrt(x.float().pow(2).mean(1, keepdim=True) + 1e-6), True),
        (lambda x: F.layer_norm(x.permute(0, 2, 3, 4, 1), (64,)).permute(0, 4, 1, 2, 3), True),
        (lambda x: x - x.mean(1, keepdim=True), False),
        (lambda x: x * x.mean(1, keepdim=True).sigmoid(), False),
        (lambda x: x.cumsum(1), False),
    ],
)
def test_a_causal_layer_after_each_spelling(allowed, norm, expected):
    def block(x, cache, weight):
        return F.conv3d(F.pad(torch.cat([cache, F.silu(norm(x))], 2), (1, 1, 1, 1)), weight) + x

    tensors = torch.randn(1, 64, 1, 4, 4), torch.randn(1, 64, 2, 4, 4), torch.randn(64, 64, 3, 3, 3)
    torch.compile(block, backend="haloconv", options=FP8)(*tensors)
    assert allowed == [expected]


def test_never_by_default_nor_with_gradients(allowed):
    model, x = Decoder(), torch.randn(1, 4, 6, 6)
    torch.compile(model, backend="haloconv", options={"haloconv.inductor": False})(x)
    with torch.enable_grad():
        torch.compile(model, backend="haloconv", options=FP8)(x).sum().backward()
        haloconv.conv2d(model.first(x), model.a.weight, precision="fp8").sum().backward()
    assert allowed.count(True) == 1  # the last forward pass


def test_explain_says_why_not():
    rows = haloconv.torch.explain(Decoder(), torch.randn(1, 4, 6, 6)).rows
    assert [row.fp8.removeprefix("no: ") for row in rows] == [
        "it has fewer than 64 channels or filters",
        *["the cpu back end has none"] * 2,
        "its input is not a norm's",
        "it has one tap",
        "it is the last layer",
    ]


def test_another_precision_is_refused():
    with pytest.raises(Exception, match=r"'haloconv.precision': 'int8'") as caught:
        torch.compile(Decoder(), backend="haloconv", options={"haloconv.precision": "int8"})(torch.randn(1, 4, 6, 6))
    assert isinstance(caught.value.inner_exception, ArgumentError)
