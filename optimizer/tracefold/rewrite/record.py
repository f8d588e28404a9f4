"""What the rules did to a model."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, field

from tracefold.ir.graph import Node, Value
from tracefold.ir.query import reads


@dataclass(frozen=True, slots=True)
class Replacement:
    """One application of a rule. The removed nodes keep the inputs that they had."""

    rule: str
    removed: tuple[Node, ...]
    added: tuple[Node, ...]
    old: tuple[Value, ...] = ()  # the values that were replaced
    new: tuple[Value, ...] = ()  # those that their readers read now

    @property
    def inputs(self) -> list[Value]:
        """Return the values that the removed nodes read from the rest of the graph."""
        inner = {value for node in self.removed for value in node.outputs}
        return list(dict.fromkeys(value for node in self.removed for value in reads(node) if value not in inner))


class RuleBugError(Exception):
    """A rule raised, or the rules did not come to an end."""


@dataclass
class RewriteRecord:
    replacements: list[Replacement] = field(default_factory=list)
    not_folded: dict[Node, str] = field(default_factory=dict)  # constant nodes that stay, and why
    notes: list[str] = field(default_factory=list)

    def hits(self) -> Counter[str]:
        return Counter(replacement.rule for replacement in self.replacements)

    def report_bug(self, problem: str) -> None:
        """Raise if TRACEFOLD_DEBUG is set, as it is in the tests. Users get a right model and a note."""
        if os.environ.get("TRACEFOLD_DEBUG"):
            raise RuleBugError(problem)
        note = f"{problem}. That is a bug in tracefold, and only leaves the model less optimized"
        if note not in self.notes:
            self.notes.append(note)
