"""The gradient of Scan.

It is another Scan, which runs backward over the states that the first one saves. At each step it runs the forward
body again and differentiates it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.errors import NoGradientError
from tracefold.autodiff.flow import carries_gradient
from tracefold.autodiff.registry import node_gradient
from tracefold.autodiff.subgraphs import differentiate_copy
from tracefold.ir.graph import Graph, Value
from tracefold.ir.model import all_nodes
from tracefold.shapes.facts import Op


@node_gradient("Scan")
def scan(
    op: Op, b: GradientBuilder, incoming: Sequence[Value | None], varying: Sequence[Value]
) -> Iterable[tuple[Value, Value]]:
    settings = ("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions")
    if any(any(op.attr(name, ())) for name in settings):
        raise NoGradientError("it scans backward or along another axis than the first")
    gradients = _BackwardScan(op, b, incoming, varying).build()
    return [(value, g) for value, g in gradients if value in varying]


class _BackwardScan:
    """Builds the backward Scan.

    Its states are the gradients of the forward states, then the running sums of the gradients of the outer values
    that the body reads. It scans the saved forward states, the forward sequences, and the gradients of the forward
    Scan's output sequences. Its own output sequences are the gradients of the forward sequences.
    """

    def __init__(self, op: Op, b: GradientBuilder, incoming: Sequence[Value | None], varying: Sequence[Value]) -> None:
        self.op, self.b, self.incoming = op, b, incoming
        self.forward_body = op.attr("body")
        self.state_count = count = len(op.inputs) - op.attr("num_scan_inputs")
        # The indexes of the forward Scan's states and input sequences that get a gradient:
        self.states = [index for index in range(count) if carries_gradient(b.shapes, op[index])]
        self.sequences = [index for index in range(count, len(op.inputs)) if op[index] in varying]
        # The gradients of its output sequences, by index:
        self.output_gradients = {index: g for index, g in enumerate(incoming) if index >= count and g is not None}
        read = {value for node in all_nodes(self.forward_body) for value in node.inputs}
        self.outer_values = [value for value in varying if value in read]

    def build(self) -> Iterable[tuple[Value, Value]]:
        """Return the values that the forward Scan reads, each with its gradient."""
        op, b = self.op, self.b
        saved_states = [self._save_state(state) for state in self.forward_body.inputs[: self.state_count]]
        initial = [self._last_state_gradient(index) for index in self.states]
        initial += [b.zeros(value) for value in self.outer_values]
        scanned = [*saved_states, *op.inputs[self.state_count :], *self.output_gradients.values()]
        operands = [*(op[index] for index in self.states), *self.outer_values, *(op[index] for index in self.sequences)]
        directions = {"scan_input_directions": [1] * len(scanned)}
        if self.sequences:
            directions["scan_output_directions"] = [1] * len(self.sequences)
        results = b.multi(
            "Scan", len(operands), *initial, *scanned, body=self._body(), num_scan_inputs=len(scanned), **directions
        )
        return zip(operands, results, strict=True)

    def _save_state(self, state: Value) -> Value:
        """Make the forward Scan also give the value that a state had at the start of each step."""
        inner = GradientBuilder(self.b.shapes)
        self.forward_body.add_output(inner.model.declare(inner.Identity(state), inner.dtype(state), None))
        inner.move_into(self.forward_body)
        for name in ("scan_output_axes", "scan_output_directions"):
            self.op.node.remove_attribute(name)
        return self.b.extra_output(self.op.node, len(self.forward_body.outputs) - 1)

    def _last_state_gradient(self, index: int) -> Value:
        g = self.incoming[index]
        if g is None:
            return self.b.zeros(self.op[index])
        return g

    def _body(self) -> Graph:
        op, inner = self.op, GradientBuilder(self.b.shapes)
        state_seeds = {index: inner.body_input(op[index]) for index in self.states}
        sums = {value: inner.body_input(value) for value in self.outer_values}
        forward_inputs = [inner.body_input(value) for value in op.inputs[: self.state_count]]
        forward_inputs += [inner.body_input(value, drop_first_axis=True) for value in op.inputs[self.state_count :]]
        row_seeds = {index: inner.body_input(self.forward_body.outputs[index]) for index in self.output_gradients}
        sources = [forward_inputs[index] for index in self.states + self.sequences] + self.outer_values
        found = differentiate_copy(self.b, inner, self.forward_body, forward_inputs, state_seeds | row_seeds, sources)

        def gradient_of(value: Value) -> Value:
            if value in found:
                return found[value]
            return inner.zeros(value)

        next_sums = [inner.Add(total, gradient_of(value)) for value, total in sums.items()]
        state_gradients = [gradient_of(forward_inputs[index]) for index in self.states]
        row_gradients = [gradient_of(forward_inputs[index]) for index in self.sequences]
        inputs = [*state_seeds.values(), *sums.values(), *forward_inputs, *row_seeds.values()]
        return inner.body(inputs, [*state_gradients, *next_sums, *row_gradients])
