"""The sections of a report: each is the figure and the tables of another command."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from vgganalyze.analysis.cached_analysis import Analysis
from vgganalyze.api.compare import MAX_MODELS, Comparison
from vgganalyze.api.figure_result import FigureResult
from vgganalyze.api.latency import LatencyResult
from vgganalyze.api.loading import ModelLoader
from vgganalyze.api.memory import MemoryResult, estimate_memory
from vgganalyze.api.scales import ScalesResult
from vgganalyze.api.stacks import StacksResult, stacks
from vgganalyze.api.steps import load_step
from vgganalyze.api.summary import Summary
from vgganalyze.config.step import StepConfig, parse_step_config
from vgganalyze.errors import InputError
from vgganalyze.formatting import format_plural
from vgganalyze.render.document import DocumentElement, Paragraph, Table
from vgganalyze.render.figures.charts.memory import describe_peak_layer, draw_memory
from vgganalyze.render.pages import report_content as view
from vgganalyze.render.pages.report_content import ModelReport, ReportIndex, ReportSection
from vgganalyze.render.views.compare import describe_model_inputs


def make_model_report(loader: ModelLoader, device: str | None) -> ModelReport:
    """Build the sections that apply to the model. `device` adds its latency."""
    config, latency = parse_step_config(device="cuda" if device is None else device), None
    if device is None:
        summary = Summary(loader.load_graph())
    else:
        analysis, step = load_step(loader, loader.options, config)
        latency = LatencyResult(summary := Summary(analysis.graph), config, step)
    stack_result = StacksResult(summary)
    memory, memory_section = _make_memory_section(loader, summary, config)
    sections = [
        _make_section("stacks", "3×3 stacks", stack_result) if stack_result.stacks else None,
        view.build_receptive_field_section(summary),
        memory_section,
        _make_latency_section(latency) if latency else None,
        _make_size_section(loader, summary),
    ]
    return ModelReport(summary, summary.findings, list(filter(None, sections)), memory, latency)


def make_index(reports: Sequence[ModelReport], is_vgg: bool) -> ReportIndex:
    """If `is_vgg`, `reports` are on the paper's six configurations: add its published results."""
    models = [report.analysis for report in reports]
    title, sections = f"A report on {format_plural(len(models), 'model')}", []
    if 1 < len(models) <= MAX_MODELS:
        comparison = Comparison(models, latencies=[r.latency for r in reports if r.latency])
        heading = "The paper's Table 1" if is_vgg else "Side by side"
        sections.append(_make_section("comparison", heading, comparison))
        title = comparison.title if len(models) <= 3 else title
    if is_vgg:
        title = "The VGG configurations"
        sections += [
            _make_section("stacks", "Why 3×3 kernels", stacks()),
            view.build_published_section(),
        ]
    subtitle = describe_model_inputs(models)
    return ReportIndex(title, subtitle[0].upper() + subtitle[1:], sections)


def _make_section(
    key: str, title: str, result: FigureResult, has_figure: bool = True
) -> ReportSection:
    draw: view.FigureFactory = lambda medium: result.figure(medium.name)  # noqa: E731
    return ReportSection(key, title, result.to_document().elements, draw if has_figure else None)


def _make_memory_section(
    loader: ModelLoader, analysis: Analysis, config: StepConfig
) -> tuple[MemoryResult, ReportSection]:
    """Report a training step, or inference if the model cannot be trained under its options."""
    usage, errors, options = None, [], loader.options
    # Batch norm cannot train on one value per channel, which batch size 1 can produce.
    batched_options = replace(options, batch=options.batch or 2)
    for candidate in (options, batched_options) if analysis.totals.trainable_params else ():
        try:
            usage = estimate_memory(loader, candidate, config._replace(train=True))
            break
        except InputError as error:
            errors.append(str(error).partition("\n")[0])
    result = usage or estimate_memory(loader, options, config)
    parts = _omit_notes(result, result.analysis)
    if usage is None:
        reason = errors[0] if errors else "It has no trainable parameters."
        parts.append(
            Paragraph(f"This is inference, not a training step. {reason}", is_footnote=True)
        )
    draw = partial(draw_memory, result, describe_peak_layer(result))
    return result, ReportSection("memory", "Memory", parts, draw)


def _make_latency_section(result: LatencyResult) -> ReportSection:
    section = _make_section("latency", "Latency", result, has_figure=bool(result.total.macs))
    parts = [part._replace(title="") for part in _omit_notes(result, result.analysis)]
    # The totals and findings share one panel, beside the table.
    return section._replace(parts=sorted(parts, key=lambda part: isinstance(part, Table)))


def _omit_notes(result: FigureResult, analysis: Analysis) -> list[DocumentElement]:
    """Return the parts of `result`, except the model's notes, which are among the findings."""
    notes = list(map(Paragraph, analysis.graph.notes))
    return [part for part in result.to_document().elements if part not in notes]


def _make_size_section(loader: ModelLoader, analysis: Analysis) -> ReportSection:
    try:
        result = ScalesResult(loader, analysis)
    except InputError as error:
        return ReportSection("sizes", "Input size", [Paragraph(str(error))])
    has_curve = sum(bool(sample.analysis) for sample in result.samples) > 1
    return _make_section("sizes", "Input size", result, has_curve)
