"""Picks the optimizer, step size, schedule, clipping and epochs of a run whose user names no optimizer or step size."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tracefold.training.data.loading import TrainingData

BUILT_INTO_STEP = {"optimizer": "adamw", "clip_norm": 1.0}

# Adam moves each value by about the step size, so this is how far one step moves all the trained values together.
_DISTANCE = 0.6
_DISTANCE_OF_FACTORS = 1.5  # A weight changes by their product, which starts at zero.
_HIGHEST_RATE = 0.01
_USUAL_BATCH = 16
_LEAST_EPOCHS, _MOST_EPOCHS = 3, 40
_STEPS, _STEPS_OF_SMALL_MODEL, _SMALL_MODEL = 60, 600, 100_000
_WARMUP_SHARE, _WARMUP_OF_FUNCTION = 0.1, 5


def is_wanted(flags: Mapping[str, Any]) -> bool:
    return all(flags.get(name) is None for name in ("optimizer", "lr", "momentum"))


def pick(flags: Mapping[str, Any], values: int, data: TrainingData) -> dict[str, Any]:
    """Return the options for training that many values on some data."""
    per_epoch, examples = data.steps_per_epoch, data.batch_size * data.accumulate
    distance = _DISTANCE_OF_FACTORS if data.task.options.lora else _DISTANCE
    rate = min(distance * math.sqrt(min(examples / _USUAL_BATCH, 1) / values), _HIGHEST_RATE)
    epochs, warmup = 1, _WARMUP_OF_FUNCTION
    if per_epoch is not None:
        wanted = _STEPS_OF_SMALL_MODEL if values < _SMALL_MODEL else _STEPS
        epochs = min(max(math.ceil(wanted / per_epoch), _LEAST_EPOCHS), _MOST_EPOCHS)
        epochs = _LEAST_EPOCHS if data.task.options.shift_labels else epochs
        warmup = min(round(_WARMUP_SHARE * epochs * per_epoch), per_epoch // 2)  # A single epoch must learn too.
    picked = {**BUILT_INTO_STEP, "lr": float(f"{rate:.1e}"), "epochs": epochs}
    if flags.get("promote") is False or flags.get("lr_decay", 1) != 1:  # Each step size would cost a compile.
        return picked
    may_be_extended = flags.get("epochs") is not None or per_epoch is None
    return picked | {"schedule": "inverse-sqrt" if may_be_extended else "linear", "warmup": warmup}
