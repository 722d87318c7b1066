"""The CUDA back end. Planning is pure; only `runtime/` needs NVIDIA's packages."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from haloconv._backends import Addresses, Folding, Program, Search
from haloconv._backends.cuda import direct, fma, gradient, halo, plain, warp
from haloconv._backends.cuda.common import geometry
from haloconv._backends.cuda.common.alignment import Alignment, alignment_of
from haloconv._backends.cuda.common.launch import Launch
from haloconv._backends.cuda.common.operands import why_no_fp8, why_no_tensor_cores
from haloconv._backends.cuda.common.program import CudaProgram
from haloconv._backends.cuda.common.spec import CudaChoice, CudaSpec
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.direct import window
from haloconv._backends.cuda.pack import regroup
from haloconv._backends.cuda.runtime import compiler
from haloconv._core.errors import BackendError
from haloconv._core.layers import layer_of
from haloconv._core.problem import FilterGradient, Problem

_HALO = ("wgmma", "mma")
_LISTED = {"warp": warp, "direct": direct, "fma": fma, "plain": plain}  # these have few enough specs to cost them all
KERNELS = (*_HALO, *_LISTED)
MOST_SPECS = 6
FOLDING = Folding.RAGGED


def restated(problem: Problem, target: Target) -> Problem:
    if isinstance(problem, FilterGradient):
        return FilterGradient.of(geometry.simplified(problem.forward))
    if problem.allows_fp8 and why_no_fp8(problem, target):
        problem = replace(problem, allows_fp8=False)
    return geometry.simplified(problem)


def why_not(kernel: str, problem: Problem, target: Target) -> str | None:
    if isinstance(problem, FilterGradient):
        return gradient.why_not(kernel, problem.forward, target)
    if problem.is_ragged and kernel not in _HALO:
        return "its phases must have equally many taps"
    if kernel in ("fma", "plain"):
        return None
    if not problem.multiplies:
        return "it needs a filter"
    if kernel in _HALO:
        return halo.why_not(kernel, problem, target)
    return window.why_not(problem) if kernel == "direct" else why_no_tensor_cores(problem, target)


@functools.lru_cache(maxsize=64)
def _specs(kernel: str, layer: Problem, target: Target, alignment: Alignment) -> list[CudaSpec[Any]]:
    return list(_LISTED[kernel].specs(layer, target, alignment))


def candidates(kernel: str, problem: Problem, target: Target, search: Search) -> Iterable[CudaChoice[Any]]:
    if isinstance(problem, FilterGradient):
        return gradient.candidates(kernel, problem.forward, target, search)
    if kernel in _HALO:
        return halo.candidates(kernel, problem, target, search)
    return filter(
        None, (spec.bind(problem) for spec in _specs(kernel, layer_of(problem), target, alignment_of(problem)))
    )


def regrouping(problem: Problem, tap_places: tuple[int, ...], target: Target) -> regroup.Regroup | None:
    return regroup.candidate(problem, tap_places, target)


def _driver() -> Any:
    from haloconv._backends.cuda.runtime import driver

    return driver


def device_count() -> int:
    try:
        return int(_driver().device_count())
    except BackendError:
        return 0


def why_no_device() -> str:
    """What to install, where `device_count` is 0."""
    try:
        _driver().device_count()
    except BackendError as error:
        return str(error)
    return "the CUDA driver shows no GPU"


def versions() -> dict[str, str]:
    """Each part's version, or what to install."""
    found: dict[str, str] = {}
    try:
        found |= _driver().toolchain()
    except BackendError as error:
        found["CUDA driver"] = str(error)
    try:
        found["NVRTC"] = compiler.version()
    except BackendError as error:
        found["NVRTC"] = str(error)
    return found


def target(ordinal: int) -> Target:
    gpu: Target = _driver().target(ordinal)
    return gpu


def build(choice: CudaChoice[Any], ordinal: int) -> Program:
    return CudaProgram(choice, functools.partial(kernel, ordinal=ordinal))


def start_compiling(launches: Iterable[Launch], ordinal: int) -> list[Launch]:
    """Those of their kernels that are missing, side by side on all cores, while `launches` plans the next."""
    from haloconv._backends.cuda.runtime import modules

    started = []
    for launch in launches:
        modules.start_compiling(launch, ordinal)
        started.append(launch)
    return started


def load(launches: Iterable[Launch], ordinal: int) -> None:
    """The same, and it waits until they are loaded."""
    from haloconv._backends.cuda.runtime import modules

    for launch in start_compiling(launches, ordinal):
        modules.function(launch.name, launch.stub, ordinal)


def kernel(launch: Launch, ordinal: int) -> Callable[[Addresses, int], None]:
    """One launch, to call with its addresses and a stream."""
    from haloconv._backends.cuda.runtime.program import Kernel

    return Kernel(launch, ordinal)


def measure(runs: Sequence[Callable[[int], None]], expected_seconds: float, ordinal: int, after: int) -> list[float]:
    from haloconv._backends.cuda.runtime import timer

    return timer.measure(runs, expected_seconds, ordinal, after)


def allocate(nbytes: int, ordinal: int) -> tuple[object, int]:
    allocation = _driver().Allocation(nbytes, ordinal)
    return allocation, allocation.address


def copy(to: int, source: int, nbytes: int, ordinal: int, stream: int) -> None:
    driver = _driver()
    with driver.current(ordinal):
        driver.checked(driver.cu.cuMemcpyDtoDAsync(to, source, nbytes, stream or driver.LEGACY_STREAM))


def synchronize(ordinal: int) -> None:
    driver = _driver()
    with driver.current(ordinal):
        driver.checked(driver.cu.cuStreamSynchronize(driver.LEGACY_STREAM))
