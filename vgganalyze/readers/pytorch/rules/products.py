"""Rules for the matrix products beyond `linear` and `matmul`: in-place, packed, sparse."""

from itertools import repeat
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vgganalyze.graph import ops
from vgganalyze.readers.pytorch.rules.in_place import record_into_targets
from vgganalyze.readers.pytorch.rules.registry import get_operator_name, register_rule
from vgganalyze.readers.pytorch.storage import is_sparse, list_stored_tensors
from vgganalyze.readers.pytorch.tensors import flatten_tensors, make_meta_tensor

if TYPE_CHECKING:
    from vgganalyze.readers.pytorch.tracer import Tracer

# The index of the first of the two factors, among the arguments.
SPARSE_PRODUCTS = {
    "mm": 0, "bmm": 0, "mv": 0, "matmul": 0, "linear": 0, "hspmm": 0, "smm": 0, "_sparse_mm": 0,
    "_sparse_sparse_matmul": 0, "addmm": 1, "addmv": 1, "_sparse_addmm": 1, "sspaddmm": 1,
    "sparse_sampled_addmm": 1,
}  # fmt: skip
NESTED_PRODUCTS: dict[str, ops.Op] = {
    "linear": ops.Linear(), "matmul": ops.MatMul(), "bmm": ops.MatMul(),
    "scaled_dot_product_attention": ops.Attention(),
    "_scaled_dot_product_attention_math": ops.Attention(),
}  # fmt: skip


@register_rule("addmm_ addmv_ baddbmm_")
def _record_accumulation(tracer: Tracer, target: Tensor, a: Tensor, b: Tensor, **_: Any) -> Any:
    tracer.validate_call()
    return tracer.record_in_place(ops.MatMul(), target, [a, b, target])


@register_rule("addbmm_ addr_")
def _record_in_place_product(tracer: Tracer, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    function = getattr(torch.ops.aten, get_operator_name(tracer).removesuffix("_"))
    record_into_targets(tracer, lambda: function(target, *args, **kwargs), [target])
    return target


@register_rule("addr addbmm")
def _record_summed_product(tracer: Tracer, addend: Tensor, a: Tensor, b: Tensor, **_: Any) -> Any:
    """One matrix product, whose inner dimension is 1 or spans the whole batch."""
    tracer.validate_call()
    left, right, builder = tracer.read_value(a), tracer.read_value(b), tracer.builder
    if a.dim() == 3:
        left = builder.add_op(ops.Permute((1, 0, 2)), left, alias=True)
    left = builder.add_op(ops.Reshape((left.shape[0], prod(left.shape[1:]))), left, alias=True)
    right = builder.add_op(ops.Reshape((left.shape[1], b.shape[-1])), right, alias=True)
    inputs = [left, right, tracer.read_value(addend)]
    return tracer.record_with_outputs(ops.MatMul(), inputs, tracer.run_for_shapes())


@register_rule("_int_mm _scaled_mm _scaled_mm_v2")
def _record_low_precision_matmul(tracer: Tracer, a: Tensor, b: Tensor, *_: Any, **__: Any) -> Any:
    inputs = [tracer.read_value(a), tracer.read_value(b)]
    return tracer.record_with_outputs(ops.MatMul(), inputs, tracer.run_for_shapes())


@register_rule("_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu")
@register_rule("_weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit")
def _record_packed_matmul(tracer: Tracer, x: Tensor, weight: Tensor, *_: Any) -> Any:
    inputs = [tracer.read_value(x), tracer.read_value(weight)]
    return tracer.record_with_outputs(ops.Linear(), inputs, tracer.run_for_shapes())


@register_rule("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def _record_grouped_product(tracer: Tracer, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_plain = get_operator_name(tracer) == "_grouped_mm" and not tracer.is_real
    result = infer_grouped_product(a, b, *args, **kwargs) if is_plain else tracer.run_for_shapes()
    if (a.dim(), b.dim()) != (2, 3):
        return _record_product(tracer, count_grouped_macs(a, b), (a, b, args), result)
    inputs = [tracer.read_value(tensor) for tensor in flatten_tensors((a, b, args))]
    return tracer.record_with_outputs(ops.GroupedLinear(), inputs, result)


def infer_grouped_product(
    a: Tensor, b: Tensor, offsets: Any = None, _bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """A meta kernel for `_grouped_mm`. PyTorch's takes only bfloat16, unlike its real kernels."""
    ops.MatMul().infer_shape([tuple(a.shape[-2:]), tuple(b.shape[-2:])])
    group_shape = () if a.dim() != b.dim() else (len(offsets if a.dim() == 2 else a),)
    return make_meta_tensor((*group_shape, a.shape[-2], b.shape[-1]), out_dtype or a.dtype)


def count_grouped_macs(a: Tensor, b: Tensor) -> int:
    """The offsets divide an axis of a two-dimensional operand among the groups."""
    return prod(a.shape[-3 if a.dim() == b.dim() else -2 :]) * b.shape[-1]


@register_rule("cdist _cdist_forward _euclidean_dist pdist _pdist_forward")
def _record_distances(tracer: Tracer, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """One MAC for each coordinate of each pair of points, in any norm."""
    result = tracer.run_for_shapes()
    return _record_product(tracer, result.numel() * x.shape[-1], (x, args), result)


@register_rule("linalg_solve_triangular triangular_solve")
def _record_triangular_solve(tracer: Tracer, a: Tensor, b: Tensor, *_: Any, **__: Any) -> Any:
    """Substitution multiplies each entry off the diagonal once for each right-hand side."""
    result = tracer.run_for_shapes()
    size = (b if get_operator_name(tracer) == "triangular_solve" else a).shape[-1]
    macs = next(flatten_tensors(result)).numel() * (size - 1) // 2
    return _record_product(tracer, macs, (a, b), result)


def record_sparse_product(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """Only stored elements are multiplied."""
    name, result = get_operator_name(tracer), tracer.run_operator()
    a, b = args[SPARSE_PRODUCTS[name] :][:2]
    b = b.t() if name == "linear" else b
    if name == "sparse_sampled_addmm":
        macs = _count_stored_elements(args[0]) * a.shape[-1]
    elif is_sparse(a) and is_sparse(b):
        per_column, per_row = (
            x.to_sparse_coo().coalesce().indices()[dim].bincount(minlength=a.shape[-1])
            for x, dim in ((a, -1), (b, -2))
        )
        macs = int((per_column * per_row).sum())
    else:
        factor = a if is_sparse(a) else b
        dense_macs = prod(result.shape) * a.shape[-1]
        macs = dense_macs * _count_stored_elements(factor) // max(factor.numel(), 1)
    return _record_product(tracer, macs, args, result)


def record_nested_product(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """The sum of the products of each sample."""
    op, result = NESTED_PRODUCTS[get_operator_name(tracer)], tracer.run_operator()
    operands = args[: 3 if isinstance(op, ops.Attention) else 2]
    columns = [x.unbind() if x.is_nested else repeat(x) for x in operands]
    samples = [[tuple(x.shape) for x in sample] for sample in zip(*columns, strict=False)]
    macs = sum(op.count_macs(shapes, op.infer_shape(shapes)) for shapes in samples)
    return _record_product(tracer, macs, args, result)


def _count_stored_elements(tensor: Tensor) -> int:
    return list_stored_tensors(tensor)[0].numel()


def _record_product(tracer: Tracer, macs: int, operands: Any, result: Any) -> Any:
    op = ops.ExplicitCost(get_operator_name(tracer).strip("_"), macs)
    inputs = [tracer.read_value(tensor) for tensor in flatten_tensors(operands)]
    return tracer.record_with_outputs(op, inputs, result)
