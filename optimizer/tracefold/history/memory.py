"""A history that lives in memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from tracefold.fingerprint.outline import Outline

COMPARED = 16  # how many recent structures are searched for the closest


@dataclass
class StructureRecord:
    """What is known of the models of one structure."""

    outline: Outline  # of the latest
    promoted: dict[int, str] = field(default_factory=dict)  # slot -> input name. Entries are never removed.
    models: int = 0


class History:
    """The latest model of each structure, and the plans of the merges. With a `capacity`, the oldest are dropped."""

    def __init__(self, capacity: int | None = None, is_kept: bool = True) -> None:
        self.is_kept = is_kept  # whether later calls will see it
        self.records: OrderedDict[str, StructureRecord] = OrderedDict()  # the latest last
        self.plans: OrderedDict[str, Any] = OrderedDict()  # the latest last
        self._capacity = capacity

    def find(self, structure: str) -> StructureRecord | None:
        return self.records.get(structure)

    def relatives(self, outline: Outline) -> Iterable[Outline]:
        """Return recent outlines with the same wiring or the same interface names."""
        recent = (record.outline for record in islice(reversed(self.records.values()), COMPARED))
        return [
            other
            for other in recent
            if other.topology_hash == outline.topology_hash or other.io_names_hash == outline.io_names_hash
        ]

    def remember(self, record: StructureRecord, outline: Outline) -> None:
        """Count one more model of a structure."""
        record.outline = outline
        record.models += 1
        self._put(self.records, outline.structure, record)

    def recall_plan(self, key: str) -> Any:
        """Return what was last kept under a key, or None."""
        return self.plans.get(key)

    def keep_plan(self, key: str, plan: Any) -> None:
        """Keep how models were merged, so that later ones are merged alike. A plan is JSON, without weights."""
        self._put(self.plans, key, plan)

    def _put(self, table: OrderedDict[str, Any], key: str, item: object) -> None:
        table[key] = item
        table.move_to_end(key)
        if self._capacity is not None and len(table) > self._capacity:
            table.popitem(last=False)
