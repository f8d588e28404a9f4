"""A report as the text of a file: Markdown if the file's name asks for that, and otherwise JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tracefold.errors import printable
from tracefold.report.records import BeforeAfter, ModelEntry, OptimizeReport, TrainReport, as_json

_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")  # An underscore inside a word is plain.


def render(report: OptimizeReport | TrainReport, path: Path) -> str:
    if path.suffix.lower() not in (".md", ".markdown"):
        return json.dumps(as_json(report), indent=2, ensure_ascii=False) + "\n"
    if isinstance(report, TrainReport):
        return "\n".join(_train_markdown(report)) + "\n"
    return "\n".join(_optimize_markdown(report)) + "\n"


def _escaped(value: object) -> str:
    """Return text that Markdown shows as it is."""
    if value is None:
        return ""
    text = printable(str(value)).replace("&", "&amp;")
    return _MARKUP.sub(r"\\\g<0>", text).replace("<", "&lt;")


def _table(heads: list[str], rows: Iterable[Iterable[object]]) -> Iterator[str]:
    yield ""
    yield f"| {' | '.join(heads)} |"
    yield "|" + " --- |" * len(heads)
    for row in rows:
        yield f"| {' | '.join(map(_escaped, row))} |"


def _change(pair: BeforeAfter[int]) -> str:
    return f"{pair.before:,} → {pair.after:,}"


def _optimize_markdown(report: OptimizeReport) -> Iterator[str]:
    yield f"# tracefold report (version {report.version})"
    yield ""
    yield f"Compiles: {report.compiles.before:,} before, {report.compiles.after:,} after."
    if report.compiles.promotion_would_save:
        yield f"`--promote` would save {report.compiles.promotion_would_save:,} of them."
    if report.error:
        yield ""
        yield f"**Failed:** {_escaped(report.error)}"
    heads = ["Source", "Output", "Feeds", "Nodes", "Bytes", "Compiled", "Reason", "Verification"]
    yield from _table(heads, map(_model_row, report.models))
    for model in report.models:
        if model.compiled or model.notes or len(report.models) == 1:
            yield from _model_details(model)


def _model_row(model: ModelEntry) -> list[object]:
    return [
        model.source,
        model.output,
        model.feeds,
        _change(model.nodes),
        _change(model.bytes),
        "yes" if model.compiled else "no",
        model.reason,
        f"{model.verified}: {model.verification}",
    ]


def _model_details(model: ModelEntry) -> Iterator[str]:
    yield from ("", f"## {_escaped(model.source)}", "", f"- Program: {model.program}")
    lists = {"Promoted": model.promoted, "Inserted": model.inserted}
    if model.training is not None:
        lists["Parameters"] = model.training.parameters
        lists["Training files"] = [path for path in (model.training.step, model.training.state) if path]
    for title, names in lists.items():
        if names:
            yield f"- {title}: {_escaped(', '.join(names))}"
    for note in model.notes:
        yield f"- {_escaped(note)}"
    before, after = model.ops.before, model.ops.after
    yield from _table(["Op", "Before", "After"], ([op, before.get(op, 0), after.get(op, 0)] for op in before | after))
    if model.rules:
        yield from _table(["Rule", "Hits"], model.rules.items())


def _train_markdown(report: TrainReport) -> Iterator[str]:
    yield f"# tracefold training report (version {report.version})"
    yield ""
    facts = {
        "Source": report.source,
        "Output": report.output,
        "Loss": report.loss,
        "Optimizer": report.optimizer,
        "Examples": report.examples,
        "Batch size": report.batch_size,
        "Steps": report.steps,
        "Sessions": report.sessions,
        "Verified": report.verified,
        "Parameters": ", ".join(report.parameters),
    }
    if report.best_epoch is not None:
        facts["Epoch kept"] = report.best_epoch
    for title, value in facts.items():
        yield f"- {title}: {_escaped(value)}"
    for note in report.notes:
        yield f"- {_escaped(note)}"
    rows = ([epoch.epoch, epoch.loss, epoch.validation_loss, epoch.validation_accuracy] for epoch in report.epochs)
    yield from _table(["Epoch", "Loss", "Validation loss", "Validation accuracy"], rows)
