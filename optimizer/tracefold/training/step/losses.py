"""The losses, in standard ops. Each is a mean."""

from __future__ import annotations

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.ir.graph import Value
from tracefold.options.training import TrainingOptions
from tracefold.shapes.arguments import TO_THE_END
from tracefold.training.target import IGNORED

_LEAST_WEIGHT = 1e-12


def _mean(b: GradientBuilder, value: Value) -> Value:
    return b.ReduceMean(value, keepdims=0)


def shape_guard(b: GradientBuilder, options: TrainingOptions, output: Value, target: Value) -> Value:
    """Return a zero that cannot be computed unless the target has the shape that the loss needs.

    ONNX has no assertion, and the losses' Reshapes would pair a target of another shape with the wrong outputs.
    """
    needed = b.Shape(_classes_last(b, options, output), end=-1) if options.has_class_indices else b.Shape(output)
    mismatch = b.ReduceSum(b.Abs(b.Sub(b.Shape(target), needed)), keepdims=0)
    zero = b.Gather(b.like(output, [0]), mismatch)  # Any index but 0 is out of range.
    b.nodes[-1].name = "target must have the shape of the output"
    return zero


def _same_shape(b: GradientBuilder, target: Value, output: Value) -> Value:
    """Reshape and cast the target like the output. This tells shape inference what `shape_guard` makes sure of."""
    return b.cast(b.reshape_like(target, output), output)


def mean_squared_error(b: GradientBuilder, output: Value, target: Value) -> Value:
    return _mean(b, b.Pow(b.Sub(output, _same_shape(b, target, output)), 2))


def binary_cross_entropy(b: GradientBuilder, logits: Value, target: Value) -> Value:
    return _mean(b, b.Sub(b.Softplus(logits), b.Mul(logits, _same_shape(b, target, logits))))


def cross_entropy(b: GradientBuilder, logits: Value, target: Value, class_weights: Value | None) -> Value:
    """Return the cross-entropy of class indices, with classes on the last axis. It is 0 if all labels are ignored."""
    rows = b.Flatten(logits, axis=-1)
    labels = b.Reshape(target, b.Concat(b.size(rows, 0), [1], axis=0), allowzero=1)
    counted = b.Not(b.Equal(labels, IGNORED))
    # Another negative label must fail, not count from the end.
    indices = b.Where(counted, b.Where(b.Less(labels, 0), b.size(rows, 1), labels), np.int64(0))
    picked = b.GatherElements(b.LogSoftmax(rows, axis=1), indices, axis=1)
    if class_weights is None:
        count = b.Max(b.ReduceSum(b.cast(counted, logits), keepdims=0), 1)
    else:
        weights = b.Where(counted, b.Gather(b.cast(class_weights, logits), indices), 0)
        picked, count = b.Mul(picked, weights), b.Max(b.ReduceSum(weights, keepdims=0), _LEAST_WEIGHT)
    return b.Div(b.ReduceSum(b.Where(counted, picked, 0), keepdims=0), b.Neg(count))


def soft_cross_entropy(b: GradientBuilder, logits: Value, target: Value) -> Value:
    """Return the cross-entropy with a target that holds a probability for each class."""
    rows = b.Flatten(logits, axis=-1)
    terms = b.Mul(b.LogSoftmax(rows, axis=1), _same_shape(b, target, rows))
    return b.Neg(_mean(b, b.sum(terms, [1])))


def _classes_last(b: GradientBuilder, options: TrainingOptions, value: Value) -> Value:
    if options.class_axis == -1:
        return value
    axes = list(range(len(b.shape(value))))
    axes.append(axes.pop(options.class_axis))
    return b.Transpose(value, perm=axes)


def _shifted(b: GradientBuilder, labels: Value) -> Value:
    """Give each position the label of the next, and the last none. That spares cutting the far larger logits."""
    return b.Pad(b.slice(labels, [(-1, 1, TO_THE_END, 1)]), [0, 1], np.int64(IGNORED), [-1])


def loss_of(
    b: GradientBuilder, options: TrainingOptions, output: Value, target: Value, class_weights: Value | None
) -> Value:
    if options.loss == "mse":
        return mean_squared_error(b, output, target)
    if options.loss == "bce":
        return binary_cross_entropy(b, output, target)
    logits = _classes_last(b, options, output)
    if options.soft_labels:
        return soft_cross_entropy(b, logits, _classes_last(b, options, target))
    return cross_entropy(b, logits, _shifted(b, target) if options.shift_labels else target, class_weights)
