"""Fills and broadcasts, which are cheaper as their scalars than as tensors."""

from __future__ import annotations

import numpy as np

from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, only, require, rule
from tracefold.rules.layout_free import AT_ANY_SIZE
from tracefold.shapes import dims
from tracefold.shapes.facts import PLAIN, Op, UnknownError, known


def _find_broadcast(b: Rewrite, value: Value) -> Op | None:
    """Return the ConstantOfShape or Expand that gives a value, unless the `pool` policy is about to store it."""
    op = b.find(value, ("ConstantOfShape", "Expand"))
    if op is not None and b.pool and op.node in b.derived:
        return None
    return op


def _operand(b: Rewrite, broadcast: Op) -> Value:
    """Return what is broadcast."""
    if broadcast.type == "Expand":
        return broadcast[0]
    return b.const(known(b.fill(broadcast.out)))


def _operand_shape(broadcast: Op) -> dims.Shape:
    if broadcast.type == "Expand":
        return broadcast.shape()
    return ()


def _target(broadcast: Op) -> Value:
    """Return the input that holds the shape to broadcast to."""
    if broadcast.type == "Expand":
        return broadcast[1]
    return broadcast[0]


def _may_tie_zeros(op: Op, b: Rewrite, value: Value) -> bool:
    """Return whether a Max or Min may meet 0 and -0. onnxruntime's choice depends on whether an operand is a scalar."""
    if op.type not in ("Max", "Min") or op.dtype().is_integer():
        return False
    element = b.fill(value)
    return element is None or bool(element == 0)


@rule(traits.BROADCASTING & AT_ANY_SIZE)
def fill_operand(op: Op, b: Rewrite) -> Result:
    """Add(x, fill) -> Add(x, scalar) and Add(x, Expand(y)) -> Add(x, y), if the result keeps its shape"""
    if op.type in ("Max", "Mean", "Min", "Sum"):
        require(op.opset >= 8)  # They did not broadcast before.
    inputs = op.inputs
    for index, value in enumerate(inputs):
        broadcast = _find_broadcast(b, value)
        if broadcast is None or _may_tie_zeros(op, b, value):
            continue
        before, after = inputs[:index], inputs[index + 1 :]
        shapes = [*map(op.shape, before), _operand_shape(broadcast), *map(op.shape, after)]
        if dims.broadcast_shapes(*shapes) == op.shape(op.out):
            return b.again(op, *before, _operand(b, broadcast), *after)
    raise UnknownError("no operand is broadcast needlessly")


@rule(AT_ANY_SIZE | {"Exp"})
def fill_arithmetic(op: Op, b: Rewrite) -> Result:
    """Mul(fill, constant) -> a fill of their product, and likewise for other exactly rounded ops"""
    inputs = op.inputs
    filled = only([value for value in inputs if op.constant_of(value) is None or op.shape(value) != ()])
    broadcast = known(_find_broadcast(b, filled))
    require(op.opset >= 9 and b.is_only_reader(op, filled) and op.dtype(op.out) in PLAIN)
    element = known(b.fill(filled))
    if op.type in ("Div", "Mod"):
        require(not op.dtype().is_integer())  # An empty fill never divides by zero, and its scalar might.
    if op.type == "Exp":
        require(element == 0)  # Exp(0) is exactly 1, however it is computed.
    require(not _may_tie_zeros(op, b, filled))
    inputs[inputs.index(filled)] = _operand(b, broadcast)
    return b.Expand(b.again(op, *inputs), _target(broadcast))


@rule("Expand")
def expand_chain(op: Op, b: Rewrite) -> Result:
    """Expand(Expand(x)) or Expand(fill) -> Expand(x), if the second covers the first"""
    inner = known(_find_broadcast(b, op[0]))
    target = tuple(map(known, known(op.vector(1))))
    require(dims.broadcast_shapes(_operand_shape(inner), target) == op.shape(op.out))
    return b.Expand(_operand(b, inner), op[1])


@rule([*traits.VIEWS, "Transpose", "Slice", "Tile"])
def reshaped_fill(op: Op, b: Rewrite) -> Result:
    """A static Reshape, Transpose, Slice or Tile of a fill -> a fill of that shape"""
    require(_find_broadcast(b, op[0]) and b.is_only_reader(op, op[0]))
    return b.Expand(b.const(known(b.fill(op[0]))), np.array(op.dims(op.out), np.int64))
