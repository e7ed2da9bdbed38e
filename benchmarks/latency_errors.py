"""What the latency benchmarks share: timings, fitted rates, a roofline and error statistics."""

import csv
import json
from collections import Counter
from functools import cache
from math import prod
from pathlib import Path
from statistics import median, quantiles

from vgganalyze.analysis.latency.workloads import list_workloads
from vgganalyze.devices.profiles import FITTED_RATES_PATH
from vgganalyze.graph.dtypes import DTYPE_BITS

_VIEWS = ("reshape", "permute", "slice", "expand", "dropout", "overwrite", "detach")


def read_rows(name):
    lines = (Path(__file__).parent / "data" / name).read_text().splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))


def compute_roofline_seconds(step, config):
    """The sum over kernels of the larger of FLOPs at the peak rate and bytes at the bandwidth."""
    seconds, profile = 0, config.profile
    for kernel in step.kernels:
        if (tensors := kernel.inputs + kernel.outputs) and (
            kernel.allocated or kernel.name not in _VIEWS
        ):
            nbytes = sum(prod(x.shape) * DTYPE_BITS[x.dtype] for x in tensors) / 8
            is_tf32 = kernel.kind == "conv" and tensors[0].dtype == "float32"
            peak = profile.get_peak_rate("tf32" if is_tf32 else tensors[0].dtype)
            times = 2 * kernel.macs / peak, nbytes / profile.bytes_per_second
            seconds += kernel.repeat_count * max(times)
    return seconds


def format_errors(estimates, measurements):
    """Return the median and the 90th percentile of the absolute relative errors."""
    errors = [abs(x / y - 1) for x, y in zip(estimates, measurements, strict=True)]
    return f"{median(errors):.1%} / {quantiles(errors, n=10, method='inclusive')[-1]:.0%}"


@cache
def merge_workloads(step, *options):
    """The distinct workloads of `step`. `options` are those of `list_workloads`."""
    counts = Counter()
    for kernel, workloads in zip(step.kernels, list_workloads(step, *options), strict=True):
        for x in workloads:
            counts[x._replace(launch_count=1)] += x.launch_count * kernel.repeat_count
    return [workload._replace(launch_count=count) for workload, count in counts.items()]


def write_rates(rates, ranges):
    """Replace the fits named in `rates`, with one line for each kind so that a diff is readable."""
    fits = json.loads(FITTED_RATES_PATH.read_bytes())
    fits |= {name: {"error_range": ranges.get(name), "rates": rates[name]} for name in rates}
    text = json.dumps(fits).replace('], "', '],\n  "').replace('}}, "', '}},\n"')
    FITTED_RATES_PATH.write_text(text + "\n")
