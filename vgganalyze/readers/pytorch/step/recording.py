"""One recorded step: on tensors without data if possible, and otherwise on real ones."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator

from vgganalyze.config.options import Options
from vgganalyze.config.step import StepConfig, make_nothing_to_train_error
from vgganalyze.errors import InputError
from vgganalyze.graph.core import Graph, Value
from vgganalyze.graph.step import Step, Storage
from vgganalyze.isolation.patches import patch_in_thread
from vgganalyze.isolation.random_state import seed_random_state
from vgganalyze.isolation.status import show_status
from vgganalyze.limits import MAX_REAL_STEP_BYTES
from vgganalyze.readers.pytorch.assumed_values import BALANCED_ROUTING_NOTE, ValueAssumptions
from vgganalyze.readers.pytorch.inputs import CallArguments, create_example_inputs, get_module_dtype
from vgganalyze.readers.pytorch.module_copy import ModuleCopy, copy_module
from vgganalyze.readers.pytorch.object_graph import iter_tensors, map_tensors
from vgganalyze.readers.pytorch.patches import (
    accept_flex_attention_gradients,
    clone_on_deepcopy,
    disable_attention_fast_path,
    format_without_values,
    intercept_module_calls,
)
from vgganalyze.readers.pytorch.step.attribution import NodeLocator
from vgganalyze.readers.pytorch.step.cuda_kernels import emulate_cuda_kernels
from vgganalyze.readers.pytorch.step.dataless import ValueLimits, create_dataless_tensor
from vgganalyze.readers.pytorch.step.kernel_costs import complete_macs
from vgganalyze.readers.pytorch.step.loss import compute_loss
from vgganalyze.readers.pytorch.step.recorder import StepRecorder
from vgganalyze.readers.pytorch.step.training_options import add_lora_adapters, enable_checkpointing
from vgganalyze.readers.pytorch.storage import is_dense, is_sparse
from vgganalyze.readers.pytorch.tensors import (
    MAX_CONSTANT_ELEMENTS,
    MAX_INTEGER_ELEMENTS,
    MAX_RETRY_ELEMENTS,
    META,
)
from vgganalyze.readers.pytorch.write_protection import make_unsharing_exports
from vgganalyze.readers.transformers.inputs import (
    find_pretrained_model,
)
from vgganalyze.readers.user_errors import wrap_user_errors
from vgganalyze.shapes import Shape

_REAL_STEP_NOTE = "The step needs tensor values, so it was run for real."
_CUDNN_NOTE = "The buffer that cuDNN's recurrent kernel keeps for the backward pass is an estimate."
_SPARSE_NOTE = "The optimizer state of a sparse gradient is an estimate: it grows with each step."


class _UnrecordableStepError(BaseException):
    """Only the compiler can differentiate a higher-order operator. A model must not catch this."""


def _reject_higher_order_operator(*_: Any, **__: Any) -> None:
    raise _UnrecordableStepError


@dataclass
class StepRecording:
    """The settings of a recording. `graph` is the module's trace under the same `options`."""

    graph: Graph
    options: Options
    config: StepConfig
    frozen: Collection[Value]
    default_shapes: tuple[Shape, ...]
    is_real: bool = False
    limits: ValueLimits = ValueLimits()  # noqa: RUF009 (immutable)

    def record_module(
        self, module: nn.Module, get_real_module: Callable[[], nn.Module]
    ) -> Step | None:
        """The step without its optimizer. None if it must be derived from the graph."""
        title = "training step" if self.config.train else "forward pass"
        with (
            suppress(_UnrecordableStepError),
            torch.inference_mode(False),
            wrap_user_errors(f"A {title} of {self.graph.title} fails"),
        ):
            try:
                return self._record_without_data(self._record_step, module)
            except InputError:
                raise
            except Exception:  # the real run raises an error of the model's own again
                is_large = _estimate_step_bytes(self.graph) > MAX_REAL_STEP_BYTES
                # A trace only relabels its dtype, which the real kernels may not support.
                is_relabeled = self.options.dtype and not self.config.train
                if is_large or is_relabeled or not self.options.allows_real_run:
                    return None
            module, self.is_real = get_real_module(), True
            has_weights = not any(parameter.is_meta for parameter in module.parameters())
            with show_status(f"Running the {title} for real"):
                return self._record_step(module) if has_weights else None
        return None

    def _record_without_data(
        self, record: Callable[[nn.Module], Step | None], module: nn.Module
    ) -> Step | None:
        """A transformers model reads its masks, which can be floats, and can be large."""
        if find_pretrained_model(module):
            self.limits = ValueLimits(MAX_INTEGER_ELEMENTS)
            try:
                return record(module)
            except RuntimeError:
                self.limits = ValueLimits(MAX_RETRY_ELEMENTS, MAX_RETRY_ELEMENTS)
        return record(module)

    def _record_step(self, module: nn.Module) -> Step | None:
        config, graph = self.config, self.graph
        copy, adapters = self._copy_module(module), []
        if config.lora_rank:
            adapters = add_lora_adapters(
                copy.named_modules, graph, config.lora_rank, self._create_adapter
            )
        if config.checkpointing and not enable_checkpointing(copy.module):
            return None
        arguments = self._create_inputs(copy.module, get_module_dtype(module))
        with self._start_recorder(copy, adapters) as recorder, torch.set_grad_enabled(config.train):
            self._run_step(copy.module, arguments, recorder)
            if config.train:
                leaves = [leaf for leaf, _ in recorder.external_leaves]
                self._collect_gradients(recorder, [*copy.module.parameters(), *adapters, *leaves])
        step = recorder.step
        if recorder.has_failed and not self.is_real:
            raise NotImplementedError("the model caught an error that a real run may not raise")
        complete_macs(step.kernels, graph)
        if not config.device.is_host:
            recorder.accumulate_in_place()
        step.notes += [_REAL_STEP_NOTE] * (self.is_real and not graph.warning)
        step.notes += [_CUDNN_NOTE] * any(kernel.name == "_cudnn_rnn" for kernel in step.kernels)
        return step

    @contextmanager
    def _start_recorder(self, copy: ModuleCopy, adapters: list[Tensor]) -> Iterator[StepRecorder]:
        """Yield a recorder whose step holds the weights, with the device's kernels selected."""
        state: list[Value | Tensor] = [*self.graph.state, *adapters]
        weights = [Storage(x.nbytes, "weights") for x in state]
        locator = NodeLocator(self.graph, copy.named_modules, compares_sizes=self.config.train)
        step = Step(weights, is_recorded=True, is_real=self.is_real)
        recorder = StepRecorder(step, locator, self.is_real)
        recorder.executor.assumptions = ValueAssumptions(
            bool(find_pretrained_model(copy.module)), BALANCED_ROUTING_NOTE in self.graph.notes
        )
        recorder.executor.limits = self.limits
        tensors = chain(copy.module.parameters(), adapters, copy.module.buffers())
        recorder.add_tensors(tensors, is_counted=False)
        with ExitStack() as stack:
            stack.callback(recorder.finish_step)
            stack.enter_context(seed_random_state())
            stack.enter_context(intercept_module_calls(copy.copies, locator.call_module))
            stack.enter_context(disable_attention_fast_path())
            stack.enter_context(accept_flex_attention_gradients())
            stack.enter_context(format_without_values(lambda _: not self.is_real))
            stack.enter_context(
                patch_in_thread(HigherOrderOperator, __call__=_reject_higher_order_operator)
            )
            stack.enter_context(
                patch_in_thread(Tensor, **make_unsharing_exports())
                if self.is_real
                else clone_on_deepcopy()
            )
            if not self.config.device.is_host:
                stack.enter_context(emulate_cuda_kernels())
            yield recorder

    def _enable_autocast(self, device_type: str) -> torch.autocast:
        amp = self.config.amp
        return torch.autocast(device_type, getattr(torch, amp or "bfloat16"), bool(amp))

    def _run_step(
        self, module: nn.Module, arguments: CallArguments, recorder: StepRecorder
    ) -> None:
        inputs = list({id(x): x for x in iter_tensors(arguments)}.values())
        targets: list[Tensor] = []  # they outlive the step, as the inputs do
        storages = [recorder.add_tensors([tensor], is_counted=True) for tensor in inputs]
        reference_counts = list(map(_count_references, inputs))

        def create_target(shape: Shape) -> Tensor:
            with torch._C._DisableTorchDispatch():
                target = torch.zeros(
                    shape, dtype=torch.int64, device=device if self.is_real else META
                )
                targets.append(target if self.is_real else create_dataless_tensor(target))
            return targets[-1]

        device = next((parameter.device for parameter in module.parameters()), torch.device("cpu"))
        with recorder:
            with self._enable_autocast(device.type):
                result = module(*arguments[0], **arguments[1])
                if not self.config.train:
                    return
                recorder.phase = "loss"
                loss = compute_loss(result, self.graph, create_target)
            del result
            if loss is None:
                raise make_nothing_to_train_error(bool(self.frozen))
            for tensor, count, parts in zip(inputs, reference_counts, storages, strict=True):
                for storage in parts * (_count_references(tensor) > count):  # autograd saved it
                    storage.producer = recorder.step.kernels[0].node
                    storage.saved_during = range(1)
            recorder.start_backward(loss)
            loss.backward()

    def _collect_gradients(self, recorder: StepRecorder, parameters: list[Any]) -> None:
        step, optimizer = recorder.step, self.config.optimizer
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not gradients:
            raise make_nothing_to_train_error(bool(self.frozen))
        if any(map(is_sparse, gradients)):
            if optimizer.is_adaptive:
                raise InputError(
                    f"{optimizer.title} rejects the sparse gradients of {self.graph.title}. "
                    "Use --optimizer sgd, or build its embeddings with sparse=False."
                )
            step.notes.append(_SPARSE_NOTE)
        step.gradients = list(dict.fromkeys(chain(*map(recorder.find_storages, gradients))))
        for storage in step.gradients:
            storage.category = "gradients"

    def _copy_module(self, module: nn.Module) -> ModuleCopy:
        """A copy in the step's mode and in the requested dtype, with `frozen` applied."""

        def run_lazy_forward(lazy: nn.Module) -> None:
            args, kwargs = create_example_inputs(
                lazy, self.options, self.default_shapes, self.is_real
            )
            lazy(*args, **kwargs)

        copy = copy_module(
            module,
            run_lazy_forward,
            training=self.config.train,
            real=self.is_real,
            share_parameters=True,
        )
        source_dtype = get_module_dtype(module)
        tensors = chain(copy.module.parameters(), copy.module.buffers(), copy.copies.values())
        for tensor in {id(x): x for x in tensors if isinstance(x, Tensor)}.values():
            is_parameter = isinstance(tensor, nn.Parameter)
            with suppress(ValueError):  # a lazy parameter that never ran
                replacement = self._convert_tensor(tensor, source_dtype, is_parameter)
                if replacement is not tensor:
                    torch._C._swap_tensor_impl(tensor, replacement)
        frozen_names = {value.name for value in self.frozen}
        for path, submodule in copy.named_modules:
            for name, parameter in submodule.named_parameters(path, recurse=False):
                parameter.requires_grad &= name not in frozen_names
        return copy

    def _create_inputs(self, module: nn.Module, source_dtype: torch.dtype) -> CallArguments:
        """Small integer inputs, such as an attention mask, keep their values."""
        arguments = create_example_inputs(
            module, self.options, self.default_shapes, self.is_real, keeps_integers=True
        )
        return map_tensors(  # type: ignore[no-any-return]
            lambda x: self._convert_tensor(x, source_dtype, x.is_floating_point()), arguments
        )

    def _convert_tensor(
        self, tensor: Tensor, source_dtype: torch.dtype, drops_values: bool
    ) -> Tensor:
        """`tensor` in the requested dtype. Unless the run is real, only a small one has values."""
        is_cast = self.options.dtype and tensor.dtype == source_dtype
        dtype = getattr(torch, self.options.dtype or "") if is_cast else tensor.dtype
        if not is_dense(tensor):
            return tensor
        is_large = tensor.is_floating_point() and tensor.numel() > MAX_CONSTANT_ELEMENTS
        if not self.is_real and (drops_values or is_large or tensor.is_meta):
            return create_dataless_tensor(tensor, dtype).requires_grad_(tensor.requires_grad)
        device = tensor.device if self.is_real else torch.device("cpu")
        if (dtype, device) == (tensor.dtype, tensor.device):
            return tensor
        return tensor.detach().to(device, dtype).requires_grad_(tensor.requires_grad)

    def _create_adapter(self, shape: Shape) -> Tensor:
        weight = torch.zeros(shape, dtype=torch.float32, device="cpu" if self.is_real else META)
        return (weight if self.is_real else create_dataless_tensor(weight)).requires_grad_()


def _count_references(tensor: Tensor) -> int:
    """References to `tensor` and to its views, which grow when autograd saves either."""
    storage_count = (
        torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) if is_dense(tensor) else 0
    )
    return tensor._use_count() + storage_count


def _estimate_step_bytes(graph: Graph) -> int:
    """The weights, their gradients and every activation."""
    activations = (value for node in graph.nodes for value in node.outputs if not value.base)
    return sum(value.nbytes for value in chain(graph.state, graph.state, activations))
