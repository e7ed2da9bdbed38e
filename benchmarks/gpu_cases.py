"""Reads the measurements in tests/data/gpu, and predicts their cases with vgganalyze."""

import json
from dataclasses import replace
from pathlib import Path

from gpu.rule_models import build_rule_model

import vgganalyze
from vgganalyze.analysis.memory.allocation_trace import build_allocation_trace
from vgganalyze.analysis.memory.device_memory import estimate_device_memory
from vgganalyze.api.loading import ModelLoader
from vgganalyze.api.steps import load_step
from vgganalyze.config.profile_files import resolve_device
from vgganalyze.config.step import parse_step_options

DATA_DIRECTORY = Path(__file__).resolve().parents[1] / "tests" / "data" / "gpu"
PROFILE_PATH = DATA_DIRECTORY / "h100" / "profile.json"


def read_cases(*suites, card="h100"):
    paths = (DATA_DIRECTORY / card / f"{suite}.jsonl" for suite in suites)
    cases = (json.loads(line) for path in paths for line in path.read_text().splitlines())
    return [case for case in cases if not has_outdated_kernels(case)]


def has_outdated_kernels(case):
    """Whether the measured releases ran other kernels than those that vgganalyze follows.

    PyTorch 2.11 does not fuse attention of rank 3 or with grouped queries in float32, and does not
    autocast `rms_norm`. transformers 5.17 fuses Gemma 2's attention by ignoring its soft cap.
    """
    name = case["model"].partition(":")[2]
    if name in ("llama-small", "attention_grouped"):
        return "amp" not in case and "dtype" not in case
    return name in ("attention_rank_3", "gemma-2-2b") or (name == "rms_norm" and "amp" in case)


def describe_case(case):
    family = "Language" if "sequence_length" in case else "Image"
    if "optimizer" in case or "new_tokens" in case:
        return f"{family}, {'training' if 'optimizer' in case else 'generation'}"
    is_single = family == "Image" and case.get("batch") == 1
    return f"{family}, inference{' at batch 1' * is_single}"


def make_arguments(case):
    """Return the model of `case`, and its options for `memory` or `latency`."""
    source, name = case["model"].split(":")
    options = {key: case.get(key) for key in ("batch", "optimizer", "amp", "new_tokens")}
    options["train"] = "optimizer" in case
    if source == "config":
        return str(DATA_DIRECTORY / "configs" / name), options | {
            "tokens": case["sequence_length"],
            "dtype": case.get("dtype", "float32"),
            "lora": case.get("lora_rank"),
            "checkpointing": "checkpointing" in case,
        }
    if source in ("rule", "operator"):
        module, shape = build_rule_model(source, name)
        return module, options | {"inputs": shape}
    return case["model"], options | {"size": 224}


def load_case(case, device="h100"):
    """Return the step of `case` and its configuration."""
    model, keywords = make_arguments(case)
    options, config = parse_step_options(keywords, device)
    return load_step(ModelLoader(model, options), options, config)[1], config


def predict_allocated_bytes(case, step, config):
    """`allocated_bytes`, with the measured cuBLAS workspaces in place of the predicted ones.

    PyTorch 2.11 retains one for each thread, and 2.16 frees it after each product.
    """
    kernels = [replace(x, kind="") if x.kind == "linear" else x for x in step.kernels]
    trace = build_allocation_trace(replace(step, kernels=kernels), config)
    return estimate_device_memory(trace, 0).allocated_bytes + case["persistent_workspace_bytes"]


def predict_max_batch(case):
    """The measured limit is on the allocator, so it leaves out the CUDA context."""
    model, options = make_arguments(case)
    capacity_bytes = case["capacity_bytes"] + resolve_device("h100")[1].gpu.context_bytes
    return vgganalyze.memory(model, device="h100", fit=capacity_bytes, **options).max_batch
