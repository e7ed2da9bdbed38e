"""What the model's code sees of a traced tensor, which must be what it would see in a real run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from vgganalyze.graph import ops
from vgganalyze.graph.core import Node
from vgganalyze.graph.dependencies import DependencyTracker
from vgganalyze.graph.dtypes import is_differentiable
from vgganalyze.isolation.patches import patch_in_thread
from vgganalyze.readers.pytorch.patches import (
    accept_flex_attention_gradients,
    clone_tensor,
    format_without_values,
)
from vgganalyze.readers.pytorch.tensors import is_meta
from vgganalyze.readers.pytorch.tracer import Tracer
from vgganalyze.readers.pytorch.write_protection import make_unsharing_exports

_BASE: Any = torch._C.TensorBase
type _Patches = dict[str, Callable[..., Any]]


class AutogradRequiredError(Exception):
    """The forward pass computes gradients itself, so it must be traced with autograd on."""


@contextmanager
def patch_tensors(
    tracer: Tracer, device: torch.device | None, uses_autograd: bool
) -> Iterator[None]:
    """Hide the trace from the model's code. Without a `device`, it sees its meta tensors.

    `Tensor` is patched in one step, because each change resets Python's caches of its attributes.
    """
    patches: _Patches = {} if tracer.is_real else {"__deepcopy__": clone_tensor}
    with ExitStack() as stack:
        if device:
            patches |= _make_export_patches(tracer)
        if device and not tracer.is_real:
            patches |= _make_device_patches(tracer, device)
            stack.enter_context(format_without_values(is_meta))
        if not uses_autograd:
            patches |= stack.enter_context(_emulate_autograd(tracer))
        with patch_in_thread(Tensor, **patches):
            yield


def _make_device_patches(tracer: Tracer, device: torch.device) -> _Patches:
    """Make meta tensors claim to be on `device`, except to the tracer's own rules."""
    template = torch.empty(0, device=device)

    def make_getter(name: str) -> Callable[[Tensor], Any]:
        get_attribute = getattr(_BASE, name).__get__
        return lambda x: get_attribute(template if is_meta(x) and not tracer.operator else x)

    def get_type(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_query = is_meta(x) and not (args or kwargs)
        return _BASE.type(template.to(x.dtype) if is_query else x, *args, **kwargs)

    getters = {name: make_getter(name) for name in ("device", "is_meta", "is_cpu", "is_cuda")}
    return getters | {"type": get_type}


@contextmanager
def _emulate_autograd(tracer: Tracer) -> Iterator[_Patches]:
    """Answer `requires_grad` as autograd would, whose kernels the tracer skips.

    Raises `AutogradRequiredError` if the model needs a real backward graph.
    """
    is_required = False

    def require_autograd(*_: Any, **__: Any) -> bool:
        nonlocal is_required
        is_required = True
        raise AutogradRequiredError

    def passes_gradient(node: Node) -> bool:
        return not isinstance(node.op, ops.Detach) and is_differentiable(node.output.dtype)

    builder = tracer.builder
    needs_grad = DependencyTracker(builder.nodes, passes_gradient)
    if tracer.training:
        needs_grad.values.update(x for x in builder.state + builder.inputs if x.trainable)

    def get_requires_grad(x: Tensor) -> bool:
        if _BASE.requires_grad.__get__(x):
            return True
        value = None if tracer.operator else tracer.find_value(x)
        if value is None or value.role in ("buffer", "constant", "input", "parameter"):
            return False
        if tracer.training:
            return needs_grad.contains_value(value)
        return torch.is_grad_enabled() and require_autograd()

    try:
        with (
            accept_flex_attention_gradients(),
            patch_in_thread(torch.autograd, grad=require_autograd, backward=require_autograd),
            patch_in_thread(torch.autograd.forward_ad, enter_dual_level=require_autograd),
        ):
            yield {"requires_grad": get_requires_grad}
    finally:
        if is_required:  # even if the model caught the exception
            raise AutogradRequiredError


def _make_export_patches(tracer: Tracer) -> _Patches:
    """Tell the tracer when code reads a tensor's memory, which the dispatcher does not see."""
    unsharing_exports = make_unsharing_exports()

    def make_export(name: str, op_name: str, is_certain: bool) -> Callable[..., Any]:
        export = unsharing_exports.get(name) or getattr(Tensor, name)

        def export_tensor(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not tracer.operator:
                tracer.read_contents(x)
                if x.is_floating_point() or name != "tolist":  # integers are usually sizes
                    tracer.external_work.record_export(tracer.read_value(x), op_name, is_certain)
            return export(x, *args, **kwargs)

        return export_tensor

    return {
        "numpy": make_export("numpy", "external::numpy", True),
        "__dlpack__": make_export("__dlpack__", "external::dlpack", True),
        "data_ptr": make_export("data_ptr", "external::native", False),
        "tolist": make_export("tolist", "external::python", False),
    }
