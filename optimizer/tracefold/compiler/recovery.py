"""What the compiler does without, once verification has failed, and how it finds the rewrite that is to blame."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tracefold.passes.contract import PassContext
from tracefold.rewrite.record import Restraint, Site

MOST_UNDONE = 6  # rewrites or whole rules, for one structure
_MOST_OF_ONE_RULE = 2  # After so many wrong rewrites, a rule is skipped altogether.


@dataclass
class Concessions:
    """They hold for all models of a structure, so that those still share their programs."""

    is_exact: bool = False
    skipped_rules: set[str] = field(default_factory=set)
    undone: list[Site] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    most_rewrites: float | None = None  # It is set only while a wrong rewrite is looked for.

    def impose_on(self, context: PassContext) -> None:
        skipped = context.options.skipped_rules | self.skipped_rules
        context.options = replace(context.options, skip_rule=sorted(skipped))
        context.restraint = Restraint(frozenset(self.undone))
        if self.most_rewrites is not None:
            context.restraint = replace(context.restraint, most_rewrites=self.most_rewrites)
            context.rewrites.sites = deque()  # which keeps them all

    def give_up_rounding(self, inexact_rules: set[str], suspects: Sequence[str]) -> None:
        self.is_exact = True
        self.skipped_rules |= inexact_rules
        self.notes.append(f"verification failed with {', '.join(suspects)}, so rules that change rounding were skipped")

    def undo(self, site: Site, fault: str) -> None:
        outcome = "That rewrite was undone"
        if sum(earlier.rule == site.rule for earlier in self.undone) >= _MOST_OF_ONE_RULE or site in self.undone:
            self.skipped_rules.add(site.rule)
            outcome = "The rule was skipped"
        self.undone.append(site)
        self.notes.append(f"the rule {site.rule} failed verification at {site.place}: {fault}. {outcome}")


def first_wrong_rewrite(sites: Sequence[Site], fails_after: Callable[[int], bool]) -> Site | None:
    """Bisect. `fails_after(n)` verifies the model as it is after the first n rewrites.

    Return None if it fails without any, or passes with all, so that the fault lies in another pass or in the file.
    """
    count = bisect_left(range(len(sites) + 1), True, key=fails_after)
    return sites[count - 1] if 0 < count <= len(sites) else None
