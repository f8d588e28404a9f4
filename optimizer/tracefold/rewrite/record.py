"""What the rules did to a model."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from tracefold.events import Event
from tracefold.ir.graph import Node, Value
from tracefold.shapes.sketch import Sketch, sketch

_LATEST = 10
_MOST_SKETCHED = 12  # regions of one rule
_Ops = tuple[tuple[str, ...], tuple[str, ...]]  # those that a rewrite removes, and those that it adds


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


class RuleRegion(Event):
    """The rewrites of one rule that removed and added the same ops, with the first of them sketched."""

    rule: str
    ops: _Ops
    place: str
    sketches: tuple[Sketch, Sketch]  # before and after
    count: int = 0


class Folded(Event):
    """A constant of the result that a rule has computed."""

    name: str
    value: str
    rule: str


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
    regions: dict[str, dict[_Ops, RuleRegion]] = field(default_factory=dict)  # by rule
    region_counts: Counter[tuple[str, _Ops]] = field(default_factory=Counter)
    computed: dict[str, str] = field(default_factory=dict)  # the rule that made each constant, by name

    def add(self, site: Site) -> None:
        self.count += 1
        self.hits[site.rule] += 1
        self.sites.append(site)

    def add_region(
        self,
        site: Site,
        going: Collection[Node],
        coming: Collection[Node],
        plan: Mapping[Value, Value],
        type_of: Callable[[Value], str],
    ) -> None:
        """Count a rewrite that is about to be made, and sketch it if it is the first with these ops."""
        ops = tuple([node.op_type for node in going]), tuple([node.op_type for node in coming])
        regions = self.regions.setdefault(site.rule, {})
        if ops not in regions and len(regions) < _MOST_SKETCHED:
            readers = [next((node.op_type for node in old.readers()), old.name) for old in plan]
            before = sketch(going, zip(plan, readers, strict=True), type_of)
            after = sketch(coming, zip(plan.values(), readers, strict=True), type_of)
            regions[ops] = RuleRegion(site.rule, ops, site.place, (before, after))
        if ops in regions:
            self.region_counts[site.rule, ops] += 1

    def report_bug(self, problem: str) -> None:
        """Raise if TRACEFOLD_DEBUG is set, as it is in the tests. Users get a right model and a note."""
        if os.environ.get("TRACEFOLD_DEBUG"):
            raise RuleBugError(problem)
        note = f"{problem}. That is a bug in tracefold, and only leaves the model less optimized"
        if note not in self.notes:
            self.notes.append(note)
