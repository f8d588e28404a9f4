"""Watches which branches of a model's Ifs run, and can send a run down the other one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tracefold.errors import some
from tracefold.ir.attributes import attr, make_attribute
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.weights.datatypes import DataType

IfPath = tuple[str, ...]  # the names of the nodes and subgraphs that lead to an If, and then its own
_BRANCHES = ("else_branch", "then_branch")  # by the value of the condition


def _is_if(node: Node) -> bool:
    return node.op_id == ("", "If", "") and len(node.subgraphs) == 2 and node.inputs[:1] not in ((), (None,))


def _subgraphs(node: Node) -> dict[str, Graph]:
    """Return the branches of an If, or the body of a Loop or a Scan, by the name of the attribute."""
    if _is_if(node):
        return {branch: attr(node, branch) for branch in _BRANCHES}
    if node.op_id in (("", "Loop", ""), ("", "Scan", "")) and len(node.subgraphs) == 1:
        return {"body": node.subgraphs[0]}
    return {}


def find_ifs(nodes: Iterable[Node], path: IfPath = ()) -> Iterator[tuple[IfPath, Node]]:
    """Yield the Ifs among some nodes, also inside their branches and loops."""
    for node in nodes:
        for name, graph in _subgraphs(node).items():
            own = (*path, node.name or node.outputs[0].name)
            if name == _BRANCHES[0]:
                yield own, node
            yield from find_ifs(graph, (*own, name))


def add_switches(model: Model, first: Iterable[Node], second: Iterable[Node]) -> dict[IfPath, str]:
    """Give each If that both have an input that negates its condition in both. Return the names of those inputs."""
    ours, switches = dict(find_ifs(first)), {}
    for path, node in dict(find_ifs(second)).items():
        if path not in ours:
            continue
        switch = model.declare(Value(model.fresh_name("switch")), DataType.BOOL, ())
        model.graph.add_input(switch)
        switches[path] = switch.name
        for counterpart in (ours[path], node):
            counterpart.replace_input(0, _insert(model, counterpart, "Xor", [counterpart.inputs[0], switch]))
    return switches


def _insert(model: Model, before: Node, op_type: str, inputs: list[Value | None], **attributes: int) -> Value:
    assert before.graph is not None
    output = Value(model.fresh_name("condition"))
    made = [make_attribute(name, value) for name, value in attributes.items()]
    before.graph.insert_before(before, [Node(op_type, inputs, [output], made)])
    return output


class BranchWatch:
    """Records which branches run. Each branch gets a counter, which is passed out to the main graph."""

    def __init__(self, model: Model, nodes: Collection[Node]) -> None:
        self._model = model
        ifs = dict(find_ifs(nodes))
        self._owners = {graph: node for node in all_nodes(nodes) for graph in node.subgraphs}
        self.counters = {(path, branch): self._counter(node, branch) for path, node in ifs.items() for branch in (0, 1)}
        self._taken: set[tuple[IfPath, int]] = set()

    def _counter(self, node: Node, branch: int) -> Value:
        """Return a scalar of the main graph that tells how often an If took a branch."""
        condition = node.inputs[0] if branch else _insert(self._model, node, "Not", [node.inputs[0]])
        count = _insert(self._model, node, "Cast", [condition], to=DataType.FLOAT)
        while True:
            assert node.graph is not None
            graph, total = node.graph, Value(self._model.fresh_name("taken"))
            graph.insert_after(node, [Node("ReduceSum", [count], [total], [make_attribute("keepdims", 0)])])
            if graph not in self._owners:
                return total
            node = self._owners[graph]
            count = self._passed_out(total, graph, node)

    def _passed_out(self, count: Value, inner: Graph, owner: Node) -> Value:
        """Return a new output of a subgraph's owner that holds a count. A loop gives one for each trip."""
        for graph in owner.subgraphs:
            graph.add_output(count if graph is inner else self._zero(graph))
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in owner.attributes:
                owner.set_attribute(make_attribute(name, [*attr(owner, name), 0]))
        owner.extend_outputs(len(inner.outputs) - (owner.op_type == "Loop"))  # A Loop's body also gives a condition.
        owner.outputs[-1].rename(self._model.fresh_name("taken"))
        return owner.outputs[-1]

    def _zero(self, graph: Graph) -> Value:
        output = Value(self._model.fresh_name("skipped"))
        graph.extend([Node("Constant", [], [output], [make_attribute("value", np.zeros((), np.float32))])])
        return output

    def observe(self, results: Mapping[str, Any], names: Mapping[Value, str]) -> list[IfPath]:
        """Record the branches that a run took, and return the Ifs that it reached."""
        taken = [key for key, counter in self.counters.items() if results[names[counter]].item()]
        self._taken.update(taken)
        return list(dict.fromkeys(path for path, _ in taken))

    def untaken(self, paths: Collection[IfPath]) -> list[tuple[IfPath, int]]:
        return [(path, branch) for path in paths for branch in (0, 1) if (path, branch) not in self._taken]

    def notes(self) -> list[str]:
        reached = sorted({path for path, _ in self._taken})  # The others are inside these, or in a loop without trips.
        notes = []
        for branch, side in enumerate(("else", "then")):
            if names := [path[-1] for path, missed in self.untaken(reached) if missed == branch]:
                notes.append(f"the {side} branch of the If {some(names)} never ran; pass --inputs that take it")
        return notes
