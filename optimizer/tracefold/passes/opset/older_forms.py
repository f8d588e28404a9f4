"""Finds the nodes that mean the same at an older opset. onnx's converter refuses many for want of an adapter."""

from __future__ import annotations

from tracefold.ir import traits
from tracefold.ir.edit import add_initializer
from tracefold.ir.graph import Node, Value
from tracefold.ir.semantics import signature
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.dims import static
from tracefold.shapes.facts import Op, UnknownError, known
from tracefold.weights.weight import Weight

# Op -> the opset from which its later versions only add types, optional inputs and attributes with neutral defaults.
_ONLY_EXTENDED_SINCE = {
    **dict.fromkeys(traits.UNARY | traits.BROADCASTING, 8),
    **dict.fromkeys(traits.names("Constant ConstantOfShape Expand Identity MatMul Shape Size Tile Transpose"), 9),
    **dict.fromkeys(traits.names("GlobalAveragePool GlobalMaxPool InstanceNormalization PRelu Reshape Trilu"), 9),
    **dict.fromkeys(traits.names("AveragePool Concat Conv ConvTranspose CumSum DepthToSpace Flatten Gather"), 11),
    **dict.fromkeys(traits.names("GatherElements Gemm MaxPool Pad Range ScatterElements ScatterND Slice TopK"), 11),
    **dict.fromkeys(traits.names("BatchNormalization GRU LSTM RNN"), 9),
    **dict.fromkeys(traits.names("Resize Split Squeeze Unsqueeze QuantizeLinear DequantizeLinear"), 13),
}
_NEUTRAL = {"allowzero": 0, "training_mode": 0, "layout": 0, "antialias": 0, "reduction": "none", "saturate": 1}
_NEUTRAL |= {"keep_aspect_ratio_policy": "stretch", "start": 0, "block_size": 0, "output_dtype": 0}


def put_into_older_form(shapes: ShapeAnalysis, node: Node, target: int) -> bool:
    """Return whether the node, perhaps after a change to it, is right at the older opset as it is."""
    op = shapes.op(node)
    if op is None or target < _ONLY_EXTENDED_SINCE.get(op.type, shapes.opset):
        return False
    older = known(signature(op.type, "", target))
    if op.type == "Split" and "num_outputs" in node.attributes and "num_outputs" not in older.attribute_kinds:
        _spell_out_parts(shapes, op)
    newer = [name for name in node.attributes if name not in older.attribute_kinds]
    if not all(_is_neutral(op, name) for name in newer) or len(op.node.inputs) > older.most_inputs:
        return False
    for index, value in enumerate(node.inputs):
        if value is not None and shapes[value].dtype and not older.accepts(index, shapes[value].dtype):
            return False
    for name in newer:
        node.remove_attribute(name)
    return True


def _is_neutral(op: Op, name: str) -> bool:
    if name == "allowzero" and op.attr(name):  # It matters only for a target that holds a zero.
        return all(size != 0 for size in op.facts_of(op[1]).values or [0])
    if name == "dilations":
        return set(op.attr(name)) == {1}
    return name in _NEUTRAL and op.attr(name) == _NEUTRAL[name]


def _spell_out_parts(shapes: ShapeAnalysis, op: Op) -> None:
    try:
        parts = known(static(op.shape(value)[op.axis()] for value in op.node.outputs))
    except UnknownError:
        return
    sizes = Value(shapes.model.fresh_name("split"), Weight.from_array(list(parts)))
    add_initializer(shapes.model, known(op.node.graph), sizes)
    op.node.inputs = (op[0], None)
    op.node.replace_input(1, sizes)
    op.node.remove_attribute("num_outputs")
