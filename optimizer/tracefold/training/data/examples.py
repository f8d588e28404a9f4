"""Cuts data into batches, holding no more than one shard at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from tracefold.errors import TracefoldError
from tracefold.limits import MIB
from tracefold.storage.arrays import read_arrays
from tracefold.training.data.dataset import Dataset
from tracefold.training.data.sources import BatchFunction, Shard
from tracefold.weights.blocks import Array

Check = Callable[[Mapping[str, Array], str], Dataset]  # arrays and their label -> those arrays, checked
_BLOCK_BYTES = 16 * MIB


class Batch(NamedTuple):
    """The arrays of one step, and where its examples came from."""

    arrays: dict[str, Array]
    part: Part | None = None  # where its examples can be found again
    part_index: int = 0
    rows: Array = np.empty(0, np.int64)


class MappedColumns:
    """A shard that has an .npy file for each array, with examples on the first axis. Only a batch's rows are read."""

    def __init__(self, shard: Shard, check: Check) -> None:
        self._shard, self._check = shard, check
        arrays = shard.read()
        self.count = max((len(array) for array in arrays.values() if array.ndim), default=0)
        for name, array in arrays.items():
            if array.ndim and 1 < len(array) < self.count:
                cause = f"{name!r} has {len(array):,} examples, and another array has {self.count:,}"
                raise TracefoldError(cause, file=shard.label, hint="Match them.")
        self._block = max(_BLOCK_BYTES * self.count // max(sum(array.nbytes for array in arrays.values()), 1), 8)

    @staticmethod
    def rows_of(shard: Shard, rows: Array | slice) -> dict[str, Array]:
        mapped = shard.read()  # A map that stayed open would come to hold the whole file.
        count = max((array.shape[:1] for array in mapped.values()), default=())
        taken = {name: array[rows] if array.shape[:1] == count else array for name, array in mapped.items()}
        return read_arrays({name: np.array(array) for name, array in taken.items()})

    def checked(self, rows: Array) -> Dataset:
        return self._check(self.rows_of(self._shard, rows), self._shard.label)

    def take(self, rows: Array) -> dict[str, Array]:
        return self.checked(rows).arrays

    def digest(self) -> str:
        starts = range(0, max(self.count, 1), self._block)
        blocks = (np.arange(start, min(start + self._block, self.count)) for start in starts)
        return _joined([self.checked(rows).digest() for rows in blocks])


Part = Dataset | MappedColumns  # examples that can be taken in any order


def _joined(digests: Sequence[str]) -> str:
    return digests[0] if len(digests) == 1 else xxhash.xxh3_128_hexdigest("".join(digests).encode())


class Shards:
    """Examples in shards, which are all checked before the first step. A batch has examples of one shard."""

    def __init__(self, shards: Sequence[Shard], check: Check, drops_last: bool, first: Dataset | None) -> None:
        """Check and count the shards. `first` is the first one, if that is read and checked already."""
        self._shards, self._check, self._drops_last = shards, check, drops_last
        self._held = first  # the shard that is asked for next, if it is in memory
        self._counts, self._digests = [], []
        for index in range(len(shards)):
            part = self._part(index)
            self._counts.append(part.count)
            self._digests.append(part.digest())
            del part  # before the next is read
        self.count = sum(self._counts)

    def _part(self, index: int) -> Part:
        shard, held = self._shards[index], self._held
        self._held = None
        if shard.columns is not None:
            return MappedColumns(shard, self._check)
        part = held or self._check(shard.read(), shard.label)
        if len(self._shards) == 1:
            self._held = part
        return part

    def digest(self) -> str:
        return _joined(self._digests)

    def _batches_in(self, count: int, size: int) -> int:
        return count // size if self._drops_last else -(-count // size)

    def batch_count(self, size: int) -> int:
        return sum(self._batches_in(count, size) for count in self._counts)

    def left_out(self, size: int) -> int:
        return sum(count % size for count in self._counts) if self._drops_last else 0

    def batches(self, size: int, seed: Sequence[int] | None, skip: int = 0) -> Iterator[Batch]:
        """Yield an epoch's batches but for the first `skip`: shuffled by a seed, or else in order."""
        rng = None if seed is None else np.random.default_rng(seed)
        for index in _order(len(self._shards), rng).tolist():
            count = self._counts[index]
            order, total = _order(count, rng), self._batches_in(count, size)
            if skip < total:
                yield from self._batches_of(index, [order[start * size :][:size] for start in range(skip, total)])
            skip = max(skip - total, 0)

    def _batches_of(self, index: int, rows: Sequence[Array]) -> Iterator[Batch]:
        part = self._part(index)
        if part.count != self._counts[index]:
            raise TracefoldError("changed during the run", file=self._shards[index].label, hint="Restore it.")
        for each in rows:
            yield Batch(part.take(each), part, index, each)


def _order(count: int, rng: np.random.Generator | None) -> Array:
    return np.arange(count) if rng is None or count == 1 else rng.permutation(count)


class Stream:
    """Examples from a function that is called for each epoch. Its batches are taken as they come."""

    def __init__(self, function: BatchFunction, check: Check, label: str) -> None:
        self._function, self._check, self._label = function, check, label
        self.count = 0  # of the last epoch
        self._batch_count: int | None = None

    def digest(self) -> str:
        return "a function"

    def batch_count(self, size: int) -> int | None:
        """Return the number of batches, or None before the first epoch has shown it."""
        return self._batch_count

    def batches(self, size: int, seed: Sequence[int] | None, skip: int = 0) -> Iterator[Batch]:
        count, number = 0, 0
        for number, arrays in enumerate(self._function(), 1):
            label = f"batch {number} of {self._label}"
            batch = self._check(as_batch(arrays, label), label)
            count += batch.count
            if number > skip:
                yield Batch(batch.arrays)
        if number == 0:
            raise no_batches(self._label)
        self.count, self._batch_count = count, number


Examples = Shards | Stream


def as_batch(arrays: object, label: str) -> dict[str, Array]:
    if not isinstance(arrays, Mapping):
        hint = "Yield a mapping from the names of the inputs, and `target`, to arrays."
        raise TracefoldError(f"is a {type(arrays).__name__}", file=label, hint=hint)
    return Shard(label, arrays).read()


def no_batches(label: str) -> TracefoldError:
    hint = "The function is called for each epoch, and must start from the beginning each time."
    return TracefoldError("gave no batch", file=label, hint=hint)
