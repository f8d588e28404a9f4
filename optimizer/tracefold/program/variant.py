"""A variant: one input model on its way to a program."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from tracefold.events import Event, PassRecord
from tracefold.fingerprint.hashing import Fingerprint, constant_outline
from tracefold.fingerprint.outline import FREE, Outline
from tracefold.ir.numbering import Numbering
from tracefold.program.passes import SAME_RESULTS, Pass
from tracefold.program.program import Binding, Program, Segment, Snapshot
from tracefold.storage.decode import decode
from tracefold.storage.reader import ModelFile
from tracefold.storage.siblings import initializers
from tracefold.weights.weight import Weight

_MERGE = "Merge"  # the name under which the merges record their events


@dataclass(frozen=True)
class Identity:
    """What a model is compared with others by. A slot is a constant's place in the outline."""

    outline: Outline
    weights: Sequence[Weight]  # by slot
    initializer_slots: Mapping[str, int]  # of the main graph, by name

    @staticmethod
    def of(file: ModelFile) -> Identity:
        model = decode(file.lazy, file.label)
        fingerprint, stored = Fingerprint(model), set(model.graph.initializers.values())
        slots = {value.name: slot for slot, value in enumerate(fingerprint.values) if value in stored}
        return Identity(fingerprint.outline(), fingerprint.weights, slots)

    def of_sibling(self, file: ModelFile) -> Identity | None:
        """Return, without decoding it, that of a file with other initializers. None if its structure differs."""
        weights, constants = list(self.weights), list(self.outline.constants)
        for name, weight in initializers(file).items():
            slot = self.initializer_slots.get(name)
            if slot is None:  # Nothing reads it.
                continue
            weights[slot] = weight
            if weight.digest() == constants[slot].digest:
                continue
            if constants[slot].role != FREE:
                return None
            constants[slot] = constant_outline(name, weight, FREE)
        return replace(self, outline=replace(self.outline, constants=constants), weights=weights)


@dataclass(frozen=True, eq=False)
class Variant:
    """An input model as the edit stage, and then the merges, have left it. It never changes, and holds no graph."""

    source: ModelFile  # as it was given
    snapshot: Snapshot
    segments: Sequence[Segment]  # The last is open: the passes that follow must keep its start's results.
    identify: Callable[[], Identity]  # It hashes the weights, so a lone model is spared it.
    unmerged: Variant | None = None  # if a merge has rewritten it
    promoted: Mapping[int, str] = field(default_factory=dict)  # the slots that are to become inputs, with their names
    group: Hashable = None  # Variants of one group share a program. None is a group of one.
    default: Variant | None = None  # the model that its program is to be when nothing is fed
    is_default: bool = False

    @staticmethod
    def edited(source: ModelFile, edits: Sequence[Pass]) -> Variant:
        """Return the model that the edit passes make of a source."""
        start = Snapshot(source)
        if not edits:
            return Variant(source, start, [Segment(SAME_RESULTS, start)], _identifier(start))
        program = Program(start.decode(), segments=[Segment(SAME_RESULTS, start)])
        program.run(edits)
        program.cover(SAME_RESULTS)
        snapshot = program.snapshot()
        return Variant(source, snapshot, program.segments, _identifier(snapshot))

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def reference(self) -> ModelFile:
        """The model whose results the program must give: the source, with the edits that change what it computes."""
        return self.segments[-1].start.file

    @property
    def outline(self) -> Outline:
        return self.identify().outline

    @property
    def weights(self) -> Sequence[Weight]:
        """Its constants, by slot."""
        return self.identify().weights

    @property
    def structure(self) -> str:
        return self.outline.structure

    def key(self, promoted: Container[int]) -> tuple[str, ...]:
        """Return a key on which variants agree if they are one program once these slots are inputs."""
        constants = enumerate(self.outline.constants)
        return (self.structure, *("" if slot in promoted else constant.digest for slot, constant in constants))

    def open(self, others: Sequence[Variant] = ()) -> Program:
        """Return a new graph for passes to work on. It also stands for `others`, which have this variant's key."""
        variants, bindings = [self, *others], {}
        for name, binding in self.snapshot.bindings.items():
            bindings[name] = replace(binding, values=[each.snapshot.bindings[name].values[0] for each in variants])
        program = Program(self.snapshot.decode(), variants, bindings)
        program.numbering = Numbering(program.model)
        return program

    def rewritten(self, *passes: Pass, graph_of: Variant | None = None) -> Variant:
        """Return it as passes leave its own graph, or another's. It is still checked against its own source."""
        program = (graph_of or self).open()
        program.run(passes)
        bindings = {name: replace(binding, slot=None) for name, binding in program.bindings.items()}
        snapshot = Snapshot(program.snapshot().file, bindings, [*self.snapshot.records, *program.records])
        return replace(self, snapshot=snapshot, identify=_identifier(snapshot), unmerged=self.unmerged or self)

    def like(self, other: Variant, feeds: Mapping[str, Weight]) -> Variant:
        """Return it as the very graph that another was rewritten to, with feeds of its own."""
        bindings = {**self.snapshot.bindings, **{name: Binding([weight]) for name, weight in feeds.items()}}
        snapshot = replace(self.snapshot, file=other.snapshot.file, bindings=bindings)
        return replace(self, snapshot=snapshot, identify=other.identify, unmerged=self.unmerged or self)

    def with_events(self, *events: Event) -> Variant:
        """Return it with what a merge has found out about it."""
        records = [*self.snapshot.records, PassRecord(_MERGE, list(events))]
        return replace(self, snapshot=replace(self.snapshot, records=records))

    def before_merges(self) -> Variant:
        """Return it as the edit stage left it."""
        edited = self.unmerged or self
        snapshot = replace(edited.snapshot, records=[each for each in edited.snapshot.records if each.name != _MERGE])
        return Variant(edited.source, snapshot, edited.segments, edited.identify)


def _identifier(snapshot: Snapshot) -> Callable[[], Identity]:
    return cache(partial(Identity.of, snapshot.file))
