"""Builds the nodes that replace another, at opset 18 and later."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracefold.ir.clone import Cloner
from tracefold.ir.edit import remove_node, take_over
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import all_nodes
from tracefold.shapes.builder import Builder
from tracefold.shapes.facts import UnknownError, known
from tracefold.weights.datatypes import DataType


class Editor(Builder):
    """A `Builder` with helpers for run-time sizes, subgraphs and replacing a node."""

    def dtype(self, value: Value) -> DataType:
        dtype = self.shapes[value].dtype
        if dtype == DataType.UNDEFINED:
            raise UnknownError
        return dtype

    def cast(self, value: Value, like: Value) -> Value:
        dtype = self.shapes[like].dtype
        if dtype == DataType.UNDEFINED:
            return self.CastLike(value, like)
        if self.shapes[value].dtype == dtype:
            return value
        return self.Cast(value, to=dtype.value)

    def zeros(self, like: Value) -> Value:
        return self.Expand(self.like(like, 0), self.Shape(like))

    def size(self, value: Value, axis: int) -> Value:
        """Return the size of one axis as a vector of one."""
        if axis == -1:
            return self.Shape(value, start=axis)
        return self.Shape(value, start=axis, end=axis + 1)

    def arange(self, size: Value) -> Value:
        """Return 0, 1, ..., size - 1."""
        return self.Range(np.int64(0), self.Reshape(size, []), np.int64(1))

    def reshape_like(self, value: Value, like: Value) -> Value:
        return self.Reshape(value, self.Shape(like), allowzero=1)

    def substitute(self, node: Node, results: Sequence[Value | None]) -> None:
        """Put what was built in the place of a node."""
        pairs = []
        for old, result in zip(node.outputs, results, strict=False):
            if old.use_count:
                pairs.append((old, self.Identity(known(result))))
        self.move_before(node)
        for old, new in pairs:
            old.redirect_to(new)
            take_over(self.model, old, new)
        remove_node(node)

    def copy_of(self, subgraph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Build a subgraph's nodes on other inputs, and return their outputs."""
        copies: dict[Value, Value | None] = dict(zip(subgraph.inputs, inputs, strict=True))
        nodes, constants = Cloner(self.model, copies).contents(subgraph)
        self.nodes += nodes
        self.constants += constants
        for node in all_nodes(nodes):
            self.shapes.adopt(node)
        for node in all_nodes(nodes):
            self.shapes.infer(node)
        return [copies.get(value) or value for value in subgraph.outputs]

    def body_input(self, like: Value, drop_first_axis: bool = False) -> Value:
        """Return an input for a Scan's body: a state like `like`, or one of its rows."""
        facts = self.shapes[like]
        value = Value(self.model.fresh_name("item"))
        shape = facts.shape
        if drop_first_axis and shape is not None:
            shape = shape[1:]
        self.shapes[value] = facts._replace(shape=shape, values=None)
        return self._typed(value)

    def _typed(self, value: Value) -> Value:
        """Declare the type and rank of a subgraph's input or output. onnxruntime's Scan needs both, or infers them."""
        facts = self.shapes[value]
        if facts.dtype == DataType.UNDEFINED:
            return value
        return self.model.declare(value, facts.dtype, None if facts.shape is None else [None] * len(facts.shape))

    def body(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """Return what was built as a subgraph."""
        passed = [self._typed(self.Identity(value)) for value in outputs]
        graph = Graph(inputs, passed, nodes=[], name="body")
        self.move_into(graph)
        return graph
