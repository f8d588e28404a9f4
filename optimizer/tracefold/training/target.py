"""The target, which a loss compares an output with: its shape, its labels, and how they are counted."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tracefold.options.training import TrainingOptions
from tracefold.shapes.facts import Facts
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType

IGNORED = -100  # the class index that counts for nothing
TARGET_NAMES = ("target", "labels", "label")  # under which data may have it
_BESIDE_TOKENS = re.compile(r"mask|type|segment|position", re.IGNORECASE)
_Size = TypeVar("_Size")


def target_shape(options: TrainingOptions, output: Sequence[_Size]) -> tuple[_Size, ...]:
    if not options.has_class_indices or not output:
        return tuple(output)
    axis = options.class_axis % len(output)
    return (*output[:axis], *output[axis + 1 :])


def target_facts(options: TrainingOptions, output: Facts) -> Facts:
    dtype = DataType.INT64 if options.has_class_indices else output.dtype
    return Facts(dtype, None if output.shape is None else target_shape(options, output.shape))


def token_names(names: Iterable[str]) -> list[str]:
    """Return those of some integer inputs that may hold the tokens that the output has a position for."""
    tokens = [name for name in names if not _BESIDE_TOKENS.search(name)]
    return [name for name in tokens if name.startswith("decoder_")] or tokens


def repeats_tokens(arrays: Mapping[str, Array], target: Array) -> bool:
    """Return whether the target is the token input, as Hugging Face models take it, apart from ignored labels."""
    if target.ndim < 2 or target.dtype.kind not in "iuf":
        return False
    integers = (name for name, array in arrays.items() if array.dtype.kind in "iu")
    names = token_names(name for name in integers if str(name).lower() not in TARGET_NAMES)
    counted = target != IGNORED
    alike = [arrays[name] for name in names if arrays[name].shape == target.shape]
    return bool(counted.any()) and any(np.array_equal(tokens[counted], target[counted]) for tokens in alike)


def without_padding(target: Array, mask: Array, is_shifted: bool) -> Array:
    """Return a target whose labels are ignored where a mask is off.

    With shifted labels it may cover a past too. Without, one of another length is not for these labels.
    One of floats may be added to the scores, and is then on where it is 0.
    """
    if not is_shifted and mask.shape != target.shape:
        return target
    own = mask[:, -target.shape[-1] :]
    return np.where(own < (own.max() if own.dtype.kind == "f" else 1), IGNORED, target)


def counted_labels(
    feed: Mapping[str, Array], target: str | None, mask: str | None, options: TrainingOptions
) -> Array | None:
    """Return a batch's target as the loss counts it."""
    if target is None:
        return None
    if mask is None or mask not in feed:
        return feed[target]
    return without_padding(feed[target], feed[mask], bool(options.shift_labels))


def labels_as_scored(options: TrainingOptions, target: Array) -> Array:
    """Return the class that each position of the output is meant to give."""
    if options.soft_labels:
        return np.asarray(target.argmax(options.class_axis))
    if options.shift_labels:
        return np.concatenate([target[..., 1:], np.full_like(target[..., :1], IGNORED)], -1)
    return target
