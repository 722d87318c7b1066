"""Valid cases of every operation, at random, weighted towards what the fast paths take."""

from dataclasses import replace

from cases import FIRST, LAST, MODES, SHARED, Case, Layout

from haloconv._core import activations
from haloconv._core.problem import PADDING_MODES

ACTIVATIONS = [None] * 5 + [(name, 0.2) if name == "leaky_relu" else name for name in activations.ACTIVATIONS]
COUNTS = [16, 1, 3, 8, 17, 32, 40, 64, 65, 136]
SIZES = [16, 8, 1, 2, 3, 5, 7, 9, 13, 24, 33, 40]


def _layout(random, ndim, usual=FIRST, writable=False):
    def axes():
        return tuple(random.sample(range(ndim), random.choice([0, 0, 1, min(2, ndim)])))

    if random.randint(0, 9) < 6:
        return usual
    order = random.choice(["channels_first", "channels_last", usual.order, "hwio", "reversed"])
    spacing = random.choice([0, 0, 8, *range(1, 8)]), random.choice([1, 1, 1, 2]), random.choice([0, 0, 1, 8])
    return Layout(order, *spacing, axes(), () if writable or random.randint(0, 1) == 0 else axes())


def _axis(random, longest, operation, pointwise):
    """Size, taps, stride, padding, dilation, padding mode and output padding."""
    size, stride = random.choice([size for size in SIZES if size <= longest]), random.choice([1, 1, 1, 2, 3])
    if pointwise:
        return size, 1, random.choice([1, 1, 1, stride]), (0, 0), 1, "zeros", 0
    taps, dilation = random.choice([3, 1, 2, 3, 4, 5][: 4 if longest < 10 else 6]), random.choice([1, 1, 1, 2])
    dilation = random.choice([4, 8, 9]) if longest > 16 and random.randint(0, 11) == 11 else dilation
    mode = random.choice(["zeros", "zeros", *PADDING_MODES]) if operation == "convolution" else "zeros"
    padding, window = (random.randint(0, 3), random.randint(0, 3)), (taps - 1) * dilation + 1
    if operation == "transposed":
        if dilation == 1 and random.randint(0, 1):  # all phases have as many taps
            stride = random.choice([2, 4] if longest > 10 else [2])
            taps = window = stride * random.randint(1, 2)
        size = max(size, 2 + (sum(padding) - window) // stride)
        return size, taps, stride, padding, dilation, mode, random.randint(0, max(stride, dilation) - 1)
    least = max(window - sum(padding), max(padding) + 1 if mode != "zeros" else 1)
    return max(size, least), taps, stride, padding, dilation, mode, 0


def _fusions(random, case, usual):
    def maybe(ndim, *others, usual=FIRST):
        return random.choice([None, *others, _layout(random, ndim, usual)])

    epilogue = {
        "activation": random.choice(ACTIVATIONS),
        "batch_invariant": random.randint(0, 3) == 3,
        "bias": maybe(1),
        "bias_dtype": random.choice([None, MODES[case.mode][1], "float32"]),
        "residual": maybe(len(case.sizes) + 2, None, "output", usual=usual),
    }
    prologue = {
        "scale": maybe(2, SHARED),
        "shift": maybe(2, SHARED),
        "input_activation": random.choice(ACTIVATIONS),
        "upsample": random.choice([1, 1, 2, (1, 2, 2)[: len(case.sizes)]]) if case.operation == "convolution" else 1,
        "gain": maybe(1),
    }
    return epilogue | (prologue if random.randint(0, 2) == 2 else {})


def draw(random):
    """`random` is a `random.Random`, or Hypothesis's."""
    operation = random.choice(["convolution"] * 4 + ["transposed", "filter_gradient"])
    rank, pointwise = random.choice([2, 2, 2, 2, 1, 3]), random.randint(0, 5) == 5
    longest = 8 if rank == 3 else 16 if operation == "transposed" else 40
    spatial = [_axis(random, longest, operation, pointwise) for _ in range(rank)]
    *geometry, padding_mode, extras = zip(*spatial, strict=True)
    groups, channels, filters = random.choice([1, 1, 1, 2, 19]), random.choice(COUNTS), random.choice(COUNTS)
    if groups == 19:  # depthwise
        channels, filters = 1, random.randint(1, 2)
    is_gradient, usual = operation == "filter_gradient", random.choice([FIRST, LAST])
    case = Case(
        *(random.randint(1, 3), channels, filters, *geometry, groups),
        padding_mode=padding_mode if operation == "convolution" else "zeros",
        mode=random.choice(["fp32", "tf32", *["fp16", "bf16"] * 2] if is_gradient else [*MODES, "fp16", "bf16"]),
        input=_layout(random, rank + 2, usual),
        weight=_layout(random, rank + 2, usual, writable=is_gradient),
        output=_layout(random, rank + 2, usual, writable=not is_gradient),
        operation=operation,
        output_padding=extras if any(extras) else 0,
    )
    return case if is_gradient else replace(case, **_fusions(random, case, usual))


def resized(random, case):
    """Another batch and image, and at times more filters, with rows that are aligned as before."""
    *outer, width = case.sizes
    sizes = (*(size + random.randint(0, 4) for size in outer), width + random.choice([0, 0, 8, 16]))
    filters = case.filters + random.choice([0, 0, 8, 64]) * (case.filters >= 8)
    return replace(case, batch=random.randint(1, 4), sizes=sizes, filters=filters)
