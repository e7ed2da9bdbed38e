"""An SVG canvas. The medium sets its width, and the content sets its height."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Literal, NamedTuple

from vgganalyze.formatting import escape_control_characters
from vgganalyze.render.figures import palette
from vgganalyze.render.figures.figure import Figure
from vgganalyze.render.figures.text import FONT, measure_text, wrap_balanced_text, wrap_text

Point = tuple[float, float]
Anchor = Literal["start", "middle", "end"]

MIN_FONT_SIZE = 14  # the minimum font size: 14 px on a slide, 7 pt in print
LINE_HEIGHT = 1.22  # in font sizes


class FigureMedium(NamedTuple):
    """A figure's target layout and font sizes. In print, one unit is 0.5 pt."""

    name: str
    width: int
    margin: int
    font_size: int
    heading_size: int

    @property
    def is_print(self) -> bool:
        return self.name != "slide"

    @property
    def small_size(self) -> int:
        return MIN_FONT_SIZE if self.is_print else MIN_FONT_SIZE + 1


SLIDE = FigureMedium("slide", 1600, 44, 17, 32)
PAGE = FigureMedium("page", 972, 10, MIN_FONT_SIZE, 20)  # 6.75 in
COLUMN = FigureMedium("column", 468, 8, MIN_FONT_SIZE, 18)  # 3.25 in
MEDIA = {medium.name: medium for medium in (SLIDE, PAGE, COLUMN)}

_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"})


def _escape_xml(text: str) -> str:
    return escape_control_characters(text).translate(_ESCAPES)


class Canvas:
    """Extra keywords become SVG attributes. `left` and `right` are the x of the margins."""

    def __init__(self, medium: FigureMedium = SLIDE) -> None:
        self.medium = medium
        self.left, self.right = medium.margin, medium.width - medium.margin
        self.content_width = self.right - self.left
        self.texts: list[str] = []
        self.footnotes: list[str] = []  # that explain what has been drawn
        self._elements: list[str | Canvas] = []

    def draw_rect(self, x: float, y: float, w: float, h: float, fill: str, **attrs: object) -> None:
        self._add_tag("rect", x=x, y=y, width=w, height=h, fill=fill, **attrs)

    def draw_circle(self, x: float, y: float, radius: float, fill: str, **attrs: object) -> None:
        self._add_tag("circle", cx=x, cy=y, r=radius, fill=fill, **attrs)

    def draw_line(
        self, points: Iterable[Point], stroke: str = palette.STROKE, **attrs: object
    ) -> None:
        self._add_tag("polyline", points=_join_points(points), fill="none", stroke=stroke, **attrs)

    def draw_polygon(self, points: Iterable[Point], fill: str, **attrs: object) -> None:
        self._add_tag("polygon", points=_join_points(points), fill=fill, **attrs)

    def draw_path(self, commands: str, stroke: str = palette.STROKE, **attrs: object) -> None:
        self._add_tag("path", d=commands, fill="none", stroke=stroke, **attrs)

    def draw_arrowhead(
        self, tail: Point, tip: Point, fill: str = palette.STROKE, size: float = 8
    ) -> None:
        """Draw an arrowhead at `tip`, pointing away from `tail`."""
        direction = complex(tip[0] - tail[0], tip[1] - tail[1])
        back = direction / (abs(direction) or 1) * size
        corners = [complex(*tip) - back * (1 + k) for k in (0.5j, -0.5j)]
        self.draw_polygon([tip, *((corner.real, corner.imag) for corner in corners)], fill)

    def draw_connector(self, corners: Sequence[Point], head_size: float = 7.5) -> None:
        """Draw an arrow along horizontal and vertical segments, with rounded `corners`."""
        points = [complex(*corner) for corner in corners]
        commands = [f"M{_join_points(corners[:1])}"]
        for before, corner, after in zip(points, points[1:], points[2:], strict=False):
            radius = min(5, abs(corner - before) / 2, abs(after - corner) / 2)
            start, end = _move_toward(corner, before, radius), _move_toward(corner, after, radius)
            curve = _join_points([(corner.real, corner.imag), end])
            commands.append(f"L{_join_points([start])}Q{curve}")
        commands.append(f"L{_join_points([_move_toward(points[-1], points[-2], head_size / 2)])}")
        self.draw_path("".join(commands), palette.MUTED, stroke_width=1.3)
        self.draw_arrowhead(corners[-2], corners[-1], palette.MUTED, head_size)

    def draw_connectors(self, routes: Sequence[Sequence[Point]]) -> float:
        """Draw an arrow along each of `routes`, and return their largest y."""
        for route in routes:
            self.draw_connector(route, 6.5)
        return max((y for route in routes for _, y in route), default=0)

    def draw_hatching(
        self, x: float, y: float, w: float, h: float, stroke: str = palette.BACKGROUND
    ) -> None:
        """Hatch a rectangle. It uses a path, as pattern ids would collide on one HTML page."""
        commands = []
        for offset in range(4, int(w + h), 7):
            x_offsets = max(offset - h, 0), min(offset, w)
            commands.append(f"M{_join_points((x + dx, y + offset - dx) for dx in x_offsets)}")
        if commands:
            self.draw_path("".join(commands), stroke, stroke_width=1.3)

    def draw_hotspot(self, x: float, y: float, w: float, h: float) -> None:
        self.draw_rect(x, y, w, h, palette.HOTSPOT)
        self.draw_hatching(
            x, y, w, h, palette.blend_colors(palette.HOTSPOT, palette.BACKGROUND, 0.65)
        )

    def draw_text(
        self,
        x: float,
        y: float,
        text: str,
        size: float | None = None,
        fill: str = palette.TEXT,
        anchor: Anchor = "start",
        bold: bool = False,
        **attrs: object,
    ) -> float:
        """Draw one line of `text`, centered vertically on `y`. Return its width."""
        size = size or self.medium.font_size
        if text:
            self.texts.append(text)
            markup = _format_attributes(
                x=x, y=y + 0.35 * size, font_size=size, fill=fill, font_weight="bold" * bold,
                text_anchor="" if anchor == "start" else anchor, **attrs,
            )  # fmt: skip
            self._elements.append(f"<text{markup}>{_escape_xml(text)}</text>")
        return measure_text(text, size, bold)

    def draw_lines(
        self, x: float, top: float, lines: Iterable[str], size: float, fill: str = palette.TEXT,
        anchor: Anchor = "start", bold: bool = False, **attrs: object,
    ) -> float:  # fmt: skip
        """Draw `lines` below `top`. Return the bottom y."""
        for line in lines:
            self.draw_text(x, top + LINE_HEIGHT * size / 2, line, size, fill, anchor, bold, **attrs)
            top += LINE_HEIGHT * size
        return top

    def draw_paragraph(
        self, y: float, text: str, size: float | None = None, fill: str = palette.MUTED,
        bold: bool = False,
    ) -> float:  # fmt: skip
        """Draw `text` wrapped between the margins, starting at `y`. Return the bottom y."""
        size = size or self.medium.font_size
        for line in wrap_text(text, size, self.content_width, bold):
            self.draw_text(self.left, y + 0.65 * size, line, size, fill, bold=bold)
            y += 1.3 * size
        return y

    def draw_heading(self, title: str, subtitle: str = "") -> float:
        """Draw `title` with `subtitle` below it. Return the bottom y."""
        medium = self.medium
        y = medium.margin * 0.75
        for line in wrap_balanced_text(title, medium.heading_size, self.content_width, bold=True):
            y = self.draw_paragraph(y, line, medium.heading_size, palette.TEXT, bold=True)
        subtitle_size = medium.font_size + 2 * (not medium.is_print)
        return self.draw_paragraph(y + 2, subtitle, subtitle_size) + medium.font_size

    @contextmanager
    def group_elements(self, tooltip: str = "", **attrs: object) -> Iterator[None]:
        """Wrap the elements drawn in this context in a `<g>`, with an optional `tooltip`."""
        title = f"<title>{_escape_xml(tooltip)}</title>" if tooltip else ""
        self._elements.append(f"<g{_format_attributes(**attrs)}>{title}")
        yield
        self._elements.append("</g>")

    def reserve_background(self) -> Canvas:
        """Return a canvas that renders behind later elements, for a background sized later."""
        self._elements.append(background := Canvas(self.medium))
        return background

    def to_figure(self, bottom: float, title: str, description: str) -> Figure:
        """Return the figure, ending at `bottom`. Screen readers use `title` and `description`."""
        width = self.medium.width
        height = max(round(bottom + self.medium.margin * 0.75), -(-width // 3))
        size = [f"{n / 2:g}pt" if self.medium.is_print else n for n in (width, height)]
        root = _format_attributes(
            xmlns="http://www.w3.org/2000/svg", width=size[0], height=size[1],
            viewBox=f"0 0 {width} {height}", role="img", font_family=FONT,
        )  # fmt: skip
        lines = [
            f"<svg{root}>",
            f"<title>{_escape_xml(title)}</title>",
            f"<desc>{_escape_xml(description)}</desc>",
            f'<rect width="{width}" height="{height}" fill="{palette.BACKGROUND}"/>',
            *self._iter_lines(),
            "</svg>\n",
        ]
        return Figure("\n".join(lines), title)

    def _iter_lines(self) -> Iterator[str]:
        for element in self._elements:
            yield from [element] if isinstance(element, str) else element._iter_lines()

    def _add_tag(self, tag: str, **attrs: object) -> None:
        self._elements.append(f"<{tag}{_format_attributes(**attrs)}/>")


def _format_attributes(**attrs: object) -> str:
    return "".join([
        f' {name.rstrip("_").replace("_", "-")}="{_format_value(value)}"'
        for name, value in attrs.items()
        if value is not None and value != ""
    ])  # fmt: skip


def _format_value(value: object) -> str:
    return _format_number(value) if isinstance(value, int | float) else _escape_xml(str(value))


@lru_cache(maxsize=2**13)
def _format_number(number: float) -> str:
    return f"{round(number, 1) + 0:g}"


def _move_toward(start: complex, target: complex, distance: float) -> Point:
    point = start + (target - start) / (abs(target - start) or 1) * distance
    return point.real, point.imag


def _join_points(points: Iterable[Point]) -> str:
    return " ".join([f"{_format_number(x)},{_format_number(y)}" for x, y in points])
