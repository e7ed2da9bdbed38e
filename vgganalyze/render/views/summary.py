"""The summary view: the layer table, the totals and the findings."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from vgganalyze.analysis.blocks import LayerGroup
from vgganalyze.analysis.cached_analysis import Analysis
from vgganalyze.analysis.findings.rules import Finding
from vgganalyze.analysis.layers import Layer, has_unknown_shapes, is_uncounted
from vgganalyze.formatting import compute_fraction, format_bytes, format_count, format_lower_bound
from vgganalyze.graph import ops
from vgganalyze.render.document import (
    BulletList,
    Cell,
    Column,
    Document,
    DocumentElement,
    KeyValueList,
    Paragraph,
    Table,
    TableRow,
)
from vgganalyze.render.views.diff_format import format_memory_bound, mark_if_uncounted
from vgganalyze.render.views.formatters import (
    LOCAL_FIELD_NOTE,
    build_alerts,
    build_document,
    format_depth,
    format_kernel,
    format_receptive_field,
    format_unbatched_shape,
)
from vgganalyze.render.views.row_collapsing import (
    expand_groups,
    make_name_cell,
    select_default_rows,
)

MAC_CONVENTION = "A MAC is one multiply-add in a convolution or matrix product; FLOPs = 2 × MACs."
_SUMMED_METRICS = (
    "params",
    "trainable_params",
    "buffers",
    "macs",
    "flops",
    "other_ops",
    "activation_bytes",
)


def build_summary_document(
    analysis: Analysis, findings: Sequence[Finding], by: str = "layer", depth: int | None = None
) -> Document:
    if by == "kind":
        table = _build_kind_table(analysis)
    else:
        table = build_layer_table(analysis, depth, by == "block")
    parts: list[DocumentElement] = [table, *build_alerts(analysis), build_totals_list(analysis)]
    has_local_size = any(
        c.text.startswith("global (") for r in table.rows for c in r.to_cells()[1:]
    )
    footnote = MAC_CONVENTION + f" {LOCAL_FIELD_NOTE}" * has_local_size
    parts.append(Paragraph(footnote, is_footnote=True))
    if sentences := [*analysis.graph.notes, *(finding.text for finding in findings)]:
        parts.append(BulletList(sentences, "Findings"))
    return build_document(analysis.graph, parts)


def build_totals_list(analysis: Analysis) -> KeyValueList:
    totals = analysis.totals
    params = f"{totals.params:,}"
    if totals.trainable_params != totals.params:
        params += f" ({totals.trainable_params:,} trainable)"
    if totals.buffers:
        params += f" + {totals.buffers:,} in buffers"
        if analysis.graph.traits.counts_buffers_as_params:
            params += f" = {totals.params + totals.buffers:,}"
    qualifier = "at least " * bool(analysis.uncounted)
    weight_layers = (layer for layer in analysis.layers if layer.params)
    macs = f"{qualifier}{totals.macs:,} ({format_count(totals.macs)})"
    if totals.macs_per_token is not None:
        macs += f"; {format_count(totals.macs_per_token)} a token"
    active, cache_bytes = totals.active_params, totals.kv_cache_bytes
    rows = [
        ("Parameters", f"{params}; weights take {format_bytes(totals.weight_bytes)}"),
        ("Active", f"{active:,} ({format_count(active)}) a token" * (active != totals.params)),
        ("MACs", macs),
        ("FLOPs", f"{qualifier}{totals.flops:,} ({format_count(totals.flops)}); "
                  f"other ops {format_count(totals.other_ops)}"),
        ("KV cache", f"{format_bytes(cache_bytes)} ({cache_bytes:,} bytes)" if cache_bytes else ""),
        ("Weight layers", "at least " * is_uncounted(weight_layers) + format_depth(analysis)),
    ]  # fmt: skip
    return KeyValueList([row for row in rows if row[1]])


def build_layer_table(
    analysis: Analysis, depth: int | None = None, blocks_only: bool = False
) -> Table:
    """Tabulate blocks and layers. If `depth` is None, choose one that keeps the table short."""
    if blocks_only:
        entries = list(expand_groups(analysis.blocks, 1, None))
    elif depth:
        entries = list(expand_groups(analysis.blocks, depth, 1))
    else:
        entries = select_default_rows(analysis)
    has_types = not analysis.graph.traits.is_declarative or any(e[0].repeats > 1 for e in entries)
    rows = [_build_row(analysis, *entry, has_types) for entry in entries]
    columns = [
        Column("Block" if blocks_only else "Layer", "left"),
        Column("Type" if has_types else "Kernel", "left"),
        *map(Column, ("Output", "Params", "MACs", "Field", "Activations")),
    ]
    rows.append(TableRow(["Total", "", "", *_format_total_cells(analysis, "")], "total"))
    return Table(columns, rows)


def build_layer_records(analysis: Analysis) -> list[dict[str, Any]]:
    records = []
    for layer in analysis.layers:
        record = layer.to_dict()
        field = record.pop("receptive_field") or {}
        record["extras"] = " ".join(record["extras"])
        suffixes = {"size": "", "stride": "_stride", "global": "_global", "exact": "_exact"}
        record |= {f"receptive_field{suffix}": field.get(k) for k, suffix in suffixes.items()}
        records.append(record)
    return records


def build_group_records(analysis: Analysis, by: str) -> list[dict[str, Any]]:
    """Sum the layers' metrics, grouped `by` "block" or "kind"."""
    return [
        {"name": name, "layers": len(layers)}
        | {key: sum(map(attrgetter(key), layers)) for key in _SUMMED_METRICS}
        for name, layers in _group_layers(analysis, by).items()
    ]


def _group_layers(analysis: Analysis, by: str) -> dict[str, list[Layer]]:
    groups: dict[str, list[Layer]] = {}
    for layer in analysis.layers:
        groups.setdefault(getattr(layer, by), []).append(layer)
    return groups


def _build_row(
    analysis: Analysis,
    group: LayerGroup,
    indent: int,
    is_expanded: bool,
    parent: str,
    has_types: bool,
) -> TableRow:
    last, name = group.last_layer, make_name_cell(group.name, parent)
    if group.children:
        label = "" if group.type == "Sequential" else group.type
    else:
        label = format_kernel(last)
        if has_types:
            label = " ".join(filter(None, (_format_layer_type(analysis, last), label)))
    if group.repeats > 1:
        label = f"{label} ×{group.repeats:,}".strip()
    params, macs, memory = _build_cost_cells(analysis, group)
    if is_expanded:
        return TableRow([name, label, "", params, macs, "", memory], "group", indent)
    shape = format_unbatched_shape(last.output_shape, analysis.graph) or "?" * has_unknown_shapes(
        group.layers
    )
    field = format_receptive_field(last.receptive_field, local_label="")
    cells = name, label, shape, params, macs, field, memory
    return TableRow(cells, "hot" if analysis.hotspot in group.layers else "plain", indent)


def _format_layer_type(analysis: Analysis, layer: Layer) -> str:
    if analysis.graph.traits.has_atomic_layers and layer.type:
        return layer.type
    op = layer.main_node and layer.main_node.op
    if isinstance(op, ops.Conv):
        return "upconv" if op.transposed else "conv"
    if isinstance(op, ops.Pool):
        return op.mode
    return op.label if op and layer.kind in (op.kind, "merge", "activation") else layer.kind


def _build_cost_cells(analysis: Analysis, group: LayerGroup) -> list[Cell]:
    totals, layers, macs, nbytes = analysis.totals, group.layers, group.macs, group.activation_bytes
    memory = format_lower_bound(format_bytes(nbytes), nbytes, has_unknown_shapes(layers))
    return [
        Cell(f"{group.params:,}", compute_fraction(group.params, totals.params)),
        Cell(
            format_lower_bound(f"{macs:,}", macs, is_uncounted(layers)),
            compute_fraction(macs, totals.macs),
        ),
        Cell(memory, compute_fraction(nbytes, totals.activation_bytes)),
    ]


def _format_total_cells(analysis: Analysis, extra_cell: str) -> list[str]:
    totals = analysis.totals
    memory = format_memory_bound(totals.activation_bytes, analysis.layers)
    return [
        f"{totals.params:,}",
        mark_if_uncounted(f"{totals.macs:,}", analysis),
        extra_cell,
        memory,
    ]


def _build_kind_table(analysis: Analysis) -> Table:
    rows = []
    for kind, layers in _group_layers(analysis, "kind").items():
        params, macs, memory = _build_cost_cells(analysis, LayerGroup(kind, "", layers))
        count = sum(layer.other_ops for layer in layers)
        other_ops = format_lower_bound(f"{count:,}", count, is_uncounted(layers))
        rows.append(TableRow([kind, f"{len(layers):,}", params, macs, other_ops, memory]))
    totals = _format_total_cells(analysis, f"{analysis.totals.other_ops:,}")
    rows.append(TableRow(["Total", f"{len(analysis.layers):,}", *totals], "total"))
    titles = ("Layers", "Params", "MACs", "Other ops", "Activations")
    return Table([Column("Kind", "left"), *map(Column, titles)], rows)
