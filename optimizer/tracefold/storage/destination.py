"""Stages a run's files and puts them in place, without loss of any file that the user did not name."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tracefold.errors import TracefoldError, writing
from tracefold.options import FeedsFormat, PathLike
from tracefold.storage.arrays import read_arrays, require_storable, write_arrays
from tracefold.storage.formats.contract import Arrays
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.locks import locked
from tracefold.storage.naming import FOLDER_REPORT, SideFiles, Stems, data_name, stem_of
from tracefold.storage.overwriting import OverwritePolicy
from tracefold.storage.ownership import read_report
from tracefold.storage.reader import TEXT_FORMATS, ModelFile
from tracefold.storage.staging import Staging
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight


def _names_folder(output: PathLike) -> bool:
    return os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(output)


def check_output(output: PathLike, models: int = 1) -> None:
    """Refuse an output whose name alone shows that it cannot be written."""
    suffix = Path(output).suffix.lower()
    if suffix == ".ort" and not _names_folder(output):
        hint = "Write an .onnx file, and convert that with `python -m onnxruntime.tools.convert_onnx_models_to_ort`."
        raise TracefoldError("names onnxruntime's ORT format, which tracefold does not write", file=output, hint=hint)
    if models > 1 or _names_folder(output):
        if os.path.isfile(Path(output)) or (suffix == ".onnx" and models > 1):
            raise TracefoldError("is not a folder", file=output, hint="Give -o a folder when there are several models.")
    elif suffix in TEXT_FORMATS:
        raise TracefoldError("names a text format, and models are written as binary", file=output, hint="Use .onnx.")


def _canonical(path: Path) -> str:
    """Return one spelling for all the ways to a name, which need not exist yet."""
    return os.path.join(os.path.realpath(path.parent), path.name)


class Destination(Staging):
    """One model goes to a file with its side files around it; several go to a folder."""

    def __init__(
        self,
        output: PathLike,
        sources: Sequence[ModelFile],
        report: PathLike | None = None,
        keep: Iterable[PathLike] = (),
        feeds_format: FeedsFormat = "npz",
    ) -> None:
        """The files of `sources` and those in `keep` are never removed or overwritten, but for an output model."""
        super().__init__()
        check_output(output, len(sources))
        self.output = Path(output)
        self._feeds_format = feeds_format
        self.is_folder = len(sources) > 1 or _names_folder(output)
        self.notes: list[str] = []  # what the user should know about the files around the output
        kept = [Path(path) for path in keep]
        self._policy = OverwritePolicy(self.output, self.is_folder, sources, kept)
        self.in_place = self._policy.in_place
        self._reserved = {*map(_canonical, kept), *map(os.path.realpath, kept)}  # the names that are taken
        self._stems = Stems()
        self._models: list[Path] = []
        self._other_files: list[Path] = []  # the staged data, feeds and state files
        self._data_of: dict[Path, Path] = {}  # for each staged model that has a data file
        try:
            self.report = self._default_report() if report is None else Path(report)
            self._claim(self.report)
        except BaseException:  # No `with` block has begun that would remove the staging folder.
            self.close()
            raise

    def _default_report(self) -> Path:
        path = self._default_report_name()
        self.require_free(path)
        with locked([self._policy.folder]), writing(path):
            is_foreign = path.is_file() and path.stat().st_size > 0 and read_report(path) is None
        if is_foreign:
            hint = "Move it away, or name another file with --report."
            raise TracefoldError("is not a tracefold report, and would be overwritten", file=path, hint=hint)
        return path

    def _default_report_name(self) -> Path:
        if self.is_folder:
            return self.output / FOLDER_REPORT
        return Path(f"{stem_of(self.output)}.report.json")

    def require_free(self, final: Path, may_be_input: bool = False) -> None:
        """Check that a file can be written, and that no input and no other output needs its name."""
        is_in_place = may_be_input and self._policy.is_input_model(final)
        is_protected = self._policy.is_protected(final) and not is_in_place
        if is_protected or _canonical(final) in self._reserved:
            raise TracefoldError("is needed as another file of this run", file=final, hint="Choose another name.")
        self.path(final)

    def _claim(self, final: Path, may_be_input: bool = False) -> Path:
        """Reserve a name, and return where its file is staged."""
        self.require_free(final, may_be_input)
        self._reserved.add(_canonical(final))
        return self.path(final)

    def relative(self, path: Path) -> str:
        """Return a path as the report gives it."""
        try:
            return Path(os.path.relpath(path.parent.resolve() / path.name, self.report.parent.resolve())).as_posix()
        except ValueError:  # on another drive
            return path.absolute().as_posix()

    def model_path(self, digest: Callable[[], str]) -> Path:
        """Only a folder asks for the program's digest, which is cheaper once the model is written."""
        if self.is_folder:
            return self.output / f"{digest()}.onnx"
        return self.output

    def side_files(self, source: ModelFile) -> SideFiles:
        """Name a model's side files, and find the feeds that the input has, as the result needs them too."""
        files = self._policy.add_side_files(self._stem(source), self._feeds_format)
        own = self._policy.inherit_own_feeds(source, files)
        if len(own) > 1:
            self.notes.append(f"the input has feeds in both {own[0]} and {own[1]}, and those of the first were taken")
        if not own and (kept := self._policy.inherit_output_feeds(source, files)):
            self.notes.append(f"the input has no feeds of its own, so those in {kept} were kept for the result")
        return files

    def _stem(self, source: ModelFile) -> Path:
        if not self.is_folder:
            return stem_of(self.output)
        name = source.files[0].stem if source.files else "model"
        return self.output / self._stems.unique(name)

    def _claim_side_file(self, path: Path, files: SideFiles) -> Path:
        staged = self._claim(path)
        with locked([self._policy.folder]):  # Another run's files are not judged while it is renaming them.
            self._policy.require_replaceable(path, files)
        return staged

    def note_leftovers(self, files: SideFiles) -> None:
        """Once a model's files are staged, note those that will lie beside them and could be taken for its own."""
        stale = self._policy.stale_side_files(files)
        for path in files:
            is_of_this_run = _canonical(path) in self._reserved or self._policy.is_input_feeds(path)
            if path.is_file() and path not in stale and not is_of_this_run and not self._policy.is_protected(path):
                self.notes.append(f"{path} is not from this run, and was left as it is")

    def _data_path(self, model: Path) -> Path:
        """Return the first name for a model's data file that is free, or that only the replaced model uses."""
        replaceable = self._policy.replaceable_data(model)
        number = 0
        while True:
            data = model.with_name(data_name(model, number))
            if (data in replaceable or not os.path.lexists(data)) and _canonical(data) not in self._reserved:
                return data
            number += 1

    def add_model(self, lazy: LazyProto, final: Path) -> ModelFile:
        """Stage a model and return it as it lies there."""
        return self._add_model(lazy, final, self._claim(final, may_be_input=True))

    def _add_model(self, lazy: LazyProto, final: Path, staged: Path) -> ModelFile:
        data, usual = self._data_path(final), data_name(final)
        with writing(final):
            files = lazy.write(staged, data.name)
        if len(files) > 1:
            self._claim(data)
            self._other_files.append(data)
            self._data_of[final] = data
            if data.name != usual and not self._policy.is_input_model(final):
                self.notes.append(f"{usual} may be another model's, so the weights are in {data.name}")
        self._models.append(final)
        return ModelFile(lazy, str(final), files[::-1], runnable=True)

    def add_step(self, lazy: LazyProto, state: Arrays, files: SideFiles) -> ModelFile:
        """Stage a training step and its state, and return the step as it lies there."""
        staged = self._claim_side_file(files.step, files)
        self._add_arrays(state, files.state, files, "npz")
        return self._add_model(lazy, files.step, staged)

    def add_feeds(self, result: LazyProto, promoted: Arrays, files: SideFiles) -> bool:
        """Stage the promoted values with those that the input was fed already. Return whether there are any."""
        arrays: dict[str, Array | Weight] = {**self._inherited_arrays(result, files), **promoted}
        if not arrays or (not promoted and self._policy.is_input_feeds(files.feeds)):
            return bool(arrays)
        require_storable(files.feeds, arrays, self._feeds_format)
        self._add_arrays(arrays, files.feeds, files, self._feeds_format)
        return True

    def _inherited_arrays(self, result: LazyProto, files: SideFiles) -> dict[str, Array]:
        path = self._policy.inherited_feeds.get(files.feeds)
        if path is None:
            return {}
        inputs = {info.name for info in result.proto.graph.input}
        return {name: array for name, array in read_arrays(path).items() if name in inputs}

    def _add_arrays(self, arrays: Arrays, final: Path, files: SideFiles, stored_as: FeedsFormat) -> None:
        with writing(final):
            write_arrays(self._claim_side_file(final, files), arrays, stored_as)
        self._other_files.append(final)

    def _stage_report(self, report: str) -> None:
        with writing(self.report):
            self.path(self.report).write_text(report, encoding="utf-8", errors="replace")

    def deliver_report(self, report: str) -> None:
        self._stage_report(report)
        self.commit([self.report])

    def deliver(self, report: str) -> list[Path]:
        """Rename side files, models, then the report. No old model is left to sit beside new side files."""
        self._stage_report(report)
        written = [*self._other_files, *reversed(self._models), self.report]
        self._prepare(written, durable=any(map(self._is_input, written)))
        with locked(path.parent for path in written):
            self._policy.rescan()
            self._require_still_replaceable(set(written))
            self._swap(written, [self.report, *self._in_the_way(set(written))])
        return written

    def _require_still_replaceable(self, written: set[Path]) -> None:
        for files in self._policy.all_side_files:
            for path in written.intersection(files):
                self._policy.require_replaceable(path, files)
        for model, data in self._data_of.items():
            if os.path.lexists(data) and data not in self._policy.replaceable_data(model):
                raise TracefoldError("came to be another model's file during this run", file=data, hint="Run again.")

    def _is_input(self, path: Path) -> bool:
        return self._policy.is_input_model(path) or self._policy.is_input_feeds(path)

    def _in_the_way(self, written: set[Path]) -> list[Path]:
        """Return the old files that go before the first rename, models first. An input's are replaced in one step."""
        stale = []
        for files in self._policy.all_side_files:
            stale += [path for path in self._policy.stale_side_files(files) if path not in written]
        stale_steps = [path for path in stale if path.suffix == ".onnx"]
        for model in [*self._models, *stale_steps]:
            stale += self._policy.replaceable_data(model)
        if not stale and not self._other_files and len(self._models) == 1:
            return []  # One rename replaces a lone model.
        return [path for path in (*self._models, *self._other_files, *stale) if not self._is_input(path)]
