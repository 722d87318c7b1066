"""Hypothesis strategies for valid cases, weighted towards what the fast paths take."""

from cases import FIRST, LAST, MODES, SHARED, Case, Layout
from hypothesis import strategies as st

from haloconv._problem import PADDING_MODES

ACTIVATIONS = [None, None, None, "relu", "relu6", "silu", "gelu", "gelu_tanh", ("leaky_relu", 0.2)]


def layouts(ndim, writable=False):
    axes = st.lists(st.integers(0, ndim - 1), max_size=2, unique=True).map(tuple)
    odd = st.builds(
        Layout,
        order=st.sampled_from(["channels_first", "channels_last", "hwio", "reversed"]),
        offset=st.integers(0, 8),
        step=st.sampled_from([1, 1, 1, 2]),
        margin=st.sampled_from([0, 0, 1, 8]),
        flipped=axes,
        expanded=st.just(()) if writable else st.just(()) | axes,
    )
    return st.just(FIRST) | st.just(LAST) | odd


@st.composite
def axes(draw, longest):
    """Size, taps, stride, padding, dilation and padding mode."""
    taps, stride = draw(st.sampled_from([3, 1, 2, 3, 4, 5])), draw(st.sampled_from([1, 1, 1, 2, 3]))
    dilation, mode = draw(st.sampled_from([1, 1, 1, 2])), draw(st.sampled_from(["zeros", "zeros", *PADDING_MODES]))
    padding = draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
    least = max(1, (taps - 1) * dilation + 1 - sum(padding), max(padding) + 1 if mode != "zeros" else 1)
    size = draw(st.sampled_from([size for size in (16, 8, 1, 2, 3, 5, 7, 9, 13, 24, 33, 40) if size <= longest]))
    return max(size, least), taps, stride, padding, dilation, mode


@st.composite
def fusions(draw):
    """The prologue and the gain."""
    by_channel = st.sampled_from([None, SHARED]) | layouts(2)
    return {
        "scale": draw(by_channel),
        "shift": draw(by_channel),
        "input_activation": draw(st.sampled_from(ACTIVATIONS)),
        "upsample": draw(st.sampled_from([1, 1, 2])),
        "gain": draw(st.none() | layouts(1)),
    }


@st.composite
def cases(draw):
    rank = draw(st.sampled_from([2, 2, 2, 2, 1, 3]))
    spatial = [draw(axes(8 if rank == 3 else 40)) for _ in range(rank)]
    sizes, taps, stride, padding, dilation, padding_mode = zip(*spatial, strict=True)
    counts = st.sampled_from([16, 1, 3, 8, 17, 32, 40, 65])
    groups, channels, filters = draw(st.sampled_from([1, 1, 1, 2, 19])), draw(counts), draw(counts)
    if groups == 19:  # depthwise
        channels, filters = 1, draw(st.integers(1, 2))
    mode = draw(st.sampled_from(list(MODES)))
    return Case(
        *(draw(st.integers(1, 3)), channels, filters, sizes, taps, stride, padding, dilation, groups, padding_mode),
        activation=draw(st.sampled_from(ACTIVATIONS)),
        batch_invariant=draw(st.booleans()),
        mode=mode,
        input=draw(layouts(rank + 2)),
        weight=draw(layouts(rank + 2)),
        output=draw(st.none() | layouts(rank + 2, writable=True)),
        bias=draw(st.none() | layouts(1)),
        bias_dtype=draw(st.sampled_from([None, MODES[mode][1], "float32"])),
        residual=draw(st.sampled_from([None, None, "output"]) | layouts(rank + 2)),
        **draw(st.just({}) | fusions()),
    )
