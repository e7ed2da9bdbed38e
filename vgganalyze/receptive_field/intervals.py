"""Periodic tables along one axis, on which receptive-field arithmetic is based.

Both kinds of table repeat with a shift, infinitely in both directions. Their size is therefore
independent of the image's, and a receptive field is never clipped at the image's edge.
"""

from fractions import Fraction
from math import ceil, gcd, lcm
from typing import NamedTuple

Interval = tuple[int, int] | None  # first and last pixel; None where a position reads nothing


class Taps(NamedTuple):
    """The input positions that each output position of an op reads.

    Output `u` reads `phases[u % period]`, shifted by `step` for each full period.
    """

    step: int
    phases: tuple[range, ...]

    @staticmethod
    def from_window(start: int, stride: int = 1, count: int = 1, dilation: int = 1) -> Taps:
        return Taps(stride, (range(start, start + count * dilation, dilation),))

    def interleave_lanes(self, lane_count: int) -> Taps:
        """Apply the same taps separately to each of `lane_count` interleaved sequences."""
        phases = tuple(
            range(r.start * lane_count + lane, r.stop * lane_count + lane, r.step * lane_count)
            for r in self.phases
            for lane in range(lane_count)
        )
        return Taps(self.step * lane_count, phases)


class IntervalTable(NamedTuple):
    """The interval of pixels that each feature map position reads, periodic like `Taps`."""

    step: int
    phases: tuple[Interval, ...]

    @property
    def size(self) -> int:
        return max([0] + [phase[1] - phase[0] + 1 for phase in self.phases if phase])

    @property
    def stride(self) -> int | float:
        quotient, remainder = divmod(self.step, len(self.phases))
        return self.step / len(self.phases) if remainder else quotient

    def get_interval(self, position: int) -> Interval:
        cycles, phase = divmod(position, len(self.phases))
        interval = self.phases[phase]
        return interval and (interval[0] + cycles * self.step, interval[1] + cycles * self.step)

    def compute_period(self, taps: Taps) -> int:
        return len(taps.phases) * len(self.phases) // gcd(taps.step, len(self.phases))

    def compose_taps(self, taps: Taps) -> IntervalTable:
        """Return the intervals at the output of an op with `taps`, given these at its input."""
        period, step = len(self.phases), self.step
        if period == 1 and (interval := self.phases[0]):
            first, last = interval
            phases = [
                (first + t[0] * step, last + t[-1] * step) if t else None for t in taps.phases
            ]
            return IntervalTable(step * taps.step, tuple(phases))
        cycles = period // gcd(taps.step, period)
        phases = [self._compute_hull(t, i * taps.step) for i in range(cycles) for t in taps.phases]
        return IntervalTable(cycles * taps.step // period * step, tuple(phases))._reduce_period()

    def merge_with(self, other: IntervalTable, length: int) -> tuple[IntervalTable, bool]:
        """Return the union of both tables over `length` positions, and whether it is exact.

        The union of tables with unequal strides is not periodic. It is then listed in full, and
        extended at the larger stride, which gives an upper bound.
        """
        if self == other:
            return self, True
        own_period, other_period = len(self.phases), len(other.phases)
        if own_period == other_period == 1 and self.step == other.step:
            return IntervalTable(self.step, (_merge_pair(*self.phases, *other.phases),)), True
        exact = self.step * other_period == other.step * own_period
        if exact:
            period = lcm(own_period, other_period)
            step = self.step * period // own_period
        else:
            stride = max(Fraction(self.step, own_period), Fraction(other.step, other_period))
            period, step = length, ceil(length * stride)
        phases = tuple(
            _merge_pair(self.get_interval(u), other.get_interval(u)) for u in range(period)
        )
        return IntervalTable(step, phases)._reduce_period(), exact or length == 1

    def _compute_hull(self, taps: range, shift: int) -> Interval:
        period = len(self.phases)
        # Intervals shift right with each period, so only the first and last periods matter.
        outer = taps if len(taps) <= 2 * period else [*taps[:period], *taps[-period:]]
        hull: Interval = None
        for position in outer:
            hull = _merge_pair(hull, self.get_interval(position + shift))
        return hull

    def _reduce_period(self) -> IntervalTable:
        """Return the equivalent table with the shortest period."""
        period = len(self.phases)
        max_divisor = gcd(period, self.step)
        for divisor in range(max_divisor, 1, -1):
            if max_divisor % divisor == 0:
                length = period // divisor
                reduced = IntervalTable(self.step // divisor, self.phases[:length])
                if all(reduced.get_interval(u) == self.phases[u] for u in range(length, period)):
                    return reduced
        return self


PIXEL_INTERVALS = IntervalTable(1, ((0, 0),))


def _merge_pair(a: Interval, b: Interval) -> Interval:
    if a is None or b is None:
        return a or b
    return (a[0] if a[0] < b[0] else b[0], a[1] if a[1] > b[1] else b[1])
