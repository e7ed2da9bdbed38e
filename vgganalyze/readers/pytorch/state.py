"""Registering a module's parameters, buffers and packed weights with the tracer."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from vgganalyze.readers.pytorch.deferred_state import DeferringCopier, peek_tensors
from vgganalyze.readers.pytorch.module_copy import ModuleCopy
from vgganalyze.readers.pytorch.storage import is_packed_weight
from vgganalyze.readers.pytorch.tracer import Tracer


@contextmanager
def track_state(tracer: Tracer, copy: ModuleCopy) -> Iterator[None]:
    """Register the tensors of `copy`, and follow those that are copied in this block."""
    tracer.copies = copy.copies
    _register_tensors(tracer, copy)
    if not isinstance(copier := copy.copier, DeferringCopier):
        yield
        return
    copier.on_copy = tracer.transfer_binding
    try:
        yield
    finally:
        copier.release_copies()


def _register_tensors(tracer: Tracer, copy: ModuleCopy) -> None:
    for path, submodule in copy.named_modules:
        prefix, parameters = path and path + ".", peek_tensors(submodule._parameters)
        for name, tensor in parameters:
            tracer.add_parameter(tensor, prefix + name, tensor.requires_grad)
        for name, tensor in peek_tensors(submodule._buffers):
            tracer.add_buffer(tensor, prefix + name)
        if parameters or torch.ScriptObject not in map(type, vars(submodule).values()):
            continue
        owner = re.sub(r"\.?(_packed_params|_all_weight_values).*", "", path)
        is_half = torch.float16 in map(vars(submodule).get, ("dtype", "weight_dtype"))
        for packed in filter(is_packed_weight, vars(submodule).values()):
            tracer.add_packed_weights(packed, owner, is_half)


def count_meta_bytes(module: nn.Module) -> int:
    """The bytes that the parameters and buffers without data would take."""
    tensors = (*module.parameters(), *module.buffers())
    return sum(x.numel() * x.element_size() for x in tensors if x.is_meta and not is_lazy(x))
