"""Turns a `Model` back into a `LazyProto`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx

from tracefold.ir.graph import Attr, AttributeType, Graph, Node, Value
from tracefold.ir.model import Model, plain_domain
from tracefold.storage.lazy_proto import LazyProto
from tracefold.weights.spans import Payload
from tracefold.weights.weight import Weight


def encode(model: Model) -> LazyProto:
    encoder = Encoder(model)
    proto = encoder.header()
    encoder.graph(model.graph, proto.graph)
    return LazyProto(proto, encoder.payloads, model.external)


class Encoder:
    """A writer of graphs and nodes into protos. Where two values in one scope share a name, one gets a suffix."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.payloads = list(model.payloads)
        self.names: dict[Value, str] = {}
        self._taken: list[set[str]] = [set()]  # the names in each open scope, the innermost last
        self._suffixes: dict[str, int] = {}
        self._initializers_are_inputs = model.header.ir_version < 4  # as those versions require

    def header(self) -> onnx.ModelProto:
        """Return the model's proto with everything in it but the main graph."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.model.header)
        listed = {plain_domain(entry.domain): entry for entry in proto.opset_import}
        for domain, version in self.model.opsets.items():
            if domain in listed:
                listed[domain].version = version
            else:
                proto.opset_import.add(domain=domain, version=version)
        for identifier, function in self.model.functions.items():
            target = proto.functions.add()
            target.CopyFrom(self.model.function_headers[identifier])
            self._function(function.graph, target)
        return proto

    def name(self, values: Iterable[Value]) -> None:
        """Give each value that lacks one its name in the current scope."""
        clashes = []
        for value in values:
            name = value.name
            if value in self.names:
                continue
            if name and any(name in scope for scope in self._taken):
                clashes.append(value)
            else:
                self.names[value] = name or ""
                self._taken[-1].add(name or "")
        for value in dict.fromkeys(clashes):
            stem = name = value.name
            while any(name in scope for scope in self._taken):
                self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
                name = f"{stem}_{self._suffixes[stem]}"
            self.names[value] = name
            self._taken[-1].add(name)

    def _enter(self, graph: Graph) -> list[Node]:
        """Open a graph's scope and return its nodes. Its interface and pinned values get their names first."""
        nodes = list(graph)
        self._taken.append(set())
        inner = [*graph.initializers.values(), *(value for node in nodes for value in node.outputs)]
        pinned = self.model.pinned
        self.name([*graph.inputs, *graph.outputs, *(value for value in inner if value in pinned), *inner])
        return nodes

    def graph(self, graph: Graph, proto: onnx.GraphProto) -> None:
        model = self.model
        if graph in model.graph_headers:
            proto.CopyFrom(model.graph_headers[graph])
        else:
            proto.name = graph.name or "graph"
        nodes = self._enter(graph)
        for value in graph.inputs:
            self._info(value, proto.input.add())
        self._initializers(graph, proto)
        self._nodes(nodes, proto)
        for value in graph.outputs:
            self._info(value, proto.output.add())
        if not self._initializers_are_inputs:
            for value in graph.initializers.values():
                self._inner_info(value, proto)
        self._taken.pop()

    def _initializers(self, graph: Graph, proto: onnx.GraphProto) -> None:
        """Write a graph's weights. A subgraph can neither gain inputs nor return a weight, so it may get Constants."""
        is_subgraph = graph is not self.model.graph
        for value in graph.initializers.values():
            weight = value.weight
            if weight is None:
                sparse = proto.sparse_initializer.add()
                sparse.CopyFrom(self.model.sparse[value])
                sparse.values.name = self.names[value]
            elif value.is_graph_input:
                self.initializer(value, weight, proto)
            elif is_subgraph and (self._initializers_are_inputs or value.is_graph_output):
                self._constant_node(value, weight, proto.node.add())
            else:
                self.initializer(value, weight, proto)
                if self._initializers_are_inputs:
                    proto.input.append(onnx.helper.make_tensor_value_info(self.names[value], weight.dtype, weight.dims))

    def initializer(self, value: Value, weight: Weight, proto: onnx.GraphProto) -> None:
        tensor = proto.initializer.add()
        weight.write_into(tensor, self.payloads)
        tensor.name = self.names[value]

    def _function(self, body: Graph, proto: onnx.FunctionProto) -> None:
        nodes = self._enter(body)
        proto.input.extend(self.names[value] for value in body.inputs)
        proto.output.extend(self.names[value] for value in body.outputs)
        for value in body.initializers.values():
            weight = value.weight
            assert weight is not None
            self._constant_node(value, weight, proto.node.add())
        self._nodes(nodes, proto)
        self._taken.pop()

    def _nodes(self, nodes: list[Node], proto: onnx.GraphProto | onnx.FunctionProto) -> None:
        node_names: set[str] = set()
        for index, node in enumerate(nodes):
            target = proto.node.add()
            self.node(node, target)
            if name := node.name:
                while name in node_names:  # onnxruntime refuses two nodes of one name.
                    name = f"{name}_{index}"
                node_names.add(name)
                target.name = name
            for value in node.outputs:
                self._inner_info(value, proto)

    def node(self, node: Node, proto: onnx.NodeProto) -> None:
        """Write a node, starting from the proto that it keeps. If that has no op type, it holds only notes."""
        if node.proto is not None:
            proto.CopyFrom(node.proto)
            del proto.input[:], proto.output[:]
        proto.input.extend(["" if value is None else self.names[value] for value in node.inputs])
        proto.output.extend([self.names[value] for value in node.outputs])
        if not proto.op_type:
            proto.op_type = node.op_type
            if node.domain:
                proto.domain = node.domain
            if node.overload:
                proto.overload = node.overload
        elif node.subgraphs:
            del proto.attribute[:]
        else:
            return  # The copy has its attributes already.
        for attribute in node.attributes.values():
            self._attribute(attribute, proto.attribute.add())

    def _attribute(self, attribute: Attr, proto: onnx.AttributeProto) -> None:
        value: Any = attribute.value
        if attribute.type == AttributeType.GRAPH and value is not None:
            self.graph(value, proto.g)
        elif attribute.type == AttributeType.GRAPHS and value is not None:
            for graph in value:
                self.graph(graph, proto.graphs.add())
        else:
            write_attribute(attribute, proto, self.payloads)
            return
        proto.MergeFrom(onnx.AttributeProto(name=attribute.name, type=attribute.type.name))

    def _constant_node(self, value: Value, weight: Weight, proto: onnx.NodeProto) -> None:
        proto.op_type = "Constant"
        proto.output.append(self.names[value])
        write_attribute(Attr("value", AttributeType.TENSOR, weight), proto.attribute.add(), self.payloads)

    def _info(self, value: Value, proto: onnx.ValueInfoProto) -> None:
        if value in self.model.declared:
            proto.CopyFrom(self.model.declared[value])
        proto.name = self.names[value]

    def _inner_info(self, value: Value, proto: onnx.GraphProto | onnx.FunctionProto) -> None:
        if value in self.model.declared and not value.is_graph_output and not value.is_graph_input:
            self._info(value, proto.value_info.add())


def write_attribute(attribute: Attr, proto: onnx.AttributeProto, payloads: list[Payload] | None) -> None:
    """Write any attribute but a graph."""
    value: Any = attribute.value
    kind = attribute.type
    if attribute.ref_attr_name:
        proto.ref_attr_name = attribute.ref_attr_name
    elif kind == AttributeType.UNDEFINED:
        proto.CopyFrom(value)
        kind = AttributeType(proto.type)
    elif kind == AttributeType.TENSOR:
        value.write_into(proto.t, payloads)
    elif kind == AttributeType.STRING:
        proto.s = value.encode(errors="surrogateescape")
    elif kind == AttributeType.STRINGS:
        proto.strings.extend(item.encode(errors="surrogateescape") for item in value)
    elif kind == AttributeType.INT:
        proto.i = value
    elif kind == AttributeType.INTS:
        proto.ints.extend(value)
    elif kind == AttributeType.FLOAT:
        proto.f = value
    else:
        proto.floats.extend(value)
    proto.MergeFrom(onnx.AttributeProto(name=attribute.name, type=kind.name))
