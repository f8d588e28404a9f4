"""The node builder that gradient rules work with."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import reduce

import numpy as np

from tracefold.ir.graph import Node, Value
from tracefold.shapes import dims
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.editor import Editor
from tracefold.weights.datatypes import DataType


class GradientBuilder(Editor):
    """Builds the nodes of a training step, whose opset is at least 18.

    Rules may compute every size at run time. The step is folded afterwards, which makes the static ones constants.
    """

    def __init__(self, shapes: ShapeAnalysis) -> None:
        super().__init__(shapes)
        # Pairs of a gradient and a Relu's output, where the gradient is already zero wherever that output is.
        self.masked_by_relu: set[tuple[Value, Value]] = set()
        self.passes_quantizers = False  # whether gradients go through quantized layers as if nothing were rounded
        # What `backpropagate` knows when it calls a rule:
        self.varying: Collection[Value] = ()  # the values that depend on a parameter
        self.may_be_infinite = False  # whether the gradient that the rule is given may be infinite or NaN

    def widened(self, value: Value) -> Value:
        """Return a value in at least 32 bits. 16-bit floats are too coarse for losses, sums of squares and epsilon."""
        if self.dtype(value).bitwidth < 32:
            return self.Cast(value, to=DataType.FLOAT.value)
        return value

    def masked(self, g: Value, mask: Value) -> Value:
        """Return g where a mask holds and 0 elsewhere.

        Multiplying is several times faster than Where, but gives NaN for an infinite g.
        """
        if self.may_be_infinite:
            return self.Where(mask, g, 0)
        return self.Mul(g, self.cast(mask, g))

    def sparse_product(self, g: Value, product: Callable[[Value], Value]) -> Value:
        """Return `product(g)`, where `product` multiplies by a matrix of mostly zeros.

        Infinity times 0 is NaN, so one infinite element of g would spoil the whole result. Here it gives NaN only
        where a nonzero entry of the matrix takes it.
        """
        if not self.may_be_infinite:
            return product(g)
        finite = self.Less(self.Abs(g), np.inf)
        reached = product(self.cast(self.Not(finite), g))
        return self.Where(self.Equal(reached, 0), product(self.masked(g, finite)), np.nan)

    def positions(self, like: Value) -> Value:
        """Return the index that each element of `like` has when it is flattened."""
        return self.reshape_like(self.arange(self.Size(like)), like)

    def identity_matrix(self, size: Value, like: Value) -> Value:
        return self.cast(self.Equal(self.Unsqueeze(self.arange(size), [1]), self.arange(size)), like)

    def sum(self, value: Value, axes: Sequence[int], keep: bool = True) -> Value:
        if not axes:
            return value
        return self.ReduceSum(value, list(axes), keepdims=int(keep))

    def sum_per_channel(self, value: Value, rank: int) -> Value:
        return self.sum(self.sum(value, range(2, rank), keep=False), [0], keep=False)

    def add_all(self, values: Sequence[Value]) -> Value:
        return reduce(self.Add, values)

    def unbroadcast(self, g: Value, like: Value, shape: dims.Shape | None) -> Value:
        """Sum a gradient of the given shape down to the shape of `like`.

        The axes of each sum are constants, as compilers such as OpenVINO take no others.
        """
        wanted = self.shapes[like].shape
        if wanted is None:
            return self._sum_by_position(g, like)
        if wanted == () and shape == ():
            return g
        if wanted == ():
            return self.ReduceSum(g, keepdims=0)
        if shape is None:
            g = self._sum_leading_axes(g, len(wanted))
            shape = self.shape(g)
        leading = len(shape) - len(wanted)  # the number of axes that broadcasting put in front
        if leading and len(wanted) == 1:
            g = self._column_sums(g)
        elif leading:
            g = self.sum(g, range(leading), keep=False)
        differing = [axis for axis, size in enumerate(wanted) if size != shape[leading + axis] and dims.low(size) <= 1]
        g = self.sum(g, [axis for axis in differing if wanted[axis] == 1])
        return self._sum_if_stretched(g, like, [axis for axis in differing if not isinstance(wanted[axis], int)])

    def _sum_if_stretched(self, g: Value, like: Value, axes: Sequence[int]) -> Value:
        """Sum over those of `axes` where `like` turns out to have the size 1 when the step runs.

        Its size n is either 1 or the gradient's m. So the axis is split into [m / n, n], and the first is summed.
        """
        if not axes:
            return g
        sizes: list[Value] = []
        summed = []
        for axis in range(len(self.shape(like))):
            size = self.size(like, axis)
            if axis in axes:
                summed.append(len(sizes))
                sizes.append(self.Div(self.size(g, axis), self.Max(size, 1)))
            sizes.append(size)
        return self.sum(self.Reshape(g, self.Concat(*sizes, axis=0), allowzero=1), summed, keep=False)

    def _sum_leading_axes(self, g: Value, kept: int) -> Value:
        """Sum a gradient of unknown rank over all axes but the last `kept`."""
        rows = self.ReduceProd(self.Concat([1], self.Shape(g, end=-kept), axis=0))
        last = self.Reshape(self.Shape(g, start=-kept), [kept])
        return self.sum(self.Reshape(g, self.Concat(rows, last, axis=0), allowzero=1), [0], keep=False)

    def _sum_by_position(self, g: Value, like: Value) -> Value:
        """Undo a broadcast of unknown rank: broadcast the elements' indices, then scatter-add the gradient by them."""
        sources = self.Reshape(self.Expand(self.positions(like), self.Shape(g)), [-1])
        return self.reshape_like(self.scatter_add(self.Reshape(like, [-1]), sources, self.Reshape(g, [-1]), 0), like)

    def _column_sums(self, g: Value) -> Value:
        """Sum over all axes but the last, as for a bias. A product with ones is several times faster than ReduceSum."""
        rows = self.Flatten(g, axis=-1)
        return self.MatMul(self.Expand(self.like(g, 1), self.size(rows, 0)), rows)

    def scatter_add(self, like: Value, indices: Value, updates: Value, axis: int) -> Value:
        """Add updates into zeros. ScatterND would lose some of those with equal indices when threads race."""
        wide = self.widened(updates)
        zeros = self.Expand(self.like(wide, 0), self.Shape(like))
        return self.cast(self.ScatterElements(zeros, indices, wide, axis=axis, reduction="add"), updates)

    def extra_output(self, node: Node, index: int) -> Value:
        """Return an output of a forward node, adding it if the model left it out."""
        node.extend_outputs(index + 1)
        value = node.outputs[index]
        if not value.name:
            value.name = self.model.fresh_name(f"{node.op_type.lower()}.saved")
            self.shapes.infer(node)
        return value
