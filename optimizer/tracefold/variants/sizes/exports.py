"""An export as a graph that does not depend on its sizes, and the constants that the graph reads.

Exporters merge constants that happen to be equal, so each read of a constant counts on its own.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tracefold.errors import present
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.fingerprint.roles import shape_deciders
from tracefold.ir.edit import lift_constants
from tracefold.ir.functions import inline_all
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_graphs
from tracefold.ir.query import constant
from tracefold.limits import GIB
from tracefold.rewrite.folding import fold
from tracefold.rewrite.workspace import ModelRewrite, Settings
from tracefold.rules import CONSTANT_RULES
from tracefold.shapes.facts import MOST_VALUES
from tracefold.shapes.fallback import read_type
from tracefold.shapes.text import type_text
from tracefold.variants.sizes.progressions import Steps, steps_of
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_INDEX_TYPES = (DataType.INT64, DataType.INT32)
Axis = tuple[str, int]  # the name of an input or an output, and an index


class Read(NamedTuple):
    """One use of a constant as an input of a node."""

    node: Node
    place: int  # among its inputs

    @property
    def value(self) -> Value:
        return present(self.node.inputs[self.place])

    @property
    def weight(self) -> Weight:
        return present(self.value.weight)

    @property
    def holds_coordinates(self) -> bool:
        return self.node.op_type in ("GatherND", "ScatterND") and self.place == 1


class ConstantSummary(NamedTuple):
    """A constant's shape and digest, and the integers that formulas may explain."""

    dims: Sequence[int]
    digest: str
    numbers: Sequence[int] | None  # of a few integers
    steps: Steps | None


@dataclass
class Summary:
    """An export's structure, sizes and constants, as a history keeps them. It holds no weights."""

    structure_hash: str  # of all nodes, and of the types and ranks of their constants
    input_sizes: list[int]
    output_sizes: list[int]
    constants: list[ConstantSummary]  # for each read


class Export:
    """A static export in a normal form, into which its model is changed in place.

    With `evaluated`, nodes that read only constants are folded.
    """

    def __init__(self, model: Model, evaluated: bool) -> None:
        self.model = model
        inline_all(model)
        lift_constants(model, model.graph)
        if evaluated:
            fold(ModelRewrite(model, Settings(pool=True, max_growth=GIB)), CONSTANT_RULES)
        _compute_constant_outputs(model)
        self._fingerprint = Fingerprint(model)
        nodes = self._fingerprint.nodes
        self.reads = [Read(node, i) for node in nodes for i, value in enumerate(node.inputs) if constant(model, value)]
        self.input_axes = self._fixed_axes([value for value in model.graph.inputs if not value.is_initializer])
        self.output_axes = self._fixed_axes(model.graph.outputs)

    def _fixed_axes(self, values: Sequence[Value]) -> dict[Axis, int]:
        shapes = {value.name: read_type(self.model.declared[value].type).shape or () for value in values}
        return {(name, i): n for name, shape in shapes.items() for i, n in enumerate(shape) if isinstance(n, int)}

    @cached_property
    def dynamic_nodes_hash(self) -> str:
        """A hash of the nodes that depend on inputs. Exporters fold constant nodes at some sizes but not at others."""
        return self._digest(skips_constant_nodes=True, details=())

    @cached_property
    def summary(self) -> Summary:
        kinds = [(read.weight.dtype, len(read.weight.dims)) for read in self.reads]
        deciders = shape_deciders(self.model)
        return Summary(
            self._digest(skips_constant_nodes=False, details=kinds),
            list(self.input_axes.values()),
            list(self.output_axes.values()),
            [_summarize(read, read.value in deciders) for read in self.reads],
        )

    def _digest(self, skips_constant_nodes: bool, details: object) -> str:
        model, fingerprint = self.model, self._fingerprint
        tokens: dict[Value | None, int] = {value: index for index, value in enumerate(model.graph.inputs)}
        wiring: list[object] = []
        for node, attributes in zip(fingerprint.nodes, fingerprint.attributes, strict=True):
            for value in node.graph.inputs if node.graph is not None and node.graph is not model.graph else ():
                tokens.setdefault(value, len(tokens))
            if not skips_constant_nodes or node.subgraphs or any(value in tokens for value in node.inputs):
                wiring.append([node.op_id, attributes, list(map(tokens.get, node.inputs))])
                tokens |= {value: len(tokens) + index for index, value in enumerate(node.outputs)}
        interface = [
            [value.name, tokens.get(value), type_text(model.declared[value].type).partition("[")[0]]
            for value in (*model.graph.inputs, *model.graph.outputs)
        ]
        content = [sorted(model.opsets.items()), interface, list(self.input_axes), list(self.output_axes), wiring]
        return hashlib.sha256(json.dumps([content, details]).encode()).hexdigest()[:32]


def _compute_constant_outputs(model: Model) -> None:
    """Put an Identity before each output that is a constant, so that the constant has a read."""
    for graph in all_graphs(model.graph):
        for value in dict.fromkeys(graph.outputs):
            if weight := constant(model, value):
                stored = Value(model.fresh_name(value.name), weight)
                value.redirect_to(stored)
                graph.remove_initializer(value)
                graph.add_initializer(stored)
                value.weight = None
                graph.extend([Node("Identity", [stored], [value])])


def _summarize(read: Read, decides_a_shape: bool) -> ConstantSummary:
    weight, numbers, steps = read.weight, None, None
    if weight.dtype in _INDEX_TYPES:
        steps = steps_of(weight.numpy(), read.holds_coordinates)
    may_hold_sizes = weight.dtype in _INDEX_TYPES or (decides_a_shape and weight.dtype == DataType.FLOAT)
    if may_hold_sizes and weight.size <= MOST_VALUES:
        items = weight.numpy().ravel().tolist()
        if all(float(item).is_integer() for item in items):
            numbers = list(map(int, items))
    return ConstantSummary(list(weight.dims), weight.digest(), numbers, steps)
