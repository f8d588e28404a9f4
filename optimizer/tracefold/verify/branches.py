"""Watches which branches of a model's Ifs run, and can send a run down the other one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tracefold.errors import some
from tracefold.ir.attributes import attr, make_attribute
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model
from tracefold.weights.datatypes import DataType

IfPath = tuple[str, ...]  # the names of the Ifs and branches that lead to an If, and then its own
_BRANCHES = ("else_branch", "then_branch")  # by the value of the condition
_NOT_REACHED = 2


def _is_if(node: Node) -> bool:
    return node.op_id == ("", "If", "") and len(node.subgraphs) == 2 and node.inputs[:1] not in ((), (None,))


def find_ifs(nodes: Iterable[Node], path: IfPath = ()) -> Iterator[tuple[IfPath, Node]]:
    """Yield the Ifs among some nodes and inside their branches. Those in the bodies of loops are not watched."""
    for node in filter(_is_if, nodes):
        own = (*path, node.name or node.outputs[0].name)
        yield own, node
        for branch in _BRANCHES:
            yield from find_ifs(attr(node, branch), (*own, branch))


def add_switches(model: Model, first: Iterable[Node], second: Iterable[Node]) -> dict[IfPath, str]:
    """Give each If that both have an input that negates its condition in both. Return the names of those inputs."""
    ours, switches = dict(find_ifs(first)), {}
    for path, node in dict(find_ifs(second)).items():
        if path not in ours:
            continue
        switch = model.declare(Value(model.fresh_name("switch")), DataType.BOOL, ())
        model.graph.add_input(switch)
        switches[path] = switch.name
        for twin in (ours[path], node):
            twin.replace_input(0, _insert(model, twin, "Xor", [twin.inputs[0], switch]))
    return switches


def _insert(model: Model, before: Node, op_type: str, inputs: list[Value | None], **attributes: int) -> Value:
    assert before.graph is not None
    output = Value(model.fresh_name("condition"))
    made = [make_attribute(name, value) for name, value in attributes.items()]
    before.graph.insert_before(before, [Node(op_type, inputs, [output], made)])
    return output


class BranchWatch:
    """Each watched If gets a value in the main graph that tells which branch it took, if any."""

    def __init__(self, model: Model, nodes: Iterable[Node]) -> None:
        self._model = model
        ifs = dict(find_ifs(nodes))
        self._owners = {graph: node for node in ifs.values() for graph in node.subgraphs}
        self.signals = {path: self._signal(node) for path, node in ifs.items()}
        self._taken: set[tuple[IfPath, int]] = set()

    def _signal(self, node: Node) -> Value:
        signal = _insert(self._model, node, "Cast", [node.inputs[0]], to=DataType.INT32)
        while node.graph in self._owners:
            inner, node = node.graph, self._owners[node.graph]
            for branch in node.subgraphs:
                branch.add_output(signal if branch is inner else self._not_reached(branch))
            node.extend_outputs(len(inner.outputs))
            signal = node.outputs[-1]
            signal.rename(self._model.fresh_name("taken"))
        return signal

    def _not_reached(self, branch: Graph) -> Value:
        output = Value(self._model.fresh_name("skipped"))
        branch.extend([Node("Constant", [], [output], [make_attribute("value", np.array(_NOT_REACHED, np.int32))])])
        return output

    def observe(self, results: Mapping[str, Any], names: Mapping[Value, str]) -> list[IfPath]:
        """Note the branches that a run took, and return the Ifs that it reached."""
        taken = {path: int(results[names[signal]].item()) for path, signal in self.signals.items()}
        self._taken.update(taken.items())
        return [path for path, branch in taken.items() if branch != _NOT_REACHED]

    def untaken(self, paths: Collection[IfPath]) -> list[tuple[IfPath, int]]:
        return [(path, branch) for path in paths for branch in (0, 1) if (path, branch) not in self._taken]

    def notes(self) -> list[str]:
        reached = [path for path in self.signals if len(self.untaken([path])) < 2]  # The others are inside these.
        notes = []
        for branch, side in enumerate(("else", "then")):
            if names := [path[-1] for path, missed in self.untaken(reached) if missed == branch]:
                notes.append(f"the {side} branch of the If {some(names)} never ran; pass --inputs that take it")
        return notes
