"""Computes what constants alone decide, and applies the rewrite rules."""

from __future__ import annotations

import onnx

from tracefold.dump.events import Event, NotFolded, RuleHits
from tracefold.errors import OptionError, TracefoldError, suggest
from tracefold.options import Options, listed
from tracefold.passes.contract import PassContext, compiler_pass
from tracefold.rewrite.driver import apply_rules
from tracefold.rewrite.rule import RuleSet
from tracefold.rewrite.workspace import ModelRewrite, Settings
from tracefold.rules import ATTENTION_RULES, STANDARD_RULES
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.fallback import read_type


@compiler_pass("ConstantFoldingPass", when=lambda options: options.fold, keeps_shapes=True, log_tag="ConstFoldPass")
def fold_constants(context: PassContext) -> list[Event]:
    numbering, record = context.numbering, context.rewrites
    context.current_shapes = fold(rewrite_of(context), chosen_rules(context.options))
    context.notes += record.notes
    events: list[Event] = [RuleHits(name, count) for name, count in sorted(record.hits.items())]
    for node, reason in record.not_folded.items():
        if node.graph is not None:
            events.append(NotFolded(numbering.label(node), reason))
    return events


def rewrite_of(context: PassContext) -> ModelRewrite:
    options = context.options
    skipped_ops = frozenset(listed(options.skip_op))
    _check_skipped_ops(context, skipped_ops)
    settings = Settings(options.fold_policy == "pool", options.growth_limit, skipped_ops, context.restraint)
    return ModelRewrite(context.model, settings, context.numbering, context.rewrites)


def fold(rewrite: ModelRewrite, rules: RuleSet) -> ShapeAnalysis:
    """Fold a model in place, and return the facts of its main graph."""
    shapes = apply_rules(rewrite, rules)
    _forget_stale_shapes(shapes)
    return shapes


def chosen_rules(options: Options) -> RuleSet:
    names = STANDARD_RULES.names()
    unknown = sorted(options.skipped_rules.difference(names))
    if unknown:
        raise OptionError(f"--skip-rule {unknown[0]!r} names no rule", hint=suggest(unknown[0], names))
    if options.train:  # A step is spelled out in the ops that have gradients, and these would undo that.
        return STANDARD_RULES.without({*options.skipped_rules, *ATTENTION_RULES.names()})
    return STANDARD_RULES.without(options.skipped_rules)


def _check_skipped_ops(context: PassContext, skipped: frozenset[str]) -> None:
    if not skipped:
        return
    known = [*context.original_op_counts, *sorted({schema.name for schema in onnx.defs.get_all_schemas()})]
    unknown = sorted(skipped.difference(known))
    if unknown:
        hint = suggest(unknown[0], known)
        raise TracefoldError(f"--skip-op {unknown[0]!r} names no op", file=context.model.label, hint=hint)


def _forget_stale_shapes(shapes: ShapeAnalysis) -> None:
    """Drop the declared sizes of inner values where they do not follow from the inputs."""
    model = shapes.model
    for value, info in list(model.declared.items()):
        inferred = shapes[value].shape
        if inferred is None or value.is_graph_input or value.is_graph_output:
            continue
        declared = read_type(info.type).shape
        if declared is None:
            continue
        pairs = zip(declared, inferred, strict=False)
        if len(declared) != len(inferred) or any(isinstance(size, int) and size != real for size, real in pairs):
            model.edit_declaration(value).type.tensor_type.ClearField("shape")
