"""A program: a model with the values that tracefold holds for some of its inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from tracefold.events import PassRecord
from tracefold.ir.model import Model
from tracefold.ir.numbering import Numbering
from tracefold.program.passes import SAME_AT_FIXED_SIZES, Check, Equivalence, Pass
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.reader import ModelFile
from tracefold.weights.weight import Weight

if TYPE_CHECKING:
    from tracefold.program.variant import Variant

_Analysis = TypeVar("_Analysis")
Role = Literal["feed", "state"]


@dataclass(frozen=True)
class Binding:
    """An input whose value tracefold holds."""

    values: Sequence[Weight]  # one for each variant of the program
    role: Role = "feed"  # A feed goes into the feeds file, and the state of a training step into the state file.
    is_named: bool = False  # whether the user knows it by name, so that it must be fed as it is
    slot: int | None = None  # of the constant that it was promoted from


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A program at one point of the pipeline, encoded. That is cheap, as weights are references."""

    file: ModelFile
    bindings: Mapping[str, Binding] = field(default_factory=dict)
    records: Sequence[PassRecord] = ()

    def values(self, variant: int = 0, role: Role = "feed") -> dict[str, Weight]:
        """Return one variant's values of the bound inputs, by name."""
        return {name: binding.values[variant] for name, binding in self.bindings.items() if binding.role == role}

    def decode(self) -> Model:
        return decode(self.file.lazy, self.file.label)

    def with_feeds_baked(self, variant: int) -> ModelFile:
        """Return the model that this program is with one variant's feeds."""
        if not self.bindings:
            return self.file
        model, feeds = self.decode(), self.values(variant)
        for value in [value for value in model.graph.inputs if value.name in feeds]:
            value.weight = feeds[value.name]
            model.graph.add_initializer(value)
        model.graph.set_inputs([value for value in model.graph.inputs if value.name not in feeds])
        return ModelFile(encode(model), self.file.label)


class Segment(NamedTuple):
    """A run of passes that one check covers. It ends where the next starts, or at the written file."""

    check: Check
    start: Snapshot


@dataclass(eq=False)
class Program:
    """One graph that stands for some variants, as passes work on it."""

    model: Model
    variants: Sequence[Variant] = ()
    bindings: dict[str, Binding] = field(default_factory=dict)
    records: list[PassRecord] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)  # Without any, the variants' last one is still open.
    analyses: dict[type, Any] = field(default_factory=dict)  # what passes leave for later ones, by its type
    parent: Program | None = None  # the program that this is a copy of

    @cached_property
    def numbering(self) -> Numbering:
        """The numbers that the log shows. They are given when they are first asked for."""
        return Numbering(self.model)

    def shapes(self) -> ShapeAnalysis:
        """Return the types and shapes of the model as it is now."""
        if ShapeAnalysis not in self.analyses:
            self.keep(ShapeAnalysis(self.model).infer_all())
        return self.analysis(ShapeAnalysis)

    def keep(self, analysis: _Analysis) -> _Analysis:
        """Leave something for later passes, and return it."""
        self.analyses[type(analysis)] = analysis
        return analysis

    def analysis(self, kind: type[_Analysis]) -> _Analysis:
        """Return what an earlier pass has left, or else a new object of that type."""
        found: _Analysis = self.analyses[kind] if kind in self.analyses else self.keep(kind())
        return found

    def snapshot(self) -> Snapshot:
        return Snapshot(ModelFile(encode(self.model), self.model.label), dict(self.bindings), tuple(self.records))

    def fork(self) -> Program:
        """Return a copy with a graph of its own."""
        return Program(self.snapshot().decode(), self.variants, dict(self.bindings), parent=self)

    def run(self, passes: Iterable[Pass]) -> None:
        """Run passes in order, and start a segment wherever the kind of check changes."""
        for each in passes:
            if each.check is not None:
                self.cover(each.check)
            events = list(each.run(self))
            self.records.append(PassRecord(each.name, events, each.log_tag, each.logged_when_idle))
            if not each.keeps_shapes:
                self.analyses.pop(ShapeAnalysis, None)

    def cover(self, check: Check) -> None:
        """Put what happens to the model from now on under a check.

        Consecutive equivalences share one segment, under the weaker of them. Any other check starts a segment.
        """
        last = self.segments[-1] if self.segments else None
        is_equivalence_open = last is None or isinstance(last.check, Equivalence)
        if is_equivalence_open and isinstance(check, Equivalence):
            if last is not None and check is SAME_AT_FIXED_SIZES:
                self.segments[-1] = Segment(check, last.start)
        elif is_equivalence_open and last is not None and not self._has_events_since(last.start):
            self.segments[-1] = Segment(check, last.start)  # A change that no pass owned up to fails this check.
        else:
            self.segments.append(Segment(check, self.snapshot()))

    def _has_events_since(self, snapshot: Snapshot) -> bool:
        return any(record.events for record in self.records[len(snapshot.records) :])
