"""The DOT format, for Graphviz."""

from __future__ import annotations

from collections.abc import Iterator

from tracefold.dump.view import View
from tracefold.errors import printable
from tracefold.ir.graph import Node, Value
from tracefold.ir.query import reads


def as_dot(view: View) -> Iterator[str]:
    """Ops are boxes, red where a gradient flows. Inputs and outputs are ellipses, and constants are notes."""
    return _DotWriter(view).lines()


class _DotWriter:
    def __init__(self, view: View) -> None:
        self._view = view
        self._backward = set(view.backward or ())
        self._inputs = set(view.inputs)
        self._drawn: set[Value] = set()

    def lines(self) -> Iterator[str]:
        view = self._view
        yield f"digraph {_quoted(view.model.label)} {{"
        for value in view.inputs:
            yield from self._leaf(value)
        for node in view.forward:
            yield from self._node(node)
        for index, value in enumerate(view.outputs):
            yield f"  out{index} [shape=ellipse, label={_quoted(value.name)}];"
            yield from self._edge(value, f"out{index}")
        yield "}"

    def _node(self, node: Node) -> Iterator[str]:
        numbering = self._view.numbering
        name, style = f"n{numbering.node(node)}", "shape=box"
        if node in self._backward:
            style += ", color=red"
        yield f"  {name} [{style}, label={_quoted(numbering.label(node))}];"
        for value in dict.fromkeys(reads(node)):
            yield from self._edge(value, name)

    def _edge(self, value: Value, target: str) -> Iterator[str]:
        view = self._view
        if value.producer is None:
            yield from self._leaf(value)
            yield f"  v{view.numbering.value(value)} -> {target};"
            return
        label = [view.number(value)]
        if view.verbose:
            label.append(view.describe(value))
        yield f"  n{view.numbering.node(value.producer)} -> {target} [label={_quoted(*label)}];"

    def _leaf(self, value: Value) -> Iterator[str]:
        """Draw an input or a constant, unless it is drawn already."""
        if value in self._drawn:
            return
        self._drawn.add(value)
        view = self._view
        shape = "ellipse" if value in self._inputs else "note"
        name = view.describe(value) if view.verbose else value.name
        yield f"  v{view.numbering.value(value)} [shape={shape}, label={_quoted(view.number(value), name)}];"


def _quoted(*lines: str) -> str:
    escaped = (printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for text in lines)
    return '"' + "\\n".join(escaped) + '"'
