"""From the caller's arrays and options to a validated Problem. Every refusal of a shape or dtype is here."""

import dataclasses
import math
from collections.abc import Mapping
from typing import cast

from haloconv._arguments import fusion
from haloconv._arguments.options import (
    MAX_AXIS,
    Options,
    filter_axes,
    image_axes,
    integer,
    spatial_axes,
    with_layouts,
)
from haloconv._arrays import Library, View
from haloconv._core.errors import ArgumentError, one_of
from haloconv._core.folding import shuffled
from haloconv._core.pointwise import Pointwise
from haloconv._core.problem import (
    ITEM_BYTES,
    MAX_ALIGNMENT,
    PRECISIONS,
    DType,
    FilterGradient,
    Operand,
    Operands,
    Precision,
    Problem,
    Transposed,
)
from haloconv._core.strides import dense_strides, overlaps_itself, telling_strides

MAX_RESULT_BYTES = 2**57  # all that any processor can address; for less, running out of memory is the error


_ARGUMENTS = {"output": "out", "scale": "prologue.scale", "shift": "prologue.shift"}


def argument_of(name: str) -> str:
    """What the caller calls an array."""
    return _ARGUMENTS.get(name, name)


def _reorder(view: View, axes: tuple[int, ...]) -> View:
    """Puts the axes in N C ... order, and gives an unbatched image a batch of one."""
    if len(view.shape) < len(axes):
        strides = (view.shape[0] * view.strides[0], *view.strides)
        view = dataclasses.replace(view, shape=(1, *view.shape), strides=strides)
    return view.permuted(axes)


def operand_of(view: View) -> Operand:
    strides = telling_strides(view.shape, view.strides)
    return Operand(cast(DType, view.dtype), view.shape, strides, view.alignment)


def _check_dtypes_and_devices(views: Mapping[str, View]) -> None:
    input, weight = views["input"], views["weight"]
    allowed = {
        "weight": list(ITEM_BYTES) if input.dtype == "float32" else [input.dtype],
        "bias": list(dict.fromkeys([input.dtype, weight.dtype, "float32"])),
        **{name: ["float32"] for name in ("scale", "shift")},
        **{name: [input.dtype] for name in ("residual", "output")},
    }
    for array, view in views.items():
        name = argument_of(array)
        if view.dtype not in (dtypes := allowed.get(array, list(ITEM_BYTES))):
            given = "" if name == "input" else f" with {input.dtype} input"
            raise ArgumentError(f"{name} has dtype {view.dtype}, but{given} it must be {' or '.join(dtypes)}")
        if view.device != input.device:
            raise ArgumentError(f"{name} is on {view.device}, but input is on {input.device}")
        if view.device.kind != "cpu" and view.alignment < ITEM_BYTES[view.dtype]:
            raise ArgumentError(f"{name} starts in the middle of a {view.dtype}, which {view.device} cannot read")


def _check_shapes(views: Mapping[str, View], options: Options) -> None:
    input, weight, ndim = views["input"], views["weight"], options.rank + 2
    if len(input.shape) not in (ndim, ndim - 1):
        raise ArgumentError(
            f"input has shape {input.shape}, but with layout={options.layout!r} and weight of shape {weight.shape} "
            f"it needs {ndim} axes, or no N"
        )
    if len(weight.shape) != ndim:
        raise ArgumentError(
            f"weight has shape {weight.shape}, but filter_layout={options.filter_layout!r} needs {ndim} axes"
        )
    for name, view, sizes in ("input", input, input.shape[1 - ndim :]), ("weight", weight, weight.shape):
        if 0 in sizes:
            raise ArgumentError(f"{name} has shape {view.shape}, but only the batch may be empty")
        if max(view.shape) > MAX_AXIS:
            raise ArgumentError(f"{name} has shape {view.shape}, but an axis may have at most {MAX_AXIS} elements")


def _checked_filters(input: View, weight: View, views: Mapping[str, View], groups: int, options: Options) -> int:
    """The output's channels."""
    transposed = options.operation == "transposed"
    whole, part = weight.shape[:2]  # of all groups, and of one
    filters, channels = (part * groups, whole) if transposed else (whole, part * groups)
    if math.prod(weight.shape[2:]) > MAX_AXIS:
        raise ArgumentError(f"weight has {weight.shape[2:]} taps, but a filter may have at most {MAX_AXIS} in all")
    if whole % groups:
        kind = "input" if transposed else "output"
        raise ArgumentError(f"groups={groups} does not divide the {whole} {kind} channels of weight")
    if input.shape[1] != channels:
        how = f"in filter_layout={options.filter_layout!r}"
        raise ArgumentError(
            f"input has {input.shape[1]} channels in layout={options.layout!r}, but weight takes {channels}"
            + (f" {how}" if transposed else f": {part} {how}, times groups={groups}")
        )
    if "bias" in views and views["bias"].shape not in ((filters,), (filters // options.shuffle**options.rank,)):
        raise ArgumentError(f"bias has shape {views['bias'].shape}, but weight has {filters} output channels")
    return filters


def _broadcast(name: str, view: View, shape: tuple[int, ...]) -> View:
    sizes, strides = (1,) * (len(shape) - len(view.shape)) + view.shape, (0,) * len(shape) + view.strides
    if len(sizes) > len(shape) or any(size not in (1, wanted) for size, wanted in zip(sizes, shape, strict=True)):
        raise ArgumentError(f"{name} has shape {view.shape}, which does not broadcast to {shape}")
    return dataclasses.replace(view, shape=shape, strides=telling_strides(sizes, strides[-len(shape) :]))


def _channel_operand(name: str, view: View, shape: tuple[int, ...], rank: int) -> Operand:
    """`shape` is [K] or [N, C]. The array has those axes, unless it is one that a graph broadcasts with an image."""
    if name in ("scale", "shift") and view.shape not in (shape[1:], (1, shape[1]), shape):
        raise ArgumentError(f"{argument_of(name)} has shape {view.shape}, but input needs {shape[1:]} or {shape}")
    if not name.startswith(("before", "after")):
        return operand_of(_broadcast(name, view, shape))
    samples_and_channels = shape if len(shape) == 2 else (1, *shape)
    image = _broadcast(name, view, samples_and_channels + (1,) * rank)
    return operand_of(dataclasses.replace(view, shape=shape, strides=image.strides[2 - len(shape) : 2]))


def _precision(value: object, input: View, weight: View) -> Precision:
    precision = one_of("precision", value, PRECISIONS)
    nothing_to_round = input.dtype != "float32" or (precision == "half" and weight.dtype == "float32")
    return "fp32" if nothing_to_round else cast(Precision, "tf32" if precision == "fp8" else precision)


def _filter_gradient(library: Library, views: Mapping[str, View], options: Options) -> FilterGradient:
    """The arrays must be those of a valid convolution, with the gradients for its output and its filter."""
    roles = {"input": views["input"], "weight": views["output"], "residual": views["weight"]}
    forward = describe(library, roles, options._replace(operation="convolution"))[0]
    assert forward.residual is not None
    if views["output"].dtype != views["input"].dtype or not forward.batch or options.padding_mode != "zeros":
        raise ArgumentError("a filter's gradient needs the input's dtype, at least one sample, and zero padding")
    return FilterGradient.of(dataclasses.replace(forward, output=forward.residual))


def describe(library: Library, views: Mapping[str, View], options: Options) -> tuple[Problem, View]:
    """Returns the problem, and the result as the caller sees it. `views` has the arrays that were given, by name."""
    if options.operation == "filter_gradient":
        return _filter_gradient(library, views, options), views["output"]
    options = with_layouts(options)
    in_image, in_filter = image_axes(options), filter_axes(options)
    groups = integer("groups", options.groups, 1)
    if options.batch_invariant not in (True, False):
        raise ArgumentError(f"batch_invariant={options.batch_invariant!r} must be True or False")
    _check_dtypes_and_devices(views)
    _check_shapes(views, options)
    input, weight = _reorder(views["input"], in_image), _reorder(views["weight"], in_filter)
    filters = _checked_filters(input, weight, views, groups, options)
    axes = spatial_axes(options, input.shape[2:], weight.shape[2:])

    shape = (input.shape[0], filters // options.shuffle**options.rank, *(a.out_size * options.shuffle for a in axes))
    if math.prod(shape) * ITEM_BYTES[input.dtype] > MAX_RESULT_BYTES and "output" not in views:
        raise ArgumentError(
            f"input of shape {views['input'].shape} with padding={options.padding!r}, stride={options.stride!r} and "
            f"dilation={options.dilation!r} gives a result of shape {shape}, of over {MAX_RESULT_BYTES} bytes"
        )
    layout_order = tuple(in_image.index(i) for i in range(len(shape)))
    strides = dense_strides(shape, library.output_order(input, weight, layout_order))
    shown = layout_order[len(shape) - len(views["input"].shape) :]
    result = View(
        input.dtype, tuple(shape[i] for i in shown), tuple(strides[i] for i in shown), input.device, MAX_ALIGNMENT
    )
    if "residual" in views and isinstance(options.activation, Pointwise):
        views = {**views, "residual": _broadcast("residual", views["residual"], result.shape)}
    for name in "residual", "output":
        if name in views and views[name].shape != result.shape:
            raise ArgumentError(
                f"{argument_of(name)} has shape {views[name].shape}, but the result has shape {result.shape}"
            )
    result = views.get("output", result)
    output = operand_of(_reorder(result, in_image))
    if not result.writable:
        raise ArgumentError(f"out is a read-only {library.name} array")
    if "output" in views and output.size and overlaps_itself(output):
        raise ArgumentError(f"out overlaps itself: it has shape {result.shape} and strides {result.strides}")

    prologue, epilogue = fusion.prologue(views, options.input_activation), fusion.epilogue(views, options.activation)
    operands = {
        name: _channel_operand(name, views[name], input.shape[:2], options.rank)
        for name in (prologue.channel_operands if prologue else ())
    }
    for name in epilogue.channel_operands if epilogue else ():
        channels = shape[1] if math.prod(views[name].shape) == shape[1] else filters
        operands[name] = _channel_operand(name, views[name], (channels,), options.rank)
    if "residual" in views:
        operands["residual"] = operand_of(_reorder(views["residual"], in_image))
    problem = (Transposed if options.operation == "transposed" else Problem)(
        axes=axes,
        input=operand_of(input),
        weight=operand_of(weight),
        output=output,
        groups=groups,
        precision=_precision(options.precision, input, weight),
        prologue=prologue,
        epilogue=epilogue,
        operands=Operands(operands),
        batch_invariant=bool(options.batch_invariant),
        wants_moments=options.wants_moments,
        allows_fp8=options.precision == "fp8" and options.operation == "convolution",
    )
    return shuffled(problem, options.shuffle) if options.shuffle > 1 else problem, result
