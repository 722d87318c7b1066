"""A filter's gradient: on the halo kernel's stages, on planes, by a sliding window, or in a general family's kernel.

In this folder a `problem` or a `layer` is the convolution, with the gradients for its filter and its output.
"""

from collections.abc import Iterable
from typing import Any

from haloconv._backends import Search
from haloconv._backends.cuda.common.operands import why_no_tensor_cores
from haloconv._backends.cuda.common.spec import CudaChoice
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.direct import window
from haloconv._backends.cuda.gradient import planar, product, sliding, staged
from haloconv._core.problem import Problem


def why_not(kernel: str, problem: Problem, target: Target) -> str | None:
    if kernel in product.FAMILIES:
        return why_no_tensor_cores(problem, target) if kernel == "warp" else None
    if kernel == "wgmma" and target.rates.wgmma_rate and planar.applies(problem):
        return None
    return window.why_not(problem) if kernel == "direct" else staged.why_not(kernel, problem, target)


def candidates(kernel: str, problem: Problem, target: Target, search: Search) -> Iterable[CudaChoice[Any]]:
    if kernel == "direct":
        return sliding.candidates(problem, target)
    if kernel == "wgmma" and planar.applies(problem):
        return planar.candidates(problem, target)
    return (product if kernel in product.FAMILIES else staged).candidates(kernel, problem, target, search)  # type: ignore[no-any-return]
