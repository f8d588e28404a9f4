"""Fills and broadcasts, which are cheaper as their scalars than as tensors."""

from __future__ import annotations

import numpy as np

from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.rules.layout_free import AT_ANY_SIZE
from tracefold.shapes import dims, families
from tracefold.shapes.facts import PLAIN, Op, UnknownError, known

_FILLS = ("ConstantOfShape", "Expand")


def _spread(b: Rewrite, value: Value) -> Op | None:
    """Return the fill or broadcast that gives a value, unless the `pool` policy is about to store it."""
    op = b.find(value, _FILLS)
    return None if op is None or (b.pool and op.node in b.derived) else op


def _seed(b: Rewrite, spread: Op) -> Value:
    return spread[0] if spread.type == "Expand" else b.const(known(b.fill(spread.out)))


def _seed_shape(spread: Op) -> dims.Shape:
    return spread.shape() if spread.type == "Expand" else ()


def _target(spread: Op) -> Value:
    return spread[spread.type == "Expand"]


def _may_tie_zeros(op: Op, b: Rewrite, value: Value) -> bool:
    """Which of 0 and -0 onnxruntime's Max and Min choose depends on whether an operand is a scalar."""
    if op.type not in ("Max", "Min") or op.dtype().is_integer():
        return False
    element = b.fill(value)
    return element is None or bool(element == 0)


@rule(families.BROADCASTING & AT_ANY_SIZE)
def fill_operand(op: Op, b: Rewrite) -> Result:
    """Add(x, fill) -> Add(x, scalar) and Add(x, Expand(y)) -> Add(x, y), if the result keeps its shape"""
    require(op.opset >= 8 or op.type not in ("Max", "Mean", "Min", "Sum"))
    for index, value in enumerate(op.inputs):
        spread = _spread(b, value)
        if spread is not None and not _may_tie_zeros(op, b, value):
            shapes = [_seed_shape(spread) if i == index else op.shape(i) for i in range(len(op.inputs))]
            if dims.broadcast_shapes(*shapes) == op.shape(op.out):
                return b.again(op, *op.inputs[:index], _seed(b, spread), *op.inputs[index + 1 :])
    raise UnknownError


@rule(AT_ANY_SIZE | {"Exp"})
def fill_arithmetic(op: Op, b: Rewrite) -> Result:
    """Mul(fill, constant) -> a fill of their product, and likewise for other exactly rounded ops"""
    varying = [value for value in op.inputs if op.constant_of(value) is None or op.shape(value) != ()]
    require(len(varying) == 1 and op.opset >= 9)
    spread = known(_spread(b, varying[0]))
    require(b.find(varying[0], _FILLS, reader=op) and b.fill(varying[0]) is not None and op.dtype(op.out) in PLAIN)
    require(not (op.type in ("Div", "Mod") and op.dtype().is_integer()))  # An empty fill never divides by zero.
    require(not _may_tie_zeros(op, b, varying[0]))
    require(op.type != "Exp" or b.fill(varying[0]) == 0)  # Exp(0) is exactly 1, however it is computed.
    seed = _seed(b, spread)
    return b.Expand(b.again(op, *(seed if value is varying[0] else value for value in op.inputs)), _target(spread))


@rule("Expand")
def expand_chain(op: Op, b: Rewrite) -> Result:
    """Expand(Expand(x)) or Expand(fill) -> Expand(x), if the second covers the first"""
    inner = known(_spread(b, op[0]))
    target = tuple(map(known, known(op.vector(1))))
    require(dims.broadcast_shapes(_seed_shape(inner), target) == op.shape(op.out))
    return b.Expand(_seed(b, inner), op[1])


@rule([*families.VIEWS, "Transpose", "Slice", "Tile"])
def reshaped_fill(op: Op, b: Rewrite) -> Result:
    """A static Reshape, Transpose, Slice or Tile of a fill -> a fill of that shape"""
    known(_spread(b, op[0]))
    b.source(op[0], _FILLS, reader=op)
    return b.Expand(b.const(known(b.fill(op[0]))), np.array(op.dims(op.out), np.int64))
