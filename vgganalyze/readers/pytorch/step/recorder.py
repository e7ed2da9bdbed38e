"""A dispatch mode below autograd that records each kernel, and the lifetime of each storage."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vgganalyze.graph.step import Kernel, Phase, Step, Storage, TensorType
from vgganalyze.isolation.interrupts import mark_uninterruptible
from vgganalyze.readers.pytorch.patches import use_private_generator
from vgganalyze.readers.pytorch.step.attribution import NodeLocator
from vgganalyze.readers.pytorch.step.cuda_kernels import CUDA_ONLY_OPERATORS
from vgganalyze.readers.pytorch.step.dataless import OperatorExecutor, is_view_operator
from vgganalyze.readers.pytorch.step.kernel_costs import count_kernel_macs, get_kernel_kind
from vgganalyze.readers.pytorch.storage import is_dense, list_inner_tensors, list_stored_tensors
from vgganalyze.readers.pytorch.tensors import (
    COMPOSITE_KEY,
    NoDynamoDispatchMode,
    flatten_tensors,
    is_composite,
)

_NULL_CONTEXT = nullcontext()


class _OperatorTraits(NamedTuple):
    name: str
    kind: str
    is_view: bool
    is_random: bool
    is_decomposable: bool


class _LiveStorage(weakref.ref[Any]):
    """`start` is the index of the kernel that allocated it, and None if it predates the step."""

    __slots__ = ("key", "start", "storage")
    key: int
    start: int | None
    storage: Storage


class StepRecorder(NoDynamoDispatchMode):
    def __init__(self, step: Step, locator: NodeLocator, is_real: bool) -> None:
        super().__init__()
        self.step, self._locator, self.executor = step, locator, OperatorExecutor(is_real)
        self.phase: Phase = "forward"
        self.has_failed = False  # an operator raised, even if the model's code caught it
        self.external_leaves: list[tuple[Tensor, Tensor | None]] = []  # each with its own `grad`
        self._live: dict[int, _LiveStorage] = {}
        self._gradient_sums: list[int] = []  # the indices of kernels

    def add_tensors(self, tensors: Iterable[Tensor], is_counted: bool) -> list[Storage]:
        """Track tensors that predate the step. Unless `is_counted`, `step` has their bytes."""
        storages = self._track_storages(tensors, None)
        self.step.resident += storages if is_counted else ()
        return storages

    def find_storages(self, tensor: Tensor) -> list[Storage]:
        """The storages of `tensor` that the step allocated."""
        keys = [id(part.untyped_storage()) for part in list_stored_tensors(tensor)]
        return [
            live.storage for key in keys if (live := self._live.get(key)) and live.start is not None
        ]

    def start_backward(self, loss: Tensor) -> None:
        """Whatever the forward pass allocated and is still alive, autograd has saved."""
        self.phase, loss_key = "backward", id(loss.untyped_storage())
        for live in list(self._live.values()):
            if live.start is not None and live.key != loss_key:
                live.storage.saved_during = range(live.start, len(self.step.kernels) + 1)

    def accumulate_in_place(self) -> None:
        """Reuse an operand for each sum of gradients, as autograd does without a dispatch mode."""
        for index in self._gradient_sums:
            previous, kernel = self.step.kernels[index - 1 : index + 1]
            sizes = [storage.nbytes for storage in kernel.allocated]
            reusable = (x for x in kernel.freed if [x.nbytes] == sizes and not x.saved_during)
            if (operand := next(reusable, None)) and operand not in kernel.allocated:
                kernel.freed.remove(operand)
                previous.freed.append(operand)

    def finish_step(self) -> None:
        """Stop tracking, and restore the tensors that do not belong to the module's copy."""
        for live in list(self._live.values()):
            if indices := live.storage.saved_during:
                live.storage.saved_during = range(indices.start, len(self.step.kernels))
        self._live.clear()
        self.executor.protector.restore_tensors()
        for leaf, gradient in self.external_leaves:
            leaf.grad = gradient

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = list(flatten_tensors((args, kwargs) if kwargs else args))
        if types and any(map(list_inner_tensors, inputs)):
            return NotImplemented  # the subclass runs it on its plain tensors
        name, kind, is_view, is_random, is_decomposable = _describe_operator(func)
        # It has bypassed autograd, as under inference mode. Nested tensors have their own kernels.
        if is_decomposable and not any(tensor.is_nested for tensor in inputs):
            with self:
                return func._op_dk(COMPOSITE_KEY, *args, **kwargs)
        if name != "lift_fresh":
            self._track_external_tensors(inputs)
        try:
            with use_private_generator() if is_random else _NULL_CONTEXT:
                result = self.executor.run_operator(func, args, kwargs, inputs, self._is_new)
        except Exception:
            self.has_failed = True
            raise
        outputs = [result] if type(result) is Tensor else list(flatten_tensors(result))
        index = len(self.step.kernels)
        allocated = self._track_storages(outputs, index)
        is_kernel = bool(allocated or (outputs and not is_view))
        node = self._locator.find_node(
            self.phase, name, outputs[0].numel() if is_kernel else None, bool(kind)
        )
        if is_kernel:
            if name == "add" and self.phase == "backward" and not torch.is_grad_enabled():
                self._gradient_sums.append(index)
            for storage in allocated:
                storage.producer = node
            operands = _describe_tensors(inputs), _describe_tensors(outputs)
            macs = count_kernel_macs(func, args, kwargs, result)
            kernel = Kernel(name, kind, self.phase, node, *operands, macs, allocated)
            kernel.strides = tuple([x.stride() if is_dense(x) else () for x in inputs + outputs])
            self.step.add_kernel(kernel)
        return result

    def _is_new(self, tensor: Tensor) -> bool:
        return bool(self.find_storages(tensor))

    def _track_external_tensors(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.layout is torch.strided and id(tensor.untyped_storage()) in self._live:
                continue
            is_trained = tensor.is_leaf and tensor.requires_grad  # the graph has it as a weight
            if self.add_tensors([tensor], not is_trained) and is_trained:
                self.external_leaves.append((tensor, tensor.grad))
                tensor.grad = None

    def _track_storages(self, tensors: Iterable[Tensor], start: int | None) -> list[Storage]:
        storages = []
        for tensor in tensors:
            for part in list_stored_tensors(tensor):
                if id(native := part.untyped_storage()) not in self._live:
                    live = self._live[id(native)] = _LiveStorage(native, self._release_storage)
                    live.key, live.start, live.storage = id(native), start, Storage(native.nbytes())
                    storages.append(live.storage)
        return storages

    @mark_uninterruptible
    def _release_storage(self, live: _LiveStorage) -> None:
        if self._live.pop(live.key, None) is live and live.start is not None:
            self.step.kernels[-1].freed.append(storage := live.storage)
            if storage.saved_during:
                storage.saved_during = range(live.start, len(self.step.kernels))


@cache
def _describe_operator(func: Any) -> _OperatorTraits:
    name, is_random = func.overloadpacket.__name__, torch.Tag.nondeterministic_seeded in func.tags
    kind, is_view = get_kernel_kind(name), is_view_operator(func)
    return _OperatorTraits(name, kind, is_view, is_random, _is_decomposable(func))


def _is_decomposable(func: Any) -> bool:
    if not is_composite(func):
        return False
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return not (str(func.overloadpacket) in CUDA_ONLY_OPERATORS or has_kernel(func.name(), "CPU"))


def _describe_tensors(tensors: list[Tensor]) -> tuple[TensorType, ...]:
    return tuple([_make_type((x.numel(),) if x.is_nested else x.shape, x.dtype) for x in tensors])


@lru_cache(maxsize=2**12)
def _make_type(shape: Sequence[int], dtype: torch.dtype) -> TensorType:
    return TensorType(tuple(shape), str(dtype).removeprefix("torch."))
