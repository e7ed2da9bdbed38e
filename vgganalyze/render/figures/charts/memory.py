"""A stacked area chart of memory by category, over a forward pass or a training step."""

from vgganalyze.analysis.memory.timeline import MemorySnapshot
from vgganalyze.analysis.memory.usage import MemoryUsage
from vgganalyze.formatting import format_bytes, truncate_text
from vgganalyze.render.figures import palette
from vgganalyze.render.figures.axes import (
    AxisScale,
    compute_ticks,
    draw_axes,
    draw_legend,
    draw_span_labels,
    find_runs,
)
from vgganalyze.render.figures.canvas import Canvas, FigureMedium, Point
from vgganalyze.render.figures.diagrams.context import DiagramContext
from vgganalyze.render.figures.diagrams.naming import DiagramNames
from vgganalyze.render.figures.figure import Figure
from vgganalyze.render.figures.labels import trim_module_path
from vgganalyze.render.figures.text import measure_text
from vgganalyze.render.views.formatters import format_step_config
from vgganalyze.render.views.memory import (
    format_peak_location,
    format_verdict,
    get_category_labels,
)

_CATEGORY_COLORS = (
    palette.POOL,
    palette.LINEAR,
    palette.RECURRENT,
    palette.CONV,
    palette.UPSAMPLE,
    palette.LINEAR,
)
_STACKING_ORDER = (0, 2, 1, 3, 5, 4)  # constant categories are at the bottom
_MAX_SNAPSHOTS = 500
_MAX_LIMIT_RATIO = 2  # a limit that is further above the peak would flatten the chart


def draw_memory(
    usage: MemoryUsage, peak_layer: str | None, medium: FigureMedium, title: str | None = None
) -> Figure:
    """`peak_layer` is the result of `describe_peak_layer`, which is the same for every medium."""
    graph, canvas = usage.analysis.graph, Canvas(medium)
    qualifier = " or more" * bool(usage.analysis.uncounted)
    activity = "Training" if usage.config.train else "Running"
    peak = (
        f"{format_bytes(usage.peak_bytes)}{qualifier}, "
        f"{truncate_text(format_peak_location(usage, peak_layer), 110)}"
    )
    model_name = DiagramNames(usage.analysis, {}).model_name
    default_title = f"{activity} {truncate_text(model_name, 60)} peaks at {peak}"
    subtitle = truncate_text(format_step_config(usage.config, graph), 200)
    has_phases = usage.config.train or bool(usage.config.new_tokens)
    names = {
        index: name for index in _STACKING_ORDER if (name := get_category_labels(usage).get(index))
    }
    legend = [
        (f"{name} {format_bytes(usage.peak.breakdown[i])}", _CATEGORY_COLORS[i])
        for i, name in names.items()
    ]
    caption = f"{subtitle[0].upper()}{subtitle[1:]}; the key gives sizes at the peak"
    limit_bytes = _compute_tensor_limit(usage)
    if usage.fit:
        caption += f". Fits: {format_verdict(usage, usage.fit)}"
    if limit_bytes:
        caption += f"; the dashed line is the {format_bytes(limit_bytes)} left for tensors"
    top = canvas.draw_heading(default_title if title is None else title, caption)
    top = draw_legend(canvas, top, legend) + medium.font_size
    bottom = top + max(medium.width * 0.4, 340)
    snapshots = _downsample_snapshots(usage.timeline.snapshots)
    box = canvas.left, top, canvas.right, bottom
    ticks = compute_ticks(max(usage.peak_bytes, limit_bytes) * 1.08, _format_tick, 1024)
    x, y = draw_axes(canvas, box, [], ticks, y_title="Tensor memory", x_range=(0, len(snapshots)))
    levels = [[0] * len(snapshots)]
    for index in names:
        levels.append([n + s.breakdown[index] for n, s in zip(levels[-1], snapshots, strict=True)])
    outlines = [_compute_step_points(x, y, heights) for heights in levels]
    spans = [_get_span_name(usage, snapshot) for snapshot in snapshots]
    for band, (index, name) in enumerate(names.items()):
        lower, upper = outlines[band : band + 2]
        with canvas.group_elements(name):
            canvas.draw_polygon(upper + lower[::-1], _CATEGORY_COLORS[index])
            canvas.draw_line(
                upper, palette.BACKGROUND if band + 1 < len(names) else _CATEGORY_COLORS[index]
            )
        edges = levels[band : band + 2]
        _annotate_band(canvas, x, y, edges, spans if has_phases else [], name, index == 4)
    bottom = draw_span_labels(canvas, x, y.start, spans, "Operators, in running order")
    for _, start, _ in find_runs(spans)[1:] if has_phases else ():
        divider = [(x(start), y.start), (x(start), y(usage.peak_bytes))]
        canvas.draw_line(divider, palette.TEXT, stroke_dasharray="3 5", stroke_width=0.7)
    if limit_bytes:
        line = [(x.start, y(limit_bytes)), (x.end, y(limit_bytes))]
        canvas.draw_line(line, palette.HOTSPOT_TEXT, stroke_dasharray="10 6", stroke_width=2)
    _mark_peak(canvas, x, y, snapshots.index(usage.peak) + 0.5, usage.peak_bytes)
    description = f"A stacked chart of memory over time: {subtitle}."
    return canvas.to_figure(bottom, title or default_title, description)


def describe_peak_layer(usage: MemoryUsage) -> str | None:
    if not usage.peak.node:
        return None
    layer = usage.analysis.layer_by_node[usage.peak.node]
    return DiagramContext(usage.analysis, highlight="none").describe_layers([layer])


def _compute_tensor_limit(usage: MemoryUsage) -> int:
    """The bytes of the capacity that tensors can use, or 0 if no line is drawn for them."""
    if not usage.fit or not usage.fit.batch_limit:
        return 0
    nbytes = usage.fit.capacity.nbytes - usage.fit.batch_limit.reserve_bytes
    return nbytes if 0 < nbytes <= _MAX_LIMIT_RATIO * usage.peak_bytes else 0


def _format_tick(nbytes: float) -> str:
    number, unit = format_bytes(nbytes).split()
    return f"{float(number.replace(',', '')):g} {unit}" if nbytes else "0"


def _downsample_snapshots(snapshots: list[MemorySnapshot]) -> list[MemorySnapshot]:
    """Keep the largest snapshot of each bin. The optimizer's is repeated, to draw it wider."""
    bin_size = -(-len(snapshots) // _MAX_SNAPSHOTS)
    last = snapshots[-1:] if snapshots[-1].phase == "optimizer" else []
    rest = snapshots[: len(snapshots) - len(last)]
    sampled = [
        max(rest[start : start + bin_size], key=lambda snapshot: snapshot.nbytes)
        for start in range(0, len(rest), bin_size)
    ]
    return sampled + last * max(len(sampled) // 12, 1)


def _compute_step_points(x: AxisScale, y: AxisScale, heights: list[int]) -> list[Point]:
    return [(x(i), y(height)) for height, start, stop in find_runs(heights) for i in (start, stop)]


def _annotate_band(
    canvas: Canvas, x: AxisScale, y: AxisScale, edges: list[list[int]], phases: list[str],
    name: str, is_dark: bool,
) -> None:  # fmt: skip
    """Label a band at its thickest point, if `name` fits inside the band and one phase."""
    size = canvas.medium.font_size
    label_steps = int((measure_text(name, size, True) + size) / (x(1) - x(0))) + 1
    thickness = center = middle = 0.0
    lows, highs = edges
    for start in sorted(range(len(lows) - label_steps + 1), key=lambda n: abs(4 * n - len(lows))):
        stop = start + label_steps
        if min(highs[start], highs[stop - 1]) - max(lows[start], lows[stop - 1]) <= thickness:
            continue
        low, high = max(lows[start:stop]), min(highs[start:stop])
        if high - low > thickness and len(set(phases[start:stop])) < 2:
            thickness, middle, center = high - low, (high + low) / 2, start + label_steps / 2
    if y(0) - y(thickness) > 1.4 * size:
        text_color = palette.BACKGROUND if is_dark else palette.TEXT
        canvas.draw_text(x(center), y(middle), name, None, text_color, "middle", True)


def _get_span_name(usage: MemoryUsage, snapshot: MemorySnapshot) -> str:
    if usage.config.train:
        return "forward" if snapshot.phase == "loss" else snapshot.phase
    if usage.config.new_tokens:
        return "decoding (first and last token)" if snapshot.phase == "decode" else "prefill"
    block = usage.analysis.layer_by_node[snapshot.node].block if snapshot.node else ""
    return trim_module_path(block).partition("#")[0]


def _mark_peak(canvas: Canvas, x: AxisScale, y: AxisScale, step: float, nbytes: int) -> None:
    size, text = canvas.medium.font_size, f"peak {format_bytes(nbytes)}"
    half_width = measure_text(text, size, True) / 2
    canvas.draw_circle(
        x(step), y(nbytes), 6, palette.HOTSPOT, stroke=palette.BACKGROUND, stroke_width=2
    )
    center = min(max(x(step), x.start + half_width), canvas.right - half_width)
    canvas.draw_text(
        center, y(nbytes) - 1.15 * size, text, None, palette.HOTSPOT_TEXT, "middle", True
    )
