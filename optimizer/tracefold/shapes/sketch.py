"""A sketch: a small region of a graph as boxes of text. It outlives the graph, and a report can draw it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from itertools import islice
from typing import Literal, NamedTuple

from tracefold.ir.graph import Node, Value
from tracefold.ir.query import reads
from tracefold.shapes.text import dtype_text, format_attribute, format_tensor
from tracefold.weights.weight import Weight

_MOST_NODES, _MOST_RESULTS, _MOST_LINES, _MOST_OPERANDS, _MOST_ITEMS = 14, 4, 4, 6, 4


class Box(NamedTuple):
    kind: Literal["node", "constant", "context"]  # The context is what the region reads, and who reads it.
    title: str
    lines: tuple[str, ...]


class Sketch(NamedTuple):
    boxes: tuple[Box, ...] = ()
    edges: tuple[tuple[int, int], ...] = ()
    omitted: int = 0  # nodes


def weight_text(weight: Weight) -> str:
    """Return a tiny tensor's values, or else its type and shape."""
    if 0 < weight.size <= _MOST_ITEMS:
        return format_tensor(weight)
    return f"{dtype_text(weight.dtype)}[{','.join(map(str, weight.dims))}]"


def sketch(nodes: Collection[Node], results: Iterable[tuple[Value, str]], type_of: Callable[[Value], str]) -> Sketch:
    """Sketch the first few nodes. `results` are the values that leave the region, each with its reader's title."""
    shown = list(islice(nodes, _MOST_NODES))
    boxes = [Box("node", node.op_type, _lines(node)) for node in shown]
    places = {value: place for place, node in enumerate(shown) for value in node.outputs}

    def place_of(value: Value) -> int:
        if value not in places:
            places[value] = len(boxes)
            if weight := _stored(value):
                boxes.append(Box("constant", "constant", (weight_text(weight),)))
            else:
                boxes.append(_context(value.producer.op_type if value.producer else value.name, type_of(value)))
        return places[value]

    edges = []
    for place, node in enumerate(shown):
        computed = [value for value in reads(node) if not _stored(value)]
        edges += [(place_of(value), place) for value in computed[:_MOST_OPERANDS]]
    for value, reader in islice(dict.fromkeys(results), _MOST_RESULTS):
        edges.append((place_of(value), len(boxes)))
        boxes.append(_context(reader, type_of(value) if value.producer in shown else ""))
    return Sketch(tuple(boxes), tuple(dict.fromkeys(edges)), len(nodes) - len(shown))


def _stored(value: Value) -> Weight | None:
    return None if value.is_graph_input else value.weight


def _context(title: str, kind: str) -> Box:
    return Box("context", title, (kind,) if kind else ())


def _lines(node: Node) -> tuple[str, ...]:
    """Return a node's constant inputs, each after its position, and its attributes."""
    weights = [(index, _stored(value)) for index, value in enumerate(node.inputs) if value]
    lines = [f"{index}: {weight_text(weight)}" for index, weight in weights if weight]
    lines += [f"{name}={format_attribute(attribute.value)}" for name, attribute in node.attributes.items()]
    return (*lines[: _MOST_LINES - 1], "...") if len(lines) > _MOST_LINES else tuple(lines)
