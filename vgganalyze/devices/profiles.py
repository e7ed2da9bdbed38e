"""Device profiles: the rates at which a device runs eager PyTorch's kernels."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from vgganalyze.devices import CUDA, Device
from vgganalyze.devices.catalog import GpuSpec, load_gpus
from vgganalyze.devices.kernel_rates import (
    AUTOCAST_SUFFIX,
    CacheModel,
    KernelRates,
    Workload,
    get_plain_kind,
)
from vgganalyze.formatting import format_plural

Basis = Literal["calibrated", "specification"]
FITTED_RATES_PATH = Path(__file__).with_name("fitted_rates.json")
_L2_SPEEDUP = 2.5
_SPECIFICATION_RANGE = (0.75, 1.45)


@dataclass(frozen=True)
class Calibration:
    """What `calibrate` ran on. `versions` maps a library's name to its version."""

    hardware: str
    architecture: str  # empty for a CPU
    thread_count: int
    versions: Mapping[str, str]

    def format_setup(self) -> str:
        threads = "" if self.architecture else f" with {format_plural(self.thread_count, 'thread')}"
        return f"PyTorch {self.versions.get('torch', 'of an unknown version')}{threads}"


@dataclass(frozen=True)
class DeviceProfile:
    """`peak_flops_per_second` is keyed by dtype, and by "tf32". A MAC is two FLOPs.

    `error_range` holds the 10th and 90th percentiles of measured over predicted time. `gpu` is None
    for a CPU, and `calibration` is None for a profile that `calibrate` did not measure.
    The rates of a profile that `is_fully_timed` also cover float32, batch 1 and the backward pass.
    """

    name: str
    title: str
    back_end: Device
    basis: Basis
    peak_flops_per_second: Mapping[str, float]
    bytes_per_second: float
    capacity_bytes: int | None
    cache: CacheModel
    rates: Mapping[str, KernelRates]
    error_range: tuple[float, float]
    gpu: GpuSpec | None = None
    calibration: Calibration | None = None
    is_fully_timed: bool = False

    def get_peak_rate(self, dtype: str) -> float:
        """The FLOP/s of products in `dtype`. A dtype without a rate runs as float32."""
        return self.peak_flops_per_second.get(dtype, self.peak_flops_per_second["float32"])

    def get_rates(self, kind: str) -> KernelRates:
        return self.rates.get(kind) or self.rates[get_plain_kind(kind)]

    def compute_ideal_times(self, workload: Workload) -> tuple[float, float]:
        """The seconds of one launch's arithmetic and of its traffic, at the peak rates."""
        return (
            workload.work / self.get_peak_rate(workload.dtype),
            self.cache.count_memory_bytes(workload) / self.bytes_per_second,
        )


@cache
def load_profiles() -> Mapping[str, DeviceProfile]:
    """The profile of each named GPU, by its name."""
    import tomllib

    tables = tomllib.loads(Path(__file__).with_name("profiles.toml").read_text(encoding="utf-8"))
    fits = json.loads(FITTED_RATES_PATH.read_bytes())
    return {gpu.name: _build_profile(gpu, tables[gpu.name], fits) for gpu in load_gpus()}


def _build_profile(gpu: GpuSpec, table: dict[str, Any], fits: dict[str, Any]) -> DeviceProfile:
    peaks = {dtype: tflops * 1e12 for dtype, tflops in gpu.tflops.items() if tflops}
    if gpu.has_bfloat16:
        peaks["bfloat16"] = peaks["float16"]
    fit, is_calibrated = fits[table["rates"]], table["rates"] == gpu.name
    rates = {}
    for kind, (compute, memory, startup, host) in fit["rates"].items():
        plain = get_plain_kind(kind)
        unit = "tensor" if plain.endswith(("matmul", "conv", "attention")) else "integer"
        unit = "float32" if plain in ("float32_matmul", "unfused_attention") else unit
        if is_calibrated or not kind.endswith(AUTOCAST_SUFFIX):
            compute, host = (
                compute * table.get(f"{unit}_scale", 1),
                host * table.get("host_scale", 1),
            )
            rates[kind] = KernelRates(compute, memory, startup, host)
    return DeviceProfile(
        gpu.name,
        gpu.title,
        CUDA,
        "calibrated" if is_calibrated else "specification",
        peaks,
        gpu.bytes_per_second,
        gpu.capacity_bytes,
        CacheModel(table["cache_mib"] * 2**20, _L2_SPEEDUP),
        rates,
        tuple(fit["error_range"]) if is_calibrated else _SPECIFICATION_RANGE,
        gpu,
        is_fully_timed=table.get("is_fully_timed", False),
    )
