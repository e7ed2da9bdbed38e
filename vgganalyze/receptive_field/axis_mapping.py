"""The mapping from one image axis to tensor dimensions, through any reshape or permute.

A position along the axis is a mixed-radix number, and each digit is a factor of one tensor
dimension. An ordinary feature map has one digit: its height dimension. Swin's window partition has
two: the window index and the offset in the window. Flattened tokens hold the height digit and the
width digit in one dimension.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from vgganalyze.receptive_field.intervals import IntervalTable, Taps
from vgganalyze.shapes import Shape

# Beyond these limits a table is too costly, and the field is reported as an upper bound.
MAX_PERIOD = 4096
_MAX_STEP = 2**62


class Digit(NamedTuple):
    """The digit is `index // stride % size`, for an index along `dim`."""

    dim: int
    stride: int
    size: int


class PackedRange(NamedTuple):
    """An ordered range of positions in a longer dimension, such as patches after a class token."""

    start: int
    length: int
    digits: tuple[Digit, ...]


class AxisMapping(NamedTuple):
    """One image axis: its digits, most significant first, and the pixels read at each position.

    `permutation` is None while the order of the positions is known. Otherwise only the size of
    `intervals` is valid, not the interval of each position. It is a `PackedRange` if a slice can
    restore the order, or else a token that identifies the shuffle.
    """

    axis: int
    digits: tuple[Digit, ...]
    intervals: IntervalTable
    permutation: object = None

    @property
    def length(self) -> int:
        return prod([digit.size for digit in self.digits])

    def uses_dim(self, dim: int) -> bool:
        for digit in self.digits:  # noqa: SIM110 (the hottest loop; any() is twice as slow)
            if digit.dim == dim:
                return True
        return False

    def compose_taps(self, taps: Taps, digits: tuple[Digit, ...]) -> AxisMapping | None:
        if self.intervals.compute_period(taps) > MAX_PERIOD or self.intervals.step > _MAX_STEP:
            return None
        return AxisMapping(self.axis, digits, self.intervals.compose_taps(taps))

    def apply_taps(self, dim: int, in_size: int, out_size: int, taps: Taps) -> AxisMapping | None:
        """Apply `taps` along `dim`. Return None unless `dim` runs along the image axis."""
        leading, lower = self.digits[0], self.digits[1:]
        if self.permutation or leading.dim != dim or leading.stride * leading.size != in_size:
            return None
        digits = (Digit(dim, 1, out_size), *lower)
        if lower:
            lanes = prod([digit.size for digit in lower])
            if leading.stride > 1 or lanes > MAX_PERIOD or any(d.dim == dim for d in lower):
                return None
            return self.compose_taps(taps.interleave_lanes(lanes), digits)
        mapping = self.repeat_positions(leading.stride, digits) if leading.stride > 1 else self
        return mapping and mapping.compose_taps(taps, digits)

    def repeat_positions(self, count: int, digits: tuple[Digit, ...]) -> AxisMapping | None:
        if count > MAX_PERIOD:
            return None
        return self.compose_taps(Taps(1, (range(1),) * count), digits)

    def shuffle_dim(self, dim: int, digits: Sequence[Digit], token: object = None) -> AxisMapping:
        """Replace the digits in `dim` with `digits`, in an unknown order."""
        other_digits = tuple(digit for digit in self.digits if digit.dim != dim)
        return AxisMapping(self.axis, (*other_digits, *digits), self.intervals, token or object())

    def permute_dims(self, new_dims: Sequence[int]) -> AxisMapping:
        digits = tuple([Digit(new_dims[dim], stride, size) for dim, stride, size in self.digits])
        return AxisMapping(self.axis, digits, self.intervals, self.permutation)

    def apply_reshape(self, in_shape: Shape, out_shape: Shape) -> AxisMapping | None:
        """Return None if the reshape removes an axis of length 1."""
        if self.length == 1:
            return self._reshape_singleton(in_shape, out_shape) if self.digits else None
        digits, is_shuffled = _reshape_digits(self.digits, in_shape, out_shape)
        permutation = object() if is_shuffled else self.permutation
        return AxisMapping(self.axis, digits, self.intervals, permutation) if digits else None

    def _reshape_singleton(self, in_shape: Shape, out_shape: Shape) -> AxisMapping | None:
        """Match dimensions of size 1 from the right, among those with the same flat stride."""
        in_strides, out_strides = _compute_strides(in_shape), _compute_strides(out_shape)
        dim = self.digits[0].dim
        stride = in_strides[dim]
        dims = [d for d, n in enumerate(out_shape) if d and n == 1 and out_strides[d] == stride]
        if not dims:
            return None
        later_count = list(zip(in_shape, in_strides, strict=True))[dim + 1 :].count((1, stride))
        return self._replace(digits=(Digit(dims[max(len(dims) - 1 - later_count, 0)], 1, 1),))

    def align_with(self, finer: AxisMapping) -> AxisMapping | None:
        """Convert to the digits of `finer`, if this mapping lacks only the lowest of them."""
        if self.permutation != finer.permutation:
            return None
        if self.digits == finer.digits:
            return self
        count, remainder = divmod(finer.length, self.length)
        if self.permutation or remainder or count < 2:
            return None
        digits, factor = list(finer.digits), count
        while factor > 1:
            dim, stride, size = digits.pop()
            if size > factor and size % factor == 0:
                digits.append(Digit(dim, stride * factor, size // factor))
                break
            if factor % size:
                return None
            factor //= size
        return self.repeat_positions(count, finer.digits) if tuple(digits) == self.digits else None


@lru_cache(maxsize=2**10)  # each repeated block has the same reshapes
def _reshape_digits(
    digits: tuple[Digit, ...], in_shape: Shape, out_shape: Shape
) -> tuple[tuple[Digit, ...], bool]:
    """Return the new digits, and whether the order of their positions is unknown."""
    in_strides, out_strides = _compute_strides(in_shape), _compute_strides(out_shape)
    ranges: list[tuple[int, int]] = []  # the digits' flat stride ranges, merged if adjacent
    for dim, stride, size in digits:
        low = in_strides[dim] * stride
        if ranges and ranges[-1][0] == low * size:
            ranges[-1] = (low, ranges[-1][1])
        else:
            ranges.append((low, low * size))
    new_digits, is_shuffled = [], False
    for low, high in ranges:
        for dim, dim_stride in enumerate(out_strides):
            end = dim_stride * out_shape[dim]
            start, stop = max(low, dim_stride), min(high, end)
            if start >= stop:
                continue
            if start % low or start % dim_stride or stop % start or high % stop or end % stop:
                new_digits.append(Digit(dim, 1, out_shape[dim]))
                is_shuffled = True
            else:
                new_digits.append(Digit(dim, start // dim_stride, stop // start))
    return tuple(new_digits), is_shuffled


def _compute_strides(shape: Shape) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))
