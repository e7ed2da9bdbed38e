"""The order of the attempts to trace a module: on meta tensors, and otherwise on real ones."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import nn

from vgganalyze.config.options import describe_input
from vgganalyze.errors import InputError, ShapeError
from vgganalyze.formatting import truncate_text
from vgganalyze.graph.core import Graph
from vgganalyze.isolation.status import show_status
from vgganalyze.readers.host_memory import HostMemoryError, check_available_memory
from vgganalyze.readers.pytorch.forward_pass import Attempt, ForwardPass
from vgganalyze.readers.pytorch.state import count_meta_bytes
from vgganalyze.readers.pytorch.tensor_patches import (
    AutogradRequiredError,
)
from vgganalyze.readers.pytorch.tensors import (
    NATIVE_ACCESS_MESSAGE,
)
from vgganalyze.readers.transformers.inputs import (
    find_pretrained_model,
)
from vgganalyze.readers.user_errors import INPUT_MISMATCH, make_user_error

_INPUT_HINT = "If it takes another input, give that with --size, or whole, as in --input 1x1x28x28."
_CONFIG_HINT = "Check its config, or give the inputs that it needs as --input NAME=SHAPE."
_VALUE_ERROR = re.compile(r"(?i)DataDependent|NotImplemented|meta|device")
_INTEGER_VALUE_NOTE = "The model's code reads integer values, so its cost may depend on the input."
_INTEGER_ATTEMPTS = (
    Attempt(keeps_integers=True),
    Attempt(keeps_integers=True, balances_selections=True),
)
REAL_RUN_NOTE = (
    "The model needs tensor values, so it was run for real. Its cost can depend on them: "
    "these metrics are for {} input."
)


@dataclass
class ModuleTrace(ForwardPass):
    """`largest_tensor_bytes` is from the last failed attempt. It predicts a real run's needs."""

    largest_tensor_bytes: int = 0

    def trace_module(self, module: nn.Module, get_real_module: Callable[[], nn.Module]) -> Graph:
        """The graph of `module`, from meta tensors or, if it needs values, from a real run.

        A transformers model, and one that cannot run, first gets values for its integers alone.
        """
        if type(self.options.example).__name__ == "ndarray":
            raise InputError("The input is an array. Give a tensor: torch.from_numpy(array).")
        is_pretrained = bool(find_pretrained_model(module))
        outcome = self._try_attempts(module, _INTEGER_ATTEMPTS if is_pretrained else [Attempt()])
        if isinstance(outcome, Graph):
            return outcome
        if is_pretrained and not _VALUE_ERROR.search(f"{type(outcome).__name__}: {outcome}"):
            return self._trace_without_cache(module, outcome)
        if isinstance(real_module := self._prepare_real_run(module, get_real_module), nn.Module):
            return self._trace_real_run(real_module)
        graph = self._try_attempts(module, () if is_pretrained else _INTEGER_ATTEMPTS)
        if isinstance(graph, Graph):
            return replace(graph, notes=(*graph.notes, _INTEGER_VALUE_NOTE))
        # Libraries skip their value checks on the meta device.
        if isinstance(
            graph := self._try_attempts(module, [Attempt(hides_meta_device=False)]), Graph
        ):
            return graph
        summary = f"{self.metadata['title']} cannot be traced with meta tensors"
        raise make_user_error(outcome, summary, {"": real_module}) from outcome

    def _trace_without_cache(self, module: nn.Module, error: Exception) -> Graph:
        """A real run would raise `error` too. Some configs describe a cache that cannot work."""
        attempts = [attempt._replace(uses_cache=False) for attempt in _INTEGER_ATTEMPTS]
        if isinstance(graph := self._try_attempts(module, attempts), Graph):
            note = f"It is counted without a KV cache, with which transformers fails: {error}"
            return replace(graph, notes=(*graph.notes, truncate_text(note, 300)))
        summary = f"The forward pass of {self.metadata['title']} fails"
        raise make_user_error(error, summary, {"": _CONFIG_HINT}) from error

    def _try_attempts(self, module: nn.Module, attempts: Iterable[Attempt]) -> Graph | Exception:
        """The first trace that succeeds, or else the last error."""
        failure: Exception = NotImplementedError()
        for attempt in attempts:
            try:
                return self._run_attempt(module, attempt)
            except InputError:
                raise
            except Exception as error:  # a real run raises an error of the model's own again
                failure = error
        return failure

    def _prepare_real_run(
        self, module: nn.Module, get_real_module: Callable[[], nn.Module]
    ) -> nn.Module | str:
        """The module with weights, or the reason why it cannot run."""
        if not self.options.allows_real_run:
            return "At this size it needs a real run."
        weight_bytes = count_meta_bytes(module) * self.has_random_weights
        try:
            # An operator holds its input and its output, and its caller often one more such tensor.
            needed_bytes = weight_bytes + 3 * self.largest_tensor_bytes
            check_available_memory(self.metadata["title"], needed_bytes)
            real_module = get_real_module()
        except HostMemoryError as error:
            return str(error)
        if names := [name for name, p in real_module.named_parameters() if p.is_meta]:
            return (
                f"A real run needs weights, but {names[0]} has device='meta'. Build it on the CPU."
            )
        return real_module

    def _trace_real_run(self, module: nn.Module) -> Graph:
        note = REAL_RUN_NOTE.format("a random" if self.options.example is None else "the given")
        with show_status("Running the model for real"):
            return replace(self._run_attempt(module, Attempt(is_real=True)), warning=note)

    def _run_attempt(self, module: nn.Module, attempt: Attempt) -> Graph:
        """If the forward pass computes gradients, it is repeated with autograd on."""
        tracer = self.create_tracer(module, attempt)
        try:
            with torch.inference_mode(False):
                return self.record_graph(tracer, module, attempt)
        except AutogradRequiredError:
            pass
        except Exception as error:
            values = (v for node in tracer.builder.nodes for v in node.outputs if not v.base)
            self.largest_tensor_bytes = max((value.nbytes for value in values), default=0)
            if NATIVE_ACCESS_MESSAGE in str(error) and not tracer.has_failed:
                self.native_access_scope = tracer.builder.scope.name
            is_shape_error = isinstance(error, ShapeError)
            if not is_shape_error and (isinstance(error, InputError) or not attempt.is_real):
                raise
            title = self.metadata["title"]
            inputs = ", ".join(describe_input(v.shape, v.dtype) for v in tracer.builder.inputs)
            summary = f"{title} fails on an input of {inputs or 'no tensors'}"
            cause = f"{tracer.builder.scope.name or title} {error}" if is_shape_error else None
            hint = _CONFIG_HINT if find_pretrained_model(module) else _INPUT_HINT
            raise make_user_error(error, summary, {INPUT_MISMATCH: hint}, cause) from error
        return self._run_attempt(module, attempt._replace(uses_autograd=True))
