"""Other libraries' ways to the same result. Each gets its filter ready-made, in the dtype and order that suit it."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from haloconv._bench.cases import Case, Mode
from haloconv._bench.machine import Machine
from haloconv._bench.workload import Workload
from haloconv._problem import ITEM_BYTES

Convolve = Callable[[Any], Any]  # from the input to the result, both with N C H W shapes

# The eager call and the captured graph each hold the patches, and in mixed mode there are two variants.
_PATCH_COPIES = 4


def families(machine: Machine) -> tuple[str, ...]:
    if machine.is_cuda:
        return "cudnn", "cublas", "im2col"
    if machine.adapter is not None:  # the CPU is no peer of a GPU
        return ()
    return ("onednn", "im2col") if machine.torch else ("im2col",)


@contextmanager
def overridden(owner: Any, attribute: str, value: Any) -> Iterator[None]:
    previous = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, previous)


@contextmanager
def settings(mode: Mode, machine: Machine) -> Iterator[None]:
    """Lets cuDNN search for its fastest algorithm, and lets it and cuBLAS round as far as the mode lets us."""
    if not machine.torch:
        yield
        return
    backends, precision = machine.torch.backends, "ieee" if mode.is_float32 else "tf32"
    with (
        overridden(backends.cudnn, "benchmark", True),
        overridden(backends.cudnn.conv, "fp32_precision", precision),
        overridden(backends.cuda.matmul, "fp32_precision", precision),
    ):
        yield


def peers(workload: Workload, chosen: Collection[str]) -> tuple[dict[str, Callable[[], Any]], list[str]]:
    """The chosen families' calls by name, to be made under `settings`; and notes on those that had to be left out."""
    case, mode, machine = workload.case, workload.mode, workload.machine
    is_product = all(axis.is_identity for axis in case.axes) and case.groups == 1
    makers: dict[str, Callable[[Workload, Any], Convolve]] = {}
    notes = []
    if "cudnn" in chosen:
        makers["cuDNN"] = _library_convolution
    if "onednn" in chosen:
        makers["oneDNN"] = _library_convolution
    if "cublas" in chosen and is_product:
        makers["cuBLAS"] = _product
    elif "im2col" in chosen and not machine.torch:
        makers["NumPy im2col"] = _numpy_im2col
    elif "im2col" in chosen and is_product:  # the image is its own patch matrix
        makers["GEMM"] = _product
    elif "im2col" in chosen and not case.is_channels_last(mode):
        makers["im2col"] = _im2col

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


def _ready_filter(workload: Workload, dtype: str) -> Any:
    torch, weight = workload.machine.torch, workload.weight
    if not torch:
        return weight.astype(np.float32, order="C")  # NumPy has no fast 16-bit product
    order = torch.channels_last if workload.case.is_channels_last(workload.mode) else torch.contiguous_format
    ready = torch.empty(weight.shape, dtype=getattr(torch, dtype), device=weight.device, memory_format=order)
    return ready.copy_(weight)


def _cast(convolve: Convolve, input: Any, dtype: Any) -> Any:
    return convolve(input.to(dtype)).float()


def _library_convolution(workload: Workload, weight: Any) -> Convolve:
    conv2d, (stride, padding, dilation, groups) = workload.machine.torch.nn.functional.conv2d, workload.case.geometry
    return lambda input: conv2d(input, weight, None, stride, padding, dilation, groups)


def _product(workload: Workload, weight: Any) -> Convolve:
    """A 1x1 layer as one matrix product. `view` raises where `reshape` would copy, so nothing here copies."""
    case, torch = workload.case, workload.machine.torch
    n, c, h, w, k = case.n, case.c, case.h, case.w, case.k
    matrix = weight.view(k, c)
    if case.is_channels_last(workload.mode) or h * w == 1:
        linear = torch.nn.functional.linear
        return lambda input: linear(input.permute(0, 2, 3, 1).view(-1, c), matrix).view(n, h, w, k).permute(0, 3, 1, 2)
    shared = matrix.expand(n, k, c)  # a batch stride of 0; matmul's broadcasting would transpose the image instead
    return lambda input: torch.bmm(shared, input.view(n, c, h * w)).view(n, k, h, w)


def _im2col(workload: Workload, weight: Any) -> Convolve:
    case, torch = workload.case, workload.machine.torch
    products, shape = case.n * case.groups, (case.n, case.k, case.p, case.q)
    matrices = weight.view(case.groups, -1, case.terms).expand(case.n, -1, -1, -1).reshape(products, -1, case.terms)

    def convolve(input: Any) -> Any:
        patches = torch.nn.functional.unfold(input, (case.r, case.s), case.dilation, case.padding, case.stride)
        return torch.bmm(matrices, patches.view(products, case.terms, -1)).view(shape)

    return convolve


def _numpy_im2col(workload: Workload, weight: np.ndarray) -> Convolve:
    case = workload.case
    matrices = weight.reshape(case.groups, -1, case.terms)

    def convolve(input: np.ndarray) -> np.ndarray:
        result = matrices @ _numpy_patches(input.astype(np.float32, copy=False), case)
        return result.reshape(case.n, case.k, case.p, case.q).astype(input.dtype, copy=False)  # type: ignore[no-any-return]

    return convolve


def _numpy_patches(input: np.ndarray, case: Case) -> np.ndarray:
    if any(case.padding):
        input = np.pad(input, [(0, 0), (0, 0), *((pad, pad) for pad in case.padding)])
    windows = np.lib.stride_tricks.sliding_window_view(input, tuple(axis.window for axis in case.axes), (2, 3))
    taps: np.ndarray = windows[:, :, :: case.stride[0], :: case.stride[1], :: case.dilation[0], :: case.dilation[1]]
    return taps.transpose(0, 1, 4, 5, 2, 3).reshape(case.n, case.groups, case.terms, case.p * case.q)
