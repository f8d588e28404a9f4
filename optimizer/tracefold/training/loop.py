"""The training loop. The course of a run depends on its settings alone, not on where it was resumed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from tracefold.errors import TracefoldError
from tracefold.events import Note
from tracefold.options.training import LoopOptions
from tracefold.training.checkpoint import Best, Checkpoint
from tracefold.training.data.loading import TrainingData
from tracefold.training.records import Epoch
from tracefold.training.schedule import step_size
from tracefold.training.scoring import Score
from tracefold.training.step.training_step import Step
from tracefold.training.trainer import Trainer
from tracefold.weights.blocks import Array

OnStep = Callable[[int, int, float], object]  # steps done, steps in all, the last loss
Stopped = Literal["patience", "on_step"]


class DivergedError(TracefoldError):
    """An error for a loss or weights that are no longer finite, so that nothing is worth saving."""


class UntunedModelKept(Note):
    template = "no epoch has a lower validation loss than the untuned model, so its weights are kept. Lower --lr"


class ValidationLossRose(Note):
    before: str
    after: str  # It may be `inf`, for which JSON has no number.
    template = "training raised the validation loss from {before} to {after}. Try --keep-best"


class NoBetterThanGuessing(Note):
    accuracy: float
    guessing: float
    template = (
        "the validation accuracy is {accuracy:.1%}, and always naming the commonest class gives {guessing:.1%}. "
        "Check the labels, or try more data, more --epochs or another --lr"
    )


class Loop:
    """Runs epochs of shuffled batches, validates after each, and tracks the best one."""

    def __init__(self, step: Step, start: Checkpoint, data: TrainingData, options: LoopOptions) -> None:
        self.step, self.data, self.options, self.label = step, data, options, data.task.model.label
        self._start, self.losses, self.epochs, self.untuned = start, start.losses, start.epochs, start.untuned
        self._guessing: float | None = None  # the validation accuracy of always naming the commonest class
        self.best = start.best if options.keep_best else None
        self.trainer = Trainer(step, start.state, self.losses, data, options)
        self.first_step = len(self.losses)
        self.step_sizes: set[float] = set()
        self.stopped: Stopped | None = None

    def run(self, after_epoch: Callable[[], None], on_step: OnStep | None) -> None:
        if self.options.schedule in ("linear", "cosine") and self.data.steps_per_epoch is None:
            for _ in self.data.training.batches(self.data.batch_size, None):
                pass  # A schedule has to know where the run ends.
        with self.trainer:
            self.trainer.prepare()
            if self.data.validation is not None and not self.losses:
                self.untuned = Epoch(0, None, *self._validate())
            if self.options.keep_best and self.best is None and self.untuned is not None:
                self.best = Best(0, {})
            if self.epochs and self.epochs[-1].steps == len(self.losses):
                self._keep_if_best()
            while len(self.epochs) < self.options.epochs and not self.stopped:
                if self._is_out_of_patience():
                    self.stopped = "patience"
                elif self._run_epoch(len(self.epochs), on_step):
                    self._keep_if_best()
                    after_epoch()
        self._require_finite()

    def _run_epoch(self, epoch: int, on_step: OnStep | None) -> bool:
        """Run what is left of an epoch. Return False if `on_step` stopped it early."""
        data, start = self.data, self.epochs[-1].steps if self.epochs else 0
        total = self.options.epochs * (data.steps_per_epoch or 0)
        for batches in data.steps([self.step.options.seed, epoch], len(self.losses) - start):
            rate = step_size(len(self.losses), total, self.step.options, self.options)
            self.step_sizes.add(rate)
            loss = self.trainer.train(batches, rate)
            del batches  # They hold their shard, which should go before the next is read.
            if not math.isfinite(loss):
                raise self._diverged(f"the loss is {loss} at step {len(self.losses) + 1:,}".replace("nan", "NaN"))
            try:
                if on_step is not None:
                    on_step(len(self.losses), total, loss)
            except StopIteration:
                self.stopped = "on_step"
                if len(self.losses) - start != data.steps_per_epoch:
                    return False
        self.epochs.append(Epoch(epoch + 1, float(np.mean(self.losses[start:])), *self._validate(), len(self.losses)))
        return True

    def _validate(self) -> tuple[float | None, float | None]:
        """Return the loss and the accuracy, as means over the labels that count."""
        data, score = self.data, Score(self.step.options)
        for batch, factor in data.shares(data.validation) if data.validation else ():
            loss, logits = self.trainer.evaluate(batch)
            score.add(loss, self.trainer.terms(batch), logits, data.task.labels(batch.arrays), factor)
        self._guessing = score.guessing_accuracy
        return score.loss, None if score.loss is None else score.accuracy

    def _validation_loss(self, epoch: int) -> float:
        record = self.epochs[epoch - 1] if epoch else self.untuned
        return math.inf if record is None or record.validation_loss is None else record.validation_loss

    def _is_out_of_patience(self) -> bool:
        first = 1 if self.untuned is None else 0
        lowest = min(range(first, len(self.epochs) + 1), key=self._validation_loss, default=0)
        return self.options.patience is not None and len(self.epochs) - lowest >= self.options.patience

    @property
    def notes(self) -> list[Note]:
        """A warning if training has not lowered the validation loss, or has taught a classifier nothing."""
        if self.best is not None and self.best.epoch == 0:
            return [UntunedModelKept()]
        before, after = self._validation_loss(0), self._validation_loss(len(self.epochs))
        if self.best is None and self.data.validation is not None and after > before:
            return [ValidationLossRose(f"{before:.4g}", f"{after:.4g}")]
        kept = self.epochs[-1 if self.best is None else self.best.epoch - 1] if self.epochs else None
        accuracy = None if kept is None or self.step.options.class_weights else kept.validation_accuracy
        if accuracy is not None and self._guessing is not None and accuracy <= self._guessing < 1:
            return [NoBetterThanGuessing(accuracy, self._guessing)]
        return []

    def _keep_if_best(self) -> None:
        to_beat = math.inf if self.best is None else self._validation_loss(self.best.epoch)
        if self.options.keep_best and self._validation_loss(len(self.epochs)) < to_beat:
            self.best = Best(len(self.epochs), {name: array.copy() for name, array in self._weights().items()})

    def _weights(self) -> dict[str, Array]:
        return {name: self.trainer.state[name] for name in (*self.step.gradients, *self.step.statistics)}

    def trained_weights(self) -> Mapping[str, Array]:
        return self._weights() if self.best is None else self.best.weights

    def checkpoint(self) -> Checkpoint:
        self._require_finite()
        state, parameters = self.trainer.state, list(self.step.gradients)
        return replace(self._start, state=state, parameters=parameters, best=self.best, untuned=self.untuned)

    def _require_finite(self) -> None:
        for name, array in self.trainer.state.items():
            if not np.isfinite(array).all():
                raise self._diverged(f"{name!r} holds NaN or infinity after step {len(self.losses):,}")

    def _diverged(self, cause: str) -> DivergedError:
        hint = "Nothing was overwritten. Lower --lr, set --clip-norm, or check the data for NaN."
        return DivergedError(f"training stopped: {cause}", file=self.label, hint=hint)
