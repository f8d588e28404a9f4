"""The builder with which a rule inspects a graph and builds its replacement."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from tracefold.ir.graph import Graph, Node, Value
from tracefold.rewrite.duplicates import NodeIndex
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.builder import Builder
from tracefold.shapes.facts import PLAIN, Op, known
from tracefold.shapes.proofs import SizeProofs
from tracefold.weights import spans
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight


class Rewrite(Builder):
    """A builder whose nodes are discarded unless the rule's result is accepted."""

    def __init__(self, shapes: ShapeAnalysis, size_vectors: NodeIndex, skip_ops: Container[str], pool: bool) -> None:
        super().__init__(shapes)
        self.skip_ops = skip_ops
        self.pool = pool
        self.derived: dict[Node, None] = {}  # the nodes that constants alone decide
        self.copies: set[Node] = set()  # those of `nodes` that the model had already, in another graph
        self.size_vectors, self.queue = size_vectors, size_vectors.queue
        self.proven: dict[Graph, SizeProofs] = {}  # Rewrites leave these true, but may let more be proved.

    def proofs(self, op: Op) -> SizeProofs:
        """Return what holds of sizes whenever the graph of an op runs. It takes a pass, so it is for late rules."""
        graph = known(op.node.graph)
        if graph not in self.proven:
            self.proven[graph] = SizeProofs(self.shapes, graph)
        return self.proven[graph]

    def is_off_limits(self, node: Node) -> bool:
        return node.op_type in self.skip_ops or not self.model.pinned.isdisjoint(node.outputs)

    def view(self, node: Node | None) -> Op | None:
        """Return a node as an op that rules may change."""
        if node is None or self.is_off_limits(node):
            return None
        return self.shapes.op(node)

    def is_only_reader(self, reader: Op, value: Value) -> bool:
        """Return whether one op alone reads a value, and is in the same graph."""
        return value.use_count == 1 and value.graph is reader.node.graph

    def find(self, value: Value | None, op_types: Container[str], reader: Op | None = None) -> Op | None:
        """Return the op that gives a value, if it is of these types. With `reader`, only if that is its only reader."""
        if value is None:
            return None
        node = value.producer
        if node is None or value is not node.outputs[0]:
            return None
        if isinstance(op_types, str):
            op_types = (op_types,)
        if node.op_type not in op_types:
            return None
        if reader is not None and not self.is_only_reader(reader, value):
            return None
        return self.view(node)

    def source(self, value: Value, op_types: Container[str], reader: Op | None = None) -> Op:
        """Return the op that `find` does, and decline if there is none."""
        return known(self.find(value, op_types, reader))

    def fill(self, value: Value) -> Array | None:
        """Return the one element that a constant or a fill holds everywhere, as an array without axes."""
        if op := self.find(value, "ConstantOfShape"):
            element = op.attr("value")
            if element is None:
                return np.zeros((), np.float32)
            return _repeated_element(element)
        if op := self.find(value, "Expand"):
            value = op[0]
        weight = self.shapes.constant(value)
        if weight is None:
            return None
        return _repeated_element(weight)


def _repeated_element(weight: Weight) -> Array | None:
    """Return a weight's first element if all the others have the same bits."""
    if not weight.size or (weight.dtype not in PLAIN and weight.dtype != DataType.BFLOAT16):
        return None
    width = weight.dtype.bitwidth // 8
    sample = weight.sample()[-1]
    first = sample[:width]
    if sample != first * (len(sample) // width):  # That settles it for most weights, without reading them whole.
        return None
    if not weight.is_own_sample:
        for chunk in spans.chunks(weight.raw()):
            if bytes(chunk) != first * (len(chunk) // width):
                return None
    return np.frombuffer(first, weight.dtype.numpy()).reshape(())
