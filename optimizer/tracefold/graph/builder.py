"""Builds nodes and constants, inferring their facts on the way. They join a graph only when asked to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from tracefold.graph.edit import add_initializer, detach
from tracefold.graph.query import attrs
from tracefold.graph.shapes.dims import Shape
from tracefold.graph.shapes.facts import DataType, Op, known
from tracefold.graph.shapes.infer import Shapes
from tracefold.storage import quick
from tracefold.storage.model import set_weight
from tracefold.storage.weights import Weight

Operand = ir.Value | float | Sequence[int] | npt.NDArray[Any] | np.generic | None
_Kind = ir.AttributeType


class Builder:
    """`b.Add(x, 1)` adds a node and returns its output.

    A number takes the element type of the node's last value operand, and a list becomes an int64 constant.
    """

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self.model = shapes.model
        self.opset = shapes.opset
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.op, op_type)

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return self.multi(op_type, 1, *operands, **attributes)[0]

    def multi(self, op_type: str, outputs: int, *operands: Operand, **attributes: Any) -> Sequence[ir.Value]:
        """Add a node with several outputs. Attributes that are None are left out."""
        values = [operand for operand in operands if quick.is_value(operand)]
        inputs = [self._operand(operand, values) for operand in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        results = [quick.Value(name=self.model.fresh_name(op_type.lower())) for _ in range(outputs)]
        given = [make_attribute(name, value) for name, value in attributes.items() if value is not None]
        return self.add(quick.Node("", op_type, inputs, given, outputs=results, name="")).outputs

    def again(self, op: Op, *operands: Operand, **changes: Any) -> ir.Value:
        """Add a node like `op` with other operands, and perhaps other attributes."""
        return self.op(op.type, *operands, **(attrs(op.node) | changes))

    def add(self, node: ir.Node) -> ir.Node:
        self.nodes.append(node)
        self.shapes.adopt(node)
        self.shapes.infer(node)
        return node

    def _operand(self, operand: Operand, values: list[ir.Value]) -> ir.Value | None:
        if isinstance(operand, np.ndarray | np.generic):
            return self.const(operand)
        if isinstance(operand, int | float):
            return self.like(values[-1], operand)
        if operand is None or quick.is_value(operand):
            return operand
        return self.const(cast("Sequence[int]", operand), np.int64)

    def const(self, array: npt.ArrayLike | Weight, dtype: npt.DTypeLike | None = None) -> ir.Value:
        weight = array if isinstance(array, Weight) else Weight.from_array(np.asarray(array, dtype), self.model.spill)
        self.constants.append(set_weight(quick.Value(name=self.model.fresh_name("const")), weight))
        return self.constants[-1]

    def like(self, value: ir.Value, array: npt.ArrayLike) -> ir.Value:
        """Return a constant with the element type of `value`."""
        dtype = self.shapes[value].dtype
        if dtype == DataType.UNDEFINED and self.opset >= 15:
            return self.op("CastLike", self.const(array), value)
        return self.const(array, known(dtype or None).numpy())

    def shape(self, value: ir.Value) -> Shape:
        return known(self.shapes[value].shape)

    def with_axes(self, op_type: str, data: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        """Add a Squeeze, Unsqueeze or reduction, whose axes became an input in some opset."""
        if self.opset >= (13 if op_type in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.op(op_type, data, list(axes), **attributes)
        return self.op(op_type, data, axes=list(axes), **attributes)

    def slice(self, data: ir.Value, cuts: Sequence[tuple[int, int, int, int]]) -> ir.Value:
        """Add a Slice from (axis, start, end, step) tuples."""
        axes, starts, ends, steps = (list(column) for column in zip(*cuts, strict=True))
        if self.opset < 10:
            return self.op("Slice", data, starts=starts, ends=ends, axes=axes)
        return self.op("Slice", data, starts, ends, axes, steps if set(steps) != {1} else None)

    def split(self, data: ir.Value, axis: int, parts: Sequence[int]) -> Sequence[ir.Value]:
        if self.opset < 13:
            return self.multi("Split", len(parts), data, axis=axis, split=list(parts))
        return self.multi("Split", len(parts), data, list(parts), axis=axis)

    def move_into(self, graph: ir.Graph) -> None:
        """Append what was built to a graph."""
        for value in self.constants:
            add_initializer(self.model, graph, value)
        graph.extend(self.nodes)
        self.nodes, self.constants = [], []

    def discard(self) -> None:
        if self.nodes or self.constants:
            for node in self.nodes:
                detach(node)
            self.nodes, self.constants = [], []


def make_attribute(name: str, value: Any) -> ir.Attr:
    if isinstance(value, np.ndarray | Weight):
        return quick.Attr(name, _Kind.TENSOR, value if isinstance(value, Weight) else Weight.from_array(value))
    if isinstance(value, ir.Graph):
        return quick.Attr(name, _Kind.GRAPH, value)
    listed = isinstance(value, list | tuple | range)
    items = value if listed else [value]
    if any(isinstance(item, str) for item in items):
        return quick.Attr(name, _Kind.STRINGS if listed else _Kind.STRING, value)
    if any(isinstance(item, float | np.floating) for item in items):
        rounded = np.array(value, np.float32).tolist()
        return quick.Attr(name, _Kind.FLOATS if listed else _Kind.FLOAT, rounded)
    return quick.Attr(name, _Kind.INTS if listed else _Kind.INT, value)
