"""Measures how far a constant has moved, in one pass over its bytes and a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from tracefold.diffing.records import ValueChange
from tracefold.shapes.facts import FLOATS
from tracefold.variants.base.low_rank import ALLOWED_EPS, highest_rank, noise_level
from tracefold.weights import spans
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_BLOCK = 1 << 17  # values, so that a block of each tensor and their difference stay in the cache
_MOST_RANK, _OVERSAMPLING = 64, 8
_PRODUCT_EPS = 16  # the rounding of a projection, relative to its norm
_LEAST_GAP = 2  # between the last singular value that counts and the first that is taken for rounding


def measure(old: Weight, new: Weight) -> ValueChange | None:
    """Compare two constants of one type and shape. Return None if they are not real numbers."""
    if old.dtype in (DataType.STRING, DataType.COMPLEX64, DataType.COMPLEX128):
        return None
    width = math.prod(old.dims[1:]) if len(old.dims) > 1 else 1
    directions = _directions(old, new, width)
    step = max(1, _BLOCK // width)
    starts = range(0, old.size // width, step)
    changed, largest, moved, own, not_finite, sketch = 0, 0.0, 0.0, 0.0, np.zeros(2, int), []
    with np.errstate(all="ignore"):
        for before, after in zip(_rows(old, width, starts, step), _rows(new, width, starts, step), strict=True):
            bits = f"u{before.itemsize}"  # They tell -0 from 0, and take a NaN for itself.
            changed += int(np.count_nonzero(before.view(bits) != after.view(bits)))
            before, after = _widened(before), _widened(after)
            difference = after - before
            squares = _square(difference), _square(before)
            if not math.isfinite(sum(squares)):
                finite = np.isfinite(before), np.isfinite(after)
                not_finite += [np.count_nonzero(~each) for each in finite]
                both = finite[0] & finite[1]
                before, after = (np.where(both, each, 0).astype(np.float64) for each in (before, after))
                difference = np.nan_to_num(after - before)
                squares = _square(difference), _square(before)
            largest = max(largest, float(difference.max()), -float(difference.min()))
            moved, own = moved + squares[0], own + squares[1]
            if directions is not None:
                sketch.append(difference @ directions)
    rank = _rank(np.concatenate(sketch), old, (own + moved) / old.size) if sketch and not not_finite.any() else None
    relative = math.sqrt(moved / own) if own and math.isfinite(moved / own) else None
    return ValueChange(old.size, changed, largest, relative, rank, (int(not_finite[0]), int(not_finite[1])))


def _rows(weight: Weight, width: int, starts: Iterable[int], count: int) -> Iterator[Array]:
    """Yield `count` rows from each start."""
    if weight.payload is None or weight.dtype.bitwidth < 8:
        matrix = weight.numpy().reshape(-1, width)
        yield from (matrix[start : start + count] for start in starts)
        return
    row_bytes = width * weight.dtype.bitwidth // 8
    for start in starts:
        data = spans.read(weight.payload, start * row_bytes, count * row_bytes)
        yield np.frombuffer(data, weight.dtype.numpy()).reshape(-1, width)


def _widened(array: Array) -> Array:
    is_exact_in_float32 = array.dtype == np.float32 or array.itemsize <= 2
    return array.astype(np.float32 if is_exact_in_float32 else np.float64, copy=False)


def _square(array: Array) -> float:
    return float(np.vdot(array, array))


def _directions(old: Weight, new: Weight, width: int) -> Array | None:
    """Return random directions that are enough to show the difference's rank, or None if a sample has a high one."""
    height = old.size // width
    if old.dtype not in FLOATS or not highest_rank((height, width)):
        return None
    rows, columns = (
        np.linspace(0, size - 1, min(size, _MOST_RANK + _OVERSAMPLING), dtype=int) for size in (height, width)
    )
    before, after = (
        _widened(np.concatenate([row[:, columns] for row in _rows(weight, width, rows.tolist(), 1)]))
        for weight in (old, new)
    )
    with np.errstate(all="ignore"):
        rank = _rank(after - before, old, _square(after) / after.size, needs_gap=False)
    if rank is None:
        return None
    count = min(width, 2 * max(rank, _OVERSAMPLING) + _OVERSAMPLING)
    directions: Array = np.random.default_rng(0).standard_normal((width, count), np.float32) / math.sqrt(width)
    return directions


def _rank(part: Array, weight: Weight, mean_square: float, needs_gap: bool = True) -> int | None:
    """Return the rank of a part or a projection of the difference, beyond the weight's rounding. None if it is high."""
    if not (np.isfinite(part).all() and math.isfinite(mean_square)):
        return None
    dtype = weight.dtype.numpy()
    eps = float(np.spacing(np.ones((), dtype)))
    rounding = ALLOWED_EPS.get(dtype.name, ALLOWED_EPS["float16"]) * eps
    singular_values = np.linalg.svd(part, compute_uv=False)
    noise = noise_level(part.shape, rounding * math.sqrt(mean_square))
    rank = int((singular_values > noise + _PRODUCT_EPS * np.finfo(part.dtype).eps * singular_values[0]).sum())
    most = min(_MOST_RANK, highest_rank((weight.dims[0], weight.size // weight.dims[0])), len(singular_values) - 1)
    if rank > most or (needs_gap and (not rank or singular_values[rank - 1] < _LEAST_GAP * singular_values[rank])):
        return None
    return rank
