"""One training run: read the model, compile and verify its step, train, and write the tuned model."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tracefold.batching.engine import FixedBatchError
from tracefold.compiler.compiled import Build, CompiledModel
from tracefold.compiler.compiler import Compiler
from tracefold.compiler.pipeline import optimization_passes
from tracefold.compiler.source import SourceModel
from tracefold.compiler.writer import OutputWriter
from tracefold.errors import CheckError
from tracefold.options import LoopOptions, Options, PathLike, check
from tracefold.passes.contract import run_passes
from tracefold.promotion.policy import Decision
from tracefold.report.records import BeforeAfter, TrainReport
from tracefold.runtime import sandbox
from tracefold.runtime.sessions import resolve_providers
from tracefold.shapes.facts import known
from tracefold.shapes.fallback import read_type
from tracefold.storage.annotations import drop_stack_traces
from tracefold.storage.destination import check_output
from tracefold.storage.encode import encode
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.privacy import access_of
from tracefold.storage.reader import ModelFile, ModelLike
from tracefold.storage.staging import Staging
from tracefold.training.data.labels import holds_soft_labels
from tracefold.training.data.loading import (
    OtherBatchSizeError,
    TrainingData,
    first_arrays,
    load_data,
    with_shift_settled,
)
from tracefold.training.data.sources import DataLike, files_of
from tracefold.training.loop import Loop, OnStep
from tracefold.training.resuming import StartingPoint
from tracefold.training.saving import CheckpointSaver
from tracefold.training.tuned import with_adapters_merged, with_trained_weights
from tracefold.training.tuning.statistics import pin_statistics
from tracefold.verify.request import Request
from tracefold.verify.rewritten import RewriteCheck
from tracefold.verify.verdict import FAILED

_log = logging.getLogger(__name__)


class TrainOutcome(NamedTuple):
    tuned: LazyProto
    report: TrainReport


class TrainingRun:
    def __init__(
        self,
        flags: Mapping[str, Any],
        loop_options: LoopOptions,
        data: DataLike,
        validation: DataLike | None,
        start: StartingPoint,
    ) -> None:
        options = Options(train=True, **with_shift_settled(start.with_choices(flags), data))
        check(
            options.optimizer != "none", "--optimizer none cannot train", "Use `optimize --train` for gradients alone."
        )
        needs_validation = loop_options.keep_best or loop_options.patience is not None
        check(validation is not None or not needs_validation, "--keep-best and --patience need --validation")
        resolve_providers(loop_options.provider)
        self.options, self.loop_options, self.start = options, loop_options, start
        self._data_sources = (data, validation)
        self._data: TrainingData | None = None
        self._notes: list[str] = []

    def train(
        self, model: ModelLike, output: PathLike | None, report: PathLike | None, on_step: OnStep | None
    ) -> TrainOutcome:
        if output is not None:
            check_output(output)
        arrays = (path for source in self._data_sources for path in files_of(source))
        checkpoint = [self.start.path] if self.start.path else []
        read = [path for path in arrays if isinstance(path, str | os.PathLike)] + (
            checkpoint if self.start.resume else []
        )
        sandbox.warm_up()
        source = self._read(model)
        limits = access_of([*source.file.files, *source.file.borrowed, *read])
        with ExitStack() as stack:
            writer = None
            if output is not None:
                writer = stack.enter_context(
                    OutputWriter(output, [source], report=report, derived_from=read, keep=checkpoint)
                )
            self._check_writable(writer)
            build, digest = self._build_for_batch_size(model, source)
            loop = self._loop(build, digest)
            saver = CheckpointSaver(loop, self.start.path, self.start.may_overwrite, limits)
            # On an error, the writer removes its staged files before the checkpoint is saved, in case the disk is full.
            with saver.rescuing(), stack.pop_all():
                began = time.perf_counter()
                loop.run(saver.after_epoch, on_step)
                saver.finish()
                return self._finish(build, loop, time.perf_counter() - began, writer)

    @property
    def _compiler(self) -> Compiler:
        return Compiler(self.options, repeatable_step=True)

    def _read_with(self, model: ModelLike, **changes: object) -> SourceModel:
        self.options = replace(self.options, **changes)  # type: ignore[arg-type]
        return self._compiler.read(model)

    def _read(self, model: ModelLike) -> SourceModel:
        """Read the model, with the options that the data and the checkpoint call for."""
        source = self._compiler.read(model)
        if self._has_soft_labels(source):
            source = self._read_with(model, soft_labels=True)
        if not self.start.is_from_first_release:
            return source
        plan = known(self._compiler.transform(source, {}).plan)
        held = self.start.other_parameters(source.file, [value.name for value in plan.parameters])
        if held:
            self._warn(["the checkpoint trains other parameters than these flags now choose, and goes on with its own"])
            source = self._read_with(model, trainable=held, freeze=())
        return source

    def _has_soft_labels(self, source: SourceModel) -> bool:
        if not self.options.has_class_indices or self.options.shift_labels:
            return False
        target = first_arrays(self._data_sources[0])[0].get("target")
        outputs = source.reference.lazy.proto.graph.output
        output = next((info for info in outputs if info.name == self.options.output_name), outputs[0])
        shape = read_type(output.type).shape
        return target is not None and holds_soft_labels(target, None if shape is None else len(shape))

    def _check_writable(self, writer: OutputWriter | None) -> None:
        """Fail now if the model or the checkpoint cannot be written."""
        if writer is not None:
            check(not writer.destination.is_folder, "-o must name a file")
            writer.destination.require_free(writer.destination.output, may_be_input=True)
        if self.start.may_overwrite and self.start.path is not None:
            with Staging() as staging:
                staging.path(Path(self.start.path))

    def _build_for_batch_size(self, model: ModelLike, source: SourceModel) -> tuple[Build, str]:
        """Also return the model's digest. Only the data shows along which axes a fixed batch has to be freed."""
        digest = source.digest()
        try:
            return self._build(source), digest
        except OtherBatchSizeError as mismatch:
            inputs = {info.name for info in source.file.lazy.proto.graph.input}
            axes = {name: axis for name, axis in mismatch.axes.items() if name in inputs}
            try:
                source = self._read_with(model, dynamic_batch=True, batch_axis=axes)
            except FixedBatchError as error:
                mismatch.cause += f", and {error.cause}"
                raise mismatch from error
        return self._build(source), digest

    def _build(self, source: SourceModel) -> Build:
        """Compile the model and its step, and verify both on the first batch."""
        [build] = self._compiler.build([source], [Decision()], None, self._first_batch)
        sandbox.shut_down()
        if build.verdict.status == FAILED:
            hint = "Nothing was trained. If the model is that sensitive to rounding, pass --no-verify."
            raise CheckError(f"verification failed: {build.verdict.detail}", file=source.label, hint=hint)
        return build

    def _first_batch(self, source: SourceModel, compiled: CompiledModel) -> Request:
        if self._data is None:
            size = self.loop_options.batch_size
            self._data = load_data(*self._data_sources, source.reference, known(compiled.step), size)
        names = {info.name for info in source.file.lazy.proto.graph.input}
        return Request(given=[{name: array for name, array in self._data.first_batch.items() if name in names}])

    def _loop(self, build: Build, digest: str) -> Loop:
        step, data = known(build.compiled.step), known(self._data)
        first = self.start.checkpoint_for(step, data, self.loop_options, digest)
        self._warn([*build.notes, *data.notes])
        return Loop(step, first, data, self.loop_options, build.source.label)

    def _finish(self, build: Build, loop: Loop, seconds: float, writer: OutputWriter | None) -> TrainOutcome:
        self._warn(loop.notes)
        if self.options.lora is None:
            tuned = with_trained_weights(build.compiled.lazy, loop.trained_weights())
        else:
            tuned = self._merged(build, with_trained_weights(self._unfolded(build.source), loop.trained_weights()))
        if writer is None:
            return TrainOutcome(tuned, self._report(build, loop, seconds, None))
        staged = writer.stage(build.source, replace(build.compiled, lazy=tuned, step=None))
        self._warn(staged.notes)
        report = self._report(build, loop, seconds, staged.paths.model)
        writer.commit(report)
        return TrainOutcome(tuned, report)

    def _unfolded(self, source: SourceModel) -> LazyProto:
        """Return the model as it came, with the copies that training made of its parameters and statistics."""
        context, passes = source.take_context({}), optimization_passes(self.options)
        run_passes(passes[: passes.index(pin_statistics) + 1], context)
        if not self.options.keep_metadata:
            drop_stack_traces(context.model)
        return encode(context.model)

    def _merged(self, build: Build, with_factors: LazyProto) -> LazyProto:
        """The model is not folded, so that it differs from its base in nothing but its weights."""
        merged, notes = with_adapters_merged(with_factors, self.options.lora_scale)
        if self.options.verify:
            request = replace(self._first_batch(build.source, build.compiled), trusts_names=False)
            before, after = (ModelFile(lazy, build.source.label) for lazy in (with_factors, merged))
            verdict = RewriteCheck(before, after, request, {}, fixes_sizes=False).verdict()
            if verdict.status == FAILED:
                self._warn([f"the factors stay beside their matrices, as merging changes the result: {verdict.detail}"])
                return with_factors
        self._warn(notes)
        return merged

    def _warn(self, notes: Iterable[str]) -> None:
        """A run may take hours, so its warnings do not wait for the report."""
        for note in notes:
            _log.warning("%s", note)
            self._notes.append(note)

    def _report(self, build: Build, loop: Loop, seconds: float, output: str | None) -> TrainReport:
        trained, data, sessions = known(build.compiled.trained), loop.data, loop.trainer.sessions
        return TrainReport(
            source=build.source.label,
            output=output,
            sessions=sessions,
            compiles=BeforeAfter(len(loop.step_sizes), sessions),
            loss=self.options.loss,
            optimizer=self.options.optimizer,
            examples=data.training.count,
            batch_size=data.batch_size,
            dropped_per_epoch=data.left_out,
            steps=len(loop.losses),
            resumed_at=loop.first_step,
            stopped=loop.stopped,
            seconds=seconds,
            verified=build.verdict.status,
            verification=build.verdict.detail,
            epochs=[loop.untuned, *loop.epochs] if loop.untuned else loop.epochs,
            best_epoch=loop.best.epoch if loop.best else None,
            losses=loop.losses,
            parameters=trained.names,
            modules=trained.modules,
            untied=trained.untied,
            shift_labels=bool(self.options.shift_labels),
            mask=loop.step.mask,
            padding_rows=loop.step.padding_rows,
            notes=self._notes,
        )
