"""Gradients of the normalizations."""

from __future__ import annotations

import numpy as np

from tracefold.ir.graph import Value
from tracefold.shapes.facts import Op
from tracefold.training.autodiff.builder import GradientBuilder, NoGradientError, gradient, lowering


def _per_channel(op: Op, b: GradientBuilder, vector: Value) -> Value:
    return b.Reshape(vector, [-1, *[1] * (op.rank() - 2)]) if op.rank() > 2 else vector


def _sum_per_channel(op: Op, b: GradientBuilder, value: Value) -> Value:
    return b.sum(b.sum(value, range(2, op.rank()), keep=False), [0], keep=False)


def _normalized(op: Op, b: GradientBuilder, axes: list[int], centre: bool) -> tuple[Value, Value]:
    """Return the normalized input and the factor that made it so, in at least 32 bits."""
    x = b.widened(op[0])
    if centre:
        x = b.Sub(x, b.ReduceMean(x, axes))
    factor = b.Reciprocal(b.Sqrt(b.Add(b.ReduceMean(b.Mul(x, x), axes), op.attr("epsilon", 1e-5))))
    return b.Mul(x, factor), factor


def _input_gradient(op: Op, b: GradientBuilder, g: Value, axes: list[int], centre: bool) -> Value:
    normal, factor = _normalized(op, b, axes, centre)
    g = b.cast(g, normal)
    rest = b.Sub(g, b.Mul(normal, b.ReduceMean(b.Mul(g, normal), axes)))
    return b.cast(b.Mul(b.Sub(rest, b.ReduceMean(g, axes)) if centre else rest, factor), op[0])


@gradient("LayerNormalization RMSNormalization", (0, 1, 2))
def layer_norm(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    axis, centre = op.attr("axis", -1), op.type == "LayerNormalization"
    axes = list(range(axis, 0 if axis < 0 else op.rank()))
    if i == 0:
        return _input_gradient(op, b, b.Mul(g, op[1]), axes, centre)
    if i == 1:
        g = b.Mul(g, b.cast(_normalized(op, b, axes, centre)[0], g))
    return b.unbroadcast(g, op[i], op.facts_of(op[0]).shape)


@gradient("InstanceNormalization", (0, 1, 2))
def instance_norm(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    axes = list(range(2, op.rank()))
    if i == 0:
        return _input_gradient(op, b, b.Mul(g, _per_channel(op, b, op[1])), axes, True)
    return _sum_per_channel(op, b, b.Mul(g, b.cast(_normalized(op, b, axes, True)[0], g)) if i == 1 else g)


@gradient("BatchNormalization", (0, 1, 2, 3, 4))
def batch_norm(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if op.attr("training_mode") or len(op.node.outputs) > 1:
        raise NoGradientError("it uses the batch's statistics; export the model in inference mode")
    gain, mean, variance = (b.cast(op[index], g) for index in (1, 3, 4))
    factor = b.Reciprocal(b.Sqrt(b.Add(variance, op.attr("epsilon", 1e-5))))
    if i == 0:
        return b.Mul(g, _per_channel(op, b, b.Mul(gain, factor)))
    if i in (2, 3):
        result = _sum_per_channel(op, b, g)
        return b.cast(result if i == 2 else b.Mul(result, b.Neg(b.Mul(gain, factor))), op[i])
    result = b.Mul(_sum_per_channel(op, b, b.Mul(g, b.Sub(op[0], _per_channel(op, b, mean)))), factor)
    return b.cast(result if i == 1 else b.Mul(result, b.Mul(b.Mul(gain, b.Mul(factor, factor)), -0.5)), op[i])


@lowering("GroupNormalization")
def group_norm(op: Op, b: GradientBuilder) -> list[Value]:
    groups = op.attr("num_groups")
    grouped = b.Reshape(op[0], [0, groups, -1])
    ones, zeros = (b.like(op[0], np.full(groups, fill)) for fill in (1, 0))
    if op.opset < 21:  # The scale and the bias were for each group.
        return [b.reshape_like(b.InstanceNormalization(grouped, op[1], op[2], epsilon=op.attr("epsilon")), op[0])]
    normal = b.reshape_like(b.InstanceNormalization(grouped, ones, zeros, epsilon=op.attr("epsilon")), op[0])
    return [b.Add(b.Mul(normal, _per_channel(op, b, op[1])), _per_channel(op, b, op[2]))]


@lowering("LpNormalization")
def unit_norm(op: Op, b: GradientBuilder) -> list[Value]:
    norm = b.op(f"ReduceL{op.attr('p', 2)}", op[0], [op.attr("axis", -1)])
    return [b.Div(op[0], b.Where(b.Equal(norm, 0), 1, norm))]


@lowering("LRN")
def local_response(op: Op, b: GradientBuilder) -> list[Value]:
    x, size = op[0], op.attr("size")
    rest = [1] * (op.rank() - 2)
    pads = [(size - 1) // 2, *[0] * len(rest), size // 2, *[0] * len(rest)]
    squares = b.Unsqueeze(b.Mul(x, x), [1])
    mean = b.Squeeze(b.AveragePool(squares, kernel_shape=[size, *rest], pads=pads, count_include_pad=1), [1])
    return [b.Div(x, b.Pow(b.Add(b.Mul(mean, op.attr("alpha", 1e-4)), op.attr("bias", 1.0)), op.attr("beta", 0.75)))]
