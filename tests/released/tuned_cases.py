"""The problems whose winners the files in tuning/ and tuning_2/ hold."""

from cases import LAST, SHARED, Case

from haloconv._backends.cpu.machine import Target, describe_machine

CPU = Target(describe_machine("x86_64-unknown-linux-gnu", "znver3", "+avx,+avx2,+f16c,+fma"), cores=2)
WIDE = {"channels": 128, "filters": 128, "sizes": (48, 64), "padding": 1, "mode": "fp16"}
NHWC = WIDE | {"input": LAST, "weight": LAST}

CASES = {
    "tma": ("h100", Case(**NHWC)),
    "rewriting": ("h100", Case(**NHWC, scale=SHARED, input_activation="silu", residual=LAST)),
    "transposing": ("h100", Case(**WIDE)),
    "async": ("h100", Case(**NHWC, padding_mode="reflect")),
    "registers": ("h100", Case(8, 512, 256, (7, 7), padding=1, mode="bf16")),
    "warp": ("h100", Case(1, 64, 64, (13, 13), (1, 1), mode="fp16")),
    "direct": ("h100", Case(4, 1, 1, (28, 28), padding=1, groups=96, mode="fp16", input=LAST)),
    "fma": ("h100", Case(2, 24, 40, (20, 20))),
    "transposed": ("h100", Case(**NHWC, stride=2, operation="transposed")),
    "gradient": ("h100", Case(8, **NHWC, operation="filter_gradient")),
    "gradient_product": ("h100", Case(8, 32, 32, (32, 32), mode="tf32", operation="filter_gradient")),
    "mma": ("rtx4090", Case(**WIDE)),
    "cpu": ("cpu", Case(1, 64, 64, (56, 56), padding=1, input=LAST)),
    "cpu_unfolded": ("cpu", Case(1, 24, 40, (20, 20), padding=1)),
}
