"""The memory view: bytes by category, the peak, the maximum batch size and the largest layers."""

from typing import Any

from vgganalyze.analysis.memory.device_memory import DeviceMemory
from vgganalyze.analysis.memory.max_tokens import MaxTokensResult
from vgganalyze.analysis.memory.timeline import MemoryBreakdown
from vgganalyze.analysis.memory.usage import FitResult, MemoryUsage
from vgganalyze.formatting import (
    compute_fraction,
    format_bytes,
    format_count,
    format_list,
    format_plural,
)
from vgganalyze.render.document import (
    Cell,
    Column,
    Document,
    DocumentElement,
    KeyValueList,
    Paragraph,
    Table,
    TableRow,
)
from vgganalyze.render.views.formatters import (
    collect_notes,
    format_inputs,
    format_model_title,
    format_step_config,
)

_MAX_LAYER_ROWS = 8
_CATEGORIES = ("Weights", "Gradients", "Optimizer state", "Saved for backward", "Temporaries")
_DEVICE_PARTS = (
    "Tensors", "Kernel workspaces", "Allocator rounding", "Fragmentation", "Margin", "CUDA context"
)  # fmt: skip


def get_category_labels(usage: MemoryUsage) -> dict[int, str]:
    """Map the index of each `MemoryBreakdown` field that applies to this step to its label."""
    if usage.config.train:
        return dict(enumerate(_CATEGORIES))
    return (
        {0: "Weights"} | ({5: "KV cache"} if usage.kv_cache_bytes else {}) | {4: "Live activations"}
    )


def format_peak_location(usage: MemoryUsage, layer_phrase: str | None = None) -> str:
    peak, layer = usage.peak, layer_phrase or usage.get_layer_name(usage.peak)
    if usage.config.new_tokens:
        return ("in decoding" if peak.phase == "decode" else "in the prefill") + (
            f" at {layer}" if layer else ""
        )
    if not usage.config.train:
        return f"at {layer or 'the input'}"
    if peak.phase == "optimizer":
        return "in the optimizer's step"
    return f"in the {peak.phase} pass at {layer}" if layer else "at the loss"


def build_memory_document(usage: MemoryUsage) -> Document:
    analysis, qualifier = usage.analysis, "at least " * bool(usage.analysis.uncounted)
    peak = f"{qualifier}{format_bytes(usage.peak_bytes)} ({usage.peak_bytes:,} bytes)"
    label = f"{'Training' if usage.config.train else 'Inference'} memory"
    summary = [(label, f"{peak}, {format_peak_location(usage)}")]
    if usage.config.train:
        macs, forward_macs = usage.timeline.macs, analysis.totals.macs
        ratio_text = f", {macs / forward_macs:.2f} times the forward pass" if forward_macs else ""
        summary.append(("MACs", f"{qualifier}{macs:,} ({format_count(macs)}) a step{ratio_text}"))
    elif usage.config.new_tokens:
        macs = usage.timeline.macs
        summary.append(("MACs", f"{qualifier}{macs:,} ({format_count(macs)}) in all"))
    if usage.kv_cache_bytes:
        cache_bytes = usage.kv_cache_bytes
        summary.append(
            ("KV cache", f"{format_bytes(cache_bytes)} ({cache_bytes:,} bytes) at the end")
        )
    parts: list[DocumentElement] = [_build_breakdown_table(usage), KeyValueList(summary)]
    if usage.device_memory:
        parts.append(_build_device_table(usage.device_memory))
    if fit := usage.fit:
        rows = [
            ("Fits", format_verdict(usage, fit)),
            ("Largest batch", _format_max_batch(usage, fit)),
        ]
        if fit.token_limit:
            rows.append(("Longest input", _format_max_tokens(usage, fit.token_limit)))
        parts.append(KeyValueList(rows))
        if fit.alternatives:
            parts.append(_build_alternative_table(fit, label))
    if analysis.uncounted:
        names = format_list([item.op for item in analysis.uncounted])
        text = f"Uncounted: {names}. Any memory that they use beyond their results is left out."
        parts.append(Paragraph(text, is_alert=True))
    parts += map(Paragraph, usage.notes)
    parts += [_build_layer_table(usage), *map(Paragraph, collect_notes(analysis.graph))]
    parts.append(Paragraph(_format_footnote(usage), is_footnote=True))
    return Document(
        format_model_title(analysis.graph), format_step_config(usage.config, analysis.graph), parts
    )


def build_memory_records(usage: MemoryUsage) -> list[dict[str, Any]]:
    """Return one record per layer, followed by one for the whole step."""
    total = {
        "name": "(total)",
        "activation_bytes": usage.analysis.totals.activation_bytes,
        "saved_bytes": usage.timeline.maxima.saved,
        "live_bytes": usage.peak_bytes,
        "weight_bytes": usage.timeline.maxima.weights,
        "gradient_bytes": usage.timeline.maxima.gradients,
        "optimizer_bytes": usage.timeline.maxima.optimizer,
        **({"max_batch": usage.max_batch, "fits": usage.fits} if usage.fit else {}),
        "allocated_bytes": usage.allocated_bytes,
        "device_bytes": usage.device_bytes,
        **({"kv_cache_bytes": usage.kv_cache_bytes} if usage.kv_cache_bytes else {}),
        **({} if usage.max_tokens is None else {"max_tokens": usage.max_tokens}),
    }
    inputs = format_inputs(usage.analysis.graph)
    return [row | {"input": inputs} for row in [*(u._asdict() for u in usage.layers), total]]


def _build_breakdown_table(usage: MemoryUsage) -> Table:
    at_peak, maxima, total = usage.peak.breakdown, usage.timeline.maxima, usage.peak_bytes
    columns = [Column("Memory", "left"), Column("At the peak"), Column("At its most")]
    rows = [
        TableRow(
            [
                name,
                Cell(format_bytes(at_peak[i]), compute_fraction(at_peak[i], total)),
                format_bytes(maxima[i]),
            ]
        )
        for i, name in get_category_labels(usage).items()
    ]
    rows.append(TableRow(["Total", format_bytes(total), ""], "total"))
    column_count = 3 if usage.config.train or usage.config.new_tokens else 2
    rows = [row._replace(cells=row.cells[:column_count]) for row in rows]
    return Table(columns[:column_count], rows)


def _build_layer_table(usage: MemoryUsage) -> Table:
    maxima = usage.timeline.maxima
    if usage.config.train:
        title, total = "Saved", maxima.saved
        sizes = [(layer.saved_bytes, layer) for layer in usage.layers]
    else:
        title, total = "Live activations", usage.peak_bytes - maxima.weights
        title = "Live activations and cache" if maxima.cache else title
        sizes = [(layer.live_bytes - maxima.weights, layer) for layer in usage.layers]
    rows = []
    for nbytes, layer in sorted(sizes, key=lambda pair: -pair[0])[:_MAX_LAYER_ROWS]:
        output = "?" if layer.activation_bytes is None else format_bytes(layer.activation_bytes)
        rows.append(
            TableRow(
                [layer.name, output, Cell(format_bytes(nbytes), compute_fraction(nbytes, total))]
            )
        )
    columns = [Column("Layer", "left"), Column("Activations"), Column(title)]
    return Table(columns, rows, "The layers that keep most")


def _build_device_table(memory: DeviceMemory) -> Table:
    rows = [
        TableRow([name, Cell(format_bytes(nbytes), compute_fraction(nbytes, memory.device_bytes))])
        for name, nbytes in zip(_DEVICE_PARTS, memory, strict=True)
    ]
    rows.insert(3, TableRow(["Allocated", format_bytes(memory.allocated_bytes)], "total"))
    rows.append(TableRow(["Needed", format_bytes(memory.device_bytes)], "total"))
    return Table([Column("On the GPU", "left"), Column("Estimate")], rows)


def _build_alternative_table(fit: FitResult, label: str) -> Table:
    columns = [Column("With", "left"), Column(label), Column("Needed"), Column("Fits", "left")]
    rows = [
        TableRow([options, format_bytes(peak), format_bytes(required), "yes" if fits else "no"])
        for options, peak, required, fits in fit.alternatives
    ]
    return Table(columns, rows, "What would fit")


def format_verdict(usage: MemoryUsage, fit: FitResult) -> str:
    answer = {True: "yes", False: "no", None: "unknown"}[fit.fits]
    required = "at least " * bool(usage.analysis.uncounted) + format_bytes(fit.required_bytes)
    return f"{answer}, it needs {required} of {format_bytes(fit.capacity.nbytes)}"


def _format_max_batch(usage: MemoryUsage, fit: FitResult) -> str:
    if not (limit := fit.batch_limit):
        return "unknown"
    capacity = f"in {format_bytes(fit.capacity.nbytes)}"
    if fit.capacity.reserve_bytes:
        capacity += f", with {format_bytes(fit.capacity.reserve_bytes)} held in reserve"
    if not limit.smallest_peak:
        return f"{'about ' * limit.is_approximate}{limit.max_batch:,} {capacity}"
    breakdown = _format_breakdown(usage, limit.smallest_peak.breakdown)
    return (
        f"none {capacity}. Batch {limit.smallest_batch} needs "
        f"{format_bytes(limit.required_bytes)}, of which tensors take "
        f"{format_bytes(limit.peak_bytes)}: {breakdown}."
    )


def _format_max_tokens(usage: MemoryUsage, limit: MaxTokensResult) -> str:
    if not limit.max_tokens:
        return "none at this batch size"
    text = f"{'about ' * limit.is_approximate}{format_plural(limit.max_tokens, 'token')}"
    if new_tokens := usage.config.new_tokens:
        text += f" before {new_tokens:,} new"
    reason = "the model's context length" if limit.is_model_limit else "memory, at this batch size"
    return f"{text}, limited by {reason}"


def _format_breakdown(usage: MemoryUsage, breakdown: MemoryBreakdown) -> str:
    sizes = sorted(
        ((breakdown[i], name) for i, name in get_category_labels(usage).items()), reverse=True
    )
    return format_list(
        [
            f"{name if name.startswith('KV') else name.lower()} {format_bytes(nbytes)}"
            for nbytes, name in sizes
            if nbytes
        ]
    )


def _format_footnote(usage: MemoryUsage) -> str:
    if usage.config.device.is_host:
        return "These are tensor bytes. The process also holds libraries and kernels' workspace."
    return (
        "The peak counts tensor bytes. What the GPU needs beyond them is estimated, from a model "
        "of PyTorch's caching allocator that is checked against measurements on an H100."
    )
