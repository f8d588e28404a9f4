"""Finds what a graph holds twice: weights, nodes and sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import onnx_ir as ir

from tracefold.graph import families
from tracefold.graph.edit import lift_constant, move_initializer, redirect, remove_node
from tracefold.graph.query import attribute_key, is_constant_node, name_of, use_count
from tracefold.graph.shapes.dims import static
from tracefold.passes.ledger import name_bytes, node_bytes, respelling_bytes
from tracefold.passes.workspace import Workspace
from tracefold.storage.model import weight_of
from tracefold.storage.weights import Weight


class Sharing:
    def __init__(self, work: Workspace) -> None:
        self.work = work
        self._weights: dict[Hashable, dict[str | None, ir.Value]] = {}
        self._nodes: dict[Hashable, dict[ir.Node, None]] = {}
        self._vectors: dict[Hashable, dict[ir.Node, None]] = {}

    def absorb_constant_nodes(self) -> None:
        """Make initializers of the Constant nodes. Repeats of a small one, which come by the thousand, go at once."""
        work, pinned = self.work, self.work.model.pinned
        first: dict[tuple[Weight, ir.Graph | None], ir.Value] = {}
        merges = work.enabled("duplicate_weight")
        for node in list(filter(is_constant_node, work.position)):
            weight = weight_of(value := node.outputs[0]) if node.outputs else None
            if weight is None or value in pinned:
                continue
            key = (weight, node.graph)
            twin = None if node.inputs or value.is_graph_output() else first.get(key)
            if twin is not None and name_bytes(twin) <= name_bytes(value):
                work.ledger.growth += respelling_bytes(value, twin) - node_bytes(node)
                work.tally.hits["duplicate_weight"] += bool(use_count(value))
                work.forget(node)
                redirect(value, twin)
                remove_node(node)
            elif work.build.view(node):
                work.ledger.growth -= node_bytes(node)
                work.forget(node)
                lift_constant(work.model, value)
                work.new_constants.append(value)
                work.ledger.growth += work.ledger.cost([], [value])
                if merges and use_count(value) and not value.is_graph_output():
                    first[key] = value

    def duplicate_weight(self, value: ir.Value) -> None:
        """Store equal constants once. Only those with equal samples are hashed."""
        work = self.work
        weight = work.shapes.constant(value)
        if weight is None or value.is_graph_output():
            return
        alike = self._weights.setdefault(weight.sample(), {})
        if not weight.is_own_sample and None in alike and (first := work.shapes.constant(alike[None])) is not None:
            alike[first.digest()] = alike.pop(None)
        key = weight.digest() if alike and not weight.is_own_sample else None
        twin = alike.get(key)
        if twin is None or twin is value or not work.holds(twin) or twin.is_graph_output():
            alike[key] = value
            return
        if len(name_of(value)) < len(name_of(twin)) and use_count(value) >= use_count(twin):
            alike[key], twin, value = value, value, twin  # Every reader spells out the name that stays.
        if not work.encloses(twin.graph, value.graph):
            move_initializer(work.model, twin, work.root)
        work.merge("duplicate_weight", value, twin)

    def stored(self, weight: Weight, reader: ir.Node) -> ir.Value | None:
        """Return a small constant that equals `weight`, if there is one that a node can read."""
        twin = self._weights.get(weight.sample(), {}).get(None) if weight.is_own_sample else None
        usable = twin is not None and self.work.holds(twin) and self.work.encloses(twin.graph, reader.graph)
        return twin if usable else None

    def common_subexpression(self, node: ir.Node) -> bool:
        """Compute once what equal nodes compute from the same inputs."""
        if node.op_type in ("Identity", "Constant") or not self.work.standard.is_pure(node):
            return False
        key = _node_key(node)
        twin = self._earlier(self._nodes.setdefault(key, {}), node, key, _node_key)
        if twin is None:
            return False
        pairs = zip(node.outputs, twin.outputs, strict=True)
        return self.work.replace("common_subexpression", {old: new for old, new in pairs if use_count(old)})

    def shared_size(self, node: ir.Node) -> bool:
        """Compute each dynamic size and shape vector once, however it was arrived at."""
        key = self._vector_key(node)
        if key is None:
            return False
        twin = self._earlier(self._vectors.setdefault(key, {}), node, key, self._vector_key)
        return twin is not None and self.work.replace("shared_size", {node.outputs[0]: twin.outputs[0]})

    def vector_before(self, node: ir.Node, key: Hashable) -> ir.Value | None:
        """Return a value that `node` could read and whose facts are `key`."""
        for other in self._vectors.get(key, ()):
            if other in self.work.position and self.work.precedes(other, node) and self._vector_key(other) == key:
                return other.outputs[0]
        return None

    def _vector_key(self, node: ir.Node) -> Hashable:
        facts = self.work.shapes[node.outputs[0]]
        if facts.values is None or None in facts.values or static(facts.values) is not None:
            return None
        return None if node.op_type == "Identity" else facts

    def _earlier(
        self, peers: dict[ir.Node, None], node: ir.Node, key: Hashable, key_of: Callable[[ir.Node], Hashable]
    ) -> ir.Node | None:
        """Return a peer that `node` can read, or else enter `node` and queue the peers that can read it."""
        work = self.work
        for other in list(peers):
            if other is node:
                continue
            if other not in work.position or key_of(other) != key:
                del peers[other]
            elif work.precedes(other, node):
                return other
            elif work.precedes(node, other):
                work.push(other)
        peers[node] = None
        return None


def _node_key(node: ir.Node) -> Hashable:
    inputs = [id(value) for value in node.inputs]
    if node.op_type in families.COMMUTATIVE and not node.domain:
        inputs.sort()
    while inputs and inputs[-1] == id(None):
        inputs.pop()
    outputs = len(node.outputs) == 1 or tuple(bool(value.name) for value in node.outputs)
    return (node.op_type, node.domain, node.overload, outputs, attribute_key(node), *inputs)
