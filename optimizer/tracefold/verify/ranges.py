"""Adds meters to a model, which report on its inner values, also from inside subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Container

import numpy as np

from tracefold.ir.attributes import attr, make_attribute
from tracefold.ir.graph import Graph, Node, Value
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.builder import Builder
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType

Gauge = Callable[[Builder, Value], Value]  # gives one row of numbers about a value
_NEVER_RAN = -np.inf
_SAMPLES = 512


def peak(b: Builder, value: Value) -> Value:
    """Return a value's largest magnitude."""
    return b.Reshape(b.ReduceMax(b.Abs(value), keepdims=0), [1, 1])


def samples(b: Builder, value: Value) -> Value:
    """Return some of a value's elements. Their places depend only on its size."""
    flat = b.Concat(b.Reshape(b.Cast(value, to=DataType.FLOAT), [-1]), np.zeros(1, np.float32), axis=0)
    places, size = b.const(np.random.default_rng(0).integers(0, 2**31, (1, _SAMPLES))), b.Shape(flat)
    return b.Gather(flat, b.Sub(places, b.Mul(b.Div(places, size), size)))


class Meters:
    """A new value of the main graph, `table`, with a row for each named value. A loop gives its trips' maximum."""

    def __init__(self, shapes: ShapeAnalysis, names: Container[str], gauge: Gauge) -> None:
        self._b, self._wanted, self._gauge = Builder(shapes), names, gauge
        self._width = _SAMPLES if gauge is samples else 1
        self._names, self.table = self._of_graph(shapes.root)

    def read(self, table: Array) -> dict[str, Array]:
        """Return the row of each value that was computed in a run."""
        return {name: row for name, row in zip(self._names, table, strict=True) if name and row[0] != _NEVER_RAN}

    def _of_graph(self, graph: Graph) -> tuple[list[str], Value]:
        b, names, rows = self._b, [""], [self._blank(1)]  # Concat needs an input.
        nodes = list(graph)
        b.move_into(graph)
        for value in [*graph.inputs, *(value for node in nodes for value in node.outputs)]:
            if value.name in self._wanted:
                names.append(value.name)
                rows.append(self._gauge(b, value))
                if value.producer is None:
                    b.move_into(graph)
                else:
                    b.move_after(value.producer)  # The value can then be freed as early as without its meter.
        for node in nodes:
            if node.op_type in ("If", "Loop") or (node.op_type == "Scan" and b.opset >= 9):
                for body in node.subgraphs:
                    inner_names, table = self._of_graph(body)
                    names += inner_names
                    rows.append(self._passed_out(table, len(inner_names), body, node))
                    b.move_after(node)
        table = b.Concat(*rows, axis=0)
        b.move_into(graph)
        return names, table

    def _passed_out(self, table: Value, rows: int, body: Graph, owner: Node) -> Value:
        """Return the table of a subgraph as a value of the graph around it."""
        b = self._b
        for graph in owner.subgraphs:
            output = table if graph is body else self._blank(rows)
            graph.add_output(b.model.declare(output, DataType.FLOAT, (rows, self._width)))
            b.move_into(graph)
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in owner.attributes:
                owner.set_attribute(make_attribute(name, [*attr(owner, name), 0]))
        owner.extend_outputs(len(body.outputs) - (owner.op_type == "Loop"))  # A Loop's body also gives a condition.
        owner.outputs[-1].rename(b.model.fresh_name("meters"))
        trips = b.Concat(b.Reshape(owner.outputs[-1], [-1, self._width]), self._blank(rows), axis=0)
        return b.with_axes("ReduceMax", b.Reshape(trips, [-1, rows, self._width]), [0], keepdims=0)

    def _blank(self, rows: int) -> Value:
        return self._b.Identity(np.full((rows, self._width), _NEVER_RAN, np.float32))
