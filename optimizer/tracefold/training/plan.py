"""Prepares a model for training: the output to learn, the parameters, the loss node and the backward order."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import chain

import onnx_ir as ir

from tracefold.dump.text import facts_text
from tracefold.errors import TracefoldError, suggest
from tracefold.graph.edit import lift_constant, move_initializer, remove_dead
from tracefold.graph.numbering import Numbering
from tracefold.graph.query import matches, name_of, require_matches
from tracefold.graph.schemas import Standard
from tracefold.graph.shapes.facts import FLOATS, DataType, Facts
from tracefold.graph.shapes.infer import Shapes
from tracefold.options import Loss, Options, listed
from tracefold.passes.insert_constants import Copy, aliases, insert_constants, separate_statistics
from tracefold.storage.model import Model, weight_of
from tracefold.training import flow
from tracefold.training.names import ModuleSize, WeightNames, sizes_by_module
from tracefold.training.parameters import float_constants, weights_among

_LOSS_OPS = {"mse": "MeanSquaredErrorLoss", "cross-entropy": "SoftmaxCrossEntropyLoss", "bce": "BinaryCrossEntropyLoss"}


@dataclass
class Plan:
    model: Model
    options: Options
    output_index: int
    parameters: list[ir.Value]
    loss: ir.Node | None = None  # Only the logs show it; the step spells it out in standard ops.
    copies: list[Copy] = field(default_factory=list)
    spellings: dict[ir.Value, list[str]] = field(default_factory=dict)  # all the names that globs are tried on
    modules: dict[ir.Value, str] = field(default_factory=dict)

    @property
    def sizes(self) -> list[ModuleSize]:
        return sizes_by_module({value: self.modules[value] for value in self.parameters})

    @property
    def untied(self) -> list[str]:
        """Return the shared constants that now train apart from a copy."""
        trained, names = set(self.parameters), []
        for copy, original in reversed(self.copies):
            # Exporters store the zeros and ones of all new layers as one, which is no tie.
            is_coincidence = ".copy" not in name_of(copy) and _is_uniform(original)
            if (copy in trained or original in trained) and not is_coincidence:
                names.append(name_of(original))
        return list(dict.fromkeys(names))

    @property
    def output(self) -> ir.Value:
        return self.model.graph.outputs[self.output_index]


def _is_uniform(value: ir.Value) -> bool:
    weight = weight_of(value)
    return weight is not None and bool((weight.numpy() == weight.numpy().flat[0]).all())


def choose(model: Model, options: Options) -> Plan:
    """Pick the output and the parameters, without changing the model."""
    names = [name_of(value) for value in model.graph.outputs]
    wanted = options.output_name or next(iter(names), "")
    if wanted not in names:
        raise TracefoldError(f"it has no output {wanted!r}", file=model.label, hint=suggest(wanted, names))
    output = model.graph.outputs[names.index(wanted)]
    declared = Shapes(model).declared(output)
    if declared.dtype not in FLOATS:
        hint = f"Pick a float output with --output-name; the outputs are {', '.join(map(repr, names[:8]))}."
        raise TracefoldError(f"the output {wanted!r} is not a float tensor", file=model.label, hint=hint)

    candidates = {value: [name_of(alias) for alias in aliases(value)] for value in float_constants(model, output)}
    own_names = set(chain(*candidates.values()))
    weights = weights_among(model, list(candidates))
    paths = WeightNames(model, weights)
    for value in weights:
        candidates[value] += paths.of(value)
    trainable, known = listed(options.trainable), list(chain(*candidates.values()))
    require_matches("--trainable", trainable, known, "float constant that reaches the loss", model.label)
    chosen = set() if trainable else set(weights)
    for pattern in trainable:
        # A glob picks among the weights. A full name, or a glob that fits no weight, picks any float constant.
        hits = {value for value, spellings in candidates.items() if any(matches(n, [pattern]) for n in spellings)}
        chosen |= hits if pattern in own_names else hits.intersection(weights) or hits
    return Plan(model, options, names.index(wanted), [value for value in candidates if value in chosen])


def prepare(plan: Plan, numbering: Numbering) -> None:
    """Append the loss, split shared parameters, and pin the parameters so that nothing folds through them."""
    model, options = plan.model, plan.options
    if options.loss != "output":
        target, loss = ir.Value(name="target"), ir.Value(name="loss")
        plan.loss = ir.Node("", _LOSS_OPS[options.loss], [None, target], outputs=[loss], name="loss")
        numbering.value(target), numbering.value(loss), numbering.node(plan.loss)
    remove_dead(model, Standard(model), model.graph)
    chosen = [value for value in plan.parameters if weight_of(value) is not None]  # Some may have been promoted.
    spellings = {value: [name_of(alias) for alias in aliases(value)] for value in chosen}
    freeze, trainable = listed(options.freeze), listed(options.trainable)
    fixed = [value for value in chosen if not value.is_graph_input()]  # A copy could not be overridden.
    for value in fixed:
        separate_statistics(model, numbering, value, trainable)
    if options.inserts:
        plan.copies = insert_constants(Shapes(model).infer_all(), numbering, fixed, listed(options.keep_tied))
    originals = {value: value for value in chosen} | dict(plan.copies)

    reaching = float_constants(model, plan.output)
    paths = WeightNames(model, reaching)
    for value in reaching:
        own = [name_of(alias) for alias in aliases(value)]
        if value in originals and own[0] not in spellings[originals[value]]:
            own.append(own[0].rpartition(".copy")[0])
        plan.spellings[value] = [*own, *paths.of(value)]
        plan.modules[value] = paths.module(value)
    known = list(chain(*plan.spellings.values(), *spellings.values()))
    require_matches("--freeze", freeze, known, "float constant that reaches the loss", model.label)
    plan.parameters = [
        value
        for value in reaching
        if value in originals
        and not any(matches(name, freeze) for name in plan.spellings[value])
        and (not trainable or any(matches(name, trainable) for name in plan.spellings[value]))
    ]
    plan.parameters.sort(key=numbering.value)
    for value in plan.parameters:
        lift_constant(model, value)
        if value.graph is not None and value.graph is not model.graph and not value.is_graph_output():
            move_initializer(model, value, model.graph)
    model.pinned.update(plan.parameters)


def finish(plan: Plan, shapes: Shapes) -> tuple[list[ir.Node], dict[ir.Value, Facts]]:
    """After folding, drop the parameters that were in dead branches. Return the backward order and the loss's facts."""
    model = plan.model
    model.pinned.difference_update(plan.parameters)
    reaching = set(float_constants(model, plan.output))
    plan.parameters = [value for value in plan.parameters if value in reaching]
    remove_dead(model, shapes.standard, model.graph)
    model.pinned.update(plan.parameters)
    if not plan.parameters:
        hint = "Freeze less." if plan.options.freeze else "Name the constants to train with --trainable."
        raise TracefoldError(f"no parameter reaches the output {plan.output.name!r}", file=model.label, hint=hint)
    nodes = list(model.graph)
    backward = flow.backward_order(nodes, flow.varying_values(shapes, nodes, plan.parameters), [plan.output])
    if plan.loss is None:
        return backward, {}
    target, facts = plan.loss.inputs[1], shapes[plan.output]
    assert target is not None
    plan.loss._inputs = (plan.output, target)  # without becoming a reader that passes would see
    if plan.options.loss == "cross-entropy" and facts.shape == ():
        cause = f"cross-entropy needs an axis of classes, and {plan.output.name!r} is {facts_text(facts)}"
        raise TracefoldError(cause, file=model.label, hint="Choose another --loss or --output-name.")
    added = {target: target_facts(plan.options.loss, facts), plan.loss.outputs[0]: Facts(facts.dtype, ())}
    return [plan.loss, *backward], added


def target_facts(loss: Loss, output: Facts) -> Facts:
    """Return the type and shape of the target that a loss compares with an output."""
    if loss == "cross-entropy":
        return Facts(DataType.INT64, output.shape and output.shape[:-1])
    return Facts(output.dtype, output.shape)
