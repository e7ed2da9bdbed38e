"""Graph passes that insert what a step adds: casts, active dropout, adapters and the loss."""

from collections.abc import Collection
from math import prod
from typing import NamedTuple

from vgganalyze.analysis.step.lora import find_adapted_nodes
from vgganalyze.config.step import StepConfig
from vgganalyze.graph import ops
from vgganalyze.graph.builder import GraphBuilder
from vgganalyze.graph.class_axis import find_class_axis
from vgganalyze.graph.core import Graph, Node, Value
from vgganalyze.graph.dtypes import DTYPE_BITS, is_differentiable, is_float
from vgganalyze.graph.ops.base import replace_dim

_CAST = ops.Elementwise("cast")
_NLL_LOSS = ops.ZeroMacOp("nll_loss")


class StepGraph(NamedTuple):
    """`origin` maps each node to the model node that it derives from. Loss nodes are absent.

    `trainable` holds the parameters that require a gradient.
    """

    graph: Graph
    origin: dict[Node, Node]
    trainable: Collection[Value] = ()


def build_step_graph(graph: Graph, config: StepConfig, frozen: Collection[Value]) -> StepGraph:
    if not config.train and not config.amp:
        return StepGraph(graph, {node: node for node in graph.nodes})
    nodes, outputs = graph.nodes, graph.outputs
    ends_in_softmax = bool(nodes) and isinstance(nodes[-1].op, ops.Softmax)
    if config.train and ends_in_softmax and graph.traits.trains_on_logits:
        outputs = tuple(nodes[-1].inputs[0] if v is nodes[-1].output else v for v in outputs)
        nodes = nodes[:-1]  # the loss takes logits
    builder = _StepGraphBuilder(graph, config, frozen)
    indices = [builder.rewrite_node(node) for node in nodes] or [0]
    last = len(indices) - 1
    for value, index in graph.last_reference_index.items():
        builder.extend_lifetime(builder.get_value(value), indices[min(max(index, 0), last)])
    results = [builder.get_value(value) for value in outputs]
    if config.train:
        candidates = [v for v in outputs if is_float(v.dtype) and v.depends_on_input]
        losses = [builder.get_value(v) for v in candidates if not v.shape][:1] or [
            builder.add_loss(builder.get_value(v), find_class_axis(graph, v)) for v in candidates
        ]
        for value in results:  # the step drops the outputs once it has the loss
            builder.extend_lifetime(value, len(builder.nodes))
        results = losses
    for value in builder.cast_cache.values():
        builder.extend_lifetime(value, len(builder.nodes))
    cache = graph.cache and tuple(map(builder.get_value, graph.cache))
    return StepGraph(
        builder.build_graph(
            results, traits=graph.traits, last_reference_index=builder.last_uses, cache=cache
        ),
        builder.origin,
        builder.trainable,
    )


class _StepGraphBuilder(GraphBuilder):
    def __init__(self, graph: Graph, config: StepConfig, frozen: Collection[Value]) -> None:
        super().__init__()
        self.inputs, self.state = list(graph.inputs), list(graph.state)
        self.config, self.frozen = config, frozen
        self.value_map: dict[Value, Value] = {}
        self.cast_cache: dict[Value, Value] = {}  # autocast caches each trainable weight's cast
        self.origin: dict[Node, Node] = {}
        self.last_uses: dict[Value, int] = {}
        self.adapters: dict[Value, tuple[Value, Value]] = {}
        self.adapted_nodes: set[Node] = set()
        self.trainable: set[Value] = set()
        scores = {
            node.inputs[0].storage for node in graph.nodes if node.op.label.startswith("nll_loss")
        }
        self.cross_entropy_nodes = {
            node
            for node in graph.nodes
            if isinstance(node.op, ops.Softmax) and node.output in scores
        }
        if config.lora_rank:
            self.adapted_nodes = find_adapted_nodes(graph, config.lora_rank)
        else:
            self.trainable = {v for v in graph.state if v.trainable and is_differentiable(v.dtype)}
            self.trainable.difference_update(frozen)

    def get_value(self, model_value: Value) -> Value:
        return self.value_map.get(model_value, model_value)

    def extend_lifetime(self, value: Value, index: int) -> None:
        """Keep `value` referenced at least until the node at `index` has run."""
        self.last_uses[value.storage] = max(self.last_uses.get(value.storage, 0), index)

    def rewrite_node(self, node: Node) -> int:
        """Add `node`, with its casts and its adapter, and return the index of the last of them."""
        start, op = len(self.nodes), node.op
        operands = [self.get_value(value) for value in node.inputs]
        if node in self.cross_entropy_nodes:
            inputs = self._autocast_logits(operands)
        else:  # autocast skips in-place and `out=` calls
            inputs = operands if node.output.base else self._autocast_inputs(op, operands)
        base = node.output.base and self.get_value(node.output.base)
        if self.config.train and isinstance(op, ops.Dropout) and op.rate and not op.in_place:
            base = None
        if base and node.inputs and node.inputs[0].storage is node.output.base:
            base = inputs[0]
        result_dtype = base.dtype if base else self._promote_dtypes(op, inputs)
        results = [
            (value.shape, result_dtype if result_dtype and is_float(value.dtype) else value.dtype)
            for value in node.outputs
        ]
        outputs = self.record_op(op, inputs, results, base)
        for old, new in zip(node.outputs, outputs, strict=True):
            if old.base is not node.output.base:  # each `out=` tensor has its own storage
                new.base = old.base and self.get_value(old.base).storage
        if self.config.lora_rank and node in self.adapted_nodes:
            adapter = self._get_adapter(node, self.config.lora_rank)
            outputs = (self._apply_adapter(operands[0], outputs[0], *adapter), *outputs[1:])
        for value in operands if inputs is not operands else ():  # the caller references them
            self.extend_lifetime(value, len(self.nodes) - 1)
        self.value_map.update(zip(node.outputs, outputs, strict=True))
        self.origin.update(dict.fromkeys(self.nodes[start:], node))
        return len(self.nodes) - 1

    def add_loss(self, logits: Value, class_axis: int) -> Value:
        """Add cross-entropy over `class_axis` of `logits`, with class indices as the target."""
        shape = logits.shape
        if class_axis != 1:
            matrix_shape = (prod(replace_dim(shape, class_axis)), shape[class_axis])
            logits = self.add_op(ops.Reshape(matrix_shape), logits, alias=True)
        (logits,) = self._autocast_logits([logits])
        target = self.add_input(replace_dim(logits.shape, 1), "int64", "target")
        scores = self.add_op(ops.Softmax(1, log=True), logits)
        inputs = self._autocast_inputs(_NLL_LOSS, [scores, target])
        self.extend_lifetime(logits, len(self.nodes))
        return self.record_op(_NLL_LOSS, inputs, [((), inputs[0].dtype)])[0]

    def _get_adapter(self, node: Node, rank: int) -> tuple[Value, Value]:
        """The two matrices of the layer that `node` applies. `--freeze` covers them too."""
        x, weight = node.inputs[0], node.inputs[1].storage
        if weight not in self.adapters:
            self.adapters[weight] = (
                self.add_parameter(f"{weight.name}.lora_A", (rank, x.shape[-1]), "float32"),
                self.add_parameter(
                    f"{weight.name}.lora_B", (node.output.shape[-1], rank), "float32"
                ),
            )
            self.trainable.update(() if weight in self.frozen else self.adapters[weight])
        return self.adapters[weight]

    def _apply_adapter(self, x: Value, result: Value, down: Value, up: Value) -> Value:
        """Add the operators of peft's layer: `result + up(down(x.float())) * scaling`."""
        linear = ops.Linear()
        update = upcast = self._cast_value(x, "float32")
        for weight in (down, up):
            update = self.add_op(linear, *self._autocast_inputs(linear, [update, weight]))
        update = self.add_op(ops.Elementwise("mul"), update)
        total = self.add_op(ops.Elementwise("add"), result, update, dtype=update.dtype)
        total = self._cast_value(total, result.dtype)
        for value in (x, upcast):
            self.extend_lifetime(value, len(self.nodes) - 1)
        return total

    def _autocast_inputs(self, op: ops.Op, inputs: list[Value]) -> list[Value]:
        dtype = self._get_autocast_dtype(op)
        return [self._cast_value(value, dtype) for value in inputs] if dtype else inputs

    def _autocast_logits(self, inputs: list[Value]) -> list[Value]:
        """`cross_entropy` passes its input's dtype to `log_softmax`, which autocast respects."""
        if self.config.amp and "cross_entropy_loss" in self.config.device.float32_autocast_ops:
            return [self._cast_value(value, "float32") for value in inputs]
        return inputs

    def _get_autocast_dtype(self, op: ops.Op) -> str | None:
        if not self.config.amp or op.autocasts_to_low_precision:
            return self.config.amp
        return "float32" if op.autocast_name in self.config.device.float32_autocast_ops else None

    def _promote_dtypes(self, op: ops.Op, inputs: list[Value]) -> str | None:
        """Return the promoted result dtype, which autocast may change by casting `inputs`."""
        if not self.config.amp or op.label == "cast":
            return None
        operands = inputs[:1] if isinstance(op, ops.Norm) else inputs
        floats = [value for value in operands if is_float(value.dtype)]
        floats = [value for value in floats if value.shape] or floats  # a scalar does not promote
        return max((value.dtype for value in floats), key=DTYPE_BITS.__getitem__, default=None)

    def _cast_value(self, value: Value, dtype: str) -> Value:
        if not is_float(value.dtype) or value.dtype in (dtype, "float64"):
            return value
        if value in self.cast_cache and self.cast_cache[value].dtype == dtype:
            return self.cast_cache[value]
        cast = self.add_op(_CAST, value, dtype=dtype)
        if value in self.trainable and dtype == self.config.amp:
            self.cast_cache[value] = cast
        return cast
