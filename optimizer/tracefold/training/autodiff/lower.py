"""Rewrites ops that have no gradient rule as ops that do: by a lowering, or through their function body."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import onnx

from tracefold.ir.clone import Cloner
from tracefold.ir.graph import Value
from tracefold.ir.model import all_nodes
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import Op, known
from tracefold.storage.decode import decode
from tracefold.storage.encode import write_attribute
from tracefold.storage.lazy_proto import LazyProto
from tracefold.training.autodiff import flow
from tracefold.training.autodiff.builder import LOWERINGS, NODE_RULES, RULES, GradientBuilder, blaming


def lower(shapes: ShapeAnalysis, parameters: Collection[Value], labels: dict[str, str]) -> bool:
    """Lower the nodes between the parameters and the graph's outputs. Return whether there were any.

    `labels` maps the names of values to the label of the node that they came from.
    """
    model, graph = shapes.model, shapes.model.graph
    nodes, changed = list(graph), False
    for node in flow.backward_order(nodes, flow.varying_values(shapes, nodes, parameters), graph.outputs):
        op, b = shapes.op(node), GradientBuilder(shapes)
        if op is None or (op.type not in LOWERINGS and (op.type in RULES or op.type in NODE_RULES)):
            continue
        with blaming(node):
            results = LOWERINGS.get(op.type, _function_body)(op, b)
        if results is None:
            b.discard()
            continue
        label = labels.get(op.out.name, op.type)
        for value in (value for added in b.nodes for value in added.outputs if value.name):
            value.name = model.fresh_name(value.name)
            labels[value.name] = label
        b.substitute(node, results)
        changed = True
    return changed


def _function_body(op: Op, b: GradientBuilder) -> Sequence[Value | None] | None:
    schema = known(b.shapes.semantics.signature(op.node)).schema
    body = _schema_body(op, schema)
    if body is None:
        return None
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.type)
    wanted = [name for name, value in zip(body.output, op.node.outputs, strict=False) if value.name]
    formals, body.output[:] = list(body.output), wanted  # A body leaves out what its node does not ask for.
    source = decode(LazyProto(onnx.ModelProto(ir_version=10, functions=[body])))
    [function] = source.functions.values()
    arguments = {**function.attributes, **op.node.attributes}
    values = dict(zip(function.graph.inputs, [*op.node.inputs, *[None] * len(function.graph.inputs)], strict=False))
    nodes, _ = Cloner(b.model, values, arguments, source).contents(function.graph)
    b.nodes += nodes
    for node in all_nodes(nodes):
        b.shapes.adopt(node)
        b.shapes.infer(node)
    results = dict(zip(wanted, function.graph.outputs, strict=True))
    return [values[results[name]] if name in results else None for name in formals]


def _schema_body(op: Op, schema: Any) -> onnx.FunctionProto | None:
    """Return the newest body that the standard gives for this node at the model's opset."""
    if versions := [version for version in schema.function_opset_versions if version <= op.opset]:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(max(versions)))
    versions = [version for version in schema.context_dependent_function_opset_versions if version <= op.opset]
    if not versions:
        return None
    node = onnx.NodeProto(op_type=op.type, output=[value.name for value in op.node.outputs])
    node.input.extend("" if value is None else value.name for value in op.node.inputs)
    for attribute in op.node.attributes.values():
        write_attribute(attribute, node.attribute.add(), None)
    types = [onnx.TypeProto() if value is None else _type(op, value) for value in op.node.inputs]
    serialized = schema.get_context_dependent_function_with_opset_version(
        max(versions), node.SerializeToString(), [kind.SerializeToString() for kind in types]
    )
    return onnx.FunctionProto.FromString(serialized) if serialized else None


def _type(op: Op, value: Value) -> onnx.TypeProto:
    shape = op.facts_of(value).shape
    sizes = None if shape is None else [size if isinstance(size, int) else None for size in shape]
    return onnx.helper.make_tensor_type_proto(op.dtype(value), sizes)
