"""Lists what each node of a model reads, by number, so that an outline can be matched with another."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tracefold.fingerprint.outline import Vertex
from tracefold.ir.graph import Graph, Node, OpId, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.numbering import Numbering
from tracefold.ir.query import module_path

_DOTTED_NAME = re.compile(r"([^/:]+)\.[A-Za-z_]\w*")  # such as `encoder.dense.bias`


def op_name(op: OpId) -> str:
    return ".".join(filter(None, op))


def module_of_weight(name: str) -> str:
    dotted = _DOTTED_NAME.fullmatch(name)
    return dotted[1] if dotted else ""


def _named_subgraphs(node: Node) -> dict[str, Graph]:
    found = {}
    for name, attribute in node.attributes.items() if node.subgraphs else ():
        if isinstance(attribute.value, Graph):
            found[name] = attribute.value
        elif isinstance(attribute.value, tuple):
            found |= {f"{name}[{index}]": item for index, item in enumerate(attribute.value) if isinstance(item, Graph)}
    return found


def _operands(node: Node) -> dict[str, Value]:
    """Return a node's inputs and the outputs of its subgraphs, by port."""
    operands = {f"input {index}": value for index, value in enumerate(node.inputs) if value is not None}
    for name, graph in _named_subgraphs(node).items():
        operands |= {f"{name} output {index}": value for index, value in enumerate(graph.outputs)}
    return operands


class Wiring:
    """A model's vertices: its nodes in canonical order, then its inputs and outputs, then the rest."""

    def __init__(self, model: Model, nodes: Sequence[Node], constants: Sequence[Value]) -> None:
        self.numbering = Numbering(model)
        self.vertices: list[Vertex] = []
        self.operands: list[dict[str, Value]] = []  # of each vertex
        self._slots = {value: slot for slot, value in enumerate(constants)}
        self._sources: dict[Value, tuple[int, int]] = {}
        scopes = _scopes(model, self.numbering)
        for node in nodes:
            self._add_node(node, scopes.get(node.graph, ""))
        for value in model.graph.inputs:
            self._add_leaf("<input>", value)
        for value in model.graph.outputs:
            self._add("<output>", value.name, {"": value})
        for identifier, function in sorted(model.functions.items()):
            results = {f"output {index}": value for index, value in enumerate(function.graph.outputs)}
            self._add("<function>", op_name(identifier), results)
        for index in range(len(self.vertices)):
            self._connect(self.vertices[index], self.operands[index])

    def _add(self, op: str, name: str, operands: dict[str, Value], module: str = "", scope: str = "") -> None:
        self.vertices.append(Vertex(op, name, module, scope, reads={}, constants={}))
        self.operands.append(operands)

    def _add_node(self, node: Node, scope: str) -> None:
        self._sources |= {value: (len(self.vertices), index) for index, value in enumerate(node.outputs)}
        operands = _operands(node)
        of_weights = (module_of_weight(value.name) for value in operands.values() if value.is_initializer)
        module = module_path(node) or next(filter(None, of_weights), "")
        name = node.name or next((value.name for value in node.outputs), "")
        self._add(op_name(node.op_id), name, operands, module, scope)

    def _add_leaf(self, op: str, value: Value) -> None:
        self._sources[value] = (len(self.vertices), 0)
        self._add(op, value.name, {})
        if value in self._slots:
            self.vertices[-1].constants["the default"] = self._slots[value]

    def _connect(self, vertex: Vertex, operands: dict[str, Value]) -> None:
        for port, value in operands.items():
            if value not in self._sources:
                if value.is_graph_input and value.graph is not None:
                    self._add_leaf(f"<argument {value.graph.inputs.index(value)}>", value)
                elif value not in self._slots:
                    self._add_leaf("<sparse tensor>", value)
            if value in self._sources:
                vertex.reads[port] = self._sources[value]
            else:
                vertex.constants[port] = self._slots[value]


def _scopes(model: Model, numbering: Numbering) -> dict[Graph | None, str]:
    """Return the words for each graph but the main one."""
    scopes: dict[Graph | None, str] = {
        each.graph: f"the function {op_name(key)}" for key, each in model.functions.items()
    }
    for root in model.roots():
        for node in all_nodes(root):
            for name, graph in _named_subgraphs(node).items():
                scopes[graph] = f"the {name} of {numbering.label(node)}"
    return scopes
