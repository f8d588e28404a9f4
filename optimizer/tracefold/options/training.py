"""The options of training."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from tracefold.options.values import Patterns, check, check_range

Loss = Literal["mse", "cross-entropy", "bce", "output"]
Optimizer = Literal["sgd", "adam", "adamw", "none"]
Pool = Literal["first", "last", "mean"]
Schedule = Literal["constant", "linear", "cosine"]
_MOST_CLASSES, _HIGHEST_RANK, _MOST_THREADS = 10**6, 4096, 1024


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    loss: Loss = None  # type: ignore[assignment]  # until `__post_init__` puts the default in
    optimizer: Optimizer = "sgd"
    output_name: str | None = None
    trainable: Patterns = ()
    freeze: Patterns = ()
    lr: float | None = None
    lr_decay: float = 1.0
    momentum: float = 0.0
    weight_decay: float | None = None
    clip_norm: float | None = None
    seed: int = 0
    head: int | None = None
    head_at: str | None = None
    pool: Pool | None = None
    lora: int | None = None
    lora_alpha: float | None = None
    lora_target: Patterns = ()
    shift_labels: bool | None = None  # With None, `train` shifts a target that equals the tokens.
    learn_padding: bool = False
    class_axis: int = -1
    soft_labels: bool = False
    update_statistics: bool = False

    def __post_init__(self) -> None:
        if self.loss is None:
            has_classes = (self.head or 0) > 1 or self.shift_labels or self.soft_labels or self.class_axis != -1
            object.__setattr__(self, "loss", "cross-entropy" if has_classes else "mse")
        check(self.loss in get_args(Loss), f"--loss must be one of {', '.join(get_args(Loss))}")
        check(self.optimizer in get_args(Optimizer), f"--optimizer must be one of {', '.join(get_args(Optimizer))}")
        check_range("lr", self.lr, 0)
        check_range("lr_decay", self.lr_decay, 0, 1, above=True)
        check_range("momentum", self.momentum, 0, 1)
        check_range("weight_decay", self.weight_decay, 0)
        check_range("clip_norm", self.clip_norm, 0, above=True)
        check(not self.momentum or self.optimizer == "sgd", "--momentum goes with --optimizer sgd only")
        check(not self.weight_decay or self.optimizer != "none", "--weight-decay needs an optimizer")
        check_range("seed", self.seed, 0)
        self._check_tuning()
        self._check_labels()

    def _check_tuning(self) -> None:
        check_range("head", self.head, 1, _MOST_CLASSES)
        check(self.pool in (None, *get_args(Pool)), f"--pool must be one of {', '.join(get_args(Pool))}")
        check(self.head is not None or (self.head_at is None and self.pool is None), "--head-at and --pool need --head")
        check_range("lora", self.lora, 1, _HIGHEST_RANK)
        check_range("lora_alpha", self.lora_alpha, 0, above=True)
        has_lora_flags = self.lora_alpha is not None or bool(self.lora_target)
        check(self.lora is not None or not has_lora_flags, "--lora-alpha and --lora-target need --lora")
        check(not self.update_statistics or self.optimizer != "none", "--update-statistics needs an optimizer")

    def _check_labels(self) -> None:
        uses = {
            "--shift-labels": self.shift_labels,
            "--class-axis": self.class_axis != -1,
            "--soft-labels": self.soft_labels,
        }
        for name, is_used in uses.items():
            check(self.loss == "cross-entropy" or not is_used, f"{name} needs --loss cross-entropy")
        check(not (self.shift_labels and self.soft_labels), "--shift-labels needs class indices, not soft labels")

    @property
    def has_class_indices(self) -> bool:
        return self.loss == "cross-entropy" and not self.soft_labels

    @property
    def lora_scale(self) -> float:
        if self.lora is None or self.lora_alpha is None:
            return 1.0
        return self.lora_alpha / self.lora

    def step_size(self, step: int) -> float:
        first = (0.01 if self.optimizer == "sgd" else 0.001) if self.lr is None else self.lr
        return first * self.lr_decay**step

    @property
    def decay(self) -> float:
        return (0.01 if self.optimizer == "adamw" else 0.0) if self.weight_decay is None else self.weight_decay


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """What only `tracefold train` takes."""

    epochs: int = 1
    batch_size: int | None = None
    promote: bool = True  # whether the step size is an input
    schedule: Schedule = "constant"
    warmup: int = 0
    lr_function: Callable[[int], float] | None = None
    keep_best: bool = False
    patience: int | None = None
    threads: int | None = None
    provider: str | None = None

    def __post_init__(self) -> None:
        check_range("epochs", self.epochs, 1)
        check_range("batch_size", self.batch_size, 1)
        check(self.schedule in get_args(Schedule), f"--schedule must be one of {', '.join(get_args(Schedule))}")
        check_range("warmup", self.warmup, 0)
        is_plain = self.schedule == "constant" and not self.warmup
        check(self.lr_function is None or is_plain, "a function as `lr` does not go with a schedule or a warm-up")
        check_range("patience", self.patience, 1)
        check_range("threads", self.threads, 1, _MOST_THREADS)
