"""Words a diff, and writes it as text, Markdown or JSON."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from tracefold.diffing.records import ChangeEntry, DiffReport, NodeEntry, ValueChange
from tracefold.errors import counted, printable
from tracefold.events import Event
from tracefold.fingerprint.differences import is_promotable
from tracefold.fingerprint.outline import SHAPE
from tracefold.fingerprint.reasons import AttributeChanged, ConstantChanged, ConstantReshaped
from tracefold.report.records import VERSION
from tracefold.report.render import coded, escaped, with_code
from tracefold.report.view import first_few

MEANINGS = {
    "identical": "the same graph with the same constants",
    "constants": "only constants differ, so --promote would give the two one program",
    "sizes": "the same ops at other sizes",
    "structure": "the graphs differ, so the two need separate programs",
}
_MOST_CHANGES, _MOST_CONSTANTS, _MOST_NODES = 40, 12, 3


def like_changes(report: DiffReport) -> list[list[ChangeEntry]]:
    """Return all changes but the constants that have moved, in groups that look the same."""
    groups: dict[Hashable, list[ChangeEntry]] = {}
    for change in report.changes:
        if not _has_moved(change):
            groups.setdefault(_look(change), []).append(change)
    return list(groups.values())


def _has_moved(change: ChangeEntry) -> bool:
    """Return whether a constant is best told by how far it has moved. A shape is told by its values."""
    difference = change.difference
    is_shape = isinstance(difference, ConstantChanged) and difference.role == SHAPE and difference.after
    return change.values is not None and not is_shape


def _look(change: ChangeEntry) -> Hashable:
    match change.difference:
        case AttributeChanged(name=name, before=before, after=after):
            return name, before, after, change.sketches
        case ConstantChanged(before=before, after=after) | ConstantReshaped(before=before, after=after) if after:
            return change.difference.code, before, after
    ops = tuple(tuple(node.op for node in nodes) for nodes in (change.old_nodes, change.new_nodes))
    return (change.difference.code, ops, change.sketches) if change.sketches else id(change)


def moved_constants(report: DiffReport) -> list[tuple[ChangeEntry, ValueChange]]:
    """Return the constants that have moved. Those that cannot be fed or are not finite lead, then the largest."""
    moved = [(change, change.values) for change in report.changes if change.values and _has_moved(change)]
    return sorted(moved, key=lambda pair: _urgency(*pair), reverse=True)


def _urgency(change: ChangeEntry, values: ValueChange) -> tuple[bool, bool, float]:
    return not is_promotable(change.difference), values.not_finite[0] != values.not_finite[1], values.relative or 0


def places(group: Sequence[ChangeEntry]) -> list[str]:
    """Return where some changes are, each place once."""
    return list(dict.fromkeys(map(_place, group)))


def _place(change: ChangeEntry) -> str:
    names = (node.name for node in (*change.new_nodes, *change.old_nodes))
    return change.difference.module or next(names, getattr(change.difference, "name", str(change.difference)))


def node_text(node: NodeEntry) -> str:
    attributes = ", ".join(f"{name}={value}" for name, value in node.attributes.items())
    op = f"{node.op}<{attributes}>" if attributes else node.op
    return f"{op}({first_few(node.inputs)}) -> {first_few(node.outputs)}"


def _amount(values: ValueChange) -> str:
    parts = [] if values.relative is None else [f"by {100 * values.relative:.3g}%"]
    parts.append(f"largest difference {values.largest:.3g}")
    if values.changed < values.size / 2:
        parts.append(f"in {values.changed:,} of {values.size:,} values")
    if values.rank is not None:
        parts.append(f"rank {values.rank}")
    if any(values.not_finite):
        parts.append("NaN or infinite values: {:,} before, {:,} after".format(*values.not_finite))
    return ", ".join(parts)


def _items(
    report: DiffReport, word: Callable[[Event], str], quote: Callable[[str], str]
) -> Iterator[tuple[str, list[str]]]:
    """Yield the sentences for a reader, each with the lines that go under it."""
    groups, moved = like_changes(report), moved_constants(report)
    for first, *others in groups[:_MOST_CHANGES]:
        lines = []
        for sign, nodes in (("-", first.old_nodes), ("+", first.new_nodes)):
            lines += [f"{sign} {node_text(node)}" for node in nodes[:_MOST_NODES]]
            if rest := nodes[_MOST_NODES:]:
                lines.append(f"{sign} and {len(rest):,} more")
        if others:
            lines.append(f"and {len(others):,} more like it, in {first_few(places(others), _MOST_NODES)}")
        yield word(first.difference), list(map(printable, lines))
    for change, values in moved[:_MOST_CONSTANTS]:
        has_preview = getattr(change.difference, "after", "")
        yield word(change.difference) + ("" if has_preview else f": {_amount(values)}"), []
    if left_out := sum(map(len, groups[_MOST_CHANGES:])) + len(moved[_MOST_CONSTANTS:]):
        yield f"and {left_out:,} more; --format json lists them all", []
    yield from ((f"not counted: {quote(note)}", []) for note in report.notes)


def _headline(report: DiffReport) -> str:
    count = f" ({counted(len(report.changes), 'change')})" if report.changes else ""
    return f"{report.verdict}: {MEANINGS[report.verdict]}{count}"


def as_text(report: DiffReport) -> Iterator[str]:
    yield _headline(report)
    for sentence, lines in _items(report, str, str):
        yield printable(sentence)
        yield from (f"  {line}" for line in lines)


def as_markdown(report: DiffReport) -> Iterator[str]:
    yield from (f"# tracefold diff: {escaped(report.a)} and {escaped(report.b)}", "", f"**{_headline(report)}**", "")
    for sentence, lines in _items(report, with_code, escaped):
        yield f"- {sentence}"
        if lines:  # No line can close the fence, as none starts with a backtick.
            yield from ("  ```diff", *(f"  {line}" for line in lines), "  ```")


def as_json(report: DiffReport) -> dict[str, Any]:
    changes = [
        coded(change.difference)
        | {"nodes": {"before": list(map(asdict, change.old_nodes)), "after": list(map(asdict, change.new_nodes))}}
        | {"values": change.values and asdict(change.values) | {"not_finite": list(change.values.not_finite)}}
        for change in report.changes
    ]
    return {"version": VERSION, **vars(report), "changes": changes}
