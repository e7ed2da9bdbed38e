"""Ops that move or create data without arithmetic."""

from math import prod
from operator import attrgetter, sub
from typing import Literal

from vgganalyze.devices import Device
from vgganalyze.errors import ShapeError
from vgganalyze.formatting import format_shape
from vgganalyze.graph.core import GradFlags, Node
from vgganalyze.graph.ops.base import Op, SavedTensors, Shapes, broadcast_shapes, replace_dim
from vgganalyze.graph.window import Window
from vgganalyze.receptive_field.axis_mapping import AxisMapping, Digit
from vgganalyze.receptive_field.intervals import Taps
from vgganalyze.receptive_field.propagation import Field, Fields, merge_fields
from vgganalyze.shapes import Shape

PadMode = Literal["constant", "reflection", "replication", "circular"]
_MAX_INDEX_PERIOD = 64


class Move(Op):
    kind = "move"
    has_view_gradient = False  # each input's gradient is a view of the output's

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    def get_saved_tensors(self, node: Node, needs_grad: GradFlags, device: Device) -> SavedTensors:
        return SavedTensors()

    def is_gradient_shared(self, node: Node, index: int) -> bool:
        return self.has_view_gradient


class Fill(Move):
    """A new tensor, such as zeros, a range or noise. The reader supplies its shape."""


class Unpack(Move):
    """One of the plain tensors that store a wrapper tensor. The reader supplies its shape."""


class Detach(Move):
    """The identity, through which no gradient flows."""


class Reshape(Move):
    has_view_gradient = True

    def __init__(self, target_shape: Shape) -> None:
        self.target_shape = target_shape

    def infer_shape(self, in_shapes: Shapes) -> Shape:
        if prod(self.target_shape) != prod(in_shapes[0]):
            raise ShapeError(
                f"cannot reshape {format_shape(in_shapes[0])} to {format_shape(self.target_shape)}"
            )
        return self.target_shape

    def propagate_field(self, fields: Fields, in_shapes: Shapes, out_shape: Shape) -> Field | None:
        return fields[0] and fields[0].apply_reshape(in_shapes[0], out_shape)


class Permute(Move):
    has_view_gradient = True

    def __init__(self, order: Shape) -> None:
        self.order = order

    def infer_shape(self, in_shapes: Shapes) -> Shape:
        return tuple([in_shapes[0][dim] for dim in self.order])

    def propagate_field(self, fields: Fields, in_shapes: Shapes, out_shape: Shape) -> Field | None:
        new_dims = [self.order.index(dim) for dim in range(len(out_shape))]
        return fields[0] and fields[0].permute_dims(new_dims)


class Expand(Move):
    def __init__(self, target_shape: Shape) -> None:
        self.target_shape = target_shape

    def infer_shape(self, in_shapes: Shapes) -> Shape:
        return broadcast_shapes([in_shapes[0], self.target_shape])


class Slice(Move):
    """Selects `indices` along `dim`. A negative step reverses their order."""

    def __init__(self, dim: int, indices: range) -> None:
        self.dim, self.indices = dim, indices

    def infer_shape(self, in_shapes: Shapes) -> Shape:
        return replace_dim(in_shapes[0], self.dim, len(self.indices))

    def propagate_field(self, fields: Fields, in_shapes: Shapes, out_shape: Shape) -> Field | None:
        field, dim, indices = fields[0], self.dim, self.indices
        if not field or indices == range(in_shapes[0][dim]):
            return field
        return field.slice_dim(dim, in_shapes[0][dim], out_shape[dim], indices.start, indices.step)


class SplitPiece(Slice):
    """One result of a split. The backward pass concatenates the gradients of all its pieces."""

    label = "slice"


class Pad(Move):
    """`pads` has a (start, end) pair for every dimension. Negative padding crops."""

    def __init__(self, pads: tuple[tuple[int, int], ...], mode: PadMode = "constant") -> None:
        self.pads, self.mode = pads, mode

    @property
    def autocast_name(self) -> str:
        return f"{self.mode}_pad{sum(map(any, self.pads))}d"

    def get_saved_tensors(self, node: Node, needs_grad: GradFlags, device: Device) -> SavedTensors:
        if self.mode == "circular":  # the backward pass of each in-place copy clones the gradient
            return SavedTensors(workspace_bytes=2 * node.output.nbytes - node.inputs[0].nbytes)
        return SavedTensors(() if self.mode == "constant" else (0,))

    def infer_shape(self, in_shapes: Shapes) -> Shape:
        return tuple([n + sum(pair) for n, pair in zip(in_shapes[0], self.pads, strict=True)])

    def propagate_field(self, fields: Fields, in_shapes: Shapes, out_shape: Shape) -> Field | None:
        field = fields[0]
        for dim, (start, end) in enumerate(self.pads):
            if field and (start or end):
                field = field.slice_dim(dim, in_shapes[0][dim], out_shape[dim], -start)
        return field


class Roll(Move):
    """A cyclic shift. The wraparound boundary counts as an edge of the image."""

    def __init__(self, dim: int, shift: int) -> None:
        self.dim, self.shift = dim, shift

    def propagate_field(self, fields: Fields, in_shapes: Shapes, out_shape: Shape) -> Field | None:
        size = out_shape[self.dim]
        return fields[0] and fields[0].slice_dim(self.dim, size, size, -self.shift)


class Patches(Move):
    """Unfolds `window`, from `first_dim` on, into another dimension. Its shape is observed."""

    def __init__(self, first_dim: int, window: Window) -> None:
        self.first_dim, self.window = first_dim, window

    def propagate_field(self, fields: Fields, in_shapes: Shapes, out_shape: Shape) -> Field | None:
        field, shape = fields[0], in_shapes[0]
        for dim, axis in enumerate(self.window, self.first_dim):
            field = field and field.apply_taps(dim, shape[dim], out_shape[dim], axis.make_taps())
        return field and field._replace(varies_by_channel=True)


class Concat(Move):
    kind = "merge"
    has_view_gradient = True

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def infer_shape(self, in_shapes: Shapes) -> Shape:
        if len({replace_dim(shape, self.dim) for shape in in_shapes}) > 1:
            shapes = ", ".join(map(format_shape, in_shapes))
            raise ShapeError(f"cannot concatenate shapes {shapes} along dimension {self.dim}")
        return replace_dim(in_shapes[0], self.dim, sum([shape[self.dim] for shape in in_shapes]))

    def propagate_field(self, fields: Fields, in_shapes: Shapes, out_shape: Shape) -> Field | None:
        dim, known = self.dim, [field for field in fields if field]
        if not any(field.uses_dim(dim) for field in known):
            merged = merge_fields(known)
            differs = merged and any(field != merged for field in fields)
            return merged._replace(varies_by_channel=True) if merged and differs else merged
        shifted, start = [], 0
        for field, size in zip(fields, [shape[dim] for shape in in_shapes], strict=True):
            if field:
                shifted.append((size, field.slice_dim(dim, size, out_shape[dim], -start)))
            start += size
        # Each output element comes from one input, so use the largest field on each axis. Ties go
        # to the longest input, whose boundaries with the others count as image edges.
        largest: dict[int, AxisMapping] = {}
        for _, field in sorted(shifted, key=lambda pair: -pair[0]):
            for mapping in filter(attrgetter("digits"), field.mappings):
                current = largest.get(mapping.axis)
                if not current or mapping.intervals.size > current.intervals.size:
                    largest[mapping.axis] = mapping
        remainder = merge_fields(
            field._replace(mappings=tuple([m for m in field.mappings if not m.digits]))
            for _, field in shifted
        )
        return remainder and remainder._replace(mappings=(*largest.values(), *remainder.mappings))


class Gather(Move):
    """Inputs: data, and indices into its dimension `dim`. An embedding is a gather of weights.

    `positions` are the values of the indices, if they are a constant vector.
    """

    def __init__(self, dim: int, positions: tuple[int, ...] = ()) -> None:
        self.dim, self.positions = dim, positions

    def infer_shape(self, in_shapes: Shapes) -> Shape:
        return replace_dim(in_shapes[0], self.dim, *in_shapes[1])

    def propagate_field(self, fields: Fields, in_shapes: Shapes, out_shape: Shape) -> Field | None:
        data, indices = fields
        dim, count = self.dim, prod(in_shapes[1])
        if data and indices:
            data = data.mark_untracked((dim,))
        elif data and not data.uses_dim(dim):
            if data.varies_by_channel and count < in_shapes[0][dim]:
                data = data.mark_inexact()
        elif data:
            data = self._select_positions(data, in_shapes[0][dim], count)
        return merge_fields([
            data and data.apply_reshape(replace_dim(in_shapes[0], dim, count), out_shape),
            indices and indices.permute_dims(range(dim, dim + len(in_shapes[1]))),
        ])  # fmt: skip

    def _select_positions(self, field: Field, size: int, count: int) -> Field:
        """Positions that repeat with a shift, or that pad the dimension, keep their order."""
        dim, positions = self.dim, [position % size for position in self.positions]
        axes = [(m.digits, m.permutation) for m in field.mappings if m.uses_dim(dim)]
        if axes == [((Digit(dim, 1, size),), None)]:
            for period in range(1, min(len(positions) // 2, _MAX_INDEX_PERIOD) + 1):
                step, *others = set(map(sub, positions[period:], positions, strict=False))
                if step > 0 and not others:
                    phases = tuple([range(x, x + 1) for x in positions[:period]])
                    return field.apply_taps(dim, size, count, Taps(step, phases))
            for start in range(len(positions) - size + 1) if count < 2 * size else ():
                if not positions[start] and positions[start : start + size] == [*range(size)]:
                    return field.slice_dim(dim, size, count, -start)
        if len(positions) == 1:
            return field.slice_dim(dim, size, 1, positions[0])
        return field.shuffle_dim(dim, [Digit(dim, 1, count)]).mark_selected(dim, size, count)

    def get_saved_tensors(self, node: Node, needs_grad: GradFlags, device: Device) -> SavedTensors:
        data = node.inputs[0]
        return SavedTensors((1,), workspace_bytes=data.nbytes * data.depends_on_input)


class Overwrite(Move):
    """Inputs: a tensor, and a region of it that was written through a view."""

    def is_gradient_shared(self, node: Node, index: int) -> bool:
        return index == 0

    def propagate_field(self, fields: Fields, in_shapes: Shapes, out_shape: Shape) -> Field | None:
        base, region = fields
        partial_dims = None
        if len(in_shapes[1]) == len(out_shape):
            partial_dims = [dim for dim, n in enumerate(out_shape) if in_shapes[1][dim] != n]
        region = region and region.mark_untracked(partial_dims)
        merged = merge_fields([base, region])
        return merged and (merged.mark_inexact() if base and base != region else merged)
