"""A private copy of the user's module, which a forward pass is free to modify."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from vgganalyze.readers.pytorch.deferred_state import DeferringCopier
from vgganalyze.readers.pytorch.object_graph import ObjectCopier
from vgganalyze.readers.pytorch.patches import intercept_module_calls
from vgganalyze.readers.pytorch.tensors import MAX_CONSTANT_ELEMENTS, META, is_meta, share_storage
from vgganalyze.readers.pytorch.tracer import Tracer


class ModuleCopy(NamedTuple):
    module: nn.Module
    named_modules: list[tuple[str, nn.Module]]
    copier: ObjectCopier

    @property
    def copies(self) -> Mapping[int, Any]:
        """Maps the id of each original module and tensor to its copy."""
        return self.copier.copies


def copy_module(
    module: nn.Module,
    run_forward: Callable[[nn.Module], object],
    *,
    training: bool,
    real: bool,
    share_parameters: bool,
    defers_state: bool = False,
) -> ModuleCopy:
    """Copy `module`, initialize its lazy layers by `run_forward`, and set its `training` mode.

    With `share_parameters`, large parameters use the original's memory until a `Tracer` sees a
    write to them. Unless the run is `real`, so do large buffers. If it `defers_state`, the copy
    has a `DeferringCopier`.
    """
    copier = create_module_copier(
        real=real, share_parameters=share_parameters, defers_state=defers_state
    )
    module = copier.copy_object(module)
    named_modules = list_named_modules(module)
    module_types = {type(submodule) for _, submodule in named_modules}
    if any(issubclass(cls, LazyModuleMixin) for cls in module_types):
        for _, submodule in named_modules:
            submodule.training = False
        with Tracer(real).record_operators(), intercept_module_calls(copier.copies):
            run_forward(module)
        named_modules = list_named_modules(module)
    if all(cls.train is nn.Module.train for cls in module_types):
        for _, submodule in named_modules:
            vars(submodule)["training"] = training
    else:  # an overridden `train` may write to parameters, as LoRA layers do
        with Tracer(real=True):
            module.train(training)
    return ModuleCopy(module, named_modules, copier)


def list_named_modules(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Every module with its path, which leaves out `torch.compile`'s wrappers."""
    return [
        (
            ".".join(p for p in path.split(".") if p != "_orig_mod")
            if "_orig_mod" in path
            else path,
            submodule,
        )
        for path, submodule in module.named_modules()
    ]


def create_module_copier(
    *, real: bool, share_parameters: bool, defers_state: bool = False
) -> ObjectCopier:
    copy_tensor = partial(_copy_tensor, real=real, share_parameters=share_parameters)
    return (
        DeferringCopier(copy_tensor)
        if defers_state
        else ObjectCopier(copy_tensor, copies_modules=True)
    )


def _copy_tensor(tensor: Tensor, real: bool, share_parameters: bool) -> Tensor:
    cls: Any = type(tensor)
    if cls is not Tensor and cls is not nn.Parameter and is_lazy(tensor):
        return cls(tensor.requires_grad, tensor.device if real else META, tensor.dtype)  # type: ignore[no-any-return]
    is_parameter, data = isinstance(tensor, nn.Parameter), tensor.data
    if not is_meta(data):
        is_shared = (
            share_parameters and (is_parameter or not real) and data.numel() > MAX_CONSTANT_ELEMENTS
        )
        data = share_storage(data) if is_shared else data.clone()
    requires_grad = tensor.requires_grad and tensor.is_leaf
    if type(data) is Tensor and cls is not Tensor:
        data = Tensor._make_subclass(cls, data, requires_grad)
    elif requires_grad:
        data.requires_grad_()
    if attributes := vars(tensor):
        vars(data).update(attributes | vars(data))
    return data
