"""Stacks of 3×3 convolutions, and the single kernel with the same receptive field."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from vgganalyze.analysis.layers import Layer
from vgganalyze.graph import ops
from vgganalyze.graph.core import Node
from vgganalyze.graph.window import Window, WindowAxis


class ConvStack(NamedTuple):
    """Two or more standard 3×3 convolutions, each feeding only the next. Weights exclude biases."""

    layers: tuple[Layer, ...]
    convs: tuple[Node, ...]

    @property
    def kernel(self) -> int:
        """The size of the single kernel with the same receptive field."""
        return 2 * len(self.layers) + 1

    @property
    def channels_in(self) -> int:
        return self.convs[0].in_shapes[1][1]

    @property
    def channels_out(self) -> int:
        return self.convs[-1].in_shapes[1][0]

    @property
    def weights(self) -> int:
        return sum(prod(conv.in_shapes[1]) for conv in self.convs)

    @property
    def macs(self) -> int:
        return sum(conv.macs for conv in self.convs)

    @property
    def nonlinearities(self) -> int:
        return sum(map(_has_activation, self.layers))

    @property
    def inner_bytes(self) -> int:
        """The size of the intermediate feature maps, which a single kernel would not produce."""
        return sum(layer.activation_bytes for layer in self.layers[:-1])

    @property
    def single_window(self) -> Window:
        return tuple(
            WindowAxis(
                kernel=1 + sum(axis.kernel - 1 for axis in axes),
                pad_start=sum(axis.pad_start for axis in axes),
                pad_end=sum(axis.pad_end for axis in axes),
            )
            for axes in zip(*(layer.window or () for layer in self.layers), strict=True)
        )

    @property
    def single_weights(self) -> int:
        return self.channels_out * self.channels_in * self.kernel**2

    @property
    def single_macs(self) -> int:
        return self.single_weights * (self.convs[-1].output.numel // self.channels_out)

    @property
    def single_nonlinearities(self) -> int:
        return int(_has_activation(self.layers[-1]))


class StackTotals(NamedTuple):
    """Metrics summed over stacks. Each field is named after a `ConvStack` property."""

    weights: int
    single_weights: int
    macs: int
    single_macs: int
    nonlinearities: int
    single_nonlinearities: int
    inner_bytes: int


def sum_stacks(stacks: Sequence[ConvStack]) -> StackTotals:
    return StackTotals(*(sum(getattr(s, key) for s in stacks) for key in StackTotals._fields))


def count_equal_width_weights(depth: int) -> tuple[int, int]:
    """Count the weights, over C², of `depth` 3×3 layers and of one kernel, with C channels each.

    >>> count_equal_width_weights(2), count_equal_width_weights(3)
    ((18, 25), (27, 49))
    """
    return depth * 3 * 3, (2 * depth + 1) ** 2


def find_stacks(layers: Sequence[Layer]) -> list[ConvStack]:
    fan_out = Counter(source for layer in layers for source in layer.sources)
    stack_of: dict[Layer, list[Layer]] = {}
    stacks: list[list[Layer]] = []
    for layer in filter(_is_standard_3x3_conv, layers):
        source = layer.sources[0] if len(layer.sources) == 1 else None
        if source and source in stack_of and fan_out[source] == 1 and _is_fed_by(layer, source):
            stack = stack_of[source]
        else:
            stacks.append(stack := [])
        stack.append(layer)
        stack_of[layer] = stack
    return [
        ConvStack(tuple(stack), tuple(layer.main_node for layer in stack if layer.main_node))
        for stack in stacks
        if len(stack) > 1
    ]


def _has_activation(layer: Layer) -> bool:
    return not ops.ACTIVATIONS.isdisjoint(layer.extras)


def _is_standard_3x3_conv(layer: Layer) -> bool:
    op = layer.main_node and layer.main_node.op
    return (
        isinstance(op, ops.Conv)
        and op.groups == 1
        and not op.transposed
        and [(s.kernel, s.stride, s.dilation) for s in op.window] == [(3, 1, 1)] * 2
    )


def _is_fed_by(layer: Layer, source: Layer) -> bool:
    """Whether `layer` takes the entire output of `source`, optionally padded."""
    if not layer.main_node or not source.main_node:
        return False
    consumed, produced = layer.main_node.in_shapes[0], source.main_node.output.shape
    is_uncropped = consumed[-2] >= produced[-2] and consumed[-1] >= produced[-1]
    return is_uncropped and consumed[:-2] == produced[:-2]
