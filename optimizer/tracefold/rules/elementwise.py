"""Pairs of elementwise ops that one op does exactly."""

from __future__ import annotations

import math

import numpy as np

from tracefold.ir import traits
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, only, require, rule
from tracefold.shapes.facts import FLOATS, PLAIN, Op, known
from tracefold.weights.datatypes import DataType

_BOUND_INPUTS = {"min": 1, "max": 2}  # A Clip's bounds were attributes of these names before opset 11.


def _extremes(op: Op) -> tuple[float, float]:
    """Return the least and the greatest finite number of an op's type."""
    require(op.dtype() in PLAIN and op.dtype() != DataType.BOOL)
    dtype = op.dtype().numpy()
    if op.dtype() in FLOATS:
        largest = float(np.finfo(dtype).max)
        return -largest, largest
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _given_bound(op: Op, name: str) -> float | None:
    index = _BOUND_INPUTS[name]
    bound: float | None = op.attr(name)
    if op.get(index) is not None:
        require(op.dtype(index) == op.dtype())
        bound = op.scalar(index).item()
    return bound


def clip_bounds(op: Op) -> tuple[float, float]:
    """Return the bounds of a Clip or a Relu. One that a Clip leaves out is its type's extreme, not infinity."""
    least, greatest = _extremes(op)
    if op.type == "Relu":
        if op.dtype() in FLOATS:
            return 0, math.inf
        return 0, greatest
    low, high = _given_bound(op, "min"), _given_bound(op, "max")
    if low is None:
        low = least
    if high is None:
        high = greatest
    require(low <= high)
    return low, high


def _must_be_written(name: str, bound: float, inner: Op, outer: Op) -> bool:
    """Return whether a merged Clip needs a bound spelled out.

    An extreme that neither Clip spells out stays implicit, as onnxruntime's float16 Clip has float32's extremes.
    """
    is_spelled_out = _given_bound(inner, name) is not None or _given_bound(outer, name) is not None
    return is_spelled_out or bound not in _extremes(inner)


@rule("Clip Relu")
def clip_chain(op: Op, b: Rewrite) -> Result:
    """Clip(Relu(x)), Relu(Clip(x)) or Clip(Clip(x)) -> Clip(x)"""
    inner = b.source(op[0], ("Clip", "Relu"), reader=op)
    require("Clip" in (op.type, inner.type))
    inner_low, inner_high = clip_bounds(inner)
    outer_low, outer_high = clip_bounds(op)
    bounds = {"min": max(inner_low, outer_low), "max": min(inner_high, outer_high)}
    require(bounds["min"] <= bounds["max"])
    written = {name: bound for name, bound in bounds.items() if _must_be_written(name, bound, inner, op)}
    if op.opset < 11:
        return b.Clip(inner[0], **{name: float(bound) for name, bound in written.items()})
    constants = {name: b.like(op[0], bound) for name, bound in written.items()}
    return b.Clip(inner[0], constants.get("min"), constants.get("max"))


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
    while view := b.find(value, traits.VIEWS):
        value = view[0]
    counted = b.source(value, "Range")
    start, step = only(known(counted.ints(0))), only(known(counted.ints(2)))
    require(start >= 0 and step > 0)
    return b.Expand(np.bool_(op.type == "GreaterOrEqual"), b.Shape(op[0]))
