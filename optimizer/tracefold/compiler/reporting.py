"""Counts the compiles of a call, and makes its report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx

from tracefold.compiler.compiled import Build, OutputPaths
from tracefold.compiler.suggestions import suggestions
from tracefold.dump.events import Copied, KeptFloat32, NotFolded, events_of
from tracefold.errors import counted
from tracefold.options import Options
from tracefold.promotion import reasons
from tracefold.promotion.history import History
from tracefold.promotion.policy import Decision
from tracefold.report.records import BeforeAfter, Compiles, ModelEntry, OptimizeReport, TrainingEntry
from tracefold.shapes.fallback import read_type
from tracefold.verify.verdict import FAILED, NOT_VERIFIED

_MOST_REASONS = 20
_OTHER_METADATA = "its program's file has the metadata of an earlier model; its own is in the JSON report"


def make_report(
    builds: Sequence[Build], decisions: Sequence[Decision], options: Options, history: History | None
) -> OptimizeReport:
    first_sources: dict[str, str] = {}  # of each program
    entries = []
    for build, decision in zip(builds, decisions, strict=True):
        program = build.compiled.backend_digest()
        if history is not None and history.knows(program):
            entries.append(_entry(build, options, False, "the history has this program"))
        elif program in first_sources:
            entries.append(_entry(build, options, False, f"same program as {first_sources[program]}"))
        else:
            first_sources[program] = build.source.label
            entries.append(_entry(build, options, True, _why_it_compiles(build, decision, options)))
    compiles = _count_compiles(builds, entries, options)
    error = _failure(entries, compiles.after, options)
    if error is not None:
        entries = [with_paths(entry, OutputPaths()) for entry in entries]
    return OptimizeReport(
        compiles=compiles,
        models=entries,
        training=entries[0].training,
        suggestions=suggestions(builds, options),
        error=error,
    )


def with_paths(entry: ModelEntry, paths: OutputPaths) -> ModelEntry:
    training = entry.training and replace(entry.training, step=paths.step, state=paths.state)
    return replace(entry, output=paths.model, feeds=paths.feeds, training=training)


def _step_sizes(options: Options) -> int:
    """Count the distinct step sizes that --steps covers."""
    decays = options.lr_decay != 1 and options.step_size(0) != 0
    if options.train and options.optimizer != "none" and decays:
        return options.steps
    return 1


def _compiles_per_program(options: Options) -> int:
    return _step_sizes(options) if options.promote is False else 1


def _why_it_compiles(build: Build, decision: Decision, options: Options) -> str:
    changes = list(build.source.changes or decision.changes) or [
        "the model is known, but the options or the release differ"
    ]
    if _compiles_per_program(options) > 1:
        changes.append(f"the step size is a constant with {_step_sizes(options):,} values")
    return reasons.sentence(changes)


def _count_compiles(builds: Sequence[Build], entries: Sequence[ModelEntry], options: Options) -> Compiles:
    before = len({build.source.as_given.variant_key({}) for build in builds}) * _step_sizes(options)
    structures = [build.source.structure for build, entry in zip(builds, entries, strict=True) if entry.compiled]
    after = len(structures) * _compiles_per_program(options)
    if options.promotes_changes:
        return Compiles(before, after, promotion_would_save=0)
    fewest = len(structures) if options.train else len(set(structures))
    return Compiles(before, after, promotion_would_save=after - fewest)


def _entry(build: Build, options: Options, compiles: bool, reason: str) -> ModelEntry:
    source, compiled = build.source, build.compiled
    notes, metadata = list(build.notes), None
    if source.metadata != compiled.metadata:
        notes.append(_OTHER_METADATA)
        metadata = source.metadata
    return ModelEntry(
        source=source.label,
        output=build.paths.model,
        feeds=build.paths.feeds,
        program=compiled.digest(),
        compiled=compiles,
        reason=reason,
        promoted=list(compiled.feeds_of(source)),
        dynamic_axes=_freed_axes(source.file.lazy.proto.graph, compiled.lazy.proto.graph),
        sizes=source.sizes,
        inserted=[event.name for event in events_of(Copied, compiled.passes)],
        nodes=BeforeAfter(sum(source.op_counts.values()), sum(compiled.op_counts.values())),
        bytes=BeforeAfter(source.file.size(), build.size),
        verified=build.verdict.status,
        verification=build.verdict.detail,
        max_error=build.verdict.max_error,
        ops=BeforeAfter(source.op_counts, compiled.op_counts),
        rules=compiled.rule_hits,
        left=events_of(NotFolded, compiled.passes),
        kept_float32=events_of(KeptFloat32, compiled.passes),
        notes=notes,
        producer=source.producer,
        training=_training_entry(build, options),
        metadata=metadata,
    )


def _freed_axes(original: onnx.GraphProto, result: onnx.GraphProto) -> dict[str, dict[str, str]]:
    """Return the name of each input axis that was fixed and is now dynamic."""
    shapes = {info.name: read_type(info.type).shape or () for info in result.input}
    freed = {}
    for info in original.input:
        sizes = enumerate(zip(read_type(info.type).shape or (), shapes.get(info.name, ()), strict=False))
        if axes := {str(axis): new for axis, (old, new) in sizes if isinstance(old, int) and isinstance(new, str)}:
            freed[info.name] = axes
    return freed


def _training_entry(build: Build, options: Options) -> TrainingEntry | None:
    trained, step = build.compiled.trained, build.compiled.step
    if trained is None:
        return None
    return TrainingEntry(
        step=build.paths.step,
        state=build.paths.state,
        parameters=trained.names,
        output=trained.output,
        loss=options.loss,
        optimizer=options.optimizer,
        learning_rate=options.step_size(0),
        lr_decay=options.lr_decay,
        steps=options.steps,
        names=step.names if step else None,
        modules=trained.modules,
        untied=trained.untied,
    )


def _failure(entries: Sequence[ModelEntry], compiles: int, options: Options) -> str | None:
    for entry in entries:
        if entry.verified == FAILED:
            return f"{entry.source}: verification failed: {entry.verification}"
        if entry.verified == NOT_VERIFIED and options.verify:
            return f"{entry.source}: not verified: {entry.verification}"
    if options.max_compiles is None or compiles <= options.max_compiles:
        return None
    causes = [f"  {entry.source}: {entry.reason}" for entry in entries if entry.compiled]
    lines = [f"{counted(compiles, 'compile')}, and --max-compiles is {options.max_compiles}:", *causes[:_MOST_REASONS]]
    if len(causes) > _MOST_REASONS:
        lines.append(f"  and {len(causes) - _MOST_REASONS} more")
    return "\n".join(lines)
