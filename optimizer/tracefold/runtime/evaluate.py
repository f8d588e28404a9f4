"""Computes the values of constant nodes in onnxruntime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from tracefold.ir.graph import Node, Value
from tracefold.ir.model import all_nodes
from tracefold.ir.query import reads
from tracefold.limits import FOLD_TRIPS
from tracefold.runtime import sandbox
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.storage.encode import Encoder
from tracefold.storage.lazy_proto import LazyProto
from tracefold.weights.blocks import Array
from tracefold.weights.weight import store_array

_IR_VERSION = 10  # Every supported onnxruntime opens it, and it has all that a node can need.
_CAP, _TRIPS = "tracefold.cap", "tracefold.trips"


def evaluate(
    shapes: ShapeAnalysis, nodes: Sequence[Node], wanted: Sequence[Value], most_bytes: int
) -> dict[Value, Array]:
    """Run nodes, given in order, in one session. Values that are no tensors or too large are left out."""
    encoder = Encoder(shapes.model)
    proto = _empty_model(shapes, nodes, encoder)
    _fill_graph(proto.graph, nodes, wanted, encoder)
    results = _run(LazyProto(proto, encoder.payloads).to_bytes(), most_bytes)
    arrays = {}
    for value in wanted:
        result = results[encoder.names[value]]
        if isinstance(result, np.ndarray):
            arrays[value] = result
    return arrays


def _empty_model(shapes: ShapeAnalysis, nodes: Sequence[Node], encoder: Encoder) -> onnx.ModelProto:
    """Return a model with the opsets and the functions that these nodes need."""
    proto = onnx.ModelProto(ir_version=_IR_VERSION)
    if any(node.op_id in shapes.model.functions for node in all_nodes(nodes)):
        proto.functions.extend(encoder.header().functions)
        opsets = shapes.model.opsets | shapes.semantics.opsets
    else:
        opsets = _oldest_opsets(shapes, nodes)
    for domain, version in opsets.items():
        proto.opset_import.add(domain=domain, version=version)
    return proto


def _fill_graph(graph: onnx.GraphProto, nodes: Sequence[Node], wanted: Sequence[Value], encoder: Encoder) -> None:
    graph.name = "constants"
    computed = dict.fromkeys(value for node in nodes for value in node.outputs)
    constants = dict.fromkeys(value for node in nodes for value in reads(node) if value not in computed)
    encoder.name([*constants, *computed])
    for value in constants:
        weight = value.weight
        assert weight is not None
        encoder.initializer(value, weight, graph)
    for node in nodes:
        target = onnx.NodeProto()
        encoder.node(node, target)
        target.ClearField("name")
        if node.op_type == "Loop" and not node.domain:
            _cap_trips(target, graph)
        graph.node.append(target)
    for value in wanted:
        graph.output.add(name=encoder.names[value])


def _run(model: bytes, most_bytes: int) -> dict[str, Any]:
    trip_list_bytes = 8 * (FOLD_TRIPS + 1)  # an int64 for each trip of a capped Loop
    with sandbox.session(model, max(len(model), most_bytes // 4), threads=1) as session:
        results = session.run({}, max(most_bytes, trip_list_bytes))
    if any(name.startswith(_TRIPS) and len(trips) > FOLD_TRIPS for name, trips in results.items()):
        raise sandbox.RunError(f"a Loop makes more than {FOLD_TRIPS:,} trips")
    return results


def _oldest_opsets(shapes: ShapeAnalysis, nodes: Sequence[Node]) -> dict[str, int]:
    """Return the oldest opsets at which these nodes mean what they do now, as onnxruntime may lack the newest."""
    opsets = {"": min(shapes.opset, 7)}
    for node in all_nodes(nodes):
        found = shapes.semantics.signature(node)
        assert found is not None
        since = found.schema.since_version
        if not node.domain:  # An op that runs through its function body may have one only from a later opset on.
            since = max(since, min(shapes.opset, 21))
        opsets[node.domain] = max(opsets.get(node.domain, 0), since)
    return opsets


def _cap_trips(loop: onnx.NodeProto, graph: onnx.GraphProto) -> None:
    """Stop a Loop one trip past the limit, and give the graph an output that lists its trips."""
    number = len(graph.output)
    cap, trips = f"{_CAP}{number}", f"{_TRIPS}{number}"
    body = loop.attribute[0].g
    if not body.input or len(body.output) != len(loop.output) + 1:
        raise sandbox.RunError("a Loop does not fit its body")
    store_array(graph, cap, np.int64(FOLD_TRIPS + 1))
    while len(loop.input) < 2:  # The trip count and the condition may be left out.
        loop.input.append("")
    if loop.input[0]:
        loop.input[0] = _add_minimum(graph, loop.input[0], cap)
    else:
        loop.input[0] = cap
    body.node.append(onnx.helper.make_node("Identity", [body.input[0].name], [f"{trips}.one"]))
    body.output.add(name=f"{trips}.one")
    loop.output.append(trips)
    graph.output.add(name=trips)


def _add_minimum(graph: onnx.GraphProto, asked: str, cap: str) -> str:
    """Add nodes that take the lesser of two trip counts, and return its name. Old opsets compare only floats."""
    make_node = onnx.helper.make_node
    nodes = [
        make_node("Cast", [asked], [f"{cap}.asked"], to=onnx.TensorProto.FLOAT),
        make_node("Cast", [cap], [f"{cap}.float"], to=onnx.TensorProto.FLOAT),
        make_node("Min", [f"{cap}.asked", f"{cap}.float"], [f"{cap}.least"]),
        make_node("Cast", [f"{cap}.least"], [f"{cap}.trips"], to=onnx.TensorProto.INT64),
    ]
    graph.node.extend(nodes)
    return f"{cap}.trips"
