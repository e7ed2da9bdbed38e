"""Detection of consecutive linear layers with no nonlinearity, which one layer could replace."""

from vgganalyze.analysis.cached_analysis import Analysis
from vgganalyze.analysis.layers import Layer
from vgganalyze.graph import ops
from vgganalyze.graph.core import Node

_AFFINE_FUNCTIONS = ("add", "sub", "rsub", "mul", "div", "neg", "copy", "cast")


def find_linear_runs(analysis: Analysis) -> list[list[Layer]]:
    """Return each run of two or more layers whose intermediate values have a single consumer."""
    linear_layers = {
        layer.main_node: layer
        for layer in analysis.layers
        if layer.main_node and layer.kind == "linear"
    }
    if len(linear_layers) < 2:
        return []
    consumers, outputs = analysis.consumers, set(analysis.graph.outputs)
    run_by_node: dict[Node, list[Layer]] = {}
    runs: list[list[Layer]] = []
    for node, layer in linear_layers.items():
        if (run := run_by_node.get(node)) is None:
            runs.append(run := [])
        run.append(layer)
        while node.output not in outputs and len(users := consumers.get(node.output, [])) == 1:
            node = users[0]
            if node in linear_layers:
                run_by_node[node] = run
            if node in linear_layers or not _is_affine(node):
                break
    return [run for run in runs if len(run) > 1]


def _is_affine(node: Node) -> bool:
    op, is_dynamic = node.op, [value.depends_on_input for value in node.inputs]
    if isinstance(op, ops.Elementwise):
        divides_by_input = op.function == "div" and not is_dynamic[0]
        return op.function in _AFFINE_FUNCTIONS and sum(is_dynamic) == 1 and not divides_by_input
    if isinstance(op, ops.Norm):
        return op.style == "batch"
    return isinstance(op, ops.Dropout | ops.Reshape | ops.Permute)
