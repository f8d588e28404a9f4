"""Makes each Scan of a step take what its body reads as inputs. OpenVINO loads none that reads outer values."""

from __future__ import annotations

from tracefold.autodiff.builder import GradientBuilder
from tracefold.ir.attributes import attr, attrs
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import all_graphs, all_nodes
from tracefold.ir.query import reads
from tracefold.shapes.analysis import ShapeAnalysis


def pass_outer_values_as_states(shapes: ShapeAnalysis) -> None:
    """Pass each outer value that a Scan reads as a state that never changes. Constants may stay outside."""
    for node in list(all_nodes(shapes.model.graph)):
        if node.op_type == "Scan" and shapes.op(node) is not None:
            outer = _outer_values(shapes, node)
            if outer:
                _add_states(shapes, node, outer)


def _outer_values(shapes: ShapeAnalysis, scan: Node) -> list[Value]:
    body = attr(scan, "body")
    inside = set(all_graphs(body))
    read = dict.fromkeys(value for node in body for value in reads(node) if value.graph not in inside)
    # A state has to be a tensor.
    return [value for value in read if shapes.constant(value) is None and shapes[value].dtype]


def _add_states(shapes: ShapeAnalysis, scan: Node, outer: list[Value]) -> None:
    b, inner, body = GradientBuilder(shapes), GradientBuilder(shapes), attr(scan, "body")
    states = {value: inner.body_input(value) for value in outer}
    for node in all_nodes(body):
        for index, value in enumerate(node.inputs):
            if value is not None and value in states:
                node.replace_input(index, states[value])
    passed = [b.model.declare(inner.Identity(state), inner.dtype(state), None) for state in states.values()]
    inner.move_into(body)
    body.set_inputs([*states.values(), *body.inputs])
    body.set_outputs([*passed, *body.outputs])
    settings = attrs(scan)
    scan.remove_attribute("body")
    results = b.multi("Scan", len(body.outputs), *outer, *scan.inputs, **settings)
    b.nodes[-1].name = scan.name
    b.substitute(scan, results[len(outer) :])
