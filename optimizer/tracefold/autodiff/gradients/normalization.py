"""Gradients of the normalizations."""

from __future__ import annotations

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.errors import NoGradientError
from tracefold.autodiff.registry import gradient, lowering
from tracefold.ir.graph import Value
from tracefold.shapes.facts import Op, known
from tracefold.weights.datatypes import DataType


def _per_channel(op: Op, b: GradientBuilder, vector: Value) -> Value:
    """Reshape a vector so that it broadcasts along the channel axis of the op's input."""
    if op.rank() <= 2:
        return vector
    return b.Reshape(vector, [-1] + [1] * (op.rank() - 2))


def _normalized(op: Op, b: GradientBuilder, axes: list[int], centre: bool) -> tuple[Value, Value]:
    """Return the normalized input and the factor that made it so, in at least 32 bits."""
    x = b.widened(op[0])
    if centre:
        x = b.Sub(x, b.ReduceMean(x, axes))
    factor = b.Reciprocal(b.Sqrt(b.Add(b.ReduceMean(b.Mul(x, x), axes), op.attr("epsilon", 1e-5))))
    return b.Mul(x, factor), factor


def _input_gradient(op: Op, b: GradientBuilder, g: Value, axes: list[int], centre: bool) -> Value:
    normalized, factor = _normalized(op, b, axes, centre)
    g = b.cast(g, normalized)
    result = b.Sub(g, b.Mul(normalized, b.ReduceMean(b.Mul(g, normalized), axes)))
    if centre:
        result = b.Sub(result, b.ReduceMean(g, axes))
    return b.cast(b.Mul(result, factor), op[0])


def _last_axes(op: Op) -> list[int]:
    axis = op.attr("axis", -1)
    return list(range(axis, 0 if axis < 0 else op.rank()))


def with_statistics(b: GradientBuilder, result: Value) -> list[Value]:
    """Return a layer normalization's result, its mean if it subtracts one, and its inverse standard deviation."""
    node = known(result.producer)
    op = known(b.shapes.contrib_op(node))
    axes, centre = _last_axes(op), op.type == "LayerNormalization"
    means = [b.ReduceMean(b.widened(op[0]), axes)] if centre else []
    _, factor = _normalized(op, b, axes, centre)
    return [result, *(b.Cast(value, to=DataType.FLOAT.value) for value in (*means, factor))]


@lowering("LayerNormalization SimplifiedLayerNormalization")
def statistics_apart(op: Op, b: GradientBuilder) -> list[Value] | None:
    """Compute the further outputs with other ops, if they are read."""
    if not any(value.use_count for value in op.node.outputs[1:]):
        return None
    return with_statistics(b, b.again(op, *op.node.inputs))


@gradient("LayerNormalization RMSNormalization SimplifiedLayerNormalization", (0, 1, 2))
def layer_norm(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    axes, centre = _last_axes(op), op.type == "LayerNormalization"
    if i == 0:
        return _input_gradient(op, b, b.Mul(g, op[1]), axes, centre)
    if i == 1:
        normalized, _ = _normalized(op, b, axes, centre)
        g = b.Mul(g, b.cast(normalized, g))
    return b.unbroadcast(g, op[i], op.facts_of(op[0]).shape)


@gradient("InstanceNormalization", (0, 1, 2))
def instance_norm(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    axes = list(range(2, op.rank()))
    if i == 0:
        return _input_gradient(op, b, b.Mul(g, _per_channel(op, b, op[1])), axes, centre=True)
    if i == 1:
        normalized, _ = _normalized(op, b, axes, centre=True)
        g = b.Mul(g, b.cast(normalized, g))
    return b.sum_per_channel(g, op.rank())


@gradient("BatchNormalization", (0, 1, 2, 3, 4))
def batch_norm(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if op.attr("training_mode") or len(op.node.outputs) > 1:
        raise NoGradientError("it uses the batch's statistics; export the model in inference mode")
    scale, mean, variance = (b.cast(op[index], g) for index in (1, 3, 4))
    factor = b.Reciprocal(b.Sqrt(b.Add(variance, op.attr("epsilon", 1e-5))))
    if i == 0:
        return b.Mul(g, _per_channel(op, b, b.Mul(scale, factor)))
    if i in (2, 3):  # the bias and the mean
        result = b.sum_per_channel(g, op.rank())
        if i == 3:
            result = b.Mul(result, b.Neg(b.Mul(scale, factor)))
    else:  # the scale and the variance
        centred = b.Sub(op[0], _per_channel(op, b, mean))
        result = b.Mul(b.sum_per_channel(b.Mul(g, centred), op.rank()), factor)
        if i == 4:
            result = b.Mul(result, b.Mul(b.Mul(scale, b.Mul(factor, factor)), -0.5))
    return b.cast(result, op[i])


@lowering("GroupNormalization")
def group_norm(op: Op, b: GradientBuilder) -> list[Value]:
    groups = op.attr("num_groups")
    grouped = b.Reshape(op[0], [0, groups, -1])
    ones, zeros = b.like(op[0], np.ones(groups)), b.like(op[0], np.zeros(groups))
    if op.opset < 21:  # The scale and the bias were for each group.
        return [b.reshape_like(b.InstanceNormalization(grouped, op[1], op[2], epsilon=op.attr("epsilon")), op[0])]
    normalized = b.reshape_like(b.InstanceNormalization(grouped, ones, zeros, epsilon=op.attr("epsilon")), op[0])
    return [b.Add(b.Mul(normalized, _per_channel(op, b, op[1])), _per_channel(op, b, op[2]))]


@lowering("LpNormalization")
def unit_norm(op: Op, b: GradientBuilder) -> list[Value]:
    norm = b.op(f"ReduceL{op.attr('p', 2)}", op[0], [op.attr("axis", -1)])
    return [b.Div(op[0], b.Where(b.Equal(norm, 0), 1, norm))]


@lowering("LRN")
def local_response(op: Op, b: GradientBuilder) -> list[Value]:
    """Lower LRN. The mean square of neighbouring channels is an AveragePool, with the channels as a spatial axis."""
    x, size = op[0], op.attr("size")
    spatial_rank = op.rank() - 2
    kernel = [size] + [1] * spatial_rank
    before, after = [(size - 1) // 2] + [0] * spatial_rank, [size // 2] + [0] * spatial_rank
    squares = b.Unsqueeze(b.Mul(x, x), [1])
    mean = b.Squeeze(b.AveragePool(squares, kernel_shape=kernel, pads=before + after, count_include_pad=1), [1])
    base = b.Add(b.Mul(mean, op.attr("alpha", 1e-4)), op.attr("bias", 1.0))
    return [b.Div(x, b.Pow(base, op.attr("beta", 0.75)))]
