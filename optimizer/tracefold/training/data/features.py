"""Runs the frozen start of a model once for each example, and keeps its results in temporary files."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tracefold.errors import writing
from tracefold.limits import GIB
from tracefold.training.data.batch_axis import Independence, independence
from tracefold.training.data.batching import plan_batches
from tracefold.training.data.dataset import Dataset
from tracefold.training.data.examples import Batch, Part
from tracefold.weights.blocks import Array

MOST_BYTES = 4 * GIB
Frozen = Callable[[Mapping[str, Array]], dict[str, Array]]  # a batch -> the results of the frozen part


def can_be_kept(frozen: Frozen, sample: Dataset, examples: int, leeway: float) -> bool:
    """Return whether the frozen part's results can be cached: each has one independent row for each example."""
    rows = sample.layout.sample_rows()
    results = frozen(sample.take(rows))
    if any(len(array) != len(rows) for array in results.values()):
        return False
    if examples * sum(array[0].nbytes for array in results.values()) > MOST_BYTES:
        return False

    def as_rows(found: Mapping[str, Array]) -> Array:
        return np.concatenate([array.reshape(len(rows), -1) for array in found.values()], axis=1)

    first = as_rows(results)
    outcome = independence(sample.layout, sample.arrays, first, 0, lambda batch: as_rows(frozen(batch)), leeway)
    return outcome is Independence.SHOWN or sample.fixed_batch == 1


class FeatureCache(ExitStack):
    """The frozen part's results for each example, in temporary files.

    A part is computed in order when it is first needed, so a resumed run gets the very same numbers.
    """

    def __init__(self, frozen: Frozen, batch_size: int) -> None:
        super().__init__()
        self._frozen, self._batch_size = frozen, batch_size
        with writing(Path(tempfile.gettempdir())):
            self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tracefold-")))
        self._files: dict[object, dict[str, tuple[Path, Array]]] = {}  # by part and result: a file, and one row
        self._places: dict[object, Array] = {}  # by part: where each example is in the files

    def features(self, batch: Batch, key: object) -> dict[str, Array]:
        """Return the results for a batch. `key` tells the training data from the validation data."""
        if batch.part is None:  # It comes from a function, which may give other examples each time.
            return self._frozen(batch.arrays)
        key = (key, batch.part_index)
        if key not in self._files:
            plan = plan_batches(batch.part.count, self._batch_size, batch.part.lengths, None)
            with writing(self._folder):
                self._files[key], self._places[key] = self._compute(batch.part, plan), np.argsort(np.concatenate(plan))
        places = self._places[key][batch.rows]
        return {
            name: np.memmap(path, row.dtype, "r", shape=(batch.part.count, *row.shape)).take(places, 0)
            for name, (path, row) in self._files[key].items()
        }

    def _compute(self, part: Part, plan: Sequence[Array]) -> dict[str, tuple[Path, Array]]:
        files = {}
        for rows in plan:
            filled = np.pad(rows, (0, self._batch_size - len(rows)), "edge")
            for index, (name, array) in enumerate(self._frozen(part.take(filled)).items()):
                files[name] = (self._folder / f"{len(self._files)}.{index}", array[0].copy())
                with files[name][0].open("ab") as file:
                    file.write(array[: len(rows)].tobytes())
        return files
