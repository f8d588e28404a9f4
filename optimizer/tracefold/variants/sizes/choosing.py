"""Chooses the recipe for one constant from what the exports show of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple, TypeVar

import numpy as np

from tracefold.variants.sizes.exports import ConstantSummary, Read
from tracefold.variants.sizes.formulas import Formula, Point, fit
from tracefold.variants.sizes.recipes import Computed, Progression, Recipe, Table
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight

_FIRST_WITH_RANGE = 11
_T = TypeVar("_T")


class Sample(NamedTuple):
    """A constant in one export."""

    point: Point
    summary: ConstantSummary
    weight: Weight | None  # An export that is only remembered has none.


@dataclass
class RecipeChoice:
    """A constant's recipe, and the bounds that it puts on the input sizes."""

    recipe: Recipe
    pinned: set[int] = field(default_factory=set)  # the sizes that must be those of the export whose feeds are used
    limited: set[int] = field(default_factory=set)  # the sizes that must not pass the largest of the exports


class RecipeChooser:
    """Finds the first kind of recipe that explains one constant in all exports."""

    def __init__(self, samples: Sequence[Sample], reads: Sequence[Read], opset: int, may_slice: bool) -> None:
        self._samples, self._reads = samples, reads
        self._is_recent = opset >= _FIRST_WITH_RANGE
        self._may_slice = may_slice and self._is_recent
        self._points = [sample.point for sample in samples]
        self._at_hand = [(sample.point, sample.weight) for sample in samples if sample.weight is not None]
        self._sizes = self._fit([sample.summary.dims for sample in samples])

    def choose(self) -> RecipeChoice:
        summaries = [sample.summary for sample in self._samples]
        has_one_shape = all(list(each.dims) == list(summaries[0].dims) for each in summaries)
        if has_one_shape and len({each.digest for each in summaries}) == 1:
            return RecipeChoice(Table(self._sizes, [None] * len(self._sizes), "baked", summaries[0].digest))
        if has_one_shape and (computed := self._computed()):
            return RecipeChoice(computed)
        if progression := self._progression():
            return RecipeChoice(progression)
        return self._table()

    def _fit(self, rows: Sequence[Sequence[int | None]]) -> list[Formula | None]:
        return [fit(self._points, column) for column in zip(*rows, strict=True)]

    def _computed(self) -> Computed | None:
        rows = _all_or_none([sample.summary.numbers for sample in self._samples])
        if rows is None:
            return None
        formulas = self._fit(rows)
        is_target = all((read.node.op_type, read.place) == ("Reshape", 1) for read in self._reads)
        may_leave_one = is_target and all(min(row) > 0 for row in rows)
        if formulas.count(None) > (1 if may_leave_one else 0):
            return None
        return Computed(self._samples[0].summary.dims, formulas)

    def _progression(self) -> Progression | None:
        rows, sizes = _all_or_none([sample.summary.steps for sample in self._samples]), _all_or_none(self._sizes)
        kinds = {read.holds_coordinates for read in self._reads}
        if rows is None or not self._is_recent or len(kinds) > 1 or len(set(map(len, rows))) > 1:
            return None
        if sizes is None or not all(map(self._may_extend, range(len(sizes)))):
            return None
        columns = zip(*rows, strict=True)
        steps = _all_or_none([fit(self._points, each) if any(each) else Formula.of_number(0) for each in columns])
        if steps is None or not any(step.at(self._points[0]) or step.symbols for step in steps[1:]):
            return None
        return Progression(sizes, steps, kinds.pop())

    def _may_extend(self, axis: int) -> bool:
        """Return whether an axis can be extrapolated: its size has a formula, and shares no symbol with another axis.

        A table over pairs of positions may change its pattern at a distance that no export reaches.
        """
        size, others = self._sizes[axis], [*self._sizes[:axis], *self._sizes[axis + 1 :]]
        return size is not None and all(other is None or size.symbols.isdisjoint(other.symbols) for other in others)

    def _table(self) -> RecipeChoice:
        table = Table(self._sizes, [self._period(axis) for axis in range(len(self._sizes))], "fed")
        cores = [(point, table.core(weight)) for point, weight in self._at_hand]
        if self._predicts_all(table, cores[0][1]):
            return RecipeChoice(Table(table.sizes, table.periods, "baked", cores[0][1].digest()))
        varying = [size for size, period in zip(self._sizes, table.periods, strict=True) if not period]
        if None in varying:
            return RecipeChoice(table, pinned=set(range(len(self._points[0]))))
        symbols = {symbol for size in varying if size for symbol in size.symbols}
        if symbols and self._may_slice and (largest := _largest([core for _, core in cores])):
            return RecipeChoice(Table(table.sizes, table.periods, "sliced", largest=largest), limited=symbols)
        digests = [(sample.point, sample.summary.digest) for sample in self._samples]
        if any(table.periods):
            digests = [(point, core.digest()) for point, core in cores]
        return RecipeChoice(table, pinned=symbols | _possible_dependencies(digests))

    def _period(self, axis: int) -> int | None:
        """Return the length of what an axis of varying size repeats, if some export shows that it does."""
        size = self._sizes[axis]
        if size is None or not size.symbols or not self._may_extend(axis):
            return None
        longest = max((weight for _, weight in self._at_hand), key=lambda weight: weight.dims[axis])
        lengths = [sample.summary.dims[axis] for sample in self._samples]
        for period in range(1, min(lengths) + 1):
            if any(length % period for length in lengths):
                continue
            if all(_repeats(weight.numpy(), axis, period) for _, weight in self._at_hand):
                periods = [period if each == axis else None for each in range(len(self._sizes))]
                table = Table(self._sizes, periods, "fed")
                return period if longest.dims[axis] > period or self._predicts_all(table, table.core(longest)) else None
        return None

    def _predicts_all(self, table: Table, core: Weight) -> bool:
        for _, summary, _ in self._samples:
            whole = Weight.from_array(table.whole(core.numpy(), summary.dims)) if any(table.periods) else core
            if (list(whole.dims), whole.digest()) != (list(summary.dims), summary.digest):
                return False
        return True


def _all_or_none(items: Sequence[_T | None]) -> list[_T] | None:
    present = [item for item in items if item is not None]
    return present if len(present) == len(items) else None


def _repeats(array: Array, axis: int, period: int) -> bool:
    return array.tobytes() == np.roll(array, period, axis).tobytes()


def _largest(cores: Sequence[Weight]) -> Weight | None:
    """Return the table of which each other one is the start."""
    largest = max(cores, key=lambda core: core.size)
    for core in cores:
        start = largest.numpy()[tuple(map(slice, core.dims))]
        if start.shape != core.dims or start.tobytes() != core.numpy().tobytes():
            return None
    return largest


def _possible_dependencies(digests: Sequence[tuple[Point, str]]) -> set[int]:
    """Return the sizes that a constant may depend on, given its digest at some points.

    Its values cannot tell a weight from a scale such as [W, H, W, H]. So a size is ruled out only by two exports that
    differ in it and have the same constant.
    """
    every_size = set(range(len(digests[0][0])))
    equal: list[set[int]] = []  # for each pair of exports with equal constants, the sizes in which they differ
    unequal: list[set[int]] = []
    for (first, ours), (second, theirs) in combinations(digests, 2):
        differing = {symbol for symbol in every_size if first[symbol] != second[symbol]}
        (equal if ours == theirs else unequal).append(differing)
    suspects = every_size.difference(*equal)
    is_weight = set() in unequal  # It differs between exports of one size.
    return suspects if is_weight or all(suspects & differing for differing in unequal) else every_size
