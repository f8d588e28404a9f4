"""Proves, without running it, that one model is a part of another.

This is value numbering: two values get one number if the same op computes them from values with the same numbers.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from tracefold.ir.attributes import attribute_key
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model
from tracefold.weights.weight import Weight


class ValueNumbers:
    """Numbers the values of several models, so that those which are computed alike have one number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of_input(self, name: str) -> int:
        return self._number("input", name)

    def of_constant(self, weight: Weight) -> int:
        return self._number("constant", weight.dtype, weight.dims, weight.digest())

    def of_model(self, model: Model, given: Mapping[Value, int] = {}) -> dict[Value, int]:
        """Number a model that has no functions and no Constant nodes. The `given` values have their numbers."""
        numbers = {value: self._of_model_input(value) for value in model.graph.inputs} | dict(given)
        numbers |= {value: self._number("sparse", value.name) for value in model.sparse}
        self._add_graph(model.graph, numbers, depth=0)
        return numbers

    def _of_model_input(self, value: Value) -> int:
        if value.weight is None:
            return self.of_input(value.name)
        return self._number("default", value.name, self.of_constant(value.weight))

    def _add_graph(self, graph: Graph, numbers: dict[Value, int], depth: int) -> tuple[int, ...]:
        """Return the numbers of the graph's outputs."""
        for index, value in enumerate(graph.inputs):
            numbers.setdefault(value, self._number("argument", depth, index))
        for value in graph.initializers.values():
            if value.weight is not None:
                numbers.setdefault(value, self.of_constant(value.weight))
        for node in graph:
            key = self._node_key(node, numbers, depth)
            for index, value in enumerate(node.outputs):
                numbers.setdefault(value, self._number(key, index))
        return tuple(numbers[value] for value in graph.outputs)

    def _node_key(self, node: Node, numbers: dict[Value, int], depth: int) -> Hashable:
        inputs = tuple(None if value is None else numbers[value] for value in node.inputs)
        bodies = tuple(self._add_graph(graph, numbers, depth + 1) for graph in node.subgraphs)
        return node.op_id, attribute_key(node, but_subgraphs=True), inputs, bodies
