"""The masks and biases that are added to the scores of attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.ir.order import ancestors
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import only, require
from tracefold.shapes import dims
from tracefold.shapes.dims import Dim
from tracefold.shapes.facts import FLOATS, Op, UnknownError, known

_LARGEST = float(np.finfo(np.float32).max)


def may_hide_a_row(op: Op, terms: Sequence[Value]) -> bool:
    """Return whether the sum of some terms may be minus infinity, going by the constants that they are made of."""
    return sum(_largest_magnitude(op, term) for term in terms) > _LARGEST


def _largest_magnitude(op: Op, term: Value) -> float:
    def float_inputs(node: Node) -> list[Value]:
        return [value for value in node.inputs if value and op.facts_of(value).dtype in FLOATS]

    nodes = ancestors([term], inputs=float_inputs)
    leaves = [value for value in (term, *(each for node in nodes for each in float_inputs(node))) if not value.producer]
    if any(node.op_type in ("Log", "Div", "ConstantOfShape") for node in nodes):
        return math.inf
    if any(value.weight is None or value.is_graph_input for value in leaves):
        return math.inf
    return max((float(np.abs(known(value.weight).numpy()).max(initial=0)) for value in leaves), default=0)


def is_causal(op: Op, b: Rewrite, mask: Value, length: Dim, past: Dim) -> bool:
    """Return whether a mask does nothing but hide from each of `length` queries the keys that come after it."""
    try:
        require(dims.padded(op.shape(mask), 4) == (1, 1, length, past + length))
        return _last_key_of_first_query(op, b, mask) == past
    except UnknownError:
        return False


def _last_key_of_first_query(op: Op, b: Rewrite, mask: Value) -> Dim:
    """Return the diagonal up to which a mask is zero. Decline unless it hides all that lies beyond."""
    if weight := op.constant_of(mask):
        require(len(weight.dims) >= 2 and weight.size)
        matrix = weight.numpy().reshape(weight.dims[-2:])
        diagonal = int((matrix[0] == 0).sum()) - 1
        visible = np.tril(np.ones(matrix.shape, bool), diagonal)
        require(np.where(visible, matrix == 0, matrix <= -_LARGEST).all())
        return diagonal
    source = known(b.view(mask.producer))
    require(source.shape()[-2:] == op.shape(mask)[-2:])
    if source.type in traits.VIEWS:
        return _last_key_of_first_query(op, b, source[0])
    if source.type == "Trilu":
        require(source.flag("upper", True) and known(b.fill(source[0])) <= -_LARGEST)
        return known(only(source.vector(1) or [0])) - 1
    require(source.type == "Where")
    test = b.source(source[0], ("LessOrEqual", "GreaterOrEqual", "Less", "Greater"))
    columns, rows = test.inputs if test.type in ("LessOrEqual", "Greater") else test.inputs[::-1]
    shown, hidden = source.inputs[1:] if test.type.endswith("OrEqual") else source.inputs[:0:-1]
    require(known(b.fill(shown)) == 0 and known(b.fill(hidden)) <= -_LARGEST)
    require(op.shape(columns)[-1:] == op.shape(mask)[-1:] and op.shape(rows)[-2:] == (op.shape(mask)[-2], 1))
    require(dims.product(op.shape(columns)[:-1]) == 1)
    return _first_position(op, b, rows) - _first_position(op, b, columns)


def _first_position(op: Op, b: Rewrite, positions: Value) -> Dim:
    """Return n from the integers n, n + 1, n + 2, ..."""
    source = known(b.view(positions.producer))
    if source.type in traits.VIEWS:
        return _first_position(op, b, source[0])
    if source.type == "Add":
        return _first_position(op, b, source[0]) + known(only(known(op.facts_of(source[1]).values)))
    require(source.type == "Range" and op.facts_of(source[2]).values == (1,))
    return known(only(known(op.facts_of(source[0]).values)))
