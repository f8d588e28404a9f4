"""Rounds a matrix to integers, with a scale for each block of a row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tracefold.weights.blocks import Array

_AT_ONCE = 1 << 16  # values, which stay in the processor's cache
# Clipping a block's extremes makes the steps finer for all its other values.
_INT4_RANGES = (1.0, 0.96, 0.92, 0.88)


class Rounded(NamedTuple):
    """A matrix as `(integers - zero_points) * scales`. Its 8-bit integers are signed, and its 4-bit ones are not."""

    integers: Array  # a byte each
    scales: Array  # [rows, blocks], of the matrix's type
    zero_points: Array | None  # 8 bits do without
    error: float  # the norm of the change, as a share of the matrix's


def round_rows(matrix: Array, bits: int, block_size: int, gains: Array | None = None) -> Rounded:
    """Return a finite matrix in 4 or 8 bits, its columns multiplied by `gains` first. Zeros stay exact."""
    rows, length = matrix.shape
    blocks = -(-length // block_size)
    integers = np.empty(matrix.shape, np.int8 if bits == 8 else np.uint8)
    scales, zero_points = np.empty((rows, blocks), matrix.dtype), np.empty((rows, blocks), np.uint8)
    lost = total = 0.0
    step = max(1, _AT_ONCE // length)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        padded = np.pad(matrix[part] if gains is None else matrix[part] * gains, [(0, 0), (0, -length % block_size)])
        values = np.ascontiguousarray(padded.reshape(-1, block_size).T, np.float32)  # numpy reduces columns faster.
        scale, zero = (_int8_grid if bits == 8 else _int4_grid)(values, matrix.dtype)
        steps = _steps(values, scale, zero, bits)
        scale = scale * steps.any(0)  # The least scale would turn a block of zeros into slow, subnormal numbers.
        integers[part] = (steps + zero).T.reshape(padded.shape)[:, :length]
        scales[part], zero_points[part] = scale.reshape(-1, blocks), zero.reshape(-1, blocks)
        lost += np.square(steps * scale - values, dtype=np.float64).sum()
        total += np.square(values, dtype=np.float64).sum()
    return Rounded(integers, scales, None if bits == 8 else zero_points, float(np.sqrt(lost / (total or 1))))


def _steps(blocks: Array, scale: Array, zero: Array, bits: int) -> Array:
    """Return how many steps from zero each value is stored. Each column is a block."""
    least, most = (-127, 127) if bits == 8 else (-zero, 15 - zero)
    return np.asarray(np.minimum(np.maximum(np.rint(blocks / scale), least), most))


def _storable(scale: Array, dtype: np.dtype) -> Array:
    """Return the nearest positive scales that a type holds."""
    return np.asarray(np.maximum(scale.astype(dtype), np.finfo(dtype).smallest_subnormal), np.float32)


def _int8_grid(blocks: Array, dtype: np.dtype) -> tuple[Array, Array]:
    scale = _storable(np.abs(blocks).max(0) / 127, dtype)
    return scale, np.zeros_like(scale)


def _int4_grid(blocks: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Return each block's scale and zero point: of some ranges, and their least-squares fits, the most exact."""
    low, high = blocks.min(0, initial=0), blocks.max(0, initial=0)
    widest = _storable(high / 15 - low / 15, dtype)
    units = blocks / widest  # Their squares neither overflow nor vanish.
    best_scale, best_zero, least_error = widest, np.zeros_like(low), np.full_like(low, np.inf)
    for share in _INT4_RANGES:
        zero = np.rint(7.5 - (low + high) / widest / (2 * share)).clip(0, 15)
        steps = _steps(units, np.array(share, np.float32), zero, 4)
        fit = (steps * units).sum(0) / np.maximum(np.square(steps).sum(0), 1)
        error = np.square(steps * fit - units).sum(0)
        is_better = error < least_error
        best_scale, best_zero = np.where(is_better, fit * widest, best_scale), np.where(is_better, zero, best_zero)
        least_error = np.minimum(error, least_error)
    return _storable(best_scale, dtype), best_zero
