"""What the compiler makes of its variants: compiled programs, their staged files, and builds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tracefold.events import Event, events_of
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.ir.model import Model
from tracefold.program.program import Program, Segment, Snapshot
from tracefold.program.variant import Variant
from tracefold.storage.reader import ModelFile
from tracefold.verify.verdict import Verdict
from tracefold.weights.weight import Weight

_Kind = TypeVar("_Kind", bound=Event)


class Compiled:
    """A finished program, encoded."""

    def __init__(self, program: Program, step: Compiled | None = None, log: Sequence[str] = ()) -> None:
        self.variants: Sequence[Variant] = program.variants
        self.segments: Sequence[Segment] = program.segments
        self.snapshot: Snapshot = program.snapshot()
        self.step, self.log = step, log
        self._graph_or_digest: Model | str = program.model

    def digest(self) -> str:
        """Return the program's digest, and let go of its graph. That is cheapest after writing, which hashes."""
        if isinstance(self._graph_or_digest, Model):
            self._graph_or_digest = Fingerprint(self._graph_or_digest).program_digest()
        return self._graph_or_digest

    @property
    def for_backend(self) -> Compiled:
        """What a backend has to compile: the training step, if there is one."""
        return self.step or self


@dataclass(frozen=True, kw_only=True)
class OutputPaths:
    """Where a variant's files go, relative to the report."""

    model: str | None = None
    feeds: str | None = None
    step: str | None = None
    state: str | None = None


@dataclass(frozen=True)
class Staged:
    """A variant's files as onnxruntime can be given them, before they have their final place."""

    model: ModelFile
    step: ModelFile | None
    size: int  # of the model with its data
    is_first: bool = True  # False if an earlier program with the same digest has given the model's file.
    feeds: Path | None = None
    paths: OutputPaths = field(default_factory=OutputPaths)
    notes: Sequence[str] = ()

    @staticmethod
    def in_memory(compiled: Compiled) -> Staged:
        model = compiled.snapshot.file
        return Staged(model, compiled.step.snapshot.file if compiled.step else None, model.size())


@dataclass(frozen=True)
class Build:
    """One variant, compiled, staged and verified."""

    compiled: Compiled
    index: int  # among the variants of its program
    staged: Staged
    verdict: Verdict
    remarks: Sequence[Event] = ()  # of the writer, the verifier and the recovery

    @property
    def variant(self) -> Variant:
        return self.compiled.variants[self.index]

    @property
    def feeds(self) -> dict[str, Weight]:
        return self.compiled.snapshot.values(self.index)

    def events(self, kind: type[_Kind]) -> list[_Kind]:
        """Return all events of one kind that concern this variant."""
        records = [*self.variant.snapshot.records, *self.compiled.snapshot.records]
        if self.compiled.step is not None:
            records += self.compiled.step.snapshot.records
        return [*events_of(kind, records), *(remark for remark in self.remarks if isinstance(remark, kind))]
