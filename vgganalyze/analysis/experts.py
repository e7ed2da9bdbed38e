"""Mixtures of experts: which parameters are routed, and how many of them one token uses."""

import re
from dataclasses import dataclass, field
from fractions import Fraction
from math import prod

from vgganalyze.graph import ops
from vgganalyze.graph.core import Graph, Node, Value
from vgganalyze.graph.weight_origins import map_weight_origins

_EXPERT_PATH = re.compile(r"(.*?(?:^|[./])(?:routed_|local_)?experts)[./]")
_ROUTER_NAME = re.compile(r"(?:^|[./])router(?:[./]|$)")
_GATE_NAME = re.compile(r"(?:^|[./])(?:gate|gating)(?:[./]|$)")


@dataclass(slots=True)
class ExpertGroup:
    """The experts of one layer. `token_count` tokens reach its router, and make `macs` in it."""

    parameters: list[Value] = field(default_factory=list)
    matrices: set[Value] = field(default_factory=set)
    token_count: int = 0
    macs: int = 0
    selected_fraction: Fraction = Fraction(1)  # of the router's scores

    @property
    def params(self) -> int:
        return sum(value.numel for value in self.parameters)

    @property
    def active_fraction(self) -> Fraction:
        """Code that computes every expert and masks the results still uses only the selected."""
        ranks = {len(value.shape) for value in self.matrices}
        matrices = (x for x in self.parameters if len(x.shape) in ranks and "bias" not in x.name)
        weight_count = sum(value.numel for value in matrices)
        if not (dense_macs := self.token_count * weight_count):
            return Fraction(1)
        if self.macs < dense_macs:
            return Fraction(self.macs, dense_macs)
        used_fraction = Fraction(sum(value.numel for value in self.matrices), weight_count)
        return min(self.selected_fraction, used_fraction)


def is_router(node: Node) -> bool:
    """A gated MLP may have a layer named `gate` too, but it is wide, or inside an expert."""
    name = node.scope.name
    if "Router" in node.scope.type or _ROUTER_NAME.search(name):
        return True
    is_gate = bool(_GATE_NAME.search(name)) and not _EXPERT_PATH.match(name)
    return is_gate and node.output.shape[-1:] < node.inputs[0].shape[-1:]


def _belongs_to_one_expert(value: Value, relative_name: str) -> bool:
    """A module of experts may also hold their router, and a bias that they share."""
    is_indexed = len(value.shape) > 1 or bool(re.search(r"\d", relative_name))
    return is_indexed and not _ROUTER_NAME.search(relative_name)


def find_expert_groups(graph: Graph) -> list[ExpertGroup]:
    groups: dict[object, ExpertGroup] = {}
    group_by_value: dict[Value, ExpertGroup] = {}
    for value in graph.state:
        match = "experts" in value.name and _EXPERT_PATH.match(value.name)
        if (
            match
            and value.role == "parameter"
            and _belongs_to_one_expert(value, value.name[match.end() :])
        ):
            group_by_value[value] = group = groups.setdefault(match[1], ExpertGroup())
            group.parameters.append(value)
    if not groups and not any(_is_routed(node) for node in graph.nodes if node.op.is_product):
        return []
    origins = map_weight_origins(graph)
    token_count, selected_fraction = 0, Fraction(1)
    for node in graph.nodes:
        if node.op.label.lower() == "topk" and node.inputs[0].numel:
            selected_fraction = Fraction(node.output.numel, node.inputs[0].numel)
            token_count = token_count or prod(node.output.shape[:-1])  # the scores are an input
        elif node.op.is_product:
            weights = [origins[value] for value in node.inputs if value in origins]
            if _is_routed(node):
                for weight in (x for x in weights if x not in group_by_value):
                    group_by_value[weight] = groups.setdefault(node.scope.name, ExpertGroup())
                    group_by_value[weight].parameters.append(weight)
            if not (routed := [weight for weight in weights if weight in group_by_value]):
                token_count = prod(node.output.shape[:-1])  # as in the router, which comes first
                continue
            group = group_by_value[routed[0]]
            biases = {origins.get(value) for value in node.op.get_bias_inputs(node)}
            group.matrices.update(x for x in routed if "bias" not in x.name and x not in biases)
            if not group.token_count:
                group.token_count, group.selected_fraction = token_count, selected_fraction
            group.macs += node.macs
    return [group for group in groups.values() if group.active_fraction < 1]


def _is_routed(node: Node) -> bool:
    return (
        isinstance(node.op, ops.GroupedLinear)
        or "Experts" in node.scope.type
        or (type(node.op) is ops.Linear and len(node.inputs[1].shape) == 3)  # ONNX Runtime's MoE
    )


def count_inactive_params(groups: list[ExpertGroup]) -> int:
    return round(sum(group.params * (1 - group.active_fraction) for group in groups))
