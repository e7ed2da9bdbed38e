"""Per-layer metrics."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vgganalyze.analysis.layer_grouping import NodeGroup
from vgganalyze.analysis.receptive_fields import ReceptiveField, ReceptiveFieldMap
from vgganalyze.graph import ops
from vgganalyze.graph.core import Graph, Node, Scope, UnknownShape, Value
from vgganalyze.graph.window import Window
from vgganalyze.shapes import Shape

WEIGHT_KINDS = ("conv", "linear")
_WINDOW_OPS, _EXTRA_OPS = (ops.Conv, ops.Pool), (ops.Norm, ops.Dropout)


@dataclass(slots=True, eq=False)
class Layer:
    """One row of a summary.

    `kind` is one of conv, linear, pool, lrn, norm, activation, attention, matmul, recurrent,
    embedding, merge, softmax, resize, reduce, elementwise, move, other, uncounted and unused.
    `type` is the framework's class name, if any. `extras` names the ops after the main op, such as
    ("batchnorm", "relu"). `sources` are the layers that produce its inputs. An unused layer has no
    shape and no nodes, and an uncounted one has no shape unless the model file declares it.
    """

    name: str
    kind: str
    block: str = ""
    type: str = ""
    output_shape: Shape | None = None
    params: int = 0
    trainable_params: int = 0
    buffers: int = 0
    macs: int = 0
    other_ops: int = 0
    activation_bytes: int = 0
    receptive_field: ReceptiveField | None = None
    extras: tuple[str, ...] = ()
    sources: tuple[Layer, ...] = field(default=(), repr=False)
    main_node: Node | None = field(default=None, repr=False)
    nodes: tuple[Node, ...] = field(default=(), repr=False)

    @property
    def flops(self) -> int:
        return 2 * self.macs

    @property
    def window(self) -> Window | None:
        op = self.main_node and self.main_node.op
        return op.window if isinstance(op, _WINDOW_OPS) else None

    @property
    def kernel(self) -> Shape | None:
        return tuple([axis.kernel for axis in window]) if (window := self.window) else None

    @property
    def stride(self) -> Shape | None:
        return tuple([axis.stride for axis in window]) if (window := self.window) else None

    def to_dict(self) -> dict[str, Any]:
        window = self.window
        return {
            "name": self.name,
            "kind": self.kind,
            "block": self.block,
            "type": self.type or None,
            "kernel": [axis.kernel for axis in window] if window else None,
            "stride": [axis.stride for axis in window] if window else None,
            "extras": list(self.extras),
            "output_shape": None if self.output_shape is None else list(self.output_shape),
            "params": self.params,
            "trainable_params": self.trainable_params,
            "buffers": self.buffers,
            "macs": self.macs,
            "flops": self.flops,
            "other_ops": self.other_ops,
            "activation_bytes": self.activation_bytes,
            "receptive_field": self.receptive_field and self.receptive_field.to_dict(),
        }


def is_uncounted(layers: Iterable[Layer | None]) -> bool:
    """Whether any layer is uncounted, which makes their total MACs a lower bound."""
    return any(layer and layer.kind == "uncounted" for layer in layers)


def has_unknown_shapes(layers: Iterable[Layer | None]) -> bool:
    """Whether any output shape is unknown, which makes their total bytes a lower bound."""
    return any(layer and layer.main_node and layer.output_shape is None for layer in layers)


def make_layers(graph: Graph, groups: list[NodeGroup], fields: ReceptiveFieldMap) -> list[Layer]:
    """Return a layer for each node group, then one for each module with unused parameters."""
    layers: list[Layer] = []
    unassigned = dict.fromkeys(graph.state)
    producers: dict[Value, Layer] = {}
    counts: Counter[str] = Counter()
    named_scopes: set[Scope] = set()
    for group in groups:
        scope = group.main_node.scope
        is_module = scope.level == "layer" and scope not in named_scopes
        named_scopes.add(scope)
        name = scope.name if is_module else _derive_name(group.main_node, group.kind)
        layer = Layer(
            _make_unique_name(name, counts),
            group.kind,
            type=scope.type if is_module else "",
            output_shape=get_known_shape(_get_reported_output(group), graph),
            macs=group.macs,
            other_ops=group.other_ops,
            activation_bytes=group.result.nbytes,
            receptive_field=fields.get_field(group.result),
            extras=_list_extras(group),
            main_node=group.main_node,
            nodes=tuple(group.nodes),
        )
        sources: dict[Layer, None] = {}
        for node in group.nodes:
            for value in node.inputs:
                if value in unassigned:
                    del unassigned[value]
                    _assign_state(layer, value)
                elif (source := producers.get(value)) and source is not layer:
                    sources[source] = None
            for value in node.outputs:
                producers[value] = layer
        layer.sources = tuple(sources)
        layers.append(layer)
    return layers + _assign_unused_state(list(unassigned), layers, counts)


def _derive_name(head: Node, kind: str) -> str:
    """Name an op that has no module after the owner of its weight, or else after its label."""
    prefix = head.scope.name and head.scope.name + "."
    if isinstance(head.op, ops.Conv | ops.Linear):
        weight = head.inputs[1].storage.name
        if weight.startswith(prefix) and (owner := re.fullmatch(r"(.+)[._]weight", weight)):
            return owner[1]
    return prefix + (kind if isinstance(head.op, ops.MatMul) else head.op.label)


def get_known_shape(value: Value, graph: Graph) -> Shape | None:
    is_unknown = graph.traits.has_unknown_shapes and isinstance(value.shape, UnknownShape)
    return None if is_unknown else value.shape


def _get_reported_output(group: NodeGroup) -> Value:
    """Return the output as the layer's module returns it, before any later permute or flatten."""
    scope, numel = group.main_node.scope, group.result.numel
    if scope.level == "layer" and scope.type:
        last = [node for node in group.nodes if node.scope is scope][-1].output
        if last is group.result or last.numel == numel:
            return last
    output = group.main_node.output
    return group.result if group.kind == "attention" or output.numel != numel else output


def _list_extras(group: NodeGroup) -> tuple[str, ...]:
    return tuple({
        node.op.label: None
        for node in group.nodes
        if node is not group.main_node
        and (isinstance(node.op, _EXTRA_OPS) or node.op.label in ops.ACTIVATIONS)
        and node.output.depends_on_input
    })  # fmt: skip


def _make_unique_name(name: str, counts: Counter[str]) -> str:
    counts[name] = count = counts.get(name, 0) + 1
    return name if count == 1 else _make_unique_name(f"{name}#{count}", counts)


def _assign_state(layer: Layer, value: Value) -> None:
    if value.role == "buffer":
        layer.buffers += value.numel
    else:
        layer.params += (numel := value.numel)
        layer.trainable_params += numel * value.trainable


def _assign_unused_state(
    values: list[Value], layers: list[Layer], counts: Counter[str]
) -> list[Layer]:
    """Assign unused buffers to their module's layer; return new layers for all other `values`."""
    owner_layers: dict[str, Layer] = {}
    for layer in reversed(layers if values else []):
        for node in layer.nodes:
            owner_layers[node.scope.name] = layer
            for value in node.inputs:
                if value.role == "buffer":
                    owner_layers[value.name.rpartition(".")[0]] = layer
    unused: dict[str, Layer] = {}
    for value in values:
        owner = value.name.rpartition(".")[0]
        target = owner_layers.get(owner) if value.role == "buffer" else None
        if target is None:
            name = owner if owner and owner not in counts else value.name
            target = unused.setdefault(name, Layer(name, "unused"))
        _assign_state(target, value)
    for layer in unused.values():
        layer.name = _make_unique_name(layer.name, counts)
    return list(unused.values())
