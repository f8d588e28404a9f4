"""Gradients of the ops that pick elements or put them in place."""

from __future__ import annotations

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.errors import NoGradientError
from tracefold.autodiff.registry import gradient
from tracefold.ir.graph import Value
from tracefold.shapes import arguments
from tracefold.shapes.facts import Op, UnknownError
from tracefold.weights.datatypes import DataType

_SMALL_TABLE = 64  # Up to this many rows, a product with a one-hot matrix beats scattering.


@gradient("GatherND Compress")
def by_positions(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """Run the op on each element's position to see where it went. That serves any op that only copies."""
    flat = b.Reshape(op[0], [-1])
    inputs = list(op.node.inputs)
    inputs[0] = b.positions(op[0])
    if op.type == "Pad" and len(inputs) > 2:
        inputs[2] = None  # The fill value is a float, and only the constant mode reads it.
    taken = b.Reshape(b.again(op, *inputs), [-1])
    return b.reshape_like(b.scatter_add(flat, taken, b.Reshape(g, [-1]), 0), op[0])


@gradient("Gather")
def gather(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    axis, rank = op.axis(), op.rank()
    rows = op.shape()[0]
    if (axis, rank) == (0, 2) and isinstance(rows, int) and 0 < rows <= _SMALL_TABLE and not b.may_be_infinite:
        wanted = b.Mod(b.Cast(b.Reshape(op[1], [-1]), to=DataType.INT64.value), rows)
        one_hot = b.cast(b.Equal(np.arange(rows)[:, None], wanted), g)
        return b.MatMul(one_hot, b.Flatten(g, axis=-1))
    along_axis = [1] * rank
    along_axis[axis] = -1
    indices = b.Reshape(op[1], along_axis)
    shape = b.Concat(b.Shape(op[0], end=axis), b.size(indices, axis), b.Shape(op[0], start=axis + 1), axis=0)
    return b.scatter_add(op[0], b.Expand(indices, shape), b.Reshape(g, shape, allowzero=1), axis)


@gradient("GatherElements")
def gather_elements(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.scatter_add(op[0], op[1], g, op.attr("axis", 0))


@gradient("TopK")
def top_k(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.scatter_add(op[0], b.extra_output(op.node, 1), g, op.attr("axis", -1))


@gradient("ScatterND ScatterElements", (0, 2))
def scatter(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    reduction = op.attr("reduction", "none")
    if reduction not in ("none", "add"):
        raise NoGradientError(f"its reduction is {reduction!r}")
    if i == 2:  # the updates
        return b.op(op.type.replace("Scatter", "Gather"), g, op[1], axis=op.attr("axis"))
    if reduction == "add":
        return g
    return b.again(op, g, op[1], b.zeros(op[2]))  # What was overwritten gets none.


@gradient("Slice")
def slice_(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """Pad g with zeros for what was cut off. That works only for steps of 1."""
    try:
        cuts = arguments.cuts(op)
    except UnknownError:
        return by_positions(op, b, g, i)
    if any(cut.step != 1 for cut in cuts):
        return by_positions(op, b, g, i)
    axes, starts = [cut.axis for cut in cuts], b.Cast(op[1], to=DataType.INT64.value)
    sizes = b.Gather(b.Shape(op[0]), axes)
    missing = b.Sub(sizes, b.Gather(b.Shape(op.out), axes))
    starts = b.Add(starts, b.masked(sizes, b.Less(starts, 0)))  # Negative ones count from the end.
    before = b.Min(b.Max(starts, 0), missing)
    return b.Pad(g, b.Concat(before, b.Sub(missing, before), axis=0), None, axes)


@gradient("Pad", (0, 2))
def pad(op: Op, b: GradientBuilder, g: Value, i: int) -> Value | None:
    if op.attr("mode", "constant") != "constant":
        if i == 2:  # The other modes ignore the fill value.
            return None
        return by_positions(op, b, g, i)
    if i == 0:
        return b.Pad(g, b.Neg(op[1]), None, op.get(3))
    border = b.Greater(b.Pad(b.zeros(op[0]), op[1], b.like(g, 1), op.get(3)), 0)
    return b.reshape_like(b.ReduceSum(b.masked(g, border)), op[2])
