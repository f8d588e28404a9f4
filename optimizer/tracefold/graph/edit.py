"""Edits that keep a model's graphs consistent."""

from __future__ import annotations

import onnx_ir as ir

from tracefold.graph.query import is_constant_node, name_of, use_count
from tracefold.graph.schemas import Standard
from tracefold.storage.model import Model, all_graphs, all_nodes, set_weight, subgraphs, weight_of


def detach(node: ir.Node) -> None:
    """Make a node, and those of its subgraphs, stop reading their inputs."""
    for inner in all_nodes([node]):
        for index, value in enumerate(inner.inputs):
            if value is not None:
                value._remove_usage(inner, index)  # `replace_input_with` is quadratic in the number of inputs.
        inner._inputs = ()


def remove_node(node: ir.Node) -> None:
    detach(node)
    _unlink(node)


def _unlink(node: ir.Node) -> None:
    if node.graph is not None:
        node.graph._nodes.remove(node)  # `Graph.remove` lists every output each time, and a step has thousands.
        node.graph = None


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Make the nodes that read `old` read `new`."""
    for user, index in old.uses():
        inputs = list(user.inputs)  # `replace_input_with` walks them in Python, which a wide Concat makes slow.
        inputs[index] = new
        user._inputs = tuple(inputs)
        old._remove_usage(user, index)
        new._add_usage(user, index)


def take_over(model: Model, old: ir.Value, new: ir.Value) -> None:
    """Give `new` the name and declaration of `old`, and its places among the outputs of their graph."""
    name, graph = name_of(old), old.graph
    if old.is_initializer():
        assert graph is not None
        del graph.initializers[name]
    home = new.graph if new.is_initializer() else None
    new.name = model.fresh_name(name) if home is not None and name in home.initializers else name
    if old in model.declared:
        model.declared[new] = model.declared.pop(old)
    while old.is_graph_output():
        assert graph is not None
        graph.outputs[model.output_index(graph, old)] = new


def add_initializer(model: Model, graph: ir.Graph, value: ir.Value) -> None:
    """Add a constant to a graph, renaming it if another has its name."""
    if name_of(value) in graph.initializers:
        value.name = model.fresh_name(name_of(value))
    graph.initializers.add(value)


def lift_constant(model: Model, value: ir.Value) -> None:
    """Make a constant an initializer of its graph, if it is a Constant node's output."""
    node = value.producer()
    if node is not None:
        graph = node.graph
        assert graph is not None
        _unlink(node)
        value._producer = value._index = None  # onnx-ir has no public way to release an output that is in use.
        add_initializer(model, graph, value)


def move_initializer(model: Model, value: ir.Value, graph: ir.Graph) -> None:
    assert value.graph is not None
    del value.graph.initializers[name_of(value)]
    add_initializer(model, graph, value)


def lift_constants(model: Model, root: ir.Graph) -> None:
    for node in list(all_nodes(root)):
        if is_constant_node(node) and node.outputs and weight_of(node.outputs[0]) is not None:
            lift_constant(model, node.outputs[0])


def make_input(model: Model, value: ir.Value) -> None:
    """Turn a constant of the main graph or of a subgraph into an input without a default."""
    weight = weight_of(value)
    assert weight is not None
    lift_constant(model, value)
    home = value.graph
    assert home is not None
    del home.initializers[name_of(value)]
    set_weight(value, None)
    if value.is_graph_input():
        return
    if value.is_graph_output() and home is not model.graph:  # A subgraph must compute its own outputs.
        passed = ir.Value()
        home.append(ir.Node("", "Identity", [value], outputs=[passed], name=""))
        take_over(model, value, passed)
    if not value.is_graph_output():
        model.declare(value, weight.dtype, weight.dims)
    model.graph.inputs.append(value)


def is_unused(model: Model, node: ir.Node) -> bool:
    return not any(use_count(value) or value in model.pinned for value in node.outputs)


def remove_dead(model: Model, standard: Standard, root: ir.Graph) -> int:
    """Remove the nodes and constants that nothing reads. Return how many nodes went."""

    def sweep(graph: ir.Graph) -> int:
        removed = 0
        for node in list(reversed(graph)):
            if is_unused(model, node) and standard.is_removable(node):
                remove_node(node)
                removed += not is_constant_node(node)
            else:
                removed += sum(map(sweep, subgraphs(node)))
        return removed

    count = sweep(root)
    for graph in all_graphs(root):
        for name, value in list(graph.initializers.items()):
            if not use_count(value) and not value.is_graph_input() and value not in model.pinned:
                del graph.initializers[name]
    return count
