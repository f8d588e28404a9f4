"""A model in memory: onnx-ir graphs, and beside them what those graphs cannot hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from tracefold.storage.spans import Payload, Spill, spill_for_model
from tracefold.storage.weights import Weight

FunctionId = tuple[str, str, str]
_GRAPH_KINDS = frozenset([ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS])


@dataclass(eq=False)
class Model:
    """Nodes keep the protos they were read from, so only a node's inputs and subgraphs may be edited in place.

    Graphs are always in topological order. The weights of IR version 3 are not among the graph's inputs.
    """

    header: onnx.ModelProto  # every field but the graph and the functions
    opsets: dict[str, int]
    graph: ir.Graph = field(init=False)
    functions: dict[FunctionId, ir.Function] = field(default_factory=dict)
    label: str = "<model>"
    external: bool = False
    payloads: list[Payload] = field(default_factory=list)  # what markers in the kept protos index
    spill: Spill = field(default_factory=spill_for_model)
    declared: dict[ir.Value, onnx.ValueInfoProto] = field(default_factory=dict)
    sparse: dict[ir.Value, onnx.SparseTensorProto] = field(default_factory=dict)
    node_protos: dict[ir.Node, onnx.NodeProto] = field(default_factory=dict)
    graph_headers: dict[ir.Graph, onnx.GraphProto] = field(default_factory=dict)
    function_headers: dict[FunctionId, onnx.FunctionProto] = field(default_factory=dict)
    # Values that keep their name, stay in the graph and are never read as constants.
    pinned: set[ir.Value] = field(default_factory=set)
    _names: set[str] | None = None
    _suffixes: dict[str, int] = field(default_factory=dict)
    _outputs: dict[str | None, int] = field(default_factory=dict)

    @property
    def opset(self) -> int:
        return self.opsets.get("", 0)

    def roots(self) -> list[ir.Graph]:
        """Return the graphs that no node owns: the main graph and the bodies of functions."""
        return [self.graph, *(function.graph for function in self.functions.values())]

    def fresh_name(self, stem: str) -> str:
        """Return `stem`, with a suffix if the model has ever had a value of that name."""
        if self._names is None:
            self._names = {value.name or "" for root in self.roots() for value in all_values(root)}
        name = stem
        while name in self._names:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._names.add(name)
        return name

    def output_index(self, graph: ir.Graph, value: ir.Value) -> int:
        """Return a place of a graph's output. A step has thousands, so they are not searched each time."""
        index = self._outputs.get(value.name, len(graph.outputs))
        if index >= len(graph.outputs) or graph.outputs[index] is not value:
            self._outputs.update((output.name, place) for place, output in enumerate(graph.outputs))
            index = graph.outputs.index(value)
        return index

    def declare(self, value: ir.Value, dtype: ir.DataType, shape: Sequence[int | str | None] | None) -> ir.Value:
        self.declared[value] = onnx.helper.make_tensor_value_info(value.name or "", dtype, shape)
        return value


def plain_domain(domain: str) -> str:
    """The default domain has two spellings."""
    return "" if domain == "ai.onnx" else domain


def weight_of(value: ir.Value) -> Weight | None:
    """Return the tensor stored for a value: an initializer, an input's default or a Constant's output."""
    weight: object = value.const_value
    return weight if isinstance(weight, Weight) else None


def set_weight(value: ir.Value, weight: Weight | None) -> ir.Value:
    value.const_value = weight  # type: ignore[assignment]  # onnx-ir asks no more of it than a name
    return value


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type in _GRAPH_KINDS and (value := attribute.value) is not None:
            graphs += value if isinstance(value, tuple) else [value]
    return graphs


def all_nodes(graph: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Yield the nodes of a graph and its subgraphs; a node comes after those of its subgraphs."""
    for node in graph:
        if node.attributes.data:
            for inner in subgraphs(node):
                yield from all_nodes(inner)
        yield node


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    return [graph, *(inner for node in all_nodes(graph) for inner in subgraphs(node))]


def all_values(root: ir.Graph) -> Iterator[ir.Value]:
    for graph in all_graphs(root):
        yield from graph.inputs
        yield from (value for value in graph.initializers.values() if not value.is_graph_input())
        for node in graph:
            yield from node.outputs
