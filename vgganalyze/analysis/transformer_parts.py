"""The parts of a transformer, such as attention and the MLPs, found from its residual branches."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

from vgganalyze.analysis.experts import ExpertGroup
from vgganalyze.analysis.layers import Layer
from vgganalyze.graph import ops
from vgganalyze.graph.core import Scope, Value

Part = Literal[
    "embedding", "attention", "state space", "mlp", "experts", "shared experts", "head", "other"
]

# No operator marks a state-space layer: its scan is a loop of ordinary ones.
_STATE_SPACE_NAME = re.compile(r"(?i)mamba\d?$|mixer$|deltanet$|recurrentblock$|linear_?attn$")


class _Residual(NamedTuple):
    """`total` adds `branch` to the layer at `stream_index`, which is -1 for the model's input."""

    stream_index: int
    branch: list[Layer]
    total: Layer


def assign_parts(layers: Sequence[Layer], experts: Iterable[ExpertGroup]) -> dict[Layer, Part]:
    """Empty unless the model's residual branches are attention or state-space layers, and MLPs.

    The norms and sums on the residual stream are "other", and a router belongs to its experts.
    """
    expert_weights = {value for group in experts for value in group.parameters}
    residuals, parts, has_mixer = _find_residuals(layers), dict[Layer, Part](), False
    for _, branch, total in residuals:
        if found := _classify_branch(branch, expert_weights, has_mixer):
            has_mixer = has_mixer or not {"attention", "state space"}.isdisjoint(found.values())
            weighted = _find_descendants([x for x in branch if x.macs], branch)
            for layer, part in found.items():
                is_last = layer in total.sources and (layer.kind == "norm" or _is_sum(layer))
                parts[layer] = part if layer in weighted and not is_last else "other"
            parts[total] = "other"
    is_mixed = not all(residual.total in parts for residual in residuals)
    if not has_mixer or (is_mixed and {"attention", "other"}.issuperset(parts.values())):
        return {}  # such as a CNN with a few layers of attention
    indices = [index for index, layer in enumerate(layers) if layer in parts]
    last = indices[-1]
    for layer in layers[indices[0] : last]:
        # A stream that starts as a constant, as DETR's queries do, has no layer for its first sums.
        if layer not in parts and layer.kind == "attention":
            parts |= {x: "attention" for x in (layer, *layer.sources) if x.macs and x not in parts}
        elif layer.kind == "linear" and any(x.kind == "attention" for x in layer.sources):
            parts.setdefault(layer, "attention")
    if layers[last + 1 :] and layers[last].sources[0].kind == layers[last + 1].kind == "norm":
        last += 1  # the block's own norm, which follows its sum
    return {
        layer: parts.get(layer) or _classify_outer_layer(layer, index < indices[0], index > last)
        for index, layer in enumerate(layers)
    }


def _find_residuals(layers: Sequence[Layer]) -> list[_Residual]:
    """The innermost residual branches that have a product."""
    indices = {layer: index for index, layer in enumerate(layers)}
    residuals: list[_Residual] = []

    def find_branch(total: Layer, stream_index: int, barrier: Layer | None) -> list[Layer]:
        """Empty unless the branch reads the stream, and does not pass through `barrier`."""
        pending = [x for x in total.sources if indices[x] > stream_index]
        members, reads_stream = set(pending), stream_index < 0
        while pending and barrier not in members:
            for source in pending.pop().sources:
                reads_stream = reads_stream or indices[source] == stream_index
                if indices[source] > stream_index and source not in members:
                    members.add(source)
                    pending.append(source)
        if not reads_stream or barrier in members or not any(x.macs for x in members):
            return []
        span = layers[stream_index + 1 : indices[total]]
        members = _find_descendants(members, span)  # such as a state that only the cache reads
        return [layer for layer in span if layer in members]

    for total in layers:
        if not (_is_sum(total) and total.sources) or _is_in_state_space(total):
            continue
        stream = min(total.sources, key=indices.__getitem__) if total.sources[1:] else None
        if stream and prod(stream.output_shape or ()) > prod(total.output_shape or ()):
            continue  # one step of a loop, which adds a slice of `stream`
        previous, index = residuals[-1] if residuals else None, indices[stream] if stream else -1
        if branch := find_branch(total, index, previous and previous.total):
            residuals.append(_Residual(index, branch, total))
        elif previous and previous.total in total.sources:  # a second branch of the same stream
            index = previous.stream_index
            branch = find_branch(total, index, None)
            if sum(x.macs for x in branch) > sum(x.macs for x in previous.branch):
                residuals[-1] = _Residual(index, branch, total)
    return residuals


def _classify_branch(
    branch: list[Layer], expert_weights: set[Value], follows_mixer: bool
) -> dict[Layer, Part]:
    """Layers that run beside attention are an MLP, and those beside experts a shared expert."""
    products, kinds = [x for x in branch if x.macs], {layer.kind for layer in branch}
    routed = [
        layer
        for layer in (branch if expert_weights else ())
        if any(x.storage in expert_weights for node in layer.nodes for x in node.inputs)
    ]
    is_image = any(len(x.kernel or ()) > 1 for x in products)  # CNNs have token mixers too
    scans = [] if is_image else [layer for layer in products if _is_in_state_space(layer)]
    # With steps around its softmax, such as a sink, attention is several layers.
    is_split = "softmax" in kinds and not (scans or routed)
    scores = [x for x in products if x.kind == "attention" or (is_split and x.kind == "matmul")]
    parts = (
        _label_paths(routed, branch, "experts")
        | _label_paths(scans, branch, "state space")
        | _label_paths(scores, branch, "attention")
    )
    if not parts:
        return dict.fromkeys(branch, "mlp") if _is_mlp(products, follows_mixer) else {}
    others = [layer for layer in products if layer not in parts]
    parts = _label_paths(others, branch, "shared experts" if routed else "mlp") | parts
    default: Part = "attention" if scores else "state space" if scans else "experts"
    return dict.fromkeys(branch, default) | parts


def _is_mlp(products: Sequence[Layer], follows_mixer: bool) -> bool:
    """Inside a transformer, a depthwise convolution may lie between two linear layers."""
    convs = [x.main_node.op for x in products if x.main_node and prod(x.kernel or ()) > 1]
    is_depthwise = all(isinstance(op, ops.Conv) and op.groups > 1 for op in convs)
    return not convs or (follows_mixer and is_depthwise and products[0].kind == "linear")


def _label_paths(cores: list[Layer], branch: list[Layer], part: Part) -> dict[Layer, Part]:
    """Assign `part` to `cores`, and to their ancestors and descendants in `branch`."""
    if not cores:
        return {}
    ancestors, descendants = set(cores), _find_descendants(cores, branch)
    for layer in reversed(branch):
        ancestors.update(layer.sources if layer in ancestors else ())
    return {layer: part for layer in branch if layer in ancestors or layer in descendants}


def _find_descendants(starts: Iterable[Layer], branch: Sequence[Layer]) -> set[Layer]:
    found = set(starts)
    for layer in branch:
        if not found.isdisjoint(layer.sources):
            found.add(layer)
    return found


def _classify_outer_layer(layer: Layer, is_before: bool, is_after: bool) -> Part:
    if layer.kind == "embedding" or is_before:
        return "embedding"
    return "head" if is_after and layer.kind != "unused" else "other"


def _is_sum(layer: Layer) -> bool:
    return layer.kind == "merge" and bool(layer.main_node and layer.main_node.op.label == "add")


def _is_in_state_space(layer: Layer) -> bool:
    scope: Scope | None = layer.main_node.scope if layer.main_node else None
    while scope and not _is_state_space_class(scope.type):
        scope = scope.parent
    return bool(scope)


@lru_cache(maxsize=2**10)
def _is_state_space_class(name: str) -> bool:
    return bool(_STATE_SPACE_NAME.search(name))
