"""Other libraries' ways to the same result. Each gets its filter ready-made, in the dtype and order that suit it."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from haloconv._bench import engines
from haloconv._bench.cases import PER_AXIS, Case, Mode, Storage
from haloconv._bench.machine import Machine
from haloconv._bench.workload import Workload, empty
from haloconv._core.problem import ITEM_BYTES, DType

Convolve = Callable[[Any], Any]  # from the input to the result, both with channels-first shapes

# The eager call and the captured graph each hold the patches, and in mixed mode there are two variants.
_PATCH_COPIES = 4
_LONGEST_SEARCHED_FILTER = 512  # taps along one axis


def families(machine: Machine) -> tuple[str, ...]:
    if machine.is_cuda:
        return "cudnn", "cublas", "im2col"
    if machine.adapter is not None:  # the CPU is no peer of a GPU
        return ()
    return (*["onednn"] * bool(machine.torch), "im2col", *engines.installed())


@contextmanager
def overridden(owner: Any, attribute: str, value: Any) -> Iterator[None]:
    previous = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, previous)


def is_searched(case: Case) -> bool:
    return max(case.taps) <= _LONGEST_SEARCHED_FILTER


@contextmanager
def settings(mode: Mode, machine: Machine, search: bool = True) -> Iterator[None]:
    """Lets cuDNN search for its fastest algorithm, and lets it and cuBLAS round as far as the mode lets us."""
    if not machine.torch:
        yield
        return
    backends, precision = machine.torch.backends, "ieee" if mode.is_float32 else "tf32"
    with (
        overridden(backends.cudnn, "benchmark", search),
        overridden(backends.cudnn.conv, "fp32_precision", precision),
        overridden(backends.cuda.matmul, "fp32_precision", precision),
    ):
        yield


def peers(workload: Workload, chosen: Collection[str]) -> tuple[dict[str, Callable[[], Any]], list[str]]:
    """The chosen families' calls by name, to be made under `settings`; and notes on those that had to be left out."""
    case, mode, machine = workload.case, workload.mode, workload.machine
    is_forward = case.op == "conv"
    is_product = is_forward and all(axis.is_identity for axis in case.axes) and case.groups == 1
    makers: dict[str, Callable[[Workload, Any], Convolve]] = {}
    notes = []
    if "cudnn" in chosen:
        makers["cuDNN"] = _library_operation
        if not is_searched(case):
            notes.append("cuDNN ran without its search, which takes minutes on so long a filter")
    if "onednn" in chosen:
        makers["oneDNN"] = _library_operation
    if "cublas" in chosen and is_product:
        makers["cuBLAS"] = _product
    elif "im2col" in chosen and is_forward and not machine.torch:
        makers["NumPy im2col"] = _numpy_im2col
    elif "im2col" in chosen and is_product:  # the image is its own patch matrix
        makers["GEMM"] = _product
    elif "im2col" in chosen and is_forward and case.rank == 2 and not case.is_channels_last(mode):
        makers["im2col"] = _im2col
    for family, engine in engines.installed().items():
        if family in chosen and engine.suits(case, mode):
            makers[engine.name] = functools.partial(_on_engine, engine)
    if not makers and (asked := [family for family in families(machine) if family in chosen]):
        notes.append(f"no peer ran: this is no job for {' or '.join(asked)}")

    patch_bytes = case.patch_elements * ITEM_BYTES[mode.dtype if machine.torch else "float32"]
    for name in "im2col", "NumPy im2col":
        if name in makers and _PATCH_COPIES * patch_bytes > machine.available_bytes():
            del makers[name]
            notes.append(f"{name} was left out: its {patch_bytes / 2**30:.1f} GiB of patches would not fit in memory")

    calls: dict[str, Callable[[], Any]] = {}
    for name, make in makers.items():
        convolve = make(workload, _ready_filter(workload, mode.dtype))
        if mode.precision == "half" and machine.is_cuda:
            narrow = _ready_filter(workload, mode.weight_dtype)
            calls[f"{name} TF32"] = functools.partial(convolve, workload.input)
            calls[f"{name} cast"] = functools.partial(_cast, make(workload, narrow), workload.input, narrow.dtype)
        else:
            calls[name] = functools.partial(convolve, workload.input)
    return calls, notes


def _ready_filter(workload: Workload, dtype: DType) -> Any:
    if not workload.machine.torch:
        return workload.weight.astype(np.float32, order="C")  # NumPy has no fast 16-bit product
    if workload.case.op == "filter_gradient":  # the output's gradient stands in the filter's place, ready as it is
        return workload.weight
    return _empty(workload, workload.weight.shape, dtype).copy_(workload.weight)


def _empty(workload: Workload, shape: tuple[int, ...], dtype: DType) -> Any:
    return empty(Storage(dtype, tuple(shape), workload.case.order(workload.mode)), workload.machine)


def _on_engine(engine: engines.Engine, workload: Workload, weight: Any) -> Convolve:
    convolve, torch = engine.make(workload.case, np.asarray(weight)), workload.machine.torch
    return (lambda input: torch.from_numpy(convolve(input.numpy()))) if torch else convolve


def _cast(convolve: Convolve, input: Any, dtype: Any) -> Any:
    return convolve(input.to(dtype)).float()


def _library_operation(workload: Workload, weight: Any) -> Convolve:
    """What PyTorch runs for the layer, or autograd for one of its gradients."""
    case, torch = workload.case, workload.machine.torch
    stride, padding, dilation, groups = case.geometry
    if case.rank == 1 and case.is_channels_last(workload.mode):
        return _as_one_row(workload, weight)
    if case.op == "conv":
        forward = getattr(torch.nn.functional, f"conv{case.rank}d")
        return lambda input: forward(input, weight, None, stride, padding, dilation, groups)
    if case.op == "transposed":
        transposed = getattr(torch.nn.functional, f"conv_transpose{case.rank}d")
        return lambda input: transposed(input, weight, None, stride, padding, case.output_padding, groups, dilation)

    # The array whose gradient is wanted is not read. But it is real and dense, as PyTorch would copy any other.
    dtype = workload.mode.dtype if weight.dtype == workload.input.dtype else workload.mode.weight_dtype
    unread, backward = _empty(workload, case.shapes[2], dtype), torch.ops.aten.convolution_backward.default
    layer = (None, stride, padding, dilation, False, case.output_padding, groups)
    if case.op == "input_gradient":
        return lambda gradient: backward(gradient, unread, weight, *layer, (True, False, False))[0]
    return lambda input: backward(weight, input, unread, *layer, (False, True, False))[1]


def _as_one_row(workload: Workload, weight: Any) -> Convolve:
    """PyTorch copies a 1D input into channels-first order, but takes an image of one row as it is."""
    case = workload.case
    settings: dict[str, Any] = {field: (usual, *getattr(case, field)) for field, usual in PER_AXIS.items()}
    convolve = _library_operation(replace(workload, case=replace(case, h=1, r=1, **settings)), weight.unsqueeze(2))
    return lambda input: convolve(input.unsqueeze(2)).squeeze(2)


def _product(workload: Workload, weight: Any) -> Convolve:
    """A 1x1 layer as one matrix product. `view` raises where `reshape` would copy, so nothing here copies."""
    case, torch = workload.case, workload.machine.torch
    n, c, k, sizes = case.n, case.c, case.k, case.sizes
    matrix = weight.view(k, c)
    if case.is_channels_last(workload.mode) or math.prod(sizes) == 1:
        linear = torch.nn.functional.linear
        return lambda input: linear(input.movedim(1, -1).view(-1, c), matrix).view(n, *sizes, k).movedim(-1, 1)
    shared = matrix.expand(n, k, c)  # a batch stride of 0; matmul's broadcasting would transpose the image instead
    return lambda input: torch.bmm(shared, input.view(n, c, -1)).view(n, k, *sizes)


def _im2col(workload: Workload, weight: Any) -> Convolve:
    case, torch = workload.case, workload.machine.torch
    products, terms, taps, shape = case.n * case.groups, case.terms, case.taps, case.shapes[2]
    matrices = weight.view(case.groups, -1, terms).expand(case.n, -1, -1, -1).reshape(products, -1, terms)

    def convolve(input: Any) -> Any:
        patches = torch.nn.functional.unfold(input, taps, case.dilation, case.padding, case.stride)
        return torch.bmm(matrices, patches.view(products, terms, -1)).view(shape)

    return convolve


def _numpy_im2col(workload: Workload, weight: np.ndarray) -> Convolve:
    case = workload.case
    matrices, shape = weight.reshape(case.groups, -1, case.terms), case.shapes[2]

    def convolve(input: np.ndarray) -> np.ndarray:
        result = matrices @ _numpy_patches(input.astype(np.float32, copy=False), case)
        return result.reshape(shape).astype(input.dtype, copy=False)  # type: ignore[no-any-return]

    return convolve


def _numpy_patches(input: np.ndarray, case: Case) -> np.ndarray:
    if any(case.padding):
        input = np.pad(input, [(0, 0), (0, 0), *((pad, pad) for pad in case.padding)])
    spatial = tuple(range(2, input.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(input, tuple(axis.window for axis in case.axes), spatial)
    steps: Any = (..., *(slice(None, None, step) for step in case.stride + case.dilation))
    taps: np.ndarray = windows[steps].transpose(0, 1, *range(input.ndim, windows.ndim), *spatial)
    return taps.reshape(case.n, case.groups, -1, math.prod(taps.shape[input.ndim :]))
