"""Which convolutions of a graph may round to FP8 with no calibration: those whose input a norm keeps within range."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Graph, Node

from haloconv.torch._fusion import Fusion
from haloconv.torch._nodes import arguments_of, example, hint, name_of, shape_of
from haloconv.torch._steps import Arithmetic, Copy, GroupNorm, Pad, Reduction, Step, is_convolution

_FEWEST_CHANNELS = 64  # both ways. With fewer, memory bounds the layer, and its input or result may be the picture.
_ROOTS = {"sqrt", "rsqrt", "norm", "vector_norm", "std"}
_REARRANGING = {"permute", "transpose", "movedim", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}


class _Norms:
    def __init__(self, steps: Mapping[Node, Step]) -> None:
        self.steps, self.behind = steps, functools.cache(self._behind)

    def _divides(self, node: Node, image: Node, has_root: bool = False) -> bool:
        """Whether it is the root of a sum over that image, as a norm's divisor is, or follows from one."""
        step, has_root = self.steps.get(node), has_root or name_of(node) in _ROOTS
        if isinstance(step, Copy | Arithmetic):
            return shape_of(node) != shape_of(image) and self._divides(step.input, image, has_root)
        return has_root and isinstance(step, Reduction) and shape_of(step.input) == shape_of(image)

    def _behind(self, node: Node) -> Node | None:
        """The one norm whose result this is, but for pointwise work and copies."""
        step = self.steps.get(node)
        if isinstance(step, GroupNorm) or (isinstance(step, Reduction) and shape_of(node) == shape_of(step.input)):
            return node
        if isinstance(step, Copy | Pad):
            return self.behind(step.input)
        if isinstance(step, Arithmetic):
            tensors = step.formula.tensors
            if any(self._divides(each, node) for each in tensors):
                return node
            sources = {self.behind(each) for each in tensors if shape_of(each) == shape_of(node)}
            return sources.pop() if len(sources) == 1 else None
        if name_of(node) in _REARRANGING and isinstance(node.args[0], Node):
            return self.behind(node.args[0])
        if node.target is torch.cat:  # along time, the others are what earlier calls kept of the same norm's results
            given = arguments_of(node, ("tensors", "dim"))
            pieces = [self.behind(each) for each in given["tensors"]] if isinstance(given["tensors"], Sequence) else []
            is_along_time = example(node).dim() in (3, 5) and given.get("dim") in (2, 2 - example(node).dim())
            return pieces[-1] if pieces and (is_along_time or all(pieces)) else None
        return None


def _followed(graph: Graph) -> set[Node]:
    """The nodes that some convolution depends on."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if any(user in found or is_convolution(user) for user in node.users):
            found.add(node)
    return found


def _why_not(fusion: Fusion, norms: _Norms, followed: set[Node]) -> str | None:
    step = fusion.convolution
    filters, channels, *taps = (hint(size) or 0 for size in example(step.weight).shape)
    if fusion.is_alone or step.transposed or fusion.upsample:
        return "it is not fused" if fusion.is_alone else "it upsamples"
    if min(filters // step.groups, channels) < _FEWEST_CHANNELS:
        return f"it has fewer than {_FEWEST_CHANNELS} channels or filters"
    if max(taps) == 1:
        return "it has one tap"
    if not norms.behind(step.input):
        return "its input is not a norm's"
    return None if fusion.node in followed or fusion.residual else "it is the last layer"


def reasons(graph: Graph, steps: Mapping[Node, Step], fusions: Sequence[Fusion]) -> list[str | None]:
    """For each of them, why it may not; or None."""
    norms, followed = _Norms(steps), _followed(graph)
    for node in graph.nodes:  # in order, so that no recursion is deep
        norms.behind(node)
    return [_why_not(fusion, norms, followed) for fusion in fusions]
