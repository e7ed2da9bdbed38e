"""Finding rules. Each accepts any model, and returns None if it does not apply."""

from collections.abc import Sequence
from typing import NamedTuple

from vgganalyze.analysis.cached_analysis import Analysis
from vgganalyze.analysis.findings.consecutive_linear import find_linear_runs
from vgganalyze.analysis.layers import Layer, has_unknown_shapes, is_uncounted
from vgganalyze.formatting import (
    compute_fraction,
    format_bytes,
    format_list,
    format_percent,
    format_plural,
    format_shape,
)

_MIN_CONCENTRATION = 0.25  # fraction of the activation bytes in the two largest blocks


class Finding(NamedTuple):
    """`topic` is a stable key, and `layers` names the layers that `text` refers to."""

    topic: str
    text: str
    layers: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, object]:
        return {**self._asdict(), "layers": list(self.layers)}


def format_layer_name(layer: Layer, analysis: Analysis) -> str:
    """Format a layer name for a sentence: FC6 for a preset's fc6, and Layer 3 for an index 3."""
    if layer.name[:1].isdigit():  # an index in a Sequential
        return f"Layer {layer.name}"
    is_paper_name = analysis.graph.preset and layer.name.startswith("fc")
    return layer.name.upper() if is_paper_name else layer.name


def find_last_feature_map(layers: Sequence[Layer]) -> Layer | None:
    """Return the last layer before the classifier whose output is a spatial feature map."""
    for layer in reversed(layers):
        in_head = layer.block == "classifier" or (layer.kind == "pool" and not layer.window)
        if layer.receptive_field and layer.receptive_field.size and not in_head:
            return layer
    return None


def find_missing_activation(analysis: Analysis) -> Finding | None:
    runs = find_linear_runs(analysis)
    if not runs:
        return None
    other_runs = f" The same holds in {format_plural(len(runs) - 1, 'other place')}." * (
        len(runs) > 1
    )
    names = _format_names([format_layer_name(layer, analysis) for layer in runs[0]])
    text = (
        f"{names} are linear layers in a row with no activation between them, so they "
        f"compute no more than one linear layer could.{other_runs} Unless that is meant, put a "
        "ReLU between them."
    )
    return Finding("no_activation", text, tuple(layer.name for run in runs for layer in run))


def _format_inline_name(layer: Layer) -> str:
    return f"layer {layer.name}" if layer.name[:1].isdigit() else layer.name


def _format_names(names: Sequence[str]) -> str:
    return format_list(names if len(names) < 4 else [*names[:2], f"{len(names) - 2:,} more"])


def find_hotspot(analysis: Analysis) -> Finding | None:
    layer, totals = analysis.hotspot, analysis.totals
    if layer is None:
        return None
    tie_count = sum(other.params == layer.params for other in analysis.layers) - 1
    tie = f" (as many as {format_plural(tie_count, 'other layer')})" if tie_count else ""
    total_label = "the counted MACs" if analysis.uncounted else "the MACs"
    macs = f", for {format_percent(compute_fraction(layer.macs, totals.macs))} of {total_label}"
    if is_uncounted([layer]):
        macs = "; its MACs are unknown"
    text = (
        f"{format_layer_name(layer, analysis)} holds the most parameters{tie}: "
        f"{layer.params:,}, or "
        f"{format_percent(compute_fraction(layer.params, totals.params))}{macs}."
    )
    return Finding("hotspot", text, (layer.name,))


def find_activation_peak(analysis: Analysis) -> Finding | None:
    total, peak = analysis.totals.activation_bytes, analysis.activation_peak
    if not total or peak.node is None or has_unknown_shapes(analysis.layers):
        return None
    blocks, peak_layer = analysis.blocks, analysis.layer_by_node[peak.node]
    largest = sorted(blocks, key=lambda block: -block.activation_bytes)
    block_count = 1 if 2 * largest[0].activation_bytes > total else 2
    top_blocks = sorted(largest[:block_count], key=blocks.index)
    fraction = compute_fraction(sum(block.activation_bytes for block in top_blocks), total)
    names = format_list([block.name for block in top_blocks])
    distribution = (
        f"Of the {format_bytes(total)} of activations, {format_percent(fraction)} is in {names}."
    )
    if len(blocks) == 1:
        distribution = f"The activations take {format_bytes(total)}."
    elif fraction < _MIN_CONCENTRATION:
        distribution = (
            f"The {format_bytes(total)} of activations is spread over {len(blocks):,} blocks, none "
            f"with more than "
            f"{format_percent(compute_fraction(largest[0].activation_bytes, total))}."
        )
    peak_text = f"at most {format_bytes(peak.nbytes)} is alive at once"
    liveness = f"With the input, {peak_text} in inference, at {_format_inline_name(peak_layer)}."
    return Finding("activations", f"{distribution} {liveness}", (peak_layer.name,))


def find_last_receptive_field(analysis: Analysis) -> Finding | None:
    layer = find_last_feature_map(analysis.layers)
    if not layer or not (field := layer.receptive_field) or not field.size:
        return None
    extent = f"{'at most ' * (not field.exact)}{format_shape(field.size)} pixels"
    if field.is_global:
        extent += " by its local path, and the whole input by a global one"
    text = (
        f"Each unit of {_format_inline_name(layer)}, the last feature map, sees {extent}; "
        f"the input is {format_shape(analysis.fields.image_size)}."
    )
    return Finding("receptive_field", text, (layer.name,))


def find_first_full_coverage_layer(analysis: Analysis) -> Finding | None:
    sides, is_certain = analysis.fields.image_size, True
    for layer in analysis.layers:
        if (field := layer.receptive_field) is None:
            continue
        if field.contains_image(sides):
            extent = f"with a field of {format_shape(field.size or ())}"
            text = (
                f"{format_layer_name(layer, analysis)} is the first layer "
                f"{'known ' * (not is_certain)}to see "
                f"the whole input, {'by mixing all of it in' if field.is_global else extent}."
            )
            return Finding("whole_input", text, (layer.name,))
        is_certain &= not field._replace(exact=True).contains_image(
            sides
        )  # an upper bound may cover
    return None


def find_unused_parameters(analysis: Analysis) -> Finding | None:
    layers = [layer for layer in analysis.layers if layer.kind == "unused" and layer.params]
    if not layers:
        return None
    names = tuple(layer.name for layer in layers)
    count = format_plural(sum(layer.params for layer in layers), "parameter")
    return Finding("unused", f"This pass never uses {count}, in {_format_names(names)}.", names)
