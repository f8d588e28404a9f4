"""Sequences and optionals whose contents are known."""

from __future__ import annotations

import numpy as np

from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, only, require, rule
from tracefold.shapes.facts import Op, UnknownError, known, normal_axis

_MOST_PIECES = 256


def _items(b: Rewrite, sequence: Value) -> list[Value]:
    return b.source(sequence, ("SequenceConstruct", "SequenceEmpty")).inputs


def _position(op: Op, index: int, count: int) -> int:
    position = only(known(op.ints(index)))
    return normal_axis(position, count)


@rule("SequenceAt")
def sequence_item(op: Op, b: Rewrite) -> Result:
    """SequenceAt(SequenceConstruct(a, b, ...), i) -> that item"""
    items = _items(b, op[0])
    return items[_position(op, 1, len(items))]


@rule("SequenceLength")
def sequence_length(op: Op, b: Rewrite) -> Result:
    """SequenceLength(SequenceConstruct(a, b, ...)) -> a constant"""
    return b.const(len(_items(b, op[0])), np.int64)


@rule("SequenceInsert SequenceErase")
def sequence_edit(op: Op, b: Rewrite) -> Result:
    """SequenceInsert or SequenceErase of a SequenceConstruct -> one SequenceConstruct"""
    items = _items(b, op[0])
    if op.type == "SequenceErase":
        require(1 < len(items) <= _MOST_PIECES)
        del items[-1 if op.get(1) is None else _position(op, 1, len(items))]
    else:
        at_end = op.get(2) is None or op.ints(2) == (len(items),)
        require(len(items) < _MOST_PIECES)
        items.insert(len(items) if at_end else _position(op, 2, len(items)), op[1])
    return b.SequenceConstruct(*items)


@rule("ConcatFromSequence")
def sequence_concat(op: Op, b: Rewrite) -> Result:
    """ConcatFromSequence(SequenceConstruct(a, b, ...)) -> Concat(a, b, ...)"""
    items, axis = b.source(op[0], "SequenceConstruct").inputs, op.attr("axis")
    if op.attr("new_axis"):
        items = [b.with_axes("Unsqueeze", item, [axis]) for item in items]
    return b.Concat(*items, axis=axis)


@rule("SplitToSequence", late=True)
def sequence_split(op: Op, b: Rewrite) -> Result:
    """SplitToSequence(x) into a known number of pieces -> Split(x), if only its items are read"""
    readers = [known(b.view(node)) for node in op.out.readers()]
    require(not op.out.is_graph_output)
    for reader in readers:
        require(reader.type in ("SequenceLength", "ConcatFromSequence", "SequenceAt"))
        require(reader.type != "SequenceAt" or reader.ints(1))
    axis = op.axis()
    if op.get(1) is not None and op.rank(1) == 1:
        parts = list(known(op.ints(1)))
    else:
        # Given one size for all pieces, the standard ignores keepdims and onnxruntime does not.
        require(op.get(1) is None or op.attr("keepdims", 1))
        whole, step = op.shape()[axis], only(op.ints(1) or [1])
        require(step > 0)
        if not isinstance(whole, int) or whole > step * _MOST_PIECES:
            raise UnknownError
        parts = [min(step, whole - start) for start in range(0, whole, step)]
    require(0 < len(parts) <= _MOST_PIECES)
    pieces = b.split(op[0], axis, parts)
    if op.get(1) is None and not op.attr("keepdims", 1):
        pieces = [b.with_axes("Squeeze", piece, [axis]) for piece in pieces]
    return b.SequenceConstruct(*pieces)


@rule("OptionalHasElement OptionalGetElement")
def known_optional(op: Op, b: Rewrite) -> Result:
    """OptionalGetElement(Optional(x)) -> x, and OptionalHasElement(Optional(...)) -> a constant"""
    wrapped = b.source(op[0], "Optional")
    return wrapped[0] if op.type == "OptionalGetElement" else b.const(wrapped.get(0) is not None)
