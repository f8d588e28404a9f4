"""Epochs of shuffled batches. The course of a run depends on its settings alone, not on where it was resumed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx

from tracefold.errors import TracefoldError
from tracefold.runtime.stepper import Stepper
from tracefold.storage.blocks import Array
from tracefold.storage.skeleton import Skeleton
from tracefold.storage.weights import store_array
from tracefold.training.checkpoint import Checkpoint
from tracefold.training.data import Data
from tracefold.training.losses import IGNORED
from tracefold.training.step import Step

OnStep = Callable[[int, int, float], None]  # steps done, steps in all, the last loss


class DivergedError(TracefoldError):
    """The loss or the weights are no longer finite, so there is nothing worth saving."""


class Loop:
    def __init__(
        self, step: Step, start: Checkpoint, data: Data, validation: Data | None, batch_size: int, seed: int, label: str
    ) -> None:
        self.step, self.data, self.validation = step, data, validation
        self.batch_size, self.seed, self.label = batch_size, seed, label
        self.settings, self.losses, self.epochs = start.settings, start.losses, start.epochs
        self.per_epoch = data.batch_count(batch_size)
        self.stepper = Stepper(start.state, step.names["outputs"], step.names["loss"], label)
        self.first_step = len(self.losses)
        self.bakes_rate = False
        self._baked: float | None = None

    @property
    def _side(self) -> int:
        """Appending a loss is what commits a step, so an interrupt finds the run whole at any moment."""
        return (len(self.losses) - self.first_step) % 2

    @property
    def state(self) -> Mapping[str, Array]:
        return self.stepper.sides[self._side]

    def run(self, epochs: int, after_epoch: Callable[[], None], on_step: OnStep | None) -> None:
        while len(self.epochs) < epochs:
            epoch = len(self.epochs)
            order = np.random.default_rng([self.seed, epoch]).permutation(self.data.count)
            for batch in self.data.batches(self.batch_size, order, len(self.losses) - epoch * self.per_epoch):
                loss = self._loss(batch, self.step.options.step_size(len(self.losses)), training=True)
                if not math.isfinite(loss):
                    raise self._diverged(f"the loss is {loss} at step {len(self.losses) + 1:,}".replace("nan", "NaN"))
                self.losses.append(loss)
                if on_step is not None:
                    on_step(len(self.losses), epochs * self.per_epoch, loss)
            mean = float(np.mean(self.losses[epoch * self.per_epoch :]))
            self.epochs.append({"epoch": epoch + 1, "loss": mean, "validation_loss": self._validation_loss()})
            after_epoch()
        self._require_finite()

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
        name = self.step.names["learning_rate"]
        if not self.stepper.sessions or (self.bakes_rate and rate != self._baked):
            self.stepper.compile(
                _with_constant(self.step.skeleton, name, rate) if self.bakes_rate else self.step.skeleton
            )
            self._baked = rate
        if not self.bakes_rate:
            batch[name] = np.array(rate, np.float32)
        return self.stepper.run(self._side, batch | self.step.noise.draw([self.seed, len(self.losses)], training))

    def _validation_loss(self) -> float | None:
        """Run the step without Dropout and ignore its update, which spares a second compile."""
        if self.validation is None:
            return None
        total = weight = 0.0
        [(name, axis), *_], target = self.validation.layout.axes.items(), self.step.names["target"]
        for batch in self.validation.batches(self.batch_size, np.arange(self.validation.count)):
            labelled = self.step.options.loss == "cross-entropy"
            count = int((batch[target] != IGNORED).sum()) if labelled else batch[name].shape[axis]
            total += count * self._loss(batch, self._baked or 0.0, training=False)
            weight += count
        return total / weight if weight and math.isfinite(total) else None


def _with_constant(step: Skeleton, name: str, value: float) -> Skeleton:
    proto = onnx.ModelProto()
    proto.CopyFrom(step.proto)
    del proto.graph.input[[info.name for info in proto.graph.input].index(name)]
    store_array(proto.graph, name, np.float32(value))
    return Skeleton(proto, step.payloads, step.external)
