"""Finds two thin matrices whose product is the difference of two others, up to the rounding of their type."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tracefold.weights.blocks import Array

MOST_RANK = 256
_OVERSAMPLING = 4  # columns of the sketch beyond the rank that it is trusted to find
_FIRST_RANK = 16
_ROWS_AT_ONCE = 256  # of the residual, so that it is never whole in memory
# The error that a row or a column may have, relative to its norm. One rounding leaves about 0.3 eps; in float32 and
# float64 there is also that of the products that merged the factors, and of those that find them.
ALLOWED_EPS = {"float16": 0.5, "float32": 4.0, "float64": 16.0}
_FLOOR = 0.01  # A row or a column of zeros is judged as one with this share of the typical norm.


class Factors(NamedTuple):
    a: Array  # [rows, rank]
    b: Array  # [rank, columns]


def highest_rank(dims: tuple[int, ...]) -> int:
    """Factors of a higher rank would hold more than half as many values as the matrix."""
    rows, columns = dims
    return min(MOST_RANK, rows * columns // (2 * max(rows + columns, 1)))


def can_be_factored(dtype: np.dtype[np.generic], dims: tuple[int, ...]) -> bool:
    return dtype.name in ALLOWED_EPS and len(dims) == 2 and highest_rank(dims) > 0


class BaseMatrix:
    """A matrix that others are compared with."""

    def __init__(self, matrix: Array) -> None:
        self._dtype = matrix.dtype
        self._matrix = matrix.astype(np.promote_types(matrix.dtype, np.float32), copy=False)
        self._allowed = ALLOWED_EPS[matrix.dtype.name] * float(np.finfo(matrix.dtype).eps)
        self._squares = _squared_norms(self._matrix)
        self._highest_rank = highest_rank(matrix.shape)

    def factors_of(self, other: Array) -> Factors | None:
        """Return `a` and `b` such that `other` is this matrix plus `a @ b`, or None if no thin ones give it."""
        with np.errstate(all="ignore"):
            difference = other - self._matrix
            squares = [own + added for own, added in zip(self._squares, _squared_norms(difference), strict=True)]
            if not all(np.isfinite(each).all() for each in squares):
                return None
            limits = [self._allowed**2 * (each + _FLOOR**2 * each.mean()) for each in squares]
            return self._search(difference, limits)

    def _search(self, difference: Array, limits: list[Array]) -> Factors | None:
        """Try a thin sketch first, as most adapters have a low rank, and then ever wider ones."""
        noise = noise_level(difference.shape, math.sqrt(float(limits[0].sum()) / difference.size))
        rank = min(_FIRST_RANK, self._highest_rank)
        while True:
            factors = _randomized_svd(difference, rank, noise)
            if factors is not None:
                rounded = Factors(factors.a.astype(self._dtype), factors.b.astype(self._dtype))
                if _is_within(difference, rounded, limits):
                    return rounded
                if difference.dtype == np.float64:
                    return None
                # Where the change is larger than the base, the rounding of the decomposition itself is too much.
                return self._search(difference.astype(np.float64), limits)
            if rank == self._highest_rank or _block_has_higher_rank(difference, self._highest_rank, noise):
                return None
            rank = min(4 * rank, self._highest_rank)


def _squared_norms(matrix: Array) -> list[Array]:
    """Return those of the rows, and those of the columns."""
    return [np.einsum(f"ij,ij->{axis}", matrix, matrix).astype(np.float64) for axis in "ij"]


def noise_level(dims: tuple[int, ...], element_error: float) -> float:
    """Return the largest singular value of a matrix of independent errors of that size."""
    return element_error * (math.sqrt(dims[0]) + math.sqrt(dims[1]))


def _randomized_svd(matrix: Array, most_rank: int, noise: float) -> Factors | None:
    """Keep the singular values above the noise. Return None if there are more than `most_rank` of them."""
    directions = np.random.default_rng(0).standard_normal((matrix.shape[1], most_rank + _OVERSAMPLING), np.float32)
    basis, _ = np.linalg.qr(matrix @ directions)
    _, singular_values, right = np.linalg.svd(basis.T @ matrix, full_matrices=False)
    rank = max(1, int((singular_values > noise).sum()))
    if rank > most_rank:
        return None
    return Factors(matrix @ right[:rank].T, right[:rank])


def _block_has_higher_rank(matrix: Array, rank: int, noise: float) -> bool:
    """A part of a matrix has no larger singular values than the whole, and is far quicker to decompose."""
    rows, columns = (np.linspace(0, size - 1, min(size, 2 * rank)).astype(int) for size in matrix.shape)
    singular_values = np.linalg.svd(matrix[np.ix_(rows, columns)], compute_uv=False)
    return int((singular_values > noise).sum()) > rank


def _is_within(difference: Array, factors: Factors, limits: list[Array]) -> bool:
    """Judge each row and each column by its own norm, so that large weights hide no error among small ones."""
    a, b = (factor.astype(difference.dtype, copy=False) for factor in factors)
    row_limits, column_limits = limits
    by_column = np.zeros_like(column_limits)
    for start in range(0, len(difference), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        residual = a[rows] @ b
        residual -= difference[rows]
        by_row, columns = _squared_norms(residual)
        by_column += columns
        if not (by_row <= row_limits[rows]).all():
            return False
    return bool((by_column <= column_limits).all())
