"""Stages a run's files and puts them in place, without loss of any file that the user did not name."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from pathlib import Path

from tracefold.errors import TracefoldError, writing
from tracefold.options import FeedsFormat, PathLike
from tracefold.storage.arrays import read_arrays, require_storable, write_arrays
from tracefold.storage.formats.contract import Arrays
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.locks import locked
from tracefold.storage.naming import FOLDER_REPORT, SideFiles, Stems, canonical, data_name, stem_of
from tracefold.storage.own_feeds import feeds_among, feeds_beside
from tracefold.storage.ownership import Listing, Ownership, identity, refusal
from tracefold.storage.privacy import access_of
from tracefold.storage.reader import TEXT_FORMATS, ModelFile, files_of_model
from tracefold.storage.staging import Staging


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


class Destination(Staging):
    """The files of one run: a model with its side files around it, or a folder of several."""

    def __init__(
        self,
        output: PathLike,
        sources: Sequence[ModelFile],
        read_report: Callable[[Path], Listing],
        *,
        is_named: bool = True,
        report: PathLike | None = None,
        derived_from: Iterable[PathLike] = (),
        keep: Iterable[PathLike] = (),
        feeds_format: FeedsFormat = "npz",
    ) -> None:
        """Claim the report's name. `is_named` says that the user chose `output`, which may then replace any model.

        No file replaces one of `keep`, `derived_from` or a source, and each is as private as the last two.
        """
        check_output(output, len(sources))
        self.output, self.is_folder = Path(output), len(sources) > 1 or _names_folder(output)
        self.notes: list[str] = []  # what the user should know about the files around the output
        self._is_named, self._feeds_format = is_named and not self.is_folder, feeds_format
        self._folder = self.output if self.is_folder else self.output.parent
        self._own_feeds = {id(source): feeds_beside(source) for source in sources}
        feeds = [path for paths in self._own_feeds.values() for path in paths]
        others, kept = list(map(Path, derived_from)), list(map(Path, keep))
        read = [*(file for source in sources for file in (*source.files, *source.borrowed)), *feeds, *others]
        super().__init__(access_of([*read, *filter(Path.is_file, [self.output])]))
        self._read = {identity(path) for path in (*read, *kept)} - {None}
        self._in_place = {identity(source.files[0]) for source in sources if source.files} - {None}  # may be replaced
        if identity(self.output) in self._in_place:
            self._in_place |= set(map(identity, feeds))
        self._taken = {spelling(path) for path in (*others, *kept) for spelling in (canonical, os.path.realpath)}
        self._stems = Stems()
        self._models: list[Path] = []
        self._other_files: list[Path] = []  # the staged data, feeds and state files
        self._superseded: list[Path] = []  # old feeds in another format
        self._checks: list[Callable[[], None]] = []
        usual = self.output / FOLDER_REPORT if self.is_folder else Path(f"{stem_of(self.output)}.report.json")
        self.report = usual if report is None else Path(report)
        self._look = partial(Ownership, self.output, [usual, self.report], read_report, set(map(identity, kept)))
        try:
            self.path(usual)  # This makes the folder.
            self._ownership = self._look()
            self._claim(self.report)
            if report is None:
                self._check(self._require_own_report)
        except BaseException:  # No `with` block has begun that would remove the staging folder.
            self.close()
            raise

    def require_free(self, final: Path, may_be_input: bool = False) -> None:
        """Check that a file can be written, and that no input and no other output needs its name."""
        protected = self._read - self._in_place if may_be_input else self._read
        if identity(final) in protected or canonical(final) in self._taken:
            raise TracefoldError("is needed as another file of this run", file=final, hint="Choose another name.")
        self.path(final)

    def _claim(self, final: Path, may_be_input: bool = False) -> Path:
        """Reserve a name, and return where its file is staged."""
        self.require_free(final, may_be_input)
        self._taken.add(canonical(final))
        return self.path(final)

    def _check(self, check: Callable[[], None]) -> None:
        """Run a check now, and again just before the renames, as another run may write to the folder meanwhile."""
        self._checks.append(check)
        with locked([self._folder]):
            check()

    def _require_own_report(self) -> None:
        if self.report.is_file() and self.report.stat().st_size and self._ownership.listing(self.report) is None:
            raise refusal(self.report, "is not a tracefold report", "Move it away, or name another file with --report.")

    def _require_own_model(self, model: Path, files: Sequence[Path]) -> None:
        if not model.exists() or self._ownership.is_reported_model(model):
            return
        if not all(file.exists() and filecmp.cmp(file, self.path(file), shallow=False) for file in files):
            hint = "Move it away." if self.is_folder else f"To replace it, pass -o {model}."
            raise refusal(model, "is not a result that a tracefold report lists as it is now", hint)

    def _require_own_side_file(self, path: Path, files: SideFiles) -> None:
        if obstacle := self._ownership.obstacle(path, files):
            raise refusal(path, obstacle)

    def _require_own_data(self, data: Path, model: Path) -> None:
        if not self._ownership.is_free_for(data, model):
            raise TracefoldError("came to be another model's file during this run", file=data, hint="Run again.")

    def relative(self, path: Path) -> str:
        """Return a path as the report gives it."""
        try:
            return Path(os.path.relpath(canonical(path), self.report.parent.resolve())).as_posix()
        except ValueError:  # on another drive
            return path.absolute().as_posix()

    def model_path(self, digest: Callable[[], str]) -> Path:
        """Return where a program goes. Only a folder asks for its digest, which is cheaper once it is written."""
        return self.output / f"{digest()}.onnx" if self.is_folder else self.output

    def side_files(self, source: ModelFile) -> SideFiles:
        """Return the names of a source's side files. Ask once for each source."""
        if not self.is_folder:
            return SideFiles(stem_of(self.output), self._feeds_format)
        name = source.files[0].stem if source.files else "model"
        return SideFiles(self.output / self._stems.unique(name), self._feeds_format)

    def add_model(self, lazy: LazyProto, final: Path) -> ModelFile:
        """Stage a model, and return it as it lies there."""
        self._claim(final, may_be_input=True)
        staged = self._write_model(lazy, final)
        if not self._is_named:
            self._check(partial(self._require_own_model, final, [final.with_name(file.name) for file in staged.files]))
        return staged

    def add_step(self, lazy: LazyProto, state: Arrays, files: SideFiles) -> ModelFile:
        """Stage a training step and its state, and return the step as it lies there."""
        self._claim_side_file(files.step, files)
        self._add_arrays(state, files.state, files, "npz")
        if self._feeds_format == "safetensors":
            require_storable(files.safetensors_state, state, "safetensors")
            self._add_arrays(state, files.safetensors_state, files, "safetensors")
        elif self._feeds_format == "adapter":
            self.notes.append("--feeds-format adapter does not apply to the state of a step, but safetensors does")
        return self._write_model(lazy, files.step)

    def _write_model(self, lazy: LazyProto, final: Path) -> ModelFile:
        names = (final.with_name(data_name(final, number)) for number in count())
        data = next(path for path in names if self._is_unused(path) and self._ownership.is_free_for(path, final))
        with writing(final):
            files = lazy.write(self.path(final), data.name)
        if len(files) > 1:
            self._claim(data)
            self._check(partial(self._require_own_data, data, final))
            self._other_files.append(data)
        old_data = files_of_model(final)[1:] if identity(final) in self._in_place else []
        for path in dict.fromkeys([final.with_name(data_name(final)), *old_data[:3]]):
            if path.exists() and canonical(path) not in self._taken:
                self.notes.append(f"{path} was left as it is, and the new {final.name} does not use it")
        self._models.append(final)
        return ModelFile(lazy, str(final), files[::-1], runnable=True)

    def _is_unused(self, path: Path) -> bool:
        """Return whether this run neither reads nor writes a file."""
        return identity(path) not in self._read and canonical(path) not in self._taken

    def add_feeds(self, source: ModelFile, result: LazyProto, promoted: Arrays, files: SideFiles) -> bool:
        """Stage the promoted values, with those that the source was fed already. Return whether there are any."""
        old = [path for path in files.all_feeds if path.is_file() and not self._ownership.obstacle(path, files)]
        own = self._own_feeds[id(source)]
        if len(own) > 1:
            self.notes.append(f"the input has feeds in both {own[0]} and {own[1]}, and those of the first were taken")
        if not own and (own := feeds_among(old, source.lazy.proto.graph)):
            self.notes.append(f"the input has no feeds of its own, so those in {own[0]} were kept for the result")
            self.limits |= access_of(own)
        elif own and not promoted and identity(own[0]) == identity(files.feeds):
            return bool(feeds_among(own[:1], result.proto.graph))
        inputs = {info.name for info in result.proto.graph.input}
        inherited = {name: array for name, array in read_arrays(own[0] if own else {}).items() if name in inputs}
        if not inherited and not promoted:
            return False
        require_storable(files.feeds, {**inherited, **promoted}, self._feeds_format)
        self._add_arrays({**inherited, **promoted}, files.feeds, files, self._feeds_format)
        for path in filter(self._is_unused, old if self.output.exists() else []):  # A moved model may need them.
            self._claim_side_file(path, files)
            self._superseded.append(path)
        self.limits |= access_of(old)
        return True

    def _add_arrays(self, arrays: Arrays, final: Path, files: SideFiles, stored_as: FeedsFormat) -> None:
        with writing(final):
            write_arrays(self._claim_side_file(final, files), arrays, stored_as)
        self._other_files.append(final)

    def _claim_side_file(self, path: Path, files: SideFiles) -> Path:
        self._check(partial(self._require_own_side_file, path, files))
        return self._claim(path, may_be_input=path == files.feeds)

    def note_leftovers(self, files: SideFiles) -> None:
        """Once a model's files are staged, note those that will lie beside them and could be taken for its own."""
        for path in filter(self._is_unused, filter(Path.is_file, files)):
            self.notes.append(f"{path} is not from this run, and was left as it is")

    def _stage_report(self, report: str) -> None:
        with writing(self.report):
            self.path(self.report).write_text(report, encoding="utf-8", errors="replace")

    def deliver_report(self, report: str) -> None:
        """Put only the report in place."""
        self._stage_report(report)
        self.commit([self.report])

    def deliver(self, report: str) -> list[Path]:
        """Put side files, models and the report in place, in that order, and return them.

        The files that they replace are moved away first, so that no old model ever lies beside new side files.
        """
        self._stage_report(report)
        written = [*self._other_files, *reversed(self._models), self.report]
        in_place = [path for path in written if identity(path) in self._in_place]  # An input must never be missing.
        replaced = [path for path in (*self._models, *self._other_files, *self._superseded) if path not in in_place]
        self._prepare(written, durable=bool(in_place))
        with locked(path.parent for path in written):
            self._ownership = self._look()
            for check in self._checks:
                check()
            is_lone = written == [self._models[0], self.report]  # Then one rename replaces it.
            self._swap(written, [self.report] if is_lone else [self.report, *replaced])
        return written
