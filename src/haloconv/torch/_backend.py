"""The torch.compile back end: it rewrites Dynamo's graph around the convolutions, and hands it to Inductor.

Without Inductor the graph runs as it is. It holds the model's own calls, so what is not fused runs exactly as in eager
mode, under the caller's autocast and autograd.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from haloconv._core.errors import ArgumentError
from haloconv.torch import _inductor, _operators
from haloconv.torch._precompile import precompile
from haloconv.torch._rewriter import Rewriter

_INDUCTOR, _PRECISION = "haloconv.inductor", "haloconv.precision"


def register() -> None:
    """For a source tree. An installed package has an entry point, and PyTorch refuses a second registration."""
    if "haloconv" not in torch.compiler.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(compile_graph, name="haloconv")


def _wants_fp8(options: Mapping[str, Any]) -> bool:
    if (precision := options.get(_PRECISION)) not in (None, "fp8"):
        raise ArgumentError(f"options has {_PRECISION!r}: {precision!r}, which must be 'fp8' or None")
    return precision is not None


def _inductor_for(module: GraphModule, mode: str | None, options: Mapping[str, Any]) -> _inductor.Compiler | None:
    theirs = {name: value for name, value in options.items() if name != _PRECISION}
    if not isinstance(wanted := theirs.pop(_INDUCTOR, True), bool):
        raise ArgumentError(f"options has {_INDUCTOR!r}: {wanted!r}, which must be True or False")
    if wanted:
        compiler = _inductor.compiler(mode, theirs)
        return compiler if _inductor.can_run(module) else None
    if theirs:  # torch.compile itself refuses a mode beside options
        raise ArgumentError(f"options has {min(theirs)!r}, but with {_INDUCTOR!r}: False Inductor has none")
    return None


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    inductor = _inductor_for(module, mode, options or {})
    original = GraphModule(module, copy.deepcopy(module.graph))  # Inductor needs Dynamo's own, so that is rewritten
    rewriter = Rewriter(module, for_inductor=inductor is not None, in_fp8=_wants_fp8(options or {}))
    if inductor is None:
        precompile(rewriter.expected().values())
    rewriter.rewrite()
    compiled = inductor(module, example_inputs) if inductor else module.forward
    # Dynamo does not compile again for a caller that has begun forward-mode differentiation.
    return lambda *inputs: (original.forward if _operators.is_transformed() else compiled)(*inputs)


compile_graph.reset = _inductor.reset  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it
