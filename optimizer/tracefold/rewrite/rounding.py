"""Checks whether a rewrite moves the places where onnxruntime rounds to float16.

Its CPU provider has few float16 kernels. It runs the other nodes in float32, and does not round what passes between
them. A node that has a kernel, such as a Reshape, is run in float32 too unless a neighbour also has one. So taking away
one of two Reshapes, or a Shape that reads one, can take a rounding away, and storing a constant adds one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from tracefold.ir import traits
from tracefold.ir.attributes import attr
from tracefold.ir.graph import Node, Value
from tracefold.ir.query import reads
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import MOST_VALUES, PLAIN
from tracefold.weights.datatypes import DataType

_MOVERS = traits.MOVES_DATA - {"Tile"} | {"ConstantOfShape"}
_WITH_KERNEL = _MOVERS | {"Shape"}
_WITHOUT_KERNEL = traits.names("Add Conv Div Gemm MatMul Mul Relu Softmax Sub Where")


class RoundingCheck:
    """Judges what replacing the `removed` nodes with the `added` ones does to float16 rounding."""

    def __init__(self, shapes: ShapeAnalysis, removed: Collection[Node], added: Collection[Node]) -> None:
        self.shapes = shapes
        self.removed, self.added = removed, added

    def may_move_rounding(self) -> bool:
        removed = [node for node in self.removed if self._touches_float16(node)]
        added = [node for node in self.added if self._touches_float16(node)]
        if len(removed) == len(added) == 1 and self._role(removed[0]) == self._role(added[0]):
            return False
        return not all(self._is_harmless(node) for node in (*removed, *added))

    def may_affect_neighbours(self) -> bool:
        """Return whether removing nodes that nothing reads could change the type that their neighbours run in."""
        nodes = [node for node in self.removed if node.op_type not in _WITHOUT_KERNEL]
        return not all(self._is_settled(neighbour) for node in nodes for neighbour in self._lasting_neighbours(node))

    def _is_float16(self, value: Value) -> bool:
        return self.shapes[value].dtype == DataType.FLOAT16

    def _touches_float16(self, node: Node) -> bool:
        return bool(self._operands(node)) or any(map(self._is_float16, node.outputs))

    def _operands(self, node: Node) -> list[Value]:
        """Return the float16 values that a node reads. onnxruntime runs a CastLike as a Cast."""
        values = reads(node)
        if node.op_type == "CastLike":
            values = values[:1]
        return [value for value in values if self._is_float16(value)]

    def _role(self, node: Node) -> tuple[str, list[Value]]:
        """Return what onnxruntime goes by when it chooses the type to run a node in."""
        if node.op_type == "CastLike":
            return "Cast", self._operands(node)
        return node.op_type, self._operands(node)

    def _is_harmless(self, node: Node) -> bool:
        """Return whether a node only measures, or moves what is rounded already, and no neighbour depends on it."""
        if node.op_type not in _WITH_KERNEL and not self._is_exact_constant(node):
            return False
        if node.op_type != "Shape" and not all(map(self._is_rounded, self._operands(node))):
            return False
        return all(map(self._is_settled, self._lasting_neighbours(node)))

    def _is_rounded(self, value: Value) -> bool:
        """Return whether a value holds float16 numbers even if its producer runs in float32.

        An op that only moves data counts, since `_is_settled` or `_is_harmless` checks that op in its turn.
        """
        producer = value.producer
        return producer is None or producer.op_type in _MOVERS or self._is_exact_constant(producer)

    def _is_exact_constant(self, node: Node) -> bool:
        """Return whether a node casts, or changes the sign of, a small constant that float16 holds exactly."""
        if node.op_type not in ("Abs", "Cast", "Neg") or len(node.inputs) != 1 or node.inputs[0] is None:
            return False
        weight = self.shapes.constant(node.inputs[0])
        if weight is None or weight.dtype not in PLAIN or weight.size > MOST_VALUES:
            return False
        with np.errstate(all="ignore"):
            return np.array_equal(weight.numpy().astype(np.float16), weight.numpy())

    def _is_settled(self, node: Node) -> bool:
        """Return whether a node runs in the same type with and without the nodes that change."""
        neighbours = list(self._lasting_neighbours(node))
        for neighbour in neighbours:
            if neighbour.op_type == "Cast" and attr(neighbour, "to") not in (DataType.FLOAT, DataType.FLOAT16):
                return False  # It reads the unrounded value if no other reader needs the rounded one.
        return node.op_type in _WITHOUT_KERNEL or any(neighbour.op_type in _WITH_KERNEL for neighbour in neighbours)

    def _lasting_neighbours(self, node: Node) -> Iterator[Node]:
        """Yield the nodes that pass float16 values to or from a node, and that do not change."""
        neighbours = [value.producer for value in self._operands(node)]
        for value in filter(self._is_float16, node.outputs):
            neighbours += value.readers()
        for neighbour in neighbours:
            if neighbour is not None and neighbour not in self.removed and neighbour not in self.added:
                yield neighbour
