"""Data-movement operators. Reshapes are views; the others copy, as in ONNX runtimes."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

from vgganalyze.graph import ops
from vgganalyze.graph.core import Value
from vgganalyze.graph.ops.base import replace_dim
from vgganalyze.graph.ops.data_movement import PadMode
from vgganalyze.readers.onnx.node_context import NodeContext, Rule, RuleResult
from vgganalyze.readers.onnx.rules import classical
from vgganalyze.readers.onnx.rules.unfold import match_gather_unfold, match_slice_unfold
from vgganalyze.readers.onnx.tensors import NotStaticError


def add_slices(ctx: NodeContext, dim: int, sizes: Sequence[int]) -> list[Value]:
    bounds = pairwise(accumulate(sizes, initial=0))
    return [ctx.add_op(ops.SplitPiece(dim, range(*pair)), ctx.x) for pair in bounds]


def _lower_identity(ctx: NodeContext) -> RuleResult:
    if (operand := ctx.inputs[0]) is None:
        raise NotStaticError
    return operand


def _lower_transpose(ctx: NodeContext) -> Value:
    order = ctx.get_attribute("perm") or range(len(ctx.x.shape))[::-1]
    return match_gather_unfold(ctx, order) or ctx.add_permute(ctx.x, order)


def _lower_concat(ctx: NodeContext) -> Value:
    axis = ctx.get_axis(0)
    unfolded = match_slice_unfold(ctx, axis) if ctx.output_types[0] else None
    return unfolded or ctx.add_op(ops.Concat(axis), *ctx.get_values())


def _lower_slice(ctx: NodeContext) -> Value:
    starts, ends = ctx.get_numbers("starts", 1), ctx.get_numbers("ends", 2)
    axes = ctx.get_numbers("axes", 3) or range(len(starts))
    steps = ctx.get_numbers("steps", 4) or [1] * len(starts)
    value = ctx.x
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        full_range = range(value.shape[dim := ctx.normalize_axis(axis)])
        # Unlike Python, ONNX clamps a start below -size to the first element.
        if (selected := full_range[max(start, -len(full_range)) : end : step]) != full_range:
            value = ctx.add_op(ops.Slice(dim, selected), value)
    return value


def _lower_split(ctx: NodeContext) -> tuple[Value, ...]:
    dim = ctx.get_axis(0)
    sizes = [t.shape[dim] for t in ctx.output_types if t]
    if len(sizes) < len(ctx.output_types):
        raise NotStaticError
    return tuple(add_slices(ctx, dim, sizes))


def _lower_gather(ctx: NodeContext) -> Value:
    """Evenly spaced indices become a slice, through which receptive fields propagate."""
    dim, data = ctx.get_axis(0), ctx.get_tensor(1).data
    indices = []
    if data is not None and data.size and ctx.x.depends_on_input:
        indices = [index % ctx.x.shape[dim] for index in data.reshape(-1).tolist()]
        step = (indices[1] - indices[0] if len(indices) > 1 else 0) or 1
        if list(selected := range(indices[0], indices[-1] + step, step)) == indices:
            sliced = ctx.add_op(ops.Slice(dim, selected), ctx.x)
            return ctx.add_reshape(sliced, ctx.output_type.shape)
    positions = tuple(indices) if data is not None and data.ndim == 1 else ()
    result = ctx.add_op(ops.Gather(dim, positions), *ctx.get_values())
    if data is not None and data.ndim == 2 and data.size and ctx.x.depends_on_input:
        ctx.store.index_tables[result] = data.tolist()
    return result


def _lower_pad(ctx: NodeContext) -> Value:
    rank, pads = len(ctx.x.shape), ctx.get_numbers("pads", 1)
    dims = [ctx.normalize_axis(axis) for axis in ctx.get_numbers("axes", 3)] or range(rank)
    pairs = zip(pads[: len(dims)], pads[len(dims) :], strict=True)
    by_dim = dict(zip(dims, pairs, strict=True))
    mode = _PAD_MODES.get(ctx.get_attribute("mode", "constant"), "constant")
    return ctx.add_op(ops.Pad(tuple([by_dim.get(dim, (0, 0)) for dim in range(rank)]), mode), ctx.x)


def _lower_tile(ctx: NodeContext) -> Value:
    value = ctx.x
    for dim, repeats in enumerate(ctx.get_numbers("repeats", 1)):
        if repeats != 1:
            left, size, right = value.shape[:dim], value.shape[dim], value.shape[dim + 1 :]
            value = ctx.add_reshape(value, (*left, 1, size, *right))
            value = ctx.add_op(ops.Expand((*left, repeats, size, *right)), value)
            value = ctx.add_reshape(value, (*left, repeats * size, *right))
    return value


def _lower_depth_to_space(ctx: NodeContext) -> Value:
    block, (batch, _, *spatial) = ctx.get_attribute("blocksize"), ctx.x.shape
    channels = ctx.output_type.shape[1]
    if ctx.get_attribute("mode", "DCR") == "DCR":
        factors, order = (block, block, channels), (0, 3, 4, 1, 5, 2)
    else:
        factors, order = (channels, block, block), (0, 1, 4, 2, 5, 3)
    value = ctx.add_permute(ctx.add_reshape(ctx.x, (batch, *factors, *spatial)), order)
    return ctx.add_reshape(value, ctx.output_type.shape)


def _lower_space_to_depth(ctx: NodeContext) -> Value:
    block, (height, width) = ctx.get_attribute("blocksize"), ctx.output_type.shape[2:]
    value = ctx.add_reshape(ctx.x, (*ctx.x.shape[:2], height, block, width, block))
    order = (0, 3, 5, 1, 2, 4) if ctx.get_attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return ctx.add_reshape(ctx.add_permute(value, order), ctx.output_type.shape)


def _lower_zero_mac_op(ctx: NodeContext, axis: int | None = None) -> tuple[Value | None, ...]:
    """`axis` is the default `axis` attribute, for an operator that works along one axis."""
    dims = None if axis is None else (ctx.get_axis(axis),)
    return ctx.record_op(ops.ZeroMacOp(ctx.node.op_type, dims), ctx.get_values())


def _lower_compress(ctx: NodeContext) -> tuple[Value | None, ...]:
    """The output shape is static if the condition is stored."""
    source, condition = ctx.get_tensor(0), ctx.get_tensor(1).data
    if condition is not None and source.type:
        shape = (source.numel,) if ctx.get_attribute("axis") is None else source.shape
        dim = ctx.normalize_axis(ctx.get_attribute("axis", 0), len(shape))
        shape = replace_dim(shape, dim, int(condition[: shape[dim]].sum()))
        ctx.output_types[0] = source.type._replace(shape=shape)
    return _lower_zero_mac_op(ctx)


def _lower_max_unpool(ctx: NodeContext) -> tuple[Value | None, ...]:
    if ctx.output_types[0] is None and (source_type := ctx.get_tensor(0).type) and ctx.has_input(2):
        ctx.output_types[0] = source_type._replace(shape=tuple(ctx.get_numbers("output_shape", 2)))
    return _lower_zero_mac_op(ctx)


def _lower_dequantize_packed(ctx: NodeContext) -> tuple[Value | None, ...]:
    """A stored input counts as its logical elements, at the size of its packed blocks."""
    packed = ctx.get_value(0, "parameter")
    if packed.role == "parameter" and packed.stored_bytes is None:
        packed.stored_bytes, packed.shape = packed.nbytes, ctx.output_type.shape
    is_unpacked = packed.shape == ctx.output_type.shape
    op = ops.Elementwise("cast") if is_unpacked else ops.ZeroMacOp(ctx.node.op_type)
    return ctx.record_op(op, [packed])


def _lower_cumulative(ctx: NodeContext) -> Value:
    dim = ctx.normalize_axis(ctx.get_numbers("axis", 1)[0])
    return ctx.add_op(ops.ZeroMacOp(ctx.node.op_type, (dim,)), ctx.x)


_PAD_MODES: dict[str, PadMode] = {
    "reflect": "reflection",
    "edge": "replication",
    "wrap": "circular",
}
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_INDEXED_OPS = ("GatherElements", "Scatter", "ScatterElements")
_ZERO_MAC_OPS = (
    "AffineGrid Col2Im GatherND GridSample MaxRoiPool Multinomial "
    "NonMaxSuppression NonZero OneHot Pack ReverseSequence RoiAlign ScatterND TensorScatter Unique "
    "Unpack"
)

RULES: dict[str, Rule] = {
    **classical.RULES,
    "Compress": _lower_compress,
    "Concat": _lower_concat,
    "DequantizePacked": _lower_dequantize_packed,
    "MaxUnpool": _lower_max_unpool,
    "DepthToSpace": _lower_depth_to_space,
    "Expand": lambda ctx: ctx.add_op(ops.Expand(ctx.output_type.shape), ctx.x),
    "Gather": _lower_gather,
    "Identity": _lower_identity,
    "Pad": _lower_pad,
    "Slice": _lower_slice,
    "SpaceToDepth": _lower_space_to_depth,
    "Split": _lower_split,
    "Tile": _lower_tile,
    "Transpose": _lower_transpose,
    **dict.fromkeys(("CumProd", "CumSum"), _lower_cumulative),
    **dict.fromkeys(("Hardmax", "TopK"), partial(_lower_zero_mac_op, axis=-1)),
    **dict.fromkeys(_INDEXED_OPS, partial(_lower_zero_mac_op, axis=0)),
    **dict.fromkeys(_RESHAPES, lambda ctx: ctx.add_reshape(ctx.x, ctx.output_type.shape)),
    **dict.fromkeys(_ZERO_MAC_OPS.split(), _lower_zero_mac_op),
}
