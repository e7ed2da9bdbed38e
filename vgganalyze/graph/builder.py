"""The graph builder that every reader and transform uses."""

from collections.abc import Sequence
from typing import Any

from vgganalyze.graph.core import Graph, Node, Role, Scope, Value
from vgganalyze.graph.ops import Op
from vgganalyze.shapes import Shape


class GraphBuilder:
    """Collects nodes in execution order. Each new node belongs to the current `scope`."""

    def __init__(self) -> None:
        self.root = self.scope = Scope("", "module")
        self.inputs: list[Value] = []
        self.state: list[Value] = []
        self.nodes: list[Node] = []

    def add_input(self, shape: Shape, dtype: str, name: str = "input") -> Value:
        self.inputs.append(value := Value(shape, dtype, "input", name))
        return value

    def add_parameter(self, name: str, shape: Shape, dtype: str, trainable: bool = True) -> Value:
        self.state.append(value := Value(shape, dtype, "parameter", name, None, trainable))
        return value

    def add_buffer(self, name: str, shape: Shape, dtype: str) -> Value:
        self.state.append(value := Value(shape, dtype, "buffer", name))
        return value

    def add_op(self, op: Op, *inputs: Value, dtype: str = "", alias: bool = False) -> Value:
        """Append a node for `op`, and infer its output shape.

        The output has the first input's dtype unless `dtype` is set. With `alias`, it shares that
        input's storage, as the result of a view or an in-place op does.
        """
        shapes, first_input = [value.shape for value in inputs], inputs[0]
        shape, dtype = op.infer_shape(shapes), dtype or first_input.dtype
        return self.add_node(op, inputs, shapes, shape, dtype, first_input if alias else None)

    def add_node(
        self, op: Op, inputs: Sequence[Value], in_shapes: list[Shape], shape: Shape, dtype: str,
        alias: Value | None,
    ) -> Value:  # fmt: skip
        """Append a node with one output, which shares the storage of `alias`."""
        output = Value(shape, dtype, _infer_role(inputs), "", alias and (alias.base or alias))
        self.nodes.append(Node(op, tuple(inputs), in_shapes, (output,), self.scope))
        return output

    def record_op(
        self,
        op: Op,
        inputs: Sequence[Value],
        output_specs: Sequence[tuple[Shape, str]],
        alias: Value | None = None,
    ) -> tuple[Value, ...]:
        """Append a node whose outputs the reader has observed, as (shape, dtype) pairs."""
        role, base = _infer_role(inputs), alias.storage if alias else None
        outputs = tuple([Value(shape, dtype, role, "", base) for shape, dtype in output_specs])
        shapes = [value.shape for value in inputs]
        self.nodes.append(Node(op, tuple(inputs), shapes, outputs, self.scope))
        return outputs

    def build_graph(self, outputs: Sequence[Value], **metadata: Any) -> Graph:
        """Return the graph. `metadata` sets its remaining fields."""
        return Graph(
            tuple(self.inputs), tuple(outputs), tuple(self.nodes), tuple(self.state), **metadata
        )


def _infer_role(inputs: Sequence[Value]) -> Role:
    role: Role = "constant"
    for value in inputs:
        if value.role == "activation" or value.role == "input":
            return "activation"
        if value.role == "parameter" or value.role == "derived":
            role = "derived"
    return role
