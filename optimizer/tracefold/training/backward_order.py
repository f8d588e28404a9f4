"""The passes that give a model a loss, and find the nodes that its gradient flows through."""

from __future__ import annotations

from collections.abc import Iterator

from tracefold.autodiff import flow
from tracefold.errors import TracefoldError
from tracefold.events import Changed, Event
from tracefold.ir.edit import remove_dead
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model
from tracefold.ir.semantics import OpSemantics
from tracefold.options.training import TrainingOptions
from tracefold.program.passes import Pass
from tracefold.program.program import Program
from tracefold.program.training_view import TrainingView
from tracefold.shapes.facts import Facts
from tracefold.shapes.text import facts_text
from tracefold.training.parameters.weights import float_constants
from tracefold.training.plan import TrainingPlan
from tracefold.training.target import target_facts

_LOSS_OPS = {"mse": "MeanSquaredErrorLoss", "cross-entropy": "SoftmaxCrossEntropyLoss", "bce": "BinaryCrossEntropyLoss"}
_OPSET_WITH_ATTENTION = 23


def append_loss(program: Program, options: TrainingOptions) -> list[Event]:
    """Add the one node that logs show for the loss. It is in no graph: the step spells the loss out."""
    target, loss = Value("target"), Value("loss")
    node = program.analysis(TrainingView).loss = Node(_LOSS_OPS[options.loss], [None, target], [loss], name="loss")
    program.numbering.value(target)
    program.numbering.value(loss)
    program.numbering.node(node)
    return []


def find_backward_order(program: Program, options: TrainingOptions) -> list[Changed]:
    """After folding, drop the parameters that were in dead branches, and find the nodes that gradients pass."""
    model, plan, shapes = program.model, program.analysis(TrainingPlan), program.shapes()
    output = plan.output(model)
    dropped = _drop_unreachable_parameters(model, plan, shapes.semantics)
    if not plan.parameters:
        hint = "Freeze less." if options.freeze else "Name the constants to train with --trainable."
        if output.producer is not None and output.producer.domain == "ai.onnx.ml":
            hint = "Ops such as LinearClassifier hold their numbers as attributes, which cannot be trained."
        raise TracefoldError(f"no parameter reaches the output {output.name!r}", file=model.label, hint=hint)
    nodes, view = list(model.graph), program.analysis(TrainingView)
    view.parameters = plan.parameters
    view.backward = flow.backward_order(nodes, flow.varying_values(shapes, nodes, plan.parameters), [output])
    if view.loss is not None:
        _connect_loss(program, options, view.loss, shapes[output])
    return [Changed("parameters dropped", dropped)] if dropped else []


def fuse_attention(program: Program, fold: Pass, options: TrainingOptions) -> Iterator[Event]:
    """Fold the inference model with the rules that the step had to do without."""
    if program.model.opset >= _OPSET_WITH_ATTENTION:
        yield from fold.run(program)
        yield from find_backward_order(program, options)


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
