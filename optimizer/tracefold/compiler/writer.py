"""Writes compiled models and their report."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tracefold.compiler.compiled import Build, Compiled, OutputPaths, Staged
from tracefold.options import PathLike
from tracefold.program.variant import Variant
from tracefold.report.listing import listed_files
from tracefold.report.records import OptimizeReport, TrainReport
from tracefold.report.render import render
from tracefold.storage.contents import description
from tracefold.storage.destination import Destination
from tracefold.storage.reader import ModelFile


class OutputWriter:
    """A writer that stages compiled models in a `Destination`, each program once. They appear only in `commit`."""

    def __init__(self, output: PathLike, variants: Sequence[Variant], **settings: Any) -> None:
        """Open the destination. `settings` are the keywords of `Destination`."""
        self._open = partial(Destination, output, [variant.source for variant in variants], listed_files, **settings)
        self.destination = self._open()
        self._staged: dict[Path, ModelFile] = {}
        self._descriptions: dict[str, list[object]] = {}  # of the files that each program is written as

    def __enter__(self) -> OutputWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destination.close()

    def start_over(self) -> None:
        """Discard what was staged."""
        if self._staged:
            self.destination.close()
            self.destination, self._staged, self._descriptions = self._open(), {}, {}

    def stage(self, compiled: Compiled, index: int) -> Staged:
        """Stage a program with the side files of one of its variants."""
        destination, source = self.destination, compiled.variants[index].source
        lazy, values = compiled.snapshot.file.lazy, compiled.snapshot.values(index)
        final, beside = destination.model_path(partial(self._name, compiled)), destination.side_files(source)
        if final not in self._staged:
            self._staged[final] = destination.add_model(lazy, final)
        paths, step = {"model": final}, None
        if destination.add_feeds(source, lazy, values, beside):
            paths["feeds"] = beside.feeds
        if compiled.step is not None:
            snapshot = compiled.step.snapshot
            step = destination.add_step(snapshot.file.lazy, snapshot.values(index, "state"), beside)
            paths |= {"step": beside.step, "state": beside.state}
        destination.note_leftovers(beside)
        model, notes, destination.notes = self._staged[final], destination.notes, []
        relative = OutputPaths(**{kind: destination.relative(path) for kind, path in paths.items()})
        feeds = destination.path(beside.feeds) if values else None
        return Staged(model, step, model.size(), model.lazy is lazy, feeds, relative, notes)

    def _name(self, compiled: Compiled) -> str:
        """Return a program's name in a folder: its digest, with a number if that has a file with other metadata."""
        own, seen = description([compiled.snapshot.file.lazy]), self._descriptions.setdefault(compiled.digest(), [])
        if own not in seen:
            seen.append(own)
        return f"{compiled.digest()}-{seen.index(own) + 1}" if seen.index(own) else compiled.digest()

    def commit(self, report: OptimizeReport | TrainReport, builds: Sequence[Build] = ()) -> list[Path]:
        """Put all that was staged in place, with the report. Return the files."""
        return self.destination.deliver(render(report, self.destination.report, builds))

    def commit_report_only(self, report: OptimizeReport, builds: Sequence[Build]) -> None:
        self.destination.deliver_report(render(report, self.destination.report, builds))
