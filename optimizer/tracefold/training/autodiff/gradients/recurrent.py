"""RNN, GRU and LSTM as a Scan over their cell, and the gradient of that Scan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tracefold.ir.clone import Cloner
from tracefold.ir.graph import Value
from tracefold.ir.model import all_nodes
from tracefold.shapes import dims
from tracefold.shapes.facts import Op, known
from tracefold.training.autodiff.builder import GradientBuilder, NoGradientError, lowering, node_gradient
from tracefold.training.autodiff.engine import backpropagate
from tracefold.training.autodiff.flow import carries_gradient
from tracefold.training.autodiff.singular import is_singular
from tracefold.weights.datatypes import DataType

Activation = Callable[[GradientBuilder, Value], Value]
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


def _activations(op: Op, directions: int) -> list[Activation]:
    spelled = {name.lower(): name for name in _ARGUMENTS}
    alphas, betas = iter(op.attr("activation_alpha", ())), iter(op.attr("activation_beta", ()))

    def activation(given: str) -> Activation:
        name = known(spelled.get(given.lower()))
        defaults = _ARGUMENTS[name]
        alpha = next(alphas, defaults[0]) if len(defaults) > 0 else None
        beta = next(betas, defaults[1]) if len(defaults) > 1 else None
        if name == "Affine":
            return lambda b, x: b.Add(b.Mul(x, known(alpha)), known(beta))
        if name == "ScaledTanh":
            return lambda b, x: b.Mul(b.Tanh(b.Mul(x, known(beta))), known(alpha))
        return lambda b, x: b.op(name, x, alpha=alpha, beta=beta)

    return [activation(name) for name in op.attr("activations") or _DEFAULT_ACTIVATIONS[op.type] * directions]


class _Direction:
    """One direction of a recurrent op. What does not depend on the state is computed for all steps at once."""

    def __init__(self, op: Op, b: GradientBuilder, index: int, activations: list[Activation]) -> None:
        self.op, self.b, self.index, self.activations = op, b, index, activations
        self.gates = _GATES[op.type]
        [self.width] = known(dims.static(op.shape(2)[2:]))
        self.recurrence = known(self.own(2))
        biases = self.own(3) or b.like(op[0], np.zeros(2 * self.gates * self.width))
        self.input_bias, self.state_bias = b.split(biases, 0, [self.gates * self.width] * 2)
        self.peepholes = self.own(7)

    def own(self, position: int, axis: int = 0) -> Value | None:
        value = self.op.get(position)
        return value and self.b.Gather(value, np.int64(self.index), axis=axis)

    def _activate(self, c: GradientBuilder, which: int, value: Value) -> Value:
        clip = self.op.attr("clip")
        return self.activations[which](c, value if clip is None else c.Clip(value, -clip, clip))

    def _parts(self, c: GradientBuilder, value: Value, axis: int = 1) -> Sequence[Value]:
        return c.split(value, axis, [self.width] * self.gates)

    def cell(self, c: GradientBuilder, given: Value, states: Sequence[Value]) -> list[Value]:
        hidden = states[0]
        recurrent = c.Gemm(hidden, self.recurrence, self.state_bias, transB=1)
        if self.op.type == "RNN":
            return [self._activate(c, 0, c.Add(given, recurrent))]
        if self.op.type == "LSTM":
            return self._lstm(c, self._parts(c, c.Add(given, recurrent)), states[1])
        (xz, xr, xh), (hz, hr, hh) = self._parts(c, given), self._parts(c, recurrent)
        keep, reset = self._activate(c, 0, c.Add(xz, hz)), self._activate(c, 0, c.Add(xr, hr))
        if self.op.attr("linear_before_reset"):
            remembered = c.Mul(reset, hh)
        else:
            weight, bias = (self._parts(self.b, value, 0)[2] for value in (self.recurrence, self.state_bias))
            remembered = c.Gemm(c.Mul(reset, hidden), weight, bias, transB=1)
        new = self._activate(c, 1, c.Add(xh, remembered))
        return [c.Add(new, c.Mul(keep, c.Sub(hidden, new)))]

    def _lstm(self, c: GradientBuilder, gates: Sequence[Value], memory: Value) -> list[Value]:
        peepholes = self.peepholes and self.b.split(self.peepholes, 0, [self.width] * 3)

        def gate(which: int, seen: Value) -> Value:
            return self._activate(
                c, 0, c.Add(gates[which], c.Mul(seen, peepholes[which])) if peepholes else gates[which]
            )

        admit = gate(0, memory)
        forget = c.Sub(1, admit) if self.op.attr("input_forget") else gate(2, memory)
        memory = c.Add(c.Mul(forget, memory), c.Mul(admit, self._activate(c, 1, gates[3])))
        return [c.Mul(gate(1, memory), self.activations[2](c, memory)), memory]

    def run(self, x: Value, active: Value | None) -> Sequence[Value]:
        """Return the last states, then the hidden state at each step. `active` masks steps past a sequence's end."""
        op, b, c = self.op, self.b, GradientBuilder(self.b.shapes)
        given = b.Add(b.MatMul(x, b.Transpose(self.own(1), perm=[1, 0])), self.input_bias)
        zeros = b.Expand(b.like(x, 0), b.Concat(b.size(x, 1), [self.width], axis=0))
        positions = (5, 6) if op.type == "LSTM" else (5,)
        first = [self.own(position, axis=op.attr("layout", 0)) or zeros for position in positions]
        scanned = [given] if active is None else [given, active]
        states = [c.body_input(value) for value in first]
        rows = [c.body_input(value, drop_first_axis=True) for value in scanned]
        following = self.cell(c, rows[0], states)
        shown = following[0]
        if active is not None:
            shown = c.Where(rows[1], shown, 0)
            following = [c.Where(rows[1], new, old) for new, old in zip(following, states, strict=True)]
        body = c.body([*states, *rows], [*following, shown])
        return b.multi("Scan", len(first) + 1, *first, *scanned, body=body, num_scan_inputs=len(scanned))


@lowering("RNN GRU LSTM")
def recurrent(op: Op, b: GradientBuilder) -> list[Value]:
    direction, batch_first = op.attr("direction", "forward"), op.attr("layout", 0)
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    activations, each = _activations(op, len(backward)), len(_DEFAULT_ACTIVATIONS[op.type])
    x = b.Transpose(op[0], perm=[1, 0, 2]) if batch_first else op[0]
    lengths = op.get(4) and b.Cast(op[4], to=DataType.INT64.value)
    active = lengths and b.Unsqueeze(b.Less(b.Unsqueeze(b.count(b.size(x, 0)), [1]), lengths), [2])

    def reverse(value: Value) -> Value:
        steps = lengths or b.Expand(b.size(x, 0), b.size(x, 1))
        return b.ReverseSequence(value, steps, time_axis=0, batch_axis=1)

    results = []
    for index, flip in enumerate(backward):
        *last, hidden = _Direction(op, b, index, activations[index * each :]).run(reverse(x) if flip else x, active)
        if lengths is not None:  # A sequence without steps ends in zeros.
            last = [b.gate(state, b.Unsqueeze(b.Greater(lengths, 0), [1])) for state in last]
        results.append([b.Unsqueeze(reverse(hidden) if flip else hidden, [1]), *(b.Unsqueeze(s, [0]) for s in last)])
    every, *states = (b.Concat(*parts, axis=int(i == 0)) for i, parts in enumerate(zip(*results, strict=True)))
    if batch_first:
        return [b.Transpose(every, perm=[2, 0, 1, 3]), *(b.Transpose(state, perm=[1, 0, 2]) for state in states)]
    return [every, *states]


@node_gradient("Scan")
def scan(
    op: Op, b: GradientBuilder, incoming: Sequence[Value | None], varying: Sequence[Value]
) -> Iterable[tuple[Value, Value]]:
    """Scan backward over the saved states, running the body again and differentiating it at each step."""
    if any(any(op.attr(f"scan_{side}_{what}", ())) for side in ("input", "output") for what in ("axes", "directions")):
        raise NoGradientError("it scans backward or along another axis than the first")
    body, count = op.attr("body"), len(op.inputs) - op.attr("num_scan_inputs")
    inner_inputs, inner_outputs, nodes = list(body.inputs), list(body.outputs), list(body)
    saved = [_save_state(op, b, value) for value in inner_inputs[:count]]
    carried = [index for index in range(count) if carries_gradient(b.shapes, op[index])]
    rows = [index for index in range(count, len(op.inputs)) if op[index] in varying]
    outer = [value for value in varying if any(value in node.inputs for node in all_nodes(nodes))]
    shown = [(inner_outputs[index], g) for index, g in enumerate(incoming) if index >= count and g is not None]

    c = GradientBuilder(b.shapes)
    first = [*(incoming[index] or b.zeros(op[index]) for index in carried), *map(b.zeros, outer)]
    scanned = [*saved, *op.inputs[count:], *(g for _, g in shown)]
    states = [c.body_input(value) for value in (*(op[index] for index in carried), *outer)]
    items = [c.body_input(value, index >= count) for index, value in enumerate(op.inputs)]
    seeds = [c.body_input(value) for value, _ in shown]
    copies: dict[Value, Value | None] = dict(zip(inner_inputs, items, strict=True))
    again, constants = Cloner(b.model, copies).contents(body)
    c.constants += constants
    for node in again:
        c.add(node)
    ends = [*(inner_outputs[index] for index in carried), *(value for value, _ in shown)]
    starts = zip((known(copies[value]) for value in ends), [*states[: len(carried)], *seeds], strict=True)
    sources = [*(items[index] for index in (*carried, *rows)), *outer]
    unbounded = b.unbounded or is_singular(b.shapes, op.node)  # One step's gradient is the next one's seed.
    found = backpropagate(c, again, starts, sources, unbounded_seeds=unbounded)

    def of(value: Value) -> Value:
        return found.get(value) or c.zeros(value)

    sums = [c.Add(total, of(value)) for total, value in zip(states[len(carried) :], outer, strict=True)]
    outputs = [*(of(items[index]) for index in carried), *sums, *(of(items[index]) for index in rows)]
    results = b.multi(
        "Scan",
        len(outputs),
        *first,
        *scanned,
        body=c.body([*states, *items, *seeds], outputs),
        num_scan_inputs=len(scanned),
        scan_input_directions=[1] * len(scanned),
        scan_output_directions=[1] * len(rows) or None,
    )
    operands = [*(op[index] for index in carried), *outer, *(op[index] for index in rows)]
    return [(value, g) for value, g in zip(operands, results, strict=True) if value in varying]


def _save_state(op: Op, b: GradientBuilder, state: Value) -> Value:
    """Make the forward Scan also give the value that a state had at the start of each step."""
    body, c = op.attr("body"), GradientBuilder(b.shapes)
    body.add_output(b.model.declare(c.Identity(state), c.dtype(state), None))
    c.move_into(body)
    for name in ("scan_output_axes", "scan_output_directions"):
        op.node.remove_attribute(name)
    return b.extra_output(op.node, len(body.outputs) - 1)
