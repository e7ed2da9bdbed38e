"""Compare `max_batch` on an RTX 3090 with the batch sizes that timm's training benchmark could run.

    python benchmarks/max_batch_accuracy.py [FAMILY...]

A row of tests/data/timm_max_batch.csv is correct if `max_batch` is at least its `batch`, and below
the next larger one, which failed.
The exit status is 1 if fewer than nine rows in ten are correct.
"""

import csv
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from measure import print_row, print_table_header

from vgganalyze.analysis.memory.allocation_trace import build_allocation_trace
from vgganalyze.analysis.memory.capacity import resolve_capacity
from vgganalyze.analysis.memory.device_memory import MARGIN_PERCENT, estimate_device_memory
from vgganalyze.analysis.memory.extrapolation import extrapolate_polynomial
from vgganalyze.analysis.memory.max_batch import FIRST_SAMPLE_BATCH, BatchSearch
from vgganalyze.api.loading import ModelLoader
from vgganalyze.api.steps import load_step
from vgganalyze.config.options import Options
from vgganalyze.config.step import parse_step_config

DATA_PATH = Path(__file__).parents[1] / "tests" / "data" / "timm_max_batch.csv"
BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
CONFIG = parse_step_config(train=True, amp="fp16", device="rtx3090")
CAPACITY = resolve_capacity(CONFIG, None, None)
FLAT_CAPACITIES = {"the card's 23.7 GiB": CAPACITY.nbytes, "a nominal 24 GiB": 24 * 2**30}
CANDIDATE_PERCENTS = range(21)


class Outcome(NamedTuple):
    """The row is correct with a margin above `min_percent`, and of at most `max_percent`."""

    family: str
    is_correct: bool
    is_too_large: bool
    peaks: list[int]  # at the batch sizes that ran and that failed
    min_percent: float
    max_percent: float


def read_rows(families):
    lines = (line for line in DATA_PATH.read_text().splitlines() if not line.startswith("#"))
    return [row for row in csv.DictReader(lines) if not families or row["family"] in families]


def make_step_loader(row):
    size = (int(row["size"]),) * 2
    loader = ModelLoader(f"timm:{row['model']}", Options())
    return cache(lambda n: load_step(loader, Options(size, batch=n, train=True), CONFIG)[1])


def evaluate_row(row):
    load_batch, ran = make_step_loader(row), int(row["batch"])
    failed = BATCH_SIZES[BATCH_SIZES.index(ran) + 1]
    search = BatchSearch(load_batch, CONFIG, CAPACITY, FIRST_SAMPLE_BATCH)
    max_batch = search.find_max_batch(False).max_batch
    if not ran <= max_batch < failed:
        print(f"{row['model']}: {max_batch}, but {ran} ran and {failed} failed", file=sys.stderr)
    samples = [build_allocation_trace(load_batch(batch), CONFIG) for batch in (2, 3)]
    traces = [
        extrapolate_polynomial(samples, n - FIRST_SAMPLE_BATCH)
        if n > 1
        else build_allocation_trace(load_batch(1), CONFIG)
        for n in (ran, failed)
    ]
    memories = [estimate_device_memory(trace, CAPACITY.context_bytes) for trace in traces]
    max_percent, min_percent = (  # the margins at which each batch exactly fills the capacity
        MARGIN_PERCENT * (1 + (CAPACITY.nbytes - memory.device_bytes) / memory.margin)
        for memory in memories
    )
    return Outcome(
        row["family"],
        ran <= max_batch < failed,
        max_batch >= failed,
        [memory.tensors for memory in memories],
        min_percent,
        max_percent,
    )


def count_correct(outcomes, percent):
    return sum(outcome.min_percent < percent <= outcome.max_percent for outcome in outcomes)


def fit_margin(outcomes):
    """The margin with the least total distance to the rows' intervals.

    Maximizing the count of correct rows is unstable: it is nearly constant from 5% to 12%.
    """

    def sum_distances(percent):
        return sum(max(x.min_percent - percent, 0, percent - x.max_percent) for x in outcomes)

    return min(CANDIDATE_PERCENTS, key=sum_distances)


def cross_validate(outcomes):
    """Count the correct rows of each family, with the margin that is fitted to the others."""
    return sum(
        count_correct(
            [outcome for outcome in outcomes if outcome.family == family],
            fit_margin([outcome for outcome in outcomes if outcome.family != family]),
        )
        for family in {outcome.family for outcome in outcomes}
    )


def main(families):
    outcomes = [evaluate_row(row) for row in read_rows(families)]
    correct_count = sum(outcome.is_correct for outcome in outcomes)
    counts = {
        f"`max_batch`, with its margin of {MARGIN_PERCENT}%": correct_count,
        "With the margin fitted to the other families only": cross_validate(outcomes),
        "Without a margin": count_correct(outcomes, 0),
    }
    for title, capacity in FLAT_CAPACITIES.items():
        counts[f"A flat reserve of 1 GiB and a tenth, from {title}"] = sum(
            outcome.peaks[0] <= 0.9 * capacity - 2**30 < outcome.peaks[1] for outcome in outcomes
        )
    print_table_header("Prediction", f"Correct, of {len(outcomes)}", "Share")
    for title, count in counts.items():
        print_row(title, count, f"{count / len(outcomes):.1%}")
    print(f"\nToo large: {sum(outcome.is_too_large for outcome in outcomes)}.")
    print(f"The margin that fits all rows best is {fit_margin(outcomes)}%.")
    return int(correct_count < 0.9 * len(outcomes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
