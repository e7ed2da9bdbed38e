"""A transformer as runs of equal blocks, with the boxes before, between and after them."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise

from vgganalyze.analysis.blocks import LayerGroup
from vgganalyze.analysis.cached_analysis import Analysis
from vgganalyze.analysis.layers import Layer
from vgganalyze.graph.core import Graph
from vgganalyze.render.diagram_model.transformer_boxes import (
    BoxGraph,
    FlowBox,
    Sublayer,
    merge_boxes,
)
from vgganalyze.render.figures.diagrams.transformer_roles import (
    CROSS_ATTENTION,
    RoleAssigner,
    describe_box,
)
from vgganalyze.render.figures.labels import format_group_label
from vgganalyze.render.views.formatters import format_unbatched_shape

_MAX_ITEMS = 22
_MAX_SUBLAYERS = 4  # in one block
_PART_SUBJECTS = {"Attention": "The attention layers", "MLPs": "The MLPs", "Experts": "The experts"}


@dataclass(eq=False)
class TransformerBlock:
    """`boxes` read `source`. `stream` has those on the residual stream, ending with the output."""

    source: FlowBox
    boxes: list[FlowBox]
    stream: list[FlowBox]

    @cached_property
    def structure(self) -> Hashable:
        """Equal for blocks of the same roles and wiring, whatever their sizes."""
        indices = {box: index for index, box in enumerate([self.source, *self.boxes])}
        return tuple((box.label, *(indices.get(x, x) for x in box.sources)) for box in self.boxes)

    def can_precede(self, other: TransformerBlock) -> bool:
        """Whether `other` repeats this block, and is all that reads it."""
        return (
            other.source is self.boxes[-1]
            and set(other.source.consumers) <= set(other.boxes)
            and self.structure == other.structure
            and all(a.details == b.details for a, b in zip(self.boxes, other.boxes, strict=True))
        )


@dataclass(eq=False)
class BlockRun:
    """Repeats in series. `heading` is each one's input, and each box stands for all repeats."""

    heading: FlowBox
    block: TransformerBlock
    repeats: int


class TransformerStructure:
    """`items` is empty unless the model's blocks can be folded without changing its wiring.

    `roles` names the layers that have one, and `parts` groups the layers for the cost bars.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.items: list[FlowBox | BlockRun] = []
        self.roles: dict[Layer, str] = {}
        self.parts: dict[str, list[Layer]] = {}
        if not any(layer.kind in ("attention", "matmul") for layer in analysis.layers):
            return
        graph = BoxGraph(analysis)
        sublayers, assigner = graph.find_sublayers(), RoleAssigner(graph)
        for box in graph.boxes:
            describe_box(box)
        for sublayer in sublayers:
            assigner.assign_roles(sublayer)
        if not (blocks := _find_blocks(sublayers)):
            return
        inner = [box for block in blocks for box in block.boxes]
        inner_layers = {layer for box in inner for layer in box.layers}
        self.roles = {x: role for x, role in assigner.roles.items() if x in inner_layers}
        self.roles |= {  # a norm that is written out would be named after its first op
            box.layers[0]: box.label
            for box in graph.boxes
            if box.kind == "norm" and box.has_op("mean")
        }
        outer = [box for box in graph.boxes if inner_layers.isdisjoint(box.layers)]
        is_ordered = all(
            graph.indices[x] < graph.indices[b] for b in graph.boxes for x in b.sources
        )
        if is_ordered and all(len(block.stream) <= 2 * _MAX_SUBLAYERS for block in blocks):
            self._fold_model(graph, blocks, outer)

    def format_label(self, group: LayerGroup) -> str:
        """Name `group` by its role, if it is one layer with the same role in each repeat."""
        roles = {self.roles.get(layer, "") for layer in group.layers}
        return (not group.children and len(roles) == 1 and roles.pop()) or format_group_label(group)

    def find_largest_part(self) -> tuple[list[Layer], str] | None:
        """Return the weighted layers and name of the part with most parameters, if it has one."""
        sizes = {name: sum(x.params for x in layers) for name, layers in self.parts.items()}
        name = max(sizes, key=sizes.__getitem__, default="")
        if name == "Embedding":
            largest = max(self.parts[name], key=lambda layer: layer.params)
            for box in self.items:
                if isinstance(box, FlowBox) and box.kind == "embedding" and largest in box.layers:
                    return [largest], f"The {box.label.lower()}"
        if name not in _PART_SUBJECTS:
            return None
        layers = [x for x in self.parts[name] if x.params or x.macs]
        return layers, _PART_SUBJECTS[name]

    def find_role(self, key: str) -> tuple[list[Layer], str] | None:
        """Return the layers whose role is `key` in lower case, and the role's name."""
        layers = [layer for layer, role in self.roles.items() if role.lower() == key]
        return (layers, self.roles[layers[0]]) if layers else None

    def _fold_model(
        self, graph: BoxGraph, blocks: list[TransformerBlock], outer: list[FlowBox]
    ) -> None:
        for block in blocks:
            if any(not set(x.consumers) <= set(block.boxes) for x in block.boxes[:-1]):
                return
        runs = [[blocks[0]]]
        for previous, block in pairwise(blocks):
            if previous.can_precede(block):
                runs[-1].append(block)
            else:
                runs.append([block])
        items = {graph.indices[run[-1].boxes[-1]]: _fold_blocks(run) for run in runs}
        _name_runs(list(items.values()), graph.analysis.graph)
        indexed: dict[int, FlowBox | BlockRun] = {graph.indices[box]: box for box in outer} | items
        for is_run, group in groupby(
            (indexed[index] for index in sorted(indexed)), lambda x: isinstance(x, BlockRun)
        ):
            members = list(group)
            boxes = [box for box in members if isinstance(box, FlowBox)]
            is_first = not self.items
            is_last = bool(boxes) and graph.indices[boxes[0]] > max(items)
            self.items += members if is_run else _simplify_boxes(boxes, is_first, is_last)
        if len(self.items) > _MAX_ITEMS or any(box.kind == "attention" for box in outer):
            self.items = []
            return
        analysis = graph.analysis
        for layer in sorted(analysis.layers, key=lambda x: analysis.parts.get(x) == "other"):
            part = analysis.parts.get(layer, "other")
            self.parts.setdefault("MLPs" if part == "mlp" else part.capitalize(), []).append(layer)


def _find_blocks(sublayers: Sequence[Sublayer]) -> list[TransformerBlock]:
    """A block starts with self-attention, and has the sublayers that follow it directly."""
    blocks: list[TransformerBlock] = []
    for sublayer, following in zip(sublayers, [*sublayers[1:], None], strict=False):
        stream, branch, add = sublayer
        if any(box.kind == "attention" and box.label != CROSS_ATTENTION for box in branch):
            blocks.append(TransformerBlock(stream, [], []))
        elif not blocks or blocks[-1].boxes[-1] is not stream:
            continue
        block, norms = blocks[-1], [box for box in add.consumers if box.kind == "norm"]
        is_post_norm = add.consumers == norms[:1] and (
            (following and following.stream in norms) or any(x.kind == "norm" for x in block.stream)
        )
        block.stream += [add, *norms] if is_post_norm else [add]
        block.boxes += [*branch, add, *norms] if is_post_norm else [*branch, add]
    return blocks


def _fold_blocks(blocks: Sequence[TransformerBlock]) -> BlockRun:
    """Make the last of `blocks` stand for all, so that the boxes that read it need no change."""
    last, count = blocks[-1], len(blocks)
    layers = [layer for block in blocks for box in block.boxes for layer in box.layers]
    heading = FlowBox("heading", layers, [blocks[0].source])
    for *earlier, box in zip(*(block.boxes for block in blocks), strict=True):
        repeats = [*earlier, box]
        counts = Counter(variant for repeat in repeats for variant in repeat.variants)
        box.variants = [
            variant if n == count or variant == "tied weights" else f"{variant} in {n} of {count}"
            for variant, n in counts.items()
        ]
        box.layers = [layer for repeat in repeats for layer in repeat.layers]
        box.sources = [heading if source is last.source else source for source in box.sources]
    return BlockRun(heading, last, count)


def _name_runs(runs: Sequence[BlockRun], graph: Graph) -> None:
    def has_label(run: BlockRun, label: str) -> bool:
        return any(box.label.startswith(label) for box in run.block.boxes)

    names = ["Block"] * len(runs)
    for label, name, other in (
        (CROSS_ATTENTION, "Decoder", "Encoder"),
        ("Experts", "MoE", "Dense"),
    ):
        if len({has_label(run, label) for run in runs}) > 1:
            names = [f"{name if has_label(run, label) else other} block" for run in runs]
            break
    for index, (run, name) in enumerate(zip(runs, names, strict=True), 1):
        name = name if names.count(name) == 1 else f"Stage {index} block"
        run.heading.label = name + f" ×{run.repeats:,}" * (run.repeats > 1)
        run.heading.details = [format_unbatched_shape(run.heading.layers[-1].output_shape, graph)]


def _simplify_boxes(boxes: list[FlowBox], is_first: bool, is_last: bool) -> list[FlowBox]:
    """Name the output head, and merge a chain between two stages into one box."""
    for box in boxes:
        if is_last and box.kind == "linear" and not box.consumers:
            box.label = "Output head"
    is_chain = all(a.consumers == [b] and b.sources == [a] for a, b in pairwise(boxes))
    products = [box for box in boxes if box.products]
    if is_first or is_last or not is_chain or not products or not boxes[1:]:
        return boxes
    steps = [box.details[0] if box.kind == "linear" else box.label for box in boxes]
    is_merging = boxes[0].has_op("concat") and len(boxes[0].sources) == 1
    merged = merge_boxes(boxes, "Patch merging" if is_merging else "Transition", steps)
    merged.kind = products[0].kind
    return [merged]
