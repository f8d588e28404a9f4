"""Reads the files that already lie where a run is about to write, to find out which model each belongs to."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from tracefold.errors import TracefoldError, unreadable
from tracefold.options import FeedsFormat
from tracefold.storage.arrays import written_array_names
from tracefold.storage.external import locations
from tracefold.storage.naming import FEEDS_ENDINGS, FOLDER_REPORT, SideFiles, data_name, stem_of
from tracefold.storage.reader import peek

Identity = tuple[int, int]  # a file's device and inode


class ModelSummary(NamedTuple):
    """What ties a model to the files around it."""

    path: Path
    inputs: set[str]
    needed: set[str]  # the inputs that have no default
    is_step: bool
    data: set[str]  # the paths of its data files, relative to its folder

    @staticmethod
    def describe(path: Path, proto: onnx.ModelProto, data: Collection[str] = ()) -> ModelSummary:
        inputs = {info.name for info in proto.graph.input}
        needed = inputs - {tensor.name for tensor in proto.graph.initializer}
        is_step = any(entry.key == "tracefold.step" for entry in proto.metadata_props)
        return ModelSummary(path, inputs, needed, is_step, set(data))

    def side_files(self, feeds_format: FeedsFormat = "npz") -> Iterator[SideFiles]:
        """Yield the names that its side files may have: beside it, and beside the file that it is a link to."""
        for path in (self.path, self.path.resolve()):
            stem = stem_of(path)
            yield SideFiles(stem, feeds_format)
            if stem.suffix == ".step":
                yield SideFiles(stem.with_suffix(""), feeds_format)

    def inputs_fed_by(self, feeds: Path) -> set[str]:
        """Return the inputs that a feeds file is for. Only an adapter is for those that have a default."""
        if feeds.name.endswith(FEEDS_ENDINGS["adapter"]):
            return self.inputs & array_names(feeds)
        return self.needed & array_names(feeds)


def identity(path: Path) -> Identity | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def is_same_file(first: Path, second: Path) -> bool:
    found = identity(first)
    return found is not None and found == identity(second)


def array_names(path: Path) -> set[str]:
    """Return the arrays of a feeds or state file that tracefold wrote, and none for any other file."""
    names = written_array_names(path)
    if names is None or "tracefold.checkpoint" in names:
        return set()
    return names


def read_report(path: Path) -> dict[str, Any] | None:
    """Return a JSON report that tracefold wrote, and None for any other file."""
    if not os.path.isfile(path):
        return None
    try:
        report = json.loads(path.read_bytes())
    except (ValueError, RecursionError, FileNotFoundError, PermissionError):
        return None
    except OSError as error:
        raise unreadable(path, error) from error
    if isinstance(report, dict) and {"version", "compiles"} <= report.keys():
        return report
    return None


class FolderScan:
    """One look at an output folder. Each file is read when it is first asked about, and only once."""

    def __init__(self, folder: Path, unopened: Collection[Path], inputs: Sequence[ModelSummary]) -> None:
        """A history belongs in `unopened`, as closing a database would drop this process's locks on it."""
        self._folder = folder
        self._unopened = unopened
        self._models: dict[Path, ModelSummary | None] = {}
        self._inputs = inputs

    def model(self, path: Path) -> ModelSummary | None:
        if path not in self._models:
            self._models[path] = self._read_model(path)
        return self._models[path]

    def _read_model(self, path: Path) -> ModelSummary | None:
        if not os.path.isfile(path) or any(is_same_file(path, other) for other in self._unopened):
            return None
        try:
            proto = peek(path)
        except (FileNotFoundError, PermissionError, TracefoldError):  # The last if it is being written just now.
            return None
        except OSError as error:
            raise unreadable(path, error) from error
        if proto is None:
            return None
        return ModelSummary.describe(path, proto, locations(proto))

    def is_ours(self, side_file: Path) -> bool:
        if side_file.suffix != ".onnx":
            return bool(array_names(side_file))
        model = self.model(side_file)
        return model is not None and model.is_step

    def inputs_beside(self, side_file: Path) -> list[ModelSummary]:
        """Return the input models that a file may belong to, going by its place alone."""
        return self._inputs_by_side_file.get(identity(side_file), [])

    @cached_property
    def _inputs_by_side_file(self) -> dict[Identity | None, list[ModelSummary]]:
        inputs: dict[Identity | None, list[ModelSummary]] = {}
        for model in self._inputs:
            for found in {identity(path) for files in set(model.side_files()) for path in files} - {None}:
                inputs.setdefault(found, []).append(model)
        return inputs

    def belongs_to(self, side_file: Path, model: ModelSummary) -> bool:
        """Return whether a file is the feeds of a model, its step or its state."""
        found = identity(side_file)
        if found is None:
            return False
        for files in model.side_files():
            if found in map(identity, files.all_feeds):
                return bool(model.inputs_fed_by(side_file))
            if found in (identity(files.step), identity(files.state)):
                return model.is_step or side_file.name not in self.reported_side_files
        return False

    @cached_property
    def reported_side_files(self) -> set[str]:
        """The side files of the last run that had this folder as its output."""
        report = read_report(self._folder / FOLDER_REPORT) or {}
        names = set()
        try:
            for entry in report.get("models", ()):
                training = entry["training"] or {}
                names |= {entry["feeds"], training.get("step"), training.get("state")}
        except (KeyError, TypeError, AttributeError):  # It was edited.
            return set()
        return {name for name in names if name is not None}

    @cached_property
    def _file_names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except OSError:  # Then no data file counts as a model's own.
            return []

    def own_data(self, path: Path) -> list[Path]:
        """Return the data files that are named after a model, and that it uses and no model beside it does."""
        pattern = re.escape(data_name(path).removesuffix("data")) + r"(\d+\.)?data"
        names = {name for name in self._file_names if name.endswith(".data") and re.fullmatch(pattern, name)}
        if not names:
            return []
        model = self.model(path)
        if model is None:
            return []
        files = [self._folder / name for name in sorted(names & model.data)]
        return [file for file in files if self._data_users.get(identity(file), set()) <= {path.name}]

    @cached_property
    def _data_users(self) -> dict[Identity | None, set[str]]:
        """For each data file, the names of the folder's models that use it."""
        users: dict[Identity | None, set[str]] = {}
        for name in self._file_names:
            if ".onnx" not in name.lower() or name.endswith((".data", FEEDS_ENDINGS["adapter"])):
                continue
            model = self.model(self._folder / name)
            if model is not None:
                for location in model.data:
                    users.setdefault(identity(self._folder / location), set()).add(name)
        return users
