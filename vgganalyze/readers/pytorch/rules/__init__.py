"""How each PyTorch operator becomes one of our ops."""

from functools import cache, wraps
from typing import TYPE_CHECKING, Any

import torch

from vgganalyze.readers.pytorch.patches import use_private_generator
from vgganalyze.readers.pytorch.rules import (  # noqa: F401 (they register)
    data_movement,
    factories,
    layers,
    pointwise,
    products,
)
from vgganalyze.readers.pytorch.rules.generic import (
    find_flop_formula,
    is_zero_mac,
    make_generic_rule,
)
from vgganalyze.readers.pytorch.rules.higher_order import get_higher_order_rule
from vgganalyze.readers.pytorch.rules.in_place import record_into_targets
from vgganalyze.readers.pytorch.rules.quantization import find_quantized_rule
from vgganalyze.readers.pytorch.rules.registry import RULES, OperatorRule
from vgganalyze.readers.pytorch.tensors import COMPOSITE_KEY, flatten_tensors, is_composite

if TYPE_CHECKING:
    from vgganalyze.readers.pytorch.tracer import Tracer


@cache
def get_rule(func: Any) -> OperatorRule:
    """The registered rule for `func`, or else a generic one."""
    rule, tags = _find_rule(func), getattr(func, "tags", ())

    @wraps(rule)
    def record_random_operator(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        with use_private_generator():
            result = rule(tracer, *args, **kwargs)
        if not is_composite(func):  # dropout, attention and RNNs draw only in training
            tracer.random_values.values.update(map(tracer.read_value, flatten_tensors(result)))
        return result

    @wraps(rule)
    def record_dynamic_shape(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        result = rule(tracer, *args, **kwargs)
        selectors = [
            x for x in flatten_tensors(args) if x.dtype == torch.bool or "index" not in str(func)
        ]
        tracer.read_contents(*(x for x in selectors if not x.is_meta))
        return result

    if torch.Tag.nondeterministic_seeded in tags:
        return record_random_operator
    return record_dynamic_shape if torch.Tag.dynamic_output_shape in tags else rule


@cache
def get_irregular_rule(func: Any) -> OperatorRule:
    """The rule for a call with a sparse or nested argument, whose sizes only a real run has."""
    name = func.overloadpacket.__name__
    has_no_macs = is_zero_mac(func) or torch.Tag.pointwise in func.tags or name in RULES
    generic_rule = make_generic_rule(func, has_no_macs and "mm" not in name)

    def record_irregular_operator(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        if not tracer.is_real:
            tracer.raise_data_dependent_error()
        is_nested = any(tensor.is_nested for tensor in flatten_tensors(args))
        rule = generic_rule
        if is_nested and name in products.NESTED_PRODUCTS:
            rule = products.record_nested_product
        elif name in products.SPARSE_PRODUCTS and func._overloadname != "out":
            rule = products.record_sparse_product
        elif is_composite(func) and not is_nested:
            rule = _record_decomposition
        return rule(tracer, *args, **kwargs)

    return record_irregular_operator


def _find_rule(func: Any) -> OperatorRule:
    if isinstance(func, torch._ops.HigherOrderOperator):
        return get_higher_order_rule(func.name())
    name, is_builtin = func.overloadpacket.__name__, func.namespace in ("aten", "torchvision")
    if any(argument.is_out for argument in func._schema.arguments) and is_builtin:
        return _record_out_variant
    if is_builtin and (rule := RULES.get(func.__name__) or RULES.get(name)):
        return rule
    if is_builtin and (rule := pointwise.find_pointwise_rule(func)):
        return rule
    if func.namespace == "quantized" and (rule := find_quantized_rule(name)):
        return rule
    if is_composite(func) and (is_builtin or not find_flop_formula(func)):
        return _record_decomposition
    return make_generic_rule(func, is_zero_mac(func))


def _record_decomposition(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    return tracer.trace_decomposition(tracer.operator._op_dk, COMPOSITE_KEY, *args, **kwargs)


def _record_out_variant(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """Record an `out=` call as the functional call, whose results are stored in the targets."""
    func = tracer.operator
    targets = [kwargs.pop(a.name) for a in func._schema.arguments if a.is_out]

    record_into_targets(tracer, lambda: func.overloadpacket(*args, **kwargs), targets)
    return targets[0] if len(targets) == 1 else tuple(targets)
