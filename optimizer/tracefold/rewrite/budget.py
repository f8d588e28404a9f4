"""Estimates what nodes and constants take in a file, and limits how much folding may grow it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from tracefold.ir.graph import Attr, AttributeType, Graph, Node, Value
from tracefold.ir.model import Model
from tracefold.ir.query import reads
from tracefold.ir.semantics import OpSemantics
from tracefold.weights.weight import Weight

SLACK = 1024  # what one chain of constants may store beyond what it frees


def name_bytes(value: Value | None) -> int:
    """Return what it takes to mention a value: a tag, a length and its name."""
    if value is None:
        return 2
    return 2 + len(value.name.encode())


def redirect_bytes(old: Value, new: Value | None) -> int:
    """Return what it adds if every reader of one value names another."""
    return (name_bytes(new) - name_bytes(old)) * old.use_count


def constant_bytes(value: Value) -> int:
    if value.weight is None:
        return name_bytes(value)
    return name_bytes(value) + _tensor_bytes(value.weight)


def _tensor_bytes(weight: Weight) -> int:
    return 6 + 2 * len(weight.dims) + weight.stored_bytes


def node_bytes(node: Node) -> int:
    """Estimate a node's size in a file, without its doc string and metadata."""
    size = 4 + len(node.op_type) + len(node.name) + sum(map(name_bytes, (*node.inputs, *node.outputs)))
    return size + sum(map(attribute_bytes, node.attributes.values()))


def attribute_bytes(attribute: Attr) -> int:
    value, size = attribute.value, 7 + len(attribute.name)
    if isinstance(value, Weight):
        return size + _tensor_bytes(value)
    if attribute.type == AttributeType.GRAPH and value is not None:
        return size + graph_bytes(value)
    if isinstance(value, tuple):
        return size + 2 * len(value)
    if isinstance(value, str):
        return size + len(value)
    return size + 2


def graph_bytes(graph: Graph) -> int:
    return sum(map(node_bytes, graph)) + sum(map(constant_bytes, graph.initializers.values()))


@dataclass
class Released:
    """The nodes and constants that a change leaves dead."""

    nodes: dict[Node, None] = field(default_factory=dict)
    constants: list[Value] = field(default_factory=list)

    @property
    def data_bytes(self) -> int:
        return sum(value.weight.stored_bytes for value in self.constants if value.weight is not None)

    @property
    def bytes(self) -> int:
        return sum(map(node_bytes, self.nodes)) + sum(map(constant_bytes, self.constants))


def released(semantics: OpSemantics, replaced: Iterable[Value], kept: Collection[Value] = ()) -> Released:
    """Return what would be dead if `replaced` lost all their readers, and `kept` stayed whatever happens."""
    pinned = semantics.model.pinned
    result = Released()
    uses_left = dict.fromkeys(replaced, 0)
    unused = list(uses_left)

    def is_needed(value: Value) -> bool:
        return value in kept or value in pinned or uses_left.get(value, value.use_count) > 0

    while unused:
        value = unused.pop()
        node = value.producer
        if node is None:
            if value.is_initializer and not value.is_graph_input and not is_needed(value):
                result.constants.append(value)
        elif node not in result.nodes and not any(map(is_needed, node.outputs)) and semantics.is_removable(node):
            result.nodes[node] = None
            for operand in reads(node):
                uses_left[operand] = uses_left.get(operand, operand.use_count) - 1
                if uses_left[operand] == 0:
                    unused.append(operand)
    return result


class SizeBudget:
    """A count of the bytes that folding has added to the file, and its limit."""

    def __init__(self, model: Model, max_growth: int) -> None:
        self.max_growth = max_growth
        self.growth = 0
        self._initializers_are_inputs = model.header.ir_version < 4

    def cost(self, nodes: Iterable[Node], constants: Iterable[Value]) -> int:
        """Return the bytes that new nodes and constants take."""
        size = sum(map(node_bytes, nodes))
        for value in constants:
            size += constant_bytes(value)
            if self._initializers_are_inputs:
                size += name_bytes(value) + 24  # its declaration as an input
            else:
                size += 2
        return size

    def affords(self, growth: int) -> bool:
        return growth <= 0 or self.growth + growth <= self.max_growth
