"""Finds the constants that decide a shape or an axis.

They are part of a structure's fingerprint, which is the same in every release: the tables may gain new ops,
and nothing else about them may change.
"""

from __future__ import annotations

from tracefold.ir.attributes import attr
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.shapes.families import names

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
_PLUMBING = names("Add Cast Concat Div Gather Identity Max Min Mul Reshape Slice Squeeze Sub Unsqueeze")
_MEASURES = ("Shape", "Size")


def shape_deciders(model: Model) -> set[Value]:
    """Return the constants, and the values on the way, from which a shape or an axis is computed."""
    pending: list[tuple[Value | None, bool]] = []
    passed: dict[Value, list[Value | None]] = {}  # across the borders of functions and subgraphs
    from_data: set[Value] = {value for value in model.graph.inputs if not value.is_initializer}
    for node in (node for root in model.roots() for node in all_nodes(root)):
        inputs = node.inputs
        if not node.domain:
            deciding = _DECIDING_INPUTS.get(node.op_type, ())
            pending += [(inputs[index], False) for index in deciding if index < len(inputs)]
            if node.op_type == "Loop" and inputs and len(node.outputs) > len(inputs) - 2:
                pending.append((inputs[0], False))  # The trip count is the length of what it scans out.
        if node.op_type not in _MEASURES and not from_data.isdisjoint(inputs):
            from_data.update(node.outputs)
        _link(model, node, passed)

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
        if value in passed:
            pending += [(source, integers_only) for source in passed[value]]
        elif producer is not None and producer.op_type not in _MEASURES:
            mixed = value in from_data
            if not mixed or producer.op_type in _PLUMBING:
                pending += [(operand, integers_only or mixed) for operand in producer.inputs]
    return found


def _link(model: Model, node: Node, passed: dict[Value, list[Value | None]]) -> None:
    pairs: list[tuple[Value, Value | None]] = []
    if model.functions and (function := model.functions.get(node.op_id)):
        pairs = [
            *zip(function.graph.inputs, node.inputs, strict=False),
            *zip(node.outputs, function.graph.outputs, strict=False),
        ]
    elif node.op_type == "If":
        pairs = [pair for graph in node.subgraphs for pair in zip(node.outputs, graph.outputs, strict=False)]
    elif node.op_type in ("Loop", "Scan") and isinstance(body := attr(node, "body"), Graph):
        skip = 2 if node.op_type == "Loop" else 0
        pairs = list(zip(body.inputs[skip:], node.inputs[skip:], strict=False))
    for value, source in pairs:
        passed.setdefault(value, []).append(source)
