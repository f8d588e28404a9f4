"""Decides what to promote from the models seen so far. Calls, histories and caches all decide here."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, field
from itertools import islice

from tracefold.programs import reasons
from tracefold.programs.outline import FREE, Outline

COMPARED = 16  # how many recent structures are searched for the closest


@dataclass
class Record:
    outline: Outline  # of the latest model of this structure
    promoted: dict[int, str] = field(default_factory=dict)  # slot -> input name; it only grows
    models: int = 0


def variant(outline: Outline, promoted: Container[int]) -> tuple[str, ...]:
    """Return a key on which models agree if they are one program once these slots are inputs."""
    return (outline.structure, *("" if slot in promoted else c.digest for slot, c in enumerate(outline.constants)))


class Memory:
    def __init__(self, capacity: int | None = None) -> None:
        self.records: OrderedDict[str, Record] = OrderedDict()  # the latest last
        self._capacity = capacity

    def find(self, structure: str) -> Record | None:
        return self.records.get(structure)

    def relatives(self, outline: Outline) -> Iterable[Outline]:
        """Return recent outlines with the same wiring or the same interface names."""
        recent = (record.outline for record in islice(reversed(self.records.values()), COMPARED))
        return [other for other in recent if other.frame == outline.frame or other.family == outline.family]

    def observe(
        self, outline: Outline, promote: bool, by_hand: Collection[int] = (), exempt: Container[int] = ()
    ) -> tuple[Record, list[str]]:
        """Take in a model. Return its structure's record, and how the model differs from the closest before it."""
        record = self.find(outline.structure)
        closest: Outline | None
        if record is None:
            closest = min(self.relatives(outline), key=lambda other: reasons.distance(other, outline), default=None)
            record = Record(outline)
        else:
            closest = record.outline
        before = set(record.promoted) if promote else set()
        if promote:
            for slot, (old, new) in enumerate(zip(record.outline.constants, outline.constants, strict=True)):
                differs = old.digest != new.digest and slot not in exempt
                if slot not in before and new.role == FREE and (differs or slot in by_hand):
                    record.promoted[slot] = input_name(outline, slot, record.promoted.values())
        record.outline = outline
        record.models += 1
        self.records[outline.structure] = record
        self.records.move_to_end(outline.structure)
        if self._capacity is not None and len(self.records) > self._capacity:
            self.records.popitem(last=False)
        if closest is None:
            return record, [reasons.FIRST]
        was_input = before if promote else by_hand
        return record, reasons.differences(closest, outline, was_input, record.promoted if promote else ())


def input_name(outline: Outline, slot: int, taken: Collection[str]) -> str:
    """Return a constant's own name, unless a constant of another subgraph has brought that to the inputs."""
    name = stem = outline.constants[slot].name
    while name in taken:
        name = f"{stem}_{slot}" if name == stem else f"{name}_"
    return name
