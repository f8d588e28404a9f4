"""Counts the compiles of a call, and makes its report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx

from tracefold.compiler.compiled import Build, OutputPaths
from tracefold.errors import counted
from tracefold.events import Event, Note, Reason, RuleHits
from tracefold.fingerprint import reasons
from tracefold.history.database import StoredHistory
from tracefold.options.chosen import Options
from tracefold.options.training import StepOptions, TrainingOptions
from tracefold.passes.float16 import KeptFloat32
from tracefold.passes.folding import NotFolded
from tracefold.passes.quantization import Quantized
from tracefold.passes.ties import Copied
from tracefold.report.records import BeforeAfter, Compiles, ModelEntry, OptimizeReport, TrainingEntry
from tracefold.report.suggestions import suggestions
from tracefold.shapes.fallback import read_type
from tracefold.storage.contents import metadata, op_counts
from tracefold.variants import PromotionOptions, SizesTaken
from tracefold.verify.options import VerifyOptions
from tracefold.verify.verdict import FAILED, NOT_VERIFIED

_MOST_REASONS = 20


class KnownProgram(Reason):
    template = "the history has this program"


class SameProgram(Reason):
    source: str
    template = "same program as {source}"


class OtherOptions(Reason):
    template = "the model is known, but the options or the release differ"


class ConstantStepSize(Reason):
    values: int
    template = "the step size is a constant with {values:,} values"


class MetadataLeftOut(Note):
    keys: list[str]
    template = "its program is shared, so its metadata {keys} is only in the JSON report"


def make_report(builds: Sequence[Build], options: Options, history: StoredHistory | None) -> OptimizeReport:
    """Return the report of a call."""
    first_sources: dict[str, str] = {}  # of each program
    entries = []
    for build in builds:
        program = build.compiled.for_backend.digest()
        if history is not None and history.knows(program):
            entries.append(_entry(build, options, False, [KnownProgram()]))
        elif program in first_sources:
            entries.append(_entry(build, options, False, [SameProgram(first_sources[program])]))
        else:
            first_sources[program] = build.variant.label
            entries.append(_entry(build, options, True, _why_it_compiles(build, options)))
    compiles = _count_compiles(builds, entries, options)
    unverified = _failed_verification(entries, options)
    error = unverified or _failed_gate(entries, compiles.after, options)
    if error is not None:
        entries = [with_paths(entry, OutputPaths()) for entry in entries]
    return OptimizeReport(
        compiles=compiles,
        models=entries,
        training=entries[0].training,
        suggestions=suggestions(builds, options),
        error=error,
        failed_check="verification" if unverified else "max_compiles" if error else None,
    )


def with_paths(entry: ModelEntry, paths: OutputPaths) -> ModelEntry:
    training = entry.training and replace(entry.training, step=paths.step, state=paths.state)
    return replace(entry, output=paths.model, feeds=paths.feeds, training=training)


def _step_sizes(options: Options) -> int:
    """Count the distinct step sizes that --steps covers."""
    training = options[TrainingOptions]
    decays = training.lr_decay != 1 and training.step_size(0) != 0 and training.optimizer != "none"
    return options[StepOptions].steps if decays else 1


def _compiles_per_program(options: Options) -> int:
    return _step_sizes(options) if options[PromotionOptions].promote is False else 1


def _why_it_compiles(build: Build, options: Options) -> list[Reason]:
    changes = build.events(Reason) or [OtherOptions()]
    if _compiles_per_program(options) > 1:
        changes.append(ConstantStepSize(_step_sizes(options)))
    return changes


def _count_compiles(builds: Sequence[Build], entries: Sequence[ModelEntry], options: Options) -> Compiles:
    """Count the compiles that a backend needs for the sources, and for the results."""
    programs = [build.variant for build, entry in zip(builds, entries, strict=True) if entry.compiled]
    models, structures = 1, len(programs)
    if len(builds) > 1:  # A lone model is spared its fingerprint.
        models = len({(build.variant.unmerged or build.variant).key({}) for build in builds})
        structures = len({variant.structure for variant in programs})
    before, after = models * _step_sizes(options), len(programs) * _compiles_per_program(options)
    if options[PromotionOptions].promotes_changes:
        return Compiles(before, after, promotion_would_save=0)
    return Compiles(before, after, after - (len(programs) if options[StepOptions].train else structures))


def _entry(build: Build, options: Options, compiles: bool, why: list[Reason]) -> ModelEntry:
    source, result = build.variant.source, build.staged.model.lazy
    notes: list[Event] = list({str(note): note for note in build.events(Note)}.values())
    own = metadata(source.lazy)
    if left_out := list(own.keys() - metadata(result).keys()):
        notes.append(MetadataLeftOut(sorted(left_out)))
    ops = BeforeAfter(op_counts(source.lazy), op_counts(result))
    rules: dict[str, int] = {}
    for hits in build.events(RuleHits):
        rules[hits.rule] = rules.get(hits.rule, 0) + hits.count
    return ModelEntry(
        source=source.label,
        output=build.staged.paths.model,
        feeds=build.staged.paths.feeds,
        program=build.compiled.digest(),
        compiled=compiles,
        reasons=why,
        promoted=list(build.feeds),
        dynamic_axes=_freed_axes(source.lazy.proto.graph, result.proto.graph),
        sizes=next(iter(build.events(SizesTaken)), None),
        inserted=[event.name for event in build.events(Copied)],
        nodes=BeforeAfter(sum(ops.before.values()), sum(ops.after.values())),
        bytes=BeforeAfter(source.size(), build.staged.size),
        verified=build.verdict.status,
        verification=build.verdict.detail,
        max_error=build.verdict.max_error,
        ops=ops,
        rules=rules,
        left=build.events(NotFolded),
        kept_float32=build.events(KeptFloat32),
        quantized=build.events(Quantized),
        notes=notes,
        producer=f"{source.lazy.proto.producer_name} {source.lazy.proto.producer_version}".strip(),
        training=_training_entry(build, options) if options[StepOptions].train else None,
        metadata=own if left_out else None,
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


def _training_entry(build: Build, options: Options) -> TrainingEntry:
    from tracefold.training.records import StepNames, TrainedParameters

    training, [trained] = options[TrainingOptions], build.events(TrainedParameters)
    return TrainingEntry(
        step=build.staged.paths.step,
        state=build.staged.paths.state,
        parameters=trained.names,
        output=trained.output,
        loss=training.loss,
        optimizer=training.optimizer,
        learning_rate=training.step_size(0),
        lr_decay=training.lr_decay,
        steps=options[StepOptions].steps,
        names=next(iter(build.events(StepNames)), None),
        modules=trained.modules,
        untied=trained.untied,
    )


def _failed_verification(entries: Sequence[ModelEntry], options: Options) -> str | None:
    for entry in entries:
        if entry.verified == FAILED:
            return f"{entry.source}: verification failed: {entry.verification}"
        if entry.verified == NOT_VERIFIED and options[VerifyOptions].verify:
            return f"{entry.source}: not verified: {entry.verification}"
    return None


def _failed_gate(entries: Sequence[ModelEntry], compiles: int, options: Options) -> str | None:
    most = options[PromotionOptions].max_compiles
    if most is None or compiles <= most:
        return None
    causes = [f"  {entry.source}: {reasons.sentence(entry.reasons)}" for entry in entries if entry.compiled]
    lines = [f"{counted(compiles, 'compile')}, and --max-compiles is {most}:", *causes[:_MOST_REASONS]]
    if len(causes) > _MOST_REASONS:
        lines.append(f"  and {len(causes) - _MOST_REASONS} more")
    return "\n".join(lines)
