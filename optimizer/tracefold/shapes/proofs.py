"""What holds of a graph's sizes in every run that succeeds. Inside a branch, that is every run that takes it."""

from __future__ import annotations

from collections import defaultdict
from itertools import permutations

from tracefold.ir.graph import Graph
from tracefold.shapes import dims
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.demands import DEMANDS, equal_sizes
from tracefold.shapes.dims import Dim, Shape
from tracefold.shapes.nonzero import NonzeroSizes

_MOST_DYNAMIC_AXES = 3


class SizeProofs:
    """The sizes that are not 0, and those that no broadcast widens.

    A Reshape of [broadcast(n, m), 8] to [n, 8] fails unless m is 1 or n. So a decoder's batch is that of its tokens,
    whatever its positions, mask and cache are broadcast from.
    """

    def __init__(self, shapes: ShapeAnalysis, graph: Graph) -> None:
        self._nonzero = NonzeroSizes(shapes, graph)
        self._absorbed: defaultdict[Dim, set[Dim]] = defaultdict(set)
        ops = [op for node in graph if node.op_type in DEMANDS and (op := shapes.op(node))]
        numbers = {size: number for op in ops for size, number in equal_sizes(op) if isinstance(number, int)}
        for op in ops:
            given, result = shapes[op[0]].shape, shapes[op.out].shape
            if op.type == "Reshape" and given is not None and result is not None:
                self._compare(given, tuple(numbers.get(size, size) for size in result))

    def _compare(self, given: Shape, result: Shape) -> None:
        """Learn from two shapes with equally many elements, if no size of the first can be less than its partner."""
        wide, narrow = ([size for size in shape if not isinstance(size, int)] for shape in (given, result))
        if wide == narrow or len(wide) != len(narrow) or len(wide) > _MOST_DYNAMIC_AXES:
            return
        if _static_product(given) != _static_product(result) or not all(map(self.is_nonzero, result)):
            return
        for order in permutations(wide):
            pairs = [(size, set(dims.broadcast_parts(partner))) for size, partner in zip(narrow, order, strict=True)]
            if all(size in parts for size, parts in pairs):
                for size, parts in pairs:
                    self._absorbed[size] |= parts

    def simplify(self, size: Dim) -> Dim:
        """Return the part of a broadcast that decides it, or else the size itself."""
        parts = dims.broadcast_parts(size)
        return next((part for part in parts if self._absorbed[part].issuperset(parts)), size)

    def widens(self, other: Dim, size: Dim) -> bool:
        """Return whether broadcasting against `other` may change a size."""
        return self.simplify(dims.broadcast(size, other)) != self.simplify(size)

    def is_nonzero(self, size: Dim) -> bool:
        return size in self._nonzero or self.simplify(size) in self._nonzero


def _static_product(shape: Shape) -> Dim:
    return dims.product(size for size in shape if isinstance(size, int))
