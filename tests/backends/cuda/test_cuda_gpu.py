"""What only a GPU can show: huge arrays, races, the tensor cores' rounding, and other GPUs' plans run for real."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cases import FIRST, LAST, Case
from runners import Gpu, cheapest_of_each, hopper

import haloconv
from haloconv import _backends
from haloconv._backends.cuda.common.target import CARDS
from haloconv._runtime import gradient_calls

pytestmark = pytest.mark.gpu
KERNELS = _backends.load("cuda").KERNELS
FORMATS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def plan_or_skip(*args, **kwargs):
    try:
        return haloconv.plan(*args, **kwargs)
    except ValueError as error:
        if "cannot run this problem" not in str(error):
            raise
        pytest.skip(str(error))


def empty(shape, layout, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="cuda", memory_format=FORMATS[layout])


@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
@pytest.mark.parametrize(("taps", "stride"), [((16,), 2), ((16,), 4), ((8,), 2), ((32,), 8), ((4, 4), 2), ((8, 8), 4)])
def test_strided_taps_in_stages_of_an_even_number(kernel, taps, stride):
    """NVRTC miscompiles the plain arithmetic for their slots, which the emulator's compiler does not."""
    runner = hopper(Gpu()) if kernel == "wgmma" else Gpu()
    case = Case(4, 32, 256, (803,) if len(taps) == 1 else (61, 67), taps, stride, 3, mode="tf32")
    choices = cheapest_of_each(runner.choices(case, kernel), lambda choice: choice.spec.config.stage_taps)
    even = [c for c in choices if c.spec.config.stage_taps in range(2, c.spec.layout.access.taps, 2)]
    assert even
    for choice in even:
        runner.check(case, choice, ["integers"])


@pytest.mark.parametrize("layout", FORMATS)
def test_offsets_past_2_to_the_31(layout):
    """Input and output both pass it, in one sample. All families share one test, as each needs 10 GiB."""
    side, taps = 11_904, torch.arange(16 * 16 * 9, device="cuda").view(16, 16, 3, 3)
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    x, out = empty((1, 16, side, side), layout).random_(-2, 3), empty((1, 16, side, side), layout)
    w = (taps * 7 % 5 - 2).half()
    assert x.numel() > 2**31
    for kernel in KERNELS:
        if kernel == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
            continue
        haloconv.plan(x, w, padding=1, out=out, kernel=kernel)(x, w, out=out.fill_(float("nan")))
        for top in 0, side // 2, 11_270, side - 8:  # in NHWC, element 2^31 is in row 11,275
            first, last = max(top - 1, 0), min(top + 9, side)
            expected = F.conv2d(x[:, :, first:last].cpu().float(), w.cpu().float(), padding=1)[:, :, top - first :]
            assert torch.equal(out[:, :, top : top + 8].cpu().float(), expected[:, :, :8]), (kernel, top)
        assert not any(band.isnan().any() for band in out.split(1024, dim=2)), kernel
    del x, out
    torch.cuda.empty_cache()


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if kernel != "plain"])
def test_large_cases_repeat_bit_for_bit(kernel, layout):
    groups = 320 if kernel == "direct" else 1
    x, w = empty((2, 320, 72, 88), layout).normal_(), empty((320, 320 // groups, 3, 3), layout).normal_(0, 0.02)
    plan = plan_or_skip(x, w, padding=1, groups=groups, kernel=kernel)
    first = plan(x, w)
    torch.testing.assert_close(first, F.conv2d(x, w, padding=1, groups=groups), atol=1e-2, rtol=1e-2)
    assert not sum((plan(x, w) != first).sum() for _ in range(100))


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("side", [14, 72])
def test_gradients_and_3d_layers_repeat_bit_for_bit(side, layout):
    x, w = empty((8, 320, side, side), layout).normal_(), empty((320, 320, 3, 3), layout).normal_(0, 0.02)
    video, cubes = x.view(2, 4, 320, side, side).transpose(1, 2), w[:, :, None].expand(-1, -1, 3, -1, -1)
    for call in (
        lambda: gradient_calls.filter_gradient(x, x, torch.empty_like(w), padding=1),
        lambda: haloconv.conv_transpose2d(x, w, stride=2),
        lambda: haloconv.conv3d(video, cubes, padding=1),
    ):
        first = call()
        assert first.isfinite().all() and not sum((call() != first).sum() for _ in range(100))


@pytest.mark.parametrize("kernel", ["wgmma", "mma", "fma"])
def test_a_large_upsampled_layer_writes_every_element(kernel):
    x, w = empty((1, 256, 512, 384), "nhwc").random_(-2, 3), empty((256, 256, 3, 3), "nhwc").random_(-2, 3)
    out, prologue = empty((1, 256, 1024, 768), "nhwc").fill_(float("nan")), haloconv.Prologue(upsample=2)
    plan_or_skip(x, w, padding=1, prologue=prologue, kernel=kernel)(x, w, prologue=prologue, out=out)
    wrong = (out != F.conv2d(F.interpolate(x, scale_factor=2), w, padding=1)).nonzero()
    assert not len(wrong), (len(wrong), wrong[0], wrong[-1], int(out.isnan().sum()))


def test_a_chain_of_early_launches_waits_for_each_result():
    x, w = (
        empty((1, 64, 24, 24), "nchw").random_(-3, 4),
        torch.eye(64, device="cuda").roll(1, 0).half()[..., None, None],
    )
    plans = [haloconv.plan(x, w, kernel=kernel) for kernel in ("mma", "warp", "fma", None)]
    plans[0](x, w), plans[1](x, w), plans[2](x, w), plans[3](x, w)
    graph, y = torch.cuda.CUDAGraph(), x
    with torch.cuda.graph(graph):
        for i in range(200):
            y = plans[i % 4](y, w)
    graph.replay()
    assert torch.equal(y, x.roll(200, 1))


@pytest.mark.parametrize("card", ["rtx2080ti", "a100", "rtx4090"])
@pytest.mark.parametrize("kernel", ["mma", "warp"])
def test_an_older_cards_plan_runs_here(kernel, card):
    limits = CARDS[card]
    runner = Gpu(capability=limits.capability, shared_bytes=limits.shared_bytes, sms=5)
    if limits.capability > Gpu().target.capability or limits.shared_bytes > Gpu().target.shared_bytes:
        pytest.skip(f"{card} is beyond this GPU")
    for mode, order in ("fp16", FIRST), ("fp16", LAST), ("mixed", FIRST), ("tf32", LAST), ("bf16", FIRST):
        case = Case(batch=2, channels=96, filters=136, sizes=(24, 40), padding=1, mode=mode, input=order, bias=FIRST)
        if limits.capability >= 80 or mode in ("fp16", "mixed"):
            runner.check(case, runner.choices(case, kernel)[0], ["integers"])


SCALES = {
    "unit": (1, 1),
    "huge": (1e36, 1e-3),
    "tiny": (1e-34, 1e3),
    "opposite": (1e-30, 1e30),
    "small_sums": (1e-17, 1e-17),
}


@pytest.mark.parametrize("kernel", ["wgmma", "mma", "warp"])
@pytest.mark.parametrize(("channels", "taps"), [(8, 1), (32, 1), (64, 1), (256, 1), (32, 3), (2048, 3)])
def test_split_float32_errs_at_most_twice_as_much_as_cudnn(kernel, channels, taps, exact_pytorch):
    x, w = torch.randn(2, channels, 24, 24, device="cuda"), torch.randn(128, channels, taps, taps, device="cuda")
    plan = plan_or_skip(x, w, precision="fp32", kernel=kernel)
    data = {name: (x * a, w * b) for name, (a, b) in SCALES.items()} | {"positive": (x.abs(), w.abs())}
    data["spread"] = data["spread_by_terms"] = x * 2 ** (10 * torch.randn_like(x)), w
    data["one_term"] = x * (torch.arange(channels, device="cuda") == 5)[:, None, None], w
    ratios = {}
    for name, (a, b) in data.items():
        exact = F.conv2d(a.double(), b.double())
        # Where outputs differ by many orders of magnitude, the largest hide all the others' errors.
        size = F.conv2d(a.double().abs(), b.double().abs()) if name == "spread_by_terms" else 1
        ours, theirs = (((result - exact) / size).abs().max() for result in (plan(a, b), F.conv2d(a, b)))
        ratios[name] = round(float(ours / theirs), 2)
    print(ratios)
    assert all(ratio <= 2 for ratio in ratios.values()), str(ratios)


@pytest.mark.parametrize("kernel", ["wgmma", "mma", "warp"])
def test_split_float32_keeps_the_extremes(kernel):
    limits = torch.finfo(torch.float32)
    values = torch.tensor(
        [limits.max, -limits.max, float("inf"), -float("inf"), float("nan"), limits.tiny, 0, 1 + 2**-20]
    )
    x, w = torch.zeros(1, 64, 1, 8, device="cuda"), torch.zeros(3, 64, 1, 1, device="cuda")
    x[0, 5, 0], w[:, 5, 0, 0] = values, torch.tensor([1, -4, 0])
    result = plan_or_skip(x, w, precision="fp32", kernel=kernel)(x, w)
    torch.testing.assert_close(result, x[:, 5:6] * w[:, 5].view(1, 3, 1, 1), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_is_clean(tool):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer")
    here = Path(__file__).parent
    command = [sanitizer, "--tool", tool, "--error-exitcode", "9", sys.executable, here / "sanitized.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[:4000] + done.stderr[-2000:]
    assert "all launches are right" in done.stdout
