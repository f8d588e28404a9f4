"""Decides which constants become inputs, from the models of a call and those before it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace

from tracefold.events import Event, Reason, events_of
from tracefold.fingerprint import reasons
from tracefold.fingerprint.compile_reasons import compile_reasons, distance
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.fingerprint.outline import FREE, Outline
from tracefold.history.memory import History, StructureRecord
from tracefold.ir.graph import Value
from tracefold.ir.model import Model
from tracefold.ir.query import matches, require_matches
from tracefold.program.variant import Variant
from tracefold.storage.contents import description


def named_slots(outline: Outline, patterns: Sequence[str]) -> list[int]:
    """Return the slots that --promote-input selects, and that can be promoted."""
    constants = enumerate(outline.constants if patterns else ())
    return [slot for slot, constant in constants if constant.role == FREE and matches(constant.name, patterns)]


@dataclass
class Policy:
    """Promotes the constants that are named and, if it `promotes_changes`, those that it has seen change."""

    promotes_changes: bool
    named: Sequence[str]  # globs
    left_to_training: Callable[[Model], Collection[Value]] | None = None  # A step takes those as inputs anyway.

    def group(self, variants: Sequence[Variant], history: History) -> list[Variant]:
        """Return the variants with their promoted slots, their groups, and how each differs from earlier models."""
        if len(variants) == 1 and not (self.promotes_changes or self.named or history.is_kept):
            return [variants[0].with_events(reasons.FirstModel())]
        decided = [self._decide(variant, history) for variant in variants]
        latest: dict[str, dict[int, str]] = {}  # by structure
        earliest: dict[str, list[Reason]] = {}
        for variant, (promoted, changes) in zip(variants, decided, strict=True):
            if self.promotes_changes:  # All get what the last needs. The first compiles, even for a later one's sake.
                latest[variant.structure] = promoted
                first = earliest.setdefault(variant.structure, changes)
                if not first:
                    first += changes
        return [
            self._grouped(variant, latest.get(variant.structure, promoted), changes)
            for variant, (promoted, changes) in zip(variants, decided, strict=True)
        ]

    def _decide(self, variant: Variant, history: History) -> tuple[dict[int, str], list[Reason]]:
        """Take in one model. Return its promoted slots with their names, and its changes since the closest model."""
        outline, own = variant.outline, (variant.unmerged or variant).outline
        require_matches("--promote-input", self.named, [each.name for each in own.constants], "constant", variant.label)
        named = named_slots(outline, self.named)
        trained = self._trained_slots(variant).difference(named)
        record = history.find(outline.structure)
        closest = record.outline if record else _closest_relative(history, outline)
        record = record or StructureRecord(outline)
        if self.promotes_changes:
            were_inputs = set(record.promoted)
            _add_inputs(record.promoted, outline, {*named, *_changed_slots(record.outline, outline) - trained})
            promoted = {slot: name for slot, name in record.promoted.items() if slot not in trained}
        else:
            were_inputs, promoted = set(named), {}
            _add_inputs(promoted, outline, named)
        history.remember(record, outline)
        if closest is None:
            return promoted, [reasons.FirstModel()]
        are_inputs = record.promoted if self.promotes_changes else ()
        return promoted, compile_reasons(closest, outline, were_inputs, are_inputs)

    def _trained_slots(self, variant: Variant) -> set[int]:
        if self.left_to_training is None:
            return set()
        model = variant.snapshot.decode()
        parameters = set(self.left_to_training(model))
        return {slot for slot, value in enumerate(Fingerprint(model).values) if value in parameters}

    def _grouped(self, variant: Variant, promoted: dict[int, str], changes: Sequence[Reason]) -> Variant:
        events: list[Event] = list(changes)
        if events_of(Reason, variant.snapshot.records):  # An earlier merge knows better what it has changed.
            events = [change for change in changes if isinstance(change, reasons.ConstantReshaped)]
        for constant in variant.outline.constants if self.named else ():
            if constant.role != FREE and matches(constant.name, self.named):
                events.append(reasons.CannotPromote(constant.name, constant.role))
        key, default = variant.key(promoted), variant.default
        if default is not None and default.key(promoted) != key:
            default = None
        shares = self.promotes_changes or self.named  # Otherwise each model keeps its own metadata.
        group: Hashable = (key, *promoted, None if shares else description([variant.source.lazy]).SerializeToString())
        return replace(variant.with_events(*events), promoted=promoted, group=group, default=default)


def _closest_relative(history: History, outline: Outline) -> Outline | None:
    return min(history.relatives(outline), key=lambda other: distance(other, outline), default=None)


def _changed_slots(old: Outline, new: Outline) -> set[int]:
    pairs = enumerate(zip(old.constants, new.constants, strict=True))
    return {slot for slot, (before, after) in pairs if before.digest != after.digest and after.role == FREE}


def _add_inputs(promoted: dict[int, str], outline: Outline, slots: Collection[int]) -> None:
    """Give each new slot its constant's own name, unless a constant of another subgraph has taken that."""
    taken = set(promoted.values())
    for slot in sorted(set(slots).difference(promoted)):
        name = outline.constants[slot].name
        if name in taken:
            name = f"{name}_{slot}"
        while name in taken:
            name += "_"
        taken.add(name)
        promoted[slot] = name
