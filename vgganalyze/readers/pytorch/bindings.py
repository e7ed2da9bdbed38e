"""Which value of the graph each live tensor holds, and when each storage is released."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vgganalyze.graph import ops
from vgganalyze.graph.builder import GraphBuilder
from vgganalyze.graph.core import Graph, Value
from vgganalyze.graph.dtypes import DTYPE_BITS
from vgganalyze.isolation.interrupts import mark_uninterruptible
from vgganalyze.readers.pytorch.external_work import ExternalWorkDetector
from vgganalyze.readers.pytorch.grad_mode import is_gradient_stopped
from vgganalyze.readers.pytorch.storage import (
    count_stored_bytes,
    is_dense,
    list_inner_tensors,
    unpack_weights,
)
from vgganalyze.readers.pytorch.tensors import flatten_tensors
from vgganalyze.shapes import Shape

_DTYPE_NAMES = {
    dtype: f"uint{8 * dtype.itemsize}"
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype
} | {getattr(torch, name): name for name in DTYPE_BITS if hasattr(torch, name)}


class _Binding(weakref.ref[Tensor]):
    """A live tensor's current value, and how many writes to its storage that value includes."""

    __slots__ = ("key", "value", "writes_seen")
    key: int
    value: Value
    writes_seen: int


class TensorBindings:
    """`dtype_overrides` maps each dtype that runs to the one to report."""

    def __init__(self, real: bool, dtype_overrides: dict[str, str] | None, training: bool) -> None:
        self.is_real, self.training, self.builder = real, training, GraphBuilder()
        self.copies: Mapping[int, Any] = {}  # by the id of the original, which code may still read
        self.external_work = ExternalWorkDetector(self.builder)
        self._dtype_names = _DTYPE_NAMES
        if dtype_overrides:
            self._dtype_names = {d: dtype_overrides.get(n, n) for d, n in _DTYPE_NAMES.items()}
        self._bindings: dict[int, _Binding] = {}
        self._writes: dict[Value, list[Value]] = {}
        self._last_references: dict[Value, int] = {}
        self._wrappers: dict[int, Value] = {}  # by the id of each tensor inside a wrapper subclass
        self._packed_weights: dict[int, tuple[Any, list[Value]]] = {}  # by native address

    def add_input(self, tensor: Tensor, name: str) -> None:
        tensor = (list_inner_tensors(tensor) or [tensor])[0]  # a jagged tensor has no fixed shape
        value = self.builder.add_input(*self.describe_tensor(tensor), name)
        value.trainable = tensor.requires_grad
        self._bind_source(tensor, value)

    def add_parameter(self, tensor: Tensor, name: str, trainable: bool) -> None:
        if id(tensor) not in self._bindings:  # a tied weight keeps its first name
            value = self.builder.add_parameter(name, *self.describe_tensor(tensor), trainable)
            self._bind_source(tensor, value)

    def add_buffer(self, tensor: Tensor, name: str) -> None:
        if id(tensor) not in self._bindings:
            self._bind_source(tensor, self.builder.add_buffer(name, *self.describe_tensor(tensor)))

    def add_packed_weights(self, packed: Any, owner: str, is_half: bool) -> list[Value]:
        """The parameters inside the native object `packed`, which are added on the first call."""
        if hash(packed) not in self._packed_weights:
            values: list[Value] = []
            self._packed_weights[hash(packed)] = packed, values
            for tensor in unpack_weights(packed, is_half):
                name = f"{owner}.{'weight' if tensor.dim() > 1 else 'bias'}".lstrip(".")
                values.append(
                    self.builder.add_parameter(name, *self.describe_tensor(tensor), False)
                )
                values[-1].stored_bytes = count_stored_bytes(tensor)
        return self._packed_weights[hash(packed)][1]

    def _bind_source(self, tensor: Tensor, value: Value) -> None:
        """Bind a tensor that no operator made, whatever its layout."""
        self.bind_tensor(tensor, value)
        if not is_dense(tensor):
            value.stored_bytes = count_stored_bytes(tensor)
            self._wrappers.update(dict.fromkeys(map(id, list_inner_tensors(tensor)), value))

    def finish_external_work(self, outputs: list[Tensor], native_access_scope: str | None) -> None:
        for tensor in outputs:
            self._get_current_value(tensor)
        self.external_work.finish_trace(native_access_scope)

    def finish_graph(
        self, outputs: object, cache: Sequence[Tensor] | None = None, **metadata: Any
    ) -> Graph:
        """The graph that ends in the tensors found in `outputs`."""
        if cache is not None:
            metadata["cache"] = tuple(map(self._get_current_value, cache))
        values = [self._get_current_value(tensor) for tensor in flatten_tensors(outputs)]
        if unregistered := {value for value in self.builder.state if value.name == "unregistered"}:
            # A layer that the forward pass constructs and discards is no part of the model.
            unregistered -= {v.storage for node in self.builder.nodes for v in node.inputs}
            self.builder.state = [v for v in self.builder.state if v not in unregistered]
        end = len(self.builder.nodes)
        live_storages = {binding.value.storage: end for binding in list(self._bindings.values())}
        self._bindings.clear()
        return self.builder.build_graph(
            values, last_reference_index=self._last_references | live_storages, **metadata
        )

    def read_value(self, tensor: Tensor) -> Value:
        """The tensor as the current operator reads it: under `no_grad`, without a gradient."""
        value = self._get_current_value(tensor)
        if self.training and is_gradient_stopped():
            return self.builder.add_op(ops.Detach(), value, alias=True)
        return value

    def _get_current_value(self, tensor: Tensor) -> Value:
        """The tensor as it is now, with whatever was written to it through other views."""
        binding = self._bindings.get(id(tensor))
        if binding is None:
            if (copy := self.copies.get(id(tensor))) is not None:
                return self._get_current_value(copy)
            return self._bind_unknown_tensor(tensor)
        value = binding.value
        if self.is_real and value.storage in self.external_work.unwritten:
            self.external_work.check_allocation(value.storage, tensor)
        writes = self._writes.get(value.base or value)
        if writes and binding.writes_seen < len(writes):
            for written in writes[binding.writes_seen :]:
                value = self.builder.add_op(ops.Overwrite(), value, written, alias=True)
            self.bind_tensor(tensor, value)
        return value

    def _bind_unknown_tensor(self, tensor: Tensor) -> Value:
        if inner_tensors := list_inner_tensors(tensor):  # a result, which its data stands for
            return self._get_current_value(inner_tensors[0])
        description = self.describe_tensor(tensor)
        if wrapper := self._wrappers.get(id(tensor)):
            (value,) = self.builder.record_op(ops.Unpack(), [wrapper], [description], wrapper)
            self.bind_tensor(tensor, value)
        elif isinstance(tensor, torch.nn.Parameter):
            self.add_parameter(tensor, "unregistered", tensor.requires_grad)
        else:
            is_new = self.is_real and not any(tensor is copy for copy in self.copies.values())
            imported = self.external_work.record_import(*description) if is_new else None
            self._bind_source(tensor, imported or Value(*description, "constant"))
        return self._bindings[id(tensor)].value

    def find_value(self, tensor: Tensor) -> Value | None:
        binding = self._bindings.get(id(tensor))
        return None if binding is None else binding.value

    def bind_tensor(self, tensor: Tensor, value: Value) -> Tensor:
        key = id(tensor)
        binding = self._bindings.get(key)
        if binding is None:
            binding = self._bindings[key] = _Binding(tensor, self._release_binding)
            binding.key = key
        binding.value = value
        binding.writes_seen = len(self._writes.get(value.base or value, ())) if self._writes else 0
        return tensor

    def transfer_binding(self, original: Tensor, copy: Tensor) -> None:
        self.bind_tensor(copy, self._bindings.pop(id(original)).value)

    def describe_tensor(self, tensor: Tensor) -> tuple[Shape, str]:
        shape = (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)
        return shape, self._dtype_names[tensor.dtype]

    def get_dtype_name(self, dtype: torch.dtype) -> str:
        return self._dtype_names[dtype]

    @mark_uninterruptible
    def _release_binding(self, binding: _Binding) -> None:
        self._bindings.pop(binding.key, None)
        self._last_references[binding.value.storage] = len(self.builder.nodes) - 1
