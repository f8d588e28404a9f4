"""What a graph holds twice: weights, sizes and nodes."""

from __future__ import annotations

from collections.abc import Hashable

from tracefold.ir import traits
from tracefold.ir.attributes import attribute_key
from tracefold.ir.edit import move_initializer
from tracefold.ir.graph import Graph, Node, Value
from tracefold.rewrite.budget import name_bytes
from tracefold.rewrite.duplicates import NodeIndex
from tracefold.rewrite.rule import GraphRule
from tracefold.rewrite.workspace import Workspace
from tracefold.weights.weight import Weight


class DuplicateWeight(GraphRule):
    """Store equal constants once."""

    name = "duplicate_weight"

    def start(self) -> None:
        """Merge the Constant nodes that the decoder gave the same `Weight`. Exporters write those by the thousand."""
        first: dict[tuple[Weight | None, Graph | None], Value] = {}
        for node in self.work.constant_nodes():
            value = node.outputs[0]
            if value.is_graph_output:
                continue
            key = (value.weight, node.graph)
            twin = first.get(key)
            if twin is not None and not node.inputs and name_bytes(twin) <= name_bytes(value):
                self.work.merge_constant(self.name, value, twin)
            elif value.use_count and self.work.build.view(node):
                first[key] = value

    def visit_constant(self, value: Value) -> None:
        work = self.work
        weight = work.shapes.constant(value)
        if weight is None or value.is_graph_output:
            return
        alike = work.weights.setdefault(weight.sample(), {})
        key = self._key_among(alike, weight)
        twin = alike.get(key)
        if twin is None or twin is value or not work.holds(twin) or twin.is_graph_output:
            alike[key] = value
            return
        if len(value.name) < len(twin.name) and value.use_count >= twin.use_count:
            twin, value = value, twin  # Every reader spells out the name that stays.
            alike[key] = twin
        if not work.queue.encloses(twin.graph, value.graph):
            move_initializer(work.model, twin, work.root)
        work.merge_constant(self.name, value, twin)

    def _key_among(self, alike: dict[str | None, Value], weight: Weight) -> str | None:
        """Return a weight's key among those with its sample. Weights are hashed only once there are two of them."""
        if weight.is_own_sample or not alike:
            return None
        if None in alike:
            first = self.work.shapes.constant(alike[None])
            if first is not None:
                alike[first.digest()] = alike.pop(None)
        return weight.digest()


class SharedSize(GraphRule):
    """Compute each dynamic size and shape vector once, however it was arrived at."""

    name = "shared_size"

    def visit(self, node: Node) -> bool:
        index = self.work.size_vectors
        key = index.key_of(node)
        if key is None:
            return False
        twin = index.earlier_duplicate(node, key)
        if twin is None:
            return False
        return self.work.replace(self.name, {node.outputs[0]: twin.outputs[0]})


class CommonSubexpression(GraphRule):
    """Compute once what equal nodes compute from the same inputs."""

    name = "common_subexpression"

    def __init__(self, work: Workspace) -> None:
        super().__init__(work)
        self._index = NodeIndex(work.queue, _computation_key)

    def visit(self, node: Node) -> bool:
        if node.op_type in ("Identity", "Constant") or not self.work.semantics.is_pure(node):
            return False
        twin = self._index.earlier_duplicate(node, _computation_key(node))
        if twin is None:
            return False
        pairs = zip(node.outputs, twin.outputs, strict=True)
        return self.work.replace(self.name, {old: new for old, new in pairs if old.use_count})


def _computation_key(node: Node) -> Hashable:
    inputs = [id(value) for value in node.inputs]
    if node.op_type in traits.COMMUTATIVE and not node.domain:
        inputs.sort()
    while inputs and inputs[-1] == id(None):
        inputs.pop()
    wanted_outputs = None
    if len(node.outputs) != 1:  # Optional outputs that are left out have no name.
        wanted_outputs = tuple(bool(value.name) for value in node.outputs)
    return (node.op_type, node.domain, node.overload, wanted_outputs, attribute_key(node), *inputs)
