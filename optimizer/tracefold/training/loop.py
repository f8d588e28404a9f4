"""Epochs of shuffled batches. The course of a run depends on its settings alone, not on where it was resumed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx

from tracefold.errors import TracefoldError
from tracefold.options import LoopOptions
from tracefold.runtime.stepper import Stepper
from tracefold.storage.lazy_proto import LazyProto
from tracefold.training.checkpoint import Checkpoint
from tracefold.training.data.loading import TrainingData
from tracefold.training.records import Epoch
from tracefold.training.step.training_step import Step
from tracefold.weights.blocks import Array
from tracefold.weights.weight import store_array

OnStep = Callable[[int, int, float], None]  # steps done, steps in all, the last loss


class DivergedError(TracefoldError):
    """The loss or the weights are no longer finite, so there is nothing worth saving."""


class Loop:
    def __init__(self, step: Step, start: Checkpoint, data: TrainingData, options: LoopOptions, label: str) -> None:
        self.step, self.data, self.options, self.label = step, data, options, label
        self.settings, self.losses, self.epochs = start.settings, start.losses, start.epochs
        self.stepper = Stepper(start.state, step.names.outputs, step.names.loss, label)
        self.first_step = len(self.losses)
        self._compiled_rate: float | None = None  # the step size that is a constant of the session, with --no-promote

    @property
    def _side(self) -> int:
        """Return which of the stepper's two copies of the state is current.

        A step reads one copy and writes the other. Appending its loss switches them, so an interrupt at any moment
        leaves the losses and the state in agreement.
        """
        return (len(self.losses) - self.first_step) % 2

    @property
    def state(self) -> Mapping[str, Array]:
        return self.stepper.sides[self._side]

    def run(self, after_epoch: Callable[[], None], on_step: OnStep | None) -> None:
        while len(self.epochs) < self.options.epochs:
            self._run_epoch(len(self.epochs), on_step)
            after_epoch()
        self._require_finite()

    def _run_epoch(self, epoch: int, on_step: OnStep | None) -> None:
        examples, per_epoch = self.data.training, self.data.steps_per_epoch
        order = np.random.default_rng([self.options.seed, epoch]).permutation(examples.count)
        batches_done = len(self.losses) - epoch * per_epoch  # before the run was resumed
        for batch in examples.batches(self.data.batch_size, order, batches_done):
            loss = self._loss(batch, self.step.options.step_size(len(self.losses)), training=True)
            if not math.isfinite(loss):
                raise self._diverged(f"the loss is {loss} at step {len(self.losses) + 1:,}".replace("nan", "NaN"))
            self.losses.append(loss)
            if on_step is not None:
                on_step(len(self.losses), self.options.epochs * per_epoch, loss)
        mean = float(np.mean(self.losses[epoch * per_epoch :]))
        self.epochs.append(Epoch(epoch + 1, mean, self._validation_loss()))

    def trained_weights(self) -> dict[str, Array]:
        return {name: self.state[name] for name in self.step.gradients}

    def checkpoint(self) -> Checkpoint:
        self._require_finite()
        return Checkpoint(self.settings, self.state, self.losses, self.epochs, list(self.step.gradients))

    def _require_finite(self) -> None:
        for name, array in self.state.items():
            if not np.isfinite(array).all():
                raise self._diverged(f"{name!r} holds NaN or infinity after step {len(self.losses):,}")

    def _diverged(self, cause: str) -> DivergedError:
        hint = "Nothing was overwritten. Lower --lr, set --clip-norm, or check the data for NaN."
        return DivergedError(f"training stopped: {cause}", file=self.label, hint=hint)

    def _loss(self, batch: dict[str, Array], rate: float, training: bool) -> float:
        name = self.step.names.learning_rate
        assert name is not None
        feed = batch | self.step.noise.draw([self.options.seed, len(self.losses)], training)
        if self.options.promote:
            feed[name] = np.array(rate, np.float32)
            if not self.stepper.sessions:
                self.stepper.compile(self.step.lazy)
        elif rate != self._compiled_rate:
            self.stepper.compile(_with_constant(self.step.lazy, name, rate))
            self._compiled_rate = rate
        return self.stepper.run(self._side, feed)

    def _validation_loss(self) -> float | None:
        """Run the step without Dropout and ignore its update, which spares a second compile."""
        examples = self.data.validation
        if examples is None:
            return None
        total = weight = 0.0
        for batch in examples.batches(self.data.batch_size, np.arange(examples.count)):
            count = examples.weight_of(batch)
            total += count * self._loss(batch, self._compiled_rate or 0.0, training=False)
            weight += count
        if weight == 0 or not math.isfinite(total):
            return None
        return total / weight


def _with_constant(step: LazyProto, name: str, value: float) -> LazyProto:
    """Return a copy of a step with a constant in the place of an input."""
    proto = onnx.ModelProto()
    proto.CopyFrom(step.proto)
    del proto.graph.input[[info.name for info in proto.graph.input].index(name)]
    store_array(proto.graph, name, np.float32(value))
    return LazyProto(proto, step.payloads, step.external)
