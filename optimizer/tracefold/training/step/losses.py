"""The losses, in standard ops. Each is a mean."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tracefold.ir.graph import Value
from tracefold.training.autodiff.builder import GradientBuilder
from tracefold.training.target import IGNORED


def _mean(b: GradientBuilder, value: Value) -> Value:
    return b.ReduceMean(value, keepdims=0)


def shape_guard(b: GradientBuilder, kind: str, output: Value, target: Value) -> Value:
    """Return a zero that cannot be computed unless the target has the shape that the loss needs.

    ONNX has no assertion, and the losses' Reshapes would pair a target of another shape with the wrong outputs.
    """
    needed = b.Shape(output, end=-1) if kind == "cross-entropy" else b.Shape(output)
    mismatch = b.ReduceSum(b.Abs(b.Sub(b.Shape(target), needed)), keepdims=0)
    zero = b.Gather(b.like(output, [0]), mismatch)  # Any index but 0 is out of range.
    b.nodes[-1].name = "target must have the shape of the output"
    return zero


def _same_shape(b: GradientBuilder, target: Value, output: Value) -> Value:
    """This tells shape inference what `shape_guard` makes sure of."""
    return b.cast(b.reshape_like(target, output), output)


def mean_squared_error(b: GradientBuilder, output: Value, target: Value) -> Value:
    return _mean(b, b.Pow(b.Sub(output, _same_shape(b, target, output)), 2))


def binary_cross_entropy(b: GradientBuilder, logits: Value, target: Value) -> Value:
    return _mean(b, b.Sub(b.Softplus(logits), b.Mul(logits, _same_shape(b, target, logits))))


def cross_entropy(b: GradientBuilder, logits: Value, target: Value) -> Value:
    """Classes lie on the last axis. With every label ignored the loss is 0."""
    rows = b.Flatten(logits, axis=-1)
    labels = b.Reshape(target, b.Concat(b.size(rows, 0), [1], axis=0), allowzero=1)
    counted = b.Not(b.Equal(labels, IGNORED))
    # Another negative label must fail, not count from the end.
    indices = b.Where(counted, b.Where(b.Less(labels, 0), b.size(rows, 1), labels), np.int64(0))
    picked = b.GatherElements(b.LogSoftmax(rows, axis=1), indices, axis=1)
    count = b.Max(b.ReduceSum(b.cast(counted, logits), keepdims=0), 1)
    return b.Div(b.ReduceSum(b.Where(counted, picked, 0), keepdims=0), b.Neg(count))


LOSSES: dict[str, Callable[[GradientBuilder, Value, Value], Value]] = {
    "mse": mean_squared_error,
    "bce": binary_cross_entropy,
    "cross-entropy": cross_entropy,
}
