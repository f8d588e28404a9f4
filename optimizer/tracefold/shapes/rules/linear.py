"""Shapes of matrix products."""

from __future__ import annotations

from tracefold.shapes import dims
from tracefold.shapes.dims import Dim, broadcast_shapes, static
from tracefold.shapes.einsum import einsum_shape
from tracefold.shapes.facts import Op, known
from tracefold.shapes.rules.table import Sizes, shape_rule


@shape_rule("MatMul MatMulInteger")
def matmul(op: Op) -> list[Sizes]:
    left, right = op.shape(0), op.shape(1)
    sizes = list(broadcast_shapes(left[:-2], right[:-2]))
    if len(left) > 1:
        sizes.append(left[-2])
    if len(right) > 1:
        sizes.append(right[-1])
    return [sizes]


@shape_rule("Gemm")
def gemm(op: Op) -> list[Sizes]:
    left = op.facts_of(op[0]).shape or (None, None)
    right = op.facts_of(op[1]).shape or (None, None)
    rows = left[1] if op.attr("transA") else left[0]
    columns = right[0] if op.attr("transB") else right[1]
    return [[rows, columns]]


@shape_rule("Einsum")
def einsum(op: Op) -> list[Sizes]:
    return [einsum_shape(op)]


@shape_rule("Attention")
def attention(op: Op) -> list[Sizes]:
    """Return the shapes of an Attention.

    The onnx package takes some dynamic sizes to be 0, so it gets only static ones.
    """
    if op.opset > 24:  # onnxruntime then runs the op's definition, in which a mask may stretch the result.
        return [[None] * op.rank()]
    if all(static(op.facts_of(value).shape) is not None for value in op.inputs):
        raise NotImplementedError
    query = op.shape(0)
    width = _attention_width(op)
    per_head = [query[0], None, None, None]
    if op.get(4) is None:
        return [[*query[:-1], width], per_head, per_head, per_head]
    presents: list[Sizes] = [
        [query[0], heads, length + op.shape(1)[-2], size] for _, heads, length, size in (op.shape(4), op.shape(5))
    ]
    return [[*query[:-1], width], *presents, per_head]


def _attention_width(op: Op) -> Dim | None:
    width = op.shape(2)[-1]
    if op.rank(0) != 3:
        return width
    head = dims.divide(width, known(op.attr("kv_num_heads")))  # The heads lie side by side on the last axis.
    if head is None:
        return None
    query_heads: int = known(op.attr("q_num_heads"))
    return head * query_heads
