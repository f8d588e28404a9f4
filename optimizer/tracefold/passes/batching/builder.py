"""What a batch rule has to look at its node and to change it.

Facts are those of the model at its fixed batch size. New values have none, unless they stand for an old one.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import reduce

import numpy as np

from tracefold.ir.graph import Node, Value
from tracefold.ir.semantics import signature
from tracefold.passes.batching.constants import is_same_for_all
from tracefold.passes.batching.place import MIXES, Place, RefusedError
from tracefold.shapes import dims
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.builder import Builder
from tracefold.shapes.dims import Dim, Shape
from tracefold.shapes.facts import Op, UnknownError, known


class BatchBuilder(Builder):
    """A node builder that also tracks where the examples lie in each value."""

    def __init__(self, shapes: ShapeAnalysis, fixed: int) -> None:
        super().__init__(shapes)
        self.fixed = fixed  # the batch size of the export
        self.batch = dims.unknown("batch")  # that of a run
        self.places: dict[Value, Place] = {}  # of the values that examples reach
        self._axes: dict[Dim, tuple[Value, int]] = {}  # where each dynamic size can be read

    def add(self, node: Node) -> Node:
        if signature(node.op_type, "", self.opset) is None:
            raise RefusedError(f"needs a {node.op_type}, which opset {self.opset} lacks (pass --opset 13)")
        self.nodes.append(node)
        return node

    def note(self, value: Value, place: Place | None) -> None:
        """Record a value of the graph, for the nodes after it."""
        shape = self.shapes[value].shape or ()
        if place is not None:
            self.places[value] = place
            shape = place.resized(self.shape(value), self.batch)
        for axis, size in enumerate(shape):
            if not isinstance(size, int):
                self._axes.setdefault(size, (value, axis))

    def standing_for(self, new: Value, old: Value, shape: Shape, place: Place) -> Value:
        """Give a new value the facts that it would have at the fixed batch size."""
        self.shapes[new] = self.shapes[old]._replace(shape=shape, values=None)
        self.places[new] = place
        return new

    def sizes(self, shape: Sequence[Dim]) -> Value:
        """Return a vector that holds these sizes when the model runs."""
        if dims.static(shape) is not None:
            return self.const(np.array(shape), np.int64)
        return self.Concat(*map(self._size, shape), axis=0)

    def _size(self, size: Dim) -> Value:
        if isinstance(size, int):
            return self.const([size], np.int64)
        if size in self._axes:
            value, axis = self._axes[size]
            return self.Gather(self.Shape(value), [axis])
        if dims.lone_atom(size) is not None:
            raise UnknownError
        terms: list[list[Dim]] = [[factor, *map(dims.from_atom, atoms)] for atoms, factor in size.terms.items()]
        return reduce(self.Add, (reduce(self.Mul, map(self._size, factors)) for factors in terms))

    def reshape(self, value: Value, shape: Shape) -> Value:
        """Return a value reshaped to dynamic sizes. The size that is hardest to compute is left to a -1."""
        if 0 in shape:
            if self.opset < 14:
                raise RefusedError("reshapes an empty tensor, which takes opset 14")
            return self.Reshape(value, self.sizes(shape), allowzero=1)
        dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        rest = min(dynamic, key=lambda axis: shape[axis] in self._axes, default=None)
        return self.Reshape(value, self.sizes([-1 if axis == rest else size for axis, size in enumerate(shape)]))

    def stacked(self, value: Value) -> Value:
        """Return a value as [batch, *one example]."""
        shape, place = self.shape(value), self.places[value]
        before = dims.product(shape[: place.axis]) * place.outer
        if before != 1:
            after = place.inner * dims.product(shape[place.axis + 1 :])
            value = self.Transpose(self.reshape(value, (before, self.batch, after)), perm=[1, 0, 2])
        return self.reshape(value, (self.batch, *place.resized(shape, 1)))

    def unstacked(self, stack: Value, shape: Shape, place: Place) -> Value:
        """Return the inverse of `stacked`: a value of this shape, with its examples at `place`."""
        before = dims.product(shape[: place.axis]) * place.outer
        if before != 1:
            after = place.inner * dims.product(shape[place.axis + 1 :])
            stack = self.Transpose(self.reshape(stack, (self.batch, before, after)), perm=[1, 0, 2])
        return self.reshape(stack, place.resized(shape, self.batch))

    def first_example(self, value: Value, place: Place) -> Value:
        """Return one example's part of a constant that has a part for each, if they are all the same."""
        if self.fixed == 1:
            return value
        if not is_same_for_all(self.shapes, value, place, self.fixed):
            raise RefusedError(f"reads {value.name!r}, which has a different part for each of {self.fixed} examples")
        if place.is_whole_axis:
            return self.slice(value, [(place.axis, 0, 1, 1)])
        shape, axis = self.shape(value), place.axis
        split = self.reshape(value, (*shape[:axis], place.outer, self.fixed, place.inner, *shape[axis + 1 :]))
        return self.reshape(self.slice(split, [(axis + 1, 0, 1, 1)]), place.resized(shape, 1))

    def repeated(self, example: Value, shape: Shape, place: Place) -> Value:
        """Return a value of this shape and place that has one example over and over."""
        if place.is_whole_axis:
            return self.Expand(example, self.sizes(place.resized((1,) * len(shape), self.batch)))
        return self.unstacked(self.Expand(example, self.sizes((self.batch, *[1] * len(shape)))), shape, place)

    def at_place(self, value: Value, place: Place) -> Value:
        """Return a value with its examples at `place`. One that no example reaches is repeated for each."""
        shape, own = self.shape(value), self.places.get(value)
        if own == place:
            return value
        if dims.differ(shape[place.axis], place.outer * self.fixed * place.inner):
            raise RefusedError(MIXES)
        if own is None:
            result = self.repeated(self.first_example(value, place), shape, place)
        elif self.fixed == 1:  # A single example lies along any axis.
            result = self.unstacked(self.stacked(value), shape, place)
        else:
            raise RefusedError(MIXES)
        return self.standing_for(result, value, shape, place)

    def broadcastable(self, value: Value, result: Shape, place: Place) -> Value:
        """Return a value in a form that broadcasts to a result with its examples at `place`."""
        shape, own = self.shape(value), self.places.get(value)
        added = len(result) - len(shape)
        axis = place.axis - added
        if axis >= 0 and shape[axis] != 1:
            if own is None and place.is_whole_axis:
                return self.first_example(value, place.at(axis))
            return self.at_place(value, place.at(axis))
        if own is None or own.at(own.axis + added) == place:
            return value
        if self.fixed > 1:
            raise RefusedError(MIXES)
        padded = dims.padded(shape, len(result))
        spread = place.resized(padded, 1)
        stack = self.Expand(self.reshape(self.stacked(value), (self.batch, *padded)), self.sizes((1, *spread)))
        return self.unstacked(stack, spread, place)

    def place_in(self, result: Shape, operands: Sequence[Value]) -> Place:
        """Return where the examples lie once these operands are broadcast to a result."""
        largest = max((value for value in operands if value in self.places), key=lambda value: len(self.shape(value)))
        shape, own = self.shape(largest), self.places[largest]
        axis = own.axis + len(result) - len(shape)
        if shape[own.axis] == 1:
            return Place(axis, inner=result[axis])
        return own.at(axis)

    def clear_of(self, op: Op, axes: Collection[int], index: int = 0) -> Place:
        """Return the place of an operand along whose `axes` the op works.

        A single example that a Reshape merged into one of them is moved to another axis.
        """
        shape, place = op.shape(index), self.places.get(op[index])
        if place is None:
            raise RefusedError("takes its settings from the examples")
        if place.axis not in axes:
            return place
        free = [axis for axis in range(len(shape)) if axis not in axes]
        if self.fixed > 1 or place.is_whole_axis or not free:
            raise RefusedError(MIXES)
        place = Place(free[0], inner=shape[free[0]])
        self.align(op, [index], place)
        return place

    def align(self, op: Op, indices: Collection[int], place: Place) -> None:
        """Put the examples of these operands at one place. Operands that are left out are skipped."""
        for index in indices:
            if op.get(index) is not None:
                op.node.replace_input(index, self.at_place(op[index], place))

    def require_shared(self, op: Op, first: int = 1) -> None:
        """Refuse unless no example reaches the operands from `first` on."""
        if any(value in self.places for value in op.node.inputs[first:]):
            raise RefusedError("takes its weights or its settings from the examples")

    def place_of(self, value: Value) -> Place:
        return known(self.places.get(value))
