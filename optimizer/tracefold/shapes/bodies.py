"""The function bodies by which the ONNX standard defines some of its ops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import onnx

from tracefold.ir.clone import Cloner
from tracefold.ir.graph import Node, Value
from tracefold.shapes.builder import Builder
from tracefold.shapes.facts import Op, known
from tracefold.shapes.fallback import anonymous_proto
from tracefold.storage.decode import decode
from tracefold.storage.lazy_proto import LazyProto


def function_body(op: Op) -> onnx.FunctionProto | None:
    """Return the newest body that the standard gives for a node at its opset, with the defaults of its attributes."""
    schema: Any = onnx.defs.get_schema(op.type, op.opset)
    if versions := [version for version in schema.function_opset_versions if version <= op.opset]:
        serialized = schema.get_function_with_opset_version(max(versions))
    else:
        serialized = _context_dependent_body(op, schema)
    if not serialized:
        return None
    body = onnx.FunctionProto.FromString(serialized)
    body.attribute_proto.extend(each.default_value for each in schema.attributes.values() if each.default_value.type)
    return body


def build_body(op: Op, b: Builder, body: onnx.FunctionProto) -> Sequence[Value | None]:
    """Build a body's nodes on the inputs and attributes of `op`, and return its outputs."""
    all_outputs = list(body.output)
    wanted = [name for name, value in zip(all_outputs, op.node.outputs, strict=False) if value.name]
    body.output[:] = wanted  # A body leaves out what its node does not ask for.
    source = decode(LazyProto(onnx.ModelProto(ir_version=10, functions=[body])))
    [function] = source.functions.values()
    arguments = {**function.attributes, **op.node.attributes}
    copies = {formal: op.get(index) for index, formal in enumerate(function.graph.inputs)}
    nodes, _ = Cloner(b.model, copies, arguments, source).contents(function.graph)
    b.nodes += nodes
    _infer(b, nodes)
    results = {name: copies[value] for name, value in zip(wanted, function.graph.outputs, strict=True)}
    return [results.get(name) for name in all_outputs]


def _infer(b: Builder, nodes: Iterable[Node]) -> None:
    for node in nodes:
        b.shapes.adopt(node)
        if node.op_type == "Scan":  # The standard's bodies declare no types.
            for inner, outer in zip(node.subgraphs[0].inputs, node.inputs, strict=True):
                b.model.declare(inner, b.shapes[known(outer)].dtype, None)
        for graph in node.subgraphs:
            _infer(b, graph)
        b.shapes.infer(node)


def _context_dependent_body(op: Op, schema: Any) -> bytes:
    """Return a body that depends on the node's attributes and on the types of its inputs, if the op has one."""
    versions = [version for version in schema.context_dependent_function_opset_versions if version <= op.opset]
    if not versions:
        return b""
    types = [_type_proto(op, value).SerializeToString() for value in op.node.inputs]
    node = anonymous_proto(op.node).SerializeToString()
    return bytes(schema.get_context_dependent_function_with_opset_version(max(versions), node, types))


def _type_proto(op: Op, value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if container := op.facts_of(value).container:
        return onnx.TypeProto.FromString(container)
    shape, sizes = op.facts_of(value).shape, None
    if shape is not None:
        sizes = [size if isinstance(size, int) else None for size in shape]
    return onnx.helper.make_tensor_type_proto(op.dtype(value), sizes)
