"""Names each box of a transformer by its role in the data flow, and describes its sizes."""

import re
from collections.abc import Iterable, Sequence
from math import prod

from vgganalyze.analysis.layers import Layer
from vgganalyze.formatting import format_plural, format_shape
from vgganalyze.graph import ops
from vgganalyze.graph.core import Node, Value
from vgganalyze.render.diagram_model.transformer_boxes import (
    JUNCTIONS,
    BoxGraph,
    FlowBox,
    Sublayer,
    merge_boxes,
)
from vgganalyze.render.figures.labels import format_layer_label, get_display_name

CROSS_ATTENTION = "Cross-attention"
_NORM_NAMES = {"layernorm": "LayerNorm", "batchnorm": "BatchNorm", "groupnorm": "GroupNorm"}
_TABLE_NAMES = {"pos|wpe": "Position embedding", "type|segment": "Token type embedding"}


def describe_box(box: FlowBox) -> None:
    """Set the label and details that `box` has wherever it is."""
    if box.kind == "input":
        return
    layer = box.layers[0]
    label = JUNCTIONS.get(box.kind) or format_layer_label(layer)
    box.label = label[:1].upper() + label[1:]
    reads_input = any(source.kind == "input" for source in box.sources)
    weights = [x for node in box.nodes for x in node.inputs if x.role == "parameter"]
    if box.kind == "linear" and box.products:
        box.label, box.details = "Linear", [" → ".join(map(str, _get_widths(box.products[0])))]
    elif box.kind == "norm":
        is_rms = box.has_op("mean") and box.has_op("rsqrt", "sqrt") and not box.has_op("sub")
        name = "RMSNorm" if is_rms else layer.type if box.has_op("mean") else ""
        box.label = name or next(iter(_list_extras(box)), layer.type)
        return
    elif box.kind == "embedding":
        name = layer.name.rpartition(".")[2]
        names = (label for pattern, label in _TABLE_NAMES.items() if re.search(pattern, name))
        box.label = next(names, "Token embedding" if reads_input else "Embedding")
        box.details = [format_shape(weight.shape) for weight in weights[:1]]
    elif box.kind == "conv" and layer.kernel == layer.stride and reads_input:
        box.label, box.details = "Patch embedding", [box.label]
    elif box.kind in ("merge", "elementwise") and layer.params:
        names_by_op = {"concat": "class token", "add": "position embedding"}
        found = [name for label, name in names_by_op.items() if box.has_op(label)]
        box.label = ", ".join(found).capitalize() or box.label
    box.details += _list_extras(box) if box.kind not in ("attention", "activation") else []
    if sum(x.params for x in box.layers) < max((weight.numel for weight in weights), default=0):
        box.variants.append("tied weights")


def _list_extras(box: FlowBox) -> list[str]:
    """Return the activations and norms. A GELU may be written out with tanh, erf or a sigmoid."""
    names = (
        "gelu" if "gelu" in node.scope.type.lower() else node.op.label
        for node in box.nodes
        if isinstance(node.op, ops.Norm) or node.op.label in ops.ACTIVATIONS
    )
    return [_NORM_NAMES.get(name) or get_display_name(name) for name in dict.fromkeys(names)]


def _get_widths(product: Node) -> tuple[int, int]:
    """Return the input and output features. A batch of products may have column vectors."""
    shape = product.output.shape or (1,)
    is_column = product.in_shapes[1][2:] == (1,)
    return product.macs // max(product.output.numel, 1), shape[-2 if is_column else -1]


def _find_reachable(starts: Iterable[FlowBox], branch: Sequence[FlowBox]) -> list[FlowBox]:
    """Return those of `starts` that are in `branch`, with their ancestors in it."""
    found = set(starts)
    for box in reversed(branch):
        found.update(box.sources if box in found else ())
    return [box for box in branch if box in found]


def _has_qkv(box: FlowBox) -> bool:
    """Whether `box` is one attention kernel, or two products of matrices."""
    types = [type(x.op) for x in box.products if x.macs and min(map(len, x.in_shapes[:2])) > 1]
    return len(types) == len(box.products) and types in ([ops.Attention], [ops.MatMul] * 2)


class RoleAssigner:
    """`roles` names the weighted layers, for the diagrams that draw each layer."""

    def __init__(self, boxes: BoxGraph) -> None:
        graph, self._boxes = boxes.analysis.graph, boxes
        self.roles: dict[Layer, str] = {}
        self._producers = {value: node for node in graph.nodes for value in node.outputs}
        self._windows = {  # the cache holds the tokens before the current one
            box: window + 1
            for value, window in zip(graph.cache or (), graph.cache_windows, strict=False)
            for box in boxes.find_origins([value])
            if window
        }

    def assign_roles(self, sublayer: Sublayer) -> None:
        """Label the branch of `sublayer`. The layers of a shared expert become one box."""
        branch = sublayer.branch
        for core in (box for box in branch if box.kind == "attention" and _has_qkv(box)):
            self._describe_attention(core, sublayer)
        for experts in [box for box in branch if box.experts and box.products]:
            _describe_experts(experts, branch)
        linears = [box for box in branch if box.kind == "linear" and not box.has_role]
        has_mlp = _describe_mlp(linears, branch)
        for box in branch:
            weighted = [layer for layer in box.layers if layer.kind == "linear"]
            if box.experts and len(weighted) == 2:
                self.roles |= zip(weighted, ("Experts up", "Experts down"), strict=True)
            elif box.has_role and box.label != "Linear":
                self.roles |= dict.fromkeys(weighted, "Experts" if box.experts else box.label)
        if has_mlp and any(box.experts for box in branch):
            members: list[FlowBox] = []
            for box in branch:
                members += [box] * (box in linears or set(box.sources) <= set(members))
            if all(set(box.consumers) <= set(members) for box in members[:-1]):
                details = _describe_widths([x for box in linears for x in box.products], members)
                shared = merge_boxes(members, "Shared expert", details)
                shared.kind = "linear"
                branch[:] = [box for box in branch if box not in members[:-1]]

    def _describe_attention(self, core: FlowBox, sublayer: Sublayer) -> None:
        branch, first, last = sublayer.branch, core.products[0], core.products[-1]
        operands = (*first.inputs[:2], last.inputs[2 if first is last else 1])
        paths = [_find_reachable(self._boxes.find_origins([x]), branch) for x in operands]
        projections = [x for x in _find_reachable(core.sources, branch) if x.kind == "linear"]
        is_latent = False
        for box in projections:
            letters = "".join(x for x, path in zip("QKV", paths, strict=True) if box in path)
            is_up = any(x in projections for x in _find_reachable(box.sources, branch))
            is_down = any(box in _find_reachable(x.sources, branch) for x in projections)
            is_latent |= is_up and letters == "KV"
            role = "up" if is_up else "down" if is_down else "projection"
            box.label, box.has_role = f"{letters} {role}" if letters else box.label, True
        if projections and projections[0].layers[0].params:  # one parameter may hold all weights
            for box in (x for x in projections if not x.layers[0].params):
                box.variants = [f"weights counted in {projections[0].label.split()[0]}"]
        for box in (x for x in branch if x.kind == "linear" and x not in projections):
            earlier = _find_reachable(box.sources, branch)
            if core in earlier and all(x.label != "Output projection" for x in earlier):
                box.label, box.has_role = "Output projection", True
        for box in _find_reachable(core.sources, branch):
            is_rotated = box.has_op("concat") and box.has_op("neg", "sub") and box.has_op("mul")
            box.variants += ["RoPE"] * is_rotated
        is_cross = bool(paths[1]) and all(sublayer.stream not in x.sources for x in paths[1])
        core.label = (
            CROSS_ATTENTION if is_cross else "Latent attention" if is_latent else "Attention"
        )
        core.details = self._describe_heads(operands, last, core)
        windows = {self._windows[box] for box in branch if box in self._windows}
        core.variants = [f"window of {window}" for window in sorted(windows)]
        core.variants += ["shifted"] * any(box.has_op("roll") for box in branch)
        query, length = operands[0], operands[0].shape[-2]
        image = self._boxes.analysis.graph.inputs[0].shape
        if len(query.shape) == len(image) == 4 and (count := query.shape[0] // image[0]) > 1:
            core.details.append(f"{count:,} windows of {length:,} tokens")

    def _describe_heads(self, operands: Sequence[Value], last: Node, core: FlowBox) -> list[str]:
        query, _, value = operands
        readers = [x for box in core.consumers for x in box.products[:1] if box.kind == "linear"]
        if len(query.shape) != 4 and not readers:
            return []
        count = query.shape[1]
        if len(query.shape) != 4:  # the heads share an axis with the batch, or have two axes
            count = _get_widths(readers[0])[0] // last.output.shape[-1]
        repeats = prod(last.output.shape[:-2]) // prod(value.shape[:-2])
        while (node := self._producers.get(value)) and not node.op.is_product and node.inputs:
            if isinstance(node.op, ops.Expand):
                repeats *= value.numel // node.inputs[0].numel
            elif not isinstance(node.op, ops.Move) and node.op.label not in ("copy", "cast"):
                break
            value = node.inputs[0]
        details = [f"{format_plural(count, 'head')} of {query.shape[-1]}"]
        details += [f"values of {last.output.shape[-1]}"] * (
            last.output.shape[-1] != query.shape[-1]
        )
        return details + [format_plural(count // repeats, "KV head")] * (1 < repeats <= count)


def _describe_mlp(linears: Sequence[FlowBox], branch: Sequence[FlowBox]) -> bool:
    """Label the first MLP that `linears` form, and return whether there is one."""
    for down in linears:
        ups = [box for box in _find_reachable(down.sources, branch) if box in linears]
        if not ups:
            continue
        if len(ups) > 2 or ups[0] in _find_reachable(ups[-1].sources, branch):
            return False
        ups.sort(key=lambda box: not _list_extras(box))
        is_fused = _get_widths(ups[0].products[0])[1] == 2 * _get_widths(down.products[0])[0]
        labels = ["gate", "up"] if ups[1:] else ["gate and up" if is_fused else "up"]
        for box, label in zip([*ups, down], [*labels, "down"], strict=True):
            box.label, box.has_role = f"MLP {label}", True
        return True
    return False


def _describe_experts(box: FlowBox, branch: Sequence[FlowBox]) -> None:
    box.label, box.has_role = "Experts", True
    box.details = _describe_widths(box.products, [box])
    routers = [x for x in _find_reachable(box.sources, branch) if x.kind == "linear" and x.products]
    if routers and box.experts:
        router = routers[-1]
        router.label, router.has_role = "Router", True
        count = _get_widths(router.products[0])[1]
        active = round(count * box.experts.active_fraction)
        box.label = f"Experts, {active:,} of {count:,}"
        router.details = [router.details[0], f"top {active:,}"]


def _describe_widths(products: Sequence[Node], boxes: Sequence[FlowBox]) -> list[str]:
    """Describe a closed MLP, whose down projection is the last of `products` with its width."""
    width = _get_widths(products[0])[0]
    down = next((x for x in reversed(products) if _get_widths(x)[1] == width), products[-1])
    inner = _get_widths(down)[0]
    down_macs = sum(x.macs for x in products if _get_widths(x) == (inner, width))
    is_gated = sum(x.macs for x in products) >= 3 * down_macs
    activations = [name for box in boxes for name in _list_extras(box)]
    activation = " ".join(["gated"] * is_gated + activations[:1] * ("clamp" not in activations))
    return [f"{width} → {inner} → {width}", *filter(None, [activation])]
