"""The inference passes whose temporary tensors the ops' rules do not describe."""

from collections.abc import Iterable
from itertools import chain

from vgganalyze.config.step import StepConfig
from vgganalyze.graph import ops
from vgganalyze.graph.core import Graph, Value
from vgganalyze.graph.dtypes import DTYPE_BITS


def has_irregular_kernels(graph: Graph, config: StepConfig) -> bool:
    """Whether it has sparse, nested or `torch.ao` operators, or an irregular recurrent loop.

    On the CPU, a recurrent layer's loop differs for a packed sequence and below 32 bits.
    """
    recurrent = [node for node in graph.nodes if isinstance(node.op, ops.Recurrent)]
    if graph.cache is not None or not (recurrent or graph.warning):
        return False
    if unquantized := [node for node in recurrent if not _has_packed_values(graph, node.inputs)]:
        operands = (node.inputs[0] for node in unquantized)
        return not config.device.uses_cudnn and any(
            config.amp or len(x.shape) == 2 or DTYPE_BITS[x.dtype] < 32 for x in operands
        )
    return any(
        isinstance(node.op, ops.ExplicitCost)
        or _has_packed_values(graph, chain(node.inputs, node.outputs))
        for node in graph.nodes
    )


def _has_packed_values(graph: Graph, values: Iterable[Value]) -> bool:
    """The model's code does not see the quantization that `weight_dtypes` describes."""
    return any(x.stored_bytes is not None and x not in graph.weight_dtypes for x in values)
