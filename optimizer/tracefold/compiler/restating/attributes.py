"""Restates scikit-learn pipelines whose weights differ, so that those weights are fed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tracefold.compiler.source import SourceModel
from tracefold.promotion.attribute_weights import WEIGHT_ATTRIBUTES, feed_attribute_weights
from tracefold.promotion.outline import Outline
from tracefold.promotion.policy import PromotionPolicy

_PLAN_VERSION = 1


def lower_varying_attributes(sources: Sequence[SourceModel], policy: PromotionPolicy) -> Sequence[SourceModel]:
    by_frame: dict[str, list[SourceModel]] = {}
    for source in sources:
        if not WEIGHT_ATTRIBUTES.keys().isdisjoint(source.op_counts):
            by_frame.setdefault(source.outline.frame, []).append(source)
    restated: dict[SourceModel, SourceModel] = {}
    for group in by_frame.values():
        restated |= _restate(group, policy)
    return [restated.get(source, source) for source in sources]


def _restate(group: Sequence[SourceModel], policy: PromotionPolicy) -> dict[SourceModel, SourceModel]:
    """A plan is the places of the nodes that are lowered, and only grows."""
    first = group[0].outline
    key = f"attributes {_PLAN_VERSION} {first.frame} {first.family}"
    planned: list[int] = policy.recall_plan(key) or []
    if not planned and all(policy.find(source.structure) for source in group):
        return {}  # Each has a program already.
    others = [*policy.relatives(first), *(source.outline for source in group)]
    added = {place: why for other in others for place, why in _changes(first, other).items() if place not in planned}
    places = sorted([*planned, *added])
    if not places:
        return {}
    policy.keep_plan(key, places)
    restated = {}
    for source in group:
        result = source.restated("AttributeLoweringPass", partial(feed_attribute_weights, places=places))
        if len(result.feeds) > len(source.feeds):
            result.changes += added.values()
            restated[source] = result
    return restated


def _changes(outline: Outline, other: Outline) -> dict[int, str]:
    """Return the nodes whose weights differ, by place."""
    if (outline.frame, outline.family) != (other.frame, other.family):
        return {}
    changes = {}
    for place, (ours, theirs) in enumerate(zip(outline.nodes, other.nodes, strict=True)):
        names = WEIGHT_ATTRIBUTES.get(ours.op, ())
        if any(ours.attributes.get(name) != theirs.attributes.get(name) for name in names):
            changes[place] = f"the weights of {ours.label} changed and are now inputs"
    return changes
