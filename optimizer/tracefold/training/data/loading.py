"""Checks a run's training and validation data, and settles the size of its batches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from tracefold.errors import TracefoldError
from tracefold.events import Note
from tracefold.training.data.batch_axis import Forward
from tracefold.training.data.dataset import Dataset
from tracefold.training.data.examples import Batch, Check, Examples, RowsOnDisk, Shards, Stream
from tracefold.training.data.given import SAMPLED_ROWS, GivenData
from tracefold.training.data.pictures import Pictures
from tracefold.training.data.sources import Files, Function, Shard, Source
from tracefold.training.data.task import Task
from tracefold.training.data.tidying import tidied, tidying_notes
from tracefold.weights.blocks import Array

_DEFAULT_BATCH = 32


class OtherBatchSizeError(TracefoldError):
    """An error for a batch size that a model with a fixed one does not take. `axes` are where its examples lie."""

    def __init__(self, sample: Dataset, wanted: int) -> None:
        cause = f"the model takes exactly {sample.fixed_batch} examples at a time, not {wanted}"
        super().__init__(cause, file=sample.label, hint="Use that batch size, or export with a dynamic batch.")
        self.axes = sample.layout.axes


@dataclass
class TrainingData:
    """A run's checked training and validation data, and the size of its batches."""

    task: Task
    sample: Dataset  # the first few training examples
    training: Examples
    validation: Examples | None
    batch_size: int
    accumulate: int  # batches in each step
    first_batch: dict[str, Array]
    has_lengths: bool  # whether batches differ in their padding
    notes: list[Note]

    @property
    def steps_per_epoch(self) -> int | None:
        if isinstance(self.training, Shards):
            return self._steps_of_shards
        return self.training.batch_count and -(-self.training.batch_count // self.accumulate)

    @cached_property
    def _steps_of_shards(self) -> int:
        assert isinstance(self.training, Shards)
        return self.training.batch_count(self.batch_size * self.accumulate)

    @property
    def left_out(self) -> int:
        """The examples that do not fill a batch of a fixed size, in a run from a checkpoint that left them out."""
        return self.training.left_out(self.batch_size) if isinstance(self.training, Shards) else 0

    def steps(self, seed: Sequence[int], skip: int) -> Iterator[list[Batch]]:
        """Yield the batches of each step of an epoch but for the first `skip`."""
        if isinstance(self.training, Shards):  # Its steps have the examples of one larger batch.
            yield from map(self._in_pieces, self.training.batches(self.batch_size * self.accumulate, seed, skip))
            return
        batches = self.training.batches(self.batch_size, seed, skip * self.accumulate)
        while group := list(islice(batches, self.accumulate)):
            yield group

    def _in_pieces(self, batch: Batch) -> list[Batch]:
        count, size = len(batch.rows), self.batch_size
        if count <= size:
            return [batch]
        return [self._rows_of(batch, rows) for rows in np.split(np.arange(count), range(size, count, size))]

    def _rows_of(self, batch: Batch, rows: Array) -> Batch:
        arrays = self.sample.layout.take(batch.arrays, rows)
        return batch._replace(arrays=arrays, rows=batch.rows if batch.part is None else batch.rows[rows])

    def filled(self, batch: Batch) -> Batch:
        """Return a batch with its examples repeated until it has the model's fixed size."""
        count, size = self.sample.count_in(batch.arrays), self.sample.fixed_batch
        return batch if size is None or count >= size else self._rows_of(batch, np.arange(size) % count)

    def shares(self, examples: Examples) -> Iterator[tuple[Batch, float]]:
        """Yield batches that the model takes, with factors by which their sums add up to that over the examples."""
        size = self.sample.fixed_batch
        for batch in examples.batches(self.batch_size, None):
            count = self.sample.count_in(batch.arrays)
            if size is None or count >= size:
                yield batch, 1
            else:
                yield self._rows_of(batch, np.minimum(np.arange(size), count - 1)), 1
                yield self._rows_of(batch, np.full(size, count - 1)), (count - size) / size


def load_data(given: GivenData, task: Task, batch_size: int | None, accumulate: int = 1) -> TrainingData:
    """Check all data against a task, and settle the batch size."""
    with task.running() as forward:
        _fit_files(given, task, forward)
        notes, sample = {str(note): note for note in given.notes}, None

        def check(arrays: Mapping[str, Array], label: str) -> Dataset:
            checked = Dataset(tidied(arrays, label, task, given.names), label, task, forward, like=sample)
            notes.update({str(note): note for note in (*tidying_notes(arrays, checked.arrays, task), *checked.notes)})
            return checked

        def opened(source: Source) -> Function | list[Shard] | list[RowsOnDisk]:
            return [_rows_of_files(source, task, given.names, check)] if isinstance(source, Files) else source

        training, usual = opened(given.training), _DEFAULT_BATCH
        if isinstance(given.training, Files) and isinstance(training[0], RowsOnDisk):
            usual = min(usual, given.training.batch_size or usual)
            rows = np.arange(min(batch_size or usual, training[0].count))
            first = check(training[0].read(rows), training[0].label)
        else:
            first = check(*given.first)
            del given.first
        size = first.count if isinstance(training, Function) else batch_size or first.fixed_batch or usual
        if first.fixed_batch not in (None, size):
            raise OtherBatchSizeError(first, size)
        first_batch = first.take(np.arange(first.fixed_batch or min(size, first.count)) % first.count)
        sample = first.shortened(max(size, SAMPLED_ROWS))

        def examples(source: Function | list[Shard] | list[RowsOnDisk], read: Dataset | None) -> Examples:
            if isinstance(source, Function):
                return Stream(source, check)
            drops_last = read is not None and task.options.legacy_run and bool(first.fixed_batch)
            shards = Shards(source, check, drops_last, read)
            if not shards.batch_count(size):
                raise OtherBatchSizeError(first, shards.count)
            return shards

        kept = examples(training, first)
        held_out = None if given.validation is None else examples(opened(given.validation), None)
    if given.share is not None and isinstance(kept, Shards):
        kept, held_out = kept.split(given.share, task.options.seed)
        if not held_out.count:
            cause = f"has too few examples to hold out {given.share:g} of them"
            raise TracefoldError(cause, file=first.label, hint="Give more, or raise --validation.")
    has_lengths = any(isinstance(each, Files) and each.lengths for each in (given.training, given.validation))
    return TrainingData(task, sample, kept, held_out, size, accumulate, first_batch, has_lengths, [*notes.values()])


def _fit_files(given: GivenData, task: Task, forward: Forward) -> None:
    for source in () if given.is_fitted else (given.training, given.validation):
        if isinstance(source, Pictures) and isinstance(given.training, Pictures):
            source.preprocessor = given.training.preprocessor
        if isinstance(source, Files):
            given.notes += source.fit(task, forward)
    given.is_fitted = True


def _rows_of_files(files: Files, task: Task, names: Sequence[str], check: Check) -> RowsOnDisk:
    """Return texts or pictures with their targets."""
    targets = {}
    if files.labels and task.target is not None and not task.options.shift_labels:
        classes = (task.classes or math.inf) if task.options.has_class_indices else None
        targets[task.target] = files.labels.targets(names, classes)

    def read(rows: Array) -> dict[str, Array]:
        return files.arrays(rows) | {name: values[rows] for name, values in targets.items()}

    return RowsOnDisk(files.label, files.count, read, check, min(4 * (files.batch_size or 1), 256), files.lengths)
