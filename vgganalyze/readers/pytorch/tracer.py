"""The tracer: a dispatch mode that records each PyTorch operator as nodes of a graph.

With autograd's kernels skipped, an operator (`linear`, `lstm`, attention) is never decomposed.
Unless the run is real, activations are meta tensors, and common operators get their shapes from our
own rules, because PyTorch's meta kernels are slow. Small tensors that depend on no input keep their
values, so that code can read sizes and flags from them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor

from vgganalyze.errors import ShapeError
from vgganalyze.graph import ops
from vgganalyze.graph.core import Value
from vgganalyze.graph.dependencies import DependencyTracker
from vgganalyze.graph.dtypes import DTYPE_BITS
from vgganalyze.readers.host_memory import MAX_UNCHECKED_BYTES, check_available_memory
from vgganalyze.readers.pytorch.assumed_values import ValueAssumptions
from vgganalyze.readers.pytorch.autocast import AutocastState, cast_tensors
from vgganalyze.readers.pytorch.bindings import TensorBindings
from vgganalyze.readers.pytorch.grad_mode import is_gradient_stopped
from vgganalyze.readers.pytorch.patches import disable_attention_fast_path
from vgganalyze.readers.pytorch.result_cache import (
    CachedResult,
    get_cached_results,
    make_result_key,
    store_result,
)
from vgganalyze.readers.pytorch.rules import get_irregular_rule, get_rule
from vgganalyze.readers.pytorch.storage import (
    count_stored_bytes,
    is_dense,
    is_sparse,
    list_inner_tensors,
)
from vgganalyze.readers.pytorch.tensors import (
    COMPOSITE_KEY,
    MAX_CONSTANT_ELEMENTS,
    META,
    NoDynamoDispatchMode,
    flatten_tensors,
    guard_data_pointer,
    is_composite,
    is_meta,
    make_meta_tensor,
    move_to_meta,
)
from vgganalyze.readers.pytorch.validation import validate_call
from vgganalyze.readers.pytorch.write_protection import WriteProtector

_INDEXWISE_OPS = (ops.Elementwise, ops.Dropout)  # in place, they change no view's dependencies


class DataDependentError(Exception):
    """The model has data-dependent control flow or shapes, so it needs real tensors."""


class Tracer(TensorBindings, NoDynamoDispatchMode):
    """Use inside `record_operators`. New nodes belong to `builder.scope`.

    Integers and constants of up to `max_mask_elements` keep their values.
    """

    def __init__(
        self,
        real: bool,
        dtype_overrides: dict[str, str] | None = None,
        training: bool = False,
        assumptions: ValueAssumptions | None = None,
    ) -> None:
        TensorBindings.__init__(self, real, dtype_overrides, training)
        NoDynamoDispatchMode.__init__(self)
        self.max_mask_elements = MAX_CONSTANT_ELEMENTS
        self.assumptions = assumptions = assumptions or ValueAssumptions()
        self._settings = training, assumptions.passes_checks, assumptions.balances_selections
        self.has_failed = False  # an operator raised, even if the model's code caught it
        self.protector, self.autocast = WriteProtector(), AutocastState()
        self._allocated: set[Value] = set()
        self._stale: set[Value] = set()  # real storages whose values a skipped write has changed
        self._call: tuple[Any, Sequence[Any], dict[str, Any]] = (None, (), {})
        self._is_decomposing, self._call_count = False, 0
        self.random_values = DependencyTracker(self.builder.nodes)
        self.reads_random_values = False

    @contextmanager
    def record_operators(self, skips_autograd: bool = True) -> Iterator[None]:
        """On exit, restore each external tensor that the model wrote to."""
        skip_autograd = torch._C._AutoDispatchBelowADInplaceOrView
        try:
            with (
                torch.set_grad_enabled(self.training),
                skip_autograd() if skips_autograd else nullcontext(),
                disable_attention_fast_path(),
                self,
            ):
                yield
        finally:
            self.protector.restore_tensors()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self._call_count += 1
        if types and any(map(list_inner_tensors, flatten_tensors((args, kwargs)))):
            return self._defer_to_subclass(func, args, kwargs)
        if self.autocast.dtype and (dtype := self.autocast.find_dtype(func)):
            return self._call_with_casts(func, (args, kwargs), dtype)
        if self.is_real or (results := get_cached_results(func)) is None:
            return self._apply_rule(func, args, kwargs)
        try:
            key, tensors = make_result_key(args, kwargs, self._settings)
        except RuntimeError:  # a nested or compressed tensor has no strides
            return self._apply_rule(func, args, kwargs)
        cached = results.get(key)
        if cached and (result := self._replay_result(cached, tensors)) is not None:
            return result
        nodes, values = self.builder.nodes, [*map(self.find_value, tensors)]
        expected_counts = len(nodes) + 1, self._call_count
        result = self._apply_rule(func, args, kwargs)
        if (len(nodes), self._call_count) == expected_counts and isinstance(result, Tensor):
            store_result(func, key, tensors, values, nodes[-1], result)
        return result

    def _replay_result(self, cached: CachedResult, tensors: list[Tensor]) -> Tensor | None:
        """None if a value has another shape than its tensor, as a packed weight does."""
        kind, op, in_shapes, shape, strides, offset, dtype = cached
        result = tensors[0]
        if kind == "in place":
            return self.record_in_place(op, result, tensors)
        read_value = self.read_value if self.training else self._get_current_value
        inputs = [read_value(tensor) for tensor in tensors]
        if [value.shape for value in inputs] != in_shapes:
            return None
        if kind == "new":
            result = guard_data_pointer(
                torch.empty_strided(shape, strides, dtype=dtype, device=META)
            )
        elif kind == "view":
            result = result.as_strided(shape, strides, result.storage_offset() + offset)
        alias = None if kind == "new" else inputs[0]
        value = self.builder.add_node(
            op, inputs, in_shapes, shape, self.get_dtype_name(dtype), alias
        )
        return self.bind_tensor(result, value)

    def _apply_rule(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        outer_call, self._call = self._call, (func, args, kwargs)
        try:
            for arg in args:
                if isinstance(arg, Tensor) and (arg.is_nested or is_sparse(arg)):
                    return get_irregular_rule(func)(self, *args, **kwargs)
            return get_rule(func)(self, *args, **kwargs)
        except Exception:
            self.has_failed = True
            raise
        finally:
            self._call = outer_call  # a reference would extend the lifetime of the arguments

    def _call_with_casts(self, func: Any, arguments: Any, dtype: torch.dtype) -> Any:
        enabled_dtype, self.autocast.dtype = self.autocast.dtype, None
        try:
            with self:
                args, kwargs = cast_tensors(arguments, dtype)
                return func(*args, **kwargs)
        finally:
            self.autocast.dtype = enabled_dtype

    def _defer_to_subclass(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Let a wrapper subclass run `func` on its plain tensors, which is then traced."""
        is_nested = any(tensor.is_nested for tensor in flatten_tensors((args, kwargs)))
        if is_nested or not is_composite(func):
            return NotImplemented
        with self:  # it expects autograd to have decomposed the operator
            return func._op_dk(COMPOSITE_KEY, *args, **kwargs)

    # The interface for rules.

    @property
    def operator(self) -> Any:
        return self._call[0]

    def skip_result_cache(self) -> None:
        """Declare that the current call's node depends on the values of its tensors."""
        self._call_count += 1  # as for a call that contains others

    def raise_data_dependent_error(self) -> NoReturn:
        raise DataDependentError(f"{self.operator or 'the model'} needs the values of a tensor")

    def raise_shape_error(self, reason: str) -> NoReturn:
        raise ShapeError(reason)

    def read_contents(self, *tensors: Tensor) -> None:
        """Prepare for Python code to read the values of `tensors`, which may steer it."""
        for tensor in tensors:
            if is_meta(tensor) or self._is_stale(tensor):
                self.has_failed = True
                self.raise_data_dependent_error()
            if self.random_values.values and not self.reads_random_values:
                value = self._get_current_value(tensor)
                self.reads_random_values = self.random_values.contains_value(value)

    def validate_call(self) -> torch.dtype | None:
        """Check the current call's arguments, and return its result's dtype if that is known."""
        return None if self.is_real else validate_call(*self._call)

    def record_with_inferred_shape(
        self,
        op: ops.Op,
        *tensors: Tensor | None,
        like: Tensor | None = None,
        is_validated: bool = False,
    ) -> Tensor:
        """Record the current call as `op`, whose own rule gives the new tensor's shape.

        The tensor has the layout of `like`. With `is_validated`, it has the first input's dtype.
        """
        operands = [tensor for tensor in tensors if tensor is not None]
        inputs = [self.read_value(tensor) for tensor in operands]
        if self.is_real:
            self._check_result_size(op, inputs)
        if self.is_real or (
            self.has_values(operands)
            and prod(op.infer_shape([v.shape for v in inputs]))
            <= min(map(self._get_max_elements, operands))
        ):
            return self.record_with_outputs(op, inputs, self.run_operator())  # type: ignore[no-any-return]
        value = self.builder.add_op(op, *inputs)  # first, because its errors name the layer
        dtype = (None if is_validated else validate_call(*self._call)) or operands[0].dtype
        value.dtype = self.get_dtype_name(dtype)
        return self.bind_tensor(make_meta_tensor(value.shape, dtype, like), value)

    def _check_result_size(self, op: ops.Op, inputs: list[Value]) -> None:
        with suppress(ShapeError):  # the operator raises its own error
            nbytes = (
                prod(op.infer_shape([v.shape for v in inputs])) * DTYPE_BITS[inputs[0].dtype] // 8
            )
            if nbytes > MAX_UNCHECKED_BYTES:
                title = (
                    f"a model that needs tensor values, at {self.builder.scope.name or op.label},"
                )
                check_available_memory(title, 2 * nbytes)

    def record_with_outputs(
        self, op: ops.Op, inputs: Sequence[Value], result: Any, view_of: Value | None = None
    ) -> Any:
        """Record `op` with the shapes of `result`, which may be a view of `view_of`."""
        tensors = [result] if isinstance(result, Tensor) else list(flatten_tensors(result))
        if tensors:
            values = self.builder.record_op(
                op, inputs, [self.describe_tensor(t) for t in tensors], view_of
            )
            for tensor, value in zip(tensors, values, strict=True):
                self.bind_tensor(tensor, value)
                if self.is_real and is_sparse(tensor):
                    value.stored_bytes = count_stored_bytes(tensor)
            if view_of is None:
                self._allocated.update(values)
                if self._stale and any(value.storage in self._stale for value in inputs):
                    self._stale.update(values)
        return result

    def record_in_place(
        self,
        op: ops.Op,
        target: Tensor,
        sources: Sequence[Tensor],
        other_targets: Sequence[Tensor] = (),
    ) -> Tensor:
        """Record the current call as `op`, which writes into `target` and `other_targets`."""
        old = self._get_current_value(target)
        storage = old.base or old
        # Autograd does not see a parameter's update under `no_grad`, and saves nothing for it.
        is_update = self.training and storage.role == "parameter" and is_gradient_stopped()
        read_value = self.read_value if is_update else self._get_current_value
        inputs = [old if x is target and not is_update else read_value(x) for x in sources]
        storages = [self._get_current_value(x).storage for x in other_targets]
        if self.is_real or other_targets or not is_meta(target):
            self._write_real_tensors([target, *other_targets], [storage, *storages], sources)
        in_shapes = [value.shape for value in inputs]
        new = self.builder.add_node(op, inputs, in_shapes, *self.describe_tensor(target), old)
        if inputs != [old] or not isinstance(op, _INDEXWISE_OPS):
            storages.append(storage)
        for written in storages:
            self._writes.setdefault(written, []).append(new)
        return target if is_update else self.bind_tensor(target, new)

    def _write_real_tensors(
        self, targets: list[Tensor], storages: list[Value], sources: Sequence[Tensor]
    ) -> None:
        """Run the current operator, or mark its `targets` as stale if an operand has no values."""
        if self.is_real or not any(is_meta(x) or self._is_stale(x) for x in (*targets, *sources)):
            for tensor, storage in zip(targets, storages, strict=True):
                self.external_work.unwritten.pop(storage, None)
                if storage not in self._allocated:
                    self.protector.protect_tensor(tensor)
            self.run_operator()
        else:
            self._stale.update(s for x, s in zip(targets, storages, strict=True) if not is_meta(x))

    def run_operator(self) -> Any:
        """Run the current operator with its original arguments."""
        func, args, kwargs = self._call
        return func(*args, **kwargs)

    def run_for_shapes(self) -> Any:
        """Run the current operator, on meta tensors unless its inputs are small constants."""
        func, args, kwargs = self._call
        if self.is_real or self.has_values(list(flatten_tensors((args, kwargs)))):
            return func(*args, **kwargs)
        kwargs = kwargs | {"device": META} if "device" in kwargs else kwargs
        result = func(*move_to_meta(args), **move_to_meta(kwargs))
        return self.assumptions.fill_result(func, args, kwargs, result)

    def trace_decomposition(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record the operators that `function` uses, in place of the current call."""
        was_decomposing = self._is_decomposing
        self._is_decomposing = getattr(self.operator, "namespace", "") == "aten"
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self._is_decomposing = was_decomposing

    def trace_equivalent(self, function: Callable[[], Any]) -> Any:
        """As `trace_decomposition`, for a `function` that accepts more than the operator does."""
        self.run_operator() if self.is_real else self.validate_call()
        return self.trace_decomposition(function)

    def watch_allocation(self, tensor: Tensor) -> None:
        """Detect writes by native code to the `tensor` that `empty` or `zeros` has just made."""
        if self.is_real and not self._is_decomposing and is_dense(tensor) and not is_meta(tensor):
            tensor.zero_()
            self.external_work.watch_allocation()

    def has_values(self, tensors: Sequence[Tensor]) -> bool:
        for tensor in tensors:
            if is_meta(tensor) or self._is_stale(tensor):
                return False
            if tensor.numel() > self._get_max_elements(tensor):
                return False
        return True

    def _get_max_elements(self, tensor: Tensor) -> int:
        """The size up to which `tensor`, and what is computed from it, keeps its values."""
        if self.max_mask_elements > MAX_CONSTANT_ELEMENTS and tensor.is_floating_point():
            value = self.find_value(tensor)
            if value and value.role != "constant":
                return MAX_CONSTANT_ELEMENTS
        return self.max_mask_elements

    def _is_stale(self, tensor: Tensor) -> bool:
        return bool(self._stale and (v := self.find_value(tensor)) and v.storage in self._stale)
