"""One training run: read the model, compile and verify its step, train, and write the tuned model."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from tracefold.api.outputs import model_files, paths_among
from tracefold.compiler.build_loop import BuildLoop
from tracefold.compiler.compiled import Build, Compiled
from tracefold.compiler.compiler import Compiler
from tracefold.compiler.writer import OutputWriter
from tracefold.errors import CheckError
from tracefold.events import Note
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.options import PathLike, check
from tracefold.options.training import LoopOptions, TrainingOptions
from tracefold.passes.batching.engine import FixedBatchError
from tracefold.passes.ties import TieOptions
from tracefold.pipeline import options_for, pipeline_of
from tracefold.program.program import Program
from tracefold.program.variant import Variant
from tracefold.report.records import BeforeAfter, TrainReport
from tracefold.runtime import sandbox
from tracefold.runtime.sessions import resolve_providers
from tracefold.shapes.fallback import read_type
from tracefold.storage.destination import check_output
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.privacy import access_of
from tracefold.storage.reader import ModelLike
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
from tracefold.training.plan import TrainingPlan
from tracefold.training.records import TrainedParameters
from tracefold.training.resuming import StartingPoint
from tracefold.training.saving import CheckpointSaver
from tracefold.training.step.training_step import Step
from tracefold.training.tuned import merged_if_same, put_in_weights
from tracefold.verify.options import VerifyOptions
from tracefold.verify.request import Request
from tracefold.verify.verdict import FAILED, NOT_VERIFIED

_log = logging.getLogger(__name__)


class TrainOutcome(NamedTuple):
    tuned: LazyProto
    report: TrainReport


class TrainingRun:
    """One call of `train`. The data and the checkpoint settle those options that `given` leaves out."""

    def __init__(
        self, given: Mapping[str, Any], data: DataLike, validation: DataLike | None, output: PathLike | None
    ) -> None:
        self._data_sources, self._output = (data, validation), output
        self.start = StartingPoint.find(given.get("checkpoint"), output, given.get("resume", False))
        flags = with_shift_settled(self.start.with_choices(given), data)
        fixed = {"train": True, "for_own_loop": True, "legacy_run": flags.pop("legacy_run", False)}
        if callable(flags.get("lr")):
            fixed["lr_function"] = flags.pop("lr")
        self.options = options_for("train", flags, **fixed)
        self.loop_options = self.options[LoopOptions]
        hint = "Use `optimize --train` for gradients alone."
        check(self._training.optimizer != "none", "--optimizer none cannot train", hint)
        needs_validation = self.loop_options.keep_best or self.loop_options.patience is not None
        check(validation is not None or not needs_validation, "--keep-best and --patience need --validation")
        resolve_providers(self.loop_options.provider)
        self._verifies = self.options[VerifyOptions].verify is not False
        self._data: TrainingData | None = None
        self._notes: list[str] = []

    def train(self, model: ModelLike, report: PathLike | None, on_step: OnStep | None) -> TrainOutcome:
        if self._output is not None:
            check_output(self._output)
        checkpoint = [self.start.path] if self.start.path else []
        read = paths_among(path for source in self._data_sources for path in files_of(source))
        read += [*model_files([], self.options), *(checkpoint if self.start.resume else [])]
        sandbox.warm_up()
        variant = self._read(model)
        limits = access_of([*model_files([variant], self.options), *read])
        with ExitStack() as stack:
            writer = None
            if self._output is not None:
                writer = OutputWriter(self._output, [variant], report=report, derived_from=read, keep=checkpoint)
                stack.enter_context(writer)
            self._check_writable(writer)
            digest = Fingerprint(variant.snapshot.decode()).program_digest()
            build = self._build_for_batch_size(variant)
            loop = self._loop(build, digest)
            saver = CheckpointSaver(loop, self.start.path, self.start.may_overwrite, limits)
            # On an error, the writer removes its staged files before the checkpoint is saved, in case the disk is full.
            with saver.rescuing(), stack.pop_all():
                began = time.perf_counter()
                loop.run(saver.after_epoch, on_step)
                saver.finish()
                return self._finish(build, loop, time.perf_counter() - began, writer)

    @property
    def _training(self) -> TrainingOptions:
        return self.options[TrainingOptions]

    def _compiler(self, **fixed: object) -> Compiler:
        return Compiler(pipeline_of(self.options.fixing(**fixed)))

    def _read(self, model: ModelLike) -> Variant:
        """Read the model, with the options that the data and the checkpoint call for."""
        variant = self._compiler().read(model)
        if self._has_soft_labels(variant):
            self.options = self.options.fixing(soft_labels=True)
        if not self.start.is_from_first_release:
            return variant
        plan = self._compiler().optimize([variant]).analysis(TrainingPlan)
        if held := self.start.other_parameters(variant.source, [value.name for value in plan.parameters]):
            self._warn(["the checkpoint trains other parameters than these flags now choose, and goes on with its own"])
            self.options = self.options.fixing(trainable=held, freeze=())
        return variant

    def _has_soft_labels(self, variant: Variant) -> bool:
        if not self._training.has_class_indices or self._training.shift_labels:
            return False
        target = first_arrays(self._data_sources[0])[0].get("target")
        outputs = variant.reference.lazy.proto.graph.output
        output = next((info for info in outputs if info.name == self._training.output_name), outputs[0])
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

    def _build_for_batch_size(self, variant: Variant) -> Build:
        """Build the step, with a dynamic batch if need be. Only the data shows along which axes the examples lie."""
        try:
            return self._build(variant)
        except OtherBatchSizeError as mismatch:
            inputs = {info.name for info in variant.reference.lazy.proto.graph.input}
            axes = {name: axis for name, axis in mismatch.axes.items() if name in inputs}
            self.options = self.options.fixing(dynamic_batch=True, batch_axis=axes)
            try:
                variant = Variant.edited(variant.source, pipeline_of(self.options).edit)
            except FixedBatchError as error:
                mismatch.cause += f", and {error.cause}"
                raise mismatch from error
        return self._build(variant)

    def _build(self, variant: Variant) -> Build:
        """Compile the model and its step, and verify both on the first batch."""
        [build] = BuildLoop(self._compiler(), None, self._first_batch, self._verifies).build([variant])
        sandbox.shut_down()
        if build.verdict.status == FAILED:
            hint = "Nothing was trained. If the model is that sensitive to rounding, pass --no-verify."
            raise CheckError(f"verification failed: {build.verdict.detail}", file=variant.label, hint=hint)
        if build.verdict.status == NOT_VERIFIED:
            _log.warning("not verified: %s", build.verdict.detail)
        return build

    def _loaded(self, variant: Variant, compiled: Compiled) -> TrainingData:
        if self._data is None:
            size = self.loop_options.batch_size
            self._data = load_data(*self._data_sources, variant.reference, _step_of(compiled), size)
        return self._data

    def _first_batch(self, variant: Variant, compiled: Compiled) -> Request:
        names, batch = (
            {info.name for info in variant.reference.lazy.proto.graph.input},
            self._loaded(variant, compiled).first_batch,
        )
        return Request(given=[{name: array for name, array in batch.items() if name in names}])

    def _loop(self, build: Build, digest: str) -> Loop:
        step, data = _step_of(build.compiled), self._loaded(build.variant, build.compiled)
        first = self.start.checkpoint_for(step, data, self.loop_options, self.options[TieOptions], digest)
        self._warn([*dict.fromkeys(map(str, build.events(Note))), *data.notes])
        if data.left_out:
            _log.warning("as in the run that it resumes, each epoch leaves out %d examples", data.left_out)
        return Loop(step, first, data, self.loop_options, build.variant.label)

    def _finish(self, build: Build, loop: Loop, seconds: float, writer: OutputWriter | None) -> TrainOutcome:
        self._warn(loop.notes)
        tuned = Compiled(self._tuned(build, loop))
        if writer is None:
            return TrainOutcome(tuned.snapshot.file.lazy, self._report(build, loop, seconds, None))
        staged = writer.stage(tuned, 0)
        self._warn(staged.notes)
        report = self._report(build, loop, seconds, staged.paths.model)
        writer.commit(report)
        return TrainOutcome(tuned.snapshot.file.lazy, report)

    def _tuned(self, build: Build, loop: Loop) -> Program:
        """Return the model with its new weights. With LoRA it is not folded, so only those differ from its base."""
        compiled = build.compiled
        if self._training.lora is not None:
            compiler = self._compiler(fold=False, step=False)
            compiled = compiler.finish(compiler.optimize([build.variant]))
        model = compiled.snapshot.decode()
        put_in_weights(model, loop.trained_weights())
        if self._training.lora is not None:
            request = self._first_batch(build.variant, build.compiled) if self._verifies else None
            model, notes = merged_if_same(model, self._training.lora_scale, request)
            self._warn(notes)
        return Program(model, [build.variant])

    def _warn(self, notes: Iterable[str]) -> None:
        """Log warnings at once, as a run may take hours, and keep them for the report."""
        for note in notes:
            _log.warning("%s", note)
            self._notes.append(note)

    def _report(self, build: Build, loop: Loop, seconds: float, output: str | None) -> TrainReport:
        [trained], data, sessions = build.events(TrainedParameters), loop.data, loop.trainer.sessions
        return TrainReport(
            source=build.variant.label,
            output=output,
            sessions=sessions,
            compiles=BeforeAfter(len(loop.step_sizes), sessions),
            loss=self._training.loss,
            optimizer=self._training.optimizer,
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
            shift_labels=bool(self._training.shift_labels),
            mask=loop.step.mask,
            padding_rows=loop.step.padding_rows,
            notes=self._notes,
        )


def _step_of(compiled: Compiled) -> Step:
    snapshot = compiled.for_backend.snapshot
    return Step.of(snapshot.file.lazy, snapshot.values(role="state"), snapshot.records)
