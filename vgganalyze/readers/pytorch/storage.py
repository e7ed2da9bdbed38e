"""Tensors whose storage differs from their shape: sparse, quantized, packed and wrapper tensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_SPARSE_PARTS = {
    torch.sparse_coo: ("_values", "_indices"),
    torch.sparse_csr: ("values", "crow_indices", "col_indices"),
    torch.sparse_bsr: ("values", "crow_indices", "col_indices"),
    torch.sparse_csc: ("values", "ccol_indices", "row_indices"),
    torch.sparse_bsc: ("values", "ccol_indices", "row_indices"),
}
PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
_CHANNEL_PARAMETER_BYTES = 8  # a 32-bit scale and zero point
_PER_TENSOR_SCHEMES = (torch.per_tensor_affine, torch.per_tensor_symmetric)


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in _SPARSE_PARTS


def is_dense(tensor: Tensor) -> bool:
    """Whether its shape and dtype describe its storage."""
    is_plain = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_plain and (type(tensor) in PLAIN_TENSOR_TYPES or not list_inner_tensors(tensor))


def list_inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors inside a wrapper subclass, data first. Empty for any other tensor."""
    cls: Any = type(tensor)
    if cls.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return []
    names = (
        cls.__tensor_flatten__(tensor)[0] if hasattr(cls, "__tensor_flatten__") else vars(tensor)
    )
    members = [member for name in names if isinstance(member := getattr(tensor, name), Tensor)]
    return [inner for member in members for inner in list_inner_tensors(member) or [member]]


def list_stored_tensors(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold the data of `tensor`, values first."""
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        return [tensor]
    if is_sparse(tensor):
        return [getattr(tensor.detach(), name)() for name in _SPARSE_PARTS[tensor.layout]]
    return list_inner_tensors(tensor) or [tensor]


def count_stored_bytes(tensor: Tensor) -> int:
    if not tensor.is_quantized:
        return sum(part.nbytes for part in list_stored_tensors(tensor))
    is_per_channel = tensor.qscheme() not in _PER_TENSOR_SCHEMES
    channel_count = tensor.q_per_channel_scales().numel() if is_per_channel else 0
    return tensor.untyped_storage().nbytes() + _CHANNEL_PARAMETER_BYTES * channel_count


def is_packed_weight(candidate: object) -> bool:
    """Whether it is the native object in which a `torch.ao` layer keeps its weights."""
    return type(candidate) is torch.ScriptObject and "ParamsBase" in _get_type_name(candidate)


def unpack_weights(packed: Any, is_half: bool = False) -> Iterator[Tensor]:
    """The weights and biases in `packed`. With `is_half`, it stores its matrices as float16."""
    if "Conv" in _get_type_name(packed):
        yield from (tensor for tensor in packed.unpack() if tensor is not None)
        return
    state = packed.__getstate__()[0]
    if _get_type_name(packed).endswith("CellParamsBase"):  # two linear layers, with their biases
        for linear in state[4]:
            yield from unpack_weights(linear, state[0].endswith("fp16"))
        return
    for tensor in state[1] if "Embedding" in _get_type_name(packed) else state[:2]:
        if tensor is not None:
            yield tensor.half() if is_half and tensor.dim() > 1 else tensor


def _get_type_name(script_object: Any) -> str:
    return str(script_object._type().qualified_name())
