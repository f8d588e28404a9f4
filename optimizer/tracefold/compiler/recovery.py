"""Decides which rewrites to do without after a failed verification."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tracefold.compiler.compiled import Build
from tracefold.events import Note, RuleHits
from tracefold.rewrite.disabled import DisabledRewrites
from tracefold.rewrite.record import Site
from tracefold.verify.verdict import FAILED

_MOST_UNDONE = 6  # rewrites or whole rules, for one structure
_MOST_OF_ONE_RULE = 2  # After so many wrong rewrites, a rule is skipped altogether.


class RoundingRulesSkipped(Note):
    suspects: list[str]

    def __str__(self) -> str:
        return f"verification failed with {', '.join(self.suspects)}, so rules that change rounding were skipped"


class RewriteUndone(Note):
    rule: str
    place: str
    fault: str
    template = "the rule {rule} failed verification at {place}: {fault}. That rewrite was undone"


class RuleSkipped(RewriteUndone):
    template = "the rule {rule} failed verification at {place}: {fault}. The rule was skipped"


def rounding_suspects(build: Build) -> list[str]:
    """Return the rules whose rounding could explain a failed verification."""
    if build.verdict.status != FAILED or not build.verdict.may_be_rounding:
        return []
    return sorted({hits.rule for hits in build.events(RuleHits) if not hits.is_exact})


@dataclass
class Recovery:
    """The rewrites that are off for one structure. All its variants do without them, so they still share programs."""

    disabled: DisabledRewrites = field(default_factory=DisabledRewrites)
    notes: list[Note] = field(default_factory=list)

    def give_up_something(self, build: Build, is_tolerance_set: bool, find_site: Callable[[], Site | None]) -> bool:
        """Disable what may have caused a failure. Return whether there was any such thing.

        A model may amplify the last bit without bound, so the rules that change rounding go first. But where they
        break a tolerance that the user set, the user decides.
        """
        if not build.verdict.may_be_rewrite:
            return False
        if suspects := rounding_suspects(build):
            if is_tolerance_set or self.disabled.exact_only:
                return False
            self.disabled = replace(self.disabled, exact_only=True)
            self.notes.append(RoundingRulesSkipped(suspects))
            return True
        site = find_site() if len(self.disabled.sites) < _MOST_UNDONE else None
        if site is not None:
            self._undo(site, build.verdict.detail)
        return site is not None

    def _undo(self, site: Site, fault: str) -> None:
        undone, note = self.disabled.sites, RewriteUndone
        if sum(earlier.rule == site.rule for earlier in undone) >= _MOST_OF_ONE_RULE or site in undone:
            self.disabled, note = replace(self.disabled, rules=self.disabled.rules | {site.rule}), RuleSkipped
        self.disabled = replace(self.disabled, sites=(*undone, site))
        self.notes.append(note(site.rule, site.place, fault))


def first_wrong_rewrite(sites: Sequence[Site], fails_after: Callable[[int], bool]) -> Site | None:
    """Find the first wrong rewrite by bisection. `fails_after(n)` verifies the model after the first n.

    Return None if it fails without any, or passes with all, so that the fault lies in another pass or in the file.
    """
    count = bisect_left(range(len(sites) + 1), True, key=fails_after)
    return sites[count - 1] if 0 < count <= len(sites) else None
