"""Finds what differs between a model and its rewritten form. It goes by the two graphs alone, not by any record.

A node of the result is *identical* to one of the original if their ops, attributes and inputs are, and a constant if
its bytes are. Every other node is copied so that it reads the original's values. Where a copy gives a value whose
name the original has too, the two make a pair to be compared, and later nodes carry on from the original's value.
So if every pair agrees, so do the models, and no error is passed on to be amplified.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import onnx

from tracefold.ir import traits
from tracefold.ir.attributes import attr, attribute_key
from tracefold.ir.clone import Cloner
from tracefold.ir.edit import add_initializer, remove_node
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model, all_values
from tracefold.ir.query import constant, is_identity, reads
from tracefold.limits import MIB
from tracefold.shapes.facts import PLAIN
from tracefold.weights import spans
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight

_ROWS_AT_ONCE = 64  # of a matrix that is read across; so many stay in the cache
_BYTES_AT_ONCE = 32 * MIB  # of each of two matrices that are compared


class Pair(NamedTuple):
    """A value of the original, and the result's value that must equal it."""

    original: Value
    result: Value


def _weight_key(weight: Weight) -> Hashable:
    return weight.dtype, weight.dims, weight.digest()


def _gives(model: Model, node: Node, weight: Weight) -> bool:
    """Return whether a node is the Transpose of a constant, and gives exactly this matrix."""
    if node.op_id != ("", "Transpose", "") or attr(node, "perm", (1, 0)) != (1, 0) or weight.dtype not in PLAIN:
        return False
    source = constant(model, node.inputs[0])
    if source is None or (source.dtype, source.dims[::-1]) != (weight.dtype, weight.dims) or len(weight.dims) != 2:
        return False
    wide, tall = sorted((source, weight), key=lambda matrix: matrix.dims[0])
    step = max(1, _BYTES_AT_ONCE * tall.dims[0] // max(tall.nbytes, 1))
    bands = (range(tall.dims[0])[start : start + step] for start in range(0, tall.dims[0], step))
    across = range(wide.dims[0])
    return all(_is_transpose(_block(tall, band, across), _block(wide, across, band)) for band in bands)


def _block(matrix: Weight, rows: range, columns: range) -> Array:
    """Return the bits of a part of a matrix. From a file, only that part is read."""
    payload, length, width = matrix.raw(), matrix.dims[1], matrix.dtype.bitwidth // 8
    if not isinstance(payload, spans.Span):
        return matrix.numpy().view(f"u{width}")[rows.start : rows.stop, columns.start : columns.stop]
    if len(columns) == length:
        data = payload.read(rows.start * length * width, len(rows) * length * width)
    else:
        data = b"".join(payload.read((row * length + columns.start) * width, len(columns) * width) for row in rows)
    return np.frombuffer(data, f"u{width}").reshape(len(rows), len(columns))


def _is_transpose(first: Array, second: Array) -> bool:
    blocks = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(first), _ROWS_AT_ONCE))
    return all(np.array_equal(first[rows].T, second[:, rows]) for rows in blocks)


def unique_names(model: Model) -> set[str]:
    """Return the names that can mean only one value. Inlining gives a repeated name a suffix, in no fixed order."""
    counts = Counter(value.name for value in all_values(model.graph))
    return {name for name, count in counts.items() if name and count == 1 and counts[re.sub(r"_\d+$", "", name)] < 2}


class Diff:
    """The changed nodes of a result, and the pairs of values to compare.

    Both models must have initializers in place of Constant nodes, and no functions.
    """

    def __init__(
        self,
        original: Model,
        result: Model,
        feeds: Mapping[str, Weight],
        counterparts: Mapping[Node, Node],
        guess: bool,
    ) -> None:
        """Match the graphs. `counterparts` maps random and custom nodes to the original's; their inputs become pairs.

        To `guess` is to do the same for a heavy node that has kept its name, which spares running it twice.
        """
        self.pairs: dict[Pair, None] = {}
        self.changed = Graph()  # the copies, and the constants that only the result has
        self.promoted: list[Value] = []  # the constants that the result takes as inputs
        self.identical_nodes = 0
        self.has_guessed = False
        self._original, self._result, self._counterparts, self._guess = original, result, counterparts, guess
        self._first: dict[Value, Value] = {}  # the original's value -> the first one that is identical to it
        self._constants: dict[Hashable, Value] = {}
        self._nodes: dict[Hashable, Node] = {}
        self._mapped: dict[Value, Value | None] = {}  # the result's value -> what stands for it beside the original
        names = unique_names(original)
        self._named = {value.name: value for node in original.graph for value in node.outputs if value.name in names}
        self._adopt_transposed_weights()
        self._index_original()
        self._map_leaves(feeds)
        for node in result.graph:
            self._map_node(node)
        for old, new in zip(original.graph.outputs, result.graph.outputs, strict=True):
            self._pair(old, self._mapped[new])

    def _adopt_transposed_weights(self) -> None:
        """Give the original each matrix that the result stores transposed, once its bytes are seen to be right."""
        for name, value in self._result.graph.initializers.items():
            old, weight = self._named.get(name), constant(self._result, value)
            if old is not None and old.producer and weight and _gives(self._original, old.producer, weight):
                remove_node(old.producer)
                old.producer, old.weight = None, weight
                add_initializer(self._original, self._original.graph, old)
                del self._named[name]

    def _index_original(self) -> None:
        for value in self._original.graph.initializers.values():
            if value.use_count and (weight := constant(self._original, value)):
                self._first[value] = self._constants.setdefault(_weight_key(weight), value)
        opaque = set(self._counterparts.values())
        for node in self._original.graph:
            inputs = [self.first_of(value) for value in node.inputs]
            if is_identity(node):
                assert inputs[0] is not None
                self._first[node.outputs[0]] = inputs[0]
            elif node not in opaque and not node.subgraphs:
                first = self._nodes.setdefault(_node_key(node, inputs), node)
                self._first.update(zip(node.outputs, first.outputs, strict=True))

    def first_of(self, value: Value | None) -> Value | None:
        """Return the first value of the original that is identical to this one."""
        return None if value is None else self._first.get(value, value)

    def _map_leaves(self, feeds: Mapping[str, Weight]) -> None:
        inputs = {value.name: value for value in self._original.graph.inputs}
        for value in self._result.graph.inputs:
            weight = feeds.get(value.name, value.weight)
            old = inputs.get(value.name)
            if old is not None and old.weight and value.name in feeds and feeds[value.name].dims != old.weight.dims:
                graph = self._original.graph  # An adapter holds its default in another shape, so neither is varied.
                graph.set_inputs([each for each in graph.inputs if each is not old])
                old = None
            if old is None:
                assert weight is not None
                self.promoted.append(self._map_constant(value, weight))
                continue
            self._mapped[value] = old
            if weight is not None and old.weight is not None and _weight_key(weight) != _weight_key(old.weight):
                self._pair(self._new_constant(old.name, old.weight), self._new_constant(old.name, weight))
        for value in self._result.graph.initializers.values():
            if value.weight is not None and not value.is_graph_input:
                self._map_constant(value, value.weight)

    def _map_constant(self, value: Value, weight: Weight) -> Value:
        known = self._constants.get(_weight_key(weight))
        mapped = self._mapped[value] = known or self._new_constant(value.name, weight)
        if known is None:
            self._anchor(value)
        return mapped

    def _new_constant(self, name: str, weight: Weight) -> Value:
        value = Value(self._original.fresh_name(name), weight)
        self.changed.add_initializer(value)
        return value

    def _map_node(self, node: Node) -> None:
        inputs = [None if value is None else self._mapped[value] for value in node.inputs]
        if is_identity(node):
            self._mapped[node.outputs[0]] = inputs[0]
            return
        counterpart = self._counterparts.get(node)
        if counterpart is None and not node.subgraphs and self._means_the_same(node):
            counterpart = self._nodes.get(_node_key(node, inputs)) or self._guessed_counterpart(node, inputs)
        if counterpart is None and (stored := self._stored_form(node)):
            self._mapped[node.outputs[0]] = stored
            return
        if counterpart is None:
            self._copy(node)
            return
        self.identical_nodes += 1
        for old, new in zip(counterpart.inputs, inputs, strict=True):
            self._pair(old, new)
        self._mapped.update(zip(node.outputs, map(self.first_of, counterpart.outputs), strict=True))

    def _stored_form(self, node: Node) -> Value | None:
        """Return the original's matrix that a Transpose of a constant gives, as when a tied table is stored once."""
        source = constant(self._result, node.inputs[0]) if node.op_type == "Transpose" else None
        if source is None or source.nbytes <= MIB or node.outputs[0].name in self._named:
            return None
        stored = ((value, value.weight) for value in self._constants.values())
        return next((value for value, weight in stored if weight and _gives(self._result, node, weight)), None)

    def _means_the_same(self, node: Node) -> bool:
        """Return whether both models' opsets have the same version of a node's op."""
        opsets = {self._original.opset, self._result.opset}
        if len(opsets) == 1 or node.domain or not self._result.opset:
            return True
        if not all(onnx.defs.has(node.op_type, opset) for opset in opsets):
            return False
        return len({onnx.defs.get_schema(node.op_type, opset).since_version for opset in opsets}) == 1

    def _guessed_counterpart(self, node: Node, inputs: list[Value | None]) -> Node | None:
        table = inputs[0].weight if node.op_type == "Gather" and inputs[0] else None
        is_heavy = node.op_type in traits.PRODUCTS or (table is not None and table.nbytes > MIB)
        namesake = self._named.get(node.outputs[0].name) if self._guess and is_heavy else None
        counterpart = namesake.producer if namesake else None
        if counterpart is None or not are_alike(node, counterpart):
            return None
        differing = [old for old, new in zip(counterpart.inputs, inputs, strict=True) if self.first_of(old) is not new]
        if any(old is None or old.weight is not None for old in map(self.first_of, differing)):
            return None  # A weight that changed has taken something in.
        self.has_guessed = True
        return counterpart

    def _copy(self, node: Node) -> None:
        outer = {value: self._mapped[value] for value in reads(node) if value in self._mapped}
        copy = Cloner(self._original, outer, source=self._result).node(node)
        self.changed.extend([copy])
        self._mapped.update(zip(node.outputs, copy.outputs, strict=True))
        for value in node.outputs:
            self._anchor(value)

    def _anchor(self, value: Value) -> None:
        namesake = self._named.get(value.name)
        if namesake is not None:
            self._pair(namesake, self._mapped[value])
            self._mapped[value] = self.first_of(namesake)

    def _pair(self, old: Value | None, new: Value | None) -> None:
        if old is not None and new is not None and self.first_of(old) is not new:
            self.pairs[Pair(old, new)] = None


def _node_key(node: Node, inputs: list[Value | None]) -> Hashable:
    return node.op_id, attribute_key(node), tuple(inputs), tuple(bool(value.name) for value in node.outputs)


def are_alike(first: Node, second: Node) -> bool:
    """Return whether two nodes are identical but for the values that they read."""
    same_slots = [value is None for value in first.inputs] == [value is None for value in second.inputs]
    return same_slots and _node_key(first, []) == _node_key(second, [])
