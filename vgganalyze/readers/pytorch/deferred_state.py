"""A module copy in which PyTorch's own layers copy their tensors only when code accesses them.

In eval mode the `forward` of such a layer only reads its tensors, so it may use the originals. Most
tensors of most models are therefore never copied.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.nn.parameter import is_lazy

from vgganalyze.readers.pytorch.object_graph import ObjectCopier
from vgganalyze.readers.pytorch.storage import PLAIN_TENSOR_TYPES

_READ_ONLY_LAYERS = (
    nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.LayerNorm, nn.GroupNorm,
    nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d,
)  # fmt: skip

type TensorTable = dict[str, Tensor | None]


class DeferredTable(MutableMapping[str, Tensor | None]):
    """A layer's `_parameters` or `_buffers`. The first access copies its `originals`."""

    def __init__(self, originals: TensorTable, copier: DeferringCopier) -> None:
        self.originals, self.copier = originals, copier

    @cached_property
    def tensors(self) -> TensorTable:
        return {
            name: None if tensor is None else self.copier.copy_deferred_tensor(tensor)
            for name, tensor in self.originals.items()
        }

    def copy(self) -> TensorTable:
        return self.tensors.copy()

    def __getitem__(self, name: str) -> Tensor | None:
        return self.tensors[name]

    def __setitem__(self, name: str, tensor: Tensor | None) -> None:
        self.tensors[name] = tensor

    def __delitem__(self, name: str) -> None:
        del self.tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in vars(self).get("tensors", self.originals)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __reduce__(self) -> Any:
        return dict, (self.tensors,)


def peek_tensors(table: Mapping[str, Tensor | None]) -> list[tuple[str, Tensor]]:
    """The initialized tensors in `table`, with the original of each one that has no copy yet."""
    if type(table) is DeferredTable and "tensors" not in vars(table):
        copies, originals = table.copier.copies, table.originals.items()
        return [(name, copies.get(id(x), x)) for name, x in originals if x is not None]
    return [(name, x) for name, x in table.items() if x is not None and not is_lazy(x)]


class DeferringCopier(ObjectCopier):
    """It calls `on_copy(original, copy)` for each tensor that is copied after its layer."""

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor]) -> None:
        super().__init__(copy_tensor, copies_modules=True)
        self.on_copy: Callable[[Tensor, Tensor], None] | None = None
        self._layer_types = set(filter(_has_own_methods, _READ_ONLY_LAYERS))
        # By the id of a layer's copy: its original tensors, and its two tables.
        self.layers: dict[int, tuple[TensorTable, object, object]] = {}

    def copy_deferred_tensor(self, original: Tensor) -> Tensor:
        if id(original) not in self.copies:
            with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
                self.copy_object(original)
            if self.on_copy:
                self.on_copy(original, self.copies[id(original)])
        return cast("Tensor", self.copies[id(original)])

    def release_copies(self) -> None:
        """Break the reference cycles, which would keep the original model alive."""
        self.on_copy = None
        self.copies.clear()
        self.layers.clear()

    def call_layer(self, call: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Call one of `layers`, with the original tensors if only its `forward` can see them."""
        (originals, parameters, buffers), state = self.layers[id(module)], vars(module)
        is_private = (
            not (state["training"] or state["_forward_hooks"] or state["_forward_pre_hooks"])
            and not _has_any_global_hook()
            and type(module) in self._layer_types
            and not ("forward" in state or "_conv_forward" in state)
            and state["_parameters"] is parameters
            and state["_buffers"] is buffers
            and self.copies.keys().isdisjoint(map(id, originals.values()))
            and not torch._C._is_any_autocast_enabled()  # it would cache casts of the originals
        )
        if not is_private:
            return call(module, *args, **kwargs)
        state.update(originals)
        try:
            return module.forward(*args, **kwargs)
        finally:
            for name in originals:
                del state[name]

    def _fill_copy(self, original: Any, result: Any) -> None:
        if type(original) not in self._layer_types:
            return super()._fill_copy(original, result)
        originals: TensorTable = {}
        for table in (original._parameters, original._buffers):
            is_plain = [type(x) in PLAIN_TENSOR_TYPES for x in table.values() if x is not None]
            if is_plain and all(is_plain) and id(table) not in self.copies:
                self.copies[id(table)] = DeferredTable(table, self)
                originals |= table
        super()._fill_copy(original, result)
        self.layers[id(result)] = originals, result._parameters, result._buffers
        return None


def _has_own_methods(cls: type) -> bool:
    """False if other code has replaced the methods of PyTorch's class that see its tensors."""
    methods = filter(None, (getattr(cls, name, None) for name in ("forward", "_conv_forward")))
    return all(getattr(x, "__globals__", {}).get("__name__") == cls.__module__ for x in methods)
