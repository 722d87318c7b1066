"""A `cat` that copies nothing: the kernels write its pieces straight into one buffer.

A `cat` of some of those pieces in the same order, as in a dense block, is a view of that buffer too. Pieces that none
of ours writes are copied in once.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from haloconv._core.problem import MAX_ALIGNMENT
from haloconv._core.strides import dense_strides
from haloconv.torch._effects import Effects
from haloconv.torch._nodes import (
    Unreadable,
    arguments_of,
    constant,
    example,
    is_image,
    name_of,
    records_gradient,
    shape_of,
)
from haloconv.torch._sizes import Sizes

CAT_NAMES = ("cat", "concat", "concatenate")


@dataclass(eq=False)
class _Buffer:
    whole: Node  # the `cat` of all its pieces
    axis: int
    pieces: tuple[Node, ...]
    order: tuple[int, ...]
    filled: set[int] = field(default_factory=set)  # the pieces that kernels write, and those copied so far
    node: Node | None = None  # once it is in the graph

    def length(self, pieces: range) -> Any:
        return sum(example(self.pieces[i]).shape[self.axis] for i in pieces)


def _joined(node: Node) -> tuple[int, Sequence[Node]]:
    """The axis and the pieces of a `cat`."""
    given = arguments_of(node, ("tensors", "dim"))
    pieces, whole = given["tensors"], example(node)
    if given.keys() - {"tensors", "dim"} or not isinstance(pieces, list | tuple) or not all(map(is_image, pieces)):
        raise Unreadable
    axis = constant(given.get("dim", 0)) % whole.dim()
    if any(example(piece).dtype != whole.dtype for piece in pieces):
        raise Unreadable
    if axis == 1 and any(shape_of(piece)[1] * whole.itemsize % MAX_ALIGNMENT for piece in pieces):
        raise Unreadable  # the pieces would be slow to read
    return axis, pieces


class Joins:
    """`writable` has the order of each result that could be a view. Nothing can tell the strides of `unobserved`."""

    def __init__(
        self, sizes: Sizes, effects: Effects, writable: dict[Node, tuple[int, ...]], unobserved: Collection[Node]
    ) -> None:
        self.sizes, self.graph = sizes, (graph := sizes.graph)
        self.places: dict[Node, tuple[_Buffer, range]] = {}  # of those results, and of each `cat`
        self.cats: list[Node] = []
        if any(records_gradient(node) for node in graph.nodes if node.op.startswith("call")):
            return  # views share a version, so a write to one would spoil any other that autograd has saved

        found: dict[Node, tuple[int, tuple[Node, ...]]] = {}
        for node in graph.nodes:
            if name_of(node) in CAT_NAMES and is_image(node) and node in unobserved and effects.stays(node):
                try:
                    axis, pieces = _joined(node)
                except Unreadable:
                    continue
                inner = (found[x][1] if x in found and found[x][0] == axis else (x,) for x in pieces)
                if all(map(effects.stays, leaves := sum(inner, ()))) and all(map(sizes.are_known, (node, *leaves))):
                    found[node] = axis, leaves

        buffers: dict[Node, list[_Buffer]] = {}  # that hold each piece
        for node, (axis, pieces) in sorted(found.items(), key=lambda item: -len(item[1][1])):
            if not self._place_within(node, axis, pieces, buffers.get(pieces[0], [])):
                free = [x for x in pieces if x in writable and x in unobserved and x not in self.places]
                if not free or not all(effects.same_state(x, node) for x in pieces if x.op.startswith("call")):
                    continue
                buffer = _Buffer(node, axis, pieces, writable[free[0]], {*map(pieces.index, free)})
                self.places |= {pieces[i]: (buffer, range(i, i + 1)) for i in buffer.filled}
                self.places[node] = buffer, range(len(pieces))
                for piece in pieces:
                    buffers.setdefault(piece, []).append(buffer)
            self.cats.append(node)

    def _place_within(self, node: Node, axis: int, pieces: tuple[Node, ...], buffers: list[_Buffer]) -> bool:
        for buffer in buffers:
            first = buffer.pieces.index(pieces[0])
            if buffer.axis == axis and buffer.pieces[first : first + len(pieces)] == pieces:
                self.places[node] = buffer, range(first, first + len(pieces))
                return True
        return False

    @property
    def members(self) -> set[Node]:
        """All that lies in a buffer or is copied to one, which may be after its last reader."""
        return {*self.places, *(piece for buffer, _ in self.places.values() for piece in buffer.pieces)}

    def strides(self, node: Node) -> tuple[int, ...] | None:
        """In the first call, of what lies in a buffer."""
        if node not in self.places:
            return None
        buffer, _ = self.places[node]
        return dense_strides(shape_of(buffer.whole), buffer.order)

    # These add to the graph, and are to be called in its order. Inductor's cache takes no method of a new node.

    def room_for(self, result: Node) -> Node:
        return self._view(*self.places[result])

    def joined(self, cat: Node, copy: Callable[[Node, Node], Node]) -> Node:
        buffer, pieces = self.places[cat]
        for i in sorted(set(pieces) - buffer.filled):
            copy(buffer.pieces[i], self._view(buffer, range(i, i + 1)))
            buffer.filled.add(i)
        return self._view(buffer, pieces)

    def _view(self, buffer: _Buffer, pieces: range) -> Node:
        buffer.node = buffer.node or self.sizes.new_array(buffer.whole, buffer.order)
        start, length = (self.sizes.argument(buffer.length(each)) for each in (range(pieces.start), pieces))
        return self.graph.call_function(torch.narrow, (buffer.node, buffer.axis, start, length))
