"""The builder that translations use, and the tables in which they are registered."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cache, partial
from typing import Any

from tracefold.ir import traits
from tracefold.ir.attributes import attrs
from tracefold.ir.graph import Node, Value
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.builder import Operand
from tracefold.shapes.editor import Editor
from tracefold.shapes.facts import Op, UnknownError
from tracefold.shapes.nonzero import NonzeroSizes

WRITTEN_IN = 18  # the opset of the nodes that translations add around the one that they translate


class InexpressibleError(Exception):
    """The target opset cannot say what a node does. The message says what "it", that opset, lacks."""


def read_at(shapes: ShapeAnalysis, opset: int) -> None:
    """Make an analysis read the nodes that it infers from now on at another opset."""
    shapes.model.opsets[""] = shapes.opset = shapes.semantics.opset = opset


class Translator(Editor):
    """A builder that notes the opset in which each node is written, so that it can be converted in turn.

    That is `WRITTEN_IN`, except for the ops in `versions`.
    """

    def __init__(self, shapes: ShapeAnalysis) -> None:
        super().__init__(shapes)
        self.opset = WRITTEN_IN
        self.versions: dict[str, int] = {}
        self.opsets: dict[Node, int] = {}  # of the nodes that are yet to be converted
        self.nonzero_sizes = cache(partial(NonzeroSizes, shapes))  # by graph

    def add(self, node: Node) -> Node:
        self.opsets[node] = self.versions.get(node.op_type, self.opset)
        read_at(self.shapes, self.opsets[node])
        return super().add(node)

    def at(self, opset: int) -> Translator:
        """Return a view of this builder that writes every node in one opset."""
        view = copy(self)
        view.opset, view.versions = opset, {}
        return view

    def fork(self, versions: dict[str, int] | None = None) -> Translator:
        """Return a builder for the same conversion that has no nodes yet."""
        other = copy(self)
        other.nodes, other.constants, other.versions = [], [], versions or self.versions
        return other

    def revised(self, op: Op, *operands: Operand, **changes: Any) -> Sequence[Value]:
        """Add a node like `op` with other operands and attributes. None removes an attribute."""
        results = self.multi(op.type, len(op.node.outputs), *operands, **(attrs(op.node) | changes))
        for old, new in zip(op.node.outputs, results, strict=True):
            if not old.name:
                new.name = ""
        return results

    def int64(self, value: Value) -> Value:
        return self.cast(value, self.const(0, "int64"))


def constant_ints(op: Op, index: int, what: str) -> tuple[int, ...] | None:
    """Return the integers of an input that an older opset has as an attribute, or None if it is left out."""
    try:
        return op.ints(index)
    except UnknownError:
        raise InexpressibleError(f"it needs constant {what}") from None


# The values that stand for a node's outputs, or None if the node is right as it is.
Results = Sequence[Value | None] | None
Translation = Callable[[Op, Translator], Results]


class Translations(dict[tuple[str, int], Translation]):
    """A translation for each op type and opset in which that op changed."""

    def register(self, ops: str | Iterable[str], *opsets: int) -> Callable[[Translation], Translation]:
        def enter(translation: Translation) -> Translation:
            self.update({(op, opset): translation for op in traits.names(ops) for opset in opsets})
            return translation

        return enter


UPGRADES, DOWNGRADES = Translations(), Translations()
DECOMPOSITIONS = traits.OpTable[Translation]()  # into other ops; None leaves it to the op's function body
upgrade, downgrade, decomposition = UPGRADES.register, DOWNGRADES.register, DECOMPOSITIONS.register
