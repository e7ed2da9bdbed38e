"""Whole-model metrics, computed directly from the graph."""

from collections import Counter
from fractions import Fraction
from math import prod
from typing import NamedTuple

from vgganalyze.analysis.experts import ExpertGroup, count_inactive_params
from vgganalyze.analysis.layer_grouping import NodeGroup
from vgganalyze.analysis.liveness import add_overhead_bytes
from vgganalyze.graph import ops
from vgganalyze.graph.core import Graph


class Totals(NamedTuple):
    """`weight_bytes` covers parameters and buffers. `peak_bytes` is all storage in inference.

    `active_params` leaves out the experts that a token does not use. `macs_per_token` is None for a
    model that takes no tokens, and `kv_cache_bytes` for one that returns no cache.
    """

    params: int
    trainable_params: int
    buffers: int
    macs: int
    flops: int
    other_ops: int
    weight_bytes: int
    activation_bytes: int
    peak_activation_bytes: int
    peak_bytes: int
    active_params: int
    macs_per_token: int | None
    kv_cache_bytes: int | None


class UncountedOp(NamedTuple):
    """An operator whose cost is unknown and therefore excluded from the totals."""

    op: str
    calls: int


def compute_totals(
    graph: Graph, groups: list[NodeGroup], experts: list[ExpertGroup], live: list[int]
) -> Totals:
    params = trainable = buffers = weight_bytes = macs = other_ops = activation_bytes = 0
    for value in graph.state:
        weight_bytes += value.nbytes
        if value.role == "buffer":
            buffers += prod(value.shape)
        else:
            params += (numel := prod(value.shape))
            trainable += numel * value.trainable
    for group in groups:
        macs += group.macs
        other_ops += group.other_ops
        activation_bytes += group.result.nbytes
    peak_bytes = weight_bytes + max(add_overhead_bytes(graph, live))
    token_count = sum(value.numel for value in graph.token_inputs)
    return Totals(
        params, trainable, buffers, macs, 2 * macs, other_ops,
        weight_bytes, activation_bytes, max(live), peak_bytes,
        params - count_inactive_params(experts),
        round(Fraction(macs, token_count)) if token_count else None,
        None if graph.cache is None else sum(value.nbytes for value in graph.cache),
    )  # fmt: skip


def find_uncounted_ops(graph: Graph) -> tuple[UncountedOp, ...]:
    calls = Counter(node.op.name for node in graph.nodes if isinstance(node.op, ops.Opaque))
    return tuple(UncountedOp(*item) for item in calls.items())
