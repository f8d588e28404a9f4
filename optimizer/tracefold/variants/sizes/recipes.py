"""The ways in which a program gets a constant of the exports: from the input sizes, from a table, or from its feeds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tracefold.ir.graph import Value
from tracefold.variants.sizes.builder import SizeBuilder
from tracefold.variants.sizes.exports import ConstantSummary
from tracefold.variants.sizes.formulas import Formula, Point
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight


def _predict(formulas: Sequence[Formula | None], point: Point, numbers: Sequence[int | None]) -> bool:
    """Return whether formulas give these numbers at a point. None, on either side, agrees with anything."""
    pairs = zip(formulas, numbers, strict=False)
    return len(formulas) == len(numbers) and all(f is None or n is None or f.at(point) == n for f, n in pairs)


@dataclass
class Computed:
    """A few integers, each with a formula. In the target of a Reshape, one may have none and be left to the runtime."""

    dims: Sequence[int]
    formulas: Sequence[Formula | None]

    def explains(self, summary: ConstantSummary, weight: Weight, point: Point) -> bool:
        if summary.numbers is None or list(summary.dims) != list(self.dims):
            return False
        return _predict(self.formulas, point, summary.numbers)

    def build(self, b: SizeBuilder, name: str, weight: Weight) -> Value:
        vector = b.vector([formula or Formula.of_number(-1) for formula in self.formulas])
        if len(self.dims) != 1:
            vector = b.Reshape(vector, list(self.dims))
        return b.cast(vector, weight.dtype)


@dataclass
class Progression:
    """A table of integers that count up evenly. `steps` are laid out as in `progressions.Steps`."""

    sizes: Sequence[Formula]
    steps: Sequence[Formula]
    holds_coordinates: bool

    def explains(self, summary: ConstantSummary, weight: Weight, point: Point) -> bool:
        has_steps = summary.steps is not None and _predict(self.steps, point, summary.steps)
        return has_steps and _predict(self.sizes, point, summary.dims)

    def build(self, b: SizeBuilder, name: str, weight: Weight) -> Value:
        width = weight.dims[-1] if self.holds_coordinates else 1
        first, *steps = (self.steps[start : start + width] for start in range(0, len(self.steps), width))
        table = b.vector(first)
        for axis, step in enumerate(steps):
            counted = b.Range(b.const(0, np.int64), b.Squeeze(b.formula(self.sizes[axis])), b.const(1, np.int64))
            along_axis = [-1 if each == axis else 1 for each in range(len(self.sizes))]
            table = b.Add(table, b.Mul(b.Reshape(counted, along_axis), b.vector(step)))
        return b.cast(table, weight.dtype)


@dataclass
class Table:
    """A constant that is stored or fed as a core, which is repeated along the axes that have a period."""

    sizes: Sequence[Formula | None]
    periods: Sequence[int | None]
    source: Literal["baked", "sliced", "fed"]
    digest: str = ""  # of a baked core
    largest: Weight | None = None  # the core that a sliced one is the start of

    def core(self, weight: Weight) -> Weight:
        if not any(self.periods):
            return weight
        return Weight.from_array(weight.numpy()[tuple(slice(period) for period in self.periods)])

    def whole(self, core: Array, dims: Sequence[int]) -> Array:
        return np.tile(core, [size // period if period else 1 for size, period in zip(dims, self.periods, strict=True)])

    def explains(self, summary: ConstantSummary, weight: Weight, point: Point) -> bool:
        if not _predict(self.sizes, point, summary.dims):
            return False
        core = self.core(weight)
        if any(self.periods) and Weight.from_array(self.whole(core.numpy(), weight.dims)).digest() != weight.digest():
            return False
        return self.source != "baked" or core.digest() == self.digest

    def build(self, b: SizeBuilder, name: str, weight: Weight) -> Value:
        core = self.core(weight)
        fixed = [
            size if period or (formula and not formula.symbols) else None
            for size, period, formula in zip(core.dims, self.periods, self.sizes, strict=True)
        ]
        if self.source == "fed":
            value = b.feed(name, core, fixed)
        else:
            value = b.const(self.largest or core)
            value.name = name
        if self.source == "sliced":
            ends = {axis: formula for axis, formula in enumerate(self.sizes) if formula and fixed[axis] is None}
            value = b.Slice(value, [0] * len(ends), b.vector(list(ends.values())), list(ends))
        if not any(self.periods):
            return value
        repeats = b.vector([_repeats(size, period) for size, period in zip(self.sizes, self.periods, strict=True)])
        return b.Expand(value, repeats) if set(self.periods) <= {None, 1} else b.Tile(value, repeats)


def _repeats(size: Formula | None, period: int | None) -> Formula:
    if size is None or period is None:
        return Formula.of_number(1)
    if all(factor % period == 0 for factor, _ in size.products):
        return Formula([(factor // period, symbols) for factor, symbols in size.products], size.divisor)
    return Formula(size.products, size.divisor * period)


Recipe = Computed | Progression | Table
