"""Settles the options of a training run, and compiles and verifies its step."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

from tracefold.compiler.build_loop import BuildLoop
from tracefold.compiler.compiled import Build, Compiled
from tracefold.compiler.compiler import Compiler
from tracefold.errors import CheckError
from tracefold.events import Note
from tracefold.options import check
from tracefold.options.training import AUTO, DataOptions, LoopOptions, TrainingOptions
from tracefold.passes.batching.engine import FixedBatchError
from tracefold.pipeline import options_for, pipeline_of
from tracefold.program.variant import Variant
from tracefold.runtime import sandbox
from tracefold.runtime.sessions import resolve_providers
from tracefold.storage.reader import ModelLike, read_model
from tracefold.training import recipe
from tracefold.training.data.given import GivenData
from tracefold.training.data.loading import OtherBatchSizeError, TrainingData, load_data
from tracefold.training.data.task import Task, analysis
from tracefold.training.plan import TrainingPlan
from tracefold.training.records import TrainedParameters
from tracefold.training.resuming import StartingPoint
from tracefold.training.step.training_step import Step
from tracefold.verify.options import VerifyOptions
from tracefold.verify.request import Request
from tracefold.verify.verdict import FAILED, NOT_VERIFIED

_log = logging.getLogger(__name__)


class OtherParameters(Note):
    template = "the checkpoint trains other parameters than these flags now choose, and goes on with its own"


class TrainingSetup:
    """A run's options, step and data. The data and the checkpoint settle the options that `given` leaves out."""

    def __init__(
        self,
        given: Mapping[str, Any],
        data: object,
        validation: object,
        start: StartingPoint,
        warn: Callable[[list[Note]], None],
    ) -> None:
        self._start, self._warn = start, warn
        flags = self._flags = start.with_choices(given)
        fixed = {"train": True, "for_own_loop": True, "legacy_run": flags.pop("legacy_run", False)}
        self._picks_recipe = start.recipe is None and recipe.is_wanted(flags)
        self.picked = self._unset(recipe.BUILT_INTO_STEP if self._picks_recipe else start.recipe or {})
        chosen = {**flags, **self.picked}
        if callable(flags.get("lr")):
            fixed["lr_function"] = chosen.pop("lr")
        if flags.get("head") == AUTO:
            chosen["head"] = 2  # until the labels are counted
        self.options = options_for("train", chosen, **fixed)
        loop = self.options[LoopOptions]
        hint = "Use `optimize --train` for gradients alone."
        check(self.training.optimizer != "none", "--optimizer none cannot train", hint)
        needs_validation = loop.keep_best or loop.patience is not None
        check(validation is not None or not needs_validation, "--keep-best and --patience need --validation")
        resolve_providers(loop.provider)
        self.verifies = self.options[VerifyOptions].verify is not False
        sandbox.warm_up()
        self.given = GivenData(data, validation, self.options[DataOptions], flags)
        self._data: TrainingData | None = None

    def _unset(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of some options that the user has left out."""
        return {name: value for name, value in options.items() if self._flags.get(name) is None}

    @property
    def training(self) -> TrainingOptions:
        return self.options[TrainingOptions]

    def compiler(self, **fixed: object) -> Compiler:
        """Return a compiler for the run's options, with some of them overridden."""
        return Compiler(pipeline_of(self.options.fixing(**fixed)))

    def read(self, model: ModelLike) -> Variant:
        """Read the model, with the options that the data and the checkpoint call for."""
        source = read_model(model)
        if self._flags.get("head") == AUTO:
            self.options = self.options.fixing(head=self.given.head_size(source))
        variant = Variant.edited(source, pipeline_of(self.options).edit)
        shapes = analysis(variant.reference)
        self.options = self.options.fixing(**self.given.loss_options(Task.of(shapes, variant.reference, self.training)))
        self._task = Task.of(shapes, variant.reference, self.training)
        self.given.name_classes(self._task, source)
        if not self._start.is_from_first_release:
            return variant
        plan = self.compiler().optimize([variant]).analysis(TrainingPlan)
        if held := self._start.other_parameters(variant.source, [value.name for value in plan.parameters]):
            self._warn([OtherParameters()])
            self.options = self.options.fixing(trainable=held, freeze=())
        return variant

    def build(self, variant: Variant) -> Build:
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
        self._task = Task.of(analysis(variant.reference), variant.reference, self.training)
        return self._build(variant)

    def _build(self, variant: Variant) -> Build:
        """Compile the model and its step, and verify both on the first batch."""
        [build] = BuildLoop(self.compiler(), None, self.first_batch, self.verifies).build([variant])
        data = self.data(build.compiled)
        sandbox.shut_down()
        if build.verdict.status == FAILED:
            hint = "Nothing was trained. If the model is that sensitive to rounding, pass --no-verify."
            raise CheckError(f"verification failed: {build.verdict.detail}", file=variant.label, hint=hint)
        if build.verdict.status == NOT_VERIFIED:
            _log.warning("not verified: %s", build.verdict.detail)
        if self._picks_recipe:
            values = sum(module.values for each in build.events(TrainedParameters) for module in each.modules)
            self.picked = self._unset(recipe.pick(self._flags, values, data))
            self.options = self.options.fixing(**self.picked)
        return build

    def data(self, compiled: Compiled) -> TrainingData:
        """Return the data, which is loaded and checked when the first step has been compiled."""
        if self._data is None:
            loop = self.options[LoopOptions]
            self._data = load_data(self.given, self._task.of_step(step_of(compiled)), loop.batch_size, loop.accumulate)
        return self._data

    def first_batch(self, variant: Variant, compiled: Compiled) -> Request:
        """Return the request to verify a model on the first batch."""
        data = self.data(compiled)
        return Request(given=[data.task.model_feed(data.first_batch)])


def step_of(compiled: Compiled) -> Step:
    snapshot = compiled.for_backend.snapshot
    return Step.of(snapshot.file.lazy, snapshot.values(role="state"), snapshot.records)
