"""Search for the longest input sequence that fits in a memory capacity."""

from fractions import Fraction
from functools import cache
from typing import NamedTuple

from vgganalyze.analysis.memory.allocation_trace import AllocationTrace
from vgganalyze.analysis.memory.capacity import Capacity
from vgganalyze.analysis.memory.extrapolation import (
    TraceFunction,
    extrapolate_activations,
    extrapolate_polynomial,
    fit_line,
)
from vgganalyze.analysis.memory.max_batch import find_last_fit

_SAMPLE_SPACING = 64  # kernels pad a sequence to a divisor of this
_SAMPLE_COUNT = 3  # masks and scores are quadratic in the length
_MAX_FITS = 3


class MaxTokensResult(NamedTuple):
    """It `is_model_limit` if the model's context length, and not memory, sets `max_tokens`."""

    max_tokens: int
    is_model_limit: bool
    is_approximate: bool = False


def find_max_tokens(
    load_trace: TraceFunction, capacity: Capacity, requested: int, limit: int
) -> MaxTokensResult:
    """Extrapolate from two or three lengths, and fit again at the result until its step agrees.

    The kernels change with the length, as where a window fills. `load_trace` takes up to `limit`
    tokens, and the result agrees with its step at `requested`.
    """
    load_trace = cache(load_trace)

    def search_traces(get_trace: TraceFunction, guess: int = 0) -> int:
        measure = cache(lambda n: capacity.compute_required_bytes(get_trace(n)))
        return find_last_fit(measure, capacity.nbytes, low, high, guess or high - 1)

    def check_fit(token_count: int) -> bool:
        return capacity.compute_required_bytes(load_trace(token_count)) <= capacity.nbytes

    anchor = min(requested, limit)
    low, high = (anchor, limit + 1) if check_fit(anchor) else (1, anchor)
    if low == 1 and not check_fit(1):
        return MaxTokensResult(0, False)
    span = (_SAMPLE_COUNT - 1) * _SAMPLE_SPACING
    for _ in range(_MAX_FITS if high - low > 1 and limit > span + 1 else 0):
        first = anchor - span if anchor > span + 1 else min(max(anchor, 2), limit - span)
        if predict_line := fit_line(load_trace, anchor, first + _SAMPLE_SPACING):
            count = search_traces(predict_line)
            if load_trace(count) == predict_line(count):
                return MaxTokensResult(count, count == limit)
        samples = [load_trace(first + index * _SAMPLE_SPACING) for index in range(_SAMPLE_COUNT)]
        is_loop = len(samples[0].events) < len(samples[1].events) < len(samples[2].events)
        is_regular = all(map(samples[0].has_same_events, samples))
        extrapolate = extrapolate_polynomial if is_regular else extrapolate_activations

        def predict_trace(n: int) -> AllocationTrace:
            return extrapolate(samples, Fraction(n - first, _SAMPLE_SPACING))  # noqa: B023

        anchor = search_traces(predict_trace)
        if is_loop or load_trace(anchor) == predict_trace(anchor):  # a long loop traces too slowly
            return MaxTokensResult(anchor, anchor == limit, is_loop)
        low, high = (anchor, high) if check_fit(anchor) else (low, anchor)
        if high - low < 2:
            break
    max_tokens = search_traces(load_trace, anchor)
    return MaxTokensResult(max_tokens, max_tokens == limit)
