"""What a rewrite rule is, and what it has to work with."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tracefold.graph import families
from tracefold.graph.builder import Builder
from tracefold.graph.query import use_count
from tracefold.graph.shapes.facts import PLAIN, Op, UnknownError, known
from tracefold.graph.shapes.infer import Shapes
from tracefold.storage import spans
from tracefold.storage.blocks import Array
from tracefold.storage.weights import Weight

# The value that replaces the node's only output, or a value for each output to be replaced, or a refusal.
Result = ir.Value | Mapping[ir.Value, ir.Value] | None
Apply = Callable[[Op, "Rewrite"], Result]


@dataclass(frozen=True)
class Rule:
    name: str
    ops: frozenset[str]
    apply: Apply
    exact: bool = True  # false if it changes how results are rounded
    late: bool = False  # true if it looks far from its node: it waits for the other rules, and is retried after them
    must_shrink: bool = False  # true if it counts only where it leaves fewer nodes, or as many with fewer inputs
    only_sizes: bool = False  # true if it is only for small integer tensors whose contents are followed


RULES: list[Rule] = []


def rule(
    ops: str | Iterable[str],
    *,
    exact: bool = True,
    late: bool = False,
    must_shrink: bool = False,
    only_sizes: bool = False,
) -> Callable[[Apply], Apply]:
    """Register a function as a rule under its own name. It declines by returning None or by `UnknownError`."""

    def register(apply: Apply) -> Apply:
        RULES.append(Rule(apply.__name__, families.names(ops), apply, exact, late, must_shrink, only_sizes))
        return apply

    return register


def require(condition: object) -> None:
    if not condition:
        raise UnknownError


class Rewrite(Builder):
    """A builder whose nodes are discarded unless the rule's result is accepted."""

    def __init__(self, shapes: Shapes, skip_ops: Container[str], pool: bool) -> None:
        super().__init__(shapes)
        self.skip_ops = skip_ops
        self.pool = pool
        self.derived: dict[ir.Node, None] = {}  # the nodes that constants alone decide
        self.copies: set[ir.Node] = set()  # those of `nodes` that the model had already, in another graph
        self.visible_vector: Callable[[tuple[Any, ...]], ir.Value | None] = lambda key: None

    def view(self, node: ir.Node | None) -> Op | None:
        """Return a node as an op that rules may change."""
        if node is None or node.op_type in self.skip_ops or not self.model.pinned.isdisjoint(node.outputs):
            return None
        return self.shapes.op(node)

    def find(self, value: ir.Value | None, op_types: Container[str], reader: Op | None = None) -> Op | None:
        """Return the op that gives a value. With `reader`, only if that op, in the same graph, alone reads it."""
        node = None if value is None else value.producer()
        if value is None or node is None or value is not node.outputs[0]:
            return None
        if node.op_type != op_types if isinstance(op_types, str) else node.op_type not in op_types:
            return None
        if reader is not None and (use_count(value) != 1 or node.graph is not reader.node.graph):
            return None
        return self.view(node)

    def source(self, value: ir.Value, op_types: Container[str], reader: Op | None = None) -> Op:
        return known(self.find(value, op_types, reader))

    def fill(self, value: ir.Value) -> Array | None:
        """Return the one element that a constant or a fill holds everywhere, as an array without axes."""
        if op := self.find(value, "ConstantOfShape"):
            element = op.attr("value")
            return np.zeros((), np.float32) if element is None else _uniform(element)
        if op := self.find(value, "Expand"):
            value = op[0]
        weight = self.shapes.constant(value)
        return None if weight is None else _uniform(weight)


def _uniform(weight: Weight) -> Array | None:
    if not weight.size or (weight.dtype not in PLAIN and weight.dtype != ir.DataType.BFLOAT16):
        return None
    width, sample = weight.dtype.bitwidth // 8, weight.sample()[-1]
    first = sample[:width]
    if sample != first * (len(sample) // width):
        return None
    for part in () if weight.is_own_sample else spans.chunks(weight.raw()):
        if bytes(part) != first * (len(part) // width):
            return None
    return np.frombuffer(first, weight.dtype.numpy()).reshape(())
