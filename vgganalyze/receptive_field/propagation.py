"""The receptive-field state of a value, and the transfer functions that op rules compose."""

from collections.abc import Callable, Collection, Iterable, Sequence
from math import lcm, prod
from typing import NamedTuple

from vgganalyze.receptive_field.axis_mapping import MAX_PERIOD, AxisMapping, Digit, PackedRange
from vgganalyze.receptive_field.intervals import PIXEL_INTERVALS, Taps
from vgganalyze.shapes import Shape

_MAX_MAPPINGS = 12
_NO_AXES: frozenset[int] = frozenset()
_MappingUpdate = Callable[[AxisMapping], AxisMapping | None]


class Field(NamedTuple):
    """A value's local paths from the image (`mappings`), and the image axes that are not local.

    An axis is in `global_axes` once an op has combined all of it, and in `untracked_axes` once an
    op has read it in an unknown pattern. `varies_by_channel` means that channels have different
    fields, so a slice of them may have a smaller field. An axis is in `selected_axes` once a slice
    has kept one of its positions. If that dimension is then removed, its mapping has no digits.
    """

    mappings: tuple[AxisMapping, ...]
    global_axes: frozenset[int] = _NO_AXES
    untracked_axes: frozenset[int] = _NO_AXES
    exact: bool = True
    varies_by_channel: bool = False
    selected_axes: frozenset[int] = _NO_AXES

    @staticmethod
    def from_image(shape: Shape, dims: Sequence[int]) -> Field:
        digits = [(Digit(dim, 1, shape[dim]),) for dim in dims]
        return Field(tuple(AxisMapping(axis, d, PIXEL_INTERVALS) for axis, d in enumerate(digits)))

    def uses_dim(self, dim: int) -> bool:
        for mapping in self.mappings:  # noqa: SIM110 (a hot loop; any() is twice as slow)
            if mapping.uses_dim(dim):
                return True
        return False

    def mark_inexact(self) -> Field:
        return self._replace(exact=False)

    def mark_untracked(self, dims: Collection[int] | None = None) -> Field:
        """Apply an op that may read any index along `dims` (by default, every dimension)."""
        return self._map_axes(lambda m: None if dims is None or any(map(m.uses_dim, dims)) else m)

    def mark_global(self, dims: Collection[int]) -> Field:
        """Apply an op in which every output element reads all of `dims`."""
        if not any(map(self.uses_dim, dims)):
            return self
        mappings: list[AxisMapping] = []
        global_axes, untracked, exact = self.global_axes, self.untracked_axes, self.exact
        for mapping in self.mappings:
            is_reduced = [digit.dim in dims for digit in mapping.digits]
            if True not in is_reduced:
                mappings.append(mapping)
            elif mapping.axis in self.selected_axes and mapping.length == 1:
                mappings.append(mapping._replace(digits=()))
            elif all(is_reduced) or (is_reduced[0] and not mapping.permutation):
                global_axes |= {mapping.axis}
            else:
                first = is_reduced.index(True)
                size = prod([digit.size for digit in mapping.digits[first:]])
                taps = Taps.from_window(0, size, size)
                coarse = mapping.compose_taps(taps, mapping.digits[:first])
                if coarse and not mapping.permutation:
                    mappings.append(coarse)
                    exact = exact and all(is_reduced[first:])
                else:
                    untracked |= {mapping.axis}
        return Field(tuple(mappings), global_axes, untracked, exact, *self[4:])

    def contract_dim(self, dim: int) -> Field:
        """Apply a dense product over `dim`, after which all channels have the same field."""
        field = self._replace(varies_by_channel=False) if self.varies_by_channel else self
        return field.mark_global((dim,)) if field.uses_dim(dim) else field

    def apply_taps(self, dim: int, in_size: int, out_size: int, taps: Taps) -> Field:
        """Apply an op that slides along `dim`, which it resizes from `in_size` to `out_size`."""
        return self._map_axes(lambda m: m.apply_taps(dim, in_size, out_size, taps), dim)

    def slice_dim(self, dim: int, in_size: int, out_size: int, start: int, step: int = 1) -> Field:
        """Apply a slice, pad or shift: output `u` along `dim` is input `start + u * step`."""
        affected = [mapping for mapping in self.mappings if mapping.uses_dim(dim)]
        if not affected:
            return self.mark_inexact() if self.varies_by_channel and out_size < in_size else self
        is_only = len({mapping.axis for mapping in affected}) == 1
        mappings = []
        for mapping in self.mappings:
            if not mapping.uses_dim(dim):
                mappings.append(mapping)
            elif sliced := _slice_mapping(mapping, dim, in_size, out_size, start, step, is_only):
                mappings.append(sliced)
        return self._replace(mappings=tuple(mappings)).mark_selected(dim, in_size, out_size)

    def mark_selected(self, dim: int, in_size: int, out_size: int) -> Field:
        """Note the axes in `dim`, if it has just been reduced to one of its positions."""
        if not out_size == 1 < in_size:
            return self
        axes = {mapping.axis for mapping in self.mappings if mapping.uses_dim(dim)}
        return self._replace(selected_axes=self.selected_axes | axes)

    def shuffle_dim(self, dim: int, digits: Sequence[Digit]) -> Field:
        """Move the positions along `dim` into `digits`, in an unknown order."""
        token = object()
        return self._map_axes(lambda m: m.shuffle_dim(dim, digits, token), dim)

    def permute_dims(self, new_dims: Sequence[int]) -> Field:
        """Move each dimension `d` to `new_dims[d]`."""
        mappings = tuple([mapping.permute_dims(new_dims) for mapping in self.mappings])
        return Field(mappings, *self[1:])

    def apply_reshape(self, in_shape: Shape, out_shape: Shape) -> Field:
        if in_shape == out_shape or not self.mappings:
            return self
        mappings, global_axes = [], self.global_axes
        for mapping in self.mappings:
            if reshaped := mapping.apply_reshape(in_shape, out_shape):
                mappings.append(reshaped)
            elif mapping.axis in self.selected_axes or not mapping.digits:
                mappings.append(mapping._replace(digits=()))
            else:
                global_axes |= {mapping.axis}
        return Field(tuple(mappings), global_axes, *self[2:])

    def broadcast_to(self, in_shape: Shape, out_shape: Shape) -> Field:
        """Add leading dimensions, and expand dimensions of size 1."""
        if in_shape == out_shape or not self.mappings:
            return self
        offset = len(out_shape) - len(in_shape)
        expanded = [d for d, n in enumerate(in_shape) if n == 1 and out_shape[d + offset] != 1]
        field = self.mark_global(expanded)
        return field.permute_dims(range(offset, len(out_shape))) if offset else field

    def _map_axes(self, update: _MappingUpdate, dim: int | None = None) -> Field:
        """Update the mappings in `dim` (by default, all). A result of None untracks the axis."""
        mappings, untracked = [], self.untracked_axes
        for mapping in self.mappings:
            if updated := update(mapping) if dim is None or mapping.uses_dim(dim) else mapping:
                mappings.append(updated)
            else:
                untracked |= {mapping.axis}
        return Field(tuple(mappings), self.global_axes, untracked, *self[3:])


Fields = Sequence[Field | None]  # None for a value that does not depend on the image


def merge_fields(fields: Iterable[Field | None]) -> Field | None:
    """Return the field of an elementwise combination of values with the given `fields`."""
    merged: Field | None = None
    for field in fields:
        if merged is None:
            merged = field
        elif field is not None and field != merged:
            merged = _merge_field_pair(merged, field)
    return merged


def merge_weight_fields(field: Field | None, weight_fields: Fields) -> Field | None:
    """Merge in the receptive fields of weights that the model computes from its input."""
    if not any(weight_fields):
        return field
    return merge_fields([field, *(weight.mark_untracked() for weight in weight_fields if weight)])


def _merge_field_pair(a: Field, b: Field) -> Field:
    mappings: list[AxisMapping] = []
    exact, untracked = a.exact and b.exact, a.untracked_axes | b.untracked_axes
    for mapping in a.mappings + b.mappings:
        for index, other in enumerate(mappings):
            if other.axis == mapping.axis and (merged := _merge_mappings(mapping, other)):
                mappings[index] = merged[0]
                exact = exact and merged[1]
                break
        else:
            mappings.append(mapping)
    if len(mappings) > _MAX_MAPPINGS:
        mappings, untracked = [], untracked | {mapping.axis for mapping in mappings}
    varies_by_channel = a.varies_by_channel or b.varies_by_channel
    global_axes, selected = a.global_axes | b.global_axes, a.selected_axes | b.selected_axes
    return Field(tuple(mappings), global_axes, untracked, exact, varies_by_channel, selected)


def _merge_mappings(a: AxisMapping, b: AxisMapping) -> tuple[AxisMapping, bool] | None:
    is_coarser = a.digits != b.digits and (len(a.digits) < len(b.digits) or a.length < b.length)
    coarse, fine = (a, b) if is_coarser else (b, a)
    aligned = coarse.align_with(fine)
    if aligned is None:
        return None
    left, right = aligned.intervals, fine.intervals
    if left == right:
        return fine, True
    is_periodic = left.step * len(right.phases) == right.step * len(left.phases)
    if (lcm(len(left.phases), len(right.phases)) if is_periodic else fine.length) > MAX_PERIOD:
        return None
    intervals, exact = left.merge_with(right, fine.length)
    return AxisMapping(fine.axis, fine.digits, intervals, fine.permutation), exact


def _slice_mapping(
    source: AxisMapping, dim: int, in_size: int, out_size: int, start: int, step: int, is_only: bool
) -> AxisMapping | None:
    """Apply `slice_dim` to one mapping. `is_only` means that no other image axis is in `dim`."""
    full_digit, packed, last = Digit(dim, 1, in_size), source.permutation, source.digits[-1]
    new_digits = (Digit(dim, 1, out_size),)
    if isinstance(packed, PackedRange) and source.digits == (full_digit,) and step == 1:
        if (start, out_size) == packed[:2]:
            digits = tuple(digit._replace(dim=dim) for digit in packed.digits)
            return AxisMapping(source.axis, digits, source.intervals)
        if start + out_size <= packed.start or start >= packed.start + packed.length:
            return None  # the slice holds no image position
    if not packed and step > 0:
        taps = Taps.from_window(start, step)
        if is_only and (shifted := source.apply_taps(dim, in_size, out_size, taps)):
            return shifted
        if out_size == 1 and last == full_digit and len(source.digits) > 1:
            selected = source.compose_taps(Taps.from_window(start, in_size), source.digits[:-1])
            return selected or source.shuffle_dim(dim, new_digits)
        is_padding = step == 1 and start <= 0 and out_size >= in_size - start
        if is_padding and all(digit.dim == dim for digit in source.digits):
            return source.shuffle_dim(dim, new_digits, PackedRange(-start, in_size, source.digits))
    return source.shuffle_dim(dim, new_digits, (packed, start, step))
