"""Tracking which module is running."""

from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from vgganalyze.graph.builder import GraphBuilder
from vgganalyze.graph.core import Scope
from vgganalyze.readers.pytorch.deferred_state import DeferringCopier
from vgganalyze.readers.pytorch.module_copy import ModuleCopy
from vgganalyze.readers.pytorch.patches import intercept_module_calls


def map_scope_paths(named_modules: list[tuple[str, nn.Module]]) -> dict[int, str]:
    """The path of each module whose call is a scope, by the module's id."""
    return {
        id(submodule): path
        for path, submodule in named_modules
        if path and ".parametrizations" not in path
    }


def track_scopes(builder: GraphBuilder, copy: ModuleCopy) -> AbstractContextManager[None]:
    """Keep `builder.scope` at the innermost running module. After an error it stays there."""
    paths = map_scope_paths(copy.named_modules)
    copier = copy.copier if isinstance(copy.copier, DeferringCopier) else None

    def call_in_scope(call: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not (path := paths.get(id(module))):
            return call(module, *args, **kwargs)
        is_layer = not module._modules or "parametrizations" in module._modules
        level: Any = "layer" if is_layer else "module"
        caller = builder.scope
        builder.scope = Scope(path, level, caller, type(module).__name__)
        if copier and id(module) in copier.layers:
            result = copier.call_layer(call, module, args, kwargs)
        else:
            result = call(module, *args, **kwargs)
        builder.scope = caller
        return result

    return intercept_module_calls(copy.copies, call_in_scope)
