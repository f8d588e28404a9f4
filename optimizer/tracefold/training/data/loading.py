"""Reads a run's training and validation data, and settles the size of its batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np

from tracefold.errors import TracefoldError
from tracefold.runtime import sandbox
from tracefold.storage.reader import ModelFile
from tracefold.training.data.batch_axis import Forward
from tracefold.training.data.dataset import Dataset
from tracefold.training.data.examples import Examples, MappedColumns, Shards, Stream, as_batch, no_batches
from tracefold.training.data.sources import DataLike, find_shards
from tracefold.training.step.training_step import Step
from tracefold.weights.blocks import Array

_DEFAULT_BATCH = 32
_SAMPLED_ROWS = 64  # of a folder of .npy files
TRAINING, VALIDATION = "the data", "the validation data"


class OtherBatchSizeError(TracefoldError):
    """The model has a fixed batch size, along these axes of its inputs, and another one is asked for."""

    def __init__(self, sample: Dataset, wanted: int) -> None:
        cause = f"the model takes exactly {sample.fixed_batch} examples at a time, not {wanted}"
        super().__init__(cause, file=sample.label, hint="Use that batch size, or export with a dynamic batch.")
        self.axes = sample.layout.axes


@dataclass
class TrainingData:
    sample: Dataset  # the first few training examples
    training: Examples
    validation: Examples | None
    batch_size: int
    first_batch: dict[str, Array]
    notes: list[str]

    @property
    def steps_per_epoch(self) -> int | None:
        return self.training.batch_count(self.batch_size)

    @property
    def left_out(self) -> int:
        """Count the examples that an epoch leaves out, as they do not fill a batch of a fixed size."""
        return self.training.left_out(self.batch_size) if isinstance(self.training, Shards) else 0


def first_arrays(data: DataLike) -> tuple[dict[str, Array], str]:
    """Return the first shard or batch, and its label."""
    if callable(data):
        for batch in data():
            return as_batch(batch, f"batch 1 of {TRAINING}"), f"batch 1 of {TRAINING}"
        raise no_batches(TRAINING)
    shard = find_shards(data, TRAINING)[0]
    if shard.columns is None:
        return shard.read(), shard.label
    return MappedColumns.rows_of(shard, slice(_SAMPLED_ROWS)), shard.label


def load_data(
    data: DataLike, validation: DataLike | None, original: ModelFile, step: Step, batch_size: int | None
) -> TrainingData:
    notes: dict[str, None] = {}
    with _forward(original, step) as forward:
        first = Dataset(*first_arrays(data), step, forward)
        size = first.count if callable(data) else batch_size or first.fixed_batch or _DEFAULT_BATCH
        if first.fixed_batch not in (None, size):
            raise OtherBatchSizeError(first, size)
        first_batch = first.take(np.arange(min(size, first.count)))
        sample = first.shortened(max(size, _SAMPLED_ROWS))
        notes |= dict.fromkeys(first.notes)

        def check(arrays: Mapping[str, Array], label: str) -> Dataset:
            checked = Dataset(arrays, label, step, forward, like=sample)
            notes.update(dict.fromkeys(checked.notes))
            return checked

        def examples(source: DataLike, label: str, read: Dataset | None) -> Examples:
            if callable(source):
                return Stream(source, check, label)
            shards = Shards(find_shards(source, label), check, bool(sample.fixed_batch), read)
            if not shards.batch_count(size):
                raise OtherBatchSizeError(sample, shards.count)
            return shards

        training = examples(data, TRAINING, first)
        held_out = None if validation is None else examples(validation, VALIDATION, None)
    return TrainingData(sample, training, held_out, size, first_batch, list(notes))


@contextmanager
def _forward(original: ModelFile, step: Step) -> Iterator[Forward]:
    """Yield a function that runs the model. It gives None for a batch that does not run, and once the block ends."""
    names = {info.name for info in original.lazy.proto.graph.input}
    is_open = True
    with ExitStack() as stack:

        @cache
        def session() -> sandbox.Session:
            return stack.enter_context(sandbox.opened(original))

        def forward(batch: dict[str, Array]) -> Array | None:
            if not is_open:
                return None
            try:
                output: Array = session().run({name: batch[name] for name in batch if name in names})[step.output]
            except sandbox.RunError:
                return None
            return output

        yield forward
    is_open = False
