"""Builds nodes and constants, inferring their facts on the way. They join a graph only when asked to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from tracefold.ir.attributes import attrs, make_attribute
from tracefold.ir.edit import add_initializer, detach
from tracefold.ir.graph import Graph, Node, Value
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.dims import Shape
from tracefold.shapes.facts import Op, UnknownError, known
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

Operand = Value | float | Sequence[int] | npt.NDArray[Any] | np.generic | None
_AXES_ARE_INPUT_SINCE = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}  # The other reductions followed in 18.


class Builder:
    """Builds nodes by their op's name: `b.Add(x, 1)` adds a node and returns its output.

    A number takes the element type of the node's last value operand, and a list becomes an int64 constant.
    """

    def __init__(self, shapes: ShapeAnalysis) -> None:
        self.shapes = shapes
        self.model = shapes.model
        self.opset = shapes.opset
        self.nodes: list[Node] = []
        self.constants: list[Value] = []

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.op, op_type)

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        return self.multi(op_type, 1, *operands, **attributes)[0]

    def multi(self, op_type: str, outputs: int, *operands: Operand, **attributes: Any) -> Sequence[Value]:
        """Add a node with several outputs. Attributes that are None are left out."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        inputs = [self._operand(operand, values) for operand in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        results = [Value(self.model.fresh_name(op_type.lower())) for _ in range(outputs)]
        given = [make_attribute(name, value) for name, value in attributes.items() if value is not None]
        return self.add(Node(op_type, inputs, results, given)).outputs

    def again(self, op: Op, *operands: Operand, **changes: Any) -> Value:
        """Add a node like `op` with other operands, and perhaps other attributes."""
        return self.op(op.type, *operands, **(attrs(op.node) | changes))

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        self.shapes.adopt(node)
        self.shapes.infer(node)
        return node

    def _operand(self, operand: Operand, values: list[Value]) -> Value | None:
        if isinstance(operand, np.ndarray | np.generic):
            return self.const(operand)
        if isinstance(operand, int | float):
            return self.like(values[-1], operand)
        if operand is None or isinstance(operand, Value):
            return operand
        return self.const(operand, np.int64)

    def const(self, array: npt.ArrayLike | Weight, dtype: npt.DTypeLike | None = None) -> Value:
        if not isinstance(array, Weight):
            array = Weight.from_array(np.asarray(array, dtype), self.model.spill)
        value = Value(self.model.fresh_name("const"), array)
        self.constants.append(value)
        return value

    def like(self, value: Value, array: npt.ArrayLike) -> Value:
        """Return a constant with the element type of `value`."""
        dtype = self.shapes[value].dtype
        if dtype != DataType.UNDEFINED:
            return self.const(array, dtype.numpy())
        if self.opset < 15:
            raise UnknownError("the type is unknown, and the opset has no CastLike")
        return self.op("CastLike", self.const(array), value)

    def shape(self, value: Value) -> Shape:
        return known(self.shapes[value].shape)

    def with_axes(self, op_type: str, data: Value, axes: Sequence[int], **attributes: Any) -> Value:
        """Add a Squeeze, Unsqueeze or reduction, whose axes became an input in some opset."""
        if self.opset >= _AXES_ARE_INPUT_SINCE.get(op_type, 18):
            return self.op(op_type, data, list(axes), **attributes)
        return self.op(op_type, data, axes=list(axes), **attributes)

    def slice(self, data: Value, cuts: Sequence[tuple[int, int, int, int]]) -> Value:
        """Add a Slice from (axis, start, end, step) tuples."""
        axes, starts, ends, steps = (list(column) for column in zip(*cuts, strict=True))
        if self.opset < 10:
            return self.op("Slice", data, starts=starts, ends=ends, axes=axes)
        if set(steps) == {1}:
            return self.op("Slice", data, starts, ends, axes)
        return self.op("Slice", data, starts, ends, axes, steps)

    def split(self, data: Value, axis: int, parts: Sequence[int]) -> Sequence[Value]:
        if self.opset < 13:
            return self.multi("Split", len(parts), data, axis=axis, split=list(parts))
        return self.multi("Split", len(parts), data, list(parts), axis=axis)

    def move_into(self, graph: Graph) -> None:
        """Append what was built to a graph."""
        graph.extend(self._hand_over(graph))

    def move_after(self, anchor: Node) -> None:
        """Put what was built right after a node."""
        assert anchor.graph is not None
        anchor.graph.insert_after(anchor, self._hand_over(anchor.graph))

    def move_before(self, anchor: Node) -> None:
        """Put what was built right before a node."""
        assert anchor.graph is not None
        anchor.graph.insert_before(anchor, self._hand_over(anchor.graph))

    def _hand_over(self, graph: Graph) -> list[Node]:
        """Give a graph the constants that were built, and return the nodes."""
        for value in self.constants:
            add_initializer(self.model, graph, value)
        nodes, self.nodes, self.constants = self.nodes, [], []
        return nodes

    def discard(self, keep: int = 0) -> None:
        """Take back what was built, or only the nodes after the first `keep`."""
        if self.nodes or self.constants:
            for node in self.nodes[keep:]:
                detach(node)
            self.nodes, self.constants = self.nodes[:keep], self.constants if keep else []
