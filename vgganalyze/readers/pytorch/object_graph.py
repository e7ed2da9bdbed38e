"""Finding and replacing the tensors in any container, dataclass, cache or other Python object."""

import collections
import copy
import copyreg
import dataclasses
import functools
import inspect
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from vgganalyze.readers.pytorch.storage import PLAIN_TENSOR_TYPES

_ATOMIC_TYPES = frozenset({bool, bytes, float, int, str, type, types.NoneType, torch.Size})
_CONTAINER_TYPES = (
    collections.OrderedDict, collections.defaultdict, dict, list, set, collections.deque,
    types.SimpleNamespace,
)  # fmt: skip
# Other classes of the standard library are resources: locks, loggers, files, queues.
_RECORD_PACKAGES = {"abc", "argparse", "builtins", "collections", "types", "typing"}
_RESOURCE_PACKAGES = sys.stdlib_module_names - _RECORD_PACKAGES
_SHARED_TYPES = (Dataset, DataLoader, torch.optim.Optimizer)
_VALUE_TYPES = (bytearray, np.ndarray, random.Random, np.random.Generator, np.random.RandomState)
_MAX_COPIED_ARRAY_BYTES = 2**26  # a larger array is a data set, not a model's state
_MODULE_TABLES = frozenset(
    name for name, item in vars(nn.Module()).items() if isinstance(item, _CONTAINER_TYPES)
)


def iter_tensors(root: object) -> Iterator[Tensor]:
    """Yield every tensor that is reachable from `root`, depth first, except those of modules."""
    stack, visited = [root], set[int]()
    while stack:
        item = stack.pop()
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, tuple):
            stack += reversed(item)
        elif id(item) not in visited and not isinstance(item, nn.Module):
            visited.add(id(item))
            stack += reversed(_list_members(item))


def list_output_tensors(result: object) -> list[Tensor]:
    """The tensors that a forward pass returns, also inside objects such as distributions.

    A KV cache is state for the next call, and not an output.
    """
    if isinstance(result, Tensor):
        return [result]
    if _is_cache(result) or isinstance(result, nn.Module):
        return []
    if isinstance(result, (tuple, list, Mapping)) or dataclasses.is_dataclass(result):
        members = result if isinstance(result, tuple) else _list_members(result)
        return [tensor for member in members for tensor in list_output_tensors(member)]
    return list({id(tensor): tensor for tensor in iter_tensors(result)}.values())


def list_cache_tensors(result: object) -> list[Tensor] | None:
    """The tensors in the KV caches that a forward pass returns, without their counters."""
    members = result if isinstance(result, tuple) else _list_members(result)
    if not (caches := [member for member in members if _is_cache(member)]):
        return None
    return list({id(x): x for x in iter_tensors(caches) if x.dim() > 1}.values())


def _is_cache(candidate: object) -> bool:
    return type(candidate).__name__.endswith("Cache")


def map_tensors(function: Callable[[Tensor], Tensor], root: Any) -> Any:
    """Return a copy of `root` in which `function` has replaced each occurrence of a tensor."""
    return ObjectCopier(function, copies_modules=False).copy_object(root)


class ObjectCopier:
    """Copies an object graph without calling any constructor or `__deepcopy__` method.

    Classes, native objects and resources such as locks and loggers are shared with the original.
    With `copies_modules`, modules, hooks and closures are copied too, and tied tensors stay tied.
    `copies` maps the id of each original to its copy.
    """

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor], copies_modules: bool) -> None:
        self._copy_tensor, self._copies_modules = copy_tensor, copies_modules
        self.copies: dict[int, Any] = {}
        self._originals: list[object] = []  # keeps the ids in `copies` unique
        self._unfilled: list[tuple[Any, Any]] = []  # a work list, as a graph can be very deep

    def copy_object(self, root: Any) -> Any:
        result = self._get_copy(root)
        while self._unfilled:
            self._fill_copy(*self._unfilled.pop())
        return result

    def _get_copy(self, item: Any) -> Any:
        cls = type(item)
        if cls in _ATOMIC_TYPES or (cls is tuple and _ATOMIC_TYPES.issuperset(map(type, item))):
            return item
        result = self.copies.get(id(item))
        if result is None:
            result = (
                self._copy_tensor(item) if cls in PLAIN_TENSOR_TYPES else self._create_copy(item)
            )
            if self._copies_modules or not isinstance(item, Tensor | tuple):
                self.copies[id(item)] = result
                self._originals.append(item)
        return result

    def _create_copy(self, item: Any) -> Any:
        cls: Any = type(item)
        if base := _get_copyable_base(cls):
            is_shared = not self._copies_modules and issubclass(cls, nn.Module)
            if is_shared or (base is object and _is_sentinel(item)):
                return item
            result = base.__new__(cls)
            self._unfilled.append((item, result))
            return result
        if issubclass(cls, Tensor):
            return self._copy_tensor(item)
        if issubclass(cls, tuple):
            return self._copy_tuple(item)
        if issubclass(cls, _VALUE_TYPES) and getattr(item, "nbytes", 0) <= _MAX_COPIED_ARRAY_BYTES:
            return copy.deepcopy(item)
        if cls is torch.Generator:
            return item.clone_state()
        return self._copy_callable(item) if self._copies_modules else item

    def _copy_tuple(self, item: tuple[Any, ...]) -> tuple[Any, ...]:
        members = [self._get_copy(member) for member in item]
        if all(new is old for new, old in zip(members, item, strict=True)):
            return item
        is_struct_sequence = hasattr(item, "n_sequence_fields")  # such as `torch.return_types.max`
        return type(item)(members) if is_struct_sequence else tuple.__new__(type(item), members)

    def _copy_callable(self, item: Any) -> Any:
        """Rebind a method, closure or weak reference, so that it refers to the copies."""
        cls: Any = type(item)
        if cls is types.MethodType:
            return cls(self._get_copy(item.__func__), self._get_copy(item.__self__))
        if cls is functools.partial:
            keywords = {name: self._get_copy(value) for name, value in item.keywords.items()}
            result = cls(self._get_copy(item.func), *self._get_copy(item.args), **keywords)
            vars(result).update(vars(item))
            return result
        if cls is weakref.ref and (referent := item()) is not None:
            return weakref.ref(self._get_copy(referent))
        if cls is types.CellType:
            self._unfilled.append((item, cell := cls()))
            return cell
        return self._copy_function(item) if cls is types.FunctionType else item

    def _copy_function(self, function: Any) -> Any:
        namespace = function.__globals__
        if namespace.get("__name__") == "torch._dynamo.eval_frame":  # the result of `torch.compile`
            closure = inspect.getclosurevars(function).nonlocals
            return self._get_copy(closure["fn"]) if "fn" in closure else function
        module_globals = {
            name: self._get_copy(value)
            for name in function.__code__.co_names
            if type(value := namespace.get(name)) is types.MethodType
            or issubclass(type(value), nn.Module)
            if issubclass(type(getattr(value, "__self__", value)), nn.Module)
        }
        importable = getattr(sys.modules.get(function.__module__), function.__name__, None)
        has_state = importable is not function and (function.__closure__ or function.__defaults__)
        if not (module_globals or has_state):
            return function
        result = types.FunctionType(
            function.__code__,
            namespace | module_globals if module_globals else namespace,
            closure=function.__closure__ and tuple(map(self._get_copy, function.__closure__)),
            kwdefaults=function.__kwdefaults__,
        )
        self._unfilled.append((function, result))
        return result

    def _fill_copy(self, original: Any, result: Any) -> None:
        get_copy = self._get_copy
        cls: Any = type(original)
        if cls is types.FunctionType:
            functools.update_wrapper(result, original)
            result.__wrapped__ = vars(original).get("__wrapped__", original)
            result.__defaults__ = get_copy(original.__defaults__)
            return
        if cls is types.CellType:
            if original != types.CellType():
                result.cell_contents = get_copy(original.cell_contents)
            return
        base: Any = _get_copyable_base(cls)
        if issubclass(base, dict):
            set_item = base.__setitem__
            for key, value in list(base.items(original)):
                set_item(
                    result, key if type(key) is str else self._get_key_copy(key), get_copy(value)
                )
            if base is collections.defaultdict:
                result.default_factory = original.default_factory
        elif base is set:
            set.update(result, map(self._get_key_copy, list(original)))
        elif base is list:
            list.extend(result, map(get_copy, list.copy(original)))
        elif base is collections.deque:
            base.__init__(result, map(get_copy, list(original)), original.maxlen)
        if cls.__dictoffset__:
            state = object.__getattribute__(result, "__dict__")
            state.update(object.__getattribute__(original, "__dict__"))
            state.pop("_compiled_call_impl", None)  # set by `Module.compile`
            for name, value in state.items():
                if (value_type := type(value)) not in _ATOMIC_TYPES:
                    is_empty_table = name in _MODULE_TABLES and not value  # most tables of hooks
                    state[name] = value_type() if is_empty_table else get_copy(value)
        for name in _list_slots(cls):
            if hasattr(original, name):
                object.__setattr__(result, name, get_copy(getattr(original, name)))

    def _get_key_copy(self, key: Any) -> Any:
        """Only keys that hash by identity are copied, because a copy is still empty here."""
        is_identity = self._copies_modules and isinstance(key, Tensor | nn.Module)
        return self._get_copy(key) if is_identity else key


@functools.lru_cache(maxsize=4096)
def _get_copyable_base(cls: type) -> Any:
    """The built-in type that allocates instances of `cls`; None if they must be shared."""
    packages = {str(parent.__module__).partition(".")[0] for parent in cls.__mro__}
    is_resource = hasattr(cls, "__del__") or not packages.isdisjoint(_RESOURCE_PACKAGES)
    if (is_resource or issubclass(cls, _SHARED_TYPES)) and not issubclass(cls, nn.Module):
        return None
    base: Any = next((base for base in _CONTAINER_TYPES if issubclass(cls, base)), object)
    try:
        base.__new__(cls)
    except TypeError:  # a native type
        return None
    return base


@functools.lru_cache(maxsize=4096)
def _list_slots(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined, no-any-return]


def _is_sentinel(item: object) -> bool:
    """Whether it has no state, so that code can only be using its identity."""
    cls: Any = type(item)
    return not getattr(item, "__dict__", None) and not _list_slots(cls)


def _list_members(item: Any) -> list[Any]:
    cls: Any = type(item)
    base = _get_copyable_base(cls)
    if base is None:
        return []
    if issubclass(base, dict) and len(item):  # its attributes would repeat its values
        return list(base.values(item))
    members = list(item) if base in (list, set, collections.deque) else []
    members += getattr(item, "__dict__", {}).values()
    return members + [getattr(item, name, None) for name in _list_slots(cls)]
