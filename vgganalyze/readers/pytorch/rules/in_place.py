"""Recording a call that writes into given tensors, by means of its functional form."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from vgganalyze.graph import ops
from vgganalyze.readers.pytorch.tensors import flatten_tensors

if TYPE_CHECKING:
    from vgganalyze.readers.pytorch.tracer import Tracer


def record_into_targets(
    tracer: Tracer, function: Callable[[], Any], targets: Sequence[Tensor]
) -> None:
    """Record `function` without autocast, with its results in the storages of `targets`."""
    for target in targets:
        if not target.numel():  # the call allocates it, at a size that is set below
            tracer.record_with_outputs(ops.Fill(), [], target)
    nodes, start = tracer.builder.nodes, len(tracer.builder.nodes)
    dtype, tracer.autocast.dtype = tracer.autocast.dtype, None
    try:
        results = list(flatten_tensors(tracer.trace_decomposition(function)))
    finally:
        tracer.autocast.dtype = dtype
    values = [value for node in nodes[start:] for value in node.outputs]
    for target, result in zip(targets, results, strict=True):
        source, storage = tracer.read_value(result).storage, tracer.read_value(target).storage
        if not target.numel():
            storage.shape = tuple(result.shape)
        if target.shape != result.shape:
            target.resize_(result.shape)
        for value in [x for x in values if x.storage is source] if source in values else ():
            value.base = storage
        tracer.record_in_place(ops.Reshape(tuple(result.shape)), target, [result])
