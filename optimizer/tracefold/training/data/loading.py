"""Reads a run's training and validation data, and settles the size of its batches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np

from tracefold.errors import TracefoldError
from tracefold.options import ArraysLike
from tracefold.runtime import sandbox
from tracefold.storage.reader import ModelFile
from tracefold.training.data.batch_axis import Forward
from tracefold.training.data.dataset import Dataset
from tracefold.training.step.training_step import Step
from tracefold.weights.blocks import Array

_DEFAULT_BATCH = 32


@dataclass
class TrainingData:
    training: Dataset
    validation: Dataset | None
    batch_size: int

    @property
    def steps_per_epoch(self) -> int:
        return self.training.batch_count(self.batch_size)

    @property
    def notes(self) -> list[str]:
        notes = list(self.training.notes)
        if self.validation is not None:
            notes += self.validation.notes
        return notes

    def first_batch(self) -> dict[str, Array]:
        return next(self.training.batches(self.batch_size, np.arange(self.training.count)))


def load_data(
    data: ArraysLike, validation: ArraysLike | None, original: ModelFile, step: Step, batch_size: int | None
) -> TrainingData:
    held_out = None
    with _forward(original, step) as forward:
        training = Dataset(data, step, forward)
        if validation is not None:
            held_out = Dataset(validation, step, forward, like=training)
    fixed = training.fixed_batch
    if batch_size is None:
        batch_size = fixed or _DEFAULT_BATCH
    if fixed:
        _require_fixed_batch(training, batch_size, fixed)
        if held_out is not None:
            _require_fixed_batch(held_out, batch_size, fixed)
    return TrainingData(training, held_out, batch_size)


def _require_fixed_batch(examples: Dataset, batch_size: int, fixed: int) -> None:
    if batch_size != fixed or examples.count < fixed:
        cause = f"the model takes exactly {fixed} examples at a time, not {min(batch_size, examples.count)}"
        raise TracefoldError(cause, file=examples.label, hint="Use that batch size, or export with a dynamic batch.")


@contextmanager
def _forward(original: ModelFile, step: Step) -> Iterator[Forward]:
    """Yield a function that runs the model as it came. It gives None for a batch that does not run."""
    names = {info.name for info in original.lazy.proto.graph.input}
    with ExitStack() as stack:

        @cache
        def session() -> sandbox.Session:
            return stack.enter_context(sandbox.opened(original))

        def forward(batch: dict[str, Array]) -> Array | None:
            try:
                output: Array = session().run({name: batch[name] for name in batch if name in names})[step.output]
            except sandbox.RunError:
                return None
            return output

        yield forward
