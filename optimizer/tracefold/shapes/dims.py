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


class MismatchError(ValueError):
    """Sizes that do not fit together, so that onnxruntime is sure to refuse the node."""


class InvalidNodeError(ValueError):
    """A node's arguments do not fit each other, so it cannot run."""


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
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right, key=id))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _dim(terms)

    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        parts = ["*".join([str(f)] * (f != 1 or not m) + sorted(map(_show, m))) for m, f in self.terms.items()]
        return "+".join(sorted(parts, key=lambda part: (part.lstrip("-").isdigit(), part))).replace("+-", "-")


Dim = int | Sym
Shape = tuple[Dim, ...]
_functions: WeakValueDictionary[object, Atom] = WeakValueDictionary()


def _show(atom: Atom) -> str:
    if not atom.args or atom.depth > 2:
        return "?" if atom.args else atom.kind
    shown = list(map(repr, atom.args))
    if atom.kind == "broadcast" and len(set(shown)) == 1:
        return shown[0]
    return f"{atom.kind}({','.join(shown if atom.kind == 'floor' else sorted(shown))})"


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Sym) else {(): dim}


def _dim(terms: Terms) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Sym(terms) if any(terms) else terms.get((), 0)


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
        dim._tractable = small and len(dim.terms) <= _MOST_TERMS and all(a.depth <= _MOST_DEPTH for a in atoms(dim))
    return dim._tractable


def _function(kind: str, args: tuple[Dim, ...], low: float, high: float) -> Sym:
    key = (kind, args if kind == "floor" else frozenset(args))
    return Sym({(_functions.setdefault(key, Atom(kind, args, low, high)),): 1})


def _arguments(dim: Dim, kind: str) -> tuple[Dim, ...]:
    """Return the arguments of a size that is one call of `kind`, or else nothing."""
    atom = lone_atom(dim)
    return atom.args if atom is not None and atom.kind == kind else ()


def with_arguments(atom: Atom, args: tuple[Dim, ...]) -> Dim:
    """Return a function of other sizes, which are equal to its own."""
    size: Dim | None = None
    if atom.kind == "min":
        size = minimum(*args)
    elif atom.kind == "max":
        size = maximum(*args)
    elif atom.kind == "floor":
        size = floor_divide(args[0], cast("int", args[1]))
    elif len({arg for arg in args if isinstance(arg, int) and arg != 1}) <= 1:
        size = reduce(broadcast, args)
    return from_atom(atom) if size is None else size


def low(dim: Dim) -> float:
    """Return a lower bound."""
    if isinstance(dim, int):
        return dim
    if dim._low is None:
        dim._low = sum(f * math.prod(a.low if f > 0 else a.high for a in term) for term, f in dim.terms.items())
    return dim._low


def high(dim: Dim) -> float:
    return -low(-dim)


def at_most(a: Dim, b: Dim) -> bool:
    """Return whether a <= b can be proved."""
    if a == b or low(b - a) >= 0:
        return True
    return any(low(b - x) >= 0 for x in _arguments(a, "min")) or any(low(x - a) >= 0 for x in _arguments(b, "max"))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
        if isinstance(result, Sym) and len(result.terms) > _MOST_TERMS**2:
            return unknown()
    return result


def minimum(a: Dim, b: Dim) -> Dim | None:
    if at_most(a, b) or at_most(b, a):
        return a if at_most(a, b) else b
    least = min(low(a), low(b))
    return _function("min", (a, b), least, min(high(a), high(b))) if least >= 0 else None


def maximum(a: Dim, b: Dim) -> Dim | None:
    if at_most(a, b) or at_most(b, a):
        return b if at_most(a, b) else a
    least = max(low(a), low(b))
    return _function("max", (a, b), least, max(high(a), high(b))) if least >= 0 else None


def divide(a: Dim, b: Dim) -> Dim | None:
    """Return a / b if that is a polynomial, given that b is not zero."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    divisors, remaining = _terms(b), a
    quotient: Dim = 0

    def rank(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
        return len(term[0]), [-id(atom) for atom in term[0]]

    lead, divisor = max(divisors.items(), key=rank)
    for _ in range(_MOST_TERMS**2):
        if remaining == 0:
            return quotient
        monomial, factor = max(_terms(remaining).items(), key=rank)
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if not divisor or factor % divisor:
            return None
        step = _dim({tuple(rest): factor // divisor})
        quotient, remaining = quotient + step, remaining - step * b
    return None


def factors(dim: Dim) -> list[Dim]:
    """Return sizes of which one must be 0 for `dim` to be."""
    return [dim] if len(_terms(dim)) > 1 else [Sym({(atom,): 1}) for atom in atoms(dim) if not atom.low]


def vanishes_with(dim: Dim, zero: Dim) -> bool:
    """Return whether a size is sure to be 0 when another is."""
    return dim == zero or all(divide(dim, factor) is not None for factor in factors(zero))


def may_vanish_with(dim: Dim, zero: Dim) -> bool:
    return dim == 0 or (low(dim) <= 0 and not _origins(dim).isdisjoint(_origins(zero)))


def _origins(dim: Dim) -> set[Atom | str]:
    """Axes of one name need not be equal, but they are often empty together."""
    return {atom if atom.kind == NAMELESS else atom.kind for atom in unknowns(dim)}


def unknowns(dim: Dim) -> set[Atom]:
    return {base for atom in atoms(dim) for base in (set().union(*map(unknowns, atom.args)) or {atom})}


def floor_divide(a: Dim, b: int) -> Dim:
    """Return floor(a / b) for a positive b."""
    whole = _dim({monomial: factor // b for monomial, factor in _terms(a).items()})
    rest = a - whole * b
    if isinstance(rest, int) or high(rest) < b:
        return whole
    return whole + _function("floor", (rest, b), low(rest) // b, math.inf)


def broadcast(a: Dim, b: Dim) -> Dim:
    """Return the size that two axes broadcast to, given that they can."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):
        raise MismatchError(f"the sizes {a} and {b} do not broadcast")
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    sizes = dict.fromkeys((*broadcast_parts(a), *broadcast_parts(b)))
    # min(n, c) is 1 where n is, so n decides: the usual slice of a table of positions.
    kept = tuple(size for size in sizes if not _is_capped(size, sizes))
    if len(kept) > _MOST_FACTORS:
        return unknown()
    return kept[0] if len(kept) == 1 else _function("broadcast", kept, min(map(low, kept)), math.inf)


def broadcast_parts(size: Dim) -> tuple[Dim, ...]:
    """Return the sizes that were broadcast to give this one, or else itself."""
    return _arguments(size, "broadcast") or (size,)


def _is_capped(size: Dim, others: Iterable[Dim]) -> bool:
    args = _arguments(size, "min")
    return any(n in others and isinstance(cap, int) and cap >= 1 for n, cap in zip(args, args[::-1], strict=True))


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
    return cast("tuple[int, ...]", sizes) if _INT.issuperset(map(type, sizes)) else None
