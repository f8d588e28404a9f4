"""A model in memory: its graphs, and beside them what is declared about their values."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx

from tracefold.ir.graph import Function, Graph, Node, OpId, Value
from tracefold.weights.datatypes import DataType
from tracefold.weights.spans import Payload, Spill, spill_for_model


@dataclass(eq=False)
class Model:
    """An ONNX model.

    Graphs are always in topological order. The weights of IR version 3 are not among the graph's inputs.
    """

    header: onnx.ModelProto  # every field but the graph and the functions
    opsets: dict[str, int]
    graph: Graph = field(init=False)
    functions: dict[OpId, Function] = field(default_factory=dict)
    label: str = "<model>"
    external: bool = False
    payloads: list[Payload] = field(default_factory=list)  # what markers in the kept protos index
    spill: Spill = field(default_factory=spill_for_model)
    declared: dict[Value, onnx.ValueInfoProto] = field(default_factory=dict)
    sparse: dict[Value, onnx.SparseTensorProto] = field(default_factory=dict)
    graph_headers: dict[Graph, onnx.GraphProto] = field(default_factory=dict)
    function_headers: dict[OpId, onnx.FunctionProto] = field(default_factory=dict)
    # Values that keep their name, stay in the graph and are never read as constants.
    pinned: set[Value] = field(default_factory=set)
    _names: set[str] | None = None
    _suffixes: dict[str, int] = field(default_factory=dict)

    @property
    def opset(self) -> int:
        return self.opsets.get("", 0)

    def opsets_of(self, root: Graph) -> dict[str, int]:
        """Return the opsets of the main graph, or those that a function imports for its body."""
        if root is self.graph:
            return self.opsets
        return root.opset_imports

    def roots(self) -> list[Graph]:
        """Return the graphs that no node owns: the main graph and the bodies of functions."""
        return [self.graph, *(function.graph for function in self.functions.values())]

    def reserve_names(self) -> set[str]:
        """Return the names that no new value may take. They stay taken when their values go."""
        if self._names is None:
            self._names = {value.name for root in self.roots() for value in all_values(root)}
        return self._names

    def fresh_name(self, stem: str) -> str:
        """Return `stem`, with a suffix if that name is taken."""
        name, taken = stem, self.reserve_names()
        while name in taken:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        taken.add(name)
        return name

    def declare(self, value: Value, dtype: DataType, shape: Sequence[int | str | None] | None) -> Value:
        self.declared[value] = onnx.helper.make_tensor_value_info(value.name, dtype, shape)
        return value

    def edit_declaration(self, value: Value) -> onnx.ValueInfoProto:
        """Return a value's declaration as a copy of its own, since other values or the caller may share it."""
        info = onnx.ValueInfoProto()
        info.CopyFrom(self.declared[value])
        self.declared[value] = info
        return info


def plain_domain(domain: str) -> str:
    """Return a domain's name, with "" for both spellings of the default domain."""
    if domain == "ai.onnx":
        return ""
    return domain


def unused_name(stem: str, taken: Container[str]) -> str:
    """Return `stem`, with a suffix if that is taken."""
    name, suffix = stem, 0
    while name in taken:
        suffix += 1
        name = f"{stem}_{suffix}"
    return name


def all_nodes(graph: Iterable[Node]) -> Iterator[Node]:
    """Yield the nodes of a graph and its subgraphs; a node comes after those of its subgraphs."""
    for node in graph:
        for inner in node.subgraphs:
            yield from all_nodes(inner)
        yield node


def all_graphs(graph: Graph) -> list[Graph]:
    return [graph, *(inner for node in all_nodes(graph) for inner in node.subgraphs)]


def all_values(root: Graph) -> Iterator[Value]:
    for graph in all_graphs(root):
        yield from graph.inputs
        yield from (value for value in graph.initializers.values() if not value.is_graph_input)
        for node in graph:
            yield from node.outputs
