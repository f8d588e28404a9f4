"""Computes the values of constant nodes in onnxruntime."""

from __future__ import annotations

from collections.abc import Sequence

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
    calls = any(node.op_id in shapes.model.functions for node in all_nodes(nodes))
    proto = onnx.ModelProto(ir_version=_IR_VERSION, functions=encoder.header().functions if calls else [])
    for domain, version in _opsets(shapes, nodes, calls).items():
        proto.opset_import.add(domain=domain, version=version)
    graph = proto.graph
    graph.name = "constants"
    computed = dict.fromkeys(value for node in nodes for value in node.outputs)
    stored = dict.fromkeys(value for node in nodes for value in reads(node) if value not in computed)
    encoder.name([*stored, *computed])
    for value in stored:
        weight = value.weight
        assert weight is not None
        encoder.initializer(value, weight, graph)
    for node in nodes:
        target = onnx.NodeProto()
        encoder.node(node, target)
        target.ClearField("name")
        graph.node.extend(_capped(target, graph) if node.op_type == "Loop" and not node.domain else [target])
    for value in wanted:
        graph.output.add(name=encoder.names[value])

    data = LazyProto(proto, encoder.payloads).to_bytes()
    with sandbox.session(data, max(len(data), most_bytes // 4), threads=1) as session:
        results = session.run({}, max(most_bytes, 8 * (FOLD_TRIPS + 1)))
    if any(name.startswith(_TRIPS) and len(trips) > FOLD_TRIPS for name, trips in results.items()):
        raise sandbox.RunError(f"a Loop makes more than {FOLD_TRIPS:,} trips")
    return {value: r for value in wanted if isinstance(r := results[encoder.names[value]], np.ndarray)}


def _opsets(shapes: ShapeAnalysis, nodes: Sequence[Node], calls: bool) -> dict[str, int]:
    """Return the oldest opsets at which these nodes mean what they do now, as onnxruntime may lack the newest."""
    if calls:
        return shapes.model.opsets | shapes.semantics.opsets
    opsets = {"": min(shapes.opset, 7)}
    for node in all_nodes(nodes):
        found = shapes.semantics.signature(node)
        assert found is not None
        # An op that runs through its function body may have one only from some later opset on.
        since = max(found.schema.since_version, 0 if node.domain else min(shapes.opset, 21))
        opsets[node.domain] = max(opsets.get(node.domain, 0), since)
    return opsets


def _capped(loop: onnx.NodeProto, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Stop a Loop one trip past the limit, and make it tell how many trips it made."""
    tag = len(graph.output)
    cap, trips, body = f"{_CAP}{tag}", f"{_TRIPS}{tag}", loop.attribute[0].g
    if not body.input or len(body.output) != len(loop.output) + 1:
        raise sandbox.RunError("a Loop does not fit its body")
    store_array(graph, cap, np.int64(FOLD_TRIPS + 1))
    nodes = []
    if loop.input and loop.input[0]:
        make = onnx.helper.make_node
        nodes = [  # Old opsets compare only floats.
            make("Cast", [loop.input[0]], [f"{cap}.asked"], to=onnx.TensorProto.FLOAT),
            make("Cast", [cap], [f"{cap}.float"], to=onnx.TensorProto.FLOAT),
            make("Min", [f"{cap}.asked", f"{cap}.float"], [f"{cap}.least"]),
            make("Cast", [f"{cap}.least"], [cap := f"{cap}.trips"], to=onnx.TensorProto.INT64),
        ]
    loop.input[:] = [cap, *(loop.input[1:] or [""])]
    body.node.append(onnx.helper.make_node("Identity", [body.input[0].name], [f"{trips}.one"]))
    body.output.add(name=f"{trips}.one")
    loop.output.append(trips)
    graph.output.add(name=trips)
    return [*nodes, loop]
