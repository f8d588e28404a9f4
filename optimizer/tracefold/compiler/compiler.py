"""The one compiler behind every command: read, decide, run the passes, stage, verify."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tracefold.compiler.checking import check_edits, check_program, check_side_files
from tracefold.compiler.compiled import Build, CompiledModel
from tracefold.compiler.pipeline import optimization_passes
from tracefold.compiler.reading import read_to_compare
from tracefold.compiler.recovery import MOST_UNDONE, Concessions, first_wrong_rewrite
from tracefold.compiler.source import SourceModel
from tracefold.compiler.writer import OutputWriter, Staged
from tracefold.dump.log import model_log
from tracefold.ir.query import op_counts
from tracefold.options import Options
from tracefold.passes.contract import PassContext, run_passes
from tracefold.passes.fold import chosen_rules
from tracefold.promotion.policy import Decision, PromotionPolicy
from tracefold.rewrite.record import Site
from tracefold.rules import STANDARD_RULES
from tracefold.storage.encode import encode
from tracefold.storage.reader import ModelFile, ModelLike, read_model
from tracefold.training.parameters.summary import trained_parameters
from tracefold.verify.request import Request
from tracefold.verify.verdict import FAILED, OFF, Verdict
from tracefold.weights.weight import Weight

if TYPE_CHECKING:
    from tracefold.training.step.training_step import Step

Progress = Callable[[str, int, int], None]  # what is being done, models done, models in all
Job = tuple[SourceModel, Decision]
RequestFor = Callable[[SourceModel, CompiledModel], Request]  # says how a model is to be verified


def no_progress(text: str, done: int, total: int) -> None:
    """Show nothing."""


def rounding_suspects(build: Build) -> list[str]:
    """Return the rules whose rounding could explain a failed verification."""
    if build.verdict.status != FAILED or not build.verdict.may_be_rounding:
        return []
    return sorted(STANDARD_RULES.inexact_names().intersection(build.compiled.rule_hits))


def _failed_as_restated(build: Build) -> bool:
    return build.verdict.status == FAILED and build.source.is_restated


def _on_its_own(build: Build) -> Job:
    """Return a model as it was given, with only those constants promoted that the user named."""
    text = f"it has a program of its own, as the shared one failed verification: {build.verdict.detail}"
    source = build.source.as_given.with_warning(text)
    return source, PromotionPolicy().decide(source.candidate, promote_changes=False)


@dataclass
class _Attempt:
    """One pass over the models of a call. Each distinct program is compiled once."""

    total: int
    writer: OutputWriter | None
    request_for: RequestFor
    concessions: defaultdict[str, Concessions]  # by structure
    builds: list[Build] = field(default_factory=list)
    by_variant: dict[tuple[object, ...], CompiledModel] = field(default_factory=dict)
    by_digest: dict[str, CompiledModel] = field(default_factory=dict)
    verdicts: dict[tuple[object, ...], Verdict] = field(default_factory=dict)  # by `_verdict_key`


@dataclass
class Compiler:
    options: Options
    progress: Progress = no_progress
    keeps_log: bool = False
    verbose: bool = False
    repeatable_step: bool = False  # true if a step's random nodes are to read their randomness from inputs

    def __post_init__(self) -> None:
        chosen_rules(self.options)  # A misspelt rule should not cost a model's loading first.

    def read(self, model: ModelLike) -> SourceModel:
        """The model is hashed if the options may promote some of it."""
        source = SourceModel(read_model(model), self.options)
        if self.options.promotes or self.options.history is not None:
            source.take_fingerprint()
        return source

    def read_all(self, models: Sequence[ModelLike]) -> list[SourceModel]:
        """Read the models of one call."""
        self.progress("Reading", 0, len(models))
        if len(models) == 1:
            return [self.read(models[0])]
        return read_to_compare(models, self.options, lambda done: self.progress("Reading", done, len(models)))

    def transform(
        self,
        source: SourceModel,
        promoted: Mapping[int, str],
        concessions: Concessions | None = None,
        defaults: dict[str, Weight] | None = None,
    ) -> PassContext:
        """Run the passes. `defaults` are the feeds of the program's first model, if that is another."""
        context = source.take_context(promoted)
        context.defaults = defaults or context.defaults
        if concessions is not None:
            concessions.impose_on(context)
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
        request_for: RequestFor,
    ) -> list[Build]:
        """Compile, stage and verify each model. One that fails is compiled again without what made it fail."""
        concessions: defaultdict[str, Concessions] = defaultdict(Concessions)
        jobs = list(zip(sources, decisions, strict=True))
        while True:
            attempt = _Attempt(len(sources), writer, request_for, concessions)
            builds = self._attempt(jobs, attempt)
            failed = {build.source.structure: build for build in reversed(builds) if build.verdict.status == FAILED}
            if failed and all(self._concede(build, attempt) for build in failed.values()):
                continue
            if not any(build.source.is_restated for build in failed.values()):
                return builds
            jobs = [
                _on_its_own(build) if _failed_as_restated(build) else job
                for build, job in zip(builds, jobs, strict=True)
            ]

    def _concede(self, build: Build, attempt: _Attempt) -> bool:
        """Give up what may have caused a failure. Return whether there was any such thing.

        A model may amplify the last bit without bound, so the rules that change rounding go first. But where they
        break a tolerance that the user set, the user decides.
        """
        if not build.verdict.may_be_rewrite:
            return False
        concessions = attempt.concessions[build.source.structure]
        if suspects := rounding_suspects(build):
            if self.options.rtol is not None or self.options.atol or concessions.is_exact:
                return False
            concessions.give_up_rounding(STANDARD_RULES.inexact_names(), suspects)
            return True
        site = self._find_wrong_rewrite(build, attempt) if len(concessions.undone) < MOST_UNDONE else None
        if site is not None:
            concessions.undo(site, build.verdict.detail)
        return site is not None

    def _find_wrong_rewrite(self, build: Build, attempt: _Attempt) -> Site | None:
        source, compiled = build.source, build.compiled
        concessions, request = attempt.concessions[source.structure], attempt.request_for(source, compiled)
        self.progress(f"Looking for a wrong rewrite in {source.label}", 0, attempt.total)

        def rewritten(most_rewrites: float) -> PassContext:
            return self.transform(source, build.promoted, replace(concessions, most_rewrites=most_rewrites))

        def fails_after(rewrites: int) -> bool:
            result = ModelFile(encode(rewritten(rewrites).model), source.label)
            verdict = check_program(source, compiled, result, request, self.options)
            return verdict.status == FAILED and (build.verdict.may_be_rounding or not verdict.may_be_rounding)

        return first_wrong_rewrite(list(rewritten(math.inf).rewrites.sites), fails_after)

    def _attempt(self, jobs: Sequence[Job], attempt: _Attempt) -> list[Build]:
        if attempt.writer is not None:
            attempt.writer.start_over()
        for source, decision in jobs:
            attempt.builds.append(self._build_one(source, decision.promoted, attempt))
        return attempt.builds

    def _build_one(self, source: SourceModel, promoted: Mapping[int, str], attempt: _Attempt) -> Build:
        compiled, log = self._compile_once(source, promoted, attempt)
        request = attempt.request_for(source, compiled)
        staged = self._stage(source, compiled, attempt)
        compiled.digest()  # This frees the graph before onnxruntime needs the memory.
        verdict = OFF if self.options.verify is False else self._verify(source, compiled, staged, request, attempt)
        conceded = attempt.concessions[source.structure].notes
        return Build(
            source=source,
            promoted=promoted,
            compiled=compiled,
            verdict=verdict,
            paths=staged.paths,
            size=staged.model.size(),
            log=log,
            notes=[*source.notes, *conceded, *compiled.notes, *staged.notes, *verdict.notes],
        )

    def _compile_once(
        self, source: SourceModel, promoted: Mapping[int, str], attempt: _Attempt
    ) -> tuple[CompiledModel, list[str]]:
        """Return a model's program, with its log if this is the first model to need it."""
        key = (source.variant_key(promoted), *promoted)
        earlier = attempt.by_variant.get(key)
        if earlier is not None and earlier.folded_feeds is None:
            return earlier, []
        self._tell("Optimizing", source, attempt)
        defaults = earlier.folded_feeds if earlier else None
        context = self.transform(source, promoted, attempt.concessions[source.structure], defaults)
        log = model_log(context.records, context.view(self.verbose)) if self.keeps_log and not earlier else []
        if self.options.train and self.options.step:
            self._tell("Differentiating", source, attempt)
        compiled = self._encode(source, context)
        attempt.by_variant.setdefault(key, compiled)
        if attempt.total > 1:  # Models may differ in constants that folding removes.
            first = attempt.by_digest.setdefault(compiled.digest(), compiled)
            compiled.lazy, compiled.metadata = first.lazy, first.metadata
        return compiled, log

    def _encode(self, source: SourceModel, context: PassContext) -> CompiledModel:
        lazy, step = encode(context.model), self._step(context)
        for proto in [lazy.proto, *([step.lazy.proto] if step else [])]:
            if self.options.history is not None:  # A new exporter may not change the file.
                proto.ClearField("producer_version")
        return CompiledModel(
            lazy=lazy,
            promoted={promotion.slot: promotion.value.name for promotion in context.promotions},
            folded_feeds=context.feeds if self.options.fold_feeds else None,
            takes_adapters=self.options.feeds_format == "adapter",
            op_counts=op_counts(context.model),
            passes=context.records,
            notes=context.notes,
            suggestions=context.suggestions,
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

    def _verify(
        self, source: SourceModel, compiled: CompiledModel, staged: Staged, request: Request, attempt: _Attempt
    ) -> Verdict:
        """Models that share a program differ only in their feeds, so the program is checked for the first."""
        self._tell("Verifying", source, attempt)
        key = self._verdict_key(source, compiled)
        verdict = attempt.verdicts.get(key)
        if verdict is None or compiled.step is not None:  # A step's loss is compared with this model's own output.
            request = replace(request, trusts_names=not source.is_restated)
            verdict = check_program(source, compiled, staged.model, request, self.options)
            verdict = check_edits(source, request, self.options, verdict)
            attempt.verdicts[key] = replace(verdict, first_run=None)
        return check_side_files(source, compiled, staged, request, verdict)

    def _verdict_key(self, source: SourceModel, compiled: CompiledModel) -> tuple[object, ...]:
        """A model needs a check of its own if it had another structure, or if its feeds have other shapes.

        So it does if restating may have rounded its weights, and the user has said how much error is too much, and
        in float16, where its feeds may be the ones that overflow.
        """
        if self.options.float16 or (source.feeds and (self.options.rtol is not None or self.options.atol)):
            return (source,)
        return (compiled, source.as_given.structure, *(weight.dims for weight in source.feeds.values()))

    def _tell(self, doing: str, source: SourceModel, attempt: _Attempt) -> None:
        self.progress(f"{doing} {source.label}", len(attempt.builds), attempt.total)
