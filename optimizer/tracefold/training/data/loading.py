"""Reads a run's training and validation data, and settles the size of its batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from tracefold.errors import TracefoldError
from tracefold.events import Note
from tracefold.runtime import sandbox
from tracefold.storage.reader import ModelFile
from tracefold.training.data.batch_axis import Forward
from tracefold.training.data.dataset import Dataset
from tracefold.training.data.examples import Batch, Examples, MappedColumns, Shards, Stream, as_batch, no_batches
from tracefold.training.data.sources import DataLike, find_shards
from tracefold.training.step.training_step import Step
from tracefold.weights.blocks import Array

_DEFAULT_BATCH = 32
_SAMPLED_ROWS = 64  # of a folder of .npy files
TRAINING, VALIDATION = "the data", "the validation data"


class OtherBatchSizeError(TracefoldError):
    """An error for a batch size that a model with a fixed one does not take. `axes` are where its examples lie."""

    def __init__(self, sample: Dataset, wanted: int) -> None:
        cause = f"the model takes exactly {sample.fixed_batch} examples at a time, not {wanted}"
        super().__init__(cause, file=sample.label, hint="Use that batch size, or export with a dynamic batch.")
        self.axes = sample.layout.axes


@dataclass
class TrainingData:
    """A run's checked training and validation data, and its batch size."""

    sample: Dataset  # the first few training examples
    training: Examples
    validation: Examples | None
    batch_size: int
    first_batch: dict[str, Array]
    notes: list[Note]

    @property
    def steps_per_epoch(self) -> int | None:
        return self.training.batch_count(self.batch_size)

    @property
    def left_out(self) -> int:
        """The examples that do not fill a batch of a fixed size, in a run from a checkpoint that left them out."""
        return self.training.left_out(self.batch_size) if isinstance(self.training, Shards) else 0

    def repeated(self, batch: Batch, rows: Array) -> Batch:
        """Return a batch of these rows of another."""
        arrays = self.sample.layout.take(batch.arrays, rows)
        return batch._replace(arrays=arrays, rows=batch.rows if batch.part is None else batch.rows[rows])

    def filled(self, batch: Batch) -> Batch:
        """Return a batch with its examples repeated until it has the model's fixed size."""
        count, size = self.sample.count_in(batch.arrays), self.sample.fixed_batch
        return batch if size is None or count >= size else self.repeated(batch, np.arange(size) % count)

    def shares(self, batch: Batch) -> list[tuple[Batch, float]]:
        """Return batches that the model takes, with factors by which their sums add up to the sum over this one."""
        count, size = self.sample.count_in(batch.arrays), self.sample.fixed_batch
        if size is None or count >= size:
            return [(batch, 1)]
        padded = self.repeated(batch, np.minimum(np.arange(size), count - 1))
        return [(padded, 1), (self.repeated(batch, np.full(size, count - 1)), (count - size) / size)]


@dataclass
class DataSources:
    """A run's data as the user gave it."""

    training: DataLike
    validation: DataLike | None

    @cached_property
    def first(self) -> tuple[dict[str, Array], str]:
        """The first shard or batch, and its label. It is read once, and kept until the data is loaded."""
        if callable(self.training):
            label = f"batch 1 of {TRAINING}"
            for batch in self.training():
                return as_batch(batch, label), label
            raise no_batches(TRAINING)
        shard = find_shards(self.training, TRAINING)[0]
        if shard.columns is None:
            return shard.read(), shard.label
        return MappedColumns.rows_of(shard, slice(_SAMPLED_ROWS)), shard.label


def load_data(sources: DataSources, original: ModelFile, step: Step, batch_size: int | None) -> TrainingData:
    """Check all data against a step, and settle the batch size."""
    with _forward(original, step) as forward:
        first = Dataset(*sources.first, step, forward)
        size = first.count if callable(sources.training) else batch_size or first.fixed_batch or _DEFAULT_BATCH
        if first.fixed_batch not in (None, size):
            raise OtherBatchSizeError(first, size)
        del sources.first
        first_batch = first.take(np.arange(first.fixed_batch or min(size, first.count)) % first.count)
        sample = first.shortened(max(size, _SAMPLED_ROWS))
        notes = dict.fromkeys(first.notes)

        def check(arrays: Mapping[str, Array], label: str) -> Dataset:
            checked = Dataset(arrays, label, step, forward, like=sample)
            notes.update(dict.fromkeys(checked.notes))
            return checked

        def examples(source: DataLike, label: str, read: Dataset | None, drops_last: bool) -> Examples:
            if callable(source):
                return Stream(source, check, label)
            shards = Shards(find_shards(source, label), check, drops_last, read)
            if not shards.batch_count(size):
                raise OtherBatchSizeError(sample, shards.count)
            return shards

        training = examples(sources.training, TRAINING, first, step.options.legacy_run and bool(sample.fixed_batch))
        held_out = None if sources.validation is None else examples(sources.validation, VALIDATION, None, False)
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
