"""The pass that applies the rewrite rules."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx

import tracefold.rules
from tracefold.errors import OptionError, TracefoldError, suggest
from tracefold.events import Event, Remark, RuleHits
from tracefold.options import listed
from tracefold.passes.folding import FoldOptions, NotFolded
from tracefold.program.program import Program
from tracefold.rewrite.disabled import DisabledRewrites
from tracefold.rewrite.folding import fold
from tracefold.rewrite.record import Folded, RewriteRecord
from tracefold.rewrite.rule import RuleSet
from tracefold.rewrite.workspace import ModelRewrite, Settings
from tracefold.shapes.sketch import weight_text
from tracefold.storage.contents import op_counts


def fold_constants(program: Program, rules: RuleSet, options: FoldOptions) -> Iterator[Event]:
    """Fold the model, and tell of all rewrites since the last pass that did."""
    _require_known_ops(program, listed(options.skip_op))
    program.keep(fold(rewrite_of(program, options), program.analysis(DisabledRewrites).rules_left(rules)))
    record, inexact = program.analysis(RewriteRecord), rules.inexact_names()
    yield from map(Remark, record.notes)
    yield from (RuleHits(name, count, name not in inexact) for name, count in sorted(record.hits.items()))
    for node, reason in record.not_folded.items():
        if node.graph is not None:
            yield NotFolded(program.numbering.label(node), reason)
    for (rule, ops), count in record.region_counts.items():
        yield replace(record.regions[rule][ops], count=count)
    for name, value in program.model.graph.initializers.items():
        if name in record.computed and value.weight is not None:
            yield Folded(name, weight_text(value.weight), record.computed[name])
    for table in (record.hits, record.not_folded, record.region_counts, record.computed):
        table.clear()


def rewrite_of(program: Program, options: FoldOptions) -> ModelRewrite:
    """Return the program as the rule driver takes it."""
    disabled, skipped_ops = program.analysis(DisabledRewrites), frozenset(listed(options.skip_op))
    settings = Settings(options.fold_policy == "pool", options.growth_limit, skipped_ops, disabled)
    return ModelRewrite(program.model, settings, program.numbering, program.analysis(RewriteRecord))


def chosen_rules(options: FoldOptions, for_gradients: bool, for_generation: bool = False) -> RuleSet:
    """Return the standard rules without those of --skip-rule. Gradients need attention to stay in its parts."""
    rules = tracefold.rules.STANDARD_RULES + tracefold.rules.GENERATION_RULES
    skipped = {name.replace("-", "_") for name in listed(options.skip_rule)}
    if unknown := sorted(skipped.difference(rules.names())):
        raise OptionError(f"--skip-rule {unknown[0]!r} names no rule", hint=suggest(unknown[0], rules.names()))
    if for_gradients:
        skipped.update(tracefold.rules.ATTENTION_RULES.names())
    if not for_generation:
        skipped.update(tracefold.rules.GENERATION_RULES.names())
    return rules.without(skipped)


def _require_known_ops(program: Program, skipped: tuple[str, ...]) -> None:
    if not skipped:
        return
    standard = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
    known = [*op_counts(program.variants[0].source.lazy), *standard]
    if unknown := sorted(set(skipped).difference(known)):
        hint = suggest(unknown[0], known)
        raise TracefoldError(f"--skip-op {unknown[0]!r} names no op", file=program.model.label, hint=hint)
