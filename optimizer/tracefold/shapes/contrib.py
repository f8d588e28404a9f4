"""Shape rules for onnxruntime's own ops, which its optimizer and its quantizer leave in models."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tracefold.ir import traits
from tracefold.ir.graph import Node
from tracefold.shapes import dims
from tracefold.shapes.dims import Dim
from tracefold.shapes.facts import Op, UnknownError, known, normal_axis
from tracefold.weights.datatypes import DataType

DOMAIN = "com.microsoft"
Outputs = Sequence[tuple[DataType, Sequence[Dim | None] | None]]  # the first few
ContribRule = Callable[[Op], Outputs]
_RULES = traits.OpTable[ContribRule]()
_IN_DEFAULT_DOMAIN = ("LayerNormalization", "SimplifiedLayerNormalization")  # at any opset


def contrib_rule(node: Node) -> ContribRule | None:
    if node.domain == DOMAIN or (not node.domain and node.op_type in _IN_DEFAULT_DOMAIN):
        return _RULES.get(node.op_type)
    return None


@_RULES.register("BiasGelu FastGelu Gelu QuickGelu RotaryEmbedding QLinearSigmoid QLinearSoftmax QLinearLeakyRelu")
def _like_input(op: Op) -> Outputs:
    return [(op.dtype(), op.shape())]


@_RULES.register("LayerNormalization SimplifiedLayerNormalization")
def _normalization(op: Op) -> Outputs:
    return [(op.dtype(1), op.shape())]


@_RULES.register("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_normalization(op: Op) -> Outputs:
    like_input = (op.dtype(), op.shape())
    return [like_input, (DataType.FLOAT, None), (DataType.FLOAT, None), like_input]


@_RULES.register("EmbedLayerNormalization")
def _embedding(op: Op) -> Outputs:
    (batch, length), (_, width) = op.shape(), op.shape(2)
    embedded = (op.dtype(2), [batch, length, width])
    return [embedded, (DataType.INT32, [batch]), embedded]


@_RULES.register("MatMulNBits MatMulBnb4")
def _packed_product(op: Op) -> Outputs:
    if op.attr("transB", 1) != 1:
        raise UnknownError
    return [(op.dtype(), [*op.shape()[:-1], known(op.attr("N"))])]


@_RULES.register("DynamicQuantizeMatMul MatMulIntegerToFloat")
def _quantized_product(op: Op) -> Outputs:
    _, columns = op.shape(1)
    return [(op.dtype(2), [*op.shape()[:-1], columns])]


@_RULES.register("FusedMatMul")
def _fused_product(op: Op) -> Outputs:
    left, right = op.shape(), op.shape(1)
    if op.attr("transBatchA") or op.attr("transBatchB") or min(len(left), len(right)) < 2:
        raise UnknownError
    rows, columns = left[-1 if op.attr("transA") else -2], right[-2 if op.attr("transB") else -1]
    return [(op.dtype(), [*dims.broadcast_shapes(left[:-2], right[:-2]), rows, columns])]


@_RULES.register("QLinearAdd QLinearMul")
def _quantized_broadcast(op: Op) -> Outputs:
    return [(op.dtype(), dims.broadcast_shapes(op.shape(), op.shape(3)))]


@_RULES.register("GatherBlockQuantized")
def _quantized_lookup(op: Op) -> Outputs:
    table: list[Dim | None] = list(op.shape())
    if op.dtype() == DataType.UINT8:  # Its last axis holds several numbers in each byte.
        table[-1] = op.shape()[-1] * (8 // op.attr("bits", 4))
    axis = normal_axis(op.attr("gather_axis", 0), len(table))
    return [(op.dtype(2), [*table[:axis], *op.shape(1), *table[axis + 1 :]])]


@_RULES.register("Attention QAttention")
def _attention(op: Op) -> Outputs:
    (batch, length, _), (_, widths) = op.shape(), op.shape(1)
    width = op.attr("qkv_hidden_sizes")[2] if op.attr("qkv_hidden_sizes") else dims.divide(widths, 3)
    return [(op.dtype(2 if op.type == "QAttention" else 0), [batch, length, width])]


@_RULES.register("MultiHeadAttention")
def _multi_head_attention(op: Op) -> Outputs:
    (batch, length, _), values = op.shape(), op.shape(2)
    return [(op.dtype(), [batch, length, values[2] if len(values) == 3 else values[1] * values[3]])]


@_RULES.register("GroupQueryAttention")
def _group_query_attention(op: Op) -> Outputs:
    batch, length, width = op.shape()
    if op.get(1) is not None:
        return [(op.dtype(), [batch, length, width])]
    heads = known(op.attr("num_heads"))  # The keys and the values are packed behind the queries.
    return [(op.dtype(), [batch, length, dims.divide(width * heads, heads + 2 * known(op.attr("kv_num_heads")))])]
