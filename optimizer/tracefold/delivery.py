"""Names a run's files and puts them in place in an order that is safe to interrupt."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from tracefold.errors import TracefoldError
from tracefold.report import render
from tracefold.storage.arrays import read_arrays, write_arrays
from tracefold.storage.blocks import Array
from tracefold.storage.reader import TEXT_FORMATS, Stored
from tracefold.storage.skeleton import Skeleton
from tracefold.storage.staging import Staging, writing
from tracefold.storage.weights import Weight

PathLike = str | os.PathLike[str]


class SideFiles(NamedTuple):
    feeds: Path
    step: Path
    state: Path


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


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


class Delivery(Staging):
    """One model goes to a file with its side files around it; several go to a folder."""

    def __init__(
        self, output: PathLike, sources: Sequence[Stored], report: PathLike | None = None, keep: Iterable[PathLike] = ()
    ) -> None:
        """The files of `sources` and those in `keep` are never removed or overwritten, but for an output model."""
        super().__init__()
        self.output = Path(output)
        self.is_folder = len(sources) > 1 or os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(output)
        if self.is_folder and (self.output.is_file() or (self.output.suffix.lower() == ".onnx" and len(sources) > 1)):
            raise TracefoldError("is not a folder", file=output, hint="Give -o a folder when there are several models.")
        if not self.is_folder and self.output.suffix.lower() in TEXT_FORMATS:
            raise TracefoldError(
                "names a text format, and models are written as binary", file=output, hint="Use .onnx."
            )
        self._models_in = {_identity(source.files[0]) for source in sources if source.files} - {None}
        kept = [*(file for source in sources for file in source.files), *map(Path, keep)]
        self._kept = set(map(_identity, kept)) - {None}
        self._reserved = {os.path.abspath(path) for path in keep}
        self.in_place = not self.is_folder and _identity(self.output) in self._models_in
        self._stems = Stems()
        self._staged: list[Path] = []
        self._models: list[Path] = []
        self._stale: list[Path] = []
        default = self.output / "report.json" if self.is_folder else Path(f"{self._stem()}.report.json")
        self.report = default if report is None else Path(report)
        self._claim(self.report)

    def _stem(self) -> Path:
        return self.output.with_suffix("") if self.output.suffix.lower() == ".onnx" else self.output

    def require_free(self, final: Path, may_be_input: bool = False) -> None:
        """Check that a file can be written, and that no input and no other output needs its name."""
        is_input = _identity(final) in self._kept and not (may_be_input and _identity(final) in self._models_in)
        if is_input or os.path.abspath(final) in self._reserved:
            raise TracefoldError("is needed as another file of this run", file=final, hint="Choose another name.")
        self.path(final)

    def _claim(self, final: Path, may_be_input: bool = False) -> Path:
        self.require_free(final, may_be_input)
        self._reserved.add(os.path.abspath(final))
        return self.path(final)

    def relative(self, path: Path) -> str:
        try:
            return Path(os.path.relpath(path.parent.resolve() / path.name, self.report.parent.resolve())).as_posix()
        except ValueError:  # on another drive
            return path.absolute().as_posix()

    def model_path(self, digest: Callable[[], str]) -> Path:
        """Only a folder asks for the program's digest, which is cheaper once the model is written."""
        return self.output / f"{digest()}.onnx" if self.is_folder else self.output

    def side_files(self, source: Stored) -> SideFiles:
        """Name a model's side files. Old ones of these names are removed on delivery, unless written anew."""
        name = source.files[0].stem if source.files else "model"
        stem = self.output / self._stems.unique(name) if self.is_folder else self._stem()
        files = SideFiles(Path(f"{stem}.feeds.npz"), Path(f"{stem}.step.onnx"), Path(f"{stem}.state.npz"))
        self._stale += [] if self.in_place else [*files, Path(f"{files.step}.data")]
        return files

    def add_model(self, skeleton: Skeleton, final: Path) -> Stored:
        """Stage a model and return it as it lies there."""
        staged = self._claim(final, may_be_input=True)
        data = usual = final.with_name(f"{final.name}.data")
        replaces_input = _identity(final) in self._models_in
        numbers = count(1)
        while _identity(data) in self._kept or (replaces_input and data.exists()):
            data = final.with_name(f"{final.name}.{next(numbers)}.data")
        with writing(final):
            files = skeleton.write(staged, data.name)
        if len(files) > 1:
            self._claim(data)
            self._staged.append(data)
        self._stale += [] if replaces_input else [usual]
        self._models.append(final)
        return Stored(skeleton, str(final), files[::-1], runnable=True)

    def add_arrays(self, arrays: Mapping[str, Array | Weight], final: Path) -> None:
        with writing(final):
            write_arrays(self._claim(final), arrays)
        self._staged.append(final)

    def earlier_feeds(self, final: Path, source: Stored) -> dict[str, Array]:
        """Return what an input that is being replaced still needs from the feeds file beside it."""
        if not (self.in_place and final.is_file()):
            return {}
        names = {info.name for info in source.skeleton.proto.graph.input}
        return {name: array for name, array in read_arrays(final).items() if name in names}

    def _stage_report(self, report: Mapping[str, Any]) -> None:
        with writing(self.report):
            self.path(self.report).write_text(render(report, self.report.suffix), encoding="utf-8", errors="replace")

    def deliver_report(self, report: Mapping[str, Any]) -> None:
        self._stage_report(report)
        self.commit([self.report])

    def deliver(self, report: Mapping[str, Any] | None) -> list[Path]:
        """Rename side files, models, then the report. No old model is left to sit beside new side files."""
        if report is not None:
            self._stage_report(report)
        written = [*self._staged, *reversed(self._models), *[self.report] * (report is not None)]
        replaced = set(written)
        stale = [p for p in self._stale if p.is_file() and _identity(p) not in self._kept and p not in replaced]
        first: list[Path] = []
        if stale or self._staged or len(self._models) > 1:
            first = [path for path in self._models if _identity(path) not in self._models_in]
        old_report = [self.report] * (report is not None)
        replaces_input = any(_identity(path) in self._models_in for path in self._models)
        self.commit(written, [*old_report, *first, *stale], durable=replaces_input)
        return written
