"""Proves that a size is not 0 in any run that succeeds."""

from __future__ import annotations

from tracefold.ir.graph import Graph
from tracefold.shapes import dims
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.demands import DEMANDS, equal_sizes
from tracefold.shapes.dims import Atom, Dim, Sym

_ZERO_IF_ANY_IS = ("broadcast", "min")


class NonzeroSizes:
    """The sizes at which a graph fails if they are 0: those beside a Reshape's -1, and all that must equal them."""

    def __init__(self, shapes: ShapeAnalysis, graph: Graph) -> None:
        self._sizes: set[Dim] = set()
        for size in shapes.nonzero_sizes(graph):
            self._add(size)
        for node in reversed(graph):
            if node.op_type in DEMANDS and (op := shapes.op(node)):
                for first, second in equal_sizes(op):
                    if first in self or second in self:
                        self._add(first)
                        self._add(second)

    def _add(self, size: Dim) -> None:
        for factor in set(dims.factors(size)) - self._sizes:
            self._sizes.add(factor)
            if (atom := dims.lone_atom(factor)) and atom.kind in _ZERO_IF_ANY_IS:
                for argument in atom.args:
                    self._add(argument)

    def __contains__(self, size: Dim) -> bool:
        if dims.low(size) > 0 or size in self._sizes:
            return True
        if not isinstance(size, Sym) or min(dims.coefficients(size)) < 0:
            return False
        return any(all(map(self._has_atom, product)) for product in size.terms)

    def _has_atom(self, atom: Atom) -> bool:
        if atom.low > 0 or dims.from_atom(atom) in self._sizes:
            return True
        return bool(atom.args) and atom.kind in _ZERO_IF_ANY_IS and all(size in self for size in atom.args)
