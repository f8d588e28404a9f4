"""The changes of the standard that only extended an op. Any other change must be translated, or is refused.

An extension adds types, optional inputs and outputs, attributes whose defaults keep the old meaning, or cases that were
invalid before. Every node can go up through one. Going down, a node must not use what was added: new types, inputs and
attributes are found from the schemas, and `downgrades` handles new cases.
"""

from __future__ import annotations

import onnx

from tracefold.ir import traits
from tracefold.ir.graph import Node
from tracefold.ir.semantics import NEGATIVE_AXES_SINCE_11, OpSignature
from tracefold.passes.opset.translator import InexpressibleError

_ANY_TYPE = "Constant Flatten Identity If Loop Pad Reshape Scan Shape Size Squeeze Transpose Unsqueeze"
_CONVERTING = "Cast CastLike DequantizeLinear QuantizeLinear"
_REDUCTIONS = " ".join(traits.REDUCTIONS - {"ReduceSum"})
_EXTENDED_IN = {
    2: "GlobalLpPool",
    3: "GRU",
    6: "Abs Add BatchNormalization Ceil Clip Div Dropout Elu Exp Floor Gemm HardSigmoid InstanceNormalization "
    "LeakyRelu Log Max Mean Min Mul Neg PRelu Reciprocal Relu Selu Sigmoid Sqrt Sub Sum Tanh",
    7: "AveragePool",
    8: "Max MaxPool Mean Min Sum",
    9: "BatchNormalization Cast Constant Flatten Gemm Greater Less MatMul PRelu",
    10: "AveragePool MaxPool",
    11: "AveragePool Constant Conv ConvTranspose DepthToSpace Equal Gemm If Loop LpPool MaxPool MaxUnpool "
    f"NonMaxSuppression OneHot Scan {' '.join(NEGATIVE_AXES_SINCE_11)}",
    12: "ArgMax ArgMin Clip Constant GatherND Max MaxPool Min Pow ReduceMax ReduceMin",
    13: "Abs Add ArgMax ArgMin Cast Ceil Clip Concat Constant DepthToSpace DequantizeLinear Div Dropout Equal Erf Exp "
    "Expand Flatten Floor Gather GatherElements GatherND Gemm Greater Identity If IsNaN LRN Less Log Loop MatMul Max "
    "Mean MeanVarianceNormalization Min Mod Mul Neg NegativeLogLikelihoodLoss NonZero Pad Pow QuantizeLinear "
    "Reciprocal Relu Reshape ScatterElements ScatterND Shape Sigmoid Sign Size Slice SoftmaxCrossEntropyLoss "
    f"SpaceToDepth Sqrt Sub Sum Tanh Tile Transpose {_REDUCTIONS}",
    14: "Add BatchNormalization CumSum Div GRU Identity LSTM Mul RNN Relu Reshape Sub",
    15: "BatchNormalization Pow Shape",
    16: "GreaterOrEqual Identity If LeakyRelu LessOrEqual Loop PRelu Scan ScatterElements ScatterND Where",
    18: "LpPool OptionalGetElement OptionalHasElement Pad Resize ScatterElements ScatterND",
    19: f"AveragePool Constant Equal Identity If Loop Pad Reshape Resize Scan Shape Size {_CONVERTING}",
    20: "ConstantOfShape IsInf IsNaN ReduceMax ReduceMin",
    21: f"ConstantOfShape QLinearMatMul {_ANY_TYPE} {_CONVERTING}",
    22: "Acos Acosh Asin Asinh Atan Atanh AveragePool Conv ConvTranspose Cos Cosh DeformConv Det Dropout Elu EyeLike "
    "GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample GRU HardSigmoid HardSwish InstanceNormalization "
    "LpNormalization LpPool LSTM MaxPool MaxRoiPool MaxUnpool Mish NegativeLogLikelihoodLoss RNN RoiAlign Round Selu "
    f"Sin Sinh Softplus Softsign Tan ThresholdedRelu {' '.join(traits.RANDOM)}",
    23: f"ConstantOfShape {_ANY_TYPE} {_CONVERTING}",
    24: f"ConstantOfShape DequantizeLinear QuantizeLinear SplitToSequence TopK {_ANY_TYPE}",
    25: f"Attention ConstantOfShape {_ANY_TYPE} {_CONVERTING}",
    27: "Range",
    28: "BitShift Cast Celu Compress DepthToSpace DequantizeLinear Einsum Mod OneHot Optional OptionalGetElement "
    "OptionalHasElement QuantizeLinear ReduceLogSum ReduceLogSumExp ReverseSequence SpaceToDepth Unique",
    29: "CausalConvWithState GatherND Gemm LinearAttention MeanVarianceNormalization ScatterElements ScatterND",
}
EXTENSIONS = frozenset((op, opset) for opset, ops in _EXTENDED_IN.items() for op in traits.names(ops))
# The choices that an attribute gained, with their opsets.
_CHOICES_SINCE = {
    ("Pad", "mode"): {"wrap": 19},
    ("Resize", "coordinate_transformation_mode"): {"half_pixel_symmetric": 19},
    ("ScatterElements", "reduction"): {"max": 18, "min": 18, "mean": 29},
    ("ScatterND", "reduction"): {"max": 18, "min": 18, "mean": 29},
}
# These are hints, or matter only for types that came with them.
_WITHOUT_EFFECT = frozenset(["consumed_inputs", "round_mode", "saturate"])


def drop_unused_additions(node: Node, own: OpSignature, other: OpSignature) -> None:
    """Fit a node to another version of its op, by dropping the attributes that it lacks. Raise if one matters."""
    schema = other.schema
    for name, attribute in list(node.attributes.items()):
        since = _CHOICES_SINCE.get((node.op_type, name))
        if since and since.get(attribute.value, 0) > schema.since_version:
            raise InexpressibleError(f"it has no {name} {attribute.value!r}")
        if name not in other.attribute_kinds:
            if not _is_neutral(own, name, attribute.value):
                raise InexpressibleError(f"it has no attribute {name!r} for this op")
            node.remove_attribute(name)
    if any(node.inputs[schema.max_input :]) or any(value.name for value in node.outputs[schema.max_output :]):
        raise InexpressibleError("it has fewer inputs or outputs for this op")
    if len(node.inputs) < schema.min_input or not all(node.inputs[index] for index in other.required):
        raise InexpressibleError("it needs an input that is left out")
    node.inputs, node.outputs = node.inputs[: schema.max_input], node.outputs[: schema.max_output]


def _is_neutral(own: OpSignature, name: str, value: object) -> bool:
    if name in _WITHOUT_EFFECT:
        return True
    if name == "dilations":
        return isinstance(value, tuple) and set(value) == {1}
    if name not in own.attribute_kinds or not own.schema.attributes[name].default_value.type:
        return False
    default = onnx.helper.get_attribute_value(own.schema.attributes[name].default_value)
    return bool(value == (default.decode() if isinstance(default, bytes) else default))
