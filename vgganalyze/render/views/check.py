"""The check view: each total against its limits, the failure reasons and the layers that grew."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vgganalyze.analysis.budget import BudgetMetric, BudgetResult
from vgganalyze.config.options import describe_input
from vgganalyze.formatting import (
    compute_fraction,
    format_bytes,
    format_list,
    format_percent,
    format_plural,
    format_seconds,
)
from vgganalyze.render.document import Column, Document, DocumentElement, Paragraph, Table, TableRow
from vgganalyze.render.views.diff_format import (
    build_diff_table,
    format_integer,
    format_percent_change,
    mark_if_uncounted,
)
from vgganalyze.render.views.formatters import build_alerts, format_inputs
from vgganalyze.render.views.latency import describe_limitations, format_basis, format_latency

_METRIC_LABELS = {
    "params": "Parameters",
    "macs": "MACs",
    "peak_bytes": "Inference memory",
    "weight_bytes": "Weights",
    "seconds": "Latency",
}
_FORMATTERS: dict[str, Callable[[Any], str]] = {
    "peak_bytes": format_bytes,
    "weight_bytes": format_bytes,
    "seconds": format_seconds,
}
_MAX_CONTRIBUTORS = 3


def _format_title(results: Sequence[BudgetResult]) -> str:
    if failed := [result.name for result in results if not result.passed]:
        return f"Budget check failed: {format_list(failed)}"
    count = len(results)
    passed = results[0].name if count == 1 else f"all {count:,} budgets"
    return f"Budget check passed: {passed}"


def build_check_document(
    results: Sequence[BudgetResult], updated: Sequence[str] | None
) -> Document:
    """`updated` lists the rewritten baselines, or is None if no update was requested."""
    parts: list[DocumentElement] = []
    for result in sorted(results, key=lambda result: result.passed):
        status = "passes" if result.passed else "fails"
        title = f"{result.name} {status}: {_format_subtitle(result)}"
        parts.append(_build_totals_table(result)._replace(title=title * (len(results) > 1)))
        parts += [Paragraph(text, is_alert=True) for text in describe_failures(result)]
        if not result.uncounted_ops:
            parts += [Paragraph(alert.text) for alert in build_alerts(result.analysis)]
        if latency := result.latency:
            text = (
                f"On {latency.profile.title}: {format_latency(latency)}, {format_basis(latency)}."
            )
            parts.append(Paragraph(text, is_footnote=True))
        parts += _build_growth_table(result, f" in {result.name}" * (len(results) > 1))
    if updated is not None:
        skipped = "The check failed, so no baseline was written."
        parts.append(Paragraph(f"Updated {format_list(updated)}." if updated else skipped))
    subtitle = _format_subtitle(results[0]) if len(results) == 1 else ""
    return Document(_format_title(results), subtitle, parts)


def describe_failures(result: BudgetResult) -> Iterator[str]:
    """Yield one message for each reason that the check fails."""
    for measure in result.metrics:
        label, value = _METRIC_LABELS[measure.total], _format_exact(measure, measure.value)
        if measure.limit is not None and measure.exceeds_limit:
            excess = _format_exact(measure, measure.value - measure.limit)
            contributors = _describe_contributors(result, measure.total)
            yield f"{label}: {value} is {excess} over the limit. {contributors}".rstrip()
        if measure.growth_limit is not None and measure.exceeds_growth_limit:
            yield (
                f"{label} grew to {value}; with growth of {_format_growth_limit(result)}, "
                f"the most is {_format_exact(measure, measure.growth_limit)}."
            )
    if result.latency and result.exceeds_capacity:
        yield from describe_limitations(result.latency)
    if result.saved_baseline and not result.baseline:
        baseline_inputs = (
            ", ".join(describe_input(*spec) for spec in result.saved_baseline.inputs) or "none"
        )
        yield (
            f"The baseline was taken at input {baseline_inputs}, and this is "
            f"{format_inputs(result.analysis.graph)}, so growth cannot be measured. "
            "Check at the same input, or use --update-baseline."
        )
    for ops, source in (
        (result.uncounted_ops, "model"),
        (result.baseline_uncounted_ops, "baseline"),
    ):
        if ops:
            hint = ", or use --update-baseline." if source == "baseline" else ""
            yield (
                f"The {source}'s totals leave out {format_list(ops)}, whose cost is unknown. "
                f"To accept that, give --allow-uncounted {','.join(ops)}{hint}"
            )


def _format_subtitle(result: BudgetResult) -> str:
    text = f"input {format_inputs(result.analysis.graph)}"
    if baseline := result.saved_baseline:
        text += f", against {result.budget.baseline}"
        if baseline.model != result.analysis.graph.name:
            text += f" ({baseline.model})"
    return text


def _format_growth_limit(result: BudgetResult) -> str:
    return f"{float(result.budget.max_growth * 100):g}%"


def _format_exact(measure: BudgetMetric, value: Any) -> str:
    if measure.total == "peak_bytes":
        return format_plural(value, "byte")
    return _FORMATTERS.get(measure.total, format_integer)(value)


def _build_totals_table(result: BudgetResult) -> Table:
    has_limits = bool(result.budget.limits)
    titles = ["Now", *["Limit"] * has_limits]
    titles += ["Baseline", f"Growth ≤{_format_growth_limit(result)}"] * bool(result.baseline)
    rows = []
    for measure in result.metrics:
        formatter = _FORMATTERS.get(measure.total, format_integer)
        current = formatter(measure.value)
        is_partial = measure.total in ("macs", "seconds")
        cells = [mark_if_uncounted(current, result.analysis) if is_partial else current]
        cells += ["" if measure.limit is None else formatter(measure.limit)] * has_limits
        if measure.baseline is not None:
            cells += [
                formatter(measure.baseline),
                format_percent_change(measure.baseline, int(measure.value)),
            ]
        elif result.baseline:  # which has no latency
            cells += ["", ""]
        is_bounded = measure.limit is not None or measure.baseline is not None
        is_known = not result.uncounted_ops or measure.total == "params"
        has_passed = measure.passed and not (measure.total == "seconds" and result.exceeds_capacity)
        status = "FAIL" if not has_passed else ("ok" if is_known else "?") * is_bounded
        cells = [_METRIC_LABELS[measure.total], *cells, status]
        rows.append(TableRow(cells, "plain" if has_passed else "hot"))
    return Table([Column("Total", "left"), *map(Column, titles), Column("", "left")], rows)


def _describe_contributors(result: BudgetResult, metric: str) -> str:
    """Describe the largest contributors to `metric`."""
    analysis, totals = result.analysis, result.analysis.totals
    if metric == "peak_bytes":
        node = analysis.activation_peak.node
        text = f"Weights take {format_bytes(totals.weight_bytes)}"
        if node:
            text += f", and activations are at their most at {analysis.layer_by_node[node].name}"
        return f"{text}."
    metric = "params" if metric == "weight_bytes" else metric
    latency = result.latency if metric == "seconds" else None
    layers: Sequence[Any] = latency.layers if latency else analysis.layers
    largest = sorted(layers, key=lambda layer: -getattr(layer, metric))[:_MAX_CONTRIBUTORS]
    total = getattr(latency or totals, metric)
    fractions = [compute_fraction(getattr(layer, metric), total) for layer in largest]
    pairs = zip(largest, fractions, strict=True)
    labels = [f"{layer.name} ({format_percent(fraction)})" for layer, fraction in pairs if fraction]
    return f"The largest: {format_list(labels)}."


def _build_growth_table(result: BudgetResult, title_suffix: str) -> list[DocumentElement]:
    if not result.baseline:
        return []
    parts = build_diff_table(result.grown, f"Layers that grew{title_suffix}")
    if other_count := len(result.changes) - len(result.grown):
        text = f"{format_plural(other_count, 'layer')} shrank, changed at no cost, or went."
        parts.append(Paragraph(text, is_footnote=True))
    return parts or [Paragraph("No layer differs from the baseline.", is_footnote=True)]
