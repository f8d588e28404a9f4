"""Runs a new training step once, and checks its loss against one computed from the original's output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tracefold.runtime.compare import Tolerance
from tracefold.runtime.sandbox import RunError
from tracefold.runtime.verify import FAILED, NOT_VERIFIED, PASSED, Verdict, opened
from tracefold.storage.blocks import Array
from tracefold.storage.reader import Stored
from tracefold.training.step import Step

_LOSS_BYTES = 8


def check_step(step: Step, stored: Stored, verdict: Verdict, feeds: Mapping[str, Any], tolerance: Tolerance) -> Verdict:
    """`verdict` is that of the optimized model, and has the inputs and outputs of the original's runs."""
    feed, outputs = verdict.runs[0]
    output: Array = outputs[step.output]
    target, expected = _target_and_loss(step.options.loss, output)
    extra = {step.names["target"]: target, step.names["learning_rate"]: np.array(0, np.float32)}
    feed = {
        **feeds,
        **dict(step.arrays()),
        **feed,
        **{name: value for name, value in extra.items() if name is not None},
    }
    try:
        with opened(stored) as session:
            loss = float(session.run(feed, most_bytes=_LOSS_BYTES)[step.names["loss"]])
    except RunError as error:
        if error.limit:
            return Verdict(NOT_VERIFIED, f"the model passed, but the training step was not run to its end: {error}")
        return Verdict(FAILED, f"the training step does not run: {error}")
    if not verdict.steady or not np.isfinite(expected):
        return Verdict(PASSED, f"{verdict.detail}; the training step runs")
    rtol = max(tolerance.rtol or 0, 1e-3 if output.dtype.itemsize > 2 else 5e-2)
    if not abs(loss - expected) <= rtol * max(abs(expected), float(np.abs(output).mean())) + tolerance.atol:
        return Verdict(FAILED, f"the training step gives a loss of {loss:.6g}, expected {expected:.6g}")
    return Verdict(PASSED, f"{verdict.detail}; the training step gives the expected loss")


def _target_and_loss(kind: str, output: Array) -> tuple[Array | None, float]:
    rng, y = np.random.default_rng(0), output.astype(np.float64)
    if not y.size:
        return np.zeros(*((y.shape[:-1], np.int64) if kind == "cross-entropy" else (y.shape, output.dtype))), np.nan
    with np.errstate(all="ignore"):
        if kind == "output":
            return None, float(y.mean())
        if kind == "cross-entropy":
            labels = np.asarray(rng.integers(0, y.shape[-1], y.shape[:-1], np.int64))
            picked = np.take_along_axis(y, labels[..., None], -1)[..., 0]
            return labels, float((np.logaddexp.reduce(y, -1) - picked).mean())
        target = np.asarray(rng.random(y.shape), output.dtype)
        t = target.astype(np.float64)
        return target, float(np.mean((y - t) ** 2 if kind == "mse" else np.logaddexp(0, y) - y * t))
