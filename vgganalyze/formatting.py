"""Formats counts, byte sizes, percentages, shapes and lists for all outputs."""

import re
from collections.abc import Iterable, Sequence

_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def _format_with_unit(number: float, base: int, units: Sequence[str]) -> str:
    """Format `number` to three significant digits, in the largest unit that keeps it >= 1."""
    power = 0
    while abs(number) >= base - 0.5 and power < len(units) - 1:
        number /= base
        power += 1
    decimals = 0 if power == 0 or abs(number) >= 99.95 else 1 if abs(number) >= 9.995 else 2
    return f"{number:,.{decimals}f} {units[power]}".rstrip()


def format_count(count: float) -> str:
    """
    >>> format_count(15_470_264_320), format_count(999_999), format_count(12)
    ('15.5 G', '1.00 M', '12')
    """
    return _format_with_unit(count, 1000, ("", "k", "M", "G", "T", "P", "E"))


def format_bytes(nbytes: float) -> str:
    """
    >>> format_bytes(26_292_224), format_bytes(40)
    ('25.1 MiB', '40 B')
    """
    return _format_with_unit(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"))


def format_seconds(seconds: float) -> str:
    """
    >>> format_seconds(0.001234), format_seconds(0.0009999), format_seconds(1500), format_seconds(0)
    ('1.23 ms', '1.00 ms', '1,500 s', '0 s')
    """
    return _format_with_unit(seconds * 1e9, 1000, ("ns", "µs", "ms", "s")) if seconds else "0 s"


def format_rate(rate: float, unit: str) -> str:
    """
    >>> format_rate(82.6e12, "FLOP/s"), format_rate(936e9, "B/s")
    ('82.6 TFLOP/s', '936 GB/s')
    """
    return _format_with_unit(rate, 1000, [prefix + unit for prefix in ("", *"kMGTPE")])


def format_lower_bound(text: str, value: int, is_partial: bool) -> str:
    """Mark `text`, the formatted `value`, as a lower bound if `is_partial`.

    >>> format_lower_bound("12", 12, True), format_lower_bound("0", 0, True)
    ('≥12', '?')
    """
    return text if not is_partial else f"≥{text}" if value else "?"


def compute_fraction(part: float, total: float) -> float:
    """Return `part / total`, or 0 if `total` is 0."""
    return part / total if total else 0.0


def format_percent(fraction: float, decimals: int = 1) -> str:
    """Format `fraction` as a percentage, without rounding any other value to 0% or 100%.

    >>> format_percent(0.7427), format_percent(0.00001), format_percent(0.99999), format_percent(0)
    ('74.3%', '<0.1%', '>99.9%', '0%')
    """
    resolution = 10.0**-decimals
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    if 0 < fraction * 100 < resolution / 2:
        return f"<{resolution:.{decimals}f}%"
    if 100 - resolution / 2 <= fraction * 100 < 100:
        return f">{100 - resolution:.{decimals}f}%"
    return f"{fraction:,.{decimals}%}"


def format_relative_difference(count: int, reference: int) -> str:
    """
    >>> format_relative_difference(27, 49), format_relative_difference(49, 27)
    ('45% fewer', '81% more')
    >>> format_relative_difference(38_592, 4_800)
    '8.0 times as many'
    """
    if count == reference:
        return "as many"
    if count >= 2 * reference:
        return f"{count / reference:,.1f} times as many"
    change = abs(count - reference) / reference
    percentage = format_percent(change, 0 if change >= 0.01 else 1)
    return f"{percentage} {'more' if count > reference else 'fewer'}"


def format_comparison(count: int, reference: int, noun: str) -> str:
    """
    >>> format_comparison(27, 49, "weights"), format_comparison(9, 3, "MACs")
    ('45% fewer weights than', '3.0 times as many MACs as')
    """
    difference = format_relative_difference(count, reference)
    return f"{difference} {noun} {'as' if difference.endswith('many') else 'than'}"


def format_shape(shape: Iterable[object]) -> str:
    """
    >>> format_shape((64, 224, 224)), format_shape(())
    ('64×224×224', 'scalar')
    """
    return "×".join(map(str, shape)) or "scalar"


def format_plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Sequence[str], conjunction: str = "and") -> str:
    """
    >>> format_list(["a", "b", "c"])
    'a, b and c'
    """
    return (
        f"{', '.join(items[:-1])} {conjunction} {items[-1]}" if len(items) > 1 else "".join(items)
    )


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def escape_control_characters(text: str) -> str:
    r"""Escape control characters, which a terminal would interpret and XML would reject.

    >>> escape_control_characters("a\x1b[31m")
    'a\\x1b[31m'
    """
    if text.isprintable():  # three times as quick as the search
        return text
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
