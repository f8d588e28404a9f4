"""Gradients of arithmetic and of the unary maths ops."""

from __future__ import annotations

import math
from collections.abc import Callable

from tracefold.ir.graph import Value
from tracefold.shapes import families
from tracefold.shapes.facts import Op
from tracefold.training.autodiff.builder import EVERY_INPUT, GradientBuilder, gradient
from tracefold.training.autodiff.singular import is_never_zero

STAIRCASES = families.names("Ceil Floor Hardmax Round Sign")
# Op -> its slope, from its input x and its output y.
_SLOPES: dict[str, Callable[[GradientBuilder, Value, Value], Value]] = {
    "Abs": lambda b, x, y: b.Sign(x),
    "Acos": lambda b, x, y: b.Div(-1, b.Sqrt(b.Sub(1, b.Mul(x, x)))),
    "Acosh": lambda b, x, y: b.Reciprocal(b.Sqrt(b.Sub(b.Mul(x, x), 1))),
    "Asin": lambda b, x, y: b.Reciprocal(b.Sqrt(b.Sub(1, b.Mul(x, x)))),
    "Asinh": lambda b, x, y: b.Reciprocal(b.Sqrt(b.Add(b.Mul(x, x), 1))),
    "Atan": lambda b, x, y: b.Reciprocal(b.Add(b.Mul(x, x), 1)),
    "Atanh": lambda b, x, y: b.Reciprocal(b.Sub(1, b.Mul(x, x))),
    "Cos": lambda b, x, y: b.Neg(b.Sin(x)),
    "Cosh": lambda b, x, y: b.Sinh(x),
    "Erf": lambda b, x, y: b.Exp(b.Sub(math.log(2 / math.sqrt(math.pi)), b.Mul(x, x))),
    "Exp": lambda b, x, y: y,
    "Expm1": lambda b, x, y: b.Exp(x),
    "Log": lambda b, x, y: b.Reciprocal(x),
    "Log1p": lambda b, x, y: b.Reciprocal(b.Add(x, 1)),
    "Reciprocal": lambda b, x, y: b.Neg(b.Mul(y, y)),
    "Sin": lambda b, x, y: b.Cos(x),
    "Sinh": lambda b, x, y: b.Cosh(x),
    "Sqrt": lambda b, x, y: b.Div(0.5, y),
    "Tan": lambda b, x, y: b.Add(b.Mul(y, y), 1),
}


def _unbroadcast(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    others = [value for value in op.inputs if value is not op[i]]
    if all(op.facts_of(value).shape == () for value in others):
        return g
    return b.unbroadcast(g, op[i], op.facts_of(op.out).shape)


@gradient(_SLOPES)
def unary(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, _SLOPES[op.type](b, op[0], op.out))


@gradient(STAIRCASES)
def staircase(op: Op, b: GradientBuilder, g: Value, i: int) -> None:
    """Zero almost everywhere. A parameter that has no other way to the loss is reported."""


@gradient("Identity Cast CastLike")
def cast(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.cast(g, op[0])


@gradient("Neg")
def negate(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Neg(g)


@gradient("Add Sub Sum Mean", EVERY_INPUT)
def add(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    g = _unbroadcast(op, b, g, i)
    if op.type == "Mean":
        return b.Div(g, len(op.inputs))
    return b.Neg(g) if op.type == "Sub" and i else g


@gradient("Mul", (0, 1))
def multiply(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    factor = op[1 - i]
    if b.unbounded and factor not in b.varying and not is_never_zero(b.shapes, factor):  # It may be a mask.
        g = b.gate(g, b.Not(b.Equal(factor, 0)))
    return _unbroadcast(op, b, b.Mul(g, factor), i)


@gradient("Div", (0, 1))
def divide(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    g = b.Div(g, op[1])
    return b.Neg(_unbroadcast(op, b, b.Mul(g, op.out), 1)) if i else _unbroadcast(op, b, g, 0)


@gradient("Mod", (0, 1))
def modulo(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return _unbroadcast(op, b, b.Mul(g, b.Div(b.Sub(op.out, op[0]), op[1])) if i else g, i)


@gradient("Pow", (0, 1))
def power(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    base, exponent = op[0], b.cast(op[1], op[0])
    if i:
        slope = b.Mul(op.out, b.Log(b.Where(b.Equal(base, 0), 1, base)))
    else:  # x ** 0 has the slope 0 at x = 0 too.
        slope = b.Mul(b.Pow(base, b.Where(b.Equal(exponent, 0), 1, b.Sub(exponent, 1))), exponent)
    return b.cast(_unbroadcast(op, b, b.Mul(g, slope), i), op[i])


@gradient("Min Max", EVERY_INPUT)
def extreme(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """Equal winners share the gradient."""
    won = [b.Equal(value, op.out) for value in op.inputs]
    winners = b.total([b.cast(mask, g) for mask in won])
    return _unbroadcast(op, b, b.gate(b.Div(g, winners), won[i]), i)


@gradient("Where", (1, 2))
def where(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return _unbroadcast(op, b, b.Where(op[0], g, 0) if i == 1 else b.Where(op[0], 0, g), i)


@gradient("Clip", (0, 1, 2))
def clip(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    x, y = op[0], op.out
    if i == 0:
        return b.gate(g, b.Equal(x, y))
    chosen = b.And(b.Not(b.Equal(x, y)), b.Equal(y, op[i]))
    if i == 1 and op.get(2) is not None:
        chosen = b.And(chosen, b.Less(op[1], op[2]))
    return _unbroadcast(op, b, b.gate(g, chosen), i)


@gradient("Dropout")
def dropout(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if not b.shapes.semantics.is_random(op.node):
        return g
    ratio = b.like(g, 0.5) if op.get(1) is None else b.cast(op[1], g)
    return b.Div(b.gate(g, b.extra_output(op.node, 1)), b.Sub(1, b.gate(ratio, op[2])))
