"""The passes that decide which parameters share a tensor, and keep folding away from them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from tracefold.events import Changed, Event
from tracefold.ir.edit import lift_constant, move_initializer, remove_dead
from tracefold.ir.graph import Value
from tracefold.ir.model import Model
from tracefold.ir.query import before_identities, matches, require_matches
from tracefold.ir.semantics import OpSemantics
from tracefold.options import listed
from tracefold.options.training import TrainingOptions
from tracefold.passes.ties import Copied, TieOptions
from tracefold.passes.ties.insertion import (
    alias_names,
    copied_events,
    each_alone,
    insert_constants,
    separate_statistics,
)
from tracefold.program.program import Program
from tracefold.training.parameters.choosing import CANDIDATE
from tracefold.training.parameters.duplicates import find_duplicates, merge_duplicates
from tracefold.training.parameters.names import WeightNames
from tracefold.training.parameters.summary import trained_parameters
from tracefold.training.parameters.ties import tied_readers
from tracefold.training.parameters.weights import float_constants
from tracefold.training.plan import TrainingPlan
from tracefold.training.tuning.lora import is_factor


def merge_parameters(program: Program, options: TrainingOptions, ties: TieOptions) -> list[Changed]:
    """Merge duplicate parameters, remove dead nodes, and copy the parameters that are statistics too."""
    model, plan = program.model, program.analysis(TrainingPlan)
    plan.parameters = [value for value in plan.parameters if value.weight]  # Some may have been promoted.
    if not options.legacy_run:
        _merge_duplicates(model, plan, listed(ties.keep_tied) if ties.insert_constants else ["*"])
    removed = remove_dead(model, OpSemantics(model), model.graph)
    plan.own_names = {value: alias_names(value) for value in plan.parameters}
    for value in _copyable(plan):
        separate_statistics(model, program.numbering, value, listed(options.trainable))
    return [Changed("dead nodes removed", removed)] if removed else []


def _merge_duplicates(model: Model, plan: TrainingPlan, patterns: Sequence[str]) -> None:
    """Make one parameter of each set of duplicates that has a trained value and a name that matches."""
    trained = dict.fromkeys(plan.parameters)
    for duplicates in find_duplicates(model, float_constants(model, plan.output(model))):
        stored = [before_identities(value) for value in duplicates.values]
        if any(value in trained for value in stored) and any(
            matches(each.name, patterns) for each in duplicates.values
        ):
            merge_duplicates(model, duplicates)
            names = [copy.name for copy in duplicates.copies if copy.graph is model.graph]
            plan.merged.setdefault(stored[0], []).extend(names)
            trained[stored[0]] = None
    plan.parameters = [value for value in trained if value.use_count]


def _copyable(plan: TrainingPlan) -> list[Value]:
    """Return the parameters but for inputs' defaults, as a copy could not be overridden, and LoRA's factors."""
    return [value for value in plan.parameters if not value.is_graph_input and not is_factor(value)]


def copy_shared_parameters(program: Program, ties: TieOptions) -> list[Copied]:
    plan = program.analysis(TrainingPlan)
    tied, grouping = listed(ties.keep_tied), each_alone if ties.insert_constants else tied_readers
    shared = [value for value in _copyable(plan) if not any(matches(name, tied) for name in plan.merged.get(value, ()))]
    plan.copies = insert_constants(program.shapes(), program.numbering, shared, tied, grouping)
    return copied_events(plan.copies, program.numbering, "train")


def pin_parameters(program: Program, options: TrainingOptions) -> list[Changed]:
    """Apply the globs to parameters and copies, and pin those that are trained so that nothing folds through them."""
    model, plan = program.model, program.analysis(TrainingPlan)
    freeze, trainable = listed(options.freeze), listed(options.trainable)
    reaching = float_constants(model, plan.output(model))
    _name_constants(plan, reaching)
    known = list(chain(*plan.names.values(), *plan.own_names.values()))
    require_matches("--freeze", freeze, known, CANDIDATE, model.label)
    candidates = {*plan.parameters, *(copy.value for copy in plan.copies)}
    if options.lora is not None:  # --trainable then names what is trained besides.
        trainable = ()
    plan.parameters = [
        value for value in reaching if value in candidates and _is_selected(plan.names[value], freeze, trainable)
    ]
    plan.parameters.sort(key=program.numbering.value)
    for value in plan.parameters:
        lift_constant(model, value)
        if value.graph is not None and value.graph is not model.graph and not value.is_graph_output:
            move_initializer(model, value, model.graph)
    model.pinned.update(plan.parameters)
    return [Changed("parameters pinned", len(plan.parameters))]


def _is_selected(names: list[str], freeze: Sequence[str], trainable: Sequence[str]) -> bool:
    if any(matches(name, freeze) for name in names):
        return False
    return not trainable or any(matches(name, trainable) for name in names)


def _name_constants(plan: TrainingPlan, constants: list[Value]) -> None:
    """Note the names by which a glob reaches each constant. A copy also has the name of the weight it replaces."""
    stands_for = {copy.value: copy.stands_for for copy in plan.copies if copy.stands_for}
    paths = WeightNames([value for value in constants if value not in stands_for])
    for value in constants:
        name = stands_for.get(value, value.name)
        all_names = [*alias_names(value), name, *plan.merged.get(value, ()), *paths.of(value, name)]
        plan.names[value] = list(dict.fromkeys(all_names))
        plan.modules[value] = paths.module(value, name)
    by_name = {value.name: module for value, module in plan.modules.items()}
    for factor in filter(is_factor, constants):
        plan.modules[factor] = by_name.get(factor.name.rpartition(".")[0], plan.modules[factor])


def release_parameters(program: Program) -> list[Event]:
    """Tell what is trained, and let later passes treat it as any other constant."""
    plan = program.analysis(TrainingPlan)
    program.model.pinned.difference_update([*plan.parameters, *plan.statistics])
    return [trained_parameters(program.model, plan)]
