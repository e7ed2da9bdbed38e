"""Derivation of a layer's metrics, by evaluating the ops' formulas on `IntExpr` values."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from vgganalyze.analysis.cached_analysis import Analysis
from vgganalyze.analysis.explain.biases import find_biases
from vgganalyze.analysis.explain.expression import IntExpr, format_expr, to_exprs
from vgganalyze.analysis.layers import Layer, get_known_shape
from vgganalyze.formatting import format_bytes, format_list, format_shape
from vgganalyze.graph import ops
from vgganalyze.graph.core import Node, Value
from vgganalyze.graph.dtypes import DTYPE_BITS
from vgganalyze.graph.window import WindowAxis

_AXIS_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


class DerivationStep(NamedTuple):
    """`working` is the expression, `rule` describes its operands, and `value` may be unknown."""

    label: str
    working: str
    rule: str
    value: float | None


def derive_layer_metrics(analysis: Analysis, layer: Layer) -> list[DerivationStep]:
    """Derive the layer's output size, parameters, MACs, receptive field and bytes."""
    if layer.main_node is None:
        return [
            DerivationStep(
                "Parameters", f"{layer.params:,}", "never used in this pass", layer.params
            )
        ]
    return [
        *_derive_output_size(analysis, layer, layer.main_node),
        _derive_parameters(analysis, layer),
        *_derive_operations(layer),
        *_derive_receptive_field(analysis, layer, layer.main_node),
        _derive_bytes(layer, layer.main_node),
    ]


def format_input_shapes(analysis: Analysis, main_node: Node) -> str:
    values = [
        _find_original_input(analysis, main_node, v) for v in main_node.inputs if v.depends_on_input
    ]
    shapes = [get_known_shape(value, analysis.graph) for value in values]
    return format_list(
        ["an unknown shape" if shape is None else format_shape(shape) for shape in shapes]
    )


def _find_original_input(analysis: Analysis, main_node: Node, value: Value) -> Value:
    """Return `value` before the layer's own permutes and padding: channels-last, in Keras."""
    if main_node.scope.level != "layer" or not main_node.scope.type:
        return value
    received = value
    while (node := analysis.producers.get(received)) and node.scope is main_node.scope:
        if not isinstance(node.op, ops.Permute | ops.Pad):
            return value
        received = node.inputs[0]
    return received


def _label_axes(label: str, steps: list[DerivationStep]) -> list[DerivationStep]:
    """Label one step for each axis, or return a single step if all are equal."""
    if len(set(steps)) == 1:
        return [steps[0]._replace(label=label)]
    names = _AXIS_NAMES.get(len(steps)) or [f"axis {i}" for i in range(len(steps))]
    return [s._replace(label=f"{label}, {name}") for s, name in zip(steps, names, strict=True)]


def _derive_output_size(analysis: Analysis, layer: Layer, main_node: Node) -> list[DerivationStep]:
    op, sources = main_node.op, format_input_shapes(analysis, main_node) or "weights"
    if layer.output_shape is None:
        return [
            DerivationStep("Shape", f"{sources} → unknown", "the file does not declare it", None)
        ]
    if not isinstance(op, ops.Conv | ops.Pool):
        expression = f"{sources} → {format_shape(layer.output_shape)}"
        return [DerivationStep("Shape", expression, "", prod(layer.output_shape))]
    steps, sides = [], to_exprs(main_node.in_shapes[0][-len(op.window) :])
    for axis, side in zip(op.window, sides, strict=True):
        kernel = "kernel"
        if axis.dilation > 1:
            axis, kernel = WindowAxis(*to_exprs(axis)), "dilated kernel"
        rule = f"from the input, its padding, the {kernel} and the stride"
        if isinstance(op, ops.Conv) and op.transposed:
            length = axis.infer_transposed_size(side)
            rule = f"from the input, the stride, the {kernel} and the padding"
        elif isinstance(op, ops.Pool) and op.ceil:
            length, rule = axis.infer_size(side, ceil=True), f"{rule}, rounding up"
        else:
            length = axis.infer_size(side)
        steps.append(DerivationStep("", format_expr(length), rule, int(length)))
    return _label_axes("Output size", steps)


def _derive_parameters(analysis: Analysis, layer: Layer) -> DerivationStep:
    consumers: dict[Value, Node] = {}
    for node in layer.nodes:
        for value in node.inputs:
            if value.role == "parameter":
                consumers.setdefault(value, node)
    rule = ""
    if (shared := sum(value.numel for value in consumers) - layer.params) > 0:
        owners = {
            value: analysis.layer_by_node[analysis.consumers[value][0]] for value in consumers
        }
        names = dict.fromkeys(owner.name for owner in owners.values() if owner is not layer)
        rule = f"apart from {shared:,} that are shared, and counted in {format_list(list(names))}"
        consumers = {value: node for value, node in consumers.items() if owners[value] is layer}
    bias_values, parts = find_biases(layer), []
    for value, node in consumers.items():
        suffix = "s" * (value.numel != 1)
        if value in bias_values:
            parts.append(f"{value.numel:,} bias{'es' * (value.numel != 1)}")
        elif isinstance(node.op, ops.Norm):
            role = "scale" if value is node.inputs[1] else "shift"
            parts.append(f"{value.numel:,} {node.op.label} {role}{suffix}")
        else:
            parts.append(f"{format_expr(_factor_weight_count(value, layer))} weight{suffix}")
    total = f" = {layer.params:,}" * (len(parts) > 1)
    return DerivationStep("Parameters", " + ".join(parts) + total or "0", rule, layer.params)


def _factor_weight_count(value: Value, layer: Layer) -> int:
    """Return weights per filter times the filter count, whatever the framework's weight layout."""
    main_node, shape = layer.main_node, value.shape
    if main_node and len(main_node.inputs) > 1 and main_node.inputs[1].storage is value:
        if isinstance(main_node.op, ops.MatMul):
            shape = main_node.in_shapes[1][::-1]
        elif isinstance(main_node.op, ops.Conv):
            shape = main_node.in_shapes[1]
    if len(shape) < 2 or prod(shape) != value.numel:
        return value.numel
    if not (main_node and any(v.storage is value for v in main_node.inputs) and main_node.macs):
        return prod(to_exprs(shape))  # no filters: an embedding table, scale or offset
    fan_in = prod(to_exprs(shape[1:]))
    return fan_in.parenthesize() * shape[0] if isinstance(fan_in, IntExpr) else fan_in


def _derive_operations(layer: Layer) -> Iterator[DerivationStep]:
    if layer.kind == "uncounted":
        yield DerivationStep(
            "MACs", "unknown", "this operator has no rule, so the totals omit it", None
        )
        return
    macs: int = 0
    other_terms, bias_set = [], find_biases(layer)
    for node in layer.nodes:
        shapes, out = list(map(to_exprs, node.in_shapes)), to_exprs(node.output.shape)
        if node.macs:
            macs += node.op.count_macs(shapes, out)
        if node.other_ops:
            is_bias = isinstance(node.op, ops.Conv | ops.Linear) or (
                node.op.label == "add" and any(value.storage in bias_set for value in node.inputs)
            )
            purpose = "the bias" if is_bias else node.op.label
            count = node.op.count_other_ops(shapes, out)
            is_main = node is layer.main_node and not node.macs
            is_expanded = is_main and not isinstance(node.op, ops.AdaptivePool)
            text = format_expr(count) if is_expanded else f"{count:,}"
            other_terms.append(f"{text} for {purpose}")
    rule = layer.main_node.op.mac_formula if layer.main_node and layer.macs else "it has no product"
    yield DerivationStep("MACs", format_expr(macs), rule, int(macs))
    if macs:
        expression = format_expr(2 * IntExpr(macs))
        yield DerivationStep("FLOPs", expression, "a multiply and an add for each", layer.flops)
    if other_terms:
        total = f" = {layer.other_ops:,}" * (len(other_terms) > 1)
        yield DerivationStep("Other ops", " + ".join(other_terms) + total, "", layer.other_ops)


def _derive_receptive_field(
    analysis: Analysis, layer: Layer, main_node: Node
) -> list[DerivationStep]:
    """Use the standard receptive field recurrence if it reproduces the traced field."""
    field = layer.receptive_field
    if field is None:
        return []
    if field.size is None:
        return [DerivationStep("Field", "global", "every unit depends on the whole input", None)]
    note = "; a global path adds the whole input" * field.is_global
    note += "; an upper bound" * (not field.exact)
    previous = analysis.fields.get_field(main_node.inputs[0]) if main_node.inputs else None
    if layer.window and previous and previous.size and previous.stride and field.stride:
        sizes, strides = [], []
        for axis, size, stride in zip(layer.window, previous.size, previous.stride, strict=False):
            sizes.append(IntExpr(size) + (IntExpr(axis.dilated_kernel) - 1) * int(stride))
            strides.append(IntExpr(int(stride)) * axis.stride)
        if (tuple(sizes), tuple(strides)) == (field.size, field.stride):
            rule = f"the field so far, plus a step for each further kernel position{note}"
            stride_rule = "the pixels between neighbouring units: the step so far, times the stride"
            size_steps = [DerivationStep("", f"{format_expr(n)} px", rule, int(n)) for n in sizes]
            stride_steps = [
                DerivationStep("", f"{format_expr(n)} px", stride_rule, int(n)) for n in strides
            ]
            return _label_axes("Field", size_steps) + _label_axes("Step", stride_steps)
    path = "by its local path" if field.is_global else "through all its inputs"
    rule = f"what one unit reads {path}{note}"
    return [DerivationStep("Field", f"{format_shape(field.size)} px", rule, max(field.size))]


def _derive_bytes(layer: Layer, main_node: Node) -> DerivationStep:
    if layer.output_shape is None:
        return DerivationStep("Activations", "unknown", "so the totals omit it", None)
    outputs = (node.output for node in reversed(layer.nodes))
    result = next((v for v in outputs if v.nbytes == layer.activation_bytes), main_node.output)
    numel, nbytes = format_expr(prod(to_exprs(layer.output_shape))), result.nbytes
    expression = f"{numel} values × {DTYPE_BITS[result.dtype] / 8:g} B = {nbytes:,} bytes"
    return DerivationStep(
        "Activations", expression, f"{format_bytes(nbytes)} of {result.dtype}", nbytes
    )
