"""Finds the constants that decide a shape or an axis.

They are part of a structure's fingerprint, which is the same in every release: the tables may gain new ops,
and nothing else about them may change.
"""

from __future__ import annotations

from tracefold.ir.attributes import attr
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.traits import names

_DECIDING_INPUTS = {
    op_type: indices
    for ops, indices in [
        ("ConstantOfShape BlackmanWindow HammingWindow HannWindow", (0,)),
        ("Reshape Expand Tile Squeeze Unsqueeze Split SplitToSequence TopK OneHot Upsample Compress", (1,)),
        ("CumSum CumProd LogCumSumExp CenterCropPad AffineGrid SequenceAt SequenceErase", (1,)),
        ("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd", (1,)),
        ("ReduceSum ReduceSumSquare", (1,)),
        ("MaxUnpool NonMaxSuppression SequenceInsert", (2,)),
        ("MelWeightMatrix", (0, 1)),
        ("Col2Im DFT", (1, 2)),
        ("Pad STFT", (1, 3)),
        ("Range", (0, 1, 2)),
        ("Resize", (1, 2, 3)),
        ("Slice", (1, 2, 3, 4)),
    ]
    for op_type in ops.split()
}
# Integers pass through these on their way into a shape, even beside values that come from an input.
_SHAPE_ARITHMETIC = names("Add Cast Concat Div Gather Identity Max Min Mul Reshape Slice Squeeze Sub Unsqueeze")
_SHAPE_READERS = ("Shape", "Size")
_FIRST_CARRIED_INPUT = {"Loop": 2, "Scan": 0}  # A Loop's first two are its trip count and its condition.


def shape_deciders(model: Model) -> set[Value]:
    """Return the constants from which a shape or an axis is computed."""
    deciding: list[Value | None] = []
    sources: dict[Value, list[Value | None]] = {}  # across the borders of functions and subgraphs
    from_data = {value for value in model.graph.inputs if not value.is_initializer}
    for root in model.roots():
        for node in all_nodes(root):
            deciding += _deciding_inputs(node)
            if node.op_type not in _SHAPE_READERS and not from_data.isdisjoint(node.inputs):
                from_data.update(node.outputs)
            for value, source in _passed_values(model, node):
                sources.setdefault(value, []).append(source)
    return _constants_behind(deciding, sources, from_data)


def _deciding_inputs(node: Node) -> list[Value | None]:
    """Return the inputs that a node reads as a shape or an axis."""
    if node.domain:
        return []
    inputs = node.inputs
    if node.op_type == "Loop" and inputs and len(node.outputs) > len(inputs) - 2:
        return [inputs[0]]  # The trip count is the length of what it scans out.
    return [inputs[index] for index in _DECIDING_INPUTS.get(node.op_type, ()) if index < len(inputs)]


def _constants_behind(
    deciding: list[Value | None], sources: dict[Value, list[Value | None]], from_data: set[Value]
) -> set[Value]:
    """Walk back from `deciding`. Behind a value that also depends on the model's inputs, only integers count."""
    pending = [(value, False) for value in deciding]
    found: set[Value] = set()
    seen: set[tuple[Value, bool]] = set()
    while pending:
        value, integers_only = pending.pop()
        if value is None or (value, integers_only) in seen:
            continue
        seen.add((value, integers_only))
        weight, producer = value.weight, value.producer
        if weight is not None and not (integers_only and weight.dtype.is_floating_point()):
            found.add(value)
        if value in sources:
            pending += [(source, integers_only) for source in sources[value]]
        elif producer is not None and producer.op_type not in _SHAPE_READERS:
            if value not in from_data:
                pending += [(operand, integers_only) for operand in producer.inputs]
            elif producer.op_type in _SHAPE_ARITHMETIC:
                pending += [(operand, True) for operand in producer.inputs]
    return found


def _passed_values(model: Model, node: Node) -> list[tuple[Value, Value | None]]:
    """Return each value that a node passes into or out of a function or a subgraph, with where it comes from."""
    if model.functions and node.op_id in model.functions:
        graph = model.functions[node.op_id].graph
        return [*zip(graph.inputs, node.inputs, strict=False), *zip(node.outputs, graph.outputs, strict=False)]
    if node.op_type == "If":
        return [pair for graph in node.subgraphs for pair in zip(node.outputs, graph.outputs, strict=False)]
    if node.op_type in _FIRST_CARRIED_INPUT:
        body, first = attr(node, "body"), _FIRST_CARRIED_INPUT[node.op_type]
        if isinstance(body, Graph):
            return list(zip(body.inputs[first:], node.inputs[first:], strict=False))
    return []
