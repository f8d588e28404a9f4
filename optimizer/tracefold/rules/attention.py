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
from tracefold.rules.heads import (
    HEADS_FIRST,
    UNMOVED,
    Heads,
    broadcast_against,
    count_key,
    heads_of,
    keys_of,
    size_of,
    ungrouped,
)
from tracefold.rules.patterns import both_orders, number_of, reader_of, unscaled
from tracefold.shapes import arguments, dims
from tracefold.shapes.facts import FLOATS, Op, known
from tracefold.shapes.nonzero import NonzeroSizes
from tracefold.weights.datatypes import DataType

_LARGEST = float(np.finfo(np.float32).max)
# onnxruntime takes the lowest float32 in a mask for minus infinity. Times this, it is the next number above.
_JUST_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


class _Scores(NamedTuple):
    """The parts of a Softmax's input: the product of queries and keys, its scale, and the terms added to it."""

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
    """Return how large a mask may be, going by the constants that it is made of. That may be infinite."""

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
    """Return the sum of the terms with a row for each query and a column for each key, as onnxruntime needs it."""
    shape = dims.broadcast_shapes(*map(op.shape, terms))
    require(len(shape) <= 4)
    full_shape = dims.broadcast_shapes(shape, (1, 1, queries.shape[2], keys.shape[2]))
    require(full_shape[1] == 1 or dims.low(queries.shape[1]) > 1)
    mask = b.Mul(reduce(b.Add, terms), _JUST_BELOW_ONE)
    if shape != full_shape:
        mask = b.Expand(mask, b.Concat([1, 1], size_of(b, queries, 2), size_of(b, keys, 2), axis=0))
    return Heads(mask, UNMOVED, full_shape)


def _without_groups(op: Op, b: Rewrite, keys: Heads, values: Heads) -> tuple[Heads, Heads]:
    """Return the keys and the values before their heads were repeated, if both were repeated alike."""
    require(count_key(op, b, keys) == count_key(op, b, values))
    fewer = ungrouped(op, b, keys), ungrouped(op, b, values)
    return fewer if count_key(op, b, fewer[0]) == count_key(op, b, fewer[1]) else (keys, values)


def _padded(b: Rewrite, value: Value, nonzero: NonzeroSizes) -> Value:
    """Return a tensor with one row of zeros on each axis that is empty, unless no axis can be."""
    if all(size in nonzero for size in b.shape(value)):
        return value
    missing = b.Max(b.Sub([1], b.Shape(value)), [0])
    return b.Pad(value, b.Concat([0] * len(b.shape(value)), missing, axis=0))


def _attention(op: Op, b: Rewrite, operands: Sequence[Value], gives_nan: bool, **attributes: object) -> Value:
    """Add an Attention. onnxruntime's fails on empty tensors, so those are padded, and the result is cut back.

    Most exports fail on empty tensors themselves, and need neither.
    """
    nonzero = NonzeroSizes(b.shapes, known(op.node.graph))
    require(all(b.shape(value)[-1] in nonzero for value in operands[:3]))
    padded = [_padded(b, value, nonzero) for value in operands]
    result = b.Attention(*padded, **attributes)
    if gives_nan:  # A row of minus infinity is NaN after a Softmax, and zero after an Attention.
        result = b.Add(result, b.Mul(b.ReduceMax(padded[3], [-1]), 0.0))
    if padded[0] is operands[0]:
        return result
    axes = range(len(b.shape(operands[0])) - 1)
    return b.Slice(result, [0] * len(axes), b.Shape(operands[0], end=-1), list(axes))


@rule("Softmax", exact=False, late=True)
def fuse_attention(op: Op, b: Rewrite) -> Result:
    """Softmax(q @ Transpose(k) * scale + bias + mask) @ v -> Attention(q, k, v, bias + mask), with --opset 23"""
    require(op.opset >= 23 and op.dtype() == DataType.FLOAT and op.rank() == 4 and op.axis(-1) == 3)
    (product, scale, terms), (last, is_guarded) = known(_scores(b, op, op[0])), _weighted_sum(op, b)
    (left, left_scale), (right, right_scale) = unscaled(b, product[0]), unscaled(b, product[1])
    scale *= left_scale * right_scale
    queries, keys, values = heads_of(op, b, left), keys_of(op, b, right), heads_of(op, b, last[1])
    has_all_heads = count_key(op, b, queries) == count_key(op, b, keys)
    require(0 < scale < math.inf and (has_all_heads or (isinstance(keys.shape[1], int) and keys.shape[1] > 1)))
    head_counts = [] if has_all_heads else [keys]
    masks = [_full_mask(op, b, terms, queries, keys)] if terms else []
    keys, values = _without_groups(op, b, keys, values)
    gives_nan = not is_guarded and sum(_largest_magnitude(op, term) for term in terms) > _LARGEST
    merge = reader_of(b, last, "Transpose")
    is_flat = all(heads.perm == HEADS_FIRST and dims.static(heads.shape[1::2]) for heads in (queries, keys, values))
    is_flat = is_flat and has_all_heads and not gives_nan
    is_flat = is_flat and merge is not None and arguments.permutation(merge) == HEADS_FIRST
    batches = [queries, keys, values, *masks]
    operands = [
        broadcast_against(b, queries, {0: batches, 1: head_counts, 2: masks}, is_flat),
        broadcast_against(b, keys, {0: batches, 2: [values]}, is_flat),
        broadcast_against(b, values, {0: batches}, is_flat),
        *(mask.value for mask in masks),
    ]
    if not is_flat:
        return {last.out: _attention(op, b, operands, gives_nan, scale=scale)}
    count, size = queries.shape[1], values.shape[3]
    result = _attention(op, b, operands, gives_nan, scale=scale, q_num_heads=count, kv_num_heads=keys.shape[1])
    return {known(merge).out: b.Reshape(result, [0, 0, *known(dims.static([count, size]))])}
