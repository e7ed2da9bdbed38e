"""Integers that record the expression that computed them, such as an op's cost formula."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Self

_SUM, _PRODUCT, _ATOM = range(3)


class IntExpr(int):
    """
    >>> size = (IntExpr(224) + 2 - 3) // 2 + 1
    >>> size, size.text
    (112, '⌊(224 + 2 − 3) ÷ 2⌋ + 1')
    """

    text: str
    precedence: int

    def __new__(cls, value: int, text: str = "", precedence: int = _ATOM) -> Self:
        instance = super().__new__(cls, value)
        instance.text, instance.precedence = text or f"{value:,}", precedence
        return instance

    def parenthesize(self) -> IntExpr:
        """Wrap the expression in parentheses, unless it is atomic."""
        return self if self.precedence == _ATOM else IntExpr(self, f"({self.text})")

    def __add__(self, other: int) -> IntExpr:
        return IntExpr(int(self) + int(other), f"{self.text} + {_to_expr(other).text}", _SUM)

    def __radd__(self, other: int) -> IntExpr:
        return IntExpr(other) + self if other else self  # sum() starts from 0

    def __sub__(self, other: int) -> IntExpr:
        text = f"{self.text} − {_to_expr(other).parenthesize().text}"
        return IntExpr(int(self) - int(other), text, _SUM)

    def __mul__(self, other: int) -> IntExpr:
        right = _to_expr(other)
        is_chain = self.precedence == _PRODUCT and right.precedence == _ATOM
        text = f"{(self if is_chain else self.parenthesize()).text}×{right.parenthesize().text}"
        return IntExpr(int(self) * int(other), text, _PRODUCT)

    def __rmul__(self, other: int) -> IntExpr:
        return self if other == 1 else IntExpr(other) * self  # prod() starts from 1

    def __floordiv__(self, other: int) -> IntExpr:
        text = f"⌊{self.parenthesize().text} ÷ {_to_expr(other).parenthesize().text}⌋"
        return IntExpr(int(self) // int(other), text)


_make_atom = lru_cache(maxsize=2**10, typed=True)(IntExpr)


def to_exprs(numbers: Iterable[int]) -> tuple[IntExpr, ...]:
    return tuple(map(_make_atom, numbers))


def format_expr(number: int) -> str:
    """
    >>> format_expr(IntExpr(3) * 500), format_expr(IntExpr(3))
    ('3×500 = 1,500', '3')
    """
    text, value = _to_expr(number).text, f"{number:,}"
    return value if text == value else f"{text} = {value}"


def _to_expr(number: int) -> IntExpr:
    return number if isinstance(number, IntExpr) else _make_atom(number)
