"""The operators that PyTorch chooses on CUDA, applied to CPU tensors.

A backward pass on CUDA tensors needs a GPU. These kernels instead run above autograd, on a dispatch
key that only the recording thread enables, so autograd saves what it would save on CUDA.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vgganalyze.devices import CUDA
from vgganalyze.isolation.patches import patch_in_thread
from vgganalyze.readers.pytorch.autocast import cast_tensors
from vgganalyze.readers.pytorch.step.meta_kernels import CUDNN_MODES

CUDA_ONLY_OPERATORS = frozenset(
    f"aten.{name}{suffix}"
    for name in (
        "_cudnn_rnn",
        "_fused_rms_norm",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_flash_attention",
    )
    for suffix in ("", "_backward")
)
_C: Any = torch._C
_KEY = _C.DispatchKey.AutocastIPU  # unused by PyTorch itself, and just above the CPU's autocast
_CPU_AUTOCAST_KEY = _C.DispatchKey.AutocastCPU
_MAX_FLASH_HEAD_SIZE = 256
_ALIGNMENT_BYTES = 16
aten = torch.ops.aten


@contextmanager
def emulate_cuda_kernels() -> Iterator[None]:
    """Choose CUDA's kernels in this thread, and let `autocast("cuda")` apply to CPU tensors."""
    _register_kernels()
    initialize: Any = torch.autocast.__init__

    def initialize_autocast(
        context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        initialize(context, device_type, dtype, *args, **kwargs)

    included = _C._dispatch_tls_local_include_set().add(_KEY)
    excluded = _C._dispatch_tls_local_exclude_set().remove(_KEY)
    with (
        patch_in_thread(torch.autocast, __init__=initialize_autocast),
        _C._ForceDispatchKeyGuard(included, excluded),
    ):
        yield


@cache
def _register_kernels() -> list[torch.library.Library]:
    """The kernels stay registered for as long as the cache holds the result."""
    fallback, library = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    fallback.fallback(torch.library.fallthrough_kernel, _KEY.name)
    on_cpu, on_cuda = (
        {
            name.removeprefix("aten::")
            for name in _C._dispatch_get_registrations_for_dispatch_key(key)
            if name.startswith("aten::")
        }
        for key in ("AutocastCPU", "AutocastCUDA")
    )
    kernels: dict[str, Any] = dict.fromkeys(on_cpu - on_cuda, _skip_autocast)
    float32_ops = (name for name in on_cuda if name.partition(".")[0] in CUDA.float32_autocast_ops)
    kernels |= dict.fromkeys(float32_ops, _run_in_float32)
    kernels |= {
        f"{mode}.{form}": _run_recurrent for mode in CUDNN_MODES for form in ("input", "data")
    }
    kernels |= {"dropout": _run_dropout, "rms_norm": _run_rms_norm}
    kernels["scaled_dot_product_attention"] = _run_attention
    for name, kernel in kernels.items():
        packet, _, overload = name.partition(".")
        func = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, partial(kernel, func), _KEY.name, with_keyset=True)
    return [fallback, library]


def _skip_autocast(func: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    return func.redispatch(keys.remove(_KEY).remove(_CPU_AUTOCAST_KEY), *args, **kwargs)


def _disable_autocast() -> AbstractContextManager[None]:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_CPU_AUTOCAST_KEY))  # type: ignore[no-any-return]


def _autocast_tensors(tree: Any, dtype: torch.dtype | None = None) -> Any:
    """Under autocast, cast `tree` to `dtype`, which is the low-precision type by default."""
    if not torch.is_autocast_enabled("cpu"):
        return tree
    return cast_tensors(tree, dtype or torch.get_autocast_dtype("cpu"))


def _run_in_float32(func: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    has_explicit_dtype = any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values()))
    args = args if has_explicit_dtype else _autocast_tensors(args, torch.float32)
    with _disable_autocast():
        return _skip_autocast(func, keys, *args, **kwargs)


def _run_dropout(func: Any, keys: Any, x: Tensor, rate: float, train: bool) -> Any:
    if train and 0 < rate < 1 and x.numel():
        return aten.native_dropout(x, rate, True)[0]
    return _skip_autocast(func, keys, x, rate, train)


def _run_rms_norm(func: Any, keys: Any, *args: Any) -> Any:
    if "rms_norm" in CUDA.float32_autocast_ops:
        args = _autocast_tensors(args, torch.float32)
    x, shape, *rest = args
    weight, eps = (*rest, None, None)[:2]
    if weight is not None and weight.dtype != x.dtype:
        return _skip_autocast(func, keys, *args)
    # The CPU's autograd key would decompose it.
    cuda_keys = keys.remove(_KEY).add(_C.DispatchKey.AutogradCUDA)
    return aten._fused_rms_norm.default.redispatch(cuda_keys, x, shape, weight, eps)[0]


def _run_attention(
    _func: Any, _keys: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None,
    dropout: float = 0.0, is_causal: bool = False, scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:  # fmt: skip
    """Flash attention if it applies, then the memory-efficient kernel, then the unfused form."""
    if query.dim() == key.dim() == value.dim() == 3:  # `normalize_unbatched_input` in ATen
        options = mask, dropout, is_causal, scale, enable_gqa
        return _run_attention(_func, _keys, query[None], key[None], value[None], *options).squeeze(
            0
        )
    query, key, value, mask = _autocast_tensors((query, key, value, mask))
    operands, alignment = (query, key, value), _ALIGNMENT_BYTES // query.itemsize
    if mask is not None and mask.dtype == torch.bool:
        zero = torch.scalar_tensor(0.0, dtype=query.dtype)
        mask = torch.where(mask, zero, -torch.inf)
    is_fusable = query.itemsize <= 4 and all(
        x.dim() == 4 and x.stride(-1) == 1 and len(x) == len(query) for x in operands
    )
    head_size = query.shape[-1]
    with _disable_autocast():
        if (
            is_fusable
            and query.itemsize == 2
            and mask is None
            and value.shape[-1] == head_size <= _MAX_FLASH_HEAD_SIZE
        ):
            padded = [_pad_last_dim(x, alignment) for x in operands]
            flash = aten._scaled_dot_product_flash_attention
            output = flash(*padded, dropout, is_causal, scale=scale)[0]
            return output[..., :head_size] if head_size % alignment else output
        if is_fusable and all(
            (enable_gqa or x.shape[1] == query.shape[1]) and x.shape[-1] % alignment == 0
            for x in operands
        ):
            if mask is not None:
                mask = _pad_last_dim(mask, 8)[..., : key.shape[2]].expand(
                    *query.shape[:3], key.shape[2]
                )
            efficient = aten._scaled_dot_product_efficient_attention
            return efficient(*operands, mask, True, dropout, is_causal, scale=scale)[0]
        unfused = aten._scaled_dot_product_attention_math
        return unfused(*operands, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _pad_last_dim(x: Tensor, multiple: int) -> Tensor:
    return functional.pad(x, (0, -x.shape[-1] % multiple)) if x.shape[-1] % multiple else x


def _run_recurrent(func: Any, _keys: Any, x: Tensor, *rest: Any) -> Any:
    is_packed = func._overloadname == "data"
    hidden, weights, _, layer_count, dropout, train, is_bidirectional, *layout = rest[is_packed:]
    x, hidden, weights = _autocast_tensors((x, hidden, weights))
    h, c = hidden if isinstance(hidden, list) else (hidden, None)
    hidden_size = (h if c is None else c).shape[-1]
    results = aten._cudnn_rnn(
        x, weights, len(weights) // len(h), weights[0].detach(), h, c,
        CUDNN_MODES.index(func.overloadpacket.__name__), hidden_size,
        h.shape[-1] % hidden_size, layer_count, any(layout), dropout, train, is_bidirectional,
        rest[0].tolist() if is_packed else [], None,
    )  # fmt: skip
    return results[: 2 if c is None else 3]
