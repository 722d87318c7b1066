"""The pointwise program that some absorbed nodes amount to, and the arrays that it reads."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from haloconv._core import pointwise
from haloconv._core.pointwise import Pointwise, Value, multiply_add
from haloconv.torch._nodes import example, shape_of
from haloconv.torch._steps import Arithmetic, BatchNorm, Convolution, Copy, GroupNorm, Reduction, Step

Source: TypeAlias = Node | tuple[Step, int]  # a tensor of the graph, or a norm's factor (0) or term (1)


class Program(NamedTuple):
    steps: Pointwise | None
    operands: dict[str, Source]  # by the names that `describe` takes them under
    images: tuple[Node, ...] = ()  # those that need the residual's place. A kernel has one.
    with_bias: BatchNorm | None = None  # the norm whose term takes the convolution's bias in


def varies_along(operand: Node, image: Node) -> list[bool]:
    """For each of the image's axes, whether an operand that broadcasts with it may differ along that."""
    sizes = example(operand).shape
    return [False] * (example(image).dim() - len(sizes)) + [not statically_known_true(size == 1) for size in sizes]


class _Tracer:
    """`roles` are what a norm's factor and term are called, and PReLU's slopes."""

    def __init__(self, steps: Mapping[Node, Step], roles: tuple[str, str, str]) -> None:
        self.steps, self.roles = steps, roles
        self.names: dict[tuple[str, Source], str] = {}

    def operand(self, role: str, source: Source) -> Value:
        number = sum(taken == role for taken, _ in self.names)
        return pointwise.operand(self.names.setdefault((role, source), f"{role}{number or ''}"))

    def run(self, values: dict[Node, Value], nodes: Sequence[Node], role_of: Callable[[Node], str]) -> Value:
        factor, term, slope = self.roles
        for node in nodes:
            step = self.steps[node]
            if isinstance(step, Arithmetic | Reduction):
                roles = {x: slope if x is step.formula.vector else role_of(x) for x in step.formula.tensors}
                given = {x: values.get(x) or self.operand(role, x) for x, role in roles.items()}
                values[node] = step.formula.apply(given.__getitem__)
            elif isinstance(step, GroupNorm | BatchNorm):
                affine = self.operand(factor, (step, 0)), self.operand(term, (step, 1))
                values[node] = multiply_add(values[step.input], *affine)
            else:
                values[node] = values[step.input]
        return [*values.values()][-1]

    def program(self, function: Callable[[Value], Value]) -> Program:
        steps = pointwise.trace(function)
        operands = {name: source for (_, source), name in self.names.items() if name in steps.operands}
        images = (source for (role, source) in self.names if role == "residual" and isinstance(source, Node))
        return Program(steps if len(steps.steps) > 1 else None, operands, tuple(images))


def prologue(input: Node, nodes: Sequence[Node], steps: Mapping[Node, Step]) -> Program:
    tracer = _Tracer(steps, ("scale", "shift", "input_slope"))
    return tracer.program(lambda x: tracer.run({input: x}, nodes, lambda _: "before"))


def epilogue(
    node: Node, convolution: Convolution, nodes: Sequence[Node], steps: Mapping[Node, Step], may_fold_bias: bool
) -> Program:
    """`node` is the convolution's."""
    tracer, dtype = _Tracer(steps, ("gain", "bias", "slope")), example(node).dtype

    def role_of(operand: Node) -> str:
        by_sample, _, *by_pixel = varies_along(operand, node)
        is_alike = shape_of(operand) in (shape_of(node), shape_of(nodes[-1])) and example(operand).dtype == dtype
        return "residual" if by_sample or any(by_pixel) or is_alike else "after"

    norm = None
    for earlier, later in zip((node, *nodes), nodes, strict=False):
        if len(earlier.users) > 1 or not isinstance(step := steps[later], Copy | BatchNorm):
            break
        if isinstance(step, BatchNorm):
            norm = step if may_fold_bias else None
            break

    def function(x: Value) -> Value:
        biased = x + tracer.operand("bias", convolution.bias) if convolution.bias and not norm else x
        return tracer.run({node: biased}, nodes, role_of)

    return tracer.program(function)._replace(with_bias=norm)
