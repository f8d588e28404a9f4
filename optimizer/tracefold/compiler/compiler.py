"""The one compiler behind every command: read, decide, run the passes, stage, verify."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tracefold.compiler.compiled import Build, CompiledModel
from tracefold.compiler.pipeline import optimization_passes
from tracefold.compiler.source import SourceModel
from tracefold.compiler.writer import OutputWriter, Staged
from tracefold.dump.log import model_log
from tracefold.ir.query import op_counts
from tracefold.options import Options
from tracefold.passes.contract import PassContext, run_passes
from tracefold.passes.fold import chosen_rules
from tracefold.promotion.policy import Decision
from tracefold.rules import STANDARD_RULES
from tracefold.runtime.feeds import Feed
from tracefold.storage.annotations import strip_annotations
from tracefold.storage.encode import encode
from tracefold.storage.reader import ModelLike, read_model
from tracefold.training.parameters.summary import trained_parameters
from tracefold.verify.comparison import Tolerance
from tracefold.verify.models import verify_models
from tracefold.verify.verdict import FAILED, OFF, PASSED, Verdict

if TYPE_CHECKING:
    from tracefold.training.step.training_step import Step

Progress = Callable[[str, int, int], None]  # what is being done, models done, models in all
GivenInputs = Callable[[SourceModel, CompiledModel], Feed | None]  # None asks for generated inputs


def no_progress(text: str, done: int, total: int) -> None:
    """Show nothing."""


def rounding_suspects(build: Build) -> list[str]:
    """Return the rules whose rounding could explain a failed verification."""
    if build.verdict.status != FAILED:
        return []
    return sorted(STANDARD_RULES.inexact_names().intersection(build.compiled.rule_hits))


@dataclass
class _Attempt:
    """One pass over the models of a call. Each distinct program is compiled once."""

    total: int
    writer: OutputWriter | None
    given_inputs: GivenInputs
    exact: Mapping[str, list[str]]  # structure -> the rounding rules with which it failed verification
    builds: list[Build] = field(default_factory=list)
    by_variant: dict[tuple[object, ...], CompiledModel] = field(default_factory=dict)
    by_digest: dict[str, CompiledModel] = field(default_factory=dict)


@dataclass
class Compiler:
    options: Options
    progress: Progress = no_progress
    keeps_log: bool = False
    verbose: bool = False
    repeatable_step: bool = False  # true if a step's random nodes are to read their randomness from inputs

    def __post_init__(self) -> None:
        chosen_rules(self.options)  # A misspelt rule should not cost a model's loading first.

    def read(self, model: ModelLike, *, compared: bool = False) -> SourceModel:
        """A model that will be `compared` with others is hashed, as is one that the options promote."""
        options = self.options
        source = SourceModel(read_model(model), options)
        if compared or options.promote or options.promote_input or options.history is not None:
            source.take_fingerprint()
        return source

    def read_all(self, models: Sequence[ModelLike]) -> list[SourceModel]:
        """Read the models of one call. Several take little more memory than one, as none keeps its graph."""
        sources: list[SourceModel] = []
        for model in models:
            self.progress("Reading", len(sources), len(models))
            source = self.read(model, compared=len(models) > 1)
            if len(models) > 1:
                source.drop_graph()
            if sources and source.candidate and sources[-1].candidate:
                source.candidate.outline.share_with(sources[-1].candidate.outline)
            sources.append(source)
        return sources

    def transform(self, source: SourceModel, promoted: Mapping[int, str], *, exact: bool = False) -> PassContext:
        """Run the passes. With `exact`, the rules that change rounding are left out."""
        context = source.take_context(promoted)
        if exact:
            skipped = self.options.skipped_rules | STANDARD_RULES.inexact_names()
            context.options = replace(self.options, skip_rule=sorted(skipped))
        run_passes(optimization_passes(context.options), context)
        return context

    def compile(self, source: SourceModel, promoted: Mapping[int, str]) -> CompiledModel:
        """Run the passes and encode the result, without verifying it."""
        return self._encode(source, self.transform(source, promoted))

    def build(
        self,
        sources: Sequence[SourceModel],
        decisions: Sequence[Decision],
        writer: OutputWriter | None,
        given_inputs: GivenInputs,
    ) -> list[Build]:
        """Compile, stage and verify each model.

        A model may amplify the last bit without bound. So unless the user set the tolerance, one that fails after
        rules that change rounding is compiled again without them, together with all others of its structure.
        """
        builds = self._attempt(sources, decisions, _Attempt(len(sources), writer, given_inputs, exact={}))
        exact = {build.source.structure: suspects for build in builds if (suspects := rounding_suspects(build))}
        if not exact or self.options.rtol is not None or self.options.atol:
            return builds
        return self._attempt(sources, decisions, _Attempt(len(sources), writer, given_inputs, exact))

    def _attempt(self, sources: Sequence[SourceModel], decisions: Sequence[Decision], attempt: _Attempt) -> list[Build]:
        if attempt.writer is not None:
            attempt.writer.start_over()
        for source, decision in zip(sources, decisions, strict=True):
            attempt.builds.append(self._build_one(source, decision.promoted, attempt))
        return attempt.builds

    def _build_one(self, source: SourceModel, promoted: Mapping[int, str], attempt: _Attempt) -> Build:
        compiled, log = self._compile_once(source, promoted, attempt)
        given = attempt.given_inputs(source, compiled)
        staged = self._stage(source, compiled, attempt)
        compiled.digest()  # This frees the graph before onnxruntime needs the memory.
        verdict = OFF
        if self.options.verify is not False:
            self._tell("Verifying", source, attempt)
            verdict = self._verify(source, compiled, staged, given)
        notes = list(source.notes)
        if suspects := attempt.exact.get(source.structure):
            notes.append(f"verification failed with {', '.join(suspects)}, so rules that change rounding were skipped")
        notes += [*compiled.notes, *staged.notes, *verdict.notes]
        size = staged.model.size()
        return Build(
            source=source, compiled=compiled, verdict=verdict, paths=staged.paths, size=size, log=log, notes=notes
        )

    def _compile_once(
        self, source: SourceModel, promoted: Mapping[int, str], attempt: _Attempt
    ) -> tuple[CompiledModel, list[str]]:
        """Return a model's program, with its log if this is the first model to need it."""
        key = (source.variant_key(promoted), *promoted)
        if key in attempt.by_variant:
            return attempt.by_variant[key], []
        self._tell("Optimizing", source, attempt)
        context = self.transform(source, promoted, exact=source.structure in attempt.exact)
        log = model_log(context.records, context.view(self.verbose)) if self.keeps_log else []
        if self.options.train and self.options.step:
            self._tell("Differentiating", source, attempt)
        compiled = attempt.by_variant[key] = self._encode(source, context)
        if attempt.total > 1:  # Models may differ in constants that folding removes.
            first = attempt.by_digest.setdefault(compiled.digest(), compiled)
            compiled.lazy, compiled.metadata = first.lazy, first.metadata
        return compiled, log

    def _encode(self, source: SourceModel, context: PassContext) -> CompiledModel:
        lazy, step = encode(context.model), self._step(context)
        if self.options.history is not None:  # A stack trace that moved must not change the file.
            strip_annotations(lazy.proto)
            if step is not None:
                strip_annotations(step.lazy.proto)
        return CompiledModel(
            lazy=lazy,
            promoted={promotion.slot: promotion.value.name for promotion in context.promotions},
            op_counts=op_counts(context.model),
            passes=context.records,
            notes=context.notes,
            metadata=source.metadata,
            trained=trained_parameters(context.model, context.plan) if context.plan else None,
            step=step,
            identity=context.model,
        )

    def _step(self, context: PassContext) -> Step | None:
        if context.plan is None or not self.options.step:
            return None
        from tracefold.training.step.build import build_step  # Most runs need no gradient rules.

        return build_step(context, self.repeatable_step)

    def _stage(self, source: SourceModel, compiled: CompiledModel, attempt: _Attempt) -> Staged:
        if attempt.writer is None:
            return Staged.in_memory(source, compiled)
        self._tell("Writing", source, attempt)
        return attempt.writer.stage(source, compiled)

    def _verify(self, source: SourceModel, compiled: CompiledModel, staged: Staged, given: Feed | None) -> Verdict:
        feeds = {name: weight.numpy() for name, weight in compiled.feeds_of(source).items()}
        tolerance = Tolerance(self.options.rtol, self.options.atol)
        verdict = verify_models(source.file, staged.model, tolerance, given, feeds)
        if verdict.status == PASSED and compiled.step is not None and staged.step is not None:
            from tracefold.training.step.check import check_step

            verdict = check_step(compiled.step, staged.step, verdict, feeds, tolerance)
        return replace(verdict, runs=[])  # They hold whole outputs.

    def _tell(self, doing: str, source: SourceModel, attempt: _Attempt) -> None:
        self.progress(f"{doing} {source.label}", len(attempt.builds), attempt.total)
