"""Makes the chosen nodes compute in float16, with Casts wherever they meet the others."""

from __future__ import annotations

import numpy as np

from tracefold.ir.attributes import make_attribute
from tracefold.ir.edit import add_initializer, remove_dead, take_over
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.limits import KIB
from tracefold.passes.float16.choice import ONLY_FIRST_INPUT, Choice
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import known
from tracefold.weights import spans
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_LEAST_STORED_HALVED = 4 * KIB  # A weight of this size is stored in float16 even for a node that stays float32.


def halve(shapes: ShapeAnalysis, choice: Choice) -> None:
    """Convert the chosen nodes and their weights to float16. The model's inputs and outputs keep their types."""
    model, graph = shapes.model, shapes.model.graph
    converter = _Converter(shapes, choice)
    for node in list(graph):
        converter.convert(node)
    for output in [value for value in dict.fromkeys(graph.outputs) if value in converter.halves]:
        wide = converter.in_type(output, DataType.FLOAT, before=None)
        take_over(model, output, wide)
        output.rename(model.fresh_name(f"{wide.name}.half"))
    for value in converter.halves:
        model.declared.pop(value, None)
    remove_dead(model, shapes.semantics, graph)


class _Converter:
    """Retypes weights and node inputs, with at most one Cast for each value."""

    def __init__(self, shapes: ShapeAnalysis, choice: Choice) -> None:
        self._shapes, self._model, self._choice = shapes, shapes.model, choice
        self.halves: set[Value] = set()  # the values that have changed their type
        self._casts: dict[Value, Value] = {}
        for value in list(self._model.graph.initializers.values()):
            if self._is_to_be_stored_halved(value):
                value.weight = _halved(known(value.weight), self._model)
                self.halves.add(value)

    def _is_to_be_stored_halved(self, value: Value) -> bool:
        weight = self._shapes.constant(value)
        if weight is None or weight.dtype != DataType.FLOAT or value in self._choice.faults or value.is_graph_output:
            return False
        if all(self._takes_half(node, index) for node, index in value.uses()):
            return True
        is_of_a_layer = all(node in self._choice.halved or node in self._choice.kept for node in value.readers())
        return is_of_a_layer and weight.nbytes >= _LEAST_STORED_HALVED

    def _takes_half(self, node: Node, index: int) -> bool:
        return node in self._choice.halved and (index == 0 or node.op_type not in ONLY_FIRST_INPUT)

    def convert(self, node: Node) -> None:
        for inner in all_nodes([node]):
            for index, value in enumerate(inner.inputs):
                if value is not None and value.graph is node.graph and self._shapes[value].dtype == DataType.FLOAT:
                    wanted = DataType.FLOAT16 if self._takes_half(inner, index) else DataType.FLOAT
                    inner.replace_input(index, self.in_type(value, wanted, before=node))
        if node in self._choice.halved:
            self.halves.update(value for value in node.outputs if self._shapes[value].dtype == DataType.FLOAT)

    def in_type(self, value: Value, dtype: DataType, before: Node | None) -> Value:
        if (value in self.halves) == (dtype == DataType.FLOAT16):
            return value
        if value not in self._casts:
            result = self._casts[value] = Value(self._model.fresh_name(f"{value.name}.{dtype.name.lower()}"))
            weight = self._shapes.constant(value)
            if weight is not None and dtype == DataType.FLOAT16 and weight.nbytes < _LEAST_STORED_HALVED:
                result.weight = _halved(weight, self._model)
                add_initializer(self._model, self._model.graph, result)
            else:
                self._model.graph.insert_before(
                    before, [Node("Cast", [value], [result], [make_attribute("to", dtype)])]
                )
        return self._casts[value]


def _halved(weight: Weight, model: Model) -> Weight:
    """Return a weight in float16. A large one is converted a chunk at a time, into a temporary file."""
    if weight.nbytes < _LEAST_STORED_HALVED:
        return Weight.from_array(weight.numpy().astype(np.float16))
    chunks = (
        np.frombuffer(chunk, np.float32).astype(np.float16).view(np.uint8).data for chunk in spans.chunks(weight.raw())
    )
    return Weight(DataType.FLOAT16, weight.dims, model.spill.add(chunks))
