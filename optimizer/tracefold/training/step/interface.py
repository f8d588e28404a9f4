"""The inputs and outputs that make a forward graph a step."""

from __future__ import annotations

import numpy as np

from tracefold.errors import TracefoldError
from tracefold.ir.edit import remove_dead
from tracefold.ir.graph import Value
from tracefold.ir.model import unused_name
from tracefold.ir.query import name_of
from tracefold.ir.semantics import OpSemantics
from tracefold.options import Options
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.dims import Dim, static
from tracefold.shapes.facts import FLOATS, Facts, known
from tracefold.training.autodiff.builder import GradientBuilder
from tracefold.training.records import StepNames
from tracefold.training.step import optimizers
from tracefold.training.step.losses import LOSSES, shape_guard
from tracefold.training.target import target_facts
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight


class StepInterface:
    """Adds the inputs and outputs that make a forward graph a step."""

    def __init__(self, shapes: ShapeAnalysis, options: Options, state: dict[str, Array | Weight]) -> None:
        self.b, self.model, self.options, self.state = GradientBuilder(shapes), shapes.model, options, state
        inputs = list(self.model.graph.inputs)
        self.names = StepNames()
        self._taken = set(map(name_of, inputs))
        self._own_inputs = [value for value in inputs if value.name not in state]
        self._state_inputs = [value for value in inputs if value.name in state]
        self._target: tuple[Value, Value] | None = None  # the output, and what it is compared with
        self._gradient_outputs: dict[str, int] = {}

    def _claim(self, name: str) -> str:
        name = unused_name(name, self._taken)
        self._taken.add(name)
        return name

    def _declare(self, value: Value, facts: Facts) -> Value:
        def written(size: Dim) -> int | str | None:
            return size if isinstance(size, int) else self.b.shapes.axis_name(size)

        self.b.shapes[value] = Facts(facts.dtype, facts.shape)
        return self.model.declare(value, facts.dtype, None if facts.shape is None else list(map(written, facts.shape)))

    def _input(self, name: str, facts: Facts) -> Value:
        value = self._declare(Value(self._claim(name)), facts)
        self._own_inputs.append(value)
        self.model.graph.add_input(value)
        return value

    def _new_state(self, name: str, like: Value) -> Value:
        facts = self.b.shapes[like]
        value = self._declare(Value(self._claim(name)), facts)
        self.state[value.name] = np.broadcast_to(np.zeros((), facts.dtype.numpy()), known(static(facts.shape)))
        self._state_inputs.append(value)
        return value

    def _output(self, name: str, value: Value, facts: Facts) -> str:
        passed = self.b.Identity(value)
        passed.name = self._claim(name)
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
        target = self._input("target", target_facts(kind, b.shapes[output]))
        self._target, self.names.target = (wide, target), target.name
        return LOSSES[kind](b, wide, target)

    def finish(self, loss: Value, found: dict[Value, Value]) -> None:
        b, options, graph = self.b, self.options, self.model.graph
        unclipped = found
        if self._target is not None and static(b.shapes[self._target[0]].shape) is None:
            loss = b.Add(loss, shape_guard(b, options.loss, *self._target))
        self.names.loss = self._output("loss", loss, Facts(b.dtype(loss), ()))
        if options.clip_norm is not None:
            found = optimizers.clipped(b, found, options.clip_norm)
        if options.optimizer == "none":
            results, suffix = found, "grad"
        else:
            rate = b.const(options.step_size(0), np.float32)
            if options.promote is not False:
                rate = self._input("learning_rate", b.shapes[rate])
                self.names.learning_rate = rate.name
            results, suffix = optimizers.update(b, found, rate, options, self._new_state), "next"
        for value in self._state_inputs:
            self.names.outputs[value.name] = self._output(f"{value.name}.{suffix}", results[value], b.shapes[value])
        self._hold_gradients(unclipped, are_outputs=results is unclipped)
        b.move_into(graph)
        graph.set_inputs([*self._own_inputs, *self._state_inputs])

    def _hold_gradients(self, found: dict[Value, Value], are_outputs: bool) -> None:
        """Keep the gradients among the outputs while the step is folded, so that they can be checked afterwards."""
        outputs = self.model.graph.outputs
        for index, (parameter, gradient) in enumerate(found.items()):
            self._gradient_outputs[parameter.name] = 1 + index if are_outputs else len(outputs)
            if not are_outputs:
                name = self.model.fresh_name(f"{parameter.name}.gradient")
                self._output(name, gradient, Facts(self.b.dtype(parameter)))

    def release_gradients(self) -> dict[str, str]:
        """Take the gradients that were only held out of the outputs. Return each one's name in the step."""
        graph, names = self.model.graph, {}
        real = 1 + len(self.names.outputs)
        for parameter, index in self._gradient_outputs.items():
            value = graph.outputs[index]
            while index >= real and (node := value.producer) is not None and node.op_type == "Identity":
                value = known(node.inputs[0])  # Two parameters have one gradient.
            names[parameter] = value.name
        for value in graph.outputs[real:]:
            self.model.declared.pop(value, None)
        graph.set_outputs(graph.outputs[:real])
        remove_dead(self.model, OpSemantics(self.model), graph)
        return names
