"""Finds the product or sum of input sizes that explains a number in every export."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations, combinations_with_replacement

Point = Sequence[int]  # the size of each dynamic axis in one export
_MOST_FACTORS, _MOST_SYMBOLS = 3, 6


@dataclass(frozen=True)
class Formula:
    """A sum of products, divided by a number. Each product is a factor and the indices of some sizes."""

    products: Sequence[tuple[int, Sequence[int]]]
    divisor: int = 1

    @staticmethod
    def of_number(number: int) -> Formula:
        return Formula([(number, ())])

    @property
    def symbols(self) -> set[int]:
        return {symbol for _, symbols in self.products for symbol in symbols}

    def at(self, point: Point) -> Fraction:
        return Fraction(sum(factor * _product(symbols, point) for factor, symbols in self.products), self.divisor)


def _product(symbols: Sequence[int], point: Point) -> int:
    return math.prod(point[symbol] for symbol in symbols)


def fit(points: Sequence[Point], numbers: Sequence[int | None]) -> Formula | None:
    """Return the simplest formula that gives each number at its point. A number that is None may be any."""
    known = {(tuple(point), number) for point, number in zip(points, numbers, strict=True) if number is not None}
    if len({number for _, number in known}) <= 1:
        return Formula.of_number(min(known)[1]) if known else None
    pairs = sorted(known)
    return next((each for each in _candidates(pairs) if all(each.at(point) == n for point, n in pairs)), None)


def _candidates(pairs: Sequence[tuple[Point, int]]) -> Iterator[Formula]:
    """Yield formulas, the simplest first. Those with two free numbers need three points, as any two lie on a line."""
    (point, number), count = pairs[0], min(len(pairs[0][0]), _MOST_SYMBOLS)
    degrees = range(1, _MOST_FACTORS + 1)
    monomials = [each for degree in degrees for each in combinations_with_replacement(range(count), degree)]
    ratios = {each: Fraction(number, _product(each, point)) for each in monomials if _product(each, point)}
    yield from (Formula([(ratio.numerator, each)]) for each, ratio in ratios.items() if ratio.denominator == 1)
    for symbol in range(count):
        for sign in (1, -1):
            yield Formula([(sign, [symbol]), (number - sign * point[symbol], ())])
    for first, second in combinations(range(count), 2):
        yield Formula([(1, [first]), (1, [second])])
    for each, ratio in ratios.items():
        if abs(ratio.numerator) == 1:
            yield Formula([(ratio.numerator, each)], ratio.denominator)
    if len(pairs) > 2:
        for each in monomials:
            for offset in dict.fromkeys([(), *combinations(each, len(each) - 1)]):
                yield from _with_two_factors(pairs, each, offset)


def _with_two_factors(pairs: Sequence[tuple[Point, int]], first: Sequence[int], second: Sequence[int]) -> list[Formula]:
    """Return the solution of number = a * first + b * second, only if there are more exports than unknowns."""
    rows = sorted({(_product(first, point), _product(second, point), number) for point, number in pairs})
    if len(rows) < 3:
        return []
    (x1, y1, n1), (x2, y2, n2) = rows[0], rows[-1]
    determinant = x1 * y2 - x2 * y1
    if not determinant:
        return []
    a, b = Fraction(n1 * y2 - n2 * y1, determinant), Fraction(x1 * n2 - x2 * n1, determinant)
    divisor = math.lcm(a.denominator, b.denominator)
    return [Formula([(int(a * divisor), first), (int(b * divisor), second)], divisor)]
