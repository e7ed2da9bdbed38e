"""The batch axis, which is the second in PyTorch's default layout for sequences."""

from vgganalyze.analysis.receptive_fields import propagate_fields
from vgganalyze.graph.core import Graph, Value
from vgganalyze.receptive_field.propagation import Field


def is_sequence_first(graph: Graph) -> bool:
    """Whether the first recurrent or attention op runs along axis 0 of the first input."""
    value = next(iter(graph.inputs), None)
    if value is None or len(value.shape) not in (2, 3) or value.shape[0] == 1:
        return False
    if not any(node.op.get_sequence_axis(node) for node in graph.nodes):
        return False
    fields: dict[Value, Field | None] = {value: Field.from_image(value.shape, (0,))}
    for node in graph.nodes:
        if (axis := node.op.get_sequence_axis(node)) and (
            field := fields.get(node.inputs[axis[0]])
        ):
            return field.uses_dim(axis[1])
        propagate_fields(fields, node)
    return False


def find_batch_size(graph: Graph) -> int:
    """The size of the first input's batch axis, or 1 if it has a single axis or none."""
    shape = graph.inputs[0].shape if graph.inputs else ()
    is_second_axis = not graph.traits.declares_batch_axis and is_sequence_first(graph)
    return shape[is_second_axis] if len(shape) > 1 else 1
