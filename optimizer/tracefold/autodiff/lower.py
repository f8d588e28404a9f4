"""Rewrites ops that have no gradient rule as ops that do: by a lowering, or through their function body."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import onnx

from tracefold.autodiff import flow
from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.errors import attributed_to
from tracefold.autodiff.registry import LOWERINGS, has_rule
from tracefold.ir.clone import Cloner
from tracefold.ir.graph import Value
from tracefold.ir.model import all_nodes
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import Op, known
from tracefold.shapes.fallback import anonymous_proto
from tracefold.storage.decode import decode
from tracefold.storage.lazy_proto import LazyProto


def lower(shapes: ShapeAnalysis, parameters: Collection[Value], labels: dict[str, str]) -> bool:
    """Lower the nodes between the parameters and the graph's outputs. Return whether there were any.

    `labels` maps the names of values to the label of the node that they came from.
    """
    graph = shapes.model.graph
    nodes, changed = list(graph), False
    for node in flow.backward_order(nodes, flow.varying_values(shapes, nodes, parameters), graph.outputs):
        op = shapes.op(node)
        if op is None or (has_rule(op.type) and op.type not in LOWERINGS):
            continue
        b = GradientBuilder(shapes)
        with attributed_to(node):
            results = LOWERINGS.get(op.type, _function_body)(op, b)
        if results is None:
            b.discard()
            continue
        _label_new_values(b, labels.get(op.out.name, op.type), labels)
        b.substitute(node, results)
        changed = True
    return changed


def _label_new_values(b: GradientBuilder, label: str, labels: dict[str, str]) -> None:
    """Give each value that was built a name of its own, and note `label` under that name."""
    for node in b.nodes:
        for value in node.outputs:
            if value.name:
                value.name = b.model.fresh_name(value.name)
                labels[value.name] = label


def _function_body(op: Op, b: GradientBuilder) -> Sequence[Value | None] | None:
    """Lower an op to the function that the ONNX standard defines it by, if there is one."""
    schema = known(b.shapes.semantics.signature(op.node)).schema
    body = _schema_body(op, schema)
    if body is None:
        return None
    for attribute in schema.attributes.values():
        if attribute.default_value.type:
            body.attribute_proto.append(attribute.default_value)
    all_outputs = list(body.output)
    wanted = [name for name, value in zip(all_outputs, op.node.outputs, strict=False) if value.name]
    body.output[:] = wanted  # A body leaves out what its node does not ask for.
    results = dict(zip(wanted, _inline(op, b, body), strict=True))
    return [results.get(name) for name in all_outputs]


def _inline(op: Op, b: GradientBuilder, body: onnx.FunctionProto) -> list[Value | None]:
    """Build a function's nodes on the inputs and attributes of `op`, and return its outputs."""
    source = decode(LazyProto(onnx.ModelProto(ir_version=10, functions=[body])))
    [function] = source.functions.values()
    arguments = {**function.attributes, **op.node.attributes}
    copies = {formal: op.get(index) for index, formal in enumerate(function.graph.inputs)}
    nodes, _ = Cloner(b.model, copies, arguments, source).contents(function.graph)
    b.nodes += nodes
    for node in all_nodes(nodes):
        b.shapes.adopt(node)
        b.shapes.infer(node)
    return [copies[value] for value in function.graph.outputs]


def _schema_body(op: Op, schema: Any) -> onnx.FunctionProto | None:
    """Return the newest body that the ONNX standard gives for this node at the model's opset."""
    versions = [version for version in schema.function_opset_versions if version <= op.opset]
    if versions:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(max(versions)))
    return _context_dependent_body(op, schema)


def _context_dependent_body(op: Op, schema: Any) -> onnx.FunctionProto | None:
    """Return a body that depends on the node's attributes and on the types of its inputs, if the op has one."""
    versions = [version for version in schema.context_dependent_function_opset_versions if version <= op.opset]
    if not versions:
        return None
    types = [_type_proto(op, value).SerializeToString() for value in op.node.inputs]
    serialized = schema.get_context_dependent_function_with_opset_version(
        max(versions), anonymous_proto(op.node).SerializeToString(), types
    )
    if not serialized:
        return None
    return onnx.FunctionProto.FromString(serialized)


def _type_proto(op: Op, value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape, sizes = op.facts_of(value).shape, None
    if shape is not None:
        sizes = [size if isinstance(size, int) else None for size in shape]
    return onnx.helper.make_tensor_type_proto(op.dtype(value), sizes)
