"""Tells the readers that are meant to share a parameter from those that only an exporter has made share it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from tracefold.autodiff.flow import data_inputs
from tracefold.errors import present
from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.ir.query import before_identities
from tracefold.training.parameters.names import modules_of
from tracefold.weights.weight import Weight

_LAYERS = traits.FLOAT_PRODUCTS | traits.RECURRENT | {"DeformConv", "Einsum", "Gather"}
_LAYING_OUT = traits.VIEWS | traits.names("Transpose Cast Slice Split Expand DequantizeLinear")
_FARTHEST = 32  # nodes between a reader and the matrix by which it is recognized
_Marks = Mapping[Node, Sequence[Hashable]]  # Readers with a mark in common are one layer.


def tied_readers(value: Value, readers: Sequence[Node]) -> list[list[Node]]:
    """Return the readers of a constant in groups, each of which trains one parameter."""
    weight = present(before_identities(value).weight)
    if is_fill(weight):
        return _groups(_marks_of_layers(value, readers))
    if sum(size > 1 for size in weight.dims) > 1:
        return [list(readers)]
    matrices = {reader: _matrices_beside(_layer_of(reader, value)) for reader in readers}
    if len(_groups({reader: found for reader, found in matrices.items() if found})) < 2:
        return [list(readers)]
    return _groups({reader: [*found] or ["no matrix"] for reader, found in matrices.items()})


def is_fill(weight: Weight) -> bool:
    """Return whether all of a tensor's elements are equal. A single number has to be 0 or 1."""
    sample, width = weight.sample()[2], max(weight.dtype.bitwidth // 8, 1)
    if not sample or sample[width:] != sample[:-width]:  # This spares reading most weights.
        return False
    array = weight.numpy()
    return bool((array == array.flat[0]).all() and (array.size > 1 or array.flat[0] in (0, 1)))


def _marks_of_layers(fill: Value, readers: Sequence[Node]) -> _Marks:
    """Mark each reader of a fill by the weights around it, which are the same in each call of a layer."""
    layers = {reader: _layer_of(reader, fill) for reader in readers}
    modules = modules_of(layers.values())
    marks: dict[Node, list[Hashable]] = {}
    neighbours = Counter[Hashable]()
    for reader, layer in layers.items():
        role = (modules[layer], layer.op_type, reader.inputs.index(fill))
        marks[reader] = [(role, weight) for weight in _matrices(layer) or _weights(layer)]
        if marks[reader]:
            continue
        for direction in [_producers] if _matrices_beside(layer) else [_producers, _consumers]:
            for node in _nearest_layers(layer, direction):
                neighbours[role, direction, node] += 1  # Two readers beside one node are two layers.
                place = neighbours[role, direction, node]
                marks[reader] += [(role, direction, place, matrix) for matrix in _matrices(node)]
        is_own_module = bool(modules[layer]) and layer.op_type in traits.NORMALIZATIONS
        is_first_layer = layer.op_type in _LAYERS and not _nearest_layers(layer, _producers)
        if is_own_module or is_first_layer:
            marks[reader].append(role)
    return marks


def _groups(marks: _Marks) -> list[list[Node]]:
    """Return the nodes in groups that common marks connect."""
    parents: dict[Hashable, Hashable] = {}

    def root(item: Hashable) -> Hashable:
        while item in parents:
            item = parents[item]
        return item

    for node, own in marks.items():
        for mark in own:
            if root(node) != root(mark):
                parents[root(node)] = root(mark)
    groups: dict[Hashable, list[Node]] = {}
    for node in marks:
        groups.setdefault(root(node), []).append(node)
    return list(groups.values())


def _layer_of(reader: Node, value: Value) -> Node:
    """Return the node that computes with a constant, which its reader may only lay out."""
    while reader.op_type in _LAYING_OUT and reader.inputs[0] is value and reader.outputs[0].readers():
        value = reader.outputs[0]
        reader = value.readers()[0]
    return reader


def _weights(node: Node) -> list[Value]:
    """Return the stored tensors that a node computes with, other than fills. An alias is a tensor of its own."""
    found = []
    for value in node.inputs:
        while value is not None and value.producer is not None and value.producer.op_type in _LAYING_OUT:
            value = value.producer.inputs[0]
        weight = None if value is None else before_identities(value).weight
        if weight is not None and weight.size > 1 and not is_fill(weight):
            found.append(present(value))
    return found


def _matrices(node: Node) -> list[Value]:
    if node.op_type not in _LAYERS:
        return []
    return [value for value in _weights(node) if len(present(before_identities(value).weight).dims) > 1]


def _matrices_beside(layer: Node) -> list[Value]:
    """Return a node's own matrices or, for an Add, those of the products that it adds to."""
    nodes = _producers(layer) if layer.op_type == "Add" else [layer]
    return [matrix for node in nodes for matrix in _matrices(node)]


def _nearest_layers(start: Node, direction: Callable[[Node], Iterable[Node]]) -> list[Node]:
    level = [start]
    for _ in range(_FARTHEST):
        level = list(dict.fromkeys(neighbour for node in level for neighbour in direction(node)))
        if found := [node for node in level if _matrices(node)]:
            return found
    return []


def _producers(node: Node) -> list[Node]:
    return [value.producer for value in data_inputs(node) if value.producer is not None]


def _consumers(node: Node) -> list[Node]:
    return [reader for reader in node.successors() if node in _producers(reader)]
