"""Builds a `Model` from a `LazyProto`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import onnx
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tracefold.errors import TracefoldError
from tracefold.ir.attributes import constant_weight
from tracefold.ir.graph import Attr, AttributeType, Function, Graph, Node, Value
from tracefold.ir.model import Model, plain_domain
from tracefold.ir.order import depth_first
from tracefold.limits import GRAPH_DEPTH
from tracefold.storage.lazy_proto import LazyProto
from tracefold.weights.weight import Weight

_Proto = TypeVar("_Proto", bound=Message)
_KINDS = {kind.value: kind for kind in AttributeType}
_SHARED, _MOST_SHARED_BYTES = frozenset([AttributeType.INT, AttributeType.INTS, AttributeType.TENSOR]), 128
_EXPORT_AGAIN = "Export the model again, or repair the graph."


def decode(lazy: LazyProto, label: str = "<model>") -> Model:
    proto = lazy.proto
    header = _without(proto, "graph", "functions")
    model = Model(header, _opsets(proto.opset_import), label=label, external=lazy.external)
    model.payloads = list(lazy.payloads)
    try:
        decoder = _Decoder(model)
        model.graph = decoder.graph(proto.graph, {})
        model.graph.opset_imports.update(model.opsets)
        for function in proto.functions:
            decoder.function(function)
    except TracefoldError as error:
        error.file = label
        raise
    return model


def _without(proto: _Proto, *names: str) -> _Proto:
    """Copy a message but for some fields, which are not copied even in passing."""
    copy = type(proto)()
    if len(UnknownFieldSet(proto)):  # Only a whole copy carries these along.
        copy.CopyFrom(proto)
        for field, _ in proto.ListFields():
            copy.ClearField(field.name)
    for field, value in proto.ListFields():
        if field.name not in names:
            if hasattr(getattr(copy, field.name), "extend"):
                getattr(copy, field.name).extend(value)
            else:
                setattr(copy, field.name, _text(value) if field.type == field.TYPE_STRING else value)
    return copy


def _text(name: str | bytes) -> str:
    if isinstance(name, bytes):  # Protobuf hands over bytes where a string is not UTF-8.
        raise TracefoldError(f"the text {name[:40]!r} in it is not UTF-8", hint=_EXPORT_AGAIN)
    return name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {plain_domain(_text(entry.domain)): entry.version for entry in imports}


class _Decoder:
    """A builder of a model's graphs and functions from their protos."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.scopes: list[dict[str, Value]] = []
        self._captured: dict[Node, list[Value]] = {}  # what the subgraphs of a node read
        self._small: dict[bytes, Attr] = {}  # Exporters repeat a few attributes thousands of times.

    def graph(self, proto: onnx.GraphProto, captured: dict[Value, None]) -> Graph:
        """Decode a graph, and add the values that it reads to `captured`."""
        if len(self.scopes) > GRAPH_DEPTH:
            raise TracefoldError(f"its graphs are nested more than {GRAPH_DEPTH} deep", hint="Flatten the branches.")
        model, main = self.model, not self.scopes
        scope: dict[str, Value] = {}
        inputs = [self._define(scope, info.name) for info in proto.input]
        stored: dict[str, Value] = {}
        for tensor in proto.initializer:
            value = self._stored(scope, stored, tensor.name)
            value.weight = Weight.from_proto(tensor, model.payloads)
        for sparse in proto.sparse_initializer:
            model.sparse[self._stored(scope, stored, sparse.values.name)] = sparse
        if main and model.header.ir_version < 4:
            inputs = [value for value in inputs if value.name not in stored]
        nodes = self._nodes(proto.node, scope, captured)
        outputs = [self._output(info.name, scope, nodes, captured) for info in proto.output]

        self._declare(proto.value_info, scope)
        model.declared.update(zip(outputs, proto.output, strict=True))
        self._declare(proto.input, scope)
        graph = Graph(inputs, outputs, nodes=nodes, initializers=list(stored.values()), name=proto.name)
        contents = ("node", "initializer", "sparse_initializer", "input", "output", "value_info")
        model.graph_headers[graph] = _without(proto, *contents)
        model.pinned.update(scope[name] for name in _named_elsewhere(proto, model.header, main) if name in scope)
        return graph

    def function(self, proto: onnx.FunctionProto) -> None:
        scope: dict[str, Value] = {}
        inputs = [self._define(scope, name) for name in proto.input]
        nodes = self._nodes(proto.node, scope, {})
        outputs = [self._output(name, scope, nodes, {}) for name in proto.output]
        self._declare(proto.value_info, scope)
        body = Graph(inputs, outputs, nodes=nodes)
        body.opset_imports = _opsets(proto.opset_import)
        defaults = {attribute.name: self._attribute(attribute, {}) for attribute in proto.attribute_proto}
        function = Function(plain_domain(proto.domain), proto.name, proto.overload, body, defaults)
        self.model.functions[function.op_id] = function
        self.model.function_headers[function.op_id] = _without(proto, "node", "input", "output", "value_info")

    def _declare(self, infos: Iterable[onnx.ValueInfoProto], scope: dict[str, Value]) -> None:
        self.model.declared.update((scope[info.name], info) for info in infos if info.name in scope)

    @staticmethod
    def _define(scope: dict[str, Value], name: str) -> Value:
        if name in scope or not name:
            problem = f"the value {name!r} is defined twice" if name else "an input or initializer has no name"
            raise TracefoldError(problem, hint=_EXPORT_AGAIN)
        scope[name] = value = Value(_text(name))
        return value

    def _stored(self, scope: dict[str, Value], stored: dict[str, Value], name: str) -> Value:
        stored[name] = scope[name] if name in scope and name not in stored else self._define(scope, name)
        return stored[name]

    def _find(self, name: str, reader: str) -> Value:
        for scope in reversed(self.scopes):
            if name in scope:
                return scope[name]
        raise TracefoldError(f"{reader} reads the undefined value {name!r}", hint=_EXPORT_AGAIN)

    def _output(self, name: str, scope: dict[str, Value], nodes: list[Node], captured: dict[Value, None]) -> Value:
        if name in scope:
            return scope[name]
        outer = self._find(name, "a graph output")
        captured[outer] = None
        nodes.append(Node("Identity", [outer], [Value(name)]))
        return nodes[-1].outputs[0]

    def _nodes(
        self, protos: Sequence[onnx.NodeProto], scope: dict[str, Value], captured: dict[Value, None]
    ) -> list[Node]:
        outputs = [tuple([self._define_output(scope, name) for name in proto.output]) for proto in protos]
        waiting = {value for values in outputs for value in values}
        self.scopes.append(scope)
        nodes, in_order = [], True
        for proto, results in zip(protos, outputs, strict=True):
            node = self._node(proto, results)
            nodes.append(node)
            in_order = in_order and waiting.isdisjoint(self._reads(node))
            waiting.difference_update(results)
        self.scopes.pop()
        if self.scopes:
            captured.update((value, None) for node in nodes for value in self._reads(node))
        return nodes if in_order else _sorted({node: self._reads(node) for node in nodes})

    def _define_output(self, scope: dict[str, Value], name: str) -> Value:
        return self._define(scope, name) if name else Value()

    def _node(self, proto: onnx.NodeProto, outputs: tuple[Value, ...]) -> Node:
        scope, op_type = self.scopes[-1], sys.intern(_text(proto.op_type))
        inputs: list[Value | None] = []
        for name in proto.input:
            value = scope.get(name)
            if value is None and name:
                value = self._find(name, f"{op_type} node {proto.name!r}")
            inputs.append(value)
        captured: dict[Value, None] = {}
        attributes = [self._attribute(attribute, captured) for attribute in proto.attribute]
        domain, name = plain_domain(_text(proto.domain)), _text(proto.name)
        node = Node(op_type, inputs, outputs, attributes, domain=domain, overload=proto.overload, name=name)
        node.proto = proto
        if captured:
            self._captured[node] = list(captured)
        if op_type == "Constant" and not domain and len(attributes) == len(outputs) == 1:
            outputs[0].weight = constant_weight(attributes[0])
        return node

    def _reads(self, node: Node) -> list[Value]:
        return [*filter(None, node.inputs), *self._captured.get(node, ())]

    def _attribute(self, proto: onnx.AttributeProto, captured: dict[Value, None]) -> Attr:
        kind = _KINDS[proto.type]
        if kind not in _SHARED or len(serialized := proto.SerializeToString()) > _MOST_SHARED_BYTES:
            return self._new_attribute(proto, kind, captured)
        if serialized not in self._small:
            self._small[serialized] = self._new_attribute(proto, kind, captured)
        return self._small[serialized]

    def _new_attribute(self, proto: onnx.AttributeProto, kind: AttributeType, captured: dict[Value, None]) -> Attr:
        if proto.ref_attr_name:
            return Attr(proto.name, kind, None, proto.ref_attr_name)
        value: Any
        if kind == AttributeType.INT:
            value = proto.i
        elif kind == AttributeType.INTS:
            value = tuple(proto.ints)
        elif kind == AttributeType.TENSOR:
            value = Weight.from_proto(proto.t, self.model.payloads)
        elif kind == AttributeType.FLOAT:
            value = proto.f
        elif kind == AttributeType.FLOATS:
            value = tuple(proto.floats)
        elif kind == AttributeType.STRING:
            value = proto.s.decode(errors="surrogateescape")
        elif kind == AttributeType.STRINGS:
            value = tuple(item.decode(errors="surrogateescape") for item in proto.strings)
        elif kind == AttributeType.GRAPH:
            value = self.graph(proto.g, captured)
        elif kind == AttributeType.GRAPHS:
            value = tuple(self.graph(graph, captured) for graph in proto.graphs)
        else:
            kind, value = AttributeType.UNDEFINED, proto  # No pass looks inside the rarer kinds.
        return Attr(_text(proto.name), kind, value)


def _sorted(reads: dict[Node, list[Value]]) -> list[Node]:
    """Order nodes so that each follows what it reads, moving as few as possible."""

    def producers(node: Node) -> list[Node]:
        return [value.producer for value in reads[node] if value.producer is not None and value.producer in reads]

    order = depth_first(reads, lambda node: node, producers)
    place = {node: index for index, node in enumerate(order)}
    for node in order:
        late = [value for value in reads[node] if value.producer and place.get(value.producer, -1) >= place[node]]
        if late:
            raise TracefoldError(f"its graph has a cycle through {late[0].name!r}", hint=_EXPORT_AGAIN)
    return order


def _named_elsewhere(graph: onnx.GraphProto, header: onnx.ModelProto, main: bool) -> Iterator[str]:
    """Yield the names that annotations, sharding specs and training graphs refer to."""
    for annotation in graph.quantization_annotation:
        yield annotation.tensor_name
        yield from (entry.value for entry in annotation.quant_parameter_tensor_names)
    if header.configuration:
        for node in graph.node:
            if node.device_configurations:
                yield from (*node.input, *node.output)
    if main:
        for info in header.training_info:
            yield from _named_by_training(info)


def _named_by_training(info: onnx.TrainingInfoProto) -> Iterator[str]:
    for binding in (*info.initialization_binding, *info.update_binding):
        yield from (binding.key, binding.value)
    graphs = [info.initialization, info.algorithm]
    for graph in graphs:
        yield from (output.name for output in graph.output)
        for node in graph.node:
            yield from node.input
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
