"""All that is decided about a Dynamo graph before it is rewritten. That graph mutates tensors: see `_effects.py`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from haloconv._arrays import View
from haloconv.torch import _batch_norms, _fp8, _operators
from haloconv.torch._chains import Chains
from haloconv.torch._effects import Effects, transformed_nodes
from haloconv.torch._fusion import Fusion, find_fusions
from haloconv.torch._joins import Joins
from haloconv.torch._nodes import example, hint, name_of, records_gradient
from haloconv.torch._passes import Pass, find_passes
from haloconv.torch._placement import dying_residuals, expected_orders, kept_parts, result_orders, unobserved_nodes
from haloconv.torch._precompile import Expected, Norm, float32_view, view_of
from haloconv.torch._sizes import Sizes
from haloconv.torch._steps import BatchNorm, GroupNorm, Step, read


def steps_of(graph: Graph) -> dict[Node, Step]:
    transformed = transformed_nodes(graph)
    return {node: step for node in graph.nodes if node not in transformed and (step := read(node))}


def is_number(node: Node) -> bool:
    return isinstance(example(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool | torch.Size)


def erase_unused(graph: Graph, is_pure: Callable[[Node], bool]) -> None:
    for node in reversed(graph.nodes):
        if not node.users and name_of(node) and is_pure(node):
            graph.erase_node(node)


class Outline:
    """Its chains, the memory order and place of each result, and who gathers each norm's statistics."""

    def __init__(self, module: GraphModule, for_inductor: bool, in_fp8: bool = False) -> None:
        self.module, self.graph, self.for_inductor = module, module.graph, for_inductor
        erase_unused(self.graph, is_number)  # a look at a tensor's size would count as a user, and prevent fusion
        for node in self.graph.find_nodes(op="get_attr"):  # frozen weights, which are to be there from the start
            if (start := self._start()) is not node:
                start.prepend(node)
        self.steps = steps_of(self.graph)
        self.effects = Effects(self.graph, self.steps)
        self.sizes, chains = Sizes(self.graph), Chains(self.steps, self.effects)
        self.passes = [] if for_inductor else find_passes(chains, self.sizes)
        self.fusions = find_fusions(chains, for_inductor)
        if in_fp8:
            pairs = zip(self.fusions, _fp8.reasons(self.graph, self.steps, self.fusions), strict=True)
            self.fusions = [each if reason else dataclasses.replace(each, precision="fp8") for each, reason in pairs]
        self.fused = [fusion for fusion in self.fusions if not fusion.is_alone]
        self.unobserved, self.orders = set[Node](), {}
        if self.effects.examples_hold:
            self.unobserved = unobserved_nodes(self.graph, [*self.fusions, *self.passes], self.effects)
            self.orders = result_orders(self.graph, self.fusions, self.passes, self.unobserved)
        self.lone_norms = {
            node: step
            for node, step in self.steps.items()
            if for_inductor
            and isinstance(step, GroupNorm)
            and node in self.unobserved
            and node not in chains.taken
            and not records_gradient(node)
        }
        self.batch_norms = _batch_norms.find(self.fusions, self.orders, self.effects) if for_inductor else {}
        self.gathered = self._norms_gathered_by_producers()
        self.by_result: dict[Node, Fusion | Pass] = {each.result: each for each in self.fused}
        self.by_result |= {each.result: each for each in self.passes}
        writable = {result: self.orders[result] for result in self.by_result if result not in self.gathered}
        self.joins = Joins(self.sizes, self.effects, writable, self.unobserved)
        self.kept_parts = kept_parts(self.graph, self.effects) if for_inductor else []
        kept = self.joins.members
        self.over_residual = set() if for_inductor else dying_residuals(self.fused, self.passes, kept, self.effects)

    def _start(self) -> Node:
        return next(node for node in self.graph.nodes if node.op != "placeholder")

    def expected(self) -> dict[Node, Expected]:
        """By the convolution's node."""
        orders, found = expected_orders(self.graph, self.orders), {}
        for fusion in (fusion for fusion in self.fusions if not fusion.convolution.has_symbols):
            norm, after = fusion.group_norm, self.gathered.get(fusion.result)
            before = None if self.gathered.get(fusion.input) is norm else norm
            views = _views(fusion, orders)
            options = _operators.padded(fusion.options, [hint(example(side)) for side in fusion.varying_padding])
            for name, node in ("input", fusion.input), ("residual", fusion.residual), ("output", fusion.result):
                if node and (strides := self.joins.strides(node)):
                    views[name] = dataclasses.replace(views[name], strides=strides)
            found[fusion.node] = Expected(views, options, _expected(before), _expected(after))
        return found

    def _norms_gathered_by_producers(self) -> dict[Node, GroupNorm]:
        """For a fused convolution's result, the first GroupNorm that reads it as it was written."""
        results, effects = {fusion.result for fusion in self.fused}, self.effects
        gathered: dict[Node, GroupNorm] = {}
        absorbed = [(each.group_norm, each.input, each.nodes[0], each.result) for each in self.fused]
        alone = [(norm, norm.input, node, node) for node, norm in self.lone_norms.items()]
        for norm, source, start, end in absorbed + alone:
            if (
                norm
                and source in results
                and effects.unchanged([source], source, start)
                and all(effects.is_constant_until(operand, end) for operand in (norm.weight, norm.bias))
            ):
                gathered.setdefault(source, norm)
        return gathered


def _expected(norm: GroupNorm | None) -> Norm | None:
    if norm is None:
        return None
    return norm.groups, norm.weight and view_of(norm.weight), norm.bias and view_of(norm.bias), norm.eps


def operand_dtype(fusion: Fusion, name: str, operand: Node) -> Any:
    """Autocast rounds a bias, but a fused convolution may as well read one of float32."""
    dtype = example(operand).dtype
    return dtype if name != "bias" or (dtype == torch.float32 and not fusion.is_alone) else example(fusion.result).dtype


def _views(fusion: Fusion, orders: dict[Node, tuple[int, ...]]) -> dict[str, View]:
    """Of the arrays that the convolution will get."""
    nodes = {"input": fusion.input, "weight": fusion.convolution.weight, "output": fusion.result}
    views = {name: view_of(node, orders.get(node), example(fusion.result).dtype) for name, node in nodes.items()}
    for name, source in fusion.operands.items():
        if isinstance(source, Node):
            views[name] = view_of(source, orders.get(source), operand_dtype(fusion, name, source))
        else:
            image = views["input" if name in fusion.prologue.operands else "output"]
            views[name] = float32_view(image.shape[isinstance(source[0], BatchNorm) : 2], image)
    return views
