"""Tables of integers that count up evenly along each axis, such as positions and row numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracefold.weights.blocks import Array

# The first element, then the step along each axis, which is None for an axis of size 1. In a table of coordinates,
# the last axis holds several such progressions, and each of the above is given for all of them in turn.
Steps = Sequence[int | None]
_LARGEST = 2**40  # Larger numbers stand for "to the end", and sums of them would overflow.


def steps_of(table: Array, holds_coordinates: bool) -> Steps | None:
    if not table.size or table.ndim == 0 or max(int(table.max()), -int(table.min())) > _LARGEST:
        return None
    points = table if holds_coordinates else table[..., None]
    first, rank = points.reshape(-1, points.shape[-1])[0], points.ndim - 1
    steps: list[int | None] = first.tolist()
    for axis in range(rank):
        differences = np.diff(points, axis=axis).reshape(-1, len(first))
        if (differences != differences[:1]).any():
            return None
        steps += differences[0].tolist() if len(differences) else [None] * len(first)
    return steps
