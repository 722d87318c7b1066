"""A VAE's one wide attention head, restated from matrix products."""

import pytest
from compiling import F, compiled, torch
from libraries import each_device

from haloconv.torch import _attention

pytestmark = pytest.mark.usefixtures("compiled_inference")
attention = F.scaled_dot_product_attention


@pytest.fixture
def scores(monkeypatch):
    """Small problems are restated too, and on the CPU. It gathers the shape of each array of scores."""
    monkeypatch.setattr(_attention, "DEVICES", {"cpu", "cuda"})
    monkeypatch.setattr(_attention, "_LEAST_KEYS", 16)
    monkeypatch.setattr(_attention, "_SCORE_BYTES", 4 * 128 * 200)
    shapes, softmax = [], torch.Tensor.softmax
    monkeypatch.setattr(torch.Tensor, "softmax", lambda x, *args: shapes.append(tuple(x.shape)) or softmax(x, *args))
    return shapes


def assert_as_accurate(actual, inputs, **settings):
    exact, eager = attention(*(x.double() for x in inputs), **settings), attention(*inputs, **settings)
    assert (actual.dtype, actual.shape) == (eager.dtype, eager.shape) and actual.is_contiguous()
    assert (actual - exact).norm() <= 1.5 * (eager - exact).norm()


@each_device
@pytest.mark.parametrize(
    ("batch", "rows", "dtype", "inductor", "parts"),
    [
        (2, 200, torch.float16, False, [(1, 128, 200), (1, 72, 200)] * 2),
        (3, 50, torch.bfloat16, False, [(2, 50, 200), (1, 50, 200)]),
        (1, 200, torch.float16, True, [(1, 128, 200), (1, 72, 200)]),
    ],
)
def test_it_takes_some_rows_at_a_time(device, batch, rows, dtype, inductor, parts, scores):
    query, key, value = torch.randn(batch, 1, 200, 3 * 264, device=device).to(dtype).chunk(3, -1)
    inputs = 3 * query[:, :, :rows], key, value
    with torch._functorch.config.patch(enable_autograd_cache=False):
        actual = compiled(lambda *inputs: attention(*inputs, scale=0.05), inductor)(*inputs)
    assert scores[: len(parts)] == parts
    assert_as_accurate(actual, inputs, scale=0.05)


@each_device
def test_dynamic_sizes_compile_once(device, scores):
    run = compiled(lambda *inputs: attention(*inputs), inductor=True, dynamic=True)
    for i, pixels in enumerate([40, 300]):
        inputs = [torch.randn(2, 1, pixels, 264, device=device).half() for _ in range(3)]
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_as_accurate(run(*inputs), inputs)
    assert len(scores) == 1 + 2 * 3


@each_device
def test_many_keys_and_large_values_fit_float16(device):
    keys = 2**18  # so each weight is a subnormal float16, and their sum before dividing would overflow
    query, key, value = (torch.randn(1, 1, count, 8, device=device) for count in (2, keys, keys))
    inputs = (query / 100).half(), key.half(), (value + 3000).half()
    exact = attention(*(x.double() for x in inputs), scale=1)
    assert ((_attention.attend(*inputs, 1.0) - exact).abs() <= 1.1).all()  # half of the last place is 1


@pytest.mark.parametrize(
    ("shape", "dtype", "settings"),
    [
        ((1, 1, 32, 256), torch.float16, {}),
        ((1, 2, 32, 264), torch.float16, {}),
        ((1, 1, 8, 264), torch.float16, {}),
        ((1, 1, 32, 264), torch.float32, {}),
        ((1, 1, 32, 264), torch.float16, {"is_causal": True}),
        ((1, 1, 32, 264), torch.float16, {"attn_mask": torch.eye(32).bool()}),
    ],
)
def test_other_attention_is_left_alone(shape, dtype, settings, scores):
    x = torch.randn(shape, dtype=dtype)
    assert torch.equal(compiled(lambda x: attention(x, x, x, **settings))(x), attention(x, x, x, **settings))
    assert not scores
