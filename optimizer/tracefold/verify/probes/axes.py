"""Solves which dynamic axes of the inputs are free, and how the others follow from them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import groupby

from tracefold.ir.graph import Value
from tracefold.shapes import dims
from tracefold.shapes.dims import Atom, Dim
from tracefold.verify.probes.clues import Clues, SizePair
from tracefold.verify.probes.polynomials import evaluate, solutions, substitute

InputAxis = tuple[str, int]  # an input's name, and one of its axes
_CACHE = re.compile("past|cache", re.IGNORECASE)


class Role(Enum):
    """The meaning of a free axis, which decides the sizes that it gets."""

    BATCH = "batch"
    LENGTH = "length"  # a number of tokens, of samples or of pixels
    PAST = "past"  # the length of a key/value cache, which may be 0


class Ties(Enum):
    """A choice of the equations between axes that are kept."""

    ALL = "all"  # also those that are likely, by names and by where sizes meet
    BY_ORDER = "by order"  # those that nodes demand, and that the n-th dynamic axes of all inputs are equal
    DECLARED = "declared"  # those that nodes demand, and that axes of one name are equal
    DEMANDED = "demanded"  # only those that nodes demand


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of an input."""

    value: Value
    index: int
    size: Dim
    name: str | None  # as declared, unless the same input has it twice


def dynamic_axes(clues: Clues, inputs: Sequence[Value]) -> list[Axis]:
    axes = []
    for value in inputs:
        declared, inferred = clues.shapes.declared(value).shape or (), clues.shapes[value].shape or ()
        for index, (name, size) in enumerate(zip(declared, inferred, strict=False)):
            if not isinstance(name, int):
                axes.append(Axis(value, index, size, name if declared.count(name) == 1 else None))
    return axes


def _namesakes(axes: Sequence[Axis]) -> Iterator[SizePair]:
    """Yield pairs of axes that have one name, or no name and the same index."""
    first: dict[str | int, Dim] = {}
    for axis in axes:
        yield first.setdefault(axis.name or axis.index, axis.size), axis.size


def _by_order(axes: Sequence[Axis]) -> Iterator[SizePair]:
    """Yield pairs of the n-th dynamic axes of two inputs, as the batch is in [?, ?] and [2, ?, 8]."""
    first: dict[int, Dim] = {}
    for _, own in groupby(axes, lambda axis: axis.value):
        for order, axis in enumerate(own):
            yield first.setdefault(order, axis.size), axis.size


class AxisSystem:
    """The solved equations between dynamic axes. Stronger ones go first, and one that contradicts them is dropped."""

    def __init__(
        self, clues: Clues, axes: Sequence[Axis], fixed: Mapping[InputAxis, int], ties: Ties = Ties.ALL
    ) -> None:
        self.axes = axes
        self._clues, self._fixed = clues, fixed
        self._unknowns = {atom for axis in axes for atom in dims.unknowns(axis.size)}
        self._solved: dict[Atom, Dim] = {}
        for axis in axes:
            if (size := fixed.get((axis.value.name, axis.index))) is not None:
                self._equate(axis.size, size, least=0)
        meeting = [*clues.demanded, *clues.likely] if ties is Ties.ALL else list(clues.demanded)
        for a, b in sorted(meeting, key=lambda pair: -len(dims.unknowns(pair[0] - pair[1]))):
            self._equate(a, b)  # Sums go first: the branch of a decoder that has no cache equates their parts.
        if ties is Ties.ALL:
            for a, b in [*self._masks_over_cache(), *_namesakes(axes)]:
                self._equate(a, b)
        elif ties is Ties.BY_ORDER:
            for a, b in _by_order(axes):
                self._equate(a, b)
        elif ties is Ties.DECLARED:
            for a, b in _namesakes([axis for axis in axes if axis.name]):
                self._equate(a, b)
        for atom in reversed(self._solved):  # A solution has only unknowns that were solved after it.
            self._value(atom)
        self.roles = self._find_roles()

    def _reduced(self, size: Dim) -> Dim:
        return substitute(size, self._value)

    def _value(self, atom: Atom) -> Dim:
        """Return an unknown in terms of those that are still free."""
        if atom not in self._solved:
            return dims.from_atom(atom)
        value = self._solved[atom]
        while any(each in self._solved for each in dims.unknowns(value)):
            value = substitute(value, lambda each: self._solved.get(each, dims.from_atom(each)))
        self._solved[atom] = value
        return value

    def solution(self) -> list[Dim]:
        """Return the size of each axis in terms of the free ones."""
        return [self._reduced(axis.size) for axis in self.axes]

    def _equate(self, a: Dim, b: Dim, least: int = 1) -> None:
        if a == b or not dims.unknowns(a - b) <= self._unknowns:
            return
        for atom, value in solutions(self._reduced(a - b)):
            if evaluate(value, lambda _: 1) >= least:
                self._solved[atom] = value
                return

    def _is_in_cache(self, axis: Axis) -> bool:
        rank = len(self._clues.shapes[axis.value].shape or ())
        return axis.index > 0 and rank >= 3 and bool(_CACHE.search(f"{axis.value.name} {axis.name}"))

    def _masks_over_cache(self) -> Iterator[SizePair]:
        """Yield the equation that a decoder's mask covers the past and the new tokens, going by the inputs' names."""
        pasts = [axis for axis in self.axes if self._is_in_cache(axis) and "encoder" not in axis.value.name]
        lengths = [axis for axis in self.axes if axis.index == 1 and not re.search("past|encoder", axis.value.name)]
        masks = [axis for axis in lengths if "mask" in axis.value.name]
        tokens = [axis for axis in lengths if axis not in masks and not self._is_in_cache(axis)]
        if pasts and masks and not self._is_related(masks[0]):
            yield masks[0].size, pasts[-1].size + (tokens[0].size if tokens else 1)

    def _is_related(self, axis: Axis) -> bool:
        size = self._reduced(axis.size)
        others = (self._reduced(other.size) for other in self.axes if other is not axis)
        return dims.lone_atom(size) is None or size in others

    def _find_roles(self) -> dict[Atom, Role]:
        bearers: dict[Atom, list[Axis]] = {}
        for axis in self.axes:
            size = self._reduced(axis.size)
            for atom in sorted(dims.unknowns(size), key=lambda atom: atom.serial):
                bearers.setdefault(atom, [])
            if lone := dims.lone_atom(size):
                bearers.setdefault(lone, []).append(axis)
        return {atom: self._role(axes) for atom, axes in bearers.items() if not atom.args}

    def _role(self, bearers: list[Axis]) -> Role:
        if bearers and all(self._is_in_cache(axis) and "encoder" not in axis.value.name for axis in bearers):
            return Role.PAST
        for axis in bearers:
            is_first_of_many = axis.index == 0 and len(self._clues.shapes[axis.value].shape or ()) > 1
            if is_first_of_many or "batch" in (axis.name or "").lower():
                return Role.BATCH
        return Role.LENGTH

    def shown_axes(self) -> dict[str, Axis]:
        """Return, by a label, one axis for each that is free or that the user has fixed."""
        shown: dict[object, Axis] = {}
        for axis in sorted(self.axes, key=lambda axis: axis.name is None):
            size = self._reduced(axis.size)
            if dims.lone_atom(size) or (axis.value.name, axis.index) in self._fixed:
                shown.setdefault((axis.name, size) if isinstance(size, int) else size, axis)
        labelled: dict[str, Axis] = {}
        for axis in shown.values():
            label = axis.name if axis.name and axis.name not in labelled else f"{axis.value.name}[{axis.index}]"
            labelled[label] = axis
        return labelled

    def free(self, role: Role) -> list[Atom]:
        return [atom for atom, its_role in self.roles.items() if its_role is role]

    def size(self, size: Dim, free_sizes: Mapping[Atom, int], otherwise: int = 1) -> int:
        """Return any size of the model as a number. An unknown that the inputs do not decide counts as `otherwise`."""
        return evaluate(self._reduced(size), lambda atom: free_sizes.get(atom, otherwise))

    def sizes(self, free_sizes: Mapping[Atom, int]) -> dict[InputAxis, int]:
        return {(axis.value.name, axis.index): self.size(axis.size, free_sizes) for axis in self.axes} | {**self._fixed}
