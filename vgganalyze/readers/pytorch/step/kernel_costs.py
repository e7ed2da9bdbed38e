"""The kind and the MACs of each recorded kernel."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

from vgganalyze.graph import ops
from vgganalyze.graph.core import Graph
from vgganalyze.graph.step import Kernel
from vgganalyze.readers.pytorch.rules.generic import find_flop_formula
from vgganalyze.readers.pytorch.rules.products import count_grouped_macs
from vgganalyze.readers.pytorch.storage import is_dense

_KINDS = {
    "conv": r"convolution|deform_conv|^conv(_transpose)?\dd",
    "attention": r"attention",
    "recurrent": r"_rnn|lstm|gru",
    "linear": r"(^|_|add|b)(mm|mv)_?$|^v?dot$|^(_tri)?linear|^matmul|"
    r"dist(_forward|_backward)?$|solve_tri",
}
_MATRIX_PRODUCT = re.compile(r"(add|b|badd|addb|baddb)?(mm|mv)_?|v?dot")


@cache
def get_kernel_kind(name: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), "")


def count_kernel_macs(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """Each gradient of a product costs as much as the product. 0 if the graph must supply them."""
    name = func.overloadpacket.__name__
    if func.namespace != "aten":
        formula = find_flop_formula(func)
        return int(formula(*args, **kwargs, out_val=result)) // 2 if formula else 0
    kind, is_backward = get_kernel_kind(name), name.endswith("_backward")
    if not kind or not all(is_dense(arg) for arg in args if isinstance(arg, Tensor)):
        return 0
    if kind == "conv":
        output, x, weight = args[:3] if is_backward else (result, *args[:2])
        is_transposed = args[7 if is_backward else 6]
        macs = (x if is_transposed else output).numel() * weight.shape[1:].numel()
        return int(macs * (sum(args[10][:2]) if is_backward else 1))
    if kind == "attention":
        return _count_macs(ops.Attention(), args[is_backward:][:3]) * (1 + is_backward)  # type: ignore[no-any-return]
    if name == "_grouped_mm":
        return count_grouped_macs(*args[:2])
    if _MATRIX_PRODUCT.fullmatch(name):
        return _count_macs(ops.MatMul(), args[1:3] if "add" in name else args[:2])
    return 0


def complete_macs(kernels: list[Kernel], graph: Graph) -> None:
    """Give the products that have no formula here, such as recurrent ones, the graph's MACs."""
    missing: Counter[Any] = Counter()
    for node in graph.nodes:
        missing[node.scope] += node.macs
    groups: dict[tuple[Any, str], list[Kernel]] = {}
    for kernel in kernels:
        if kernel.node and kernel.kind:
            missing[kernel.node.scope] -= kernel.macs * (kernel.phase == "forward")
            if not kernel.macs:
                groups.setdefault((kernel.node.scope, kernel.phase), []).append(kernel)
    for (scope, _), group in groups.items():
        macs = max(missing[scope], 0) // len(groups.get((scope, "forward"), group))
        for kernel in group:
            has_both_gradients = kernel.name.endswith("_backward") and kernel.kind != "linear"
            kernel.macs = macs * (1 + has_both_gradients)


def _count_macs(op: ops.Op, operands: Sequence[Tensor]) -> int:
    shapes = [tuple(tensor.shape) for tensor in operands]
    return op.count_macs(shapes, op.infer_shape(shapes))
