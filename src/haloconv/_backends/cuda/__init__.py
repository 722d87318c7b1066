"""The CUDA back end. Planning is pure; only `driver.py`, `compiler.py` and `program.py` need NVIDIA's packages."""

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

from haloconv._backends import Program
from haloconv._backends.cuda import compiler, direct, fma, geometry, halo, plain, warp
from haloconv._backends.cuda.choice import CudaChoice
from haloconv._backends.cuda.launch import Launch
from haloconv._backends.cuda.target import Target
from haloconv._errors import BackendError
from haloconv._problem import Problem

_FAMILIES: dict[str, ModuleType] = {
    "wgmma": halo,
    "mma": halo,
    "warp": warp,
    "direct": direct,
    "fma": fma,
    "plain": plain,
}
KERNELS = tuple(_FAMILIES)


def why_not(kernel: str, problem: Problem, target: Target) -> str | None:
    reason: str | None = _FAMILIES[kernel].why_not(kernel, geometry.simplified(problem), target)
    return reason


def candidates(kernel: str, problem: Problem, target: Target) -> Iterable[CudaChoice[Any]]:
    return list(_FAMILIES[kernel].candidates(kernel, geometry.simplified(problem), target))


def _driver() -> Any:
    from haloconv._backends.cuda import driver

    return driver


def device_count() -> int:
    try:
        return int(_driver().device_count())
    except BackendError:
        return 0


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
    card: Target = _driver().target(ordinal)
    return card


def build(choice: CudaChoice[Any], ordinal: int) -> Program:
    from haloconv._backends.cuda.program import CudaProgram

    return CudaProgram(choice, ordinal)


def kernel(launch: Launch, ordinal: int) -> Callable[[tuple[int, ...], int], None]:
    """A launch that is no convolution, to call with its addresses and a stream."""
    from haloconv._backends.cuda.program import Kernel

    return Kernel(launch, ordinal)


def measure(runs: Sequence[Callable[[int], None]], expected_seconds: float, ordinal: int, after: int) -> list[float]:
    from haloconv._backends.cuda import timer

    return timer.measure(runs, expected_seconds, ordinal, after)


def allocate(nbytes: int, ordinal: int) -> tuple[object, int]:
    allocation = _driver().Allocation(nbytes, ordinal)
    return allocation, allocation.address


def copy(to: int, source: int, nbytes: int, ordinal: int, stream: int) -> None:
    driver = _driver()
    with driver.current(ordinal):
        driver.checked(driver.cu.cuMemcpyDtoDAsync(to, source, nbytes, stream))


def synchronize(ordinal: int) -> None:
    driver = _driver()
    with driver.current(ordinal):
        driver.checked(driver.cu.cuStreamSynchronize(0))
