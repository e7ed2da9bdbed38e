"""Receptive fields, propagated through the graph in one pass."""

from typing import Any, NamedTuple

from vgganalyze.graph import ops
from vgganalyze.graph.core import Graph, Node, Value
from vgganalyze.graph.dtypes import is_float
from vgganalyze.receptive_field.propagation import Field
from vgganalyze.shapes import MAX_IMAGE_CHANNELS, Shape, is_channels_last


class ReceptiveField(NamedTuple):
    """The input region that a unit depends on, in pixels per image axis.

    If `is_global`, `size` and `stride` describe the local path, or are None if there is none.
    `exact` is False for an upper bound.
    """

    size: tuple[int, ...] | None
    stride: tuple[int | float, ...] | None
    is_global: bool
    exact: bool

    def contains_image(self, image_size: Shape) -> bool:
        """Whether the field is known to be at least as large as `image_size` on every axis."""
        pairs = zip(self.size or (), image_size, strict=False)
        return self.exact and (self.is_global or all(size >= side for size, side in pairs))

    def to_dict(self) -> dict[str, Any]:
        return {
            "size": self.size and list(self.size),
            "stride": self.stride and list(self.stride),
            "global": self.is_global,
            "exact": self.exact,
        }


class ReceptiveFieldMap:
    """The receptive field of every value. `image` is the image input, `dims` its image axes."""

    def __init__(self, graph: Graph) -> None:
        self.image, self.dims = find_image(graph)
        self.image_size: Shape = (
            tuple(self.image.shape[dim] for dim in self.dims) if self.image else ()
        )
        self._fields: dict[Value, Field | None] = {
            value: Field.from_image(value.shape, self.dims)
            for value in graph.inputs
            if self.image
            and len(value.shape) == len(self.image.shape)
            and tuple(value.shape[dim] for dim in self.dims) == self.image_size
        }
        self._last_result: tuple[Field | None, ReceptiveField | None] = None, None
        if self._fields:
            for node in graph.nodes:
                propagate_fields(self._fields, node)

    def get_image_dims(self, value: Value) -> Shape:
        """Return the dimensions of `value` that map to image axes; none after global pooling."""
        field = self._fields.get(value)
        if field is None:
            return ()
        if (
            field.untracked_axes
            and not field.mappings
            and len(value.shape) == len(self.image_size) + 2
        ):
            return tuple(dim for dim in range(2, len(value.shape)) if value.shape[dim] > 1)
        return tuple(sorted({digit.dim for track in field.mappings for digit in track.digits}))

    def get_field(self, value: Value) -> ReceptiveField | None:
        field = self._fields.get(value)
        last_field, result = self._last_result  # consecutive layers often have the same field
        if field is not last_field:
            self._last_result = field, (result := self._measure_field(field))
        return result

    def _measure_field(self, field: Field | None) -> ReceptiveField | None:
        if field is None or not (field.mappings or field.global_axes or field.untracked_axes):
            return None
        is_global, exact = len(field.global_axes) == len(self.image_size), field.exact
        sizes: list[int] = []
        strides: list[int | float] = []
        for axis, side in enumerate(self.image_size):
            local = [track.intervals for track in field.mappings if track.axis == axis]
            # Two tracks on one axis are two image regions, an arbitrary distance apart.
            unknown = axis in field.untracked_axes or len(local) > 1
            if is_global and (unknown or not local):
                return ReceptiveField(None, None, True, exact)
            size = local[0].size if len(local) == 1 else max([0, *(x.size for x in local)])
            if unknown or not local or (axis in field.global_axes and not is_global):
                size = max(size, side)
                exact = exact and axis in field.global_axes
            elif all(track.digits for track in field.mappings):  # a selected row has no neighbour
                strides.append(local[0].stride)
            sizes.append(size)
        stride = tuple(strides) if len(strides) == len(sizes) else None
        return ReceptiveField(tuple(sizes), stride, is_global, exact)


def find_image(graph: Graph) -> tuple[Value | None, Shape]:
    """Return the first input that reaches a convolution or pool, and its spatial dimensions.

    If there is none, fall back to the first input with the rank, dtype and channels of an image.
    """
    has_window = any(node.op.spatial_rank for node in graph.nodes)
    for value in graph.inputs if has_window else ():
        if dims := _find_first_window_dims(graph, value):
            return value, dims
    for value in graph.inputs:
        rank = len(value.shape)
        if rank in (4, 5) and (is_float(value.dtype) or value.dtype == "uint8"):
            if value.shape[1] <= MAX_IMAGE_CHANNELS:
                return value, tuple(range(2, rank))
            if is_channels_last(value.shape):
                return value, tuple(range(1, rank - 1))
    return None, ()


def _find_first_window_dims(graph: Graph, image: Value) -> Shape:
    rank = len(image.shape)
    fields: dict[Value, Field | None] = {image: Field.from_image(image.shape, range(rank))}
    for node in graph.nodes:
        field = fields.get(node.inputs[0]) if node.inputs else None
        if field and (axes := node.op.spatial_rank):
            first_dim = len(node.in_shapes[0]) - axes
            tracks = (track for track in field.mappings if track.digits)
            dims = {track.axis for track in tracks if track.digits[0].dim >= first_dim}
            # After an unsqueeze, a batch or channel axis of size 1 can resemble an image axis.
            dims = {dim for dim in dims if image.shape[dim] > 1 or (dim > 1 and rank >= axes + 2)}
            # LRN pools across channels, which it first reshapes into an extra image axis.
            if dims and not (isinstance(node.op, ops.Pool) and axes >= rank - 1 and 1 in dims):
                return tuple(sorted(dims))
        propagate_fields(fields, node)
    return ()


def propagate_fields(fields: dict[Value, Field | None], node: Node) -> None:
    """Add the fields of `node.outputs` to `fields`."""
    incoming = list(map(fields.get, node.inputs))
    if any(incoming):
        for output in node.outputs:
            if 0 not in output.shape:
                fields[output] = node.op.propagate_field(incoming, node.in_shapes, output.shape)
