"""What reports say about training."""

from __future__ import annotations

from dataclasses import dataclass

from tracefold.events import Event


@dataclass(frozen=True)
class ModuleSize:
    """How many tensors and values of one module are trained."""

    module: str
    tensors: int
    values: int


class TrainedParameters(Event):
    """The parameters that a step trains."""

    names: list[str]
    output: str  # that the loss reads
    modules: list[ModuleSize]
    untied: list[str]  # shared constants that now train apart from a copy


class StepNames(Event):
    """The names in a step's interface. They get a suffix where the model has one already."""

    target: str | None
    learning_rate: str | None
    loss: str
    outputs: dict[str, str]  # of each state input


@dataclass(frozen=True)
class Epoch:
    """The mean losses and the accuracy of one epoch."""

    epoch: int
    loss: float | None  # None for epoch 0, which is the untuned model
    validation_loss: float | None
    validation_accuracy: float | None = None
    steps: int = 0  # taken by its end
