"""Checks a step's gradient against the change in its loss along that gradient, and finds gradients that vanish."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from tracefold.errors import some
from tracefold.runtime.sandbox import Session, opened
from tracefold.storage.reader import ModelFile
from tracefold.training.step.parts import part_of
from tracefold.training.step.training_step import Step
from tracefold.weights.blocks import Array

_LOSS_BYTES = 8
_LOSS_CHANGES = (3e-3, 3e-4, 3e-2, 3e-5)  # shares of the loss. Small ones meet rounding, and large ones curvature.
_AGREES = 0.05  # how far from 1 the ratio of the real to the predicted change may be
_CONSISTENT = 0.02  # how far two such ratios may be from each other, relatively
_RANDOM_POINTS = 3


@dataclass
class GradientCheck:
    """The outcome of checking a step's gradient."""

    agrees: bool = False  # Where it does not and there is no fault, the loss was too rough to tell.
    fault: str | None = None
    notes: list[str] = field(default_factory=list)


def check_gradient(step: Step, feed: Mapping[str, Any], label: str) -> GradientCheck:
    """Check a step's gradient by finite differences. `feed` holds all its inputs, with the initial parameters."""
    model_file = ModelFile(part_of(step.lazy, [step.names.loss, *step.gradients.values()], keeps=step.gradients), label)
    taken = {info.name for info in model_file.lazy.proto.graph.input}
    with opened(model_file) as session:
        probe = _Probe(step, session, {name: value for name, value in feed.items() if name in taken})
        loss, gradients = probe.gradients({})
        if not math.isfinite(loss):
            return GradientCheck()
        broken = [name for name, gradient in gradients.items() if not np.isfinite(gradient).all()]
        if broken:
            return GradientCheck(notes=[f"the loss is finite, but the gradient of {some(broken)} is not"])
        result = _judge(probe.slope_ratios(loss, gradients), step.is_smooth)
        vanishing = probe.vanishing(gradients)
        if vanishing:
            cause = "as after a straight-through estimator, whose detach an export leaves out"
            has_branches = any(node.op_type == "If" for node in step.lazy.proto.graph.node)
            zero = f"always zero, {cause}. Training cannot fit it"
            if has_branches:
                zero = "zero in the branches that these inputs take"
            result.notes.append(f"the gradient of {some(vanishing)} is {zero}")
    return result


def _judge(ratios: list[float], is_smooth: bool) -> GradientCheck:
    """Judge the slope ratios. A gradient is wrong only if two moves agree with each other, and none with it."""
    if any(abs(ratio - 1) <= _AGREES for ratio in ratios):
        return GradientCheck(agrees=True)
    for lower, higher in pairwise(sorted(ratios)):
        if is_smooth and lower != 0 and higher - lower <= _CONSISTENT * abs(higher):
            return GradientCheck(fault=f"the loss changes {higher:.3g} times as much as the step's gradient says")
    return GradientCheck()


class _Probe:
    """Runs the loss and the gradients at parameters that are moved from their first values."""

    def __init__(self, step: Step, session: Session, feed: dict[str, Any]) -> None:
        self.step, self.session, self.feed = step, session, feed

    def gradients(self, moved: Mapping[str, Array]) -> tuple[float, dict[str, Array]]:
        outputs = self.session.run({**self.feed, **moved})
        gradients = {name: outputs[value] for name, value in self.step.gradients.items()}
        for name, row in self.step.padding_rows.items():  # There the gradient is not meant to be the loss's.
            gradients[name] = gradients[name].copy()
            gradients[name][row] = 0
        return float(outputs[self.step.names.loss]), gradients

    def slope_ratios(self, loss: float, gradients: Mapping[str, Array]) -> list[float]:
        """Return ratios of the real to the predicted change in the loss, for moves of several sizes until one is 1."""
        squared_norm = sum(_dot(gradient, gradient) for gradient in gradients.values())
        if squared_norm == 0 or loss == 0:
            return []
        ratios = []
        for share in _LOSS_CHANGES:
            ratio = self._slope_ratio(loss, gradients, share * abs(loss) / squared_norm)
            if ratio is None:
                continue
            ratios.append(ratio)
            if abs(ratio - 1) <= _AGREES:
                break
        return ratios

    def _slope_ratio(self, loss: float, gradients: Mapping[str, Array], distance: float) -> float | None:
        """Move both ways along the gradient, and return the ratio, or None if these moves show nothing."""
        loss_above, predicted_rise = self._move(gradients, distance)
        loss_below, predicted_fall = self._move(gradients, -distance)
        has_moved = predicted_rise > 0 > predicted_fall  # Rounding can swallow a small move.
        if not has_moved or not math.isfinite(loss_above - loss_below):
            return None
        ratio = (loss_above - loss_below) / (predicted_rise - predicted_fall)
        one_sided = [(loss_above - loss) / predicted_rise, (loss_below - loss) / predicted_fall]
        if min(one_sided) <= 1 <= max(one_sided) and abs(ratio - 1) > _AGREES:
            return None  # At a kink, any slope between those of its sides is right.
        return ratio

    def _move(self, gradients: Mapping[str, Array], distance: float) -> tuple[float, float]:
        """Return the loss at a distance along the gradient, and the change that the gradient predicts there."""
        moved, predicted = {}, 0.0
        for name, gradient in gradients.items():
            start = self.feed[name]
            with np.errstate(all="ignore"):
                moved[name] = np.asarray(start + distance * gradient.astype(np.float64), start.dtype)
                predicted += _dot(moved[name] - start, gradient)  # as rounded
        outputs = self.session.run({**self.feed, **moved}, most_bytes=_LOSS_BYTES)
        return float(outputs[self.step.names.loss]), predicted

    def vanishing(self, gradients: Mapping[str, Array]) -> list[str]:
        """Return the parameters whose gradient is zero at random points too.

        At the first values alone it may be zero only because another parameter starts at 0.
        """
        names = [name for name, gradient in gradients.items() if not gradient.any()]
        for seed in range(_RANDOM_POINTS):
            if not names:
                break
            rng = np.random.default_rng(seed)
            _, elsewhere = self.gradients({name: _perturbed(self.feed[name], rng) for name in gradients})
            names = [name for name in names if not elsewhere[name].any()]
        return names


def _dot(left: Array, right: Array) -> float:
    return float(np.multiply(left, right, dtype=np.float64).sum())


def _perturbed(array: Array, rng: np.random.Generator) -> Array:
    size = float(np.abs(array).mean())
    if size == 0:
        size = 0.1
    return np.asarray(array + 2 * size * rng.standard_normal(array.shape, np.float32), array.dtype)
