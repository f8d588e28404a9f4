"""Checks a new training step: its loss against one computed from the original's output, and its gradient."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tracefold.errors import TracefoldError
from tracefold.runtime.sandbox import RunError, opened
from tracefold.runtime.tolerance import Tolerance
from tracefold.training.scoring import mean_loss
from tracefold.training.step.gradient_check import GradientCheck, check_gradient
from tracefold.training.step.logits import holds_probabilities
from tracefold.training.step.training_step import Step
from tracefold.training.target import counted_labels, target_shape
from tracefold.verify.comparison import Comparison
from tracefold.verify.verdict import FAILED, NOT_VERIFIED, PASSED, Verdict
from tracefold.weights.blocks import Array

_LOSS_BYTES = 8
_LEAST_PROBABILITY = 1e-4  # Nearer to 0 or 1, a rounded probability no longer tells its logit.


def check_step(comparison: Comparison) -> Verdict | None:
    """Run the step on the inputs of the original's first run, if the model itself has passed."""
    verdict, file, tolerance = comparison.earlier, comparison.after, comparison.request.tolerance
    if verdict is None or verdict.status != PASSED:
        return None
    if verdict.first_run is None:
        return Verdict(NOT_VERIFIED, "the model passed, but a training step with custom ops cannot be run")
    step, (given, outputs) = Step.of(file.lazy, comparison.state, comparison.records), verdict.first_run
    output: Array = outputs[step.output]
    _refuse_probabilities(step, output, file.label)
    target = _random_target(step, output)
    optional = {step.names.target: target, step.names.learning_rate: np.array(0, np.float32)}
    if step.class_weights is not None:
        optional[step.class_weights] = np.linspace(1, 3, output.shape[step.options.class_axis], dtype=np.float32)
    extra = {name: value for name, value in optional.items() if name is not None}
    feed = {**comparison.arrays(), **dict(step.arrays()), **given, **step.noise.draw([0], training=True), **extra}
    is_as_original = verdict.steady and not step.normalizes_otherwise
    try:
        with opened(file) as session:
            loss = float(session.run(feed, most_bytes=_LOSS_BYTES)[step.names.loss])
        expected = _expected_loss(step, output, feed) if is_as_original else np.nan
        if np.isfinite(expected) and not _is_close(loss, expected, output, tolerance):
            return Verdict(FAILED, f"the training step gives a loss of {loss:.6g}, expected {expected:.6g}")
        is_repeatable = verdict.steady or bool(step.noise.distributions)
        gradient = check_gradient(step, feed, file.label) if is_repeatable else GradientCheck()
    except RunError as error:
        if error.limit:
            detail = f"the model passed, but the training step was not run to its end: {error}"
            return Verdict(NOT_VERIFIED, detail)
        return Verdict(FAILED, f"the training step does not run: {error}")
    if gradient.fault:
        return Verdict(FAILED, f"the training step has a wrong gradient: {gradient.fault}")
    detail = f"the training step {_what_was_shown(bool(np.isfinite(expected)), gradient.agrees)}"
    return Verdict(PASSED, detail, notes=list(gradient.notes))


def _what_was_shown(loss: bool, gradient: bool) -> str:
    if loss and gradient:
        return "gives the expected loss and gradient"
    if loss:
        return "gives the expected loss"
    if gradient:
        return "runs, and its gradient fits its loss"
    return "runs"


def _is_close(loss: float, expected: float, output: Array, tolerance: Tolerance) -> bool:
    rtol = max(tolerance.rtol or 0, 1e-3 if output.dtype.itemsize > 2 else 5e-2)
    return abs(loss - expected) <= rtol * max(abs(expected), float(np.abs(output).mean())) + tolerance.atol


def _random_target(step: Step, output: Array) -> Array | None:
    rng = np.random.default_rng(0)
    if step.options.loss == "output":
        return None
    if step.options.has_class_indices:
        classes = max(output.shape[step.options.class_axis], 1)
        return np.asarray(rng.integers(0, classes, target_shape(step.options, output.shape), np.int64))
    return np.asarray(rng.random(output.shape), output.dtype)


def _expected_loss(step: Step, output: Array, feed: Mapping[str, Array]) -> float:
    """Compute the loss in numpy from the original's output. It is not finite where that output does not tell."""
    y, limits = output.astype(np.float64), np.finfo(output.dtype)
    if not y.size:
        return np.nan
    with np.errstate(all="ignore"):
        if step.output_kind == "probabilities" and step.options.loss == "bce":
            least = max(_LEAST_PROBABILITY, 50 * float(limits.eps))
            y = np.where(np.minimum(y, 1 - y) < least, np.nan, np.log(y / (1 - y)))
        elif step.output_kind == "probabilities":
            y = np.where(y < limits.tiny, -np.inf, np.log(y))
    target = counted_labels(feed, step.names.target, step.mask, step.options)
    return mean_loss(step.options, y, target, feed.get(step.class_weights or ""))


def _refuse_probabilities(step: Step, output: Array, label: str) -> None:
    """Refuse to apply a softmax twice. One that is spelled out in other ops, or averaged, shows only in the values."""
    if step.output_kind == "logits" and holds_probabilities(output, step.options):
        cause = f"the output {step.output!r} holds probabilities that no Softmax node gives, and the loss needs logits"
        hint = "Export the logits, or the logarithm of these probabilities, and name that output with --output-name."
        raise TracefoldError(cause, file=label, hint=hint)
