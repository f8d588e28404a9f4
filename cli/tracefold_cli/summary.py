"""The summary of an `optimize` run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import Any

from tracefold_cli import terminal

_MOST_LISTED, _MOST_MODULES = 6, 12


def human_size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def some(names: Sequence[object]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(map(str, names[:_MOST_LISTED])) + (f" and {more:,} more" if more > 0 else "")


def show(report: Mapping[str, Any], files: Sequence[Path]) -> None:
    models, compiles = report["models"], report["compiles"]
    if len(models) == 1:
        _one(models[0])
    else:
        _several(models)
    terminal.say(f"Compiles: {compiles['before']:,} before, {compiles['after']:,} after" + _why(models), style="bold")
    if saved := compiles["promotion_would_save"]:
        terminal.say(f"--promote would save {saved:,} compile{'s' * (saved != 1)}")
    for title, key in (("Promoted", "promoted"), ("Copies", "inserted")):
        if names := list(dict.fromkeys(name for model in models for name in model[key])):
            terminal.say(f"{title}: {some(names)}")
    if training := report["training"]:
        terminal.say(f"Parameters ({len(training['parameters']):,}): {some(training['parameters'])}")
        show_trained(training)
    for detail, count in Counter(m["verification"] for m in models if m["verified"] == "passed").items():
        terminal.say(f"Verified{f' {count:,} models' * (len(models) > 1)} {detail}", style="green")
    if not report["error"]:
        warn(report)
    if files:
        terminal.say(f"Wrote {some(files[::-1] if len(models) > 1 else files)}")


def show_trained(training: Mapping[str, Any]) -> None:
    """Say how much of each module is trained, and which shared weights no longer are."""
    modules = training["modules"]
    rows = [[entry["module"], f"{entry['tensors']:,}", f"{entry['values']:,}"] for entry in modules[:_MOST_MODULES]]
    for title, group in ((f"{len(modules) - _MOST_MODULES:,} more", modules[_MOST_MODULES:]), ("all", modules)):
        if group and len(modules) > 1:
            rows.append([title, *(f"{sum(entry[key] for entry in group):,}" for key in ("tensors", "values"))])
    terminal.show(terminal.table(["trained", "tensors", "values"], rows, numeric=("tensors", "values")))
    if untied := training["untied"]:
        flags = " ".join(f"--keep-tied {quote(name)}" for name in untied[:_MOST_LISTED])
        advice = flags if len(untied) <= _MOST_LISTED else "--keep-tied GLOB"
        terminal.say(f"Untied: {some(untied)}. Each reader trains its own copy, unless you pass {advice}")


def warn(report: Mapping[str, Any]) -> None:
    """Say what the user must not miss, even under -q."""
    warnings: dict[str, list[str]] = {}
    for model in report["models"]:
        unchecked = [f"not verified: {model['verification']}"] * (model["verified"] == "not verified")
        for text in (*unchecked, *model["notes"]):
            warnings.setdefault(text, []).append(model["source"])
    for text, sources in warnings.items():
        terminal.warning(f"{some(sources)}: {text}")


def _why(models: Sequence[Mapping[str, Any]]) -> str:
    return f" ({models[0]['reason']})" if len(models) == 1 else ""


def _one(model: Mapping[str, Any]) -> None:
    before, after = model["ops"]["before"], model["ops"]["after"]
    changed = sorted(
        (op for op in before | after if before.get(op) != after.get(op)), key=lambda op: -before.get(op, 0)
    )
    rows = [[op, f"{before.get(op, 0):,}", f"{after.get(op, 0):,}"] for op in changed]
    rows.append(["all nodes", *(f"{model['nodes'][side]:,}" for side in ("before", "after"))])
    rows.append(["size", *(human_size(model["bytes"][side]) for side in ("before", "after"))])
    table = terminal.table(["op", "before", "after"], rows, numeric=("before", "after"))
    table.rows[len(changed) - 1].end_section = bool(changed)
    terminal.show(table)


def _several(models: Sequence[Mapping[str, Any]]) -> None:
    shown = [model for index, model in enumerate(models) if model["compiled"] or index < 4 * _MOST_LISTED]
    rows = [
        [
            model["source"],
            model["program"][:8],
            "{before:,} -> {after:,}".format(**model["nodes"]),
            " -> ".join(map(human_size, model["bytes"].values())),
            "yes" if model["compiled"] else "no",
            model["reason"],
        ]
        for model in shown
    ]
    terminal.show(terminal.table(["model", "program", "nodes", "size", "compiles", "reason"], rows))
    if len(shown) < len(models):
        terminal.say(f"and {len(models) - len(shown):,} more that need no compile")
