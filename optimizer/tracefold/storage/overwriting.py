"""Decides which of the files that already lie around an output a run may replace or remove."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from tracefold.errors import TracefoldError
from tracefold.options import FeedsFormat
from tracefold.storage.naming import FOLDER_REPORT, SideFiles
from tracefold.storage.ownership import FolderScan, ModelSummary, array_names, identity, is_same_file
from tracefold.storage.reader import ModelFile


def _summarize(source: ModelFile) -> ModelSummary:
    path = source.files[0] if source.files else Path(source.label)
    return ModelSummary.describe(path, source.lazy.proto)


def _feeding(model: ModelSummary, candidates: Sequence[Path]) -> list[Path]:
    """Return the files that feed a model, the one with the most of its inputs first."""
    counts = {path: len(model.inputs_fed_by(path)) for path in candidates}
    return sorted((path for path in candidates if counts[path]), key=lambda path: -counts[path])


def _feeds_only(model: ModelSummary, feeds: Path) -> bool:
    """Return whether all that a file holds is for this model."""
    return model.inputs_fed_by(feeds) == array_names(feeds)


class OverwritePolicy:
    """A file may go only if it can be shown to belong to the earlier output that this run replaces."""

    def __init__(self, output: Path, is_folder: bool, sources: Sequence[ModelFile], keep: Sequence[Path]) -> None:
        self.folder = output if is_folder else output.parent
        self.inherited_feeds: dict[Path, Path] = {}  # the result's feeds -> the file that feeds the input
        self._output, self._is_folder, self._keep = output, is_folder, keep
        self._inputs = [_summarize(source) for source in sources if source.files]
        self._input_models = {identity(model.path) for model in self._inputs} - {None}
        input_files = [file for source in sources for file in (*source.files, *source.borrowed)]
        self._protected = {identity(file) for file in (*input_files, *keep)} - {None}
        self.all_side_files: list[SideFiles] = []
        self.in_place = not is_folder and self.is_input_model(output)
        self.rescan()

    def rescan(self) -> None:
        """Forget what was read of the folder, as another run may have written to it since."""
        self._scan = FolderScan(self.folder, self._keep, self._inputs)

    def is_protected(self, path: Path) -> bool:
        """Return whether a file is one of the inputs' own, or one that the caller asked to keep."""
        return identity(path) in self._protected

    def is_input_model(self, path: Path) -> bool:
        return identity(path) in self._input_models

    def is_input_feeds(self, feeds: Path) -> bool:
        """Return whether the result's feeds file is the very file that feeds the input."""
        return feeds in self.inherited_feeds and is_same_file(feeds, self.inherited_feeds[feeds])

    def add_side_files(self, stem: Path, feeds_format: FeedsFormat) -> SideFiles:
        """Name the side files of one result."""
        files = SideFiles(stem, feeds_format)
        self.all_side_files.append(files)
        return files

    def inherit_own_feeds(self, source: ModelFile, files: SideFiles) -> list[Path]:
        """Look beside an input for the values that an earlier run promoted. Return the files, the one in use first."""
        if not source.files:
            return []
        model = _summarize(source)
        for own in model.side_files(files.feeds_format):
            if found := _feeding(model, own.all_feeds):
                self.inherited_feeds[files.feeds] = found[0]
                return found
        return []

    def inherit_output_feeds(self, source: ModelFile, files: SideFiles) -> Path | None:
        """Keep the feeds that lie beside the output already, if the input needs them. Return their file."""
        replaceable = [path for path in files.all_feeds if path.is_file() and self._obstacle(path, files) is None]
        if not replaceable:
            return None
        model = _summarize(source)
        for path in _feeding(model, replaceable):
            if model.needed & array_names(path):
                self.inherited_feeds[files.feeds] = path
                return path
        return None

    def require_replaceable(self, path: Path, files: SideFiles) -> None:
        obstacle = self._obstacle(path, files)
        if obstacle is not None:
            hint = "Choose another output with -o, or move that file away."
            raise TracefoldError(f"{obstacle}, and would be overwritten", file=path, hint=hint)

    def _obstacle(self, path: Path, files: SideFiles) -> str | None:
        """Return why a file with the name of a side file is not this run's to replace or remove."""
        if not os.path.exists(path):
            return None
        if self.is_protected(path):
            return "is needed as another file of this run"
        if not self._scan.is_ours(path):
            return "is not a side file that tracefold wrote"
        owners = self._owners(path, files.stem)
        for owner in owners:
            if not is_same_file(owner, self._output):
                return f"belongs to {owner}"
        if not owners and not self._is_folder and path.name in self._scan.reported_side_files:
            return f"belongs to a model of {self.folder / FOLDER_REPORT}"
        return None

    def _owners(self, side_file: Path, stem: Path) -> list[Path]:
        """Return the models that a side file belongs to, among the inputs and the models that have its stem."""
        scan = self._scan
        models = [*scan.inputs_beside(side_file), scan.model(Path(f"{stem}.onnx")), scan.model(stem)]
        return [model.path for model in models if model is not None and scan.belongs_to(side_file, model)]

    def stale_side_files(self, files: SideFiles) -> list[Path]:
        """Return the side files of the earlier output that this run replaces."""
        found = [path for path in files if path.is_file() and self._obstacle(path, files) is None]
        if self.is_input_feeds(files.feeds):
            found = [path for path in found if path != files.feeds]
        if files.state.exists() and files.state not in found:  # A state that stays is of no use without its step.
            found = [path for path in found if path != files.step]
        if self._is_folder:
            return [path for path in found if path.name in self._scan.reported_side_files]
        if not found or self.in_place:
            return []
        old_model = self._scan.model(self._output)
        if old_model is None:
            return []
        return [path for path in found if path not in files.all_feeds or _feeds_only(old_model, path)]

    def replaceable_data(self, model: Path) -> list[Path]:
        """Return the data files that may go when the model at this path is replaced."""
        if self.is_input_model(model):  # Its data has to stay whole until the last rename, and others may use it.
            return []
        return [path for path in self._scan.own_data(model) if not self.is_protected(path)]
