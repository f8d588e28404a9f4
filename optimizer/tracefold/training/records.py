"""What reports say about training."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ModuleSize:
    module: str
    tensors: int
    values: int


@dataclass(frozen=True)
class TrainedParameters:
    names: list[str]
    output: str  # that the loss reads
    modules: list[ModuleSize]
    untied: list[str]  # shared constants that now train apart from a copy


@dataclass
class StepNames:
    """The names in a step's interface. They get a suffix where the model has one already."""

    target: str | None = None
    learning_rate: str | None = None
    loss: str = ""
    outputs: dict[str, str] = field(default_factory=dict)  # of each state input


@dataclass(frozen=True)
class Epoch:
    epoch: int
    loss: float | None  # None for epoch 0, which is the untuned model
    validation_loss: float | None
    validation_accuracy: float | None = None
    steps: int = 0  # taken by its end
