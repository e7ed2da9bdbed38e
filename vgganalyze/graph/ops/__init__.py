"""The closed set of ops. Each defines its output shape, cost and receptive-field rule."""

from vgganalyze.graph.ops.base import ExplicitCost, Op, Opaque, ZeroMacOp
from vgganalyze.graph.ops.data_movement import (
    Concat,
    Detach,
    Expand,
    Fill,
    Gather,
    Move,
    Overwrite,
    Pad,
    Patches,
    Permute,
    Reshape,
    Roll,
    Slice,
    SplitPiece,
    Unpack,
)
from vgganalyze.graph.ops.matmul import Attention, GroupedLinear, Linear, MatMul, Recurrent
from vgganalyze.graph.ops.pointwise import ACTIVATIONS, Dropout, Elementwise, Surrogate
from vgganalyze.graph.ops.reduction import LocalResponseNorm, Norm, Reduce, Softmax
from vgganalyze.graph.ops.spatial import AdaptivePool, Conv, Pool, Resize

__all__ = [
    "ACTIVATIONS",
    "AdaptivePool",
    "Attention",
    "Concat",
    "Conv",
    "Detach",
    "Dropout",
    "Elementwise",
    "Expand",
    "ExplicitCost",
    "Fill",
    "Gather",
    "GroupedLinear",
    "Linear",
    "LocalResponseNorm",
    "MatMul",
    "Move",
    "Norm",
    "Op",
    "Opaque",
    "Overwrite",
    "Pad",
    "Patches",
    "Permute",
    "Pool",
    "Recurrent",
    "Reduce",
    "Reshape",
    "Resize",
    "Roll",
    "Slice",
    "Softmax",
    "SplitPiece",
    "Surrogate",
    "Unpack",
    "ZeroMacOp",
]
