"""Rules for operators that only move data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from vgganalyze.graph import ops
from vgganalyze.graph.core import Value
from vgganalyze.graph.ops.data_movement import PadMode
from vgganalyze.graph.window import WindowAxis, infer_spatial_shape, make_window
from vgganalyze.readers.pytorch.rules.layers import get_channels_last_template
from vgganalyze.readers.pytorch.rules.registry import get_operator_name, register_rule
from vgganalyze.readers.pytorch.tensors import (
    expand_masks,
    flatten_tensors,
    is_meta,
    make_meta_tensor,
    move_to_meta,
)

if TYPE_CHECKING:
    from vgganalyze.readers.pytorch.tracer import Tracer

# By the first letters of a mode of `pad`, or of an operator's name.
_PAD_MODES: dict[str, PadMode] = {"refl": "reflection", "repl": "replication", "circ": "circular"}


@register_rule("view.default _unsafe_view reshape flatten unflatten view_as reshape_as ravel")
@register_rule("squeeze squeeze_ unsqueeze unsqueeze_")
def _record_reshape(tracer: Tracer, x: Tensor, *_: Any) -> Any:
    value, result = tracer.read_value(x), tracer.run_operator()
    is_view = x.untyped_storage() is result.untyped_storage()
    return tracer.record_with_outputs(
        ops.Reshape(tuple(result.shape)), [value], result, value if is_view else None
    )


@register_rule("alias lift_fresh resolve_conj resolve_neg")
def _record_alias(tracer: Tracer, x: Tensor) -> Any:
    return tracer.bind_tensor(tracer.run_operator(), tracer.read_value(x))


@register_rule("detach detach_")
def _record_detach(tracer: Tracer, x: Tensor) -> Any:
    return tracer.run_operator() if is_lazy(x) else _record_view(tracer, x, ops.Detach())


@register_rule("permute")
def _record_permute(tracer: Tracer, x: Tensor, order: list[int]) -> Any:
    return _record_view(tracer, x, ops.Permute(tuple([dim % len(order) for dim in order])))


@register_rule("transpose transpose_ t t_")
def _record_transpose(tracer: Tracer, x: Tensor, first: int = 0, second: int = -1) -> Any:
    order = list(range(x.dim()))
    if order:
        order[first], order[second] = order[second], order[first]
    return _record_view(tracer, x, ops.Permute(tuple(order)))


@register_rule("expand expand_as")
def _record_expand(tracer: Tracer, x: Tensor, *_: Any, **__: Any) -> Any:
    value, result = tracer.read_value(x), tracer.run_operator()
    return tracer.record_with_outputs(ops.Expand(tuple(result.shape)), [value], result, value)


@register_rule("slice.Tensor")
def _record_slice(tracer: Tracer, x: Tensor, dim: int = 0, *bounds: int | None) -> Any:
    positions = range(x.shape[dim])[slice(*bounds, *[None] * (3 - len(bounds)))]
    return _record_view(tracer, x, ops.Slice(dim % x.dim(), positions))


@register_rule("select.int")
def _record_select(tracer: Tracer, x: Tensor, dim: int, index: int) -> Any:
    value, result = tracer.read_value(x), tracer.run_operator()
    index %= x.shape[dim]
    return _record_selection(
        tracer, ops.Slice(dim % x.dim(), range(index, index + 1)), value, result
    )


@register_rule("unbind.int")
def _record_unbind(tracer: Tracer, x: Tensor, dim: int = 0) -> Any:
    value = tracer.read_value(x)
    return [
        _record_selection(tracer, ops.SplitPiece(dim % x.dim(), range(i, i + 1)), value, piece)
        for i, piece in enumerate(tracer.run_operator())
    ]


@register_rule("split split_with_sizes chunk unsafe_split unsafe_split_with_sizes unsafe_chunk")
def _record_split(tracer: Tracer, x: Tensor, _: Any, dim: int = 0) -> Any:
    value, tensors, start = tracer.read_value(x), tracer.run_operator(), 0
    for piece in tensors:
        stop = start + piece.shape[dim]
        tracer.record_with_outputs(
            ops.SplitPiece(dim % x.dim(), range(start, stop)), [value], piece, value
        )
        start = stop
    return tensors


@register_rule("cat concat concatenate")
def _record_concat(tracer: Tracer, tensors: list[Tensor], dim: int = 0) -> Any:
    tensors = [piece for piece in tensors if piece.shape != (0,)] or tensors  # PyTorch skips these
    like = (
        tensors[0]
        if all(get_channels_last_template(piece) is not None for piece in tensors)
        else None
    )
    return tracer.record_with_inferred_shape(
        ops.Concat(dim % tensors[0].dim()), *tensors, like=like
    )


@register_rule("stack")
def _record_stack(tracer: Tracer, tensors: list[Tensor], dim: int = 0) -> Any:
    return tracer.trace_decomposition(
        lambda: torch.cat([piece.unsqueeze(dim) for piece in tensors], dim)
    )


@register_rule("pad constant_pad_nd reflection_pad#d replication_pad#d")
def _record_pad(tracer: Tracer, x: Tensor, amounts: list[int], *args: Any) -> Any:
    name = get_operator_name(tracer)
    is_constant = name == "constant_pad_nd" or (name == "pad" and args[:1] in ((), ("constant",)))
    mode = _PAD_MODES.get((args[0] if name == "pad" and args else name)[:4], "constant")
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    pads = ((0, 0),) * (x.dim() - len(pairs)) + tuple(reversed(pairs))
    if len(pairs) > x.dim() or any(
        size + min(start, 0) + min(end, 0) < 0
        for size, (start, end) in zip(x.shape, pads, strict=True)
    ):
        tracer.raise_shape_error(f"cannot pad a shape of {list(x.shape)} by {amounts}")
    like = get_channels_last_template(x)
    return tracer.record_with_inferred_shape(
        ops.Pad(pads, mode), x, like=like, is_validated=is_constant
    )


@register_rule("roll")
def _record_roll(
    tracer: Tracer, x: Tensor, shifts: list[int], dims: list[int] | None = None
) -> Any:
    if not dims:
        return tracer.trace_decomposition(lambda: x.flatten().roll(shifts, 0).view(x.shape))
    rolls = [ops.Roll(dim % x.dim(), n) for dim, n in zip(dims, shifts, strict=True)]
    return _record_one_kernel(tracer, rolls, x)


@register_rule("flip")
def _record_flip(tracer: Tracer, x: Tensor, dims: list[int]) -> Any:
    if not dims or not x.dim():
        return tracer.trace_equivalent(x.clone)
    slices = [ops.Slice(dim % x.dim(), range(x.shape[dim])[::-1]) for dim in dims]
    return _record_one_kernel(tracer, slices, x, like=x)


@register_rule("repeat")
def _record_repeat(tracer: Tracer, x: Tensor, times: list[int]) -> Any:
    if min(times, default=0) < 0:
        tracer.raise_shape_error(f"cannot repeat a tensor {times} times")
    pairs = list(zip(times, [1] * (len(times) - x.dim()) + list(x.shape), strict=True))

    def tile_tensor() -> Tensor:
        unsqueezed = x.reshape([size for _, n in pairs for size in (1, n)])
        copies = unsqueezed.expand([size for pair in pairs for size in pair])
        return copies.clone(memory_format=torch.contiguous_format).view([k * n for k, n in pairs])

    return tracer.trace_decomposition(tile_tensor)


@register_rule("pixel_shuffle pixel_unshuffle")
def _record_pixel_shuffle(tracer: Tracer, x: Tensor, r: int) -> Any:
    *batch, c, h, w = x.shape
    if get_operator_name(tracer) == "pixel_shuffle":
        split, order, shape = (c // r**2, r, r, h, w), (1, 4, 2, 5, 3), (c // r**2, h * r, w * r)
    else:
        split, order, shape = (c, h // r, r, w // r, r), (1, 3, 5, 2, 4), (c * r**2, h // r, w // r)
    return tracer.trace_equivalent(
        lambda: x.reshape(-1, *split).permute(0, *order).reshape(*batch, *shape)
    )


@register_rule("channel_shuffle native_channel_shuffle")
def _record_channel_shuffle(tracer: Tracer, x: Tensor, groups: int) -> Any:
    return tracer.trace_equivalent(
        lambda: x.unflatten(1, (groups, -1)).transpose(1, 2).reshape(x.shape)
    )


@register_rule("unfold")
def _record_unfold(tracer: Tracer, x: Tensor, dim: int, size: int, step: int) -> Any:
    if not x.dim():
        return _record_reshape(tracer, x)
    return _record_view(tracer, x, ops.Patches(dim % x.dim(), (WindowAxis(size, step),)))


@register_rule("im2col")
def _record_im2col(tracer: Tracer, x: Tensor, kernel: list[int], *geometry: list[int]) -> Any:
    tracer.validate_call()
    dilation, padding, stride = geometry
    window, value = make_window(kernel, stride, padding, dilation), tracer.read_value(x)
    grid = infer_spatial_shape(window, value.shape[-2:])
    leading_shape = (*value.shape[:-3], value.shape[-3] * kernel[0] * kernel[1])
    op = ops.Patches(x.dim() - 2, window)
    (patches,) = tracer.builder.record_op(op, [value], [(leading_shape + grid, value.dtype)])
    result = (
        tracer.run_operator()
        if tracer.is_real
        else make_meta_tensor((*leading_shape, grid[0] * grid[1]), x.dtype)
    )
    return tracer.record_with_outputs(ops.Reshape(tuple(result.shape)), [patches], result, patches)


@register_rule("embedding")
def _record_embedding(tracer: Tracer, table: Tensor, indices: Tensor, *_: Any) -> Any:
    if indices.is_floating_point():
        tracer.raise_shape_error(
            "needs integer indices, but gets floats; give an input such as 1x128:int64"
        )
    return tracer.record_with_inferred_shape(ops.Gather(0), table, indices)


@register_rule("index_select")
def _record_index_select(tracer: Tracer, x: Tensor, dim: int, indices: Tensor) -> Any:
    if not x.dim():
        return tracer.trace_equivalent(x.clone)
    if not indices.dim():
        return tracer.trace_decomposition(lambda: x.index_select(dim, indices[None]))
    return _record_gather(tracer, x, dim % x.dim(), indices)


@register_rule("index.Tensor")
def _record_index(tracer: Tracer, x: Tensor, indices: list[Tensor | None]) -> Any:
    used = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(used) == 1 and used[0][1].dtype in (torch.int64, torch.int32):
        return _record_gather(tracer, x, *used[0])
    inputs = [tracer.read_value(tensor) for tensor in flatten_tensors((x, indices))]
    if not tracer.is_real and x.is_meta and tracer.has_values([index for _, index in used]):
        result = tracer.operator(x, move_to_meta(expand_masks(indices)))
    else:
        result = tracer.run_for_shapes()
    return tracer.record_with_outputs(ops.ZeroMacOp("index"), inputs, result)


def _record_gather(tracer: Tracer, x: Tensor, dim: int, indices: Tensor) -> Any:
    """Constant indices into a feature map tell which pixels each of its positions reads."""
    positions: tuple[int, ...] = ()
    if x.dim() > 2 and indices.dim() == 1 and not is_meta(indices):
        tracer.skip_result_cache()
        is_constant = tracer.read_value(indices).role in ("constant", "buffer")
        positions = tuple(indices.tolist()) if is_constant and tracer.has_values([indices]) else ()
    return tracer.record_with_inferred_shape(ops.Gather(dim, positions), x, indices)


def _record_one_kernel(
    tracer: Tracer, steps: Sequence[ops.Op], x: Tensor, like: Tensor | None = None
) -> Any:
    """Record a kernel as several ops that keep the shape, with one storage for all results."""
    result = tracer.record_with_inferred_shape(steps[0], x, like=like)
    for op in steps[1:]:
        tracer.bind_tensor(result, tracer.builder.add_op(op, tracer.read_value(result), alias=True))
    return result


def _record_view(tracer: Tracer, x: Tensor, op: ops.Op) -> Any:
    value = tracer.read_value(x)
    return tracer.record_with_outputs(op, [value], tracer.run_operator(), value)


def _record_selection(tracer: Tracer, op: ops.Slice, value: Value, result: Tensor) -> Any:
    sliced = tracer.builder.add_op(op, value, alias=True)
    return tracer.record_with_outputs(ops.Reshape(tuple(result.shape)), [sliced], result, value)
