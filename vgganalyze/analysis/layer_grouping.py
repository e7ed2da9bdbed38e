"""Grouping of graph nodes into layers."""

from dataclasses import dataclass
from itertools import groupby

from vgganalyze.graph import ops
from vgganalyze.graph.core import INPUT_DEPENDENT_ROLES, Graph, Node, Value

_PRIMITIVE_OPS = (ops.Elementwise, ops.Reduce, ops.Norm)
_POINTWISE_OPS = (ops.Elementwise, ops.Dropout)


@dataclass(slots=True, eq=False)
class NodeGroup:
    """The nodes of one layer, named after `main_node`. `result` is its last computed value."""

    kind: str
    main_node: Node
    result: Value
    nodes: list[Node]
    index: int = 0  # in execution order
    macs: int = 0
    other_ops: int = 0


def group_nodes(graph: Graph, consumers: dict[Value, list[Node]]) -> list[NodeGroup]:
    """Partition the nodes into groups, in execution order."""
    groups: list[NodeGroup] = []
    group_by_node: dict[Node, NodeGroup] = {}
    producers: dict[Value, NodeGroup] = {}
    positions: set[Value] = set()  # results of position embeddings, which depend on no input
    for node in graph.nodes:
        output = node.outputs[0]
        sources = [x for x in node.inputs if x.role in INPUT_DEPENDENT_ROLES or x in positions]
        is_static = output.role not in INPUT_DEPENDENT_ROLES
        if is_static and (sources or _is_position_embedding(node)):
            positions.update(node.outputs)
        group: NodeGroup | None
        if is_static and not sources and output in positions:
            groups.append(group := NodeGroup("embedding", node, output, [], len(groups)))
        elif _is_auxiliary_node(node, sources):
            # A node that combines two layers' results prepares its consumer's input.
            has_one_producer = len(sources) == 1 or len({*map(producers.get, sources)}) == 1
            joins_producer = has_one_producer and not isinstance(node.op, ops.Pad)
            group = producers.get(sources[0]) if joins_producer else None
        elif group := _find_group_to_join(node, sources, producers, consumers):
            group.result = output
        elif kind := _classify_node(node, sources):
            groups.append(group := NodeGroup(kind, node, output, [], len(groups)))
        if group:
            if not _is_norm_input_cast(node, group, consumers):
                group_by_node[node] = group
            for value in node.outputs:
                producers[value] = group
    for group in groups:
        group.kind = "matmul" if group.kind == "scores" else group.kind  # no second matmul
    if graph.nodes and not groups:
        last = graph.nodes[-1]
        groups.append(NodeGroup(last.op.kind, last, last.output, []))
    if len(group_by_node) < len(graph.nodes):
        _assign_remaining_nodes(graph, group_by_node, consumers, groups[-1])
    for node in graph.nodes:
        group, op, shape = group_by_node[node], node.op, node.outputs[0].shape
        group.nodes.append(node)
        group.macs += op.count_macs(node.in_shapes, shape)
        group.other_ops += op.count_other_ops(node.in_shapes, shape)
    return _merge_atomic_layers(graph, groups) if graph.traits.has_atomic_layers else groups


def _assign_remaining_nodes(
    graph: Graph,
    group_by_node: dict[Node, NodeGroup],
    consumers: dict[Value, list[Node]],
    last_group: NodeGroup,
) -> None:
    """Such a node joins the group of its first consumer, of its module, or else `last_group`."""
    by_scope = {n.scope: group for n, group in group_by_node.items() if n.scope.level == "layer"}
    for node in reversed(graph.nodes):
        if node not in group_by_node:
            users = [consumers[value][0] for value in node.outputs if value in consumers]
            group_by_node[node] = (
                group_by_node[users[0]] if users else by_scope.get(node.scope, last_group)
            )


def _merge_atomic_layers(graph: Graph, groups: list[NodeGroup]) -> list[NodeGroup]:
    """Merge the groups of each Keras layer into one. A softmax activation stays separate."""
    merged: list[NodeGroup] = []
    indices = {value: index for index, node in enumerate(graph.nodes) for value in node.outputs}
    for scope, members in groupby(groups, lambda group: group.main_node.scope):
        run = list(members)
        softmax = (
            [run.pop()] if run[-1].kind == "softmax" and any(g.main_node.macs for g in run) else []
        )
        if scope.level == "layer" and len(run) > 1:
            main = next((g for g in run if g.main_node.macs or g.kind == "embedding"), run[0])
            nodes = [node for g in run for node in g.nodes]
            result = max((g.result for g in run), key=indices.__getitem__)
            macs, other_ops = sum(g.macs for g in run), sum(g.other_ops for g in run)
            run = [NodeGroup(main.kind, main.main_node, result, nodes, 0, macs, other_ops)]
        merged += run + softmax
    return merged


def _is_auxiliary_node(node: Node, sources: list[Value]) -> bool:
    """Whether `node` only moves data or prepares weights, and so starts no layer."""
    op = node.op
    if not sources:
        return not (op.is_product or isinstance(op, ops.Opaque))
    if isinstance(op, ops.Elementwise):
        return op.function in ("copy", "cast") and len(sources) == 1
    if isinstance(op, ops.Concat):
        return len(node.inputs) == 1
    return isinstance(op, ops.Move) and not _is_embedding(node)


def _find_group_to_join(
    node: Node,
    sources: list[Value],
    producers: dict[Value, NodeGroup],
    consumers: dict[Value, list[Node]],
) -> NodeGroup | None:
    op, group = node.op, producers.get(sources[0]) if sources else None
    scope, is_in_norm = node.scope, _is_in_norm_layer(node)
    if is_in_norm or (scope.level == "layer" and isinstance(op, _PRIMITIVE_OPS)):
        # A layer composed of primitive ops, such as a custom norm, stays one group.
        members = [x for x in map(producers.get, sources) if x and x.main_node.scope is scope]
        if members:
            return max(members, key=lambda other: other.index)
    if group is None:
        return None
    if group.kind == "matmul" and isinstance(op, ops.Softmax):
        group.kind = "scores"
        return group
    if group.kind == "scores" and isinstance(op, ops.MatMul):
        group.kind = "attention"
        return group
    is_norm = is_in_norm or isinstance(op, ops.Norm)
    if not (is_norm or isinstance(op, _POINTWISE_OPS)):
        return None
    numel = group.result.numel
    if sources[0].numel != numel or (
        len(sources) > 1 and {*map(producers.get, sources)} != {group}
    ):
        return None
    if is_norm:
        is_only_use = len(consumers[sources[0]]) == 1 and len(consumers.get(group.result, ())) == 1
        return group if is_only_use and group.kind in ("conv", "linear") else None
    return group if node.output.numel == numel else None


def _classify_node(node: Node, sources: list[Value]) -> str | None:
    """Return the kind of layer that `node` starts, or None if it prepares a later layer's input."""
    op = node.op
    if _is_in_norm_layer(node):
        return "lrn" if node.scope.type == "LocalResponseNorm" else "norm"
    if isinstance(op, ops.MatMul):
        return (
            "linear"
            if not node.inputs[0].depends_on_input or not node.inputs[1].depends_on_input
            else "matmul"
        )
    if isinstance(op, ops.Dropout):
        return None
    if isinstance(op, ops.Elementwise):
        if op.function in ops.ACTIVATIONS:
            return "activation"
        if len(set(sources)) > 1:
            return "merge"
        has_parameters = any(value.role in ("parameter", "derived") for value in node.inputs)
        return op.kind if has_parameters else None
    if isinstance(op, ops.Reduce) and op.function in ("mean", "amax") and len(op.dims) > 1:
        return "pool"
    return "embedding" if _is_embedding(node) else op.kind


def _is_in_norm_layer(node: Node) -> bool:
    scope = node.scope
    return "Norm" in scope.type and scope.level == "layer" and not node.op.is_product


def _is_norm_input_cast(node: Node, group: NodeGroup, consumers: dict[Value, list[Node]]) -> bool:
    """Such a cast belongs to the norm that consumes it, and not to the `group` of its producer."""
    return (
        group.main_node.scope is not node.scope
        and _is_in_norm_layer(node)
        and node.op.label == "cast"
        and any(user.scope is node.scope for user in consumers.get(node.output, ())[:1])
    )


def _is_position_embedding(node: Node) -> bool:
    """A table of relative positions belongs to the attention that it biases."""
    return (
        isinstance(node.op, ops.Gather)
        and node.inputs[0].role == "parameter"
        and "Embedding" in node.scope.type
        and node.scope.level == "layer"
        and "rel" not in node.scope.name.rpartition(".")[2]
    )


def _is_embedding(node: Node) -> bool:
    return (
        isinstance(node.op, ops.Gather)
        and not node.inputs[0].depends_on_input
        and node.inputs[1].depends_on_input
    )
