"""Search for the maximum batch size that fits in a memory capacity."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import count
from typing import NamedTuple

from vgganalyze.analysis.memory.allocation_trace import AllocationTrace, build_allocation_trace
from vgganalyze.analysis.memory.capacity import Capacity
from vgganalyze.analysis.memory.extrapolation import (
    TraceFunction,
    extrapolate_activations,
    extrapolate_polynomial,
    fit_line,
)
from vgganalyze.analysis.memory.timeline import MemorySnapshot, compute_timeline
from vgganalyze.config.step import StepConfig
from vgganalyze.errors import InputError
from vgganalyze.graph.step import Step
from vgganalyze.limits import MAX_INTEGER

# Batch size 1 can be unrepresentative, since PyTorch can then use views where it otherwise copies,
# and batch norm may refuse to train on it.
FIRST_SAMPLE_BATCH = 2
_MAX_DEGREE = 2  # a matrix of similarities between samples is quadratic in the batch size
_MAX_GROWTH_FACTOR = 4
_SECANT_ITERATIONS = 6


class MaxBatchResult(NamedTuple):
    """`peak_bytes` and `required_bytes` are those of `max_batch`.

    If that is 0, they are those of `smallest_batch`, which peaks at `smallest_peak`.
    `reserve_bytes` is the flat reserve that would give the same `max_batch`.
    """

    max_batch: int
    peak_bytes: int
    required_bytes: int
    reserve_bytes: int
    is_approximate: bool = False
    smallest_batch: int | None = None
    smallest_peak: MemorySnapshot | None = None


class BatchSearch:
    """`load_step` takes a batch size. The search agrees with the step at `requested_batch`."""

    def __init__(
        self,
        load_step: Callable[[int], Step],
        config: StepConfig,
        capacity: Capacity,
        requested_batch: int,
    ) -> None:
        self._load_step, self._capacity = cache(load_step), capacity
        self._load_trace = cache(lambda n: build_allocation_trace(self._load_step(n), config))
        self._requested_batch = requested_batch

    def find_max_batch(self, may_run_for_real: bool) -> MaxBatchResult:
        """Extrapolate from small batches, and check the prediction against one more step.

        That step is at the result, or at the next small batch if the model `may_run_for_real`.
        """
        samples, requested = [self._load_trace(FIRST_SAMPLE_BATCH)], self._requested_batch
        is_too_large = self._capacity.compute_required_bytes(samples[0]) > self._capacity.nbytes
        if samples[0] != self._load_trace(requested):
            if is_too_large:
                return self._evaluate_smallest_batch()
            if result := self._extrapolate_requested_batch(may_run_for_real):
                return result
        if samples[0] == self._load_trace(FIRST_SAMPLE_BATCH + 1):
            raise InputError(
                "--fit cannot find a batch size, because the model's memory does not depend on "
                "one. Give it an input tensor whose first axis is the batch."
            )
        if is_too_large:
            return self._evaluate_smallest_batch()
        for degree in range(1, _MAX_DEGREE + 1):
            samples.append(self._load_trace(FIRST_SAMPLE_BATCH + degree))
            if all(map(samples[0].has_same_events, samples)):
                predict_trace = partial(_extrapolate_trace, extrapolate_polynomial, samples)
                result = self._search_traces(predict_trace)
                next_batch = FIRST_SAMPLE_BATCH + len(samples)
                if max(result.max_batch + 1, requested) < next_batch:
                    return result  # it depends on the samples alone
                batch = next_batch if may_run_for_real else max(result.max_batch, next_batch)
                if not self._is_refuted(predict_trace, batch):
                    return result
        result = self._search_traces(partial(_extrapolate_trace, extrapolate_activations, samples))
        if may_run_for_real:
            return result._replace(is_approximate=True)
        return self._search_traces(self._load_trace, guess=result.max_batch)

    def _extrapolate_requested_batch(self, may_run_for_real: bool) -> MaxBatchResult | None:
        """The requested step, which is loaded already, is the second sample. None if refuted."""
        batches = FIRST_SAMPLE_BATCH, self._requested_batch
        if not (predict_trace := fit_line(self._load_trace, *batches)):
            return None
        result = self._search_traces(predict_trace)
        start = FIRST_SAMPLE_BATCH if may_run_for_real else result.max_batch
        batch = next(n for n in count(start) if n not in batches)
        with suppress(InputError):
            return result if self._load_trace(batch) == predict_trace(batch) else None
        return None

    def _is_refuted(self, predict_trace: TraceFunction, batch: int) -> bool:
        try:
            return self._load_trace(batch) != predict_trace(batch)
        except InputError:  # a limit of the reader or the model on the batch size, not of memory
            return False

    def _evaluate_smallest_batch(self) -> MaxBatchResult:
        try:
            batch, trace = 1, self._load_trace(1)
        except InputError:
            batch, trace = FIRST_SAMPLE_BATCH, self._load_trace(FIRST_SAMPLE_BATCH)
        required_bytes = self._capacity.compute_required_bytes(trace)
        if required_bytes <= self._capacity.nbytes:
            return self._build_result(1, self._load_trace)
        peak = compute_timeline(self._load_step(batch)).peak
        reserve_bytes = required_bytes - peak.nbytes
        return MaxBatchResult(0, peak.nbytes, required_bytes, reserve_bytes, False, batch, peak)

    def _search_traces(self, get_trace: TraceFunction, guess: int = 0) -> MaxBatchResult:
        limit, requested, get_trace = self._capacity.nbytes, self._requested_batch, cache(get_trace)
        measure = cache(lambda n: self._capacity.compute_required_bytes(get_trace(n)))
        # Tensors alone give an upper bound, without a replay.
        guess = guess or find_last_fit(lambda n: get_trace(n).compute_peak_bytes(), limit)
        batch = find_last_fit(measure, limit, guess=guess)
        # Fragmentation is not monotonic in the batch size.
        if requested > batch and measure(requested) <= limit:
            batch = find_last_fit(measure, limit, low=requested)
        elif FIRST_SAMPLE_BATCH < requested <= batch and measure(requested) > limit:
            batch = find_last_fit(measure, limit, high=requested, guess=requested - 1)
        return self._build_result(batch, get_trace, measure)

    def _build_result(
        self, batch: int, get_trace: TraceFunction, measure: Callable[[int], int] | None = None
    ) -> MaxBatchResult:
        measure = measure or (lambda n: self._capacity.compute_required_bytes(get_trace(n)))
        peak_bytes, next_batch = get_trace(batch).compute_peak_bytes(), min(batch + 1, MAX_INTEGER)
        next_overhead = measure(next_batch) - get_trace(next_batch).compute_peak_bytes()
        reserve_bytes = min(next_overhead, self._capacity.nbytes - peak_bytes)
        return MaxBatchResult(batch, peak_bytes, measure(batch), reserve_bytes)


def _extrapolate_trace(
    extrapolate: Callable[..., AllocationTrace], samples: list[AllocationTrace], batch: int
) -> AllocationTrace:
    return extrapolate(samples, batch - FIRST_SAMPLE_BATCH)


def find_last_fit(
    measure: Callable[[int], int],
    limit: int,
    low: int = FIRST_SAMPLE_BATCH,
    high: int = MAX_INTEGER + 1,
    guess: int = 0,
) -> int:
    """A size from `low` to below `high` whose `measure` is within `limit`, unlike the next's.

    It uses the secant method, and bisects in every other iteration if that converges slowly.
    """
    previous, batch = (low, measure(low)), guess
    for iteration in count():
        if high - low < 2:
            break
        batch = min(max(batch, low + 1), high - 1)
        nbytes = measure(batch)
        low, high = (batch, high) if nbytes <= limit else (low, batch)
        slope = (nbytes - previous[1]) / (batch - previous[0])
        previous, is_slow = (batch, nbytes), iteration >= _SECANT_ITERATIONS and iteration % 2
        batch = batch + int((limit - nbytes) // slope) if slope > 0 else -1
        if is_slow or not low <= batch <= high:
            batch = (low + high) // 2
        if high > MAX_INTEGER:
            batch = min(batch, _MAX_GROWTH_FACTOR * low)
    return low
