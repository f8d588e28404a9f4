"""Checks a target against the loss, and names the flag that would make it fit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracefold.options.training import TrainingOptions
from tracefold.training.target import IGNORED
from tracefold.weights.blocks import Array

_SUM_LEEWAY = 0.02


def holds_soft_labels(target: Array, output_rank: int | None) -> bool:
    """Return whether a target holds probabilities. Class indices saved as floats have an axis less than the output."""
    if target.dtype.kind != "f":  # One-hot labels are often saved as integers.
        return target.dtype.kind in "iub" and target.ndim == output_rank and target.max(initial=0) == 1
    if output_rank is not None:
        return target.ndim == output_rank
    return bool((target != target.round()).any())


def wrong_label(options: TrainingOptions, target: Array, classes: int | None) -> tuple[str, str] | None:
    """Return what is wrong with a target's values, worded to follow its name, and a hint."""
    if options.soft_labels:
        sums = target.sum(options.class_axis, np.float64)
        if (target >= 0).all() and (np.abs(sums - 1) <= _SUM_LEEWAY).all():
            return None
        hint = "Make each example's sum to 1. For other float targets, pass --loss bce or --loss mse."
        return "holds floats, which cross-entropy takes as soft labels, but they are not probabilities", hint
    if options.loss == "cross-entropy":
        is_wrong, hint = (target < 0) & (target != IGNORED), f"Classes are 0 and up, and {IGNORED} is ignored."
        if classes:
            is_wrong |= target >= classes
            hint = f"Classes are 0 to {classes - 1}, and {IGNORED} is ignored."
            if target.max(initial=0) >= classes:
                hint += f" For more classes, pass --head {target.max() + 1}."
        wrong = target[is_wrong]
    elif options.loss == "bce":
        wrong, hint = target[~((target >= 0) & (target <= 1))], "Targets for bce lie between 0 and 1."
    else:
        wrong, hint = target[~np.isfinite(target)], "Remove NaN and infinite targets."
    return (f"holds the label {wrong[0]}, which is out of range", hint) if wrong.size else None


def advice_on_shape(options: TrainingOptions, target: Array, output: Sequence[object]) -> str | None:
    """Return a hint with the flag that would make a target fit an output's shape. Batch sizes are ignored."""
    is_classes = target.dtype.kind in "iu" and target.size > 0
    classes = int(target.max()) + 1 if is_classes else 0
    if target.ndim == 1 and len(output) > 2:
        return f"For one label for each example, pass --head {classes or 1} --pool mean."
    if is_classes and target.ndim == len(output) - 1:
        if options.loss != "cross-entropy":
            return "For class indices, pass --loss cross-entropy."
        for axis in range(1, len(output)):
            pairs = zip([*output[1:axis], *output[axis + 1 :]], target.shape[1:], strict=True)
            fits = all(size == given or not isinstance(size, int) for size, given in pairs)
            if fits and axis != options.class_axis % len(output):
                return f"If the classes are on axis {axis} of the output, pass --class-axis {axis}."
    if target.ndim == len(output) > 1 and 1 in target.shape[1:] and (is_classes or options.has_class_indices):
        axis = target.shape.index(1, 1)
        return f"For class indices, drop axis {axis}, as `target.squeeze({axis})` does, and pass --loss cross-entropy."
    if target.ndim == len(output) and isinstance(output[-1], int) and target.shape[-1] != output[-1]:
        return f"For an output of that width, pass --head {target.shape[-1]}."
    return None
