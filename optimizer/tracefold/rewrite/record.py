"""What the rules did to a model."""

from __future__ import annotations

import os
from collections import Counter, deque
from dataclasses import dataclass, field

from tracefold.ir.graph import Node, Value

_LATEST = 10


@dataclass(frozen=True, slots=True)
class Site:
    """A place where a rule applied, given by names that are the same whenever a model is compiled."""

    rule: str
    value: str
    op_type: str = field(compare=False)
    node: str = field(compare=False)

    @staticmethod
    def of(rule: str, value: Value) -> Site:
        node = value.producer
        return Site(rule, value.name, "", "") if node is None else Site(rule, value.name, node.op_type, node.name)

    @property
    def place(self) -> str:
        if not self.op_type:
            return f"the constant {self.value!r}"
        return f"the {self.op_type} node " + (repr(self.node) if self.node else f"that gives {self.value!r}")


class RuleBugError(Exception):
    """A rule raised, or the rules did not come to an end."""


@dataclass
class RewriteRecord:
    """The counts, the latest sites and the notes of the rewrites in one model."""

    count: int = 0
    hits: Counter[str] = field(default_factory=Counter)  # by rule
    sites: deque[Site] = field(default_factory=lambda: deque(maxlen=_LATEST))  # A large graph has too many to keep.
    not_folded: dict[Node, str] = field(default_factory=dict)  # constant nodes that stay, and why
    notes: list[str] = field(default_factory=list)
    origins: dict[Value, list[Value]] | None = None  # If it is set: the constants that each new one was computed from.

    def add(self, site: Site) -> None:
        self.count += 1
        self.hits[site.rule] += 1
        self.sites.append(site)

    def report_bug(self, problem: str) -> None:
        """Raise if TRACEFOLD_DEBUG is set, as it is in the tests. Users get a right model and a note."""
        if os.environ.get("TRACEFOLD_DEBUG"):
            raise RuleBugError(problem)
        note = f"{problem}. That is a bug in tracefold, and only leaves the model less optimized"
        if note not in self.notes:
            self.notes.append(note)
