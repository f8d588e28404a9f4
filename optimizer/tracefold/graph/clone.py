"""Copies the nodes of a function body or a subgraph to another place."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from tracefold.graph.query import is_constant_node, name_of
from tracefold.storage import quick
from tracefold.storage.decode import constant_weight
from tracefold.storage.model import Model, set_weight, weight_of


class Cloner:
    """`values` maps what is copied to its copy; `arguments` resolves references to a function's attributes.

    Copies keep their names. Those that clash get a suffix when the model is written.
    """

    def __init__(
        self,
        model: Model,
        values: dict[ir.Value, ir.Value | None],
        arguments: Mapping[str, ir.Attr] | None = None,
        source: Model | None = None,
    ) -> None:
        self.model = model
        self.source = source or model
        self.values = values
        self.arguments = arguments

    def contents(self, graph: ir.Graph) -> tuple[list[ir.Node], list[ir.Value]]:
        """Return copies of a graph's nodes and constants."""
        constants = [self._value(value) for value in graph.initializers.values() if value not in self.values]
        return [self._node(node) for node in graph], constants

    def _value(self, value: ir.Value) -> ir.Value:
        copy = quick.Value(name=name_of(value))
        self.values[value] = set_weight(copy, weight_of(value))
        if value in self.source.sparse:
            self.model.sparse[copy] = self.source.sparse[value]
        return copy

    def _node(self, node: ir.Node) -> ir.Node:
        inputs = [None if value is None else self.values.get(value, value) for value in node.inputs]
        attributes = list(filter(None, map(self._attribute, node.attributes.values())))
        outputs = [self._value(value) for value in node.outputs]
        copy = quick.Node(
            node.domain, node.op_type, inputs, attributes, overload=node.overload, outputs=outputs, name=node.name or ""
        )
        if is_constant_node(node) and len(attributes) == len(outputs) == 1:
            set_weight(outputs[0], constant_weight(attributes[0]))
        inherit_notes(self.model, self.source.node_protos.get(node), copy)
        return copy

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        value = attribute.value
        if attribute.ref_attr_name and self.arguments is not None:
            given = self.arguments.get(attribute.ref_attr_name)
            if given is None or given.is_ref():
                return given and quick.Attr(attribute.name, given.type, None, given.ref_attr_name)
            attribute = quick.Attr(attribute.name, given.type, given.value)
            value = given.value
        if isinstance(value, ir.Graph):
            return quick.Attr(attribute.name, attribute.type, self._graph(value))
        if attribute.type == ir.AttributeType.GRAPHS and value is not None:
            return quick.Attr(attribute.name, attribute.type, [self._graph(graph) for graph in value])
        return attribute

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        inputs = [self._value(value) for value in graph.inputs]
        nodes, constants = self.contents(graph)
        outputs = [self.values[value] or value for value in graph.outputs]
        for old, new in zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True):
            if old in self.source.declared:
                self.model.declared[new] = self.source.declared[old]
        defaults = [value for value in inputs if weight_of(value) is not None]
        copy = ir.Graph(inputs, outputs, nodes=nodes, initializers=[*defaults, *constants], name=graph.name)
        if graph in self.source.graph_headers:
            self.model.graph_headers[copy] = self.source.graph_headers[graph]
        return copy


def inherit_notes(model: Model, proto: onnx.NodeProto | None, node: ir.Node) -> None:
    """Give a new node the doc string and metadata of the one that it stands for."""
    if proto is not None and (proto.doc_string or proto.metadata_props):
        notes = onnx.NodeProto(doc_string=proto.doc_string or None, metadata_props=proto.metadata_props)
        model.node_protos[node] = notes
