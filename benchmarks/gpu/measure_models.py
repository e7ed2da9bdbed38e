"""Measure the memory and time of whole models on a CUDA device.

Reads one JSON case a line from standard input, and appends each to RESULTS with its measurements.
A case with `capacity_bytes` is a search for the largest batch under that allocator limit. The
script imports nothing from vgganalyze.
"""

import argparse
import gc
import json
import multiprocessing
import statistics
import sys
import time
import weakref
from functools import partial
from pathlib import Path

import torch
from rule_models import build_rule_model
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CONFIG_DIRECTORY = Path(__file__).resolve().parents[2] / "tests" / "data" / "gpu" / "configs"
MAX_TRACE_LENGTH = 5000
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


class StorageTracker(TorchDispatchMode):
    """Records the maximum sum of live CUDA storage bytes between operators.

    `operators` has each operator's name, tensor arguments, live bytes after it, and workspace.
    """

    def __init__(self, tensors):
        super().__init__()
        self.sizes, self.live_bytes, self.peak_bytes = {}, 0, 0
        self.operators = []
        self.track_tensors(tensors)

    def track_tensors(self, tree):
        for tensor in tree_leaves(tree):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == "cuda":
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    self.live_bytes += storage.nbytes()
                    weakref.finalize(storage, self.release_storage, id(storage))
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def release_storage(self, key):
        self.live_bytes -= self.sizes.pop(key)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_traced = len(self.operators) < MAX_TRACE_LENGTH and not function.is_view
        if is_traced:
            torch.cuda.reset_peak_memory_stats()
        result = function(*args, **(kwargs or {}))
        self.track_tensors(result)
        if is_traced:
            requested = get_allocator_statistics("requested_bytes")
            workspace_bytes = requested["peak"] - requested["current"]
            arguments = [describe_argument(argument) for argument in args]
            self.operators.append([str(function), arguments, self.live_bytes, workspace_bytes])
        return result


def describe_argument(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}{'' if value.is_contiguous() else value.stride()}"
    if isinstance(value, torch.UntypedStorage):
        return "storage"
    is_tensor_list = isinstance(value, list) and any(map(torch.is_tensor, value))
    return f"{len(value)} tensors" if is_tensor_list else str(value)


def get_allocator_statistics(name):
    return torch.cuda.memory_stats_as_nested_dict()[name]["all"]


def build_model(case):
    """Return the model of `case` on the GPU, and the shape of its input at the case's batch."""
    source, name = case["model"].split(":")
    if source in ("rule", "operator"):
        model, shape = build_rule_model(source, name)
        return model.to("cuda"), shape
    if source == "torchvision":
        import torchvision

        with torch.device("cuda"):
            return torchvision.models.get_model(name), (case.get("batch"), 3, 224, 224)
    if source == "timm":
        import timm

        return timm.create_model(name).to("cuda"), (case.get("batch"), 3, 224, 224)
    import transformers

    config = transformers.AutoConfig.from_pretrained(CONFIG_DIRECTORY / name)
    dtype = getattr(torch, case.get("dtype", "float32"))
    with torch.device("cuda"):
        model = getattr(transformers, config.architectures[0])._from_config(config, dtype=dtype)
    if case.get("checkpointing"):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if rank := case.get("lora_rank"):
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    return model, (case.get("batch"), case["sequence_length"])


class Step:
    """One inference call, generation or training step. It ends with the gradients set to none."""

    def __init__(self, model, case, shape):
        self.model, self.case = model.train("optimizer" in case), case
        self.labels = self.optimizer = None
        if "sequence_length" in case:
            self.input = torch.randint(10, 1000, shape, device="cuda")
        else:
            self.input = torch.rand(shape, device="cuda")
        if model.training:
            parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
            self.optimizer = OPTIMIZERS[case["optimizer"]](parameters, lr=1e-6)
            self.labels = torch.zeros(shape[0], dtype=torch.long, device="cuda")

    def list_resident_tensors(self):
        state = list(self.optimizer.state.values()) if self.optimizer else []
        return [*self.model.parameters(), *self.model.buffers(), self.input, self.labels, state]

    def compute_loss(self):
        if "sequence_length" in self.case:
            return self.model(input_ids=self.input, labels=self.input, use_cache=False).loss
        return functional.cross_entropy(self.model(self.input), self.labels)

    def run_forward(self):
        if count := self.case.get("new_tokens"):
            lengths = {"max_new_tokens": count, "min_new_tokens": count}
            return self.model.generate(self.input, do_sample=False, pad_token_id=0, **lengths)
        return self.model(self.input)

    def __call__(self):
        dtype = getattr(torch, self.case.get("amp", "bfloat16"))
        autocast = torch.autocast("cuda", dtype, enabled="amp" in self.case)
        if not self.optimizer:
            with torch.no_grad(), autocast:
                return self.run_forward()
        with autocast:
            loss = self.compute_loss()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        return None


def release_memory():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def measure_wall_seconds(step):
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_step(case, is_timed=False):
    model, shape = build_model(case)
    release_memory()
    step = Step(model, case, shape)
    step()
    warm_seconds = measure_wall_seconds(step)
    torch.cuda.reset_peak_memory_stats()
    repeat_count = max(3, min(15, int(0.15 / warm_seconds))) if is_timed else 1
    wall_seconds = [measure_wall_seconds(step) for _ in range(repeat_count)]
    result = {
        f"{name}_bytes": get_allocator_statistics(f"{name}_bytes")["peak"]
        for name in ("requested", "allocated", "reserved")
    }
    if is_timed:
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        result["context_bytes"] = total_bytes - free_bytes - torch.cuda.memory_reserved()
        result["wall_seconds"] = round(statistics.median(wall_seconds), 6)
    tracker = StorageTracker(step.list_resident_tensors())
    requested_bytes = get_allocator_statistics("requested_bytes")["current"]
    result["persistent_workspace_bytes"] = requested_bytes - tracker.live_bytes
    with tracker:
        output = step()
    if case["model"].startswith("operator:"):
        result["output_dtype"] = str(output.dtype).removeprefix("torch.")
    return {"live_bytes": tracker.peak_bytes} | result | {"trace": tracker.operators}


def measure_kernels(case):
    model, shape = build_model(case)
    step = Step(model, case, shape)
    measure_wall_seconds(step)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        measure_wall_seconds(step)
    kernels = [
        (event.name()[:120], event.duration_ns())
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    ]
    seconds = round(sum(nanoseconds for _, nanoseconds in kernels) / 1e9, 6)
    trace = kernels[:MAX_TRACE_LENGTH]
    return {"kernel_seconds": seconds, "kernel_count": len(kernels), "trace": trace}


def find_max_batch(case):
    """Bisect, to 2%, for the largest batch that completes three steps under `capacity_bytes`."""
    model, shape = build_model(case)
    total_bytes = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(case["capacity_bytes"] / total_bytes)

    def try_batch(batch):
        model.zero_grad(set_to_none=True)
        release_memory()
        try:
            step = Step(model, case, (batch, *shape[1:]))
            for _ in range(3):
                step()
            torch.cuda.synchronize()
        except RuntimeError as error:
            # cuDNN has no engine if the workspace of each one exceeds the limit.
            if isinstance(error, torch.OutOfMemoryError) or "find an engine" in str(error):
                return False
            raise
        return True

    low, high = 0, case.pop("batch_hint")
    while try_batch(high):
        low, high = high, high * 4 // 3 + 1
    while high - low > max(1, low // 50):
        middle = (low + high) // 2
        low, high = (middle, high) if try_batch(middle) else (low, middle)
    return {"max_batch": low, "first_failing_batch": high}


def run_case(measure, case):
    """Return `case` with the result of `measure`, or with its error."""
    try:
        result = measure(case)
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {error}"[:200]}
        print(case, result, file=sys.stderr)
    release_memory()
    if leaked_bytes := torch.cuda.memory_allocated():
        result["leaked_bytes"] = leaked_bytes
    gc.freeze()  # Later collections skip the objects of the imported modules.
    return case | result


def measure_memory(case):
    return find_max_batch(case) if "capacity_bytes" in case else measure_step(case)


# The profiler can slow down later kernel launches, so "kernels" has a process of its own.
MODES = {
    "memory": measure_memory,
    "time": partial(measure_step, is_timed=True),
    "kernels": measure_kernels,
}


def append_record(record, path):
    with path.open("a") as results_file:
        print(json.dumps(record, separators=(",", ":")), file=results_file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("results", type=Path, metavar="RESULTS")
    parser.add_argument("--processes", type=int, default=1, help="for the memory mode only")
    parser.add_argument("--traces", type=Path, help="a file for each case's operators or kernels")
    arguments = parser.parse_args()
    cases = [json.loads(line) for line in sys.stdin]
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        for record in pool.imap_unordered(partial(run_case, MODES[arguments.mode]), cases):
            if arguments.traces:
                append_record(record, arguments.traces)
            record.pop("trace", None)
            append_record(record, arguments.results)


if __name__ == "__main__":
    main()
