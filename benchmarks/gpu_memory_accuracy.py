"""Print the errors of `memory` against the H100 measurements in tests/data/gpu.

    python benchmarks/gpu_memory_accuracy.py [SUITE...]

The default suite is `held_out`, on which no rule was developed. `fit8` has the largest batches. The
scripts in benchmarks/gpu took the measurements, and need a GPU. This one does not.
"""

import sys
from collections import defaultdict
from statistics import median

from gpu_cases import (
    describe_case,
    load_case,
    predict_allocated_bytes,
    predict_max_batch,
    read_cases,
)
from measure import print_row, print_table_header

from vgganalyze.analysis.memory.allocation_trace import build_allocation_trace


def group_cases(cases, key):
    """The cases that have the measurement `key`, by their class."""
    groups = defaultdict(list)
    for case in cases:
        if key in case:
            groups[describe_case(case)].append(case)
    return sorted(groups.items())


def format_largest_error(pairs):
    errors = [abs(predicted / measured - 1) for predicted, measured in pairs]
    return f"{median(errors):.1%} / {max(errors):.1%}"


def print_memory_errors(cases):
    print_table_header("Step", "Cases", "`peak_bytes`", "`allocated_bytes`")
    for title, group in group_cases(cases, "live_bytes"):
        live = [
            (build_allocation_trace(*x["step"]).compute_peak_bytes(), x["live_bytes"])
            for x in group
        ]
        allocated = [(predict_allocated_bytes(x, *x["step"]), x["allocated_bytes"]) for x in group]
        print_row(title, len(group), *map(format_largest_error, (live, allocated)))


def print_max_batch_errors(cases):
    print_table_header("Step", "Cases", "Median error", "Lowest", "Highest", "Too large")
    for title, group in group_cases(cases, "max_batch"):
        pairs = [(predict_max_batch(case), case) for case in group]
        errors = [batch / case["max_batch"] - 1 for batch, case in pairs]
        too_large_count = sum(batch >= case["first_failing_batch"] for batch, case in pairs)
        statistics = (f"{function(errors):+.1%}" for function in (median, min, max))
        print_row(title, len(group), *statistics, too_large_count)


def main(suites):
    cases = read_cases(*suites)
    for case in cases:
        if "live_bytes" in case:
            case["step"] = load_case(case)
    if any("live_bytes" in case for case in cases):
        print_memory_errors(cases)
    if any("max_batch" in case for case in cases):
        print_max_batch_errors(cases)


if __name__ == "__main__":
    main(sys.argv[1:] or ["held_out"])
