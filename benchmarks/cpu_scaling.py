"""A large 3x3 layer on 1, 2, 4, ... threads, beside PyTorch and one core's peak: python benchmarks/cpu_scaling.py"""

import functools
import statistics
import timeit

import torch

import haloconv
from haloconv._backends.cpu import host, program
from haloconv._bench.heap import retained_heap

LAYERS = ((512, 64, 48), (256, 128, 96), (128, 256, 192))  # channels in and out, height, width
ROUNDS = 9


def measure(input: torch.Tensor, weight: torch.Tensor) -> list[float]:
    """GFLOP/s of haloconv, of PyTorch and at one core's peak. They take turns, as a shared machine's speed drifts."""
    flops = 2 * input[0, 0].numel() * weight.numel()
    ours = haloconv.plan(input, weight, padding=1, kernel="tiled")  # Winograd would not make all the multiplications
    calls = [functools.partial(ours, input, weight), functools.partial(torch.conv2d, input, weight, padding=1)]
    rounds = [
        [*(flops / timeit.timeit(call, number=1) for call in calls), program.peak_flops_per_second(host().machine, 1)]
        for _ in range(1 + ROUNDS)
    ]
    return [statistics.median(samples) / 1e9 for samples in zip(*rounds[1:], strict=True)]


@retained_heap()
def main() -> None:
    print(host())
    for name, order in ("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last):
        for channels, height, width in LAYERS:
            shapes = (1, channels, height, width), (channels, channels, 3, 3)
            arrays = [torch.randn(shape).contiguous(memory_format=order) for shape in shapes]
            for threads in (1 << i for i in range(host().cores.bit_length())):
                torch.set_num_threads(threads)
                ours, theirs, peak = measure(*arrays)
                print(
                    f"{name} {channels} at {height}x{width}, {threads:2} threads: {ours:5.0f} GFLOP/s, "
                    f"{ours / threads / peak:.0%} of the peak; PyTorch {theirs:5.0f}"
                )


if __name__ == "__main__":
    main()
