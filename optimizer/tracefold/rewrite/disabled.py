"""The rewrites that a compile must do without."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tracefold.rewrite.record import Site

if TYPE_CHECKING:
    from tracefold.rewrite.rule import RuleSet


@dataclass(frozen=True)
class DisabledRewrites:
    """Rules and single rewrites that were switched off after a failed verification."""

    exact_only: bool = False  # whether all rules that change rounding are off
    rules: frozenset[str] = frozenset()
    sites: tuple[Site, ...] = ()
    most_rewrites: float = math.inf  # It is finite only while a wrong rewrite is looked for.

    def rules_left(self, rules: RuleSet) -> RuleSet:
        return rules.without(self.rules | (rules.inexact_names() if self.exact_only else set()))
