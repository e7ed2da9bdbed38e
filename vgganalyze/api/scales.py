"""`scales`: a model's cost at several input sizes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from vgganalyze.analysis.cached_analysis import Analysis
from vgganalyze.analysis.layers import get_known_shape
from vgganalyze.api.figure_result import FigureResult
from vgganalyze.api.loading import ModelLoader
from vgganalyze.api.size_search import find_min_size
from vgganalyze.api.summary import make_json_header
from vgganalyze.config.argument_types import to_list
from vgganalyze.config.digit_groups import normalize_number_list
from vgganalyze.config.options import ModelOptions, Options, parse_options, parse_size
from vgganalyze.errors import InputError
from vgganalyze.formatting import format_shape
from vgganalyze.isolation.status import show_status
from vgganalyze.render.document import Document
from vgganalyze.render.views.formatters import format_inputs
from vgganalyze.render.views.scales import build_scales_document
from vgganalyze.shapes import InputSpec, Shape, replace_axes
from vgganalyze.transforms import apply_edits
from vgganalyze.transforms.head import resize_input
from vgganalyze.vgg.evaluation_protocols import (
    EvaluationProtocols,
    SizeSample,
    is_classifier,
    make_protocols,
    scale_to_crop,
)
from vgganalyze.vgg.paper_results import CROP_SIZE, TEST_SCALES

if TYPE_CHECKING:
    from vgganalyze.render.figures.canvas import FigureMedium
    from vgganalyze.render.figures.figure import Figure

MAX_SIZES = 64
_SIZE_PATTERN = re.compile(r"\d+\s*[xX×]\s*\d+(?![^,;\s])|[^,;\s]+")
Sizes = int | str | Sequence[int | str | Sequence[int]]


class ScalesResult(FigureResult):
    """`samples` has the model at each requested size, and `analysis` at its base size."""

    def __init__(
        self, loader: ModelLoader, analysis: Analysis, sizes: Sequence[Shape] = ()
    ) -> None:
        self._loader, self.analysis = loader, analysis
        inputs, fields = analysis.graph.inputs, analysis.fields
        # Without an image, the size is the length of a sequence: the axis after the batch.
        sequences = (v for v in (*analysis.graph.token_inputs, *inputs) if len(v.shape) > 1)
        varied = fields.image or next(sequences, None)
        if varied is None:
            raise InputError(f"{analysis.graph.title} has no image or sequence to resize.")
        self._dims = fields.dims or (1,)
        self._base_size = tuple(varied.shape[dim] for dim in self._dims)
        self._cache = {self._base_size: SizeSample(self._base_size, analysis)}
        if not sizes and self._base_size == (CROP_SIZE, CROP_SIZE):
            sizes = [(side, side) for side in (CROP_SIZE, *TEST_SCALES)]
        limit = analysis.graph.context_length
        if not (sizes or fields.image) and limit and 4 * self._base_size[0] > limit:
            sizes = sorted({(max(limit * n // 4, 1),) for n in (1, 2, 3, 4)})
        requested = sizes or [tuple(side * n for side in self._base_size) for n in (1, 2, 3, 4)]
        self.samples = tuple(map(self._trace_sample, requested))

    @cached_property
    def least_size(self) -> int | None:
        """The side of the smallest valid square input, or None if none is found."""
        min_side = find_min_size(
            lambda side: self._loader.trace_graph(self._make_options((side,))), max(self._base_size)
        )
        valid = [s.size[0] for s in self._cache.values() if s.analysis and len(set(s.size)) == 1]
        return min(filter(None, [min_side, *valid]), default=None)

    @cached_property
    def protocols(self) -> EvaluationProtocols | None:
        """The paper's evaluation protocols, or None if the model is not a classifier."""
        if not is_classifier(self.analysis):
            return None
        sides = [scale_to_crop(side, self._base_size[0]) for side in TEST_SCALES]
        return make_protocols(self.analysis, self._analyze_dense(sides))

    def to_dict(self) -> dict[str, Any]:
        protocols = self.protocols
        return {
            **make_json_header(self.analysis.graph),
            "least_size": self.least_size,
            "sizes": list(map(_serialize_sample, self.samples)),
            "protocols": protocols
            and {
                **protocols._asdict(),
                "coverage": [entry._asdict() for entry in protocols.coverage],
                "test_scales": list(protocols.test_scales),
            },
            "uncounted": [item._asdict() for item in self.analysis.uncounted],
        }

    def records(self) -> list[dict[str, Any]]:
        return list(map(_serialize_sample, self.samples))

    def to_document(self) -> Document:
        return build_scales_document(
            self.analysis, self.samples, self.least_size, self.protocols, self._supports_dense
        )

    def _supports_dense(self) -> bool:
        """Whether +dense alone preserves the parameter count at a larger input size."""
        options = self._make_options((2 * self._base_size[0],))
        try:
            dense = self._loader.trace_graph(options, extra_edits=("dense",))
        except InputError:
            return False
        return Analysis(dense).totals.params == self.analysis.totals.params

    def _draw_figure(self, medium: FigureMedium, title: str | None) -> Figure:
        from vgganalyze.render.figures.charts.cost_by_size import draw_cost_by_size

        return draw_cost_by_size(self.analysis, self.samples, medium, title, self.protocols)

    def _broadcast_size(self, size: Shape) -> Shape:
        if len(set(size)) > 1 and len(size) != len(self._dims):
            raise InputError(f"--sizes {size[0]}x{size[1]} needs a 2D image. Pass single numbers.")
        return size if len(size) == len(self._dims) else size[:1] * len(self._dims)

    def _make_options(self, size: Shape) -> Options:
        """Return the options for `size`. Every input that has the base size is resized."""
        size, options = self._broadcast_size(size), self._loader.options
        if len(size) == 2 and not options.inputs and options.example is None:
            return replace(options, size=(size[0], size[1]))
        specs, is_pytorch = [], self.analysis.graph.traits.runtime == "pytorch"
        for value in self.analysis.graph.inputs:
            shape = value.shape
            if tuple(n for dim, n in enumerate(shape) if dim in self._dims) == self._base_size:
                shape = replace_axes(shape, self._dims, size)
            is_keyword = is_pytorch and not re.fullmatch(r"input\d*", value.name)
            specs.append(InputSpec(shape, value.dtype, value.name * is_keyword))
        return replace(options, size=None, example=None, inputs=tuple(specs))

    def _trace_sample(self, size: Shape) -> SizeSample:
        if (size := self._broadcast_size(size)) not in self._cache:
            try:
                with show_status(f"Tracing size {format_shape(size)}"):
                    graph = self._loader.trace_graph(self._make_options(size))
                sample = SizeSample(size, Analysis(graph))
            except InputError as error:  # its lines after the first are hints for a single size
                sample = SizeSample(size, None, str(error).partition("\n")[0])
            self._cache[size] = sample
        return self._cache[size]

    def _analyze_dense(self, sides: list[int]) -> list[Analysis] | None:
        """Apply the same weights to the full image, as convolutions or through a global pool."""
        base = self.analysis
        try:
            dense = apply_edits(base.graph, () if "dense" in base.graph.edits else ("dense",), None)
            shape = base.graph.inputs[0].shape
            shapes = [replace_axes(shape, self._dims, (side, side)) for side in sides]
            return [Analysis(resize_input(dense, shape)) for shape in shapes]
        except InputError:
            runs = [self._trace_sample((side,)).analysis for side in sides]
            matching = [run for run in runs if run and run.totals.params == base.totals.params]
            return matching if len(matching) == len(sides) else None


def scales(
    model: object, *, sizes: Sizes | None = None, **options: Unpack[ModelOptions]
) -> ScalesResult:
    """Compute the cost of `model` at each of `sizes`, a list or a string such as "224,256x320".

    The default is the paper's sizes for a 224-pixel model, and otherwise 1 to 4 times its size,
    or the quarters of a context length that this would exceed.

    >>> result = scales("D")
    >>> result.least_size, result.protocols.dense_macs
    (32, 325263818752)
    """
    parsed_sizes = () if sizes is None else _parse_sizes(sizes)
    loader = ModelLoader(model, parse_options(**options))
    return ScalesResult(loader, Analysis(loader.load_graph()), parsed_sizes)


def _parse_sizes(sizes: Sizes) -> list[Shape]:
    if isinstance(sizes, str):
        items = _SIZE_PATTERN.findall(normalize_number_list(sizes, "--sizes"))
    else:
        items = to_list(sizes)
    if not 0 < len(items) <= MAX_SIZES:
        raise InputError(f"--sizes takes 1 to {MAX_SIZES} sizes, as in 224,256x320, not {sizes!r}.")
    try:
        return list(dict.fromkeys(map(parse_size, items)))
    except InputError as error:
        raise InputError(str(error).replace("--size", "--sizes", 1)) from error


def _serialize_sample(sample: SizeSample) -> dict[str, Any]:
    record: dict[str, Any] = {"size": list(sample.size), "works": not sample.error_message}
    if (analysis := sample.analysis) is None:
        return record | {"problem": sample.error_message}
    graph = analysis.graph
    shape = get_known_shape(graph.outputs[0], graph) if graph.outputs else None
    return record | {
        "input": format_inputs(graph),
        "output_shape": None if shape is None else list(shape),
        **analysis.totals._asdict(),
        "uncounted": " ".join(item.op for item in analysis.uncounted),
    }
