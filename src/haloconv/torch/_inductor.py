"""Inductor as the compiler of a rewritten graph: its settings, its cache, and whether it can run at all."""

import functools
import sys
import sysconfig
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from haloconv._core import disk_cache
from haloconv._core.errors import ArgumentError, one_of
from haloconv.torch import _attention, _batch_norms, _operators
from haloconv.torch._effects import tensors_of

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]
# The plain functions that a rewritten graph calls, and that Inductor traces.
_TRACED = _operators.convolve, _attention.attend, _batch_norms.convolve, _batch_norms.normalise, _batch_norms.follow
MARKS = tuple(f"{each.__module__}.{each.__name__}" for each in _TRACED)


def compiler(mode: str | None, options: Mapping[str, Any]) -> Compiler:
    """What `torch.compile` would make of these for its own back end."""
    from torch._inductor import config, list_mode_options, list_options

    one_of("mode", mode or "default", tuple(list_mode_options()))
    if unknown := [name for name in options if str(name).replace("-", "_") not in list_options()]:
        raise ArgumentError(
            f"options has {unknown[0]!r}, which is not 'haloconv.inductor', 'haloconv.precision' "
            "or in torch._inductor.list_options()"
        )
    inductor = torch._TorchCompileInductorWrapper(mode, dict(options), None)
    # This lets the disk cache keep a graph that calls them, and it puts haloconv's version in every key.
    marked = inductor.config.get("unsafe_marked_cacheable_functions", config.unsafe_marked_cacheable_functions)
    inductor.config["unsafe_marked_cacheable_functions"] = marked | dict.fromkeys(MARKS, disk_cache.source_digest())

    def compile(module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        from haloconv.torch import _lowering  # noqa: F401  # it imports most of Inductor

        return inductor(module, example_inputs)

    return compile


def reset() -> None:
    if (trees := sys.modules.get("torch._inductor.cudagraph_trees")) and torch.cuda.is_initialized():
        trees.reset_cudagraph_trees()


def _why_not(device_kind: str) -> str | None:
    """Inductor itself would find out only when it has a kernel to build, which may be in the backward pass."""
    from torch._inductor import cpp_builder, exc
    from torch.utils._triton import has_triton, triton_backend

    if device_kind == "cpu":
        try:
            cpp_builder.get_cpp_compiler()
        except (exc.InvalidCxxCompiler, RuntimeError):  # the second on Windows
            return "it finds no C++ compiler"
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return "Python's headers are not installed"
    elif device_kind == "cuda":
        try:
            return None if has_triton() and triton_backend() else "it finds no Triton for this GPU"
        except Exception as error:  # Triton builds its driver with a C compiler, and that can fail in any way
            return f"Triton does not start ({error})"
    return None


@functools.cache
def _runs_on(device_kind: str) -> bool:
    if reason := _why_not(device_kind):
        warnings.warn(
            f"Inductor cannot compile for {device_kind}, as {reason}. So haloconv leaves all that it does not fuse to "
            "eager PyTorch. options={'haloconv.inductor': False} does so without this warning.",
            stacklevel=1,
        )
    return reason is None


def can_run(module: GraphModule) -> bool:
    """It warns once for each kind of device on which Inductor cannot."""
    calls = (node for node in module.graph.nodes if node.op.startswith("call"))
    kinds = {tensor.device.type for node in calls for tensor in tensors_of(node)}
    return all(map(_runs_on, sorted(kinds, reverse=True)))
