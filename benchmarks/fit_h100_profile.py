"""Fit the `h100` rates and the host factors to whole models, and print their errors on unseen ones.

    python benchmarks/fit_h100_profile.py [--write]

The priors are the rates that `calibrate` measured on that card, and they supply the host's times.
Every error comes from cross-validation: a case is predicted by a fit that never saw its model.
`--write` replaces the shipped rates with the fit to all models.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from statistics import fmean, median, quantiles
from typing import NamedTuple
from unittest.mock import patch

from gpu_cases import PROFILE_PATH, describe_case, load_case, read_cases
from latency_errors import compute_roofline_seconds, format_errors, merge_workloads, write_rates
from measure import print_row, print_table_header

from vgganalyze.analysis.latency.prediction import HOST_FACTORS, classify_step, predict_latency
from vgganalyze.config.profile_files import resolve_device
from vgganalyze.config.step import StepConfig
from vgganalyze.devices.kernel_rates import PRIOR_RATES, get_plain_kind
from vgganalyze.graph.step import Step
from vgganalyze.runtime.calibration.fitting import TimedWorkloads, fit_rates, round_significant

FOLD_COUNT, PRIOR_WEIGHTS, OUTLIER_THRESHOLD = 6, (0.05,) * 3, 0.08
KERNEL_GAP_SECONDS = 1e-6  # between queued kernels, which the profiler leaves out
DECODE_KINDS = ("skinny_matmul", "decode_attention")  # calibrated on operands too small for them
PROFILE, CALIBRATED_PROFILE = (resolve_device(str(x))[1] for x in ("h100", PROFILE_PATH))


class Timing(NamedTuple):
    case: dict
    step: Step
    config: StepConfig
    device_seconds: float | None

    def list_workloads(self):
        return merge_workloads(self.step, self.config.device, self.config.optimizer.name)

    def predict_latency(self, profile):
        return predict_latency(self.step, self.config._replace(profile=profile))


def load_timing(case):
    """Without a profiler's time, a step that does not wait for the host gives the device's."""
    timing = Timing(case, *load_case(case), None)
    if "kernel_seconds" in case:
        seconds = case["kernel_seconds"] + KERNEL_GAP_SECONDS * case["kernel_count"]
        return timing._replace(device_seconds=seconds)
    prediction = timing.predict_latency(CALIBRATED_PROFILE)
    is_device_bound = prediction.kernel_seconds > 0.95 * prediction.seconds
    return timing._replace(device_seconds=case["wall_seconds"]) if is_device_bound else timing


def load_priors(kinds):
    """`calibrate`'s utilizations are shares of measured peaks, and not of the specification's."""
    compute_scale = CALIBRATED_PROFILE.get_peak_rate("float32") / PROFILE.get_peak_rate("float32")
    memory_scale = CALIBRATED_PROFILE.bytes_per_second / PROFILE.bytes_per_second
    priors = {}
    for kind in (*CALIBRATED_PROFILE.rates, *sorted(kinds)):
        rates = CALIBRATED_PROFILE.get_rates(kind)
        compute, memory = rates[0] * compute_scale, rates[1] * memory_scale
        if get_plain_kind(kind) in DECODE_KINDS:
            compute, memory = PRIOR_RATES[get_plain_kind(kind)][:2]
        elif compute > 1:  # a backward kind with too few samples to separate its two rates
            compute, memory = priors[get_plain_kind(kind)][:2]
        priors[kind] = rates._replace(compute_utilization=compute, memory_utilization=memory)
    return priors


def fit_profile(timings):
    timed = [
        TimedWorkloads(PROFILE, x.list_workloads(), x.device_seconds)
        for x in timings
        if x.device_seconds
    ]
    priors = load_priors({workload.kind for x in timed for workload in x.workloads})
    fit = fit_rates(timed, priors, dict.fromkeys(priors, PRIOR_WEIGHTS), OUTLIER_THRESHOLD)
    return replace(PROFILE, rates=fit.rates)


@patch.dict(HOST_FACTORS, dict.fromkeys(HOST_FACTORS, 1))
def fit_host_factors(timings, profile):
    """The median ratio of measured to predicted time, in steps that the host's time decides."""
    ratios = defaultdict(list)
    for timing in timings:
        prediction, seconds = timing.predict_latency(profile), timing.case["wall_seconds"]
        if prediction.kernel_seconds < 0.6 * min(prediction.seconds, seconds):
            ratios[classify_step(timing.config)].append(seconds / prediction.seconds)
    return {mode: round(median(values), 2) for mode, values in ratios.items()}


def cross_validate(timings):
    """Yield each timing, with the predictions of the fitted and of the calibrated profile."""
    models = list(dict.fromkeys(x.case["model"] for x in timings))
    for fold in range(FOLD_COUNT):
        held_out = models[fold::FOLD_COUNT]
        seen = [x for x in timings if x.case["model"] not in held_out]
        profiles = fit_profile(seen), CALIBRATED_PROFILE
        with patch.dict(HOST_FACTORS, fit_host_factors(seen, profiles[0])):
            for timing in (x for x in timings if x.case["model"] in held_out):
                yield timing, *map(timing.predict_latency, profiles)


def print_results(results):
    groups = defaultdict(list)
    for result in results:
        groups[describe_case(result[0].case)].append(result)
    headings = "`h100`", "In range", "From `calibrate`", "In range", "Plain roofline"
    print_table_header("Step", "Cases", *headings)
    for title, group in [*sorted(groups.items()), ("All", results)]:
        timings, *columns = zip(*group, strict=True)
        measured, cells = [x.case["wall_seconds"] for x in timings], []
        for predictions in columns:
            pairs = zip(predictions, measured, strict=True)
            coverage = fmean(x.low_seconds <= seconds <= x.high_seconds for x, seconds in pairs)
            cells += format_errors([x.seconds for x in predictions], measured), f"{coverage:.0%}"
        rooflines = [compute_roofline_seconds(x.step, x.config) for x in timings]
        print_row(title, len(group), *cells, format_errors(rooflines, measured))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    timings = list(map(load_timing, read_cases("vision", "language")))
    print_results(results := list(cross_validate(timings)))
    pairs = [
        (x.kernel_seconds, t.device_seconds) for t, x, _ in results if "kernel_seconds" in t.case
    ]
    print(f"\n`kernel_seconds`, in {len(pairs)} cases: {format_errors(*zip(*pairs, strict=True))}")
    profile = fit_profile(timings)
    print(f"HOST_FACTORS = {fit_host_factors(timings, profile)}")
    if arguments.write:
        deciles = quantiles([measured / predicted for predicted, measured in pairs], n=10)
        write_rates({"h100": profile.rates}, {"h100": list(map(round_significant, deciles[::8]))})


if __name__ == "__main__":
    main()
