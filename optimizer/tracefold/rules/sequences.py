"""Sequences and optionals whose contents are known."""

from __future__ import annotations

import numpy as np

from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, only, require, rule
from tracefold.shapes.dims import static
from tracefold.shapes.facts import Op, known, normal_axis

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
        if op.get(1) is None:
            items.pop()
        else:
            items.pop(_position(op, 1, len(items)))
    else:
        require(len(items) < _MOST_PIECES)
        if op.get(2) is None or op.ints(2) == (len(items),):
            items.append(op[1])
        else:
            items.insert(_position(op, 2, len(items)), op[1])
    return b.SequenceConstruct(*items)


@rule("ConcatFromSequence")
def sequence_concat(op: Op, b: Rewrite) -> Result:
    """ConcatFromSequence(SequenceConstruct(a, b, ...)) -> Concat(a, b, ...)"""
    items, axis = b.source(op[0], "SequenceConstruct").inputs, op.attr("axis")
    if op.attr("new_axis"):
        items = [b.with_axes("Unsqueeze", item, [axis]) for item in items]
    return b.Concat(*items, axis=axis)


def _piece_sizes(op: Op) -> list[int]:
    """Return the sizes of a SplitToSequence's pieces along its axis."""
    if op.get(1) is None:
        step = 1
    elif op.rank(1) == 1:
        return list(known(op.ints(1)))
    else:
        # Given one size for all pieces, the standard ignores keepdims and onnxruntime does not.
        require(op.attr("keepdims", 1))
        step = only(known(op.ints(1)))
    whole = only(known(static([op.shape()[op.axis()]])))
    require(step > 0 and whole <= step * _MOST_PIECES)
    return [min(step, whole - start) for start in range(0, whole, step)]


@rule("SplitToSequence", late=True)
def sequence_split(op: Op, b: Rewrite) -> Result:
    """SplitToSequence(x) into a known number of pieces -> Split(x), if only its items are read"""
    require(not op.out.is_graph_output)
    for node in op.out.readers():
        reader = known(b.view(node))
        require(reader.type in ("SequenceLength", "ConcatFromSequence", "SequenceAt"))
        if reader.type == "SequenceAt":
            require(reader.ints(1))
    axis, sizes = op.axis(), _piece_sizes(op)
    require(0 < len(sizes) <= _MOST_PIECES)
    pieces = b.split(op[0], axis, sizes)
    if op.get(1) is None and not op.attr("keepdims", 1):
        pieces = [b.with_axes("Squeeze", piece, [axis]) for piece in pieces]
    return b.SequenceConstruct(*pieces)


@rule("OptionalHasElement OptionalGetElement")
def known_optional(op: Op, b: Rewrite) -> Result:
    """OptionalGetElement(Optional(x)) -> x, and OptionalHasElement(Optional(...)) -> a constant"""
    wrapped = b.source(op[0], "Optional")
    if op.type == "OptionalGetElement":
        return wrapped[0]
    return b.const(wrapped.get(0) is not None)
