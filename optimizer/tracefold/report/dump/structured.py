"""The JSON format of a graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tracefold.ir.graph import Graph, Node, Value
from tracefold.report.dump.view import View
from tracefold.shapes.text import dtype_text, format_attribute

JSON_VERSION = 1
ModelJson = dict[str, Any]


def as_json(view: View) -> ModelJson:
    """Return a model's nodes and orders, and a table of the values that they refer to by number."""
    numbering, inputs = view.numbering, set(view.inputs)
    listed: dict[int, Value] = {}

    def value_id(value: Value | None) -> int | None:
        if value is None or not value.name:  # an input or an output that is left out
            return None
        listed[numbering.value(value)] = value
        return numbering.value(value)

    def interface(owner: View | Graph | Node) -> dict[str, Any]:
        return {"inputs": list(map(value_id, owner.inputs)), "outputs": list(map(value_id, owner.outputs))}

    def describe_nodes(nodes: Iterable[Node]) -> list[dict[str, Any]]:
        entries = []
        for node in nodes:
            entry = {"id": numbering.node(node), "name": node.name, "op": node.op_type, "domain": node.domain}
            entry |= interface(node)
            entry["attributes"] = {name: format_attribute(each.value) for name, each in node.attributes.items()}
            if node.subgraphs:
                entry["subgraphs"] = [{**interface(graph), "nodes": describe_nodes(graph)} for graph in node.subgraphs]
            entries.append(entry)
        return entries

    return {
        "source": view.model.label,
        **interface(view),
        "nodes": describe_nodes(view.forward),
        "forward": list(map(numbering.node, view.forward)),
        "backward": None if view.backward is None else list(map(numbering.node, view.backward)),
        "parameters": list(map(value_id, view.parameters)),
        "values": [_describe_value(view, listed[number], listed[number] in inputs) for number in sorted(listed)],
    }


def _describe_value(view: View, value: Value, is_input: bool) -> dict[str, Any]:
    facts, kind, shape = view.facts(value), "result", None
    if is_input:
        kind = "input"
    elif view.is_constant(value):
        kind = "constant"
    if facts.shape is not None:
        shape = [size if isinstance(size, int) else str(size) for size in facts.shape]
    number = view.numbering.value(value)
    return {"id": number, "name": value.name, "kind": kind, "dtype": dtype_text(facts.dtype), "shape": shape}
