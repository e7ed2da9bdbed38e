"""The arguments to call a module with."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from vgganalyze.config.options import DEFAULT_INPUT_SHAPE, Options
from vgganalyze.errors import InputError
from vgganalyze.limits import MAX_REAL_INPUT_ELEMENTS
from vgganalyze.readers.pytorch.object_graph import iter_tensors, map_tensors
from vgganalyze.readers.pytorch.storage import is_dense
from vgganalyze.readers.pytorch.tensors import (
    MAX_INTEGER_ELEMENTS,
    META,
    guard_data_pointer,
    make_meta_tensor,
)
from vgganalyze.readers.transformers.inputs import (
    ResolvedInputs,
    add_labels,
    create_token_ids,
    find_pretrained_model,
    resolve_input_specs,
    select_cache_mode,
)
from vgganalyze.shapes import InputSpec, Shape, resize_inputs

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]


def create_example_inputs(
    module: nn.Module,
    options: Options,
    default_shapes: tuple[Shape, ...] = (),
    real: bool = True,
    keeps_integers: bool = False,
    has_labels: bool = True,
) -> CallArguments:
    """Arguments for the module: copies of the user's own, or else tensors of the assumed shapes.

    Unless they are `real`, they are meta tensors, except for integers if it `keeps_integers`.
    If it `has_labels`, the default inputs of a language model in training include them.
    """

    def has_values(dtype: torch.dtype, shape: Sequence[int]) -> bool:
        is_kept = keeps_integers and not (dtype.is_floating_point or dtype.is_complex)
        return real or (is_kept and prod(shape) <= MAX_INTEGER_ELEMENTS)

    def copy_tensor(tensor: Tensor) -> Tensor:
        if not has_values(tensor.dtype, () if real else tensor.shape):
            return _create_meta_copy(tensor)
        if tensor.is_meta and not real:
            return torch.ones_like(tensor, device="cpu")
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    if (example := options.example) is not None:
        example = map_tensors(copy_tensor, example)
        example = resize_batch(example, options.batch) if options.batch else example
        is_encoding = isinstance(example, Mapping) and find_pretrained_model(module)
        if isinstance(example, dict) or is_encoding:  # a tokenizer's result is no dict
            return (), dict(example)
        return (tuple(example) if type(example) in (tuple, list) else (example,)), {}
    pretrained = find_pretrained_model(module)
    specs, placeholders, layout = (
        resolve_input_specs(pretrained, options)
        if pretrained
        else ResolvedInputs(_resolve_generic_specs(module, options, default_shapes))
    )
    if real and sum(prod(spec.shape) for spec in specs) > MAX_REAL_INPUT_ELEMENTS:
        raise InputError(
            f"The model has to run for real, which takes at most {MAX_REAL_INPUT_ELEMENTS:,} "
            "input elements. Give a smaller size or batch."
        )
    devices = (p.device for p in module.parameters() if real and not p.is_meta)
    device, generator = next(devices, torch.device("cpu")), torch.Generator().manual_seed(0)

    def create_tensor(spec: InputSpec) -> Tensor:
        is_default = spec.dtype in (None, options.dtype)
        dtype = get_module_dtype(module) if is_default else getattr(torch, spec.dtype or "", None)
        if not isinstance(dtype, torch.dtype):
            raise InputError(f"PyTorch has no dtype {spec.dtype}. Give the input another.")
        if not has_values(dtype, spec.shape):
            return make_meta_tensor(spec.shape, dtype)
        if dtype.is_floating_point:
            return torch.rand(spec.shape, generator=generator).to(device, dtype)
        if pretrained and spec.name.endswith("input_ids"):
            inserted = placeholders if spec.name == "input_ids" else []
            return create_token_ids(pretrained, spec.shape, inserted).to(device, dtype)
        return torch.full(spec.shape, spec.name != "token_type_ids", dtype=dtype, device=device)

    args = tuple([create_tensor(spec) for spec in specs if not spec.name])
    kwargs = {spec.name: create_tensor(spec) for spec in specs if spec.name}
    if pretrained:
        kwargs |= {name: tensor.to(device) for name, tensor in layout.items()}
        kwargs = select_cache_mode(pretrained, kwargs, options.train)
        kwargs = add_labels(pretrained, kwargs) if has_labels and options.train else kwargs
    return args, kwargs


def _resolve_generic_specs(
    module: nn.Module, options: Options, default_shapes: tuple[Shape, ...]
) -> list[InputSpec]:
    if options.tokens and not options.inputs and any(map(_is_embedding, module.modules())):
        return [InputSpec((options.batch or 1, options.tokens), "int64")]
    config = getattr(module, "pretrained_cfg", None)
    configured_shape = (
        (1, *config["input_size"]) if config and "input_size" in config else DEFAULT_INPUT_SHAPE
    )
    shapes = default_shapes[:1] if options.inputs else default_shapes
    return [
        spec
        for shape in shapes or [configured_shape]
        for spec in options.resolve_input_specs(shape)
    ]


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding)


def get_module_dtype(module: nn.Module) -> torch.dtype:
    floats = (p.dtype for p in module.parameters() if p.is_floating_point())
    return next(floats, torch.get_default_dtype())


def resize_batch(example: Any, batch_size: int) -> Any:
    """A copy of `example` in which each batched tensor repeats its first sample."""
    if not all(map(is_dense, iter_tensors(example))):
        raise InputError("The batch size of a sparse, nested or wrapper input cannot be changed.")
    specs = [InputSpec(tuple(tensor.shape)) for tensor in iter_tensors(example)]
    resized = resize_inputs(specs, "batch", (batch_size,))
    shapes = {old.shape: new.shape for old, new in zip(specs, resized, strict=True) if old != new}

    def resize_tensor(tensor: Tensor) -> Tensor:
        shape = shapes.get(tuple(tensor.shape))
        return tensor if shape is None else tensor[:1].expand(shape).contiguous()

    return map_tensors(resize_tensor, example)


def _create_meta_copy(tensor: Tensor) -> Tensor:
    if not is_dense(tensor):
        raise NotImplementedError("a sparse, nested or wrapper input needs a real run")
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
    return guard_data_pointer(copy).requires_grad_(tensor.requires_grad)
