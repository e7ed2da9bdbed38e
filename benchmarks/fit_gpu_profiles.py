"""Fit the RTX profiles to timm's inference timings, and print their errors on unseen families.

    python benchmarks/fit_gpu_profiles.py [--write] [--cache DIRECTORY]

Every error comes from cross-validation: a row is predicted by a fit that saw none of its family, on
any card. `--write` replaces the shipped rates with the fit to
all families. The traced steps are kept in the cache, which must be deleted after a change to the
tracer or to the step. The exit status is 1 if a card's median inference error exceeds 8%.
"""

import argparse
import gc
import pickle
import sys
from collections import Counter
from dataclasses import replace
from functools import cache
from math import exp, log
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import NamedTuple

from latency_errors import (
    compute_roofline_seconds,
    format_errors,
    merge_workloads,
    read_rows,
    write_rates,
)
from measure import print_row, print_table_header

from vgganalyze.analysis.latency.prediction import predict_latency
from vgganalyze.api.loading import ModelLoader
from vgganalyze.api.steps import load_step
from vgganalyze.config.step import StepConfig, parse_step_options
from vgganalyze.devices.kernel_rates import (
    AUTOCAST_SUFFIX,
    BACKWARD_SUFFIX,
    PRIOR_RATES,
    get_plain_kind,
)
from vgganalyze.devices.profiles import load_profiles
from vgganalyze.graph.step import Step
from vgganalyze.runtime.calibration.fitting import TimedWorkloads, fit_rates, round_significant

CARDS = ("rtx3090", "rtx4090", "rtx5090")
TRAINING_CARD = "rtx3090"  # the only one with training rows
FOLD_COUNT = 6
# Large batches say nothing about startup times, so those stay at their priors.
FIXED = 1e6
SHARED_PRIOR_WEIGHTS = (0.02, 0.25, FIXED)
CARD_PRIOR_WEIGHTS = (0.02, 0.06, FIXED)
BACKWARD_PRIOR_WEIGHTS = (0.1, 0.1, FIXED)
# Nor do they say anything about the kernels of decoding.
PINNED = dict.fromkeys(("matvec", "skinny_matmul", "decode_attention"), (FIXED,) * 3)
OUTLIER_THRESHOLD = 0.04
# In these timings, autocast's casts and float32 norms take less time than their traffic needs, as
# if timm's low-precision norms had been on. Rates of their own keep that out of the other kinds.
PRIORS = PRIOR_RATES | {
    kind + AUTOCAST_SUFFIX: PRIOR_RATES[kind]._replace(memory_utilization=2)
    for kind in ("cast", "layer_norm", "group_norm")
}


class Case(NamedTuple):
    card: str
    family: str
    seconds: float
    step: Step
    config: StepConfig


def load_case(row, cache_directory):
    is_training, size, batch = row["mode"] == "train", int(row["size"]), int(row["batch"])
    keywords = {"train": is_training, "amp": "fp16", "size": size, "batch": batch}
    options, config = parse_step_options(keywords, row["device"])
    path = cache_directory / f"{row['model']}-{size}-{batch}-{row['mode']}.pickle"
    if not path.exists():
        step = load_step(ModelLoader(f"timm:{row['model']}", options), options, config)[1]
        path.write_bytes(pickle.dumps(step))
    return Case(row["device"], row["family"], float(row["step_ms"]) / 1000, read_step(path), config)


@cache
def read_step(path):
    step = pickle.loads(path.read_bytes())
    for kernel in step.kernels:
        # The timed releases did not fuse attention of rank 3, and 2.16 does not fuse rank 5.
        if kernel.kind == "attention" and len(kernel.inputs[0].shape) == 3:
            kernel.inputs = tuple(x._replace(shape=(1, 1, *x.shape)) for x in kernel.inputs)
    gc.freeze()  # so that collections skip the steps that are already loaded
    return step


def fit_cases(cases, priors, prior_weights):
    """A family weighs the square root of its row count, because its models are much alike."""
    sizes = Counter((case.card, case.family) for case in cases)
    weights = [sizes[case.card, case.family] ** -0.5 for case in cases]
    mean_weight = fmean(weights)
    timings = [
        TimedWorkloads(
            case.config.profile,
            merge_workloads(case.step, case.config.device, "sgd", True),
            case.seconds,
            weight / mean_weight,
        )
        for case, weight in zip(cases, weights, strict=True)
    ]
    return fit_rates(timings, priors, prior_weights, OUTLIER_THRESHOLD).rates


def fit_cards(cases):
    """Each card's rates start from one fit to all three, which is also returned, as "rtx"."""
    inference = [case for case in cases if not case.config.train]
    shared = fit_cases(inference, PRIORS, dict.fromkeys(PRIORS, SHARED_PRIOR_WEIGHTS) | PINNED)
    fits, weights = {"rtx": shared}, dict.fromkeys(PRIORS, CARD_PRIOR_WEIGHTS) | PINNED
    for card in CARDS:
        fits[card] = fit_cases([case for case in inference if case.card == card], shared, weights)
    # PyTorch 1.12, which timed the training rows, did not fuse attention.
    training = [case for case in cases if case.config.train and not has_attention(case)]
    factors = fit_backward_factors(training, fits[TRAINING_CARD])
    for rates in fits.values():
        for kind, (compute, memory) in factors.items():
            forward = rates[get_plain_kind(kind)]
            rates[kind] = forward._replace(
                compute_utilization=round_significant(compute * forward.compute_utilization),
                memory_utilization=round_significant(memory * forward.memory_utilization),
            )
    return fits


def has_attention(case):
    return any(kernel.kind == "attention" for kernel in case.step.kernels)


def fit_backward_factors(cases, forward_rates):
    """Each backward kind's two utilizations, as multiples of the forward kind's."""
    kinds = {
        x.kind
        for case in cases
        for x in merge_workloads(case.step, case.config.device, "sgd", True)
    }
    priors = {
        kind: forward_rates[get_plain_kind(kind)]
        for kind in sorted(kinds)
        if kind.endswith(BACKWARD_SUFFIX)
    }
    weights = dict.fromkeys(forward_rates, (FIXED,) * 3) | dict.fromkeys(
        priors, BACKWARD_PRIOR_WEIGHTS
    )
    rates = fit_cases(cases, forward_rates | priors, weights)
    return {kind: [rates[kind][i] / prior[i] for i in (0, 1)] for kind, prior in priors.items()}


def predict_case(case, rates):
    profile = replace(load_profiles()[case.card], rates=rates[case.card])
    return predict_latency(case.step, case.config._replace(profile=profile))


def count_macs(case):
    return sum(kernel.macs for kernel in case.step.kernels)


def cross_validate(cases):
    """Map each case to its prediction, and to the estimate of the MACs-only fit."""
    families = [family for family, _ in Counter(x.family for x in cases).most_common()]
    results = {}
    for fold in range(FOLD_COUNT):
        held_out = set(families[fold::FOLD_COUNT])
        seen = [case for case in cases if case.family not in held_out]
        rates, log_rates = fit_cards(seen), {}
        for case in seen:
            key = case.card, case.config.train
            log_rates.setdefault(key, []).append(log(case.seconds / count_macs(case)))
        for case in (case for case in cases if case.family in held_out):
            mac_seconds = count_macs(case) * exp(median(log_rates[case.card, case.config.train]))
            results[case.card, case.step] = (
                predict_case(case, rates)._replace(kernels=[]),
                mac_seconds,
            )
    return [results[case.card, case.step] for case in cases]


def compute_error_range(cases, ratios):
    """The 10th and 90th percentiles of `ratios`, with each family resampled to the same size."""
    by_family = {}
    for case, ratio in zip(cases, ratios, strict=True):
        by_family.setdefault(case.family, []).append(ratio)
    pooled = [x for group in by_family.values() for x in group * round(100 / len(group) ** 0.5)]
    return [round_significant(x) for x in quantiles(pooled, n=10)[::8]]


def print_results(cases, results):
    """Print a row for each card and mode, and return each card's range and median error."""
    print_table_header(
        "Device and mode", "Models", "vgganalyze", "In range", "Plain roofline", "MACs alone"
    )
    ranges, medians = {}, {}
    for card, is_training in dict.fromkeys((x.card, x.config.train) for x in cases):
        group, predictions, mac_estimates = zip(
            *(
                (case, *result)
                for case, result in zip(cases, results, strict=True)
                if (case.card, case.config.train) == (card, is_training)
            ),
            strict=True,
        )
        pairs, measured = list(zip(group, predictions, strict=True)), [x.seconds for x in group]
        coverage = fmean(x.low_seconds <= case.seconds <= x.high_seconds for case, x in pairs)
        print_row(
            f"`{card}`, {'training' if is_training else 'inference'}",
            f"{len(group):,}",
            format_errors([x.seconds for x in predictions], measured),
            f"{coverage:.0%}",
            format_errors([compute_roofline_seconds(x.step, x.config) for x in group], measured),
            format_errors(mac_estimates, measured),
        )
        if not is_training:
            ranges[card] = compute_error_range(group, [c.seconds / x.seconds for c, x in pairs])
            medians[card] = median(abs(x.seconds / case.seconds - 1) for case, x in pairs)
    return ranges, medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--cache", type=Path, default=Path("build/timm-steps"))
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    sys.setrecursionlimit(100_000)  # for pickle
    cases = [load_case(row, arguments.cache) for row in read_rows("timm_timings.csv")]
    ranges, medians = print_results(cases, cross_validate(cases))
    if arguments.write:
        write_rates(fit_cards(cases), ranges)
    gc.unfreeze()
    return int(max(medians.values()) > 0.08)


if __name__ == "__main__":
    sys.exit(main())
