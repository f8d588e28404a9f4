"""Finds out what the user gives as data: shards of arrays, tables, folders of pictures or a function."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tracefold.errors import TracefoldError, brief, unreadable
from tracefold.options import ArraysLike
from tracefold.options.training import DataOptions
from tracefold.storage.arrays import read_arrays
from tracefold.training.data.pictures import Pictures
from tracefold.training.data.tables import is_table
from tracefold.training.data.texts import Texts
from tracefold.weights.blocks import Array

BatchFunction = Callable[[], Iterable[Mapping[str, Any]]]
DataLike: TypeAlias = "ArraysLike | Sequence[ArraysLike] | BatchFunction"
_ACCEPTED = "Give a file, a folder, a mapping of arrays, a list of those, or a function that returns the batches."
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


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

    def rows(self, rows: Array | slice) -> dict[str, Array]:
        """Return some examples of a folder, whose arrays have them on the first axis."""
        mapped = self.read()  # A map that stayed open would come to hold the whole file.
        count = max((array.shape[:1] for array in mapped.values()), default=())
        taken = {name: array[rows] if array.shape[:1] == count else array for name, array in mapped.items()}
        return read_arrays({name: np.array(array) for name, array in taken.items()})


class Function(NamedTuple):
    """A function that returns an epoch's batches."""

    label: str
    call: BatchFunction

    def batches(self) -> Iterator[Shard]:
        number = 0
        for number, arrays in enumerate(self.call(), 1):
            label = f"batch {number} of {self.label}"
            if not isinstance(arrays, Mapping):
                hint = "Yield a mapping from the names of the inputs, and `target`, to arrays."
                raise TracefoldError(f"is a {type(arrays).__name__}", file=label, hint=hint)
            yield Shard(label, arrays)
        if number == 0:
            hint = "The function is called for each epoch, and must start from the beginning each time."
            raise TracefoldError("gave no batch", file=self.label, hint=hint)


Files = Texts | Pictures
Source = list[Shard] | Function | Files


def _mapped(path: Path) -> Array:
    try:
        return np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise unreadable(path, error) from error
    except Exception as error:  # numpy's header parser raises several classes.
        hint = "Save it with numpy.save, without Python objects."
        raise TracefoldError(f"is not an .npy file of numbers ({brief(error)})", file=path, hint=hint) from error


def open_source(data: object, label: str, options: DataOptions, reads_labels: bool) -> Source:
    """Return the examples behind what the user gave. Several tables, or folders of pictures, are joined."""
    if callable(data):
        return Function(label, data)
    found = _find(data, label)
    shards = [each for each in found if isinstance(each, Shard)]
    folders = [each for each in found if isinstance(each, Path) and each.is_dir()]
    tables = [each for each in found if isinstance(each, Path) and not each.is_dir()]
    if len(found) not in (len(shards), len(folders), len(tables)):
        raise TracefoldError("mixes arrays, tables or pictures", file=label, hint="Give data of one kind.")
    if tables:
        return Texts(tables, options, reads_labels)
    return Pictures(folders, options) if folders else shards


def _find(data: object, label: str) -> list[Shard | Path]:
    """Return the shards of arrays, and the paths of tables and of folders of pictures."""
    if isinstance(data, Mapping):
        return [Shard(label, data)]
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        if path.is_dir():
            return _in_folder(path)
        if path.suffix.lower() in _SPREADSHEETS:
            raise TracefoldError("is a spreadsheet", file=path, hint="Save it as CSV, in UTF-8.")
        return [path if is_table(path) else Shard(os.fspath(data), data)]
    if not isinstance(data, list | tuple):
        raise TracefoldError(f"is a {type(data).__name__}", file=label, hint=_ACCEPTED)
    if not data:
        raise TracefoldError("is an empty list", file=label, hint=_ACCEPTED)
    return [found for index, each in enumerate(data) for found in _find(each, f"shard {index} of {label}")]


def _in_folder(folder: Path) -> list[Shard | Path]:
    try:
        files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise unreadable(folder, error) from error
    shards = [path for path in files if path.suffix.lower() == ".npz" and not _is_output(path)]
    columns = {path.stem: path for path in files if path.suffix.lower() == ".npy"}
    if shards and columns:
        hint = "Give a folder of .npz shards, or of one .npy for each array."
        raise TracefoldError("holds both .npz and .npy files", file=folder, hint=hint)
    if shards or columns:
        return [Shard(str(path), path) for path in shards] or [Shard(str(folder), folder, columns)]
    tables = [path for path in files if is_table(path) and path.suffix.lower() not in (".txt", ".json")]
    return [*tables] if tables and not any(map(Path.is_dir, files)) else [folder]


def _is_output(path: Path) -> bool:
    return path.name.endswith((".checkpoint.npz", ".state.npz", ".feeds.npz"))


def shards_of(source: list[Shard] | Function) -> Iterator[Shard]:
    return source.batches() if isinstance(source, Function) else iter(source)


def files_of(source: Source | None) -> list[object]:
    """Return the files that the data lies in, so that no output replaces one."""
    if isinstance(source, Files):
        return [*source.files]
    shards = source if isinstance(source, list) else []
    return [*(shard.source for shard in shards), *(path for shard in shards for path in (shard.columns or {}).values())]
