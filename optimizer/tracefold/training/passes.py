"""The passes that prepare a model for training: its parameters, its loss and its backward order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from tracefold.autodiff import flow
from tracefold.errors import TracefoldError, suggest
from tracefold.events import Changed, Event, Note
from tracefold.ir.edit import lift_constant, move_initializer, remove_dead
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model
from tracefold.ir.order import ancestors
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
from tracefold.program.passes import Pass
from tracefold.program.program import Program
from tracefold.program.training_view import TrainingView
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import FLOATS, Facts
from tracefold.shapes.text import facts_text
from tracefold.training.parameters.duplicates import find_duplicates, merge_duplicates
from tracefold.training.parameters.names import WeightNames
from tracefold.training.parameters.summary import trained_parameters
from tracefold.training.parameters.ties import tied_readers
from tracefold.training.parameters.weights import float_constants, weights_among
from tracefold.training.plan import TrainingPlan
from tracefold.training.target import target_facts
from tracefold.training.tuning import head
from tracefold.training.tuning.lora import is_factor

_LOSS_OPS = {"mse": "MeanSquaredErrorLoss", "cross-entropy": "SoftmaxCrossEntropyLoss", "bce": "BinaryCrossEntropyLoss"}
_CANDIDATE = "float constant that reaches the loss"
_OPSET_WITH_ATTENTION = 23


class FrozenBeforeQuantized(Note):
    weights: int
    template = (
        "{weights:,} weights stay frozen, as quantized or fused layers follow them; "
        "--lora can train through quantized ones"
    )


class FedNotTrained(Note):
    names: list[str]
    template = "{names} differs between the models and is fed, so it is not trained"


def plan_training(program: Program, options: TrainingOptions) -> Iterator[Event]:
    """Pick the output and the parameters, without changing the model."""
    plan, frozen = _chosen(program.model, options)
    program.keep(plan)
    program.keep(TrainingView())
    if frozen:
        yield FrozenBeforeQuantized(len(frozen))
    fed = {name: binding.values[0] for name, binding in program.bindings.items()}
    if tables := [name for name, weight in fed.items() if weight.dtype in FLOATS and weight.size > 1]:
        yield FedNotTrained(tables)


def parameters_of(model: Model, options: TrainingOptions) -> list[Value]:
    """Return the constants that training would take for parameters, before any is copied or frozen."""
    return _chosen(model, options)[0].parameters


def _chosen(model: Model, options: TrainingOptions) -> tuple[TrainingPlan, set[Value]]:
    """Return a new plan, and the weights that it leaves out as no gradient reaches them."""
    index, trainable = _output_index(model, None if options.head else options.output_name), listed(options.trainable)
    constants = float_constants(model, model.graph.outputs[index])
    weights = weights_among(model, constants)
    chosen, frozen = set(weights), set[Value]()
    if trainable:
        chosen = _match_trainable(trainable, constants, weights, model.label)
    if options.lora is not None:
        chosen = {*(chosen if trainable else ()), *(value for value in constants if _is_added(value, options))}
    elif options.head is not None and not trainable:
        frozen = _before_quantized_layers(model, chosen)
    return TrainingPlan(index, [value for value in constants if value in chosen and value not in frozen]), frozen


def _is_added(value: Value, options: TrainingOptions) -> bool:
    """Return whether --lora or --head has put a constant into the model."""
    is_of_head = options.head is not None and value.name in (head.WEIGHT, head.BIAS)
    return is_of_head or (options.lora is not None and is_factor(value))


def _before_quantized_layers(model: Model, weights: set[Value]) -> set[Value]:
    """Return the weights that no gradient reaches. A new head should not need flags that say so."""
    layers = [node for node in model.graph if node.domain or node.op_type in flow.QUANTIZED]
    operands = [value for node in layers for value in flow.data_inputs(node)]
    behind = ancestors(operands, inputs=flow.data_inputs)
    return weights.intersection([*operands, *(value for node in behind for value in flow.data_inputs(node))])


def _match_trainable(patterns: Sequence[str], constants: list[Value], weights: list[Value], label: str) -> set[Value]:
    """A glob picks among the weights. A full name, or a glob that fits no weight, picks any float constant."""
    all_names = {value: alias_names(value) for value in constants}
    own_names = set(chain(*all_names.values()))
    paths = WeightNames(weights)
    for value in weights:
        all_names[value] += paths.of(value, value.name)
    require_matches("--trainable", patterns, list(chain(*all_names.values())), _CANDIDATE, label)
    chosen: set[Value] = set()
    for pattern in patterns:
        hits = {value for value, names in all_names.items() if any(matches(name, [pattern]) for name in names)}
        if pattern not in own_names and not hits.isdisjoint(weights):
            hits.intersection_update(weights)
        chosen |= hits
    return chosen


def _output_index(model: Model, wanted: str | None) -> int:
    names = [value.name for value in model.graph.outputs]
    if not wanted:
        wanted = next(iter(names), "")
    if wanted not in names:
        raise TracefoldError(f"it has no output {wanted!r}", file=model.label, hint=suggest(wanted, names))
    index = names.index(wanted)
    if ShapeAnalysis(model).declared(model.graph.outputs[index]).dtype not in FLOATS:
        hint = f"Pick a float output with --output-name; the outputs are {', '.join(map(repr, names[:8]))}."
        raise TracefoldError(f"the output {wanted!r} is not a float tensor", file=model.label, hint=hint)
    return index


def append_loss(program: Program, options: TrainingOptions, ties: TieOptions) -> list[Changed]:
    """Add the loss to the logs, merge duplicates, remove dead nodes, and copy parameters that are statistics."""
    model, plan = program.model, program.analysis(TrainingPlan)
    if options.loss != "output":
        program.analysis(TrainingView).loss = _numbered_loss_node(program, options)
    plan.parameters = [value for value in plan.parameters if value.weight]  # Some may have been promoted.
    if not options.legacy_run:
        _merge_duplicates(model, plan, listed(ties.keep_tied) if ties.insert_constants else ["*"])
    removed = remove_dead(model, OpSemantics(model), model.graph)
    plan.own_names = {value: alias_names(value) for value in plan.parameters}
    for value in _copyable(plan):
        separate_statistics(model, program.numbering, value, listed(options.trainable))
    if not removed:
        return []
    return [Changed("dead nodes removed", removed)]


def _merge_duplicates(model: Model, plan: TrainingPlan, patterns: Sequence[str]) -> None:
    """Make one parameter of each set of duplicates that has a trained value and a name that matches."""
    trained = dict.fromkeys(plan.parameters)
    for duplicates in list(find_duplicates(model, float_constants(model, plan.output(model)))):
        stored = [before_identities(value) for value in duplicates.values]
        if any(value in trained for value in stored) and any(
            matches(each.name, patterns) for each in duplicates.values
        ):
            merge_duplicates(model, duplicates)
            plan.merged.setdefault(stored[0], []).extend(copy.name for copy in duplicates.copies)
            trained[stored[0]] = None
    plan.parameters = [value for value in trained if value.use_count]


def _numbered_loss_node(program: Program, options: TrainingOptions) -> Node:
    """Return the one node that logs show for the loss. It is in no graph: the step spells the loss out."""
    target, loss = Value("target"), Value("loss")
    node = Node(_LOSS_OPS[options.loss], [None, target], [loss], name="loss")
    program.numbering.value(target)
    program.numbering.value(loss)
    program.numbering.node(node)
    return node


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
    require_matches("--freeze", freeze, known, _CANDIDATE, model.label)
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


def find_backward_order(program: Program, options: TrainingOptions) -> list[Changed]:
    """After folding, drop the parameters that were in dead branches, and find the nodes that gradients pass."""
    model, plan, shapes = program.model, program.analysis(TrainingPlan), program.shapes()
    output = plan.output(model)
    dropped = _drop_unreachable_parameters(model, plan, shapes.semantics)
    if not plan.parameters:
        hint = "Freeze less." if options.freeze else "Name the constants to train with --trainable."
        raise TracefoldError(f"no parameter reaches the output {output.name!r}", file=model.label, hint=hint)
    nodes, view = list(model.graph), program.analysis(TrainingView)
    view.parameters = plan.parameters
    view.backward = flow.backward_order(nodes, flow.varying_values(shapes, nodes, plan.parameters), [output])
    if view.loss is not None:
        _connect_loss(program, options, view.loss, shapes[output])
    if not dropped:
        return []
    return [Changed("parameters dropped", dropped)]


def fuse_attention(program: Program, fold: Pass, options: TrainingOptions) -> Iterator[Event]:
    """Fold the inference model with the rules that the step had to do without."""
    if program.model.opset >= _OPSET_WITH_ATTENTION:
        yield from fold.run(program)
        yield from find_backward_order(program, options)


def release_parameters(program: Program) -> list[Event]:
    """Tell what is trained, and let later passes treat it as any other constant."""
    plan = program.analysis(TrainingPlan)
    program.model.pinned.difference_update([*plan.parameters, *plan.statistics])
    return [trained_parameters(program.model, plan)]


def _drop_unreachable_parameters(model: Model, plan: TrainingPlan, semantics: OpSemantics) -> int:
    before = len(plan.parameters)
    model.pinned.difference_update(plan.parameters)
    reaching = set(float_constants(model, plan.output(model)))
    plan.parameters = [value for value in plan.parameters if value in reaching]
    remove_dead(model, semantics, model.graph)
    model.pinned.update(plan.parameters)
    return before - len(plan.parameters)


def _connect_loss(program: Program, options: TrainingOptions, loss: Node, facts: Facts) -> None:
    output, target = program.analysis(TrainingPlan).output(program.model), loss.inputs[1]
    assert target is not None
    if options.loss == "cross-entropy" and facts.shape == ():
        cause = f"cross-entropy needs an axis of classes, and {output.name!r} is {facts_text(facts)}"
        raise TracefoldError(cause, file=program.model.label, hint="Choose another --loss or --output-name.")
    _check_label_axes(program, options, output, facts)
    loss.stop_reading()  # It names its inputs without becoming a reader that passes would see.
    loss.inputs = (output, target)
    view = program.analysis(TrainingView)
    view.backward.insert(0, loss)
    view.added = {target: target_facts(options, facts), loss.outputs[0]: Facts(facts.dtype, ())}


def _check_label_axes(program: Program, options: TrainingOptions, output: Value, facts: Facts) -> None:
    described = f"{output.name!r} is {facts_text(facts)}"
    rank = None if facts.shape is None else len(facts.shape)
    if options.class_axis != -1 and (rank is None or not -rank <= options.class_axis < rank):
        cause = f"--class-axis {options.class_axis} names no axis: {described}"
        raise TracefoldError(cause, file=program.model.label, hint="Count the axes from 0.")
    if options.shift_labels and rank is not None and rank < 3:
        cause = f"--shift-labels needs [examples, positions, classes], and {described}"
        raise TracefoldError(cause, file=program.model.label, hint="Leave it out.")
