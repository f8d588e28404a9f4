"""The JSON and DOT formats."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tracefold.dump.text import dtype_text, format_attribute
from tracefold.dump.view import View
from tracefold.errors import printable
from tracefold.ir.graph import Node, Value
from tracefold.ir.query import reads

JSON_VERSION = 1


def as_json(view: View) -> dict[str, Any]:
    values: dict[int, dict[str, Any]] = {}

    def refer(items: Iterable[Value | None]) -> list[int | None]:
        return [None if value is None or not value.name else enter(value) for value in items]

    def enter(value: Value) -> int:
        number, facts = view.numbering.value(value), view.facts(value)
        shape = None if facts.shape is None else [s if isinstance(s, int) else str(s) for s in facts.shape]
        kind = "input" if value in inputs else "constant" if value.weight or value in view.model.sparse else "result"
        values[number] = {
            "id": number,
            "name": value.name,
            "kind": kind,
            "dtype": dtype_text(facts.dtype),
            "shape": shape,
        }
        return number

    def describe(node: Node) -> dict[str, Any]:
        entry = {
            "id": view.numbering.node(node),
            "name": node.name,
            "op": node.op_type,
            "domain": node.domain,
            "inputs": refer(node.inputs),
            "outputs": refer(node.outputs),
            "attributes": {name: format_attribute(attribute.value) for name, attribute in node.attributes.items()},
        }
        bodies = [
            {"inputs": refer(graph.inputs), "outputs": refer(graph.outputs), "nodes": list(map(describe, graph))}
            for graph in node.subgraphs
        ]
        return entry | ({"subgraphs": bodies} if bodies else {})

    inputs = set(view.inputs)
    return {
        "source": view.model.label,
        "inputs": refer(view.inputs),
        "outputs": refer(view.outputs),
        "nodes": list(map(describe, view.forward)),
        "forward": list(map(view.numbering.node, view.forward)),
        "backward": None if view.backward is None else list(map(view.numbering.node, view.backward)),
        "parameters": refer(view.parameters),
        "values": [values[number] for number in sorted(values)],
    }


def _quoted(*lines: str) -> str:
    escaped = (printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for text in lines)
    return '"' + "\\n".join(escaped) + '"'


def as_dot(view: View) -> Iterator[str]:
    """Ops are boxes, red where a gradient flows. Inputs and outputs are ellipses, and constants are notes."""
    backward, inputs = set(view.backward or ()), set(view.inputs)
    drawn: set[Value] = set()

    def text(value: Value) -> list[str]:
        return [view.number(value), *[view.describe(value)] * view.verbose]

    def edge(value: Value, target: str) -> Iterator[str]:
        producer = value.producer
        if producer is not None:
            yield f"  n{view.numbering.node(producer)} -> {target} [label={_quoted(*text(value))}];"
        else:
            yield from leaf(value)
            yield f"  v{view.numbering.value(value)} -> {target};"

    def leaf(value: Value) -> Iterator[str]:
        if value not in drawn:
            drawn.add(value)
            shape = "ellipse" if value in inputs else "note"
            label = text(value) if view.verbose else [view.number(value), value.name]
            yield f"  v{view.numbering.value(value)} [shape={shape}, label={_quoted(*label)}];"

    yield f"digraph {_quoted(view.model.label)} {{"
    for value in view.inputs:
        yield from leaf(value)
    for node in view.forward:
        name, colour = f"n{view.numbering.node(node)}", ", color=red" * (node in backward)
        yield f"  {name} [shape=box{colour}, label={_quoted(view.numbering.label(node))}];"
        for value in dict.fromkeys(reads(node)):
            yield from edge(value, name)
    for index, value in enumerate(view.outputs):
        yield f"  out{index} [shape=ellipse, label={_quoted(value.name)}];"
        yield from edge(value, f"out{index}")
    yield "}"
