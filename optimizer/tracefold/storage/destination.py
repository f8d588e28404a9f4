"""Names a run's files and puts them in place, without loss of any file that the user did not name."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path

from tracefold.errors import TracefoldError, writing
from tracefold.options import PathLike
from tracefold.storage.arrays import read_arrays, write_arrays
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.locks import locked
from tracefold.storage.ownership import (
    FOLDER_REPORT,
    ModelSummary,
    SideFiles,
    Survey,
    array_names,
    data_name,
    identity,
    is_same_file,
    read_report,
    stem_of,
)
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


def _place(path: Path) -> str:
    """Return one spelling for all the ways to a name, which need not exist yet."""
    return os.path.join(os.path.realpath(path.parent), path.name)


def _described(source: ModelFile) -> ModelSummary:
    path = source.files[0] if source.files else Path(source.label)
    return ModelSummary.describe(path, source.lazy.proto)


class Stems:
    """Tells apart inputs from different folders that have one file name."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def unique(self, name: str) -> str:
        stem = name
        while stem.casefold() in self._counts:
            self._counts[name.casefold()] += 1
            stem = f"{name}-{self._counts[name.casefold()]}"
        self._counts[stem.casefold()] = 1
        return stem


class Destination(Staging):
    """One model goes to a file with its side files around it; several go to a folder."""

    def __init__(
        self,
        output: PathLike,
        sources: Sequence[ModelFile],
        report: PathLike | None = None,
        keep: Iterable[PathLike] = (),
    ) -> None:
        """The files of `sources` and those in `keep` are never removed or overwritten, but for an output model."""
        super().__init__()
        check_output(output, len(sources))
        self.output = Path(output)
        self.is_folder = len(sources) > 1 or _names_folder(output)
        self.notes: list[str] = []  # what the user should know about the files around the output
        self._folder = self.output if self.is_folder else self.output.parent
        self._keep = [Path(path) for path in keep]
        self._inputs = [_described(source) for source in sources if source.files]
        self._models_in = {identity(model.path) for model in self._inputs} - {None}
        kept = [file for source in sources for file in (*source.files, *source.borrowed)]
        self._kept = set(map(identity, [*kept, *self._keep])) - {None}
        self._reserved = {*map(_place, self._keep), *map(os.path.realpath, self._keep)}
        self.in_place = not self.is_folder and identity(self.output) in self._models_in
        self._survey = Survey(self._folder, self._keep)
        self._stems = Stems()
        self._beside: dict[SideFiles, Path] = {}  # with their stem
        self._inherited: dict[Path, Path] = {}  # the result's feeds -> the file that feeds the input
        self._staged: list[Path] = []
        self._data: dict[Path, Path] = {}  # of each staged model that has a data file
        self._models: list[Path] = []
        try:
            self.report = self._default_report() if report is None else Path(report)
            self._claim(self.report)
        except BaseException:  # No `with` block has begun that would remove the staging folder.
            self.close()
            raise

    def _default_report(self) -> Path:
        path = self.output / FOLDER_REPORT if self.is_folder else Path(f"{stem_of(self.output)}.report.json")
        self.require_free(path)
        with locked([self._folder]), writing(path):
            is_foreign = path.is_file() and path.stat().st_size > 0 and read_report(path) is None
        if is_foreign:
            hint = "Move it away, or name another file with --report."
            raise TracefoldError("is not a tracefold report, and would be overwritten", file=path, hint=hint)
        return path

    def require_free(self, final: Path, may_be_input: bool = False) -> None:
        """Check that a file can be written, and that no input and no other output needs its name."""
        is_input = identity(final) in self._kept and not (may_be_input and identity(final) in self._models_in)
        if is_input or _place(final) in self._reserved:
            raise TracefoldError("is needed as another file of this run", file=final, hint="Choose another name.")
        self.path(final)

    def _claim(self, final: Path, may_be_input: bool = False) -> Path:
        self.require_free(final, may_be_input)
        self._reserved.add(_place(final))
        return self.path(final)

    def relative(self, path: Path) -> str:
        try:
            return Path(os.path.relpath(path.parent.resolve() / path.name, self.report.parent.resolve())).as_posix()
        except ValueError:  # on another drive
            return path.absolute().as_posix()

    def model_path(self, digest: Callable[[], str]) -> Path:
        """Only a folder asks for the program's digest, which is cheaper once the model is written."""
        return self.output / f"{digest()}.onnx" if self.is_folder else self.output

    def side_files(self, source: ModelFile) -> SideFiles:
        """Name a model's side files. Those of the model that it replaces are removed on delivery."""
        name = source.files[0].stem if source.files else "model"
        stem = self.output / self._stems.unique(name) if self.is_folder else stem_of(self.output)
        files = SideFiles.around(stem)
        self._beside[files] = stem
        self._find_feeds(source, files)
        return files

    def _find_feeds(self, source: ModelFile, files: SideFiles) -> None:
        """Find the values of the inputs that an earlier run promoted, as the result needs them too."""
        model = _described(source)
        for own in model.side_files() if source.files else ():
            if model.is_fed_by(own.feeds):
                self._inherited[files.feeds] = own.feeds
                return
        if self._obstacle(files.feeds, files) is None and model.is_fed_by(files.feeds):
            self._inherited[files.feeds] = files.feeds
            self.notes.append(f"the input has no feeds of its own, so those in {files.feeds} were kept for the result")

    def _obstacle(self, path: Path, files: SideFiles) -> str | None:
        """Return why a file with the name of a side file is not this run's to replace or remove."""
        survey, stem = self._survey, self._beside[files]
        if not os.path.exists(path):
            return None
        if identity(path) in self._kept:
            return "is needed as another file of this run"
        if not survey.is_ours(path):
            return "is not a side file that tracefold wrote"
        namesakes = filter(None, (survey.model(Path(f"{stem}.onnx")), survey.model(stem)))
        owners = [model.path for model in (*self._inputs, *namesakes) if survey.belongs_to(path, model)]
        for owner in owners:
            if not is_same_file(owner, self.output):
                return f"belongs to {owner}"
        if not owners and not self.is_folder and path.name in survey.listed:
            return f"belongs to a model of {self._folder / FOLDER_REPORT}"
        return None

    def _require_replaceable(self, path: Path, files: SideFiles) -> None:
        if obstacle := self._obstacle(path, files):
            hint = "Choose another output with -o, or move that file away."
            raise TracefoldError(f"{obstacle}, and would be overwritten", file=path, hint=hint)

    def _claim_side_file(self, path: Path, files: SideFiles) -> Path:
        staged = self._claim(path)
        with locked([self._folder]):  # Another run's files are not judged halfway through its delivery.
            self._require_replaceable(path, files)
        return staged

    def _stale(self, files: SideFiles) -> list[Path]:
        """Return the side files that can be shown to be those of an earlier output that this run replaces."""
        found = [path for path in files if path.is_file() and not self._obstacle(path, files)]
        if self._is_inherited(files.feeds):
            found = [path for path in found if path != files.feeds]
        if files.state.exists() and files.state not in found:  # A state that stays is of no use without its step.
            found = [path for path in found if path != files.step]
        if self.is_folder:
            return [path for path in found if path.name in self._survey.listed]
        if not found or self.in_place or (old := self._survey.model(self.output)) is None:
            return []
        return [path for path in found if path != files.feeds or array_names(path) <= old.needed]

    def _is_inherited(self, feeds: Path) -> bool:
        return feeds in self._inherited and is_same_file(feeds, self._inherited[feeds])

    def note_leftovers(self, files: SideFiles) -> None:
        """Once a model's files are staged, note those that will lie beside them and could be taken for its own."""
        stale = self._stale(files)
        for path in files:
            accounted_for = path in stale or _place(path) in self._reserved or self._is_inherited(path)
            if path.is_file() and not accounted_for and identity(path) not in self._kept:
                self.notes.append(f"{path} is not from this run, and was left as it is")

    def _replaceable_data(self, model: Path) -> list[Path]:
        """An input's data has to stay whole until the last rename, and other models may use it."""
        if identity(model) in self._models_in:
            return []
        return [path for path in self._survey.own_data(model) if identity(path) not in self._kept]

    def _data_path(self, model: Path) -> Path:
        replaceable = self._replaceable_data(model)
        for number in count():
            data = model.with_name(data_name(model, number))
            if (data in replaceable or not os.path.lexists(data)) and _place(data) not in self._reserved:
                break
        return data

    def add_model(self, lazy: LazyProto, final: Path) -> ModelFile:
        """Stage a model and return it as it lies there."""
        return self._add_model(lazy, final, self._claim(final, may_be_input=True))

    def _add_model(self, lazy: LazyProto, final: Path, staged: Path) -> ModelFile:
        data, usual = self._data_path(final), data_name(final)
        with writing(final):
            files = lazy.write(staged, data.name)
        if len(files) > 1:
            self._claim(data)
            self._staged.append(data)
            self._data[final] = data
            if data.name != usual and identity(final) not in self._models_in:
                self.notes.append(f"{usual} may be another model's, so the weights are in {data.name}")
        self._models.append(final)
        return ModelFile(lazy, str(final), files[::-1], runnable=True)

    def add_step(self, lazy: LazyProto, state: Mapping[str, Array | Weight], files: SideFiles) -> ModelFile:
        """Stage a training step and its state, and return the step as it lies there."""
        staged = self._claim_side_file(files.step, files)
        self._add_arrays(state, files.state, files)
        return self._add_model(lazy, files.step, staged)

    def add_feeds(self, source: ModelFile, promoted: Mapping[str, Array | Weight], files: SideFiles) -> bool:
        """Stage the promoted values with those that the input was fed already. Return whether there are any."""
        if not promoted and self._is_inherited(files.feeds):
            return True
        arrays: dict[str, Array | Weight] = {}
        if files.feeds in self._inherited:
            names = {info.name for info in source.lazy.proto.graph.input}
            arrays |= {
                name: array for name, array in read_arrays(self._inherited[files.feeds]).items() if name in names
            }
        arrays |= promoted
        if arrays:
            self._add_arrays(arrays, files.feeds, files)
        return bool(arrays)

    def _add_arrays(self, arrays: Mapping[str, Array | Weight], final: Path, files: SideFiles) -> None:
        with writing(final):
            write_arrays(self._claim_side_file(final, files), arrays)
        self._staged.append(final)

    def _stage_report(self, report: str) -> None:
        with writing(self.report):
            self.path(self.report).write_text(report, encoding="utf-8", errors="replace")

    def deliver_report(self, report: str) -> None:
        self._stage_report(report)
        self.commit([self.report])

    def deliver(self, report: str) -> list[Path]:
        """Rename side files, models, then the report. No old model is left to sit beside new side files."""
        self._stage_report(report)
        written = [*self._staged, *reversed(self._models), self.report]
        self._prepare(written, durable=any(map(self._is_input, written)))
        with locked(path.parent for path in written):
            self._survey = Survey(self._folder, self._keep)  # Another run may have delivered meanwhile.
            self._require_still_replaceable(set(written))
            self._swap(written, [self.report, *self._in_the_way(set(written))])
        return written

    def _require_still_replaceable(self, written: set[Path]) -> None:
        for files in self._beside:
            for path in written.intersection(files):
                self._require_replaceable(path, files)
        for model, data in self._data.items():
            if os.path.lexists(data) and data not in self._replaceable_data(model):
                raise TracefoldError("came to be another model's file during this run", file=data, hint="Run again.")

    def _is_input(self, path: Path) -> bool:
        return identity(path) in self._models_in or self._is_inherited(path)

    def _in_the_way(self, written: set[Path]) -> list[Path]:
        """Return the old files that go before the first rename, models first. An input's are replaced in one step."""
        stale = []
        for files in self._beside:
            stale += [path for path in self._stale(files) if path not in written]
        for model in [*self._models, *(path for path in stale if path.suffix == ".onnx")]:
            stale += self._replaceable_data(model)
        if not stale and not self._staged and len(self._models) == 1:
            return []
        return [path for path in (*self._models, *self._staged, *stale) if not self._is_input(path)]
