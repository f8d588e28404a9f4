"""Writes a report as JSON, Markdown or HTML."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tracefold.compiler.compiled import Build
from tracefold.errors import printable
from tracefold.events import Event
from tracefold.fingerprint.reasons import sentence
from tracefold.report import view
from tracefold.report.records import BeforeAfter, ModelEntry, OptimizeReport, RunReport, TrainReport
from tracefold.report.view import Block, Line, Table

_MOST_REASONS = 40
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")  # An underscore inside a word is plain.


def render(report: OptimizeReport | TrainReport, path: Path, builds: Sequence[Build] = ()) -> str:
    """Return the text of a report's file: HTML or Markdown if its name asks for that, and otherwise JSON."""
    if path.suffix.lower() in (".html", ".htm"):
        from tracefold.report.html import pages

        return pages.train_page(report) if isinstance(report, TrainReport) else pages.optimize_page(report, builds)
    if path.suffix.lower() not in (".md", ".markdown"):
        return json.dumps(as_json(report), indent=2, ensure_ascii=False) + "\n"
    paragraphs = _train_markdown(report) if isinstance(report, TrainReport) else _optimize_markdown(report)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def as_json(report: OptimizeReport | TrainReport | RunReport) -> dict[str, Any]:
    """Return a report as plain dicts and lists. Its events become sentences, and are listed with their codes too."""
    result = asdict(report)
    if isinstance(report, OptimizeReport):
        result["models"] = list(map(_model_json, report.models, result["models"]))
        result |= {"suggestions": list(map(str, report.suggestions)), "events": _coded(report.suggestions)}
    elif isinstance(report, TrainReport):
        result |= {"notes": list(map(str, report.notes)), "events": _coded(report.notes)}
    return result


def _model_json(model: ModelEntry, plain: dict[str, Any]) -> dict[str, Any]:
    entry = {"reason" if key == "reasons" else key: value for key, value in plain.items()}
    entry |= {"reason": sentence(model.reasons), "notes": list(map(str, model.notes))}
    if model.metadata is None:
        del entry["metadata"]
    return entry | {"events": _coded([*model.reasons, *(note for note in model.notes if note not in model.reasons)])}


def coded(event: Event) -> dict[str, Any]:
    return {"code": event.code, "message": str(event), **asdict(event)}  # type: ignore[call-overload]


def _coded(events: Sequence[Event]) -> list[dict[str, Any]]:
    return list(map(coded, events))


def escaped(value: object) -> str:
    """Return text that Markdown shows as it is."""
    if value is None:
        return ""
    text = printable(str(value)).replace("&", "&amp;")
    return _MARKUP.sub(r"\\\g<0>", text).replace("<", "&lt;")


def with_code(event: Event) -> str:
    """Return an event's sentence for Markdown, with its names as code."""
    parts = enumerate(view.name_parts(event))
    return "".join(f"`{printable(part)}`" if place % 2 and part else escaped(part) for place, part in parts)


def _markdown(block: Block) -> str:
    if isinstance(block, Line):
        return escaped(block.text)
    rows = [block.headings, ["---"] * len(block.headings), *block.rows]
    return "\n".join(f"| {' | '.join(map(escaped, row))} |" for row in rows)


def _bullets(items: Iterable[object]) -> str:
    return "\n".join(f"- {escaped(item)}" for item in items)


def _optimize_markdown(report: OptimizeReport) -> Iterator[str]:
    yield f"# tracefold report (version {report.version})"
    culprits = view.culprits(report)
    if report.error:
        failure, *causes = report.error.split("\n")
        yield f"**Failed:** {escaped(failure)}"
        yield from map(_what_changed, culprits) if culprits else [_bullets(map(str.strip, causes))]
    yield from map(_markdown, view.findings(report))
    headings = ["Source", "Output", "Feeds", "Nodes", "Bytes", "Compiled", "Reason", "Verification"]
    yield _markdown(Table(headings, list(map(_model_row, report.models))))
    for model in report.models:
        if model.notes or (not culprits and (model.compiled or len(report.models) == 1)):
            yield from _model_details(model)


def _what_changed(model: ModelEntry) -> str:
    lines = [f"## What changed in {escaped(model.source)}", ""]
    lines += [f"- {with_code(reason)}" for reason in model.reasons[:_MOST_REASONS]]
    if rest := model.reasons[_MOST_REASONS:]:
        lines.append(f"- and {len(rest):,} more")
    return "\n".join(lines)


def _model_row(model: ModelEntry) -> list[object]:
    files, sizes = [model.source, model.output, model.feeds], [_change(model.nodes), _change(model.bytes)]
    compiles = ["yes" if model.compiled else "no", sentence(model.reasons)]
    return [*files, *sizes, *compiles, f"{model.verified}: {model.verification}"]


def _change(pair: BeforeAfter[int]) -> str:
    return f"{pair.before:,} → {pair.after:,}"


def _model_details(model: ModelEntry) -> Iterator[str]:
    yield f"## {escaped(model.source)}"
    lists = {"Program": [model.program], "Promoted": model.promoted, "Inserted": model.inserted}
    if model.training is not None:
        lists["Parameters"] = model.training.parameters
        lists["Training files"] = [path for path in (model.training.step, model.training.state) if path]
    yield _bullets([*(f"{title}: {', '.join(names)}" for title, names in lists.items() if names), *model.notes])
    before, after = model.ops.before, model.ops.after
    rows = [[op, before.get(op, 0), after.get(op, 0)] for op in before | after]
    yield _markdown(Table(["Op", "Before", "After"], rows))
    if model.rules:
        yield _markdown(Table(["Rule", "Hits"], list(model.rules.items())))


def _train_markdown(report: TrainReport) -> Iterator[str]:
    yield f"# tracefold training report (version {report.version})"
    facts = {
        "Source": report.source,
        "Output": report.output,
        "Loss": report.loss,
        "Optimizer": report.optimizer,
        "Examples": report.examples,
        "Batch size": report.batch_size,
        "Verified": report.verified,
        "Epoch kept": report.best_epoch,
        "Parameters": ", ".join(report.parameters),
    }
    yield _bullets([*(f"{title}: {value}" for title, value in facts.items() if value is not None), *report.notes])
    yield from map(_markdown, view.training_findings(report, every_epoch=True))
