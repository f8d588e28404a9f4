"""Chooses the output that the loss reads, and the constants that are trained."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from tracefold.autodiff import flow
from tracefold.autodiff import gradients as gradient_rules  # noqa: F401 - importing them registers them
from tracefold.autodiff.registry import LOWERINGS, rule_name
from tracefold.events import Event, Note
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model
from tracefold.ir.order import ancestors
from tracefold.ir.query import matches, require_matches
from tracefold.options import listed
from tracefold.options.training import TrainingOptions
from tracefold.passes.ties.insertion import (
    alias_names,
)
from tracefold.program.program import Program
from tracefold.program.training_view import TrainingView
from tracefold.shapes.facts import FLOATS
from tracefold.training.parameters.names import WeightNames
from tracefold.training.parameters.output import chosen_output
from tracefold.training.parameters.weights import float_constants, weights_among
from tracefold.training.plan import TrainingPlan
from tracefold.training.tuning import head
from tracefold.training.tuning.lora import is_factor

CANDIDATE = "float constant that reaches the loss"  # what errors say that a glob has to match


class FrozenBeforeQuantized(Note):
    weights: int
    template = (
        "{weights:,} weights stay frozen, as quantized or custom layers follow them; "
        "--lora can train through quantized ones"
    )


class HeadFrozen(Note):
    template = "--lora leaves the head that the model has as it is; add --trainable 'head.*' to train it too"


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
    if options.lora is not None and not matches(head.WEIGHT, listed(options.freeze)):
        untrained = set(float_constants(program.model, plan.output(program.model))).difference(plan.parameters)
        if any(value.name == head.WEIGHT for value in untrained):
            yield HeadFrozen()
    fed = {name: binding.values[0] for name, binding in program.bindings.items()}
    if tables := [name for name, weight in fed.items() if weight.dtype in FLOATS and weight.size > 1]:
        yield FedNotTrained(tables)


def parameters_of(model: Model, options: TrainingOptions) -> list[Value]:
    """Return the constants that training would take for parameters, before any is copied or frozen."""
    return _chosen(model, options)[0].parameters


def _chosen(model: Model, options: TrainingOptions) -> tuple[TrainingPlan, set[Value]]:
    """Return a new plan, and the weights that it leaves out as no gradient reaches them."""
    output, trainable = chosen_output(model, None if options.head else options.output_name), listed(options.trainable)
    index, constants = model.graph.outputs.index(output), float_constants(model, output)
    weights = weights_among(model, constants)
    chosen, frozen = set(weights), set[Value]()
    if trainable:
        chosen = _match_trainable(trainable, constants, weights, model.label)
    if options.lora is not None:
        chosen = {*(chosen if trainable else ()), *(value for value in constants if _is_added(value, options))}
    elif options.head is not None and not trainable:
        frozen = _before_opaque_layers(model, chosen, options.legacy_run)
    return TrainingPlan(index, [value for value in constants if value in chosen and value not in frozen]), frozen


def _is_added(value: Value, options: TrainingOptions) -> bool:
    """Return whether --lora or --head has put a constant into the model."""
    is_of_head = options.head is not None and value.name in (head.WEIGHT, head.BIAS)
    return is_of_head or (options.lora is not None and is_factor(value))


def _before_opaque_layers(model: Model, weights: set[Value], is_legacy: bool) -> set[Value]:
    """Return the weights that no gradient reaches. A new head should not need flags that say so."""
    layers = [node for node in model.graph if _is_opaque(node, is_legacy)]
    operands = [value for node in layers for value in flow.data_inputs(node)]
    behind = ancestors(operands, inputs=flow.data_inputs)
    return weights.intersection([*operands, *(value for node in behind for value in flow.data_inputs(node))])


def _is_opaque(node: Node, is_legacy: bool) -> bool:
    """Return whether a node is quantized or unknown. The runs of old checkpoints trained through no fused op."""
    if node.domain or node.op_type == "SimplifiedLayerNormalization":
        return is_legacy or rule_name(node) not in LOWERINGS
    return node.op_type in flow.QUANTIZED


def _match_trainable(patterns: Sequence[str], constants: list[Value], weights: list[Value], label: str) -> set[Value]:
    """Return the constants that --trainable names.

    A glob picks among the weights. A full name, or a glob that fits no weight, picks any float constant.
    """
    all_names = {value: alias_names(value) for value in constants}
    own_names = set(chain(*all_names.values()))
    paths = WeightNames(weights)
    for value in weights:
        all_names[value] += paths.of(value, value.name)
    require_matches("--trainable", patterns, list(chain(*all_names.values())), CANDIDATE, label)
    chosen: set[Value] = set()
    for pattern in patterns:
        hits = {value for value, names in all_names.items() if any(matches(name, [pattern]) for name in names)}
        if pattern not in own_names and not hits.isdisjoint(weights):
            hits.intersection_update(weights)
        chosen |= hits
    return chosen
