"""Makes the chosen nodes compute in float16, with Casts wherever they meet the others."""

from __future__ import annotations

import numpy as np

from tracefold.ir.attributes import make_attribute
from tracefold.ir.edit import add_initializer, remove_dead, take_over
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model, all_nodes, all_values
from tracefold.ir.semantics import OpSemantics
from tracefold.limits import KIB
from tracefold.passes.float16.choice import ONLY_FIRST_INPUT, Choice
from tracefold.shapes.facts import known
from tracefold.weights import spans
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_LEAST_SPILLED = 4 * KIB


class Converter:
    """Applies a choice to its model, or to a copy with the same names. Each weight is converted only once."""

    def __init__(self, choice: Choice) -> None:
        self._choice, self._spill = choice, choice.shapes.model.spill
        self._floats = {value.name for value in choice.roles.floats(all_values(choice.shapes.root))}
        self._constants = {value.name: known(value.weight) for value in choice.contents}
        self._weights: dict[str, Weight] = {}

    def halve(self, model: Model) -> set[Value]:
        """Convert a model, and return its float16 values. The inputs and outputs of each graph keep their types."""
        self._model = model
        self._results = {value.name for node in self._choice.halved for value in node.outputs if value.name}
        self._casts: dict[tuple[Value, Graph], Value] = {}
        self._halves: set[Value] = set()
        stored = {value.name for value in self._choice.stored}
        for value in all_values(model.graph):
            if value.name in stored:
                value.weight = self._halved(value.name)
            if value.name in stored or (value.name in self._results and value.name in self._floats):
                self._halves.add(value)
        self._convert(model.graph, {node for node in all_nodes(model.graph) if self._is_halved(node)})
        for value in self._halves:
            model.declared.pop(value, None)
        remove_dead(model, OpSemantics(model), model.graph)
        return {*self._halves, *(cast for (value, _), cast in self._casts.items() if value not in self._halves)}

    def _is_halved(self, node: Node) -> bool:
        return any(value.name in self._results for value in node.outputs)

    def _convert(self, graph: Graph, halved: set[Node]) -> None:
        for node in list(graph):
            for body in node.subgraphs:
                self._convert(body, halved)
            for index, value in enumerate(node.inputs):
                takes_half = node in halved and (index == 0 or node.op_type not in ONLY_FIRST_INPUT)
                if value is not None and value.name in self._floats and takes_half != (value in self._halves):
                    node.replace_input(index, self._in_other_type(value, graph, before=node))
        for output in [value for value in dict.fromkeys(graph.outputs) if value in self._halves]:
            wide = self._in_other_type(output, graph, before=None)
            take_over(self._model, output, wide)
            output.rename(self._model.fresh_name(f"{wide.name}.half"))

    def _in_other_type(self, value: Value, graph: Graph, before: Node | None) -> Value:
        """Return a float32 value in float16, or the reverse. Each graph converts a value at most once."""
        if (value, graph) not in self._casts:
            dtype = DataType.FLOAT if value in self._halves else DataType.FLOAT16
            result = self._casts[value, graph] = Value(self._model.fresh_name(f"{value.name}.f{dtype.bitwidth}"))
            if dtype == DataType.FLOAT16 and value.name in self._constants:
                result.weight = self._halved(value.name)
                add_initializer(self._model, graph, result)
            else:
                graph.insert_before(before, [Node("Cast", [value], [result], [make_attribute("to", dtype)])])
        return self._casts[value, graph]

    def _halved(self, name: str) -> Weight:
        """Return a constant in float16. A large one is converted a chunk at a time, into a temporary file."""
        weight = self._constants[name]
        if weight.nbytes < _LEAST_SPILLED:
            return Weight.from_array(weight.numpy().astype(np.float16))
        if name not in self._weights:
            floats = (np.frombuffer(chunk, np.float32) for chunk in spans.chunks(weight.raw()))
            chunks = (numbers.astype(np.float16).view(np.uint8).data for numbers in floats)
            self._weights[name] = Weight(DataType.FLOAT16, weight.dims, self._spill.add(chunks))
        return self._weights[name]


def force_rounding(model: Model, halves: set[Value]) -> None:
    """Make onnxruntime round each float16 value, as float16 hardware does.

    On the CPU it computes most such nodes in float32, and drops the Casts between them. It does that to a lone
    Identity too, but not to two in a row.
    """
    for value in halves:
        if (node := value.producer) is not None and node.graph is not None:
            between, rounded = (Value(model.fresh_name("rounded")) for _ in range(2))
            value.redirect_to(rounded)
            node.graph.insert_after(
                node, [Node("Identity", [value], [between]), Node("Identity", [between], [rounded])]
            )
