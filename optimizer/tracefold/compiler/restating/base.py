"""--base: restates each model as the base's weights, baked in, and changes that are fed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tracefold.compiler.restating.base_model import BaseModel
from tracefold.compiler.source import SourceModel
from tracefold.errors import counted
from tracefold.options import Options
from tracefold.promotion import reasons
from tracefold.promotion.base.changes import Change, Changes, find_changes
from tracefold.promotion.base.plan import FedInputs, Plan, feed_changes
from tracefold.promotion.policy import PromotionPolicy
from tracefold.promotion.run_cost import is_multiplied

_PLAN_VERSION = 1


def rebase(sources: Sequence[SourceModel], policy: PromotionPolicy, options: Options) -> Sequence[SourceModel]:
    base = BaseModel(options)
    sources = base.align(sources)
    by_structure: dict[str, list[SourceModel]] = {}
    for source in sources:
        by_structure.setdefault(source.structure, []).append(source)
    restated: dict[SourceModel, SourceModel] = {}
    for structure, group in by_structure.items():
        key = f"base {_PLAN_VERSION} {base.digest} {structure}"
        plans = [Plan.from_json(stored) for stored in policy.recall_plan(key) or ()]
        restated |= _Group(group, base, plans).restate()
        policy.keep_plan(key, [plan.as_json() for plan in plans])
    return [restated[source] for source in sources]


class _Group:
    """The models of one structure. Those whose changes are of a kind share a plan, and so a program."""

    def __init__(self, sources: Sequence[SourceModel], base: BaseModel, plans: list[Plan]) -> None:
        self._base, self._plans, self._first = base, plans, sources[0]
        fingerprint = self._first.fingerprint()
        self._first.drop_graph()
        self._multiplied = {slot for slot, value in enumerate(fingerprint.values) if is_multiplied(value)}
        self._counterparts = base.counterparts(self._first, fingerprint)
        found = find_changes(fingerprint.values, self._counterparts, [source.weights for source in sources])
        self._changes = dict(zip(sources, found, strict=True))
        self._reasons: dict[Plan, list[str]] = {}  # for what this call has added to each plan
        self._templates: dict[tuple[object, ...], tuple[SourceModel, FedInputs]] = {}

    def restate(self) -> dict[SourceModel, SourceModel]:
        misfits = {source: why for source, changes in self._changes.items() if (why := self._misfit(changes))}
        chosen = {
            source: self._join_plan(changes) for source, changes in self._changes.items() if source not in misfits
        }
        restated = {source: source.with_warning(f"it does not fit the base: {why}") for source, why in misfits.items()}
        return restated | {source: self._restated(source, plan) for source, plan in chosen.items()}

    def _misfit(self, changes: Changes) -> str | None:
        """Return why the base is of no use to a model."""
        if self._first.structure != self._base.structure:
            if self._plans or any(map(_has_factors, self._changes.values())):
                return None
            return self._other_structure()
        sizes = {slot: self._first.weights[slot].nbytes for slot in self._multiplied}
        changed = [sizes[slot] for slot in changes if slot in sizes]
        if not _has_factors(changes) and 2 * sum(changed) > sum(sizes.values()):
            return f"{counted(len(changed), 'weight')} of {len(sizes):,} changed, and none by a low rank"
        return None

    def _other_structure(self) -> str:
        differences = reasons.differences(self._base.outline, self._first.outline, (), ())
        text = reasons.sentence(differences).replace("the closest", "the base")
        return text.removeprefix(f"{reasons.FIRST}: ").replace(reasons.FIRST, "it has another structure")

    def _join_plan(self, changes: Changes) -> Plan:
        plan = next((plan for plan in self._plans if not plan.conflicts(changes)), None)
        if plan is None:
            plan = Plan()
            if self._plans:
                self._reasons[plan] = [_why_apart(changes[slot]) for slot in self._plans[0].conflicts(changes)]
            elif self._first.structure != self._base.structure:
                self._reasons[plan] = ["its structure is not the base's"]
            self._plans.append(plan)
        added = [change for slot, change in changes.items() if slot not in plan.names]
        self._reasons.setdefault(plan, []).extend(_how_fed(added))
        plan.take_in(changes)
        return plan

    def _restated(self, source: SourceModel, plan: Plan) -> SourceModel:
        """Models that are equal but for what the plan feeds become one graph, which is made once."""
        key = (plan, source.variant_key(plan.names.keys() - (plan.factored - self._counterparts.keys())))
        if key not in self._templates:
            inputs = FedInputs()
            run = partial(feed_changes, plan=plan, counterparts=self._counterparts, inputs=inputs)
            self._templates[key] = (source.restated("RebasingPass", run), inputs)
        template, inputs = self._templates[key]
        weights = dict(enumerate(source.weights))
        result = source.restated_like(template, inputs.feeds(weights, self._changes[source]))
        result.defaults = inputs.feeds(weights | self._counterparts, {})
        result.changes += self._reasons[plan]
        return result


def _has_factors(changes: Changes) -> bool:
    return any(change.factors for change in changes.values())


def _why_apart(change: Change) -> str:
    if change.factors is None:
        return f"`{change.name}` differs from the base by more than a low rank, unlike in an earlier model"
    return f"`{change.name}` differs from the base by a low rank, unlike in an earlier model"


def _how_fed(changes: Sequence[Change]) -> list[str]:
    factored = [change for change in changes if change.factors]
    whole = [change for change in changes if not change.factors]
    texts = []
    if factored:
        rank = max(change.rank for change in factored)
        texts.append(f"{_names(factored)} changed from the base by rank {rank}: fed as factors")
    if whole:
        texts.append(f"{_names(whole)} changed from the base: fed whole")
    return texts


def _names(changes: Sequence[Change]) -> str:
    if len(changes) == 1:
        return f"`{changes[0].name}`"
    return f"`{changes[0].name}` and {len(changes) - 1:,} more"
