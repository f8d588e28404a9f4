"""The report as JSON or Markdown."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tracefold.errors import printable

VERSION = 1


def render(report: Mapping[str, Any], suffix: str) -> str:
    if suffix.lower() in (".md", ".markdown"):
        return "\n".join(_markdown(report) if "models" in report else _training_markdown(report)) + "\n"
    return json.dumps(report, indent=2, ensure_ascii=False) + "\n"


def _escaped(value: object) -> str:
    """Return text that Markdown shows as it is."""
    text = printable("" if value is None else str(value))
    return re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text.replace("&", "&amp;")).replace(
        "<", "&lt;"
    )


def _table(heads: list[str], rows: Iterable[Iterable[object]]) -> Iterator[str]:
    yield from ("", f"| {' | '.join(heads)} |", "|" + " --- |" * len(heads))
    for row in rows:
        yield f"| {' | '.join(map(_escaped, row))} |"


def _change(pair: Mapping[str, int | None]) -> str:
    return f"{pair['before']:,}" + ("" if pair["after"] is None else f" → {pair['after']:,}")


def _markdown(report: Mapping[str, Any]) -> Iterator[str]:
    compiles, models = report["compiles"], report["models"]
    yield from (f"# tracefold report (version {report['version']})", "")
    yield f"Compiles: {compiles['before']:,} before, {compiles['after']:,} after."
    if compiles["promotion_would_save"]:
        yield f"`--promote` would save {compiles['promotion_would_save']:,} of them."
    if report["error"]:
        yield from ("", f"**Failed:** {_escaped(report['error'])}")
    yield from _table(
        ["Source", "Output", "Feeds", "Nodes", "Bytes", "Compiled", "Reason", "Verification"],
        (
            [
                *(model[key] for key in ("source", "output", "feeds")),
                *(_change(model[key]) for key in ("nodes", "bytes")),
                "yes" if model["compiled"] else "no",
                model["reason"],
                f"{model['verified']}: {model['verification']}",
            ]
            for model in models
        ),
    )
    for model in models:
        if model["compiled"] or model["notes"] or len(models) == 1:
            yield from _details(model)


def _details(model: Mapping[str, Any]) -> Iterator[str]:
    yield from ("", f"## {_escaped(model['source'])}", "", f"- Program: {model['program']}")
    training = model["training"] or {}
    lists = {"Promoted": model["promoted"], "Inserted": model["inserted"], "Parameters": training.get("parameters")}
    lists["Training files"] = [training[key] for key in ("step", "state") if training.get(key)]
    yield from (f"- {title}: {_escaped(', '.join(names))}" for title, names in lists.items() if names)
    yield from (f"- {_escaped(note)}" for note in model["notes"])
    before, after = model["ops"]["before"], model["ops"]["after"]
    yield from _table(["Op", "Before", "After"], ([op, before.get(op, 0), after.get(op, 0)] for op in before | after))
    if model["rules"]:
        yield from _table(["Rule", "Hits"], model["rules"].items())


def _training_markdown(report: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"# tracefold training report (version {report['version']})", "")
    for key in ("source", "output", "loss", "optimizer", "examples", "batch_size", "steps", "sessions", "verified"):
        yield f"- {key.replace('_', ' ').capitalize()}: {_escaped(report[key])}"
    yield f"- Parameters: {_escaped(', '.join(report['parameters']))}"
    yield from _table(["Epoch", "Loss", "Validation loss"], (epoch.values() for epoch in report["epochs"]))
