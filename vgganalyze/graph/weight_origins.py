"""The parameter that each view or copy of a weight comes from."""

from vgganalyze.graph import ops
from vgganalyze.graph.core import Graph, Node, Value


def map_weight_origins(graph: Graph) -> dict[Value, Value]:
    """Map each parameter, and each value that only rearranges, selects or casts one, to it.

    The rows that a lookup takes from a table are no weight, unlike the matrices of a stack.
    """
    origins = {value: value for value in graph.state if value.role == "parameter"}
    for node in graph.nodes:
        op, output = node.op, node.output
        moves_data = isinstance(op, ops.Move) or op.label in ("cast", "copy") or output.base
        if moves_data and (isinstance(op, ops.Gather) or not output.depends_on_input):
            weights = [origins[value] for value in node.inputs if value in origins]
            if len(weights) == 1 and not is_table_lookup(node, weights[0]):
                origins.update(dict.fromkeys(node.outputs, weights[0]))
    return origins


def is_table_lookup(node: Node, weight: Value) -> bool:
    return isinstance(node.op, ops.Gather) and len(weight.shape) == 2
