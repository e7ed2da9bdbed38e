"""Findings about a transformer: its parts, its experts, and the lengths at which costs cross."""

from collections import Counter
from math import ceil

from vgganalyze.analysis.cached_analysis import Analysis
from vgganalyze.analysis.findings.rules import Finding
from vgganalyze.analysis.layers import Layer
from vgganalyze.formatting import format_bytes, format_count, format_list, format_percent
from vgganalyze.graph import ops
from vgganalyze.graph.core import Graph

_PART_NAMES = {
    "embedding": "the embedding",
    "attention": "attention",
    "state space": "the state-space layers",
    "mlp": "the MLPs",
    "head": "the output head",
    "other": "the rest",
}
_MIN_FRACTION = 0.005


def find_parameter_shares(analysis: Analysis) -> Finding | None:
    return _describe_shares(analysis, "params", "parameters")


def find_mac_shares(analysis: Analysis) -> Finding | None:
    return _describe_shares(analysis, "macs", "counted MACs" if analysis.uncounted else "MACs")


def find_activation_shares(analysis: Analysis) -> Finding | None:
    return _describe_shares(analysis, "activation_bytes", "activations")


def _describe_shares(analysis: Analysis, metric: str, noun: str) -> Finding | None:
    sums = _sum_parts(analysis, metric)
    if not (total := sums.total()):
        return None
    names = _PART_NAMES | ({"mlp": "the MLPs (experts included)"} if analysis.experts else {})
    if sum(x.kind == "conv" and part == "embedding" for x, part in analysis.parts.items()) > 2:
        names["embedding"] = "the convolutional backbone"
    if metric != "params" and analysis.graph.cache is not None:
        names["head"] = "the logits"
    shares = [
        f"{format_percent(amount / total)} {'are ' * (not index)}in {names[part]}"
        for index, (part, amount) in enumerate(sums.most_common())
        if amount / total >= _MIN_FRACTION
    ]
    return Finding(f"{metric}_by_part", f"Of the {noun}, {format_list(shares)}.")


def _sum_parts(analysis: Analysis, metric: str) -> Counter[str]:
    sums: Counter[str] = Counter()
    for layer, part in analysis.parts.items():
        sums["mlp" if part.endswith("experts") else part] += getattr(layer, metric)
    return sums


def find_active_parameters(analysis: Analysis) -> Finding | None:
    if not (groups := analysis.experts):
        return None
    totals, routed = analysis.totals, sum(group.params for group in groups)
    fraction = 1 - (totals.params - totals.active_params) / routed
    text = (
        f"Routed experts hold {format_percent(routed / totals.params)} of the parameters, and a "
        f"token uses {format_percent(fraction)} of them. It computes like a model of "
        f"{format_count(totals.active_params)} parameters, but all "
        f"{format_count(totals.params)} must be in memory."
    )
    return Finding("experts", text)


def find_attention_crossover(analysis: Analysis) -> Finding | None:
    """Scores grow with the square of the length, and every other product in proportion to it."""
    graph, macs = analysis.graph, _sum_parts(analysis, "macs")
    scores = [layer for layer in analysis.parts if layer.kind == "attention"]
    if len(graph.token_inputs) != 1 or len(graph.inputs[0].shape) != 2 or analysis.uncounted:
        return None
    length = graph.token_inputs[0].shape[-1]
    if not (scores and macs["mlp"]) or any(_count_keys(x) - length not in (0, 1) for x in scores):
        return None
    score_macs = sum(layer.macs for layer in scores)
    if (margin := macs["mlp"] - (macs["attention"] - score_macs)) <= 0:
        text = "Attention has more MACs than the MLPs at any length: its projections alone do."
    else:
        crossover = margin * length // score_macs + 1
        text = (
            f"Attention overtakes the MLPs in MACs at {_format_length(crossover, graph)}. Every "
            "query is counted with every key, whatever the mask."
        )
    return Finding("attention_crossover", text)


def _count_keys(layer: Layer) -> int:
    """A learned attention sink is one more key."""
    for node in layer.nodes:
        if isinstance(node.op, ops.Attention):
            return node.in_shapes[1][-2]
        if isinstance(node.op, ops.Softmax):
            return node.output.shape[-1]
    return -1


def find_cache_crossover(analysis: Analysis) -> Finding | None:
    graph, weight_bytes = analysis.graph, analysis.totals.weight_bytes
    if not (graph.cache and graph.cache_windows):
        return None
    entries = list(zip(graph.cache, graph.cache_windows, strict=True))
    growth = sum(x.nbytes // x.shape[-2] for x, window in entries if window is None)
    fixed_bytes = sum(
        x.nbytes // x.shape[-2] * window if window else x.nbytes
        for x, window in entries
        if window is not None
    )
    longest_window = max(window or 0 for window in graph.cache_windows)
    if not growth:
        bound = f"stops growing at {longest_window:,} tokens" if longest_window else "does not grow"
        return Finding(
            "cache_crossover", f"The cache {bound}, and takes {format_bytes(fixed_bytes)}."
        )
    crossover = ceil((weight_bytes + 1 - fixed_bytes) / growth)
    batch_size = graph.token_inputs[0].shape[0]
    text = f"The KV cache grows by {format_bytes(growth // batch_size)} a token"
    text += f" once its windows of {longest_window:,} are full" * bool(longest_window)
    if crossover > longest_window:
        text += f". At batch {batch_size:,}, it overtakes the weights at "
        text += _format_length(crossover, graph)
    return Finding("cache_crossover", f"{text}.")


def _format_length(token_count: int, graph: Graph) -> str:
    limit = graph.context_length
    beyond = f", beyond the model's context of {limit:,}" if limit and token_count > limit else ""
    return f"{token_count:,} tokens{beyond}"
