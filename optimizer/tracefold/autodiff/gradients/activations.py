"""Gradients of activations. At a kink they use the same slope as PyTorch."""

from __future__ import annotations

import math

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.registry import gradient
from tracefold.ir.graph import Value
from tracefold.shapes.facts import Op

_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875


@gradient("Relu")
def relu(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if (g, op.out) in b.masked_by_relu:
        return g
    return b.masked(g, b.Greater(op.out, 0))


@gradient("LeakyRelu")
def leaky_relu(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    alpha = op.attr("alpha", 0.01)
    positive = b.Greater(op[0], 0)
    if alpha == 0:
        return b.masked(g, positive)
    return b.Mul(g, b.Add(b.masked(b.like(g, 1 - alpha), positive), alpha))


@gradient("PRelu", (0, 1))
def parametric_relu(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    x, slope, shape = op[0], op[1], op.facts_of(op.out).shape
    if i == 0:  # onnxruntime also broadcasts x against the slope.
        return b.unbroadcast(b.Where(b.Greater(x, 0), g, b.Mul(g, slope)), x, shape)
    return b.unbroadcast(b.Mul(g, b.Min(x, 0)), slope, shape)


@gradient("ThresholdedRelu")
def thresholded_relu(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.masked(g, b.Greater(op[0], op.attr("alpha", 1.0)))


@gradient("Shrink")
def shrink(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.masked(g, b.Greater(b.Abs(op[0]), op.attr("lambd", 0.5)))


@gradient("Elu")
def elu(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    negative_slope = b.Add(op.out, op.attr("alpha", 1.0))
    return b.Mul(g, b.Where(b.Greater(op[0], 0), 1.0, negative_slope))


@gradient("Selu")
def selu(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    alpha, gamma = op.attr("alpha", _SELU_ALPHA), op.attr("gamma", _SELU_GAMMA)
    negative_slope = b.Add(op.out, alpha * gamma)
    return b.Mul(g, b.Where(b.Greater(op[0], 0), gamma, negative_slope))


@gradient("Celu")
def celu(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    negative_slope = b.Add(b.Div(op.out, op.attr("alpha", 1.0)), 1)
    return b.Mul(g, b.Where(b.Greater(op[0], 0), 1.0, negative_slope))


@gradient("Sigmoid")
def sigmoid(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, b.Mul(op.out, b.Sub(1, op.out)))


@gradient("Tanh")
def tanh(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, b.Sub(1, b.Mul(op.out, op.out)))


@gradient("HardSigmoid")
def hard_sigmoid(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.masked(b.Mul(g, op.attr("alpha", 0.2)), b.And(b.Greater(op.out, 0), b.Less(op.out, 1)))


@gradient("HardSwish")
def hard_swish(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    x = op[0]
    return b.masked(b.Mul(g, b.Where(b.Less(x, 3), b.Add(b.Div(x, 3), 0.5), 1)), b.Greater(x, -3))


@gradient("Softplus")
def softplus(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, b.Sigmoid(op[0]))


@gradient("Softsign")
def softsign(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    denominator = b.Add(b.Abs(op[0]), 1)
    return b.Div(g, b.Mul(denominator, denominator))


@gradient("Gelu")
def gelu(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """Differentiate x times the normal distribution function, (erf + 1) / 2. A Tanh may approximate the erf."""
    x = b.widened(op[0])
    square = b.Mul(x, x)
    if op.attr("approximate") == "tanh":
        scale, cubic = math.sqrt(2 / math.pi), 0.044715
        erf = b.Tanh(b.Mul(x, b.Add(b.Mul(square, scale * cubic), scale)))
        density = b.Mul(b.Sub(1, b.Mul(erf, erf)), b.Add(b.Mul(square, 1.5 * scale * cubic), scale / 2))
    else:
        erf = b.Erf(b.Mul(x, math.sqrt(0.5)))
        density = b.Exp(b.Sub(-math.log(2 * math.pi) / 2, b.Mul(square, 0.5)))
    distribution = b.Add(b.Mul(erf, 0.5), 0.5)
    return b.Mul(g, b.cast(b.Add(distribution, b.Mul(x, density)), g))


def _may_be_replaced(value: Value) -> bool:
    """Return whether a Where picks between a value and another, perhaps after a Cast."""
    for node, index in value.uses():
        if node.op_type == "Where" and index > 0:
            return True
        if node.op_type == "Cast" and _may_be_replaced(node.outputs[0]):
            return True
    return False


@gradient("Softmax")
def softmax(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    y = op.out
    if _may_be_replaced(y):  # A row that is wholly masked is NaN. Attention puts zeros there, and it gets no gradient.
        y = b.Where(b.IsNaN(y), 0, y)
    return b.Mul(y, b.Sub(g, b.sum(b.Mul(g, y), [op.attr("axis", -1)])))


@gradient("LogSoftmax")
def log_softmax(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Sub(g, b.Mul(b.Exp(op.out), b.sum(g, [op.attr("axis", -1)])))
