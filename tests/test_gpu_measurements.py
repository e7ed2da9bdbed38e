"""Holds the CUDA predictions to measurements on an H100. No test needs a GPU."""

import importlib
from pathlib import Path

import pytest

import vgganalyze
from vgganalyze.analysis.latency.prediction import predict_latency
from vgganalyze.analysis.memory.timeline import compute_timeline

TIME_ERROR = 0.3  # the 90th percentile in docs/benchmarks.md

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    gpu_cases = importlib.import_module("gpu_cases")


def parametrize_cases(suites, names):
    cases = [x for x in gpu_cases.read_cases(*suites) if x["model"].split(":")[1] in names]
    assert {case["model"].split(":")[1] for case in cases} == set(names)
    keys = ("model", "batch", "optimizer", "amp", "new_tokens")
    ids = ["-".join(str(case[key]) for key in keys if key in case) for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)


@parametrize_cases(["rules"], ["dropout", "layer_norm", "group_norm", "softmax", "softplus"])
def test_live_bytes_of_one_rule_match(case):
    step, _ = gpu_cases.load_case(case)
    assert compute_timeline(step).peak.nbytes == pytest.approx(case["live_bytes"], rel=0.002)


def test_rms_norm_is_fused_in_a_recorded_step():
    (case,) = (x for x in gpu_cases.read_cases("rules") if "rms" in x["model"] and "optimizer" in x)
    step, _ = gpu_cases.load_case(case)
    # PyTorch 2.11 materializes the gradient of the mean, which 2.16 expands.
    expected = case["live_bytes"] - 4 * 8 * 512 * 256
    assert compute_timeline(step).peak.nbytes == pytest.approx(expected, rel=0.002)


@parametrize_cases(["vision"], ["vgg16", "resnet50"])
def test_memory_and_time_of_an_image_model_match(case):
    """The times fail if the workloads change without `benchmarks/fit_h100_profile.py --write`."""
    step, config = gpu_cases.load_case(case)
    assert compute_timeline(step).peak.nbytes == pytest.approx(case["live_bytes"], rel=0.005)
    allocated_bytes = gpu_cases.predict_allocated_bytes(case, step, config)
    assert allocated_bytes == pytest.approx(case["allocated_bytes"], rel=0.07)
    assert predict_latency(step, config).seconds == pytest.approx(case["wall_seconds"], TIME_ERROR)


def test_memory_and_time_of_a_generation_match():
    (case,) = (
        x
        for x in gpu_cases.read_cases("language")
        if (x["model"], x["batch"], x.get("new_tokens")) == ("config:llama-small", 16, 16)
    )
    step, config = gpu_cases.load_case(case)
    allocated_bytes = gpu_cases.predict_allocated_bytes(case, step, config)
    assert allocated_bytes == pytest.approx(case["allocated_bytes"], rel=0.005)
    assert predict_latency(step, config).seconds == pytest.approx(case["wall_seconds"], TIME_ERROR)


@parametrize_cases(["fit8"], ["resnet50"])
def test_max_batch_fits_and_is_near_the_measured_one(case):
    assert 0.92 * case["max_batch"] < gpu_cases.predict_max_batch(case) <= case["max_batch"]


def test_context_of_the_h100_covers_the_measured_ones():
    context_bytes = vgganalyze.memory("A", device="h100").device_memory.context
    measured_bytes = max(case["context_bytes"] for case in gpu_cases.read_cases("context"))
    assert context_bytes == pytest.approx(measured_bytes, rel=0.01)
