"""Pairs of elementwise ops that one op does exactly."""

from __future__ import annotations

import math

import numpy as np

from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.shapes import families
from tracefold.shapes.facts import FLOATS, PLAIN, Op, known


def _extremes(op: Op) -> tuple[float, float]:
    dtype = op.dtype().numpy()
    require(op.dtype() in PLAIN and dtype.kind in "fiu")
    return (
        (-float(np.finfo(dtype).max), float(np.finfo(dtype).max))
        if dtype.kind == "f"
        else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )


def _bounds(op: Op) -> tuple[float, float]:
    """Return the bounds of a Clip or a Relu. One that a Clip leaves out is its type's extreme, not infinity."""
    least, most = _extremes(op)
    if op.type == "Relu":
        return 0, math.inf if op.dtype() in FLOATS else most
    low = op.attr("min", least) if op.get(1) is None else op.scalar(1).item()
    high = op.attr("max", most) if op.get(2) is None else op.scalar(2).item()
    require(low <= high)
    return low, high


def _bound_to_write(bound: float, index: int, *ops: Op) -> float | None:
    """Return None for an extreme that no Clip spells out. onnxruntime's float16 Clip has float32's extremes."""
    name = "min" if index == 1 else "max"
    spelled_out = any(op.get(index) is not None or op.attr(name) is not None for op in ops)
    return bound if spelled_out or bound not in _extremes(ops[0]) else None


@rule("Clip Relu")
def clip_chain(op: Op, b: Rewrite) -> Result:
    """Clip(Relu(x)), Relu(Clip(x)) or Clip(Clip(x)) -> Clip(x)"""
    inner = b.source(op[0], ("Clip", "Relu"), reader=op)
    require("Clip" in (op.type, inner.type))
    lows, highs = zip(_bounds(inner), _bounds(op), strict=True)
    require(max(lows) <= min(highs))
    low, high = _bound_to_write(max(lows), 1, inner, op), _bound_to_write(min(highs), 2, inner, op)
    if op.opset < 11:
        return b.Clip(inner[0], min=None if low is None else float(low), max=None if high is None else float(high))
    return b.Clip(inner[0], *(None if bound is None else b.like(op[0], bound) for bound in (low, high)))


@rule("Abs Ceil Floor Relu Round Sign")
def repeated_op(op: Op, b: Rewrite) -> Result:
    """Relu(Relu(x)) -> Relu(x), and likewise Abs, Ceil, Floor, Round and Sign"""
    return b.source(op[0], op.type).out


@rule("Neg Not BitwiseNot")
def double_negation(op: Op, b: Rewrite) -> Result:
    """Neg(Neg(x)) or Not(Not(x)) -> x"""
    return b.source(op[0], op.type)[0]


@rule("Where")
def negated_condition(op: Op, b: Rewrite) -> Result:
    """Where(Not(c), x, y) -> Where(c, y, x)"""
    return b.Where(b.source(op[0], "Not", reader=op)[0], op[2], op[1])


@rule("GreaterOrEqual Less")
def index_sign(op: Op, b: Rewrite) -> Result:
    """Range(0, n) >= 0 -> a fill of true, and Range(0, n) < 0 -> a fill of false"""
    require(op.shape(1) == () and op.scalar(1) == 0 and op.opset >= 9)
    value = op[0]
    while view := b.find(value, families.VIEWS):
        value = view[0]
    counted = b.source(value, "Range")
    require(known(counted.ints(0))[0] >= 0 and known(counted.ints(2))[0] > 0)
    return b.Expand(np.bool_(op.type == "GreaterOrEqual"), b.Shape(op[0]))
