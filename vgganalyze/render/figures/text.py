"""Text measurement, truncation and wrapping, without a font library."""

import re
from functools import lru_cache
from itertools import pairwise

from vgganalyze.formatting import escape_control_characters

# These fonts have identical metrics. vl_convert, which writes PNG and PDF, bundles the last.
FONT = "Arial, Helvetica, 'Liberation Sans', sans-serif"

# Advance widths, in hundredths of the font size.
_REGULAR = {
    23: "'ijl’", 28: "| !,./:;I[\\]ft·", 34: "()-`r{}²", 39: '"*', 50: "^Jcksvxyz",
    56: "≤≥≈#$0123456789?L_abdeghnopqu–", 59: "µ+<=>~×−", 61: "FTZ", 67: "&ABEKPSVXY",
    73: "CDHNRUw", 78: "GOQ", 84: "Mm", 89: "%", 95: "W", 102: "…→@",
}  # fmt: skip
_BOLD = {
    28: "' ,./I\\ijl|·’", 34: "!()-:;[]`ft²", 39: "*r{}", 50: '"z',
    56: "≤≥≈#$0123456789J_aceksvxy–", 59: "µ+<=>^~×−", 61: "?FLTZbdghnopqu", 67: "EPSVXY",
    73: "&ABCDHKNRU", 78: "GOQw", 84: "M", 89: "%m", 95: "W", 100: "…→@",
}  # fmt: skip
_WIDTHS = [{c: n for n, chars in table.items() for c in chars} for table in (_REGULAR, _BOLD)]
_DEFAULT_WIDTH, _CJK_WIDTH = 80, 130  # upper estimates: other alphabets; CJK and emoji
# Line breaks within a label, best first. A numeric range and an index stay whole if they can.
_BREAKS = [
    re.compile(x) for x in (r" |–(?=\D)", r"[._](?=\D)|[a-z](?=[A-Z])", r"[–._×-]|[a-z](?=\d)")
]
_CONV_LABEL = re.compile(r"(\d.*conv), ([\d–]+)( ×[\d,]+|)")


@lru_cache(maxsize=2**12)
def measure_text(text: str, size: float, bold: bool = False) -> float:
    """Return the width of one line of `text` at font size `size`.

    >>> measure_text("conv", 10)
    21.2
    """
    widths, text = _WIDTHS[bold], escape_control_characters(text)
    advances = [widths.get(c) or (_DEFAULT_WIDTH if c < "\u0900" else _CJK_WIDTH) for c in text]
    return sum(advances) * size / 100


def fit_text(text: str, size: float, max_width: float, bold: bool = False) -> str:
    """Return `text`, with its middle replaced by an ellipsis if it exceeds `max_width`.

    >>> fit_text("encoder.layers.11.mlp", 10, 60)
    'encod….mlp'
    """
    text = escape_control_characters(text)
    if measure_text(text, size, bold) <= max_width:
        return text
    for length in range(min(len(text) - 1, int(max_width / size * 4.5)), 0, -1):
        truncated = f"{text[: length - length // 2]}…{text[len(text) - length // 2 :]}"
        if measure_text(truncated, size, bold) <= max_width:
            return truncated
    return "…"


def fit_first_candidate(
    candidates: list[str], size: float, max_width: float, bold: bool = False
) -> str:
    """Return the first of `candidates` within `max_width`, or else the last one, truncated."""
    fitting = (text for text in candidates if measure_text(text, size, bold) <= max_width)
    return next(fitting, None) or fit_text(candidates[-1], size, max_width, bold)


def fit_name(name: str, size: float, max_width: float, bold: bool = False) -> str:
    """Drop leading components of the dotted path `name` until it fits in `max_width`.

    >>> fit_name("features.denseblock1", 10, 70)
    '…denseblock1'
    """
    parts = name.split(".")
    suffixes = ["…" + ".".join(parts[i:]) for i in range(1, min(len(parts), 12))]
    return fit_first_candidate([name, *(s for s in suffixes if len(s) > 5)], size, max_width, bold)


def wrap_label(label: str, size: float, max_width: float, bold: bool = False) -> list[str]:
    """Wrap `label` at a space or dash, or else after a dot or underscore, or within CamelCase.

    >>> wrap_label("SwinTransformerBlock", 10, 80), wrap_label("3×3 conv, 256", 10, 50)
    (['SwinTransformer', 'Block'], ['3×3 conv', '256 ch'])
    """
    rest, lines = escape_control_characters(label), []
    if measure_text(rest, size, bold) > max_width and (conv := _CONV_LABEL.fullmatch(rest)):
        parts = conv[1], f"{conv[2]} ch{conv[3]}"  # a number alone on its line needs a unit
        return [line for part in parts for line in wrap_label(part, size, max_width, bold)]
    while measure_text(rest, size, bold) > max_width and len(rest) > 1:
        length = 1
        while measure_text(rest[: length + 1].rstrip(), size, bold) <= max_width:
            length += 1
        breaks = ([m.end() for m in x.finditer(rest) if m.end() <= length] for x in _BREAKS)
        end = max(next(filter(None, breaks), [length]))
        lines.append(rest[:end].rstrip())
        rest = rest[end:]
    return [*lines, rest] if rest else lines


def measure_longest_word(label: str, size: float, bold: bool = False) -> float:
    """Return the narrowest width at which `wrap_label` breaks `label` only between words."""
    ends = sorted({0, len(label), *(m.end() for x in _BREAKS for m in x.finditer(label))})
    return max(
        (measure_text(label[a:b].rstrip(), size, bold) for a, b in pairwise(ends)), default=0
    )


def wrap_text(
    text: str, size: float, max_width: float, bold: bool = False, max_lines: int = 9
) -> list[str]:
    """Wrap `text` to at most `max_lines`: at " · " if every segment fits, else at spaces."""
    text = escape_control_characters(text)
    segments_fit = all(measure_text(s, size, bold) <= max_width for s in text.split(" · "))
    separator = " · " if segments_fit else " "
    lines: list[str] = []
    for word in (w for s in text.split(separator) for w in wrap_label(s, size, max_width, bold)):
        joined = f"{lines[-1]}{separator}{word}" if lines else word
        if lines and (len(lines) == max_lines or measure_text(joined, size, bold) <= max_width):
            lines[-1] = joined
        else:
            lines.append(word)
    return [fit_text(line, size, max_width, bold) for line in lines]


def wrap_balanced_text(text: str, size: float, max_width: float, bold: bool = False) -> list[str]:
    """Like `wrap_text`, but rebalance two lines if the second is under 40% of `max_width`.

    >>> wrap_balanced_text("one two three four", 10, 70)
    ['one two', 'three four']
    """
    lines = wrap_text(text, size, max_width, bold)
    if len(lines) == 2 and measure_text(lines[1], size, bold) < max_width * 0.4:
        narrower = wrap_text(text, size, measure_text(text, size, bold) * 0.62, bold)
        if " ".join(narrower) == " ".join(lines) and len(narrower) == 2:
            return narrower
    return lines
