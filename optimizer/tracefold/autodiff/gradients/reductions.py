"""Gradients of reductions, global pools and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.registry import gradient
from tracefold.ir.graph import Value
from tracefold.shapes import arguments, dims
from tracefold.shapes.facts import Op, UnknownError, known

_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalMaxPool")


class _Reduction:
    """A reduction's input `x`, with its output `y` and gradient `g` in a shape that broadcasts against `x`."""

    def __init__(self, op: Op, b: GradientBuilder, g: Value) -> None:
        self._op, self._b = op, b
        self.x, self.y, self.g = op[0], op.out, g
        self._axes = op.get(1)
        if op.type in _GLOBAL_POOLS:
            self._axes = b.const(range(2, op.rank()), np.int64)
        if not op.attr("keepdims", 1) and self._axes is not None and op.facts_of(self._axes).shape != (0,):
            self.g = b.Unsqueeze(g, self._axes)
            self.y = b.Unsqueeze(op.out, self._axes)

    def apply(self, op_type: str, value: Value) -> Value:
        """Reduce another value over the same axes."""
        return self._b.op(op_type, value, self._axes, noop_with_empty_axes=self._op.attr("noop_with_empty_axes"))


@gradient("ReduceSum")
def reduce_sum(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    reduction = _Reduction(op, b, g)
    return b.Expand(reduction.g, b.Shape(reduction.x))


@gradient("ReduceLogSum")
def reduce_log_sum(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    reduction = _Reduction(op, b, g)
    total = reduction.apply("ReduceSum", reduction.x)
    return b.Expand(b.Div(reduction.g, total), b.Shape(reduction.x))


@gradient("ReduceMean GlobalAveragePool")
def reduce_mean(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    reduction = _Reduction(op, b, g)
    count = b.Size(reduction.x)
    if op.facts_of(reduction.y).shape != ():
        count = b.Div(count, b.Max(b.Size(reduction.y), 1))
    static_count = _static_count(op)
    if static_count is not None:
        count = b.const(static_count, np.int64)
    return b.Expand(b.Div(reduction.g, b.cast(count, reduction.g)), b.Shape(reduction.x))


def _static_count(op: Op) -> int | None:
    """Return how many elements each mean is over. That may be known where other axes are dynamic."""
    try:
        axes = range(2, op.rank()) if op.type in _GLOBAL_POOLS else arguments.reduced_axes(op)
        return math.prod(known(dims.static(op.shape()[axis] for axis in axes)))
    except UnknownError:
        return None


@gradient("ReduceMax ReduceMin GlobalMaxPool")
def reduce_extreme(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """Pass the gradient to the extreme element. Tied elements share it."""
    reduction = _Reduction(op, b, g)
    is_extreme = b.Equal(reduction.x, reduction.y)
    ties = reduction.apply("ReduceSum", b.cast(is_extreme, reduction.g))
    return b.masked(b.Div(reduction.g, ties), is_extreme)


@gradient("ReduceProd")
def reduce_product(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """Multiply g by the product of the other elements, found without dividing by a zero."""
    reduction = _Reduction(op, b, g)
    is_zero = b.cast(b.Equal(reduction.x, 0), reduction.g)
    nonzero = b.Add(reduction.x, is_zero)  # x with ones in place of its zeros
    result = b.Div(b.Mul(reduction.g, reduction.apply("ReduceProd", nonzero)), nonzero)
    no_other_is_zero = b.Equal(reduction.apply("ReduceSum", is_zero), is_zero)
    return b.masked(result, no_other_is_zero)


@gradient("ReduceL1")
def reduce_l1(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    reduction = _Reduction(op, b, g)
    return b.Mul(reduction.g, b.Sign(reduction.x))


@gradient("ReduceL2")
def reduce_l2(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    reduction = _Reduction(op, b, g)
    return b.Mul(reduction.x, b.Where(b.Equal(reduction.y, 0), 0, b.Div(reduction.g, reduction.y)))


@gradient("ReduceLogSumExp")
def reduce_log_sum_exp(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    reduction = _Reduction(op, b, g)
    return b.Mul(reduction.g, b.Exp(b.Sub(reduction.x, reduction.y)))


@gradient("ReduceSumSquare")
def reduce_sum_square(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    reduction = _Reduction(op, b, g)
    return b.Mul(b.Mul(reduction.g, 2), reduction.x)


@gradient("CumSum")
def cumulative_sum(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    opposite_direction = 1 - op.attr("reverse", 0)
    return b.again(op, g, op[1], reverse=opposite_direction)


@gradient("GlobalLpPool")
def global_norm(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return norm_gradient(op, b, g, b.Identity)


def norm_gradient(op: Op, b: GradientBuilder, g: Value, spread: Callable[[Value], Value]) -> Value:
    """Return the gradient of a p-norm pool. Its slope at 0 is 0, as in PyTorch.

    `spread` turns a value for each norm into one for each element of the input.
    """
    x, y, power = op[0], op.out, op.attr("p", 2) - 1
    per_norm = b.Where(b.Equal(y, 0), 0, b.Div(g, b.Pow(y, power)))
    return b.Mul(spread(per_norm), b.Mul(b.Sign(x), b.Pow(b.Abs(x), power)))
