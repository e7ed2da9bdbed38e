"""One attempt to trace a module's forward pass."""

from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import nn

from vgganalyze.config.options import Options
from vgganalyze.graph.core import Graph
from vgganalyze.isolation.random_state import has_drawn_host_numbers, seed_random_state
from vgganalyze.readers.pytorch.assumed_values import BALANCED_ROUTING_NOTE, ValueAssumptions
from vgganalyze.readers.pytorch.inputs import CallArguments, create_example_inputs, get_module_dtype
from vgganalyze.readers.pytorch.module_copy import ModuleCopy, copy_module
from vgganalyze.readers.pytorch.object_graph import (
    iter_tensors,
    list_cache_tensors,
    list_output_tensors,
)
from vgganalyze.readers.pytorch.scopes import track_scopes
from vgganalyze.readers.pytorch.state import track_state
from vgganalyze.readers.pytorch.tensor_patches import patch_tensors
from vgganalyze.readers.pytorch.tensors import MAX_INTEGER_ELEMENTS, MAX_RETRY_ELEMENTS
from vgganalyze.readers.pytorch.tracer import Tracer
from vgganalyze.readers.transformers.cache import list_cache_windows
from vgganalyze.readers.transformers.inputs import (
    check_inputs,
    find_context_length,
    find_pretrained_model,
)
from vgganalyze.shapes import Shape

_RANDOM_PATH_NOTE = (
    "The model's code reads random numbers, so its cost may differ between runs. "
    "These metrics are for one seeded run."
)


class Attempt(NamedTuple):
    """How a forward pass is traced. The defaults are the cheapest way.

    With `keeps_integers`, integer inputs and masks have values, and with `balances_selections` so
    do a router's choices. Without `hides_meta_device`, the model's code sees its meta tensors.
    """

    is_real: bool = False
    keeps_integers: bool = False
    balances_selections: bool = False
    hides_meta_device: bool = True
    uses_cache: bool = True
    uses_autograd: bool = False


@dataclass
class ForwardPass:
    """`default_shapes` are the input shapes that the module is made for, and `metadata` fills the
    graph's fields. `has_random_weights` is true if the module was constructed for this analysis.
    `native_access_scope` is where native code read a tensor in an earlier attempt.
    """

    options: Options
    default_shapes: tuple[Shape, ...]
    has_random_weights: bool
    metadata: dict[str, Any]
    native_access_scope: str | None = None

    def create_tracer(self, module: nn.Module, attempt: Attempt) -> Tracer:
        options, is_routed = self.options, attempt.balances_selections
        overrides = None
        if options.dtype:
            overrides = {str(get_module_dtype(module)).removeprefix("torch."): options.dtype}
        passes_checks = attempt.keeps_integers and bool(find_pretrained_model(module))
        assumptions = ValueAssumptions(passes_checks, is_routed)
        tracer = Tracer(attempt.is_real, overrides, options.train, assumptions)
        if attempt.keeps_integers:
            tracer.max_mask_elements = MAX_RETRY_ELEMENTS if is_routed else MAX_INTEGER_ELEMENTS
        return tracer

    def record_graph(self, tracer: Tracer, module: nn.Module, attempt: Attempt) -> Graph:
        options, shapes, is_real = self.options, self.default_shapes, attempt.is_real

        def run_lazy_forward(lazy_copy: nn.Module) -> None:
            arguments = create_example_inputs(lazy_copy, options, shapes, is_real)
            lazy_copy(*arguments[0], **arguments[1])

        args, kwargs = create_example_inputs(
            module, options, shapes, is_real, attempt.keeps_integers, has_labels=False
        )
        names = {id(tensor): name for name, tensor in kwargs.items()}
        for index, tensor in enumerate(iter_tensors((args, kwargs))):
            tracer.add_input(tensor, names.get(id(tensor), f"input{index or ''}"))
        notes, metadata = [], self.metadata
        if pretrained := find_pretrained_model(module):
            notes += check_inputs(pretrained, args, kwargs)
            metadata = metadata | {"context_length": find_context_length(pretrained)}
            kwargs |= {} if attempt.uses_cache else {"use_cache": False}
        copy = copy_module(
            module,
            run_lazy_forward,
            training=options.train,
            real=is_real,
            share_parameters=True,
            defers_state=not (is_real or options.train or attempt.uses_autograd),
        )
        with track_state(tracer, copy):
            result, is_random = self._run_forward(
                tracer, copy, (args, kwargs), attempt, self._find_device(module)
            )
            outputs = list_output_tensors(result)
            tracer.finish_external_work(outputs, self.native_access_scope)
            notes += [_RANDOM_PATH_NOTE] * is_random
            notes += [BALANCED_ROUTING_NOTE] * tracer.assumptions.has_balanced
            if (cache := list_cache_tensors(result)) and pretrained:
                metadata = metadata | {"cache_windows": list_cache_windows(result, cache)}
            return tracer.finish_graph(outputs, cache, notes=tuple(notes), **metadata)

    def _run_forward(
        self,
        tracer: Tracer,
        copy: ModuleCopy,
        arguments: CallArguments,
        attempt: Attempt,
        device: torch.device,
    ) -> tuple[Any, bool]:
        """The result, and whether random numbers may have steered the model's code."""
        if self.has_random_weights:
            tracer.random_values.values.update(v for v in tracer.builder.state if v.trainable)
        reported_device = device if attempt.hides_meta_device else None
        with (
            tracer.autocast.follow_regions(device.type),
            seed_random_state(),
            track_scopes(tracer.builder, copy),
            patch_tensors(tracer, reported_device, attempt.uses_autograd),
        ):
            with tracer.record_operators(skips_autograd=not attempt.uses_autograd):
                result = copy.module(*arguments[0], **arguments[1])
            is_random = tracer.reads_random_values or has_drawn_host_numbers()
        if tracer.has_failed and not attempt.is_real:
            tracer.raise_data_dependent_error()
        return result, is_random

    def _find_device(self, module: nn.Module) -> torch.device:
        """The device that a real run would use."""
        tensors = chain(iter_tensors(self.options.example), islice(module.parameters(), 1))
        return next((x.device for x in tensors if not x.is_meta), torch.device("cpu"))
