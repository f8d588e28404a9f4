"""Attention and rotary embeddings, which have ops of their own from opset 23."""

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
from tracefold.rules.patterns import both_orders, number_of, reader_of, unscaled
from tracefold.shapes import dims, families
from tracefold.shapes.dims import Dim
from tracefold.shapes.facts import FLOATS, Op, UnknownError, known
from tracefold.weights.datatypes import DataType

_HEADS_FIRST = (0, 2, 1, 3)  # between [batch, length, heads, size] and [batch, heads, length, size]
_LAST_TWO = (0, 1, 3, 2)
_UNMOVED = (0, 1, 2, 3)
_LARGEST = float(np.finfo(np.float32).max)
# onnxruntime takes the lowest float32 in a mask for minus infinity. Times this, it is the next number above.
_JUST_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


class _Heads(NamedTuple):
    """A tensor that is [batch, heads, length, size] once it is transposed by `perm`."""

    value: Value
    perm: tuple[int, ...]
    shape: tuple[Dim, ...]


class _Scores(NamedTuple):
    product: Op
    scale: float
    terms: tuple[Value, ...]  # a mask, a bias for each pair of positions, or both


def _heads(op: Op, b: Rewrite, value: Value, perm: tuple[int, ...] = _UNMOVED) -> _Heads:
    require(op.rank(value) == 4)
    while transpose := b.find(value, "Transpose"):
        value, perm = transpose[0], tuple(families.permutation(transpose)[axis] for axis in perm)
    return _Heads(value, perm, tuple(op.shape(value)[axis] for axis in perm))


def _last_reshape(b: Rewrite, heads: _Heads) -> Op | None:
    """Return the Reshape whose elements are in the order of [batch, heads, length, size]."""
    reshape = b.find(heads.value, "Reshape")
    if reshape is None or heads.perm == _UNMOVED:
        return reshape
    swap = b.find(
        reshape[0], "Transpose"
    )  # PyTorch's dynamo exporter transposes keys as [batch * heads, length, size].
    if swap is None or heads.perm != _LAST_TWO or families.permutation(swap) != (0, 2, 1):
        return None
    return b.find(swap[0], "Reshape") if swap.shape()[1:] == heads.shape[2:] else None


def _ungrouped(op: Op, b: Rewrite, heads: _Heads) -> _Heads:
    """Return the keys or the values before each head was repeated for a group of queries."""
    merge = _last_reshape(b, heads)
    repeat = merge and b.find(merge[0], "Expand")
    split = repeat and b.find(repeat[0], families.VIEWS)
    if repeat is None or split is None or split.rank() != 4:
        return heads
    batch, count, length, size = split.shape()
    groups = repeat.shape(repeat.out)[2]
    is_repeated = repeat.shape() == (batch, count, 1, length, size) and repeat.shape(repeat.out)[1] == count
    if not is_repeated or heads.shape[1:] != (count * groups, length, size):
        return heads
    if batch == 1 and heads.shape[0] != 1:  # The Expand repeats the example too.
        return heads
    return _heads(op, b, split[0])


def _laid_out(b: Rewrite, heads: _Heads, is_flat: bool) -> Value:
    if is_flat:
        return b.Reshape(heads.value, [0, 0, *known(dims.static([heads.shape[1] * heads.shape[3]]))])
    return heads.value if heads.perm == _UNMOVED else b.Transpose(heads.value, perm=heads.perm)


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


def _size(b: Rewrite, heads: _Heads, axis: int) -> Value:
    return b.Shape(heads.value, start=heads.perm[axis], end=heads.perm[axis] + 1)


def _full_mask(op: Op, b: Rewrite, terms: Sequence[Value], queries: _Heads, keys: _Heads) -> _Heads:
    """onnxruntime broadcasts a mask only over examples and heads."""
    shape = dims.broadcast_shapes(*map(op.shape, terms))
    require(len(shape) <= 4)
    for given, wanted in zip(dims.padded(shape, 4), (*queries.shape[:3], keys.shape[2]), strict=True):
        require(given == 1 or wanted != 1)
    mask = b.Mul(reduce(b.Add, terms), _JUST_BELOW_ONE)
    full_shape = (*dims.padded(shape, 4)[:2], queries.shape[2], keys.shape[2])
    if shape != full_shape:
        mask = b.Expand(mask, b.Concat([1, 1], _size(b, queries, 2), _size(b, keys, 2), axis=0))
    return _Heads(mask, _UNMOVED, full_shape)


def _with_whole_batch(b: Rewrite, heads: _Heads, others: Sequence[_Heads], is_flat: bool) -> Value:
    """Attention does not repeat one example for all, as MatMul does with one encoded text for several beams."""
    value, batch = _laid_out(b, heads, is_flat), heads.shape[0]
    ones = [1, 1] if is_flat else [1, 1, 1]
    for other in others:
        if (wider := dims.broadcast(batch, other.shape[0])) != batch:
            value, batch = b.Expand(value, b.Concat(_size(b, other, 0), ones, axis=0)), wider
    return value


@rule("Softmax", exact=False, late=True)
def fuse_attention(op: Op, b: Rewrite) -> Result:
    """Softmax(q @ Transpose(k) * scale + bias + mask) @ v -> Attention(q, k, v, bias + mask), from opset 23"""
    require(op.opset >= 23 and op.dtype() == DataType.FLOAT and op.rank() == 4 and op.axis(-1) == 3)
    (product, scale, terms), (last, is_guarded) = known(_scores(b, op, op[0])), _weighted_sum(op, b)
    (left, left_scale), (right, right_scale) = unscaled(b, product[0]), unscaled(b, product[1])
    scale *= left_scale * right_scale
    queries, keys, values = _heads(op, b, left), _heads(op, b, right, _LAST_TWO), _heads(op, b, last[1])
    _, count, _, _ = queries.shape
    require(0 < scale < math.inf and isinstance(count, int) and keys.shape[1] == values.shape[1] == count)
    fewer_keys, fewer_values = _ungrouped(op, b, keys), _ungrouped(op, b, values)
    if fewer_keys.shape[1] == fewer_values.shape[1]:
        keys, values = fewer_keys, fewer_values
    gives_nan = not is_guarded and sum(_largest_magnitude(op, term) for term in terms) > _LARGEST
    merge = reader_of(b, last, "Transpose")
    is_flat = all(heads.perm == _HEADS_FIRST and dims.static(heads.shape[1::2]) for heads in (queries, keys, values))
    is_flat = is_flat and not gives_nan and merge is not None and families.permutation(merge) == _HEADS_FIRST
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


def _half_of(b: Rewrite, value: Value, whole: Value, size: int) -> int:
    """Return 0 if a value is the first half of another's last axis, and 1 if it is the second."""
    op = known(b.view(value.producer))
    require(op[0] is whole and op.shape(value) == (*op.shape()[:3], size // 2))
    if op.type == "Split":
        require(op.axis() == 3 and len(op.node.outputs) == 2)
        return op.node.outputs.index(value)
    require(op.type == "Slice")
    cut = only(families.static_cuts(op))
    require(cut.axis == 3 and cut.indices(size) in (range(size // 2), range(size // 2, size)))
    return cut.indices(size).start // (size // 2)


def _has_equal_halves(op: Op, b: Rewrite, table: Value) -> bool:
    while op.constant_of(table) is None:
        source = known(b.view(table.producer))
        if source.type == "Concat":
            return source.inputs == [source[0]] * 2 and source.axis() == source.rank() - 1
        inner, _ = unscaled(b, table)
        picks_rows = source.type == "Gather" and source.axis() < source.rank() - 1
        is_rowwise = picks_rows or source.type in families.UNARY | families.VIEWS | {"Slice", "Expand"}
        require(inner is not table or (is_rowwise and source.shape()[-1:] == source.shape(table)[-1:]))
        require(source.type != "Slice" or all(cut.axis < source.rank() - 1 for cut in families.cuts(source)))
        table = source[0] if inner is table else inner
    first, second = np.split(op.weight(table).numpy(), 2, -1)
    return np.array_equal(first, second)


def _rotation(op: Op, b: Rewrite) -> tuple[Value, Value, Value]:
    """Return x, cos and sin from x * cos + Concat(-second half of x, first half of x) * sin."""
    for plain, turned in both_orders(op):
        first, second = b.source(plain, "Mul", reader=op), b.source(turned, "Mul", reader=op)
        for swapped, sin in both_orders(second):
            concat = b.find(swapped, "Concat", reader=second)
            negated = concat and b.find(concat[0], "Neg")
            if concat is None or negated is None:
                continue
            x = known(b.view(negated[0].producer))[0]
            [size] = known(dims.static(op.shape(x)[-1:]))
            require(op.rank(x) == 4 and size % 2 == 0 and len(concat.inputs) == 2 and concat.axis() == 3)
            require((_half_of(b, negated[0], x, size), _half_of(b, concat[1], x, size)) == (1, 0))
            return x, only(cos for each, cos in both_orders(first) if each is x), sin
    raise UnknownError("no term has its halves swapped")


def _cache(op: Op, b: Rewrite, table: Value, x: _Heads) -> Value:
    """Return the first half of a table as [batch, length, size / 2]."""
    [size], shape = known(dims.static(x.shape[3:])), dims.padded(op.shape(table), 4)
    require(len(shape) == 4 and shape[1] == 1 and shape[3] == size and _has_equal_halves(op, b, table))
    require(all(shape[axis] == 1 or x.shape[axis] != 1 for axis in (0, 2)))
    half = b.slice(table, [(-1, 0, size // 2, 1)])
    if op.rank(table) == 4:
        half = b.with_axes("Squeeze", half, [1])
    return b.Expand(half, b.Concat(_size(b, x, 0), _size(b, x, 2), [1], axis=0))


@rule("Add", exact=False)
def fuse_rotary_embedding(op: Op, b: Rewrite) -> Result:
    """x * cos + (the halves of x swapped, the first negated) * sin -> RotaryEmbedding(x, cos, sin), from opset 23"""
    require(op.opset >= 23 and op.dtype() == DataType.FLOAT)
    value, cos, sin = _rotation(op, b)
    x = _heads(op, b, value)
    caches = [_cache(op, b, table, x) for table in (cos, sin)]
    sizes = dims.static(x.shape[1::2])
    if x.perm != _HEADS_FIRST or sizes is None:
        return b.RotaryEmbedding(value, *caches)
    rotated = b.RotaryEmbedding(_laid_out(b, x, is_flat=True), *caches, num_heads=sizes[0])
    return b.Transpose(b.Reshape(rotated, [0, 0, *sizes]), perm=_HEADS_FIRST)
