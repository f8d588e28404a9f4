"""Finds nodes that can turn a change in the last bit into a large one."""

from __future__ import annotations

from collections.abc import Iterable

from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import all_nodes
from tracefold.ir.query import reads
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import FLOATS
from tracefold.weights.datatypes import DataType

_AMPLIFIERS = traits.QUANTIZERS | traits.SENSITIVE | traits.names("ArgMax ArgMin NonMaxSuppression TopK")


def first_amplifier(shapes: ShapeAnalysis, changed: Iterable[Value], stored: Iterable[Value]) -> Node | None:
    """Return the first such node that the floats among the `changed` values reach.

    Floats that follow from newly `stored` constants alone count as changed, as a runtime may now fold and fuse them.
    """

    def may_be_float(value: Value) -> bool:
        return shapes[value].dtype in FLOATS or shapes[value].dtype == DataType.UNDEFINED

    reached, foldable = set(filter(may_be_float, changed)), set(stored)
    for node in all_nodes(shapes.root):
        computed = {value for value in reads(node) if value.weight is None}
        if computed and computed <= foldable and reached.isdisjoint(computed):
            foldable.update(node.outputs)
            reached.update(filter(may_be_float, node.outputs))
        if reached.isdisjoint(reads(node)):
            continue
        is_truncation = node.op_type == "Cast" and shapes[node.outputs[0]].dtype.is_integer()
        if node.op_type in _AMPLIFIERS or is_truncation:
            return node
        reached.update(filter(may_be_float, node.outputs))
    return None
