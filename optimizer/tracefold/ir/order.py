"""Linear orders of a graph's nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import TypeVar

from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.query import reads
from tracefold.ir.semantics import HARMLESS

_Node = TypeVar("_Node")
_Value = TypeVar("_Value")


def depth_first(
    values: Iterable[_Value],
    producer: Callable[[_Value], _Node | None],
    inputs: Callable[[_Node], Iterable[_Value]],
    within: Callable[[_Node], bool] = lambda node: True,
) -> list[_Node]:
    """Return the producers behind `values`, each after those that it reads. Chains may be of any length."""
    seen: set[_Node] = set()
    order: list[_Node] = []
    stack: list[tuple[_Node | None, Iterator[_Value]]] = [(None, iter(values))]
    while stack:
        current, operands = stack[-1]
        for value in operands:
            node = producer(value)
            if node is not None and node not in seen and within(node):
                seen.add(node)
                stack.append((node, iter(inputs(node))))
                break
        else:  # All its operands are done.
            stack.pop()
            if current is not None:
                order.append(current)
    return order


def ancestors(
    values: Iterable[Value],
    within: Callable[[Node], bool] = lambda node: True,
    inputs: Callable[[Node], Iterable[Value]] = reads,
) -> list[Node]:
    """Return the nodes that compute `values`, as far as they are `within`."""
    return depth_first(values, attrgetter("producer"), inputs, within)


def canonical_order(graph: Graph) -> list[Node]:
    """Return a graph's live nodes in an order that depends on their wiring alone.

    Unknown ops that reach no output count as live, and come last in the order that they have.
    """
    order: dict[Node, None] = {}

    def is_unplaced(node: Node) -> bool:
        return node.graph is graph and node not in order

    def behind(values: Iterable[Value]) -> list[Node]:
        return ancestors(values, is_unplaced, _canonical_reads)

    order.update(dict.fromkeys(behind(graph.outputs)))
    for node in graph:
        if node.domain not in HARMLESS and node not in order:
            order.update(dict.fromkeys([*behind(_canonical_reads(node)), node]))
    return list(order)


def _subgraphs_by_name(node: Node) -> list[Graph]:
    """Return a node's subgraphs in the order of their attributes' names."""
    if len(node.subgraphs) < 2:
        return list(node.subgraphs)
    graphs: list[Graph] = []
    for name in sorted(node.attributes):
        value = node.attributes[name].value
        if isinstance(value, Graph):
            graphs.append(value)
        elif isinstance(value, tuple):
            graphs += [item for item in value if isinstance(item, Graph)]
    return graphs


def _canonical_reads(node: Node) -> list[Value]:
    """Return what `reads` does, in an order that does not depend on how the nodes of subgraphs are listed."""
    values = [value for value in node.inputs if value is not None]
    for graph in _subgraphs_by_name(node):
        seen: set[Node] = set()
        stack = list(reversed(graph.outputs))
        while stack:
            value = stack.pop()
            producer = value.producer
            if value.graph is not graph:
                values.append(value)
            elif producer is not None and producer not in seen:
                seen.add(producer)
                stack += reversed(_canonical_reads(producer))
    return values


def sort_canonically(graph: Graph) -> None:
    """Put nodes and constants in canonical order, with those that reach no output last."""
    nodes = dict.fromkeys([*canonical_order(graph), *graph])
    graph.extend(nodes)  # This moves nodes that the graph already has.
    for node in nodes:
        for inner in node.subgraphs:
            sort_canonically(inner)
    graph.initializers = dict(sorted(graph.initializers.items()))
