"""What a kernel must get right, each as changes to an ordinary case."""

from cases import FIRST, LAST, MODES, SHARED, Layout

TRANSPOSED = {"operation": "transposed"}
FEATURES = {
    **{mode: {"mode": mode, "bias": FIRST} for mode in MODES},
    # Geometry.
    "pointwise": {"taps": (1, 1), "padding": 0},
    "pointwise_strided_padded": {"taps": (1, 1), "stride": 2, "padding": (0, 1)},
    "stride": {"stride": 2, "sizes": (11, 32)},
    "stride_past_the_window": {"taps": (2, 2), "stride": (3, 4), "padding": 0, "sizes": (10, 21)},
    "dilation": {"dilation": (2, 3), "padding": "same"},
    "uneven_filter_and_padding": {"taps": (2, 5), "padding": ((0, 3), (4, 1))},
    "padding_past_the_window": {"padding": (4, 9), "bias": FIRST},
    "one_output_pixel": {"batch": 1, "sizes": (5, 5), "taps": (5, 5), "padding": 0},
    "many_small_images": {"batch": 19, "sizes": (2, 3)},
    "long_sums": {"batch": 1, "channels": 520, "groups": 1, "sizes": (4, 8)},
    "one_channel": {"channels": 1, "filters": 1, "groups": 1},
    "groups": {"groups": 3, "bias": FIRST},
    "depthwise_with_multiplier": {"groups": 11, "channels": 1, "filters": 2},
    "1d": {"sizes": (70,), "taps": (5,), "stride": 2, "padding": 3, "padding_mode": "reflect"},
    "3d": {
        "sizes": (4, 5, 8),
        "taps": (2, 3, 3),
        "stride": (1, 2, 1),
        "dilation": (2, 1, 1),
        "padding": 1,
        "padding_mode": ("replicate", "zeros", "circular"),
    },
    "3d_video": {"sizes": (4, 9, 16), "taps": (3, 3, 3), "batch": 1, "bias": FIRST},
    "3d_causal": {"sizes": (3, 5, 8), "taps": (3, 3, 3), "padding": ((2, 0), 1, 1), "residual": LAST}
    | {"padding_mode": ("replicate", "zeros", "zeros"), "scale": FIRST, "shift": FIRST},
    "3d_strided_in_groups": {"sizes": (7, 9, 8), "taps": (2, 3, 3), "stride": 2, "dilation": (3, 1, 1), "groups": 2},
    "3d_in_time_alone": {"sizes": (5, 4, 8), "taps": (3, 1, 1), "padding": (1, 0, 0), "upsample": 2},
    # Halos that would be mostly holes, and windows in several blocks of taps.
    "atrous": {"sizes": (11, 24), "dilation": 8, "padding": 8, "bias": FIRST},
    "atrous_rows": {"sizes": (13, 9), "dilation": (6, 1), "padding": (5, 1), "padding_mode": "reflect"},
    "atrous_1d": {"sizes": (150,), "taps": (3,), "dilation": 51, "padding": ((102, 0),), "shift": FIRST},
    "atrous_3d": {"sizes": (3, 7, 16), "taps": (2, 2, 3), "dilation": (1, 4, 9), "stride": (1, 1, 2), "padding": 3},
    "patches": {"sizes": (12, 16), "taps": (4, 4), "stride": 4, "padding": 0},
    "large_filter": {"sizes": (9, 16), "taps": (13, 11), "padding": (6, 5), "batch": 1},
    "long_filter": {"sizes": (64,), "taps": (67,), "padding": 33},
    # Transposed.
    "transposed": TRANSPOSED | {"bias": FIRST},
    "transposed_stride": TRANSPOSED | {"stride": 2, "output_padding": (1, 0), "bias": FIRST, "gain": FIRST},
    "transposed_groups": TRANSPOSED | {"groups": 3, "stride": (1, 2), "taps": (3, 4), "scale": FIRST, "shift": SHARED},
    "transposed_idle_phases": TRANSPOSED | {"taps": (1, 1), "stride": 2, "padding": 0, "bias": FIRST},
    "transposed_idle_in_place": TRANSPOSED
    | {"taps": (2, 1), "stride": 2, "dilation": 2, "residual": "output", "activation": "relu"},
    "transposed_half": TRANSPOSED | {"stride": 2, "mode": "fp16", "groups": 2, "taps": (3, 2), "sizes": (1, 8)},
    "transposed_1d": TRANSPOSED | {"sizes": (40,), "taps": (5,), "stride": 2, "padding": ((7, 0),), "groups": 2},
    # Phases as filters: with skips at both ends, in runs of two lengths, with idle ones, and with one channel.
    "transposed_skips": TRANSPOSED
    | {"taps": (4, 4), "stride": 2, "bias": FIRST, "residual": LAST, "activation": "relu"},
    "transposed_patches": TRANSPOSED | {"taps": (2, 2), "stride": 2, "padding": 0, "filters": 64, "bias": FIRST},
    "transposed_vocoder": TRANSPOSED
    | {"sizes": (21,), "taps": (16,), "stride": 8, "padding": 4, "bias": Layout(step=2), "residual": "output"},
    "transposed_runs": TRANSPOSED | {"sizes": (3, 5), "taps": (2, 8), "stride": (2, 5), "groups": 2, "gain": FIRST},
    "transposed_idle_runs": TRANSPOSED
    | {"sizes": (9,), "taps": (3,), "stride": 7, "output_padding": 5, "residual": "output", "bias": FIRST},
    "transposed_overlap_add": TRANSPOSED | {"sizes": (9,), "taps": (128,), "stride": 32, "padding": 0, "filters": 1},
    "transposed_3d": TRANSPOSED | {"sizes": (2, 3, 8), "taps": (2, 3, 3), "stride": (2, 1, 1), "padding": (0, 1, 1)},
    # Padding modes, the last at the widest that they allow.
    "reflect": {"padding": (1, 2), "padding_mode": "reflect"},
    "replicate": {"padding": ((3, 0), (1, 2)), "padding_mode": "replicate"},
    "circular_columns": {"padding": 1, "padding_mode": ("zeros", "circular")},
    "widest_padding": {"sizes": (3, 4), "padding": 3, "padding_mode": ("circular", "reflect")},
    # The epilogue.
    "relu_residual": {"activation": "relu", "residual": FIRST, "bias": FIRST},
    "relu6_in_place": {"activation": "relu6", "residual": "output"},
    "silu_float32_bias": {"activation": "silu", "bias": Layout(offset=1), "bias_dtype": "float32"},
    "gelu_residual_last": {"activation": "gelu", "residual": LAST},
    "gelu_tanh_half_bias": {"activation": "gelu_tanh", "mode": "mixed", "bias": FIRST, "bias_dtype": "float16"},
    "leaky_relu_expanded_residual": {"activation": ("leaky_relu", -0.3), "residual": Layout(expanded=(0, -1))},
    "gain_bias_relu": {"gain": FIRST, "bias": FIRST, "bias_dtype": "float32", "residual": LAST, "activation": "relu"},
    "gain_alone_in_groups": {"gain": Layout(offset=1, step=2, flipped=(0,)), "groups": 2},
    # The prologue. A shift shows whether the padding stays zero.
    "group_norm_silu": {"scale": FIRST, "shift": FIRST, "input_activation": "silu", "bias": FIRST, "residual": FIRST},
    "shared_scale_and_shift_relu": {"scale": SHARED, "shift": SHARED, "input_activation": "relu"},
    "scale_alone_strided": {"scale": Layout("reversed", offset=1, flipped=(1,)), "stride": 2, "sizes": (11, 32)},
    "shift_alone_in_groups": {"shift": Layout(offset=3, margin=1), "groups": 3},
    "input_activation_alone": {"input_activation": ("leaky_relu", 0.2), "activation": ("leaky_relu", -0.3)},
    "prologue_pointwise": {"scale": FIRST, "shift": SHARED, "taps": (1, 1), "padding": 0},
    "prologue_many_small_images": {"scale": FIRST, "shift": FIRST, "batch": 19, "sizes": (2, 3)},
    "prologue_padding_modes": {"scale": SHARED, "shift": FIRST, "padding_mode": ("reflect", "circular")},
    "upsample": {"upsample": 2, "bias": FIRST},
    "upsample_rows": {"upsample": (2, 1), "padding_mode": "replicate"},
    "upsample_frames": {"upsample": (1, 2, 2), "sizes": (3, 4, 8), "taps": (3, 3, 3)},
    "upsample_pointwise": {"upsample": 2, "taps": (1, 1), "padding": 0, "sizes": (5, 8)},
    "upsample_everything": {"upsample": 2, "sizes": (5, 8), "input_activation": "relu6", "activation": "relu"}
    | dict.fromkeys(("scale", "shift", "gain", "bias", "residual"), FIRST),
    "upsample_strided_dilated": {"upsample": 2, "stride": (2, 3), "dilation": (3, 2), "padding": ((0, 3), (2, 1))},
    "upsample_padding_modes": {"upsample": 2, "sizes": (3, 8), "padding": 3, "padding_mode": ("circular", "reflect")},
    "upsample_one_pixel": {"upsample": 2, "sizes": (1, 1), "padding_mode": "replicate", "shift": FIRST},
    # Memory.
    "first_to_last": {"input": FIRST, "weight": Layout("hwio"), "output": LAST},
    "last_to_first": {"input": LAST, "weight": FIRST, "output": FIRST},
    "misaligned_first": dict.fromkeys(("input", "weight", "output", "residual"), Layout(offset=1)),
    "misaligned_last": dict.fromkeys(("input", "weight", "output"), Layout("channels_last", offset=2)),
    "aligned_slices_first": dict.fromkeys(("input", "output"), Layout(margin=11)) | {"sizes": (9, 13)},
    "aligned_slices_last": dict.fromkeys(("input", "output"), Layout("channels_last", margin=3))
    | {"channels": 21, "filters": 13},
    "stepped": dict.fromkeys(("input", "weight", "output", "bias"), Layout("reversed", step=2, margin=1)),
    "negative_strides": dict.fromkeys(("input", "weight", "output", "residual"), Layout(flipped=(0, 1, -2)))
    | {"bias": Layout(flipped=(0,))},
    "mirrored": {"input": Layout(flipped=(-1,)), "output": Layout("channels_last", flipped=(1,))},
    "expanded": dict.fromkeys(("weight", "bias"), Layout(expanded=(0,))) | {"input": Layout(expanded=(0, -2))},
}

FILTER_GRADIENTS = {
    **{mode: {"mode": mode} for mode in ("fp32", "tf32", "fp16", "bf16")},
    **{name: FEATURES[name] for name in ("pointwise", "pointwise_strided_padded", "stride", "stride_past_the_window")},
    **{name: FEATURES[name] for name in ("dilation", "uneven_filter_and_padding", "padding_past_the_window")},
    **{name: FEATURES[name] for name in ("one_output_pixel", "many_small_images", "one_channel", "first_to_last")},
    **{name: FEATURES[name] for name in ("depthwise_with_multiplier", "3d_strided_in_groups", "misaligned_last")},
    **{name: FEATURES[name] for name in ("atrous_3d", "patches", "large_filter", "long_filter")},
    "atrous": {"sizes": (11, 24), "dilation": 8, "padding": 8},
    "many_channels": {"channels": 136, "filters": 200, "groups": 1, "sizes": (4, 8), "taps": (1, 1), "padding": 0},
    "many_pixels": {"batch": 3, "sizes": (41, 56)},
    "pointwise_strided": {"taps": (1, 1), "stride": 2, "padding": 0},
    "pointwise_odd_planes": {"taps": (1, 1), "padding": 0, "sizes": (7, 7), "batch": 5},
    "one_output_beside_padding": {"sizes": (2,), "taps": (2,), "stride": 3, "padding": 1, "groups": 2},
    "1d_causal": {"sizes": (70,), "taps": (5,), "padding": ((4, 0),)},
    "3d": {"sizes": (4, 9, 16), "taps": (3, 3, 3)},
    "views": {"input": Layout(flipped=(0, -1), offset=1), "output": Layout(expanded=(0, -1)), "weight": Layout(step=2)},
}

# These say nothing of sizes or of the filter, and so they can join any case of two axes.
_RIDERS = (
    *MODES,
    *("reflect", "replicate", "circular_columns", "relu_residual", "relu6_in_place", "silu_float32_bias"),
    *("gelu_residual_last", "gelu_tanh_half_bias", "leaky_relu_expanded_residual", "gain_bias_relu"),
    *("gain_alone_in_groups", "group_norm_silu", "shared_scale_and_shift_relu", "shift_alone_in_groups"),
    *("input_activation_alone", "prologue_padding_modes", "first_to_last", "last_to_first", "misaligned_first"),
    *("misaligned_last", "stepped", "negative_strides", "mirrored", "expanded", "views"),
)


def together(features, names):
    return {key: value for name in names for key, value in features[name].items()}


def bundles(features):
    """Each name once. A rider joins the smallest bundle that sets nothing that it does."""
    found = [[name] for name in features if name not in _RIDERS]
    for rider in (name for name in features if name in _RIDERS):
        taken = features[rider].keys() | {"operation"}
        if taken & {"padding", "padding_mode"}:  # these need an image that is wider than the padding
            taken |= {"sizes", "padding"}
        others = ((names, together(features, names)) for names in found)
        free = (
            names for names, changes in others if len(changes.get("sizes", "hw")) == 2 and not taken & changes.keys()
        )
        min(free, key=len).append(rider)
    return found
