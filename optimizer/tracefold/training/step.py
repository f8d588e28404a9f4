"""Builds one training step as a model of its own: forward, loss, backward and update."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tracefold.errors import TracefoldError
from tracefold.graph.edit import make_input, remove_dead
from tracefold.graph.numbering import Numbering
from tracefold.graph.query import name_of, use_count
from tracefold.graph.schemas import Standard
from tracefold.graph.shapes.dims import Dim, static
from tracefold.graph.shapes.facts import FLOATS, Facts, UnknownError, known
from tracefold.graph.shapes.infer import Shapes
from tracefold.options import Options
from tracefold.passes.fold import fold
from tracefold.passes.workspace import Settings
from tracefold.programs.signature import Signature
from tracefold.storage.blocks import Array
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.model import Model, weight_of
from tracefold.storage.skeleton import Skeleton
from tracefold.storage.weights import Weight
from tracefold.training import flow, optimizers
from tracefold.training import gradients as gradients  # Importing them registers the rules.
from tracefold.training.advice import blocking_node, freezing_advice
from tracefold.training.captures import pass_outer_values_as_states
from tracefold.training.engine import backpropagate
from tracefold.training.gradients.elementwise import STAIRCASES
from tracefold.training.logits import OutputKind, expose_logits
from tracefold.training.losses import LOSSES, shape_guard
from tracefold.training.lower import lower
from tracefold.training.misjudged import hide_misjudged_sizes
from tracefold.training.noise import Noise, feed_noise
from tracefold.training.plan import Plan, target_facts
from tracefold.training.probe import settle_types
from tracefold.training.tape import NoGradientError, Tape, Value
from tracefold.training.upgrade import upgrade

FORMAT_VERSION = 1
_MOST_LOWERINGS = 8  # Bodies use other ops that have bodies, but not without end.


@dataclass
class Step:
    skeleton: Skeleton
    digest: str
    state: dict[str, Array | Weight]
    names: dict[str, Any]  # of `target`, `learning_rate` and `loss`, and under `outputs` each state input's output
    options: Options
    output: str  # of the model
    output_kind: OutputKind
    noise: Noise
    classes: int | None  # the size of the output's last axis
    gradients: dict[str, str]  # parameter -> the value inside the step that is its gradient
    is_smooth: bool  # false if the loss may jump as the parameters change
    notes: list[str]

    def data_inputs(self) -> list[onnx.ValueInfoProto]:
        """Return the inputs that training data is for."""
        ours = {*self.state, *self.noise.inputs, self.names["learning_rate"]}
        return [info for info in self.skeleton.proto.graph.input if info.name not in ours]

    def arrays(self) -> Iterator[tuple[str, Array]]:
        """Yield the initial state by name, for reading only."""
        return ((name, value.numpy() if isinstance(value, Weight) else value) for name, value in self.state.items())


def build_step(plan: Plan, numbering: Numbering, fed_noise: bool = False) -> Step:
    """With `fed_noise`, random nodes read their randomness from further inputs, which makes a run repeatable."""
    try:
        return _build_step(plan, numbering, fed_noise)
    except UnknownError as error:
        cause = "its training step needs a type or a shape that neither tracefold nor onnxruntime can infer"
        hint = "Declare the types of what its custom ops give, or export it with standard ops."
        raise TracefoldError(cause, file=plan.model.label, hint=hint) from error


def _build_step(plan: Plan, numbering: Numbering, fed_noise: bool) -> Step:
    options = plan.options
    labels = {name_of(value): numbering.label(node) for node in plan.model.graph for value in node.outputs}
    state: dict[str, Array | Weight] = {name_of(value): known(weight_of(value)) for value in plan.parameters}
    forward = _forward(plan)
    ending = expose_logits(forward, options.loss)
    model = upgrade(forward)
    parameters = [value for value in model.graph.inputs if value.name in state]
    noise = feed_noise(model) if fed_noise else Noise()
    settings = Settings(skip_rules=options.skipped_rules)

    def label(node: ir.Node) -> str:
        return next((labels[name_of(value)] for value in node.outputs if value.name in labels), node.op_type)

    try:
        shapes = (
            Shapes(model).infer_all() if model.opset == plan.model.opset and options.fold else fold(model, settings)[1]
        )
        if settle_types(shapes, parameters, state):
            shapes = fold(model, settings)[1]
        for _ in range(_MOST_LOWERINGS):
            if not lower(shapes, parameters, labels):
                break
            shapes = fold(model, settings)[1]
        builder = _StepBuilder(shapes, options, state)
        output = model.graph.outputs.pop()
        loss = builder.loss(output)
        builder.b.move_into(model.graph)
        is_smooth = _is_smooth(shapes, parameters)
        found = backpropagate(builder.b, list(model.graph), [(loss, builder.b.like(loss, 1))], parameters, label)
        for parameter in parameters:
            if parameter not in found:
                raise NoGradientError("its result does not vary smoothly", blocking_node(shapes, parameter, loss))
    except NoGradientError as error:
        if error.node is None:
            cause = "a parameter has no effect on the loss"
            unused = " ".join(f"--freeze {name_of(value)!r}" for value in parameters if value not in found)
            raise TracefoldError(cause, file=model.label, hint=f"Leave it out with {unused}.") from error
        named = f" ({error.node.name!r})" if error.node.name else ""
        cause = f"{label(error.node)}{named} lies on the way to the loss and has no gradient: {error}"
        spellings = {name_of(value): plan.spellings[value] for value in plan.parameters}
        hint = freezing_advice(error.node, parameters, spellings)
        raise TracefoldError(cause, file=model.label, hint=hint) from error

    builder.finish(loss, {parameter: found[parameter] for parameter in parameters})
    folded = fold(model, settings)[1]
    hide_misjudged_sizes(folded, parameters[0])
    pass_outer_values_as_states(folded)
    gradient_names = builder.release_gradients()
    [last] = (shapes[output].shape or [None])[-1:]
    return Step(
        skeleton=encode(model),
        digest=Signature(model).program(),
        state=state,
        names=builder.names,
        options=options,
        output=name_of(plan.output),
        output_kind=ending.kind,
        noise=noise,
        classes=last if isinstance(last, int) else None,
        gradients=gradient_names,
        is_smooth=is_smooth,
        notes=[ending.note] if ending.note else [],
    )


def _is_smooth(shapes: Shapes, parameters: list[Value]) -> bool:
    """Return whether nothing that the parameters decide is rounded, compared or picked by rank."""
    nodes = list(shapes.model.graph)
    varying = flow.varying_values(shapes, nodes, parameters)
    for node in nodes:
        if not varying.isdisjoint(flow.data_inputs(node)):
            rounds = node.op_type in STAIRCASES or node.op_type == "Mod"
            if rounds or any(use_count(value) and value not in varying for value in node.outputs):
                return False
    return True


def _forward(plan: Plan) -> Model:
    """Return a copy of the model that computes only the chosen output, with its parameters as inputs."""
    model = decode(encode(plan.model), plan.model.label)
    graph, header = model.graph, model.header
    output = graph.outputs[plan.output_index]
    graph.outputs[:] = [output]
    header.ir_version = max(header.ir_version, 4)
    for name in ("training_info", "metadata_props", "doc_string"):
        header.ClearField(name)
    header.metadata_props.add(key="tracefold.step", value=str(FORMAT_VERSION))
    model.pinned.clear()
    model.graph_headers.pop(graph)
    for parameter in plan.parameters:
        value = graph.initializers[name_of(parameter)]
        weight = known(weight_of(value))
        make_input(model, value)
        model.declare(value, weight.dtype, weight.dims)
    remove_dead(model, Standard(model), graph)
    shapes = Shapes(model)
    for value in [value for value in model.declared if value.graph is graph and not value.is_graph_input()]:
        declared = shapes.declared(value)  # A stale shape would mislead onnxruntime's planning.
        if declared.dtype:
            model.declare(value, declared.dtype, None)
    return model


class _StepBuilder:
    """Adds the inputs and outputs that make a forward graph a step."""

    def __init__(self, shapes: Shapes, options: Options, state: dict[str, Array | Weight]) -> None:
        self.b, self.model, self.options, self.state = Tape(shapes), shapes.model, options, state
        inputs = list(self.model.graph.inputs)
        self.names: dict[str, Any] = {"target": None, "learning_rate": None, "loss": None, "outputs": {}}
        self._taken = set(map(name_of, inputs))
        self._own_inputs = [value for value in inputs if value.name not in state]
        self._state_inputs = [value for value in inputs if value.name in state]
        self._target: tuple[Value, Value] | None = None  # the output, and what it is compared with
        self._gradient_outputs: dict[str, int] = {}

    def _claim(self, name: str) -> str:
        stem, suffix = name, 0
        while name in self._taken:
            suffix += 1
            name = f"{stem}_{suffix}"
        self._taken.add(name)
        return name

    def _declare(self, value: Value, facts: Facts) -> Value:
        def written(size: Dim) -> int | str | None:
            return size if isinstance(size, int) else self.b.shapes.axis_name(size)

        self.b.shapes[value] = Facts(facts.dtype, facts.shape)
        return self.model.declare(value, facts.dtype, None if facts.shape is None else list(map(written, facts.shape)))

    def _input(self, name: str, facts: Facts) -> Value:
        value = self._declare(Value(name=self._claim(name)), facts)
        self.names[name] = value.name
        self._own_inputs.append(value)
        self.model.graph.inputs.append(value)
        return value

    def _new_state(self, name: str, like: Value) -> Value:
        facts = self.b.shapes[like]
        value = self._declare(Value(name=self._claim(name)), facts)
        self.state[name_of(value)] = np.broadcast_to(np.zeros((), facts.dtype.numpy()), known(static(facts.shape)))
        self._state_inputs.append(value)
        return value

    def _output(self, name: str, value: Value, facts: Facts) -> str:
        passed = self.b.Identity(value)
        passed.name = self._claim(name)
        self.model.graph.outputs.append(self._declare(passed, facts))
        return name_of(passed)

    def loss(self, output: Value) -> Value:
        b, kind = self.b, self.options.loss
        if b.shapes[output].dtype not in FLOATS:
            cause = f"the output {output.name!r} is declared as a float tensor, but its nodes do not give one"
            raise TracefoldError(cause, file=self.model.label, hint="Check the model with onnx.checker.")
        wide = b.widened(output)
        if kind == "output":
            return b.ReduceMean(wide, keepdims=0)
        target = self._input("target", target_facts(kind, b.shapes[output]))
        self._target = (wide, target)
        return LOSSES[kind](b, wide, target)

    def finish(self, loss: Value, found: dict[Value, Value]) -> None:
        b, options, graph = self.b, self.options, self.model.graph
        unclipped = found
        if self._target is not None and static(b.shapes[self._target[0]].shape) is None:
            loss = b.Add(loss, shape_guard(b, options.loss, *self._target))
        self.names["loss"] = self._output("loss", loss, Facts(b.dtype(loss), ()))
        if options.clip_norm is not None:
            found = optimizers.clipped(b, found, options.clip_norm)
        if options.optimizer == "none":
            results, suffix = found, "grad"
        else:
            baked = b.const(options.step_size(0), np.float32)
            rate = baked if options.promote is False else self._input("learning_rate", b.shapes[baked])
            results, suffix = optimizers.update(b, found, rate, options, self._new_state), "next"
        for value in self._state_inputs:
            self.names["outputs"][value.name] = self._output(f"{value.name}.{suffix}", results[value], b.shapes[value])
        self._hold_gradients(unclipped, are_outputs=results is unclipped)
        b.move_into(graph)
        graph.inputs[:] = [*self._own_inputs, *self._state_inputs]

    def _hold_gradients(self, found: dict[Value, Value], are_outputs: bool) -> None:
        """Keep the gradients among the outputs while the step is folded, so that they can be checked afterwards."""
        outputs = self.model.graph.outputs
        for index, (parameter, gradient) in enumerate(found.items()):
            self._gradient_outputs[name_of(parameter)] = 1 + index if are_outputs else len(outputs)
            if not are_outputs:
                name = self.model.fresh_name(f"{parameter.name}.gradient")
                self._output(name, gradient, Facts(self.b.dtype(parameter)))

    def release_gradients(self) -> dict[str, str]:
        """Take the gradients that were only held out of the outputs. Return each one's name in the step."""
        graph, names = self.model.graph, {}
        real = 1 + len(self.names["outputs"])
        for parameter, index in self._gradient_outputs.items():
            value = graph.outputs[index]
            while index >= real and (node := value.producer()) is not None and node.op_type == "Identity":
                value = known(node.inputs[0])  # Two parameters have one gradient.
            names[parameter] = name_of(value)
        for value in graph.outputs[real:]:
            self.model.declared.pop(value, None)
        graph.outputs[:] = graph.outputs[:real]
        remove_dead(self.model, Standard(self.model), graph)
        return names
