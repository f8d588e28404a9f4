"""Rewrites ops that have no gradient rule as ops that do: by a lowering, or through their function body."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tracefold.autodiff import flow
from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.errors import attributed_to
from tracefold.autodiff.registry import LOWERINGS, has_rule, rule_name
from tracefold.ir.graph import Graph, Node, Value
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.bodies import build_body, function_body
from tracefold.shapes.facts import Op


def lower(shapes: ShapeAnalysis, parameters: Collection[Value], labels: dict[str, str]) -> bool:
    """Lower the nodes between the parameters and the graph's outputs. Return whether there were any.

    `labels` maps the names of values to the label of the node that they came from.
    """
    return _lower_graph(shapes, shapes.model.graph, parameters, labels)


def _lower_graph(shapes: ShapeAnalysis, graph: Graph, sources: Collection[Value], labels: dict[str, str]) -> bool:
    nodes, changed = list(graph), False
    varying = flow.varying_values(shapes, nodes, sources)
    for node in flow.backward_order(nodes, varying, graph.outputs):
        with attributed_to(node):
            if _lower_node(shapes, node, labels):
                changed = True
                continue
            for inner in node.subgraphs:
                changed |= _lower_graph(shapes, inner, flow.varying_on_entry(shapes, inner, varying), labels)
    return changed


def _lower_node(shapes: ShapeAnalysis, node: Node, labels: dict[str, str]) -> bool:
    name, op = rule_name(node), shapes.op(node) or shapes.contrib_op(node)
    if op is None or (name not in LOWERINGS and (has_rule(name) or node.domain)):
        return False
    b = GradientBuilder(shapes)
    results = LOWERINGS.get(name, _function_body)(op, b)
    if results is None:
        b.discard()
        return False
    _label_new_values(b, labels.get(op.out.name, op.type), labels)
    b.substitute(node, results)
    return True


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
