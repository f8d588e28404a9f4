"""The JSON format. Each field of these records is a key, in the same order."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NotRequired, TypedDict

from tracefold.dump.text import dtype_text, format_attribute
from tracefold.dump.view import View
from tracefold.ir.graph import Graph, Node, Value
from tracefold.shapes.facts import Facts

JSON_VERSION = 1
ValueIds = list[int | None]  # None stands for an input or an output that is left out.
ValueKind = Literal["input", "constant", "result"]


class ValueJson(TypedDict):
    id: int
    name: str
    kind: ValueKind
    dtype: str
    shape: list[int | str] | None


class SubgraphJson(TypedDict):
    inputs: ValueIds
    outputs: ValueIds
    nodes: list[NodeJson]


class NodeJson(TypedDict):
    id: int
    name: str | None
    op: str
    domain: str
    inputs: ValueIds
    outputs: ValueIds
    attributes: dict[str, str]
    subgraphs: NotRequired[list[SubgraphJson]]


class ModelJson(TypedDict):
    source: str
    inputs: ValueIds
    outputs: ValueIds
    nodes: list[NodeJson]
    forward: list[int]
    backward: list[int] | None
    parameters: ValueIds
    values: list[ValueJson]


def as_json(view: View) -> ModelJson:
    return _JsonBuilder(view).model()


class _JsonBuilder:
    """Describes a model, and collects the values that the description refers to."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._inputs = set(view.inputs)
        self._values: dict[int, ValueJson] = {}

    def model(self) -> ModelJson:
        view = self._view
        return ModelJson(
            source=view.model.label,
            inputs=self._value_ids(view.inputs),
            outputs=self._value_ids(view.outputs),
            nodes=[self._node(node) for node in view.forward],
            forward=[view.numbering.node(node) for node in view.forward],
            backward=self._backward_order(),
            parameters=self._value_ids(view.parameters),
            values=[self._values[number] for number in sorted(self._values)],
        )

    def _backward_order(self) -> list[int] | None:
        if self._view.backward is None:
            return None
        return [self._view.numbering.node(node) for node in self._view.backward]

    def _node(self, node: Node) -> NodeJson:
        entry = NodeJson(
            id=self._view.numbering.node(node),
            name=node.name,
            op=node.op_type,
            domain=node.domain,
            inputs=self._value_ids(node.inputs),
            outputs=self._value_ids(node.outputs),
            attributes={name: format_attribute(attribute.value) for name, attribute in node.attributes.items()},
        )
        if node.subgraphs:
            entry["subgraphs"] = [self._subgraph(graph) for graph in node.subgraphs]
        return entry

    def _subgraph(self, graph: Graph) -> SubgraphJson:
        return SubgraphJson(
            inputs=self._value_ids(graph.inputs),
            outputs=self._value_ids(graph.outputs),
            nodes=[self._node(node) for node in graph],
        )

    def _value_ids(self, values: Iterable[Value | None]) -> ValueIds:
        return [self._value_id(value) for value in values]

    def _value_id(self, value: Value | None) -> int | None:
        """Return a value's number, and add the value to those that are listed."""
        if value is None or not value.name:
            return None
        number, facts = self._view.numbering.value(value), self._view.facts(value)
        self._values[number] = ValueJson(
            id=number, name=value.name, kind=self._kind(value), dtype=dtype_text(facts.dtype), shape=_shape(facts)
        )
        return number

    def _kind(self, value: Value) -> ValueKind:
        if value in self._inputs:
            return "input"
        if value.weight is not None or value in self._view.model.sparse:
            return "constant"
        return "result"


def _shape(facts: Facts) -> list[int | str] | None:
    if facts.shape is None:
        return None
    return [size if isinstance(size, int) else str(size) for size in facts.shape]
