"""The scales view: cost against input size, and the VGG paper's training and test protocols."""

from collections.abc import Callable, Sequence

from vgganalyze.analysis.cached_analysis import Analysis
from vgganalyze.analysis.layers import get_known_shape
from vgganalyze.formatting import (
    format_count,
    format_list,
    format_percent,
    format_shape,
    truncate_text,
)
from vgganalyze.render.document import (
    BulletList,
    Column,
    Document,
    DocumentElement,
    Table,
    TableRow,
)
from vgganalyze.render.views.diff_format import format_memory_bound, mark_if_uncounted
from vgganalyze.render.views.formatters import (
    build_alerts,
    format_inputs,
    format_model_title,
    format_unbatched_shape,
)
from vgganalyze.shapes import Shape
from vgganalyze.vgg.evaluation_protocols import EvaluationProtocols, SizeSample


def format_input_size(size: Shape) -> str:
    return format_shape(size[:1] if len(set(size)) == 1 else size)


def build_scales_document(
    base: Analysis,
    samples: Sequence[SizeSample],
    min_size: int | None,
    protocols: EvaluationProtocols | None,
    supports_dense: Callable[[], bool],
) -> Document:
    graph = base.graph
    analyses = [sample.analysis for sample in samples if sample.analysis]
    titles = ("Output", "Params", "MACs", "Growth", "Activations", "Inference memory")
    first_macs = analyses[0].totals.macs if analyses else 0
    rows = [
        TableRow([format_input_size(s.size), *_format_cost_cells(s.analysis, first_macs)])
        for s in samples
    ]
    sentences = [f"The minimum size is {min_size:,}." if min_size else "No minimum size was found."]
    has_varying_params = len({analysis.totals.params for analysis in analyses}) > 1
    failed, hint = [sample for sample in samples if sample.error_message], ""
    if (has_varying_params or failed) and protocols and protocols.is_converted:
        if supports_dense():
            hint = " The edit +dense takes any larger size with the same weights."
        elif graph.traits.is_declarative and not graph.preset:
            size = "x".join(map(str, graph.inputs[0].shape[1:]))
            hint = (
                f" With input-{size} at its start, +dense keeps these weights at any larger size."
            )
    if has_varying_params:
        sentences.append(f"The parameters change with the size.{hint}")
    if failed:
        sizes = [format_input_size(sample.size) for sample in failed]
        prefix = f"At {sizes[0]}: " * (len(sizes) > 1)
        cause = truncate_text(failed[0].error_message, 300)
        sentences.append(f"It does not run at {format_list(sizes, 'or')}. {prefix}{cause}{hint}")
    partial = next((analysis for analysis in analyses if analysis.uncounted), base)
    parts: list[DocumentElement] = [Table([Column("Size"), *map(Column, titles)], rows)]
    parts += [*build_alerts(partial), BulletList(sentences)]
    if protocols:
        parts += [_build_coverage_table(protocols), *_build_evaluation_table(protocols, base)]
    subtitle = f"input {format_inputs(graph)}, resized"
    return Document(f"{format_model_title(graph)}: cost against input size", subtitle, parts)


def _format_cost_cells(analysis: Analysis | None, first_macs: int) -> list[str]:
    if analysis is None:
        return ["fails", *"–––––"]
    totals, graph = analysis.totals, analysis.graph
    return [
        format_unbatched_shape(
            get_known_shape(graph.outputs[0], graph) if graph.outputs else None, graph
        )
        or "?",
        f"{totals.params:,}",
        mark_if_uncounted(f"{totals.macs:,}", analysis),
        f"×{totals.macs / first_macs:,.2f}" if first_macs else "",
        format_memory_bound(totals.activation_bytes, analysis.incomplete_layers),
        format_memory_bound(totals.peak_bytes, analysis.incomplete_layers),
    ]


def _build_coverage_table(protocols: EvaluationProtocols) -> Table:
    rows = []
    for low, high, maximum, minimum, mean in protocols.coverage:
        jitter = (
            f"{format_percent(maximum)} to {format_percent(minimum)}, "
            f"{format_percent(mean)} on average"
        )
        fixed = [f"S = {low}", format_percent(maximum)]
        rows.append(TableRow(fixed if low == high else [f"S from {low} to {high}", jitter]))
    columns = [Column("Scale", "left"), Column("Share of the image", "left")]
    return Table(columns, rows, format_training_title(protocols))


def list_evaluation_costs(protocols: EvaluationProtocols) -> list[tuple[str, int, int]]:
    """Return (method, forward passes, MACs) for each applicable evaluation method."""
    rows = (
        ("One crop", 1, protocols.crop_macs),
        ("Dense, with flips", protocols.dense_passes, protocols.dense_macs),
        ("Multi-crop, with flips", protocols.crops, protocols.multi_crop_macs),
    )
    return [(method, passes, macs) for method, passes, macs in rows if macs is not None]


def format_evaluation_title(protocols: EvaluationProtocols) -> str:
    return f"Testing: one square image at {format_list([str(n) for n in protocols.test_scales])}"


def format_training_title(protocols: EvaluationProtocols) -> str:
    return f"Training: what a {protocols.crop} crop covers of a square image"


def describe_evaluation_ratio(protocols: EvaluationProtocols) -> str:
    if not protocols.dense_macs:
        return "Dense evaluation does not apply: the same weights cannot take the whole image."
    ratio = protocols.multi_crop_macs / protocols.dense_macs
    return f"Multi-crop evaluation takes {ratio:,.1f} times the MACs of dense evaluation."


def _build_evaluation_table(
    protocols: EvaluationProtocols, base: Analysis
) -> list[DocumentElement]:
    rows = [
        TableRow(
            [
                method,
                f"{passes:,}",
                mark_if_uncounted(f"{macs:,}", base),
                mark_if_uncounted(format_giga_macs(macs), base),
            ]
        )
        for method, passes, macs in list_evaluation_costs(protocols)
    ]
    columns = [Column("Method", "left"), *map(Column, ("Passes", "MACs", "Rounded"))]
    table = Table(columns, rows, format_evaluation_title(protocols))
    return [table, BulletList([describe_evaluation_ratio(protocols)])]


def format_giga_macs(macs: int) -> str:
    """Format large counts in G instead of T, so that all rows share a unit."""
    return f"{macs / 1e9:,.0f} G" if macs >= 10**11 else format_count(macs)
