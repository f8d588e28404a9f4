"""Writes compiled models and their report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

from tracefold.compiler.compiled import CompiledModel, OutputPaths
from tracefold.compiler.source import SourceModel
from tracefold.options import PathLike
from tracefold.report.listing import listed_files
from tracefold.report.records import OptimizeReport, TrainReport
from tracefold.report.render import render
from tracefold.storage.destination import Destination
from tracefold.storage.reader import ModelFile


@dataclass
class Staged:
    """A result that onnxruntime can be given, before it has its final place."""

    model: ModelFile
    step: ModelFile | None
    paths: OutputPaths = field(default_factory=OutputPaths)
    notes: list[str] = field(default_factory=list)
    feeds: Path | None = None  # where the promoted values lie meanwhile

    @staticmethod
    def in_memory(source: SourceModel, compiled: CompiledModel) -> Staged:
        step = ModelFile(compiled.step.lazy, source.label) if compiled.step else None
        return Staged(ModelFile(compiled.lazy, source.label), step)


class OutputWriter:
    """A writer that stages compiled models in a `Destination`, each program once. They appear only in `commit`."""

    def __init__(self, output: PathLike, sources: Sequence[SourceModel], **settings: Any) -> None:
        """Open the destination. `settings` are the keywords of `Destination`."""
        self._open = partial(Destination, output, [source.file for source in sources], listed_files, **settings)
        self.destination = self._open()
        self._staged: dict[Path, ModelFile] = {}

    def __enter__(self) -> OutputWriter:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.destination.close()

    def start_over(self) -> None:
        """Discard what was staged."""
        if self._staged:
            self.destination.close()
            self.destination, self._staged = self._open(), {}

    def stage(self, source: SourceModel, compiled: CompiledModel) -> Staged:
        """Stage a program with one source's side files."""
        destination = self.destination
        final, beside = destination.model_path(compiled.digest), destination.side_files(source.file)
        if final not in self._staged:
            self._staged[final] = destination.add_model(compiled.lazy, final)
        feeds = step_path = state_path = step = None
        staged_feeds = destination.path(beside.feeds) if compiled.feeds_of(source) else None
        if destination.add_feeds(source.file, compiled.lazy, compiled.feeds_of(source), beside):
            feeds = destination.relative(beside.feeds)
        if compiled.step is not None:
            step = destination.add_step(compiled.step.lazy, compiled.step.state, beside)
            step_path, state_path = destination.relative(beside.step), destination.relative(beside.state)
        destination.note_leftovers(beside)
        paths = OutputPaths(model=destination.relative(final), feeds=feeds, step=step_path, state=state_path)
        return Staged(self._staged[final], step, paths, self._take_notes(), staged_feeds)

    def _take_notes(self) -> list[str]:
        notes, self.destination.notes = self.destination.notes, []
        return notes

    def commit(self, report: OptimizeReport | TrainReport) -> list[Path]:
        """Put all that was staged in place, with the report. Return the files."""
        return self.destination.deliver(render(report, self.destination.report))

    def commit_report_only(self, report: OptimizeReport) -> None:
        self.destination.deliver_report(render(report, self.destination.report))
