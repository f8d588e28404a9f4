"""Schedules for the step size."""

from __future__ import annotations

import math

from tracefold.options import check_range
from tracefold.options.training import LoopOptions, TrainingOptions

_LEAST_TIMESCALE = 50  # of inverse-sqrt, so that the step size does not collapse after a short warm-up


def step_size(step: int, total: int, training: TrainingOptions, loop: LoopOptions) -> float:
    """Return the size of a step, counted from 0. The schedules are those of the transformers library."""
    if loop.lr_function is not None:
        rate = float(loop.lr_function(step))
        check_range("lr", rate, 0)
        return rate
    if step < loop.warmup:
        return training.step_size(step) * step / loop.warmup
    if loop.schedule == "inverse-sqrt":
        timescale = max(loop.warmup, _LEAST_TIMESCALE)
        return training.step_size(step) * math.sqrt(timescale / (step - loop.warmup + timescale))
    done = (step - loop.warmup) / max(total - loop.warmup, 1)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return training.step_size(step) * max(shares[loop.schedule], 0)
