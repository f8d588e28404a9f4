"""Rewrites ops that have no gradient rule as ops that do: by a lowering, or through their function body."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tracefold.autodiff import flow
from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.errors import attributed_to
from tracefold.autodiff.registry import LOWERINGS, has_rule
from tracefold.ir.graph import Value
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.bodies import build_body, function_body
from tracefold.shapes.facts import Op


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
    body = function_body(op)
    return None if body is None else build_body(op, b, body)
