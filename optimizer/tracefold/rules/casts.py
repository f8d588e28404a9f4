"""Casts that lose nothing."""

from __future__ import annotations

import numpy as np

from tracefold.ir.attributes import attrs
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.shapes.facts import PLAIN, Op
from tracefold.weights.datatypes import DataType


def holds(wide: DataType, narrow: DataType) -> bool:
    """Return whether every value of one type is a value of the other."""
    if narrow == DataType.BFLOAT16:
        return wide in (DataType.FLOAT, DataType.DOUBLE)
    if not {wide, narrow} <= PLAIN:
        return False
    if narrow.is_integer() and wide.is_floating_point():  # numpy calls int64 to float64 safe.
        return narrow.bitwidth <= np.finfo(wide.numpy()).nmant + 1
    return bool(np.can_cast(narrow.numpy(), wide.numpy(), "safe"))


@rule("Cast")
def idle_cast(op: Op, b: Rewrite) -> Result:
    """Cast(x) to the type that it has -> x"""
    saturates = op.dtype().name.startswith("FLOAT8")  # That turns an infinity into the largest number.
    require(op.dtype() == op.attr("to") and not saturates)
    return op[0]


@rule("CastLike")
def cast_like(op: Op, b: Rewrite) -> Result:
    """CastLike(x, y) -> Cast(x), once the type of y is known"""
    return b.Cast(op[0], to=op.dtype(1).value, **attrs(op.node))


@rule("Cast")
def cast_chain(op: Op, b: Rewrite) -> Result:
    """Cast(Cast(x)) -> Cast(x), if the first loses nothing"""
    inner = b.source(op[0], "Cast")
    first, middle, last = inner.dtype(), op.dtype(), op.dtype(op.out)
    require(holds(middle, first))
    if first == last:
        return inner[0]
    # Out of range, a float converts to an integer differently from another integer; float16 may round twice.
    same_kind = first.is_floating_point() == middle.is_floating_point() and middle != DataType.DOUBLE
    ends_wide = last in PLAIN and last.bitwidth >= 32
    require(last == DataType.BOOL or holds(last, first) or (same_kind and ends_wide))
    require(not (first.is_floating_point() and last.is_integer()))
    require(b.is_only_reader(op, op[0]))
    return b.again(op, inner[0])
