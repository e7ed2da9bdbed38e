"""The predicted time of a step, attributed to the model's layers and to what bounds it."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, get_args

from vgganalyze.analysis.batch_axis import find_batch_size
from vgganalyze.analysis.cached_analysis import Analysis
from vgganalyze.analysis.latency.prediction import Bound, KernelLatency, predict_latency
from vgganalyze.analysis.layers import Layer, has_unknown_shapes
from vgganalyze.analysis.memory.allocation_trace import build_allocation_trace
from vgganalyze.analysis.memory.capacity import resolve_capacity
from vgganalyze.config.step import StepConfig
from vgganalyze.graph.step import Phase, Step

RUNTIME = "eager PyTorch"


class LayerLatency(NamedTuple):
    """The sum over the `kernels` of one or more `layers`, or of a part of the step that has none.

    `bound` is that of the kernels that take most of `seconds`.
    """

    name: str
    seconds: float
    kernel_seconds: float
    macs: int
    bytes_moved: int
    bound: Bound
    layers: Sequence[Layer]
    kernels: Sequence[KernelLatency]

    def to_dict(self) -> dict[str, Any]:
        return dict(zip(self._fields[:-2], self, strict=False))

    def __repr__(self) -> str:
        return f"LayerLatency({', '.join(f'{k}={v!r}' for k, v in self.to_dict().items())})"


def sum_by_bound(kernels: Iterable[KernelLatency]) -> dict[Bound, float]:
    seconds: dict[Bound, float] = dict.fromkeys(get_args(Bound), 0.0)
    for item in kernels:
        seconds[item.bound] += item.seconds
    return seconds


def sum_kernels(
    name: str, kernels: Sequence[KernelLatency], layers: Sequence[Layer] = ()
) -> LayerLatency:
    by_bound = sum_by_bound(kernels)
    return LayerLatency(
        name,
        seconds=sum(item.seconds for item in kernels),
        kernel_seconds=sum(item.kernel_seconds for item in kernels),
        macs=sum(item.flops for item in kernels) // 2,
        bytes_moved=sum(item.bytes_moved for item in kernels),
        bound=max(reversed(by_bound), key=by_bound.__getitem__),  # "launch" if there is no work
        layers=layers,
        kernels=kernels,
    )


class StepLatency:
    """`seconds` is a lower bound if `is_lower_bound`. `layers` sum to it."""

    def __init__(self, analysis: Analysis, config: StepConfig, step: Step) -> None:
        self.analysis, self.config, self.step = analysis, config, step
        prediction = predict_latency(step, config)
        self.profile, self.basis = prediction.profile, prediction.basis
        self.kernels, self.notes = prediction.kernels, prediction.notes + step.notes
        self.seconds, self.kernel_seconds = prediction.seconds, prediction.kernel_seconds
        self.low_seconds, self.high_seconds = prediction.low_seconds, prediction.high_seconds
        self.is_lower_bound = bool(analysis.uncounted)

    @cached_property
    def total(self) -> LayerLatency:
        return sum_kernels("(total)", self.kernels, self.analysis.layers)

    @cached_property
    def decode_total(self) -> LayerLatency:
        return sum_kernels("(decode)", [x for x in self.kernels if x.kernel.phase == "decode"])

    @cached_property
    def layers(self) -> tuple[LayerLatency, ...]:
        """The layers that run, then "(loss)", "(optimizer)" and "(other)" if they take time."""
        kernels: defaultdict[Layer | str, list[KernelLatency]] = defaultdict(list)
        for item in self.kernels:
            node, phase = item.kernel.node, item.kernel.phase
            layer = self.analysis.layer_by_node.get(node) if node else None
            kernels[layer or (phase if phase in ("loss", "optimizer") else "other")].append(item)
        rows = [
            sum_kernels(layer.name, kernels[layer], [layer])
            for layer in self.analysis.layers
            if layer.main_node
        ]
        parts = (sum_kernels(f"({key})", kernels[key]) for key in ("loss", "optimizer", "other"))
        return (*rows, *(part for part in parts if part.seconds))

    @cached_property
    def repeated_layers(self) -> list[LayerLatency]:
        """Equal layers, whose names differ in numbers, summed under the first's; slowest first."""
        groups: defaultdict[Hashable, list[Layer]] = defaultdict(list)
        for row in self.layers:
            for layer in row.layers:
                name = re.sub(r"[\d#]+", "", layer.name)
                groups[name, layer.output_shape, layer.params, row.macs].append(layer)
        rows = (self.sum_layers(layers[0].name, layers) for layers in groups.values())
        return sorted(rows, key=lambda row: -row.seconds)

    def sum_layers(self, name: str, layers: Sequence[Layer]) -> LayerLatency:
        kernels = [item for layer in layers for item in self._kernels_by_layer.get(layer, ())]
        return sum_kernels(name, kernels, layers)

    @cached_property
    def phase_seconds(self) -> dict[Phase, float]:
        seconds: defaultdict[Phase, float] = defaultdict(float)
        for item in self.kernels:
            seconds[item.kernel.phase] += item.seconds
        return dict(seconds)

    @cached_property
    def batch_size(self) -> int:
        return find_batch_size(self.analysis.graph)

    @property
    def samples_per_second(self) -> float | None:
        return self.batch_size / self.seconds if self.seconds else None

    @property
    def prefill_seconds(self) -> float | None:
        """The time to the first new token, or None if the step is no generation."""
        return self.phase_seconds["forward"] if self.config.new_tokens else None

    @property
    def decode_pass_count(self) -> int:
        """The prefill gives the first new token, and a decode pass each of the others."""
        return (self.config.new_tokens or 1) - 1

    @property
    def tokens_per_second(self) -> float | None:
        """The rate of the whole batch after the prefill, or None if there is no decode pass."""
        seconds = self.decode_total.seconds
        return self.batch_size * self.decode_pass_count / seconds if seconds else None

    @cached_property
    def required_bytes(self) -> int | None:
        """What the step needs of the device's memory, or None if the capacity is unknown."""
        capacity = resolve_capacity(self.config, None, None)
        trace = build_allocation_trace(self.step, self.config)
        return capacity.compute_required_bytes(trace) if capacity else None

    @property
    def fits(self) -> bool | None:
        """None without a capacity, or if the tensors of known shape fit and there are others."""
        if self.required_bytes is None or self.profile.capacity_bytes is None:
            return None
        if self.required_bytes > self.profile.capacity_bytes:
            return False
        return None if has_unknown_shapes(self.analysis.layers) else True

    @property
    def lacks_bfloat16(self) -> bool:
        """Whether the step has bfloat16 products, and the GPU has no such arithmetic."""
        gpu, products = self.profile.gpu, (k for k in self.step.kernels if k.macs)
        dtypes = (tensor.dtype for kernel in products for tensor in kernel.inputs)
        return bool(gpu and not gpu.has_bfloat16 and "bfloat16" in dtypes)

    @cached_property
    def _kernels_by_layer(self) -> dict[Layer, Sequence[KernelLatency]]:
        return {layer: row.kernels for row in self.layers for layer in row.layers}
