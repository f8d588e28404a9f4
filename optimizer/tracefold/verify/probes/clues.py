"""Reads from a graph which inputs it is meant for, and at which it changes its behaviour."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations

import numpy as np

from tracefold.ir import traits
from tracefold.ir.attributes import attr
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import all_nodes, all_values
from tracefold.ir.order import ancestors
from tracefold.shapes import dims
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.demands import DEMANDS, equal_sizes
from tracefold.shapes.dims import Dim
from tracefold.shapes.facts import PLAIN, Op, UnknownError, known
from tracefold.verify.probes.polynomials import uncapped
from tracefold.weights.weight import Weight

SizePair = tuple[Dim, Dim]
_KEEP_VALUES = traits.MOVES_DATA - {"Gather", "Split", "Tile"} | {"Cast"}
# Where a threshold applies to the result of these, the same number is worth trying as the input.
_KEEP_THRESHOLDS = _KEEP_VALUES | traits.names("Abs Gather ReduceMax ReduceMean ReduceMin ReduceSum")
_THRESHOLD_OPS = traits.COMPARISONS | traits.names("Clip Max Min")
_MOST_THRESHOLDS = 8  # for each input
_MOST_ROWS = 2  # of each table that differs


def table_sizes(shapes: ShapeAnalysis) -> dict[str, int]:
    """Return, for each input that indexes tables of a fixed size, the length of the shortest."""
    sizes: dict[str, int] = {}
    for node in all_nodes(shapes.root):
        rows = _table_rows(shapes, node)
        if rows is not None:
            for name in _inputs_behind(node.inputs[1], _KEEP_VALUES):
                sizes[name] = min(rows, sizes.get(name, rows))
    return sizes


def cache_widths(shapes: ShapeAnalysis) -> dict[Value, int]:
    """Return the head size that each past of a GroupQueryAttention must have. onnxruntime-genai leaves it open."""
    widths: dict[Value, int] = {}
    for node in all_nodes(shapes.root):
        if node.op_type == "GroupQueryAttention" and node.outputs and (heads := attr(node, "num_heads")):
            width = (shapes[node.outputs[0]].shape or [None])[-1]
            if isinstance(width, int):
                widths |= {past: width // heads for past in node.inputs[3:5] if past and shapes[past].shape}
    return widths


def _table_rows(shapes: ShapeAnalysis, node: Node) -> int | None:
    if node.op_type not in ("Gather", "GatherBlockQuantized") or len(node.inputs) < 2 or node.inputs[0] is None:
        return None
    if attr(node, "axis") or attr(node, "gather_axis"):
        return None
    shape = shapes[node.inputs[0]].shape
    return shape[0] if shape and isinstance(shape[0], int) and shape[0] else None


def _data_inputs(node: Node) -> list[Value]:
    given = node.inputs if node.op_type == "Concat" else node.inputs[:1]
    return [value for value in given if value is not None]


def _inputs_behind(value: Value | None, through: frozenset[str]) -> list[str]:
    """Return the inputs whose elements reach a value through these ops alone."""
    if value is None:
        return []
    nodes = ancestors([value], lambda node: node.op_type in through, _data_inputs)
    values = [value, *(operand for node in nodes for operand in _data_inputs(node))]
    return [each.name for each in values if each.is_graph_input]


class Clues:
    """The table sizes, thresholds and equal sizes that guide the choice of a model's inputs."""

    def __init__(self, shapes: ShapeAnalysis) -> None:
        self.shapes = shapes
        self.table_sizes = table_sizes(shapes)
        self.vocabularies: dict[str, list[str | int]] = {}  # the keys that a DictVectorizer looks for in a map
        self.thresholds: dict[str, list[float]] = {}  # the constants that an input's values are compared with
        self.size_thresholds: dict[int, None] = {}  # the constants that sizes are compared with
        self.caps: set[int] = set()  # the lengths of tables that are sliced to an input's size
        self.table_lengths: set[int] = set()  # of all tables; one may hold positions
        self.demanded: dict[SizePair, None] = {}  # sizes that must be equal for a node to run
        self.likely: dict[SizePair, None] = {}  # sizes that meet, and are equal unless one is 1 or is cut to fit
        for past, width in cache_widths(shapes).items():
            if not isinstance(size := known(shapes[past].shape)[-1], int):
                self.demanded[size, width] = None
        sizes: dict[Dim, None] = {}
        for node in all_nodes(shapes.root):
            self._read_node(node)
            for value in node.outputs:
                sizes.update(dict.fromkeys(shapes[value].shape or ()))
        for size in sizes:
            self._read_size(size)
        self._read_thresholds(shapes)

    def add_those_of(self, other: ShapeAnalysis) -> None:
        """Add the thresholds of the model that this one is compared with, and the rows in which their tables differ."""
        self._read_thresholds(other)
        theirs = {value.name: value.weight for value in all_values(other.root) if value.weight is not None}
        for node in all_nodes(self.shapes.root):
            table = node.inputs[0] if _table_rows(self.shapes, node) else None
            if table is not None and table.weight is not None and table.name in theirs:
                for row in _differing_rows(table.weight, theirs[table.name]):
                    self._add_threshold(self.shapes, node.inputs[1], row)

    def _read_thresholds(self, shapes: ShapeAnalysis) -> None:
        for node in all_nodes(shapes.root):
            if node.op_type in _THRESHOLD_OPS and (op := shapes.op(node)):
                for value, number in _compared_with_constants(op):
                    self._add_threshold(shapes, value, number)

    def _add_threshold(self, shapes: ShapeAnalysis, value: Value | None, number: float) -> None:
        items = (value and shapes[value].values) or ()
        if len(items) == 1 and isinstance(items[0], dims.Sym):
            self.size_thresholds[int(number)] = None
        for name in _inputs_behind(value, _KEEP_THRESHOLDS):
            found = self.thresholds.setdefault(name, [])
            if number not in found and len(found) < _MOST_THRESHOLDS:
                found.append(number)

    def _read_node(self, node: Node) -> None:
        if node.op_type == "DictVectorizer" and node.inputs and node.inputs[0] is not None:
            keys = [*attr(node, "string_vocabulary", ()), *attr(node, "int64_vocabulary", ())]
            self.vocabularies.setdefault(node.inputs[0].name, []).extend(keys)
        if rows := _table_rows(self.shapes, node):
            self.table_lengths.add(rows)
        op = self.shapes.op(node)
        if op is None:
            return
        if op.type in DEMANDS:
            self.demanded.update(dict.fromkeys(equal_sizes(op)))
        with suppress(UnknownError, ValueError):
            self.likely.update(dict.fromkeys(_meeting_sizes(op)))

    def _read_size(self, size: Dim) -> None:
        for atom in dims.atoms(size):
            numbers = [argument for argument in atom.args if isinstance(argument, int)]
            if atom.kind == "min" and numbers:
                self.caps.update(numbers)
            elif atom.kind in ("min", "broadcast"):
                self.likely.update(dict.fromkeys(combinations(map(uncapped, atom.args), 2)))


def _differing_rows(ours: Weight, theirs: Weight) -> list[int]:
    """Return the few rows of a table that differ most."""
    if (ours.dtype, ours.dims) != (theirs.dtype, theirs.dims) or ours.dtype not in PLAIN or not ours.size:
        return []
    if ours.digest() == theirs.digest():
        return []
    with np.errstate(all="ignore"):
        differences = np.abs(np.subtract(ours.numpy(), theirs.numpy(), dtype=np.float32))
    by_row = differences.reshape(ours.dims[0], -1).max(axis=1)
    return [int(row) for row in np.argsort(by_row)[-_MOST_ROWS:] if by_row[row] != 0]


def _compared_with_constants(op: Op) -> Iterator[tuple[Value, float]]:
    for value, other in [*combinations(op.inputs, 2), *combinations(op.inputs[::-1], 2)]:
        weight = op.constant_of(other)
        if weight is not None and weight.size == 1 and weight.dtype in PLAIN:
            number = weight.numpy().item()
            if abs(number) < 2**31:  # neither NaN nor a stand-in for infinity
                yield value, number


def _meeting_sizes(op: Op) -> list[SizePair]:
    """Return pairs of sizes that are likely equal. Broadcasts of two symbols show in the output's shape instead."""
    if op.type == "Gather":
        indices = op[1].producer
        if indices is not None and indices.op_type == "Range" and not isinstance(op.shape()[op.axis()], int):
            return [(op.shape()[op.axis()], op.shape(1)[0])]
    if op.type not in traits.BROADCASTING:
        return []
    pairs: list[SizePair] = []
    for first, second in combinations(op.inputs[:3], 2):
        pairs += zip(op.shape(first)[::-1], op.shape(second)[::-1], strict=False)
    return [(a, b) for a, b in pairs if isinstance(a, int) != isinstance(b, int) and 1 not in (a, b)]
