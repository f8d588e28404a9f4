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
from tracefold.training.step.model import Step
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
        return [note for each in (self.training, self.validation) if each is not None for note in each.notes]

    def first_batch(self) -> dict[str, Array]:
        return next(self.training.batches(self.batch_size, np.arange(self.training.count)))


def load_data(
    data: ArraysLike, validation: ArraysLike | None, original: ModelFile, step: Step, batch_size: int | None
) -> TrainingData:
    with _forward(original, step) as forward:
        training = Dataset(data, step, forward)
        held_out = None if validation is None else Dataset(validation, step, forward, like=training)
    fixed = training.fixed_batch
    for each in (training, held_out):
        if each is not None and fixed and (batch_size not in (None, fixed) or each.count < fixed):
            cause = f"the model takes exactly {fixed} examples at a time, not {min(batch_size or fixed, each.count)}"
            raise TracefoldError(cause, file=each.label, hint="Use that batch size, or export with a dynamic batch.")
    return TrainingData(training, held_out, fixed or batch_size or _DEFAULT_BATCH)


@contextmanager
def _forward(original: ModelFile, step: Step) -> Iterator[Forward]:
    """Yield a function that runs the model as it came. What it cannot run is left for the step to explain."""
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
