"""Values, nodes and graphs.

Each value knows its producer and its readers, and edits go through methods that keep that true. Fields are plain
slots, as passes read them millions of times and a large model has hundreds of thousands of these objects.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import onnx

from tracefold.weights.weight import Weight

OpId = tuple[str, str, str]  # a domain, the name of an op or a function, and an overload


class AttributeType(IntEnum):
    """The names and numbers of `onnx.AttributeProto.AttributeType`."""

    UNDEFINED = 0
    FLOAT = 1
    INT = 2
    STRING = 3
    TENSOR = 4
    GRAPH = 5
    FLOATS = 6
    INTS = 7
    STRINGS = 8
    TENSORS = 9
    GRAPHS = 10
    SPARSE_TENSOR = 11
    SPARSE_TENSORS = 12
    TYPE_PROTO = 13
    TYPE_PROTOS = 14


class Attr(NamedTuple):
    """A node's attribute.

    A list is a tuple, and a tensor is a `Weight`. The rarer kinds are UNDEFINED, with their proto as the value.
    """

    name: str
    type: AttributeType
    value: Any
    ref_attr_name: str = ""  # In a function, the attribute of its call that this one stands for.


_NO_ATTRIBUTES: Mapping[str, Attr] = {}
_FEW_READERS = 8


class Value:
    """An input, a constant or a node's output. An optional output that is left out has no name."""

    __slots__ = (
        "_owner",
        "_readers",
        "_reads",
        "is_graph_input",
        "is_graph_output",
        "is_initializer",
        "name",
        "producer",
        "weight",
    )

    def __init__(self, name: str = "", weight: Weight | None = None) -> None:
        self.name = name
        self.weight = weight  # of an initializer, of an input's default, or of a Constant node's output
        self.producer: Node | None = None
        self.is_graph_input = self.is_graph_output = self.is_initializer = False
        self._owner: Graph | None = None  # the graph that has it as an input, an output or an initializer
        # Most values have a reader or two, for which a tuple takes a quarter of the memory of a dict.
        self._readers: tuple[Node, ...] | dict[Node, None] = ()
        self._reads = 0

    def __repr__(self) -> str:
        return f"Value({self.name!r})"

    @property
    def graph(self) -> Graph | None:
        if self._owner is None and self.producer is not None:
            return self.producer.graph
        return self._owner

    @property
    def use_count(self) -> int:
        """Count the node inputs that are this value. Being a graph output counts as one more."""
        return self._reads + 1 if self.is_graph_output else self._reads

    def readers(self) -> list[Node]:
        return list(self._readers)

    def uses(self) -> list[tuple[Node, int]]:
        """Return each reader with the index of the input at which it reads."""
        return [(node, index) for node in self._readers for index, value in enumerate(node.inputs) if value is self]

    def redirect_to(self, other: Value) -> None:
        """Make the nodes that read this value read another."""
        readers, reads = self._readers, self._reads
        self._readers, self._reads = (), 0
        for node in readers:
            inputs, index = list(node.inputs), -1
            for _ in range(inputs.count(self)):  # A Concat may have thousands of inputs, so they are searched in C.
                index = inputs.index(self, index + 1)
                inputs[index] = other
            node.inputs = tuple(inputs)
            other._add_reader(node)
        other._reads += reads

    def rename(self, name: str) -> None:
        """Set the name, also where it is the key of an initializer."""
        if self.is_initializer and name != self.name:
            assert self._owner is not None and name not in self._owner.initializers
            self._owner.initializers[name] = self._owner.initializers.pop(self.name)
        self.name = name

    def _add_reader(self, node: Node) -> None:
        readers = self._readers
        if isinstance(readers, dict):
            readers[node] = None
        elif len(readers) >= _FEW_READERS:
            self._readers = dict.fromkeys((*readers, node))
        elif node not in readers:
            self._readers = (*readers, node)

    def _remove_reader(self, node: Node) -> None:
        readers = self._readers
        if isinstance(readers, dict):
            readers.pop(node, None)
        elif node in readers:
            place = readers.index(node)
            self._readers = readers[:place] + readers[place + 1 :]

    def _leave_owner(self) -> None:
        if not (self.is_graph_input or self.is_graph_output or self.is_initializer):
            self._owner = None


class Node:
    """One op in a graph.

    `proto` is what the node was read from, and is written back with whatever no pass understands. A proto without an op
    type lends only its doc string and metadata.
    """

    __slots__ = (
        "_is_reading",
        "_next",
        "_previous",
        "attributes",
        "domain",
        "graph",
        "inputs",
        "name",
        "op_type",
        "outputs",
        "overload",
        "proto",
        "subgraphs",
    )

    def __init__(
        self,
        op_type: str,
        inputs: Iterable[Value | None],
        outputs: Iterable[Value],
        attributes: Sequence[Attr] = (),
        *,
        domain: str = "",
        overload: str = "",
        name: str = "",
    ) -> None:
        self.op_type, self.domain, self.overload, self.name = op_type, domain, overload, name
        self.proto: onnx.NodeProto | None = None
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.attributes = _NO_ATTRIBUTES
        self.subgraphs: tuple[Graph, ...] = ()
        self.graph: Graph | None = None
        self._previous: Node | None = None
        self._next: Node | None = None
        self._is_reading = True
        if attributes:
            self._set_attributes(attributes)
        for value in self.inputs:
            if value is not None:
                value._add_reader(self)
                value._reads += 1
        for value in self.outputs:
            value.producer = self

    def __repr__(self) -> str:
        return f"Node({self.op_type}, {self.name!r})"

    @property
    def op_id(self) -> OpId:
        return self.domain, self.op_type, self.overload

    def successors(self) -> list[Node]:
        return list(dict.fromkeys(reader for value in self.outputs for reader in value._readers))

    def replace_input(self, index: int, new: Value | None) -> None:
        old = self.inputs[index]
        self.inputs = (*self.inputs[:index], new, *self.inputs[index + 1 :])
        if old is not None:
            old._reads -= 1
            if old not in self.inputs:
                old._remove_reader(self)
        if new is not None:
            new._add_reader(self)
            new._reads += 1

    def extend_outputs(self, count: int) -> None:
        """Add outputs without a name until there are `count`."""
        while len(self.outputs) < count:
            value = Value()
            value.producer = self
            self.outputs = (*self.outputs, value)

    def set_attribute(self, attribute: Attr) -> None:
        self._set_attributes([*self.attributes.values(), attribute])
        self.proto = None

    def remove_attribute(self, name: str) -> None:
        if name in self.attributes:
            self._set_attributes([attribute for attribute in self.attributes.values() if attribute.name != name])
            self.proto = None

    def stop_reading(self) -> None:
        """Remove this node from its inputs' readers. `inputs` stays, so a removed node tells what it computed."""
        if self._is_reading:
            self._is_reading = False
            for value in self.inputs:
                if value is not None:
                    value._remove_reader(self)
                    value._reads -= 1

    def _set_attributes(self, attributes: Sequence[Attr]) -> None:
        self.attributes = {attribute.name: attribute for attribute in attributes}
        self.subgraphs = ()
        for _, kind, value, _ in self.attributes.values():
            if kind is AttributeType.GRAPH and value is not None:
                self.subgraphs += (value,)
            elif kind is AttributeType.GRAPHS and value is not None:
                self.subgraphs += value


class Graph:
    """Nodes in topological order, as a linked list. Nodes may be inserted and removed while it is iterated."""

    def __init__(
        self,
        inputs: Iterable[Value] = (),
        outputs: Iterable[Value] = (),
        nodes: Iterable[Node] = (),
        initializers: Iterable[Value] = (),
        name: str = "",
    ) -> None:
        self.name = name
        self.opset_imports: dict[str, int] = {}
        self.initializers: dict[str, Value] = {}
        self._inputs: list[Value] = []
        self._outputs: list[Value] = []
        self._output_places: dict[Value, list[int]] = {}  # A training step has thousands of outputs.
        self._first: Node | None = None
        self._last: Node | None = None
        self._length = 0
        self.set_inputs(inputs)
        self.set_outputs(outputs)
        for value in initializers:
            self.add_initializer(value)
        self.extend(nodes)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Node]:
        node = self._first
        while node is not None:
            if node.graph is self:
                yield node
            node = node._next

    def __reversed__(self) -> Iterator[Node]:
        return reversed(list(self))

    @property
    def inputs(self) -> Sequence[Value]:
        return self._inputs

    @property
    def outputs(self) -> Sequence[Value]:
        return self._outputs

    def add_input(self, value: Value) -> None:
        value.is_graph_input, value._owner = True, self
        self._inputs.append(value)

    def set_inputs(self, values: Iterable[Value]) -> None:
        wanted = list(values)
        for value in self._inputs:
            value.is_graph_input = False
            value._leave_owner()
        self._inputs = []
        for value in wanted:
            self.add_input(value)

    def add_output(self, value: Value) -> None:
        value.is_graph_output, value._owner = True, self
        self._output_places.setdefault(value, []).append(len(self._outputs))
        self._outputs.append(value)

    def set_outputs(self, values: Iterable[Value]) -> None:
        wanted = list(values)
        for value in self._outputs:
            value.is_graph_output = False
            value._leave_owner()
        self._outputs, self._output_places = [], {}
        for value in wanted:
            self.add_output(value)

    def replace_output(self, old: Value, new: Value) -> None:
        places = self._output_places.pop(old)
        old.is_graph_output = False
        old._leave_owner()
        new.is_graph_output, new._owner = True, self
        self._output_places.setdefault(new, []).extend(places)
        for place in places:
            self._outputs[place] = new

    def add_initializer(self, value: Value) -> None:
        assert self.initializers.get(value.name, value) is value
        value.is_initializer, value._owner = True, self
        self.initializers[value.name] = value

    def remove_initializer(self, value: Value) -> None:
        del self.initializers[value.name]
        value.is_initializer = False
        value._leave_owner()

    def extend(self, nodes: Iterable[Node]) -> None:
        """Put nodes at the end. Those that the graph has already are moved there."""
        self.insert_before(None, nodes)

    def insert_before(self, anchor: Node | None, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.graph is not None:
                node.graph.unlink(node)
            previous = self._last if anchor is None else anchor._previous
            self._link(previous, node)
            self._link(node, anchor)
            node.graph = self
            self._length += 1

    def insert_after(self, anchor: Node, nodes: Iterable[Node]) -> None:
        self.insert_before(anchor._next, nodes)

    def unlink(self, node: Node) -> None:
        """Take a node out of the order. It keeps its link forward, for an iteration that stands at it."""
        self._link(node._previous, node._next)
        node.graph = node._previous = None
        self._length -= 1

    def _link(self, first: Node | None, second: Node | None) -> None:
        if first is None:
            self._first = second
        else:
            first._next = second
        if second is None:
            self._last = first
        else:
            second._previous = first


@dataclass(eq=False)
class Function:
    """A function that a model defines, with its body in `graph`."""

    domain: str
    name: str
    overload: str
    graph: Graph
    attributes: dict[str, Attr] = field(default_factory=dict)  # the defaults

    @property
    def op_id(self) -> OpId:
        return self.domain, self.name, self.overload
