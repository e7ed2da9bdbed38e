"""A graph with its lazily computed analyses."""

from functools import cached_property

from vgganalyze.analysis.blocks import LayerGroup, group_blocks
from vgganalyze.analysis.experts import ExpertGroup, find_expert_groups
from vgganalyze.analysis.layer_grouping import NodeGroup, group_nodes
from vgganalyze.analysis.layers import Layer, has_unknown_shapes, is_uncounted, make_layers
from vgganalyze.analysis.liveness import ActivationPeak, compute_live_bytes, find_inference_peak
from vgganalyze.analysis.receptive_fields import ReceptiveFieldMap
from vgganalyze.analysis.totals import Totals, UncountedOp, compute_totals, find_uncounted_ops
from vgganalyze.analysis.transformer_parts import Part, assign_parts
from vgganalyze.errors import InputError, format_suggestion
from vgganalyze.graph.core import Graph, Node, Value


class Analysis:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def totals(self) -> Totals:
        return compute_totals(self.graph, self._node_groups, self.experts, self._live_bytes)

    @cached_property
    def activation_peak(self) -> ActivationPeak:
        return find_inference_peak(self.graph, self._live_bytes)

    @cached_property
    def experts(self) -> list[ExpertGroup]:
        return find_expert_groups(self.graph)

    @cached_property
    def parts(self) -> dict[Layer, Part]:
        """The part that each layer belongs to. It is empty unless the model is a transformer."""
        has_mixers = self.graph.cache or any(x.kind in ("attention", "matmul") for x in self.layers)
        return assign_parts(self.layers, self.experts) if has_mixers else {}

    @cached_property
    def fields(self) -> ReceptiveFieldMap:
        return ReceptiveFieldMap(self.graph)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers_and_blocks[0]

    @property
    def blocks(self) -> tuple[LayerGroup, ...]:
        return self._layers_and_blocks[1]

    @cached_property
    def uncounted(self) -> tuple[UncountedOp, ...]:
        return find_uncounted_ops(self.graph)

    @property
    def incomplete_layers(self) -> list[Layer]:
        """Those that are uncounted or of unknown shape. Most graphs need no `layers` to tell."""
        layers = self.layers if self.uncounted or self.graph.traits.has_unknown_shapes else ()
        return [x for x in layers if is_uncounted([x]) or has_unknown_shapes([x])]

    @cached_property
    def hotspot(self) -> Layer | None:
        """The layer with the most parameters, or None if the model has none."""
        layer = max(self.layers, key=lambda layer: layer.params, default=None)
        return layer if layer and layer.params else None

    @cached_property
    def layer_by_node(self) -> dict[Node, Layer]:
        return {node: layer for layer in self.layers for node in layer.nodes}

    @cached_property
    def consumers(self) -> dict[Value, list[Node]]:
        return self.graph.map_consumers()

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.graph.nodes for value in node.outputs}

    def layer(self, name: str) -> Layer:
        """Return the layer called `name`, preferring an exact match to a case-insensitive one."""
        exact = [layer for layer in self.layers if layer.name == name]
        matches = exact or [layer for layer in self.layers if layer.name.lower() == name.lower()]
        if not matches:
            hint = format_suggestion(name, [layer.name for layer in self.layers])
            raise InputError(
                f"There is no layer {name!r} in {self.graph.title}.{hint} "
                "`vgganalyze summary MODEL --format csv` lists them all."
            )
        return matches[0]

    @cached_property
    def _live_bytes(self) -> list[int]:
        return compute_live_bytes(self.graph)

    @cached_property
    def _node_groups(self) -> list[NodeGroup]:
        return group_nodes(self.graph, self.consumers)

    @cached_property
    def _layers_and_blocks(self) -> tuple[tuple[Layer, ...], tuple[LayerGroup, ...]]:
        layers = make_layers(self.graph, self._node_groups, self.fields)
        return tuple(layers), tuple(group_blocks(layers))
