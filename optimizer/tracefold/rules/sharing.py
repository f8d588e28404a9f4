"""What a graph holds twice: weights, sizes and nodes."""

from __future__ import annotations

from collections.abc import Hashable

from tracefold.ir import traits
from tracefold.ir.attributes import attribute_key
from tracefold.ir.edit import move_initializer
from tracefold.ir.graph import Graph, Node, Value
from tracefold.rewrite.budget import SLACK, name_bytes
from tracefold.rewrite.duplicates import NodeIndex
from tracefold.rewrite.rule import GraphRule
from tracefold.rewrite.workspace import Workspace
from tracefold.shapes.facts import FLOATS, known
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


class TiedTable(GraphRule):
    """Store a table once if a product reads a transposed copy of it. Runtimes transpose it as they load the model."""

    name = "tied_table"

    def __init__(self, work: Workspace) -> None:
        super().__init__(work)
        self._tables: dict[tuple[int, ...], dict[Value, None]] = {}  # by the dims of their transposes

    def visit(self, node: Node) -> bool:
        work, b = self.work, self.work.build
        if node.op_type not in ("Gather", "MatMul", "Gemm") or work.settings.pool or not (op := b.view(node)):
            return False
        stored = op[0] if op.type == "Gather" else op[1]
        weight = op.constant_of(stored)
        if weight is None or weight.dtype not in FLOATS or len(weight.dims) != 2 or weight.nbytes <= SLACK:
            return False
        if op.type == "Gather":
            self._tables.setdefault(weight.dims[::-1], {})[stored] = None
            return False
        for table in self._tables.get(weight.dims, ()):
            is_in_reach = work.holds(table) and work.queue.encloses(table.graph, node.graph)
            if is_in_reach and table is not stored and weight.is_transpose_of(known(table.weight)):
                product = b.again(op, op[0], b.Transpose(table, perm=[1, 0]), op.get(2))
                return work.replace(self.name, {op.out: product})
        return False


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
