"""Gradients of arithmetic, and of the ops that choose between elements."""

from __future__ import annotations

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.registry import EVERY_INPUT, gradient
from tracefold.autodiff.singularities import is_never_zero
from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.shapes.facts import Op


def _unbroadcast(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    others = [value for value in op.inputs if value is not op[i]]
    if all(op.facts_of(value).shape == () for value in others):
        return g
    return b.unbroadcast(g, op[i], op.facts_of(op.out).shape)


@gradient(traits.PIECEWISE_CONSTANT)
def piecewise_constant(op: Op, b: GradientBuilder, g: Value, i: int) -> None:
    """Return no gradient, as the slope is zero almost everywhere. A parameter with no other way is reported."""


@gradient("Identity Cast CastLike")
def cast(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if op.facts_of(op[0]).dtype.is_integer():  # The gradient of quantized integers stays a float.
        return g
    return b.cast(g, op[0])


@gradient("Neg")
def negate(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Neg(g)


@gradient("Add Sub Sum Mean", EVERY_INPUT)
def add(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    g = _unbroadcast(op, b, g, i)
    if op.type == "Mean":
        return b.Div(g, len(op.inputs))
    if op.type == "Sub" and i == 1:
        return b.Neg(g)
    return g


@gradient("Mul", (0, 1))
def multiply(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    factor = op[1] if i == 0 else op[0]
    if b.may_be_infinite and factor not in b.varying and not is_never_zero(b.shapes, factor):
        # The factor may be a mask, and infinity times 0 is NaN.
        g = b.masked(g, b.Not(b.Equal(factor, 0)))
    return _unbroadcast(op, b, b.Mul(g, factor), i)


@gradient("Div", (0, 1))
def divide(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    g = b.Div(g, op[1])
    if i == 0:
        return _unbroadcast(op, b, g, i)
    return b.Neg(_unbroadcast(op, b, b.Mul(g, op.out), i))


@gradient("Mod", (0, 1))
def modulo(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if i == 1:  # The slope for the divisor is minus the whole quotient.
        g = b.Mul(g, b.Div(b.Sub(op.out, op[0]), op[1]))
    return _unbroadcast(op, b, g, i)


@gradient("Pow", (0, 1))
def power(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    base, exponent = op[0], b.cast(op[1], op[0])
    if i == 1:
        slope = b.Mul(op.out, b.Log(b.Where(b.Equal(base, 0), 1, base)))
    else:  # x ** 0 has the slope 0 at x = 0 too.
        slope = b.Mul(b.Pow(base, b.Where(b.Equal(exponent, 0), 1, b.Sub(exponent, 1))), exponent)
    return b.cast(_unbroadcast(op, b, b.Mul(g, slope), i), op[i])


@gradient("Min Max", EVERY_INPUT)
def extreme(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """Pass the gradient to the input that was chosen. Tied inputs share it."""
    is_extreme = [b.Equal(value, op.out) for value in op.inputs]
    ties = b.add_all([b.cast(mask, g) for mask in is_extreme])
    return _unbroadcast(op, b, b.masked(b.Div(g, ties), is_extreme[i]), i)


@gradient("Where", (1, 2))
def where(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if i == 1:
        return _unbroadcast(op, b, b.Where(op[0], g, 0), i)
    return _unbroadcast(op, b, b.Where(op[0], 0, g), i)


@gradient("Clip", (0, 1, 2))
def clip(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    x, y = op[0], op.out
    if i == 0:
        return b.masked(g, b.Equal(x, y))
    chosen = b.And(b.Not(b.Equal(x, y)), b.Equal(y, op[i]))
    if i == 1 and op.get(2) is not None:  # Where the bounds meet, the upper one gets the gradient.
        chosen = b.And(chosen, b.Less(op[1], op[2]))
    return _unbroadcast(op, b, b.masked(g, chosen), i)


@gradient("Dropout")
def dropout(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if not b.shapes.semantics.is_random(op.node):
        return g
    ratio = b.like(g, 0.5) if op.get(1) is None else b.cast(op[1], g)
    kept, training_mode = b.extra_output(op.node, 1), op[2]
    return b.Div(b.masked(g, kept), b.Sub(1, b.masked(ratio, training_mode)))
