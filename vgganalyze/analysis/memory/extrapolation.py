"""Extrapolation of a step's requests to any size, from traces at evenly spaced ones.

A `position` is 0 at the first sample, and 1 at the second.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import pairwise

from vgganalyze.analysis.memory.allocation_trace import AllocationTrace

type TraceFunction = Callable[[int], AllocationTrace]


def fit_line(load_trace: TraceFunction, *sizes: int) -> TraceFunction | None:
    """Predict the trace at any size from those at two `sizes`. The caller must check the result.

    None if their events differ, or if a request grows faster than the size.
    """
    low, high = sorted(sizes)
    samples = first, second = load_trace(low), load_trace(high)
    if low == high or not first.has_same_events(second):
        return None
    if any(b * low > a * high for a, b in zip(first.sizes, second.sizes, strict=True)):
        return None
    return lambda size: extrapolate_polynomial(samples, Fraction(size - low, high - low))


def extrapolate_polynomial(
    samples: Sequence[AllocationTrace], position: Fraction | int
) -> AllocationTrace:
    """Fit each size with a polynomial, in Newton's form. `samples` must have the same events."""
    rows, factor = [sample.sizes for sample in samples], Fraction(1)
    scale = 2 * position.denominator ** (len(samples) - 1)  # a multiple of each denominator
    sizes = [size * scale for size in rows[0]]
    for order in range(1, len(samples)):
        rows = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(rows)]
        factor *= Fraction(position - order + 1, order)
        weight = int(factor * scale)
        sizes = [size + weight * delta for size, delta in zip(sizes, rows[0], strict=True)]
    return samples[0]._replace(sizes=[max(size // scale, 0) for size in sizes])


def extrapolate_activations(
    samples: Sequence[AllocationTrace], position: Fraction | int
) -> AllocationTrace:
    """Scale the last sample's activations, so that their peak is affine in `position`."""
    first, last = (samples[index].compute_peak_bytes(["activation"]) for index in (0, -1))
    slope = max(last - first, 0) / (len(samples) - 1)
    peak_bytes = max(round(first + slope * position), 0)
    sizes = [
        size * peak_bytes // max(last, 1) if role == "activation" else size
        for size, role in zip(samples[-1].sizes, samples[-1].roles, strict=True)
    ]
    return samples[-1]._replace(sizes=sizes)
