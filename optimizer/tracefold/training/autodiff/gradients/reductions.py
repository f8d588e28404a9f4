"""Gradients of reductions, global pools and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tracefold.ir.graph import Value
from tracefold.shapes import dims, families
from tracefold.shapes.facts import Op, UnknownError, known
from tracefold.training.autodiff.builder import GradientBuilder, gradient

_GLOBAL_POOLS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


@gradient([*families.REDUCTIONS, *_GLOBAL_POOLS])
def reduce(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    x, y, kind = op[0], op.out, _GLOBAL_POOLS.get(op.type, op.type)
    axes = op.get(1)
    if op.type in _GLOBAL_POOLS:
        axes = b.const(range(2, op.rank()), np.int64)
    if not op.attr("keepdims", 1) and axes is not None and op.facts_of(axes).shape != (0,):
        g, y = b.Unsqueeze(g, axes), b.Unsqueeze(y, axes)

    def again(op_type: str, value: Value) -> Value:
        return b.op(op_type, value, axes, noop_with_empty_axes=op.attr("noop_with_empty_axes"))

    if kind in ("ReduceSum", "ReduceLogSum"):
        return b.Expand(g if kind == "ReduceSum" else b.Div(g, again("ReduceSum", x)), b.Shape(x))
    if kind == "ReduceMean":
        count = b.Size(x) if op.facts_of(y).shape == () else b.Div(b.Size(x), b.Max(b.Size(y), 1))
        return b.Expand(b.Div(g, b.cast(_static_count(op, b) or count, g)), b.Shape(x))
    if kind in ("ReduceMax", "ReduceMin"):  # Equal winners share the gradient.
        won = b.Equal(x, y)
        return b.gate(b.Div(g, again("ReduceSum", b.cast(won, g))), won)
    if kind == "ReduceProd":  # The product of the others, without dividing by a zero.
        zero = b.cast(b.Equal(x, 0), g)
        nonzero = b.Add(x, zero)
        return b.gate(b.Div(b.Mul(g, again("ReduceProd", nonzero)), nonzero), b.Equal(again("ReduceSum", zero), zero))
    if kind == "ReduceL2":
        return b.Mul(x, b.Where(b.Equal(y, 0), 0, b.Div(g, y)))
    if kind == "ReduceLogSumExp":
        return b.Mul(g, b.Exp(b.Sub(x, y)))
    return b.Mul(g, b.Sign(x)) if kind == "ReduceL1" else b.Mul(b.Mul(g, 2), x)


def _static_count(op: Op, b: GradientBuilder) -> Value | None:
    try:
        axes = range(2, op.rank()) if op.type in _GLOBAL_POOLS else families.reduced_axes(op)
        return b.const(math.prod(known(dims.static(op.shape()[axis] for axis in axes))), np.int64)
    except UnknownError:
        return None


@gradient("CumSum")
def cumulative_sum(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.again(op, g, op[1], reverse=1 - op.attr("reverse", 0))


@gradient("GlobalLpPool")
def global_norm(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return norm_gradient(op, b, g, b.Identity)


def norm_gradient(op: Op, b: GradientBuilder, g: Value, spread: Callable[[Value], Value]) -> Value:
    """`spread` takes a value for each norm to the elements that it covers. The slope at 0 is 0, as in PyTorch."""
    x, y, power = op[0], op.out, op.attr("p", 2) - 1
    per_norm = b.Where(b.Equal(y, 0), 0, b.Div(g, b.Pow(y, power)))
    return b.Mul(spread(per_norm), b.Mul(b.Sign(x), b.Pow(b.Abs(x), power)))
