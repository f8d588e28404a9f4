"""Keeps the frozen start of a model apart from the rest of its step, so that it can run once for each example."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from tracefold.autodiff.flow import data_inputs
from tracefold.errors import present
from tracefold.ir import traits
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import all_nodes
from tracefold.ir.order import ancestors
from tracefold.ir.query import reads
from tracefold.limits import KIB
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import FLOATS, PLAIN

_LEAST_BYTES = 32 * KIB  # of weights. Below that, reading the results back costs as much as computing them.


def frozen_results(shapes: ShapeAnalysis, varying_inputs: Collection[str]) -> list[Value]:
    """Return what the trained nodes read of the frozen ones, if those hold most of the model's work."""
    graph = shapes.model.graph
    varying = {value for value in graph.inputs if value.name in varying_inputs}
    from_data = {value for value in graph.inputs if value not in varying and value.weight is None}
    trained = []
    for node in graph:
        if not varying.isdisjoint(reads(node)) or any(map(shapes.semantics.is_random, all_nodes([node]))):
            varying.update(node.outputs)
            trained.append(node)
        elif not from_data.isdisjoint(data_inputs(node)):
            from_data.update(node.outputs)
    read = dict.fromkeys(value for node in trained for value in reads(node) if value in from_data and value.producer)
    results = [value for value in read if shapes[value].dtype in FLOATS & PLAIN and shapes[value].shape]
    rest = ancestors(graph.outputs, inputs=lambda node: [value for value in reads(node) if value not in results])
    spared = _weight_bytes(shapes, set(graph).difference(rest), from_data)
    if spared < max(_LEAST_BYTES, _weight_bytes(shapes, rest, from_data)):
        return []
    return results


def _weight_bytes(shapes: ShapeAnalysis, nodes: Iterable[Node], from_data: Collection[Value]) -> int:
    operands = {value for node in nodes if node.op_type not in traits.SELECTS_ELEMENTS for value in reads(node)}
    return sum(shapes[value].nbytes or 0 for value in operands if value not in from_data and not _is_computed(value))


def _is_computed(value: Value) -> bool:
    node = value.producer
    return node is not None and (node.op_type not in traits.SELECTS_ELEMENTS or _is_computed(present(node.inputs[0])))


def cut_at(shapes: ShapeAnalysis, results: list[Value]) -> list[Value]:
    """Make the nodes after some values read new inputs instead, so that folding cannot reach across. Return those."""
    model, frozen = shapes.model, set(all_nodes(ancestors(results)))
    inputs = []
    for value in results:
        facts, stand_in = shapes[value], Value(model.fresh_name("features"))
        model.graph.add_input(model.declare(stand_in, facts.dtype, shapes.as_declared(facts.shape)))
        shapes[stand_in] = facts
        for node, index in value.uses():
            if node not in frozen:
                node.replace_input(index, stand_in)
        inputs.append(stand_in)
    return inputs


def rejoin(graph: Graph, stand_ins: list[Value], results: list[Value]) -> None:
    """Undo `cut_at`."""
    for stand_in, value in zip(stand_ins, results, strict=True):
        stand_in.redirect_to(value)
    graph.set_inputs([value for value in graph.inputs if value not in stand_ins])
    if results:
        graph.extend(ancestors(graph.outputs))  # This puts the nodes in order again.
