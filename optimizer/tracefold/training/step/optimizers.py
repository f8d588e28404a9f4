"""The updates, in standard ops. They follow PyTorch's SGD, Adam and AdamW with their default settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from tracefold.ir.graph import Value
from tracefold.options import TrainingOptions
from tracefold.training.autodiff.builder import GradientBuilder
from tracefold.weights.datatypes import DataType

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
# (name, a value with its type and shape) -> a new state input that starts at zero
NewState = Callable[[str, Value], Value]


def clipped(b: GradientBuilder, gradients: Mapping[Value, Value], most: float) -> dict[Value, Value]:
    wide = {parameter: b.widened(g) for parameter, g in gradients.items()}
    squares = [b.Cast(b.ReduceSumSquare(g, keepdims=0), to=DataType.DOUBLE.value) for g in wide.values()]
    scale = b.Min(b.Div(most, b.Add(b.Sqrt(b.Sum(*squares)), 1e-6)), 1)
    return {parameter: b.cast(b.Mul(g, b.cast(scale, g)), parameter) for parameter, g in wide.items()}


def update(
    b: GradientBuilder, gradients: Mapping[Value, Value], rate: Value, options: TrainingOptions, new_state: NewState
) -> dict[Value, Value]:
    """Return the next value of each parameter and of each piece of state."""
    rate = b.Cast(rate, to=DataType.DOUBLE.value)
    following: dict[Value, Value] = {}
    if options.optimizer != "sgd":
        # The moments are stored divided by (1 - beta). That and the bias corrections then fit in two scalars.
        count = new_state("step", b.const(0, np.int64))
        following[count] = b.Add(count, 1)
        time = b.cast(following[count], rate)
        first, second = (b.Div(1 - beta, b.Sub(1, b.Pow(beta, time))) for beta in (BETA_1, BETA_2))
        stride, floor = b.Div(b.Mul(rate, first), b.Sqrt(second)), b.Div(EPSILON, b.Sqrt(second))

    def running(name: str, keep: float, added: Value) -> Value:
        state = new_state(name, weight)
        following[state] = b.Add(b.Mul(state, keep), added)
        return following[state]

    for parameter, g in gradients.items():
        weight, g = b.widened(parameter), b.widened(g)
        if options.decay and options.optimizer == "adamw":
            weight = b.Mul(weight, b.cast(b.Sub(1, b.Mul(rate, options.decay)), weight))
        elif options.decay:
            g = b.Add(g, b.Mul(weight, options.decay))
        if options.optimizer == "sgd":
            direction = running(f"{parameter.name}.momentum", options.momentum, g) if options.momentum else g
            change = b.Mul(direction, b.cast(rate, g))
        else:
            mean, square = (
                running(f"{parameter.name}.m", BETA_1, g),
                running(f"{parameter.name}.v", BETA_2, b.Mul(g, g)),
            )
            change = b.Mul(b.Div(mean, b.Add(b.Sqrt(square), b.cast(floor, g))), b.cast(stride, g))
        following[parameter] = b.cast(b.Sub(weight, change), parameter)
    return following
