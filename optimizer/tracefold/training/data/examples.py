"""Cuts data into batches, holding no more than one shard at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import xxhash

from tracefold.errors import TracefoldError
from tracefold.limits import MIB
from tracefold.training.data.batching import Lengths, held_out, plan_batches, shuffled
from tracefold.training.data.dataset import Dataset
from tracefold.training.data.sources import Function, Shard
from tracefold.weights.blocks import Array

Check = Callable[[Mapping[str, Array], str], Dataset]  # arrays and their label -> those arrays, checked
_BLOCK_BYTES = 16 * MIB


class Batch(NamedTuple):
    """The arrays of some examples, and where those came from."""

    arrays: dict[str, Array]
    part: Part | None = None  # where its examples can be found again
    part_index: int = 0
    rows: Array = np.empty(0, np.int64)


@dataclass
class RowsOnDisk:
    """Examples of which only a batch's are in memory at a time."""

    label: str
    count: int
    read: Callable[[Array], Mapping[str, Array]]
    check: Check
    block: int  # how many rows are read together to check them all
    lengths: Lengths | None = None

    @staticmethod
    def of_columns(shard: Shard, check: Check) -> RowsOnDisk:
        arrays = shard.read()
        count = max((len(array) for array in arrays.values() if array.ndim), default=0)
        for name, array in arrays.items():
            if array.ndim and 1 < len(array) < count:
                cause = f"{name!r} has {len(array):,} examples, and another array has {count:,}"
                raise TracefoldError(cause, file=shard.label, hint="Match them.")
        block = max(_BLOCK_BYTES * count // max(sum(array.nbytes for array in arrays.values()), 1), 8)
        return RowsOnDisk(shard.label, count, shard.rows, check, block)

    def take(self, rows: Array) -> dict[str, Array]:
        return self.check(self.read(rows), self.label).arrays

    def blocks(self) -> Iterator[Dataset]:
        for start in range(0, max(self.count, 1), self.block):
            yield self.check(self.read(np.arange(start, min(start + self.block, self.count))), self.label)


@dataclass
class Subset:
    """Some examples of a part."""

    whole: Dataset | RowsOnDisk
    rows: Array

    @property
    def count(self) -> int:
        return len(self.rows)

    @property
    def lengths(self) -> Lengths | None:
        return self.whole.lengths and self.whole.lengths.take(self.rows)

    def take(self, rows: Array) -> dict[str, Array]:
        return self.whole.take(self.rows[rows])


Part = Dataset | RowsOnDisk | Subset  # examples that can be taken in any order


def _joined(digests: Sequence[str]) -> str:
    return digests[0] if len(digests) == 1 else xxhash.xxh3_128_hexdigest("".join(digests).encode())


class Shards:
    """Examples in shards, which are all checked before the first step. A batch has examples of one shard."""

    def __init__(
        self, shards: Sequence[Shard | RowsOnDisk], check: Check, drops_last: bool, first: Dataset | None
    ) -> None:
        """Check and count the shards. `first` is the first one, if that is read and checked already."""
        self._shards, self._check, self._drops_last = shards, check, drops_last
        self._held = first  # the shard that is asked for next, if it is in memory
        self._chosen: list[Array] | None = None  # the rows of each shard, if it has not all of them
        self._counts: list[int] = []
        self._lengths: list[Lengths | None] = []
        self._digests: list[str] = []
        self._classes: list[Array] = []
        for index in range(len(shards)):
            self._take_stock(self._whole(index))

    def _take_stock(self, part: Dataset | RowsOnDisk) -> None:
        blocks = [part] if isinstance(part, Dataset) else part.blocks()
        digests, classes = zip(*((block.digest(), block.classes()) for block in blocks), strict=True)
        self._counts.append(part.count)
        self._lengths.append(part.lengths)
        self._digests.append(_joined(digests))
        self._classes.append(np.concatenate(classes))

    @property
    def count(self) -> int:
        return sum(self._counts if self._chosen is None else map(len, self._chosen))

    def _whole(self, index: int) -> Dataset | RowsOnDisk:
        shard, held = self._shards[index], self._held
        self._held = None
        if isinstance(shard, RowsOnDisk):
            return shard
        if shard.columns is not None:
            return RowsOnDisk.of_columns(shard, self._check)
        part = held or self._check(shard.read(), shard.label)
        if len(self._shards) == 1:
            self._held = part
        return part

    def split(self, share: float, seed: int) -> tuple[Shards, Shards]:
        """Return the examples to train on, and that share of each class for validation."""
        masks = np.split(held_out(np.concatenate(self._classes), share, seed), np.cumsum(self._counts)[:-1])
        training, validation = copy(self), copy(self)
        training._chosen = [np.flatnonzero(~mask) for mask in masks]
        validation._chosen = [np.flatnonzero(mask) for mask in masks]
        training._digests = [*self._digests, f"without {share}"]
        return training, validation

    def digest(self) -> str:
        return _joined(self._digests)

    def _plan(self, index: int, size: int, rng: np.random.Generator | None) -> list[Array]:
        count, lengths = self._counts[index], self._lengths[index]
        if self._chosen is not None:
            rows = self._chosen[index]
            count, lengths = len(rows), lengths and lengths.take(rows)
        return [rows for rows in plan_batches(count, size, lengths, rng) if len(rows) == size or not self._drops_last]

    def batch_count(self, size: int) -> int:
        return sum(len(self._plan(index, size, None)) for index in range(len(self._shards)))

    def left_out(self, size: int) -> int:
        return sum(count % size for count in self._counts) if self._drops_last else 0

    def batches(self, size: int, seed: Sequence[int] | None, skip: int = 0) -> Iterator[Batch]:
        """Yield an epoch's batches but for the first `skip`: shuffled by a seed, or else in order."""
        rng = None if seed is None else np.random.default_rng(seed)
        for index in shuffled(len(self._shards), rng).tolist():
            plan = self._plan(index, size, rng)
            if skip < len(plan):
                yield from self._batches_of(index, plan[skip:])
            skip = max(skip - len(plan), 0)

    def _batches_of(self, index: int, rows: Sequence[Array]) -> Iterator[Batch]:
        whole = self._whole(index)
        if whole.count != self._counts[index]:
            raise TracefoldError("changed during the run", file=self._shards[index].label, hint="Restore it.")
        part = whole if self._chosen is None else Subset(whole, self._chosen[index])
        for each in rows:
            yield Batch(part.take(each), part, index, each)


class Stream:
    """Examples from a function that is called for each epoch. Its batches are taken as they come."""

    def __init__(self, function: Function, check: Check) -> None:
        self._function, self._check = function, check
        self.count = 0  # of the last epoch
        self.batch_count: int | None = None  # until the first epoch has shown it

    def digest(self) -> str:
        return "a function"

    def batches(self, size: int, seed: Sequence[int] | None, skip: int = 0) -> Iterator[Batch]:
        return islice(self._all_batches(), skip, None)

    def _all_batches(self) -> Iterator[Batch]:
        counts = []
        for shard in self._function.batches():
            batch = self._check(shard.read(), shard.label)
            counts.append(batch.count)
            yield Batch(batch.arrays)
        self.count, self.batch_count = sum(counts), len(counts)


Examples = Shards | Stream
