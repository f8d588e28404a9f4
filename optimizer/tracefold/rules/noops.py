"""Nodes that provably give their input back."""

from __future__ import annotations

import numpy as np

from tracefold.ir import traits
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.shapes import arguments
from tracefold.shapes.facts import Op, UnknownError, known
from tracefold.shapes.rules.slices import bound

# Op -> the second operand with which it gives the first one back.
_NEUTRAL = {
    **dict.fromkeys(["Add", "Sub", "Or", "Xor", "BitwiseOr", "BitwiseXor", "BitShift"], 0),
    **dict.fromkeys(["Mul", "Div", "Pow", "And"], 1),
}


def keeps_shape(op: Op, index: int) -> bool:
    """Return whether broadcasting against the other inputs leaves one input's shape as it is."""
    others = (value for position, value in enumerate(op.inputs) if position != index)
    return all(op.facts_of(value).shape == () for value in others) or op.shape(index) == op.shape(op.out)


@rule("Identity", early=True, any_opset=True)
def identity(op: Op, b: Rewrite) -> Result:
    """Identity(x) -> x"""
    return op[0]


@rule("Dropout")
def inference_dropout(op: Op, b: Rewrite) -> Result:
    """Dropout(x) -> x, outside training mode and if nothing reads the mask"""
    require(not b.shapes.semantics.is_random(op.node) and not any(value.use_count for value in op.node.outputs[1:]))
    return op[0]


@rule("Concat Sum Mean Min Max")
def single_input(op: Op, b: Rewrite) -> Result:
    """Concat(x) -> x, and likewise Sum, Mean, Min and Max"""
    require(len(op.node.inputs) == 1)
    return op[0]


@rule([*traits.VIEWS, "Expand", "Tile", "Split"])
def same_shape(op: Op, b: Rewrite) -> Result:
    """Reshape, Flatten, Squeeze, Expand, Tile or Split of x to the shape that it has -> x"""
    require(len(op.node.outputs) == 1)
    if op.type == "Tile":
        require(set(known(op.ints(1))) <= {1})
        return op[0]
    if op.type in ("Reshape", "Expand"):
        target = b.find(op[1], "Shape")
        if target is not None and target[0] is op[0] and not target.node.attributes:
            return op[0]
    require(op.shape() == op.shape(op.out))
    return op[0]


@rule("Pad")
def zero_padding(op: Op, b: Rewrite) -> Result:
    """Pad(x, zeros) -> x"""
    require(not any(known(op.ints(1, "pads"))))
    return op[0]


@rule("Slice")
def whole_slice(op: Op, b: Rewrite) -> Result:
    """Slice(x) over all of each axis -> x"""
    shape = op.shape()
    for axis, start, end, step in arguments.cuts(op):
        size = shape[axis]
        if size == 1 and op.shape(op.out)[axis] == 1:
            continue
        require(step == 1 and bound(start, size) == 0 and bound(end, size) == size)
    return op[0]


@rule("Gather")
def whole_gather(op: Op, b: Rewrite) -> Result:
    """Gather(x, [0, 1, ..., n - 1]) over an axis of size n -> x"""
    size = op.shape()[op.axis()]
    require(op.shape(1) == (size,))
    if counted := b.find(op[1], "Range"):
        require(counted.ints(0) == (0,) and counted.ints(2) == (1,))
        return op[0]
    indices = known(op.ints(1))
    require(indices == tuple(range(len(indices))))
    return op[0]


@rule("ScatterND")
def whole_scatter(op: Op, b: Rewrite) -> Result:
    """ScatterND(x, every index in order, updates) -> updates"""
    require(op.attr("reduction", "none") == "none" and op.shape(2) == op.shape())
    view = b.find(op[1], traits.VIEWS)
    if view is not None and (counted := b.find(view[0], "Range")):
        require(op.shape(1) == (op.shape()[0], 1) and counted.ints(0) == (0,) and counted.ints(2) == (1,))
        return op[2]
    indices = op.weight(1).numpy()
    require(indices.ndim > 1 and indices.shape[:-1] == op.shape()[: indices.shape[-1]])
    require(np.array_equal(indices, np.moveaxis(np.indices(indices.shape[:-1]), 0, -1)))
    return op[2]


@rule(_NEUTRAL)
def neutral_operand(op: Op, b: Rewrite) -> Result:
    """x + 0, x - 0, x * 1, x / 1, x ** 1, x and true, x or false -> x, if x has the result's shape"""
    if op.type == "Pow":
        require(op.dtype().is_floating_point())  # Integer powers pass through a double.
    orders = [(0, 1)]
    if op.type in traits.COMMUTATIVE:
        orders += [(1, 0)]
    for kept, other in orders:
        element = b.fill(op[other])
        if element is not None and element == _NEUTRAL[op.type] and keeps_shape(op, kept):
            return op[kept]
    raise UnknownError("neither operand is neutral")


@rule("Where")
def decided_where(op: Op, b: Rewrite) -> Result:
    """Where(true, x, y) -> x, Where(false, x, y) -> y and Where(c, x, x) -> x, if that has the result's shape"""
    if op[1] is op[2] or known(b.fill(op[0])):
        require(keeps_shape(op, 1))
        return op[1]
    require(keeps_shape(op, 2))
    return op[2]


@rule("Clip")
def unbounded_clip(op: Op, b: Rewrite) -> Result:
    """Clip(x, -inf, inf) -> x"""
    require(op.scalar(1) == -float("inf") and op.scalar(2) == float("inf"))
    return op[0]


@rule("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd")
def empty_reduction(op: Op, b: Rewrite) -> Result:
    """A sum, mean, product or extreme over no axes -> x"""
    require(op.attr("noop_with_empty_axes") and not op.ints(1, "axes"))
    return op[0]
