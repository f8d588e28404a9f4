"""Sizes as integers, or as polynomials over unknown sizes. Equal polynomials are equal sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce
from itertools import count
from typing import cast
from weakref import WeakValueDictionary

_MOST_TERMS, _MOST_FACTORS, _MOST_DEPTH = 12, 8, 12
_INT = frozenset([int])
_SERIALS = count()
NAMELESS = "?"


class InvalidNodeError(ValueError):
    """A node's arguments do not fit each other, so it cannot run."""


class MismatchError(InvalidNodeError):
    """A node's sizes do not fit together, so that onnxruntime is sure to refuse it."""


class Atom:
    """A non-negative integer: an unknown, or a function of sizes that no polynomial expresses."""

    __slots__ = ("__weakref__", "args", "depth", "high", "kind", "low", "serial")

    def __init__(self, kind: str, args: tuple[Dim, ...] = (), low: float = 0, high: float = math.inf) -> None:
        self.kind, self.args, self.low, self.high = kind, args, low, high
        self.serial = next(_SERIALS)
        self.depth: int = 1 + max((atom.depth for arg in args for atom in atoms(arg)), default=0)


Monomial = tuple[Atom, ...]
Terms = dict[Monomial, int]


class Sym:
    """A polynomial with at least one atom. Nothing may depend on the order of its terms."""

    __slots__ = ("_hash", "_low", "_tractable", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self._low: float | None = None
        self._tractable: bool | None = None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Sym) and self._hash == other._hash and self.terms == other.terms)

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _dim(terms)

    __radd__ = __add__

    def __mul__(self, other: Dim) -> Dim:
        terms: Terms = {}
        for left, left_factor in self.terms.items():
            for right, right_factor in _terms(other).items():
                monomial = tuple(sorted(left + right, key=id))
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return _dim(terms)

    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        parts = sorted(_show_term(monomial, factor) for monomial, factor in self.terms.items() if monomial)
        if () in self.terms:
            parts.append(str(self.terms[()]))
        return "+".join(parts).replace("+-", "-")


Dim = int | Sym
Shape = tuple[Dim, ...]
_functions: WeakValueDictionary[object, Atom] = WeakValueDictionary()


def _show_term(monomial: Monomial, factor: int) -> str:
    parts = sorted(map(_show_atom, monomial))
    if factor != 1:
        parts.insert(0, str(factor))
    return "*".join(parts)


def _show_atom(atom: Atom) -> str:
    if not atom.args:
        return atom.kind
    if atom.depth > 2:
        return NAMELESS
    shown = list(map(repr, atom.args))
    if atom.kind == "broadcast" and len(set(shown)) == 1:
        return shown[0]
    if atom.kind != "floor":  # The others do not depend on the order of their arguments.
        shown.sort()
    return f"{atom.kind}({','.join(shown)})"


def _terms(dim: Dim) -> Terms:
    if isinstance(dim, Sym):
        return dim.terms
    return {(): dim}


def _dim(terms: Terms) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if any(terms):  # The monomial of a plain number is empty.
        return Sym(terms)
    return terms.get((), 0)


def unknown(name: str = NAMELESS) -> Sym:
    """Return a new size, equal to no other."""
    return from_atom(Atom(name))


def from_atom(atom: Atom) -> Sym:
    return Sym({(atom,): 1})


def lone_atom(dim: Dim) -> Atom | None:
    """Return the atom of a size that is nothing more."""
    if isinstance(dim, Sym) and len(dim.terms) == 1:
        [(monomial, factor)] = dim.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def coefficients(dim: Dim) -> Iterable[int]:
    return _terms(dim).values()


def atoms(dim: Dim) -> Iterable[Atom]:
    return (atom for monomial in _terms(dim) for atom in monomial)


def is_tractable(dim: Dim) -> bool:
    """Return whether a size is simple enough to keep reasoning about."""
    if isinstance(dim, int):
        return True
    if dim._tractable is None:
        small = all(len(monomial) <= _MOST_FACTORS and abs(factor) < 2**62 for monomial, factor in dim.terms.items())
        shallow = all(atom.depth <= _MOST_DEPTH for atom in atoms(dim))
        dim._tractable = small and shallow and len(dim.terms) <= _MOST_TERMS
    return dim._tractable


def _function(kind: str, args: tuple[Dim, ...], low: float, high: float) -> Sym:
    """Return a call of min, max, floor or broadcast. Equal calls are one atom."""
    key: object = (kind, frozenset(args))
    if kind == "floor":
        key = (kind, args)
    return Sym({(_functions.setdefault(key, Atom(kind, args, low, high)),): 1})


def _arguments(dim: Dim, kind: str) -> tuple[Dim, ...]:
    """Return the arguments of a size that is one call of `kind`, or else nothing."""
    atom = lone_atom(dim)
    if atom is None or atom.kind != kind:
        return ()
    return atom.args


def with_arguments(atom: Atom, args: tuple[Dim, ...]) -> Dim:
    """Return the function that an atom stands for, applied to other arguments that equal its own."""
    size: Dim | None = None
    if atom.kind == "min":
        size = minimum(*args)
    elif atom.kind == "max":
        size = maximum(*args)
    elif atom.kind == "floor":
        size = floor_divide(args[0], cast("int", args[1]))
    elif len({arg for arg in args if isinstance(arg, int) and arg != 1}) <= 1:
        size = reduce(broadcast, args)
    if size is None:
        return from_atom(atom)
    return size


def low(dim: Dim) -> float:
    """Return a lower bound."""
    if isinstance(dim, int):
        return dim
    if dim._low is None:
        total: float = 0
        for monomial, factor in dim.terms.items():
            if factor > 0:
                total += factor * math.prod(atom.low for atom in monomial)
            else:
                total += factor * math.prod(atom.high for atom in monomial)
        dim._low = total
    return dim._low


def high(dim: Dim) -> float:
    return -low(-dim)


def at_most(a: Dim, b: Dim) -> bool:
    """Return whether a <= b can be proved."""
    if a == b or low(b - a) >= 0:
        return True
    if any(low(b - argument) >= 0 for argument in _arguments(a, "min")):
        return True
    return any(low(argument - a) >= 0 for argument in _arguments(b, "max"))


def differ(a: Dim, b: Dim) -> bool:
    """Return whether a != b can be proved."""
    return at_most(a + 1, b) or at_most(b + 1, a)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
        if isinstance(result, Sym) and len(result.terms) > _MOST_TERMS**2:
            return unknown()
    return result


def minimum(a: Dim, b: Dim) -> Dim | None:
    """Return min(a, b), or None if that would take an atom that may be negative. `maximum` does likewise."""
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    least = min(low(a), low(b))
    if least >= 0:
        return _function("min", (a, b), least, min(high(a), high(b)))
    return None


def maximum(a: Dim, b: Dim) -> Dim | None:
    if at_most(a, b):
        return b
    if at_most(b, a):
        return a
    least = max(low(a), low(b))
    if least >= 0:
        return _function("max", (a, b), least, max(high(a), high(b)))
    return None


def divide(a: Dim, b: Dim) -> Dim | None:
    """Return a / b if that is a polynomial, given that b is not zero. This is long division."""
    if isinstance(a, int) and isinstance(b, int):
        if b == 0 or a % b != 0:
            return None
        return a // b
    divisor_atoms, divisor_factor = max(_terms(b).items(), key=_term_order)
    quotient: Dim = 0
    remainder = a
    for _ in range(_MOST_TERMS**2):
        if remainder == 0:
            return quotient
        monomial, factor = max(_terms(remainder).items(), key=_term_order)
        rest = list(monomial)
        for atom in divisor_atoms:
            if atom not in rest:
                return None
            rest.remove(atom)
        if divisor_factor == 0 or factor % divisor_factor != 0:
            return None
        term = _dim({tuple(rest): factor // divisor_factor})
        quotient += term
        remainder -= term * b
    return None


def _term_order(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    """Order terms by their degree, and then by their atoms."""
    monomial, _ = term
    return len(monomial), [-id(atom) for atom in monomial]


def factors(dim: Dim) -> list[Dim]:
    """Return sizes of which one must be 0 for `dim` to be."""
    if len(_terms(dim)) > 1:
        return [dim]
    return [from_atom(atom) for atom in atoms(dim) if atom.low == 0]


def vanishes_with(dim: Dim, zero: Dim) -> bool:
    """Return whether a size is sure to be 0 when another is."""
    return dim == zero or all(divide(dim, factor) is not None for factor in factors(zero))


def may_vanish_with(dim: Dim, zero: Dim) -> bool:
    return dim == 0 or (low(dim) <= 0 and not _origins(dim).isdisjoint(_origins(zero)))


def _origins(dim: Dim) -> set[Atom | str]:
    """Return a size's unknowns, by name if they have one. Axes of one name may differ, but are often empty together."""
    return {atom if atom.kind == NAMELESS else atom.kind for atom in unknowns(dim)}


def unknowns(dim: Dim) -> set[Atom]:
    """Return the unknowns that a size is made of, also inside its functions."""
    found: set[Atom] = set()
    for atom in atoms(dim):
        if not atom.args:
            found.add(atom)
        for argument in atom.args:
            found |= unknowns(argument)
    return found


def floor_divide(a: Dim, b: int) -> Dim:
    """Return floor(a / b) for a positive b."""
    whole = _dim({monomial: factor // b for monomial, factor in _terms(a).items()})
    rest = a - whole * b
    if isinstance(rest, int) or high(rest) < b:
        return whole
    return whole + _function("floor", (rest, b), low(rest) // b, math.inf)


def count_steps(distance: Dim, step: int) -> Dim | None:
    """Return the length of range(0, distance, step) for a positive step."""
    length = maximum(distance, 0)
    if length is None:
        return None
    return floor_divide(length + (step - 1), step)


def broadcast(a: Dim, b: Dim) -> Dim:
    """Return the size that two axes broadcast to, given that they can."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):
        raise MismatchError(f"the sizes {a} and {b} do not broadcast")
    if isinstance(a, int):
        return a
    if isinstance(b, int):
        return b
    sizes = dict.fromkeys((*broadcast_parts(a), *broadcast_parts(b)))
    kept = tuple(size for size in sizes if not _is_capped(size, sizes))
    if len(kept) > _MOST_FACTORS:
        return unknown()
    if len(kept) == 1:
        return kept[0]
    return _function("broadcast", kept, min(map(low, kept)), math.inf)


def broadcast_parts(size: Dim) -> tuple[Dim, ...]:
    """Return the sizes that were broadcast to give this one, or else itself."""
    return _arguments(size, "broadcast") or (size,)


def _is_capped(size: Dim, others: Iterable[Dim]) -> bool:
    """Return whether a size is min(n, cap) for an n among the others, as a slice of a table of positions is.

    It is 1 wherever n is, so n alone decides what the two broadcast to.
    """
    arguments = _arguments(size, "min")
    both_orders = zip(arguments, reversed(arguments), strict=True)
    return any(length in others and isinstance(cap, int) and cap >= 1 for length, cap in both_orders)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape != result:
            rank = max(len(result), len(shape))
            result = tuple(map(broadcast, padded(result, rank), padded(shape, rank)))
    return result


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def static(dims: Iterable[Dim | None] | None) -> tuple[int, ...] | None:
    """Return the sizes if all of them are plain integers."""
    if dims is None:
        return None
    sizes = tuple(dims)
    if _INT.issuperset(map(type, sizes)):
        return cast("tuple[int, ...]", sizes)
    return None
