"""`tracefold.train` and `tracefold train`."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from tracefold.compiler.compiled import Build, CompiledModel
from tracefold.compiler.compiler import Compiler
from tracefold.compiler.source import SourceModel
from tracefold.compiler.writer import OutputWriter
from tracefold.errors import CheckError
from tracefold.options import ArraysLike, LoopOptions, Options, PathLike, Patterns, TrainingOptions, check
from tracefold.promotion.policy import Decision
from tracefold.report.records import BeforeAfter, TrainReport, as_json
from tracefold.runtime import sandbox
from tracefold.storage.destination import check_output
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.reader import ModelLike
from tracefold.storage.staging import Staging
from tracefold.training.data.loading import TrainingData, load_data
from tracefold.training.loop import Loop, OnStep
from tracefold.training.resuming import StartingPoint
from tracefold.training.saving import CheckpointSaver
from tracefold.training.tuned import with_trained_weights
from tracefold.verify.request import Request
from tracefold.verify.verdict import FAILED

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainOutcome:
    tuned: LazyProto
    report: TrainReport


class TrainResult:
    """A tuned model, and a report with the losses."""

    def __init__(self, tuned: LazyProto, report: TrainReport) -> None:
        self._tuned = tuned
        self.report: dict[str, Any] = as_json(report)

    @cached_property
    def model(self) -> onnx.ModelProto:
        return self._tuned.to_proto()


def train(
    model: ModelLike,
    data: ArraysLike,
    output: PathLike | None = None,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    seed: int = 0,
    validation: ArraysLike | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    promote: bool = True,
    keep_tied: Patterns = (),
    insert_constants: bool = True,
    verify: bool = True,
    report: PathLike | None = None,
    on_step: OnStep | None = None,
    **training: Any,
) -> TrainResult:
    """Fine-tune a model on arrays named after its inputs, and `target`.

    `training` takes the training flags of `tracefold train`, spelled as in Python: `loss`, `optimizer`, `lr` and
    so on. `on_step(done, total, loss)` is called after each step. An interrupt or an error saves a checkpoint.
    """
    outcome = run_training(
        model,
        data,
        output,
        epochs=epochs,
        batch_size=batch_size,
        seed=seed,
        validation=validation,
        checkpoint=checkpoint,
        resume=resume,
        promote=promote,
        keep_tied=keep_tied,
        insert_constants=insert_constants,
        verify=verify,
        report=report,
        on_step=on_step,
        **training,
    )
    return TrainResult(outcome.tuned, outcome.report)


def run_training(
    model: ModelLike,
    data: ArraysLike,
    output: PathLike | None,
    *,
    epochs: int,
    batch_size: int | None,
    seed: int,
    validation: ArraysLike | None,
    checkpoint: PathLike | None,
    resume: bool,
    promote: bool,
    keep_tied: Patterns,
    insert_constants: bool,
    verify: bool,
    report: PathLike | None,
    on_step: OnStep | None,
    **training: Any,
) -> TrainOutcome:
    """Do what `train` does, and return the report as a typed record. The command calls this."""
    given = vars(TrainingOptions(**training))
    options = Options(train=True, keep_tied=keep_tied, insert_constants=insert_constants, verify=bool(verify), **given)
    check(options.optimizer != "none", "--optimizer none cannot train", "Use `optimize --train` for gradients alone.")
    loop_options = LoopOptions(epochs=epochs, batch_size=batch_size, seed=seed, promote=promote)
    run = _TrainingRun(options, loop_options, data, validation, StartingPoint.find(checkpoint, output, resume))
    return run.train(model, output, report, on_step)


class _TrainingRun:
    """One run: read the model, compile and verify its step, train, and write the tuned model."""

    def __init__(
        self,
        options: Options,
        loop_options: LoopOptions,
        data: ArraysLike,
        validation: ArraysLike | None,
        start: StartingPoint,
    ) -> None:
        self.options, self.loop_options, self.start = options, loop_options, start
        self._data_sources = (data, validation)
        self._data: TrainingData | None = None
        self._notes: list[str] = []

    def train(
        self, model: ModelLike, output: PathLike | None, report: PathLike | None, on_step: OnStep | None
    ) -> TrainOutcome:
        if output is not None:
            check_output(output)
        sandbox.warm_up()
        compiler, source = self._read(model)
        digest = source.digest()
        with ExitStack() as stack:
            writer = None
            if output is not None:
                keep = [*self._data_sources, self.start.path]
                writer = stack.enter_context(OutputWriter(output, [source], report, keep))
            self._check_writable(writer)
            build = self._build(compiler, source)
            loop = self._loop(build, digest)
            saver = CheckpointSaver(loop, self.start.path, self.start.may_overwrite)
            # On an error, the writer removes its staged files before the checkpoint is saved, in case the disk is full.
            with saver.rescuing(), stack.pop_all():
                began = time.perf_counter()
                loop.run(saver.after_epoch, on_step)
                saver.finish()
                return self._finish(build, loop, time.perf_counter() - began, writer)

    def _read(self, model: ModelLike) -> tuple[Compiler, SourceModel]:
        """Read the model, with a compiler that trains the same parameters as the checkpoint to resume from."""
        compiler = Compiler(self.options, repeatable_step=True)
        source = compiler.read(model)
        if not self.start.is_from_first_release:
            return compiler, source
        plan = compiler.transform(source, {}).plan
        assert plan is not None
        held = self.start.other_parameters(source.file, [value.name for value in plan.parameters])
        if held:
            self._warn(["the checkpoint trains other parameters than these flags now choose, and goes on with its own"])
            compiler = Compiler(replace(self.options, trainable=held, freeze=()), repeatable_step=True)
            source = compiler.read(model)
        return compiler, source

    def _check_writable(self, writer: OutputWriter | None) -> None:
        """Fail now if the model or the checkpoint cannot be written."""
        if writer is not None:
            check(not writer.destination.is_folder, "-o must name a file")
            writer.destination.require_free(writer.destination.output, may_be_input=True)
        if self.start.may_overwrite and self.start.path is not None:
            with Staging() as staging:
                staging.path(Path(self.start.path))

    def _build(self, compiler: Compiler, source: SourceModel) -> Build:
        """Compile the model and its step, and verify both on the first batch."""
        [build] = compiler.build([source], [Decision()], None, self._first_batch)
        sandbox.shut_down()
        if build.verdict.status == FAILED:
            hint = "Nothing was trained. If the model is that sensitive to rounding, pass --no-verify."
            raise CheckError(f"verification failed: {build.verdict.detail}", file=source.label, hint=hint)
        return build

    def _first_batch(self, source: SourceModel, compiled: CompiledModel) -> Request:
        assert compiled.step is not None
        if self._data is None:
            self._data = load_data(*self._data_sources, source.file, compiled.step, self.loop_options.batch_size)
        names = {info.name for info in source.file.lazy.proto.graph.input}
        return Request(given=[{name: array for name, array in self._data.first_batch().items() if name in names}])

    def _loop(self, build: Build, digest: str) -> Loop:
        step, data = build.compiled.step, self._data
        assert step is not None and data is not None
        first = self.start.checkpoint_for(step, data, self.loop_options, digest)
        self._warn([*build.notes, *data.notes, *self.start.notes])
        return Loop(step, first, data, self.loop_options, build.source.label)

    def _finish(self, build: Build, loop: Loop, seconds: float, writer: OutputWriter | None) -> TrainOutcome:
        tuned = with_trained_weights(build.compiled.lazy, loop.trained_weights())
        if writer is None:
            return TrainOutcome(tuned, self._report(build, loop, seconds, None))
        staged = writer.stage(build.source, replace(build.compiled, lazy=tuned, step=None))
        self._warn(staged.notes)
        report = self._report(build, loop, seconds, staged.paths.model)
        writer.commit(report)
        return TrainOutcome(tuned, report)

    def _warn(self, notes: Iterable[str]) -> None:
        """A run may take hours, so its warnings do not wait for the report."""
        for note in notes:
            _log.warning("%s", note)
            self._notes.append(note)

    def _report(self, build: Build, loop: Loop, seconds: float, output: str | None) -> TrainReport:
        trained, data = build.compiled.trained, loop.data
        assert trained is not None
        step_sizes = {self.options.step_size(step) for step in range(loop.first_step, len(loop.losses))}
        return TrainReport(
            source=build.source.label,
            output=output,
            sessions=loop.stepper.sessions,
            compiles=BeforeAfter(len(step_sizes), loop.stepper.sessions),
            loss=self.options.loss,
            optimizer=self.options.optimizer,
            examples=data.training.count,
            batch_size=data.batch_size,
            dropped_per_epoch=max(data.training.count - data.steps_per_epoch * data.batch_size, 0),
            steps=len(loop.losses),
            resumed_at=loop.first_step,
            seconds=seconds,
            verified=build.verdict.status,
            verification=build.verdict.detail,
            epochs=loop.epochs,
            losses=loop.losses,
            parameters=trained.names,
            modules=trained.modules,
            untied=trained.untied,
            notes=self._notes,
        )
