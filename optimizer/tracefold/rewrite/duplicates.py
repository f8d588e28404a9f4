"""Indexes that find what a graph holds twice: nodes, size vectors and weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from tracefold.ir.graph import Node, Value
from tracefold.rewrite.worklist import Worklist
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.dims import static

# A weight's sample -> its digest, or None for the only weight so far with that sample -> the constant that holds it.
WeightIndex = dict[Hashable, dict[str | None, Value]]


class NodeIndex:
    """An index of nodes by a key. A key may change and a node may go, so entries are checked when they are used."""

    def __init__(self, queue: Worklist, key_of: Callable[[Node], Hashable]) -> None:
        self.key_of = key_of
        self.queue = queue
        self._nodes: dict[int, tuple[Node, ...]] = {}  # by the key's hash, as the keys would take far more memory

    def visible(self, key: Hashable, reader: Node) -> Node | None:
        """Return a node with this key whose outputs another node can read."""
        for other in self._nodes.get(hash(key), ()):
            if other in self.queue.position and self.queue.precedes(other, reader) and self.key_of(other) == key:
                return other
        return None

    def earlier_duplicate(self, node: Node, key: Hashable) -> Node | None:
        """Return a duplicate that `node` can read, or else enter `node` and queue the duplicates that can read it."""
        queue, slot = self.queue, hash(key)
        kept: list[Node] = []
        for other in self._nodes.get(slot, ()):
            if other is node:
                kept.append(node)
            elif other in queue.position and hash(other_key := self.key_of(other)) == slot:
                kept.append(other)
                if other_key == key and queue.precedes(other, node):
                    return other
                if other_key == key and queue.precedes(node, other):
                    queue.push(other)
        if node not in kept:
            kept.append(node)
        self._nodes[slot] = tuple(kept)
        return None


def size_vector_key(shapes: ShapeAnalysis, node: Node) -> Hashable:
    """Return the facts of a node's output if that is a known vector with dynamic sizes, and otherwise None."""
    facts = shapes[node.outputs[0]]
    if facts.values is None or None in facts.values or static(facts.values) is not None or node.op_type == "Identity":
        return None
    return facts
