"""Refuses to replace a file that cannot be shown to be an earlier result at the same output."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

import onnx

from tracefold.errors import TracefoldError, unreadable
from tracefold.storage.arrays import written_array_names
from tracefold.storage.external import locations
from tracefold.storage.naming import FOLDER_REPORT, SideFiles, canonical
from tracefold.storage.own_feeds import feeds_among
from tracefold.storage.reader import files_of_model, peek

Identity = tuple[int, int]  # a file's device and inode
# The files that a report lists, by canonical path, each model with its size. None if it is no report of tracefold's.
Listing = Mapping[str, int | None] | None
_MODEL_MARK = "tracefold."  # how a key starts in the metadata of a model that tracefold built itself
_NOT_A_SIDE_FILE = "tracefold.checkpoint"  # A file with this array has tracefold's mark, but is the user's to keep.


def identity(path: Path) -> Identity | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def refusal(path: Path, reason: str, hint: str = "Choose another output with -o, or move that file away.") -> Exception:
    return TracefoldError(f"{reason}, and would be overwritten", file=path, hint=hint)


class Ownership:
    """One look at the files around an output. Reports and models are read only once."""

    def __init__(
        self,
        output: Path,
        reports: Sequence[Path],
        read_report: Callable[[Path], Listing],
        unopened: Collection[object],
    ) -> None:
        """Look at nothing yet. A history must be `unopened`: closing it would drop this process's locks on it."""
        self._output, self._reports, self._unopened = output, reports, unopened
        self._is_folder = output.is_dir()
        self._folder = output if self._is_folder else output.parent
        self.listing = cache(read_report)

    def _model(self, path: Path) -> onnx.ModelProto | None:
        if not path.is_file() or identity(path) in self._unopened:
            return None
        try:
            return peek(path)
        except (FileNotFoundError, PermissionError, TracefoldError):  # The last if it is being written just now.
            return None
        except OSError as error:
            raise unreadable(path, error) from error

    def is_reported_model(self, path: Path) -> bool:
        """Return whether a model is as a report of this output left it: no newer, and of the size that it lists."""
        for report in self._reports:
            listing = self.listing(report)
            if listing is None or path.stat().st_mtime_ns > report.stat().st_mtime_ns:
                continue
            size = listing.get(canonical(path))
            if size is None:  # A failed run lists nothing, and a folder keeps the programs of earlier runs.
                if self._is_folder or not listing:
                    return True
            elif size == path.stat().st_size or size == sum(file.stat().st_size for file in files_of_model(path)):
                return True
        return False

    def obstacle(self, path: Path, files: SideFiles) -> str | None:
        """Return why what lies at a side file's name may not be replaced."""
        if not path.exists():
            return None
        if not self._has_mark(path):
            return "is not a side file that tracefold wrote"
        of_folder = self.listing(self._folder / FOLDER_REPORT) or {}
        if canonical(path) in of_folder and not self._is_folder and canonical(self._output) not in of_folder:
            return f"belongs to a model of {self._folder / FOLDER_REPORT}"
        listed = files.state if path == files.safetensors_state else path  # A report names only one state.
        is_listed = any(canonical(listed) in (self.listing(report) or {}) for report in self._reports)
        for namesake in (Path(f"{files.stem}.onnx"), files.stem):
            if identity(namesake) == identity(self._output) or (model := self._model(namesake)) is None:
                continue
            if feeds_among([path], model.graph) if path in files.all_feeds else not is_listed:
                return f"belongs to {namesake}"
        return None

    def _has_mark(self, path: Path) -> bool:
        """Return whether a file's contents show that tracefold wrote it as a side file."""
        if path.suffix == ".onnx":
            model = self._model(path)
            return model is not None and any(str(entry.key).startswith(_MODEL_MARK) for entry in model.metadata_props)
        names = None if identity(path) in self._unopened else written_array_names(path)
        return names is not None and _NOT_A_SIDE_FILE not in names

    def is_free_for(self, data: Path, model: Path) -> bool:
        """Return whether a data file is missing, or is used by this model and by no other in the folder."""
        return not os.path.lexists(data) or self._data_users.get(identity(data)) == {model.name}

    @cached_property
    def _data_users(self) -> dict[Identity | None, set[str]]:
        users: dict[Identity | None, set[str]] = {}
        for path in self._folder.glob("*"):
            is_candidate = path == self._output or (".onnx" in path.name.lower() and path.suffix != ".data")
            if is_candidate and (model := self._model(path)) is not None:
                for location in locations(model):
                    users.setdefault(identity(self._folder / location), set()).add(path.name)
        return users
