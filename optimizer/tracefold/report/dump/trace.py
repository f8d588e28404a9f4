"""The trace format: a graph as a function of its inputs, with its constants spelled out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tracefold.errors import printable
from tracefold.ir.graph import Node, Value
from tracefold.ir.query import is_constant_node, reads
from tracefold.report.dump.view import View
from tracefold.shapes.text import dtype_text, facts_text, format_attribute, format_tensor


def trace(view: View) -> list[str]:
    body = list(_body(view))
    inputs = ", ".join(f"{view.number(value)}: {_type(view, value)}" for value in view.inputs)
    outputs = ", ".join(map(view.number, view.outputs))
    head = f"lazyTrace_{len(view.inputs) + len(body)}({inputs}) -> ({outputs}) {{"
    return [printable(head + _names_comment(view, view.inputs)), *(f"  {printable(text)}" for text in body), "}"]


def _type(view: View, value: Value) -> str:
    return facts_text(view.facts(value)._replace(shape=None))


def _names_comment(view: View, values: Iterable[Value]) -> str:
    """Return the comment that ends a verbose line."""
    if not view.verbose:
        return ""
    described = ", ".join(map(view.describe, values))
    if not described:
        return ""
    return f"  # {described}"


def _body(view: View) -> Iterator[str]:
    shown = set(view.inputs)

    def new_constants(values: Iterable[Value]) -> Iterator[str]:
        for value in values:
            if value not in shown and view.is_constant(value):
                shown.add(value)
                yield _constant_line(view, value)

    for node in view.forward:
        if is_constant_node(node) and node.outputs and node.outputs[0].weight is not None:
            yield from new_constants(node.outputs)
        else:
            yield from new_constants(reads(node))
            yield _node_line(view, node)
    yield from new_constants(view.outputs)


def _constant_line(view: View, value: Value) -> str:
    text = "<sparse>" if value.weight is None else format_tensor(value.weight)
    settings = f"dtype: {dtype_text(view.facts(value).dtype)}, value: {text}"
    return f"{view.number(value)} = Const[{settings}](){_names_comment(view, [value])}"


def _node_line(view: View, node: Node) -> str:
    settings = []
    typed = _typed_operand(node)
    if typed is not None:
        settings.append(f"T: {_type(view, typed)}")
    settings += [f"{name}: {format_attribute(node.attributes[name].value)}" for name in sorted(node.attributes)]
    outputs = ", ".join(map(view.number, node.outputs))
    inputs = ", ".join(map(view.number, node.inputs))
    return f"{outputs} = {node.op_type}[{', '.join(settings)}]({inputs}){_names_comment(view, node.outputs)}"


def _typed_operand(node: Node) -> Value | None:
    """Return the value whose type is shown as the node's `T`: its first input, or else its first output."""
    inputs = node.inputs
    if node.op_type == "Where":
        inputs = inputs[1:]  # The condition is always boolean.
    return next(filter(None, (*inputs, *node.outputs)), None)
