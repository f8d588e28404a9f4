"""The passes, in order: from one model as it came to the program that is written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import onnx

from tracefold.dump import log
from tracefold.dump.view import View
from tracefold.errors import OptionError, TracefoldError, suggest
from tracefold.graph.edit import lift_constants
from tracefold.graph.functions import inline_all
from tracefold.graph.numbering import Numbering
from tracefold.graph.order import sort_canonically
from tracefold.graph.query import name_of, op_counts, require_matches
from tracefold.graph.shapes.infer import Shapes
from tracefold.options import Options, listed
from tracefold.passes import insert_constants as insertion
from tracefold.passes.driver import rule_descriptions
from tracefold.passes.fix_shapes import fix_shapes, refine_outputs
from tracefold.passes.fold import fold
from tracefold.passes.promote import promote
from tracefold.passes.workspace import Settings
from tracefold.programs.signature import Signature
from tracefold.storage.decode import decode
from tracefold.storage.reader import Stored
from tracefold.training import plan as training


class Loaded:
    """A model that is numbered and has its requested shapes, before any pass."""

    def __init__(self, stored: Stored, options: Options) -> None:
        self.model = model = decode(stored.skeleton, stored.label)
        self.ops = op_counts(model)
        if options.train:
            inline_all(model)  # Gradients flow through a function's body.
        self.numbering = Numbering(model)
        if options.input_shape or options.dim:
            fix_shapes(model, options.input_shape, options.dim)
        self.plan = training.choose(model, options) if options.train else None

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.model)


@dataclass
class Built:
    view: View
    inputs: dict[int, str] = field(default_factory=dict)  # promoted slot -> input name
    inserted: list[str] = field(default_factory=list)
    rules: dict[str, int] = field(default_factory=dict)
    left: list[dict[str, str]] = field(default_factory=list)
    log: list[str] = field(default_factory=list)  # of the passes


def fold_settings(options: Options) -> Settings:
    rules = options.skipped_rules
    for name in sorted(rules - rule_descriptions().keys()):
        raise OptionError(f"--skip-rule {name!r} names no rule", hint=suggest(name, rule_descriptions()))
    return Settings(options.fold_policy == "pool", options.growth_limit, frozenset(listed(options.skip_op)), rules)


def run_passes(loaded: Loaded, options: Options, promoted: Mapping[int, str], verbose: bool = False) -> Built:
    """Promote, then split parameters, then fold. Copies for inference come last, or folding would merge them."""
    model, numbering, plan = loaded.model, loaded.numbering, loaded.plan
    built = Built(View(model, numbering, verbose))
    if promoted:
        _promote(loaded, promoted, built)
    if options.keep_tied:
        names = [name_of(alias) for value in insertion.all_constants(model) for alias in insertion.aliases(value)]
        require_matches("--keep-tied", listed(options.keep_tied), names, "constant", model.label)
    if plan is not None:
        training.prepare(plan, numbering)
        if options.inserts:
            _log_copies(plan.copies, "train", built)
    elif options.fold and (options.promotes_changes or promoted or options.history is not None):
        lift_constants(model, model.graph)  # One program then gives one file, however its models were laid out.
        sort_canonically(model.graph)
    shapes = _fold(loaded, options, built) if options.fold else None
    if options.input_shape or options.dim:
        refine_outputs(shapes or Shapes(model).infer_all())
    if plan is not None:
        view = built.view
        view.backward, view.added = training.finish(plan, shapes or Shapes(model).infer_all())
        view.loss, view.parameters = plan.loss, plan.parameters
    elif options.inserts:
        constants, tied = insertion.all_constants(model), listed(options.keep_tied)
        _log_copies(insertion.insert_constants(Shapes(model).infer_all(), numbering, constants, tied), "infer", built)
    return built


def _promote(loaded: Loaded, promoted: Mapping[int, str], built: Built) -> None:
    inputs = promote(loaded.signature, promoted)
    built.inputs = {slot: name_of(value) for slot, value in inputs.items()}
    texts = (f"Operand {log.number(built.view.number(v))} ({v.name}) is now an input" for v in inputs.values())
    built.log += log.pass_block("ConstantPromotionPass", "ConstPromoPass", texts)


def _log_copies(copies: list[insertion.Copy], purpose: str, built: Built) -> None:
    view = built.view
    built.inserted = [name_of(copy.value) for copy in copies]
    texts = (
        f"New operand {log.number(view.number(copy))} added(copy of {log.number(view.number(original))}) "
        f"for ({purpose}/NCHW)" + f"  # {copy.name} = {original.name}" * view.verbose
        for copy, original in copies
    )
    built.log += log.pass_block("ConstantInsertionPass", "ConstInsertPass", texts)


def _fold(loaded: Loaded, options: Options, built: Built) -> Shapes:
    settings = fold_settings(options)
    if absent := sorted(settings.skip_ops - loaded.ops.keys()):
        standard = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
        for op_type in (name for name in absent if name not in standard):
            hint = suggest(op_type, [*loaded.ops, *standard])
            raise TracefoldError(f"--skip-op {op_type!r} names no op", file=loaded.model.label, hint=hint)
    tally, shapes = fold(loaded.model, settings, loaded.numbering)
    built.rules = dict(sorted(tally.hits.items()))
    built.left = [{"node": loaded.numbering.label(node), "reason": reason} for node, reason in tally.left.items()]
    texts = [f"{count:>6} x {name}" for name, count in built.rules.items()]
    if built.view.verbose:
        texts += [f"Left {entry['node']}: {entry['reason']}" for entry in built.left]
    built.log += log.pass_block("ConstantFoldingPass", "ConstFoldPass", texts) if texts else []
    return shapes
