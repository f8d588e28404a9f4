"""Merges static exports of one model into a program whose input sizes may vary."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tracefold.events import Note, Reason
from tracefold.history.memory import History
from tracefold.program.passes import Pass
from tracefold.program.variant import Variant
from tracefold.variants import SizesTaken
from tracefold.variants.sizes import stored
from tracefold.variants.sizes.applying import apply_plan
from tracefold.variants.sizes.exports import Export, Summary
from tracefold.variants.sizes.plan import DynamicAxis, NoPlanError, SizePlan, make_plan
from tracefold.variants.sizes.stored import ExportFamily, ExportGroup

Exports = dict[Variant, Export]


class AxisFreed(Reason):
    name: str
    axis: int
    before: int
    after: int
    template = "axis {axis} of `{name}` changed from {before} to {after} and is now dynamic"


class UnexpectedConstant(Reason):
    name: str
    template = "`{name}` differs from what the earlier exports led to expect"


class SizesStayFixed(Note, Reason):
    cause: str
    template = "its sizes stay fixed: {cause}"


def merge_exports(variants: Sequence[Variant], history: History, keeps_weights: bool) -> list[Variant]:
    """Return the variants, with those that differ only in their sizes rewritten to one dynamic graph."""
    families: dict[str, Exports] = {}
    for variant in variants:
        export = _export(variant, evaluated=False)
        families.setdefault(export.dynamic_nodes_hash, {})[variant] = export
    merged: dict[Variant, Variant] = {}
    for nodes_hash, exports in families.items():
        key = f"sizes {stored.VERSION} {nodes_hash}"
        known = stored.from_json(history.recall_plan(key)) or ExportFamily()
        merged |= _merge_family(exports, known, history.is_kept, keeps_weights)
        if history.is_kept:
            history.keep_plan(key, stored.as_json(known))
    return [merged.get(variant, variant) for variant in variants]


def _export(variant: Variant, evaluated: bool) -> Export:
    return Export(variant.snapshot.decode(), evaluated)


def _by_structure(exports: Exports) -> dict[str, Exports]:
    groups: dict[str, Exports] = {}
    for variant, export in exports.items():
        groups.setdefault(export.summary.structure_hash, {})[variant] = export
    return groups


def _merge_family(
    exports: Exports, known: ExportFamily, is_remembered: bool, keeps_weights: bool
) -> dict[Variant, Variant]:
    """Merge the exports of one model.

    Constants are evaluated only if the exporter did so at some sizes, as nodes extend to more sizes than tables.
    """
    groups = _by_structure(exports)
    evaluated = len(groups.keys() | known.as_given.keys()) > 1
    if evaluated:
        groups = _by_structure({variant: _export(variant, evaluated=True) for variant in exports})
    seen_by_structure = known.evaluated if evaluated else known.as_given
    merged: dict[Variant, Variant] = {}
    for structure, group in groups.items():
        seen = seen_by_structure.setdefault(structure, ExportGroup())
        is_new = any(export.summary not in seen.summaries for export in group.values())
        merged |= _merge_group(group, seen, evaluated, not is_remembered, keeps_weights)
        if is_remembered and is_new and not evaluated:  # A later export may call for the other form.
            for variant in group:
                summary = _export(variant, evaluated=True).summary
                known.evaluated.setdefault(summary.structure_hash, ExportGroup()).add(summary)
    for export in exports.values():
        known.as_given.setdefault(export.summary.structure_hash, ExportGroup())
    return merged


def _merge_group(
    group: Exports, seen: ExportGroup, evaluated: bool, may_slice: bool, keeps_weights: bool
) -> dict[Variant, Variant]:
    exports, earlier = list(group.values()), list(seen.summaries)
    for export in exports:
        seen.add(export.summary)
    summaries = [*earlier, *(export.summary for export in exports)]
    if all(each.input_sizes == summaries[0].input_sizes for each in summaries):
        return {}
    old, reasons = seen.plan, list[Reason]()
    misfits = [name for export in exports if old is not None and (name := old.misfit(export))]
    if seen.plan is None or misfits:
        try:
            seen.plan = make_plan(exports, earlier, may_slice)
        except NoPlanError as error:
            return {variant: variant.with_events(SizesStayFixed(str(error))) for variant in group}
        reasons = _freed_axes(exports[0], summaries, old, seen.plan)
        reasons = reasons or [UnexpectedConstant(misfits[0])]
    run = partial(apply_plan, plan=seen.plan, evaluated=evaluated, keeps_weights=keeps_weights)
    rewrite = Pass("SizePromotionPass", run)
    return {
        variant: variant.rewritten(rewrite).with_events(*reasons, _sizes_taken(export, seen.plan))
        for variant, export in group.items()
    }


def _sizes_taken(export: Export, plan: SizePlan) -> SizesTaken:
    names = list(map(plan.symbol_name, range(len(plan.symbols))))
    return SizesTaken(
        exported=dict(zip(names, plan.point(export.summary), strict=True)),
        largest={names[symbol]: largest for symbol, largest in plan.limits},
        pinned=[names[symbol] for symbol in plan.pinned],
    )


def _freed_axes(export: Export, summaries: Sequence[Summary], old: SizePlan | None, new: SizePlan) -> list[Reason]:
    reasons: list[Reason] = []
    for place, (name, index) in enumerate(export.input_axes):
        if isinstance(new.inputs[place], DynamicAxis) and (old is None or isinstance(old.inputs[place], int)):
            first, second, *_ = dict.fromkeys(each.input_sizes[place] for each in summaries)
            reasons.append(AxisFreed(name, index, first, second))
    return reasons
