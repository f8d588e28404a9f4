"""What a history or a cache keeps of the exports of one model, and its form as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from tracefold.promotion.sizes.exports import ConstantSummary, Summary
from tracefold.promotion.sizes.formulas import Formula
from tracefold.promotion.sizes.plan import DynamicAxis, Plan, SharedConstant
from tracefold.promotion.sizes.recipes import Computed, Progression, Table

VERSION = 1  # The names of the classes below, and of their fields, are part of the format.
_MOST_SUMMARIES = 8


@dataclass
class Seen:
    """The exports that have one frame."""

    summaries: list[Summary] = field(default_factory=list)
    plan: Plan | None = None

    def add(self, summary: Summary) -> None:
        if summary not in self.summaries:
            self.summaries.append(summary)
        if len(self.summaries) > _MOST_SUMMARIES:
            del self.summaries[_MOST_SUMMARIES // 2]


@dataclass
class Memory:
    """The exports that have one skeleton, by frame: as they came, and with their constants evaluated."""

    as_given: dict[str, Seen] = field(default_factory=dict)
    evaluated: dict[str, Seen] = field(default_factory=dict)


_CLASSES = [Memory, Seen, Summary, Plan, DynamicAxis, SharedConstant, Computed, Progression, Table, Formula]
_BY_NAME = {each.__name__: each for each in _CLASSES}


def as_json(item: Any) -> Any:
    if is_dataclass(item):
        return {"class": type(item).__name__} | {each.name: as_json(getattr(item, each.name)) for each in fields(item)}
    if isinstance(item, dict):
        return {key: as_json(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(as_json, item))
    return item


def from_json(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(from_json, item))
    if not isinstance(item, dict):
        return item
    content = {key: from_json(value) for key, value in item.items() if key != "class"}
    if item.get("class") == "Summary":
        content["constants"] = [ConstantSummary(*each) for each in content["constants"]]
    return _BY_NAME[item["class"]](**content) if "class" in item else content
