"""Shape arithmetic that dynamic axes keep from folding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracefold.ir.graph import Node, Value
from tracefold.ir.order import ancestors
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.shapes import arguments, dims
from tracefold.shapes.arguments import TO_THE_END
from tracefold.shapes.dims import Dim, Shape, low
from tracefold.shapes.facts import MOST_VALUES, Facts, Op, UnknownError, known
from tracefold.weights.datatypes import DataType

_DEEPEST_SEARCH = 32
_SIZE_ARITHMETIC = "Cast Concat Gather Reshape Slice Squeeze Transpose Unsqueeze Where Add Sub Mul Div"


def constant_target(op: Op, given: Shape | None) -> list[int]:
    """Return a Reshape target, with 0 and -1, that turns `given` into the shape of the op's output.

    A -1 cannot be worked out beside a size of zero, so it is used only where no other size can be zero, or
    where the op has a -1 beside that size already and would fail too. With `allowzero` onnxruntime would not.
    """
    shape = op.shape(op.out)
    asked: Sequence[Dim | None] = shape
    if op.type == "Reshape":
        asked = known(op.vector(1))
    target = []
    for axis, size in enumerate(shape):
        if isinstance(size, int) and size > 0:
            target.append(size)
        elif given is not None and axis < len(given) and given[axis] == size:
            target.append(0)
        else:
            target.append(-1)
    if -1 in target:
        require(target.count(-1) == 1)
        fails_on_zero = -1 in asked and not op.attr("allowzero")
        for size, entry, old in zip(shape, target, asked, strict=True):
            if entry == 0:
                require(low(size) > 0 or (fails_on_zero and old != -1))
    return target


def slice_of_sizes(b: Rewrite, vector: Value, start: int, count: int) -> Value:
    """Return a part of a vector of sizes. TVM follows sizes through a Slice, but not through a Gather of a list."""
    require(b.opset >= 10)  # TVM lacks the older Slice.
    return b.Slice(vector, [start], [start + count])


@rule("Reshape")
def constant_reshape(op: Op, b: Rewrite) -> Result:
    """Reshape(x, computed) -> Reshape(x, constant), with 0 for a size that stays and -1 for the rest"""
    require(op.constant_of(op[1]) is None)
    return b.Reshape(op[0], constant_target(op, op.facts_of(op[0]).shape))


@rule("Expand")
def constant_expand(op: Op, b: Rewrite) -> Result:
    """Expand(x, computed) -> Expand(x, constant), if the result has a static shape"""
    # A 1 could stand for each dynamic size that x has already, but TVM refuses a constant target for such an x.
    require(op.constant_of(op[1]) is None and dims.static(op.shape()) is not None)
    return b.Expand(op[0], known(dims.static(op.shape(op.out))))


@rule("Slice")
def constant_slice(op: Op, b: Rewrite) -> Result:
    """Slice(x) to or from its own size less a constant -> Slice(x) with constant bounds"""
    require(op.get(1) is not None and not (op.constant_of(op[1]) and op.constant_of(op[2])))
    cuts = []
    for axis, start, end, step in arguments.cuts(op):
        require(step > 0)
        size = op.shape()[axis]
        cuts.append((axis, _constant_bound(known(start), size), _constant_bound(known(end), size), step))
    require(cuts)
    return b.slice(op[0], cuts)


def _constant_bound(position: Dim, size: Dim) -> int:
    """Return a bound of a Slice as a number. One that follows the axis's size counts from the end."""
    if isinstance(position, int):
        return position
    if dims.at_most(size, position):
        return TO_THE_END
    require(low(position) >= 0)  # A negative position would count from the end itself.
    offset = position - size
    if not isinstance(offset, int):
        raise UnknownError("the bound is no fixed distance from the end")
    return offset


@rule(_SIZE_ARITHMETIC, late=True, must_shrink=True, only_sizes=True)
def shape_vector(op: Op, b: Rewrite) -> Result:
    """A roundabout way to a vector of sizes -> Shape, or a Concat of sizes that are at hand"""
    facts = op.facts_of(op.out)
    require(facts.dtype == DataType.INT64 and facts.values and None not in facts.values and op.rank(op.out) <= 1)
    wanted = [known(size) for size in known(facts.values)]
    sources = _Sources(op, b)
    if facts.shape == ():
        return sources.element(wanted[0])
    pieces: list[Value] = []
    start = 0
    while start < len(wanted):
        piece, length = sources.longest(wanted[start:], whole=start == 0)
        pieces.append(piece)
        start += length
    if len(pieces) == 1:
        return pieces[0]
    return b.Concat(*pieces, axis=0)


def _size_arithmetic_before(op: Op) -> list[Node]:
    """Return the nearest nodes behind an op whose contents are followed."""
    entered = 0

    def within(node: Node) -> bool:
        nonlocal entered
        if op.facts_of(node.outputs[0]).values is None:
            return False
        entered += 1
        return entered <= _DEEPEST_SEARCH

    return ancestors(op.inputs, within)


def _is_int64_vector(facts: Facts) -> bool:
    return facts.dtype == DataType.INT64 and facts.shape is not None and len(facts.shape) == 1


class _Sources:
    """The values that hold sizes at a node: earlier vectors, the model's inputs, and tensors whose shape it reads."""

    def __init__(self, op: Op, b: Rewrite) -> None:
        self.op, self.b = op, b
        nodes = _size_arithmetic_before(op)
        tensors: list[Value] = []
        if b.shapes.root is b.model.graph:
            tensors += b.model.graph.inputs[:MOST_VALUES]
        tensors += [node.inputs[0] for node in nodes if node.op_type == "Shape" and node.inputs[0] is not None]
        self.tensors = [value for value in tensors if op.facts_of(value).shape]
        self.vectors = [node.outputs[0] for node in nodes if _is_int64_vector(op.facts_of(node.outputs[0]))]

    def _existing(self, sizes: Sequence[Dim], shape: Shape) -> Value | None:
        node = self.b.size_vectors.visible(Facts(DataType.INT64, shape, tuple(sizes)), self.op.node)
        if node is None:
            return None
        return node.outputs[0]

    def element(self, size: Dim) -> Value:
        for vector in self.vectors:
            values = known(self.op.facts_of(vector).values)
            if size in values:
                return self.b.Gather(vector, np.int64(values.index(size)))
        raise UnknownError("no earlier vector holds the size")

    def longest(self, sizes: Sequence[Dim], whole: bool) -> tuple[Value, int]:
        """Return a vector of as many of the leading sizes as one node, or none, can give."""
        b = self.b
        for length in range(len(sizes), 0, -1):
            run = tuple(sizes[:length])
            fixed = dims.static(run)
            if fixed is not None:
                return b.const(fixed, np.int64), length
            vector = self._existing(run, (length,))
            if vector is not None:
                return vector, length
            if isinstance(run[-1], int) and not (whole and length == len(sizes)):
                continue  # Static sizes at the end are better left to a constant.
            vector = self._from_tensor(run) or self._from_vector(run)
            if vector is not None:
                return vector, length
        return b.with_axes("Unsqueeze", known(self._existing(sizes[:1], ())), [0]), 1

    def _from_tensor(self, run: Shape) -> Value | None:
        for tensor in self.tensors:
            shape = self.op.shape(tensor)
            if shape == run:
                return self.b.Shape(tensor)
            if self.b.opset < 15:  # Shape has no start and end yet.
                continue
            for start in range(len(shape)):
                if shape[start : start + len(run)] == run:
                    return self.b.Shape(tensor, start=start or None, end=start + len(run))
        return None

    def _from_vector(self, run: Shape) -> Value | None:
        for vector in self.vectors:
            values = known(self.op.facts_of(vector).values)
            for start in range(len(values) if self.b.opset >= 10 else 0):
                if values[start : start + len(run)] == run:
                    return slice_of_sizes(self.b, vector, start, len(run))
        return None
