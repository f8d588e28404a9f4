"""Rotary embeddings, which have an op of their own from opset 23."""

from __future__ import annotations

import numpy as np

from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, only, require, rule
from tracefold.rules.growth import without_growth
from tracefold.rules.heads import HEADS_FIRST, UNMOVED, Heads, broadcast_against, heads_of
from tracefold.rules.patterns import both_orders, reader_of, unscaled
from tracefold.shapes import arguments, dims
from tracefold.shapes.dims import Dim
from tracefold.shapes.facts import Op, UnknownError, known
from tracefold.weights.datatypes import DataType


def _half_of(b: Rewrite, value: Value, whole: Value, size: int) -> int:
    """Return 0 if a value is the first half of another's last axis, and 1 if it is the second."""
    op = known(b.view(value.producer))
    require(op[0] is whole and op.shape(value) == (*op.shape()[:3], size // 2))
    if op.type == "Split":
        require(op.axis() == 3 and len(op.node.outputs) == 2)
        return op.node.outputs.index(value)
    require(op.type == "Slice")
    cut = only(arguments.static_cuts(op))
    require(cut.axis == 3 and cut.indices(size) in (range(size // 2), range(size // 2, size)))
    return cut.indices(size).start // (size // 2)


def _has_equal_halves(op: Op, b: Rewrite, table: Value) -> bool:
    while op.constant_of(table) is None:
        source = known(b.view(table.producer))
        if source.type == "Concat":
            return source.inputs == [source[0]] * 2 and source.axis() == source.rank() - 1
        inner, _ = unscaled(b, table)
        picks_rows = source.type == "Gather" and source.axis() < source.rank() - 1
        is_rowwise = picks_rows or source.type in traits.UNARY | traits.VIEWS | {"Slice", "Expand"}
        require(inner is not table or (is_rowwise and source.shape()[-1:] == source.shape(table)[-1:]))
        require(source.type != "Slice" or all(cut.axis < source.rank() - 1 for cut in arguments.cuts(source)))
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


def _table(op: Op, b: Rewrite, table: Value, size: Dim) -> Heads:
    """Return a table of cosines or sines as [batch, 1, length, size], once it is seen to have equal halves."""
    shape = dims.padded(op.shape(table), 4)
    require(len(shape) == 4 and shape[1] == 1 and shape[3] == size and _has_equal_halves(op, b, table))
    return Heads(table, tuple(range(op.rank(table) - 4, op.rank(table))), shape)


def _caches(op: Op, b: Rewrite, tables: list[Heads], x: Value) -> list[Value]:
    """Return the first half of each table as [batch, length, size / 2], for the input x of a RotaryEmbedding."""
    batch, length, size = b.shape(x)[0], b.shape(x)[-2], known(dims.static(tables[0].shape[3:]))[0] // 2
    halves = [b.slice(_without_head_axis(op, b, table), [(-1, 0, size, 1)]) for table in tables]
    if all(b.shape(half) == (batch, length, size) for half in halves):
        return halves
    rows = [b.Shape(x, end=2)] if len(b.shape(x)) == 3 else [b.Shape(x, end=1), b.Shape(x, start=2, end=3)]
    target = b.Concat(*rows, [1], axis=0)
    return [b.Expand(half, target) for half in halves]


def _without_head_axis(op: Op, b: Rewrite, table: Heads) -> Value:
    if op.rank(table.value) < 4:
        return table.value
    view = b.find(table.value, traits.VIEWS)
    if view and view.rank() < 4 and dims.padded(view.shape(), 3) == (table.shape[0], *table.shape[2:]):
        return view[0]
    return b.with_axes("Squeeze", table.value, [1])


def _rotary_embedding(op: Op, b: Rewrite) -> dict[Value, Value]:
    require(op.opset >= 23 and op.dtype() == DataType.FLOAT)
    total = op
    for op_type in ("Concat", "Mul", "Add"):
        total = known(reader_of(b, total, op_type))
    value, cos, sin = _rotation(total, b)
    x = heads_of(op, b, value)
    tables = [_table(op, b, table, x.shape[3]) for table in (cos, sin)]
    sizes = dims.static(x.shape[1::2]) if x.perm == HEADS_FIRST else None
    if sizes is None:
        x = Heads(value, UNMOVED, x.shape)
    operand = broadcast_against(op, b, x, {0: tables, 2: tables}, is_flat=sizes is not None)
    caches = _caches(op, b, tables, operand)
    if sizes is None:
        result = b.RotaryEmbedding(operand, *caches)
    else:
        rotated = b.RotaryEmbedding(operand, *caches, num_heads=sizes[0])
        result = b.Transpose(b.Reshape(rotated, [0, 0, *sizes]), perm=HEADS_FIRST)
    return {total.out: result}


@rule("Neg", exact=False, late=True)
def fuse_rotary_embedding(op: Op, b: Rewrite) -> Result:
    """x * cos + (the halves of x swapped, the first negated) * sin -> RotaryEmbedding(x, cos, sin), with --opset 23"""
    return without_growth(op, b, _rotary_embedding)
