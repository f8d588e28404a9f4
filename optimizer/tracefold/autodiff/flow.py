"""Where data and gradients flow in a graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tracefold.ir import traits
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.query import reads
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.weights.datatypes import DataType

QUANTIZED = traits.QUANTIZATION | traits.INTEGER_PRODUCTS | traits.QLINEAR_PRODUCTS


def data_inputs(node: Node) -> list[Value]:
    """Return what a node reads for more than its type or shape."""
    if node.domain or node.op_type not in traits.SHAPE_READS:
        return reads(node)
    shape_only = traits.SHAPE_READS[node.op_type]
    return [value for index, value in enumerate(node.inputs) if value is not None and index not in shape_only]


def carries_gradient(shapes: ShapeAnalysis, value: Value) -> bool:
    """Return whether a value has a gradient. Integers and booleans have none.

    Quantized integers count as floats, so that a gradient through them is an error and not silently zero.
    """
    dtype, producer = shapes[value].dtype, value.producer
    if dtype == DataType.UNDEFINED or dtype.is_floating_point():
        return True
    return producer is not None and producer.op_type in QUANTIZED


def varying_values(shapes: ShapeAnalysis, nodes: Iterable[Node], sources: Iterable[Value]) -> set[Value]:
    """Return `sources` and the values that have a gradient with respect to them."""
    varying = set(sources)
    for node in nodes:
        if not node.subgraphs and varying.isdisjoint(node.inputs):  # A shortcut past `data_inputs` for most nodes.
            continue
        if not varying.isdisjoint(data_inputs(node)):
            varying.update(value for value in node.outputs if carries_gradient(shapes, value))
    return varying


def varying_on_entry(shapes: ShapeAnalysis, subgraph: Graph, outer: Iterable[Value]) -> list[Value]:
    """Return the values that may vary as a subgraph starts: the `outer` ones that do, and its own float inputs."""
    return [*outer, *(value for value in subgraph.inputs if carries_gradient(shapes, value))]


def backward_order(nodes: Sequence[Node], varying: Collection[Value], ends: Iterable[Value]) -> list[Node]:
    """Return the nodes between the sources of `varying` and `ends`, the last first."""
    wanted = {value for value in ends if value in varying}
    order = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            operands = [value for value in data_inputs(node) if value in varying]
            wanted.update(operands)
            if operands:
                order.append(node)
    return order
