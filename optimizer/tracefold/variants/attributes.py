"""Merges scikit-learn pipelines whose weights differ, by feeding those weights."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tracefold.events import Reason
from tracefold.fingerprint.outline import Outline
from tracefold.history.memory import History
from tracefold.program.passes import Pass
from tracefold.program.variant import Variant
from tracefold.variants.attribute_weights import WEIGHT_ATTRIBUTES, feed_attribute_weights

_PLAN_VERSION = 1


class AttributeWeightsChanged(Reason):
    node: str
    template = "the weights of {node} changed and are now inputs"


def lower_varying_attributes(variants: Sequence[Variant], history: History) -> list[Variant]:
    """Return the variants with the attribute weights that differ between them turned into feeds."""
    by_wiring: dict[str, list[Variant]] = {}
    for variant in variants:
        if any(node.op in WEIGHT_ATTRIBUTES for node in variant.outline.nodes):
            by_wiring.setdefault(variant.outline.topology_hash, []).append(variant)
    merged: dict[Variant, Variant] = {}
    for group in by_wiring.values():
        merged |= _merge(group, history)
    return [merged.get(variant, variant) for variant in variants]


def _merge(group: Sequence[Variant], history: History) -> dict[Variant, Variant]:
    """Lower the nodes whose weights have ever differed. The plan is a list of their places."""
    first = group[0].outline
    key = f"attributes {_PLAN_VERSION} {first.topology_hash} {first.io_names_hash}"
    planned: list[int] = history.recall_plan(key) or []
    if not planned and all(history.find(variant.structure) for variant in group):
        return {}  # Each has a program already.
    others = [*history.relatives(first), *(variant.outline for variant in group)]
    added = {place: why for other in others for place, why in _changes(first, other).items() if place not in planned}
    places = sorted([*planned, *added])
    if not places:
        return {}
    history.keep_plan(key, places)
    merged = {}
    for variant in group:
        result = variant.rewritten(Pass("AttributeLoweringPass", partial(feed_attribute_weights, places=places)))
        if len(result.snapshot.bindings) > len(variant.snapshot.bindings):
            merged[variant] = result.with_events(*added.values())
    return merged


def _changes(outline: Outline, other: Outline) -> dict[int, Reason]:
    """Return the nodes whose weights differ, by place."""
    if (outline.topology_hash, outline.io_names_hash) != (other.topology_hash, other.io_names_hash):
        return {}
    changes: dict[int, Reason] = {}
    for place, (ours, theirs) in enumerate(zip(outline.nodes, other.nodes, strict=True)):
        names = WEIGHT_ATTRIBUTES.get(ours.op, ())
        if any(ours.attributes.get(name) != theirs.attributes.get(name) for name in names):
            changes[place] = AttributeWeightsChanged(ours.label)
    return changes
