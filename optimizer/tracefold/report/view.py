"""What a report says to a reader, as lines and tables. The terminal, Markdown and HTML render these."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from shlex import quote
from typing import Literal, NamedTuple

from tracefold.errors import counted
from tracefold.events import Event
from tracefold.fingerprint.reasons import sentence
from tracefold.options import flag
from tracefold.passes.quantization import Quantized
from tracefold.report.records import ModelEntry, OptimizeReport, RunReport, TrainingEntry, TrainReport

_MOST_LISTED = 6  # names in one line
_MOST_ROWS = 12  # of modules or epochs
_MODELS_ALWAYS_SHOWN = 24  # Later models get a row only if they need a compile.


class Line(NamedTuple):
    """A line of text, with its style on a terminal."""

    text: str
    style: Literal["", "bold", "green"] = ""


class Table(NamedTuple):
    """Rows of cells under headings."""

    headings: list[str]
    rows: Sequence[Sequence[object]]
    numeric: Collection[str] = ()  # the headings of the columns that are aligned right
    totals: int = 0  # how many rows at the end are set apart


Block = Line | Table


def first_few(names: Sequence[object], most: int = _MOST_LISTED) -> str:
    text = ", ".join(map(str, names[:most]))
    return text + (f" and {len(names) - most:,} more" if len(names) > most else "")


def name_parts(event: Event) -> list[str]:
    """Split an event's sentence, so that each second part is a name. A name with a backtick leaves it whole."""
    return [str(event)] if "`" in repr(event) else str(event).split("`")


def warnings(report: OptimizeReport) -> Iterator[str]:
    """Yield what the user must not miss, each text once, behind the models that it concerns."""
    sources: dict[str, list[str]] = {}
    for model in report.models:
        if model.verified == "not verified":
            sources.setdefault(f"not verified: {model.verification}", []).append(model.source)
        for note in model.notes:
            sources.setdefault(str(note), []).append(model.source)
    return (f"{first_few(names)}: {text}" for text, names in sources.items())


def culprits(report: OptimizeReport) -> list[ModelEntry]:
    """Return the models whose compiles have failed --max-compiles, if that is why the call has failed."""
    if report.failed_check != "max_compiles":
        return []
    return [model for model in report.models if model.compiled][:_MODELS_ALWAYS_SHOWN]


def overview(report: OptimizeReport) -> Iterator[Block]:
    """Yield a table of one model's changed ops, or of the models."""
    if len(report.models) == 1:
        yield changed_ops(report.models[0])
        return
    shown = [model for index, model in enumerate(report.models) if model.compiled or index < _MODELS_ALWAYS_SHOWN]
    yield Table(["model", "program", "nodes", "size", "compiles", "reason"], list(map(_model_row, shown)))
    if len(shown) < len(report.models):
        yield Line(f"and {len(report.models) - len(shown):,} more that need no compile")


def changed_ops(model: ModelEntry) -> Table:
    before, after = model.ops.before, model.ops.after
    changed = [op for op in before | after if before.get(op) != after.get(op)]
    changed.sort(key=lambda op: -before.get(op, 0))
    rows = [[op, f"{before.get(op, 0):,}", f"{after.get(op, 0):,}"] for op in changed]
    rows.append(["all nodes", f"{model.nodes.before:,}", f"{model.nodes.after:,}"])
    rows.append(["size", size_text(model.bytes.before), size_text(model.bytes.after)])
    return Table(["op", "before", "after"], rows, numeric=("before", "after"), totals=2)


def _model_row(model: ModelEntry) -> list[str]:
    nodes = f"{model.nodes.before:,} -> {model.nodes.after:,}"
    size = f"{size_text(model.bytes.before)} -> {size_text(model.bytes.after)}"
    return [model.source, model.program[:8], nodes, size, "yes" if model.compiled else "no", sentence(model.reasons)]


def size_text(count: float) -> str:
    if count < 1000:
        return f"{count:.0f} B"
    for unit, size in (("kB", 1e3), ("MB", 1e6)):
        if count / size < 999.5:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e9:.2f} GB"


def findings(report: OptimizeReport) -> Iterator[Block]:
    """Yield what a call of `optimize` has decided and checked."""
    models, compiles = report.models, report.compiles
    reason = f" ({sentence(models[0].reasons)})" if len(models) == 1 else ""
    yield Line(f"Compiles: {compiles.before:,} before, {compiles.after:,} after{reason}", "bold")
    if compiles.promotion_would_save:
        yield Line(f"--promote would save {counted(compiles.promotion_would_save, 'compile')}")
    yield from (Line(str(suggestion)) for suggestion in report.suggestions)
    yield from _names("Promoted", [name for model in models for name in model.promoted])
    yield from _names("Copies", [name for model in models for name in model.inserted])
    yield from _names("Kept in float32", [kept.node for model in models for kept in model.kept_float32])
    for matrices in {model.program: model.quantized for model in models}.values():
        yield from _quantized(matrices)
    if report.training is not None:
        yield from _names(f"Parameters ({len(report.training.parameters):,})", report.training.parameters)
        yield from _trained(report.training)
    for detail, count in Counter(model.verification for model in models if model.verified == "passed").items():
        yield Line(f"Verified {counted(count, 'model')} {detail}" if len(models) > 1 else f"Verified {detail}", "green")
    yield from _sizes(models)


def _names(title: str, names: Sequence[str]) -> Iterator[Line]:
    if names:
        yield Line(f"{title}: {first_few(list(dict.fromkeys(names)))}")


def _quantized(matrices: Sequence[Quantized]) -> Iterator[Line]:
    """Yield how many weights have each number of bits, and which have more than were asked for."""
    for bits in (4, 8):
        if errors := [each.error for each in matrices if each.bits == bits]:
            yield Line(f"Stored {counted(len(errors), 'weight')} in {bits} bits, changed by at most {max(errors):.1%}")
    for bits, reason in dict.fromkeys((each.bits, each.reason) for each in matrices if each.reason):
        names = [each.name for each in matrices if (each.bits, each.reason) == (bits, reason)]
        yield from _names(f"Kept in {bits} bits ({reason})", names)


def _trained(training: TrainingEntry | TrainReport) -> Iterator[Block]:
    """Yield how much of each module is trained, and which shared weights no longer are."""
    modules, untied = training.modules, training.untied
    groups = {entry.module: [entry] for entry in modules[:_MOST_ROWS]}
    if rest := modules[_MOST_ROWS:]:
        groups[f"{len(rest):,} more"] = rest
    parts = list(groups.items())
    if len(modules) > 1:
        parts.append(("all", modules))
    rows = [[name, f"{sum(e.tensors for e in part):,}", f"{sum(e.values for e in part):,}"] for name, part in parts]
    yield Table(["trained", "tensors", "values"], rows, numeric=("tensors", "values"))
    if untied:
        flags = " ".join(f"--keep-tied {quote(name)}" for name in (untied if len(untied) <= _MOST_LISTED else ["GLOB"]))
        yield Line(f"Untied: {first_few(untied)}. Each layer trains its own copy, unless you pass {flags}")


def _sizes(models: Sequence[ModelEntry]) -> Iterator[Line]:
    """Tell the sizes that were checked from those that are inferred, for each program."""
    for program in dict.fromkeys(model.program for model in models if model.sizes):
        entries = [(model.sizes, model.verified) for model in models if model.program == program and model.sizes]
        checked = [_assignments(sizes.exported) for sizes, verified in entries if verified == "passed"]
        yield Line(f"Sizes checked: {'; '.join(dict.fromkeys(checked)) or 'none'}")
        sizes, _ = entries[0]
        if free := [name for name in sizes.exported if name not in sizes.pinned]:
            limits = [f"{name} up to {sizes.largest[name]}" if name in sizes.largest else name for name in free]
            yield Line(f"Sizes inferred, not checked: any other {' and '.join(limits)}")
        if sizes.pinned:
            yield Line(f"Each feeds file is for its own {' and '.join(sizes.pinned)}; other sizes fail")


def _assignments(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def training_findings(report: TrainReport, every_epoch: bool = False) -> Iterator[Block]:
    """Yield how a run of `train` went."""
    yield _epochs(report, 1 if every_epoch else math.ceil(len(report.epochs) / _MOST_ROWS))
    if report.stopped == "patience":
        yield Line(f"Stopped after epoch {report.epochs[-1].epoch}, as the validation loss no longer fell")
    if report.best_epoch is not None:
        yield Line(f"Kept epoch {report.best_epoch}, which has the lowest validation loss")
    yield from _trained(report)
    yield from _quantized(report.quantized)
    if report.picked:
        flags = " ".join(f"{flag(name)} {value}" for name, value in report.picked.items())
        yield Line(f"Picked for this model and data: {flags}")
    held_out = f", and {report.validation_examples:,} for validation" if report.validation_examples else ""
    yield Line(f"Examples: {report.examples:,} in batches of {report.batch_size:,}{held_out}")
    yield from _names("Classes", report.classes)
    yield from _names("Made from the tokens", report.made_inputs)
    if report.shift_labels:
        yield Line("Labels are shifted: each position learns the next token")
    if report.mask is not None:
        yield Line(f"Positions that {report.mask} hides are left out of the loss")
    for table, row in report.padding_rows.items():
        yield Line(f"Row {row} of {table} is zero, so lookups do not train it, unless you pass --learn-padding")
    steps = report.steps - report.resumed_at
    parameters = counted(len(report.parameters), "parameter")
    yield Line(f"Trained {parameters} for {counted(steps, 'step')} in {report.seconds:.1f} s")
    yield Line(f"Sessions created: {report.sessions:,} (step sizes: {report.compiles.before:,})", "bold")
    if report.verified == "passed":
        yield Line(f"Verified {report.verification}", "green")


def _epochs(report: TrainReport, spacing: int) -> Table:
    """Return the losses of evenly spaced epochs, and of the last."""
    shown = [*report.epochs[: -1 : spacing or 1], *report.epochs[-1:]]
    columns = {
        "epoch": [str(epoch.epoch) for epoch in shown],
        "loss": [_number(epoch.loss, ".5g") for epoch in shown],
        "validation loss": [_number(epoch.validation_loss, ".5g") for epoch in shown],
        "accuracy": [_number(epoch.validation_accuracy, ".1%") for epoch in shown],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    return Table(list(columns), list(zip(*columns.values(), strict=True)), numeric=list(columns))


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def run_findings(report: RunReport) -> Iterator[Block]:
    """Yield what a call of `run` has compiled and timed."""
    rows = [
        [each.source, _ms(each.compile_seconds), _ms(each.run_seconds), first_few(each.promoted) or "nothing"]
        for each in report.models
        if each.compiled
    ]
    if rows:
        yield Table(["compiled for", "compile", "run", "promoted"], rows, numeric=("compile", "run"))
    yield Line(f"Sessions created: {report.sessions:,} for {len(report.models):,} models", "bold")
    yield Line(f"Compiles on {report.backend}: {report.compiles:,}; loaded from the cache: {report.cache_hits:,}")
    yield Line(f"Time compiling: {_ms(report.compile_seconds)}")
    yield Line(f"Time per run: {_ms(report.run_seconds)} (median)")
    for cost in report.promotion_cost:
        promoted, baked = cost.promoted_seconds, cost.baked_seconds
        yield Line(f"Cost of promotion: {_ms(promoted)} per run, against {_ms(baked)} baked ({promoted / baked:.2f}x)")
    if saved := [model.outputs for model in report.models if model.outputs]:
        yield Line(f"Wrote {first_few(saved)}")


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{3 if seconds < 0.001 else 1}f} ms"
