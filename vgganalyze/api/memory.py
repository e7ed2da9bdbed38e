"""`memory`: the memory of a forward pass or training step, and the maximum batch size."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from vgganalyze.analysis.memory.capacity import resolve_capacity
from vgganalyze.analysis.memory.timeline import compute_timeline
from vgganalyze.analysis.memory.usage import MemoryUsage
from vgganalyze.api.figure_result import FigureResult
from vgganalyze.api.fit import evaluate_fit
from vgganalyze.api.loading import ModelLoader
from vgganalyze.api.steps import load_step
from vgganalyze.api.summary import make_json_header
from vgganalyze.config.options import Options
from vgganalyze.config.step import StepConfig, StepOptions, parse_step_options
from vgganalyze.config.units import parse_bytes
from vgganalyze.errors import InputError
from vgganalyze.render.document import Document
from vgganalyze.render.views import memory as view

if TYPE_CHECKING:
    from vgganalyze.render.figures.canvas import FigureMedium
    from vgganalyze.render.figures.figure import Figure


class MemoryResult(MemoryUsage, FigureResult):
    """The result of `memory`: see `peak_bytes` and, with a capacity, `fits` and `max_batch`."""

    def to_dict(self) -> dict[str, Any]:
        maxima, peak, fit = self.timeline.maxima, self.peak, self.fit
        header, parts = make_json_header(self.analysis.graph), self.device_memory
        data = {
            **header,
            "notes": header["notes"] + self.notes,
            **self.config.to_dict(),
            "peak_bytes": self.peak_bytes,
            "allocated_bytes": self.allocated_bytes,
            "device_bytes": self.device_bytes,
            "device_parts": parts._asdict() if parts else None,
            "weight_bytes": maxima.weights,
            "gradient_bytes": maxima.gradients,
            "optimizer_bytes": maxima.optimizer,
            "saved_bytes": maxima.saved,
            "temporary_bytes": maxima.temporaries,
            "kv_cache_bytes": self.kv_cache_bytes,
            "peak_activation_bytes": self.analysis.totals.peak_activation_bytes,
            "macs": self.timeline.macs,
            "peak": {
                "phase": peak.phase,
                "layer": self.get_layer_name(peak),
                **peak.breakdown._asdict(),
            },
            "layers": [usage._asdict() for usage in self.layers],
            "uncounted": [item._asdict() for item in self.analysis.uncounted],
        }
        if fit:
            limit, capacity = fit.batch_limit, fit.capacity
            data.update(
                fit_bytes=capacity.nbytes,
                reserve_bytes=limit.reserve_bytes if limit else fit.required_bytes - peak.nbytes,
                max_batch=self.max_batch,
                max_tokens=self.max_tokens,
                fits=fit.fits,
                alternatives=[alternative._asdict() for alternative in fit.alternatives],
            )
        return data

    def records(self) -> list[dict[str, Any]]:
        return view.build_memory_records(self)

    def to_document(self) -> Document:
        return view.build_memory_document(self)

    def _draw_figure(self, medium: FigureMedium, title: str | None) -> Figure:
        from vgganalyze.render.figures.charts.memory import describe_peak_layer, draw_memory

        return draw_memory(self, describe_peak_layer(self), medium, title)


def memory(
    model: object,
    *,
    device: str = "cuda",
    fit: int | str | None = None,
    reserve: int | str | None = None,
    **options: Unpack[StepOptions],
) -> MemoryResult:
    """Estimate the memory of a forward pass or, with `train`, a steady-state training step.

    With `new_tokens`, it is that of a prefill and the decoding of that many tokens.
    `device` is "cuda", "cpu" or a GPU's name. `fits` and `max_batch` refer to that GPU's capacity,
    or to `fit`, such as "8GiB". `reserve` replaces the estimate of what tensors cannot use of it.

    >>> memory("D").peak_bytes
    579722400
    >>> memory("D", train=True, fit="8GiB").max_batch > 1
    True
    >>> memory("D", train=True, batch=512, device="RTX 4090").fits
    False
    """
    model_options, config = parse_step_options(options, device)
    fit_bytes = None if fit is None else parse_bytes(fit, "--fit")
    reserve_bytes = None if reserve is None else parse_bytes(reserve, "--reserve")
    capacity = resolve_capacity(config, fit_bytes, reserve_bytes)
    if reserve is not None and capacity is None:
        raise InputError(
            f"--reserve {reserve} needs a capacity to subtract it from: --fit, or a GPU's name as "
            "--device."
        )
    loader = ModelLoader(model, model_options)
    if capacity is None:
        return estimate_memory(loader, model_options, config)
    valid_options, result = _estimate_at_valid_batch(loader, model_options, config)
    result.fit = evaluate_fit(loader, valid_options, result, capacity, is_strict=fit is not None)
    if valid_options is not model_options:
        result.fit.notes.append("The batch size is 2, because the model fails at 1.")
    return result


def estimate_memory(loader: ModelLoader, options: Options, config: StepConfig) -> MemoryResult:
    analysis, step = load_step(loader, options, config)
    return MemoryResult(analysis, config, compute_timeline(step))


def _estimate_at_valid_batch(
    loader: ModelLoader, options: Options, config: StepConfig
) -> tuple[Options, MemoryResult]:
    """Use batch size 2 if the model fails at 1, as batch norm can, and `batch` was not set."""
    try:
        return options, estimate_memory(loader, options, config)
    except InputError:
        if options.batch is None and all(spec.shape[:1] == (1,) for spec in options.inputs[:1]):
            with suppress(InputError):
                batched_options = replace(options, batch=2)
                return batched_options, estimate_memory(loader, batched_options, config)
        raise
