"""Sizes that are known to be equal, each written as the simplest of them."""

from __future__ import annotations

import math

from tracefold.shapes import dims
from tracefold.shapes.dims import Atom, Dim, Sym


class Equalities:
    """Substitutions that rewrite each size as the simplest one that is known to equal it."""

    def __init__(self) -> None:
        self._replacements: dict[Atom, Dim] = {}
        self._simplified: dict[Sym, Dim] = {}

    def __len__(self) -> int:
        return len(self._replacements)

    def equate(self, a: Dim, b: Dim) -> None:
        """Note that two sizes are equal. It is of use if the more complex is one atom, times a common number."""
        a, b = self.simplify(a), self.simplify(b)
        if a == b:
            return
        simple, complex_ = sorted(_without_common_factor(a, b), key=_complexity)
        atom = dims.lone_atom(complex_)
        if atom is None or _complexity(simple) == _complexity(complex_) or dims.low(simple) < atom.low:
            return
        self._replacements[atom] = simple
        self._simplified = {}  # What was simplified with other replacements is stale, here and below.
        self._replacements = {old: self.simplify(new) for old, new in self._replacements.items()}
        self._simplified = {}

    def simplify(self, size: Dim) -> Dim:
        if isinstance(size, int) or not self._replacements:
            return size
        if size not in self._simplified:
            terms = (dims.product(map(self._replace, term)) * factor for term, factor in size.terms.items())
            self._simplified[size] = sum(terms)
        return self._simplified[size]

    def _replace(self, atom: Atom) -> Dim:
        if atom in self._replacements:
            return self._replacements[atom]
        arguments = tuple(map(self.simplify, atom.args))
        if atom.kind == "broadcast":
            arguments = self._without_absorbed(arguments)
        if arguments == atom.args:
            return dims.from_atom(atom)
        size = dims.with_arguments(atom, arguments)
        rebuilt = dims.lone_atom(size)
        if rebuilt is None:
            return size
        return self._replacements.get(rebuilt, size)

    def _without_absorbed(self, sizes: tuple[Dim, ...]) -> tuple[Dim, ...]:
        """Simplify a broadcast's arguments: if broadcast(a, b) is a, then broadcast(a, b, c) is broadcast(a, c)."""
        for atom, simple in self._replacements.items():
            if atom.kind == "broadcast" and atom.args and set(atom.args) <= set(sizes):
                sizes = (simple, *(size for size in sizes if size not in atom.args))
        return sizes


def _without_common_factor(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Divide two sizes by their common number. No unknown is cancelled: n * a == n * b says nothing where n is 0."""
    common = math.gcd(*dims.coefficients(a), *dims.coefficients(b))
    return dims.floor_divide(a, common), dims.floor_divide(b, common)


def _complexity(size: Dim) -> tuple[list[tuple[bool, int]], int]:
    """Return a sort key: numbers first, then what is made of named input axes, then of the earliest other unknowns."""
    ages = sorted(((atom.kind == dims.NAMELESS, atom.serial) for atom in dims.unknowns(size)), reverse=True)
    return ages, max((atom.depth for atom in dims.atoms(size)), default=0)
