"""Contracts a model's layers into boxes, and finds the residual sublayers among them.

A layer without weights or MACs joins the only box that it reads, so rotary embeddings are part of
their projection, and the selection of experts is part of the router.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vgganalyze.analysis.cached_analysis import Analysis
from vgganalyze.analysis.experts import ExpertGroup
from vgganalyze.analysis.layers import Layer
from vgganalyze.graph.core import Node, Value

JUNCTIONS = {"add": "+", "mul": "×"}
_MAX_BRANCH_SIZE = 40  # boxes. A loop over tokens or experts may have thousands.
_STANDALONE_KINDS = ("norm", "pool", "embedding", "uncounted")


@dataclass(eq=False)
class FlowBox:
    """`kind` is its first layer's, a key of `JUNCTIONS`, or input, experts, heading or block.

    `variants` are the details that may differ between the repeats of a block.
    """

    kind: str
    layers: list[Layer]
    sources: list[FlowBox] = field(default_factory=list, repr=False)
    consumers: list[FlowBox] = field(default_factory=list, repr=False)
    label: str = ""
    details: list[str] = field(default_factory=list)
    variants: list[str] = field(default_factory=list)
    has_role: bool = False
    experts: ExpertGroup | None = None
    inputs: tuple[Value, ...] = ()

    @property
    def nodes(self) -> list[Node]:
        return [node for layer in self.layers for node in layer.nodes]

    @property
    def products(self) -> list[Node]:
        return [node for node in self.nodes if node.op.is_product]

    def has_op(self, *labels: str) -> bool:
        return any(x.op.label in labels and x.output.depends_on_input for x in self.nodes)


class Sublayer(NamedTuple):
    """`add` sums `stream` and the result of `branch`."""

    stream: FlowBox
    branch: list[FlowBox]
    add: FlowBox


class BoxGraph:
    """`boxes` are in execution order, after one for each input."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, graph = analysis, analysis.graph
        self.boxes = [FlowBox("input", [], inputs=(value,)) for value in graph.inputs]
        self._origins = {box.inputs[0]: {box} for box in self.boxes}
        self._experts = {x: group for group in analysis.experts for x in group.parameters}
        owners: dict[Layer, FlowBox] = {}
        sources: dict[FlowBox, set[FlowBox]] = {}
        for node in graph.nodes:
            layer, upstream = analysis.layer_by_node[node], self.find_origins(node.inputs)
            if node is layer.main_node:
                owners[layer] = self._assign_layer(layer, node, upstream)
            if box := owners.get(layer):
                if node is layer.main_node or node.op.is_product:
                    sources.setdefault(box, set()).update(upstream - {box})
                    upstream = {box}
                elif box in upstream:  # any other operand is passed on, as a gather's indices are
                    upstream = upstream - sources[box]
            self._origins |= dict.fromkeys(node.outputs, upstream)
        for box in self.boxes:
            box.sources = list(sources.get(box, ()))
            for source in box.sources:
                source.consumers.append(box)
        self._merge_sums()
        self.indices = {box: index for index, box in enumerate(self.boxes)}
        for box in self.boxes:
            box.sources.sort(key=self.indices.__getitem__)
            box.consumers.sort(key=self.indices.__getitem__)

    def find_origins(self, values: Iterable[Value]) -> set[FlowBox]:
        """Return the boxes that compute `values`."""
        return {box for value in values for box in self._origins.get(value, ())}

    def find_sublayers(self) -> list[Sublayer]:
        """Return the innermost residual branches that have a product and a single exit."""
        sublayers, previous_end = [], 0
        for end, add in enumerate(self.boxes):
            if add.kind != "add" or (stream := add.sources[0]).consumers[0] is add:
                continue
            start = self.indices[stream.consumers[0]]
            while start - 1 > self.indices[stream] and self.boxes[start - 1].kind == "linear":
                start -= 1  # cross-attention may project its keys and values first
            if start <= previous_end or end - start > _MAX_BRANCH_SIZE:
                continue
            branch, members = self.boxes[start:end], set(self.boxes[start : end + 1])
            if (
                any(box.products for box in branch)
                and members.issuperset(add.sources[1:])
                and all(box.consumers and members.issuperset(box.consumers) for box in branch)
            ):
                sublayers.append(Sublayer(stream, branch, add))
                previous_end = end
        return sublayers

    def _merge_sums(self) -> None:
        """Make one box of a sum of several terms."""
        merged = set()
        for box in self.boxes:
            if box.kind == "add" and [x.kind for x in box.consumers] == ["add"]:
                merge_boxes([box, *box.consumers])
                merged.add(box)
        self.boxes = [box for box in self.boxes if box not in merged]

    def _assign_layer(self, layer: Layer, node: Node, upstream: set[FlowBox]) -> FlowBox:
        weights = (value.storage for value in node.inputs)
        experts = next((self._experts[x] for x in weights if x in self._experts), None)
        if experts:
            host = next((box for box in reversed(self.boxes) if box.experts is experts), None)
        else:
            host = _find_host(layer, upstream)
        if not host:
            is_junction = node.op.label in JUNCTIONS and len(upstream) > 1 and not layer.params
            kind = "experts" if experts else node.op.label if is_junction else layer.kind
            self.boxes.append(host := FlowBox(kind, [], experts=experts))
        host.layers.append(layer)
        host.kind = "attention" if host.kind == "matmul" and host.products[1:] else host.kind
        return host


def _find_host(layer: Layer, upstream: set[FlowBox]) -> FlowBox | None:
    """Return the box among `upstream` that `layer` is a step of, if any."""
    is_minor = not (layer.macs or layer.params or layer.kind in _STANDALONE_KINDS)
    for box in upstream:
        others = upstream - {box}
        if box.kind == "matmul" and (box.has_op("softmax") if others else not layer.macs):
            return box  # attention that is written out, with further steps around its softmax
        if box.experts and layer.kind == "matmul":
            return box  # a product with the gathered weights of the selected experts
        if is_minor and box.experts and all(other.has_op("topk") for other in others):
            return box
        if is_minor and not others and box.kind not in ("input", *JUNCTIONS):
            return box
    return None


def merge_boxes(boxes: Sequence[FlowBox], label: str = "", details: Iterable[str] = ()) -> FlowBox:
    """Make the last of `boxes` stand for all of them. Only it may have other consumers."""
    last = boxes[-1]
    last.layers = [layer for box in boxes for layer in box.layers]
    last.sources = list(dict.fromkeys(x for box in boxes for x in box.sources if x not in boxes))
    for source in last.sources:
        source.consumers = [*(x for x in source.consumers if x not in boxes), last]
    last.label, last.details = label, list(details)
    return last
