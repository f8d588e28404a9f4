"""Keeps account of how much folding has grown the file."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from tracefold.graph.query import name_of, reads, use_count
from tracefold.graph.schemas import Standard
from tracefold.storage.model import Model, weight_of
from tracefold.storage.weights import Weight

SLACK = 1024  # what one chain of constants may store beyond what it frees


def name_bytes(value: ir.Value | None) -> int:
    return 2 if value is None else 2 + len(name_of(value).encode())


def respelling_bytes(old: ir.Value, new: ir.Value | None) -> int:
    """Return what it adds if every reader of one value names another."""
    return (name_bytes(new) - name_bytes(old)) * use_count(old)


def constant_bytes(value: ir.Value) -> int:
    weight = weight_of(value)
    return name_bytes(value) + (0 if weight is None else _tensor_bytes(weight))


def _tensor_bytes(weight: Weight) -> int:
    return 6 + 2 * len(weight.dims) + weight.stored_bytes


def node_bytes(node: ir.Node) -> int:
    """Estimate a node's size in a file, without its doc string and metadata."""
    size = 4 + len(node.op_type) + len(node.name or "") + sum(map(name_bytes, (*node.inputs, *node.outputs)))
    return size + sum(map(attribute_bytes, node.attributes.data.values()))


def attribute_bytes(attribute: ir.Attr) -> int:
    value, size = attribute.value, 7 + len(attribute.name)
    if isinstance(value, Weight):
        return size + _tensor_bytes(value)
    if attribute.type == ir.AttributeType.GRAPH and value is not None:
        return size + graph_bytes(value)
    return size + (2 * len(value) if isinstance(value, tuple) else len(value) if isinstance(value, str) else 2)


def graph_bytes(graph: ir.Graph) -> int:
    return sum(map(node_bytes, graph)) + sum(map(constant_bytes, graph.initializers.values()))


@dataclass
class Released:
    """What nothing would read any more."""

    nodes: dict[ir.Node, None] = field(default_factory=dict)
    constants: list[ir.Value] = field(default_factory=list)

    @property
    def data_bytes(self) -> int:
        return sum(weight.stored_bytes for value in self.constants if (weight := weight_of(value)))

    @property
    def bytes(self) -> int:
        return sum(map(node_bytes, self.nodes)) + sum(map(constant_bytes, self.constants))


def released(standard: Standard, replaced: Iterable[ir.Value], kept: Collection[ir.Value] = ()) -> Released:
    """Work out what would go if `replaced` lost all their readers, and `kept` stayed whatever happens."""
    pinned, result = standard.model.pinned, Released()
    left = dict.fromkeys(replaced, 0)
    stack = list(left)

    def needed(value: ir.Value) -> bool:
        return value in kept or value in pinned or left.get(value, use_count(value)) > 0

    while stack:
        value = stack.pop()
        node = value.producer()
        if node is None:
            if value.is_initializer() and not value.is_graph_input() and not needed(value):
                result.constants.append(value)
        elif node not in result.nodes and not any(map(needed, node.outputs)) and standard.is_removable(node):
            result.nodes[node] = None
            for operand in reads(node):
                left[operand] = left.get(operand, use_count(operand)) - 1
                if not left[operand]:
                    stack.append(operand)
    return result


class Ledger:
    def __init__(self, model: Model, max_growth: int) -> None:
        self.max_growth = max_growth
        self.growth = 0
        self._listed = model.header.ir_version < 4  # Each initializer is then declared as an input too.

    def cost(self, nodes: Iterable[ir.Node], constants: Iterable[ir.Value]) -> int:
        extra = sum(name_bytes(value) + 24 if self._listed else 2 for value in constants)
        return sum(map(node_bytes, nodes)) + sum(map(constant_bytes, constants)) + extra

    def affords(self, growth: int) -> bool:
        return growth <= 0 or self.growth + growth <= self.max_growth
