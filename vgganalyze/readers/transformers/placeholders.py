"""The placeholder tokens that a multimodal model replaces with an image's or a sound's features."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from vgganalyze.shapes import InputSpec

_MODALITIES = {"pixel_values": "image", "pixel_values_videos": "video", "input_features": "audio"}


def get_placeholder_id(model: Any, modality: str) -> int | None:
    return getattr(model.config, f"{modality}_token_id", None)


def list_placeholder_ids(model: Any, specs: Sequence[InputSpec], batch_size: int) -> list[int]:
    """The ids that a processor would put into one sequence, for the inputs in `specs`."""
    ids: list[int] = []
    for spec in specs:
        modality = _MODALITIES.get(spec.name)
        if modality and (token_id := get_placeholder_id(model, modality)) is not None:
            # If the encoder rejects the inputs, the forward pass reports the model's own error.
            with suppress(Exception):
                ids += [token_id] * (_count_features(model, modality, spec, specs) // batch_size)
    return ids


def _count_features(
    model: Any, modality: str, main_spec: InputSpec, specs: Sequence[InputSpec]
) -> int:
    """Run the model's `get_image_features`, or its equivalent, on a copy without data."""
    memo: dict[int, Any] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        memo[id(tensor)] = nn.Parameter(meta, False) if isinstance(tensor, nn.Parameter) else meta
    method = f"get_{modality}_features"
    owner = next(module for module in model.modules() if hasattr(module, method))
    encode = getattr(deepcopy(owner, memo).eval(), method)
    names = inspect.signature(encode).parameters

    def create_tensor(spec: InputSpec) -> Tensor:
        return torch.ones(spec.shape, dtype=getattr(torch, spec.dtype or "", model.dtype))

    with torch.device("meta"), torch.no_grad():
        others = {x.name: create_tensor(x) for x in specs if x.name in names and x != main_spec}
        result = encode(create_tensor(main_spec), **others)
    features = tree_leaves(getattr(result, "pooler_output", result))
    return sum(tensor.shape[:-1].numel() for tensor in features)
