"""The pass log and the linear orders."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from tracefold.dump.view import View
from tracefold.errors import printable
from tracefold.storage.model import subgraphs

_TAG_WIDTH, _NUMBER_WIDTH = 16, 4


def line(tag: str, text: str) -> str:
    return f"[{tag.rjust((_TAG_WIDTH + len(tag) + 1) // 2):<{_TAG_WIDTH}}] {printable(text)}"


def number(text: str) -> str:
    return text.rjust(_NUMBER_WIDTH)


def heading(label: str) -> str:
    """Return the line that starts one model's log among those of several."""
    return line("PassRunner", f"Model '{label}'")


def pass_block(name: str, tag: str, texts: Iterable[str]) -> list[str]:
    return [
        line("PassRunner", f"Start running '{name}'"),
        *(line(tag, text) for text in texts),
        line("PassRunner", f"Finished running '{name}'"),
    ]


def orders(view: View) -> Iterator[str]:
    yield line("ExecutorFactory", "Linearize for forwarding order")
    yield from _nodes(view, view.forward, "")
    if view.backward is not None:
        yield line("ExecutorFactory", "Linearize for backwarding order")
        yield from _nodes(view, view.backward, "")


def _nodes(view: View, nodes: Iterable[ir.Node], indent: str) -> Iterator[str]:
    for node in nodes:
        outputs, inputs = (",".join([number(view.number(v)) for v in side]) for side in (node.outputs, node.inputs))
        text = f"{indent}{outputs} = {number(f'@{view.numbering.node(node)}')}_{node.op_type}({inputs})"
        if view.verbose:
            outputs, inputs = (", ".join(map(view.describe, side)) for side in (node.outputs, node.inputs))
            text += f"  # {outputs} = {node.name or node.op_type}({inputs})"
        yield line("Linearize", text)
        for graph in subgraphs(node) if view.verbose else ():
            yield from _nodes(view, graph, indent + "  | ")
