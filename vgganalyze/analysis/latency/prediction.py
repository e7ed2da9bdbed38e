"""The predicted time of a step in eager PyTorch."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

from vgganalyze.analysis.latency.uncertainty import TimeShares, estimate_uncertainty
from vgganalyze.analysis.latency.workloads import list_workloads
from vgganalyze.config.step import StepConfig
from vgganalyze.devices.kernel_rates import Workload, combine_times
from vgganalyze.devices.profiles import Basis, DeviceProfile
from vgganalyze.errors import InputError
from vgganalyze.formatting import compute_fraction
from vgganalyze.graph.step import Kernel, Step

Bound = Literal["compute", "memory", "launch"]

# A GPU profile's `host_seconds` are those of single operator calls. These factors scale them to a
# model, with autocast, `generate` or autograd. benchmarks/fit_h100_profile.py fits them.
HOST_FACTORS = {"inference": 0.94, "autocast": 1.23, "generation": 1.81, "training": 1.86}


class KernelLatency(NamedTuple):
    """Every count and time is the total of the kernel's `repeat_count` calls.

    `compute_seconds` is `flops` at the rate that this kind and shape of kernel achieves, and
    `memory_seconds` is `bytes_moved` at its achieved bandwidth. `overhead_seconds` is the rest of
    the device's time: starting the kernel, arithmetic without MACs, and work that overlaps with
    neither. `launch_seconds` is the time that the device waits for the host. `dtype` selects the
    profile's peak rate.
    """

    kernel: Kernel
    dtype: str
    flops: int
    bytes_moved: int
    compute_seconds: float
    memory_seconds: float
    overhead_seconds: float
    launch_seconds: float
    bound: Bound

    @property
    def kernel_seconds(self) -> float:
        return max(self.compute_seconds, self.memory_seconds) + self.overhead_seconds

    @property
    def seconds(self) -> float:
        return self.kernel_seconds + self.launch_seconds


class LatencyPrediction(NamedTuple):
    """`kernels` has an item for each of the step's, and their `seconds` sum to the total.

    `kernel_seconds` leaves out the host's overhead. `notes` state what the figures rest on.
    """

    profile: DeviceProfile
    kernels: list[KernelLatency]
    seconds: float
    low_seconds: float
    high_seconds: float
    kernel_seconds: float
    notes: list[str]

    @property
    def basis(self) -> Basis:
        return self.profile.basis


class _CallCost(NamedTuple):
    nbytes: float
    compute_seconds: float
    memory_seconds: float
    startup_seconds: float
    device_seconds: float
    host_seconds: float


def predict_latency(step: Step, config: StepConfig) -> LatencyPrediction:
    """Predict `step` on `config.profile`. A step serves every profile with its back end."""
    if not (profile := config.profile):
        name = config.device.name
        raise InputError(
            f"--device {name} does not say how fast the device is. Name a GPU, such as rtx4090, "
            f"or run `vgganalyze calibrate --device {name} --out mine.json` and pass that file."
        )
    workloads = list_workloads(step, config.device, config.optimizer.name, bool(config.amp))
    costs = list(map(cache(partial(_compute_call_cost, profile)), workloads))
    host_factor = 1 if profile.back_end.is_host else HOST_FACTORS[classify_step(config)]
    waits = _compute_waits(step, costs, profile, host_factor)
    kernels = list(map(_build_kernel_latency, step.kernels, workloads, costs, waits, strict=True))
    kernel_seconds = sum(kernel.kernel_seconds for kernel in kernels)
    seconds = kernel_seconds + sum(waits)
    *ranges, notes = estimate_uncertainty(profile, _compute_shares(kernels, profile))
    compute_waits = partial(_compute_waits, step, costs, profile)
    low_seconds, high_seconds = (
        ratio * (kernel_seconds + sum(compute_waits(host_factor * host_ratio / ratio)))
        for ratio, host_ratio in zip(*ranges, strict=True)
    )
    return LatencyPrediction(
        profile, kernels, seconds, low_seconds, high_seconds, kernel_seconds, notes
    )


def classify_step(config: StepConfig) -> str:
    """The key of `config` in `HOST_FACTORS`."""
    if config.train or config.new_tokens:
        return "training" if config.train else "generation"
    return "autocast" if config.amp else "inference"


def _compute_shares(kernels: Sequence[KernelLatency], profile: DeviceProfile) -> TimeShares:
    short = other_dtype = backward = decoding = waiting = total = 0.0
    fitted_dtypes = ("float32",) if profile.back_end.is_host else ("float16", "bfloat16")
    has_all_dtypes = profile.is_fully_timed or (profile.calibration and profile.gpu)
    for item in kernels:
        total += (seconds := item.kernel_seconds)
        waiting += item.launch_seconds
        short += seconds * (item.bound == "launch")
        backward += seconds * (item.kernel.phase == "backward")
        decoding += seconds * (item.kernel.phase == "decode")
        if item.flops and item.dtype not in fitted_dtypes and not has_all_dtypes:
            other_dtype += seconds
    shares = [compute_fraction(part, total) for part in (short, other_dtype, backward, decoding)]
    return TimeShares._make([*shares, compute_fraction(waiting, total + waiting)])


def _compute_call_cost(profile: DeviceProfile, workloads: Sequence[Workload]) -> _CallCost:
    nbytes = compute_total = memory_total = startup_total = device_total = host_total = 0.0
    for workload in workloads:
        rates, count = profile.get_rates(workload.kind), workload.launch_count
        compute, memory = profile.compute_ideal_times(workload)
        compute, memory = compute / rates.compute_utilization, memory / rates.memory_utilization
        nbytes += count * (workload.warm_bytes + workload.cold_bytes)
        compute_total += count * compute
        memory_total += count * memory
        startup_total += count * rates.startup_seconds
        device_total += count * combine_times(compute, memory, rates.startup_seconds)
        host_total += workload.call_count * rates.host_seconds
    return _CallCost(nbytes, compute_total, memory_total, startup_total, device_total, host_total)


def _compute_waits(
    step: Step, costs: Sequence[_CallCost], profile: DeviceProfile, host_scale: float
) -> list[float]:
    """The time that the device waits for the host before each kernel, over all its repeats.

    A GPU runs behind its host, so a long kernel hides the launches that follow it. The host waits
    for each generated token, so a prefill hides none of the decoding's.
    """
    waits, queued_seconds, previous_pass = [], 0.0, (False, 1.0)
    for kernel, cost in zip(step.kernels, costs, strict=True):
        current_pass = kernel.phase == "decode", kernel.repeat_count
        if profile.back_end.is_host or current_pass != previous_pass:
            queued_seconds, previous_pass = 0, current_pass
        queued_seconds -= host_scale * cost.host_seconds
        waits.append(kernel.repeat_count * max(-queued_seconds, 0))
        queued_seconds = max(queued_seconds, 0) + cost.device_seconds
    return waits


def _build_kernel_latency(
    kernel: Kernel, workloads: Sequence[Workload], cost: _CallCost, wait_seconds: float
) -> KernelLatency:
    count, dtype = kernel.repeat_count, workloads[0].dtype if workloads else "float32"
    terms: dict[Bound, float] = {
        "launch": count * cost.startup_seconds + wait_seconds,
        "memory": (memory := count * cost.memory_seconds),
        "compute": count * cost.compute_seconds,
    }
    compute, bound = terms["compute"] * (kernel.macs > 0), max(terms, key=terms.__getitem__)
    overhead = max(count * cost.device_seconds - max(compute, memory), 0)
    flops, nbytes = round(2 * kernel.macs * count), round(count * cost.nbytes)
    return KernelLatency(
        kernel, dtype, flops, nbytes, compute, memory, overhead, wait_seconds, bound
    )
