"""The DOT format, for Graphviz."""

from __future__ import annotations

from collections.abc import Iterator

from tracefold.errors import printable
from tracefold.ir.graph import Value
from tracefold.ir.query import reads
from tracefold.report.dump.view import View


def as_dot(view: View) -> Iterator[str]:
    """Yield the lines of a drawing.

    Ops are boxes, red where a gradient flows. Inputs and outputs are ellipses, and constants are notes.
    """
    numbering, backward, inputs = view.numbering, set(view.backward or ()), set(view.inputs)
    drawn: set[Value] = set()

    def leaf(value: Value) -> Iterator[str]:
        """Draw an input or a constant, unless it is drawn already."""
        if value not in drawn:
            drawn.add(value)
            shape = "ellipse" if value in inputs else "note"
            name = view.describe(value) if view.verbose else value.name
            yield f"  v{numbering.value(value)} [shape={shape}, label={_quoted(view.number(value), name)}];"

    def edge(value: Value, target: str) -> Iterator[str]:
        if value.producer is None:
            yield from leaf(value)
            yield f"  v{numbering.value(value)} -> {target};"
            return
        label = [view.number(value)]
        if view.verbose:
            label.append(view.describe(value))
        yield f"  n{numbering.node(value.producer)} -> {target} [label={_quoted(*label)}];"

    yield f"digraph {_quoted(view.model.label)} {{"
    for value in view.inputs:
        yield from leaf(value)
    for node in view.forward:
        name = f"n{numbering.node(node)}"
        style = "shape=box, color=red" if node in backward else "shape=box"
        yield f"  {name} [{style}, label={_quoted(numbering.label(node))}];"
        for value in dict.fromkeys(reads(node)):
            yield from edge(value, name)
    for index, value in enumerate(view.outputs):
        yield f"  out{index} [shape=ellipse, label={_quoted(value.name)}];"
        yield from edge(value, f"out{index}")
    yield "}"


def _quoted(*lines: str) -> str:
    escaped = (printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for text in lines)
    return '"' + "\\n".join(escaped) + '"'
