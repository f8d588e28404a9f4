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
from tracefold.options.training import LoopOptions, TrainingOptions
from tracefold.passes.batching.engine import FixedBatchError
from tracefold.pipeline import options_for, pipeline_of
from tracefold.program.variant import Variant
from tracefold.runtime import sandbox
from tracefold.runtime.sessions import resolve_providers
from tracefold.shapes.fallback import read_type
from tracefold.storage.reader import ModelLike
from tracefold.training.data.labels import holds_soft_labels
from tracefold.training.data.loading import (
    DataSources,
    OtherBatchSizeError,
    TrainingData,
    load_data,
)
from tracefold.training.plan import TrainingPlan
from tracefold.training.resuming import StartingPoint
from tracefold.training.step.training_step import Step
from tracefold.training.target import repeats_tokens
from tracefold.verify.options import VerifyOptions
from tracefold.verify.request import Request
from tracefold.verify.verdict import FAILED, NOT_VERIFIED

_log = logging.getLogger(__name__)


class OtherParameters(Note):
    template = "the checkpoint trains other parameters than these flags now choose, and goes on with its own"


class TrainingSetup:
    """A run's options, step and data. The data and the checkpoint settle the options that `given` leaves out."""

    def __init__(
        self, given: Mapping[str, Any], sources: DataSources, start: StartingPoint, warn: Callable[[list[Note]], None]
    ) -> None:
        self._sources, self._start, self._warn = sources, start, warn
        flags = start.with_choices(given)
        if flags.get("shift_labels") is None:  # A target that equals the tokens is shifted.
            may_shift = flags.get("loss") in (None, "cross-entropy") and not flags.get("soft_labels")
            flags["shift_labels"] = may_shift and repeats_tokens(sources.first[0])
        fixed = {"train": True, "for_own_loop": True, "legacy_run": flags.pop("legacy_run", False)}
        if callable(flags.get("lr")):
            fixed["lr_function"] = flags.pop("lr")
        self.options = options_for("train", flags, **fixed)
        loop = self.options[LoopOptions]
        hint = "Use `optimize --train` for gradients alone."
        check(self.training.optimizer != "none", "--optimizer none cannot train", hint)
        needs_validation = loop.keep_best or loop.patience is not None
        check(sources.validation is not None or not needs_validation, "--keep-best and --patience need --validation")
        resolve_providers(loop.provider)
        self.verifies = self.options[VerifyOptions].verify is not False
        self._data: TrainingData | None = None

    @property
    def training(self) -> TrainingOptions:
        return self.options[TrainingOptions]

    def compiler(self, **fixed: object) -> Compiler:
        """Return a compiler for the run's options, with some of them overridden."""
        return Compiler(pipeline_of(self.options.fixing(**fixed)))

    def read(self, model: ModelLike) -> Variant:
        """Read the model, with the options that the data and the checkpoint call for."""
        variant = self.compiler().read(model)
        if self._has_soft_labels(variant):
            self.options = self.options.fixing(soft_labels=True)
        if not self._start.is_from_first_release:
            return variant
        plan = self.compiler().optimize([variant]).analysis(TrainingPlan)
        if held := self._start.other_parameters(variant.source, [value.name for value in plan.parameters]):
            self._warn([OtherParameters()])
            self.options = self.options.fixing(trainable=held, freeze=())
        return variant

    def _has_soft_labels(self, variant: Variant) -> bool:
        if not self.training.has_class_indices or self.training.shift_labels:
            return False
        target = self._sources.first[0].get("target")
        outputs = variant.reference.lazy.proto.graph.output
        output = next((info for info in outputs if info.name == self.training.output_name), outputs[0])
        shape = read_type(output.type).shape
        return target is not None and holds_soft_labels(target, None if shape is None else len(shape))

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
        return self._build(variant)

    def _build(self, variant: Variant) -> Build:
        """Compile the model and its step, and verify both on the first batch."""
        [build] = BuildLoop(self.compiler(), None, self.first_batch, self.verifies).build([variant])
        sandbox.shut_down()
        if build.verdict.status == FAILED:
            hint = "Nothing was trained. If the model is that sensitive to rounding, pass --no-verify."
            raise CheckError(f"verification failed: {build.verdict.detail}", file=variant.label, hint=hint)
        if build.verdict.status == NOT_VERIFIED:
            _log.warning("not verified: %s", build.verdict.detail)
        return build

    def data(self, variant: Variant, compiled: Compiled) -> TrainingData:
        """Return the data, which is loaded and checked when the first step has been compiled."""
        if self._data is None:
            size = self.options[LoopOptions].batch_size
            self._data = load_data(self._sources, variant.reference, step_of(compiled), size)
        return self._data

    def first_batch(self, variant: Variant, compiled: Compiled) -> Request:
        """Return the request to verify a model on the first batch."""
        names = {info.name for info in variant.reference.lazy.proto.graph.input}
        batch = self.data(variant, compiled).first_batch
        return Request(given=[{name: array for name, array in batch.items() if name in names}])


def step_of(compiled: Compiled) -> Step:
    snapshot = compiled.for_backend.snapshot
    return Step.of(snapshot.file.lazy, snapshot.values(role="state"), snapshot.records)
