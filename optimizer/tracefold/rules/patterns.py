"""Helpers for the rules that match several nodes."""

from __future__ import annotations

import math

from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.ir.query import sole_user
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import require
from tracefold.shapes.facts import Op, UnknownError
from tracefold.weights.datatypes import DataType


def number_of(op: Op, value: Value, like: Value) -> float | None:
    """Return a constant with one element that does not add axes to `like`."""
    weight = op.constant_of(value)
    if weight is None or weight.size != 1 or (weight.dims and len(weight.dims) > op.rank(like)):
        return None
    return float(op.scalar(value))


def other(op: Op, value: Value) -> Value:
    """Return the operand of a binary op that is not `value`."""
    require(value in op.inputs)
    if op[0] is value:
        return op[1]
    return op[0]


def reader_of(b: Rewrite, op: Op, *op_types: str) -> Op | None:
    """Return the only reader of an op, if it is of these types and in the same graph."""
    reader = b.view(sole_user(op.out))
    if reader is None or reader.type not in op_types or reader.node.graph is not op.node.graph:
        return None
    return reader


def both_orders(op: Op) -> list[tuple[Value, Value]]:
    return [(op[0], op[1]), (op[1], op[0])]


def with_constant(op: Op) -> tuple[Value, Value]:
    """Return the operand of a binary op that is computed, and the one that is stored."""
    orders = both_orders(op) if op.type in traits.COMMUTATIVE | {"Min", "Max"} else [(op[0], op[1])]
    for computed, stored in orders:
        if len(op.inputs) == 2 and op.constant_of(stored) is not None:
            return computed, stored
    raise UnknownError("no operand is a constant")


def is_close(op: Op, number: float | None, expected: float) -> bool:
    """Return whether a constant is `expected` but for the rounding of its type, or of a literal of 7 digits."""
    tolerance = 1e-3 if op.dtype() == DataType.FLOAT16 else 1e-6
    return number is not None and math.isclose(number, expected, rel_tol=tolerance)


def unscaled(b: Rewrite, value: Value) -> tuple[Value, float]:
    """Return x and c from c * x, where c may be 1."""
    scale = 1.0
    while op := b.find(value, ("Mul", "Div")):
        orders = both_orders(op) if op.type == "Mul" else [(op[0], op[1])]
        found = [(x, number) for x, constant in orders if (number := number_of(op, constant, x))]
        if not found:
            break
        value, number = found[0]
        scale *= number if op.type == "Mul" else 1 / number
    return value, scale
