"""--promote-shapes: restates static exports of one model as a program whose input sizes may vary."""

from __future__ import annotations

from collections.abc import Sequence

from tracefold.compiler.source import SourceModel
from tracefold.options import Options
from tracefold.promotion.policy import PromotionPolicy
from tracefold.promotion.sizes import stored
from tracefold.promotion.sizes.applying import apply_plan
from tracefold.promotion.sizes.exports import Export, Summary
from tracefold.promotion.sizes.plan import DynamicAxis, NoPlanError, SizePlan, make_plan
from tracefold.promotion.sizes.stored import ExportFamily, ExportGroup
from tracefold.report.records import SizesEntry

Exports = dict[SourceModel, Export]


def generalize_sizes(
    sources: Sequence[SourceModel], policy: PromotionPolicy, options: Options
) -> Sequence[SourceModel]:
    is_remembered = options.history is not None or len(sources) == 1
    families: dict[str, Exports] = {}
    for source in sources:
        export = _export(source, evaluated=False)
        families.setdefault(export.dynamic_nodes_hash, {})[source] = export
    restated: dict[SourceModel, SourceModel] = {}
    for nodes_hash, exports in families.items():
        key = f"sizes {stored.VERSION} {nodes_hash}"
        known = stored.from_json(policy.recall_plan(key)) or ExportFamily()
        restated |= _restate_family(exports, known, is_remembered)
        if is_remembered:
            policy.keep_plan(key, stored.as_json(known))
    return [restated.get(source, source) for source in sources]


def _export(source: SourceModel, evaluated: bool) -> Export:
    return Export(source.take_context({}).model, evaluated)


def _by_structure(exports: Exports) -> dict[str, Exports]:
    groups: dict[str, Exports] = {}
    for source, export in exports.items():
        groups.setdefault(export.summary.structure_hash, {})[source] = export
    return groups


def _restate_family(exports: Exports, known: ExportFamily, is_remembered: bool) -> dict[SourceModel, SourceModel]:
    """Constants are evaluated only if the exporter did so at some sizes, as nodes extend to more sizes than tables."""
    groups = _by_structure(exports)
    evaluated = len(groups.keys() | known.as_given.keys()) > 1
    if evaluated:
        groups = _by_structure({source: _export(source, evaluated=True) for source in exports})
    seen_by_structure = known.evaluated if evaluated else known.as_given
    restated: dict[SourceModel, SourceModel] = {}
    for structure, group in groups.items():
        seen = seen_by_structure.setdefault(structure, ExportGroup())
        is_new = any(export.summary not in seen.summaries for export in group.values())
        restated |= _restate_group(group, seen, evaluated, may_slice=not is_remembered)
        if is_remembered and is_new and not evaluated:  # A later export may call for the other form.
            for source in group:
                summary = _export(source, evaluated=True).summary
                known.evaluated.setdefault(summary.structure_hash, ExportGroup()).add(summary)
    for export in exports.values():
        known.as_given.setdefault(export.summary.structure_hash, ExportGroup())
    return restated


def _restate_group(
    group: Exports, seen: ExportGroup, evaluated: bool, may_slice: bool
) -> dict[SourceModel, SourceModel]:
    exports, earlier = list(group.values()), list(seen.summaries)
    for export in exports:
        seen.add(export.summary)
    summaries = [*earlier, *(export.summary for export in exports)]
    if all(each.input_sizes == summaries[0].input_sizes for each in summaries):
        return {}
    old, reasons = seen.plan, []
    misfits = [name for export in exports if old is not None and (name := old.misfit(export))]
    if seen.plan is None or misfits:
        try:
            seen.plan = make_plan(exports, earlier, may_slice)
        except NoPlanError as error:
            return {source: source.with_warning(f"its sizes stay fixed: {error}") for source in group}
        reasons = _freed_axes(exports[0], summaries, old, seen.plan)
        reasons = reasons or [f"`{misfits[0]}` differs from what the earlier exports led to expect"]
    return {source: _restated(source, export, seen.plan, evaluated, reasons) for source, export in group.items()}


def _restated(source: SourceModel, export: Export, plan: SizePlan, evaluated: bool, reasons: list[str]) -> SourceModel:
    result = source.restated(
        "SizePromotionPass", lambda context, _: apply_plan(context, Export(context.model, evaluated), plan)
    )
    result.changes += reasons
    names = list(map(plan.symbol_name, range(len(plan.symbols))))
    result.sizes = SizesEntry(
        exported=dict(zip(names, plan.point(export.summary), strict=True)),
        largest={names[symbol]: largest for symbol, largest in plan.limits},
        pinned=[names[symbol] for symbol in plan.pinned],
    )
    return result


def _freed_axes(export: Export, summaries: Sequence[Summary], old: SizePlan | None, new: SizePlan) -> list[str]:
    reasons = []
    for place, (name, index) in enumerate(export.input_axes):
        if isinstance(new.inputs[place], DynamicAxis) and (old is None or isinstance(old.inputs[place], int)):
            first, second, *_ = dict.fromkeys(each.input_sizes[place] for each in summaries)
            reasons.append(f"axis {index} of `{name}` changed from {first} to {second} and is now dynamic")
    return reasons
