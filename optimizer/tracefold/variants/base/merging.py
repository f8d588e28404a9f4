"""Rewrites each fine-tune as the base's weights, baked in, and changes that are fed."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

from tracefold.errors import counted
from tracefold.events import Note, Reason
from tracefold.fingerprint import reasons
from tracefold.fingerprint.compile_reasons import compile_reasons
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.history.memory import History
from tracefold.program.passes import Pass
from tracefold.program.variant import Variant
from tracefold.variants.base.base_model import BaseModel
from tracefold.variants.base.changes import Change, Changes, find_changes
from tracefold.variants.base.layout import DeltaLayout, FedInputs, feed_changes
from tracefold.variants.policy import named_slots
from tracefold.variants.run_cost import is_multiplied

_PLAN_VERSION = 1


class BaseMismatch(Note, Reason):
    """The base has another structure, and few of this model's weights."""

    differences: list[Reason]

    def __str__(self) -> str:
        if self.differences == [reasons.FirstModel()]:
            return "it does not fit the base: it has another structure"
        return f"it does not fit the base: {reasons.sentence(self.differences)}"


class FullFineTune(Note, Reason):
    changed: int
    weights: int

    def __str__(self) -> str:
        changed = f"{counted(self.changed, 'weight')} of {self.weights:,} changed"
        return f"it does not fit the base: {changed}, and none by a low rank"


class NotTheBasesStructure(Reason):
    template = "its structure is not the base's"


class FedFromBase(Reason):
    names: list[str]
    rank: int  # 0 if they are fed whole

    def __str__(self) -> str:
        names = f"`{self.names[0]}`" + (f" and {len(self.names) - 1:,} more" if len(self.names) > 1 else "")
        how = f" by rank {self.rank}: fed as factors" if self.rank else ": fed whole"
        return f"{names} changed from the base{how}"


class HigherRank(Reason):
    name: str
    rank: int
    earlier: int

    template = "`{name}` changed from the base by rank {rank}, and the earlier program takes at most {earlier}"


class OtherKindOfChange(Reason):
    name: str
    is_low_rank: bool

    def __str__(self) -> str:
        rank = "a low rank" if self.is_low_rank else "more than a low rank"
        return f"`{self.name}` differs from the base by {rank}, unlike in an earlier model"


def rebase(
    variants: Sequence[Variant], history: History, given: Variant, named: Sequence[str], gives_defaults: bool
) -> list[Variant]:
    """Rewrite the variants around the base. `named` are the globs of constants that are promoted in any case."""
    base = BaseModel(given)
    variants = base.align(variants)
    by_structure: dict[str, list[Variant]] = {}
    for variant in variants:
        by_structure.setdefault(variant.structure, []).append(variant)
    merged: dict[Variant, Variant] = {}
    for structure, group in by_structure.items():
        key = f"base {_PLAN_VERSION} {base.digest} {structure}"
        layouts = [DeltaLayout.from_json(stored) for stored in history.recall_plan(key) or ()]
        merged |= _Group(group, base, layouts, named).merge(gives_defaults)
        history.keep_plan(key, [layout.as_json() for layout in layouts])
    return [merged[variant] for variant in variants]


class _Group:
    """The variants of one structure. Those whose changes are of a kind share a layout, and so a program."""

    def __init__(
        self, variants: Sequence[Variant], base: BaseModel, layouts: list[DeltaLayout], named: Sequence[str]
    ) -> None:
        self._base, self._layouts, self._first = base, layouts, variants[0]
        self._is_like_base = self._first.structure == base.variant.structure
        fingerprint = Fingerprint(self._first.snapshot.decode())
        self._multiplied = {slot for slot, value in enumerate(fingerprint.values) if is_multiplied(value)}
        self._counterparts = base.counterparts(self._first, fingerprint, named_slots(self._first.outline, named))
        found = find_changes(fingerprint.values, self._counterparts, [variant.weights for variant in variants])
        self._changes = dict(zip(variants, found, strict=True))
        self._stored = {layout: deepcopy(layout) for layout in layouts}  # as they were before this call
        self._reasons: dict[DeltaLayout, list[Reason]] = {}  # for what this call has added to each layout
        self._templates: dict[tuple[object, ...], tuple[Variant, FedInputs]] = {}

    def merge(self, gives_defaults: bool) -> dict[Variant, Variant]:
        misfits = {variant: why for variant, changes in self._changes.items() if (why := self._misfit(changes))}
        chosen = {each: self._join_layout(changes) for each, changes in self._changes.items() if each not in misfits}
        merged = {variant: variant.with_events(why) for variant, why in misfits.items()}
        for layout in set(chosen.values()):
            members = [self._changes[variant] for variant in chosen if chosen[variant] is layout]
            self._reasons.setdefault(layout, []).extend(_growth(self._stored.get(layout, DeltaLayout()), members))
        for variant, layout in chosen.items():
            result = self._rewritten(variant, layout, self._changes[variant]).with_events(*self._reasons[layout])
            if gives_defaults and self._is_like_base:
                result = replace(result, default=self._rewritten(self._base.variant, layout, {}))
            merged[variant] = result
        return merged

    def _misfit(self, changes: Changes) -> Reason | None:
        """Return why the base is of no use to a variant: it lacks most of its weights, or most have changed whole."""
        sizes = {slot: self._first.weights[slot].nbytes for slot in self._multiplied}
        changed = [slot for slot in sizes if slot in changes]
        foreign = changed if self._is_like_base else [*changed, *sizes.keys() - self._counterparts.keys()]
        is_mostly_kept = 2 * sum(sizes[slot] for slot in foreign) <= sum(sizes.values())
        if _has_factors(changes) or (is_mostly_kept and (sizes or self._is_like_base)):
            return None
        if self._is_like_base:
            return FullFineTune(len(changed), len(sizes))
        if self._layouts or any(map(_has_factors, self._changes.values())):
            return None
        return BaseMismatch(compile_reasons(self._base.variant.outline, self._first.outline, (), ()))

    def _join_layout(self, changes: Changes) -> DeltaLayout:
        layout = next((layout for layout in self._layouts if not layout.conflicts(changes)), None)
        if layout is None:
            layout = DeltaLayout()
            if self._layouts:
                apart = [changes[slot] for slot in self._layouts[0].conflicts(changes)]
                self._reasons[layout] = [OtherKindOfChange(each.name, each.factors is not None) for each in apart]
            elif not self._is_like_base:
                self._reasons[layout] = [NotTheBasesStructure()]
            self._layouts.append(layout)
        layout.take_in(changes)
        return layout

    def _rewritten(self, variant: Variant, layout: DeltaLayout, changes: Changes) -> Variant:
        """Rewrite a variant as a layout says. Those that are equal but for what it feeds get one graph, made once."""
        key = (layout, variant.key(layout.names.keys() - (layout.factored - self._counterparts.keys())))
        if key not in self._templates:
            inputs = FedInputs()
            run = partial(feed_changes, layout=layout, counterparts=self._counterparts, inputs=inputs)
            self._templates[key] = (variant.rewritten(Pass("RebasingPass", run)), inputs)
        template, inputs = self._templates[key]
        return variant.like(template, inputs.feeds(dict(enumerate(variant.weights)), changes))


def _has_factors(changes: Changes) -> bool:
    return any(change.factors for change in changes.values())


def _growth(stored: DeltaLayout, models: Sequence[Changes]) -> list[Reason]:
    """Return what some models need that a layout lacks."""
    widest: dict[int, Change] = {}
    for changes in models:
        widest |= {slot: each for slot, each in changes.items() if each.rank >= widest.get(slot, each).rank}
    added = [change for slot, change in widest.items() if slot not in stored.names]
    found: list[Reason] = []
    for kind in ([each for each in added if each.factors], [each for each in added if not each.factors]):
        if kind:
            found.append(FedFromBase([each.name for each in kind], max(each.rank for each in kind)))
    outgrown = [slot for slot, change in widest.items() if stored.is_too_narrow(slot, change)]
    if outgrown:
        slot = max(outgrown, key=lambda slot: widest[slot].rank)
        found.append(HigherRank(widest[slot].name, widest[slot].rank, stored.ranks[slot]))
    return found
