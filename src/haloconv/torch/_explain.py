"""Tells what the compile back end makes of each convolution of a model."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from haloconv import _backends
from haloconv._arguments.options import kernel_from_environment
from haloconv._core.errors import ArgumentError
from haloconv._core.problem import Problem
from haloconv._planning import planner
from haloconv.torch import _fp8, _inductor, _operators
from haloconv.torch._effects import tensors_of, transformed_nodes
from haloconv.torch._nodes import label_of
from haloconv.torch._outline import Outline, steps_of
from haloconv.torch._precompile import Expected, problem_of
from haloconv.torch._steps import Copy, is_convolution


class _Row(NamedTuple):
    convolution: str
    kernel: str
    absorbed: str
    why: str
    fp8: str = ""


@dataclass(frozen=True, repr=False)
class _Table:
    rows: tuple[_Row, ...]

    def __repr__(self) -> str:
        rows = [_Row("Convolution", "Kernel", "Absorbed", "Why no more", "With FP8 on"), *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _name(node: Node) -> str:
    """The path of the module that runs it, or else the node's own name."""
    if stack := node.meta.get("nn_module_stack"):
        path, _ = [*stack.values()][-1]
        parts = re.findall(r"\w+", path.partition("]")[2])
        if name := ".".join(part for part in parts if part not in ("_modules", "__self__")):
            return name
    return str(node.name)


def _planned(expected: Expected) -> tuple[str, Problem, Any, Any]:
    """The back end's name, the problem, the target and the choice."""
    backend, device = _backends.load(expected.views["input"].device.kind), expected.views["input"].device
    problem, target = problem_of(expected), backend.target(device.ordinal)
    problem = problem.with_batch(max(problem.batch, 1))
    return device.kind, problem, target, planner.choose(backend, problem, target, kernel_from_environment())


def _kernel(expected: Expected | None) -> str:
    try:
        return str(_planned(expected)[-1].kernel) if expected else "haloconv"
    except ArgumentError as error:
        return f"none: {error}"


def _in_fp8(expected: Expected | None, reason: str | None) -> str:
    if expected and expected.options and not reason:
        try:
            reason = planner.why_no_fp8(
                *_planned(expected._replace(options=expected.options._replace(precision="fp8")))
            )
        except ArgumentError as error:
            reason = str(error)
    return f"no: {reason}" if reason else "fp8"


def _why_on_pytorch(node: Node, transformed: bool) -> str:
    if transformed:
        return "it runs under torch.func or forward-mode differentiation"
    reasons = filter(None, map(_operators.why_not, tensors_of(node)))
    return next(reasons, "a setting is known only at run time, or a tensor is empty or of a subclass")


def _walk(module: GraphModule, ours: Mapping[Node, _Row], transformed: bool) -> Iterator[_Row]:
    """`ours` has the rows of this graph's convolutions that run on haloconv."""
    inside = transformed_nodes(module.graph)
    for node in module.graph.nodes:
        if is_convolution(node):
            yield ours.get(node) or _Row(
                _name(node), "PyTorch", "", _why_on_pytorch(node, transformed or node in inside)
            )
        for source in node.all_input_nodes:
            if source.op == "get_attr" and isinstance(child := getattr(module, source.target, None), GraphModule):
                steps = {} if transformed or inside else steps_of(child.graph)
                rows = _unfused(steps, "it is in a subgraph, such as a checkpoint's")
                yield from _walk(child, rows, transformed or bool(inside))


def _unfused(nodes: Iterable[Node], why: str) -> dict[Node, _Row]:
    return {node: _Row(_name(node), "haloconv", "", why) for node in nodes if is_convolution(node)}


def _rows(module: GraphModule) -> Iterator[_Row]:
    outline = Outline(module, for_inductor=_inductor.can_run(module))
    rows, expected = _unfused(outline.steps, "it has no batch, or its size depends on data"), outline.expected()
    reasons = _fp8.reasons(outline.graph, outline.steps, outline.fusions)
    for fusion, reason in zip(outline.fusions, reasons, strict=True):
        node = fusion.node
        links = (each for each in fusion.before + fusion.after if not isinstance(outline.steps[each], Copy))
        absorbed = "batch_norm's statistics" if node in outline.batch_norms else ", ".join(map(label_of, links))
        own = expected.get(node)
        rows[node] = _Row(_name(node), _kernel(own), absorbed, "; ".join(fusion.ends), _in_fp8(own, reason))
    return _walk(module, rows, transformed=False)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    """A table to print of what `torch.compile(model, backend="haloconv")` does with each convolution of this call.

    It has each one's kernel, what that absorbs, what ends its chain or keeps it on PyTorch, and whether the option
    "haloconv.precision": "fp8" would round it. The model, a module or a function, runs once in eager mode.
    Anything compiled before from the same code is compiled again when next called.
    """
    if not callable(model):
        raise TypeError(f"model must be a torch.nn.Module or a function, not {type(model).__name__}")
    rows: list[_Row] = []
    traced: list[Any] = []

    def backend(module: GraphModule, _: Sequence[Any]) -> Any:
        rows.extend(_rows(module))
        traced.extend(torch._guards.TracingContext.get_traced_code()[:1])
        return module.forward

    try:
        torch.compile(getattr(model, "_orig_mod", model), backend=backend, dynamic=False)(*args, **kwargs)
    finally:
        for code in traced:  # or these graphs would count towards Dynamo's limit on recompiling
            torch._dynamo.reset_code(code)
    return _Table(tuple(rows))
