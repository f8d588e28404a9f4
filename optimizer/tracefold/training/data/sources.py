"""Finds the shards behind what the user gives as data."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tracefold.errors import TracefoldError, brief, unreadable
from tracefold.options import ArraysLike
from tracefold.storage.arrays import read_arrays
from tracefold.weights.blocks import Array

BatchFunction = Callable[[], Iterable[Mapping[str, Any]]]
DataLike: TypeAlias = "ArraysLike | Sequence[ArraysLike] | BatchFunction"
_ACCEPTED = "Give a file, a folder, a mapping of arrays, a list of those, or a function that returns the batches."


class Shard(NamedTuple):
    """One file, folder or mapping of arrays."""

    label: str
    source: ArraysLike
    columns: dict[str, Path] | None = None  # of a folder that has an .npy file for each array

    def read(self) -> dict[str, Array]:
        """Return the arrays by name. Those of a folder are mapped into memory, and not read."""
        if self.columns is None:
            try:
                return read_arrays(self.source)
            except TracefoldError as error:
                error.file = self.label
                raise
        return {name: _mapped(path) for name, path in self.columns.items()}


def _mapped(path: Path) -> Array:
    try:
        return np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise unreadable(path, error) from error
    except Exception as error:  # numpy's header parser raises several classes.
        hint = "Save it with numpy.save, without Python objects."
        raise TracefoldError(f"is not an .npy file of numbers ({brief(error)})", file=path, hint=hint) from error


def find_shards(data: object, label: str) -> list[Shard]:
    if isinstance(data, Mapping):
        return [Shard(label, data)]
    if isinstance(data, str | os.PathLike):
        return _in_folder(Path(data)) if os.path.isdir(data) else [Shard(os.fspath(data), data)]
    if not isinstance(data, list | tuple):
        raise TracefoldError(f"is a {type(data).__name__}", file=label, hint=_ACCEPTED)
    if not data:
        raise TracefoldError("is an empty list", file=label, hint=_ACCEPTED)
    return [shard for index, each in enumerate(data) for shard in find_shards(each, f"shard {index} of {label}")]


def _in_folder(folder: Path) -> list[Shard]:
    try:
        files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise unreadable(folder, error) from error
    shards = [path for path in files if path.suffix.lower() == ".npz" and not _is_output(path)]
    columns = {path.stem: path for path in files if path.suffix.lower() == ".npy"}
    if bool(shards) == bool(columns):
        cause = "holds both .npz and .npy files" if shards else "holds no .npz or .npy file"
        raise TracefoldError(cause, file=folder, hint="Give a folder of .npz shards, or of one .npy for each array.")
    return [Shard(str(path), path) for path in shards] or [Shard(str(folder), folder, columns)]


def _is_output(path: Path) -> bool:
    return path.name.endswith((".checkpoint.npz", ".state.npz", ".feeds.npz"))


def files_of(data: object) -> list[object]:
    """Return the files that the data lies in, so that no output replaces one."""
    if data is None or callable(data):
        return []
    shards = find_shards(data, "the data")
    return [*(shard.source for shard in shards), *(path for shard in shards for path in (shard.columns or {}).values())]
