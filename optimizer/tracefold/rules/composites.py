"""Standard ops that exporters spell out in parts."""

from __future__ import annotations

import math

import numpy as np

from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.rules.patterns import both_orders, is_close, number_of, other, reader_of
from tracefold.shapes import arguments, dims
from tracefold.shapes.facts import Op, UnknownError, known
from tracefold.weights.datatypes import DataType

_MOST_FACTORS = 8


def _right_number(op: Op) -> float | None:
    """Return the divisor of a Div or the exponent of a Pow, if it is one constant number."""
    return number_of(op, op[1], op[0])


def _product(b: Rewrite, op: Op) -> tuple[float, list[Value]]:
    """Return the number and the other factors of a tree of Mul, Div by a number and small powers."""
    number = 1.0
    factors: list[Value] = []
    parts = [op]
    for part in parts:  # The list grows on the way.
        if part.type == "Pow":
            exponent = known(_right_number(part))
            require(exponent in (2, 3))
            factors += [part[0]] * int(exponent)
            continue
        operands = part.inputs
        if part.type == "Div":
            divisor = known(_right_number(part))
            require(divisor != 0)
            number /= divisor
            operands = [part[0]]
        for value in operands:
            inner = b.find(value, ("Mul", "Div", "Pow"), reader=part)
            scalar = None
            if part.type == "Mul":
                scalar = number_of(part, value, other(part, value))
            if scalar is not None:
                number *= scalar
            elif inner is not None and (inner.type == "Mul" or _right_number(inner)):
                parts.append(inner)
            else:
                factors.append(value)
        require(len(parts) <= _MOST_FACTORS)
    return number, factors


def _scaled(b: Rewrite, reader: Op, value: Value, expected: float) -> Value:
    """Return x from `expected` * x."""
    op = b.source(value, ("Mul", "Div"), reader)
    if op.type == "Div":
        require(is_close(op, _right_number(op), 1 / expected))
        return op[0]
    for x, constant in both_orders(op):
        if is_close(op, number_of(op, constant, x), expected):
            return x
    raise UnknownError("neither factor is the expected number")


def _tanh_argument(b: Rewrite, op: Op) -> Value:
    """Return x from sqrt(2 / pi) * (x + 0.044715 * x ** 3)."""
    total = b.source(_scaled(b, op, op[0], math.sqrt(2 / math.pi)), "Add")
    for x, term in both_orders(total):
        if cubic := b.find(term, "Mul", reader=total):
            number, factors = _product(b, cubic)
            if is_close(op, number, 0.044715) and factors == [x, x, x]:
                return x
    raise UnknownError("neither term is the cubic one")


@rule("Erf Tanh", exact=False, late=True)
def fuse_gelu(op: Op, b: Rewrite) -> Result:
    """0.5 * x * (1 + Erf(x / sqrt(2))), or its approximation with Tanh -> Gelu(x), from opset 20"""
    require(op.opset >= 20 and op.dtype() in (DataType.FLOAT, DataType.FLOAT16))
    if op.type == "Erf":
        x, approximate = _scaled(b, op, op[0], math.sqrt(0.5)), None
    else:
        x, approximate = _tanh_argument(b, op), "tanh"
    gate = known(reader_of(b, op, "Add"))
    require(number_of(gate, other(gate, op.out), x) == 1)
    last = gate
    for _ in range(2):  # The gate meets 0.5 and x in one product or in two.
        last = known(reader_of(b, last, "Mul", "Div"))
        number, factors = _product(b, last)
        if number == 0.5 and factors in ([x, gate.out], [gate.out, x]):
            return {last.out: b.Gelu(x, approximate=approximate)}
    raise UnknownError("the gate is not multiplied by 0.5 and x")


def _trailing_mean(b: Rewrite, value: Value) -> tuple[Op, int]:
    """Return a ReduceMean over the last axes, and the first of those."""
    mean = b.source(value, "ReduceMean")
    axes = sorted(arguments.reduced_axes(mean))
    require(mean.attr("keepdims", 1) and axes and axes == list(range(axes[0], mean.rank())))
    return mean, axes[0]


def _deviation(b: Rewrite, root: Op) -> tuple[Value, int, float]:
    """Return d, the first axis and epsilon from Sqrt(ReduceMean(d ** 2) + epsilon)."""
    total = b.source(root[0], "Add", reader=root)
    variance, offset = total[0], total[1]
    if total.constant_of(variance):
        variance, offset = offset, variance
    epsilon = known(number_of(total, offset, variance))
    mean, axis = _trailing_mean(b, variance)
    square = b.source(mean[0], ("Pow", "Mul"), reader=mean)
    if square.type == "Mul":
        require(square[0] is square[1])
    else:
        require(_right_number(square) == 2)
    require(variance.use_count == 1 and epsilon > 0 and math.isclose(np.float32(epsilon), epsilon, rel_tol=1e-12))
    return square[0], axis, epsilon


def _quotient(b: Rewrite, root: Op) -> tuple[Op, Value]:
    """Return the node that divides by a square root, and what it divides."""
    last = known(reader_of(b, root, "Div", "Reciprocal"))
    require(last.inputs[-1] is root.out)
    if last.type == "Div" and number_of(last, last[0], root.out) != 1:
        return last, last[0]
    product = known(reader_of(b, last, "Mul"))
    return product, other(product, last.out)


def _affine(b: Rewrite, last: Op, op_type: str, shape: dims.Shape) -> tuple[Op, Value | None]:
    """Return a following Mul or Add and its operand, if that has one value for each normalized element."""
    reader = reader_of(b, last, op_type)
    if reader is None:
        return last, None
    operand = other(reader, last.out)
    given = reader.facts_of(operand).shape
    if operand.producer is not None or given is None or len(given) > last.rank(last.out):
        return last, None
    if given == shape:
        return reader, operand
    weight = reader.constant_of(operand)
    if weight is not None and given == dims.padded(shape, len(given)):
        return reader, b.const(weight.reshaped(known(dims.static(shape))))
    return last, None


@rule("Sqrt", exact=False, late=True)
def fuse_layer_norm(op: Op, b: Rewrite) -> Result:
    """(x - mean) / Sqrt(variance + epsilon) * scale + bias -> LayerNormalization(x), from opset 17"""
    require(op.opset >= 17 and op.dtype() == DataType.FLOAT)  # The op computes in float32.
    centred, axis, epsilon = _deviation(b, op)
    last, numerator = _quotient(b, op)
    require(numerator is centred)
    difference = b.source(centred, "Sub")
    mean, mean_axis = _trailing_mean(b, difference[1])
    x = difference[0]
    require(mean[0] is x and mean_axis == axis)
    shape = op.shape(x)[axis:]
    require(min(map(dims.low, shape)) > 0)  # onnxruntime refuses to normalize over no elements.
    last, scale = _affine(b, last, "Mul", shape)
    last, bias = _affine(b, last, "Add", shape)
    if scale is None:
        require(math.prod(known(dims.static(shape))) <= 1 << 16)
        scale = b.const(np.ones(known(dims.static(shape)), np.float32))
    return {last.out: b.LayerNormalization(x, scale, bias, axis=axis - op.rank(x), epsilon=epsilon)}


@rule("Sqrt", exact=False, late=True)
def fuse_rms_norm(op: Op, b: Rewrite) -> Result:
    """x / Sqrt(ReduceMean(x ** 2) + epsilon) * scale -> RMSNormalization(x), with --opset 23"""
    require(op.opset >= 23 and op.dtype() == DataType.FLOAT)
    x, axis, epsilon = _deviation(b, op)
    last, numerator = _quotient(b, op)
    require(numerator is x and min(map(dims.low, op.shape(x)[axis:])) > 0)
    last, scale = _affine(b, last, "Mul", op.shape(x)[axis:])
    return {last.out: b.RMSNormalization(x, known(scale), axis=axis - op.rank(x), epsilon=epsilon)}
