"""The updates, in standard ops. They follow PyTorch's SGD, Adam and AdamW with their default settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.ir.graph import Value
from tracefold.options.training import TrainingOptions
from tracefold.weights.datatypes import DataType

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
NORM_EPSILON = 1e-6
RESIDUAL = ".residual"  # ends the name of the state that holds what rounding took from a float16 parameter
# (name, a value with its type and shape) -> a new state input that starts at zero
NewState = Callable[[str, Value], Value]


def clipped(b: GradientBuilder, gradients: Mapping[Value, Value], max_norm: float) -> dict[Value, Value]:
    """Scale the gradients down so that their joint L2 norm is at most `max_norm`."""
    wide = {parameter: b.widened(g) for parameter, g in gradients.items()}
    squares = [b.Cast(b.ReduceSumSquare(g, keepdims=0), to=DataType.DOUBLE.value) for g in wide.values()]
    scale = b.Min(b.Div(max_norm, b.Add(b.Sqrt(b.Sum(*squares)), NORM_EPSILON)), 1)
    return {parameter: b.cast(b.Mul(g, b.cast(scale, g)), parameter) for parameter, g in wide.items()}


def update(
    b: GradientBuilder, gradients: Mapping[Value, Value], rate: Value, options: TrainingOptions, new_state: NewState
) -> dict[Value, Value]:
    """Return the next value of each parameter and of each piece of state."""
    rate = b.Cast(rate, to=DataType.DOUBLE.value)
    state = _OptimizerState(b, new_state)
    optimizer = _Sgd(b, state, rate, options.momentum) if options.optimizer == "sgd" else _Adam(b, state, rate)
    next_parameters = {}
    for parameter, g in gradients.items():
        weight, g = b.widened(parameter), b.widened(g)
        residual = None if weight is parameter else new_state(parameter.name + RESIDUAL, weight)
        if residual is not None:
            weight = b.Add(weight, residual)
        if options.decay and options.optimizer == "adamw":  # Its decay is decoupled from the gradient.
            weight = b.Mul(weight, b.cast(b.Sub(1, b.Mul(rate, options.decay)), weight))
        elif options.decay:
            g = b.Add(g, b.Mul(weight, options.decay))
        exact = b.Sub(weight, optimizer.change(parameter.name, weight, g))
        next_parameters[parameter] = b.cast(exact, parameter)
        if residual is not None:
            state.next_values[residual] = b.Sub(exact, b.widened(next_parameters[parameter]))
    return next_parameters | state.next_values


class _OptimizerState:
    """Adds state inputs, and collects the value that each has after the step."""

    def __init__(self, b: GradientBuilder, new_state: NewState) -> None:
        self._b, self._new_state = b, new_state
        self.next_values: dict[Value, Value] = {}

    def step_count(self) -> Value:
        """Return the number of this step, counted from 1."""
        state = self._new_state("step", self._b.const(0, np.int64))
        self.next_values[state] = self._b.Add(state, 1)
        return self.next_values[state]

    def decaying_sum(self, name: str, like: Value, decay: float, term: Value) -> Value:
        """Return `state * decay + term`, for a new state with the type and shape of `like`."""
        state = self._new_state(name, like)
        self.next_values[state] = self._b.Add(self._b.Mul(state, decay), term)
        return self.next_values[state]


class _Sgd:
    """Builds SGD's update, with momentum if asked."""

    def __init__(self, b: GradientBuilder, state: _OptimizerState, rate: Value, momentum: float) -> None:
        self._b, self._state, self._rate, self._momentum = b, state, rate, momentum

    def change(self, name: str, weight: Value, g: Value) -> Value:
        """Return what to subtract from the parameter called `name`."""
        direction = g
        if self._momentum:
            direction = self._state.decaying_sum(f"{name}.momentum", weight, self._momentum, g)
        return self._b.Mul(direction, self._b.cast(self._rate, g))


class _Adam:
    """Builds Adam's update.

    The moments are stored divided by (1 - beta). That and the bias corrections then fit in two scalars.
    """

    def __init__(self, b: GradientBuilder, state: _OptimizerState, rate: Value) -> None:
        self._b, self._state = b, state
        step = b.cast(state.step_count(), rate)
        first_correction = b.Div(1 - BETA_1, b.Sub(1, b.Pow(BETA_1, step)))
        second_correction = b.Div(1 - BETA_2, b.Sub(1, b.Pow(BETA_2, step)))
        self._step_size = b.Div(b.Mul(rate, first_correction), b.Sqrt(second_correction))
        self._epsilon = b.Div(EPSILON, b.Sqrt(second_correction))

    def change(self, name: str, weight: Value, g: Value) -> Value:
        """Return what to subtract from the parameter called `name`."""
        b = self._b
        first_moment = self._state.decaying_sum(f"{name}.m", weight, BETA_1, g)
        second_moment = self._state.decaying_sum(f"{name}.v", weight, BETA_2, b.Mul(g, g))
        denominator = b.Add(b.Sqrt(second_moment), b.cast(self._epsilon, g))
        return b.Mul(b.Div(first_moment, denominator), b.cast(self._step_size, g))
