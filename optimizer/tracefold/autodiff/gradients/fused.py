"""Lowers onnxruntime's fused normalizations, activations and products to ops that have gradients."""

from __future__ import annotations

import math

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.errors import NoGradientError
from tracefold.autodiff.gradients.normalization import with_statistics
from tracefold.autodiff.registry import contrib, lowering
from tracefold.ir.graph import Value
from tracefold.shapes.facts import Op
from tracefold.weights.datatypes import DataType

_EPSILON = 1e-12  # the default of these ops


def _sum(b: GradientBuilder, *terms: Value | None) -> Value:
    return b.add_all([term for term in terms if term is not None])


@lowering(contrib("SkipLayerNormalization"))
def skip_norm(op: Op, b: GradientBuilder) -> list[Value]:
    total = _sum(b, op[0], op[1], op.get(4))
    result = b.LayerNormalization(total, op[2], op.get(3), epsilon=op.attr("epsilon", _EPSILON))
    return [*with_statistics(b, result), total]


@lowering(contrib("SkipSimplifiedLayerNormalization"))
def skip_rms_norm(op: Op, b: GradientBuilder) -> list[Value]:
    total = _sum(b, op[0], op[1], op.get(3))
    result = b.SimplifiedLayerNormalization(total, op[2], epsilon=op.attr("epsilon", _EPSILON))
    _, factor = with_statistics(b, result)
    return [result, b.zeros(factor), factor, total]  # onnxruntime gives a mean of zero.


@lowering(contrib("EmbedLayerNormalization"))
def embedding_norm(op: Op, b: GradientBuilder) -> list[Value]:
    tokens, segments, mask, positions = op[0], op.get(1), op.get(7), op.get(8) or b.arange(b.size(op[0], 1))
    total = _sum(b, b.Gather(op[2], tokens), b.Gather(op[3], positions), segments and b.Gather(op[4], segments))
    result = b.LayerNormalization(total, op[5], op[6], epsilon=op.attr("epsilon", _EPSILON))
    is_on = b.Cast(b.Equal(mask or b.zeros(tokens), 1), to=DataType.INT32.value)
    return [result, b.sum(is_on, [1], keep=False), total]


@lowering(contrib("Gelu BiasGelu FastGelu"))
def gelu(op: Op, b: GradientBuilder) -> list[Value]:
    x = _sum(b, op[0], op.get(1))
    if op.type == "FastGelu":
        curve = b.Tanh(b.Mul(b.Add(x, b.Mul(b.Pow(x, 3), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        curve = b.Erf(b.Div(x, math.sqrt(2)))
    return [b.Mul(b.Mul(x, b.Add(curve, 1)), 0.5)]


@lowering(contrib("QuickGelu"))
def quick_gelu(op: Op, b: GradientBuilder) -> list[Value]:
    return [b.Mul(op[0], b.Sigmoid(b.Mul(op[0], op.attr("alpha", 1.702))))]


@lowering(contrib("FusedMatMul"))
def fused_product(op: Op, b: GradientBuilder) -> list[Value]:
    if op.attr("transBatchA") or op.attr("transBatchB"):
        raise NoGradientError("it moves a batch axis")
    operands = op.inputs
    for index, name in enumerate(("transA", "transB")):
        if op.attr(name) and (rank := op.rank(index)) > 1:
            operands[index] = b.Transpose(op[index], perm=[*range(rank - 2), rank - 1, rank - 2])
    return [b.Mul(b.MatMul(*operands), op.attr("alpha", 1.0))]
