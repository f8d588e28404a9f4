"""Decides what to promote from the models seen so far. Calls, histories and caches all decide here."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from tracefold.ir.query import matches, require_matches
from tracefold.promotion import reasons
from tracefold.promotion.fingerprint import Fingerprint
from tracefold.promotion.outline import FREE, Outline, cannot_promote

COMPARED = 16  # how many recent structures are searched for the closest


@dataclass
class Candidate:
    """A model whose constants may be promoted. A slot is a constant's place in its outline."""

    outline: Outline
    named: list[int] = field(default_factory=list)  # the slots that --promote-input chose
    parameters: set[int] = field(default_factory=set)  # the slots that a training step takes as inputs anyway


@dataclass
class Decision:
    promoted: dict[int, str] = field(default_factory=dict)  # slot -> input name
    changes: list[str] = field(default_factory=lambda: [reasons.FIRST])  # since the closest earlier model


@dataclass
class StructureRecord:
    outline: Outline  # of the latest model of this structure
    promoted: dict[int, str] = field(default_factory=dict)  # slot -> input name; it only grows
    models: int = 0


def variant_key(outline: Outline, promoted: Container[int]) -> tuple[str, ...]:
    """Return a key on which models agree if they are one program once these slots are inputs."""
    digests = ("" if slot in promoted else constant.digest for slot, constant in enumerate(outline.constants))
    return (outline.structure, *digests)


def require_named_constants(fingerprint: Fingerprint, patterns: Sequence[str]) -> None:
    names = [value.name for value in fingerprint.values]
    require_matches("--promote-input", patterns, names, "constant", fingerprint.model.label)


def named_slots(fingerprint: Fingerprint, patterns: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return the slots that --promote-input selects, and a note on each selected constant that has to stay."""
    names = [value.name for value in fingerprint.values]
    slots, notes = [], []
    for slot, (name, role) in enumerate(zip(names, fingerprint.roles, strict=True)):
        if not matches(name, patterns):
            continue
        if role == FREE:
            slots.append(slot)
        else:
            notes.append(cannot_promote(name, role))
    return slots, notes


class PromotionPolicy:
    """Remembers the latest model of each structure, and promotes the constants that it has seen change."""

    def __init__(self, capacity: int | None = None) -> None:
        self.records: OrderedDict[str, StructureRecord] = OrderedDict()  # the latest last
        self.plans: OrderedDict[str, Any] = OrderedDict()  # the latest last
        self._capacity = capacity

    def decide(self, candidate: Candidate | None, promote_changes: bool) -> Decision:
        """Take in one model, and decide from those before it."""
        if candidate is None:
            return Decision()
        outline = candidate.outline
        record = self.find(outline.structure)
        if record is None:
            closest = self._closest_relative(outline)
            record = StructureRecord(outline)
        else:
            closest = record.outline
        if promote_changes:
            were_inputs = set(record.promoted)
            _promote_differences(record, candidate)
            promoted = {slot: name for slot, name in record.promoted.items() if slot not in candidate.parameters}
            are_inputs = set(record.promoted)
        else:
            were_inputs, are_inputs = set(candidate.named), set()
            promoted = _promote_named(candidate)
        self._remember(record, outline)
        if closest is None:
            return Decision(promoted)
        return Decision(promoted, reasons.differences(closest, outline, were_inputs, are_inputs))

    def decide_together(self, candidates: Sequence[Candidate | None], promote_changes: bool) -> list[Decision]:
        """Give every model of a structure what the last of them would get, so that they are one program."""
        decisions = [self.decide(candidate, promote_changes) for candidate in candidates]
        by_structure: dict[str, list[Decision]] = {}
        for candidate, decision in zip(candidates, decisions, strict=True):
            if promote_changes and candidate is not None:
                by_structure.setdefault(candidate.outline.structure, []).append(decision)
        for group in by_structure.values():
            first, last = group[0], group[-1]
            for decision in group:
                decision.promoted = last.promoted
                if not first.changes:  # The first model is the one that compiles, even if a later one is the reason.
                    first.changes = decision.changes
        return decisions

    def recall_plan(self, key: str) -> Any:
        """Return what was last kept under a key, or None."""
        return self.plans.get(key)

    def keep_plan(self, key: str, plan: Any) -> None:
        """Keep how models were restated, so that later ones are restated alike. A plan is JSON, without weights."""
        self.plans[key] = plan
        self.plans.move_to_end(key)
        if self._capacity is not None and len(self.plans) > self._capacity:
            self.plans.popitem(last=False)

    def find(self, structure: str) -> StructureRecord | None:
        return self.records.get(structure)

    def relatives(self, outline: Outline) -> Iterable[Outline]:
        """Return recent outlines with the same wiring or the same interface names."""
        recent = (record.outline for record in islice(reversed(self.records.values()), COMPARED))
        return [other for other in recent if other.frame == outline.frame or other.family == outline.family]

    def _closest_relative(self, outline: Outline) -> Outline | None:
        return min(self.relatives(outline), key=lambda other: reasons.distance(other, outline), default=None)

    def _remember(self, record: StructureRecord, outline: Outline) -> None:
        record.outline = outline
        record.models += 1
        self.records[outline.structure] = record
        self.records.move_to_end(outline.structure)
        if self._capacity is not None and len(self.records) > self._capacity:
            self.records.popitem(last=False)


def _promote_named(candidate: Candidate) -> dict[int, str]:
    promoted: dict[int, str] = {}
    for slot in candidate.named:
        promoted[slot] = _input_name(candidate.outline, slot, promoted.values())
    return promoted


def _promote_differences(record: StructureRecord, candidate: Candidate) -> None:
    outline = candidate.outline
    for slot, (old, new) in enumerate(zip(record.outline.constants, outline.constants, strict=True)):
        differs = old.digest != new.digest and slot not in candidate.parameters
        if slot not in record.promoted and new.role == FREE and (differs or slot in candidate.named):
            record.promoted[slot] = _input_name(outline, slot, record.promoted.values())


def _input_name(outline: Outline, slot: int, taken: Collection[str]) -> str:
    """Return a constant's own name, unless a constant of another subgraph has brought that to the inputs."""
    name = outline.constants[slot].name
    if name in taken:
        name = f"{name}_{slot}"
    while name in taken:
        name += "_"
    return name
