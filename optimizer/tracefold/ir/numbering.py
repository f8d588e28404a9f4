"""Gives values and nodes the numbers that every log and dump shows."""

from __future__ import annotations

from functools import cached_property

from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model


class Numbering:
    """Numbers never change. Subgraphs follow the whole main graph, and whatever is new takes the next number.

    The order is noted at once. The tables take far more memory, so they are made when a number is first asked for.
    """

    def __init__(self, model: Model, inputs_first: bool = True) -> None:
        self._value_order: list[Value] = []
        self._node_order: list[Node] = []
        self._handed_over: list[tuple[Value, Value]] = []
        graphs = [model.graph]
        for graph in graphs:
            if inputs_first:
                self._value_order += graph.inputs
            for node in graph:
                self._node_order.append(node)
                self._value_order += [value for value in (*node.inputs, *node.outputs) if value and value.name]
                graphs += node.subgraphs
            self._value_order += graph.outputs

    def value(self, value: Value) -> int:
        numbers = self._value_numbers
        if self._handed_over:
            self._settle_handovers()
        if value not in numbers:
            numbers[value] = self._next_value
            self._next_value += 1
        return numbers[value]

    def node(self, node: Node) -> int:
        return self._node_numbers.setdefault(node, len(self._node_numbers))

    def label(self, node: Node) -> str:
        return f"@{self.node(node)}_{node.op_type}"

    def hand_over(self, old: Value, new: Value) -> None:
        """Let a new value that stands for an old one carry its number."""
        self._handed_over.append((old, new))

    @cached_property
    def _value_numbers(self) -> dict[Value, int]:
        numbers = {value: number for number, value in enumerate(dict.fromkeys(self._value_order))}
        self._next_value = len(numbers)
        return numbers

    @cached_property
    def _node_numbers(self) -> dict[Node, int]:
        return {node: number for number, node in enumerate(self._node_order)}

    def _settle_handovers(self) -> None:
        numbers = self._value_numbers
        for old, new in self._handed_over:
            if old in numbers and new not in numbers:
                numbers[new] = numbers[old]
        self._handed_over = []
