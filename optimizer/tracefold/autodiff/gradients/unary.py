"""Gradients of the unary maths ops. Each is g times the derivative."""

from __future__ import annotations

import math

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.registry import gradient
from tracefold.ir.graph import Value
from tracefold.shapes.facts import Op


@gradient("Abs")
def absolute(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, b.Sign(op[0]))


@gradient("Acos")
def acos(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    x = op[0]
    return b.Mul(g, b.Div(-1, b.Sqrt(b.Sub(1, b.Mul(x, x)))))


@gradient("Acosh")
def acosh(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    x = op[0]
    return b.Mul(g, b.Reciprocal(b.Sqrt(b.Sub(b.Mul(x, x), 1))))


@gradient("Asin")
def asin(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    x = op[0]
    return b.Mul(g, b.Reciprocal(b.Sqrt(b.Sub(1, b.Mul(x, x)))))


@gradient("Asinh")
def asinh(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    x = op[0]
    return b.Mul(g, b.Reciprocal(b.Sqrt(b.Add(b.Mul(x, x), 1))))


@gradient("Atan")
def atan(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    x = op[0]
    return b.Mul(g, b.Reciprocal(b.Add(b.Mul(x, x), 1)))


@gradient("Atanh")
def atanh(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    x = op[0]
    return b.Mul(g, b.Reciprocal(b.Sub(1, b.Mul(x, x))))


@gradient("Cos")
def cos(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, b.Neg(b.Sin(op[0])))


@gradient("Cosh")
def cosh(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, b.Sinh(op[0]))


@gradient("Erf")
def erf(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    x = op[0]
    return b.Mul(g, b.Exp(b.Sub(math.log(2 / math.sqrt(math.pi)), b.Mul(x, x))))


@gradient("Exp")
def exp(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, op.out)


@gradient("Expm1")
def expm1(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, b.Exp(op[0]))


@gradient("Log")
def log(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, b.Reciprocal(op[0]))


@gradient("Log1p")
def log1p(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, b.Reciprocal(b.Add(op[0], 1)))


@gradient("Reciprocal")
def reciprocal(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    y = op.out
    return b.Mul(g, b.Neg(b.Mul(y, y)))


@gradient("Sin")
def sin(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, b.Cos(op[0]))


@gradient("Sinh")
def sinh(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, b.Cosh(op[0]))


@gradient("Sqrt")
def sqrt(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.Mul(g, b.Div(0.5, op.out))


@gradient("Tan")
def tan(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    y = op.out
    return b.Mul(g, b.Add(b.Mul(y, y), 1))
