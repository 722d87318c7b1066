"""The halo kernel's tensor maps: how the TMA sees the filter, the input, the output and the residual."""

from dataclasses import replace

from haloconv._backends.cuda.common import geometry
from haloconv._backends.cuda.common.launch import TensorMap
from haloconv._backends.cuda.halo.access import REWRITING, TMA, TRANSPOSING, Access
from haloconv._backends.cuda.halo.layout import Layout
from haloconv._backends.cuda.halo.tiling import launched
from haloconv._core.problem import Operand, Problem


def filter_strides(access: Access) -> tuple[int, int, int]:
    """In bytes, between filters, taps and planes."""
    if packing := access.packing:
        return packing.taps * packing.tap_bytes, packing.tap_bytes, packing.plane_bytes
    if access.filter_major or access.use.picks:  # only its map knows them
        return 0, 0, 0
    rows = access.filter_matrix
    assert rows is not None  # else it would be packed
    return rows.strides[0] * rows.item_bytes, rows.strides[2] * rows.item_bytes, 0


def output_row_pixels(problem: Problem) -> int:
    """Of a subpixel output that the TMA stores."""
    *_, row, pixel = problem.output.strides
    return row // pixel if geometry.is_subpixel(problem) and pixel else 0


def _image_map(
    pointer: str,
    image: Operand,
    groups: int,
    dtype: str,
    box: tuple[int, int, int],
    line_bytes: int,
    steps: tuple[int, int] = (1, 1),
) -> TensorMap:
    """Axes are (channel, y, x, sample, group), or with x and channel swapped for NCHW. `box` is (channel, y, x).

    With depth, the last two are (plane, sample).
    """
    channels = image.shape[1] // groups
    order = (1, 2, 3) if geometry.is_channels_last(image) else (3, 2, 1)
    sizes = (image.shape[0], channels, *image.shape[2:], groups)
    strides = (*image.strides, channels * image.strides[1])
    if len(image.shape) == 5:
        sizes, strides = (tuple(values[i] for i in (2, 1, 3, 4, 0)) for values in (image.shape, image.strides))
    axes = (*order, 0, 4)
    return TensorMap(
        pointer,
        dtype,
        tuple(sizes[i] for i in axes),
        tuple(strides[i] * image.item_bytes if sizes[i] > 1 else 16 for i in axes[1:]),
        tuple((1, *box, 1)[i] for i in axes),
        line_bytes,
        tuple((1, 1, *steps, 1)[i] for i in axes),
    )


def _filter_major_map(layout: Layout, filter: Operand) -> TensorMap:
    """Axes are (a line of filters, channel, slab of filters, tap, row of taps), all in the order of their addresses."""
    (filters, channels, rows, taps), (_, channel, row, tap) = filter.shape, filter.strides
    line = layout.access.filter_line(layout.config.shape)
    strides = (2 * channel, 2 * line, 2 * abs(tap) or 16, 2 * abs(row) or 16)
    box = (line, layout.chunk_channels, layout.filter_rows // line, 1, 1)
    sizes = (line, channels, filters // line, taps, rows)
    return TensorMap("weight", filter.dtype, sizes, strides, box, 2 * line, offset=filter.extent[0])


def _picked_map(layout: Layout) -> TensorMap:
    """Axes are (term, filter, group)."""
    access, layer = layout.access, layout.access.layer
    row_bytes = layer.weight.strides[0] * layer.weight.item_bytes or 16
    sizes = layer.terms, layer.out_channels, layer.groups, 1, 1
    strides = row_bytes, layer.out_channels * row_bytes, 16, 16
    box = layout.picked_row_bytes // access.operand_bytes, layout.filter_rows, 1, 1, 1
    return TensorMap("weight", access.operand, sizes, strides, box, 0)


def _filter_map(layout: Layout) -> TensorMap:
    access, config, problem = layout.access, layout.config, layout.access.layer
    if config.picks:
        return _picked_map(layout)
    if access.filter_major:
        return _filter_major_map(layout, access.filter_major)
    filter_bytes, tap_bytes, plane_bytes = filter_strides(access)
    channels = (tap_bytes << access.is_fp8) // access.operand_bytes if access.packing else problem.in_channels
    sizes = (channels, problem.out_channels, problem.taps, problem.groups, access.planes)
    strides = (filter_bytes, tap_bytes, problem.out_channels * filter_bytes, plane_bytes)
    return TensorMap(
        "weight",
        "float32" if access.packing and access.operand == "tf32" else access.operand,
        sizes,
        tuple(stride if size > 1 else 16 for stride, size in zip(strides, sizes[1:], strict=True)),
        (layout.chunk_channels, layout.filter_rows, config.stage_taps, 1, access.planes),
        layout.depth_bytes,
    )


def input_map(layout: Layout, given: Problem, pointer: str = "input", spare_columns: int = 0) -> TensorMap | None:
    access, config, problem = layout.access, layout.config, launched(given)
    (y, x), (rows, columns), groups = problem.axes[-2:], layout.tiling.halo, access.given.groups
    rounds = access.operand == "tf32" and not problem.prologue
    dtype = "tf32" if rounds else problem.input.dtype
    if config.loader == TRANSPOSING:
        box = (layout.raw_units * access.unit_channels, *layout.tiling.raw_box)
        return _image_map(pointer, problem.input, groups, dtype, box, 0)
    if config.loader not in (TMA, REWRITING):
        return None
    columns = access.slab_pixels(config.shape) if access.pixel_major else (columns - spare_columns) * x.stride
    box = (layout.chunk_channels, rows * y.stride, columns)
    line_bytes = access.operand_bytes * columns if access.pixel_major else config.row_bytes
    return _image_map(pointer, problem.input, groups, dtype, box, line_bytes, (y.stride, x.stride))


def _staged_map(pointer: str, layout: Layout, given: Problem, spare_columns: int) -> TensorMap:
    image = launched(given).arrays[pointer]
    access, rows, line = layout.access, layout.config.shape.rows, layout.line_bytes // image.item_bytes
    box = (line, rows, layout.config.pass_pixels // rows - spare_columns)
    box = box if geometry.is_channels_last(image) else (layout.pass_channels, rows, line)
    swizzle_bytes = layout.line_bytes if layout.line_bytes in (32, 64, 128) else 0
    view = _image_map(pointer, image, access.given.groups, image.dtype, box, swizzle_bytes)
    if not access.subpixel:
        return view
    pixel_bytes = given.output.strides[3] * image.item_bytes
    return replace(
        view, sizes=(*view.sizes[:4], output_row_pixels(given) + 2), strides=(*view.strides[:3], pixel_bytes)
    )


def tensor_maps(layout: Layout, problem: Problem, spare_columns: int) -> tuple[TensorMap | None, ...]:
    """In the order of the kernel's parameter."""
    access, shape = layout.access, layout.config.shape
    if not access.has_tma:
        return ()
    output = _staged_map("output", layout, problem, spare_columns) if access.tma_store(shape) else None
    residual = _staged_map("residual", layout, problem, spare_columns) if access.tma_residual(shape) else None
    return _filter_map(layout), input_map(layout, problem, "input", spare_columns), output, residual
