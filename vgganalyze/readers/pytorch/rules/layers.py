"""Rules for convolutions, products, pools, norms and resizing."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import cycle, pairwise
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from vgganalyze.graph import ops
from vgganalyze.graph.window import WindowAxis, make_window
from vgganalyze.readers.pytorch.rules.registry import get_operator_name, register_rule
from vgganalyze.readers.pytorch.tensors import make_meta_tensor

if TYPE_CHECKING:
    from vgganalyze.readers.pytorch.tracer import Tracer

Ints = Sequence[int]
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def get_channels_last_template(x: Tensor) -> Tensor | None:
    """`x` if its memory format is channels-last, which image operators propagate."""
    layout = None if x.is_contiguous() else _CHANNELS_LAST.get(x.dim())
    return x if layout and x.is_contiguous(memory_format=layout) else None


@register_rule("conv#d")
def _record_conv(
    tracer: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Ints = (1,),
    padding: Ints | str = (0,), dilation: Ints = (1,), groups: int = 1,
) -> Any:  # fmt: skip
    _check_conv_geometry(tracer, stride, dilation)
    kernel = weight.shape[2:]
    window = make_window(kernel, stride, (0,) if isinstance(padding, str) else padding, dilation)
    if padding == "same":
        window = tuple(
            map(WindowAxis.with_same_padding, window, x.shape[-len(kernel) :], strict=False)
        )
    return tracer.record_with_inferred_shape(
        ops.Conv(window, groups), x, weight, bias, like=get_channels_last_template(x)
    )


@register_rule("conv_transpose#d")
def _record_transposed_conv(
    tracer: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Ints = (1,),
    padding: Ints = (0,), output_padding: Ints = (0,), groups: int = 1, dilation: Ints = (1,),
) -> Any:  # fmt: skip
    window = tuple(
        axis_window._replace(
            pad_end=axis_window.pad_end - output_padding[axis % len(output_padding)]
        )
        for axis, axis_window in enumerate(make_window(weight.shape[2:], stride, padding, dilation))
    )
    _check_conv_geometry(tracer, stride, dilation, output_padding)
    return tracer.record_with_inferred_shape(
        ops.Conv(window, groups, True), x, weight, bias, like=get_channels_last_template(x)
    )


def _check_conv_geometry(
    tracer: Tracer, stride: Ints, dilation: Ints, output_padding: Ints = ()
) -> None:
    """PyTorch skips these checks for the empty batch of `validate_call`."""
    if min(dilation) < 1:
        tracer.raise_shape_error(f"needs a positive dilation, but gets {list(dilation)}")
    for extra, *limits in zip(output_padding, cycle(stride), cycle(dilation), strict=False):
        if extra >= max(limits):
            tracer.raise_shape_error(f"needs output_padding={extra} below its stride or dilation")


@register_rule("convolution _convolution")
def _record_convolution(
    tracer: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = rest[:6]
    if transposed:
        return _record_transposed_conv(
            tracer, x, weight, bias, stride, padding, output_padding, groups, dilation
        )
    return _record_conv(tracer, x, weight, bias, stride, padding, dilation, groups)


@register_rule("deform_conv2d")
def _record_deformable_conv(tracer: Tracer, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    offset, mask, bias = rest[:3]
    window = make_window(weight.shape[2:], rest[3:5], rest[5:7], rest[7:9])
    value = tracer.read_value(x)
    sampling_inputs = [value, tracer.read_value(offset), tracer.read_value(mask)]
    (warped,) = tracer.builder.record_op(
        ops.ZeroMacOp("deform"), sampling_inputs, [tracer.describe_tensor(x)], value
    )
    inputs = [warped, tracer.read_value(weight), tracer.read_value(bias)]
    return tracer.record_with_outputs(ops.Conv(window, rest[9]), inputs, tracer.run_for_shapes())


@register_rule("linear")
def _record_linear(tracer: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dim() != 2:
        return tracer.trace_decomposition(lambda: x @ weight if bias is None else x @ weight + bias)
    if x.dim() > 2 and not x.is_contiguous():  # PyTorch copies it, and keeps the copy
        x = tracer.trace_decomposition(x.contiguous)
    return tracer.record_with_inferred_shape(ops.Linear(), x, weight, bias)


@register_rule("bilinear")
def _record_bilinear(
    tracer: Tracer, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Any:
    tracer.validate_call()
    first, second, matrices = tracer.read_value(a), tracer.read_value(b), tracer.read_value(weight)
    shape = (*a.shape[:-1], weight.shape[0])
    # The kernel never holds the whole of the first product, so it gets no storage of its own.
    intermediate = [((*shape, b.shape[-1]), first.dtype)]
    (vectors,) = tracer.builder.record_op(ops.Linear(), [first, matrices], intermediate, first)
    inputs = [vectors, second] + ([] if bias is None else [tracer.read_value(bias)])
    return tracer.record_with_outputs(
        ops.Linear(),
        inputs,
        tracer.run_operator() if tracer.is_real else make_meta_tensor(shape, a.dtype),
    )


@register_rule("matmul mm bmm mv dot vdot")
def _record_matmul(tracer: Tracer, a: Tensor, b: Tensor) -> Any:
    if a.dim() > 2 and b.dim() > 2:
        batch = ops.MatMul().infer_shape([tuple(a.shape), tuple(b.shape)])[:-2]
        a, b = _fold_batch_dims(tracer, a, batch), _fold_batch_dims(tracer, b, batch)
    elif a.dim() > 2 and not a.is_contiguous():
        a = tracer.trace_decomposition(a.contiguous)
    return tracer.record_with_inferred_shape(ops.MatMul(), a, b)


def _fold_batch_dims(tracer: Tracer, x: Tensor, batch: Ints) -> Tensor:
    """The copy that PyTorch makes of an operand whose batch dimensions do not fold into one."""
    expanded = x.expand(*batch, -1, -1)
    dims = [(n, step) for n, step in zip(batch, expanded.stride(), strict=False) if n > 1]
    if all(outer == n * inner for (_, outer), (n, inner) in pairwise(dims)):
        return x
    return tracer.trace_decomposition(lambda: x.expand(expanded.shape).contiguous())  # type: ignore[no-any-return]


@register_rule("addmm baddbmm addmv")
def _record_addmm(tracer: Tracer, addend: Tensor, a: Tensor, b: Tensor, **_: Any) -> Any:
    return tracer.record_with_inferred_shape(ops.MatMul(), a, b, addend)


@register_rule("scaled_dot_product_attention")
def _record_attention(
    tracer: Tracer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None,
    dropout: float = 0.0, causal: bool = False, **_: Any,
) -> Any:  # fmt: skip
    masked = causal or (mask is not None and mask.dtype == torch.bool)
    return tracer.record_with_inferred_shape(
        ops.Attention(masked, dropout), query, key, value, mask, like=query
    )


@register_rule("_scaled_dot_product_flash_attention_for_cpu")
def _record_fused_attention(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """The form in which attention arrives when autograd is on."""
    inputs = [tracer.read_value(tensor) for tensor in args[:3]]
    op = ops.Attention(any(args[4:5]) or kwargs.get("attn_mask") is not None)
    result = tracer.run_for_shapes()
    tracer.record_with_outputs(op, inputs, result[0])
    return result


@register_rule("lstm gru rnn_tanh rnn_relu")
def _record_recurrent(tracer: Tracer, x: Tensor, *rest: Any) -> Any:
    packed = tracer.operator._overloadname == "data"
    hidden, weights, *settings = rest[packed:]
    states = hidden if isinstance(hidden, list) else [hidden]
    is_bidirectional, batch_first = settings[4], not packed and settings[5]
    sequence = x.transpose(0, 1) if batch_first else x
    if tracer.is_real:
        result = tracer.run_operator()
    else:
        width = states[0].shape[-1] * (1 + is_bidirectional)
        output = make_meta_tensor((*sequence.shape[:-1], width), x.dtype)
        result = (
            output.transpose(0, 1) if batch_first else output,
            *(make_meta_tensor(state.shape, x.dtype) for state in states),
        )
    cell, has_dropout = get_operator_name(tracer).partition("_")[0], all(settings[2:4])
    op = ops.Recurrent(cell, len(states), int(batch_first), sequence.is_contiguous(), has_dropout)
    return tracer.record_with_outputs(
        op, [tracer.read_value(tensor) for tensor in (x, *states, *weights)], result
    )


@register_rule("max_pool#d max_pool#d_with_indices avg_pool#d")
def _record_pool(
    tracer: Tracer, x: Tensor, kernel: Ints, stride: Ints = (), padding: Ints = (0,), *rest: Any
) -> Any:
    name = get_operator_name(tracer)
    kernel = list(kernel) * (int(name[8]) // len(kernel))
    mode: Literal["max", "avg"] = "max" if name.startswith("max") else "avg"
    dilation, rest = (rest[0], rest[1:]) if rest and mode == "max" else ((1,), rest)
    ceil = bool(rest and rest[0])
    op = ops.Pool(mode, make_window(kernel, stride or kernel, padding, dilation), ceil)
    return _record_pool_op(tracer, op, x, name.endswith("indices"))


@register_rule("adaptive_avg_pool#d _adaptive_avg_pool#d adaptive_max_pool#d")
def _record_adaptive_pool(tracer: Tracer, x: Tensor, size: Ints) -> Any:
    is_max = "max" in get_operator_name(tracer)
    return _record_pool_op(
        tracer, ops.AdaptivePool("max" if is_max else "avg", tuple(size)), x, is_max
    )


def _record_pool_op(tracer: Tracer, op: ops.Op, x: Tensor, with_indices: bool) -> Any:
    if not with_indices:
        return tracer.record_with_inferred_shape(op, x, like=get_channels_last_template(x))
    shape = op.infer_shape([tuple(x.shape)])
    tracer.validate_call()
    result = (
        tracer.run_operator()
        if tracer.is_real
        else (make_meta_tensor(shape, x.dtype), make_meta_tensor(shape, torch.int64))
    )
    return tracer.record_with_outputs(op, [tracer.read_value(x)], result)


@register_rule("max_unpool#d")
def _record_unpool(tracer: Tracer, x: Tensor, indices: Tensor, size: Ints, *_: Any) -> Any:
    tracer.validate_call()
    is_tiled = all(new % old == 0 for new, old in zip(size, x.shape[-len(size) :], strict=True))
    op = ops.Resize(tuple(size)) if is_tiled else ops.ZeroMacOp("unpool")
    result = (
        tracer.run_operator()
        if tracer.is_real
        else make_meta_tensor((*x.shape[: -len(size)], *size), x.dtype)
    )
    return tracer.record_with_outputs(
        op, [tracer.read_value(x), tracer.read_value(indices)], result
    )


@register_rule("upsample_nearest#d _upsample_nearest_exact#d upsample_linear1d upsample_bilinear2d")
@register_rule(
    "upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
def _record_resize(tracer: Tracer, x: Tensor, size: Ints | None, *rest: Any) -> Any:
    name = get_operator_name(tracer)
    nearest = "nearest" in name
    align_corners, scales = (False, rest) if nearest else (rest[0], rest[1:])
    scales = tuple(scales[0] or ()) if tracer.operator._overloadname == "vec" else scales
    size = size or [int(side * scale) for side, scale in zip(x.shape[2:], scales, strict=True)]
    has_scales = len(scales) == len(size) and all(scales)
    op = ops.Resize(
        tuple(size),
        "round"
        if "exact" in name
        else "nearest"
        if nearest
        else "cubic"
        if "cubic" in name
        else "linear",
        "corners" if align_corners else "origin" if nearest and "exact" not in name else "centres",
        tuple(1 / Fraction(scale).limit_denominator(1000) for scale in scales)
        if has_scales
        else None,
        antialias=name.endswith("_aa"),
    )
    return tracer.record_with_inferred_shape(op, x, like=get_channels_last_template(x))


@register_rule("batch_norm instance_norm")
def _record_batch_norm(tracer: Tracer, x: Tensor, *rest: Any) -> Any:
    state, uses_input_statistics = rest[:4], rest[4]
    for tensor in state:
        if tensor is not None and tensor.numel() != x.shape[1]:
            tracer.raise_shape_error(f"needs {tensor.numel()} channels, but gets {x.shape[1]}")
    spatial = tuple(range(2, x.dim())) if uses_input_statistics else ()
    if get_operator_name(tracer) == "instance_norm":
        return tracer.record_with_inferred_shape(ops.Norm("instance", spatial), x, *state)
    op = ops.Norm("batch", (0, *spatial) if uses_input_statistics else ())
    return tracer.record_with_inferred_shape(op, x, *state, like=get_channels_last_template(x))


@register_rule("layer_norm rms_norm")
def _record_layer_norm(tracer: Tracer, x: Tensor, shape: Ints, *rest: Any) -> Any:
    first = x.dim() - len(shape)
    if list(x.shape[first:]) != list(shape):
        tracer.raise_shape_error(f"normalizes a shape of {list(shape)}, but gets {list(x.shape)}")
    op = ops.Norm(
        "layer" if get_operator_name(tracer) == "layer_norm" else "rms",
        tuple(range(first, x.dim())),
    )
    return tracer.record_with_inferred_shape(
        op, x, *[tensor for tensor in rest if isinstance(tensor, Tensor)]
    )


@register_rule("group_norm")
def _record_group_norm(tracer: Tracer, x: Tensor, _: int, *rest: Any) -> Any:
    op = ops.Norm("group", tuple(range(1, x.dim())))
    return tracer.record_with_inferred_shape(
        op, x, *[tensor for tensor in rest if isinstance(tensor, Tensor)]
    )


@register_rule("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")
@register_rule("native_layer_norm native_group_norm _batch_norm_no_update _batch_norm_with_update")
def _record_native_norm(tracer: Tracer, x: Tensor, *args: Any) -> Any:
    """The forms in which norms arrive when autograd is on, or in an exported model."""
    name, dims = get_operator_name(tracer), tuple(range(x.dim()))
    if "layer" in name:
        op = ops.Norm("layer", dims[-len(args[0]) :])
    elif "group" in name:
        op = ops.Norm("group", dims[1:])
    else:
        is_training = "with_update" in name or any(arg is True for arg in args)
        op = ops.Norm("batch", (0, *dims[2:]) if is_training else ())
    inputs = [tracer.read_value(tensor) for tensor in (x, *args) if isinstance(tensor, Tensor)]
    result = tracer.run_for_shapes()
    tracer.record_with_outputs(op, inputs, result[0])
    return result


@register_rule("softmax _softmax _safe_softmax log_softmax _log_softmax")
def _record_softmax(tracer: Tracer, x: Tensor, dim: int, dtype: Any = None) -> Any:
    op = ops.Softmax(dim % max(x.dim(), 1), log="log" in get_operator_name(tracer))
    return tracer.record_with_inferred_shape(op, x)
