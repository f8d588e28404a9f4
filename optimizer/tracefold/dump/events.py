"""What passes record about their work. Events hold numbers and names, so they outlive the graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeVar


@dataclass(frozen=True)
class Promoted:
    number: int
    name: str


@dataclass(frozen=True)
class Copied:
    number: int
    name: str
    original_number: int
    original_name: str
    purpose: Literal["train", "infer"]


@dataclass(frozen=True)
class RuleHits:
    rule: str
    count: int


@dataclass(frozen=True)
class NotFolded:
    node: str
    reason: str


@dataclass(frozen=True)
class KeptFloat32:
    node: str
    op: str
    reason: str  # what a value of the node does in float16


@dataclass(frozen=True)
class Changed:
    """Any other change, such as `Changed("functions inlined", 3)`."""

    what: str
    count: int


Event = Promoted | Copied | RuleHits | NotFolded | KeptFloat32 | Changed
_Kind = TypeVar("_Kind", bound=Event)


@dataclass(frozen=True)
class PassRecord:
    name: str
    events: list[Event]
    log_tag: str | None  # A pass without one is not in the log.
    logged_when_idle: bool


def events_of(kind: type[_Kind], records: list[PassRecord]) -> list[_Kind]:
    return [event for record in records for event in record.events if isinstance(event, kind)]
