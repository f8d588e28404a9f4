"""Activations that exporters spell out in parts."""

from __future__ import annotations

from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.rules.elementwise import clip_bounds
from tracefold.rules.patterns import both_orders, is_close, number_of, other, reader_of, unscaled, with_constant
from tracefold.shapes.facts import Op, UnknownError, known
from tracefold.weights.datatypes import DataType

_FIRST_WITH_HARD_SWISH = 14


def _before_relu6_of_sum(op: Op, b: Rewrite) -> Value:
    """Return x from Clip(x + 3, 0, 6)."""
    require(op.dtype() == DataType.FLOAT and clip_bounds(op) == (0, 6))
    add = b.source(op[0], "Add", reader=op)
    x, three = with_constant(add)
    require(number_of(add, three, x) == 3)
    return x


def _sixth(b: Rewrite, op: Op) -> Op | None:
    """Return the only reader of an op, if that divides it by 6."""
    reader = reader_of(b, op, "Mul", "Div")
    if reader is None:
        return None
    operand, scale = unscaled(b, reader.out)
    return reader if operand is op.out and is_close(op, scale, 1 / 6) else None


@rule("Clip", exact=False, late=True)
def fuse_hard_sigmoid(op: Op, b: Rewrite) -> Result:
    """Clip(x + 3, 0, 6) / 6 -> HardSigmoid(x), also where it is multiplied by x before it is divided"""
    x = _before_relu6_of_sum(op, b)
    if last := _sixth(b, op):
        return {last.out: b.HardSigmoid(x, alpha=1 / 6)}
    product = known(reader_of(b, op, "Mul"))
    require(other(product, op.out) is x)
    return {known(_sixth(b, product)).out: b.Mul(x, b.HardSigmoid(x, alpha=1 / 6))}


@rule("Mul", exact=False)
def fuse_hard_swish(op: Op, b: Rewrite) -> Result:
    """x * HardSigmoid(x) with a slope of 1/6 -> HardSwish(x), from opset 14"""
    require(op.opset >= _FIRST_WITH_HARD_SWISH and op.dtype() == DataType.FLOAT)
    for x, gate in both_orders(op):
        inner = b.find(gate, "HardSigmoid", reader=op)
        if inner and inner[0] is x and is_close(op, inner.attr("alpha"), 1 / 6) and inner.attr("beta", 0.5) == 0.5:
            return b.HardSwish(x)
    raise UnknownError("neither factor is the gate of the other")


@rule("Min Max", exact=False)  # The two may choose differently between 0 and -0.
def min_max_to_clip(op: Op, b: Rewrite) -> Result:
    """Min(Max(x, low), high) or Max(Min(x, high), low) -> Clip(x, low, high)"""
    require(op.dtype() == DataType.FLOAT)
    middle, outer_bound = with_constant(op)
    inner = b.source(middle, "Max" if op.type == "Min" else "Min", reader=op)
    x, inner_bound = with_constant(inner)
    bounds = {op.type: known(number_of(op, outer_bound, x)), inner.type: known(number_of(op, inner_bound, x))}
    low, high = bounds["Max"], bounds["Min"]
    require(low <= high)
    if op.opset < 11:
        return b.Clip(x, min=low, max=high)
    return b.Clip(x, low, high)
