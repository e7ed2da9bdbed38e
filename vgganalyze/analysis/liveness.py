"""Liveness analysis: the activation bytes that are live after each node of a forward pass."""

from itertools import accumulate
from typing import NamedTuple

from vgganalyze.devices import CUDA, Device
from vgganalyze.graph.core import Graph, Node, Value


class ActivationPeak(NamedTuple):
    nbytes: int
    node: Node | None


def compute_lifetimes(graph: Graph) -> dict[Value, tuple[int, int]]:
    """Map each input and computed storage to the first and last node index at which it is live.

    The caller references the inputs throughout, and each output from its creation onward.
    """
    end = max(len(graph.nodes) - 1, 0)
    first = dict.fromkeys(graph.inputs, 0)
    last: dict[Value, int] = {}
    for index, node in enumerate(graph.nodes):
        for value in node.inputs:
            last[value.base or value] = index
        for value in node.outputs:
            if value.base is None:
                first[value] = last[value] = index
    for value, index in graph.last_reference_index.items():
        if value in first and index > last.get(value, 0):
            last[value] = min(index, end)
    for value in graph.inputs + graph.outputs:
        last[value.storage] = end
    return {value: (start, last[value]) for value, start in first.items()}


def compute_live_bytes(graph: Graph) -> list[int]:
    """Return the live bytes after each node, before its inputs are freed, excluding weights."""
    deltas = [0] * (max(len(graph.nodes), 1) + 1)
    for value, (first, last) in compute_lifetimes(graph).items():
        deltas[first] += (nbytes := value.nbytes)
        deltas[last + 1] -= nbytes
    return list(accumulate(deltas[:-1]))


def add_overhead_bytes(graph: Graph, live: list[int], device: Device = CUDA) -> list[int]:
    """Return `live` plus constant bytes and each node's workspace, such as max-pool indices."""
    constants, pairs = count_constant_bytes(graph), zip(graph.nodes, live, strict=False)
    return [
        constants + size + node.op.get_workspace_bytes(node, device) for node, size in pairs
    ] or live


def count_constant_bytes(graph: Graph) -> int:
    """Sum the tensors that the model uses without registering them, such as a mask attribute."""
    used = {v for node in graph.nodes for v in node.inputs if v.role == "constant" and not v.base}
    if used:
        used.difference_update(value for node in graph.nodes for value in node.outputs)
    return sum(value.nbytes for value in used)


def find_inference_peak(graph: Graph, live: list[int]) -> ActivationPeak:
    peak_bytes = max(live)
    return ActivationPeak(peak_bytes, graph.nodes[live.index(peak_bytes)] if graph.nodes else None)
