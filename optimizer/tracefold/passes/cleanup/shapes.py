"""Declares the inferred types and shapes of inner values."""

from __future__ import annotations

import onnx

from tracefold.events import Changed
from tracefold.ir.graph import Value
from tracefold.ir.model import all_nodes
from tracefold.program.program import Program
from tracefold.shapes.analysis import ShapeAnalysis


def declare_inner_values(program: Program) -> list[Changed]:
    shapes = program.shapes()
    values = [value for node in all_nodes(program.model.graph) for value in node.outputs if value.name]
    inner = [value for value in values if not value.is_graph_output]
    return [Changed("values declared", sum(declare_as_inferred(shapes, value) for value in inner))]


def declare_as_inferred(shapes: ShapeAnalysis, value: Value) -> bool:
    """Declare a value's inferred type and shape. Return whether it then has a declaration."""
    facts, model = shapes[value], shapes.model
    if facts.container is not None:
        model.declared[value] = onnx.ValueInfoProto(type=onnx.TypeProto.FromString(facts.container))
    elif facts.dtype and (facts.shape is not None or value not in model.declared):
        model.declare(value, facts.dtype, shapes.as_declared(facts.shape))
    return value in model.declared
