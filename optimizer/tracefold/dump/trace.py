"""The trace format: a graph as a function of its inputs, with its constants spelled out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tracefold.dump.text import dtype_text, facts_text, format_attribute, format_tensor
from tracefold.dump.view import View
from tracefold.errors import printable
from tracefold.ir.graph import Value
from tracefold.ir.query import is_constant_node, reads


def trace(view: View) -> list[str]:
    body = list(_body(view))
    inputs = ", ".join(f"{view.number(value)}: {_type(view, value)}" for value in view.inputs)
    outputs = ", ".join(map(view.number, view.outputs))
    head = f"lazyTrace_{len(view.inputs) + len(body)}({inputs}) -> ({outputs}) {{"
    return [printable(head + _names(view, view.inputs)), *(f"  {printable(text)}" for text in body), "}"]


def _type(view: View, value: Value) -> str:
    return facts_text(view.facts(value)._replace(shape=None))


def _names(view: View, values: Iterable[Value]) -> str:
    described = ", ".join(map(view.describe, values)) if view.verbose else ""
    return described and f"  # {described}"


def _body(view: View) -> Iterator[str]:
    shown = set(view.inputs)

    def constants(values: Iterable[Value]) -> Iterator[str]:
        for value in values:
            weight = value.weight
            if value not in shown and (weight is not None or value in view.model.sparse):
                shown.add(value)
                dtype, text = view.facts(value).dtype, "<sparse>" if weight is None else format_tensor(weight)
                settings = f"dtype: {dtype_text(dtype)}, value: {text}"
                yield f"{view.number(value)} = Const[{settings}](){_names(view, [value])}"

    for node in view.forward:
        if is_constant_node(node) and node.outputs and node.outputs[0].weight:
            yield from constants(node.outputs)
            continue
        yield from constants(reads(node))
        typed = [value for value in (*node.inputs[node.op_type == "Where" :], *node.outputs) if value is not None]
        settings = [f"T: {_type(view, value)}" for value in typed[:1]]
        settings += [f"{name}: {format_attribute(node.attributes[name].value)}" for name in sorted(node.attributes)]
        outputs, inputs = (", ".join(map(view.number, side)) for side in (node.outputs, node.inputs))
        yield f"{outputs} = {node.op_type}[{', '.join(settings)}]({inputs}){_names(view, node.outputs)}"
    yield from constants(view.outputs)
