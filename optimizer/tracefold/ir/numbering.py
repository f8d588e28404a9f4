"""Gives values and nodes the numbers that every log and dump shows."""

from __future__ import annotations

from collections import defaultdict
from itertools import count

from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model


class Numbering:
    """The numbers of a model's values and nodes.

    Numbers never change. Subgraphs follow the whole main graph, and whatever is new takes the next number.
    """

    def __init__(self, model: Model, inputs_first: bool = True) -> None:
        self._values: dict[Value, int] = defaultdict(count().__next__)
        self._nodes: dict[Node, int] = defaultdict(count().__next__)
        graphs = [model.graph]
        for graph in graphs:
            if inputs_first:
                for value in graph.inputs:
                    self.value(value)
            for node in graph:
                self.node(node)
                for operand in (*node.inputs, *node.outputs):
                    if operand is not None and operand.name:
                        self.value(operand)
                graphs += node.subgraphs
            for value in graph.outputs:
                self.value(value)

    def value(self, value: Value) -> int:
        return self._values[value]

    def node(self, node: Node) -> int:
        return self._nodes[node]

    def label(self, node: Node) -> str:
        return f"@{self.node(node)}_{node.op_type}"

    def hand_over(self, old: Value, new: Value) -> None:
        """Let a new value that stands for an old one carry its number."""
        if old in self._values and new not in self._values:
            self._values[new] = self._values[old]
