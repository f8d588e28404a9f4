"""What a loss compares an output with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from tracefold.options import TrainingOptions
from tracefold.shapes.facts import Facts
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType

IGNORED = -100  # the class index that counts for nothing
_Size = TypeVar("_Size")


def target_shape(options: TrainingOptions, output: Sequence[_Size]) -> tuple[_Size, ...]:
    if not options.has_class_indices or not output:
        return tuple(output)
    axis = options.class_axis % len(output)
    return (*output[:axis], *output[axis + 1 :])


def target_facts(options: TrainingOptions, output: Facts) -> Facts:
    dtype = DataType.INT64 if options.has_class_indices else output.dtype
    return Facts(dtype, None if output.shape is None else target_shape(options, output.shape))


def labels_as_scored(options: TrainingOptions, target: Array) -> Array:
    """Return the class that each position of the output is meant to give."""
    if options.soft_labels:
        return np.asarray(target.argmax(options.class_axis))
    if options.shift_labels:
        return np.concatenate([target[..., 1:], np.full_like(target[..., :1], IGNORED)], -1)
    return target


def count_correct(options: TrainingOptions, logits: Array, target: Array) -> int:
    if options.loss == "bce":
        return int(((logits > 0) == (target > 0.5)).sum())
    return int((logits.argmax(options.class_axis) == labels_as_scored(options, target)).sum())


def count_labels(options: TrainingOptions, target: Array) -> int:
    """Return the number of terms that a loss is the mean of."""
    if options.loss == "cross-entropy":
        return int((labels_as_scored(options, target) != IGNORED).sum())
    return target.size
