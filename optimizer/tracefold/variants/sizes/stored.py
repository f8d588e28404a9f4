"""What a history or a cache keeps of the exports of one model, and its form as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from tracefold.variants.sizes.exports import ConstantSummary, Summary
from tracefold.variants.sizes.formulas import Formula
from tracefold.variants.sizes.plan import DynamicAxis, SharedConstant, SizePlan
from tracefold.variants.sizes.recipes import Computed, Progression, Table

VERSION = 1  # The names in `_CLASSES`, and those of their fields, are part of the format.
_MOST_SUMMARIES = 8


@dataclass
class ExportGroup:
    """Summaries of the exports that have one `structure_hash`, and their plan."""

    summaries: list[Summary] = field(default_factory=list)
    plan: SizePlan | None = None

    def add(self, summary: Summary) -> None:
        if summary not in self.summaries:
            self.summaries.append(summary)
        if len(self.summaries) > _MOST_SUMMARIES:
            del self.summaries[_MOST_SUMMARIES // 2]


@dataclass
class ExportFamily:
    """The exports that have one `dynamic_nodes_hash`, by `structure_hash`: as given, and with constants folded."""

    as_given: dict[str, ExportGroup] = field(default_factory=dict)
    evaluated: dict[str, ExportGroup] = field(default_factory=dict)


_CLASSES: dict[str, type] = {
    "Memory": ExportFamily,
    "Seen": ExportGroup,
    "Plan": SizePlan,
    **{each.__name__: each for each in (Summary, DynamicAxis, SharedConstant, Computed, Progression, Table, Formula)},
}
_STORED_NAMES: dict[type, str] = {each: name for name, each in _CLASSES.items()}
_STORED_FIELDS = {"structure_hash": "frame"}


def as_json(item: Any) -> Any:
    """Return an `ExportFamily`, or a part of one, as JSON data."""
    if is_dataclass(item):
        content = {_STORED_FIELDS.get(each.name, each.name): getattr(item, each.name) for each in fields(item)}
        return {"class": _STORED_NAMES[type(item)], **as_json(content)}
    if isinstance(item, dict):
        return {key: as_json(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(as_json, item))
    return item


def from_json(item: Any) -> Any:
    """Return what `as_json` was given."""
    if isinstance(item, list):
        return list(map(from_json, item))
    if not isinstance(item, dict):
        return item
    content = {key: from_json(value) for key, value in item.items() if key != "class"}
    if item.get("class") == "Summary":
        content["structure_hash"] = content.pop("frame")
        content["constants"] = [ConstantSummary(*each) for each in content["constants"]]
    return _CLASSES[item["class"]](**content) if "class" in item else content
