"""Weight-only quantization: the weights of products are stored in fewer bits, with scales."""

import re
from dataclasses import replace
from math import prod

from vgganalyze.analysis.experts import is_router
from vgganalyze.config.quantization import Quantization
from vgganalyze.errors import InputError
from vgganalyze.formatting import format_plural
from vgganalyze.graph import ops
from vgganalyze.graph.core import Graph, Node, Value
from vgganalyze.graph.dtypes import DTYPE_BITS, is_float
from vgganalyze.graph.weight_origins import is_table_lookup, map_weight_origins

_LINEAR_WEIGHT_NAME = re.compile(r"(?!.*(?:emb[^.]*|bias|router|\.gate)\.weight).*\.weight")


def quantize_weights(graph: Graph, scheme: Quantization) -> Graph:
    """Embeddings, norms, biases, routers, LoRA adapters and the output head keep their dtype."""
    replacements = {
        weight: replace(weight, trainable=False, stored_bytes=_count_bytes(weight, node, scheme))
        for weight, node in _find_quantizable_weights(graph).items()
        if not scheme.skips_parameter(weight.name)
    }
    if not replacements:
        raise InputError(
            f"--weight-dtype has nothing to quantize in {graph.title}: it has no floating-point "
            "weight matrix outside its embeddings and its output head."
        )
    origin = f", as the config's {scheme.method} scheme has them" if scheme.method else ""
    note = (
        f"{format_plural(len(replacements), 'weight tensor')} are {scheme.dtype}{origin}, with "
        f"{scheme.describe_scales()}. The kernels are assumed to make no unquantized copy."
    )
    weight_dtypes = dict.fromkeys(replacements.values(), scheme.dtype)
    graph = _replace_values(graph, replacements)
    return replace(graph, weight_dtypes=weight_dtypes, notes=(*graph.notes, note))


def _find_quantizable_weights(graph: Graph) -> dict[Value, Node | None]:
    """Map each weight to a product that uses it, or to None if this pass does not use it."""
    origins = map_weight_origins(graph)
    weights: dict[Value, Node | None] = dict.fromkeys(_list_unused_linear_weights(graph))
    excluded, heads = set[Value](), _find_heads(graph)
    for node in graph.nodes:
        used = [origins[value] for value in node.inputs if value in origins]
        if node.op.is_product:
            biases = {origins.get(value) for value in node.op.get_bias_inputs(node)}
            matrices = [x for x in used if len(x.shape) > 1 and x not in biases]
            weights.update(dict.fromkeys(matrices, node))
            excluded.update(matrices if node in heads or is_router(node) else ())
        elif used and is_table_lookup(node, used[0]):
            excluded.update(used)
    return {
        weight: node
        for weight, node in weights.items()
        if weight not in excluded and is_float(weight.dtype) and weight.stored_bytes is None
        if ".lora_" not in weight.name
        # Quantizers for language models convert linear layers only.
        if not (graph.token_inputs and node and node.op.kind == "conv")
    }


def _list_unused_linear_weights(graph: Graph) -> list[Value]:
    """Those of an expert without tokens, or of an image encoder on text. Only names show them."""
    used = {value for node in graph.nodes for value in node.inputs}
    return [
        value
        for value in graph.state
        if value.role == "parameter" and len(value.shape) == 2 and value not in used
        if _LINEAR_WEIGHT_NAME.fullmatch(value.name)
    ]


def _find_heads(graph: Graph) -> set[Node]:
    """The products whose results reach an output through no other product or residual sum."""
    pending, heads = set(graph.outputs), set()
    for node in reversed(graph.nodes):
        if not pending.isdisjoint(node.outputs):
            sources = {value for value in node.inputs if value.depends_on_input}
            if node.op.is_product:
                heads.add(node)
            elif len(sources) == 1 or not isinstance(node.op, ops.Elementwise):
                pending |= sources
    return heads


def _count_bytes(weight: Value, node: Node | None, scheme: Quantization) -> int:
    if node is None:
        stack_size, row_count = 1, weight.shape[0]
    elif isinstance(node.op, ops.Conv):
        stack_size, row_count = 1, node.output.shape[1]
    else:
        stack_size, width = prod(weight.shape[:-2]), node.output.shape[-1]
        row_count = width if width in weight.shape[-2:] else weight.shape[-2]
    column_count = weight.numel // max(stack_size * row_count, 1)
    return stack_size * scheme.count_bytes(row_count, column_count, DTYPE_BITS[weight.dtype])


def _replace_values(graph: Graph, replacements: dict[Value, Value]) -> Graph:
    """A graph with `replacements`, whose views of the old values refer to the new ones."""
    mapping, nodes = dict(replacements), []

    def map_values(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple([mapping.get(value, value) for value in values])

    for node in graph.nodes:
        for value in node.outputs:
            if value.base in mapping:
                mapping[value] = replace(value, base=mapping[value.base])
        nodes.append(
            replace(node, inputs=map_values(node.inputs), outputs=map_values(node.outputs))
        )
    state, outputs = map_values(graph.state), map_values(graph.outputs)
    return replace(graph, nodes=tuple(nodes), state=state, outputs=outputs)
