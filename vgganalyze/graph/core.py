"""Values, nodes and the graph.

Treat all of them as immutable. Values and nodes are not frozen only because a frozen dataclass
takes three times as long to construct, and a graph has thousands of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Literal, NamedTuple

from vgganalyze.graph.dtypes import DTYPE_BITS
from vgganalyze.shapes import Shape

if TYPE_CHECKING:
    from vgganalyze.graph.ops import Op


class UnknownShape(tuple[int, ...]):
    """A shape with no elements that is not an empty tensor's. Test for it with `isinstance`."""


UNKNOWN_SHAPE: Shape = UnknownShape((0,))  # an opaque op's output shape, if the file declares none

_ID_DTYPES = ("int32", "int64")

# An "activation" depends on an input. A "derived" value depends on parameters but on no input
# (a transposed weight), and a "constant" on neither.
Role = Literal["input", "activation", "parameter", "derived", "buffer", "constant"]
INPUT_DEPENDENT_ROLES = ("activation", "input")
GradFlags = Sequence[bool]  # whether each input of a node needs a gradient


@dataclass(slots=True, eq=False)
class Value:
    """Tensor metadata. A view or an in-place result has a `base`, which owns its storage.

    `shape` is the logical shape. A sparse or packed tensor gives its size in `stored_bytes`.
    """

    shape: Shape
    dtype: str
    role: Role
    name: str = ""
    base: Value | None = None
    trainable: bool = False
    stored_bytes: int | None = None

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.stored_bytes is not None:
            return self.stored_bytes
        return (prod(self.shape) * DTYPE_BITS[self.dtype] + 7) // 8

    @property
    def storage(self) -> Value:
        return self.base or self

    @property
    def depends_on_input(self) -> bool:
        return self.role in INPUT_DEPENDENT_ROLES


@dataclass(slots=True, eq=False)
class Scope:
    """One call of a named submodule. The root has no parent and an empty `name`.

    A "layer" has no submodules, and a "module" has some. A "block" is a module that is always shown
    as one block, whatever its size. `type` is the framework's class name, if any.
    """

    name: str
    level: Literal["layer", "module", "block"]
    parent: Scope | None = None
    type: str = ""


@dataclass(slots=True, eq=False)
class Node:
    """One application of an op. `in_shapes` are the shapes of its `inputs`."""

    op: Op
    inputs: tuple[Value, ...]
    in_shapes: list[Shape]
    outputs: tuple[Value, ...]
    scope: Scope

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def macs(self) -> int:
        return self.op.count_macs(self.in_shapes, self.outputs[0].shape)

    @property
    def other_ops(self) -> int:
        return self.op.count_other_ops(self.in_shapes, self.outputs[0].shape)


class GraphTraits(NamedTuple):
    """The conventions that a reader's graphs follow. The defaults are PyTorch's."""

    # The module of `runtime/verify/` that executes the model.
    runtime: str = "pytorch"
    # The model is a layer list, not code: each layer is one node, its blocks are its stages, its
    # activations are implied, and running it means building a module from the graph.
    is_declarative: bool = False
    # Images are channels-first, and batch norm has a `num_batches_tracked` buffer.
    has_pytorch_layout: bool = True
    # The reader knows each input's batch axis, so `--batch` never resizes a time axis.
    declares_batch_axis: bool = False
    # A final softmax belongs to the loss, which takes logits.
    trains_on_logits: bool = False
    # Each framework layer is one row, under its class name, whatever operators it runs.
    has_atomic_layers: bool = False
    # The framework's own parameter count includes buffers.
    counts_buffers_as_params: bool = False
    # A value's shape may be `UNKNOWN_SHAPE`.
    has_unknown_shapes: bool = False


@dataclass(frozen=True, eq=False)
class Graph:
    """A model at fixed input shapes, with its nodes in execution order.

    `name` is the MODEL argument with its edits ("D+gap"), and `title` the display name
    ("VGG16+gap"). `state` holds every parameter and buffer, used or not. `last_reference_index`
    maps a storage that the model's code references after its last use to the index of the last node
    that it outlives. `notes` state the reader's assumptions, and `warning` qualifies every metric.

    `cache` holds the tensors of the KV cache that the pass returns, and is None if it returns none.
    If it is known how they grow, `cache_windows` has the most tokens that each one holds, which is
    None without a bound and 0 for a fixed state.
    `context_length` is the most tokens that the model is made for. `weight_dtypes` gives the stored
    dtype of each quantized weight, whose own `dtype` is the one that it is computed in.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    state: tuple[Value, ...]
    traits: GraphTraits = GraphTraits()  # noqa: RUF009 (immutable)
    name: str = ""
    title: str = ""
    preset: str | None = None
    edits: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    warning: str = ""
    last_reference_index: Mapping[Value, int] = field(default_factory=dict)
    cache: tuple[Value, ...] | None = None
    cache_windows: tuple[int | None, ...] = ()
    context_length: int | None = None
    weight_dtypes: Mapping[Value, str] = field(default_factory=dict)

    @property
    def token_inputs(self) -> list[Value]:
        """The inputs that hold token ids: by name, or else a first input of integer sequences."""
        named = [value for value in self.inputs if value.name.endswith("input_ids")]
        return named or [x for x in self.inputs[:1] if len(x.shape) == 2 and x.dtype in _ID_DTYPES]

    def map_consumers(self) -> dict[Value, list[Node]]:
        """Map each value to the nodes that take it as an input, in execution order."""
        consumers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                consumers.setdefault(value, []).append(node)
        return consumers
