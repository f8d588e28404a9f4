"""Tracks values that depend on the batch size but not on the batch's data."""

from __future__ import annotations

from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.ir.query import reads
from tracefold.passes.batching.builder import BatchBuilder
from tracefold.passes.batching.place import RefusedError
from tracefold.shapes import arguments
from tracefold.shapes.facts import FLOATS, Op

_KEEP_NUMBERS = traits.UNARY | traits.BROADCASTING | traits.VIEWS | {"Identity", "CastLike"}


class BatchSizeUses:
    """The shapes, counts and random numbers that depend on the batch size."""

    def __init__(self, b: BatchBuilder) -> None:
        self._b = b
        self._shapes: dict[Value, int] = {}  # vectors of sizes, with the index at which they hold the batch size
        self._counts: set[Value] = set()  # numbers that are computed from the batch size
        self._noise: set[Value] = set()

    def follow(self, node: Node) -> None:
        """Record which outputs depend on the batch size, for a node whose outputs hold no examples."""
        if self._b.shapes.semantics.is_random(node) or not self._noise.isdisjoint(reads(node)):
            self._noise.update(node.outputs)
        op = self._b.shapes.op(node)
        if op is None or not op.inputs:
            return
        place = self._b.places.get(op[0])
        if op.type == "Shape" and place is not None and (place.is_whole_axis or self._b.fixed > 1):
            axes = range(op.rank())[op.attr("start") : op.attr("end")]
            if place.axis in axes:
                self._shapes[op.out] = axes.index(place.axis)
        elif op[0] in self._shapes:
            self._follow_shape(op, self._shapes[op[0]])
        is_of_count = op.type in _KEEP_NUMBERS and not self._counts.isdisjoint(op.inputs)
        if is_of_count or (op.type == "Size" and place is not None):
            self._counts.add(op.out)

    def _follow_shape(self, op: Op, index: int) -> None:
        [length] = op.dims()
        if op.type == "Gather":
            taken = [item % length for item in op.ints(1) or ()]
        elif op.type == "Slice":
            taken = list(arguments.static_cuts(op)[0].indices(length))
        elif op.type in ("Cast", "Identity"):
            taken = list(range(length))
        elif op.type in ("ReduceProd", "Squeeze"):
            taken = [index]
        else:
            return
        if taken == [index]:
            self._counts.add(op.out)
        elif index in taken and op.rank(op.out) == 1:
            self._shapes[op.out] = taken.index(index)

    def check(self, node: Node) -> None:
        """Refuse a node that combines examples with the batch size, or with noise drawn for a fixed batch."""
        for index, value in enumerate(node.inputs):
            if value in self._noise:
                raise RefusedError("reads random numbers that are drawn for a fixed batch")
            if value in self._counts and index not in traits.SHAPE_READS.get(node.op_type, ()):
                assert value is not None
                if self._b.shapes[value].dtype in FLOATS or node.op_type in traits.BROADCASTING:
                    raise RefusedError("computes with the batch size, so an example's result depends on the others")
