"""Finds the nodes that each convolution can absorb.

    GroupNorm -> pointwise work and upsampling -> pad -> CONVOLUTION -> pointwise work and a pixel shuffle

Pointwise work is arithmetic, activations, BatchNorm and copies. It may branch, as `x * sigmoid(x)` does, but one image
enters it and one leaves, so nothing else needs the values that are no longer stored. The fused convolution runs where
the last node was. A transposed one takes no upsampling, pad or shuffle.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from haloconv._arguments.options import Options
from haloconv.torch import _programs
from haloconv.torch._chains import MOST_NODES, TOO_LATE, TOO_LONG, Chains, End, require
from haloconv.torch._nodes import example, is_image, label_of, pin_settings, records_gradient, shape_of
from haloconv.torch._operators import padded
from haloconv.torch._programs import Program, Source, varies_along
from haloconv.torch._steps import (
    Arithmetic,
    BatchNorm,
    Convolution,
    Copy,
    GroupNorm,
    Pad,
    Reduction,
    Shuffle,
    Step,
    Upsample,
)

_LARGE_FILTER = 2**22  # weights
_FEWEST_SHUFFLED = 16  # channels. A task on the CPU has the filters of one phase, and copies its input for them.


@dataclass(frozen=True)
class Fusion:
    node: Node  # the convolution's
    input: Node
    convolution: Convolution
    prologue: Program
    epilogue: Program
    before: tuple[Node, ...] = ()  # in the graph's order, as is `after`
    after: tuple[Node, ...] = ()
    group_norm: GroupNorm | None = None  # of the input
    upsample: tuple[int, ...] = ()
    shuffle: int = 1
    pad: Pad | None = None
    is_alone: bool = False  # it then runs as the differentiable operator
    ends: tuple[str, ...] = ()  # why it absorbs no more
    precision: str | None = None  # None follows PyTorch's flag

    @property
    def nodes(self) -> tuple[Node, ...]:
        return *self.before, self.node, *self.after

    @property
    def result(self) -> Node:
        return self.after[-1] if self.after else self.node

    @property
    def residual(self) -> Node | None:
        return self.epilogue.operands.get("residual")

    @property
    def operands(self) -> dict[str, Source]:
        return self.prologue.operands | self.epilogue.operands

    @property
    def varying_padding(self) -> list[Any]:
        """What each call adds before and after each axis to the padding of `options`, or nothing."""
        sides = sum(self.pad.padding, ()) if self.pad else ()
        return [*sides] if any(isinstance(side, Node) for side in sides) else []

    @property
    def options(self) -> Options:
        convolution, pad = self.convolution, self.pad
        options = Options(
            rank=len(convolution.stride),
            stride=convolution.stride,
            padding=convolution.padding,
            dilation=convolution.dilation,
            groups=convolution.groups,
            padding_mode=pad.mode if pad else "zeros",
            precision=self.precision,
            activation=self.epilogue.steps,
            operation="transposed" if convolution.transposed else "convolution",
            output_padding=convolution.output_padding or 0,
            input_activation=self.prologue.steps,
            upsample=self.upsample or 1,
            shuffle=self.shuffle,
        )
        return padded(options, sum(pad.padding, ())) if pad and not self.varying_padding else options


class _Finder:
    def __init__(self, chains: Chains, for_inductor: bool) -> None:
        self.chains, self.for_inductor = chains, for_inductor
        self.steps, self.effects, self.taken = chains.steps, chains.effects, chains.taken

    def fuse(self, node: Node, convolution: Convolution) -> Fusion:
        reason = self._why_alone(node, convolution)
        bias = self.steps.get(convolution.bias) if convolution.bias else None
        if not reason and isinstance(bias, Copy) and self._is_float32_parameter(bias.input, convolution, node):
            pin_settings(convolution.bias)
            convolution = replace(convolution, bias=bias.input)  # the epilogue reads float32, so it needs no cast
        epilogue = _programs.epilogue(node, convolution, (), self.steps, False)
        fusion = Fusion(node, convolution.input, convolution, Program(None, {}), epilogue)
        if reason:
            self.taken.add(node)
            return replace(fusion, is_alone=True, ends=(reason,))
        for side, longer in ("before", self._backwards), ("after", self._forwards):
            try:
                for each in longer(fusion):
                    fusion = each
            except End as end:
                is_shared = side == "after" and len(fusion.result.users) > 1
                reason = f"{label_of(fusion.result)} has several readers" if is_shared else str(end)
                fusion = replace(fusion, ends=(*fusion.ends, f"{side}: {reason}"))
        self.taken.update(fusion.nodes)
        return fusion

    def _why_alone(self, node: Node, convolution: Convolution) -> str | None:
        if records_gradient(node):
            return "it records a gradient"
        if convolution.has_symbols:
            return "its padding varies"
        return None if self.effects.examples_hold else "the graph changes a tensor's shape in place"

    def _is_float32_parameter(self, value: Node, convolution: Convolution, node: Node) -> bool:
        assert convolution.bias is not None
        untouched = len(convolution.bias.users) == 1 and self.effects.is_constant_until(value, node)
        return untouched and example(value).dtype == torch.float32

    def _backwards(self, fusion: Fusion) -> Iterator[Fusion]:
        """Ever longer chains. Under autocast one may pass through float32, but it starts in the convolution's dtype."""
        dtype, sources, declined = example(fusion.node).dtype, {fusion.input}, None
        try:
            while (node := max(sources, key=self.effects.position.__getitem__)).op.startswith("call"):
                step, convolution = self.chains.step(node, dtype), fusion.convolution
                is_needed = node in (convolution.weight, convolution.bias) or not node.users.keys() <= {*fusion.nodes}
                require(not is_needed, node, "has other readers")
                fusion = self._with_earlier(fusion, node, step, len(sources) == 1)
                sources = sources - {node} | _images_of(node, step)
                self.chains.require_can_wait(fusion.nodes, 0)
                if len(sources) > 1:
                    continue
                (input,) = sources
                fusion = replace(fusion, input=input, prologue=_programs.prologue(input, fusion.before, self.steps))
                self.chains.require_room(fusion.prologue, fusion.before, 0)
                if not self._pays(fusion):
                    declined = declined or End(f"{label_of(node)} costs less in a kernel of Inductor's")
                elif example(input).dtype == dtype:
                    declined = None
                    yield fusion
        except End as end:
            raise declined or end from None
        if declined:
            raise declined

    def _with_earlier(self, fusion: Fusion, node: Node, step: Step, is_only_source: bool) -> Fusion:
        later = [self.steps[each] for each in fusion.before]
        fusion = replace(fusion, before=(node, *fusion.before))
        require(len(later) < MOST_NODES, node, TOO_LONG)
        require(isinstance(step, Copy) or not fusion.group_norm, node)
        require(isinstance(step, Copy | Arithmetic | BatchNorm) or is_only_source, node)
        match step:
            case Pad() | Upsample() if fusion.convolution.transposed:
                require(False, node, "comes before a transposed convolution")
            case Pad():
                require(all(isinstance(each, Copy) for each in later), node)
                unpadded = not any(map(any, fusion.convolution.padding))
                require(step.mode == "zeros" or unpadded, node, "has another mode than the convolution's")
                # This is a guard, so a width that turns negative, and crops, gets a graph of its own.
                require(all(bool(example(side) >= 0) for side in sum(step.padding, ())), node)
                return replace(fusion, pad=step)
            case Upsample():
                require(not fusion.upsample, node)
                return replace(fusion, upsample=step.factors)
            case GroupNorm():
                return replace(fusion, group_norm=step)
            case BatchNorm():
                require(self._can_fold(step, node), node, TOO_LATE)
        require(not isinstance(step, Convolution | Reduction | Shuffle), node)
        return fusion

    def _pays(self, fusion: Fusion) -> bool:
        """Steps on the input slow the loader down, and so does padding with anything but zeros.

        That pays where it saves a pass over memory. Inductor adds such steps to a kernel of its own for nothing.
        Upsampling has the filter packed for each phase, which for a large one costs more than a small image does.
        """
        filter = shape_of(fusion.convolution.weight)
        if self.for_inductor and fusion.upsample:
            upsampled = math.prod(shape_of(fusion.input)) * math.prod(fusion.upsample)
            if math.prod(filter) > max(2 * upsampled, _LARGE_FILTER):
                return False
        if not self.for_inductor or not (fusion.prologue.steps or (fusion.pad and fusion.pad.mode != "zeros")):
            return True
        if fusion.prologue.steps and len(filter) == 5 and filter[2] > 1:  # each tap in depth loads the input again
            return False
        input = fusion.input
        is_stored = input in self.taken or not input.users.keys() <= {*fusion.nodes} or not input.op.startswith("call")
        return is_stored or fusion.group_norm is not None or bool(fusion.upsample)

    def _forwards(self, fusion: Fusion) -> Iterator[Fusion]:
        """It takes the readers in the graph's order, so no operand of theirs can depend on the convolution."""
        first, convolution = fusion.node, fusion.convolution
        dtype, readers = example(first).dtype, set(first.users)
        while any(reader.op != "output" for reader in readers):
            node = min(readers, key=self.effects.position.__getitem__)
            step, inside = self.chains.step(node, dtype), (first, *fusion.after)
            follows = isinstance(step, Copy | BatchNorm | Shuffle) and step.input in inside
            require(follows or isinstance(step, Arithmetic), node)
            if isinstance(step, Shuffle):
                require(readers == {node} and fusion.shuffle == 1 and not convolution.transposed, node)
                require(not fusion.residual and step.factor > 1, node)
                _require_shuffle_pays(node, convolution)
                fusion = replace(fusion, shuffle=step.factor)
            else:
                require(shape_of(node) == shape_of(inside[-1]), node, "has a larger result")
            require(not isinstance(step, BatchNorm) or self._can_fold(step, node), node, TOO_LATE)

            after = (*fusion.after, node)
            may_fold_bias = self.effects.is_constant_until(convolution.bias, first)
            epilogue = _programs.epilogue(first, convolution, after, self.steps, may_fold_bias)
            fusion = replace(fusion, after=after, epilogue=epilogue)
            require(len(epilogue.images) <= 1, node, "reads a second array that differs by pixel or by sample")
            require(all(example(x).dtype == dtype for x in epilogue.images), node, "reads an image of another dtype")
            self.chains.require_room(epilogue, after)
            self.chains.require_can_wait(fusion.nodes)
            readers = readers - {node} | set(node.users)
            if example(node).dtype == dtype and all(each.users.keys() <= {*after} for each in inside):
                yield fusion

    def _can_fold(self, norm: BatchNorm, node: Node) -> bool:
        operands = norm.mean, norm.variance, norm.weight, norm.bias
        return all(self.effects.is_constant_until(operand, node) for operand in operands)


def _require_shuffle_pays(node: Node, convolution: Convolution) -> None:
    channels, cut = divmod(shape_of(node)[1], convolution.groups)
    require(not cut, node, "takes a pixel's values from several groups")
    require(
        example(node).is_cuda or channels >= _FEWEST_SHUFFLED, node, "leaves too few channels for the CPU's kernels"
    )


def _images_of(node: Node, step: Step) -> set[Node]:
    """What a step on the input reads pixel by pixel. A loader has one value for each sample and channel of the rest."""
    if not isinstance(step, Arithmetic):
        return {step.input}
    tensors = [each for each in step.formula.tensors if each is not step.formula.vector]
    whole = [each for each in tensors if shape_of(each) == shape_of(node)]
    images = {each for each in tensors if any(varies_along(each, node)[2:])} or set(whole[:1])
    require(images and images <= set(whole), node, "reads a smaller array that differs by pixel")
    return images


def _is_batched(node: Node, step: Convolution) -> bool:
    images = is_image(node) and all(is_image(each, once_cast=True) for each in (step.input, step.weight))
    return images and example(node).dim() == example(step.weight).dim()


def find_fusions(chains: Chains, for_inductor: bool) -> list[Fusion]:
    """One for each convolution of a batch of images, in the order in which they will run."""
    finder, convolutions = _Finder(chains, for_inductor), chains.steps.items()
    fusions = [
        finder.fuse(node, step)
        for node, step in convolutions
        if isinstance(step, Convolution) and _is_batched(node, step)
    ]
    return sorted(fusions, key=lambda fusion: chains.effects.position[fusion.result])
