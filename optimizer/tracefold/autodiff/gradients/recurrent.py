"""Lowers RNN, GRU and LSTM to a Scan over their cell, which has a gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.registry import lowering
from tracefold.ir.graph import Value
from tracefold.shapes import dims
from tracefold.shapes.facts import Op, known
from tracefold.weights.datatypes import DataType

# The indexes of the inputs, which the ONNX standard calls X, W, R, B, sequence_lens, initial_h, initial_c and P.
_X, _WEIGHT, _RECURRENCE, _BIAS, _LENGTHS, _INITIAL_HIDDEN, _INITIAL_MEMORY, _PEEPHOLES = range(8)
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # for each direction
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# Activation -> the alpha and beta that it takes, as onnxruntime sets them where they are not given.
_ARGUMENTS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], ()),
    **dict.fromkeys(["Affine", "ScaledTanh"], (0.0, 0.0)),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (0.0,),
    "Elu": (1.0,),
}


@dataclass(frozen=True)
class _Activation:
    name: str
    alpha: float | None
    beta: float | None

    def apply(self, b: GradientBuilder, x: Value) -> Value:
        if self.name == "Affine":
            return b.Add(b.Mul(x, known(self.alpha)), known(self.beta))
        if self.name == "ScaledTanh":
            return b.Mul(b.Tanh(b.Mul(x, known(self.beta))), known(self.alpha))
        return b.op(self.name, x, alpha=self.alpha, beta=self.beta)


def _activations(op: Op, directions: int) -> list[_Activation]:
    """Return the activations of all directions. Each takes the next alpha and beta from the op's lists, if needed."""
    by_lower_case = {name.lower(): name for name in _ARGUMENTS}
    alphas, betas = iter(op.attr("activation_alpha", ())), iter(op.attr("activation_beta", ()))
    activations = []
    for given in op.attr("activations") or _DEFAULT_ACTIVATIONS[op.type] * directions:
        name = known(by_lower_case.get(given.lower()))
        defaults = _ARGUMENTS[name]
        alpha = beta = None
        if len(defaults) > 0:
            alpha = next(alphas, defaults[0])
        if len(defaults) > 1:
            beta = next(betas, defaults[1])
        activations.append(_Activation(name, alpha, beta))
    return activations


class _Direction:
    """One direction of a recurrent op.

    `b` builds outside the Scan what does not depend on the state, for all steps at once. `cell` builds its body.
    """

    def __init__(self, op: Op, b: GradientBuilder, index: int, activations: list[_Activation]) -> None:
        self.op, self.b, self.index, self.activations = op, b, index, activations
        self.cell = GradientBuilder(b.shapes)
        self.gate_count = _GATES[op.type]
        [self.hidden_size] = known(dims.static(op.shape(_RECURRENCE)[2:]))
        self.recurrence = known(self._input(_RECURRENCE))
        bias_size = self.gate_count * self.hidden_size
        biases = self._input(_BIAS)
        if biases is None:
            biases = b.like(op[_X], np.zeros(2 * bias_size))
        self.input_bias, self.state_bias = b.split(biases, 0, [bias_size, bias_size])
        self.peepholes = self._input(_PEEPHOLES)

    def run(self, x: Value, active: Value | None) -> Sequence[Value]:
        """Return the last states, then the hidden state at each step. `active` masks steps past a sequence's end."""
        b, cell = self.b, self.cell
        projected = b.Add(b.MatMul(x, b.Transpose(self._input(_WEIGHT), perm=[1, 0])), self.input_bias)
        initial = self._initial_states(x)
        scanned = [projected]
        if active is not None:
            scanned.append(active)
        states = [cell.body_input(value) for value in initial]
        rows = [cell.body_input(value, drop_first_axis=True) for value in scanned]
        next_states = self._next_states(rows[0], states)
        output = next_states[0]
        if active is not None:
            is_active = rows[1]
            output = cell.Where(is_active, output, 0)
            next_states = [cell.Where(is_active, new, old) for new, old in zip(next_states, states, strict=True)]
        body = cell.body([*states, *rows], [*next_states, output])
        return b.multi("Scan", len(initial) + 1, *initial, *scanned, body=body, num_scan_inputs=len(scanned))

    def _input(self, position: int, axis: int = 0) -> Value | None:
        """Return this direction's part of an input, or None if the op lacks that input."""
        value = self.op.get(position)
        if value is None:
            return None
        return self.b.Gather(value, np.int64(self.index), axis=axis)

    def _initial_states(self, x: Value) -> list[Value]:
        b = self.b
        zeros = b.Expand(b.like(x, 0), b.Concat(b.size(x, 1), [self.hidden_size], axis=0))
        positions = [_INITIAL_HIDDEN]
        if self.op.type == "LSTM":
            positions.append(_INITIAL_MEMORY)
        given = [self._input(position, axis=self.op.attr("layout", 0)) for position in positions]
        return [zeros if state is None else state for state in given]

    def _next_states(self, projected: Value, states: Sequence[Value]) -> list[Value]:
        """Build the cell. `projected` is one step's input, times the weight and plus the bias."""
        cell, hidden = self.cell, states[0]
        recurrent = cell.Gemm(hidden, self.recurrence, self.state_bias, transB=1)
        if self.op.type == "RNN":
            return [self._activate(0, cell.Add(projected, recurrent))]
        if self.op.type == "GRU":
            return [self._gru(projected, recurrent, hidden)]
        return self._lstm(cell.Add(projected, recurrent), states[1])

    def _gru(self, projected: Value, recurrent: Value, hidden: Value) -> Value:
        cell = self.cell
        input_update, input_reset, input_candidate = self._by_gate(cell, projected, axis=1)
        state_update, state_reset, state_candidate = self._by_gate(cell, recurrent, axis=1)
        update = self._activate(0, cell.Add(input_update, state_update))
        reset = self._activate(0, cell.Add(input_reset, state_reset))
        if self.op.attr("linear_before_reset"):
            remembered = cell.Mul(reset, state_candidate)
        else:
            _, _, weight = self._by_gate(self.b, self.recurrence, axis=0)
            _, _, bias = self._by_gate(self.b, self.state_bias, axis=0)
            remembered = cell.Gemm(cell.Mul(reset, hidden), weight, bias, transB=1)
        candidate = self._activate(1, cell.Add(input_candidate, remembered))
        return cell.Add(candidate, cell.Mul(update, cell.Sub(hidden, candidate)))

    def _lstm(self, total: Value, memory: Value) -> list[Value]:
        """Return the next hidden state and memory, given the sum of the input's and the state's projections."""
        cell = self.cell
        to_input, to_output, to_forget, to_candidate = self._by_gate(cell, total, axis=1)
        input_peephole = output_peephole = forget_peephole = None
        if self.peepholes is not None:
            input_peephole, output_peephole, forget_peephole = self.b.split(self.peepholes, 0, [self.hidden_size] * 3)
        input_gate = self._lstm_gate(to_input, input_peephole, memory)
        if self.op.attr("input_forget"):
            forget_gate = cell.Sub(1, input_gate)
        else:
            forget_gate = self._lstm_gate(to_forget, forget_peephole, memory)
        memory = cell.Add(cell.Mul(forget_gate, memory), cell.Mul(input_gate, self._activate(1, to_candidate)))
        output_gate = self._lstm_gate(to_output, output_peephole, memory)
        return [cell.Mul(output_gate, self.activations[2].apply(cell, memory)), memory]

    def _lstm_gate(self, value: Value, peephole: Value | None, memory: Value) -> Value:
        if peephole is not None:
            value = self.cell.Add(value, self.cell.Mul(memory, peephole))
        return self._activate(0, value)

    def _activate(self, index: int, value: Value) -> Value:
        """Clip a value if the op says so, and apply one of this direction's activations."""
        clip = self.op.attr("clip")
        if clip is not None:
            value = self.cell.Clip(value, -clip, clip)
        return self.activations[index].apply(self.cell, value)

    def _by_gate(self, b: GradientBuilder, value: Value, axis: int) -> Sequence[Value]:
        return b.split(value, axis, [self.hidden_size] * self.gate_count)


class _Sequences:
    """A recurrent op's input as [steps, batch, features], and the lengths of its sequences if those are given."""

    def __init__(self, op: Op, b: GradientBuilder) -> None:
        self.b = b
        self.x = op[_X]
        if op.attr("layout", 0):
            self.x = b.Transpose(self.x, perm=[1, 0, 2])
        self.lengths: Value | None = None
        self.active: Value | None = None  # [steps, batch, 1]: whether a step lies within its sequence
        if op.get(_LENGTHS) is not None:
            self.lengths = b.Cast(op[_LENGTHS], to=DataType.INT64.value)
            steps = b.Unsqueeze(b.arange(b.size(self.x, 0)), [1])
            self.active = b.Unsqueeze(b.Less(steps, self.lengths), [2])

    def run(self, direction: _Direction, is_reversed: bool) -> list[Value]:
        """Return the hidden state at each step, then the last states, each with an axis for the direction."""
        b, x = self.b, self.x
        if is_reversed:
            x = self._reversed(x)
        *last_states, hidden = direction.run(x, self.active)
        if self.lengths is not None:  # A sequence without steps ends in zeros.
            last_states = [b.masked(state, b.Unsqueeze(b.Greater(self.lengths, 0), [1])) for state in last_states]
        if is_reversed:
            hidden = self._reversed(hidden)
        return [b.Unsqueeze(hidden, [1]), *(b.Unsqueeze(state, [0]) for state in last_states)]

    def _reversed(self, value: Value) -> Value:
        b, lengths = self.b, self.lengths
        if lengths is None:
            lengths = b.Expand(b.size(self.x, 0), b.size(self.x, 1))
        return b.ReverseSequence(value, lengths, time_axis=0, batch_axis=1)


@lowering("RNN GRU LSTM")
def recurrent(op: Op, b: GradientBuilder) -> list[Value]:
    directions = _IS_REVERSED[op.attr("direction", "forward")]
    activations, per_direction = _activations(op, len(directions)), len(_DEFAULT_ACTIVATIONS[op.type])
    sequences = _Sequences(op, b)
    results = []
    for index, is_reversed in enumerate(directions):
        direction = _Direction(op, b, index, activations[index * per_direction :])
        results.append(sequences.run(direction, is_reversed))
    hidden_parts, *state_parts = zip(*results, strict=True)
    hidden = b.Concat(*hidden_parts, axis=1)
    last_states = [b.Concat(*parts, axis=0) for parts in state_parts]
    if op.attr("layout", 0):  # The batch comes first.
        hidden = b.Transpose(hidden, perm=[2, 0, 1, 3])
        last_states = [b.Transpose(state, perm=[1, 0, 2]) for state in last_states]
    return [hidden, *last_states]
