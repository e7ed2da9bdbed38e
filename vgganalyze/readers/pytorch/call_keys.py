"""An operator's arguments as a hashable key, under which its result's description is cached."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

type CallKey = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]


def make_call_key(
    args: Sequence[Any], kwargs: Mapping[str, Any], describe_tensor: Callable[[Tensor], Any]
) -> CallKey:
    """It includes each argument's type, because 1, 1.0 and True promote differently."""
    positional = _describe_arguments(args, describe_tensor)
    if not kwargs:
        return positional, ()
    values = _describe_arguments(kwargs.values(), describe_tensor)
    return positional, tuple(zip(kwargs, values, strict=True))


def _describe_arguments(
    arguments: Iterable[Any], describe_tensor: Callable[[Tensor], Any]
) -> tuple[Any, ...]:
    key: list[Any] = []
    for argument in arguments:
        if (cls := type(argument)) is list:
            key.append((list, _describe_arguments(argument, describe_tensor)))
        elif issubclass(cls, Tensor):
            key.append((Tensor, describe_tensor(argument)))
        else:
            key.append((cls, None if cls is torch.Generator else argument))
    return tuple(key)


def restore_call(
    key: CallKey, restore_tensor: Callable[[Any], Any]
) -> tuple[list[Any], dict[str, Any]]:
    def restore_argument(description: Any) -> Any:
        cls, value = description
        if cls is list:
            return list(map(restore_argument, value))
        return restore_tensor(value) if cls is Tensor else value

    return list(map(restore_argument, key[0])), {k: restore_argument(v) for k, v in key[1]}
