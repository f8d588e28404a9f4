"""Decides which examples share a batch, and which are held out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tracefold.weights.blocks import Array

_LENGTH_SPREAD = 1.2  # Lengths within this ratio are shuffled, so that batches differ from epoch to epoch.


class Lengths(NamedTuple):
    """The length of each example, and whether a batch may mix lengths."""

    values: Array
    may_pad: bool

    def take(self, rows: Array) -> Lengths:
        return Lengths(self.values[rows], self.may_pad)


def shuffled(count: int, rng: np.random.Generator | None) -> Array:
    return np.arange(count) if rng is None or count == 1 else rng.permutation(count)


def plan_batches(count: int, size: int, lengths: Lengths | None, rng: np.random.Generator | None) -> list[Array]:
    """Return the rows of each batch. With `lengths`, similar ones go together. Without `rng`, nothing is shuffled."""
    order = shuffled(count, rng)
    if lengths is None:
        return [order[start : start + size] for start in range(0, count, size)]
    keys = lengths.values[order]
    if lengths.may_pad and rng is not None:
        keys = keys * rng.uniform(1, _LENGTH_SPREAD, count)
    order = order[np.argsort(keys, kind="stable")]
    groups = [order] if lengths.may_pad else np.split(order, np.flatnonzero(np.diff(lengths.values[order])) + 1)
    batches = [group[start : start + size] for group in groups for start in range(0, len(group), size)]
    return [batches[index] for index in shuffled(len(batches), rng)]


def held_out(classes: Array, share: float, seed: int) -> Array:
    """Return whether each example is held out. Each class gives its share, and keeps an example to train on."""
    order = np.random.default_rng(seed).permutation(len(classes))
    order = order[np.argsort(classes[order], kind="stable")]
    is_taken = np.diff(np.floor(np.arange(len(classes) + 1) * share + 0.5)) > 0
    _, firsts, counts = np.unique(classes[order], return_index=True, return_counts=True)
    is_taken[firsts[np.add.reduceat(is_taken, firsts, dtype=np.int64) == counts]] = False
    result = np.zeros(len(classes), bool)
    result[order] = is_taken
    return result
