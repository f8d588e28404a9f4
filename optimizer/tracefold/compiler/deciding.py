"""Decides what the models of one call have in common, and what each of them is fed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracefold.compiler.restating.attributes import lower_varying_attributes
from tracefold.compiler.restating.base import rebase
from tracefold.compiler.source import SourceModel
from tracefold.options import Options
from tracefold.promotion.policy import Decision, PromotionPolicy


class Decided(NamedTuple):
    sources: Sequence[SourceModel]  # as they were restated
    decisions: list[Decision]

    def programs(self) -> list[object]:
        """Return a key for each model, which is the same whenever the same is decided."""
        pairs = zip(self.sources, self.decisions, strict=True)
        return [(source.variant_key(decision.promoted), decision.promoted) for source, decision in pairs]


def decide(sources: Sequence[SourceModel], policy: PromotionPolicy, options: Options) -> Decided:
    """Restate the models, then choose the constants to promote. The policy remembers both."""
    if options.promotes_changes:
        sources = lower_varying_attributes(sources, policy)
    if options.promote_shapes:
        from tracefold.compiler.restating.sizes import generalize_sizes  # Most runs need not load it.

        sources = generalize_sizes(sources, policy, options)
    if options.base is not None:
        sources = rebase(sources, policy, options)
    decisions = policy.decide_together([source.candidate for source in sources], options.promotes_changes)
    for source, decision in zip(sources, decisions, strict=True):
        if source.changes:
            decision.changes = source.changes
    return Decided(sources, decisions)
