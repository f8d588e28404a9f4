"""Copies the nodes of a function body or a subgraph to another place."""

from __future__ import annotations

from collections.abc import Mapping

import onnx

from tracefold.ir.attributes import constant_weight
from tracefold.ir.graph import Attr, AttributeType, Graph, Node, Value
from tracefold.ir.model import Model
from tracefold.ir.query import is_constant_node


class Cloner:
    """Copies nodes and subgraphs, from `source` if that is another model.

    `values` maps each original to its copy, and `arguments` resolves references to a function's attributes. Copies keep
    their names. Those that clash get a suffix when the model is written.
    """

    def __init__(
        self,
        model: Model,
        values: dict[Value, Value | None],
        arguments: Mapping[str, Attr] | None = None,
        source: Model | None = None,
    ) -> None:
        self.model = model
        self.source = source or model
        self.values = values
        self.arguments = arguments

    def contents(self, graph: Graph) -> tuple[list[Node], list[Value]]:
        """Return copies of a graph's nodes and constants."""
        constants = [self._value(value) for value in graph.initializers.values() if value not in self.values]
        return [self.node(node) for node in graph], constants

    def _value(self, value: Value) -> Value:
        copy = self.values[value] = Value(value.name, value.weight)
        if value in self.source.sparse:
            self.model.sparse[copy] = self.source.sparse[value]
        return copy

    def _input(self, value: Value | None) -> Value | None:
        """Return a value's copy. One from outside the copied graph stays as it is."""
        if value is None:
            return None
        return self.values.get(value, value)

    def node(self, node: Node) -> Node:
        inputs = list(map(self._input, node.inputs))
        attributes = list(filter(None, map(self._attribute, node.attributes.values())))
        outputs = [self._value(value) for value in node.outputs]
        copy = Node(
            node.op_type, inputs, outputs, attributes, domain=node.domain, overload=node.overload, name=node.name
        )
        if is_constant_node(node) and len(attributes) == len(outputs) == 1:
            outputs[0].weight = constant_weight(attributes[0])
        inherit_notes(node, copy)
        return copy

    def _attribute(self, attribute: Attr) -> Attr | None:
        value = attribute.value
        if attribute.ref_attr_name and self.arguments is not None:
            given = self.arguments.get(attribute.ref_attr_name)
            if given is None:
                return None
            if given.ref_attr_name:  # The call is in a function too, and passes on an attribute of that.
                return Attr(attribute.name, given.type, None, given.ref_attr_name)
            attribute = Attr(attribute.name, given.type, given.value)
            value = given.value
        if isinstance(value, Graph):
            return Attr(attribute.name, attribute.type, self._graph(value))
        if attribute.type == AttributeType.GRAPHS and value is not None:
            return Attr(attribute.name, attribute.type, tuple(map(self._graph, value)))
        return attribute

    def _graph(self, graph: Graph) -> Graph:
        inputs = [self._value(value) for value in graph.inputs]
        nodes, constants = self.contents(graph)
        outputs = [self._input(value) or value for value in graph.outputs]
        for old, new in zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True):
            if old in self.source.declared:
                self.model.declared[new] = self.source.declared[old]
        defaults = [value for value in inputs if value.weight is not None]
        copy = Graph(inputs, outputs, nodes=nodes, initializers=[*defaults, *constants], name=graph.name)
        if graph in self.source.graph_headers:
            self.model.graph_headers[copy] = self.source.graph_headers[graph]
        return copy


def inherit_notes(old: Node, new: Node) -> None:
    """Give a new node the doc string and metadata of the one that it stands for."""
    proto = old.proto
    if proto is not None and (proto.doc_string or proto.metadata_props):
        new.proto = onnx.NodeProto(doc_string=proto.doc_string or None, metadata_props=proto.metadata_props)
