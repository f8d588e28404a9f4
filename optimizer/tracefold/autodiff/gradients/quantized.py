"""Straight-through gradients of quantized layers, for the LoRA factors before them. Rounding counts as identity."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.errors import NoGradientError
from tracefold.autodiff.registry import contrib, gradient, node_gradient
from tracefold.ir.attributes import attrs, make_attribute
from tracefold.ir.graph import Node, Value
from tracefold.shapes.facts import Op
from tracefold.weights.datatypes import DataType


def _require_lora(b: GradientBuilder) -> None:
    if not b.passes_quantizers:
        raise NoGradientError("it is quantized, and only --lora trains through such layers")


def _scale(op: Op, b: GradientBuilder) -> Value:
    _require_lora(b)
    if op.attr("block_size"):
        raise NoGradientError("it is quantized by blocks")
    if op.shape(1) in ((), (1,)):
        return op[1]
    return b.Reshape(op[1], [-1, *[1] * (op.rank() - op.axis(1) - 1)])


@gradient("DequantizeLinear")
def dequantize(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, _scale(op, b))


@gradient("QuantizeLinear")
def quantize(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """Pass the gradient on, except where the value was clipped, perhaps by a Relu that the quantizer has absorbed."""
    scale = _scale(op, b)
    restored = b.DequantizeLinear(op.out, op[1], op.get(2), axis=op.attr("axis"))
    is_kept = b.LessOrEqual(b.Abs(b.Sub(op[0], restored)), b.Mul(scale, 0.501))
    return b.masked(b.Div(g, scale), is_kept)


@node_gradient("DynamicQuantizeLinear")
def quantize_dynamically(
    op: Op, b: GradientBuilder, incoming: Sequence[Value | None], varying: Sequence[Value]
) -> Iterable[tuple[Value, Value]]:
    """Divide the gradient by the scale. That counts as a constant, as its two effects cancel."""
    _require_lora(b)
    return [] if incoming[0] is None else [(op[0], b.Div(incoming[0], op.node.outputs[1]))]


@node_gradient("MatMulInteger")
def integer_product(
    op: Op, b: GradientBuilder, incoming: Sequence[Value | None], varying: Sequence[Value]
) -> Iterable[tuple[Value, Value]]:
    _require_lora(b)
    if op[1] in varying or op.rank(1) != 2:
        raise NoGradientError("its second operand is not a stored matrix")
    matrix = b.Cast(op[1], to=DataType.FLOAT)
    if op.get(3) is not None:
        matrix = b.Sub(matrix, b.Cast(op[3], to=DataType.FLOAT))
    return [(op[0], b.MatMul(incoming[0], b.Transpose(matrix)))]


@gradient(contrib("MatMulNBits"))
def packed_product(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """Multiply g by the transposed matrix, which the op itself unpacks as its product with an identity matrix."""
    _require_lora(b)
    identity = b.identity_matrix(b.const([op.attr("K")], np.int64), g)
    settings = [make_attribute(name, value) for name, value in attrs(op.node).items() if name != "accuracy_level"]
    matrix = Value(b.model.fresh_name("unpacked"))
    b.add(Node(op.type, [identity, *op.node.inputs[1:5]], [matrix], settings, domain=op.node.domain))
    return b.MatMul(g, b.Transpose(matrix))
