"""Argument validation for the fast shape rules, by running the real operator on tiny tensors.

PyTorch's own kernel then decides which calls are valid and what dtype they return, so no check of
it is repeated here. A call that it rejects is repeated in a real run, which gives the real message.
"""

import re
from functools import lru_cache
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from vgganalyze.readers.pytorch.call_keys import CallKey, make_call_key, restore_call
from vgganalyze.readers.pytorch.tensors import flatten_tensors

# These compare sizes with integer arguments, so they keep their sizes and get an empty batch.
_SIZE_DEPENDENT = re.compile(r"conv|pool|pad|upsample|im2col|group_norm|shuffle")
_ACCEPTS_UNBATCHED = re.compile(r"conv(?!olution)|pool|pad|im2col")
_get_shape_and_dtype = attrgetter("shape", "dtype")
_TAKES_INDICES = ("embedding", "index", "index_select")


class _TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def validate_call(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
    """Raise what `func` raises for these arguments, and return its first result's dtype.

    The dtype is None if the CPU lacks a kernel for a low-precision type that a GPU supports.
    """
    key = make_call_key(args, kwargs, _get_shape_and_dtype)
    try:
        return _run_miniature(func, key, None, torch.get_default_dtype())
    except RuntimeError as error:
        if not re.search("not implemented for '(Half|BFloat|Float\\d)", str(error)):
            raise
    _run_miniature(func, key, torch.float32, torch.get_default_dtype())
    return None


@lru_cache(maxsize=2**14)
def _run_miniature(func: Any, key: CallKey, float_dtype: Any, _default_dtype: Any) -> torch.dtype:
    name = func.overloadpacket.__name__
    args, kwargs = restore_call(key, _TensorSpec._make)
    sizes = {0: 0, 1: 1}  # equal sizes stay equal, and different ones stay different
    if name == "scaled_dot_product_attention":
        args[4:5] = [0.0] * len(args[4:5])  # dropout would draw random numbers
        sizes |= {size: size for spec in args[:2] for size in spec.shape[-3:-2]}  # grouped heads
    unused_sizes = (size for size in count(2) if size not in sizes.values())

    def shrink_shape(shape: Any) -> list[int]:
        return [sizes[n] if n in sizes else sizes.setdefault(n, next(unused_sizes)) for n in shape]

    def create_tensor(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(create_tensor, argument))
        if not isinstance(argument, _TensorSpec):
            return argument
        shape, dtype = argument
        dtype = float_dtype if float_dtype and dtype.is_floating_point else dtype
        if "conv" in name:  # its kernel would copy an expanded weight
            return torch.empty(shape, dtype=dtype, device="cpu")
        if _SIZE_DEPENDENT.search(name):
            return torch.ones((), dtype=dtype, device="cpu").expand(shape)
        return torch.full(
            shrink_shape(shape), name not in _TAKES_INDICES, dtype=dtype, device="cpu"
        )

    if _SIZE_DEPENDENT.search(name):
        _shrink_batch(name, args)
    elif name in ("layer_norm", "rms_norm"):
        args[1] = shrink_shape(args[1])
    elif name == "topk":
        args[1] = 0
    result = func(*create_tensor(args), **{k: create_tensor(arg) for k, arg in kwargs.items()})
    return next(flatten_tensors(result)).dtype


def _shrink_batch(name: str, args: list[Any]) -> None:
    """Give the input in `args` an empty batch, for which a kernel only checks sizes.

    Unusual dtypes need real samples to be checked.
    """
    shape, dtype = args[0]
    weights = [arg for arg in args[1:] if isinstance(arg, _TensorSpec) and "unpool" not in name]
    is_unusual = not dtype.is_floating_point or any(x.dtype != dtype for x in weights)
    if digit := re.search(r"(\d)d", name):
        spatial_rank = int(digit[1])
    else:
        spatial_rank = len(args[1]) // 2 if "pad" in name else 2
    is_unbatched = _ACCEPTS_UNBATCHED.search(name) and len(shape) == spatial_rank + 1
    if is_unbatched or (name.startswith("pixel") and len(shape) == 3):
        shape = (1, *shape)
    batch_size = min([2, *shape[:1]]) if is_unusual else 0
    if "unpool" in name and args[1].shape == args[0].shape:
        args[1] = args[1]._replace(shape=(batch_size, *shape[1:]))
    args[0] = args[0]._replace(shape=(batch_size, *shape[1:]) if shape else ())
