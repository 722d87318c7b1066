"""Replaces each convolution of a Dynamo graph, and the chain that it absorbs, by one call."""

import copy
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from haloconv._autodiff.operators import convolution as convolution_operator
from haloconv.torch import _attention, _batch_norms, _operators, _runtime
from haloconv.torch._effects import transformed_nodes
from haloconv.torch._fusion import Fusion
from haloconv.torch._nodes import arguments_of, example, name_of, pin_settings
from haloconv.torch._outline import Outline, erase_unused, is_number, operand_dtype, steps_of
from haloconv.torch._passes import Pass
from haloconv.torch._placement import hide_orders
from haloconv.torch._runtime import Recipe
from haloconv.torch._steps import BatchNorm, Convolution, Copy, Step, is_convolution

Affine = tuple[Node, Node]  # a factor for each channel, and a term


def subgraphs(module: GraphModule) -> Iterator[tuple[str, GraphModule]]:
    """Those of checkpoints and control flow, unless they may run under torch.func."""
    if not transformed_nodes(module.graph):
        yield from ((name, child) for name, child in module.named_children() if isinstance(child, GraphModule))


def _use_operator(node: Node, step: Convolution, order: tuple[int, ...] | None = None) -> None:
    """For a convolution that is not fused. Its tensors come from the node, as the step's may have been replaced."""
    if node.target is convolution_operator:
        node.args = (*node.args[:-1], order or node.args[-1])
        return
    given = arguments_of(node, ("input", "weight", "bias"))
    tensors = given["input"], given["weight"], given.get("bias")
    node.target, node.kwargs = _operators.convolve, {"order": order}
    node.args = (*tensors, step.stride, step.padding, step.dilation, step.groups, step.output_padding)


def _use_operators_within(module: GraphModule) -> None:
    """Each subgraph gives way to a copy, as the module's own copy shares them."""
    for name, child in list(subgraphs(module)):
        twin = GraphModule(child, copy.deepcopy(child.graph))
        twin.meta.update(child.meta)
        for node, step in steps_of(twin.graph).items():
            if isinstance(step, Convolution):
                _use_operator(node, step)
        _use_operators_within(twin)
        twin.recompile()
        setattr(module, name, twin)


class Rewriter(Outline):
    """For Inductor the calls are operators, and none of them writes to an argument."""

    def __init__(self, module: GraphModule, for_inductor: bool, in_fp8: bool = False) -> None:
        super().__init__(module, for_inductor, in_fp8)
        self.affines: dict[Step, Affine] = {}  # of each norm whose scale and shift are in the graph so far

    def rewrite(self) -> None:
        self._fold_batch_norms()
        hide_orders(self.graph, self.unobserved)
        norms = [node for node, norm in self.lone_norms.items() if self.gathered.get(norm.input) is norm]
        successors = {}
        replaced = [*self.by_result, *self.joins.cats, *norms, *self.kept_parts]
        for node in sorted(replaced, key=self.effects.position.__getitem__):
            with self.graph.inserting_before(node):
                successors[node] = self._successor(node)
        for node, successor in successors.items():
            successor.meta.update(node.meta)
            node.replace_all_uses_with(successor)
        for node in successors:
            for each in reversed(self.by_result[node].nodes if node in self.by_result else [node]):
                pin_settings(each)
                self.graph.erase_node(each)
        _batch_norms.rewrite(self.graph, self.batch_norms, self.steps)
        for node in self.graph.nodes:
            if isinstance(step := self.steps.get(node), Convolution):
                _use_operator(node, step, self.orders.get(node))
        erase_unused(
            self.graph,
            lambda node: is_number(node) or (isinstance(self.steps.get(node), Copy) and name_of(node) == "to"),
        )
        _use_operators_within(self.module)
        _attention.restate(self.graph, self.for_inductor)
        self.graph.lint()
        self.module.recompile()  # its code drops each value after its last use

    def _call(self, function: _runtime.Function, *args: Any) -> Node:
        return self.graph.call_function(function.operator if self.for_inductor else function.directly, args)

    def _fold_batch_norms(self) -> None:
        """All at the graph's start, in one call for each kind: `cat` is one kernel only where the dtypes agree."""
        kinds: dict[Any, list[tuple[BatchNorm, tuple[Node | None, ...]]]] = defaultdict(list)
        for fusion in self.fused:
            for norm in map(self.steps.get, fusion.nodes):
                if isinstance(norm, BatchNorm):
                    earlier_bias = fusion.convolution.bias if norm is fusion.epilogue.with_bias else None
                    operands = (norm.mean, norm.variance, norm.weight, norm.bias, earlier_bias)
                    dtypes = tuple(operand and example(operand).dtype for operand in operands)
                    kinds[norm.eps, example(norm.mean).device, dtypes].append((norm, operands))
        with self.graph.inserting_before(next(n for n in self.graph.nodes if n.op not in ("placeholder", "get_attr"))):
            for (eps, *_), members in kinds.items():
                norms, rows = zip(*members, strict=True)
                sizes = [int(example(norm.mean).shape[0]) for norm in norms]
                columns = (list(filter(None, column)) for column in zip(*rows, strict=True))
                folded = self._call(_runtime.FOLD_BATCH_NORMS, *columns, eps)
                halves = [
                    self.graph.call_function(torch.split_with_sizes, (self._item(folded, i), sizes)) for i in (0, 1)
                ]
                for i, norm in enumerate(norms):
                    self.affines[norm] = self._item(halves[0], i), self._item(halves[1], i)

    def _successor(self, node: Node) -> Node:
        if chain := self.by_result.get(node):
            return self._convolve(chain) if isinstance(chain, Fusion) else self._run_pass(chain)
        if node in self.kept_parts:
            return self._copy(node.args[0], self.graph.call_function(torch.empty_like, node.args, node.kwargs))
        return self._normalised(node) if node in self.lone_norms else self.joins.joined(node, self._copy)

    def _copy(self, source: Node, room: Node) -> Node:
        self._call(_runtime.COPY_INTO, source, room)
        return room

    def _normalised(self, node: Node) -> Node:
        """By the statistics that came with its input, which leaves Inductor only pointwise work."""
        norm, over_pixels = self.lone_norms[node], (..., *[None] * (example(node).dim() - 2))
        scale, shift = (self.graph.call_function(operator.getitem, (each, over_pixels)) for each in self.affines[norm])
        total = self.graph.call_function(torch.addcmul, (shift, norm.input, scale))
        return self.graph.call_function(torch.ops.aten.to.dtype, (total, example(node).dtype))

    def _run_pass(self, found: Pass) -> Node:
        result = found.result
        room = (
            self.joins.room_for(result)
            if result in self.joins.places
            else self.sizes.new_array(result, self.orders[result])
        )
        program, operands = found.program.steps, found.program.operands
        assert program is not None
        arguments = [operands[name] for name in program.operands], _runtime.as_text(program), found.axis
        self._call(_runtime.NORM_PASS, found.input, room, *arguments)
        return room

    def _convolve(self, fusion: Fusion) -> Node:
        convolution, dtype = fusion.convolution, example(fusion.result).dtype
        if (norm := fusion.group_norm) and norm not in self.affines:
            call = self._call(_runtime.GROUP_NORM_AFFINE, fusion.input, norm.groups, norm.weight, norm.bias, norm.eps)
            self.affines[norm] = self._item(call, 0), self._item(call, 1)
        arrays = {"input": self._cast(fusion.input, dtype), "weight": self._cast(convolution.weight, dtype)}
        for name, source in fusion.operands.items():
            if not isinstance(source, Node):
                arrays[name] = self.affines[source[0]][source[1]]
            else:
                arrays[name] = self._cast(source, operand_dtype(fusion, name, source))
        if norm := self.gathered.get(fusion.result):
            arrays |= {name: node for name, node in (("norm_weight", norm.weight), ("norm_bias", norm.bias)) if node}
        recipe = Recipe(
            tuple(arrays),
            fusion.options,
            self.orders[fusion.result],
            (norm.groups, norm.eps) if norm else None,
            over_residual=fusion.result in self.over_residual,
            has_parameter=isinstance(example(arrays["weight"]), torch.nn.Parameter)
            and all(map(is_convolution, convolution.weight.users)),
        )
        arguments = list(arrays.values()), recipe.text, fusion.varying_padding
        if fusion.result in self.joins.places:
            room = self.joins.room_for(fusion.result)
            self._call(_runtime.FUSED_CONVOLUTION_INTO, *arguments, room)
            return room
        call = self._call(_runtime.FUSED_CONVOLUTION, *arguments)
        if norm:
            self.affines[norm] = self._item(call, 1), self._item(call, 2)
        return self._item(call, 0)

    def _cast(self, node: Node, dtype: Any) -> Node:
        """What autocast did inside the convolution."""
        return node if example(node).dtype == dtype else self.graph.call_method("to", (node, dtype))

    def _item(self, node: Node, index: int) -> Node:
        return self.graph.call_function(operator.getitem, (node, index))
