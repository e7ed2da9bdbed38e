"""Constructing a module with meta parameters, or with real ones that fit in memory."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from vgganalyze.readers.host_memory import MAX_UNCHECKED_BYTES, check_available_memory
from vgganalyze.readers.pytorch.tensors import (
    META,
    NoDynamoDispatchMode,
    flatten_tensors,
    make_meta_tensor,
    move_to_meta,
)

_FACTORIES = {"empty", "zeros", "ones", "rand", "randn"}
_MAX_REAL_WEIGHT_ELEMENTS = 2**12


class MetaInitMode(NoDynamoDispatchMode):
    """Large floating-point tensors become meta tensors. Small ones keep their values.

    Constructors read sizes from small tensors, so `torch.device("meta")` is not enough.
    """

    is_enabled = True
    has_meta_tensors = False

    def disable(self) -> None:
        self.is_enabled = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.is_enabled:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if name in _FACTORIES and prod(args[0]) > _MAX_REAL_WEIGHT_ELEMENTS:
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            if dtype.is_floating_point:
                self.has_meta_tensors = True
                return make_meta_tensor(args[0], dtype)
        if not any(tensor.is_meta for tensor in flatten_tensors(args)):
            return func(*args, **kwargs)
        if name.endswith("_") and torch.Tag.inplace_view not in func.tags:
            if not args[0].is_meta:
                raise NotImplementedError("a small tensor is being filled from a large one")
            return args[0]
        if name in ("mul", "div") and isinstance(args[1], int | float):  # as in `randn(...) * 0.02`
            return make_meta_tensor(args[0].shape, args[0].dtype)
        return func(
            *move_to_meta(args), **(kwargs | {"device": META} if "device" in kwargs else kwargs)
        )


class AllocationGuard(NoDynamoDispatchMode):
    """Stops a constructor before it exhausts the memory, since its size is not known ahead."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ in _FACTORIES and kwargs.get("device") != META:
            itemsize = (kwargs.get("dtype") or torch.get_default_dtype()).itemsize
            if (nbytes := prod(args[0]) * itemsize) > MAX_UNCHECKED_BYTES:
                check_available_memory(self._title, 2 * nbytes)
        return func(*args, **kwargs)
