"""Keeps prepared examples on disk, so that memory does not grow with the data."""

from __future__ import annotations

import tempfile
import weakref
from array import array
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tracefold.errors import writing
from tracefold.weights.blocks import Array


class Spool:
    """A list of vectors of one type, in a temporary file. All are appended before the first is read."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype, self._ends = np.dtype(dtype), array("q", [0])
        self._folder = Path(tempfile.gettempdir())
        with writing(self._folder):
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - It is closed with the spool.
        weakref.finalize(self, self._file.close)

    def append(self, values: ArrayLike) -> None:
        data = memoryview(np.asarray(values, self._dtype).tobytes())
        self._ends.append(self._ends[-1] + len(data))
        with writing(self._folder):
            while data:  # A write that fills the disk is short, and only the next one fails.
                data = data[self._file.write(data) :]

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Array:
        self._file.seek(self._ends[index])
        return np.frombuffer(self._file.read(self._ends[index + 1] - self._ends[index]), self._dtype)

    def sizes(self) -> Array:
        return np.diff(self._ends) // self._dtype.itemsize
