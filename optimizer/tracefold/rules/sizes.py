"""Shape arithmetic that dynamic axes keep from folding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracefold.ir.graph import Node, Value
from tracefold.ir.order import ancestors
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.shapes import dims, families
from tracefold.shapes.dims import Dim, Shape, low
from tracefold.shapes.facts import MOST_VALUES, Facts, Op, UnknownError, known
from tracefold.weights.datatypes import DataType

_DEEPEST_SEARCH = 32
_ON_THE_WAY = "Cast Concat Gather Reshape Slice Squeeze Transpose Unsqueeze Where Add Sub Mul Div"


def constant_target(op: Op, given: Shape | None) -> list[int]:
    """Return a Reshape target, with 0 and -1, that turns `given` into the shape of the op's output.

    A -1 cannot be worked out beside a size of zero, so it is used only where no other size can be zero, or
    where the op has a -1 beside that size already and would fail too. With `allowzero` onnxruntime would not.
    """
    shape = op.shape(op.out)
    asked: Sequence[Dim | None] = known(op.vector(1)) if op.type == "Reshape" else shape
    target = []
    for axis, size in enumerate(shape):
        if isinstance(size, int) and size > 0:
            target.append(size)
        else:
            target.append(0 if given is not None and given[axis : axis + 1] == (size,) else -1)
    if -1 in target:
        require(target.count(-1) == 1)
        fails_on_zero = -1 in asked and not op.attr("allowzero")
        for size, entry, old in zip(shape, target, asked, strict=True):
            require(entry != 0 or low(size) > 0 or (fails_on_zero and old != -1))
    return target


@rule("Reshape")
def constant_reshape(op: Op, b: Rewrite) -> Result:
    """Reshape(x, computed) -> Reshape(x, constant), with 0 for a size that stays and -1 for the rest"""
    require(op.constant_of(op[1]) is None)
    return b.Reshape(op[0], constant_target(op, op.facts_of(op[0]).shape))


@rule("Expand")
def constant_expand(op: Op, b: Rewrite) -> Result:
    """Expand(x, computed) -> Expand(x, constant), with 1 for each dynamic size that x has already"""
    require(op.constant_of(op[1]) is None)
    shape = op.shape(op.out)
    given = dims.padded(op.shape(), len(shape))
    return b.Expand(op[0], known(dims.static(1 if a == size else size for a, size in zip(given, shape, strict=True))))


@rule("Slice")
def constant_slice(op: Op, b: Rewrite) -> Result:
    """Slice(x) to or from its own size less a constant -> Slice(x) with constant bounds"""
    require(op.get(1) is not None and not (op.constant_of(op[1]) and op.constant_of(op[2])))
    cuts = []
    for axis, start, end, step in families.cuts(op):
        require(step > 0)
        cuts.append((axis, _from_end(known(start), op.shape()[axis]), _from_end(known(end), op.shape()[axis]), step))
    return b.slice(op[0], cuts)


def _from_end(position: Dim, size: Dim) -> int:
    if isinstance(position, int):
        return position
    if dims.at_most(size, position):
        return 2**63 - 1
    offset = position - size
    require(low(position) >= 0)  # A negative position would count from the end itself.
    return known(offset if isinstance(offset, int) else None)


@rule(_ON_THE_WAY, late=True, must_shrink=True, only_sizes=True)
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
    return pieces[0] if len(pieces) == 1 else b.Concat(*pieces, axis=0)


class _Sources:
    """Where sizes can be had at a node: earlier vectors, the model's inputs, and what it measures itself."""

    def __init__(self, op: Op, b: Rewrite) -> None:
        self.op, self.b = op, b
        budget = iter(range(_DEEPEST_SEARCH))

        def within(node: Node) -> bool:
            return op.facts_of(node.outputs[0]).values is not None and next(budget, None) is not None

        nodes = ancestors(op.inputs, within)
        inputs = b.model.graph.inputs[:MOST_VALUES] if b.shapes.root is b.model.graph else []
        measured = [node.inputs[0] for node in nodes if node.op_type == "Shape" and node.inputs[0] is not None]
        self.tensors = [value for value in (*inputs, *measured) if op.facts_of(value).shape]
        self.vectors = [
            value
            for value in (node.outputs[0] for node in nodes)
            if op.facts_of(value).dtype == DataType.INT64 and len(op.facts_of(value).shape or ()) == 1
        ]

    def _existing(self, sizes: Sequence[Dim], shape: Shape) -> Value | None:
        node = self.b.size_vectors.visible(Facts(DataType.INT64, shape, tuple(sizes)), self.op.node)
        return node.outputs[0] if node else None

    def element(self, size: Dim) -> Value:
        for vector in self.vectors:
            if size in (values := known(self.op.facts_of(vector).values)):
                return self.b.Gather(vector, np.int64(values.index(size)))
        raise UnknownError

    def longest(self, sizes: Sequence[Dim], whole: bool) -> tuple[Value, int]:
        """Return a vector of as many of the leading sizes as one node, or none, can give."""
        b = self.b
        for length in range(len(sizes), 0, -1):
            run = tuple(sizes[:length])
            if (fixed := dims.static(run)) is not None:
                return b.const(fixed, np.int64), length
            if existing := self._existing(run, (length,)):
                return existing, length
            if isinstance(run[-1], int) and not (whole and length == len(sizes)):
                continue
            if made := self._from_tensor(run) or self._from_vector(run):
                return made, length
        return b.with_axes("Unsqueeze", known(self._existing(sizes[:1], ())), [0]), 1

    def _from_tensor(self, run: Shape) -> Value | None:
        for tensor in self.tensors:
            shape = self.op.shape(tensor)
            if shape == run:
                return self.b.Shape(tensor)
            for start in range(len(shape) if self.b.opset >= 15 else 0):
                if shape[start : start + len(run)] == run:
                    return self.b.Shape(tensor, start=start or None, end=start + len(run))
        return None

    def _from_vector(self, run: Shape) -> Value | None:
        for vector in self.vectors:
            values = known(self.op.facts_of(vector).values)
            if all(size in values for size in run):
                return self.b.Gather(vector, [values.index(size) for size in run])
        return None
