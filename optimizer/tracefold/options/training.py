"""The options of training."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from tracefold.options.values import Patterns, check, check_range

Loss = Literal["mse", "cross-entropy", "bce", "output"]
Optimizer = Literal["sgd", "adam", "adamw", "none"]


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    loss: Loss = "mse"
    optimizer: Optimizer = "sgd"
    output_name: str | None = None
    trainable: Patterns = ()
    freeze: Patterns = ()
    lr: float | None = None
    lr_decay: float = 1.0
    momentum: float = 0.0
    weight_decay: float | None = None
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        check(self.loss in get_args(Loss), f"--loss must be one of {', '.join(get_args(Loss))}")
        check(self.optimizer in get_args(Optimizer), f"--optimizer must be one of {', '.join(get_args(Optimizer))}")
        check_range("lr", self.lr, 0)
        check_range("lr_decay", self.lr_decay, 0, 1, above=True)
        check_range("momentum", self.momentum, 0, 1)
        check_range("weight_decay", self.weight_decay, 0)
        check_range("clip_norm", self.clip_norm, 0, above=True)
        check(not self.momentum or self.optimizer == "sgd", "--momentum goes with --optimizer sgd only")
        check(not self.weight_decay or self.optimizer != "none", "--weight-decay needs an optimizer")

    def step_size(self, step: int) -> float:
        first = (0.01 if self.optimizer == "sgd" else 0.001) if self.lr is None else self.lr
        return first * self.lr_decay**step

    @property
    def decay(self) -> float:
        return (0.01 if self.optimizer == "adamw" else 0.0) if self.weight_decay is None else self.weight_decay


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """What only `tracefold train` takes."""

    epochs: int
    batch_size: int | None
    seed: int
    promote: bool  # whether the step size is an input

    def __post_init__(self) -> None:
        check_range("epochs", self.epochs, 1)
        check_range("batch_size", self.batch_size, 1)
        check_range("seed", self.seed, 0)
