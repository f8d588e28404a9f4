"""The inputs and outputs that make a forward graph a step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.errors import TracefoldError, present
from tracefold.ir.edit import remove_dead
from tracefold.ir.graph import Value
from tracefold.ir.model import unused_name
from tracefold.ir.query import before_identities, name_of
from tracefold.ir.semantics import OpSemantics
from tracefold.options.training import TrainingOptions
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.dims import static, unknown
from tracefold.shapes.facts import FLOATS, Facts
from tracefold.training.records import StepNames
from tracefold.training.step import optimizers
from tracefold.training.step.losses import loss_of, shape_guard
from tracefold.training.step.padding import masked_labels, padding_mask
from tracefold.training.target import target_facts
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight


class StepInterface:
    """A builder of a step's target, loss, learning rate and state, which keeps track of their names."""

    def __init__(self, shapes: ShapeAnalysis, options: TrainingOptions, state: dict[str, Weight]) -> None:
        self.b, self.model, self.options, self.state = GradientBuilder(shapes), shapes.model, options, state
        self.b.passes_quantizers = options.lora is not None
        inputs = list(self.model.graph.inputs)
        self.names = StepNames(target=None, learning_rate=None, loss="", outputs={})
        self._taken = set(map(name_of, inputs))
        self._own_inputs = [value for value in inputs if value.name not in state]
        self._state_inputs = [value for value in inputs if value.name in state]
        self._target: tuple[Value, Value] | None = None  # the output, and what it is compared with
        self.moments: dict[str, list[str]] = {}  # parameter -> the optimizer's state for it
        self.step_count: str | None = None
        self.mask: str | None = None  # the input that takes padded positions out of the loss
        self.class_weights: str | None = None  # the input that has them
        self._gradient_outputs: dict[str, int] = {}  # parameter -> the index of the output that is its gradient

    def _unique_name(self, name: str) -> str:
        name = unused_name(name, self._taken)
        self._taken.add(name)
        return name

    def _declare(self, value: Value, facts: Facts) -> Value:
        self.b.shapes[value] = Facts(facts.dtype, facts.shape)
        return self.model.declare(value, facts.dtype, self.b.shapes.as_declared(facts.shape))

    def _input(self, name: str, facts: Facts) -> Value:
        value = self._declare(Value(self._unique_name(name)), facts)
        self._own_inputs.append(value)
        self.model.graph.add_input(value)
        return value

    def _new_state(self, name: str, like: Value) -> Value:
        facts = self.b.shapes[like]
        value = self._declare(Value(self._unique_name(name)), facts)
        zeros = bytes(present(facts.nbytes))  # The system gives them no memory until they are written.
        self.state[value.name] = Weight(facts.dtype, tuple(present(static(facts.shape))), zeros)
        self._state_inputs.append(value)
        if name == "step":
            self.step_count = value.name
        else:
            self.moments.setdefault(name.rpartition(".")[0], []).append(value.name)
        return value

    def _output(self, name: str, value: Value, facts: Facts) -> str:
        passed = self.b.Identity(value)
        passed.name = self._unique_name(name)
        self.model.graph.add_output(self._declare(passed, facts))
        return passed.name

    def loss(self, output: Value) -> Value:
        b, kind = self.b, self.options.loss
        if b.shapes[output].dtype not in FLOATS:
            cause = f"the output {output.name!r} is declared as a float tensor, but its nodes do not give one"
            raise TracefoldError(cause, file=self.model.label, hint="Check the model with onnx.checker.")
        wide = b.widened(output)
        if kind == "output":
            return b.ReduceMean(wide, keepdims=0)
        target = self._input("target", target_facts(self.options, b.shapes[output]))
        self._target, self.names = (wide, target), replace(self.names, target=target.name)
        if self.options.has_class_indices and not self.options.learn_padding:
            mask = padding_mask(b.shapes, target, bool(self.options.shift_labels))
            if mask is not None:
                self.mask, target = mask.name, masked_labels(b, target, mask, bool(self.options.shift_labels))
        weights = None
        if self.options.class_weights:
            weights = self._input("class_weights", Facts(DataType.FLOAT, (unknown(),)))
            self.class_weights = weights.name
        return loss_of(b, self.options, wide, target, weights)

    def finish(
        self, loss: Value, gradients: dict[Value, Value], statistics: dict[Value, Value], has_constant_rate: bool
    ) -> None:
        """Add the outputs: the loss, then the next state or, without an optimizer, the gradients."""
        options, graph = self.options, self.model.graph
        self._output_loss(loss)
        clipped = gradients
        if options.clip_norm is not None:
            clipped = optimizers.clipped(self.b, gradients, options.clip_norm)
        if options.optimizer == "none":
            self._output_state(clipped, "grad")
        else:
            rate = self._learning_rate(has_constant_rate)
            next_state = optimizers.update(self.b, clipped, rate, options, self._new_state)
            self._output_state(next_state | statistics, "next")
        if options.optimizer == "none" and options.clip_norm is None:  # The gradients follow the loss already.
            self._gradient_outputs = {parameter.name: index for index, parameter in enumerate(gradients, start=1)}
        else:
            self._hold_gradients(gradients)
        graph.set_inputs([*self._own_inputs, *self._state_inputs])

    def _output_loss(self, loss: Value) -> None:
        b = self.b
        if self._target is not None:
            output, target = self._target
            if static(b.shapes[output].shape) is None:
                loss = b.Add(loss, shape_guard(b, self.options, output, target))
        self.names = replace(self.names, loss=self._output("loss", loss, Facts(b.dtype(loss), ())))

    def _learning_rate(self, is_constant: bool) -> Value:
        """Return the step size: an input, or a constant."""
        rate = self.b.const(self.options.step_size(0), np.float32)
        if not is_constant:
            rate = self._input("learning_rate", self.b.shapes[rate])
            self.names = replace(self.names, learning_rate=rate.name)
        return rate

    def _output_state(self, results: dict[Value, Value], suffix: str) -> None:
        """Add an output for each state input."""
        for value in self._state_inputs:
            name = f"{value.name}.{suffix}"
            self.names.outputs[value.name] = self._output(name, results[value], self.b.shapes[value])

    def _hold_gradients(self, gradients: dict[Value, Value]) -> None:
        """Keep the gradients among the outputs while the step is folded, so that they can be checked afterwards."""
        for parameter, gradient in gradients.items():
            self._gradient_outputs[parameter.name] = self.hold(gradient, f"{parameter.name}.gradient")

    def hold(self, value: Value, name: str) -> int:
        """Keep a value through folding, as an output until `release_gradients`. Return its index."""
        self._output(self.model.fresh_name(name), value, Facts(self.b.dtype(value)))
        return len(self.model.graph.outputs) - 1

    def held(self, index: int) -> Value:
        return before_identities(self.model.graph.outputs[index])

    def release_gradients(self, kept: Sequence[Value]) -> dict[str, str]:
        """Take what was only held out of the outputs, but for `kept`. Return each gradient's name in the step."""
        graph, names = self.model.graph, {}
        first_held = 1 + len(self.names.outputs)  # after the loss and the state
        for parameter, index in self._gradient_outputs.items():
            value = graph.outputs[index]
            if index >= first_held:
                value = before_identities(value)  # Where two parameters have one gradient, one output is a copy.
            names[parameter] = value.name
        for value in set(graph.outputs[first_held:]).difference(kept):
            self.model.declared.pop(value, None)
        graph.set_outputs([*graph.outputs[:first_held], *kept])
        remove_dead(self.model, OpSemantics(self.model), graph)
        return names
