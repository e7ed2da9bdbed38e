"""The results of operator calls on meta tensors, so that an equal call needs no rule.

A model repeats a few calls many times. Most of them add one node, whose op and output follow from
the arguments' shapes, strides, dtypes and scalars alone.
"""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from vgganalyze.graph import ops
from vgganalyze.graph.core import Node, Value
from vgganalyze.readers.pytorch.call_keys import make_call_key
from vgganalyze.readers.pytorch.grad_mode import is_in_custom_function
from vgganalyze.readers.pytorch.tensors import is_composite, is_meta
from vgganalyze.shapes import Shape

_MAX_RESULTS_PER_OPERATOR = 2**11


class CachedResult(NamedTuple):
    """`kind` relates the result to the first tensor argument, from which `offset` counts."""

    kind: Literal["new", "view", "same", "in place"]
    op: ops.Op
    in_shapes: list[Shape]
    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype


@cache
def get_cached_results(func: Any) -> dict[Hashable, CachedResult] | None:
    """The results of `func` by their key, or None if more than the arguments can decide them."""
    if getattr(func, "namespace", "") != "aten" or not isinstance(func, torch._ops.OpOverload):
        return None
    is_random = torch.Tag.nondeterministic_seeded in func.tags and not is_composite(func)
    has_effects = {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}.intersection(func.tags)
    return None if is_random or has_effects else {}


def make_result_key(
    args: Sequence[Any], kwargs: dict[str, Any], settings: Hashable
) -> tuple[Hashable, list[Tensor]]:
    """The call's key under a tracer's `settings`, and its tensors in order."""
    tensors: list[Tensor] = []

    def describe_tensor(x: Tensor) -> Hashable:
        tensors.append(x)
        return x.shape, x.stride(), x.dtype, x.layout, is_meta(x)

    call_key = make_call_key(args, kwargs, describe_tensor)
    return (call_key, settings, torch.get_default_dtype(), is_in_custom_function()), tensors


def store_result(
    func: Any,
    key: Hashable,
    tensors: list[Tensor],
    values: list[Value | None],
    node: Node,
    result: Tensor,
) -> None:
    """Cache the only `node` of a call, if its inputs are the `values` of the call's `tensors`."""
    output, results = node.output, get_cached_results(func)
    is_plain = (
        list(node.inputs) == values
        and len(set(values)) == len(values)  # or else their order is unknown
        and len(node.outputs) == 1
        and output.stored_bytes is None
        and output.shape == result.shape
        and not isinstance(node.op, ops.ZeroMacOp)  # a FLOP formula may be registered later
    )
    if results is None or not (is_plain and is_meta(result) and any(map(is_meta, tensors))):
        return
    kind: Any = "new"
    if result is tensors[0]:
        kind = "in place" if func._schema.is_mutable else "same"
    elif result.untyped_storage() is tensors[0].untyped_storage():
        kind = "view"
    if output.base is not (None if kind == "new" else node.inputs[0].storage):
        return
    if len(results) >= _MAX_RESULTS_PER_OPERATOR:
        results.clear()
    offset = int(result.storage_offset() - tensors[0].storage_offset())
    results[key] = CachedResult(
        kind, node.op, list(node.in_shapes), output.shape, result.stride(), offset, result.dtype
    )
