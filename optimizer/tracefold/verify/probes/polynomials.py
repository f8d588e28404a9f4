"""Putting numbers, or other sizes, in place of the unknowns of a symbolic size."""

from __future__ import annotations

from collections.abc import Callable

from tracefold.shapes import dims
from tracefold.shapes.dims import Atom, Dim

Lookup = Callable[[Atom], Dim]


def substitute(size: Dim, lookup: Lookup) -> Dim:
    """Return a size with each unknown replaced. Broadcast sizes are taken to be equal, unless they are numbers."""
    if isinstance(size, int):
        return size
    if lone := dims.lone_atom(size):
        return _substitute_atom(lone, lookup)
    total: Dim = 0
    for monomial, factor in size.terms.items():
        total += dims.product(_substitute_atom(atom, lookup) for atom in monomial) * factor
    return total


def _substitute_atom(atom: Atom, lookup: Lookup) -> Dim:
    if not atom.args:
        return lookup(atom)
    arguments = tuple(substitute(argument, lookup) for argument in atom.args)
    if atom.kind != "broadcast":
        return dims.with_arguments(atom, arguments)
    numbers = dims.static(arguments)
    return arguments[0] if numbers is None else max(numbers)


def evaluate(size: Dim, lookup: Callable[[Atom], int]) -> int:
    number = substitute(size, lookup)
    assert isinstance(number, int)
    return number


def uncapped(size: Dim) -> Dim:
    """Return n for min(n, 512), which is the length of a slice of a table."""
    atom = dims.lone_atom(size)
    if atom is not None and atom.kind == "min" and any(isinstance(argument, int) for argument in atom.args):
        return next(argument for argument in atom.args if not isinstance(argument, int))
    return size


def solutions(difference: Dim) -> list[tuple[Atom, Dim]]:
    """Return each unknown for which `difference == 0` can be solved, with its value. The latest comes first."""
    if isinstance(difference, int):
        return []
    found = []
    for monomial, factor in difference.terms.items():
        if len(monomial) == 1 and abs(factor) == 1 and not monomial[0].args:
            value = dims.from_atom(monomial[0]) - difference * factor
            if monomial[0] not in dims.unknowns(value):
                found.append((monomial[0], value))
    return sorted(found, key=lambda solution: -solution[0].serial)
