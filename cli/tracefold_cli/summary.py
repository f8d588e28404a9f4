"""The summary of an `optimize` run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING

from tracefold.errors import counted
from tracefold_cli import terminal

if TYPE_CHECKING:
    from tracefold.report.records import ModelEntry, OptimizeReport, TrainingEntry, TrainReport
    from tracefold.training.records import ModuleSize

_MOST_LISTED = 6  # names in one line
_MOST_MODULES = 12
_MODELS_ALWAYS_SHOWN = 24  # Later models get a row only if they need a compile.


def human_size(count: float) -> str:
    if count < 1000:
        return f"{count:.0f} B"
    for unit, size in (("kB", 1e3), ("MB", 1e6)):
        if count / size < 999.5:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e9:.2f} GB"


def some(names: Sequence[object]) -> str:
    text = ", ".join(map(str, names[:_MOST_LISTED]))
    if len(names) > _MOST_LISTED:
        text += f" and {len(names) - _MOST_LISTED:,} more"
    return text


def show(report: OptimizeReport, files: Sequence[Path]) -> None:
    models = report.models
    if len(models) == 1:
        _show_ops(models[0])
    else:
        _show_models(models)
        files = files[::-1]  # The report and the programs were written last, and matter most.
    _show_compiles(report)
    _show_names("Promoted", [name for model in models for name in model.promoted])
    _show_names("Copies", [name for model in models for name in model.inserted])
    _show_names("Kept in float32", [kept.node for model in models for kept in model.kept_float32])
    if report.training is not None:
        _show_names(f"Parameters ({len(report.training.parameters):,})", report.training.parameters)
        show_trained(report.training)
    _show_verified(models)
    _show_sizes(models)
    if report.error is None:
        warn(report)
    if files:
        terminal.say(f"Wrote {some(files)}")


def warn(report: OptimizeReport) -> None:
    """Say what the user must not miss, even under -q."""
    sources: dict[str, list[str]] = {}  # of each warning
    for model in report.models:
        if model.verified == "not verified":
            sources.setdefault(f"not verified: {model.verification}", []).append(model.source)
        for note in model.notes:
            sources.setdefault(note, []).append(model.source)
    for text, names in sources.items():
        terminal.warning(f"{some(names)}: {text}")


def show_trained(training: TrainingEntry | TrainReport) -> None:
    """Say how much of each module is trained, and which shared weights no longer are."""
    modules, untied = training.modules, training.untied
    rows = [_size_row(entry.module, [entry]) for entry in modules[:_MOST_MODULES]]
    rest = modules[_MOST_MODULES:]
    if rest:
        rows.append(_size_row(f"{len(rest):,} more", rest))
    if len(modules) > 1:
        rows.append(_size_row("all", modules))
    terminal.show(terminal.table(["trained", "tensors", "values"], rows, numeric=("tensors", "values")))
    if untied:
        flags = _keep_tied_flags(untied)
        terminal.say(f"Untied: {some(untied)}. Each layer trains its own copy, unless you pass {flags}")


def _keep_tied_flags(names: Sequence[str]) -> str:
    if len(names) > _MOST_LISTED:
        return "--keep-tied GLOB"
    return " ".join(f"--keep-tied {quote(name)}" for name in names)


def _size_row(title: str, modules: Sequence[ModuleSize]) -> list[str]:
    tensors, values = sum(entry.tensors for entry in modules), sum(entry.values for entry in modules)
    return [title, f"{tensors:,}", f"{values:,}"]


def _show_names(title: str, names: Sequence[str]) -> None:
    if names:
        terminal.say(f"{title}: {some(list(dict.fromkeys(names)))}")


def _show_compiles(report: OptimizeReport) -> None:
    compiles = report.compiles
    text = f"Compiles: {compiles.before:,} before, {compiles.after:,} after"
    if len(report.models) == 1:
        text += f" ({report.models[0].reason})"
    terminal.say(text, style="bold")
    if compiles.promotion_would_save:
        terminal.say(f"--promote would save {counted(compiles.promotion_would_save, 'compile')}")
    for suggestion in report.suggestions:
        terminal.say(suggestion)


def _show_verified(models: Sequence[ModelEntry]) -> None:
    details = Counter(model.verification for model in models if model.verified == "passed")
    for detail, count in details.items():
        if len(models) > 1:
            terminal.say(f"Verified {counted(count, 'model')} {detail}", style="green")
        else:
            terminal.say(f"Verified {detail}", style="green")


def _show_sizes(models: Sequence[ModelEntry]) -> None:
    """Tell the sizes that were checked from those that are inferred, for each program."""
    for program in dict.fromkeys(model.program for model in models if model.sizes):
        entries = [(model.sizes, model.verified) for model in models if model.program == program and model.sizes]
        checked = [_as_text(sizes.exported) for sizes, verified in entries if verified == "passed"]
        terminal.say(f"Sizes checked: {'; '.join(dict.fromkeys(checked)) or 'none'}")
        sizes, _ = entries[0]
        if free := [name for name in sizes.exported if name not in sizes.pinned]:
            limits = [f"{name} up to {sizes.largest[name]}" if name in sizes.largest else name for name in free]
            terminal.say(f"Sizes inferred, not checked: any other {' and '.join(limits)}")
        if sizes.pinned:
            terminal.say(f"Each feeds file is for its own {' and '.join(sizes.pinned)}; other sizes fail")


def _as_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _show_ops(model: ModelEntry) -> None:
    before, after = model.ops.before, model.ops.after
    changed = [op for op in before | after if before.get(op) != after.get(op)]
    changed.sort(key=lambda op: -before.get(op, 0))
    rows = [[op, f"{before.get(op, 0):,}", f"{after.get(op, 0):,}"] for op in changed]
    rows.append(["all nodes", f"{model.nodes.before:,}", f"{model.nodes.after:,}"])
    rows.append(["size", human_size(model.bytes.before), human_size(model.bytes.after)])
    table = terminal.table(["op", "before", "after"], rows, numeric=("before", "after"))
    if changed:
        table.rows[len(changed) - 1].end_section = True
    terminal.show(table)


def _show_models(models: Sequence[ModelEntry]) -> None:
    shown = [model for index, model in enumerate(models) if model.compiled or index < _MODELS_ALWAYS_SHOWN]
    rows = [
        [
            model.source,
            model.program[:8],
            f"{model.nodes.before:,} -> {model.nodes.after:,}",
            f"{human_size(model.bytes.before)} -> {human_size(model.bytes.after)}",
            "yes" if model.compiled else "no",
            model.reason,
        ]
        for model in shown
    ]
    terminal.show(terminal.table(["model", "program", "nodes", "size", "compiles", "reason"], rows))
    if len(shown) < len(models):
        terminal.say(f"and {len(models) - len(shown):,} more that need no compile")
