"""What a format of named arrays provides."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from tracefold.errors import TracefoldError
from tracefold.options import PathLike
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight

VERSION = 1  # of what tracefold writes, in every format

Arrays = Mapping[str, Array | Weight]


class ArrayFormat(Protocol):
    """A module that reads and writes files of named arrays."""

    SUFFIX: str

    def is_start(self, head: bytes) -> bool:
        """Return whether a file's first bytes are of this format."""

    def read(self, file: io.BufferedReader, path: PathLike) -> dict[str, Array]: ...

    def written_names(self, path: Path) -> set[str] | None:
        """Return the names in a file that tracefold wrote, and None for any other file."""

    def refusal(self, arrays: Arrays) -> str | None:
        """Return why the format cannot hold these arrays."""

    def write(self, path: Path, arrays: Arrays) -> None:
        """Write arrays to a file. The same arrays give the same bytes, and a failure is an `OSError`."""


def check_version(version: int, path: PathLike) -> None:
    if version > VERSION:
        raise TracefoldError("was written by a newer tracefold", file=path, hint="Upgrade tracefold.")


def dtype_of(array: Array | Weight) -> np.dtype[np.generic]:
    if isinstance(array, Weight):
        return array.dtype.numpy()
    return array.dtype


def shape_of(array: Array | Weight) -> tuple[int, ...]:
    if isinstance(array, Weight):
        return array.dims
    return array.shape


def type_name(array: Array | Weight) -> str:
    if dtype_of(array).kind in "OSTU":
        return "string"
    return dtype_of(array).name


def in_memory(array: Array | Weight) -> Array:
    """Return the values in row-major order, as the libraries take an array's bytes as they lie."""
    if isinstance(array, Weight):
        return array.numpy()
    return np.asarray(array, order="C")
