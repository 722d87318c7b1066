"""Times a suite's 2D layers under `jax.jit`, beside `lax.conv_general_dilated`, in NHWC with HWIO filters.

    python benchmarks/beside_xla.py vae

A time is the least of five loops by the wall clock, so the host's part counts.
"""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

import haloconv
from haloconv._bench import case_files
from haloconv._bench.cases import Case

SAMPLES, CALLS = 5, 20


def seconds(call: Callable[[], jax.Array]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        result = call()
    result.block_until_ready()
    return (time.perf_counter() - start) / CALLS


def measure(case: Case, dtype: str) -> list[float]:
    """Our seconds and XLA's."""
    stride, padding, dilation, groups = case.geometry

    def ours(x: jax.Array, w: jax.Array) -> jax.Array:
        return haloconv.conv2d(x, w, None, *case.geometry, layout="NHWC", filter_layout="HWIO")

    def theirs(x: jax.Array, w: jax.Array) -> jax.Array:
        pads, layouts = [(pad, pad) for pad in padding], ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, w, stride, pads, None, dilation, layouts, groups)

    x = jax.random.normal(jax.random.key(0), (case.n, *case.sizes, case.c), dtype)
    w = jax.random.normal(jax.random.key(1), (*case.taps, case.c // groups, case.k), dtype) / math.sqrt(case.terms)
    calls = [functools.partial(jax.jit(function), x, w) for function in (ours, theirs)]
    if not jnp.allclose(calls[0](), calls[1](), rtol=0.02, atol=0.02):
        raise SystemExit(f"{case.label}: the results differ")
    samples = [[seconds(call) for call in calls] for _ in range(SAMPLES)]
    return [min(each) for each in zip(*samples, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--dtype", choices=("float16", "bfloat16"), default="float16")
    arguments = parser.parse_args()
    cases = case_files.load(arguments.cases, print)
    if others := [case.label for case in cases if (case.op, case.rank) != ("conv", 2)]:
        parser.error(f"{others[0]} is not an ordinary 2D convolution")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    speedups = []
    for case in cases:
        ours, theirs = measure(case, arguments.dtype)
        speedups.append(theirs / ours)
        print(
            f"{case.label:32} haloconv {ours * 1e6:7.0f} us, XLA {theirs * 1e6:7.0f} us: {speedups[-1]:.2f}", flush=True
        )
    print(f"Geometric mean: {statistics.geometric_mean(speedups):.2f}")


if __name__ == "__main__":
    main()
