"""Finds the nodes whose slope can be infinite, such as a root at 0.

A gradient that has passed such a node has to be masked with Where, as infinity times 0 is NaN. Any other is masked
with Mul, which is faster.
"""

from __future__ import annotations

from enum import IntEnum

from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import all_nodes
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import Op

_ALWAYS_SINGULAR = traits.names("Acos Acosh Asin Atanh Cosh Exp Expm1 Log1p Mod ReduceLogSum ReduceLogSumExp Sinh")
_SINGULAR_AT_ZERO = {"Sqrt": 0, "Log": 0, "Reciprocal": 0, "Pow": 0, "Div": 1}  # op -> the input that must not be 0
_NEVER_NEGATIVE = traits.names("Abs Exp ReduceL1 ReduceL2 ReduceSumSquare Relu Sigmoid Softmax Softplus")
_KEEPS_SIGN = traits.KEEPS_ELEMENTS | {"Expand", "ReduceMean", "Sqrt"}
_SUMS = traits.names("AveragePool ReduceSum")  # They may add up nothing but padding.
_MOST_DEPTH = 8  # nodes to look back through for a sign
_MOST_READ = 4096  # elements of a constant


class _Sign(IntEnum):
    """What is known of all elements of a value, from the weakest claim to the strongest."""

    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


def is_singular(shapes: ShapeAnalysis, node: Node) -> bool:
    """Return whether a node, or one in its subgraphs, may turn a finite gradient into one that is not."""
    ops = (shapes.op(inner) for inner in all_nodes([node]))
    return any(_has_pole(shapes, op) for op in ops if op is not None)


def _has_pole(shapes: ShapeAnalysis, op: Op) -> bool:
    if op.type == "Pow" and _is_whole_power(op):
        return False
    if op.type in _SINGULAR_AT_ZERO:
        return not is_never_zero(shapes, op[_SINGULAR_AT_ZERO[op.type]])
    return op.type in _ALWAYS_SINGULAR


def _is_whole_power(op: Op, multiple_of: int = 1) -> bool:
    exponent = op.constant_of(op[1])
    if exponent is None or exponent.size != 1:
        return False
    power = float(op.scalar(1))
    return power >= 0 and power % multiple_of == 0


def is_never_zero(shapes: ShapeAnalysis, value: Value) -> bool:
    """Return whether a value is plainly nonzero, as a variance plus an epsilon is."""
    weight = shapes.constant(value)
    if weight is not None and weight.size <= _MOST_READ:
        return bool(weight.numpy().all())
    op = shapes.op(value.producer)
    if op is not None and op.type == "Neg":
        value = op[0]
    return _sign(shapes, value, _MOST_DEPTH) == _Sign.POSITIVE


def _sign(shapes: ShapeAnalysis, value: Value, depth: int) -> _Sign:
    weight = shapes.constant(value)
    if weight is not None and 0 < weight.size <= _MOST_READ:
        least = weight.numpy().min()
        if least > 0:
            return _Sign.POSITIVE
        if least == 0:
            return _Sign.NOT_NEGATIVE
        return _Sign.ANY
    op = shapes.op(value.producer)
    if op is None or depth == 0:
        return _Sign.ANY
    return _output_sign(shapes, op, depth - 1)


def _output_sign(shapes: ShapeAnalysis, op: Op, depth: int) -> _Sign:
    if op.type in _NEVER_NEGATIVE or _is_square(op):
        return _Sign.NOT_NEGATIVE
    if op.type in _KEEPS_SIGN:
        return _sign(shapes, op[0], depth)
    if op.type in _SUMS:
        return min(_sign(shapes, op[0], depth), _Sign.NOT_NEGATIVE)
    if op.type == "Clip" and op.get(1) is not None:
        return min(_sign(shapes, bound, depth) for bound in op.inputs[1:])
    if op.type == "Pow" and _sign(shapes, op[0], depth) == _Sign.POSITIVE:
        return _Sign.POSITIVE
    if op.type not in ("Add", "Max", "Mul"):
        return _Sign.ANY
    signs = [_sign(shapes, operand, depth) for operand in op.inputs]
    if op.type == "Max" or (op.type == "Add" and _Sign.ANY not in signs):
        return max(signs)
    return min(signs)


def _is_square(op: Op) -> bool:
    if op.type == "Pow":
        return _is_whole_power(op, multiple_of=2)
    return op.type == "Mul" and op[0] is op[1]
