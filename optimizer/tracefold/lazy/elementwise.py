"""numpy's ufuncs and their kin, as ONNX ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracefold.lazy.dtypes import BOOL, Operand, as_float, as_value, cast, in_common_type, widened
from tracefold.lazy.graph import LazyValue, apply, constant
from tracefold.lazy.running import array_of

Unary = Callable[[Operand], LazyValue]
Binary = Callable[[Operand, Operand], LazyValue]


def _arithmetic(op_type: str, on_booleans: str = "") -> Binary:
    def function(left: Operand, right: Operand) -> LazyValue:
        a, b = in_common_type(left, right)
        if a.dtype.kind == "f":
            return apply(op_type, a, b)
        if on_booleans and a.dtype == BOOL:
            return apply(on_booleans, a, b)
        return cast(apply(op_type, widened(a), widened(b)), a.dtype)

    return function


def _comparison(op_type: str) -> Binary:
    return lambda left, right: apply(op_type, *map(widened, in_common_type(left, right)))


def _logical(op_type: str) -> Binary:
    return lambda left, right: apply(op_type, cast(as_value(left), BOOL), cast(as_value(right), BOOL))


def _bitwise(op_type: str) -> Binary:
    def function(left: Operand, right: Operand) -> LazyValue:
        a, b = in_common_type(left, right)
        return apply(op_type if a.dtype == BOOL else f"Bitwise{op_type}", a, b)

    return function


add, multiply, subtract = _arithmetic("Add", "Or"), _arithmetic("Mul", "And"), _arithmetic("Sub")
maximum, minimum, matmul = _arithmetic("Max"), _arithmetic("Min"), _arithmetic("MatMul")
power, equal, less = _arithmetic("Pow"), _comparison("Equal"), _comparison("Less")


def divide(left: Operand, right: Operand) -> LazyValue:
    return apply("Div", *in_common_type(left, right, needs_float=True))


def not_equal(left: Operand, right: Operand) -> LazyValue:
    return apply("Not", equal(left, right))


def where(condition: Operand, x: Operand, y: Operand, /) -> LazyValue:
    a, b = in_common_type(x, y)
    return cast(apply("Where", cast(as_value(condition), BOOL), widened(a), widened(b)), a.dtype)


def remainder(left: Operand, right: Operand) -> LazyValue:
    a, b = in_common_type(left, right)
    if a.dtype.kind != "f":
        return cast(apply("Mod", widened(a), _nonzero(widened(b))), a.dtype)
    rest = apply("Mod", a, b, fmod=1)  # It has the sign of the dividend, and numpy's has that of the divisor.
    return where(less(multiply(rest, apply("Sign", b)), 0), add(rest, b), rest)


def floor_divide(left: Operand, right: Operand) -> LazyValue:
    a, b = in_common_type(left, right)
    if a.dtype.kind == "f":
        quotient = apply("Round", divide(subtract(a, remainder(a, b)), b))
        return where(equal(b, 0), divide(a, b), quotient)
    dividend, divisor = widened(a), widened(b)
    quotient = apply("Div", subtract(dividend, remainder(dividend, divisor)), _nonzero(divisor))
    return cast(where(equal(divisor, 0), 0, quotient), a.dtype)


def _nonzero(divisor: LazyValue) -> LazyValue:
    """Return a divisor with 1 for each 0. An integer divided by zero is 0 in numpy, and an error in onnxruntime."""
    return where(equal(divisor, 0), 1, divisor)


def clip(a: Operand, a_min: Operand = None, a_max: Operand = None, *, min: Operand = None, max: Operand = None) -> Any:
    result = as_value(a)
    for bound, limit in ((a_min, maximum), (min, maximum), (a_max, minimum), (max, minimum)):
        if bound is not None:
            result = limit(result, bound)
    return result


def _of_floats(op_type: str) -> Unary:
    return lambda operand: apply(op_type, as_float(operand))


def _of_narrow_floats(op_type: str, ufunc: np.ufunc) -> Unary:
    """Return the recorder of an op that has no float64 kernel in onnxruntime. numpy computes that type at once."""

    def function(operand: Operand) -> LazyValue:
        value = as_float(operand)
        if value.dtype == np.float64:
            return constant(ufunc(array_of(value)))
        return apply(op_type, value)

    return function


def _of_numbers(op_type: str) -> Unary:
    return lambda operand: cast(apply(op_type, widened(operand)), operand.dtype)


def _rounding(op_type: str) -> Unary:
    return lambda operand: apply(op_type, operand) if operand.dtype.kind == "f" else operand


def invert(value: LazyValue) -> LazyValue:
    return apply("Not" if value.dtype == BOOL else "BitwiseNot", value)


def isnan(value: LazyValue) -> LazyValue:
    return apply("IsNaN", as_float(value))


def isinf(value: LazyValue) -> LazyValue:
    return apply("IsInf", as_float(value))


UFUNCS: dict[np.ufunc, Callable[..., LazyValue]] = {
    np.add: add,
    np.subtract: subtract,
    np.multiply: multiply,
    np.divide: divide,
    np.floor_divide: floor_divide,
    np.remainder: remainder,
    np.power: power,
    np.matmul: matmul,
    np.maximum: maximum,
    np.minimum: minimum,
    np.equal: equal,
    np.not_equal: not_equal,
    np.less: less,
    np.less_equal: _comparison("LessOrEqual"),
    np.greater: _comparison("Greater"),
    np.greater_equal: _comparison("GreaterOrEqual"),
    np.logical_and: _logical("And"),
    np.logical_or: _logical("Or"),
    np.logical_xor: _logical("Xor"),
    np.logical_not: lambda value: invert(cast(value, BOOL)),
    np.bitwise_and: _bitwise("And"),
    np.bitwise_or: _bitwise("Or"),
    np.bitwise_xor: _bitwise("Xor"),
    np.invert: invert,
    np.positive: as_value,
    np.negative: _of_numbers("Neg"),
    np.absolute: _of_numbers("Abs"),
    np.sign: _of_numbers("Sign"),
    np.square: lambda value: multiply(value, value),
    np.floor: _rounding("Floor"),
    np.ceil: _rounding("Ceil"),
    np.rint: _of_floats("Round"),
    np.exp: _of_floats("Exp"),
    np.log: _of_floats("Log"),
    np.sqrt: _of_floats("Sqrt"),
    np.sin: _of_floats("Sin"),
    np.cos: _of_floats("Cos"),
    np.tanh: _of_floats("Tanh"),
    np.tan: _of_narrow_floats("Tan", np.tan),
    np.sinh: _of_narrow_floats("Sinh", np.sinh),
    np.cosh: _of_narrow_floats("Cosh", np.cosh),
    np.arcsin: _of_narrow_floats("Asin", np.arcsin),
    np.arccos: _of_narrow_floats("Acos", np.arccos),
    np.arctan: _of_narrow_floats("Atan", np.arctan),
    np.isnan: isnan,
    np.isinf: isinf,
    np.isfinite: lambda value: invert(add(isnan(value), isinf(value))),
}
