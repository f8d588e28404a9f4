"""Runs a training loop with checkpoints, and writes the tuned model and its report."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from onnx.helper import set_model_props

from tracefold.api.outputs import model_files, paths_among
from tracefold.api.training_setup import TrainingSetup, step_of
from tracefold.compiler.compiled import Build, Compiled
from tracefold.compiler.writer import OutputWriter
from tracefold.events import Note, Remark
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.options import PathLike, check
from tracefold.options.training import LoopOptions
from tracefold.passes.quantization import Quantized
from tracefold.program.program import Program
from tracefold.report.records import BeforeAfter, TrainReport
from tracefold.storage.destination import check_output
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.privacy import access_of
from tracefold.storage.reader import ModelLike
from tracefold.storage.staging import Staging
from tracefold.training.data.sources import DataLike
from tracefold.training.loop import Loop, OnStep
from tracefold.training.records import TrainedParameters
from tracefold.training.resuming import StartingPoint
from tracefold.training.saving import CheckpointSaver
from tracefold.training.tuned import merged_if_same, put_in_weights

_log = logging.getLogger(__name__)


class TrainOutcome(NamedTuple):
    """The tuned model and the report of a run."""

    tuned: LazyProto
    report: TrainReport


class TrainingRun:
    """One call of `train`."""

    def __init__(
        self, given: Mapping[str, Any], data: DataLike, validation: DataLike | float | None, output: PathLike | None
    ) -> None:
        self._output = output
        if output is not None:
            check_output(output)
        self._notes: list[Note] = []
        self.start = StartingPoint.find(given.get("checkpoint"), output, given.get("resume", False))
        self._setup = TrainingSetup(given, data, validation, self.start, self._warn)

    def train(self, model: ModelLike, report: PathLike | None, on_step: OnStep | None) -> TrainOutcome:
        """Train a model, and write it if there is an output. A run that fails saves a checkpoint."""
        checkpoint = [self.start.path] if self.start.path else []
        read = paths_among(self._setup.given.files)
        read += [*model_files([], self._setup.options), *(checkpoint if self.start.resume else [])]
        variant = self._setup.read(model)
        limits = access_of([*model_files([variant], self._setup.options), *read])
        with ExitStack() as stack:
            writer = None
            if self._output is not None:
                writer = OutputWriter(self._output, [variant], report=report, derived_from=read, keep=checkpoint)
                stack.enter_context(writer)
            self._check_writable(writer)
            digest = Fingerprint(variant.snapshot.decode()).program_digest()
            build = self._setup.build(variant)
            loop = self._loop(build, digest)
            saver = CheckpointSaver(loop, self.start.path, self.start.may_overwrite, limits)
            # On an error, the writer removes its staged files before the checkpoint is saved, in case the disk is full.
            with saver.rescuing(), stack.pop_all():
                began = time.perf_counter()
                loop.run(saver.after_epoch, on_step)
                saver.finish()
                return self._finish(build, loop, time.perf_counter() - began, writer)

    def _check_writable(self, writer: OutputWriter | None) -> None:
        """Fail now if the model or the checkpoint cannot be written."""
        if writer is not None:
            check(not writer.destination.is_folder, "-o must name a file")
            writer.destination.require_free(writer.destination.output, may_be_input=True)
        if self.start.may_overwrite and self.start.path is not None:
            with Staging() as staging:
                staging.path(Path(self.start.path))

    def _loop(self, build: Build, digest: str) -> Loop:
        setup = self._setup
        step, data = replace(step_of(build.compiled), options=setup.training), setup.data(build.compiled)
        first = self.start.checkpoint_for(step, data, setup.options, setup.picked, digest)
        self._warn([*{str(note): note for note in build.events(Note)}.values(), *data.notes])
        if data.left_out:
            _log.warning("as in the run that it resumes, each epoch leaves out %d examples", data.left_out)
        return Loop(step, first, data, setup.options[LoopOptions])

    def _finish(self, build: Build, loop: Loop, seconds: float, writer: OutputWriter | None) -> TrainOutcome:
        self._warn(loop.notes)
        tuned = Compiled(self._tuned(build, loop))
        if writer is None:
            return TrainOutcome(tuned.snapshot.file.lazy, self._report(build, loop, seconds, None))
        staged = writer.stage(tuned, 0)
        self._warn(map(Remark, staged.notes))
        report = self._report(build, loop, seconds, staged.paths.model)
        writer.commit(report)
        return TrainOutcome(tuned.snapshot.file.lazy, report)

    def _tuned(self, build: Build, loop: Loop) -> Program:
        """Return the model with its new weights. With LoRA it is not folded, so only those differ from its base."""
        compiled = build.compiled
        # Factors stay beside the very integers that they were trained with.
        merges = self._setup.training.lora is not None and all(each.bits > 8 for each in build.events(Quantized))
        if merges:
            compiler = self._setup.compiler(fold=False, step=False, weights=None)
            compiled = compiler.finish(compiler.optimize([build.variant]))
        model = compiled.snapshot.decode()
        put_in_weights(model, loop.trained_weights())
        if merges:
            request = self._setup.first_batch(build.variant, build.compiled) if self._setup.verifies else None
            model, notes = merged_if_same(model, self._setup.training.lora_scale, request)
            self._warn(notes)
        if entries := self._setup.given.metadata():
            set_model_props(model.header, {each.key: each.value for each in model.header.metadata_props} | entries)
        return Program(model, [build.variant])

    def _warn(self, notes: Iterable[Note]) -> None:
        """Log warnings at once, as a run may take hours, and keep them for the report."""
        for note in notes:
            _log.warning("%s", note)
            self._notes.append(note)

    def _report(self, build: Build, loop: Loop, seconds: float, output: str | None) -> TrainReport:
        [trained], data, sessions = build.events(TrainedParameters), loop.data, loop.trainer.sessions
        weights = loop.trainer.class_weights
        return TrainReport(
            source=build.variant.label,
            output=output,
            sessions=sessions,
            compiles=BeforeAfter(len(loop.step_sizes), sessions),
            loss=self._setup.training.loss,
            optimizer=self._setup.training.optimizer,
            picked=self._setup.picked,
            examples=data.training.count,
            validation_examples=data.validation.count if data.validation else 0,
            classes=self._setup.given.names,
            class_weights=None if weights is None else weights.tolist(),
            made_inputs=data.task.can_make(data.first_batch),
            batch_size=data.batch_size,
            accumulate=data.accumulate,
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
            shift_labels=bool(self._setup.training.shift_labels),
            mask=loop.step.mask,
            padding_rows=loop.step.padding_rows,
            quantized=build.events(Quantized),
            notes=self._notes,
        )
