"""Finds what a graph holds twice: weights, nodes and sizes."""

from __future__ import annotations

import struct
from collections.abc import Hashable
from typing import Any

import onnx_ir as ir

from tracefold.graph import families
from tracefold.graph.edit import add_initializer
from tracefold.graph.query import name_of, use_count
from tracefold.graph.shapes.dims import static
from tracefold.passes.workspace import Workspace
from tracefold.storage.model import subgraphs
from tracefold.storage.weights import Weight


class Sharing:
    def __init__(self, work: Workspace) -> None:
        self.work = work
        self._weights: dict[Hashable, dict[str | None, ir.Value]] = {}
        self._nodes: dict[Hashable, dict[ir.Node, None]] = {}
        self._vectors: dict[Hashable, dict[ir.Node, None]] = {}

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
            assert twin.graph is not None
            del twin.graph.initializers[name_of(twin)]
            add_initializer(work.model, work.root, twin)
        work.merge("duplicate_weight", value, twin)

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

    def _earlier(self, peers: dict[ir.Node, None], node: ir.Node, key: Hashable, key_of: Any) -> ir.Node | None:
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
    attributes = node.attributes.data
    if not attributes:
        return (node.op_identifier(), outputs, *inputs)
    if subgraphs(node):
        return node  # Bodies are not compared.
    settings = tuple((name, _attribute_key(attributes[name].value)) for name in sorted(attributes))
    return (node.op_identifier(), outputs, settings, *inputs)


def _attribute_key(value: Any) -> Hashable:
    if isinstance(value, float):
        return struct.pack("f", value)  # 0.0 == -0.0
    if isinstance(value, tuple):
        return tuple(map(_attribute_key, value)) if value and isinstance(value[0], float) else value
    if isinstance(value, Weight):
        return (value.dtype, value.dims, value.digest())
    return value if isinstance(value, int | str) else value.SerializeToString()
