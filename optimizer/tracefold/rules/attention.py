"""Attention, which has an op of its own from opset 23."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tracefold.ir.graph import Node, Value
from tracefold.ir.order import ancestors
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, only, require, rule
from tracefold.rules.heads import HEADS_FIRST, UNMOVED, Heads, heads_of, keys_of, laid_out, size_of, ungrouped
from tracefold.rules.patterns import both_orders, number_of, reader_of, unscaled
from tracefold.shapes import arguments, dims
from tracefold.shapes.facts import FLOATS, Op, known
from tracefold.weights.datatypes import DataType

_LARGEST = float(np.finfo(np.float32).max)
# onnxruntime takes the lowest float32 in a mask for minus infinity. Times this, it is the next number above.
_JUST_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


class _Scores(NamedTuple):
    product: Op
    scale: float
    terms: tuple[Value, ...]  # a mask, a bias for each pair of positions, or both


def _scores(b: Rewrite, reader: Op, total: Value, most_terms: int = 2) -> _Scores | None:
    """Split a Softmax's input into the product of the queries and the keys, and what is added to it."""
    value, scale = unscaled(b, total)
    if (product := b.find(value, "MatMul")) and total.use_count == value.use_count == 1:
        return _Scores(product, scale, ())
    add = b.find(total, "Add", reader=reader)
    if add is None or most_terms == 0:
        return None
    for rest, term in both_orders(add):
        if scores := _scores(b, add, rest, most_terms - 1):
            return scores._replace(terms=(*scores.terms, term))
    return None


def _weighted_sum(op: Op, b: Rewrite) -> tuple[Op, bool]:
    """Return the product of a Softmax with the values, and whether NaN is replaced by 0 on the way."""
    if product := reader_of(b, op, "MatMul"):
        require(product[0] is op.out)
        return product, False
    require(op.out.use_count == 2)
    where = known(b.view(only(node for node in op.out.readers() if node.op_type == "Where")))
    require(b.source(where[0], "IsNaN", reader=where)[0] is op.out is where[2])
    product = known(reader_of(b, where, "MatMul"))
    require(number_of(where, where[1], op.out) == 0 and product[0] is where.out)
    return product, True


def _largest_magnitude(op: Op, term: Value) -> float:
    """Estimate from the constants that a mask is made of. It is infinite if the mask may be."""

    def float_inputs(node: Node) -> list[Value]:
        return [value for value in node.inputs if value and op.facts_of(value).dtype in FLOATS]

    nodes = ancestors([term], inputs=float_inputs)
    leaves = [value for value in (term, *(each for node in nodes for each in float_inputs(node))) if not value.producer]
    if any(node.op_type in ("Log", "Div", "ConstantOfShape") for node in nodes):
        return math.inf
    if any(value.weight is None or value.is_graph_input for value in leaves):
        return math.inf
    return max((float(np.abs(known(value.weight).numpy()).max(initial=0)) for value in leaves), default=0)


def _full_mask(op: Op, b: Rewrite, terms: Sequence[Value], queries: Heads, keys: Heads) -> Heads:
    """onnxruntime broadcasts a mask only over examples and heads."""
    shape = dims.broadcast_shapes(*map(op.shape, terms))
    require(len(shape) <= 4)
    for given, wanted in zip(dims.padded(shape, 4), (*queries.shape[:3], keys.shape[2]), strict=True):
        require(given == 1 or wanted != 1)
    mask = b.Mul(reduce(b.Add, terms), _JUST_BELOW_ONE)
    full_shape = (*dims.padded(shape, 4)[:2], queries.shape[2], keys.shape[2])
    if shape != full_shape:
        mask = b.Expand(mask, b.Concat([1, 1], size_of(b, queries, 2), size_of(b, keys, 2), axis=0))
    return Heads(mask, UNMOVED, full_shape)


def _with_whole_batch(b: Rewrite, heads: Heads, others: Sequence[Heads], is_flat: bool) -> Value:
    """Attention does not repeat one example for all, as MatMul does with one encoded text for several beams."""
    value, batch = laid_out(b, heads, is_flat), heads.shape[0]
    ones = [1, 1] if is_flat else [1, 1, 1]
    for other in others:
        if (wider := dims.broadcast(batch, other.shape[0])) != batch:
            value, batch = b.Expand(value, b.Concat(size_of(b, other, 0), ones, axis=0)), wider
    return value


@rule("Softmax", exact=False, late=True)
def fuse_attention(op: Op, b: Rewrite) -> Result:
    """Softmax(q @ Transpose(k) * scale + bias + mask) @ v -> Attention(q, k, v, bias + mask), from opset 23"""
    require(op.opset >= 23 and op.dtype() == DataType.FLOAT and op.rank() == 4 and op.axis(-1) == 3)
    (product, scale, terms), (last, is_guarded) = known(_scores(b, op, op[0])), _weighted_sum(op, b)
    (left, left_scale), (right, right_scale) = unscaled(b, product[0]), unscaled(b, product[1])
    scale *= left_scale * right_scale
    queries, keys, values = heads_of(op, b, left), keys_of(op, b, right), heads_of(op, b, last[1])
    _, count, _, _ = queries.shape
    require(0 < scale < math.inf and isinstance(count, int) and keys.shape[1] == values.shape[1] == count)
    fewer_keys, fewer_values = ungrouped(op, b, keys), ungrouped(op, b, values)
    if fewer_keys.shape[1] == fewer_values.shape[1]:
        keys, values = fewer_keys, fewer_values
    gives_nan = not is_guarded and sum(_largest_magnitude(op, term) for term in terms) > _LARGEST
    merge = reader_of(b, last, "Transpose")
    is_flat = all(heads.perm == HEADS_FIRST and dims.static(heads.shape[1::2]) for heads in (queries, keys, values))
    is_flat = is_flat and not gives_nan and merge is not None and arguments.permutation(merge) == HEADS_FIRST
    mask = _full_mask(op, b, terms, queries, keys) if terms else None
    given = [queries, keys, values, mask] if mask else [queries, keys, values]
    operands = [_with_whole_batch(b, heads, given, is_flat) for heads in (queries, keys, values)]
    full_mask = mask.value if mask else None
    if is_flat:
        result = b.Attention(*operands, full_mask, scale=scale, q_num_heads=count, kv_num_heads=keys.shape[1])
        return {known(merge).out: b.Reshape(result, [0, 0, *known(dims.static([count, values.shape[3]]))])}
    result = b.Attention(*operands, full_mask, scale=scale)
    if gives_nan:  # A row of minus infinity is NaN after a Softmax, and zero after an Attention.
        result = b.Add(result, b.Mul(b.ReduceMax(full_mask, [-1]), 0.0))
    return {last.out: result}
