"""Edits that keep a model's graphs consistent."""

from __future__ import annotations

from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model, all_graphs, all_nodes
from tracefold.ir.query import is_constant_node
from tracefold.ir.semantics import OpSemantics


def detach(node: Node) -> None:
    """Make a node, and those of its subgraphs, stop reading their inputs."""
    node.stop_reading()
    for graph in node.subgraphs:
        for inner in all_nodes(graph):
            inner.stop_reading()


def remove_node(node: Node) -> None:
    detach(node)
    if node.graph is not None:
        node.graph.unlink(node)


def take_over(model: Model, old: Value, new: Value) -> None:
    """Give `new` the name and declaration of `old`, and its places among the outputs of their graph."""
    name, graph = old.name, old.graph
    if graph is not None and old.is_initializer:
        graph.remove_initializer(old)
    if new.graph is not None and new.is_initializer and name in new.graph.initializers:
        if old.is_graph_output:  # Its name is part of the interface, so the other constant gives way.
            new.graph.initializers[name].rename(model.fresh_name(name))
        else:
            name = model.fresh_name(name)
    new.rename(name)
    if old in model.declared:
        model.declared[new] = model.declared.pop(old)
    if graph is not None and old.is_graph_output:
        graph.replace_output(old, new)


def add_initializer(model: Model, graph: Graph, value: Value) -> None:
    """Add a constant to a graph, renaming it if another has its name."""
    if value.name in graph.initializers:
        value.name = model.fresh_name(value.name)
    graph.add_initializer(value)


def lift_constant(model: Model, value: Value) -> None:
    """Make a constant an initializer of its graph, if it is a Constant node's output."""
    node = value.producer
    if node is not None:
        graph = node.graph
        assert graph is not None
        graph.unlink(node)
        value.producer = None
        add_initializer(model, graph, value)


def move_initializer(model: Model, value: Value, graph: Graph) -> None:
    assert value.graph is not None
    value.graph.remove_initializer(value)
    add_initializer(model, graph, value)


def lift_constants(model: Model, root: Graph) -> None:
    for node in list(all_nodes(root)):
        if is_constant_node(node) and node.outputs and node.outputs[0].weight is not None:
            lift_constant(model, node.outputs[0])


def make_input(model: Model, value: Value) -> None:
    """Turn a constant of the main graph or of a subgraph into an input without a default."""
    lift_constant(model, value)
    weight, home = value.weight, value.graph
    assert weight is not None and home is not None
    home.remove_initializer(value)
    value.weight = None
    if value.is_graph_input:
        return
    if value.is_graph_output and home is not model.graph:  # A subgraph must compute its own outputs.
        passed = Value()
        home.extend([Node("Identity", [value], [passed])])
        take_over(model, value, passed)
    if not value.is_graph_output:
        model.declare(value, weight.dtype, weight.dims)
    model.graph.add_input(value)


def replace_with_input(model: Model, value: Value) -> Value:
    """Make the readers of a declared value of the main graph read a new input of its name, and return that."""
    fed = Value(value.name)
    model.declared[fed] = model.declared.pop(value)
    value.redirect_to(fed)
    value.rename(model.fresh_name(f"{fed.name}.unused"))
    model.graph.add_input(fed)
    return fed


def is_unused(model: Model, node: Node) -> bool:
    return not any(value.use_count or value in model.pinned for value in node.outputs)


def remove_dead(model: Model, semantics: OpSemantics, root: Graph) -> int:
    """Remove the nodes and constants that nothing reads. Return how many nodes went."""
    removed = _remove_dead_nodes(model, semantics, root)
    for graph in all_graphs(root):
        for value in list(graph.initializers.values()):
            if not value.use_count and not value.is_graph_input and value not in model.pinned:
                graph.remove_initializer(value)
    return removed


def _remove_dead_nodes(model: Model, semantics: OpSemantics, graph: Graph) -> int:
    removed = 0
    for node in reversed(graph):
        if is_unused(model, node) and semantics.is_removable(node):
            remove_node(node)
            if not is_constant_node(node):
                removed += 1
        else:
            for inner in node.subgraphs:
                removed += _remove_dead_nodes(model, semantics, inner)
    return removed
