"""The log: what the passes did, and the linear orders of the nodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tracefold.errors import printable
from tracefold.events import Change, PassRecord, events_of
from tracefold.ir.graph import Node, Value
from tracefold.program.program import Program
from tracefold.report.dump.view import View

_TAG_WIDTH, _NUMBER_WIDTH = 16, 4


def line(tag: str, text: str) -> str:
    centred = tag.rjust((_TAG_WIDTH + len(tag) + 1) // 2).ljust(_TAG_WIDTH)
    return f"[{centred}] {printable(text)}"


def heading(label: str) -> str:
    """Return the line that starts one model's log among those of several."""
    return line("PassRunner", f"Model '{label}'")


def program_log(program: Program, verbose: bool) -> list[str]:
    view, records = View.of(program, verbose), [*program.variants[0].snapshot.records, *program.records]
    lines = [text for record in records for text in _pass_lines(record, verbose)]
    lines.append(line("ExecutorFactory", "Linearize for forwarding order"))
    lines += _node_lines(view, view.forward)
    if view.backward is not None:
        lines.append(line("ExecutorFactory", "Linearize for backwarding order"))
        lines += _node_lines(view, view.backward)
    return lines


def _pass_lines(record: PassRecord, verbose: bool) -> Iterator[str]:
    shown = [change for change in events_of(Change, [record]) if verbose or not change.is_detail]
    if record.log_tag is None or not (shown or record.logged_when_idle):
        return
    yield line("PassRunner", f"Start running '{record.name}'")
    for change in shown:
        yield line(record.log_tag, change.verbose() if verbose else str(change))
    yield line("PassRunner", f"Finished running '{record.name}'")


def _operands(view: View, values: Iterable[Value | None]) -> str:
    return ",".join([view.number(value).rjust(_NUMBER_WIDTH) for value in values])


def _node_lines(view: View, nodes: Iterable[Node], indent: str = "") -> Iterator[str]:
    for node in nodes:
        outputs, inputs = _operands(view, node.outputs), _operands(view, node.inputs)
        number = f"@{view.numbering.node(node)}".rjust(_NUMBER_WIDTH)
        text = f"{indent}{outputs} = {number}_{node.op_type}({inputs})"
        if not view.verbose:
            yield line("Linearize", text)
            continue
        outputs, inputs = ", ".join(map(view.describe, node.outputs)), ", ".join(map(view.describe, node.inputs))
        yield line("Linearize", f"{text}  # {outputs} = {node.name or node.op_type}({inputs})")
        for graph in node.subgraphs:
            yield from _node_lines(view, graph, indent + "  | ")
